#include "engine/run/ladder.h"

#include <string.h>

#include "engine/audit/checksum.h"
#include "engine/audit/listing.h"
#include "engine/base/hash.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/formats/parts.h"
#include "engine/run/probe_key.h"
#include "engine/store/region.h"
#include "engine/text/sources.h"

#define KEY_FORMAT "ladder in %s"

static char *pin(const char *path, const char *context)
{
    (void)context;
    return path_absolute(path);
}

enum quench_status ladder_remember(struct quench_store *store, const char *folder,
                                   const struct quench_ladder_request *request,
                                   struct quench_error *error)
{
    char *text = request->text ? sources_map(request->text, pin, NULL) : NULL;
    json_t *record =
        json_pack("{s[] sb ss* sI sI ss* ss*}", "runs", "eval", !request->no_eval, "text", text,
                  "samples", (json_int_t)request->samples, "seq_len", (json_int_t)request->seq_len,
                  "base_model", request->base_model, "license", request->license);
    bool whole = record && !text == !request->text;
    for (int i = 0; whole && i < request->rung_count; i++)
        whole = !request->rungs[i].run ||
                json_array_append_new(json_object_get(record, "runs"),
                                      json_integer(request->rungs[i].run)) == 0;
    char *key = string_format(KEY_FORMAT, folder), *value = whole ? json_dumps(record, 0) : NULL;
    enum quench_status status =
        key && value ? quench_store_remember(store, key, value, error) : FAIL_MEMORY(error);
    json_decref(record);
    free(text);
    free(key);
    free(value);
    return status;
}

/* *record is NULL unless the run is a rung. */
static enum quench_status recall(struct quench_store *store, const struct quench_run *run,
                                 json_t **record, struct quench_error *error)
{
    char *folder = path_parent(run->output), *value = NULL;
    char *key = folder ? string_format(KEY_FORMAT, folder) : NULL;
    enum quench_status status =
        key ? quench_store_recall(store, key, &value, error) : FAIL_MEMORY(error);
    json_t *found = value ? json_loads(value, 0, NULL) : NULL;
    const json_t *runs = json_object_get(found, "runs");
    *record = NULL;
    for (size_t i = 0; !*record && i < json_array_size(runs); i++)
        if (json_integer_value(json_array_get(runs, i)) == run->id)
            *record = json_incref(found);
    json_decref(found);
    free(folder);
    free(key);
    free(value);
    return status;
}

/* ---- What is left to do ---- */

struct owned_ladder {
    struct quench_ladder ladder; /* first, so that one pointer is the other */
    struct region region;
    json_t *record;
};

static enum quench_status survey(struct quench_store *store, struct owned_ladder *owned,
                                 const struct quench_resources *given, struct quench_error *error)
{
    struct quench_ladder *ladder = &owned->ladder;
    const json_t *record = owned->record, *runs = json_object_get(record, "runs");
    int64_t count = (int64_t)json_array_size(runs);
    int64_t *waiting = REGION_NEW(&owned->region, int64_t, 2 * count), *done = waiting + count;
    struct quench_eval_output *outputs =
        REGION_NEW(&owned->region, struct quench_eval_output, count);
    TRY(region_status(&owned->region, error));
    *ladder = (struct quench_ladder){
        .waiting = waiting,
        .eval = {outputs, .text = json_string_value(json_object_get(record, "text")),
                 .samples = json_whole(record, "samples", 0),
                 .seq_len = json_whole(record, "seq_len", 0), .only_missing = true},
        .card = {done, .whole_folder = true,
                 .base_model = json_string_value(json_object_get(record, "base_model")),
                 .license = json_string_value(json_object_get(record, "license"))}};
    for (int64_t i = 0; i < count; i++) {
        struct stored_run *stored;
        enum quench_status status = store_load_run(
            store, json_integer_value(json_array_get(runs, (size_t)i)), &stored, error);
        if (status == QUENCH_BAD_INPUT) /* deleted */
            continue;
        TRY(status);
        const struct quench_run *run = &stored->run;
        char *folder = path_parent(run->output);
        owned->region.failed |= !folder;
        ladder->card.folder = region_text(&owned->region, folder ? folder : "");
        ladder->failed_count += run->status == QUENCH_RUN_FAILED;
        ladder->busy |= run->status == QUENCH_RUN_RUNNING;
        if (run->status == QUENCH_RUN_QUEUED || run->status == QUENCH_RUN_INTERRUPTED)
            waiting[ladder->waiting_count++] = run->id;
        if (run->status == QUENCH_RUN_DONE && parts_taken(run->output)) {
            outputs[ladder->card.run_count] =
                (struct quench_eval_output){region_text(&owned->region, run->output), run->id};
            done[ladder->card.run_count++] = run->id;
            struct quench_resources merged = resources_merged(stored->resources, given);
            resources_free(&ladder->resources);
            owned->region.failed |= !resources_copy(&ladder->resources, &merged);
        }
        free(folder);
        store_run_free(stored);
    }
    if (json_is_true(json_object_get(record, "eval")))
        ladder->eval.output_count = ladder->card.run_count;
    return region_status(&owned->region, error);
}

