#include "engine/run/provenance.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/audit/file_set.h"
#include "engine/base/folder.h"
#include "engine/base/string.h"
#include "engine/formats/parts.h"
#include "engine/model/files.h"
#include "engine/run/unhashed.h"

static enum quench_status hash_output(struct provenance *provenance,
                                      const struct quench_observer *observer,
                                      struct quench_error *error)
{
    struct file_set files = {0};
    TRY(file_set_add_output(&files, provenance->path, error));
    provenance->stamp = files.stamp;
    uint64_t key = stamp_hash(files.stamp);
    TRY(store_recall_hash(provenance->store, key, &provenance->fingerprint, error));
    if (provenance->fingerprint)
        return QUENCH_OK;
    stamp_settle(files.stamp);
    files = (struct file_set){.reads = true, .reading = {observer, "hashing the output"}};
    TRY(file_set_add_output(&files, provenance->path, error));
    TRY(provenance_check_current(provenance, error));
    provenance->fingerprint = files.hash;
    return store_remember_hash(provenance->store, key, files.hash, error);
}

enum quench_status provenance_check_current(const struct provenance *provenance,
                                            struct quench_error *error)
{
    struct file_set files = {0};
    TRY(file_set_add_output(&files, provenance->path, error));
    if (stamp_hash(files.stamp) == stamp_hash(provenance->stamp))
        return QUENCH_OK;
    return FAIL_INPUT(error, "%s changed while it was being read: try again", provenance->path);
}

/* A split file goes by the name that its parts derive from, which may lack the extension. */
static enum quench_status find_by_path(const struct provenance *provenance, int64_t *run,
                                       struct quench_error *error)
{
    struct quench_store *store = provenance->store;
    TRY(store_find_output(store, provenance->path, provenance->fingerprint, run, error));
    char *whole = parts_whole_path(provenance->path);
    enum quench_status status = whole ? QUENCH_OK : FAIL_MEMORY(error);
    if (status == QUENCH_OK && !*run && strcmp(whole, provenance->path) != 0) {
        status = store_find_output(store, whole, provenance->fingerprint, run, error);
        *strrchr(whole, '.') = '\0';
        if (status == QUENCH_OK && !*run)
            status = store_find_output(store, whole, provenance->fingerprint, run, error);
    }
    free(whole);
    return status;
}

enum quench_status provenance_find(struct provenance *provenance, int64_t run,
                                   const struct quench_observer *observer,
                                   struct quench_error *error)
{
    int64_t id = run;
    TRY(hash_output(provenance, observer, error));
    if (!id)
        TRY(find_by_path(provenance, &id, error));
    if (!id)
        return QUENCH_OK;
    TRY(store_load_run(provenance->store, id, &provenance->stored, error));
    const struct quench_run *found = &provenance->stored->run;
    bool same = found->output_fingerprint == provenance->fingerprint;
    if (!found->output_fingerprint)
        TRY(unhashed_check_output(provenance->store, found, &same, error));
    if (same)
        return QUENCH_OK;
    store_run_free(provenance->stored);
    provenance->stored = NULL;
    if (!run)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s has been changed or replaced since run %" PRId64 " wrote it: to measure "
                      "what is there now, give that path and a --reference",
                      provenance->path, run);
}

enum quench_status provenance_check_source(const struct provenance *provenance,
                                           struct identity *source,
                                           const struct quench_observer *observer,
                                           enum source_verdict *verdict, struct quench_error *error)
{
    const struct quench_run *run = &provenance->stored->run;
    if (!run->output_fingerprint)
        return unhashed_check_source(run, source->model, observer, verdict, error);
    TRY(identity_complete(source, observer, error));
    *verdict =
        identity_fingerprint(source) == run->source_fingerprint ? SOURCE_SAME : SOURCE_DIFFERS;
    return QUENCH_OK;
}

struct weighing {
    const char *folder;
    int64_t bytes;
};

static enum quench_status weigh(void *context, const char *name, struct quench_error *error)
{
    (void)error;
    struct weighing *weighing = context;
    if (name_matches(name, "*.safetensors params_shard_*.bin"))
        weighing->bytes +=
            model_file_bytes(&(struct quench_model){.folder = (char *)weighing->folder}, name);
    return QUENCH_OK;
}

/* A folder's scheme is what its config says, as far as quench has a name for that. */
static enum quench_status add_folder(const struct provenance *provenance, struct quench_run record,
                                     int64_t parameters, int64_t *run, struct quench_error *error)
{
    struct weighing weighing = {provenance->path, 0};
    struct quench_recipe *recipe;
    TRY(folder_visit(provenance->path, NULL, weigh, &weighing, error));
    if (quench_recipe_load(provenance->path, &recipe, error) == QUENCH_FAILED)
        return QUENCH_FAILED;
    char yaml[64];
    record.format = recipe ? quench_recipe_get(recipe, "format") : "dense";
    record.scheme = recipe ? quench_recipe_get(recipe, "scheme") : "unknown";
    snprintf(yaml, sizeof yaml, "format: %s\n", record.format);
    record.recipe = yaml;
    record.output_bytes = weighing.bytes;
    record.bits_per_weight = 8 * (double)weighing.bytes / (double)parameters;
    enum quench_status status = store_add_run(provenance->store, &record, NULL, run, error);
    quench_recipe_free(recipe);
    return status;
}

enum quench_status provenance_add_external(const struct provenance *provenance,
                                           const struct identity *source, int64_t *run,
                                           struct quench_error *error)
{
    const struct quench_model_info *model = &source->model->info;
    struct quench_run record = {.status = QUENCH_RUN_DONE,
                                .name = path_name(provenance->path),
                                .model = model->source,
                                .output = provenance->path,
                                .recipe = "format: gguf\n",
                                .method = METHOD_EXTERNAL,
                                .format = "gguf",
                                .source_fingerprint = identity_fingerprint(source),
                                .output_fingerprint = provenance->fingerprint,
                                .layer_count = model->layer_count,
                                .layers_done = model->layer_count,
                                .fraction = 1};
    if (path_is_folder(provenance->path))
        return add_folder(provenance, record, model->parameters, run, error);
    struct quench_gguf *file;
    TRY(quench_gguf_open(provenance->path, &file, error));
    const struct quench_gguf_info *info = quench_gguf_info(file);
    char *output =
        info->part_count > 1 ? parts_whole_path(provenance->path) : string_copy(provenance->path);
    record.name = output ? path_name(output) : NULL;
    record.output = output;
    record.scheme = info->scheme;
    record.output_bytes = info->bytes;
    record.bits_per_weight = info->bits_per_weight;
    enum quench_status status =
        output ? store_add_run(provenance->store, &record, NULL, run, error) : FAIL_MEMORY(error);
    free(output);
    quench_gguf_close(file);
    return status;
}
