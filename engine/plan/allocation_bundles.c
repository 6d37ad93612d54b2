/*
 * Which modules must be stored alike, and what each bundle of them may take. The serving check is
 * asked about made-up qconfigs, so that what servers accept is written down in one place.
 */
#include <limits.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/plan/allocation.h"
#include "engine/plan/serving_plan.h"
#include "engine/recipe/recipe.h"

struct bundling {
    struct allocation *allocation;
    const struct quench_model *model;
    const struct resolution *resolution;
    const struct quench_probe *probe;
    struct qconfig trial;
    struct scheme trial_schemes[2];
    bool failed;
    bool refused[MOST_KINDS][MOST_OPTIONS];
    int *firsts; /* for each module: the first of those that it is tied to */
};

static const struct quench_module *module_at(const struct bundling *bundling, int index)
{
    return &bundling->model->modules[index].about;
}

/*
 * The probe would find that rounding these costs nothing. An indexer hides no key in short samples,
 * and of the matrices behind the last layer only the head is measured.
 */
static bool escapes_probe(const struct bundling *bundling, int index)
{
    const struct quench_module *module = module_at(bundling, index);
    return bundling->model->modules[index].sensitive && !module->extra &&
           (strstr(module->name, ".index") ||
            (module->layer == NONE && module->role == QUENCH_ROLE_OTHER));
}

/* Embeddings, extras and sensitive modules are left to the formats that quantize them unasked. */
static bool is_free(const struct bundling *bundling, int index)
{
    const struct quench_module *module = module_at(bundling, index);
    const struct container *container = bundling->resolution->container;
    if (module->tied || module_is_router(module) || bundling->resolution->pinned[index] ||
        escapes_probe(bundling, index) ||
        qconfig_cannot_rotate(&bundling->resolution->qconfig, index) ||
        (container->spares && container->spares(bundling->model, index)))
        return false;
    bool needs_rule = module->extra || quench_role_is_table(module->role) ||
                      bundling->model->modules[index].sensitive;
    return !needs_rule || qconfig_storage(&bundling->resolution->qconfig, index);
}

/* ---- Ties ---- */

static int objections(struct bundling *bundling, const char *server)
{
    int count = allocation_objections(bundling->allocation->plan, &bundling->trial, server);
    bundling->failed |= count < 0;
    return count;
}

/* Gives the layers' linears the first of two trial schemes, which are both the base. */
static void try_base(struct bundling *bundling)
{
    bundling->trial_schemes[0] = bundling->trial_schemes[1] = bundling->resolution->base;
    bundling->trial.scheme_count = 2;
    for (int i = 0; i < bundling->model->info.module_count; i++) {
        const struct quench_module *module = module_at(bundling, i);
        bool inner = module->layer != NONE && !module->extra && !module_is_router(module);
        bundling->trial.modules[i] = (struct assignment){inner ? QUENCH_QUANTIZE : QUENCH_KEEP, 0};
    }
}

/* Whether the server minds if a module, or all that are fused with it, are unlike the rest. */
static bool minds_odd_one(struct bundling *bundling, const char *server, int odd, bool whole_group)
{
    try_base(bundling);
    int before = objections(bundling, server);
    for (int i = 0; i < bundling->model->info.module_count; i++)
        bundling->trial.modules[i].scheme =
            i == odd ||
            (whole_group && module_at(bundling, i)->fused == module_at(bundling, odd)->fused);
    return objections(bundling, server) > before;
}

static bool is_shared_expert(const struct quench_module *module)
{
    return module->block == QUENCH_BLOCK_SHARED_EXPERT && !module->extra &&
           !module_is_router(module);
}

