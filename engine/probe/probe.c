#include "engine/probe/probe.h"

#include <math.h>
#include <stddef.h>

#include "engine/pipeline/layers.h"
#include "engine/probe/probing.h"

/*
 * The relative squared error injected into each replica in all. It is about that of a whole model
 * at 4 bits: far above bf16's rounding, and enough to flip routers' choices as often.
 */
static const double INJECTED_ERROR = 0.02;

struct probe_state {
    struct probing probing;
    int live_replicas;
    double injected[MOST_REPLICAS]; /* relative squared error */
    double divergences[MOST_REPLICAS];
};

/* Saves the clean replica's residual, and starts the replicas up to `last` as copies of it. */
static void begin_errors(struct probe_state *state, int last)
{
    struct probing *probing = &state->probing;
    struct worker *worker = &probing->pipeline->worker;
    struct device *device = worker->device;
    struct matrix clean = probing->clean;
    struct activations kept = {.worker = worker, .rows = clean.rows, .held = clean};
    const struct activations *states = probing->all.states;
    probing_copy(probing, &kept, 0, &states[STATE_RESIDUAL], clean.rows);
    for (; state->live_replicas <= last; state->live_replicas++)
        for (int i = 0; i < probing->all.decoder->state_count; i++)
            probing_copy(probing, &states[i],
                         replicas_first_token(probing->replicas, state->live_replicas), &states[i],
                         clean.rows);
    if (!worker_ready(worker))
        return;
    for (int path = 0; path < PATH_COUNT; path++)
        device->clear(device, probing->errors[path].data, 4 * clean.rows * clean.columns);
    const float *squares = worker_row_squares(worker, clean);
    for (int64_t t = 0; t < clean.rows; t++)
        probing->inverse_norms[t] = squares[t] > 1e-30F ? 1 / squares[t] : 0;
}

/*
 * Adds the path's errors to a replica, scaled to the wanted relative squared error. Each window's
 * first token is spared: it either becomes the attention sink or fails to, and one failure among so
 * few windows would raise a whole band's figures thirtyfold.
 */
static void inject_errors(struct probe_state *state, enum error_path path, int replica,
                          double wanted)
{
    struct probing *probing = &state->probing;
    struct device *device = probing->pipeline->worker.device;
    const struct activations *states = &probing->all.states[STATE_RESIDUAL];
    struct matrix errors = probing->errors[path];
    for (int64_t t = 0; t < errors.rows && worker_ready(&probing->pipeline->worker);
         t += probing->replicas->samples.longest)
        device->clear(device, matrix_rows(errors, t, 1).data, 4 * errors.columns);
    double square = probing_relative_square(probing, errors);
    if (!(square > 1e-30))
        return;
    int64_t first = replicas_first_token(probing->replicas, replica);
    DEVICE_RUN(device, convert, .out = errors, .in = errors, .scale = (float)sqrt(wanted / square));
    DEVICE_RUN(device, combine, .out = activations_load(states, first, errors.rows), .in = errors);
    activations_store(states, first, errors.rows);
    state->injected[replica] += wanted;
}

static void embed(struct probe_state *state, struct arenas arenas)
{
    struct probing *probing = &state->probing;
    struct model_state model = replicas_select(probing->replicas, &probing->all, 0,
                                               replicas_first_token(probing->replicas, 0));
    int embedding = model.decoder->embedding;
    layers_run_sublayer(&model, arenas, 0, NULL);
    begin_errors(state, EMBEDDING_REPLICA);
    struct trial trial =
        probing_trial(probing, &arenas, (struct trial){.module = embedding, .share = 1});
    probing_run(probing, arenas, &(struct probe_target){0},
                weights_with_injected_error(&trial.injected_errors[NOISE_RTN]), probing->perturbed);
    float *squares = probing->probe->divergences[embedding];
    squares[NOISE_RTN] = squares[NOISE_GPTQ] = (float)probing_take_error(probing, PATH_OUTER);
    inject_errors(state, PATH_OUTER, EMBEDDING_REPLICA, INJECTED_ERROR);
}

