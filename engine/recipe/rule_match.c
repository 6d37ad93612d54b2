#include "engine/recipe/rule_match.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/recipe/choices.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/hints.h"
#include "engine/recipe/pattern.h"
#include "engine/recipe/recipe.h"

struct rule_match {
    const struct quench_recipe *recipe;
    struct resolution *resolution;
    struct name_index names;
    int *selected;
    struct faults unmatched, doubtful;
};

/* Lists of rules for llama.cpp often name a norm, which does no harm. */
static void remark_no_tensor(struct rule_match *matching, int index)
{
    const struct quench_model *model = matching->names.model;
    const char *pattern = matching->recipe->rules[index].pattern;
    struct tensor_name unquantized = {0};
    pattern_select_tensors(model, pattern, matching->selected, &(int){0}, &unquantized,
                           &(struct quench_error){0});
    struct quench_error *fault = faults_add(
        unquantized.text[0] ? &matching->doubtful : &matching->unmatched, (uint64_t)index);
    if (!fault)
        return;
    struct nearest_stem nearest = tensor_names_nearest(
        model, pattern + (pattern_kind(pattern) == PATTERN_TENSOR ? strlen(TENSOR_PREFIX) : 0));
    if (unquantized.text[0])
        error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s' has no effect, since %s %s", pattern,
                  unquantized.text,
                  unquantized.absent ? "is in a prediction (MTP) layer, which this output lacks"
                  : strcmp(unquantized.text, "output.weight")
                      ? "is never quantized: remove it"
                      : "is tied to token_embd.weight: name that instead");
    else if (nearest.edits && choice_is_near(nearest.word.text, nearest.edits))
        error_set(
            fault, QUENCH_BAD_INPUT,
            "the rule '%.300s' matches no tensor: no tensor is called '%s': did you mean '%s'?",
            pattern, nearest.word.text, nearest.stem.text);
    else
        error_set(fault, QUENCH_BAD_INPUT,
                  "the rule '%.300s' matches no tensor: the model has %d layers, and tensors' "
                  "names look like 'blk.0.attn_output.weight'",
                  pattern, model->info.layer_count);
}

static void remark_unmatched(struct rule_match *matching, int index)
{
    const char *pattern = matching->recipe->rules[index].pattern;
    if (pattern_kind(pattern) == PATTERN_TENSOR ||
        (matching->resolution->container->bare_files && tensor_names_meant(pattern))) {
        remark_no_tensor(matching, index);
        return;
    }
    struct quench_error *fault = faults_add(&matching->unmatched, (uint64_t)index);
    if (fault)
        error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s' matches no module: %s", pattern,
                  hint_for_pattern(&matching->names, pattern, matching->selected).text);
}

static void remark_shadowed(struct rule_match *matching, int index)
{
    const struct rule *rule = &matching->recipe->rules[index];
    const struct rule *earlier =
        &matching->recipe->rules[matching->resolution->winners[matching->selected[0]]];
    struct quench_error *fault = faults_add(&matching->doubtful, (uint64_t)index);
    if (fault)
        error_set(fault, QUENCH_BAD_INPUT,
                  "the rule '%.300s' has no effect, since '%.300s' or another earlier rule takes "
                  "every module that it matches: %s",
                  rule->pattern, earlier->pattern,
                  !rule->scheme     ? "remove it"
                  : earlier->scheme ? "move it up or remove it"
                                    : "ignores come first, so narrow the ignore");
}

/* "re:.*mlp.gate" is a common way to write the router, and takes far more. */
static void remark_open_gate(struct rule_match *matching, int index, int count)
{
    const char *pattern = matching->recipe->rules[index].pattern;
    if (pattern_kind(pattern) != PATTERN_REGEX || !string_ends_with(pattern, "gate"))
        return;
    const char *beyond = NULL;
    bool router = false;
    for (int i = 0; i < count; i++) {
        const struct quench_module *module =
            &matching->names.model->modules[matching->selected[i]].about;
        router |= module_is_router(module);
        if (!beyond && !module_is_router(module))
            beyond = module->name;
    }
    struct quench_error *fault =
        router && beyond ? faults_add(&matching->doubtful, (uint64_t)index) : NULL;
    if (fault)
        error_set(fault, QUENCH_BAD_INPUT,
                  "the rule '%.300s' matches %s as well as routers: end it with '$' if you mean "
                  "only those",
                  pattern, beyond);
}

/* Otherwise a preset that ignores attention would leave half of a dropped MTP layer behind. */
static void free_extras(struct rule_match *matching, int count)
{
    for (int i = 0; i < count; i++) {
        int module = matching->selected[i], *winner = &matching->resolution->winners[module];
        if (*winner == NONE || !matching->names.model->modules[module].about.extra)
            continue;
        const struct rule *holder = &matching->recipe->rules[*winner];
        if (holder->optional && !holder->scheme) {
            matching->resolution->rules[*winner].wins--;
            *winner = NONE;
        }
    }
}

static enum quench_status enter_rule(struct rule_match *matching, int index,
                                     struct quench_error *error)
{
    const struct rule *rule = &matching->recipe->rules[index];
    int *winners = matching->resolution->winners;
    int count, wins = 0;
    TRY(pattern_select(&matching->names, rule->pattern, matching->selected, &count, error));
    if (scheme_is_drop(rule->scheme))
        free_extras(matching, count);
    for (int i = 0; i < count; i++) {
        /* A preset's rules for attention are not meant for its gates and indexers. */
        bool spared = rule->optional && rule->scheme &&
                      matching->names.model->modules[matching->selected[i]].sensitive;
        if (winners[matching->selected[i]] == NONE && !spared) {
            winners[matching->selected[i]] = index;
            wins++;
        }
    }
    matching->resolution->rules[index] = (struct quench_rule_plan){.matches = count, .wins = wins};
    if (rule->optional)
        return QUENCH_OK;
    if (!count)
        remark_unmatched(matching, index);
    else if (!wins)
        remark_shadowed(matching, index);
    else
        remark_open_gate(matching, index, count);
    return QUENCH_OK;
}

enum quench_status rules_match(const struct quench_recipe *recipe, struct resolution *resolution,
                               struct notes *notes, struct quench_error *error)
{
    const struct quench_model *model = resolution->qconfig.model;
    for (int i = 0; i < model->info.module_count; i++)
        resolution->winners[i] = NONE;
    if (!recipe->rule_count)
        return QUENCH_OK;
    struct rule_match matching = {
        .recipe = recipe, .resolution = resolution, .selected = NEW(int, model->info.module_count)};
    enum quench_status status =
        matching.selected ? name_index_open(&matching.names, model, error) : FAIL_MEMORY(error);
    for (int i = 0; status == QUENCH_OK && i < recipe->rule_count; i++)
        status = enter_rule(&matching, i, error);
    faults_report(&matching.unmatched, QUENCH_REFUSAL, "rules", notes);
    faults_report(&matching.doubtful, QUENCH_WARNING, "rules", notes);
    name_index_close(&matching.names);
    free(matching.selected);
    return status;
}
