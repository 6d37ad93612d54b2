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
int op_add(struct sublayer_builder *b, struct op op);

int op_load(struct sublayer_builder *b, int state);
void op_store(struct sublayer_builder *b, int state, int x);
/* f32. With x in bf16 the matrix can be quantized. */
int op_linear(struct sublayer_builder *b, int x, const char *name, enum quench_role role,
              int64_t rows);
/* Over all of x's width, with the family's epsilon and gain. */
int op_norm(struct sublayer_builder *b, int x, const char *name, int role, enum element type);
/* In place, over each run of `width` columns. */
int op_norm_heads(struct sublayer_builder *b, int x, const char *name, int role, int64_t width);
int op_convert(struct sublayer_builder *b, int x, enum element type);
int op_slice(struct sublayer_builder *b, int x, int64_t first, int64_t width);
/* x has `heads` heads. `shared` is optional. */
int op_heads(struct sublayer_builder *b, int x, int64_t heads, int64_t first, int64_t size,
             int shared);

/* The blocks. Each takes its normed input in bf16, and ends in its output projection. */
block_builder attention_block, latent_attention_block, mlp_block;
/* Takes the normed input in f32, and adds the experts' outputs to that state. */
void experts_block(struct sublayer_builder *b, int x, int state);

/* The size of the heads that RoPE is made for, once the heads have been checked. */
int64_t attention_head_size(struct settings *settings, int64_t hidden_size);
struct routing experts_routing(struct architecture *architecture);
bool experts_in_layer(struct architecture *architecture, int layer);

#endif
