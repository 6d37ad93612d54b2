#include "engine/recipe/resolve.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/dense.h"
#include "engine/formats/gguf/gguf.h"
#include "engine/model/adapter.h"
#include "engine/recipe/cache.h"
#include "engine/recipe/check_method.h"
#include "engine/recipe/contest.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/gguf_types.h"
#include "engine/recipe/import/import.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"
#include "engine/text/preview.h"

enum { LARGEST_GROUP = 128, SMALLEST_GROUP = 32 };

/* What a rule asks for, or the base scheme. */
struct wish {
    enum quench_action action;
    struct scheme scheme;
    int index; /* of the scheme in the blueprint, once a module has taken it */
};

struct resolving {
    const struct quench_recipe *recipe;
    const struct quench_model *model;
    struct resolution *resolution;
    struct notes *notes;
    struct wish *wishes; /* the base, then one for each rule */
};

/* ---- The method ---- */

/* The half-quadratic solver is chosen unasked only for its own grids. */
static const struct method *best_data_free_method(const struct scheme *base)
{
    const struct method *best = NULL;
    for (int i = 0; method_name_at(i); i++) {
        const struct method *method = method_find(method_name_at(i));
        if (!method->streams && (!method->half_quadratic || grid_has_free_zero(&base->grid)))
            best = method;
    }
    return best;
}

static void refuse_calibration(const struct resolving *resolving)
{
    struct builder names = {0};
    for (int i = 0; method_name_at(i); i++)
        if (method_find(method_name_at(i))->streams == 0)
            builder_format(&names, "%s%s", names.length ? " or " : "", method_name_at(i));
    char *text = builder_finish(&names);
    resolving->notes->failed |= !text;
    notes_add(resolving->notes, QUENCH_REFUSAL,
              "%s needs calibration, which cannot run on this model (%s): use --method %s",
              resolving->resolution->method->name, resolving->model->info.no_forward,
              text ? text : "");
    free(text);
}

/* Whether a file supplies the statistics. Reading or writing one suits the imatrix method alone. */
static bool settle_imatrix(const struct resolving *resolving)
{
    struct resolution *resolution = resolving->resolution;
    const char *path = recipe_text(resolving->recipe, KEY_IMATRIX);
    bool weighs = resolution->method->statistic == STATISTIC_SQUARES;
    if (resolution->container->write_squares && (path || !weighs)) {
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "an importance matrix is gathered from the model: leave out %s",
                  path ? "--imatrix" : "--method");
        resolution->method = method_find(method_with_imatrix_file()->name);
    } else if (path && !weighs) {
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "%s would not use the importance matrix: give --method imatrix, or leave out "
                  "--imatrix",
                  resolution->method->name);
    } else if (path) {
        resolution->imatrix_path = path;
        resolution->method = method_with_imatrix_file();
    }
    return resolution->imatrix_path != NULL;
}

static void choose_method(const struct resolving *resolving)
{
    const char *name = recipe_text(resolving->recipe, KEY_METHOD);
    const struct method *method = resolving->resolution->method = method_find(name);
    const struct scheme *base = &resolving->wishes[0].scheme;
    if (settle_imatrix(resolving))
        return;
    bool asked = strcmp(name, "best") != 0 || recipe_text(resolving->recipe, KEY_CALIB);
    const struct method *fallback = asked ? NULL : best_data_free_method(base);
    if (fallback && scheme_needs_no_data(base))
        method = resolving->resolution->method = fallback;
    if (!method->streams || !resolving->model->info.no_forward)
        return;
    if (!fallback) {
        refuse_calibration(resolving);
        return;
    }
    resolving->resolution->method = fallback;
    notes_add(resolving->notes, QUENCH_WARNING,
              "using %s, since calibration cannot run on this model (%s)", fallback->name,
              resolving->model->info.no_forward);
}

/* ---- Schemes ---- */

/* Halves `group` until it divides the width. A width that no group divides leaves it as it is. */
static int64_t group_dividing(int64_t group, int64_t columns)
{
    while (columns % SMALLEST_GROUP == 0 && (columns & (group - 1)))
        group /= 2;
    return group;
}

static enum quench_status settle_group(const struct container *container, struct scheme *scheme,
                                       int64_t group, struct quench_error *error)
{
    if (scheme->grid.group != GROUP_AUTOMATIC)
        return QUENCH_OK;
    scheme->grid.group = group;
    return container->name_scheme(scheme, error);
}

