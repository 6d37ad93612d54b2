#include "engine/run/run_context.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/file_set.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/model/adapter.h"
#include "engine/run/advice.h"
#include "engine/run/commit.h"
#include "engine/run/job_message.h"
#include "engine/run/overlap.h"
#include "engine/run/rank0_server.h"
#include "engine/run/reuse.h"
#include "engine/run/seal.h"
#include "engine/run/state_file.h"
#include "engine/team/ranks.h"
#include "engine/text/sink_samples.h"

/* Slow work outside the pipeline, which reports through a struct quench_observer. */
struct errand {
    struct sitting *sitting;
    const char *phase;
    enum quench_status status;
    struct quench_error error;
};

static bool observe(void *context, const char *what, int64_t done, int64_t total)
{
    struct errand *errand = context;
    progress_tell(&errand->sitting->progress, what, done, total);
    errand->status = ledger_tick(errand->sitting, errand->phase, &errand->error);
    return errand->status == QUENCH_OK;
}

/* An observer can only say "stop", so the errand keeps the true reason. */
static enum quench_status errand_outcome(const struct errand *errand, enum quench_status status,
                                         struct quench_error *error)
{
    if (errand->status == QUENCH_OK)
        return status;
    *error = errand->error;
    return errand->status;
}

enum quench_status sitting_plan(const struct quench_run *run,
                                const struct quench_resources *resources,
                                const struct quench_observer *observer, struct quench_model **model,
                                struct quench_plan **plan, struct quench_error *error)
{
    TRY(quench_model_open(run->model, QUENCH_FETCH_WEIGHTS, observer, model, error));
    struct quench_recipe *recipe;
    TRY(quench_recipe_parse(run->recipe, &recipe, error));
    /* "best" may have come to mean another method since the run began. */
    enum quench_status status = quench_recipe_set(recipe, "method", run->method, error);
    if (status == QUENCH_OK)
        status = quench_plan_make(*model, recipe, resources, run->output, plan, error);
    quench_recipe_free(recipe);
    TRY(status);
    TRY(allotment_check_device(&(*plan)->allotment, error));
    return quench_plan_check(*plan, error);
}

static enum quench_status load_samples(struct sitting *sitting, struct quench_error *error)
{
    struct errand errand = {.sitting = sitting, .phase = "tokenizing"};
    struct quench_observer observer = {observe, &errand};
    struct samples *samples = &sitting->samples;
    struct notes notes = {0};
    memory_trim();
    enum quench_status status =
        samples_load(sitting->plan->model, &sitting->plan->resolution.calibration, &observer,
                     samples, &notes, error);
    status = errand_outcome(&errand, status, error);
    for (int64_t i = 0; i < notes.count && status == QUENCH_OK; i++)
        status = ledger_warn(sitting, notes.items[i].text, error);
    notes_free(&notes);
    TRY(status);
    TRY(overlap_remember(sitting->store, samples, error));
    struct calibration_label *label = &sitting->plan->resolution.blueprint.calibration;
    label->samples = samples->count;
    label->longest = samples->longest;
    if (sitting->plan->conversion.method->adds_openers)
        TRY(openers_add(samples, sitting->model->info.vocabulary_size, error));
    plan_forecast_for(sitting->plan, samples);
    return QUENCH_OK;
}

struct identity plan_identity(const struct quench_plan *plan, struct quench_store *store)
{
    return (struct identity){store, plan->model,
                             .imatrix = plan->resolution.imatrix_path ? &plan->imatrix.file : NULL};
}

enum quench_status sitting_hash_source(struct sitting *sitting, struct quench_error *error)
{
    struct errand errand = {.sitting = sitting, .phase = "hashing"};
    struct quench_observer observer = {observe, &errand};
    return errand_outcome(&errand, identity_complete(&sitting->identity, &observer, error), error);
}

/* With nothing to show what a run's modules were made from, it starts over. */
static enum quench_status start_over(struct sitting *sitting, struct quench_error *error)
{
    if (sitting->has_results)
        TRY(ledger_warn(sitting,
                        "the finished modules came from another version of quench, which did not "
                        "hash its source, and are made again",
                        error));
    sitting->has_results = false;
    sitting->run.layers_reused = 0;
    TRY(store_forget_results(sitting->store, sitting->run.id, error));
    return partial_clear(&sitting->partial, false, error);
}