static void run_sublayer(struct probe_state *state, struct arenas arenas)
{
    struct probing *probing = &state->probing;
    struct replicas *replicas = probing->replicas;
    const struct decoder *decoder = probing->all.decoder;
    const struct sublayer *sublayer = &decoder->sublayers[probing->sublayer];
    int band = replicas_band(replicas, sublayer->layer);
    int sums = sublayer->ops[sublayer_find(sublayer, OP_EXPERTS)].state;
    int64_t kept = replicas_first_token(replicas, 0);
    for (int i = 0; i < decoder->state_count; i++)
        probing_copy(probing, &probing->before.states[i], 0, &probing->all.states[i], kept);
    struct model_state live = replicas_select(replicas, &probing->all, 0,
                                              replicas_first_token(replicas, state->live_replicas));
    layers_run_sublayer(&live, arenas, probing->sublayer, NULL);
    if (sums != STATE_RESIDUAL) /* what comes behind the experts reads them */
        probing_copy(probing, &probing->before.states[sums], 0, &probing->all.states[sums], kept);
    begin_errors(state, replicas_index(band, sublayer->block, PATH_COUNT - 1));

    probing_measure(probing, arenas, &(struct probe_target){*sublayer, .share = 1});
    if (sublayer->routed)
        probing_measure_experts(probing, arenas);
    for (int path = 0; path < PATH_COUNT; path++)
        inject_errors(state, path, replicas_index(band, sublayer->block, path),
                      INJECTED_ERROR / (replicas->edges[band + 1] - replicas->edges[band]));
}

static double replica_gain(const struct probe_state *state, int replica)
{
    return state->injected[replica] > 0 ? state->divergences[replica] / state->injected[replica]
                                        : 0;
}

static double band_middle(const struct replicas *replicas, int band)
{
    return (replicas->edges[band] + replicas->edges[band + 1] - 1) / 2.0;
}

/*
 * Divergence per unit of squared error, interpolated geometrically between the middles of the two
 * nearest bands.
 */
static double gain_of(const struct probe_state *state, const struct quench_module *module)
{
    const struct replicas *replicas = state->probing.replicas;
    int band = replicas_band(replicas, module->layer);
    enum error_path path = replicas_path(module);
    double own = replica_gain(state, replicas_index(band, module->block, path));
    double away = module->layer - band_middle(replicas, band);
    if (away == 0)
        return own;
    int next = away > 0 ? band + 1 : band - 1; /* the outer bands have one layer each */
    double other = replica_gain(state, replicas_index(next, module->block, path));
    double part = away / (band_middle(replicas, next) - band_middle(replicas, band));
    return own > 0 && other > 0 ? own * pow(other / own, part) : own;
}

static void apply_gains(const struct probe_state *state)
{
    const struct quench_model *model = state->probing.pipeline->setup.model;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        double gain = i == model->decoder->embedding ? replica_gain(state, EMBEDDING_REPLICA)
                      : module->layer != NONE && !module->extra ? gain_of(state, module)
                                                                : 1;
        for (int noise = 0; noise < NOISE_COUNT; noise++)
            state->probing.probe->divergences[i][noise] *= (float)gain;
    }
}

static void probing_open(struct probing *probing, struct arenas *arenas)
{
    struct pipeline *pipeline = probing->pipeline;
    struct replicas *replicas = probing->replicas;
    struct weight_source source = pipeline->setup.model->weights;
    probing->all = model_state_open(pipeline, arenas, source);
    replicas_select(replicas, &probing->all, 0, replicas_first_token(replicas, 0));
    probing->before = model_state_open(pipeline, arenas, source);
    struct matrix *matrices[] = {&probing->clean, &probing->perturbed, &probing->errors[PATH_INNER],
                                 &probing->errors[PATH_OUTER]};
    for (int i = 0; i < COUNT_OF(matrices); i++)
        *matrices[i] = arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, ELEMENT_F32, replicas->tokens,
                                     probing->all.decoder->states[STATE_RESIDUAL].width);
    probing->inverse_norms = ARENAS_HOST(arenas, float, replicas->tokens);
}

static void run_task(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    struct probe_args *args = context;
    struct probe_state state = {
        .probing = {.pipeline = pipeline, .replicas = &args->replicas, .probe = args->probe}};
    int head = pipeline->setup.model->decoder->sublayer_count - 1;
    probing_open(&state.probing, &arenas);
    embed(&state, arenas);
    while (++state.probing.sublayer < head && arenas.worker->status == QUENCH_OK)
        run_sublayer(&state, arenas);
    probing_score(&state.probing, arenas, state.divergences);
    if (worker_ready(arenas.worker))
        apply_gains(&state);
}

struct pipeline_task probe_task(struct probe_args *args)
{
    return (struct pipeline_task){run_task, args};
}
