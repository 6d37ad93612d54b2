/* Chooses each token's experts on the device, and brings the choices to the host. */
#ifndef QUENCH_FORWARD_ROUTER_H
#define QUENCH_FORWARD_ROUTER_H

#include "engine/forward/forward.h"

struct router {
    struct worker *worker;
    struct route_op op; /* without its logits */
    float *routes;      /* [vocabulary, active experts], where the token chooses them; or NULL */
};

/* `op` is OP_EXPERTS. By its role, its weight is the correction, the factors or the routes. */
struct router router_open(const struct forward *forward, struct arenas *arenas,
                          const struct op *op);
/* As route_op. `choices` and `shared_gates`, on the host, are complete after worker_finish. */
void router_apply(const struct router *router, const int32_t *ids, struct matrix logits,
                  struct matrix shared_logits, struct expert_choice *choices, float *shared_gates);

#endif
