#include "engine/run/run_context.h"
#include "engine/formats/gguf_source/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/file_set.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/model/adapter.h"
#include "engine/recipe/serving.h"
#include "engine/run/advice.h"
#include "engine/run/commit.h"
#include "engine/run/job_message.h"
#include "engine/run/ladder.h"
#include "engine/run/overlap.h"
#include "engine/run/rank0_server.h"
#include "engine/run/reuse.h"
#include "engine/run/seal.h"
#include "engine/run/state_file.h"
#include "engine/team/ranks.h"
#include "engine/text/sink_samples.h"

enum quench_status run_open_plan(const struct quench_run *run,
                                 const struct quench_resources *resources,
                                 const struct quench_observer *observer,
                                 struct quench_model **model, struct quench_plan **plan,
                                 struct quench_error *error)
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
    quench_plan_try_cards(*plan);
    TRY(allotment_check_device(&(*plan)->allotment, error));
    /* A run that was once accepted is finished, whatever has since been learnt of the servers. */
    serving_waive(&(*plan)->resolution, &(*plan)->notes);
    return quench_plan_check(*plan, error);
}

static enum quench_status load_samples(struct run_context *ctx, struct quench_error *error)
{
    struct samples *samples = &ctx->samples;
    struct notes notes = {0};
    memory_trim();
    enum quench_status status =
        ladder_load_samples(ctx->store, &ctx->run, ctx->plan, commit_observer(ctx, "tokenizing"),
                            samples, &notes, error);
    for (int64_t i = 0; i < notes.count && status == QUENCH_OK; i++)
        status = commit_warning(ctx, notes.items[i].text, error);
    notes_free(&notes);
    TRY(status);
    TRY(overlap_remember(ctx->store, samples, error));
    struct calibration_label *label = &ctx->plan->resolution.qconfig.calibration;
    label->samples = samples->count;
    label->longest = samples->longest;
    if (method_adds_sink_samples(ctx->plan->conversion.method))
        TRY(sink_samples_add(samples, ctx->model->info.vocabulary_size, error));
    plan_forecast_for(ctx->plan, samples);
    return QUENCH_OK;
}

struct identity plan_identity(const struct quench_plan *plan, struct quench_store *store)
{
    return (struct identity){store, plan->model,
                             .imatrix = plan->resolution.imatrix_path ? &plan->imatrix.file : NULL};
}

/* With nothing to show what a run's modules were made from, it starts over. */
static enum quench_status start_over(struct run_context *ctx, struct quench_error *error)
{
    if (ctx->has_results)
        TRY(commit_warning(
            ctx,
            "the finished modules came from another version of quench, which did not "
            "hash its source, and are made again",
            error));
    ctx->has_results = false;
    ctx->run.layers_reused = 0;
    TRY(store_forget_results(ctx->store, ctx->run.id, error));
    return partial_clear(&ctx->partial, false, error);
}

static enum quench_status check_inputs(struct run_context *ctx,
                                       const struct quench_observer *observer,
                                       struct quench_error *error)
{
    struct quench_run *run = &ctx->run;
    struct identity *identity = &ctx->identity;
    uint64_t calibration = ctx->samples.fingerprint;
    enum identity_match match = IDENTITY_UNRECORDED;
    *identity = plan_identity(ctx->plan, ctx->store);
    TRY(identity_open(identity, observer, error));
    if (identity->imatrix)
        TRY(imatrix_scan(&ctx->plan->imatrix, &calibration, error));
    if (ctx->has_results)
        TRY(identity_resume(identity, run->id, observer, &match, error));
    const char *changed = match == IDENTITY_DIFFERS ? "the source model or its adapter has"
                          : identity->imatrix       ? "the importance matrix has"
                                                    : "the calibration tokens have";
    if (match == IDENTITY_UNRECORDED)
        TRY(start_over(ctx, error));
    else if (match == IDENTITY_DIFFERS || calibration != run->token_fingerprint)
        return FAIL_INPUT(error,
                          "%s changed since run %" PRId64 " began, so its finished layers would "
                          "not match the rest: undo the change, or 'quench cancel %" PRId64
                          "' and start again",
                          changed, run->id, run->id);
    run->token_fingerprint = calibration;
    TRY(store_settle_move(ctx->store, run->id, true, error));
    /* Rank 0 does not see what the others read. Beside calibration, a small model costs nothing. */
    /* A GGUF file is not hashed as it is read. */
    if (ctx->plan->fit.setup.ranked || gguf_of_source(ctx->model) ||
        (ctx->plan->conversion.calibrated && ctx->model->info.bytes <= GIB))
        TRY(identity_complete(identity, observer, error));
    ctx->inputs_checked = true;
    return QUENCH_OK;
}