enum quench_status quench_ladder_find(struct quench_store *store, int64_t run,
                                      const struct quench_resources *resources,
                                      struct quench_ladder **result, struct quench_error *error)
{
    struct stored_run *stored;
    *result = NULL;
    TRY(store_load_run(store, run, &stored, error));
    struct owned_ladder *owned = NEW(struct owned_ladder, 1);
    enum quench_status status =
        owned ? recall(store, &stored->run, &owned->record, error) : FAIL_MEMORY(error);
    store_run_free(stored);
    if (status == QUENCH_OK && owned->record)
        status = survey(store, owned, resources, error);
    if (status == QUENCH_OK && owned->record)
        *result = &owned->ladder;
    else
        quench_ladder_free((struct quench_ladder *)owned);
    return status;
}

void quench_ladder_free(struct quench_ladder *ladder)
{
    struct owned_ladder *owned = (struct owned_ladder *)ladder;
    if (!owned)
        return;
    resources_free(&ladder->resources);
    json_decref(owned->record);
    region_free(&owned->region);
    free(owned);
}

/* ---- Sharing ---- */

enum quench_status ladder_load_samples(struct quench_store *store, const struct quench_run *run,
                                       const struct quench_plan *plan,
                                       const struct quench_observer *observer,
                                       struct samples *samples, struct notes *notes,
                                       struct quench_error *error)
{
    const struct sample_request *request = &plan->resolution.calibration;
    json_t *record;
    TRY(recall(store, run, &record, error));
    int64_t first = json_integer_value(json_array_get(json_object_get(record, "runs"), 0));
    json_decref(record);
    if (!first || plan->resources.no_reuse)
        return samples_load(plan->model, request, observer, samples, notes, error);
    struct stamp stamp;
    uint64_t key;
    TRY(probe_key_stamp(plan->model, plan->recipe, &stamp, &key, error));
    const int64_t choices[] = {first, request->count, request->length, (int64_t)request->seed};
    key = hash_bytes(key, choices, sizeof choices);
    TRY(store_get_samples(store, key, samples, notes, error));
    if (samples->count)
        return QUENCH_OK;
    stamp_settle(stamp);
    TRY(samples_load(plan->model, request, observer, samples, notes, error));
    return store_put_samples(store, key, samples, notes, error);
}

static enum quench_status checksum_at(const char *path, uint64_t *checksum,
                                      struct quench_error *error)
{
    struct file file;
    TRY(file_open(&file, path, FILE_READ, error));
    enum quench_status status =
        checksum_of_file(&file, (struct piece){0, file_size(&file)}, (struct piece){0},
                         &(struct reading){0}, checksum, error);
    file_close(&file);
    return status;
}

static enum quench_status merge_files(const char *own, const char *shared,
                                      struct quench_error *error)
{
    uint64_t checksums[2];
    if (!path_exists(shared))
        return path_rename(own, shared, error);
    TRY(checksum_at(own, &checksums[0], error));
    TRY(checksum_at(shared, &checksums[1], error));
    return checksums[0] == checksums[1] ? path_remove(own, error) : QUENCH_OK;
}

enum quench_status ladder_share_mmproj(struct quench_store *store, const struct quench_run *run,
                                       struct quench_error *error)
{
    json_t *record = NULL;
    char *own = parts_mmproj_path(run->output), *shared = listing_shared_mmproj(run->output);
    enum quench_status status = !own || !shared    ? FAIL_MEMORY(error)
                                : path_exists(own) ? recall(store, run, &record, error)
                                                   : QUENCH_OK;
    if (record && strcmp(own, shared) != 0)
        status = merge_files(own, shared, error);
    json_decref(record);
    free(own);
    free(shared);
    return status;
}
