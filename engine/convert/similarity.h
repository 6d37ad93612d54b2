/*
 * How much each layer changes the residual stream: the mean cosine between a token's state before
 * and after it. A fixed sample of tokens stands for all, so no second copy of the states is needed.
 */
#ifndef QUENCH_CONVERT_SIMILARITY_H
#define QUENCH_CONVERT_SIMILARITY_H

#include "engine/pipeline/peak.h"
#include "engine/pipeline/snapshot.h"

struct similarity {
    struct pipeline *pipeline;
    const struct activations *states;
    int64_t all_sampled,
        first_sampled;         /* by the team, and how many of those come before `sampled` */
    struct token_list sampled; /* this worker's */
    struct matrix kept; /* bf16: all sampled tokens before the layer, then after its attention */
    struct peak peak;   /* of the layer so far */
};

struct similarity similarity_open(struct pipeline *pipeline, struct arenas *arenas,
                                  const struct activations *states);
void similarity_add_to_snapshot(const struct similarity *similarity, struct snapshot *snapshot);
/* Call once the states hold the embeddings, */
void similarity_start(const struct similarity *similarity);
/* then after each sublayer of a layer, and at its end. */
void similarity_after_sublayer(const struct similarity *similarity, enum quench_block block);
struct quench_similarity similarity_after_layer(const struct similarity *similarity,
                                                struct arenas arenas, int layer);

#endif