static enum quench_status read_hqq_options(const struct resolving *resolving, struct scheme *scheme,
                                           struct quench_error *error)
{
    const struct quench_recipe *recipe = resolving->recipe;
    const struct container *container = resolving->resolution->container;
    if (recipe_text(recipe, KEY_AXIS))
        scheme->strided = recipe_integer(recipe, KEY_AXIS) == 0;
    scheme->byte_scales |= recipe_switch(recipe, KEY_QUANT_SCALE);
    scheme->byte_zeros |= recipe_switch(recipe, KEY_QUANT_ZERO);
    if (grid_has_free_zero(&scheme->grid))
        return container->name_scheme(scheme, error);
    if (scheme_needs_no_data(scheme))
        return FAIL_INPUT(error,
                          "the %s format has no axis 0, quant-scale or quant-zero: remove them, or "
                          "use --format hqq",
                          container->name);
    return QUENCH_OK;
}

static enum quench_status read_base(const struct resolving *resolving, struct scheme *scheme,
                                    struct quench_error *error)
{
    const struct quench_recipe *recipe = resolving->recipe;
    const struct container *container = resolving->resolution->container;
    TRY(container->parse_scheme(resolving->model, recipe_text(recipe, KEY_SCHEME), scheme, error));
    bool bits = recipe_text(recipe, KEY_BITS), group = recipe_text(recipe, KEY_GROUP_SIZE);
    bool asymmetric = recipe_switch(recipe, KEY_ASYM);
    if (bits)
        scheme->grid.bits = (int)recipe_integer(recipe, KEY_BITS);
    if (group)
        scheme->grid.group = max64(0, recipe_integer(recipe, KEY_GROUP_SIZE));
    scheme->grid.symmetric &= !asymmetric;
    TRY(read_hqq_options(resolving, scheme, error));
    bool settled = scheme->grid.group != GROUP_AUTOMATIC;
    return settled && (bits || group || asymmetric) ? container->name_scheme(scheme, error)
                                                    : QUENCH_OK;
}

/* A rule whose scheme the format lacks is refused, and keeps its modules. */
static void read_rule_wishes(const struct resolving *resolving)
{
    struct faults faults = {0};
    for (int i = 0; i < resolving->recipe->rule_count; i++) {
        const struct rule *rule = &resolving->recipe->rules[i];
        struct wish *wish = &resolving->wishes[i + 1];
        *wish =
            (struct wish){scheme_is_drop(rule->scheme) ? QUENCH_DROP : QUENCH_KEEP, .index = NONE};
        if (!rule->scheme || wish->action == QUENCH_DROP)
            continue;
        struct quench_error cause;
        if (resolving->resolution->container->parse_scheme(resolving->model, rule->scheme,
                                                           &wish->scheme, &cause) == QUENCH_OK) {
            wish->action = QUENCH_QUANTIZE;
            continue;
        }
        struct quench_error *fault = faults_add(&faults, hash_string(0, rule->scheme));
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s': %s", rule->pattern,
                      cause.message);
    }
    faults_report(&faults, QUENCH_REFUSAL, "rules", resolving->notes);
}

/* NULL for a module that is kept whatever the schemes are. */
static struct wish *wish_for(const struct resolving *resolving, int index)
{
    const struct quench_module *module = &resolving->model->modules[index].about;
    int winner = resolving->resolution->winners[index];
    struct wish *wish = &resolving->wishes[winner + 1];
    bool needs_rule =
        module->extra || module->role == QUENCH_ROLE_EMBEDDING || module->role == QUENCH_ROLE_HEAD;
    const struct container *container = resolving->resolution->container;
    if (needs_rule && container->takes_unasked)
        needs_rule = !container->takes_unasked(resolving->model, index);
    if (wish->action == QUENCH_KEEP || (winner == NONE && needs_rule))
        return NULL;
    return wish->action == QUENCH_QUANTIZE && module_is_router(module) ? NULL : wish;
}

