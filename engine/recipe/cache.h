/* The KV cache that a server keeps for one sequence, at 16 bits a value or in FP8. */
#ifndef QUENCH_RECIPE_CACHE_H
#define QUENCH_RECIPE_CACHE_H

#include "engine/formats/scheme.h"

/* Both give 0 if the config does not say. */
int64_t cache_bytes(const struct qconfig *qconfig, int64_t context);
/* Tensor parallelism divides the heads, and no further: a latent is whole on every card. */
int64_t cache_bytes_on_card(const struct qconfig *qconfig, int64_t context, int64_t cards);
int64_t cache_longest_context(const struct quench_model *model);

#endif
