/* The schemes that a fit may choose from. */
#include <string.h>

#include "engine/plan/allocation.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"

static const int64_t GROUPS[] = {128, 64, 32, 0};

/* By way of its name, as a rule will ask for it. */
static void offer(struct allocation *allocation, const char *name)
{
    const struct quench_plan *plan = allocation->plan;
    struct quench_error refused;
    struct scheme scheme;
    if (allocation->scheme_count == COUNT_OF(allocation->schemes) ||
        plan->resolution.container->parse_scheme(plan->model, name, &scheme, &refused) != QUENCH_OK)
        return;
    for (int i = 0; i < allocation->scheme_count; i++)
        if (strcmp(allocation->schemes[i].name, scheme.name) == 0)
            return;
    allocation->schemes[allocation->scheme_count++] = scheme;
}

/* The base scheme at another width, in every grouping that the recipe's options leave open. */
static void offer_width(struct allocation *allocation, struct scheme scheme)
{
    const struct quench_plan *plan = allocation->plan;
    bool one_group = recipe_text(plan->recipe, KEY_GROUP_SIZE);
    bool only_zeros = recipe_switch(plan->recipe, KEY_ASYM) || grid_has_free_zero(&scheme.grid);
    /* The last grouping is a whole row. */
    bool no_rows =
        !recipe_text(plan->recipe, KEY_SERVE) && plan->resolution.container->wants_groups;
    struct quench_error refused;
    for (int i = 0; i < (one_group ? 1 : COUNT_OF(GROUPS) - no_rows); i++) {
        for (int zeros = only_zeros; zeros < 2; zeros++) {
            scheme.grid.group = one_group ? plan->resolution.base.grid.group : GROUPS[i];
            scheme.grid.symmetric = !zeros;
            if (plan->resolution.container->name_scheme(&scheme, &refused) == QUENCH_OK)
                offer(allocation, scheme.name);
        }
    }
}

static bool is_the_sources(const struct allocation *allocation, const struct scheme *scheme)
{
    const struct quench_model *model = allocation->plan->model;
    for (int i = 0; i < model->info.module_count; i++)
        if (plan_keeps_codes(allocation->plan, i, scheme))
            return true;
    return false;
}

void allocation_list_schemes(struct allocation *allocation)
{
    const struct quench_model *model = allocation->plan->model;
    const struct container *container = allocation->plan->resolution.container;
    const struct scheme *base = &allocation->plan->resolution.base;
    bool for_ik = qconfig_is_for_ik(&allocation->plan->resolution.qconfig);
    for (const char *const *name = container->usual_schemes; *name; name++) {
        struct scheme scheme;
        struct quench_error refused;
        if (container->parse_scheme(model, *name, &scheme, &refused) != QUENCH_OK ||
            scheme.inputs.kind != base->inputs.kind ||
            scheme.static_inputs != base->static_inputs || (scheme.ik_only && !for_ik))
            continue;
        if (container->choose_mix) {
            if (!scheme.mix && (!scheme.floats || scheme.grid.scale_type == model->float_type))
                offer(allocation, *name);
        } else if (scheme.grid.kind == GRID_INTEGER) {
            int bits = scheme.grid.bits;
            scheme = base->grid.kind == GRID_INTEGER ? *base : scheme;
            scheme.grid.bits = bits;
            scheme.packed = scheme.inputs.kind != INPUTS_KEPT && bits < 8; /* or it saves nothing */
            offer_width(allocation, scheme);
        } else if ((scheme.grid.kind == base->grid.kind &&
                    (scheme.grid.scaling == SCALING_POWER) ==
                        (base->grid.scaling == SCALING_POWER)) ||
                   is_the_sources(allocation, &scheme)) {
            offer(allocation, *name);
        }
    }
}

/* Of a server that the user did not name only refusals count, beside the recipe's own. */
int allocation_objections(const struct quench_plan *plan, const struct qconfig *qconfig,
                          const char *server)
{
    struct resolution resolution = plan->resolution;
    struct notes notes = {0};
    resolution.qconfig = *qconfig;
    bool own = server == recipe_text(plan->recipe, KEY_SERVE);
    serving_check(&resolution, server, own ? recipe_integer(plan->recipe, KEY_TENSOR_PARALLEL) : 1,
                  &notes);
    if (!own)
        serving_check(&resolution, recipe_text(plan->recipe, KEY_SERVE), 1, &notes);
    int count = 0;
    for (int64_t i = 0; i < notes.count; i++)
        count += notes.items[i].severity >= (own ? QUENCH_WARNING : QUENCH_REFUSAL);
    count = notes.failed ? -1 : count;
    notes_free(&notes);
    return count;
}
