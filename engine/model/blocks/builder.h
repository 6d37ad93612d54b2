/*
 * Builds a sublayer's list of operations. Each function appends one and returns its value. Failures
 * stick to the settings, so a block reads straight through.
 */
#ifndef QUENCH_MODEL_BLOCKS_BUILDER_H
#define QUENCH_MODEL_BLOCKS_BUILDER_H

#include "engine/model/architecture.h"

struct sublayer_builder {
    struct architecture *architecture;
    const struct family *family;
    struct settings *settings;
    struct decoder *decoder;
    struct sublayer sublayer;
    struct op ops[SUBLAYER_MAX_OPS];

    /* These go to the weights that follow: */
    const char *parent;
    enum quench_block block;
    bool bias;
};

void builder_begin(struct sublayer_builder *b, struct architecture *architecture, int layer,
                   enum quench_block block);
/* Appends the sublayer to the decoder. */
void builder_end(struct sublayer_builder *b);
/* Hands it over instead, as one of another sublayer's experts. NULL when memory runs out. */
struct sublayer *builder_end_expert(struct sublayer_builder *b);

/* With a width of 0 it is that of in[0]; with `into`, so is the type. A scale of 0 means 1. */
int op_append(struct sublayer_builder *b, struct op op);

/* The state that *number names, which is first added to the decoder if that is 0. */
int builder_state(struct sublayer_builder *b, int *number, enum element type, int64_t width);
int op_load(struct sublayer_builder *b, int state);
void op_store(struct sublayer_builder *b, int state, int x);
/* f32. With x in bf16 the matrix can be quantized. */
int op_linear(struct sublayer_builder *b, int x, const char *name, enum quench_role role,
              int64_t rows);
/* Over all of x's width, with the family's epsilon and gain. */
int op_norm(struct sublayer_builder *b, int x, const char *name, int role, enum element type);
/* In place, over each run of `width` columns. */
int op_norm_heads(struct sublayer_builder *b, int x, const char *name, int role, int64_t width);
/* The same with a constant gain, into a buffer of its own. */
int op_norm_plain(struct sublayer_builder *b, int x, int64_t width, float gain);
int op_gate(struct sublayer_builder *b, int gate, int x, enum activation activation);
int op_convert(struct sublayer_builder *b, int x, enum element type);
int op_slice(struct sublayer_builder *b, int x, int64_t first, int64_t width);
/* x has `heads` heads. `shared` is optional. */
int op_heads(struct sublayer_builder *b, int x, int64_t heads, int64_t first, int64_t size,
             int shared);

/* Adds the output x of a block to the residual: through that norm, or if it is NULL, scaled. */
int op_add_residual(struct sublayer_builder *b, int residual, int x, const char *norm);

/* The blocks. Each takes its normed input in bf16, and ends in its output projection. */
block_builder attention_block, latent_attention_block, delta_net_block, mlp_block;
/* Adds the experts' outputs to that state, and returns OP_EXPERTS. The router reads f32. */
int experts_block(struct sublayer_builder *b, int x, int router_input, int state);

/* Whole layers: attention, then an MLP or experts; and Gemma 4's. */
layer_builder usual_layer, gemma4_layer;
/* residual += output_norm(block(input_norm(residual))), where the output norm is optional */
int residual_block(struct sublayer_builder *b, block_builder *block,
                   const struct norm_names *norms);

/* Checks the heads, and makes the ropes for them. */
void attention_prepare(struct architecture *architecture);
bool attention_is_linear(struct architecture *architecture, int layer);
/* The first layer that reads an earlier one's keys and values; the layer count if none does. */
int attention_first_sharing_layer(struct architecture *architecture);
struct routing experts_routing(struct architecture *architecture);
bool experts_in_layer(struct architecture *architecture, int layer);

#endif
