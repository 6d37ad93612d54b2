/* From a layer's normed input to the input of its output projection. */
#ifndef QUENCH_FORWARD_ATTENTION_H
#define QUENCH_FORWARD_ATTENTION_H

#include "engine/forward/forward.h"

/* A projection down to a latent, and the norm of its first norm.width channels. */
struct latent {
    struct linear projection;
    struct norm norm;
    struct matrix projected; /* f32 */
};

struct latent latent_open(struct forward *forward, struct arenas *arenas, int module, int norm);
/* out: bf16 [T, norm.width] */
void latent_apply(const struct latent *latent, struct matrix in, struct matrix out);

struct attention_heads {
    struct forward *forward;
    const struct attention *layout;
    struct linear q, k, v, qkv;
    struct norm q_norm, k_norm;
    struct matrix heads; /* f32 [T, all q, all k, all v] */

    struct latent q_latent, kv_latent;
    struct linear kv_b;
    struct matrix normed_latent; /* bf16, wide enough for either */
    struct matrix expanded;      /* f32: for each head, its unrotated key, then its value */

    struct matrix rope_table;
    struct buffer positions, starts;
};

struct attention_heads attention_open(struct forward *forward, struct arenas *arenas,
                                      const struct attention *layout);
/* in: bf16 [T, hidden]; out: bf16 [T, heads * value_size] */
void attention_apply(const struct attention_heads *attention, struct matrix in, struct block block,
                     struct matrix out);

#endif
