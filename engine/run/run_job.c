/* The job that carries a run from one status to the next. */
#include <inttypes.h>
#include <stdatomic.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/run/commit.h"
#include "engine/run/ladder.h"

/* Until a run is live, a cancellation only sets its status, and leaves its folder to the job. */
static enum quench_status notice_cancellation(struct run_context *ctx, struct quench_error *error)
{
    struct stored_run *latest;
    TRY(store_load_run(ctx->store, ctx->run.id, &latest, error));
    bool cancelled = latest->run.status == QUENCH_RUN_CANCELLED;
    store_run_free(latest);
    return cancelled ? store_set_request(ctx->store, ctx->run.id, REQUEST_CANCEL, error)
                     : QUENCH_OK;
}

static enum quench_status begin(struct run_context *ctx, struct quench_error *error)
{
    /* A process's first run is measured from its start; a later one not by those before it. */
    static atomic_bool has_run;
    if (atomic_exchange(&has_run, true))
        system_reset_peak();
    struct quench_run *run = &ctx->run;
    TRY(partial_claim(&ctx->partial, run, error));
    TRY(commit_open(ctx, error));
    TRY(store_has_modules(ctx->store, run->id, &ctx->has_results, error));
    TRY(store_set_request(ctx->store, run->id, REQUEST_NONE, error));
    partial_go_live(&ctx->partial, run->id);
    TRY(notice_cancellation(ctx, error));
    run->status = QUENCH_RUN_RUNNING;
    run->message = "";
    ctx->progress.latest.fraction = run->fraction;
    ctx->progress.latest.layers_done = run->layers_done;
    ctx->progress.latest.layer_count = run->layer_count;
    return commit_now(ctx, error);
}

static enum quench_status end_done(struct run_context *ctx, struct quench_error *error)
{
    ctx->run.status = QUENCH_RUN_DONE;
    ctx->run.layers_done = ctx->run.layer_count;
    ctx->progress.latest.fraction = 1;
    ctx->progress.latest.seconds_left = 0;
    TRY(commit_now(ctx, error));
    return partial_remove(&ctx->partial, error);
}

/* Records why the work ended early. That reason matters more than a failure to record it. */
static enum quench_status end_early(struct run_context *ctx, enum quench_status status,
                                    struct quench_error *error)
{
    struct quench_run *run = &ctx->run;
    struct quench_error ignored;
    bool cancelled = ctx->request == REQUEST_CANCEL;
    bool refused_resume = ctx->has_results && !ctx->conversion.finished;
    if (cancelled)
        status = FAIL(error, QUENCH_FAILED, "run %" PRId64 " was cancelled", run->id);
    if (status == QUENCH_BAD_INPUT && !ctx->identity.model && refused_resume) {
        struct quench_error cause = *error;
        error_set(
            error, status,
            "%s. If the run's inputs have moved, repeat its `quench run` with their new paths",
            cause.message);
    }
    if (status != QUENCH_STOPPED)
        store_settle_move(ctx->store, run->id, false, &ignored);
    commit_now(ctx, &ignored); /* which tells whether a change of the source is the cause */
    run->status = cancelled ? QUENCH_RUN_CANCELLED
                  : status == QUENCH_STOPPED || refused_resume || ctx->inputs_touched
                      ? QUENCH_RUN_INTERRUPTED
                      : QUENCH_RUN_FAILED;
    run->message = error->message;
    if (commit_now(ctx, &ignored) != QUENCH_OK) {
        ctx->waiting_count = 0;
        commit_now(ctx, &ignored);
    }
    /* With nothing in it to keep, the folder would only be in the way of a corrected command. */
    if (cancelled || (run->status == QUENCH_RUN_FAILED && !ctx->has_results))
        partial_remove(&ctx->partial, &ignored);
    return status;
}

static enum quench_status convert_and_publish(struct run_context *ctx,
                                              const struct quench_resources *resources,
                                              struct quench_error *error)
{
    if (partial_is_published(&ctx->partial))
        return QUENCH_OK;
    const struct container *container = container_find(ctx->run.format);
    if (!container)
        return FAIL_INPUT(error,
                          "this build does not write %s: resume with the one that began the run",
                          ctx->run.format);
    if (container->bare_files && ctx->partial.was_whole)
        return partial_publish_files(&ctx->partial, error);
    if (output_taken(container, ctx->run.output))
        return FAIL_INPUT(error, "the output %s already exists: move it away, then resume",
                          ctx->run.output);
    enum quench_status status = run_convert(ctx, resources, error);
    if (ctx->stop.status != QUENCH_OK) {
        *error = ctx->stop;
        status = error->status;
    }
    TRY(status);
    return (container->bare_files ? partial_publish_files : partial_publish)(&ctx->partial, error);
}

