#include "engine/eval/probe.h"

#include <math.h>
#include <stddef.h>

#include "engine/eval/probing.h"
#include "engine/pipeline/phase.h"

/*
 * The energy that each lane is given in all. It is about that of a whole model at 4 bits: far
 * above what rounding the activations adds, and where routers change their minds as they will.
 */
static const double REPLICA_ENERGY = 0.02;

struct walking {
    struct probing probing;
    int live_replicas;
    double given[MOST_REPLICAS]; /* energy */
    double divergences[MOST_REPLICAS];
};

static void copy_states(const struct activations *to, int64_t first, const struct activations *from,
                        int64_t count, int64_t step)
{
    for (int64_t done = 0; done < count && worker_ready(to->worker); done += step) {
        int64_t rows = min64(step, count - done);
        struct matrix in = activations_load(from, done, rows),
                      out = activations_window(to, first + done, rows);
        DEVICE_RUN(to->worker->device, convert, .out = out, .in = in, .scale = 1);
        activations_store(to, first + done, rows);
    }
}

/* Notes the clean lane as it is now, and starts from it the lanes up to `last`. */
static void begin_errors(struct walking *walking, int last)
{
    struct probing *probing = &walking->probing;
    struct worker *worker = &probing->pipeline->worker;
    struct device *device = worker->device;
    struct matrix clean = probing->clean;
    struct activations kept = {.worker = worker, .rows = clean.rows, .held = clean};
    copy_states(&kept, 0, &probing->all.states, clean.rows, clean.rows);
    for (; walking->live_replicas <= last; walking->live_replicas++)
        copy_states(&probing->all.states,
                    replicas_first_token(probing->replicas, walking->live_replicas), &kept,
                    clean.rows, clean.rows);
    if (!worker_ready(worker))
        return;
    for (int route = 0; route < ROUTE_COUNT; route++)
        device->clear(device, probing->errors[route].data, 4 * clean.rows * clean.columns);
    DEVICE_RUN(device, row_dot, .out = probing->row_words, .a = clean, .b = clean);
    device->download(device, probing->inverse_norms, probing->row_words, 4 * clean.rows);
    for (float *value = probing->inverse_norms; value < probing->inverse_norms + clean.rows;
         value++)
        *value = *value > 1e-30F ? 1 / *value : 0;
}

/* Adds the route's errors to a lane, scaled to that energy. */
static void give_errors(struct walking *walking, enum route route, int replica, double wanted)
{
    struct probing *probing = &walking->probing;
    struct device *device = probing->pipeline->worker.device;
    const struct activations *states = &probing->all.states;
    struct matrix errors = probing->errors[route];
    double energy = probing_energy(probing, errors);
    if (!(energy > 1e-30))
        return;
    int64_t first = replicas_first_token(probing->replicas, replica);
    DEVICE_RUN(device, convert, .out = errors, .in = errors, .scale = (float)sqrt(wanted / energy));
    DEVICE_RUN(device, combine, .out = activations_load(states, first, errors.rows), .in = errors);
    activations_store(states, first, errors.rows);
    walking->given[replica] += wanted;
}

static void embed(struct walking *walking, struct arenas arenas)
{
    struct probing *probing = &walking->probing;
    struct model_state model_state =
        replicas_focus(probing->replicas, &probing->all, 0, probing->before.states.rows);
    int embedding = model_state.forward.decoder->embedding;
    model_state_embed(&model_state, arenas);
    begin_errors(walking, EMBEDDING_REPLICA);
    struct trial trial =
        probing_trial(probing, &arenas, (struct trial){.module = embedding, .share = 1});
    model_state.forward.source = weights_with_injected_error(&trial.injected_errors[NOISE_ROUNDED]);
    if (!worker_ready(arenas.worker))
        return;
    forward_embed(&model_state.forward, probing->replicas->samples.ids, probing->disturbed);
    float *energies = probing->probe->divergences[embedding];
    energies[NOISE_ROUNDED] = energies[NOISE_SWEPT] =
        (float)probing_take_error(probing, ROUTE_OUTER);
    give_errors(walking, ROUTE_OUTER, EMBEDDING_REPLICA, REPLICA_ENERGY);
}

