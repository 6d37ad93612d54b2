/* The last pass of an evaluation: logits, a block of tokens by a tile of the vocabulary. */
#ifndef QUENCH_PIPELINE_HEAD_H
#define QUENCH_PIPELINE_HEAD_H

#include "engine/pipeline/model_state.h"

/* The weights are always streamed: held whole they could be larger than any layer. */
struct head {
    struct model_state *model_state;
    struct norm norm;
    struct linear projection;
    struct matrix normed, logits;
};

struct head head_open(struct model_state *model_state, struct arenas *arenas);
void head_load_block(struct head *head, struct block block);
/* f32 [the block's tokens, up to WEIGHT_TILE_ROWS ids], before the decoder's scale and cap. */
struct matrix head_logits(const struct head *head, int64_t first_id);

#endif
