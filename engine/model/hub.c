/* Which of a model's files are wanted, and whether the hub must be asked at all. */
#include "engine/model/hub.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/file.h"
#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/hub/download.h"
#include "engine/model/files.h"
#include "engine/model/safetensors.h"
#include "engine/model/shards.h"

#define FILE_LIST "files.json"

struct hub {
    struct hub_client client;
    json_t *files; /* its keys are the commit's files; NULL while unknown */
    bool fresh;    /* the hub has been asked */
    char *id, *snapshot, *notes;
};

static enum quench_status locate_commit(struct hub *hub, struct quench_error *error)
{
    free(hub->snapshot);
    free(hub->notes);
    hub->snapshot = hub_cache_snapshot(&hub->client.cache);
    hub->notes = hub_cache_notes(&hub->client.cache);
    return hub->snapshot && hub->notes ? QUENCH_OK : FAIL_MEMORY(error);
}

/* The list is kept so that a whole model is known to be whole without asking. It may be absent. */
static void load_file_list(struct hub *hub)
{
    struct quench_error ignored;
    char *path = string_format("%s/" FILE_LIST, hub->notes);
    if (path)
        json_file_load(path, &hub->files, &ignored);
    free(path);
}

enum quench_status hub_open(const char *id, const struct quench_observer *observer,
                            struct hub **result, struct quench_error *error)
{
    struct hub *hub = NEW(struct hub, 1);
    if (!hub)
        return FAIL_MEMORY(error);
    const char *mark = strchrnul(id, '@');
    hub->id = string_format("%.*s", (int)(mark - id), id);
    hub->client = (struct hub_client){.id = hub->id, .observer = observer};
    enum quench_status status =
        hub->id ? hub_cache_open(&hub->client.cache, false, hub->id, *mark ? mark + 1 : NULL, error)
                : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = locate_commit(hub, error);
    if (status != QUENCH_OK) {
        hub_close(hub);
        return status;
    }
    load_file_list(hub);
    *result = hub;
    return QUENCH_OK;
}

void hub_close(struct hub *hub)
{
    if (!hub)
        return;
    hub_client_close(&hub->client);
    json_decref(hub->files);
    free(hub->snapshot);
    free(hub->notes);
    free(hub->id);
    free(hub);
}

int64_t hub_resident_bytes(const struct hub *hub)
{
    return hub->client.http ? HUB_NETWORK_BYTES : 0;
}

static enum quench_status add_file(void *files, const char *name, struct quench_error *error)
{
    return json_object_set_new(files, name, json_null()) ? FAIL_MEMORY(error) : QUENCH_OK;
}

static enum quench_status take_description(struct hub *hub, const json_t *description,
                                           struct quench_error *error)
{
    const char *commit = json_string_value(json_object_get(description, "sha"));
    const json_t *siblings = json_object_get(description, "siblings");
    if (!commit || !hub_is_word(commit))
        return FAIL(error, QUENCH_FAILED,
                    "%s did not answer as a model hub does: check HF_ENDPOINT", hub_endpoint());
    snprintf(hub->client.cache.commit, sizeof hub->client.cache.commit, "%s", commit);
    json_decref(hub->files);
    hub->files = json_object();
    size_t i;
    json_t *sibling;
    json_array_foreach(siblings, i, sibling)
    {
        const char *name = json_string_value(json_object_get(sibling, "rfilename"));
        if (name)
            TRY(add_file(hub->files, name, error));
    }
    TRY(hub_client_list(&hub->client, add_file, hub->files, error));
    hub->fresh = true;
    return locate_commit(hub, error);
}

/* Moves on to the commit that the revision now has. */
static enum quench_status refresh(struct hub *hub, struct quench_error *error)
{
    if (hub->fresh)
        return QUENCH_OK;
    struct builder text = {0};
    enum quench_status status = hub_client_describe(&hub->client, &text, error);
    if (status == QUENCH_OK) {
        json_t *description = json_loadb(text.text, (size_t)text.length, 0, NULL);
        status = take_description(hub, description, error);
        json_decref(description);
    }
    free(text.text);
    return status;
}

