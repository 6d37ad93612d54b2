/* One model's weights, and all that passes between its sublayers for each token. */
#ifndef QUENCH_PIPELINE_MODEL_STATE_H
#define QUENCH_PIPELINE_MODEL_STATE_H

#include "engine/pipeline/peak.h"
#include "engine/pipeline/snapshot.h"

struct model_state {
    struct pipeline *pipeline;
    const struct decoder *decoder;
    struct forward forward;
    struct activations states[DECODER_MAX_STATES]; /* as the decoder lists them */
    const struct peak *peak;                       /* optional: raised by what joins the states */
    /*
     * With forward.held: the weights before they are quantized. Unless another model runs on them,
     * they lie where their quantized values will.
     */
    struct held_weights *originals;
    bool originals_stay;
    int64_t rotation_block; /* optional: its statistics are of inputs that are rotated so */
};

struct model_state model_state_open(struct pipeline *pipeline, struct arenas *arenas,
                                    struct weight_source source);
/* The same model over `count` of its tokens. */
struct model_state model_state_part(const struct model_state *model, int64_t first, int64_t count);
void model_state_add_to_snapshot(const struct model_state *model, struct snapshot *snapshot);

#endif
