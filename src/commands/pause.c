#include <limits.h>
#include <poll.h>

#include "src/run_action.h"

enum { POLL_MILLISECONDS = 50 };

static enum quench_status pause_one(struct call *call, int64_t id)
{
    TRY(quench_run_pause(call->store, id, &call->error));
    while (call_switch(call, "wait")) {
        const struct quench_run *run;
        TRY(call_reload_run(call, id, &run));
        if (run->status != QUENCH_RUN_RUNNING)
            break;
        poll(NULL, 0, POLL_MILLISECONDS);
    }
    return QUENCH_OK;
}

static enum quench_status pause_runs(struct call *call)
{
    return runs_act(call, pause_one, call_switch(call, "wait") ? "stopped" : "pausing");
}

const struct command pause_command = {
    .name = "pause",
    .operands = "RUN...",
    .summary = "stop live runs resumably and free their memory",
    .details =
        "Asks whichever process has a run to commit its work and end. `quench resume` goes on.",
    .least_operands = 1,
    .most_operands = INT_MAX,
    .groups = TAKES_DATABASE | TAKES_JSON,
    .options =
        (const struct cli_option[]){
            {"wait", NULL, "return only when the run has stopped", NULL},
            {0},
        },
    .run = pause_runs,
};
