/* The job of every rank but 0: to work on each run that rank 0 sends it. */
#include <inttypes.h>

#include "engine/base/memory.h"
#include "engine/base/system.h"
#include "engine/plan/cards.h"
#include "engine/plan/seats.h"
#include "engine/run/job_message.h"
#include "engine/run/local_output.h"
#include "engine/run/rank0_server.h"
#include "engine/run/state_file.h"
#include "engine/team/ranks.h"

static const double SECONDS_BETWEEN_POLLS = 0.2;

struct follower {
    struct quench_job *job;
    struct job_message message;
    struct team team;
    struct quench_model *model;
    struct quench_plan *plan;
    struct identity identity;
    struct conversion conversion;
    struct local_output local;
    struct rank0_server server;
    double polled_at;
};

static enum quench_status reach(void *context, int module, bool writing, struct quench_error *error)
{
    struct follower *follower = context;
    bool blank;
    TRY(local_output_access(&follower->local, module, &blank, error));
    return blank && !writing ? rank0_fetch(&follower->server, module, error) : QUENCH_OK;
}

static enum quench_status check_current(const struct follower *follower, struct quench_error *error)
{
    return identity_is_current(&follower->identity)
               ? QUENCH_OK
               : FAIL_INPUT(error, "the source's files changed while they were being read");
}

static enum quench_status record(void *context, int module,
                                 const struct quench_module_result *result,
                                 struct quench_error *error)
{
    struct follower *follower = context;
    TRY(check_current(follower, error));
    TRY(reach(follower, module, true, error));
    return rank0_submit(&follower->server, module, result, error);
}

static void restore(void *context, const struct snapshot *snapshot)
{
    state_file_restore(((struct follower *)context)->message.partial_folder, snapshot);
}

static enum quench_status step(void *context, const struct task_position *position,
                               struct quench_error *error)
{
    (void)position;
    struct follower *follower = context;
    if (job_is_stopping(follower->job))
        return FAIL(error, QUENCH_STOPPED, "a signal paused run %" PRId64,
                    follower->message.run.id);
    if (system_seconds() - follower->polled_at < SECONDS_BETWEEN_POLLS)
        return QUENCH_OK;
    TRY(check_current(follower, error));
    enum quench_status status = rank0_poll(error);
    follower->polled_at = system_seconds();
    if (status != QUENCH_OK)
        follower->team.label = NULL; /* the cause is rank 0's */
    return status;
}

static const char *scratch_folder(const struct job_message *message)
{
    return message->resources.scratch ? message->resources.scratch : message->partial_folder;
}

/* Equal stamps show that the files are rank 0's own. Copies have to be read. */
static enum quench_status check_inputs(struct follower *follower, struct quench_error *error)
{
    const struct quench_run *run = &follower->message.run;
    struct identity *identity = &follower->identity;
    uint64_t calibration = run->token_fingerprint;
    *identity = plan_identity(follower->plan, NULL);
    TRY(identity_open(identity, NULL, error));
    if (identity->stamp.files == follower->message.source_stamp)
        return QUENCH_OK;
    TRY(identity_complete(identity, NULL, error));
    if (identity->imatrix)
        TRY(imatrix_scan(&follower->plan->imatrix, &calibration, error));
    if (identity_fingerprint(identity) == run->source_fingerprint &&
        calibration == run->token_fingerprint)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "the files of %s are not those that rank 0 has: put the model on a file "
                      "system that all ranks share",
                      run->model);
}

/* The plan is this rank's own, for the memory and the device that it has. */
static enum quench_status make_plan(struct follower *follower, struct quench_error *error)
{
    const struct job_message *message = &follower->message;
    const struct samples *samples = &message->samples;
    if (!path_is_folder(message->partial_folder))
        return FAIL_INPUT(error,
                          "%s is not here: put the output on a file system that all ranks share",
                          message->partial_folder);
    TRY(run_open_plan(&message->run, &message->resources, NULL, &follower->model, &follower->plan,
                      error));
    TRY(check_inputs(follower, error));
    if (samples->count)
        plan_forecast_for(follower->plan, samples);
    return QUENCH_OK;
}

static enum quench_status prepare(struct follower *follower, struct quench_error *error)
{
    const struct job_message *message = &follower->message;
    struct conversion *conversion = &follower->conversion;
    follower->server = (struct rank0_server){conversion, .buffer = NEW(char, RANK0_BUFFER_BYTES)};
    if (!message->whole || !follower->server.buffer)
        return FAIL_MEMORY(error);
    TRY(make_plan(follower, error));
    const struct resolution *resolution = &follower->plan->resolution;
    *conversion = follower->plan->conversion;
    conversion->finished = message->finished;
    conversion->compared = message->compared;
    conversion->start = message->start;
    conversion->output = &follower->local.output;
    conversion->adapter = &follower->local.adapter;
    conversion->recorder = (struct recorder){
        .reach = reach, .record = record, .restore = restore, .context = follower};
    return local_output_open(&follower->local, resolution->container, &resolution->qconfig,
                             scratch_folder(message), error);
}

/* Whatever fails, the team hears of it, and rank 0 reports it. */
static void follow(struct follower *follower)
{
    struct quench_error error;
    enum quench_status status = prepare(follower, &error);
    if (status != QUENCH_OK) {
        (void)team_agree(&follower->team, status, &error);
        return;
    }
    memory_trim();
    struct pipeline_args args = {.setup = follower->plan->fit.setup,
                                 .demand = follower->plan->fit.demand,
                                 .samples = &follower->message.samples,
                                 .scratch_folder = scratch_folder(&follower->message),
                                 .monitor = {step, follower},
                                 .ranks = &follower->team};
    (void)pipeline_run(&args, conversion_task(&follower->conversion), &error);
}

static void take_seat(const struct job_message *message)
{
    struct device_list named;
    cards_forget();
    if (!message->whole ||
        devices_named(message->resources.device, &named, &(struct quench_error){0}) != QUENCH_OK)
        named = devices_cpu();
    seats_take(&named, message->needed_vram);
}

static enum quench_status work(struct quench_job *job, const struct job_args *args,
                               struct quench_error *error)
{
    (void)args, (void)error;
    for (;;) {
        struct follower follower = {.job = job, .team = ranks_team()};
        if (!job_message_receive(&follower.message))
            return QUENCH_OK;
        if (follower.message.takes_seats) {
            take_seat(&follower.message);
            job_message_free(&follower.message);
            continue;
        }
        follow(&follower);
        local_output_close(&follower.local);
        ranks_barrier();
        free(follower.server.buffer);
        quench_plan_free(follower.plan);
        quench_model_close(follower.model);
        job_message_free(&follower.message);
    }
}

enum quench_status quench_job_follow(struct quench_job **result, struct quench_error *error)
{
    enum quench_status status =
        job_start(work, NULL, NULL, NULL, (struct job_args){0}, result, error);
    if (status != QUENCH_OK)
        ranks_abandon();
    return status;
}

enum quench_status quench_ranks_join(int *rank, struct quench_error *error)
{
    enum quench_status status = ranks_join(error);
    *rank = ranks_here()->rank;
    return status;
}

int quench_ranks_count(void)
{
    return ranks_here()->size;
}

void quench_ranks_leave(void)
{
    if (ranks_here()->rank == 0)
        job_message_shut_down();
    ranks_leave();
}