static enum quench_status describe_run(struct run_context *ctx, struct quench_error *error)
{
    const struct quench_plan *plan = ctx->plan;
    struct quench_run *run = &ctx->run;
    char ranks[24] = "", variant[40];
    devices_variant(&plan->allotment.devices, variant, sizeof variant);
    if (plan->summary.rank_count > 1)
        snprintf(ranks, sizeof ranks, ", %d ranks", plan->summary.rank_count);
    snprintf(ctx->kernels, sizeof ctx->kernels, "%.96s (%.96s)%s", plan->summary.device, variant,
             ranks);
    run->kernels = ctx->kernels;
    run->calibration_tokens = plan->summary.calibration_tokens;
    run->predicted_seconds = plan->summary.seconds;
    run->predicted_ram_bytes = plan->summary.ram_peak_bytes;
    for (int64_t i = 0; i < plan->notes.count; i++)
        if (plan->notes.items[i].severity == QUENCH_WARNING)
            TRY(store_add_warning(ctx->store, run->id, plan->notes.items[i].text, error));
    /* The cards may have changed since the run was planned. */
    for (int64_t i = 0; i < plan->device_notes.count; i++)
        if (plan->device_notes.items[i].severity == QUENCH_WARNING)
            TRY(commit_warning(ctx, plan->device_notes.items[i].text, error));
    return QUENCH_OK;
}

static enum quench_status record_module(void *context, int module,
                                        const struct quench_module_result *result,
                                        struct quench_error *error)
{
    struct run_context *ctx = context;
    uint64_t checksum;
    pthread_mutex_lock(&ctx->transfer_lock);
    enum quench_status status = checksum_module(ctx, module, &checksum, error);
    pthread_mutex_unlock(&ctx->transfer_lock);
    TRY(status);
    pthread_mutex_lock(&ctx->lock);
    status = commit_add(ctx, module, result, checksum, error);
    pthread_mutex_unlock(&ctx->lock);
    return status;
}

static enum quench_status record_similarity(void *context,
                                            const struct quench_similarity *similarity,
                                            struct quench_error *error)
{
    struct run_context *ctx = context;
    pthread_mutex_lock(&ctx->lock);
    enum quench_status status = commit_now(ctx, error); /* of the weights that it rests on */
    if (status == QUENCH_OK && !ctx->inputs_touched)
        status = store_put_similarity(ctx->store, ctx->run.id, ctx->layer_keys[similarity->layer],
                                      similarity, error);
    pthread_mutex_unlock(&ctx->lock);
    return status;
}

static void restore(void *context, const struct snapshot *snapshot)
{
    state_file_restore(((struct run_context *)context)->partial.folder, snapshot);
}

static bool lies_at(const struct file *file, const char *path)
{
    size_t length = strlen(path);
    return file->path && string_starts_with(file->path, path) && strchr("/", file->path[length]);
}

static bool holds_weights(const void *context, const char *path)
{
    const struct run_context *ctx = context;
    for (int i = 0; i < ctx->output.layout.file_count; i++)
        if (lies_at(&ctx->output.files[i], path))
            return true;
    return lies_at(&ctx->adapter.file, path);
}

static enum quench_status open_output(struct run_context *ctx, struct quench_error *error)
{
    const struct resolution *resolution = &ctx->plan->resolution;
    TRY(plan_check_disk(ctx->plan, partial_used_bytes(&ctx->partial), error));
    TRY(seal_reserve(ctx->plan, error));
    TRY(output_open(&ctx->output, resolution->container, &resolution->qconfig, ctx->partial.data,
                    error));
    TRY(output_adapter_open(&ctx->adapter, &ctx->output, error));
    if (!ctx->has_results)
        return QUENCH_OK;
    /* Since the last job, the source may have lost side files, or the output changed its name. */
    TRY(partial_prune(&ctx->partial, holds_weights, ctx, error));
    return resolution->container->bare_files
               ? QUENCH_OK
               : resolution->container->write_frame(&ctx->output, error);
}

