#include "ui/state/rewrite.h"

enum { MOST_KINDS = 64 };

static int module_count(const struct rewrite *rewrite)
{
    return quench_model_info(rewrite->model)->module_count;
}

bool rewrite_can_change(const struct quench_module *module)
{
    return module->role != QUENCH_ROLE_ROUTER && module->role != QUENCH_ROLE_SHARED_GATE;
}

int rewrite_close_set(const struct quench_model *model, uint8_t *chosen)
{
    int modules = quench_model_info(model)->module_count, count = 0;
    bool *leaders = ALLOCATE(bool, modules);
    for (int i = 0; i < modules; i++)
        leaders[quench_model_module(model, i)->fused] |= chosen[i];
    for (int i = 0; i < modules; i++) {
        const struct quench_module *module = quench_model_module(model, i);
        chosen[i] = leaders[module->fused] && rewrite_can_change(module);
        count += chosen[i];
    }
    free(leaders);
    return count;
}

static bool are_alike(const struct quench_module *a, const struct quench_module *b)
{
    return a->role == b->role && a->block == b->block && a->rows == b->rows &&
           a->columns == b->columns && a->extra == b->extra;
}

enum quench_status rewrite_allows(const struct rewrite *rewrite, int batch, const char *scheme,
                                  struct quench_error *error)
{
    const struct quench_module *asked[MOST_KINDS];
    int kinds = 0;
    for (int i = 0, count = module_count(rewrite); i < count; i++) {
        if (rewrite->batches[i] != batch + 1)
            continue;
        const struct quench_module *module = quench_model_module(rewrite->model, i);
        int kind = 0;
        while (kind < kinds && !are_alike(asked[kind], module))
            kind++;
        if (kind < kinds)
            continue;
        if (quench_plan_allows(rewrite->plan, i, scheme, error) != QUENCH_OK)
            return error->status;
        if (kinds < MOST_KINDS)
            asked[kinds++] = module;
    }
    return QUENCH_OK;
}

/* ---- Stepping bits ---- */

/* Every format puts the bits of a weight first in a scheme's name. */
static int bits_in_name(const char *scheme)
{
    return (int)strtol(scheme + strcspn(scheme, "0123456789"), NULL, 10);
}

/* The nearest legal scheme that way, with the same suffixes if it can. Empty if there is none. */
static struct words next_scheme(const struct rewrite *rewrite, int batch, int direction,
                                struct quench_error *error)
{
    const char *format = quench_plan_summary(rewrite->plan)->format;
    const char *now = rewrite->schemes[batch].text, *suffix = now + strcspn(now, "-");
    int bits = *now ? bits_in_name(now) : 16, best_step = 0;
    struct words best = {""};
    const char *scheme;
    for (int i = 0; (scheme = quench_scheme_at(format, i)); i++) {
        int step = (bits_in_name(scheme) - bits) * direction;
        if (step <= 0 || (best_step && step >= best_step))
            continue;
        struct words tries[] = {words_of("%s%s", scheme, suffix), words_of("%s", scheme)};
        for (int t = 0; t < LENGTH(tries) && best_step != step; t++) {
            if (rewrite_allows(rewrite, batch, tries[t].text, error) == QUENCH_OK) {
                best = tries[t];
                best_step = step;
            }
        }
    }
    return best;
}

