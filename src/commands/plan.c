#include "src/json.h"
#include "src/plan_report.h"
#include "src/progress.h"
#include "src/sensitivity.h"
#include "src/settings.h"

static enum quench_status make_plan(struct call *call, const struct quench_resources *resources)
{
    struct quench_token_count count = {.basis = QUENCH_AT_MOST};
    const char *output = call_value(call, "output");
    TRY(quench_plan_make_for(call->model, call->recipe, count, resources, output, &call->plan,
                             &call->error));
    enum quench_status status = quench_plan_count_tokens(call->plan, NULL, &count, &call->error);
    if (status != QUENCH_BAD_INPUT)
        return status;
    /* A plan may be for another machine, which has the text. */
    call_set_error(call, status, "a run here would fail: %s", call->error.message);
    progress_warn(call->error.message);
    return QUENCH_OK;
}

static enum quench_status plan(struct call *call)
{
    struct quench_resources resources;
    TRY(settings_recipe(call));
    TRY(settings_resources(call, &resources));
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_CONFIG));
    TRY(make_plan(call, &resources));
    quench_plan_try_cards(call->plan);
    /* A plan needs no database, so it makes none, and does without one that it cannot read. */
    if (quench_store_exists(call_value(call, "db")) && sensitivity_recall(call) != QUENCH_OK)
        progress_warn(call->error.message);
    enum quench_status verdict = quench_plan_check(call->plan, &call->error);
    if (call->json) {
        json_t *object = plan_json(call, verdict);
        if (verdict == QUENCH_BAD_INPUT)
            json_add(&object, "error", json_text(call->error.message));
        TRY(json_report(call, object));
    } else {
        TRY(plan_print(call, verdict == QUENCH_BAD_INPUT));
    }
    return verdict;
}

const struct command plan_command = {
    .name = "plan",
    .operands = "MODEL",
    .summary = "predict memory, disk, time and size",
    .details =
        "Predicts what a recipe will cost and checks it, from config.json alone if the "
        "weights are not here. Exits with 2 if the recipe is refused and 3 if it does not fit.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_RANKS | TAKES_RECIPE | TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON |
              TAKES_QUIET | TAKES_ALIASES,
    .options =
        (const struct cli_option[]){
            {"output", "OUT", "check the disk that this would go to", NULL},
            {"layers", NULL, "list the memory of every layer", NULL},
            {"modules", NULL, "list what becomes of every module", NULL},
            {"tensors", NULL, "list the tensors of the output", NULL},
            {0},
        },
    .run = plan,
};
