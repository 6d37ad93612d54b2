/* The job that carries a run from one status to the next. */
#include <inttypes.h>
#include <stdatomic.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/run/commit.h"

struct run_order {
    char *database;
    int64_t run;
    struct quench_resources resources;
};

static void free_order(void *context)
{
    struct run_order *order = context;
    resources_free(&order->resources);
    free(order->database);
    free(order);
}

static struct quench_resources merged(struct quench_resources own, struct quench_resources given)
{
    return (struct quench_resources){
        .device = given.device ? given.device : own.device,
        .max_ram = given.max_ram ? given.max_ram : own.max_ram,
        .max_vram = given.max_vram ? given.max_vram : own.max_vram,
        .threads = given.threads ? given.threads : own.threads,
        .scratch = given.scratch ? given.scratch : own.scratch,
        .no_reuse = given.no_reuse || own.no_reuse,
    };
}

/* Until a run is live, a cancellation only sets its status, and leaves its folder to the job. */
static enum quench_status notice_cancellation(struct sitting *sitting, struct quench_error *error)
{
    struct stored_run *latest;
    TRY(store_load_run(sitting->store, sitting->run.id, &latest, error));
    bool cancelled = latest->run.status == QUENCH_RUN_CANCELLED;
    store_run_free(latest);
    return cancelled ? store_set_request(sitting->store, sitting->run.id, REQUEST_CANCEL, error)
                     : QUENCH_OK;
}

static enum quench_status begin(struct sitting *sitting, struct quench_error *error)
{
    /* A process's first run is measured from its start; a later one not by those before it. */
    static atomic_bool has_run;
    if (atomic_exchange(&has_run, true))
        system_reset_peak();
    struct quench_run *run = &sitting->run;
    TRY(partial_claim(&sitting->partial, run, error));
    TRY(ledger_open(sitting, error));
    TRY(store_has_modules(sitting->store, run->id, &sitting->has_results, error));
    TRY(store_set_request(sitting->store, run->id, REQUEST_NONE, error));
    partial_go_live(&sitting->partial, run->id);
    TRY(notice_cancellation(sitting, error));
    run->status = QUENCH_RUN_RUNNING;
    run->message = "";
    sitting->progress.latest.fraction = run->fraction;
    sitting->progress.latest.layers_done = run->layers_done;
    sitting->progress.latest.layer_count = run->layer_count;
    return ledger_commit(sitting, error);
}

static enum quench_status conclude_done(struct sitting *sitting, struct quench_error *error)
{
    sitting->run.status = QUENCH_RUN_DONE;
    sitting->run.layers_done = sitting->run.layer_count;
    sitting->progress.latest.fraction = 1;
    sitting->progress.latest.seconds_left = 0;
    TRY(ledger_commit(sitting, error));
    return partial_remove(&sitting->partial, error);
}

/* Records why the work ended early. That reason matters more than a failure to record it. */
static enum quench_status conclude_early(struct sitting *sitting, enum quench_status status,
                                         struct quench_error *error)
{
    struct quench_run *run = &sitting->run;
    struct quench_error ignored;
    bool cancelled = sitting->request == REQUEST_CANCEL;
    bool refused_resume = sitting->has_results && !sitting->conversion.finished;
    if (cancelled)
        status = FAIL(error, QUENCH_FAILED, "run %" PRId64 " was cancelled", run->id);
    if (status == QUENCH_BAD_INPUT && !sitting->identity.model && refused_resume) {
        struct quench_error cause = *error;
        error_set(
            error, status,
            "%s. If the run's inputs have moved, repeat its `quench run` with their new paths",
            cause.message);
    }
    if (status != QUENCH_STOPPED)
        store_settle_move(sitting->store, run->id, false, &ignored);
    ledger_commit(sitting, &ignored); /* which tells whether a change of the source is the cause */
    run->status = cancelled ? QUENCH_RUN_CANCELLED
                  : status == QUENCH_STOPPED || refused_resume || sitting->inputs_touched
                      ? QUENCH_RUN_INTERRUPTED
                      : QUENCH_RUN_FAILED;
    run->message = error->message;
    if (ledger_commit(sitting, &ignored) != QUENCH_OK) {
        sitting->waiting_count = 0;
        ledger_commit(sitting, &ignored);
    }
    /* With nothing in it to keep, the folder would only be in the way of a corrected command. */
    if (cancelled || (run->status == QUENCH_RUN_FAILED && !sitting->has_results))
        partial_remove(&sitting->partial, &ignored);
    return status;
}

