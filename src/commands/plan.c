#include <inttypes.h>
#include <string.h>

#include "src/json.h"
#include "src/progress.h"
#include "src/sensitivity.h"
#include "src/settings.h"
#include "src/text.h"

enum { BAR_WIDTH = 24 };

static const char *const use_names[QUENCH_USE_COUNT] = {
    [QUENCH_USE_WEIGHTS] = "weights",         [QUENCH_USE_HESSIANS] = "hessians",
    [QUENCH_USE_ACTIVATIONS] = "activations", [QUENCH_USE_WORKSPACE] = "workspace",
    [QUENCH_USE_OVERHEAD] = "overhead",
};
static const char *const severity_names[] = {
    [QUENCH_NOTE] = "note", [QUENCH_WARNING] = "warning", [QUENCH_REFUSAL] = "refusal"};
static const char *const action_names[] = {
    [QUENCH_KEEP] = "keep", [QUENCH_QUANTIZE] = "quantize", [QUENCH_DROP] = "drop"};

static const char *const basis_names[] = {
    [QUENCH_AT_MOST] = "at most", [QUENCH_ESTIMATED] = "estimated", [QUENCH_COUNTED] = "counted"};

static json_t *memory_value(const struct quench_memory *memory)
{
    json_t *object = json_object();
    JSON_ADD(object, memory, phase, json_text);
    JSON_ADD(object, memory, total, json_integer);
    for (int use = 0; use < QUENCH_USE_COUNT; use++)
        json_add(&object, use_names[use], json_integer(memory->by_use[use]));
    return object;
}

static json_t *summary_value(const struct quench_plan_summary *summary, bool fits)
{
    json_t *object = json_object();
    json_add(&object, "fits", json_boolean(fits));
    JSON_ADD(object, summary, disk_fits, json_boolean);
    JSON_ADD(object, summary, method, json_text);
    JSON_ADD(object, summary, format, json_text);
    JSON_ADD(object, summary, scheme, json_text);
    JSON_ADD(object, summary, scheme_label, json_text);
    JSON_ADD(object, summary, device, json_text);
    JSON_ADD(object, summary, card_count, json_integer);
    JSON_ADD(object, summary, worker_count, json_integer);
    JSON_ADD(object, summary, rank_count, json_integer);
    JSON_ADD(object, summary, threads, json_integer);
    JSON_ADD(object, summary, calibrated, json_boolean);
    JSON_ADD(object, summary, calibration_tokens, json_integer);
    json_add(&object, "token_basis", json_text(basis_names[summary->token_basis]));
    JSON_ADD(object, summary, tokens_asked, json_integer);
    JSON_ADD(object, summary, ram_budget, json_integer);
    JSON_ADD(object, summary, vram_budget, json_integer);
    JSON_ADD(object, summary, min_ram_bytes, json_integer);
    JSON_ADD(object, summary, ram_peak_bytes, json_integer);
    JSON_ADD(object, summary, team_ram_bytes, json_integer);
    JSON_ADD(object, summary, vram_peak_bytes, json_integer);
    JSON_ADD(object, summary, hessian_peak_bytes, json_integer);
    JSON_ADD(object, summary, hessian_per_module_bytes, json_integer);
    JSON_ADD(object, summary, scratch_bytes, json_integer);
    JSON_ADD(object, summary, disk_bytes, json_integer);
    json_add(&object, "disk_free_bytes",
             summary->disk_free_bytes < 0 ? json_null() : json_integer(summary->disk_free_bytes));
    JSON_ADD(object, summary, output_bytes, json_integer);
    JSON_ADD(object, summary, side_file_bytes, json_integer);
    JSON_ADD(object, summary, adapter_bytes, json_integer);
    JSON_ADD(object, summary, tensor_count, json_integer);
    JSON_ADD(object, summary, bits_per_weight, json_figure);
    JSON_ADD(object, summary, seconds, json_figure);
    JSON_ADD(object, summary, strategy, json_text);
    JSON_ADD(object, summary, worst_layer, json_integer);
    json_add(&object, "worst", memory_value(&summary->worst));
    JSON_ADD(object, summary, serve_weight_bytes, json_integer);
    JSON_ADD(object, summary, serve_cache_bytes, json_integer);
    JSON_ADD(object, summary, serve_context, json_integer);
    static const char *const sizes[] = {"output_bytes", "tensor_count", "bits_per_weight",
                                        "disk_bytes", "serve_weight_bytes"};
    for (int i = 0; !summary->output_bytes && i < COUNT_OF(sizes); i++)
        json_add(&object, sizes[i], json_null());
    return object;
}

