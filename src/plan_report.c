/* A plan as text. */
#include "src/plan_report.h"

#include <inttypes.h>
#include <string.h>

#include "src/table.h"
#include "ui/state/serving.h"

enum { BAR_WIDTH = 24 };

const char *const plan_use_names[QUENCH_USE_COUNT] = {
    [QUENCH_USE_WEIGHTS] = "weights",         [QUENCH_USE_HESSIANS] = "hessians",
    [QUENCH_USE_ACTIVATIONS] = "activations", [QUENCH_USE_WORKSPACE] = "workspace",
    [QUENCH_USE_OVERHEAD] = "overhead",
};
const char *const plan_severity_names[] = {
    [QUENCH_NOTE] = "note", [QUENCH_WARNING] = "warning", [QUENCH_REFUSAL] = "refusal"};
const char *const plan_action_names[] = {
    [QUENCH_KEEP] = "keep", [QUENCH_QUANTIZE] = "quantize", [QUENCH_DROP] = "drop"};

static void print_calibration(const struct quench_plan_summary *summary)
{
    int64_t tokens = summary->calibration_tokens;
    struct line line = {0};
    line_add(&line, "%s%s tokens",
             summary->token_basis == QUENCH_COUNTED   ? ""
             : summary->token_basis == QUENCH_AT_MOST ? "at most "
                                                      : "about ",
             COUNT(tokens));
    if (summary->token_basis == QUENCH_AT_MOST)
        line_add(&line, "; a run counts what the text gives");
    else if (tokens < summary->tokens_asked)
        line_add(&line, ", of %s asked for%s", COUNT(summary->tokens_asked),
                 summary->token_basis == QUENCH_COUNTED ? ""
                                                        : "; memory and disk allow for all those");
    text_field("calibration", "%s", line.text);
}

static void print_result(const struct call *call, const struct quench_plan_summary *summary)
{
    const struct quench_model_info *info = quench_model_info(call->model);
    int quantized = 0;
    for (int i = 0; i < info->module_count; i++)
        quantized += quench_plan_module(call->plan, i).action == QUENCH_QUANTIZE;
    if (summary->calibrated)
        print_calibration(summary);
    if (strcmp(summary->format, "imatrix") == 0) {
        text_field("output", "%s, for %s modules", SIZE(summary->output_bytes), COUNT(quantized));
        return;
    }
    text_field("quantized", "%s of %s modules", COUNT(quantized), COUNT(info->module_count));
    text_field("output", "%s in %s tensors, %s bits per weight", SIZE(summary->output_bytes),
               COUNT(summary->tensor_count), FIXED(summary->bits_per_weight, 2, ""));
    if (call->probe)
        text_field("predicted KL", "%s%s", FIGURE(quench_plan_kl(call->plan, call->probe, NULL)),
                   summary->adapter_bytes ? ", before the adapter's correction" : "");
    if (summary->side_file_bytes)
        text_field("side files", "%s more", SIZE(summary->side_file_bytes));
    if (summary->adapter_bytes)
        text_field("adapter", "%s more", SIZE(summary->adapter_bytes));
}

void plan_print_serving(const struct call *call, const char *output)
{
    struct text_list lines = serving_lines(call->plan);
    char *command = serving_command(call->model, call->plan, output);
    text_heading("To serve");
    for (int i = 0; i < lines.count; i += 2)
        text_field(lines.items[i], "%s", lines.items[i + 1]);
    if (*command) /* on one line, to be pasted */
        printf("  %s\n", SAFE(command));
    text_list_free(&lines);
    free(command);
}

static void print_cost(const struct quench_plan *plan)
{
    const struct quench_plan_summary *summary = quench_plan_summary(plan);
    text_heading(!summary->fits       ? "It does not fit"
                 : summary->disk_fits ? "It fits"
                                      : "The disk is too small");
    text_field("RAM", "%s of %s; it can run in as little as %s", SIZE(summary->ram_peak_bytes),
               SIZE(summary->ram_budget), SIZE(summary->min_ram_bytes));
    if (summary->rank_count > 1)
        text_field("ranks", "%d, each with that RAM: %s in all", summary->rank_count,
                   SIZE(summary->team_ram_bytes));
    for (int i = 0; i < summary->card_count; i++) {
        struct quench_card_plan card = quench_plan_card(plan, i);
        text_field(i ? "" : "VRAM", "%s of %s on %s", SIZE(card.vram_peak_bytes),
                   SIZE(card.vram_budget), card.device);
    }
    if (summary->hessian_peak_bytes)
        text_field("Hessians", "%s; one for each module would take %s",
                   SIZE(summary->hessian_peak_bytes), SIZE(summary->hessian_per_module_bytes));
    struct line disk = {0};
    line_add(&disk, "%s", SIZE(summary->output_disk_bytes));
    if (summary->disk_free_bytes >= 0)
        line_add(&disk, " of %s free", SIZE(summary->disk_free_bytes));
    if (summary->scratch_bytes)
        line_add(&disk,
                 summary->output_disk_bytes < summary->disk_bytes ? ", and %s of scratch elsewhere"
                                                                  : ", with %s of scratch",
                 SIZE(summary->scratch_bytes));
    text_field("disk", "%s", disk.text);
    text_field("time", "%s %s on %s with %d thread%s%s",
               summary->token_basis == QUENCH_AT_MOST ? "up to about" : "about",
               DURATION(summary->seconds), summary->device, summary->threads,
               summary->threads == 1 ? "" : "s", summary->rank_count > 1 ? " in each rank" : "");
    if (summary->speed_of)
        text_field("", "at the %s speed of one %s",
                   summary->speed_measured ? "measured" : "assumed", summary->speed_of);
    if (summary->strategy)
        text_field("strategy", "%s", summary->strategy);
}