static enum quench_status settle_groups(const struct resolving *resolving,
                                        struct quench_error *error)
{
    int64_t group = LARGEST_GROUP;
    for (int i = 0; i < resolving->model->info.module_count; i++) {
        const struct wish *wish = wish_for(resolving, i);
        if (wish && wish->scheme.grid.group == GROUP_AUTOMATIC)
            group = group_dividing(group, resolving->model->modules[i].about.columns);
    }
    resolving->resolution->automatic_group = group;
    for (int i = 0; i <= resolving->recipe->rule_count; i++)
        if (resolving->wishes[i].action == QUENCH_QUANTIZE)
            TRY(settle_group(resolving->resolution->container, &resolving->wishes[i].scheme, group,
                             error));
    return QUENCH_OK;
}

/* ---- Modules ---- */

static int blueprint_index(struct blueprint *blueprint, struct wish *wish)
{
    for (int i = 0; wish->index == NONE && i < blueprint->scheme_count; i++)
        if (strcmp(blueprint->schemes[i].name, wish->scheme.name) == 0)
            wish->index = i;
    if (wish->index == NONE) {
        wish->index = blueprint->scheme_count++;
        blueprint->schemes[wish->index] = wish->scheme;
    }
    return wish->index;
}

/* `scheme` is NULL to drop the module. */
static enum quench_status check_module(const struct resolution *resolution, int index,
                                       const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_model *model = resolution->blueprint.model;
    const struct quench_module *module = &model->modules[index].about;
    if (!scheme && !module->extra)
        return FAIL_INPUT(error,
                          "%s cannot be dropped, since the decoder needs it: drop is for extras "
                          "such as MTP layers, so ignore it instead",
                          module->name);
    if (scheme && module_is_router(module))
        return FAIL_INPUT(error, "%s is a router, and routers are never quantized", module->name);
    return scheme ? resolution->container->accepts(model, index, scheme, error) : QUENCH_OK;
}

/* The last verdict for a role. A layer's experts are alike, so they share it. */
struct verdict {
    const struct quench_module *module;
    const struct wish *wish;
    bool allowed;
    uint64_t cause;
};

static bool verdict_applies(const struct verdict *verdict, const struct quench_module *module,
                            const struct wish *wish)
{
    const struct quench_module *judged = verdict->module;
    return verdict->wish == wish && module->expert >= 0 && judged->expert >= 0 &&
           module->layer == judged->layer && module->rows == judged->rows &&
           module->columns == judged->columns;
}

static struct verdict judge(const struct resolution *resolution, int index, const struct wish *wish,
                            struct quench_error *reason)
{
    const struct quench_module *module = &resolution->blueprint.model->modules[index].about;
    const struct scheme *scheme = wish->action == QUENCH_QUANTIZE ? &wish->scheme : NULL;
    struct verdict verdict = {module, wish, .allowed = true};
    if (check_module(resolution, index, scheme, reason) == QUENCH_OK)
        return verdict;
    verdict.allowed = false;
    if (scheme)
        verdict.cause = hash_number(hash_string(module->tied, scheme->name), module->columns);
    return verdict;
}

static void assign_modules(const struct resolving *resolving)
{
    struct blueprint *blueprint = &resolving->resolution->blueprint;
    struct verdict verdicts[QUENCH_ROLE_COUNT] = {0};
    struct faults faults = {0};
    struct quench_error reason = {0};
    bool wanted = false;
    for (int i = 0; i < resolving->model->info.module_count; i++) {
        struct wish *wish = wish_for(resolving, i);
        if (!wish)
            continue;
        const struct quench_module *module = &resolving->model->modules[i].about;
        struct verdict *verdict = &verdicts[module->role];
        if (!verdict_applies(verdict, module, wish))
            *verdict = judge(resolving->resolution, i, wish, &reason);
        bool quantized = wish->action == QUENCH_QUANTIZE;
        wanted |= quantized;
        struct quench_error *fault = verdict->allowed ? NULL : faults_add(&faults, verdict->cause);
        if (fault)
            *fault = reason;
        if (verdict->allowed)
            blueprint->modules[i] =
                (struct assignment){wish->action, quantized ? blueprint_index(blueprint, wish) : 0};
    }
    faults_report(&faults, QUENCH_REFUSAL, "modules", resolving->notes);
    bool only_merges = resolving->resolution->container == &dense_container &&
                       recipe_text(resolving->recipe, KEY_ADAPTER);
    if (!wanted && !only_merges)
        notes_add(resolving->notes, QUENCH_REFUSAL, "the recipe quantizes nothing: %s",
                  resolving->model->info.expert_count
                      ? "it ignores every module, so remove an ignore"
                      : "this model has no experts and every other module is ignored, so remove "
                        "an ignore or choose another preset");
}

