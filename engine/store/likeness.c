/* Which of a run's measurements still hold for a model and a recipe. It reads no weights. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/base/numbers.h"
#include "engine/model/model.h"
#include "engine/recipe/recipe.h"
#include "engine/store/compare.h"
#include "engine/text/sources.h"

/* A run ties each hub data set that names no commit to one, as hf:NAME@COMMIT:SPLIT. */
static bool is_pinned_form(const char *pinned, const char *typed)
{
    for (; *typed || *pinned; typed++, pinned++) {
        if (*pinned == '@' && *typed != '@' && strchr(":\n", *typed))
            pinned += strcspn(pinned, ":\n");
        if (*pinned != *typed || !*typed)
            return *pinned == *typed;
    }
    return true;
}

static bool changed_since(const char *path, const struct quench_run *run)
{
    struct stat facts;
    return !path || (stat(path, &facts) == 0 && facts.st_ctime > run->created);
}

/* The run has that value too, and no file that it names has changed since. */
static bool shares(const struct quench_run *run, const struct quench_recipe *own,
                   const struct quench_recipe *other, enum key key)
{
    const char *value = run_option(run, own, key_name(key));
    bool same = is_pinned_form(value, run_option(run, other, key_name(key)));
    for (const char *rest = key_is_path(key) && *value == '/' ? value : NULL; same && rest;) {
        char *path = sources_take(&rest);
        same = !changed_since(path, run);
        free(path);
    }
    return same;
}

enum quench_likeness quench_run_likeness(const struct quench_run *run,
                                         const struct quench_model *model,
                                         const struct quench_recipe *recipe, const char *method)
{
    static const enum key rounding[] = {
        KEY_IMATRIX, KEY_CALIB, KEY_TEXT_COLUMN, KEY_CHAT_FORMAT,     KEY_ENCODING, KEY_SAMPLES,
        KEY_SEQ_LEN, KEY_SEED,  KEY_DAMP,        KEY_POSITIVE_SCALES, KEY_ROTATE};
    if (strcmp(run->model, model->info.source) != 0)
        return QUENCH_OTHER_WEIGHTS;
    for (int i = 0; i < checkpoint_stored(&model->checkpoint)->shard_count; i++)
        if (changed_since(checkpoint_stored(&model->checkpoint)->shards[i].path, run))
            return QUENCH_OTHER_WEIGHTS;
    struct quench_error ignored;
    struct quench_recipe *own = NULL, *other = quench_recipe_copy(recipe);
    bool weights = other && recipe_pin_paths(other, false, &ignored) == QUENCH_OK &&
                   quench_recipe_parse(run->recipe, &own, &ignored) == QUENCH_OK &&
                   shares(run, own, other, KEY_ADAPTER);
    bool rounds = weights && strcmp(run->method, method) == 0 &&
                  strcmp(run->format, recipe_text(recipe, KEY_FORMAT)) == 0;
    for (int i = 0; rounds && i < COUNT_OF(rounding); i++)
        rounds = shares(run, own, other, rounding[i]);
    quench_recipe_free(own);
    quench_recipe_free(other);
    return rounds ? QUENCH_SAME_ROUNDING : weights ? QUENCH_SAME_WEIGHTS : QUENCH_OTHER_WEIGHTS;
}

struct quench_tag quench_run_tag(const struct quench_run *run)
{
    struct quench_tag tag;
    if (strcmp(run->scheme_label, "mixed") == 0)
        snprintf(tag.text, sizeof tag.text, "%.2fbpw", run->bits_per_weight);
    else
        snprintf(tag.text, sizeof tag.text, "%s", run->scheme_label);
    return tag;
}
