#include "ui/state/rewrite.h"

static int module_count(const struct rewrite *rewrite)
{
    return quench_model_info(rewrite->model)->module_count;
}

bool rewrite_can_change(const struct quench_module *module)
{
    return module->role != QUENCH_ROLE_ROUTER && module->role != QUENCH_ROLE_SHARED_GATE;
}

const char *rewrite_scheme_of(const struct quench_plan *plan, int module)
{
    struct quench_module_plan own = quench_plan_module(plan, module);
    return own.scheme ? own.scheme : own.tied_scheme;
}

int rewrite_close_set(const struct quench_model *model, bool by_tensor, uint8_t *chosen)
{
    int modules = quench_model_info(model)->module_count, count = 0;
    bool *leaders = ALLOCATE(bool, modules);
    for (int spreading = 0; spreading < 2; spreading++) {
        int tensors[QUENCH_ROLE_COUNT] = {0}; /* the first module of each role's present one */
        for (int i = 0; i < modules; i++) {
            const struct quench_module *module = quench_model_module(model, i);
            tensors[module->role] = module->expert <= 0 ? i : tensors[module->role];
            bool *leader = &leaders[by_tensor ? tensors[module->role] : module->fused];
            if (spreading)
                count += chosen[i] = *leader && rewrite_can_change(module);
            else
                *leader |= chosen[i];
        }
    }
    free(leaders);
    return count;
}

enum quench_status rewrite_try(struct rewrite *rewrite, int batch, const char *scheme, bool narrow,
                               const struct quench_probe *probe, struct quench_trial *trial,
                               struct quench_error *error)
{
    int count = module_count(rewrite);
    bool *modules = ALLOCATE(bool, count);
    for (int i = 0; i < count; i++)
        modules[i] = rewrite->batches[i] == batch + 1;
    enum quench_status status =
        quench_plan_try(rewrite->plan, probe, scheme, modules, trial, error);
    for (int i = 0; status == QUENCH_OK && narrow && i < count; i++)
        rewrite->batches[i] =
            rewrite->batches[i] == batch + 1 && !modules[i] ? 0 : rewrite->batches[i];
    free(modules);
    return status;
}

/* ---- Stepping bits ---- */

/* Every format puts the bits of a weight first in a scheme's name. */
static int bits_in_name(const char *scheme)
{
    return (int)strtol(scheme + strcspn(scheme, "0123456789"), NULL, 10);
}

/* The nearest legal scheme that way, with the same suffixes if it can. Empty if there is none. */
static struct words next_scheme(struct rewrite *rewrite, int batch, int direction, bool *refused,
                                struct quench_error *error)
{
    const char *format = quench_plan_summary(rewrite->plan)->format;
    const char *now = rewrite->schemes[batch].text, *suffix = now + strcspn(now, "-");
    bool is_forked = quench_scheme_server(format, now); /* no step leaves the usual server */
    int count = 0;
    while (quench_scheme_at(format, count))
        count++;
    for (int bits = (*now ? bits_in_name(now) : 16) + direction; bits > 0 && bits <= 32;
         bits += direction) {
        /* Twice through the list, first for its own family: Q4_K steps to Q3_K, not to IQ3_XXS. */
        for (int i = 0; i < 2 * count; i++) {
            const char *scheme = quench_scheme_at(format, i % count);
            bool forked = quench_scheme_server(format, scheme);
            if ((forked && !is_forked) || (*scheme == *now && forked == is_forked) != (i < count))
                continue;
            struct words tries[] = {words_of("%s%s", scheme, suffix), words_of("%s", scheme)};
            for (int t = !*suffix; bits_in_name(scheme) == bits && t < LENGTH(tries); t++) {
                struct quench_error reason;
                if (rewrite_try(rewrite, batch, tries[t].text, true, NULL, NULL, &reason) ==
                    QUENCH_OK)
                    return tries[t];
                *error = *refused || !t ? *error : reason;
                *refused |= t;
            }
        }
    }
    return (struct words){""};
}