static bool has_ended(const struct quench_run *run)
{
    return run->status == QUENCH_RUN_DONE || run->status == QUENCH_RUN_CANCELLED;
}

static enum quench_status work_on_run(struct run_context *ctx,
                                      const struct quench_resources *resources,
                                      struct quench_error *error)
{
    struct quench_run *run = &ctx->run;
    struct partial *partial = &ctx->partial;
    if (has_ended(run)) {
        if (partial->folder && (!partial->owner || partial_belongs_to(partial, run)))
            TRY(partial_remove(partial, error));
        if (run->status == QUENCH_RUN_DONE)
            return QUENCH_OK;
        return FAIL_INPUT(error, "run %" PRId64 " was cancelled: start a new run", run->id);
    }
    TRY(begin(ctx, error));
    enum quench_status status = convert_and_publish(ctx, resources, error);
    return status == QUENCH_OK ? end_done(ctx, error) : end_early(ctx, status, error);
}

/* Loads the run again once its folder is taken, since another process may just have ended it. */
static enum quench_status take_run(struct run_context *ctx, int64_t id, struct stored_run **stored,
                                   struct quench_error *error)
{
    TRY(store_load_run(ctx->store, id, stored, error));
    const struct quench_run *run = &(*stored)->run;
    char *folder = string_format("%s" PARTIAL_SUFFIX, run->output);
    char *parent = path_parent(run->output);
    bool has_folder = !folder || path_exists(folder), has_parent = !parent || path_exists(parent);
    free(folder);
    free(parent);
    if (!has_folder && has_ended(run))
        return QUENCH_OK;
    if (!has_parent && (run->seconds > 0 || run->status == QUENCH_RUN_QUEUED))
        return FAIL_INPUT(error,
                          "the folder of %s is gone: if it has moved, repeat run %" PRId64
                          "'s `quench run` with the new -o; else make the folder again",
                          run->output, id);
    TRY(partial_open(&ctx->partial, run->output, error));
    store_run_free(*stored);
    *stored = NULL;
    return store_load_run(ctx->store, id, stored, error);
}

static enum quench_status attempt(struct quench_job *job, const struct job_args *args, bool *again,
                                  struct quench_error *error)
{
    struct run_context ctx = {.progress = progress_open(job),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .transfer_lock = PTHREAD_MUTEX_INITIALIZER};
    struct stored_run *stored = NULL;
    TRY(quench_store_open(args->database, &ctx.store, error));
    enum quench_status status = take_run(&ctx, args->run, &stored, error);
    if (status == QUENCH_OK) {
        struct quench_resources resources = resources_merged(stored->resources, &args->resources);
        ctx.run = stored->run;
        status = work_on_run(&ctx, &resources, error);
    }
    if (status == QUENCH_OK)
        status = ladder_share_mmproj(ctx.store, &ctx.run, error);
    *again &= ctx.inputs_touched && ctx.request == REQUEST_NONE && !job_is_stopping(job);
    if (*again)
        commit_warning(
            &ctx,
            "the source's files were touched during the run, so what it had read from them "
            "was checked again",
            &(struct quench_error){0});
    run_release(&ctx);
    store_run_free(stored);
    quench_store_close(ctx.store);
    return status;
}

/* chmod, a new hard link or touch must not end a long run, so it resumes by itself. */
static enum quench_status work(struct quench_job *job, const struct job_args *args,
                               struct quench_error *error)
{
    enum { MOST_ATTEMPTS = 8 };
    for (int attempts = 1;; attempts++) {
        bool again = attempts < MOST_ATTEMPTS;
        enum quench_status status = attempt(job, args, &again, error);
        if (status == QUENCH_OK || !again)
            return status;
    }
}

enum quench_status quench_job_run(const struct quench_store *store, int64_t run,
                                  const struct quench_resources *resources,
                                  struct quench_job **result, struct quench_error *error)
{
    return job_start(work, store, NULL, resources, (struct job_args){.run = run}, result, error);
}