static void cross_half(struct walking *walking, struct arenas arenas, int half)
{
    struct probing *probing = &walking->probing;
    struct replicas *replicas = probing->replicas;
    const struct quench_model *model = probing->pipeline->setup.model;
    const struct decoder_layer *layer = &model->decoder->layers[half / 2];
    int band = replicas_band(replicas, half / 2);
    copy_states(&probing->before.states, 0, &probing->all.states, probing->before.states.rows,
                replicas->tokens);
    struct model_state live = replicas_focus(
        replicas, &probing->all, 0, replicas_first_token(replicas, walking->live_replicas));
    model_state_advance(&live, arenas, half);
    begin_errors(walking, replicas_index(band, half, ROUTE_COUNT - 1));

    if (half % 2 && layer->router != NONE)
        probing_examine_experts(probing, arenas, layer);
    else
        probing_examine(probing, arenas,
                        &(struct examined){half % 2 ? branch_of_mlp(model, layer, &layer->dense)
                                                    : branch_of_attention(model, layer),
                                           .share = 1});
    for (int route = 0; route < ROUTE_COUNT; route++)
        give_errors(walking, route, replicas_index(band, half, route),
                    REPLICA_ENERGY / (replicas->edges[band + 1] - replicas->edges[band]));
}

static double replica_gain(const struct walking *walking, int replica)
{
    return walking->given[replica] > 0 ? walking->divergences[replica] / walking->given[replica]
                                       : 0;
}

static double band_middle(const struct replicas *replicas, int band)
{
    return (replicas->edges[band] + replicas->edges[band + 1] - 1) / 2.0;
}

/* Divergence for each unit of energy: geometric between the middles of the two nearest bands. */
static double gain_of(const struct walking *walking, const struct quench_module *module)
{
    const struct replicas *replicas = walking->probing.replicas;
    int half = module->block != QUENCH_BLOCK_ATTENTION,
        band = replicas_band(replicas, module->layer);
    enum route route = module->role == QUENCH_ROLE_O || module->role == QUENCH_ROLE_DOWN
                           ? ROUTE_OUTER
                           : ROUTE_INNER;
    double own = replica_gain(walking, replicas_index(band, half, route));
    double away = module->layer - band_middle(replicas, band);
    if (away == 0)
        return own;
    int next = away > 0 ? band + 1 : band - 1; /* the outer bands have one layer each */
    double other = replica_gain(walking, replicas_index(next, half, route));
    double part = away / (band_middle(replicas, next) - band_middle(replicas, band));
    return own > 0 && other > 0 ? own * pow(other / own, part) : own;
}

static void apply_gains(const struct walking *walking)
{
    const struct quench_model *model = walking->probing.pipeline->setup.model;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        double gain = i == model->decoder->embedding ? replica_gain(walking, EMBEDDING_REPLICA)
                      : module->layer != NONE && !module->extra ? gain_of(walking, module)
                                                                : 1;
        for (int noise = 0; noise < NOISE_COUNT; noise++)
            walking->probing.probe->divergences[i][noise] *= (float)gain;
    }
}

static void probing_open(struct probing *probing, struct arenas *arenas)
{
    struct pipeline *pipeline = probing->pipeline;
    struct replicas *replicas = probing->replicas;
    struct weight_source source = pipeline->setup.model->weights;
    probing->all = model_state_open(pipeline, arenas, source);
    replicas_focus(replicas, &probing->all, 0, replicas_first_token(replicas, 0));
    probing->before = model_state_open(pipeline, arenas, source);
    struct matrix *matrices[] = {&probing->clean, &probing->disturbed,
                                 &probing->errors[ROUTE_INNER], &probing->errors[ROUTE_OUTER]};
    for (int i = 0; i < COUNT_OF(matrices); i++)
        *matrices[i] = arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, ELEMENT_F32, replicas->tokens,
                                     probing->all.states.held.columns);
    probing->row_words = arenas_words(arenas, replicas->tokens);
    probing->inverse_norms = ARENAS_HOST(arenas, float, replicas->tokens);
}

static void walk(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    struct probe_order *order = context;
    struct walking walking = {
        .probing = {.pipeline = pipeline, .replicas = &order->replicas, .probe = order->probe}};
    int halves = 2 * pipeline->setup.model->decoder->layer_count;
    probing_open(&walking.probing, &arenas);
    embed(&walking, arenas);
    for (int half = 0; half < halves && arenas.worker->status == QUENCH_OK; half++)
        cross_half(&walking, arenas, half);
    probing_score(&walking.probing, arenas, walking.divergences);
    if (worker_ready(arenas.worker))
        apply_gains(&walking);
}

struct task probe_task(struct probe_order *order)
{
    return (struct task){walk, order};
}
