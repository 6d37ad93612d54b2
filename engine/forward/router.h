/* Chooses each token's experts, on the host and in f32, since a near tie decides which one runs. */
#ifndef QUENCH_FORWARD_ROUTER_H
#define QUENCH_FORWARD_ROUTER_H

#include "engine/forward/forward.h"

struct expert_choice {
    int32_t expert;
    float gate; /* multiplies the expert's output */
};

struct router {
    const struct routing *routing;
    struct worker *worker;
    float *scores;               /* [a batch's tokens, experts] */
    float *correction, *factors; /* [experts]: added for choosing, and multiplying the gates */
    float *routes; /* [vocabulary, active experts], where the token chooses them; or NULL */
    float *ranks;  /* [experts], then [groups] */
};

/* `op` is OP_EXPERTS. By its role, its weight is the correction, the factors or the routes. */
struct router router_open(const struct forward *forward, struct arenas *arenas,
                          const struct op *op);
/*
 * logits: f32 [T, experts]; shared_logits: f32 [T, 1], optional; choices: [T, active experts];
 * shared_gates: [T], 1 without logits. Returns the first token whose logits are not finite, or -1.
 */
int64_t router_apply(const struct router *router, const int32_t *ids, struct matrix logits,
                     struct matrix shared_logits, struct expert_choice *choices,
                     float *shared_gates);

#endif