static enum quench_status check_inputs(struct sitting *sitting,
                                       const struct quench_observer *observer,
                                       struct quench_error *error)
{
    struct quench_run *run = &sitting->run;
    struct identity *identity = &sitting->identity;
    uint64_t calibration = sitting->samples.fingerprint;
    enum identity_match match = IDENTITY_UNRECORDED;
    *identity = plan_identity(sitting->plan, sitting->store);
    TRY(identity_open(identity, observer, error));
    if (identity->imatrix)
        TRY(imatrix_scan(&sitting->plan->imatrix, &calibration, error));
    if (sitting->has_results)
        TRY(identity_resume(identity, run->id, observer, &match, error));
    const char *changed = match == IDENTITY_DIFFERS ? "the source model or its adapter has"
                          : identity->imatrix       ? "the importance matrix has"
                                                    : "the calibration tokens have";
    if (match == IDENTITY_UNRECORDED)
        TRY(start_over(sitting, error));
    else if (match == IDENTITY_DIFFERS || calibration != run->token_fingerprint)
        return FAIL_INPUT(error,
                          "%s changed since run %" PRId64 " began, so its finished layers would "
                          "not match the rest: undo the change, or 'quench cancel %" PRId64
                          "' and start again",
                          changed, run->id, run->id);
    run->token_fingerprint = calibration;
    TRY(store_settle_move(sitting->store, run->id, true, error));
    /* Rank 0 does not see what the others read. Beside calibration, a small model costs nothing. */
    if (sitting->plan->fit.setup.ranked ||
        (sitting->plan->conversion.calibrated && sitting->model->info.bytes <= GIB))
        TRY(identity_complete(identity, observer, error));
    sitting->inputs_checked = true;
    return QUENCH_OK;
}

static enum quench_status describe_run(struct sitting *sitting, struct quench_error *error)
{
    const struct quench_plan *plan = sitting->plan;
    struct quench_run *run = &sitting->run;
    char ranks[24] = "";
    if (plan->summary.rank_count > 1)
        snprintf(ranks, sizeof ranks, ", %d ranks", plan->summary.rank_count);
    snprintf(sitting->kernels, sizeof sitting->kernels, "%.96s (%.96s)%s", plan->summary.device,
             devices_variant(&plan->allotment.devices), ranks);
    run->kernels = sitting->kernels;
    run->calibration_tokens = plan->summary.calibration_tokens;
    run->predicted_seconds = plan->summary.seconds;
    run->predicted_ram_bytes = plan->summary.ram_peak_bytes;
    for (int64_t i = 0; i < plan->notes.count; i++)
        if (plan->notes.items[i].severity == QUENCH_WARNING)
            TRY(store_add_warning(sitting->store, run->id, plan->notes.items[i].text, error));
    return QUENCH_OK;
}

static enum quench_status record_module(void *context, int module,
                                        const struct quench_module_result *result,
                                        struct quench_error *error)
{
    struct sitting *sitting = context;
    uint64_t checksum;
    pthread_mutex_lock(&sitting->lock);
    enum quench_status status = checksum_module(sitting, module, &checksum, error);
    if (status == QUENCH_OK)
        status = ledger_add(sitting, module, result, checksum, error);
    pthread_mutex_unlock(&sitting->lock);
    return status;
}

static enum quench_status record_similarity(void *context,
                                            const struct quench_similarity *similarity,
                                            struct quench_error *error)
{
    struct sitting *sitting = context;
    pthread_mutex_lock(&sitting->lock);
    enum quench_status status = ledger_commit(sitting, error); /* of the weights that it rests on */
    if (status == QUENCH_OK && !sitting->inputs_touched)
        status = store_put_similarity(sitting->store, sitting->run.id,
                                      sitting->layer_keys[similarity->layer], similarity, error);
    pthread_mutex_unlock(&sitting->lock);
    return status;
}

static void restore(void *context, const struct snapshot *snapshot)
{
    state_file_restore(((struct sitting *)context)->partial.folder, snapshot);
}

static bool lies_at(const struct file *file, const char *path)
{
    size_t length = strlen(path);
    return file->path && string_starts_with(file->path, path) && strchr("/", file->path[length]);
}

