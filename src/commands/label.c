#include <limits.h>

#include "src/run_action.h"

static enum quench_status label_one(struct call *call, int64_t id)
{
    return quench_store_label(call->store, id, call_value(call, "name"), call_value(call, "note"),
                              &call->error);
}

static enum quench_status label(struct call *call)
{
    if (!call_value(call, "name") && !call_value(call, "note"))
        return FAIL_USAGE(call, "give --name TEXT, --note TEXT or both");
    return runs_act(call, label_one, "labelled");
}

const struct command label_command = {
    .name = "label",
    .operands = "RUN...",
    .summary = "name runs, or keep a note on them",
    .details = "Names runs, or keeps a note on them. An empty text removes the old one.",
    .least_operands = 1,
    .most_operands = INT_MAX,
    .groups = TAKES_DATABASE | TAKES_JSON,
    .options =
        (const struct cli_option[]){
            {"name", "TEXT", "shown in lists and plots", NULL},
            {"note", "TEXT", "shown with the run", NULL},
            {0},
        },
    .run = label,
};
