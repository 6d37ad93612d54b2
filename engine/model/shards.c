#include "engine/model/shards.h"

#include <dirent.h>
#include <string.h>

#include "engine/base/file.h"
#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/footprint.h"

static enum quench_status add_name(struct shard_list *list, const char *name,
                                   struct quench_error *error)
{
    return json_object_set_new_nocheck(list->names, name, json_null()) ? FAIL_MEMORY(error)
                                                                       : QUENCH_OK;
}

static enum quench_status list_from_index(const char *path, struct shard_list *list,
                                          struct quench_error *error)
{
    json_t *index, *shard;
    const char *tensor;
    TRY(json_file_load(path, &index, error));
    list->weight_map = json_incref(json_object_get(index, "weight_map"));
    list->parse_bytes = json_footprint(index) * 3 / 2; /* the text is under half the tree */
    json_decref(index);
    if (!json_object_size(list->weight_map))
        return FAIL_INPUT(error, "%s has no weight_map: download it again", path);
    json_object_foreach(list->weight_map, tensor, shard)
    {
        const char *name = json_string_value(shard);
        if (name && json_object_get(list->names, name))
            continue;
        if (!name || !is_inner_path(name))
            return FAIL_INPUT(error, "%s does not put %s in a file inside the model's folder", path,
                              tensor);
        TRY(add_name(list, name, error));
    }
    return QUENCH_OK;
}

/* N of "model-00001-of-0000N.safetensors", or 0. */
static long promised_count(const char *name)
{
    const char *of = strstr(name, "-of-");
    return of ? strtol(of + strlen("-of-"), NULL, 10) : 0;
}

static int is_shard_entry(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && string_has_extension(entry->d_name, ".safetensors") &&
           !string_starts_with(entry->d_name, "adapter_") &&
           !string_starts_with(entry->d_name, "optimizer");
}

static enum quench_status list_from_folder(const char *folder, struct shard_list *list,
                                           struct quench_error *error)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, is_shard_entry, alphasort);
    if (count < 0)
        return FAIL_INPUT(error, "cannot list %s: give a folder that you can read", folder);
    int numbered = 0;
    for (int i = 0; i < count; i++)
        numbered += promised_count(entries[i]->d_name) > 0;
    enum quench_status status = QUENCH_OK;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (status == QUENCH_OK && numbered && !promised_count(name))
            status = FAIL_INPUT(error,
                                "%s has numbered shards and also %s, and no index says whether "
                                "that is part of the model: move it away, or add " SHARD_INDEX,
                                folder, name);
        if (status == QUENCH_OK && promised_count(name) > numbered)
            status = FAIL_INPUT(error,
                                "shards are missing from %s: it has %d of the %ld that go with "
                                "%s, and no index; download the rest",
                                folder, numbered, promised_count(name), name);
        if (status == QUENCH_OK)
            status = add_name(list, name, error);
        free(entries[i]);
    }
    free(entries);
    return status;
}

enum quench_status shard_list_open(const char *folder, struct shard_list *list,
                                   struct quench_error *error)
{
    *list = (struct shard_list){.names = json_object()};
    char *index = string_format("%s/" SHARD_INDEX, folder);
    enum quench_status status;
    if (!list->names || !index)
        status = FAIL_MEMORY(error);
    else if (folder_has(folder, SINGLE_SHARD))
        status = add_name(list, SINGLE_SHARD, error);
    else if (path_exists(index))
        status = list_from_index(index, list, error);
    else
        status = list_from_folder(folder, list, error);
    const char *name;
    json_t *unused;
    json_object_foreach(list->names, name, unused) list->present += folder_has(folder, name);
    if (status != QUENCH_OK)
        shard_list_close(list);
    free(index);
    return status;
}

enum quench_status shard_list_of_one(const char *name, struct shard_list *list,
                                     struct quench_error *error)
{
    *list = (struct shard_list){.names = json_pack("{sn}", name), .present = 1};
    return list->names ? QUENCH_OK : FAIL_MEMORY(error);
}

void shard_list_close(struct shard_list *list)
{
    json_decref(list->names);
    json_decref(list->weight_map);
    *list = (struct shard_list){0};
}

static bool is_foreign(const char *name)
{
    static const char *const endings[] = {".pt", ".pth", ".h5", ".msgpack"};
    for (int i = 0; i < COUNT_OF(endings); i++) {
        if (string_has_extension(name, endings[i]))
            return true;
    }
    return strstr(name, "model") && string_has_extension(name, ".bin");
}

enum quench_status shards_refuse_foreign(const char *folder, struct quench_error *error)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return QUENCH_OK;
    enum quench_status status = QUENCH_OK;
    for (struct dirent *entry; status == QUENCH_OK && (entry = readdir(listing));) {
        if (string_has_extension(entry->d_name, ".gguf"))
            status = FAIL_INPUT(
                error,
                "%s has %s but no safetensors files: give a GGUF file itself, not its folder",
                folder, entry->d_name);
        else if (is_foreign(entry->d_name))
            status = FAIL_INPUT(error,
                                "%s has %s but no safetensors files, the only kind that quench "
                                "reads: load it in transformers and save it with save_pretrained",
                                folder, entry->d_name);
    }
    closedir(listing);
    return status;
}
