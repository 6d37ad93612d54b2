/* Chooses each token's experts. It works in f32, since a near tie decides which expert runs. */
#ifndef QUENCH_FORWARD_ROUTER_H
#define QUENCH_FORWARD_ROUTER_H

#include "engine/forward/forward.h"

struct choice {
    int32_t expert;
    float gate; /* multiplies the expert's output */
};

struct router {
    struct linear scorer, shared_gate;
    struct matrix logits;
    /* On the host: */
    float *host_logits;
    float *correction; /* [experts]; zeros if the model has none */
    float *ranks;      /* [experts], then [groups] */
};

struct router router_open(struct forward *forward, struct arenas *arenas,
                          const struct decoder_layer *layer);
/*
 * in: f32 [T, hidden]; choices: [T, active experts]; shared_gates: [T], 1 if the shared expert has
 * no gate. Returns the first token whose logits are not finite, or -1.
 */
int64_t router_apply(const struct router *router, struct matrix in, struct choice *choices,
                     float *shared_gates);

#endif