static enum quench_status open_conversion(struct run_context *ctx, struct quench_error *error)
{
    const struct quench_plan *plan = ctx->plan;
    struct conversion *conversion = &ctx->conversion;
    int count = ctx->model->info.module_count;
    bool *finished = NEW(bool, count);
    ctx->keys = NEW(uint64_t, count);
    ctx->layer_keys = NEW(uint64_t, ctx->model->info.layer_count);
    *conversion = plan->conversion;
    conversion->finished = finished;
    conversion->compared = NEW(bool, ctx->model->info.layer_count);
    conversion->output = &ctx->output;
    conversion->adapter = &ctx->adapter;
    conversion->recorder = (struct recorder){.record = record_module,
                                             .wants = state_file_is_due,
                                             .keep = state_file_save,
                                             .restore = restore,
                                             .compare = record_similarity,
                                             .context = ctx};
    if (!finished || !conversion->compared || !ctx->keys || !ctx->layer_keys)
        return FAIL_MEMORY(error);
    reuse_make_keys(ctx);
    TRY(reuse_own(ctx, error));
    /* A correction needs statistics that a copied module would not bring. */
    if (!plan->resources.no_reuse && !plan->summary.adapter_bytes)
        TRY(reuse_earlier(ctx, error));
    if (!plan->conversion.calibrated)
        return QUENCH_OK;
    TRY(reuse_similarities(ctx, !plan->resources.no_reuse, error));
    conversion->start = state_file_resume_point(ctx);
    return QUENCH_OK;
}

/* Rank 0 reports progress. The others keep the commits going while it waits for them. */
static enum quench_status step(void *context, const struct task_position *position,
                               struct quench_error *error)
{
    struct run_context *ctx = context;
    bool is_rank0 = position->worker == 0;
    pthread_mutex_lock(&ctx->lock);
    if (is_rank0)
        progress_move(&ctx->progress, position);
    enum quench_status status =
        commit_tick(ctx, is_rank0 ? position->phase : ctx->timed_phase, error);
    pthread_mutex_unlock(&ctx->lock);
    return status;
}

static enum quench_status run_on_rank0(struct run_context *ctx, struct pipeline_args args,
                                       struct conversion *conversion, struct quench_error *error)
{
    struct rank0_server server = {.conversion = conversion, .monitor = args.monitor};
    struct team team = ranks_team();
    TRY(rank0_open(&server, error));
    job_message_send(ctx);
    args.ranks = &team;
    enum quench_status status = pipeline_run(&args, conversion_task(conversion), error);
    /* On NFS the partial folder cannot be removed while they have scratch files open in it. */
    ranks_barrier();
    rank0_close(&server);
    ctx->followers_peak_bytes = server.peak_bytes;
    return status;
}

static enum quench_status quantize(struct run_context *ctx, struct quench_error *error)
{
    const struct quench_plan *plan = ctx->plan;
    struct conversion conversion = ctx->conversion;
    struct pipeline_task task = conversion_task(&conversion);
    double left = pipeline_count(&plan->fit.setup, task, NULL).seconds + plan_copying_seconds(plan);
    progress_begin(&ctx->progress, plan->summary.seconds, left);
    TRY(commit_now(ctx, error));
    memory_trim();
    /* Commits go on marking modules in the context's own list. */
    int count = ctx->model->info.module_count;
    conversion.finished = NEW(bool, count);
    if (!conversion.finished)
        return FAIL_MEMORY(error);
    memcpy(conversion.finished, ctx->conversion.finished, (size_t)count * sizeof(bool));
    const char *scratch = plan->resources.scratch;
    struct pipeline_args args = {.setup = plan->fit.setup,
                                 .demand = plan->fit.demand,
                                 .samples = &ctx->samples,
                                 .scratch_folder = scratch ? scratch : ctx->partial.folder,
                                 .monitor = {step, ctx}};
    enum quench_status status = args.setup.ranked ? run_on_rank0(ctx, args, &conversion, error)
                                                  : pipeline_run(&args, task, error);
    free(conversion.finished);
    return status;
}

