/* Whether a stored probe has seen enough tokens for a recipe. */
#include "engine/probe/replicas.h"
#include "engine/probe/sensitivity.h"
#include "engine/recipe/recipe.h"

int64_t sensitivity_tokens_offered(const struct quench_recipe *recipe)
{
    return min64(recipe_integer(recipe, KEY_SAMPLES) * recipe_integer(recipe, KEY_SEQ_LEN),
                 replicas_useful_tokens());
}

bool quench_probe_suffices(const struct quench_probe *probe, const struct quench_recipe *recipe)
{
    return probe && probe->info.tokens_offered >= sensitivity_tokens_offered(recipe);
}