static void find_ties(struct bundling *bundling)
{
    const struct allocation *allocation = bundling->allocation;
    int joined = NONE, expert = NONE, shared = NONE;
    for (int i = bundling->model->info.module_count - 1; i >= 0; i--) {
        const struct quench_module *module = module_at(bundling, i);
        joined = module->fused != i && !module->extra ? i : joined;
        expert = module->expert >= 0 && !module->extra ? i : expert;
        shared = is_shared_expert(module) ? i : shared;
    }
    const char *named = recipe_text(allocation->plan->recipe, KEY_SERVE);
    const char *server = allocation->server;
    bool ties_fused =
        joined != NONE && minds_odd_one(bundling, named ? named : "vllm", joined, false);
    bool ties_layers = expert != NONE && minds_odd_one(bundling, server, expert, true);
    bool ties_shared = expert != NONE && shared != NONE &&
                       qconfig_scheme(&bundling->resolution->qconfig, shared) &&
                       minds_odd_one(bundling, server, shared, true);

    int of_role[QUENCH_ROLE_COUNT] = {0};
    for (int i = 0, routed = expert; i < bundling->model->info.module_count; i++) {
        const struct quench_module *module = module_at(bundling, i);
        if (module->expert <= 0)
            of_role[module->role] = i;
        bundling->firsts[i] = module->extra                             ? i
                              : module->expert >= 0 && ties_layers      ? expert
                              : is_shared_expert(module) && ties_shared ? routed
                              : ties_fused                              ? module->fused
                                                                        : of_role[module->role];
        routed = module->expert >= 0 ? bundling->firsts[i] : routed;
    }
}

/* MTP layers that the format quantizes have no KL of their own, and follow the last layer. */
static void tie_extras(struct bundling *bundling)
{
    int latest[QUENCH_BLOCK_COUNT][QUENCH_ROLE_COUNT] = {0}, layer_start = 0;
    for (int i = 0; i < bundling->model->info.module_count; i++) {
        const struct quench_module *module = module_at(bundling, i);
        int *like = &latest[module->block][module->role];
        if (!module->extra && module->layer != NONE) {
            *like = module->role == QUENCH_ROLE_OTHER ? 0 : i;
            layer_start =
                module->layer == module_at(bundling, layer_start)->layer ? layer_start : i;
        } else if (module->extra && is_free(bundling, i)) {
            bundling->firsts[i] = bundling->firsts[*like ? *like : layer_start];
        }
    }
}

static int kind_of(const struct bundling *bundling, int index)
{
    const struct quench_module *first = module_at(bundling, bundling->firsts[index]);
    return (int)first->block * QUENCH_ROLE_COUNT + (int)first->role;
}

static enum side side_of(const struct allocation *allocation, int index)
{
    return allocation->to_cards && served_from_ram(allocation->plan, index) ? SIDE_RAM : SIDE_CARDS;
}

/* `numbers` has room for each module. */
static void gather_bundles(struct bundling *bundling, int *numbers)
{
    struct allocation *allocation = bundling->allocation;
    int count = bundling->model->info.module_count;
    for (int i = 0; i < count; i++)
        numbers[i] = NONE;
    for (enum side side = 0; side < SIDE_COUNT; side++) {
        for (int i = 0; i < count; i++) {
            if (side_of(allocation, bundling->firsts[i]) != side)
                continue;
            int *number = &numbers[bundling->firsts[i]];
            bool chosen = is_free(bundling, i);
            if (chosen && *number == NONE) {
                *number = allocation->bundle_count++;
                allocation->leaders[*number] = NONE;
            }
            allocation->bundle_of[i] = chosen ? *number : NONE;
        }
        allocation->side_starts[side + 1] = allocation->bundle_count;
    }
    for (int i = count - 1; i >= 0; i--) {
        int number = numbers[bundling->firsts[i]];
        if (number != NONE && allocation->bundle_of[i] == NONE &&
            (allocation->leaders[number] == NONE ||
             qconfig_storage(&bundling->resolution->qconfig, i)))
            allocation->leaders[number] = i;
    }
}

/* ---- Options ---- */

/* The schemes to which the server has more objections than to the best are out. */
static void ask_server(struct bundling *bundling, int kind)
{
    const struct allocation *allocation = bundling->allocation;
    int counts[MOST_OPTIONS], fewest = INT_MAX;
    bundling->trial.scheme_count = 1;
    for (int i = 0; i < bundling->model->info.module_count; i++)
        bundling->trial.modules[i] = (struct assignment){
            kind_of(bundling, i) == kind && !module_at(bundling, i)->extra ? QUENCH_QUANTIZE
                                                                           : QUENCH_KEEP,
            0};
    for (int label = 0; label < allocation->scheme_count; label++) {
        bundling->trial_schemes[0] = allocation->schemes[label];
        counts[label] = objections(bundling, allocation->server);
        fewest = (int)min64(fewest, counts[label]);
    }
    for (int label = 0; label < allocation->scheme_count; label++)
        bundling->refused[kind][label] = counts[label] > fewest;
}

