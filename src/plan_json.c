/* A plan as JSON. */
#include "src/json.h"
#include "src/plan_report.h"
#include "ui/state/serving.h"

static const char *const basis_names[] = {
    [QUENCH_AT_MOST] = "at most", [QUENCH_ESTIMATED] = "estimated", [QUENCH_COUNTED] = "counted"};

static json_t *memory_value(const struct quench_memory *memory)
{
    json_t *object = json_object();
    JSON_ADD(object, memory, phase, json_text);
    JSON_ADD(object, memory, total, json_integer);
    for (int use = 0; use < QUENCH_USE_COUNT; use++)
        json_add(&object, plan_use_names[use], json_integer(memory->by_use[use]));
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
    JSON_ADD(object, summary, speed_of, json_text);
    JSON_ADD(object, summary, speed_measured, json_boolean);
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
        json_add(&object, "severity", json_text(plan_severity_names[note->severity]));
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
        JSON_ADD(object, module, source_scheme, json_text);
        json_add(&object, "action", json_text(plan_action_names[fate.action]));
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

void plan_add_serving(const struct call *call, json_t **object, const char *output)
{
    struct quench_serving serving = quench_plan_serving(call->plan);
    char *command = serving_command(call->model, call->plan, output);
    json_t *value = json_object();
    JSON_ADD(value, &serving, cards, json_integer);
    JSON_ADD(value, &serving, card_weight_bytes, json_integer);
    JSON_ADD(value, &serving, card_cache_bytes, json_integer);
    JSON_ADD(value, &serving, ram_bytes, json_integer);
    JSON_ADD(value, &serving, expert_bytes, json_integer);
    json_add(&value, "command", json_text(*command ? command : NULL));
    json_add(object, "serve", value);
    free(command);
}

json_t *plan_json(const struct call *call, enum quench_status verdict)
{
    const struct quench_plan_summary *summary = quench_plan_summary(call->plan);
    /* Without --output the disk is only a guess at where a run would write. */
    json_t *object = summary_value(
        summary, verdict == QUENCH_OK && (summary->disk_fits || !call_value(call, "output")));
    json_add(&object, "predicted_kl",
             call->probe ? json_figure(quench_plan_kl(call->plan, call->probe, NULL))
                         : json_null());
    if (verdict != QUENCH_BAD_INPUT)
        plan_add_serving(call, &object, call_value(call, "output"));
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
