/*
 * An expert's error is nearly the same share of its output as any other's in the layer, whereas
 * their outputs differ a hundredfold. So every output is measured, but only a few experts' errors.
 */
#include <assert.h>

#include "engine/probe/probing.h"

enum { SAMPLED_EXPERTS = 3, MOST_EXPERT_MODULES = 4 };
/* Other text wakes other experts, so this much of each one's energy is the layer's mean. */
static const double SHARED_ENERGY = 0.1;

struct mixture {
    struct probing *probing;
    struct moe moe;
    struct hessian prior;
    struct expert_tokens own, others;
    double *energies; /* of each routed expert's output */
};

/* The clean replica is held out. */
static void add_to_prior(void *context, const struct batch *batch, struct matrix in)
{
    struct mixture *mixture = context;
    int64_t held_out = max64(mixture->probing->replicas->tokens - batch->first, 0);
    if (held_out < in.rows)
        hessian_add(&mixture->prior, matrix_rows(in, held_out, in.rows - held_out));
}

/* Leaves the expert's output in `clean`. `expert` is NONE for the shared one. */
static struct examined run_expert(struct mixture *mixture, struct arenas arenas, int expert)
{
    struct probing *probing = mixture->probing;
    struct examined examined = {sublayer_expert(&mixture->moe.pass.sublayer, expert), 1,
                                &mixture->others, &mixture->own, &mixture->prior};
    probing->pipeline->position.expert = expert;
    moe_select(&mixture->moe, expert, 0, probing->replicas->tokens, &mixture->own);
    probing_run(probing, arenas, &examined, probing->pipeline->setup.model->weights,
                probing->clean);
    return examined;
}

static void examine_expert(struct mixture *mixture, struct arenas arenas, int expert, double share)
{
    const struct replicas *replicas = mixture->probing->replicas;
    struct examined examined = run_expert(mixture, arenas, expert);
    examined.share = share;
    moe_select(&mixture->moe, expert, replicas->tokens, replicas->tokens + replicas->other_tokens,
               &mixture->others);
    probing_examine(mixture->probing, arenas, &examined);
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
    const struct sublayer *sublayer = &mixture->moe.pass.sublayer;
    float(*divergences)[NOISE_COUNT] = probing->probe->divergences + sublayer->first_expert_module;
    int count = mixture->moe.routing->expert_count, each = sublayer->modules_in_expert;
    double total = 0, reached = 0, shares[MOST_EXPERT_MODULES][NOISE_COUNT] = {0};
    assert(each <= MOST_EXPERT_MODULES);
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        run_expert(mixture, arenas, i);
        total += mixture->energies[i] = probing_energy(probing, probing->clean);
    }
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        int before = marks_below(reached, total);
        reached += mixture->energies[i];
        double weight = (double)(marks_below(reached, total) - before) / SAMPLED_EXPERTS;
        if (weight <= 0)
            continue;
        examine_expert(mixture, arenas, i, weight);
        for (int k = 0; k < each; k++)
            for (int noise = 0; noise < NOISE_COUNT; noise++)
                shares[k][noise] +=
                    weight * divergences[i * each + k][noise] / mixture->energies[i];
    }
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        double energy = (1 - SHARED_ENERGY) * mixture->energies[i] + SHARED_ENERGY * total / count;
        for (int k = 0; k < each; k++)
            for (int noise = 0; noise < NOISE_COUNT; noise++)
                divergences[i * each + k][noise] = (float)(energy * shares[k][noise]);
    }
}

static void count_routed(struct mixture *mixture, struct arenas arenas)
{
    struct pipeline *pipeline = mixture->probing->pipeline;
    pipeline->repeats = mixture->moe.routing->expert_count;
    run_expert(mixture, arenas, 0);
    pipeline->repeats = SAMPLED_EXPERTS;
    examine_expert(mixture, arenas, 0, 0);
    pipeline->repeats = 1;
}

static struct expert_tokens tokens_open(struct arenas *arenas, const struct moe *moe, int64_t most)
{
    struct expert_tokens tokens = {&moe->all, .rows = ARENAS_HOST(arenas, int32_t, most)};
    tokens.gates = ARENAS_HOST(arenas, float, most);
    return tokens;
}

void probing_examine_experts(struct probing *probing, struct arenas arenas)
{
    struct pipeline *pipeline = probing->pipeline;
    struct replicas *replicas = probing->replicas;
    struct model_state model =
        replicas_focus(replicas, &probing->before, 0, replicas_first_token(replicas, 0));
    struct pass pass = {&model, .sublayer = model.decoder->sublayers[probing->sublayer]};
    struct mixture mixture = {probing, .moe = moe_open(&pass, &arenas, false)};
    int64_t width = mixture.moe.op->width;
    mixture.prior = hessian_open(&arenas, width, pipeline->capacity);
    mixture.own = tokens_open(&arenas, &mixture.moe, replicas->tokens);
    mixture.others = tokens_open(&arenas, &mixture.moe, replicas->other_tokens);
    mixture.energies = ARENAS_HOST(&arenas, double, mixture.moe.routing->expert_count);
    pipeline->worker.cost.flops_per_token += (double)(width * width);
    moe_route(&mixture.moe, arenas, (struct input_observer){add_to_prior, &mixture});
    if (pipeline_counting(pipeline))
        count_routed(&mixture, arenas);
    else
        examine_routed(&mixture, arenas);
    if (pass.sublayer.shared)
        examine_expert(&mixture, arenas, NONE, 1);
    pipeline->position.expert = NONE;
}
