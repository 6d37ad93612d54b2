#include <math.h>
#include <stdlib.h>

#include "src/json.h"
#include "src/plan_report.h"
#include "src/progress.h"
#include "src/sensitivity.h"
#include "src/settings.h"
#include "src/text.h"
#include "ui/state/serving.h"

static enum quench_status read_target(struct call *call, struct quench_target *target)
{
    const char *bits = call_value(call, "bpw");
    bool machine = call_value(call, "card") || call_value(call, "ram");
    if (!!bits + !!call_value(call, "size") + machine != 1)
        return FAIL_USAGE(
            call, "give one target: --size 4.5G, --bpw 4.25, --card 24G, or --card 24G --ram 96G");
    char *end = NULL;
    *target = (struct quench_target){.bits_per_weight = bits ? strtod(bits, &end) : 0};
    if (bits && (*end || !isfinite(target->bits_per_weight) || target->bits_per_weight <= 0))
        return FAIL_USAGE(call, "--bpw takes a number above 0, such as 4.25, not '%s'", bits);
    TRY(call_size(call, "size", &target->bytes));
    TRY(call_size(call, "ram", &target->ram_bytes));
    return call_size(call, "card", &target->card_bytes);
}

/* Replaces the call's recipe, if `keep` and the fit succeeds. */
static enum quench_status try_fit(struct call *call, struct quench_target target, bool keep,
                                  struct quench_fit *fit)
{
    enum quench_status status =
        quench_fit(call->model, call->recipe, call->probe, target, fit, &call->error);
    if (status != QUENCH_OK && fit->least_bytes)
        call->error_details = json_pack("{sIsI}", "least_bytes", (json_int_t)fit->least_bytes,
                                        "most_bytes", (json_int_t)fit->most_bytes);
    TRY(status);
    quench_recipe_free(keep ? call->recipe : fit->recipe);
    call->recipe = keep ? fit->recipe : call->recipe;
    return QUENCH_OK;
}

static enum quench_status warn_of_result(struct call *call, const struct quench_fit *fit)
{
    TRY(quench_plan_make_for(call->model, call->recipe, (struct quench_token_count){0},
                             &(struct quench_resources){.device = "cpu"}, NULL, &call->plan,
                             &call->error));
    for (int i = 0; quench_plan_note(call->plan, i); i++)
        if (quench_plan_note(call->plan, i)->severity == QUENCH_WARNING)
            progress_warn(quench_plan_note(call->plan, i)->text);
    if (!fit->is_full)
        progress_warn("no recipe comes within 1% of the target, since the schemes' sizes lie too "
                      "far apart: this is the best below it");
    return QUENCH_OK;
}

static enum quench_status report_json(struct call *call, const struct quench_fit *fit, bool probed,
                                      const char *yaml)
{
    json_t *object = json_object();
    JSON_ADD(object, fit, target_bytes, json_integer);
    JSON_ADD(object, fit, output_bytes, json_integer);
    JSON_ADD(object, fit, bits_per_weight, json_figure);
    json_add(&object, "predicted_kl", json_figure(fit->kl));
    JSON_ADD(object, fit, lands, json_boolean);
    JSON_ADD(object, fit, least_bytes, json_integer);
    JSON_ADD(object, fit, most_bytes, json_integer);
    plan_add_serving(call, &object, NULL);
    json_add(&object, "probed", json_boolean(probed));
    json_add(&object, "recipe", json_text(call_value(call, "output")));
    json_add(&object, "yaml", json_text(yaml));
    return json_report(call, object);
}

static void report_text(const struct call *call, const struct quench_fit *fit, const char *path)
{
    const struct quench_plan_summary *summary = quench_plan_summary(call->plan);
    int rules = quench_recipe_rule_count(call->recipe);
    text_title("%s", path);
    text_field("recipe", "%s, %s, %s, with %d rule%s", summary->method, summary->scheme_label,
               summary->format, rules, rules == 1 ? "" : "s");
    text_field("output", "%s of %s, %s bits per weight", SIZE(fit->output_bytes),
               SIZE(fit->target_bytes), FIXED(fit->bits_per_weight, 2, ""));
    text_field("predicted KL", "%s", FIGURE(fit->kl));
    text_field("possible", "%s to %s", SIZE(fit->least_bytes), SIZE(fit->most_bytes));
    plan_print_serving(call, NULL);
    char *command = output_run_command(call->model, call->plan, call->operands[0], path);
    text_heading("To convert");
    printf("  %s\n", SAFE(command));
    free(command);
}

static enum quench_status report(struct call *call, const struct quench_fit *fit, bool probed)
{
    const char *path = call_value(call, "output");
    if (path)
        TRY(quench_recipe_save(call->recipe, path, &call->error));
    char *yaml = quench_recipe_yaml(call->recipe);
    enum quench_status status = yaml ? QUENCH_OK : FAIL_MEMORY(call);
    if (yaml && call->json)
        status = report_json(call, fit, probed, yaml);
    else if (yaml && path)
        report_text(call, fit, path);
    else if (yaml)
        fputs(yaml, stdout);
    free(yaml);
    return status;
}

static enum quench_status fit(struct call *call)
{
    struct quench_target target;
    struct quench_fit result;
    bool probed;
    TRY(read_target(call, &target));
    if (call_value(call, "output"))
        TRY(quench_recipe_check_path(call_value(call, "output"), &call->error));
    TRY(settings_recipe(call));
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_CONFIG));
    TRY(sensitivity_recall(call));
    /* A probe is long, so what would fail after it fails before. */
    if (!quench_probe_suffices(call->probe, call->recipe))
        TRY(try_fit(call, target, false, &result));
    TRY(sensitivity_obtain(call, &probed));
    TRY(try_fit(call, target, true, &result));
    TRY(warn_of_result(call, &result));
    return report(call, &result, probed);
}

const struct command fit_command = {
    .name = "fit",
    .operands = "MODEL",
    .summary = "choose each module's scheme to meet a size",
    .details = "Writes the recipe with the least predicted KL divergence within one target. The "
               "first fit probes the model; later ones answer at once. Rules that you give stay as "
               "they are. Exits with 3 if the target is too small.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_RECIPE | TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"size", "SIZE", "the output's tensor data, such as 4.5G", NULL},
            {"bpw", "B", "bits per weight, over all parameters written", NULL},
            {"card", "SIZE", "the memory of each card that serves it, at --context", NULL},
            {"ram", "SIZE", "the RAM for its routed experts; without --card, for all of it", NULL},
            {"output", "RECIPE", "where the recipe goes (default: standard output)", NULL},
            {0},
        },
    .run = fit,
};
