/* Which stored probe serves a recipe. Methods, schemes, the seed and an adapter play no part. */
#include <stdlib.h>
#include <sys/stat.h>

#include "engine/base/hash.h"
#include "engine/eval/replicas.h"
#include "engine/eval/sensitivity.h"
#include "engine/recipe/recipe.h"
#include "engine/text/sources.h"

/* A file is known by its name, size and time of change, however its folder is spelt. */
static uint64_t fold_source(uint64_t key, const char *source)
{
    struct stat status;
    if (source_is_hub(source) || stat(source, &status) != 0)
        return hash_string(key, source);
    key = hash_number(hash_string(key, path_name(source)), (uint64_t)status.st_size);
    key = hash_number(key, (uint64_t)status.st_mtim.tv_sec);
    return hash_number(key, (uint64_t)status.st_mtim.tv_nsec);
}

uint64_t quench_probe_key(const struct quench_model *model, const struct quench_recipe *recipe)
{
    uint64_t key;
    struct quench_error ignored;
    if (!model->decoder || !model->info.has_weights ||
        model_fingerprint(model, &key, &ignored) != QUENCH_OK)
        return 0;
    key = hash_number(key, PROBE_VERSION);
    for (const char *list = recipe_text(recipe, KEY_CALIB); list;) {
        char *source = sources_take(&list);
        if (!source)
            return 0;
        key = fold_source(key, source);
        free(source);
    }
    const char *column = recipe_text(recipe, KEY_TEXT_COLUMN);
    return hash_string(hash_string(key, column ? column : ""),
                       recipe_text(recipe, KEY_CHAT_FORMAT));
}

int64_t sensitivity_tokens_offered(const struct quench_recipe *recipe)
{
    return min64(recipe_integer(recipe, KEY_SAMPLES) * recipe_integer(recipe, KEY_SEQ_LEN),
                 replicas_useful_tokens());
}

bool quench_probe_suffices(const struct quench_probe *probe, const struct quench_recipe *recipe)
{
    return probe && probe->info.tokens_offered >= sensitivity_tokens_offered(recipe);
}
