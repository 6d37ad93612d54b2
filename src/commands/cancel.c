#include <limits.h>

#include "src/run_action.h"

static enum quench_status cancel_one(struct call *call, int64_t id)
{
    return quench_run_cancel(call->store, id, &call->error);
}

static enum quench_status cancel_runs(struct call *call)
{
    return runs_act(call, cancel_one, "cancelled");
}

const struct command cancel_command = {
    .name = "cancel",
    .operands = "RUN...",
    .summary = "give runs up and remove their partial outputs",
    .details = "Gives runs up and removes their partial outputs. A live run ends at its next tile.",
    .least_operands = 1,
    .most_operands = INT_MAX,
    .groups = TAKES_DATABASE | TAKES_JSON,
    .run = cancel_runs,
};
