/*
 * The parts that a decoder layer is built from. Each *_open lays out a part's buffers and, if the
 * worker has a device, loads its weights; each *_apply then works on one block of tokens.
 */
#ifndef QUENCH_FORWARD_FORWARD_H
#define QUENCH_FORWARD_FORWARD_H

#include "engine/model/model.h"
#include "engine/worker/arenas.h"

/* A product is always cut into tiles of this many weight rows, wherever the weights live. */
enum { WEIGHT_TILE_ROWS = 1024 };

/* The work that the parts opened so far will do, for predicting time. */
struct token_cost {
    double flops_per_token;
    double values_per_token; /* that pass through norms, activations and the like */
    double disk_bytes_per_token;
    double weights_once, weights_per_block;
};

/* Adds `from` to `to`, and empties it. */
void token_cost_move(struct token_cost *to, struct token_cost *from);

/* One model's weights on one worker. */
struct forward {
    const struct quench_model *model;
    const struct decoder *decoder;
    struct worker *worker;
    struct weight_source source;
    bool stream_weights; /* hold one tile of a matrix, and read it again for every block */
    int64_t capacity;    /* tokens in the largest block */
    int64_t longest;     /* tokens in the longest sample */
    struct token_cost token_cost;
};

/* Whole samples, as attention needs them. */
struct block {
    const int64_t *starts; /* [samples + 1], counted from the first token of all */
    int64_t samples;
};

static inline int64_t block_tokens(struct block block)
{
    return block.starts[block.samples] - block.starts[0];
}

/* Room for one block's activations. */
struct matrix forward_buffer(struct forward *forward, struct arenas *arenas, enum element type,
                             int64_t columns);
/* out[t] = the embedding of ids[t] */
void forward_embed(struct forward *forward, const int32_t *ids, struct matrix out);

/* {0} is an absent one. */
struct linear {
    struct forward *forward;
    int module;
    int64_t rows;
    struct matrix weights; /* all rows, or room for one tile */
    struct buffer bias;
    struct input_grid inputs;
    struct matrix rounded; /* room for the inputs, unless they are kept */
};

/* `module` may be NONE. */
struct linear linear_open(struct forward *forward, struct arenas *arenas, int module);
struct linear linear_open_as(struct forward *forward, struct arenas *arenas, int module,
                             enum element type, bool streamed);
/* out = in W' + bias, for the out.columns rows of W from `first_row` on */
void linear_apply(const struct linear *linear, struct matrix in, int64_t first_row,
                  struct matrix out);
/* out = scale * (in W' + bias) */
void linear_scale(const struct linear *linear, struct matrix in, float scale, struct matrix out);
/* out += scale * (in W' + bias) */
void linear_accumulate(const struct linear *linear, struct matrix in, float scale,
                       struct matrix out);

/* {0} is an absent one. */
struct norm {
    struct device *device;
    struct buffer gain;
    int64_t width;
    float epsilon;
};

/* `tensor` may be NONE. */
struct norm norm_open(struct forward *forward, struct arenas *arenas, int tensor);
void norm_apply(const struct norm *norm, struct matrix in, struct matrix out);
void norm_accumulate(const struct norm *norm, struct matrix in, struct matrix out);

#endif