/* All that an output may copy. Code and its vocabulary have no fixed names. */
static bool is_side_file(const char *name)
{
    return is_inner_path(name) && !name_matches(name, "*.index.json") &&
           (model_file_kind(name) != MODEL_FILE_NONE ||
            name_matches(name,
                         "*.json *.txt *.model *.py custom_generate/*.py [0-9]*_*/config.json "
                         "[0-9]*_*/model.safetensors [0-9]*_*/pytorch_model.bin"));
}

static bool has_shards(const char *folder)
{
    struct shard_list shards;
    struct quench_error ignored;
    if (shard_list_open(folder, &shards, &ignored) != QUENCH_OK)
        return false;
    bool whole = shards.present && shards.present == (int)json_object_size(shards.names);
    shard_list_close(&shards);
    return whole;
}

/* Whether the work could go ahead with what is cached, though side files might be missing. */
static bool has_essentials(const struct hub *hub, enum quench_fetch fetch)
{
    if (!hub->client.cache.commit[0] || !folder_has(hub->snapshot, "config.json"))
        return false;
    return fetch == QUENCH_FETCH_WEIGHTS
               ? has_shards(hub->snapshot)
               : fetch == QUENCH_FETCH_CONFIG ||
                     model_vocabulary_file(&(struct quench_model){.folder = hub->snapshot});
}

static bool has_side_files(const struct hub *hub)
{
    const char *name;
    json_t *unused;
    json_object_foreach(hub->files, name, unused)
    {
        if (is_side_file(name) && !folder_has(hub->snapshot, name))
            return false;
    }
    return hub->files != NULL;
}

/* The files that the hub lists and `wanted` accepts. */
static enum quench_status fetch_listed(struct hub *hub, bool (*wanted)(const char *name),
                                       struct quench_error *error)
{
    json_t *names = json_object(), *unused;
    enum quench_status status = names ? QUENCH_OK : FAIL_MEMORY(error);
    const char *name;
    json_object_foreach(hub->files, name, unused)
    {
        if (wanted(name) && json_object_set_new(names, name, json_null()))
            status = FAIL_MEMORY(error);
    }
    if (status == QUENCH_OK)
        status = download_files(&hub->client, hub->snapshot, names, error);
    json_decref(names);
    return status;
}

static bool is_config(const char *name)
{
    return strcmp(name, "config.json") == 0;
}

static bool is_single_shard(const char *name)
{
    return strcmp(name, SINGLE_SHARD) == 0;
}

static bool is_index(const char *name)
{
    return strcmp(name, SHARD_INDEX) == 0;
}

static enum quench_status require_file(const struct hub *hub, const char *name,
                                       struct quench_error *error)
{
    if (json_object_get(hub->files, name))
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s has no %s: quench reads transformers models whose weights are in "
                      "safetensors files, so look for such a copy of it",
                      hub->client.id, is_index(name) ? SINGLE_SHARD : name);
}

/* Fetches the index of a sharded model. */
static enum quench_status list_shards(struct hub *hub, struct shard_list *shards,
                                      struct quench_error *error)
{
    TRY(require_file(hub, SHARD_INDEX, error));
    TRY(fetch_listed(hub, is_index, error));
    return shard_list_open(hub->snapshot, shards, error);
}

static enum quench_status fetch_weights(struct hub *hub, struct quench_error *error)
{
    if (json_object_get(hub->files, SINGLE_SHARD))
        return fetch_listed(hub, is_single_shard, error);
    struct shard_list shards;
    TRY(list_shards(hub, &shards, error));
    enum quench_status status = download_files(&hub->client, hub->snapshot, shards.names, error);
    shard_list_close(&shards);
    return status;
}

/* A cache that cannot be written to does without the list. */
static enum quench_status adopt(struct hub *hub, struct quench_error *error)
{
    struct quench_error ignored;
    char *list = json_dumps(hub->files, JSON_COMPACT);
    if (list)
        save_in_folder(hub->notes, FILE_LIST, list, (int64_t)strlen(list), &ignored);
    free(list);
    return hub_cache_adopt(&hub->client.cache, error);
}

