#include <inttypes.h>
#include <malloc.h>
#include <unistd.h>

#include "src/json.h"
#include "src/launch.h"
#include "src/progress.h"
#include "src/run_report.h"
#include "src/settings.h"
#include "src/signals.h"

static enum quench_status make_plan(struct call *call, enum quench_fetch fetch,
                                    const struct quench_resources *resources)
{
    TRY(call_open_model(call, call->operands[0], fetch));
    TRY(quench_plan_make(call->model, call->recipe, resources, call_value(call, "output"),
                         &call->plan, &call->error));
    quench_plan_try_cards(call->plan);
    enum quench_status status = quench_plan_check(call->plan, &call->error);
    if (status == QUENCH_NO_FIT)
        call->error_details = json_pack("{sb sI}", "fits", false, "min_ram_bytes",
                                        (json_int_t)quench_plan_summary(call->plan)->min_ram_bytes);
    return status;
}

static enum quench_status record_run(struct call *call, int64_t *id)
{
    struct quench_resources resources;
    TRY(settings_recipe(call));
    TRY(settings_resources(call, &resources));
    TRY(call_open_store(call));
    /* From the config first, so that a refusal comes before a large download. */
    TRY(make_plan(call, QUENCH_FETCH_CONFIG, &resources));
    const char *output = call_value(call, "output");
    if (!quench_model_info(call->model)->has_weights && access(output, F_OK) == 0)
        return FAIL_USAGE(call, "the output %s already exists: remove it, or choose another",
                          output);
    if (!quench_model_info(call->model)->has_weights)
        quench_cards_let_go(); /* the download may take hours */
    TRY(make_plan(call, QUENCH_FETCH_WEIGHTS, &resources));
    for (int i = 0; quench_plan_note(call->plan, i); i++)
        if (quench_plan_note(call->plan, i)->severity == QUENCH_WARNING)
            progress_warn(quench_plan_note(call->plan, i)->text);
    TRY(quench_run_create(call->store, call->plan, call_switch(call, "queue"), id, &call->error));
    return quench_store_label(call->store, *id, call_value(call, "name"), call_value(call, "note"),
                              &call->error);
}

static enum quench_status run(struct call *call)
{
    const char *output = call_value(call, "output");
    if (!output || !*output)
        return FAIL_USAGE(call, "name the output: quench run MODEL -o OUT");
    if (call_switch(call, "queue") && call_switch(call, "detach"))
        return FAIL_USAGE(call, "--queue starts nothing and --detach starts the run: choose one");
    TRY(launch_check_detach(call));
    signals_catch();
    int64_t id;
    TRY(record_run(call, &id));
    /* The job reads the model for itself, and --max-ram holds for this whole process. */
    call_drop_model(call);
    malloc_trim(0);
    if (call_switch(call, "queue"))
        return launch_later(call, &id, 1);
    if (call_switch(call, "detach") && !signals_want_stop())
        return launch_detached(call, &id, 1, NULL);
    return launch_here(call, &id, 1, NULL);
}

const struct command run_command = {
    .name = "run",
    .operands = "MODEL -o OUT",
    .summary = "convert a model",
    .details = "Converts a model. Ctrl-C stops the run, and `quench resume` goes on with it, as "
               "after a crash. Layers that an earlier run made the same way are copied.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_RECIPE | TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET |
              TAKES_ALIASES | TAKES_RANKS | TAKES_PROFILE,
    .options =
        (const struct cli_option[]){
            {"output", "OUT", "where to write; it must not exist", NULL},
            {"detach", NULL, "print the run's number and leave it running", NULL},
            {"queue", NULL, "print the run's number and leave it for `quench resume`", NULL},
            {"name", "TEXT", "a name for the run", NULL},
            {"note", "TEXT", "a note on the run", NULL},
            {0},
        },
    .run = run,
};