static void check_together(const struct resolving *resolving)
{
    const struct resolution *resolution = resolving->resolution;
    struct quench_error reason;
    if (resolution->container->accepts_all &&
        resolution->container->accepts_all(&resolution->blueprint, &reason) != QUENCH_OK)
        notes_add(resolving->notes, QUENCH_REFUSAL, "%s", reason.message);
}

static enum quench_status assign_schemes(const struct resolving *resolving,
                                         struct quench_error *error)
{
    struct resolution *resolution = resolving->resolution;
    resolution->base = resolving->wishes[0].scheme;
    if (resolution->container == &gguf_container)
        return gguf_types_assign(resolving->recipe, resolution, resolving->notes, error);
    gguf_options_refuse(resolving->recipe, resolving->notes);
    read_rule_wishes(resolving);
    TRY(settle_groups(resolving, error));
    resolution->base = resolving->wishes[0].scheme;
    assign_modules(resolving);
    return QUENCH_OK;
}

static enum quench_status resolve(struct resolving *resolving, struct quench_error *error)
{
    const struct quench_recipe *recipe = resolving->recipe;
    struct resolution *resolution = resolving->resolution;
    struct wish *base = &resolving->wishes[0];
    *base = (struct wish){QUENCH_QUANTIZE, .index = NONE};
    TRY(read_base(resolving, &base->scheme, error));
    choose_method(resolving);
    TRY(contest_hold(recipe, resolution, resolving->notes, error));
    TRY(assign_schemes(resolving, error));
    import_review(recipe, resolution, resolving->notes);
    check_together(resolving);
    method_check(resolution, resolving->notes);
    if (resolution->container->review)
        resolution->container->review(&resolution->blueprint, resolving->notes);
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
    *resolution = (struct resolution){
        .container = container_find(recipe_text(recipe, KEY_FORMAT)),
        .automatic_group = LARGEST_GROUP,
        .damp = strtod(recipe_text(recipe, KEY_DAMP), NULL),
        .calibration = recipe_calibration(recipe),
        .blueprint = {.model = model,
                      .schemes = NEW(struct scheme, recipe->rule_count + 1),
                      .modules = NEW(struct assignment, model->info.module_count),
                      .adapter_rank = recipe_integer(recipe, KEY_EMIT_ADAPTER),
                      .adapter_dora = recipe_switch(recipe, KEY_DORA),
                      .added_files = recipe_text(recipe, KEY_ADD_FILE),
                      .conv_template = recipe_text(recipe, KEY_CONV_TEMPLATE)},
        .winners = NEW(int, model->info.module_count),
        .rules = NEW(struct quench_rule_plan, recipe->rule_count),
    };
    struct resolving resolving = {recipe, model, resolution, notes,
                                  NEW(struct wish, recipe->rule_count + 1)};
    bool allocated = resolution->blueprint.schemes && resolution->blueprint.modules &&
                     resolution->winners && resolution->rules && resolving.wishes;
    enum quench_status status = allocated ? resolve(&resolving, error) : FAIL_MEMORY(error);
    free(resolving.wishes);
    resolution->serve_context = choose_context(recipe, model, notes);
    resolution->serve_cache_bytes = cache_bytes(model, resolution->serve_context);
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
    free(resolution->blueprint.schemes);
    free(resolution->blueprint.modules);
    free(resolution->winners);
    free(resolution->rules);
    *resolution = (struct resolution){0};
}

enum quench_status resolution_allows(const struct resolution *resolution, int module,
                                     const char *scheme, struct quench_error *error)
{
    const struct quench_model *model = resolution->blueprint.model;
    if (!scheme)
        return QUENCH_OK;
    if (scheme_is_drop(scheme))
        return check_module(resolution, module, NULL, error);
    struct scheme parsed;
    TRY(resolution->container->parse_scheme(model, scheme, &parsed, error));
    int64_t group =
        group_dividing(resolution->automatic_group, model->modules[module].about.columns);
    TRY(settle_group(resolution->container, &parsed, group, error));
    return check_module(resolution, module, &parsed, error);
}