static enum quench_status complete_snapshot(struct hub *hub, enum quench_fetch fetch,
                                            struct quench_error *error)
{
    bool usable = has_essentials(hub, fetch);
    if (usable && (fetch == QUENCH_FETCH_CONFIG || has_side_files(hub)))
        return QUENCH_OK;
    hub->client.hasty = usable;
    enum quench_status status = refresh(hub, error);
    hub->client.hasty = false;
    if (status != QUENCH_OK)
        return usable && status != QUENCH_STOPPED && !hub->fresh ? QUENCH_OK : status;
    TRY(require_file(hub, "config.json", error));
    TRY(fetch_listed(hub, fetch == QUENCH_FETCH_CONFIG ? is_config : is_side_file, error));
    if (fetch == QUENCH_FETCH_WEIGHTS)
        TRY(fetch_weights(hub, error));
    return adopt(hub, error);
}

enum quench_status hub_fetch(struct hub *hub, enum quench_fetch fetch, char **folder,
                             struct quench_error *error)
{
    TRY(complete_snapshot(hub, fetch, error));
    *folder = string_copy(hub->snapshot);
    return *folder ? QUENCH_OK : FAIL_MEMORY(error);
}

static enum quench_status read_header(struct hub_client *client, const char *name,
                                      struct builder *start, struct quench_error *error)
{
    int64_t length;
    TRY(hub_client_read(client, name, 0, sizeof length, hub_sink_to_builder, start, error));
    memcpy(&length, start->text, sizeof length);
    if (length < 2 || length > LONGEST_HEADER)
        return FAIL_INPUT(error, "%s of %s is not a safetensors file", name, client->id);
    return hub_client_read(client, name, start->length, start->length + length, hub_sink_to_builder,
                           start, error);
}

/* Saves a shard's length and header, without the data, as `name` in `folder`. */
static enum quench_status download_header(struct hub_client *client, const char *folder,
                                          const char *name, struct quench_error *error)
{
    struct builder start = {0};
    snprintf(client->doing, sizeof client->doing, "reading the header of %s", name);
    client->done = client->total = 0;
    enum quench_status status = read_header(client, name, &start, error);
    if (status == QUENCH_OK)
        status = save_in_folder(folder, name, start.text, start.length, error);
    free(start.text);
    return status;
}

/* The index is written last: it tells that all the headers are there. */
static enum quench_status save_shard_headers(struct hub *hub, const struct shard_list *shards,
                                             struct quench_error *error)
{
    const char *name;
    json_t *unused;
    json_object_foreach(shards->names, name, unused)
    {
        if (!folder_has(hub->notes, name))
            TRY(download_header(&hub->client, hub->notes, name, error));
    }
    json_t *index = json_pack("{sO}", "weight_map", shards->weight_map);
    char *path = string_format("%s/" SHARD_INDEX, hub->notes);
    enum quench_status status =
        index && path ? json_file_save(path, index, error) : FAIL_MEMORY(error);
    json_decref(index);
    free(path);
    return status;
}

static enum quench_status complete_headers(struct hub *hub, struct quench_error *error)
{
    if (folder_has(hub->notes, SINGLE_SHARD) || folder_has(hub->notes, SHARD_INDEX))
        return QUENCH_OK;
    if (!hub->files) {
        TRY(refresh(hub, error));
        TRY(fetch_listed(hub, is_config, error));
        TRY(adopt(hub, error));
    }
    if (json_object_get(hub->files, SINGLE_SHARD))
        return download_header(&hub->client, hub->notes, SINGLE_SHARD, error);
    struct shard_list shards;
    TRY(list_shards(hub, &shards, error));
    enum quench_status status = save_shard_headers(hub, &shards, error);
    shard_list_close(&shards);
    return status;
}

enum quench_status hub_fetch_headers(struct hub *hub, char **folder, struct quench_error *error)
{
    TRY(complete_headers(hub, error));
    *folder = string_copy(hub->notes);
    return *folder ? QUENCH_OK : FAIL_MEMORY(error);
}
