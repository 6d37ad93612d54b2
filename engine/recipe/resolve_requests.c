/* What the base scheme, the options and the rules ask for, and which of them a module heeds. */
#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/formats/hf/targets.h"
#include "engine/formats/repack.h"
#include "engine/recipe/check_method.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/resolving.h"

enum { SMALLEST_GROUP = 32 };

static const enum key TYPE_OPTIONS[TYPE_OPTION_COUNT] = {KEY_TOKEN_EMBEDDING_TYPE,
                                                         KEY_OUTPUT_TENSOR_TYPE};

/* ---- Reading ---- */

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

enum quench_status requests_read_base(const struct resolving *resolving, struct quench_error *error)
{
    struct scheme *scheme = &resolving->requests[0].scheme;
    resolving->requests[0].action = QUENCH_QUANTIZE;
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
static void read_rule_requests(const struct resolving *resolving)
{
    struct faults faults = {0};
    for (int i = 0; i < resolving->recipe->rule_count; i++) {
        const struct rule *rule = &resolving->recipe->rules[i];
        struct scheme_request *request = &resolving->requests[i + 1];
        request->action = scheme_is_drop(rule->scheme) ? QUENCH_DROP : QUENCH_KEEP;
        if (!rule->scheme || request->action == QUENCH_DROP)
            continue;
        struct quench_error cause;
        if (resolving->resolution->container->parse_scheme(resolving->model, rule->scheme,
                                                           &request->scheme, &cause) == QUENCH_OK) {
            request->action = QUENCH_QUANTIZE;
            continue;
        }
        struct quench_error *fault = faults_add(&faults, hash_string(0, rule->scheme));
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s': %s", rule->pattern,
                      cause.message);
    }
    faults_report(&faults, QUENCH_REFUSAL, "rules", resolving->notes);
}

static void note_stand_ins(const struct resolving *resolving)
{
    for (int i = 0; i <= resolving->recipe->rule_count; i++) {
        if (!resolving->requests[i].scheme.stands_in)
            continue;
        notes_add(resolving->notes, QUENCH_NOTE,
                  "types with interleaved rows, such as %.60s, are written as their plain types, "
                  "which have the same values and size: ik_llama.cpp's -rtr interleaves on loading",
                  i ? resolving->recipe->rules[i - 1].scheme
                    : recipe_text(resolving->recipe, KEY_SCHEME));
        return;
    }
}

/* The options of a format with mixes, which the others refuse. */
static enum quench_status read_mix_options(struct resolving *resolving, struct quench_error *error)
{
    static const enum key keys[] = {KEY_PURE, KEY_ROTATE, KEY_TOKEN_EMBEDDING_TYPE,
                                    KEY_OUTPUT_TENSOR_TYPE, KEY_SPLIT_MAX_SIZE};
    const struct quench_recipe *recipe = resolving->recipe;
    const struct container *container = resolving->resolution->container;
    for (int i = 0; !container->choose_mix && i < COUNT_OF(keys); i++)
        if (recipe->entries[keys[i]].value && strcmp(recipe->entries[keys[i]].value, "false") != 0)
            notes_add(resolving->notes, QUENCH_REFUSAL,
                      "--%s is for GGUF: add --format gguf, or leave it out", key_name(keys[i]));
    if (!container->choose_mix)
        return QUENCH_OK;
    container->choose_mix(&resolving->requests[0].scheme, recipe_switch(recipe, KEY_PURE));
    for (int i = 0; i < COUNT_OF(TYPE_OPTIONS); i++) {
        const char *type = recipe_text(recipe, TYPE_OPTIONS[i]);
        resolving->options[i].action = type ? QUENCH_QUANTIZE : QUENCH_KEEP;
        if (type)
            TRY(container->parse_scheme(resolving->model, type, &resolving->options[i].scheme,
                                        error));
    }
    struct quench_error reason;
    if (recipe_switch(recipe, KEY_ROTATE) &&
        container->rotation_block(resolving->model, &resolving->resolution->qconfig.rotation_block,
                                  &reason) != QUENCH_OK)
        notes_add(resolving->notes, QUENCH_REFUSAL, "%s", reason.message);
    const char *limit = recipe_text(recipe, KEY_SPLIT_MAX_SIZE);
    return limit ? quench_parse_size(limit, &resolving->resolution->qconfig.split_bytes, error)
                 : QUENCH_OK;
}

/* ---- For a module ---- */

const struct scheme_request *request_asked(const struct resolving *resolving, int index)
{
    const struct resolution *resolution = resolving->resolution;
    const struct quench_module *module = &resolving->model->modules[index].about;
    bool first = module->role == QUENCH_ROLE_EMBEDDING && !module->extra;
    bool embedding = first || (module->role == QUENCH_ROLE_LAYER_EMBEDDING &&
                               resolution->winners[index] == NONE);
    bool shared = first && resolution->shared_head != NONE;
    bool head = shared || (module->role == QUENCH_ROLE_HEAD && !module->extra);
    for (int i = 0; i < COUNT_OF(TYPE_OPTIONS); i++)
        if ((i ? head : embedding) && resolving->options[i].action == QUENCH_QUANTIZE)
            return &resolving->options[i];
    int winner = resolution->winners[index];
    return &resolving->requests[1 + (winner == NONE && shared
                                         ? resolution->winners[resolution->shared_head]
                                         : winner)];
}