static bool holds_weights(const void *context, const char *path)
{
    const struct sitting *sitting = context;
    for (int i = 0; i < sitting->output.layout.file_count; i++)
        if (lies_at(&sitting->output.files[i], path))
            return true;
    return lies_at(&sitting->emitted.file, path);
}

static enum quench_status open_output(struct sitting *sitting, struct quench_error *error)
{
    const struct resolution *resolution = &sitting->plan->resolution;
    TRY(plan_check_disk(sitting->plan, partial_used_bytes(&sitting->partial), error));
    TRY(seal_reserve(sitting->plan, error));
    TRY(output_open(&sitting->output, resolution->container, &resolution->blueprint,
                    sitting->partial.data, error));
    TRY(emitted_open(&sitting->emitted, &sitting->output, error));
    if (!sitting->has_results)
        return QUENCH_OK;
    /* Since the last job, the source may have lost side files, or the output changed its name. */
    TRY(partial_prune(&sitting->partial, holds_weights, sitting, error));
    return resolution->container->bare_files
               ? QUENCH_OK
               : resolution->container->write_frame(&sitting->output, error);
}

static enum quench_status open_conversion(struct sitting *sitting, struct quench_error *error)
{
    const struct quench_plan *plan = sitting->plan;
    struct conversion *conversion = &sitting->conversion;
    int count = sitting->model->info.module_count;
    bool *finished = NEW(bool, count);
    sitting->keys = NEW(uint64_t, count);
    sitting->layer_keys = NEW(uint64_t, sitting->model->info.layer_count);
    *conversion = plan->conversion;
    conversion->finished = finished;
    conversion->compared = NEW(bool, sitting->model->info.layer_count);
    conversion->output = &sitting->output;
    conversion->emitted = &sitting->emitted;
    conversion->journal = (struct journal){.record = record_module,
                                           .wants = state_file_is_due,
                                           .keep = state_file_keep,
                                           .restore = restore,
                                           .compare = record_similarity,
                                           .context = sitting};
    if (!finished || !conversion->compared || !sitting->keys || !sitting->layer_keys)
        return FAIL_MEMORY(error);
    salvage_make_keys(sitting);
    TRY(salvage_own(sitting, error));
    /* A correction needs statistics that a copied module would not bring. */
    if (!plan->resources.no_reuse && !plan->summary.adapter_bytes)
        TRY(salvage_earlier(sitting, error));
    if (!plan->conversion.calibrated)
        return QUENCH_OK;
    TRY(salvage_similarities(sitting, !plan->resources.no_reuse, error));
    conversion->start = state_file_waypoint(sitting);
    return QUENCH_OK;
}

/* The lead tells of the progress. The others keep the ledger going while it waits for them. */
static enum quench_status step(void *context, const struct position *position,
                               struct quench_error *error)
{
    struct sitting *sitting = context;
    bool leads = position->worker == 0;
    pthread_mutex_lock(&sitting->lock);
    if (leads)
        progress_move(&sitting->progress, position);
    enum quench_status status =
        ledger_tick(sitting, leads ? position->phase : sitting->timed_phase, error);
    pthread_mutex_unlock(&sitting->lock);
    return status;
}

static enum quench_status lead_ranks(struct sitting *sitting, struct engagement engagement,
                                     struct conversion *conversion, struct quench_error *error)
{
    struct desk desk = {.conversion = conversion, .monitor = engagement.monitor};
    struct team team = ranks_team();
    TRY(desk_open(&desk, error));
    briefing_give(sitting);
    engagement.ranks = &team;
    enum quench_status status = pipeline_run(&engagement, conversion_task(conversion), error);
    /* On NFS the partial folder cannot be removed while they have scratch files open in it. */
    ranks_wait();
    desk_close(&desk);
    sitting->followers_peak_bytes = desk.peak_bytes;
    return status;
}

