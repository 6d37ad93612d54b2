/*
 * An expert's error is nearly the same share of its output as any other's in the layer, whereas
 * their outputs differ a hundredfold. So every output is measured, but only a few experts' errors.
 */
#include <stddef.h>

#include "engine/eval/probing.h"
#include "engine/forward/router.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

enum { SAMPLED_EXPERTS = 3, EXPERT_ROLES = 4 };
/* Other text wakes other experts, so this much of each one's energy is the layer's mean. */
static const double SHARED_ENERGY = 0.1;

struct mixture {
    struct probing *probing;
    const struct decoder_layer *layer;
    const struct routing *routing;
    struct activations normed;
    struct choice *choices; /* [tokens, active experts] */
    float *shared_gates;
    struct hessian prior;
    struct selection own, others;
    double *energies; /* of each routed expert's output */
};

static void route_block(struct mixture *mixture, const struct router *router, struct matrix in,
                        int64_t first)
{
    struct pipeline *pipeline = mixture->probing->pipeline;
    struct matrix normed = activations_window(&mixture->normed, first, in.rows);
    DEVICE_RUN(pipeline->worker.device, convert, .out = normed, .in = in, .scale = 1);
    int64_t bad_row =
        router_apply(router, in, mixture->choices + first * mixture->routing->active_count,
                     mixture->shared_gates + first);
    if (bad_row >= 0)
        trace_nan(pipeline, mixture->layer->router, first + bad_row);
    int64_t held_out = max64(mixture->probing->replicas->tokens - first, 0);
    if (held_out < in.rows)
        hessian_add(&mixture->prior, matrix_rows(normed, held_out, in.rows - held_out));
    activations_store(&mixture->normed, first, in.rows);
}

static void route(struct mixture *mixture, struct arenas arenas, struct model_state *model_state)
{
    struct forward *forward = &model_state->forward;
    struct norm norm = norm_open(forward, &arenas, mixture->layer->mlp_norm);
    struct matrix exact = forward_buffer(forward, &arenas, ELEMENT_F32, norm.width);
    struct router router = router_open(forward, &arenas, mixture->layer);
    forward->token_cost.flops_per_token += (double)(norm.width * norm.width);
    phase_begin(model_state->pipeline, &arenas, "routing",
                phase_forward_cost(forward, model_state->states.rows));
    for (struct block block = {0}; pipeline_next_block(model_state->pipeline, &block);) {
        struct matrix in = matrix_rows(exact, 0, block_tokens(block));
        norm_apply(&norm, activations_load(&model_state->states, block.starts[0], in.rows), in);
        route_block(mixture, &router, in, block.starts[0]);
    }
}

static float gate_of(const struct mixture *mixture, int64_t token, int expert)
{
    const struct choice *choices = mixture->choices + token * mixture->routing->active_count;
    for (int i = 0; expert != NONE && i < mixture->routing->active_count; i++)
        if (choices[i].expert == expert)
            return choices[i].gate;
    return expert == NONE ? mixture->shared_gates[token] : 0;
}

/* `expert` is NONE for the shared one. */
static void select_among(const struct mixture *mixture, int expert, int64_t first, int64_t count,
                         struct selection *selection)
{
    const struct routing *routing = mixture->routing;
    selection->routed = expert != NONE;
    selection->prior = selection->routed ? &mixture->prior : NULL;
    selection->count =
        selection->routed ? count * routing->active_count / routing->expert_count : count;
    if (!worker_ready(mixture->normed.worker))
        return;
    double squares = 0, fourths = 0;
    selection->count = 0;
    for (int64_t token = first; token < first + count; token++) {
        double gate = gate_of(mixture, token, expert);
        selection->tokens[selection->count] = (int32_t)token;
        selection->gates[selection->count] = (float)gate;
        selection->count += gate != 0;
        squares += gate * gate;
        fourths += gate * gate * gate * gate;
    }
    selection->effective_tokens = fourths > 0 ? squares * squares / fourths : 0;
}

/* Leaves the expert's output in `clean`. */
static struct examined cross_expert(struct mixture *mixture, struct arenas arenas, int expert)
{
    struct probing *probing = mixture->probing;
    const struct quench_model *model = probing->pipeline->setup.model;
    const struct decoder_layer *layer = mixture->layer;
    struct examined examined = {
        branch_of_mlp(model, layer, expert == NONE ? &layer->dense : &layer->experts[expert]),
        &mixture->others, &mixture->own, 1};
    probing->pipeline->position.expert = expert;
    select_among(mixture, expert, 0, probing->replicas->tokens, &mixture->own);
    probing_cross(probing, arenas, &examined, model->weights, probing->clean);
    return examined;
}

