#include "engine/forward/router.h"

#include <math.h>

/* No expert may come twice, since its rows are added to the state at once. */
static void check_routes(const struct router *router, const struct tensor *tensor)
{
    int active = router->routing->active_count;
    for (int64_t i = 0; i < tensor_elements(tensor) && worker_ready(router->worker); i++) {
        bool sound =
            router->routes[i] >= 0 && router->routes[i] < (float)router->routing->expert_count;
        for (int64_t j = i - i % active; j < i; j++)
            sound &= router->routes[j] != router->routes[i];
        if (!sound)
            WORKER_FAIL(router->worker, QUENCH_BAD_INPUT,
                        "%s gives a token an expert twice, or one that does not exist: the "
                        "checkpoint is damaged, so fetch it again",
                        tensor->name);
    }
}

struct router router_open(const struct forward *forward, struct arenas *arenas, const struct op *op)
{
    struct worker *worker = forward->worker;
    struct router router = {&forward->source.model->decoder->routing, .worker = worker};
    int64_t experts = router.routing->expert_count;
    router.scores = ARENAS_HOST(arenas, float, experts * forward->capacity);
    router.correction = ARENAS_HOST(arenas, float, experts);
    router.factors = ARENAS_HOST(arenas, float, experts);
    router.ranks = ARENAS_HOST(arenas, float, 2 * experts);
    const struct weight *weight = op->weights;
    bool hashed = weight->name && weight->role == ROLE_HASH_ROUTES;
    router.routes = hashed ? ARENAS_HOST(arenas, float, weight->rows * weight->taps) : NULL;
    if (!worker_ready(worker))
        return router;
    for (int64_t i = 0; i < experts; i++) {
        router.correction[i] = 0;
        router.factors[i] = 1;
    }
    if (weight->name)
        worker->status = weights_read_tensor(&forward->source, weight->index,
                                             hashed                             ? router.routes
                                             : weight->role == ROLE_ROUTER_BIAS ? router.correction
                                                                                : router.factors,
                                             worker->error);
    if (hashed)
        check_routes(&router, &forward->source.model->checkpoint.tensors[weight->index]);
    return router;
}

static float sigmoid(float value)
{
    return 1 / (1 + expf(-value));
}

/* The first of the largest. */
static int64_t largest_of(const float *values, int64_t count)
{
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        best = values[i] > values[best] ? i : best;
    return best;
}

static void logits_to_scores(const struct routing *routing, float *values)
{
    if (routing->kind != ROUTING_SOFTMAX) {
        for (int i = 0; i < routing->expert_count; i++)
            values[i] = routing->kind == ROUTING_SIGMOID
                            ? sigmoid(values[i])
                            : sqrtf(values[i] > 20 ? values[i] : log1pf(expf(values[i])));
        return;
    }
    float largest = values[largest_of(values, routing->expert_count)], sum = 0;
    for (int i = 0; i < routing->expert_count; i++) {
        values[i] = expf(values[i] - largest);
        sum += values[i];
    }
    for (int i = 0; i < routing->expert_count; i++)
        values[i] /= sum;
}

/* Rates each group by its two best experts, and rules out those of all but the best groups. */
static void drop_groups(const struct routing *routing, float *ranks)
{
    int64_t size = routing->expert_count / routing->group_count;
    float *ratings = ranks + routing->expert_count;
    for (int group = 0; group < routing->group_count; group++) {
        const float *members = ranks + group * size;
        int64_t best = largest_of(members, size);
        float second = size > 1 ? -INFINITY : 0;
        for (int64_t i = 0; i < size; i++)
            second = i == best ? second : fmaxf(second, members[i]);
        ratings[group] = members[best] + second;
    }
    for (int kept = 0; kept < routing->kept_groups; kept++)
        ratings[largest_of(ratings, routing->group_count)] = -INFINITY;
    for (int64_t i = 0; i < routing->group_count * size; i++)
        ranks[i] = ratings[i / size] == -INFINITY ? ranks[i] : -INFINITY;
}

static bool choose(const struct router *router, int64_t id, float *scores,
                   struct expert_choice *choices)
{
    const struct routing *routing = router->routing;
    float *ranks = router->ranks;
    logits_to_scores(routing, scores);
    for (int i = 0; i < routing->expert_count; i++) {
        ranks[i] = scores[i] + router->correction[i];
        if (!isfinite(ranks[i]))
            return false;
    }
    if (routing->kept_groups < routing->group_count)
        drop_groups(routing, ranks);
    float sum = 0;
    for (int i = 0; i < routing->active_count; i++) {
        int64_t expert = router->routes ? (int64_t)router->routes[id * routing->active_count + i]
                                        : largest_of(ranks, routing->expert_count);
        ranks[expert] = -INFINITY;
        choices[i] = (struct expert_choice){(int32_t)expert, scores[expert]};
        sum += scores[expert];
    }
    float factor = routing->scale / (routing->renormalise ? sum + 1e-20F : 1);
    for (int i = 0; i < routing->active_count; i++)
        choices[i].gate *= factor * router->factors[choices[i].expert];
    return true;
}

int64_t router_apply(const struct router *router, const int32_t *ids, struct matrix logits,
                     struct matrix shared_logits, struct expert_choice *choices,
                     float *shared_gates)
{
    const struct routing *routing = router->routing;
    struct device *device = router->worker->device;
    int64_t bytes = logits.rows * (int64_t)sizeof(float);
    device->download(device, router->scores, logits.data, bytes * logits.columns);
    if (shared_logits.rows)
        device->download(device, shared_gates, shared_logits.data, bytes);
    for (int64_t token = 0; token < logits.rows; token++) {
        shared_gates[token] = shared_logits.rows ? sigmoid(shared_gates[token]) : 1;
        if (!choose(router, ids[token], router->scores + token * routing->expert_count,
                    choices + token * routing->active_count))
            return token;
    }
    return -1;
}
