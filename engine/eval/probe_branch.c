/* What each module's error does to the output of its own branch. */
#include <stddef.h>

#include "engine/eval/probing.h"
#include "engine/pipeline/passes.h"

double probing_energy(const struct probing *probing, struct matrix error)
{
    struct worker *worker = &probing->pipeline->worker;
    if (!worker_ready(worker))
        return 0;
    float *squares = worker->host_staging;
    DEVICE_RUN(worker->device, row_dot, .out = probing->row_words, .a = error, .b = error);
    worker->device->download(worker->device, squares, probing->row_words, 4 * error.rows);
    double sum = 0;
    for (int64_t t = 0; t < error.rows; t++)
        sum += (double)squares[t] * probing->inverse_norms[t];
    return sum / (double)error.rows;
}

double probing_take_error(const struct probing *probing, enum route route)
{
    struct worker *worker = &probing->pipeline->worker;
    struct matrix error = probing->disturbed;
    if (!worker_ready(worker))
        return 0;
    DEVICE_RUN(worker->device, difference, .out = error, .a = error, .b = probing->clean);
    DEVICE_RUN(worker->device, combine, .out = probing->errors[route], .in = error);
    return probing_energy(probing, error);
}

struct trial probing_trial(struct probing *probing, struct arenas *arenas, struct trial trial)
{
    trial.ratios = &probing->probe->ratios[probing->probe->sites[trial.module]];
    trial_run(probing->pipeline, arenas, &trial);
    return trial;
}

void probing_cross(struct probing *probing, struct arenas arenas, const struct examined *examined,
                   struct weight_source source, struct matrix out)
{
    struct worker *worker = arenas.worker;
    struct device *device = worker->device;
    struct model_state model_state =
        replicas_focus(probing->replicas, &probing->before, 0, out.rows);
    if (worker_ready(worker) && examined->own)
        device->clear(device, out.data, 4 * out.rows * out.columns);
    else if (worker_ready(worker))
        DEVICE_RUN(device, convert, .out = out,
                   .in = activations_load(&model_state.states, 0, out.rows), .scale = 1);
    model_state.states = (struct activations){.worker = worker, .rows = out.rows, .held = out};
    model_state.forward.source = source;
    passes_cross(&(struct crossing){.model_state = &model_state,
                                    .branch = &examined->branch,
                                    .selection = examined->own},
                 arenas);
}

static void examine_module(struct probing *probing, struct arenas arenas,
                           const struct examined *examined, struct trial trial, enum route route)
{
    trial = probing_trial(probing, &arenas, trial);
    for (int noise = 0; noise < NOISE_COUNT; noise++) {
        probing_cross(probing, arenas, examined,
                      weights_with_injected_error(&trial.injected_errors[noise]),
                      probing->disturbed);
        probing->probe->divergences[trial.module][noise] =
            (float)probing_take_error(probing, route);
    }
}

static void examine_stage(struct probing *probing, struct arenas arenas,
                          const struct examined *examined, const struct stage *stage)
{
    struct replicas *replicas = probing->replicas;
    struct model_state others =
        replicas_focus(replicas, &probing->before, replicas->tokens, replicas->other_tokens);
    struct crossing crossing = {
        .model_state = &others, .branch = &examined->branch, .selection = examined->others};
    struct observation seen;
    observation_make(&seen, &crossing, &arenas, stage);
    for (int i = 0; i < stage->module_count; i++)
        examine_module(probing, arenas, examined,
                       (struct trial){.module = stage->modules[i],
                                      .seen = &seen,
                                      .factoring = &seen.factoring,
                                      .share = examined->share},
                       stage->input == INPUT_INNER ? ROUTE_OUTER : ROUTE_INNER);
}

void probing_examine(struct probing *probing, struct arenas arenas, const struct examined *examined)
{
    for (int i = 0; i < examined->branch.stage_count && arenas.worker->status == QUENCH_OK; i++)
        examine_stage(probing, arenas, examined, &examined->branch.stages[i]);
}
