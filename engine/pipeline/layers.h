/* The layer loop. */
#ifndef QUENCH_PIPELINE_LAYERS_H
#define QUENCH_PIPELINE_LAYERS_H

#include "engine/pipeline/stages.h"

/* Takes all tokens through the decoder's sublayer of that number. `hooks` is optional. */
void layers_run_sublayer(struct model_state *model, struct arenas arenas, int index,
                         const struct layer_hooks *hooks);
/* From the token ids to the end of the last layer. */
void layers_run(struct model_state *model, struct arenas arenas);

/* The logits, a batch of tokens by a tile of the vocabulary, so that none need be stored. */
struct head {
    struct pass pass;
    struct stage stage;
    struct op_runner runner;
    struct linear projection;
    struct matrix logits;
};

void head_open(struct head *head, struct model_state *model, struct arenas *arenas);
/* input: bf16 [the batch's tokens, stage.width], filled in for head_logits */
void head_load_input(struct head *head, const struct batch *batch, struct matrix input);
/* f32 [tokens, up to WEIGHT_TILE_ROWS ids], before the decoder's scale and cap. */
struct matrix head_logits(const struct head *head, struct matrix input, int64_t first_id);

#endif