static void batch_by_present_scheme(struct rewrite *rewrite)
{
    rewrite->batch_count = 0;
    for (int i = 0, count = module_count(rewrite); i < count; i++) {
        if (!rewrite->batches[i])
            continue;
        const char *scheme = rewrite_scheme_of(rewrite->plan, i);
        int batch = 0;
        while (batch < rewrite->batch_count &&
               strcmp(rewrite->schemes[batch].text, scheme ? scheme : "") != 0)
            batch++;
        if (batch == rewrite->batch_count && batch < MOST_BATCHES)
            rewrite->schemes[rewrite->batch_count++] = words_of("%s", scheme ? scheme : "");
        rewrite->batches[i] = batch < MOST_BATCHES ? batch + 1 : 0;
    }
}

bool rewrite_step_bits(struct rewrite *rewrite, int direction, struct quench_error *error)
{
    SET_TEXT(error->message, "Already at the %s bits", direction > 0 ? "most" : "fewest");
    batch_by_present_scheme(rewrite);
    uint8_t renumbered[MOST_BATCHES + 1] = {0};
    int moving = 0;
    bool refused = false;
    for (int batch = 0; batch < rewrite->batch_count; batch++) {
        /* Kept modules stay kept while others in the same selection have steps to take. */
        if (!rewrite->schemes[batch].text[0] && rewrite->batch_count > 1)
            continue;
        struct words next = next_scheme(rewrite, batch, direction, &refused, error);
        if (next.text[0]) {
            rewrite->schemes[moving++] = next;
            renumbered[batch + 1] = moving;
        }
    }
    bool quantized = rewrite->batch_count > 1 || rewrite->schemes[0].text[0];
    if (!moving && direction > 0 && quantized &&
        !refused) { /* the step above the top is to keep them */
        rewrite->schemes[moving++] = (struct words){""};
        memset(renumbered + 1, 1, MOST_BATCHES);
    }
    for (int i = 0, count = module_count(rewrite); i < count; i++)
        rewrite->batches[i] = renumbered[rewrite->batches[i]];
    rewrite->batch_count = moving;
    return moving > 0;
}

/* ---- Rules ---- */

/* What the edit does to one rule of the recipe. */
struct change {
    int wins_inside; /* among the modules being changed */
    bool touches;    /* it matches some of them, won or not */
    bool wins_outside, removed;
    struct text_list rest; /* patterns that take its place */
};

struct edit {
    const struct rewrite *rewrite;
    struct quench_recipe *recipe, *before;
    int modules, rules;
    int *winners;
    struct change *changes;
    uint8_t *memberships;
    enum quench_status status;
    struct quench_error *error;
};

static bool matches_inside(const struct edit *edit, const char *pattern)
{
    struct quench_error error;
    bool *matches = ALLOCATE(bool, edit->modules), found = false;
    if (quench_pattern_match(edit->rewrite->model, pattern, matches, &error) == QUENCH_OK)
        for (int i = 0; i < edit->modules && !found; i++)
            found = matches[i] && edit->rewrite->batches[i];
    free(matches);
    return found;
}

static void plan_changes(struct edit *edit)
{
    const struct rewrite *rewrite = edit->rewrite;
    for (int i = 0; i < edit->modules; i++) {
        bool counts = rewrite_can_change(quench_model_module(rewrite->model, i));
        int rule = edit->winners[i] = counts ? quench_plan_module(rewrite->plan, i).first_rule : -1;
        if (rule >= 0 && rewrite->batches[i])
            edit->changes[rule].wins_inside++;
        else if (rule >= 0)
            edit->changes[rule].wins_outside = true;
    }
    for (int rule = 0; rule < edit->rules; rule++) {
        struct change *change = &edit->changes[rule];
        struct quench_rule own = quench_recipe_rule(edit->before, rule);
        struct quench_rule_plan counts = quench_plan_rule(rewrite->plan, rule);
        change->touches = change->wins_inside || (counts.matches > counts.wins + counts.overruled &&
                                                  matches_inside(edit, own.pattern));
        /* Ignores beat every other rule, so one in the way must be cut down. */
        bool in_the_way = !own.scheme && change->touches && rewrite->schemes[0].text[0];
        change->removed = in_the_way || (change->wins_inside && !change->wins_outside);
    }
}

