/*
 * An expert's error is nearly the same share of its output as any other's in the layer, whereas
 * their outputs differ a hundredfold. So every output is measured, but only a few experts' errors.
 */
#include <assert.h>

#include "engine/probe/probing.h"

enum { SAMPLED_EXPERTS = 3, MOST_EXPERT_MODULES = 4 };
/* Other text uses other experts, so each one's output is shrunk this far toward their mean. */
static const double MEAN_SHARE = 0.1;

struct moe_probe {
    struct probing *probing;
    struct moe moe;
    struct hessian prior;
    struct expert_tokens own, others;
    double *squares; /* of each routed expert's output */
};

/* The clean replica is held out. */
static void add_to_prior(void *context, const struct batch *batch, struct matrix in)
{
    struct moe_probe *self = context;
    int64_t held_out = max64(self->probing->replicas->tokens - batch->first, 0);
    if (held_out < in.rows)
        hessian_add(&self->prior, matrix_rows(in, held_out, in.rows - held_out));
}

/* Leaves the expert's output in `clean`. `expert` is NONE for the shared one. */
static struct probe_target run_expert(struct moe_probe *self, struct arenas arenas, int expert)
{
    struct probing *probing = self->probing;
    struct probe_target target = {sublayer_expert(&self->moe.pass.sublayer, expert), 1,
                                  &self->others, &self->own, &self->prior};
    probing->pipeline->position.expert = expert;
    moe_select(&self->moe, expert, 0, probing->replicas->tokens, &self->own);
    probing_run(probing, arenas, &target, probing->pipeline->setup.model->weights, probing->clean);
    return target;
}

static void measure_expert(struct moe_probe *self, struct arenas arenas, int expert, double share)
{
    const struct replicas *replicas = self->probing->replicas;
    struct probe_target target = run_expert(self, arenas, expert);
    target.share = share;
    moe_select(&self->moe, expert, replicas->tokens, replicas->tokens + replicas->other_tokens,
               &self->others);
    probing_measure(self->probing, arenas, &target);
}

/* How many of the evenly spaced marks on the experts' summed squares lie below `reached`. */
static int marks_below(double reached, double total)
{
    return total > 0 ? (int)(reached / total * SAMPLED_EXPERTS + 0.5) : 0;
}

/*
 * Experts are drawn in proportion to their squared output, so the plain mean of their shares is
 * right.
 */
static void measure_routed(struct moe_probe *self, struct arenas arenas)
{
    struct probing *probing = self->probing;
    const struct sublayer *sublayer = &self->moe.pass.sublayer;
    float(*divergences)[NOISE_COUNT] = probing->probe->divergences + sublayer->first_expert_module;
    int count = self->moe.routing->expert_count, each = sublayer->modules_in_expert;
    double total = 0, reached = 0, shares[MOST_EXPERT_MODULES][NOISE_COUNT] = {0};
    assert(each <= MOST_EXPERT_MODULES);
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        run_expert(self, arenas, i);
        total += self->squares[i] = probing_relative_square(probing, probing->clean);
    }
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        int before = marks_below(reached, total);
        reached += self->squares[i];
        double weight = (double)(marks_below(reached, total) - before) / SAMPLED_EXPERTS;
        if (weight <= 0)
            continue;
        measure_expert(self, arenas, i, weight);
        for (int k = 0; k < each; k++)
            for (int noise = 0; noise < NOISE_COUNT; noise++)
                shares[k][noise] += weight * divergences[i * each + k][noise] / self->squares[i];
    }
    for (int i = 0; i < count && worker_ready(arenas.worker); i++) {
        double square = (1 - MEAN_SHARE) * self->squares[i] + MEAN_SHARE * total / count;
        for (int k = 0; k < each; k++)
            for (int noise = 0; noise < NOISE_COUNT; noise++)
                divergences[i * each + k][noise] = (float)(square * shares[k][noise]);
    }
}

static void count_routed(struct moe_probe *self, struct arenas arenas)
{
    struct pipeline *pipeline = self->probing->pipeline;
    pipeline->repeats = self->moe.routing->expert_count;
    run_expert(self, arenas, 0);
    pipeline->repeats = SAMPLED_EXPERTS;
    measure_expert(self, arenas, 0, 0);
    pipeline->repeats = 1;
}

static struct expert_tokens tokens_open(struct arenas *arenas, const struct moe *moe, int64_t most)
{
    struct expert_tokens tokens = {&moe->all, .rows = ARENAS_HOST(arenas, int32_t, most)};
    tokens.gates = ARENAS_HOST(arenas, float, most);
    return tokens;
}

void probing_measure_experts(struct probing *probing, struct arenas arenas)
{
    struct pipeline *pipeline = probing->pipeline;
    struct replicas *replicas = probing->replicas;
    struct model_state model =
        replicas_select(replicas, &probing->before, 0, replicas_first_token(replicas, 0));
    struct pass pass = {&model, .sublayer = model.decoder->sublayers[probing->sublayer]};
    struct moe_probe self = {probing, .moe = moe_open(&pass, &arenas, (struct moe_use){0})};
    int64_t width = self.moe.op->width;
    self.prior = hessian_open(&arenas, width);
    self.own = tokens_open(&arenas, &self.moe, replicas->tokens);
    self.others = tokens_open(&arenas, &self.moe, replicas->other_tokens);
    self.squares = ARENAS_HOST(&arenas, double, self.moe.routing->expert_count);
    pipeline->worker.cost.flops_per_token += (double)(width * width);
    moe_route(&self.moe, arenas, (struct input_observer){add_to_prior, &self});
    hessian_read(&self.prior);
    if (pipeline_counting(pipeline))
        count_routed(&self, arenas);
    else
        measure_routed(&self, arenas);
    if (pass.sublayer.shared)
        measure_expert(&self, arenas, NONE, 1);
    pipeline->position.expert = NONE;
}
