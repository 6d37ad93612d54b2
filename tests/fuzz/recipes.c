/* Targets for what users type: recipes, patterns, schemes and sizes. */
#include <string.h>

#include "engine/base/memory.h"
#include "engine/recipe/pattern.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/resolve.h"
#include "tests/fuzz/fuzz.h"

/* What is saved must load again, and mean the same. */
static void require_round_trip(const struct quench_recipe *recipe)
{
    struct quench_error error;
    struct quench_recipe *again;
    char *yaml = recipe_write_yaml(recipe), *meaning = quench_recipe_arguments(recipe);
    REQUIRE(quench_recipe_parse(yaml, &again, &error) == QUENCH_OK);
    char *meaning_again = quench_recipe_arguments(again);
    REQUIRE(strcmp(meaning, meaning_again) == 0);
    free(yaml);
    free(meaning);
    free(meaning_again);
    quench_recipe_free(again);
}

/* Frees the recipe. It is resolved and not planned, since a plan opens the paths in it. */
static enum quench_status try_recipe(struct quench_recipe *recipe, const struct quench_model *model,
                                     struct quench_error *error)
{
    struct resolution resolution;
    struct notes notes = {0};
    require_round_trip(recipe);
    enum quench_status status = recipe_resolve(recipe, model, &resolution, &notes, error);
    resolution_free(&resolution);
    notes_free(&notes);
    quench_recipe_free(recipe);
    return status;
}

FUZZ_TARGET(recipe)
{
    struct quench_recipe *recipe;
    TRY(quench_recipe_load(input->path, &recipe, error));
    return try_recipe(recipe, input->model, error);
}

/* The shortcuts of pattern_select must agree with trying each name. */
static void require_plain_verdicts(const struct fuzz_input *input, const bool *matches)
{
    struct quench_error error;
    struct matcher *matcher;
    bool opened = pattern_open(input->bytes, &matcher, &error) == QUENCH_OK, plain;
    for (int i = 0; opened && i < input->model->info.module_count; i++) {
        const char *name = quench_model_module(input->model, i)->name;
        if (pattern_test(matcher, name, &plain, &error) == QUENCH_OK)
            REQUIRE(plain == matches[i]);
    }
    pattern_close(matcher);
}

FUZZ_TARGET(pattern)
{
    bool *matches = NEW(bool, input->model->info.module_count);
    enum quench_status status = quench_pattern_match(input->model, input->bytes, matches, error);
    if (status == QUENCH_OK && pattern_kind(input->bytes) != PATTERN_TENSOR &&
        !tensor_names_meant(input->bytes))
        require_plain_verdicts(input, matches);
    free(matches);
    return status;
}

/* A scheme's canonical name must give the same scheme. */
FUZZ_TARGET(scheme)
{
    bool known = false;
    for (int i = 0; container_at(i); i++) {
        const struct container *container = container_at(i);
        struct scheme scheme, again;
        if (container->parse_scheme(input->model, input->bytes, &scheme, error) != QUENCH_OK)
            continue;
        known = true;
        if (scheme.grid.group == GROUP_AUTOMATIC)
            continue;
        REQUIRE(container->parse_scheme(input->model, scheme.name, &again, error) == QUENCH_OK);
        REQUIRE(strcmp(scheme.name, again.name) == 0);
        REQUIRE(scheme.grid.bits == again.grid.bits && scheme.grid.group == again.grid.group);
        for (int module = 0; module < 3; module++)
            if (container->accepts(input->model, module, &scheme, error) == QUENCH_OK)
                REQUIRE(container->module_bytes(input->model, module, &scheme) >= 0);
    }
    return known ? QUENCH_OK : QUENCH_BAD_INPUT;
}

FUZZ_TARGET(size)
{
    int64_t bytes, again;
    TRY(quench_parse_size(input->bytes, &bytes, error));
    REQUIRE(bytes > 0);
    if (bytes < INT64_C(1) << 49) {
        REQUIRE(quench_parse_size(quench_format_size(bytes).text, &again, error) == QUENCH_OK);
        REQUIRE(llabs(again - bytes) <= bytes / 100);
    }
    return QUENCH_OK;
}