static void examine_expert(struct mixture *mixture, struct arenas arenas, int expert, double share)
{
    const struct replicas *replicas = mixture->probing->replicas;
    struct examined examined = cross_expert(mixture, arenas, expert);
    examined.share = share;
    select_among(mixture, expert, replicas->tokens, replicas->other_tokens, &mixture->others);
    probing_examine(mixture->probing, arenas, &examined);
}

static int module_in_role(const struct feed_forward *expert, int role)
{
    return (const int[EXPERT_ROLES]){expert->gate, expert->up, expert->gate_up, expert->down}[role];
}

/* How many of the evenly spaced marks on the experts' summed energies lie below `reached`. */
static int marks_below(double reached, double total)
{
    return total > 0 ? (int)(reached / total * SAMPLED_EXPERTS + 0.5) : 0;
}

/* Experts are drawn in proportion to their energy, so the plain mean of their shares is right. */
static void examine_routed(struct mixture *mixture, struct arenas arenas)
{
    struct probing *probing = mixture->probing;
    float(*divergences)[NOISE_COUNT] = probing->probe->divergences;
    const struct feed_forward *experts = mixture->layer->experts;
    int count = mixture->routing->expert_count;
    double total = 0, reached = 0, shares[EXPERT_ROLES][NOISE_COUNT] = {0};
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        cross_expert(mixture, arenas, i);
        total += mixture->energies[i] = probing_energy(probing, probing->clean);
    }
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        int before = marks_below(reached, total);
        reached += mixture->energies[i];
        double weight = (double)(marks_below(reached, total) - before) / SAMPLED_EXPERTS;
        if (weight <= 0)
            continue;
        examine_expert(mixture, arenas, i, weight);
        for (int role = 0; role < EXPERT_ROLES; role++)
            for (int noise = 0, module = module_in_role(&experts[i], role);
                 module != NONE && noise < NOISE_COUNT; noise++)
                shares[role][noise] += weight * divergences[module][noise] / mixture->energies[i];
    }
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        double energy = (1 - SHARED_ENERGY) * mixture->energies[i] + SHARED_ENERGY * total / count;
        for (int role = 0; role < EXPERT_ROLES; role++)
            for (int noise = 0, module = module_in_role(&experts[i], role);
                 module != NONE && noise < NOISE_COUNT; noise++)
                divergences[module][noise] = (float)(energy * shares[role][noise]);
    }
}

static void count_routed(struct mixture *mixture, struct arenas arenas)
{
    struct pipeline *pipeline = mixture->probing->pipeline;
    pipeline->repeats = mixture->routing->expert_count;
    cross_expert(mixture, arenas, 0);
    pipeline->repeats = SAMPLED_EXPERTS;
    examine_expert(mixture, arenas, 0, 0);
    pipeline->repeats = 1;
}

static struct selection selection_open(struct arenas *arenas, const struct activations *normed,
                                       int64_t tokens)
{
    return (struct selection){.normed = normed,
                              .tokens = ARENAS_HOST(arenas, int32_t, tokens),
                              .gates = ARENAS_HOST(arenas, float, tokens)};
}

void probing_examine_experts(struct probing *probing, struct arenas arenas,
                             const struct decoder_layer *layer)
{
    struct pipeline *pipeline = probing->pipeline;
    struct replicas *replicas = probing->replicas;
    int64_t tokens = probing->before.states.rows, width = probing->clean.columns;
    struct model_state model_state = replicas_focus(replicas, &probing->before, 0, tokens);
    struct mixture mixture = {probing, layer, .routing = &model_state.forward.decoder->routing};
    mixture.normed = activations_open(pipeline, &arenas, ELEMENT_BF16, width,
                                      pipeline->setup.strategy.spill_states);
    mixture.choices = ARENAS_HOST(&arenas, struct choice, mixture.routing->active_count * tokens);
    mixture.shared_gates = ARENAS_HOST(&arenas, float, tokens);
    mixture.prior = hessian_open(&arenas, width, pipeline->capacity);
    mixture.own = selection_open(&arenas, &mixture.normed, replicas->tokens);
    mixture.others = selection_open(&arenas, &mixture.normed, replicas->other_tokens);
    mixture.energies = ARENAS_HOST(&arenas, double, mixture.routing->expert_count);
    route(&mixture, arenas, &model_state);
    if (pipeline_counting(pipeline))
        count_routed(&mixture, arenas);
    else
        examine_routed(&mixture, arenas);
    if (layer->dense.down != NONE)
        examine_expert(&mixture, arenas, NONE, 1);
    pipeline->position.expert = NONE;
}
