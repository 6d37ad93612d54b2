#include "engine/recipe/resolve.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/model/adapter.h"
#include "engine/model/prediction.h"
#include "engine/recipe/cache.h"
#include "engine/recipe/check_method.h"
#include "engine/recipe/check_verified.h"
#include "engine/recipe/import/import.h"
#include "engine/recipe/resolving.h"
#include "engine/recipe/rule_match.h"
#include "engine/recipe/serving.h"
#include "engine/text/preview.h"

enum { LARGEST_GROUP = 128 };

/* GGUF's types are defined with signed scales, and its kernels read them so. */
static void keep_scales_positive(const struct resolving *resolving)
{
    struct qconfig *qconfig = &resolving->resolution->qconfig;
    if (resolving->resolution->container->choose_mix)
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "GGUF's types have signed scales: leave out --positive-scales");
    for (int i = 0; i < qconfig->scheme_count; i++)
        qconfig->schemes[i].grid.signed_scales = false;
}

static void check_together(const struct resolving *resolving)
{
    const struct resolution *resolution = resolving->resolution;
    struct quench_error reason;
    if (resolution->container->accepts_all &&
        resolution->container->accepts_all(&resolution->qconfig, &reason) != QUENCH_OK)
        notes_add(resolving->notes, QUENCH_REFUSAL, "%s", reason.message);
}

static enum quench_status resolve(struct resolving *resolving, struct quench_error *error)
{
    const struct quench_recipe *recipe = resolving->recipe;
    struct resolution *resolution = resolving->resolution;
    TRY(requests_read_base(resolving, error));
    resolving_choose_method(resolving);
    TRY(rules_match(recipe, resolution, resolving->notes, error));
    TRY(requests_read(resolving, error));
    resolution->base = resolving->requests[0].scheme;
    resolving_assign(resolving);
    if (recipe_switch(recipe, KEY_POSITIVE_SCALES))
        keep_scales_positive(resolving);
    import_review(recipe, resolution, resolving->notes);
    check_together(resolving);
    if (strcmp(recipe_text(recipe, KEY_KV_CACHE), "fp8") == 0)
        resolution->qconfig.fp8_cache = method_check_cache(resolution, resolving->notes);
    method_check(resolution, resolving->notes);
    if (resolution->container->review)
        resolution->container->review(&resolution->qconfig, resolving->notes);
    resolution->allows_unverified = recipe_switch(recipe, KEY_UNVERIFIED);
    verified_check(resolution, recipe_text(recipe, KEY_SERVE), resolving->notes);
    serving_check(resolution, recipe_text(recipe, KEY_SERVE),
                  recipe_integer(recipe, KEY_TENSOR_PARALLEL), resolving->notes);
    return QUENCH_OK;
}

/* The default context is cut to the model's; one that was asked for is only remarked on. */
static int64_t choose_context(const struct quench_recipe *recipe, const struct quench_model *model,
                              struct notes *notes)
{
    int64_t context = recipe_integer(recipe, KEY_CONTEXT), longest = cache_longest_context(model);
    if (!longest || context <= longest)
        return context;
    if (!recipe->entries[KEY_CONTEXT].value)
        return longest;
    notes_add(notes, QUENCH_NOTE,
              "a context of %" PRId64 " tokens is longer than the model's %" PRId64, context,
              longest);
    return context;
}

static struct sample_request recipe_calibration(const struct quench_recipe *recipe)
{
    return (struct sample_request){.path = recipe_text(recipe, KEY_CALIB),
                                   .column = recipe_text(recipe, KEY_TEXT_COLUMN),
                                   .chat_format = recipe_text(recipe, KEY_CHAT_FORMAT),
                                   .encoding = recipe_text(recipe, KEY_ENCODING),
                                   .count = recipe_integer(recipe, KEY_SAMPLES),
                                   .length = recipe_integer(recipe, KEY_SEQ_LEN),
                                   .seed = (uint64_t)recipe_integer(recipe, KEY_SEED)};
}

enum quench_status quench_preview_make(const struct quench_model *model,
                                       const struct quench_recipe *recipe,
                                       const struct quench_observer *observer,
                                       struct quench_preview **result, struct quench_error *error)
{
    struct sample_request request = recipe_calibration(recipe);
    struct quench_model *merged = NULL; /* an adapter may bring its own tokenizer */
    if (recipe_text(recipe, KEY_ADAPTER))
        TRY(model_merge(model, recipe_text(recipe, KEY_ADAPTER), &merged, error));
    enum quench_status status =
        preview_make(merged ? merged : model, &request, observer, result, error);
    quench_model_close(merged);
    return status;
}

enum quench_status recipe_resolve(const struct quench_recipe *recipe,
                                  const struct quench_model *model, struct resolution *resolution,
                                  struct notes *notes, struct quench_error *error)
{
    const struct container *container = container_find(recipe_text(recipe, KEY_FORMAT));
    int most_schemes = recipe->rule_count + 1; /* and the types that mixes and fallbacks bring */
    for (const char *const *name = container->usual_schemes; *name; name++)
        most_schemes++;
    *resolution = (struct resolution){
        .container = container,
        .shared_head =
            container->ties_head && container->ties_head(model) ? model->decoder->head : NONE,
        .automatic_group = container->usual_group ? container->usual_group : LARGEST_GROUP,
        .damp = strtod(recipe_text(recipe, KEY_DAMP), NULL),
        .calibration = recipe_calibration(recipe),
        .qconfig = {.model = model,
                    .schemes = NEW(struct scheme, most_schemes),
                    .modules = NEW(struct assignment, model->info.module_count),
                    .adapter_rank = recipe_integer(recipe, KEY_EMIT_ADAPTER),
                    .adapter_dora = recipe_switch(recipe, KEY_DORA),
                    .prediction_layers = prediction_count(model),
                    .base_name = recipe_text(recipe, KEY_SCHEME),
                    .serves_ik = serving_is_ik(recipe_text(recipe, KEY_SERVE)),
                    .added_files = recipe_text(recipe, KEY_ADD_FILE),
                    .conv_template = recipe_text(recipe, KEY_CONV_TEMPLATE)},
        .winners = NEW(int, model->info.module_count),
        .overruled = NEW(bool, model->info.module_count),
        .pinned = NEW(bool, model->info.module_count),
        .rules = NEW(struct quench_rule_plan, recipe->rule_count),
    };
    struct resolving resolving = {recipe, model, resolution, notes,
                                  .requests = NEW(struct scheme_request, recipe->rule_count + 1)};
    bool allocated = resolution->qconfig.schemes && resolution->qconfig.modules &&
                     resolution->winners && resolution->overruled && resolution->pinned &&
                     resolution->rules && resolving.requests;
    enum quench_status status = allocated ? resolve(&resolving, error) : FAIL_MEMORY(error);
    free(resolving.requests);
    resolution->serve_context = choose_context(recipe, model, notes);
    resolution->serve_cache_bytes = cache_bytes(&resolution->qconfig, resolution->serve_context);
    if (status == QUENCH_OK && notes->failed)
        status = FAIL_MEMORY(error);
    if (status != QUENCH_OK)
        resolution_free(resolution);
    return status;
}

void resolution_free(struct resolution *resolution)
{
    if (!resolution)
        return;
    free(resolution->qconfig.schemes);
    free(resolution->qconfig.modules);
    free(resolution->winners);
    free(resolution->overruled);
    free(resolution->pinned);
    free(resolution->rules);
    *resolution = (struct resolution){0};
}