static enum quench_status print_peak(struct call *call, const struct quench_plan_summary *summary)
{
    const struct quench_memory *worst = &summary->worst;
    if (!worst->phase)
        return QUENCH_OK;
    if (summary->worst_layer >= 0)
        text_heading("Memory at the peak: layer %d, %s", summary->worst_layer, worst->phase);
    else
        text_heading("Memory at the peak: %s", worst->phase);
    struct text_table table = {.alignment = "lrl"};
    table_add(&table, "use\tsize\t\n");
    for (int use = 0; use < QUENCH_USE_COUNT; use++)
        table_add(&table, "%s\t%s\t%s\n", plan_use_names[use], SIZE(worst->by_use[use]),
                  BAR((double)worst->by_use[use] / (double)worst->total, BAR_WIDTH));
    return table_print(call, &table);
}

static enum quench_status print_rules(struct call *call)
{
    text_heading("Rules");
    struct text_table table = {.alignment = "rrrrl"};
    table_add(&table, "rule\tmatches\twins\toverruled\tscheme\tpattern\n");
    for (int i = 0; i < quench_recipe_rule_count(call->recipe); i++) {
        struct quench_rule rule = quench_recipe_rule(call->recipe, i);
        struct quench_rule_plan outcome = quench_plan_rule(call->plan, i);
        table_add(&table, "%d\t%s\t%s\t%s\t%s\t%s\n", i + 1, COUNT(outcome.matches),
                  COUNT(outcome.wins), COUNT(outcome.overruled),
                  SAFE(rule.scheme ? rule.scheme : "ignore"), SAFE(rule.pattern));
    }
    return table_print(call, &table);
}

static enum quench_status print_layers(struct call *call)
{
    text_heading("Memory by layer");
    struct text_table table = {.alignment = "rlr"};
    table_add(&table, "layer\tphase\ttotal");
    for (int use = 0; use < QUENCH_USE_COUNT; use++)
        table_add(&table, "\t%s", plan_use_names[use]);
    for (int i = 0; i < quench_model_info(call->model)->layer_count; i++) {
        const struct quench_memory *memory = quench_plan_layer(call->plan, i);
        table_add(&table, "\n%d\t%s\t%s", i, memory->phase ? memory->phase : "",
                  SIZE(memory->total));
        for (int use = 0; use < QUENCH_USE_COUNT; use++)
            table_add(&table, "\t%s", SIZE(memory->by_use[use]));
    }
    return table_print(call, &table);
}

static enum quench_status print_modules(struct call *call)
{
    text_heading("Modules");
    struct text_table table = {.alignment = "lrlr"};
    table_add(&table, "module\tshape\tscheme\tsize\tHessian\trule\n");
    for (int i = 0; i < quench_model_info(call->model)->module_count; i++) {
        const struct quench_module *module = quench_model_module(call->model, i);
        struct quench_module_plan planned = quench_plan_module(call->plan, i);
        table_add(&table, "%s\t%" PRId64 " x %" PRId64 "\t%s\t%s\t%s\t%s\n", SAFE(module->name),
                  module->rows, module->columns,
                  planned.scheme        ? planned.scheme
                  : planned.tied_scheme ? planned.tied_scheme
                                        : plan_action_names[planned.action],
                  module->tied && !planned.bytes ? "tied" : SIZE(planned.bytes),
                  planned.hessian_bytes ? SIZE(planned.hessian_bytes) : "",
                  planned.rule < 0 ? "" : COUNT(planned.rule + 1));
    }
    return table_print(call, &table);
}

static void print_tensor(void *table, const struct quench_tensor *tensor)
{
    table_add(table, "%s\t%s\t[", SAFE(tensor->name), tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++)
        table_add(table, "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    table_add(table, "]\t%s\n", SIZE(tensor->bytes));
}

static enum quench_status print_tensors(struct call *call)
{
    text_heading("Output tensors");
    struct text_table table = {.alignment = "lllr"};
    table_add(&table, "tensor\ttype\tshape\tsize\n");
    quench_plan_tensors(call->plan, print_tensor, &table);
    return table_print(call, &table);
}

/* The figures of a refused recipe would be those of some other one. */
enum quench_status plan_print(struct call *call, bool refused)
{
    const struct quench_plan_summary *summary = quench_plan_summary(call->plan);
    const struct quench_model_info *info = quench_model_info(call->model);
    text_title("%s", info->source);
    text_field("model", "%s, %s parameters, %s", info->architecture, AMOUNT(info->parameters),
               SIZE(info->bytes));
    text_recipe(summary->method, summary->scheme_label, summary->format);
    if (!refused) {
        print_result(call, summary);
        print_cost(call->plan);
        if (strcmp(summary->format, "imatrix") != 0)
            plan_print_serving(call, call_value(call, "output"));
        TRY(print_peak(call, summary));
    }
    if (quench_recipe_rule_count(call->recipe))
        TRY(print_rules(call));
    if (call_switch(call, "layers"))
        TRY(print_layers(call));
    if (call_switch(call, "modules"))
        TRY(print_modules(call));
    if (call_switch(call, "tensors"))
        TRY(print_tensors(call));
    if (quench_plan_note(call->plan, 0))
        text_heading(refused ? "It cannot run" : "Notes");
    for (int i = 0; quench_plan_note(call->plan, i); i++) {
        const struct quench_note *note = quench_plan_note(call->plan, i);
        text_field(plan_severity_names[note->severity], "%s", note->text);
    }
    return QUENCH_OK;
}
