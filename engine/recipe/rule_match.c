#include "engine/recipe/rule_match.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/hints.h"
#include "engine/recipe/pattern.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/tensor_pattern.h"

struct contest {
    const struct quench_recipe *recipe;
    struct resolution *resolution;
    struct name_index names;
    int *selected;
    struct faults unmatched, doubtful;
};

/* Lists of rules for llama.cpp often name a norm, which does no harm. */
static void remark_no_tensor(struct contest *contest, int index)
{
    const struct quench_model *model = contest->names.model;
    const char *pattern = contest->recipe->rules[index].pattern;
    struct gguf_name idle = {""};
    struct quench_error unused;
    tensor_pattern_select(model, pattern, contest->selected, &(int){0}, &idle, &unused);
    struct quench_error *fault =
        faults_add(idle.text[0] ? &contest->doubtful : &contest->unmatched, (uint64_t)index);
    if (fault && idle.text[0])
        error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s' has no effect, since %s %s", pattern,
                  idle.text,
                  strcmp(idle.text, "output.weight")
                      ? "is never quantized: remove it"
                      : "is tied to token_embd.weight: name that instead");
    else if (fault)
        error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s' matches no tensor: %s", pattern,
                  tensor_pattern_hint(model, pattern).text);
}

static void remark_unmatched(struct contest *contest, int index)
{
    const char *pattern = contest->recipe->rules[index].pattern;
    if (pattern_kind(pattern) == PATTERN_TENSOR ||
        (contest->resolution->container->bare_files && tensor_pattern_meant(pattern))) {
        remark_no_tensor(contest, index);
        return;
    }
    struct quench_error *fault = faults_add(&contest->unmatched, (uint64_t)index);
    if (fault)
        error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s' matches no module: %s", pattern,
                  hint_for_pattern(&contest->names, pattern, contest->selected).text);
}

static void remark_shadowed(struct contest *contest, int index)
{
    const struct rule *rule = &contest->recipe->rules[index];
    const struct rule *earlier =
        &contest->recipe->rules[contest->resolution->winners[contest->selected[0]]];
    struct quench_error *fault = faults_add(&contest->doubtful, (uint64_t)index);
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
static void remark_open_gate(struct contest *contest, int index, int count)
{
    const char *pattern = contest->recipe->rules[index].pattern;
    if (pattern_kind(pattern) != PATTERN_REGEX || !string_ends_with(pattern, "gate"))
        return;
    const char *beyond = NULL;
    bool router = false;
    for (int i = 0; i < count; i++) {
        const struct quench_module *module =
            &contest->names.model->modules[contest->selected[i]].about;
        router |= module_is_router(module);
        if (!beyond && !module_is_router(module))
            beyond = module->name;
    }
    struct quench_error *fault =
        router && beyond ? faults_add(&contest->doubtful, (uint64_t)index) : NULL;
    if (fault)
        error_set(fault, QUENCH_BAD_INPUT,
                  "the rule '%.300s' matches %s as well as routers: end it with '$' if you mean "
                  "only those",
                  pattern, beyond);
}

/* Otherwise a preset that ignores attention would leave half of a dropped MTP layer behind. */
static void free_extras(struct contest *contest, int count)
{
    for (int i = 0; i < count; i++) {
        int module = contest->selected[i], *winner = &contest->resolution->winners[module];
        if (*winner == NONE || !contest->names.model->modules[module].about.extra)
            continue;
        const struct rule *holder = &contest->recipe->rules[*winner];
        if (holder->optional && !holder->scheme) {
            contest->resolution->rules[*winner].wins--;
            *winner = NONE;
        }
    }
}

static enum quench_status enter_rule(struct contest *contest, int index, struct quench_error *error)
{
    const struct rule *rule = &contest->recipe->rules[index];
    int *winners = contest->resolution->winners;
    int count, wins = 0;
    TRY(pattern_select(&contest->names, rule->pattern, contest->selected, &count, error));
    if (scheme_is_drop(rule->scheme))
        free_extras(contest, count);
    for (int i = 0; i < count; i++) {
        /* A preset's rules for attention are not meant for its gates and indexers. */
        bool spared = rule->optional && rule->scheme &&
                      contest->names.model->modules[contest->selected[i]].sensitive;
        if (winners[contest->selected[i]] == NONE && !spared) {
            winners[contest->selected[i]] = index;
            wins++;
        }
    }
    contest->resolution->rules[index] = (struct quench_rule_plan){.matches = count, .wins = wins};
    if (rule->optional)
        return QUENCH_OK;
    if (!count)
        remark_unmatched(contest, index);
    else if (!wins)
        remark_shadowed(contest, index);
    else
        remark_open_gate(contest, index, count);
    return QUENCH_OK;
}

enum quench_status contest_hold(const struct quench_recipe *recipe, struct resolution *resolution,
                                struct notes *notes, struct quench_error *error)
{
    const struct quench_model *model = resolution->blueprint.model;
    for (int i = 0; i < model->info.module_count; i++)
        resolution->winners[i] = NONE;
    if (!recipe->rule_count)
        return QUENCH_OK;
    struct contest contest = {
        .recipe = recipe, .resolution = resolution, .selected = NEW(int, model->info.module_count)};
    enum quench_status status =
        contest.selected ? name_index_open(&contest.names, model, error) : FAIL_MEMORY(error);
    for (int i = 0; status == QUENCH_OK && i < recipe->rule_count; i++)
        status = enter_rule(&contest, i, error);
    faults_report(&contest.unmatched, QUENCH_REFUSAL, "rules", notes);
    faults_report(&contest.doubtful, QUENCH_WARNING, "rules", notes);
    name_index_close(&contest.names);
    free(contest.selected);
    return status;
}