static const struct scheme *scheme_labelled(const struct allocation *allocation, int bundle,
                                            int label)
{
    if (label == LABEL_FOLLOWS)
        return qconfig_storage(&allocation->plan->resolution.qconfig, allocation->leaders[bundle]);
    return label == LABEL_KEPT ? NULL : &allocation->schemes[label];
}

const struct scheme *allocation_scheme(const struct allocation *allocation, int module)
{
    int index = allocation->bundle_of[module];
    const struct knapsack_item *bundle = &allocation->bundles[index];
    return scheme_labelled(allocation, index, bundle->options[bundle->chosen].label);
}

/* -1 if the module cannot take the scheme. */
static int64_t bytes_as(const struct bundling *bundling, int index, const struct scheme *scheme)
{
    const struct container *container = bundling->resolution->container;
    struct quench_error refused;
    int64_t group = scheme && scheme->grid.group > 0 ? scheme->grid.group : 1;
    if (scheme && (module_at(bundling, index)->columns % group ||
                   container->accepts(bundling->model, index, scheme, &refused) != QUENCH_OK))
        return -1;
    return container->module_bytes(bundling->model, index, scheme);
}

/* A role of a layer's experts is judged by one of them. */
static void add_module(const struct bundling *bundling, int index,
                       const struct treatment *treatments, int64_t *bytes, bool *known)
{
    struct allocation *allocation = bundling->allocation;
    const struct decoder *decoder = bundling->model->decoder;
    int number = allocation->bundle_of[index];
    struct knapsack_item *bundle = &allocation->bundles[number];
    bool is_head_too = index == decoder->embedding && module_at(bundling, decoder->head)->tied;
    /* A shared expert that must be like the routed ones in RAM is a fixed load on the cards. */
    enum side side = side_of(allocation, bundling->firsts[index]);
    double copies = side != side_of(allocation, index) ? 0
                    : allocation->to_cards             ? served_copies(allocation->plan, index)
                                                       : 1;
    for (int i = 0; i < bundle->count; i++) {
        struct option *option = &bundle->options[i];
        const struct scheme *scheme = scheme_labelled(allocation, number, option->label);
        if (!*known)
            bytes[i] = bytes_as(bundling, index, scheme);
        option->bytes = option->bytes < 0 || bytes[i] < 0
                            ? -1
                            : option->bytes + (int64_t)(copies * (double)bytes[i]);
        if (plan_keeps_codes(allocation->plan, index, scheme))
            continue;
        option->loss += sensitivity_divergence(bundling->probe, index, &treatments[option->label]);
        if (is_head_too)
            option->loss +=
                sensitivity_divergence(bundling->probe, decoder->head, &treatments[option->label]);
    }
    *known = module_at(bundling, index)->expert >= 0;
    allocation->fixed_bytes[side] -=
        (int64_t)(copies * (double)quench_plan_module(allocation->plan, index).bytes);
}

static bool minds_quantized_head(struct bundling *bundling, int head)
{
    try_base(bundling);
    bundling->trial.scheme_count = 1;
    int before = objections(bundling, bundling->allocation->server);
    bundling->trial.modules[head].action = QUENCH_QUANTIZE;
    return objections(bundling, bundling->allocation->server) > before;
}

static void list_options(struct bundling *bundling, int index, bool *asked)
{
    struct allocation *allocation = bundling->allocation;
    int number = allocation->bundle_of[index], kind = kind_of(bundling, index);
    struct knapsack_item *bundle = &allocation->bundles[number];
    bundle->kind = kind;
    if (allocation->leaders[number] != NONE) {
        bundle->options[bundle->count++].label = LABEL_FOLLOWS;
        return;
    }
    if (!asked[kind])
        ask_server(bundling, kind);
    asked[kind] = true;
    bool may_keep = index == bundling->model->decoder->head &&
                    !qconfig_storage(&bundling->resolution->qconfig, index);
    bool must_keep = may_keep && minds_quantized_head(bundling, index);
    for (int label = 0; !must_keep && label < allocation->scheme_count; label++)
        if (!bundling->refused[kind][label] &&
            (side_of(allocation, bundling->firsts[index]) != SIDE_RAM ||
             served_ram_takes(allocation->plan, &allocation->schemes[label])))
            bundle->options[bundle->count++].label = label;
    if (may_keep)
        bundle->options[bundle->count++].label = LABEL_KEPT;
}

