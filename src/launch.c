#include "src/launch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "src/json.h"
#include "src/progress.h"
#include "src/publishing.h"
#include "src/run_report.h"
#include "src/signals.h"
#include "src/text.h"

/* Adds to the failure what became of the run, and how to go on. */
static void explain_failure(struct call *call, int64_t id, enum quench_status status)
{
    struct quench_error cause = call->error;
    const struct quench_run *run;
    bool found = call_reload_run(call, id, &run) == QUENCH_OK;
    call->error = cause;
    if (!found)
        return;
    if (run->status == QUENCH_RUN_INTERRUPTED && !strstr(cause.message, "quench resume"))
        call_set_error(call, status,
                       "%s (%d of %d layers are kept; `quench resume %" PRId64 "` goes on)",
                       cause.message, run->layers_done, run->layer_count, id);
    json_decref(call->error_details);
    call->error_details = json_pack("{sI ss si si}", "id", (json_int_t)id, "status",
                                    quench_run_status_name(run->status), "layers_done",
                                    run->layers_done, "layer_count", run->layer_count);
}

static enum quench_status carry_out(struct call *call, int64_t id,
                                    const struct quench_resources *resources)
{
    const struct quench_run *run;
    TRY(call_reload_run(call, id, &run));
    if (run->status == QUENCH_RUN_DONE) /* the job still clears what a kill at the end left */
        progress_say("run %" PRId64 " is done already", id);
    else
        progress_say("run %" PRId64 ": %s into %s", id,
                     words_recipe(run->method, run->scheme_label, run->format).text, run->output);
    struct quench_job *job = NULL;
    enum quench_status status = quench_job_run(call->store, id, resources, &job, &call->error);
    if (status == QUENCH_OK)
        status = progress_watch(call, job, NULL);
    if (status != QUENCH_OK)
        explain_failure(call, id, status);
    return status;
}

/* A pause or a signal stops the whole queue. A run that fails or is cancelled only leaves it. */
static enum quench_status carry_out_all(struct call *call, const int64_t *runs, int count,
                                        const struct quench_resources *resources)
{
    struct quench_error failure = {.status = QUENCH_OK};
    for (int i = 0; i < count; i++) {
        if (i > 0 && signals_want_stop())
            return FAIL(call, QUENCH_STOPPED, "stopped; `quench resume %" PRId64 "` goes on",
                        runs[i]);
        enum quench_status status = carry_out(call, runs[i], resources);
        if (status == QUENCH_OK)
            continue;
        failure = call->error;
        failure.status = status;
        if (i + 1 == count || status == QUENCH_STOPPED)
            break;
        progress_warn(failure.message);
    }
    call->error = failure;
    return failure.status;
}

struct queue {
    int64_t *runs;
    int count;
};

static enum quench_status add_once(struct call *call, struct queue *queue, int64_t run)
{
    for (int i = 0; i < queue->count; i++)
        if (queue->runs[i] == run)
            return QUENCH_OK;
    int64_t *longer = reallocarray(queue->runs, (size_t)queue->count + 1, sizeof run);
    if (!longer)
        return FAIL_MEMORY(call);
    queue->runs = longer;
    queue->runs[queue->count++] = run;
    return QUENCH_OK;
}

static enum quench_status add_with_ladder(struct call *call, struct queue *queue, int64_t run)
{
    struct quench_ladder *ladder;
    TRY(add_once(call, queue, run));
    TRY(quench_ladder_find(call->store, run, NULL, &ladder, &call->error));
    enum quench_status status = QUENCH_OK;
    for (int i = 0; ladder && !ladder->busy && i < ladder->waiting_count && status == QUENCH_OK;
         i++)
        status = add_once(call, queue, ladder->waiting[i]);
    quench_ladder_free(ladder);
    return status;
}

/* `finished` has the first run of each ladder that is done with. */
static enum quench_status finish_ladder(struct call *call, int64_t run,
                                        const struct quench_resources *resources,
                                        struct queue *finished, json_t **card)
{
    struct quench_ladder *ladder;
    TRY(quench_ladder_find(call->store, run, resources, &ladder, &call->error));
    int before = finished->count;
    enum quench_status status = ladder && !ladder->busy && ladder->card.run_count
                                    ? add_once(call, finished, ladder->card.runs[0])
                                    : QUENCH_OK;
    if (finished->count > before && quench_ranks_count() > 1)
        progress_say("`quench resume %" PRId64 "`, without ranks, evaluates the ladder", run);
    else if (finished->count > before)
        status = publish_ladder(call, ladder, card);
    quench_ladder_free(ladder);
    return status;
}

enum quench_status launch_queue(struct call *call, const int64_t *runs, int count,
                                const struct quench_resources *resources, json_t **card)
{
    struct queue queue = {0}, finished = {0};
    enum quench_status status = QUENCH_OK, ending = QUENCH_OK;
    signals_catch();
    for (int i = 0; i < count && status == QUENCH_OK; i++)
        status = add_with_ladder(call, &queue, runs[i]);
    if (status == QUENCH_OK)
        status = carry_out_all(call, queue.runs, queue.count, resources);
    struct quench_error failure = call->error;
    for (int i = 0; i < count && status != QUENCH_STOPPED && ending == QUENCH_OK; i++)
        ending = finish_ladder(call, runs[i], resources, &finished, card);
    free(queue.runs);
    free(finished.runs);
    if (status != QUENCH_OK && ending != QUENCH_OK &&
        strcmp(failure.message, call->error.message) != 0)
        progress_warn(call->error.message);
    call->error = status == QUENCH_OK ? call->error : failure;
    return status == QUENCH_OK ? ending : status;
}

static enum quench_status report_all(struct call *call, const int64_t *runs, int count)
{
    bool as_array = call->json && count > 1;
    fputs(as_array ? "[" : "", stdout);
    for (int i = 0; i < count; i++) {
        fputs(i == 0 ? "" : as_array ? "," : "\n", stdout);
        TRY(run_report(call, runs[i], REPORT_BRIEF));
    }
    fputs(as_array ? "]\n" : "", stdout);
    return QUENCH_OK;
}

enum quench_status launch_here(struct call *call, const int64_t *runs, int count,
                               const struct quench_resources *resources)
{
    json_t *card = NULL;
    enum quench_status status = launch_queue(call, runs, count, resources, &card);
    bool summed_up = card && !call->json;
    json_decref(card);
    return status == QUENCH_OK && !summed_up ? report_all(call, runs, count) : status;
}

enum quench_status launch_later(struct call *call, const int64_t *runs, int count)
{
    progress_say("queued: `quench resume %" PRId64 "` starts it", runs[0]);
    for (int i = 0; !call->json && i < count; i++)
        printf("%" PRId64 "\n", runs[i]);
    return call->json ? report_all(call, runs, count) : QUENCH_OK;
}

enum quench_status launch_check_detach(struct call *call)
{
    if (quench_ranks_count() > 1 && call_switch(call, "detach"))
        return FAIL_USAGE(call, "ranks end with their launcher, so --detach cannot work: start "
                                "mpirun under nohup, or as a batch job");
    return QUENCH_OK;
}

enum quench_status launch_follower(struct call *call)
{
    struct quench_job *job = NULL;
    call->json = false;
    signals_catch();
    progress_set_quiet(true);
    TRY(quench_job_follow(&job, &call->error));
    return progress_watch(call, job, NULL);
}