/* Patterns for the modules of `batch` (-1 for none), and those outside the edit that `rule` won. */
static struct text_list patterns_for(const struct edit *edit, int batch, int rule)
{
    const struct rewrite *rewrite = edit->rewrite;
    for (int i = 0; i < edit->modules; i++) {
        bool wanted = rewrite->batches[i] ? rewrite->batches[i] == batch + 1
                                          : rule >= 0 && edit->winners[i] == rule;
        bool counts = rewrite_can_change(quench_model_module(rewrite->model, i));
        edit->memberships[i] = wanted   ? QUENCH_MEMBER_IN
                               : counts ? QUENCH_MEMBER_OUT
                                        : QUENCH_MEMBER_EITHER;
    }
    return naming_patterns(rewrite->naming, edit->memberships);
}

/* Frees the patterns. After a failure it does nothing else. */
static void insert_rules(struct edit *edit, int index, struct text_list *patterns,
                         const char *scheme)
{
    for (int i = patterns->count - 1; i >= 0 && edit->status == QUENCH_OK; i--) {
        struct quench_rule rule = {.pattern = patterns->items[i], .scheme = scheme};
        edit->status = quench_recipe_insert_rule(edit->recipe, index, rule, edit->error);
    }
    text_list_free(patterns);
}

/* NULL if there is none. */
static struct quench_plan *plan_without_touching_rules(const struct edit *edit)
{
    struct quench_recipe *recipe = must(quench_recipe_copy(edit->before));
    struct quench_plan *plan = NULL;
    for (int rule = edit->rules - 1; rule >= 0; rule--)
        if (edit->changes[rule].touches)
            quench_recipe_remove_rule(recipe, rule);
    quench_plan_make_for(edit->rewrite->model, recipe, (struct quench_token_count){0},
                         &(struct quench_resources){.device = "cpu"}, NULL, &plan,
                         &(struct quench_error){0});
    quench_recipe_free(recipe);
    return plan;
}

/* Whether the batch gets its scheme with no rule at all. */
static bool is_default(const struct edit *edit, int batch)
{
    const struct rewrite *rewrite = edit->rewrite;
    const char *scheme = rewrite->schemes[batch].text;
    if (*scheme && strcasecmp(scheme, quench_plan_summary(rewrite->plan)->scheme) != 0)
        return false;
    bool ruled = false;
    for (int rule = 0; rule < edit->rules; rule++) {
        if (edit->changes[rule].touches && !edit->changes[rule].removed)
            return false;
        ruled |= edit->changes[rule].touches;
    }
    /* Which modules the base scheme covers depends on the format. */
    struct quench_plan *bare = ruled ? plan_without_touching_rules(edit) : NULL;
    bool same = bare || !ruled;
    for (int i = 0; same && i < edit->modules; i++)
        same = rewrite->batches[i] != batch + 1 ||
               !rewrite_scheme_of(ruled ? bare : rewrite->plan, i) == !*scheme;
    quench_plan_free(bare);
    return same;
}

static bool is_generated(const struct edit *edit, int rule)
{
    const struct text_list *generated = edit->rewrite->generated;
    for (int i = 0; i < generated->count; i++)
        if (strcmp(generated->items[i], quench_recipe_rule(edit->before, rule).pattern) == 0)
            return true;
    return false;
}

static struct text_list note_generated(const struct edit *edit, struct text_list patterns)
{
    for (int i = 0; i < patterns.count; i++)
        text_list_add(edit->rewrite->generated, must(strdup(patterns.items[i])));
    return patterns;
}

/* An ignore in the way must lose the edit's modules. A generated rule does if it stays one rule. */
static void cut_down(struct edit *edit, int rule)
{
    struct change *change = &edit->changes[rule];
    if (!change->wins_outside ||
        !(change->removed || (change->wins_inside && is_generated(edit, rule))))
        return;
    change->rest = patterns_for(edit, -1, rule);
    change->removed |= change->rest.count == 1;
    if (change->removed)
        note_generated(edit, change->rest);
    else
        text_list_free(&change->rest);
}