static void weigh_options(struct bundling *bundling)
{
    struct allocation *allocation = bundling->allocation;
    struct treatment treatments[MOST_OPTIONS] = {0};
    for (int label = 0; label < allocation->scheme_count; label++)
        treatments[label] = treatment_of(&allocation->schemes[label], bundling->resolution->method);
    int64_t bytes[QUENCH_ROLE_COUNT][MOST_OPTIONS];
    bool asked[MOST_KINDS] = {0}, known[QUENCH_ROLE_COUNT] = {0};
    for (int i = 0; i < bundling->model->info.module_count; i++) {
        const struct quench_module *module = module_at(bundling, i);
        known[module->role] &= module->expert > 0;
        if (allocation->bundle_of[i] == NONE)
            continue;
        if (!allocation->bundles[allocation->bundle_of[i]].count)
            list_options(bundling, i, asked);
        add_module(bundling, i, treatments, bytes[module->role], &known[module->role]);
    }
}

static enum quench_status drop_impossible(struct bundling *bundling, struct quench_error *error)
{
    struct allocation *allocation = bundling->allocation;
    for (int number = 0; number < allocation->bundle_count; number++) {
        struct knapsack_item *bundle = &allocation->bundles[number];
        int kept = 0;
        for (int i = 0; i < bundle->count; i++)
            if (bundle->options[i].bytes >= 0)
                bundle->options[kept++] = bundle->options[i];
        bundle->count = kept;
        item_prune(bundle);
    }
    for (int i = 0; i < bundling->model->info.module_count; i++)
        if (allocation->bundle_of[i] != NONE &&
            !allocation->bundles[allocation->bundle_of[i]].count)
            return FAIL_INPUT(error,
                              "no scheme suits both %s and the modules that are stored as one with "
                              "it: ignore them, give them a scheme with --set, or leave out "
                              "--group-size",
                              module_at(bundling, i)->name);
    return QUENCH_OK;
}

static enum quench_status bundle_up(struct bundling *bundling, int *numbers,
                                    struct quench_error *error)
{
    struct allocation *allocation = bundling->allocation;
    allocation_list_schemes(allocation);
    find_ties(bundling);
    tie_extras(bundling);
    gather_bundles(bundling, numbers);
    allocation->bundles = NEW(struct knapsack_item, allocation->bundle_count);
    if (!allocation->bundles)
        return FAIL_MEMORY(error);
    weigh_options(bundling);
    return bundling->failed ? FAIL_MEMORY(error) : drop_impossible(bundling, error);
}

int64_t allocation_load(const struct quench_plan *plan, bool to_cards, enum side side)
{
    if (!to_cards)
        return side == SIDE_RAM ? 0 : plan->summary.output_bytes;
    struct quench_serving serving = quench_plan_serving(plan);
    return side == SIDE_RAM ? serving.ram_bytes : serving.cards * serving.card_weight_bytes;
}

enum quench_status allocation_open(struct allocation *allocation, const struct quench_plan *plan,
                                   const struct quench_probe *probe, const char *server,
                                   bool to_cards, struct quench_error *error)
{
    int count = plan->model->info.module_count;
    *allocation = (struct allocation){.plan = plan,
                                      .server = server,
                                      .bundle_of = NEW(int, count),
                                      .leaders = NEW(int, count),
                                      .to_cards = to_cards,
                                      .fixed_bytes = {allocation_load(plan, to_cards, SIDE_CARDS),
                                                      allocation_load(plan, to_cards, SIDE_RAM)}};
    struct bundling bundling = {allocation,
                                plan->model,
                                &plan->resolution,
                                probe,
                                .trial = plan->resolution.qconfig,
                                .firsts = NEW(int, count)};
    bundling.trial.schemes = bundling.trial_schemes;
    bundling.trial.modules = NEW(struct assignment, count);
    int *numbers = NEW(int, count);
    bool ready = allocation->bundle_of && allocation->leaders && bundling.firsts &&
                 bundling.trial.modules && numbers;
    enum quench_status status = ready ? bundle_up(&bundling, numbers, error) : FAIL_MEMORY(error);
    free(numbers);
    free(bundling.firsts);
    free(bundling.trial.modules);
    return status;
}

void allocation_free(struct allocation *allocation)
{
    free(allocation->bundles);
    free(allocation->bundle_of);
    free(allocation->leaders);
}
