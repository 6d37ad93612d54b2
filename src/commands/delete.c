#include <limits.h>

#include "src/run_action.h"

static enum quench_status delete_one(struct call *call, int64_t id)
{
    return quench_run_delete(call->store, id, &call->error);
}

static enum quench_status delete_runs(struct call *call)
{
    return runs_act(call, delete_one, "deleted");
}

const struct command delete_command = {
    .name = "delete",
    .operands = "RUN...",
    .summary = "forget runs; finished outputs stay",
    .details = "Forgets runs that are not live. A finished output stays; a partial one is removed.",
    .least_operands = 1,
    .most_operands = INT_MAX,
    .groups = TAKES_DATABASE | TAKES_JSON,
    .run = delete_runs,
};
