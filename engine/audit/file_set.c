#include "engine/audit/file_set.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/audit/listing.h"
#include "engine/audit/manifest.h"
#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/model/files.h"

bool is_tokenizer_file(const char *name)
{
    enum model_file kind = model_file_kind(name);
    return kind == MODEL_FILE_VOCABULARY || kind == MODEL_FILE_TOKENIZER_CONFIG ||
           kind == MODEL_FILE_TEMPLATE;
}

static bool is_weights_or_config(const char *name)
{
    return !strchr(name, '/') &&
           name_matches(name,
                        "*.safetensors *.bin config.json *.index.json *-cache.json " MANIFEST_PART
                        "[0-9] " MANIFEST_PART "[0-9]*[0-9]");
}

/* Skips a byte-order mark, the zeros of UTF-16, carriage returns, and JSON's white space. */
static enum quench_status checksum_of_text(const struct file *file, uint64_t *checksum,
                                           struct quench_error *error)
{
    unsigned char chunk[16 * KIB], kept[4 * KIB];
    bool is_json = string_has_extension(file->path, ".json");
    bool begun = false, quoted = false, escaped = false;
    int64_t size = file_size(file), count = 0;
    for (int64_t at = 0; at < size; at += (int64_t)sizeof chunk) {
        int64_t length = min64(size - at, sizeof chunk);
        TRY(file_read(file, at, chunk, length, error));
        for (const unsigned char *byte = chunk; byte < chunk + length; byte++) {
            begun |= *byte < 0x80;
            if (!begun || !*byte || *byte == '\r' || (is_json && !quoted && isspace(*byte)))
                continue;
            quoted ^= *byte == '"' && !escaped;
            escaped = *byte == '\\' && !escaped;
            kept[count++] = *byte;
            if (count == sizeof kept) {
                *checksum = hash_bytes(*checksum, kept, count);
                count = 0;
            }
        }
    }
    *checksum = hash_bytes(*checksum, kept, count);
    return QUENCH_OK;
}

static enum quench_status add_file(struct file_set *set, const char *path, const char *label,
                                   bool is_text, struct piece hole, struct quench_error *error)
{
    if (!stamp_add_path(&set->stamp, path) || !set->reads)
        return QUENCH_OK;
    struct file file;
    uint64_t checksum = 0;
    TRY(file_open(&file, path, FILE_READ, error));
    enum quench_status status = is_text
                                    ? checksum_of_text(&file, &checksum, error)
                                    : checksum_of_file(&file, (struct piece){0, file_size(&file)},
                                                       hole, &set->reading, &checksum, error);
    file_close(&file);
    set->hash += hash_string(checksum, label);
    return status;
}

struct folder_walk {
    struct file_set *set;
    const char *folder;
    bool (*wanted)(const char *name); /* NULL takes every file */
};

static enum quench_status add_entry(void *context, const char *name, struct quench_error *error)
{
    const struct folder_walk *walk = context;
    if (walk->wanted && !walk->wanted(name))
        return QUENCH_OK;
    bool is_text = walk->wanted == is_tokenizer_file && name_matches(name, "*.json *.jinja *.txt");
    char *path = string_format("%s/%s", walk->folder, name);
    enum quench_status status =
        !path ? FAIL_MEMORY(error)
        : path_is_folder(path) && strcmp(name, TEMPLATES_FOLDER) == 0
            ? folder_visit(walk->folder, name, add_entry, context, error)
            : add_file(walk->set, path, name, is_text, (struct piece){0}, error);
    free(path);
    return status;
}

enum quench_status file_set_add(struct file_set *set, const char *path, const char *label,
                                struct quench_error *error)
{
    if (!path_is_folder(path))
        return add_file(set, path, label, false, (struct piece){0}, error);
    return listing_visit_files(path, add_entry, &(struct folder_walk){set, path, NULL}, error);
}

enum quench_status file_set_add_tokenizer(struct file_set *set, const char *folder,
                                          struct quench_error *error)
{
    return folder_visit(folder, NULL, add_entry,
                        &(struct folder_walk){set, folder, is_tokenizer_file}, error);
}

static enum quench_status add_part(void *set, int part, const char *path, struct piece manifest,
                                   struct quench_error *error)
{
    char label[32];
    snprintf(label, sizeof label, MANIFEST_PART "%d", part + 1);
    return add_file(set, path, label, false, manifest, error);
}

enum quench_status file_set_add_output(struct file_set *set, const char *path,
                                       struct quench_error *error)
{
    if (!path_is_folder(path))
        return output_visit_parts(path, add_part, set, error);
    return folder_visit(path, NULL, add_entry,
                        &(struct folder_walk){set, path, is_weights_or_config}, error);
}

uint64_t output_fingerprint_part(const char *name, uint64_t checksum)
{
    return is_weights_or_config(name) ? hash_string(checksum, name) : 0;
}
