#include "engine/formats/requantized.h"

#include <string.h>
#include <sys/stat.h>

#include "engine/base/folder.h"
#include "engine/base/hash.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/file.h"
#include "engine/formats/gguf/gguf.h"

static const int64_t LARGEST_TEXT = 256 * MIB;
enum { GGUF_FILE_F16 = 1, GGUF_FILE_BF16 = 32 }; /* values of general.file_type */

/* Types of one size, such as Q4_0 and Q4_K, show in the bytes that each type has in all. */
static bool types_differ(const struct gguf *gguf, json_t *manifest)
{
    int64_t held[GGUF_TYPE_LIMIT + 1] = {0}, written[GGUF_TYPE_LIMIT + 1] = {0};
    for (const struct gguf_tensor *tensor = gguf->tensors;
         tensor < gguf->tensors + gguf->tensor_count; tensor++) {
        if (json_whole(json_object_get(manifest, "tensors"), tensor->name, tensor->bytes) !=
            tensor->bytes)
            return true;
        held[min64(tensor->type, GGUF_TYPE_LIMIT)] += tensor->bytes;
    }
    const char *name;
    json_t *module, *piece;
    size_t i;
    enum gguf_type type;
    enum element unused;
    json_object_foreach(json_object_get(manifest, "modules"), name, module)
    {
        const char *scheme = json_string_value(json_object_get(module, "scheme"));
        json_array_foreach(json_object_get(module, "pieces"), i, piece)
        {
            if (scheme && gguf_type_find(scheme, &type))
                written[type] += json_integer_value(json_array_get(piece, 1)) & (INT64_MAX >> 24);
        }
    }
    bool gained = false, lost = false;
    for (type = 0; type <= GGUF_TYPE_LIMIT; type++) {
        gained |= held[type] > written[type] && !gguf_type_element(type, &unused);
        lost |= held[type] < written[type];
    }
    /* The manifest lists no module of floats, and BF16 and F16 have one size too. */
    const json_t *about = json_object_get(manifest, "about");
    int64_t file_type = gguf_integer(gguf, "general.file_type", -1);
    return (gained && lost) ||
           (json_says(about, "scheme", "BF16") && !held[GGUF_BF16] && file_type == GGUF_FILE_F16) ||
           (json_says(about, "scheme", "F16") && !held[GGUF_F16] && file_type == GGUF_FILE_BF16);
}

static enum quench_status check_gguf(const struct gguf *gguf, bool *requantized,
                                     struct quench_error *error)
{
    const struct gguf_key *key = gguf_key(gguf, DOC_KEYS[DOC_MANIFEST]);
    if (!key || !key->text || key->text_bytes > LARGEST_TEXT)
        return QUENCH_OK;
    char *text = NEW(char, key->text_bytes);
    enum quench_status status =
        text ? file_read(gguf->parts, key->text_offset, text, key->text_bytes, error)
             : FAIL_MEMORY(error);
    json_t *manifest =
        status == QUENCH_OK && json_check_size(text, key->text_bytes, error) == QUENCH_OK
            ? json_loadb(text, (size_t)key->text_bytes, 0, NULL)
            : NULL;
    *requantized = manifest && types_differ(gguf, manifest);
    json_decref(manifest);
    free(text);
    return status;
}

/* A new config alone is an edit, and other shards alone are a new split or a partial download. */
static bool config_and_weights_differ(const char *folder, json_t *files)
{
    const char *name;
    json_t *entry;
    bool config = false, weights = false;
    json_object_foreach(files, name, entry)
    {
        bool is_config = strcmp(name, "config.json") == 0;
        char *path = string_format("%s/%s", folder, name), *text = NULL;
        const char *checksum = json_string_value(json_object_get(entry, "checksum"));
        struct quench_error ignored;
        struct stat facts;
        int64_t bytes;
        if (path && is_config && checksum &&
            file_load(path, LARGEST_TEXT, &text, &bytes, &ignored) == QUENCH_OK)
            config = hash_bytes(0, text, bytes) != strtoull(checksum, NULL, 16);
        if (path && string_ends_with(name, ".safetensors"))
            weights |= stat(path, &facts) != 0 || facts.st_size != json_whole(entry, "bytes", 0);
        free(path);
        free(text);
    }
    return config && weights;
}

enum quench_status output_is_requantized(const char *path, bool *requantized,
                                         struct quench_error *error)
{
    *requantized = false;
    struct gguf gguf = {0};
    json_t *manifest = NULL;
    enum quench_status status =
        path_is_folder(path) ? folder_load_json(path, DOC_FILES[DOC_MANIFEST], &manifest, error)
                             : gguf_open(&gguf, path, error);
    if (status == QUENCH_OK && manifest)
        *requantized = config_and_weights_differ(path, json_object_get(manifest, "files"));
    else if (status == QUENCH_OK)
        status = check_gguf(&gguf, requantized, error);
    json_decref(manifest);
    gguf_close(&gguf);
    return status == QUENCH_BAD_INPUT ? QUENCH_OK : status; /* for the caller's reader to tell */
}
