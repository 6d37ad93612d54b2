#include "engine/text/hub/dataset.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "engine/base/folder.h"
#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/text/sources.h"

#define DESCRIPTION "description.json"

static const int64_t BLOCK = 512 * KIB;

/* Processes that read one data set take turns to write, as they would share a draft. */
static enum quench_status take_turn(const struct dataset *dataset, struct file *lock,
                                    struct quench_error *error)
{
    char *path = string_format("%s/quench.lock", dataset->client.cache.locks);
    enum quench_status status = path ? make_parent_folders(path, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = file_open(lock, path, FILE_UPDATE, error);
    if (status == QUENCH_OK)
        flock(lock->descriptor, LOCK_EX);
    free(path);
    return status;
}

static enum quench_status keep(const struct dataset *dataset, const char *path, const void *bytes,
                               int64_t count, struct quench_error *error)
{
    struct file lock;
    TRY(take_turn(dataset, &lock, error));
    enum quench_status status = file_save(path, bytes, count, error);
    file_close(&lock);
    return status;
}

/* ---- The name and the commit ---- */

/* Ends the text at `mark`, and gives what followed. */
static const char *cut_at(char *mark)
{
    if (!mark)
        return NULL;
    *mark = '\0';
    return mark + 1;
}

static enum quench_status parse_source(struct dataset *dataset, const char *source,
                                       struct quench_error *error)
{
    char *id = dataset->id = string_copy(source + strlen(HUB_SOURCE_PREFIX));
    if (!id)
        return FAIL_MEMORY(error);
    dataset->split = cut_at(strchr(id, ':'));
    dataset->revision = cut_at(strchr(id, '@'));
    char *slash = strchr(id, '/');
    dataset->config = cut_at(slash ? strchr(slash + 1, '/') : NULL);
    if (!hub_is_id(id) || (dataset->revision && !hub_is_revision(dataset->revision)) ||
        (dataset->config && !*dataset->config) || (dataset->split && !*dataset->split))
        return FAIL_INPUT(error,
                          "'%.200s' names no data set: write hf:OWNER/NAME:SPLIT, or in full "
                          "hf:OWNER/NAME/CONFIG@REVISION:SPLIT",
                          source);
    return QUENCH_OK;
}

static enum quench_status locate_notes(struct dataset *dataset, struct quench_error *error)
{
    free(dataset->notes);
    dataset->notes = hub_cache_notes(&dataset->client.cache);
    return dataset->notes ? QUENCH_OK : FAIL_MEMORY(error);
}

static enum quench_status find_commit(struct scanner *scanner, void *commit)
{
    if (!scanner_key_is(scanner, "sha"))
        return scanner_skip(scanner);
    json_t *value;
    TRY(scanner_tree(scanner, &value));
    if (json_is_string(value) && hub_is_word(json_string_value(value)))
        snprintf(commit, HUB_WORD_SIZE, "%s", json_string_value(value));
    json_decref(value);
    return QUENCH_OK;
}

static enum quench_status add_sibling(void *text, const char *name, struct quench_error *error)
{
    json_t *sibling = json_pack("{ss}", "rfilename", name);
    char *entry = json_dumps(sibling, JSON_COMPACT);
    if (entry)
        builder_format(text, ",%s", entry);
    json_decref(sibling);
    free(entry);
    return entry ? QUENCH_OK : FAIL_MEMORY(error);
}

/* The whole list of files goes into the description as a second "siblings". */
static enum quench_status complete_list(struct dataset *dataset, struct builder *text,
                                        struct quench_error *error)
{
    text->length = (char *)memrchr(text->text, '}', (size_t)text->length) - text->text;
    builder_format(text, ",\"siblings\":[{}");
    TRY(hub_client_list(&dataset->client, add_sibling, text, error));
    builder_format(text, "]}");
    return text->failed ? FAIL_MEMORY(error) : QUENCH_OK;
}

static enum quench_status keep_description(struct dataset *dataset, struct builder *text,
                                           struct quench_error *error)
{
    struct hub_cache *cache = &dataset->client.cache;
    struct input input;
    struct scanner scanner = {0};
    cache->commit[0] = '\0';
    enum quench_status status = input_open_memory(&input, "", text->text, text->length, error);
    if (status == QUENCH_OK)
        status = scanner_open_input(&scanner, &input, "");
    if (status == QUENCH_OK)
        status = scanner_each(&scanner, '{', find_commit, cache->commit);
    scanner_close(&scanner);
    input_close(&input);
    if (status == QUENCH_FAILED)
        return status;
    if (status != QUENCH_OK || !cache->commit[0])
        return FAIL(error, QUENCH_FAILED, "%s did not answer as a hub does: check HF_ENDPOINT",
                    hub_endpoint());
    TRY(complete_list(dataset, text, error));
    TRY(locate_notes(dataset, error));
    struct file lock;
    TRY(take_turn(dataset, &lock, error));
    status = save_in_folder(dataset->notes, DESCRIPTION, text->text, text->length, error);
    if (status == QUENCH_OK)
        status = hub_cache_adopt(cache, error);
    file_close(&lock);
    return status;
}

/* Descriptions are kept by commit, so a branch's name finds none and is asked about. */
static enum quench_status describe(struct dataset *dataset, struct quench_error *error)
{
    struct hub_cache *cache = &dataset->client.cache;
    TRY(hub_cache_open(cache, true, dataset->id, dataset->revision, error));
    if (dataset->revision)
        snprintf(cache->commit, sizeof cache->commit, "%s", dataset->revision);
    TRY(locate_notes(dataset, error));
    if (cache->commit[0] && folder_has(dataset->notes, DESCRIPTION))
        return QUENCH_OK;
    struct builder text = {0};
    enum quench_status status = hub_client_describe(&dataset->client, &text, error);
    if (status == QUENCH_OK)
        status = keep_description(dataset, &text, error);
    free(text.text);
    return status;
}

enum quench_status dataset_open(struct dataset *dataset, const char *source,
                                const struct quench_observer *observer, struct quench_error *error)
{
    *dataset = (struct dataset){0};
    TRY(parse_source(dataset, source, error));
    dataset->client =
        (struct hub_client){.id = dataset->id, .observer = observer, .is_dataset = true};
    TRY(describe(dataset, error));
    char *path = string_format("%s/" DESCRIPTION, dataset->notes);
    if (!path)
        return FAIL_MEMORY(error);
    struct scanner scanner;
    enum quench_status status = scanner_open(&scanner, path, "remove that file", error);
    if (status == QUENCH_OK)
        status = split_files_find(&dataset->files, &scanner, dataset->id, dataset->config,
                                  dataset->split);
    scanner_close(&scanner);
    free(path);
    return status;
}

void dataset_close(struct dataset *dataset)
{
    hub_client_close(&dataset->client);
    split_files_free(&dataset->files);
    free(dataset->notes);
    free(dataset->id);
    *dataset = (struct dataset){0};
}

static enum quench_status append_pinned(struct builder *list, const char *source,
                                        struct quench_error *error)
{
    if (!source_is_hub(source)) {
        builder_format(list, "%s", source);
        return QUENCH_OK;
    }
    struct dataset dataset;
    enum quench_status status = dataset_open(&dataset, source, NULL, error);
    if (status == QUENCH_OK)
        builder_format(list, HUB_SOURCE_PREFIX "%s%s%s@%s%s%s", dataset.id,
                       dataset.config ? "/" : "", dataset.config ? dataset.config : "",
                       dataset.client.cache.commit, dataset.split ? ":" : "",
                       dataset.split ? dataset.split : "");
    dataset_close(&dataset);
    return status;
}

enum quench_status dataset_pin_all(char **sources, struct quench_error *error)
{
    struct builder pinned = {0};
    enum quench_status status = QUENCH_OK;
    for (const char *rest = *sources; rest && status == QUENCH_OK;) {
        char *source = sources_take(&rest);
        status = source ? append_pinned(&pinned, source, error) : FAIL_MEMORY(error);
        builder_format(&pinned, "%s", rest ? "\n" : "");
        free(source);
    }
    if (status == QUENCH_OK && pinned.failed)
        status = FAIL_MEMORY(error);
    free(status == QUENCH_OK ? *sources : pinned.text);
    if (status == QUENCH_OK)
        *sources = pinned.text;
    return status;
}

/* ---- Blocks ---- */

struct arrival {
    struct builder bytes;
    int64_t first;
};

/* A server that ignores ranges starts from 0. */
static enum quench_status receive(void *context, int64_t position, const void *bytes, int64_t count,
                                  struct quench_error *error)
{
    struct arrival *arrival = context;
    int64_t early = min64(max64(arrival->first - position, 0), count);
    return hub_sink_to_builder(&arrival->bytes, max64(position - arrival->first, 0),
                               (const char *)bytes + early, count - early, error);
}

static bool has_size(const char *path, int64_t size)
{
    struct stat facts;
    return stat(path, &facts) == 0 && facts.st_size == size;
}

static enum quench_status fetch_block(struct dataset *dataset, const char *path, int64_t first,
                                      int64_t size, struct quench_error *error)
{
    struct arrival arrival = {.first = first};
    snprintf(dataset->client.doing, sizeof dataset->client.doing, "downloading from %s",
             dataset->id);
    enum quench_status status = hub_client_read(&dataset->client, dataset->file, first,
                                                first + size, receive, &arrival, error);
    if (status == QUENCH_OK)
        status = keep(dataset, path, arrival.bytes.text, size, error);
    free(arrival.bytes.text);
    return status;
}

static enum quench_status read_kept(const char *path, int64_t offset, void *bytes, int64_t count,
                                    struct quench_error *error)
{
    struct file file;
    TRY(file_open(&file, path, FILE_READ, error));
    enum quench_status status = file_read(&file, offset, bytes, count, error);
    file_close(&file);
    return status;
}

/* A block below 0 is the file of the size. NULL when memory runs out. */
static char *path_of(const struct dataset *dataset, int64_t block)
{
    uint64_t hash = hash_string(0, dataset->file);
    return block < 0 ? string_format("%s/%016" PRIx64 ".size", dataset->notes, hash)
                     : string_format("%s/%016" PRIx64 ".%" PRId64, dataset->notes, hash, block);
}

static enum quench_status read_blocks(const struct input *input, int64_t offset, void *bytes,
                                      int64_t count)
{
    struct dataset *dataset = input->context;
    enum quench_status status = QUENCH_OK;
    for (int64_t done = 0, part; done < count && status == QUENCH_OK; done += part) {
        int64_t inside = (offset + done) % BLOCK, first = offset + done - inside;
        int64_t size = min64(BLOCK, input->size - first);
        part = min64(count - done, size - inside);
        char *path = path_of(dataset, first / BLOCK);
        status = !path                  ? FAIL_MEMORY(input->error)
                 : has_size(path, size) ? QUENCH_OK
                                        : fetch_block(dataset, path, first, size, input->error);
        if (status == QUENCH_OK)
            status = read_kept(path, inside, (char *)bytes + done, part, input->error);
        free(path);
    }
    return status;
}

static enum quench_status find_size(struct dataset *dataset, const char *path, int64_t *size,
                                    struct quench_error *error)
{
    if (has_size(path, sizeof *size))
        return read_kept(path, 0, size, sizeof *size, error);
    struct http_response facts;
    TRY(hub_client_examine(&dataset->client, dataset->file, &facts, error));
    *size = facts.size;
    return keep(dataset, path, size, sizeof *size, error);
}

/* A file that the Python client has fetched whole is read from its snapshot. */
enum quench_status dataset_open_file(struct dataset *dataset, int index, struct input *input,
                                     struct quench_error *error)
{
    const struct hub_cache *cache = &dataset->client.cache;
    dataset->file = dataset->files.names[index];
    *input = (struct input){.error = error, .read = read_blocks, .context = dataset};
    char *whole = string_format("%s/snapshots/%s/%s", cache->folder, cache->commit, dataset->file);
    char *path = path_of(dataset, -1);
    enum quench_status status = !whole || !path ? FAIL_MEMORY(error)
                                : folder_has("", whole)
                                    ? input_open_file(input, whole, error)
                                    : find_size(dataset, path, &input->size, error);
    free(whole);
    free(path);
    free(input->name);
    input->name = string_format(HUB_SOURCE_PREFIX "%s:%s", dataset->id, dataset->file);
    return input->name ? status : FAIL_MEMORY(error);
}
