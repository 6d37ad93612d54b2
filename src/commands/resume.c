#include <limits.h>
#include <stdlib.h>

#include "src/launch.h"
#include "src/settings.h"

/* The newest run that waits. Failing that, the newest of all, which then says how it stands. */
static enum quench_status find_latest(struct call *call, int64_t *id)
{
    TRY(call_list_runs(call));
    const struct quench_run_list *list = call->runs;
    if (!list->count)
        return FAIL_USAGE(call, "there is no run to resume in %s: start one with `quench run`",
                          quench_store_path(call->store));
    *id = list->runs[0].id;
    for (int i = 0; list->runs[0].status != QUENCH_RUN_FAILED && i < list->count; i++) {
        if (list->runs[i].status == QUENCH_RUN_INTERRUPTED ||
            list->runs[i].status == QUENCH_RUN_QUEUED) {
            *id = list->runs[i].id;
            break;
        }
    }
    return QUENCH_OK;
}

static enum quench_status resume_runs(struct call *call, int64_t *ids)
{
    struct quench_resources resources;
    TRY(launch_check_detach(call));
    TRY(settings_resources(call, &resources));
    for (int i = 0; i < call->operand_count; i++) {
        const struct quench_run *run;
        TRY(call_find_run(call, call->operands[i], &run));
        ids[i] = run->id;
    }
    if (!call->operand_count)
        TRY(find_latest(call, ids));
    int count = call->operand_count ? call->operand_count : 1;
    return call_switch(call, "detach") ? launch_detached(call, ids, count, &resources)
                                       : launch_here(call, ids, count, &resources);
}

static enum quench_status resume(struct call *call)
{
    int64_t *ids = calloc((size_t)call->operand_count + 1, sizeof *ids);
    enum quench_status status = ids ? resume_runs(call, ids) : FAIL_MEMORY(call);
    free(ids);
    return status;
}

const struct command resume_command = {
    .name = "resume",
    .operands = "[RUN...]",
    .summary = "go on with interrupted or queued runs",
    .details = "Goes on with interrupted, failed or queued runs, one after another; by default the "
               "latest that waits. A rung brings the rest of its ladder. Resources given here "
               "replace the run's own.",
    .most_operands = INT_MAX,
    .groups =
        TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET | TAKES_RANKS | TAKES_PROFILE,
    .options =
        (const struct cli_option[]){
            {"detach", NULL, "print the runs' numbers and leave them running", NULL},
            {0},
        },
    .run = resume,
};