static enum quench_status convert_and_publish(struct sitting *sitting,
                                              const struct quench_resources *resources,
                                              struct quench_error *error)
{
    if (partial_is_published(&sitting->partial))
        return QUENCH_OK;
    const struct container *container = container_find(sitting->run.format);
    if (!container)
        return FAIL_INPUT(error,
                          "this build does not write %s: resume with the one that began the run",
                          sitting->run.format);
    if (container->bare_files && partial_is_whole(&sitting->partial))
        return partial_publish_files(&sitting->partial, error);
    if (output_taken(container, sitting->run.output))
        return FAIL_INPUT(error, "the output %s already exists: move it away, then resume",
                          sitting->run.output);
    TRY(sitting_convert(sitting, resources, error));
    return (container->bare_files ? partial_publish_files : partial_publish)(&sitting->partial,
                                                                             error);
}

static bool has_ended(const struct quench_run *run)
{
    return run->status == QUENCH_RUN_DONE || run->status == QUENCH_RUN_CANCELLED;
}

static enum quench_status sit(struct sitting *sitting, const struct quench_resources *resources,
                              struct quench_error *error)
{
    struct quench_run *run = &sitting->run;
    struct partial *partial = &sitting->partial;
    if (has_ended(run)) {
        if (partial->folder && (!partial->owner || partial_belongs_to(partial, run)))
            TRY(partial_remove(partial, error));
        if (run->status == QUENCH_RUN_DONE)
            return QUENCH_OK;
        return FAIL_INPUT(error, "run %" PRId64 " was cancelled: start a new run", run->id);
    }
    TRY(begin(sitting, error));
    enum quench_status status = convert_and_publish(sitting, resources, error);
    return status == QUENCH_OK ? conclude_done(sitting, error)
                               : conclude_early(sitting, status, error);
}

/* Loads the run again once its folder is taken, since another process may just have ended it. */
static enum quench_status take_run(struct sitting *sitting, int64_t id, struct stored_run **stored,
                                   struct quench_error *error)
{
    TRY(store_load_run(sitting->store, id, stored, error));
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
    TRY(partial_open(&sitting->partial, run->output, error));
    store_run_free(*stored);
    *stored = NULL;
    return store_load_run(sitting->store, id, stored, error);
}

static enum quench_status attempt(struct quench_job *job, const struct run_order *order,
                                  bool *again, struct quench_error *error)
{
    struct sitting sitting = {.progress = progress_open(job), .lock = PTHREAD_MUTEX_INITIALIZER};
    struct stored_run *stored = NULL;
    TRY(quench_store_open(order->database, &sitting.store, error));
    enum quench_status status = take_run(&sitting, order->run, &stored, error);
    if (status == QUENCH_OK) {
        struct quench_resources resources = merged(stored->resources, order->resources);
        sitting.run = stored->run;
        status = sit(&sitting, &resources, error);
    }
    *again &= sitting.inputs_touched && sitting.request == REQUEST_NONE && !job_is_stopping(job);
    if (*again)
        ledger_warn(&sitting,
                    "the source's files were touched during the run, so what it had read from them "
                    "was checked again",
                    &(struct quench_error){0});
    sitting_release(&sitting);
    store_run_free(stored);
    quench_store_close(sitting.store);
    return status;
}

/* chmod, a new hard link or touch must not end a long run, so it resumes by itself. */
static enum quench_status work(struct quench_job *job, void *order, struct quench_error *error)
{
    enum { MOST_ATTEMPTS = 8 };
    for (int attempts = 1;; attempts++) {
        bool again = attempts < MOST_ATTEMPTS;
        enum quench_status status = attempt(job, order, &again, error);
        if (status == QUENCH_OK || !again)
            return status;
    }
}

enum quench_status quench_job_run(const struct quench_store *store, int64_t run,
                                  const struct quench_resources *resources,
                                  struct quench_job **result, struct quench_error *error)
{
    struct run_order *order = NEW(struct run_order, 1);
    if (!order)
        return FAIL_MEMORY(error);
    order->run = run;
    order->database = string_copy(quench_store_path(store));
    if (!resources_copy(&order->resources, resources) || !order->database) {
        free_order(order);
        return FAIL_MEMORY(error);
    }
    return job_start((struct job_work){work, free_order, order}, result, error);
}
