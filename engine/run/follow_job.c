/* The job of every rank but 0: to walk with it through each run that it briefs them on. */
#include <inttypes.h>

#include "engine/base/memory.h"
#include "engine/base/system.h"
#include "engine/run/job_message.h"
#include "engine/run/local_output.h"
#include "engine/run/rank0_server.h"
#include "engine/run/state_file.h"
#include "engine/team/ranks.h"

static const double SECONDS_BETWEEN_QUESTIONS = 0.2;

struct follower {
    struct quench_job *job;
    struct briefing briefing;
    struct team team;
    struct quench_model *model;
    struct quench_plan *plan;
    struct identity identity;
    struct conversion conversion;
    struct mirror mirror;
    struct desk desk;
    double asked_at;
};

static enum quench_status reach(void *context, int module, bool writing, struct quench_error *error)
{
    struct follower *follower = context;
    bool blank;
    TRY(mirror_reach(&follower->mirror, module, &blank, error));
    return blank && !writing ? desk_fetch(&follower->desk, module, error) : QUENCH_OK;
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
    return desk_hand_in(&follower->desk, module, result, error);
}

static void restore(void *context, const struct snapshot *snapshot)
{
    state_file_restore(((struct follower *)context)->briefing.partial_folder, snapshot);
}

static enum quench_status step(void *context, const struct position *position,
                               struct quench_error *error)
{
    (void)position;
    struct follower *follower = context;
    if (job_is_stopping(follower->job))
        return FAIL(error, QUENCH_STOPPED, "a signal paused run %" PRId64,
                    follower->briefing.run.id);
    if (system_seconds() - follower->asked_at < SECONDS_BETWEEN_QUESTIONS)
        return QUENCH_OK;
    TRY(check_current(follower, error));
    enum quench_status status = desk_ask(error);
    follower->asked_at = system_seconds();
    if (status != QUENCH_OK)
        follower->team.label = NULL; /* the cause is rank 0's */
    return status;
}

static const char *scratch_folder(const struct briefing *briefing)
{
    return briefing->resources.scratch ? briefing->resources.scratch : briefing->partial_folder;
}

/* Equal stamps show that the files are rank 0's own. Copies have to be read. */
static enum quench_status check_inputs(struct follower *follower, struct quench_error *error)
{
    const struct quench_run *run = &follower->briefing.run;
    struct identity *identity = &follower->identity;
    uint64_t calibration = run->token_fingerprint;
    *identity = plan_identity(follower->plan, NULL);
    TRY(identity_open(identity, NULL, error));
    if (identity->stamp.files == follower->briefing.source_stamp)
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
static enum quench_status draw_plan(struct follower *follower, struct quench_error *error)
{
    const struct briefing *briefing = &follower->briefing;
    const struct samples *samples = &briefing->samples;
    if (!path_is_folder(briefing->partial_folder))
        return FAIL_INPUT(error,
                          "%s is not here: put the output on a file system that all ranks share",
                          briefing->partial_folder);
    devices_forget();
    TRY(sitting_plan(&briefing->run, &briefing->resources, NULL, &follower->model, &follower->plan,
                     error));
    TRY(check_inputs(follower, error));
    if (samples->count)
        plan_forecast_for(follower->plan, samples);
    return QUENCH_OK;
}

static enum quench_status prepare(struct follower *follower, struct quench_error *error)
{
    const struct briefing *briefing = &follower->briefing;
    struct conversion *conversion = &follower->conversion;
    follower->desk = (struct desk){conversion, .buffer = NEW(char, DESK_BUFFER_BYTES)};
    if (!briefing->whole || !follower->desk.buffer)
        return FAIL_MEMORY(error);
    TRY(draw_plan(follower, error));
    const struct resolution *resolution = &follower->plan->resolution;
    *conversion = follower->plan->conversion;
    conversion->finished = briefing->finished;
    conversion->compared = briefing->compared;
    conversion->start = briefing->start;
    conversion->output = &follower->mirror.output;
    conversion->emitted = &follower->mirror.emitted;
    conversion->journal =
        (struct journal){.reach = reach, .record = record, .restore = restore, .context = follower};
    return mirror_open(&follower->mirror, resolution->container, &resolution->blueprint,
                       scratch_folder(briefing), error);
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
    struct engagement engagement = {.setup = follower->plan->fit.setup,
                                    .demand = follower->plan->fit.demand,
                                    .samples = &follower->briefing.samples,
                                    .scratch_folder = scratch_folder(&follower->briefing),
                                    .monitor = {step, follower},
                                    .ranks = &follower->team};
    (void)pipeline_run(&engagement, conversion_task(&follower->conversion), &error);
}

static enum quench_status work(struct quench_job *job, void *order, struct quench_error *error)
{
    (void)order, (void)error;
    for (;;) {
        struct follower follower = {.job = job, .team = ranks_team()};
        if (!briefing_take(&follower.briefing))
            return QUENCH_OK;
        follow(&follower);
        mirror_close(&follower.mirror);
        ranks_wait();
        free(follower.desk.buffer);
        quench_plan_free(follower.plan);
        quench_model_close(follower.model);
        briefing_free(&follower.briefing);
    }
}

enum quench_status quench_job_follow(struct quench_job **result, struct quench_error *error)
{
    enum quench_status status = job_start((struct job_work){work, free, NULL}, result, error);
    if (status != QUENCH_OK)
        ranks_desert();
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
        briefing_dismiss();
    ranks_leave();
}
