#include <stdlib.h>

#include "src/json.h"
#include "src/profile_report.h"
#include "src/sensitivity.h"
#include "src/settings.h"
#include "src/table.h"

enum { BAR_WIDTH = 24 };

struct share {
    double divergence, weights;
};

static double sensitivity_of(const struct call *call, int module)
{
    return quench_plan_sensitivity(call->plan, call->probe, module);
}

static enum quench_status report_json(struct call *call, bool probed)
{
    const struct quench_probe_info *info = quench_probe_info(call->probe);
    json_t *object = json_object(), *modules = json_array();
    json_add(&object, "probed", json_boolean(probed));
    JSON_ADD(object, info, created, json_integer);
    JSON_ADD(object, info, seconds, json_figure);
    JSON_ADD(object, info, tokens, json_integer);
    json_add(&object, "method", json_text(quench_plan_summary(call->plan)->method));
    json_add(&object, "predicted_kl", json_figure(quench_plan_kl(call->plan, call->probe, NULL)));
    for (int i = 0; i < quench_model_info(call->model)->module_count; i++) {
        json_t *module = json_object();
        json_add(&module, "name", json_text(quench_model_module(call->model, i)->name));
        json_add(&module, "sensitivity", json_figure(sensitivity_of(call, i)));
        json_append(&modules, module);
    }
    json_add(&object, "modules", modules);
    profile_add(call, &object);
    return json_report(call, object);
}

static enum quench_status print_roles(struct call *call)
{
    struct share roles[QUENCH_BLOCK_COUNT][QUENCH_ROLE_COUNT] = {0}, all = {0};
    for (int i = 0; i < quench_model_info(call->model)->module_count; i++) {
        const struct quench_module *module = quench_model_module(call->model, i);
        struct share *sums[] = {&roles[module->block][module->role], &all};
        for (int n = 0; n < COUNT_OF(sums) && sensitivity_of(call, i) > 0; n++) {
            sums[n]->divergence += sensitivity_of(call, i);
            sums[n]->weights += (double)module->rows * (double)module->columns;
        }
    }
    text_heading("At 4 bits, by %s", quench_plan_summary(call->plan)->method);
    struct text_table table = {.alignment = "lrrrl"};
    table_add(&table, "role\tweights\tper weight\tKL\t\n");
    for (int i = 0; i < QUENCH_BLOCK_COUNT * QUENCH_ROLE_COUNT; i++) {
        enum quench_block block = i / QUENCH_ROLE_COUNT;
        enum quench_role role = i % QUENCH_ROLE_COUNT;
        struct share share = roles[block][role];
        double part = share.divergence / all.divergence;
        if (share.weights > 0)
            table_add(&table, "%s%s%s\t%s\t%s\t%s\t%s\n", block ? quench_block_name(block) : "",
                      block ? " " : "", quench_role_name(role), AMOUNT((int64_t)share.weights),
                      FIXED(part * all.weights / share.weights, 2, "x"), FIGURE(share.divergence),
                      BAR(part, BAR_WIDTH));
    }
    return table_print(call, &table);
}

static enum quench_status probe(struct call *call)
{
    bool probed;
    TRY(settings_recipe(call));
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_CONFIG));
    if (quench_model_info(call->model)->no_forward)
        return FAIL_USAGE(call, "cannot probe %s: %s", call->operands[0],
                          quench_model_info(call->model)->no_forward);
    TRY(sensitivity_obtain(call, &probed));
    TRY(quench_plan_make(call->model, call->recipe, &(struct quench_resources){.device = "cpu"},
                         NULL, &call->plan, &call->error));
    if (call->json)
        return report_json(call, probed);
    const struct quench_probe_info *info = quench_probe_info(call->probe);
    text_title("%s", quench_model_info(call->model)->source);
    text_field("probe", "%s tokens, in %s%s", COUNT(info->tokens), DURATION(info->seconds),
               probed ? "" : "; stored earlier, and --no-reuse makes it again");
    text_field("predicted KL", "%s for %s", FIGURE(quench_plan_kl(call->plan, call->probe, NULL)),
               quench_recipe_rule_count(call->recipe) ? "this recipe"
                                                      : quench_plan_summary(call->plan)->scheme);
    return print_roles(call);
}

const struct command probe_command = {
    .name = "probe",
    .operands = "MODEL",
    .summary = "measure how much each module's errors matter",
    .details = "Measures each module's sensitivity on the calibration set, unless that is stored "
               "already. From then on `plan` and the workbench predict KL divergence, and `fit` "
               "answers at once.",
    .least_operands = 1,
    .most_operands = 1,
    .groups =
        TAKES_RECIPE | TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET | TAKES_PROFILE,
    .run = probe,
};