bool resolving_leaves_out(const struct resolving *resolving, int index)
{
    const struct container *container = resolving->resolution->container;
    const struct module *module = &resolving->model->modules[index];
    /* Servers would fuse them with the queries, and stop if they are stored otherwise. */
    if (targets_is_unused(resolving->model, &module->about) && !container->decoded)
        return true;
    return module->about.extra && container->decoder_only &&
           !(container->holds_extra &&
             container->holds_extra(&resolving->resolution->qconfig, module->tensor));
}

const struct scheme_request *request_for(const struct resolving *resolving, int index)
{
    static const struct scheme_request drop = {.action = QUENCH_DROP};
    const struct quench_module *module = &resolving->model->modules[index].about;
    const struct scheme_request *request = request_asked(resolving, index);
    const struct container *container = resolving->resolution->container;
    bool decoder_only = container->decoder_only;
    bool spared = container->spares && container->spares(resolving->model, index);
    /* An importance matrix serves GGUF's mixes, which quantize the sensitive modules too. */
    bool measured =
        container->write_squares && module->layer != NONE && !quench_role_is_table(module->role);
    bool needs_rule = module->extra || (resolving->model->modules[index].sensitive && !measured) ||
                      module->role == QUENCH_ROLE_EMBEDDING || module->role == QUENCH_ROLE_HEAD;
    if (resolving_leaves_out(resolving, index))
        return &drop;
    if (request->action == QUENCH_KEEP ||
        (decoder_only && module->extra && module->layer == NONE) ||
        (request == resolving->requests && (spared || (needs_rule && !decoder_only))))
        return NULL;
    bool schemeless = module_is_router(module) || index == resolving->resolution->shared_head ||
                      qconfig_cannot_rotate(&resolving->resolution->qconfig, index);
    return request->action == QUENCH_QUANTIZE && schemeless ? NULL : request;
}

/* ---- Groups ---- */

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

/* The module's width, or the source's group if a scheme of the same bits then keeps its codes. */
static int64_t width_to_divide(const struct resolving *resolving, int index, struct scheme scheme)
{
    const struct module *module = &resolving->model->modules[index];
    if (!module->source || !module->source->grid.group ||
        module->source->grid.bits != scheme.grid.bits)
        return module->about.columns;
    scheme.grid.group = module->source->grid.group;
    bool keeps = module->about.columns % scheme.grid.group == 0 &&
                 repack_fate(resolving->resolution->container, resolving->model, index, &scheme) <
                     REPACK_ROUNDED_AGAIN;
    return keeps ? scheme.grid.group : module->about.columns;
}

static enum quench_status settle_groups(const struct resolving *resolving,
                                        struct quench_error *error)
{
    int64_t group = resolving->resolution->automatic_group;
    for (int i = 0; i < resolving->model->info.module_count; i++) {
        const struct scheme_request *request = request_for(resolving, i);
        if (request && request->scheme.grid.group == GROUP_AUTOMATIC)
            group = group_dividing(group, width_to_divide(resolving, i, request->scheme));
    }
    resolving->resolution->automatic_group = group;
    for (int i = 0; i <= resolving->recipe->rule_count; i++)
        if (resolving->requests[i].action == QUENCH_QUANTIZE)
            TRY(settle_group(resolving->resolution->container, &resolving->requests[i].scheme,
                             group, error));
    return QUENCH_OK;
}

enum quench_status requests_read(struct resolving *resolving, struct quench_error *error)
{
    struct resolution *resolution = resolving->resolution;
    TRY(read_mix_options(resolving, error));
    read_rule_requests(resolving);
    note_stand_ins(resolving);
    for (int i = 0; i < resolving->model->info.module_count; i++) {
        const struct quench_module *module = &resolving->model->modules[i].about;
        if (module->extra && request_asked(resolving, i)->action == QUENCH_DROP)
            resolution->qconfig.drops[extra_kind_of(resolving->model, module->layer)] = true;
    }
    return settle_groups(resolving, error);
}

enum quench_status request_parse_for(const struct resolution *resolution, int module,
                                     const char *text, struct scheme *scheme,
                                     struct quench_error *error)
{
    const struct quench_model *model = resolution->qconfig.model;
    TRY(resolution->container->parse_scheme(model, text, scheme, error));
    int64_t group =
        group_dividing(resolution->automatic_group, model->modules[module].about.columns);
    return settle_group(resolution->container, scheme, group, error);
}
