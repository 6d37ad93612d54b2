#include "engine/forward/router.h"

/* No expert may come twice, since its rows are added to the state at once. */
static void check_routes(const struct router *router, const struct tensor *tensor)
{
    int active = router->op.routing.active_count;
    for (int64_t i = 0; i < tensor_elements(tensor) && worker_ready(router->worker); i++) {
        bool sound =
            router->routes[i] >= 0 && router->routes[i] < (float)router->op.routing.expert_count;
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
    const struct routing *routing = &forward->source.model->decoder->routing;
    const struct weight *weight = op->weights;
    int64_t experts = routing->expert_count, tokens = forward->capacity;
    bool hashed = weight->name && weight->role == ROLE_HASH_ROUTES;
    bool corrected = weight->name && weight->role == ROLE_ROUTER_BIAS;
    bool scaled = weight->name && !hashed && !corrected;
    struct router router = {worker, .op = {*routing, .given = hashed}};
    router.op.correction =
        forward_vector(forward, arenas, corrected ? weight->index : NONE, experts, 0);
    router.op.factors =
        forward_vector(forward, arenas, scaled ? weight->index : NONE, experts, scaled ? 0 : 1);
    router.op.spare = arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, tokens,
                                    experts + routing->group_count);
    router.op.choices = arenas_words(arenas, 2 * tokens * routing->active_count);
    router.op.shared_gates = arenas_words(arenas, tokens);
    router.routes = hashed ? ARENAS_HOST(arenas, float, weight->rows * weight->taps) : NULL;
    if (hashed && worker_ready(worker)) {
        worker->status =
            weights_read_tensor(&forward->source, weight->index, router.routes, worker->error);
        check_routes(&router, &forward->source.model->checkpoint.tensors[weight->index]);
    }
    return router;
}

void router_apply(const struct router *router, const int32_t *ids, struct matrix logits,
                  struct matrix shared_logits, struct expert_choice *choices, float *shared_gates)
{
    struct device *device = router->worker->device;
    struct route_op op = router->op;
    int64_t active = op.routing.active_count, count = logits.rows * active;
    int64_t bytes = count * (int64_t)sizeof *choices;
    op.logits = logits;
    op.shared_logits = shared_logits;
    for (int64_t i = 0; op.given && i < count; i++)
        choices[i] = (struct expert_choice){
            .expert = (int32_t)router->routes[ids[i / active] * active + i % active]};
    if (op.given)
        device->upload(device, op.choices, choices, bytes);
    device->route(device, &op);
    worker_fetch(router->worker, choices, op.choices, bytes);
    worker_fetch(router->worker, shared_gates, op.shared_gates,
                 logits.rows * (int64_t)sizeof *shared_gates);
}