/* The layers' peaks are in the database, be they this attempt's, an earlier one's or reused. */
static enum quench_status write_cache_scales(struct run_context *ctx, struct quench_error *error)
{
    struct quench_run_detail *detail;
    TRY(commit_check_inputs(ctx, error));
    TRY(quench_store_run(ctx->store, ctx->run.id, &detail, error));
    enum quench_status status =
        detail->similarity_count == ctx->model->info.layer_count
            ? ctx->output.container->write_cache_scales(&ctx->output, detail->similarities, error)
            : FAIL(error, QUENCH_FAILED,
                   "the database lacks some layers' keys and values: resume the run");
    quench_run_detail_free(detail);
    return status;
}

static enum quench_status finish_output(struct run_context *ctx, struct quench_error *error)
{
    const struct output *output = &ctx->output;
    if (output->qconfig->fp8_cache)
        TRY(write_cache_scales(ctx, error));
    if (output->container->write_rest)
        TRY(output->container->write_rest(output, commit_observer(ctx, "copying"), error));
    TRY(output_sync(output, error));
    TRY(identity_complete(&ctx->identity, commit_observer(ctx, "hashing"), error));
    TRY(commit_now(ctx, error));
    TRY(commit_check_inputs(ctx, error));
    ctx->inputs_checked = false; /* nothing more is read from them */
    TRY(seal_output(ctx, commit_observer(ctx, "sealing"), error));
    TRY(commit_now(ctx, error));
    return advice_give(ctx, error);
}

/* The base's own hash is kept for the manifest. */
static enum quench_status hash_tokenizers(struct run_context *ctx, uint64_t *hash,
                                          struct quench_error *error)
{
    const struct quench_model *model = ctx->plan->model;
    struct file_set files = {.reads = true};
    TRY(file_set_add_tokenizer(&files, model->folder, error));
    ctx->tokenizer = files.hash;
    if (model->adapter)
        TRY(file_set_add_tokenizer(&files, model->adapter->folder, error));
    *hash = files.hash;
    return QUENCH_OK;
}

/* The tokenizer is read for the samples, and again for the output. */
static enum quench_status prepare(struct run_context *ctx, const struct quench_resources *resources,
                                  struct quench_error *error)
{
    uint64_t tokenizer, again;
    TRY(run_open_plan(&ctx->run, resources, commit_observer(ctx, "preparing"), &ctx->model,
                      &ctx->plan, error));
    TRY(store_set_resources(ctx->store, ctx->run.id, resources, error));
    TRY(hash_tokenizers(ctx, &tokenizer, error));
    if (ctx->plan->conversion.calibrated)
        TRY(load_samples(ctx, error));
    TRY(check_inputs(ctx, commit_observer(ctx, "preparing"), error));
    TRY(describe_run(ctx, error));
    devices_let_others_go(&ctx->plan->allotment.devices);
    TRY(open_output(ctx, error));
    TRY(hash_tokenizers(ctx, &again, error));
    ctx->inputs_touched |= again != tokenizer;
    return commit_check_inputs(ctx, error);
}

enum quench_status run_convert(struct run_context *ctx, const struct quench_resources *resources,
                               struct quench_error *error)
{
    TRY(prepare(ctx, resources, error));
    TRY(open_conversion(ctx, error));
    TRY(quantize(ctx, error));
    return finish_output(ctx, error);
}

void run_release(struct run_context *ctx)
{
    output_adapter_close(&ctx->adapter);
    output_close(&ctx->output);
    samples_free(&ctx->samples);
    quench_plan_free(ctx->plan);
    quench_model_close(ctx->model);
    free(ctx->conversion.finished);
    free(ctx->conversion.compared);
    free(ctx->keys);
    free(ctx->layer_keys);
    free(ctx->waiting);
    free(ctx->transfer);
    partial_close(&ctx->partial);
}
