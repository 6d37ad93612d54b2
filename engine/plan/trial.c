/* What a scheme would do to some modules of a plan, found without a new plan. */
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/plan/plan.h"
#include "engine/probe/sensitivity.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"

/* Clears those that cannot take it. Fails, with the first one's reason, if none is left. */
static enum quench_status keep_takers(const struct quench_plan *plan, const char *scheme,
                                      bool *modules, struct quench_error *error)
{
    struct {
        const struct quench_module *judged;
        bool takes;
    } verdicts[QUENCH_ROLE_COUNT] = {0}, *verdict;
    struct quench_error later;
    enum quench_status status = QUENCH_OK;
    bool any = false;
    for (int i = 0; i < plan->model->info.module_count; i++) {
        const struct quench_module *module = &plan->model->modules[i].about;
        if (!modules[i])
            continue;
        verdict = &verdicts[module->role];
        if (!verdict->judged || module->expert < 0 || verdict->judged->expert < 0 ||
            verdict->judged->layer != module->layer) {
            enum quench_status own =
                resolution_allows(&plan->resolution, i, scheme, status ? &later : error);
            status = status ? status : own;
            verdict->judged = module;
            verdict->takes = own == QUENCH_OK;
        }
        modules[i] = verdict->takes;
        any |= modules[i];
    }
    return any ? QUENCH_OK : status;
}

static enum quench_status first_refusal(const struct quench_plan *plan,
                                        const struct qconfig *qconfig, struct quench_error *error)
{
    struct resolution resolution = plan->resolution;
    struct notes notes = {0};
    resolution.qconfig = *qconfig;
    serving_check(&resolution, recipe_text(plan->recipe, KEY_SERVE),
                  recipe_integer(plan->recipe, KEY_TENSOR_PARALLEL), &notes);
    enum quench_status status = notes.failed ? FAIL_MEMORY(error) : QUENCH_OK;
    for (int64_t i = 0; status == QUENCH_OK && i < notes.count; i++)
        if (notes.items[i].severity == QUENCH_REFUSAL)
            status = FAIL_INPUT(error, "%s", notes.items[i].text);
    notes_free(&notes);
    return status;
}

static enum quench_status ask_server(const struct quench_plan *plan, const struct scheme *scheme,
                                     const bool *modules, struct quench_error *error)
{
    const struct qconfig *now = &plan->resolution.qconfig;
    int count = plan->model->info.module_count, index = 0;
    struct qconfig trial = *now;
    trial.schemes = NEW(struct scheme, now->scheme_count + 1);
    trial.modules = NEW(struct assignment, count);
    enum quench_status status = trial.schemes && trial.modules ? QUENCH_OK : FAIL_MEMORY(error);
    if (status == QUENCH_OK) {
        memcpy(trial.schemes, now->schemes, (size_t)now->scheme_count * sizeof *now->schemes);
        while (index < now->scheme_count && strcmp(now->schemes[index].name, scheme->name) != 0)
            index++;
        trial.schemes[index] = *scheme;
        trial.scheme_count += index == now->scheme_count;
        for (int i = 0; i < count; i++)
            trial.modules[i] =
                modules[i] ? (struct assignment){QUENCH_QUANTIZE, index} : now->modules[i];
        status = first_refusal(plan, &trial, error);
    }
    free(trial.schemes);
    free(trial.modules);
    return status;
}

/* A layer's experts of one role are alike in size. */
static void measure(const struct quench_plan *plan, const struct quench_probe *probe,
                    const struct scheme *asked, const bool *modules, struct quench_trial *trial)
{
    const struct quench_model *model = plan->model;
    const struct resolution *resolution = &plan->resolution;
    struct {
        int layer;
        int64_t bytes;
        bool keeps_codes;
        struct treatment treatment;
    } roles[QUENCH_ROLE_COUNT] = {0}, *known;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        int owner = i == resolution->shared_head ? model->decoder->embedding : i;
        if (!modules[i] && !modules[owner])
            continue;
        known = &roles[module->role];
        if (module->expert < 0 || !known->bytes || known->layer != module->layer) {
            struct scheme type;
            const struct scheme *scheme = asked;
            if (asked && asked->mix) {
                type = resolution->container->mix_type(&resolution->qconfig, i, asked,
                                                       resolution->method->statistic !=
                                                           STATISTIC_NONE);
                type = resolution->container->fallback(model, owner, &type);
                scheme = &type;
            }
            known->layer = module->expert < 0 ? NONE - 1 : module->layer;
            known->bytes = resolution->container->module_bytes(model, owner, scheme);
            known->keeps_codes = plan_keeps_codes(plan, owner, scheme);
            known->treatment = treatment_of(scheme, resolution->method);
        }
        trial->kl +=
            probe && !known->keeps_codes ? sensitivity_divergence(probe, i, &known->treatment) : 0;
        if (owner != i && modules[owner])
            continue;
        trial->parameters += module->rows * module->columns;
        trial->bytes += known->bytes;
        trial->bytes_change += known->bytes - quench_plan_module(plan, owner).bytes;
    }
}

/* Of the modules that the trial leaves alone. */
static double others_kl(const struct quench_plan *plan, const struct quench_probe *probe,
                        const bool *modules)
{
    double *parts = probe ? NEW(double, plan->model->info.module_count) : NULL;
    double sum = parts ? quench_plan_kl(plan, probe, parts) : NAN;
    for (int i = 0; parts && i < plan->model->info.module_count; i++)
        if (modules[i] ||
            (i == plan->resolution.shared_head && modules[plan->model->decoder->embedding]))
            sum -= parts[i];
    free(parts);
    return sum < 0 ? 0 : sum;
}

enum quench_status quench_plan_try(const struct quench_plan *plan, const struct quench_probe *probe,
                                   const char *scheme, bool *modules, struct quench_trial *trial,
                                   struct quench_error *error)
{
    const struct resolution *resolution = &plan->resolution;
    struct scheme parsed;
    TRY(keep_takers(plan, scheme, modules, error));
    bool quantizes = scheme && !scheme_is_drop(scheme);
    if (quantizes) {
        TRY(resolution->container->parse_scheme(plan->model, scheme, &parsed, error));
        if (parsed.grid.group == GROUP_AUTOMATIC) {
            parsed.grid.group = resolution->automatic_group;
            TRY(resolution->container->name_scheme(&parsed, error));
        }
    }
    /* While the recipe is refused anyway, a step may be part of mending it. */
    if (quantizes && !parsed.mix && recipe_text(plan->recipe, KEY_SERVE) &&
        quench_plan_check(plan, &(struct quench_error){0}) != QUENCH_BAD_INPUT)
        TRY(ask_server(plan, &parsed, modules, error));
    if (trial) {
        *trial = (struct quench_trial){.kl = others_kl(plan, probe, modules)};
        measure(plan, probe, quantizes ? &parsed : NULL, modules, trial);
    }
    return QUENCH_OK;
}
