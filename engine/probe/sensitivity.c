#include "engine/probe/sensitivity.h"

#include <math.h>

#include "engine/base/memory.h"
#include "engine/probe/replicas.h"
#include "engine/recipe/recipe.h"

/* Of its divergence, a method with a cross term leaves about this share. */
static const double LEFT_BY_CROSS_TERM = 0.5;
/*
 * Coarse grids also shrink the weights, which harms more than noise of the same size. An error of
 * so many times the reference grid's does twice its harm: fitted to Granite's IQ1 and IQ2 types.
 */
static const double DOUBLY_HARMFUL = 35;

/* Returns how many there are. `sites` is optional. */
static int number_sites(const struct quench_model *model, int *sites)
{
    int count = 0, of_role[QUENCH_ROLE_COUNT] = {0};
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        if (module->expert <= 0)
            of_role[module->role] = count++;
        if (sites)
            sites[i] = of_role[module->role];
    }
    return count;
}

static int64_t figure_count(const struct quench_model *model)
{
    return (int64_t)model->info.module_count * NOISE_COUNT +
           number_sites(model, NULL) * (int64_t)(sizeof(struct error_ratios) / sizeof(float));
}

int64_t sensitivity_bytes(const struct quench_model *model)
{
    return (figure_count(model) + model->info.module_count) * (int64_t)sizeof(float);
}

struct quench_probe *sensitivity_new(const struct quench_model *model)
{
    struct quench_probe *probe = NEW(struct quench_probe, 1);
    if (!probe)
        return NULL;
    int modules = model->info.module_count;
    probe->figure_count = figure_count(model);
    probe->sites = NEW(int, modules);
    probe->divergences = memory_new(probe->figure_count, sizeof(float));
    if (!probe->sites || !probe->divergences) {
        quench_probe_free(probe);
        return NULL;
    }
    probe->ratios = (struct error_ratios *)(probe->divergences + modules);
    number_sites(model, probe->sites);
    return probe;
}

struct quench_probe *sensitivity_guess(const struct quench_model *model)
{
    struct quench_probe *probe = sensitivity_new(model);
    struct error_ratios ratios = {0};
    for (int i = 0; i < PROBE_GRID_COUNT; i++) {
        const struct grid *grid = &probe_grids[i];
        double group = grid->group ? (double)grid->group : 1024;
        for (int rounding_kind = 0; rounding_kind < ROUNDING_KINDS; rounding_kind++)
            ratios.weights[i][rounding_kind] = (float)(exp2(8 - 2 * grid->bits) * log2(group));
    }
    for (int i = 0; probe && i < model->info.module_count; i++) {
        probe->divergences[i][NOISE_RTN] = probe->divergences[i][NOISE_GPTQ] = 1;
        if (model->modules[i].about.expert <= 0)
            probe->ratios[probe->sites[i]] = ratios;
    }
    return probe;
}

void quench_probe_free(struct quench_probe *probe)
{
    if (!probe)
        return;
    free(probe->sites);
    free(probe->divergences);
    free(probe);
}

const struct quench_probe_info *quench_probe_info(const struct quench_probe *probe)
{
    return &probe->info;
}

bool sensitivity_is_sound(const struct quench_probe *probe)
{
    const float *figures = sensitivity_figures(probe);
    for (int64_t i = 0; i < probe->figure_count; i++)
        if (!isfinite(figures[i]) || figures[i] < 0)
            return false;
    return true;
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

static enum rounding_kind rounding_kind_of(const struct method *method)
{
    if (method->statistic == STATISTIC_HESSIAN)
        return method->search_level == SEARCH_DEFAULT ? KIND_GPTQ : KIND_GPTQ_SEARCH;
    return method->statistic == STATISTIC_SQUARES ? KIND_IMATRIX : KIND_RTN;
}

struct treatment treatment_of_reference(const struct method *method)
{
    return (struct treatment){.grid = {REFERENCE_GRID, 1},
                              .rounding_kind = rounding_kind_of(method),
                              .left = method->cross_term > 0 ? LEFT_BY_CROSS_TERM : 1};
}

struct treatment treatment_of(const struct scheme *scheme, const struct method *method)
{
    if (!scheme || scheme->floats)
        return (struct treatment){0};
    struct treatment treatment = treatment_of_reference(method);
    treatment.grid = probe_grid_nearest(&scheme->grid);
    treatment.inputs = scheme->inputs.kind;
    return treatment;
}

double sensitivity_divergence(const struct quench_probe *probe, int module,
                              const struct treatment *treatment)
{
    const struct error_ratios *ratios = &probe->ratios[probe->sites[module]];
    const float *divergences = probe->divergences[module];
    /* FP4 inputs lie on the weights' own grid, and lose about as much as those rounded to nearest.
     */
    double inputs = treatment->inputs == INPUTS_KEPT ? 0
                    : input_kind_bits(treatment->inputs) == 4
                        ? ratios->weights[treatment->grid.probe_grid][KIND_RTN]
                    : treatment->inputs >= INPUTS_E4M3 ? ratios->float_inputs
                                                       : ratios->integer_inputs;
    double error = treatment->grid.factor *
                   ratios->weights[treatment->grid.probe_grid][treatment->rounding_kind];
    double harm = error * (1 + error * error / (DOUBLY_HARMFUL * DOUBLY_HARMFUL));
    return divergences[treatment->rounding_kind >= KIND_GPTQ ? NOISE_GPTQ : NOISE_RTN] *
               treatment->left * harm +
           divergences[NOISE_RTN] * inputs;
}