static json_t *cards_value(const struct quench_plan *plan)
{
    json_t *cards = json_array();
    for (int i = 0; i < quench_plan_summary(plan)->card_count; i++) {
        struct quench_card_plan card = quench_plan_card(plan, i);
        json_t *object = json_object();
        JSON_ADD(object, &card, device, json_text);
        JSON_ADD(object, &card, vram_peak_bytes, json_integer);
        JSON_ADD(object, &card, vram_budget, json_integer);
        json_array_append_new(cards, object);
    }
    return cards;
}

static json_t *rules_value(const struct call *call)
{
    json_t *rules = json_array();
    for (int i = 0; i < quench_recipe_rule_count(call->recipe); i++) {
        struct quench_rule rule = quench_recipe_rule(call->recipe, i);
        struct quench_rule_plan outcome = quench_plan_rule(call->plan, i);
        json_t *object = json_object();
        JSON_ADD(object, &rule, pattern, json_text);
        JSON_ADD(object, &outcome, matches, json_integer);
        JSON_ADD(object, &outcome, wins, json_integer);
        JSON_ADD(object, &outcome, overruled, json_integer);
        JSON_ADD(object, &rule, scheme, json_text);
        JSON_ADD(object, &rule, optional, json_boolean);
        json_append(&rules, object);
    }
    return rules;
}

static json_t *notes_value(const struct quench_plan *plan)
{
    json_t *notes = json_array();
    for (int i = 0; quench_plan_note(plan, i); i++) {
        const struct quench_note *note = quench_plan_note(plan, i);
        json_t *object = json_object();
        json_add(&object, "severity", json_text(severity_names[note->severity]));
        JSON_ADD(object, note, text, json_text);
        json_append(&notes, object);
    }
    return notes;
}

static json_t *modules_value(const struct call *call)
{
    json_t *modules = json_array();
    for (int i = 0; i < quench_model_info(call->model)->module_count; i++) {
        const struct quench_module *module = quench_model_module(call->model, i);
        struct quench_module_plan fate = quench_plan_module(call->plan, i);
        json_t *object = json_object();
        JSON_ADD(object, module, name, json_text);
        JSON_ADD(object, module, rows, json_integer);
        JSON_ADD(object, module, columns, json_integer);
        json_add(&object, "action", json_text(action_names[fate.action]));
        JSON_ADD(object, &fate, scheme, json_text);
        JSON_ADD(object, &fate, tied_scheme, json_text);
        JSON_ADD(object, &fate, bits, json_integer);
        json_add(&object, "rule", fate.rule < 0 ? json_null() : json_integer(fate.rule));
        JSON_ADD(object, &fate, bytes, json_integer);
        JSON_ADD(object, &fate, hessian_bytes, json_integer);
        json_append(&modules, object);
    }
    return modules;
}

static void add_tensor(void *tensors, const struct quench_tensor *tensor)
{
    json_t *object = json_object(), *shape = json_array();
    for (int axis = 0; axis < tensor->rank; axis++)
        json_append(&shape, json_integer(tensor->shape[axis]));
    JSON_ADD(object, tensor, name, json_text);
    JSON_ADD(object, tensor, type, json_text);
    json_add(&object, "shape", shape);
    JSON_ADD(object, tensor, bytes, json_integer);
    json_append(tensors, object);
}

static json_t *plan_value(const struct call *call, enum quench_status verdict)
{
    const struct quench_plan_summary *summary = quench_plan_summary(call->plan);
    /* Without --output the disk is only a guess at where a run would write. */
    json_t *object = summary_value(
        summary, verdict == QUENCH_OK && (summary->disk_fits || !call_value(call, "output")));
    json_add(&object, "predicted_kl",
             call->probe ? json_figure(quench_plan_kl(call->plan, call->probe, NULL))
                         : json_null());
    json_add(&object, "cards", cards_value(call->plan));
    json_add(&object, "rules", rules_value(call));
    json_add(&object, "notes", notes_value(call->plan));
    if (call_switch(call, "layers")) {
        json_t *layers = json_array();
        for (int i = 0; i < quench_model_info(call->model)->layer_count; i++)
            json_append(&layers, memory_value(quench_plan_layer(call->plan, i)));
        json_add(&object, "layers", layers);
    }
    if (call_switch(call, "modules"))
        json_add(&object, "modules", modules_value(call));
    if (call_switch(call, "tensors")) {
        json_t *tensors = json_array();
        quench_plan_tensors(call->plan, add_tensor, &tensors);
        json_add(&object, "tensors", tensors);
    }
    return object;
}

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
    text_field("to serve", "%s, of which %s is KV cache for %s tokens",
               SIZE(summary->serve_weight_bytes + summary->serve_cache_bytes),
               SIZE(summary->serve_cache_bytes), COUNT(summary->serve_context));
}