/* One pattern for the batch and a generated rule with its scheme, if there is such a pattern. */
static struct text_list join_generated(struct edit *edit, int batch)
{
    struct text_list joined = {0};
    for (int rule = 0; rule < edit->rules; rule++) {
        struct change *change = &edit->changes[rule];
        const char *scheme = quench_recipe_rule(edit->before, rule).scheme;
        if (!change->wins_outside || !is_generated(edit, rule) ||
            strcmp(scheme ? scheme : "", edit->rewrite->schemes[batch].text) != 0)
            continue;
        joined = patterns_for(edit, batch, rule);
        if (joined.count == 1) {
            text_list_free(&change->rest);
            *change = (struct change){.removed = true};
        } else {
            text_list_free(&joined);
        }
        break;
    }
    return joined;
}

/* The user's own rule for just this edit's modules, whose pattern and comments must last; or -1. */
static int rule_to_keep(const struct edit *edit)
{
    int size = 0;
    for (int i = 0; i < edit->modules; i++)
        size += edit->rewrite->batches[i] != 0;
    for (int rule = 0; edit->rewrite->batch_count == 1 && rule < edit->rules; rule++) {
        struct quench_rule_plan counts = quench_plan_rule(edit->rewrite->plan, rule);
        const struct change *change = &edit->changes[rule];
        if (change->wins_inside == size && !change->wins_outside &&
            counts.matches == counts.wins + counts.overruled && !is_generated(edit, rule))
            return rule;
    }
    return -1;
}

static struct text_list patterns_of_batch(struct edit *edit, int batch)
{
    struct text_list patterns = {0};
    int rule = rule_to_keep(edit);
    struct quench_rule kept = {0};
    if (rule >= 0)
        kept = quench_recipe_rule(edit->before, rule);
    if (!kept.scheme && is_default(edit, batch))
        return patterns;
    if (kept.pattern) {
        text_list_add(&patterns, must(strdup(kept.pattern)));
        return patterns;
    }
    patterns = join_generated(edit, batch);
    return note_generated(edit, patterns.count ? patterns : patterns_for(edit, batch, -1));
}

static void apply_changes(struct edit *edit)
{
    const struct rewrite *rewrite = edit->rewrite;
    struct text_list patterns[MOST_BATCHES];
    plan_changes(edit);
    for (int rule = 0; rule < edit->rules; rule++)
        cut_down(edit, rule);
    for (int batch = 0; batch < rewrite->batch_count; batch++)
        patterns[batch] = patterns_of_batch(edit, batch);
    for (int rule = edit->rules - 1; rule >= 0; rule--) {
        if (edit->changes[rule].removed)
            quench_recipe_remove_rule(edit->recipe, rule);
        insert_rules(edit, rule, &edit->changes[rule].rest,
                     quench_recipe_rule(edit->before, rule).scheme);
    }
    for (int batch = 0; batch < rewrite->batch_count; batch++) {
        const char *scheme = rewrite->schemes[batch].text;
        insert_rules(edit, 0, &patterns[batch], *scheme ? scheme : NULL);
    }
}

enum quench_status rewrite_apply(const struct rewrite *rewrite, struct quench_recipe *recipe,
                                 struct quench_error *error)
{
    int modules = module_count(rewrite), rules = quench_recipe_rule_count(recipe);
    struct edit edit = {
        .rewrite = rewrite,
        .recipe = recipe,
        .before = must(quench_recipe_copy(recipe)),
        .modules = modules,
        .rules = rules,
        .winners = ALLOCATE(int, modules),
        .changes = ALLOCATE(struct change, rules),
        .memberships = ALLOCATE(uint8_t, modules),
        .error = error,
    };
    apply_changes(&edit);
    quench_recipe_free(edit.before);
    free(edit.winners);
    free(edit.changes);
    free(edit.memberships);
    return edit.status;
}
