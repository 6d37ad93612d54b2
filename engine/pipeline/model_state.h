/* A track is one model's weights and its hidden states, on their way through the layers. */
#ifndef QUENCH_PIPELINE_MODEL_STATE_H
#define QUENCH_PIPELINE_MODEL_STATE_H

#include "engine/pipeline/activations.h"

struct conversion;
struct similarity;

struct model_state {
    struct pipeline *pipeline;
    struct forward forward;
    struct activations states;     /* f32 [tokens, hidden] */
    struct conversion *conversion; /* if set, its modules are quantized as the track meets them */
    struct model_state *reference; /* the original model's, which goes along; optional */
    const struct similarity *similarity; /* with a conversion: it goes into snapshots */
};

struct model_state model_state_open(struct pipeline *pipeline, struct arenas *arenas,
                                    struct weight_source source);
/* Sets the states to the samples' embeddings. */
void model_state_embed(struct model_state *model_state, struct arenas arenas);

/* Half 2n is layer n's attention, and half 2n + 1 its feed-forward block. */
void model_state_advance(struct model_state *model_state, struct arenas arenas, int half);
/* From the embedding to the end of the last layer. */
void model_state_run(struct model_state *model_state, struct arenas arenas);

#endif
