/* Where the recipes of several runs differ: model, options, rules and the order of rules. */
#include <inttypes.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/recipe/recipe.h"
#include "engine/store/compare.h"

struct search {
    struct quench_comparison *comparison;
    struct region *region;
    struct quench_recipe **recipes;
    struct quench_difference *found;
    const char **values; /* of the key in hand, one for each run */
};

static void keep_if_different(struct search *search, const char *key)
{
    int count = search->comparison->run_count;
    bool differs = false;
    for (int run = 1; run < count; run++)
        differs |= strcmp(search->values[run], search->values[0]) != 0;
    const char **values = differs ? REGION_NEW(search->region, const char *, count) : NULL;
    if (!values)
        return;
    for (int run = 0; run < count; run++)
        values[run] = region_text(search->region, search->values[run]);
    search->found[search->comparison->difference_count++] = (struct quench_difference){key, values};
}

/* A recipe has a value for every key, but a run without calibration uses none of these. */
static bool uses(const struct quench_run *run, const struct quench_recipe *recipe, const char *key)
{
    static const enum key calibration[] = {KEY_CALIB,    KEY_TEXT_COLUMN, KEY_CHAT_FORMAT,
                                           KEY_ENCODING, KEY_SAMPLES,     KEY_SEQ_LEN,
                                           KEY_SEED,     KEY_DAMP};
    bool calibrates =
        run->calibration_tokens > 0 || (run->layers_done == 0 && !recipe_text(recipe, KEY_IMATRIX));
    for (int i = 0; i < COUNT_OF(calibration); i++)
        if (strcmp(key, key_name(calibration[i])) == 0)
            return calibrates &&
                   (calibration[i] != KEY_DAMP || strcmp(run->method, "imatrix") != 0);
    return strcmp(run->method, "external") != 0;
}

const char *run_option(const struct quench_run *run, const struct quench_recipe *recipe,
                       const char *key)
{
    const char *value = strcmp(key, "model") == 0    ? run->model
                        : strcmp(key, "method") == 0 ? run->method
                        : strcmp(key, "format") == 0 ? run->format
                        : strcmp(key, "scheme") == 0 ? run->scheme
                        : uses(run, recipe, key)     ? quench_recipe_get(recipe, key)
                                                     : NULL;
    return value ? value : ABSENT;
}

static void compare_option(struct search *search, const char *key)
{
    for (int run = 0; run < search->comparison->run_count; run++)
        search->values[run] =
            run_option(&search->comparison->runs[run]->run, search->recipes[run], key);
    keep_if_different(search, key);
}

/* The first rule with that pattern, which is the one that counts, or -1. */
static int find_rule(const struct quench_recipe *recipe, const char *pattern)
{
    for (int i = 0; i < quench_recipe_rule_count(recipe); i++)
        if (strcmp(quench_recipe_rule(recipe, i).pattern, pattern) == 0)
            return i;
    return -1;
}

static void compare_rule(struct search *search, int owner, int index)
{
    const char *pattern = quench_recipe_rule(search->recipes[owner], index).pattern;
    for (int run = 0; run < search->comparison->run_count; run++) {
        int at = find_rule(search->recipes[run], pattern);
        if (at >= 0 && (run < owner || (run == owner && at < index)))
            return; /* compared already */
        const char *scheme = at < 0 ? ABSENT : quench_recipe_rule(search->recipes[run], at).scheme;
        search->values[run] = scheme ? scheme : "ignore";
    }
    keep_if_different(search, region_format(search->region, "rule %s", pattern));
}

static bool sets_in_all(const struct search *search, const char *pattern)
{
    for (int run = 0; run < search->comparison->run_count; run++) {
        int at = find_rule(search->recipes[run], pattern);
        if (at < 0 || !quench_recipe_rule(search->recipes[run], at).scheme)
            return false;
    }
    return true;
}

/* The first match wins, so the order of shared rules matters. That of ignores does not. */
static void compare_order(struct search *search)
{
    for (int run = 0; run < search->comparison->run_count; run++) {
        const struct quench_recipe *recipe = search->recipes[run];
        const char *order = "";
        for (int i = 0; i < quench_recipe_rule_count(recipe); i++) {
            const char *pattern = quench_recipe_rule(recipe, i).pattern;
            if (find_rule(recipe, pattern) == i && sets_in_all(search, pattern))
                order = region_format(search->region, "%s%s%d", order, *order ? " " : "",
                                      find_rule(search->recipes[0], pattern) + 1);
        }
        search->values[run] = order;
    }
    keep_if_different(search, "rule order");
}

static enum quench_status search_recipes(struct search *search, struct quench_error *error)
{
    struct quench_comparison *comparison = search->comparison;
    int64_t most = 2; /* the model and the order */
    for (int run = 0; run < comparison->run_count; run++) {
        const struct quench_run *summary = &comparison->runs[run]->run;
        enum quench_status status =
            quench_recipe_parse(summary->recipe, &search->recipes[run], error);
        if (status != QUENCH_OK) {
            error_prefix(error, "the recipe of run %" PRId64, summary->id);
            return status;
        }
        most += quench_recipe_rule_count(search->recipes[run]);
    }
    for (int i = 0; quench_option_at(i); i++)
        most++;
    search->found = REGION_NEW(search->region, struct quench_difference, most);
    if (!search->found)
        return FAIL_MEMORY(error);
    comparison->differences = search->found;
    compare_option(search, "model");
    for (int i = 0; quench_option_at(i); i++)
        compare_option(search, quench_option_at(i)->key);
    for (int run = 0; run < comparison->run_count; run++)
        for (int i = 0; i < quench_recipe_rule_count(search->recipes[run]); i++)
            compare_rule(search, run, i);
    compare_order(search);
    return region_status(search->region, error);
}

enum quench_status differences_find(struct quench_comparison *comparison, struct region *region,
                                    struct quench_error *error)
{
    struct search search = {
        .comparison = comparison,
        .region = region,
        .recipes = REGION_NEW(region, struct quench_recipe *, comparison->run_count),
        .values = REGION_NEW(region, const char *, comparison->run_count),
    };
    if (!search.recipes || !search.values)
        return FAIL_MEMORY(error);
    enum quench_status status = search_recipes(&search, error);
    for (int run = 0; run < comparison->run_count; run++)
        quench_recipe_free(search.recipes[run]);
    return status;
}
