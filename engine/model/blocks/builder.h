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
/* One without a role of its own, which publishers keep in 16 bits. */
int op_kept_linear(struct sublayer_builder *b, int x, const char *name, int64_t rows);
int op_project(struct sublayer_builder *b, int x, const char *name, int64_t rows);
/* Over all of x's width, with the family's epsilon and gain. */
int op_norm(struct sublayer_builder *b, int x, const char *name, int role, enum element type);
/* In place, over each run of `width` columns. Without a name it has no gain. */
int op_norm_heads(struct sublayer_builder *b, int x, const char *name, int role, int64_t width);
/* The same with a constant gain, into a buffer of its own. */
int op_norm_plain(struct sublayer_builder *b, int x, int64_t width, float gain);
/* The same over each stream of the residual, with a gain for all of x. f32. */
int op_norm_streams(struct sublayer_builder *b, int x, const char *name);
/* activation(gate), times x unless that is 0: in bf16, and in f32. */
int op_gate(struct sublayer_builder *b, int gate, int x, enum activation activation);
int op_activate(struct sublayer_builder *b, int gate, int x, enum activation activation);
int op_convert(struct sublayer_builder *b, int x, enum element type);
int op_slice(struct sublayer_builder *b, int x, int64_t first, int64_t width);
/* x has `heads` heads. `shared` is optional. */
int op_heads(struct sublayer_builder *b, int x, int64_t heads, int64_t first, int64_t size,
             int shared);

/* In place, from channel `first` of each head. x may be bf16. */
int op_rope(struct sublayer_builder *b, int x, int64_t first, struct rotation rotation);
int op_attention(struct sublayer_builder *b, struct attention shape, const int in[OP_MAX_INPUTS]);
/* With SiLU. `bias` is optional, and `taps_key` is config.json's. */
int op_convolve(struct sublayer_builder *b, int x, const char *name, const char *bias,
                const char *taps_key);
/* Gives so many streams of the hidden size. */
int op_mix(struct sublayer_builder *b, int x, int weights, int64_t streams, float scale);
int op_pool(struct sublayer_builder *b, int x, int gates, const char *biases, int64_t ratio,
            int64_t width);
/* `weights` and `candidates` are optional. */
int op_select(struct sublayer_builder *b, int q, int k, int weights, int candidates,
              struct key_selection selection);
/* For the layers that share this one's choice. `number` is as in builder_state. */
void op_store_mask(struct sublayer_builder *b, int *number, int mask);

/* [rows], or with taps [rows, taps], whose name has no ".weight". */
static inline struct weight bare_tensor(const char *name, int64_t rows, int64_t taps)
{
    return (struct weight){name, QUENCH_ROLE_OTHER, rows, .taps = taps, .bare = true};
}

static inline struct weight integer_tensor(const char *name, int64_t rows, int64_t taps,
                                           const int64_t *constants)
{
    return (struct weight){name,
                           QUENCH_ROLE_OTHER,
                           rows,
                           .taps = taps,
                           .bare = true,
                           .integers = true,
                           .constants = constants};
}

/* The values that tie a block's input to its output. */
struct residual {
    int streams;        /* the state, as loaded */
    int shares, mixing; /* optional: each stream's share of the output, and of each other stream */
    bool restarts;      /* the output replaces the state, which has been stored apart */
};

int64_t residual_streams(struct architecture *architecture);
/* The block's input. */
int residual_read(struct sublayer_builder *b, struct residual *residual, const char *norm,
                  enum element type);
/* The next residual, from the block's output x. `norm` is as in op_add_residual. */
int residual_add(struct sublayer_builder *b, const struct residual *residual, int x,
                 const char *norm);

/* Adds the output x of a block to the residual: through that norm, or if it is NULL, scaled. */
int op_add_residual(struct sublayer_builder *b, int residual, int x, const char *norm);

/* The blocks. Each takes its normed input in bf16, and ends in its output projection. */
block_builder attention_block, latent_attention_block, compressed_attention_block, mlp_block;
block_builder delta_net_block, kda_block, mamba_block, short_convolution_block;
indexer_builder latent_indexer, mean_pooled_indexer, block_indexer;
/* Adds the experts' outputs to that state, and returns OP_EXPERTS. The router reads f32. */
int experts_block(struct sublayer_builder *b, int x, int router_input, int state);

/* A whole sublayer of experts, around which the residual is read and stored. */
void experts_sublayer(struct sublayer_builder *b, const char *norm);

/* Whole layers: attention, then an MLP or experts; Gemma 4's; and Nemotron's, of one block. */
layer_builder usual_layer, gemma4_layer, single_block_layer;
/* Nothing, unless the layer has an n-gram table. */
layer_builder ngram_sublayer;
/* residual += output_norm(block(input_norm(residual))), where the output norm is optional */
int residual_block(struct sublayer_builder *b, block_builder *block,
                   const struct norm_names *norms);

/* Checks the heads, and makes the ropes for them. */
void attention_prepare(struct architecture *architecture);
/* The layer's heads. Also names the weights that follow. */
struct attention attention_begin(struct sublayer_builder *b);
/* NULL if config.json has no such list. */
const char *attention_layer_type(struct settings *settings, int layer);
bool attention_is_linear(struct architecture *architecture, int layer);
/* By SmolLM3's no_rope_layers, or else its no_rope_layer_interval. */
bool attention_skips_rope(struct settings *settings, int layer);
/* The first layer that reads an earlier one's keys and values; the layer count if none does. */
int attention_first_sharing_layer(struct architecture *architecture);
struct index_shape {
    int64_t heads, size;
};

struct index_shape index_shape(struct sublayer_builder *b);
struct routing experts_routing(struct architecture *architecture);
bool experts_in_layer(struct architecture *architecture, int layer);

#endif