static void print_cost(const struct quench_plan *plan)
{
    const struct quench_plan_summary *summary = quench_plan_summary(plan);
    text_heading(!summary->fits       ? "It does not fit"
                 : summary->disk_fits ? "It fits"
                                      : "The disk is too small");
    text_field("RAM", "%s of %s; the least budget is %s", SIZE(summary->ram_peak_bytes),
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
    struct table table = {.alignment = "lrl"};
    table_add(&table, "use\tsize\t\n");
    for (int use = 0; use < QUENCH_USE_COUNT; use++)
        table_add(&table, "%s\t%s\t%s\n", use_names[use], SIZE(worst->by_use[use]),
                  BAR((double)worst->by_use[use] / (double)worst->total, BAR_WIDTH));
    return table_print(call, &table);
}

static enum quench_status print_rules(struct call *call)
{
    text_heading("Rules");
    struct table table = {.alignment = "rrrrl"};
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
    struct table table = {.alignment = "rlr"};
    table_add(&table, "layer\tphase\ttotal");
    for (int use = 0; use < QUENCH_USE_COUNT; use++)
        table_add(&table, "\t%s", use_names[use]);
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
    struct table table = {.alignment = "lrlr"};
    table_add(&table, "module\tshape\tscheme\tsize\tHessian\trule\n");
    for (int i = 0; i < quench_model_info(call->model)->module_count; i++) {
        const struct quench_module *module = quench_model_module(call->model, i);
        struct quench_module_plan fate = quench_plan_module(call->plan, i);
        table_add(&table, "%s\t%" PRId64 " x %" PRId64 "\t%s\t%s\t%s\t%s\n", SAFE(module->name),
                  module->rows, module->columns,
                  fate.scheme        ? fate.scheme
                  : fate.tied_scheme ? fate.tied_scheme
                                     : action_names[fate.action],
                  module->tied && !fate.bytes ? "tied" : SIZE(fate.bytes),
                  fate.hessian_bytes ? SIZE(fate.hessian_bytes) : "",
                  fate.rule < 0 ? "" : COUNT(fate.rule + 1));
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
    struct table table = {.alignment = "lllr"};
    table_add(&table, "tensor\ttype\tshape\tsize\n");
    quench_plan_tensors(call->plan, print_tensor, &table);
    return table_print(call, &table);
}

/* The figures of a refused recipe would be those of some other one. */
static enum quench_status print_plan(struct call *call, bool refused)
{
    const struct quench_plan_summary *summary = quench_plan_summary(call->plan);
    const struct quench_model_info *info = quench_model_info(call->model);
    text_title("%s", info->source);
    text_field("model", "%s, %s parameters, %s", info->architecture, AMOUNT(info->parameters),
               SIZE(info->bytes));
    text_field("recipe", "%s, %s, %s", summary->method, summary->scheme_label, summary->format);
    if (!refused) {
        print_result(call, summary);
        print_cost(call->plan);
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
        text_field(severity_names[note->severity], "%s", note->text);
    }
    return QUENCH_OK;
}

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
    /* A plan needs no database, so it makes none, and does without one that it cannot read. */
    if (quench_store_exists(call_value(call, "db")) && sensitivity_recall(call) != QUENCH_OK)
        progress_warn(call->error.message);
    enum quench_status verdict = quench_plan_check(call->plan, &call->error);
    if (call->json) {
        json_t *object = plan_value(call, verdict);
        if (verdict == QUENCH_BAD_INPUT)
            json_add(&object, "error", json_text(call->error.message));
        TRY(json_report(call, object));
    } else {
        TRY(print_plan(call, verdict == QUENCH_BAD_INPUT));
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