static void batch_by_present_scheme(struct rewrite *rewrite)
{
    rewrite->batch_count = 0;
    for (int i = 0, count = module_count(rewrite); i < count; i++) {
        if (!rewrite->batches[i])
            continue;
        const char *scheme = quench_plan_module(rewrite->plan, i).scheme;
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
    for (int batch = 0; batch < rewrite->batch_count; batch++) {
        /* Kept modules stay kept while others in the same selection have steps to take. */
        if (!rewrite->schemes[batch].text[0] && rewrite->batch_count > 1)
            continue;
        struct words next = next_scheme(rewrite, batch, direction, error);
        if (next.text[0]) {
            rewrite->schemes[moving++] = next;
            renumbered[batch + 1] = moving;
        }
    }
    bool quantized = rewrite->batch_count > 1 || rewrite->schemes[0].text[0];
    if (!moving && direction > 0 && quantized) { /* the step above the top is to keep them */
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
struct fate {
    int wins_inside; /* among the modules being changed */
    bool touches;    /* it matches some of them, won or not */
    bool wins_outside, goes;
    struct text_list rest; /* patterns that take its place */
};

struct surgery {
    const struct rewrite *rewrite;
    struct quench_recipe *recipe, *before;
    int modules, rules;
    int *winners;
    struct fate *fates;
    uint8_t *memberships;
    enum quench_status status;
    struct quench_error *error;
};

static bool matches_inside(const struct surgery *surgery, const char *pattern)
{
    struct quench_error error;
    bool *matches = ALLOCATE(bool, surgery->modules), found = false;
    if (quench_pattern_match(surgery->rewrite->model, pattern, matches, &error) == QUENCH_OK)
        for (int i = 0; i < surgery->modules && !found; i++)
            found = matches[i] && surgery->rewrite->batches[i];
    free(matches);
    return found;
}

static void decide_fates(struct surgery *surgery)
{
    const struct rewrite *rewrite = surgery->rewrite;
    for (int i = 0; i < surgery->modules; i++) {
        bool counts = rewrite_can_change(quench_model_module(rewrite->model, i));
        int rule = surgery->winners[i] =
            counts ? quench_plan_module(rewrite->plan, i).first_rule : -1;
        if (rule >= 0 && rewrite->batches[i])
            surgery->fates[rule].wins_inside++;
        else if (rule >= 0)
            surgery->fates[rule].wins_outside = true;
    }
    for (int rule = 0; rule < surgery->rules; rule++) {
        struct fate *fate = &surgery->fates[rule];
        struct quench_rule own = quench_recipe_rule(surgery->before, rule);
        struct quench_rule_plan counts = quench_plan_rule(rewrite->plan, rule);
        fate->touches = fate->wins_inside || (counts.matches > counts.wins + counts.overruled &&
                                              matches_inside(surgery, own.pattern));
        /* Ignores beat every other rule, so one in the way must be cut down. */
        bool in_the_way = !own.scheme && fate->touches && rewrite->schemes[0].text[0];
        fate->goes = in_the_way || (fate->wins_inside && !fate->wins_outside);
    }
}

/* Patterns for the modules of `batch` (-1 for none), and those outside the edit that `rule` won. */
static struct text_list patterns_for(const struct surgery *surgery, int batch, int rule)
{
    const struct rewrite *rewrite = surgery->rewrite;
    for (int i = 0; i < surgery->modules; i++) {
        bool wanted = rewrite->batches[i] ? rewrite->batches[i] == batch + 1
                                          : rule >= 0 && surgery->winners[i] == rule;
        bool counts = rewrite_can_change(quench_model_module(rewrite->model, i));
        surgery->memberships[i] = wanted ? MEMBER_IN : counts ? MEMBER_OUT : MEMBER_EITHER;
    }
    return naming_patterns(rewrite->naming, surgery->memberships);
}

/* Frees the patterns. After a failure it does nothing else. */
static void insert_rules(struct surgery *surgery, int index, struct text_list *patterns,
                         const char *scheme)
{
    for (int i = patterns->count - 1; i >= 0 && surgery->status == QUENCH_OK; i--) {
        struct quench_rule rule = {.pattern = patterns->items[i], .scheme = scheme};
        surgery->status = quench_recipe_insert_rule(surgery->recipe, index, rule, surgery->error);
    }
    text_list_free(patterns);
}

/* Whether the batch gets its scheme with no rule at all. */
static bool is_default(const struct surgery *surgery, int batch)
{
    const struct rewrite *rewrite = surgery->rewrite;
    const char *scheme = rewrite->schemes[batch].text;
    if (*scheme && strcasecmp(scheme, quench_plan_summary(rewrite->plan)->scheme) != 0)
        return false;
    for (int rule = 0; rule < surgery->rules; rule++)
        if (surgery->fates[rule].touches && !surgery->fates[rule].goes)
            return false;
    for (int i = 0; i < surgery->modules; i++) {
        const struct quench_module *module = quench_model_module(rewrite->model, i);
        bool kept =
            module->extra || quench_role_is_table(module->role) || module->role == QUENCH_ROLE_HEAD;
        if (rewrite->batches[i] == batch + 1 && kept != !*scheme)
            return false;
    }
    return true;
}

static bool is_generated(const struct surgery *surgery, int rule)
{
    const struct text_list *generated = surgery->rewrite->generated;
    for (int i = 0; i < generated->count; i++)
        if (strcmp(generated->items[i], quench_recipe_rule(surgery->before, rule).pattern) == 0)
            return true;
    return false;
}

static struct text_list note_generated(const struct surgery *surgery, struct text_list patterns)
{
    for (int i = 0; i < patterns.count; i++)
        text_list_add(surgery->rewrite->generated, must(strdup(patterns.items[i])));
    return patterns;
}

/* An ignore in the way must lose the edit's modules. A generated rule does if it stays one rule. */
static void cut_down(struct surgery *surgery, int rule)
{
    struct fate *fate = &surgery->fates[rule];
    if (!fate->wins_outside || !(fate->goes || (fate->wins_inside && is_generated(surgery, rule))))
        return;
    fate->rest = patterns_for(surgery, -1, rule);
    fate->goes |= fate->rest.count == 1;
    if (fate->goes)
        note_generated(surgery, fate->rest);
    else
        text_list_free(&fate->rest);
}

/* One pattern for the batch and a generated rule with its scheme, if there is such a pattern. */
static struct text_list join_generated(struct surgery *surgery, int batch)
{
    struct text_list joined = {0};
    for (int rule = 0; rule < surgery->rules; rule++) {
        struct fate *fate = &surgery->fates[rule];
        const char *scheme = quench_recipe_rule(surgery->before, rule).scheme;
        if (!fate->wins_outside || !is_generated(surgery, rule) ||
            strcmp(scheme ? scheme : "", surgery->rewrite->schemes[batch].text) != 0)
            continue;
        joined = patterns_for(surgery, batch, rule);
        if (joined.count == 1) {
            text_list_free(&fate->rest);
            *fate = (struct fate){.goes = true};
        } else {
            text_list_free(&joined);
        }
        break;
    }
    return joined;
}

/* The user's own rule for just this edit's modules, whose pattern and comments must last; or -1. */
static int rule_to_keep(const struct surgery *surgery)
{
    int size = 0;
    for (int i = 0; i < surgery->modules; i++)
        size += surgery->rewrite->batches[i] != 0;
    for (int rule = 0; surgery->rewrite->batch_count == 1 && rule < surgery->rules; rule++) {
        struct quench_rule_plan counts = quench_plan_rule(surgery->rewrite->plan, rule);
        const struct fate *fate = &surgery->fates[rule];
        if (fate->wins_inside == size && !fate->wins_outside &&
            counts.matches == counts.wins + counts.overruled && !is_generated(surgery, rule))
            return rule;
    }
    return -1;
}

static struct text_list patterns_of_batch(struct surgery *surgery, int batch)
{
    struct text_list patterns = {0};
    int rule = rule_to_keep(surgery);
    struct quench_rule kept = {0};
    if (rule >= 0)
        kept = quench_recipe_rule(surgery->before, rule);
    if (!kept.scheme && is_default(surgery, batch))
        return patterns;
    if (kept.pattern) {
        text_list_add(&patterns, must(strdup(kept.pattern)));
        return patterns;
    }
    patterns = join_generated(surgery, batch);
    return note_generated(surgery, patterns.count ? patterns : patterns_for(surgery, batch, -1));
}

static void operate(struct surgery *surgery)
{
    const struct rewrite *rewrite = surgery->rewrite;
    struct text_list patterns[MOST_BATCHES];
    decide_fates(surgery);
    for (int rule = 0; rule < surgery->rules; rule++)
        cut_down(surgery, rule);
    for (int batch = 0; batch < rewrite->batch_count; batch++)
        patterns[batch] = patterns_of_batch(surgery, batch);
    for (int rule = surgery->rules - 1; rule >= 0; rule--) {
        if (surgery->fates[rule].goes)
            quench_recipe_remove_rule(surgery->recipe, rule);
        insert_rules(surgery, rule, &surgery->fates[rule].rest,
                     quench_recipe_rule(surgery->before, rule).scheme);
    }
    for (int batch = 0; batch < rewrite->batch_count; batch++) {
        const char *scheme = rewrite->schemes[batch].text;
        insert_rules(surgery, 0, &patterns[batch], *scheme ? scheme : NULL);
    }
}

enum quench_status rewrite_apply(const struct rewrite *rewrite, struct quench_recipe *recipe,
                                 struct quench_error *error)
{
    int modules = module_count(rewrite), rules = quench_recipe_rule_count(recipe);
    struct surgery surgery = {
        .rewrite = rewrite,
        .recipe = recipe,
        .before = must(quench_recipe_copy(recipe)),
        .modules = modules,
        .rules = rules,
        .winners = ALLOCATE(int, modules),
        .fates = ALLOCATE(struct fate, rules),
        .memberships = ALLOCATE(uint8_t, modules),
        .error = error,
    };
    operate(&surgery);
    quench_recipe_free(surgery.before);
    free(surgery.winners);
    free(surgery.fates);
    free(surgery.memberships);
    return surgery.status;
}