static enum quench_status quantize(struct sitting *sitting, struct quench_error *error)
{
    const struct quench_plan *plan = sitting->plan;
    struct conversion conversion = sitting->conversion;
    struct task task = conversion_task(&conversion);
    double left = pipeline_count(&plan->fit.setup, task, NULL).seconds + plan_copying_seconds(plan);
    progress_begin(&sitting->progress, plan->summary.seconds, left);
    TRY(ledger_commit(sitting, error));
    memory_trim();
    /* The ledger goes on marking modules in the sitting's own list. */
    int count = sitting->model->info.module_count;
    conversion.finished = NEW(bool, count);
    if (!conversion.finished)
        return FAIL_MEMORY(error);
    memcpy(conversion.finished, sitting->conversion.finished, (size_t)count * sizeof(bool));
    const char *scratch = plan->resources.scratch;
    struct engagement engagement = {.setup = plan->fit.setup,
                                    .demand = plan->fit.demand,
                                    .samples = &sitting->samples,
                                    .scratch_folder = scratch ? scratch : sitting->partial.folder,
                                    .monitor = {step, sitting}};
    enum quench_status status = engagement.setup.ranked
                                    ? lead_ranks(sitting, engagement, &conversion, error)
                                    : pipeline_run(&engagement, task, error);
    free(conversion.finished);
    return status;
}

static enum quench_status finish_output(struct sitting *sitting, struct quench_error *error)
{
    const struct output *output = &sitting->output;
    struct errand errand = {.sitting = sitting, .phase = "copying"};
    struct quench_observer observer = {observe, &errand};
    if (output->container->write_rest)
        TRY(errand_outcome(&errand, output->container->write_rest(output, &observer, error),
                           error));
    TRY(output_sync(output, error));
    TRY(sitting_hash_source(sitting, error));
    TRY(ledger_commit(sitting, error));
    TRY(ledger_check_inputs(sitting, error));
    sitting->inputs_checked = false; /* nothing more is read from them */
    errand.phase = "sealing";
    TRY(errand_outcome(&errand, seal_output(sitting, &observer, error), error));
    TRY(ledger_commit(sitting, error));
    return advice_give(sitting, error);
}

/* The base's own hash is kept for the manifest. */
static enum quench_status hash_tokenizers(struct sitting *sitting, uint64_t *hash,
                                          struct quench_error *error)
{
    const struct quench_model *model = sitting->plan->model;
    struct file_set files = {.reads = true};
    TRY(file_set_add_tokenizer(&files, model->folder, error));
    sitting->tokenizer = files.hash;
    if (model->adapter)
        TRY(file_set_add_tokenizer(&files, model->adapter->folder, error));
    *hash = files.hash;
    return QUENCH_OK;
}

/* The tokenizer is read for the samples, and again for the output. */
static enum quench_status prepare(struct sitting *sitting, const struct quench_resources *resources,
                                  struct quench_error *error)
{
    struct errand errand = {.sitting = sitting, .phase = "preparing"};
    struct quench_observer observer = {observe, &errand};
    uint64_t tokenizer, again;
    TRY(errand_outcome(
        &errand,
        sitting_plan(&sitting->run, resources, &observer, &sitting->model, &sitting->plan, error),
        error));
    TRY(store_set_resources(sitting->store, sitting->run.id, resources, error));
    TRY(hash_tokenizers(sitting, &tokenizer, error));
    if (sitting->plan->conversion.calibrated)
        TRY(load_samples(sitting, error));
    TRY(errand_outcome(&errand, check_inputs(sitting, &observer, error), error));
    TRY(describe_run(sitting, error));
    TRY(open_output(sitting, error));
    TRY(hash_tokenizers(sitting, &again, error));
    sitting->inputs_touched |= again != tokenizer;
    return ledger_check_inputs(sitting, error);
}

enum quench_status sitting_convert(struct sitting *sitting,
                                   const struct quench_resources *resources,
                                   struct quench_error *error)
{
    TRY(prepare(sitting, resources, error));
    TRY(open_conversion(sitting, error));
    TRY(quantize(sitting, error));
    return finish_output(sitting, error);
}

void sitting_release(struct sitting *sitting)
{
    emitted_close(&sitting->emitted);
    output_close(&sitting->output);
    samples_free(&sitting->samples);
    quench_plan_free(sitting->plan);
    quench_model_close(sitting->model);
    free(sitting->conversion.finished);
    free(sitting->conversion.compared);
    free(sitting->keys);
    free(sitting->layer_keys);
    free(sitting->waiting);
    free(sitting->transfer);
    partial_close(&sitting->partial);
}
