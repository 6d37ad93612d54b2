/* Making and copying recipes, and editing their rules. */
#include "engine/recipe/recipe.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/recipe/pattern.h"

enum { MOST_RULES = 100000 };

static void comments_free(struct comments *comments)
{
    free(comments->above);
    free(comments->beside);
}

static void rule_free(struct rule *rule)
{
    free(rule->pattern);
    free(rule->scheme);
    comments_free(&rule->comments);
}

struct quench_recipe *quench_recipe_new(void)
{
    return NEW(struct quench_recipe, 1);
}

void quench_recipe_free(struct quench_recipe *recipe)
{
    if (!recipe)
        return;
    for (int i = 0; i < KEY_COUNT; i++) {
        free(recipe->entries[i].value);
        comments_free(&recipe->entries[i].comments);
    }
    for (int i = 0; i < recipe->rule_count; i++)
        rule_free(&recipe->rules[i]);
    for (int64_t i = 0; i < recipe->removed_count; i++)
        rule_free(&recipe->removed[i]);
    free(recipe->rules);
    free(recipe->removed);
    free(recipe->heading);
    free(recipe->closing);
    free(recipe);
}

/* NULL stays NULL. */
static char *text_copy(const char *text, bool *failed)
{
    char *copy = text ? string_copy(text) : NULL;
    *failed |= text && !copy;
    return copy;
}

static struct comments comments_copy(const struct comments *comments, bool *failed)
{
    return (struct comments){text_copy(comments->above, failed),
                             text_copy(comments->beside, failed)};
}

struct quench_recipe *quench_recipe_copy(const struct quench_recipe *recipe)
{
    struct quench_recipe *copy = quench_recipe_new();
    if (!copy || !RESERVE(copy->rules, copy->rule_capacity, recipe->rule_count)) {
        free(copy);
        return NULL;
    }
    bool failed = false;
    for (int i = 0; i < KEY_COUNT; i++) {
        const struct entry *entry = &recipe->entries[i];
        copy->entries[i] = (struct entry){text_copy(entry->value, &failed), entry->line,
                                          comments_copy(&entry->comments, &failed)};
    }
    for (int i = 0; i < recipe->rule_count; i++) {
        const struct rule *rule = &recipe->rules[i];
        copy->rules[copy->rule_count++] =
            (struct rule){text_copy(rule->pattern, &failed), text_copy(rule->scheme, &failed),
                          rule->optional, comments_copy(&rule->comments, &failed)};
    }
    copy->ignore_count = recipe->ignore_count;
    copy->heading = text_copy(recipe->heading, &failed);
    copy->closing = text_copy(recipe->closing, &failed);
    if (!failed)
        return copy;
    quench_recipe_free(copy);
    return NULL;
}

int quench_recipe_rule_count(const struct quench_recipe *recipe)
{
    return recipe->rule_count;
}

static bool has_rule(const struct quench_recipe *recipe, int index)
{
    return index >= 0 && index < recipe->rule_count;
}

struct quench_rule quench_recipe_rule(const struct quench_recipe *recipe, int index)
{
    if (!has_rule(recipe, index))
        return (struct quench_rule){0};
    const struct rule *rule = &recipe->rules[index];
    return (struct quench_rule){rule->pattern, rule->scheme, rule->optional};
}

/* The array must have the capacity. Returns where the rule went. */
static int put_rule(struct quench_recipe *recipe, int index, struct rule rule)
{
    int first = rule.scheme ? recipe->ignore_count : 0;
    int last = rule.scheme ? recipe->rule_count : recipe->ignore_count;
    index = (int)max64(first, min64(index, last));
    memmove(recipe->rules + index + 1, recipe->rules + index,
            (size_t)(recipe->rule_count - index) * sizeof rule);
    recipe->rules[index] = rule;
    recipe->rule_count++;
    recipe->ignore_count += !rule.scheme;
    return index;
}

static struct rule take_rule(struct quench_recipe *recipe, int index)
{
    struct rule rule = recipe->rules[index];
    recipe->rule_count--;
    recipe->ignore_count -= !rule.scheme;
    memmove(recipe->rules + index, recipe->rules + index + 1,
            (size_t)(recipe->rule_count - index) * sizeof rule);
    return rule;
}

/* Checks a rule and copies its strings. */
static enum quench_status make_rule(const struct quench_recipe *recipe, struct quench_rule given,
                                    struct rule *rule, struct quench_error *error)
{
    TRY(pattern_check(given.pattern, error));
    if (given.scheme && !scheme_is_drop(given.scheme))
        TRY(scheme_check(recipe, given.scheme, error));
    bool failed = false;
    *rule = (struct rule){.pattern = string_copy(given.pattern),
                          .scheme = text_copy(given.scheme, &failed),
                          .optional = given.optional};
    if (rule->pattern && !failed)
        return QUENCH_OK;
    rule_free(rule);
    return FAIL_MEMORY(error);
}

static struct comments recover_comments(struct quench_recipe *recipe, const char *pattern)
{
    for (int64_t i = recipe->removed_count - 1; i >= 0; i--) {
        struct rule *removed = &recipe->removed[i];
        if (strcmp(removed->pattern, pattern) != 0)
            continue;
        struct comments comments = removed->comments;
        removed->comments = (struct comments){0};
        rule_free(removed);
        *removed = recipe->removed[--recipe->removed_count];
        return comments;
    }
    return (struct comments){0};
}

enum quench_status quench_recipe_insert_rule(struct quench_recipe *recipe, int index,
                                             struct quench_rule rule, struct quench_error *error)
{
    if (recipe->rule_count == MOST_RULES)
        return FAIL_INPUT(error, "a recipe holds at most %d rules: join some with a pattern",
                          MOST_RULES);
    if (!RESERVE(recipe->rules, recipe->rule_capacity, recipe->rule_count + 1))
        return FAIL_MEMORY(error);
    struct rule made;
    TRY(make_rule(recipe, rule, &made, error));
    made.comments = recover_comments(recipe, rule.pattern);
    put_rule(recipe, index, made);
    return QUENCH_OK;
}

enum quench_status quench_recipe_replace_rule(struct quench_recipe *recipe, int index,
                                              struct quench_rule rule, struct quench_error *error)
{
    if (!has_rule(recipe, index))
        return FAIL_INPUT(error, "the recipe has no rule %d", index + 1);
    struct rule made;
    TRY(make_rule(recipe, rule, &made, error));
    struct rule old = take_rule(recipe, index);
    made.comments = old.comments;
    free(old.pattern);
    free(old.scheme);
    put_rule(recipe, index, made);
    return QUENCH_OK;
}

void quench_recipe_remove_rule(struct quench_recipe *recipe, int index)
{
    if (!has_rule(recipe, index))
        return;
    struct rule rule = take_rule(recipe, index);
    if ((rule.comments.above || rule.comments.beside) &&
        RESERVE(recipe->removed, recipe->removed_capacity, recipe->removed_count + 1))
        recipe->removed[recipe->removed_count++] = rule;
    else
        rule_free(&rule);
}

int quench_recipe_move_rule(struct quench_recipe *recipe, int from, int to)
{
    return has_rule(recipe, from) ? put_rule(recipe, to, take_rule(recipe, from)) : from;
}
