/*
 * One model's weights on one worker, and their products. Each *_open lays out buffers and, if the
 * worker has a device, loads the weights; the other functions then work on one batch of tokens.
 */
#ifndef QUENCH_FORWARD_FORWARD_H
#define QUENCH_FORWARD_FORWARD_H

#include "engine/base/permutation.h"
#include "engine/forward/held.h"
#include "engine/model/model.h"

/* A product is cut into tiles of this many weight rows, wherever the weights live. */
enum { WEIGHT_TILE_ROWS = 1024, CARD_TILE_ROWS = 4096 };

struct forward {
    struct worker *worker;
    struct weight_source source;
    bool stream_weights;       /* hold one tile of a matrix, and read it again for every batch */
    int64_t capacity;          /* tokens in the largest batch */
    int64_t longest;           /* tokens in the longest sample */
    int64_t tile_rows;         /* one of the two above; the head's tiles are always the first */
    struct held_weights *held; /* optional */
    /* Optional: how `source` reorders a module's columns. OP_GATE must give that module's input. */
    struct permutation (*column_order)(const struct quench_model *model, int module);
    /* Optional, f32 [capacity] each: raised by what attention caches of keys and of values. */
    struct buffer cache_peaks[2];
};

/* Some tokens, ascending, listed both on the host and on the device. */
struct token_list {
    const int32_t *tokens;
    struct buffer on_device;
    int64_t count;
    int64_t place; /* of its first, in the lists of the experts that go together */
};

/* The tokens that go through a sublayer at once: whole samples, or some of an expert's. */
struct batch {
    int64_t first, count; /* among the pass's tokens */

    const int64_t *starts; /* [samples + 1], counted as `first` is */
    int64_t samples;
    const int32_t *ids;

    struct token_list list; /* an expert's: its rows of the experts' input */
    struct buffer gates;    /* f32 [count] */
};

/* Whether any sample is so long that an indexer hides keys. */
static inline bool forward_is_sparse(const struct forward *forward)
{
    return forward->longest > forward->source.model->decoder->dense_positions;
}

static inline int64_t forward_width(const struct forward *forward, const struct op *op)
{
    return masked_width(op->width, op->by_position, forward->longest);
}

/* For one batch's activations. */
struct matrix forward_buffer(const struct forward *forward, struct arenas *arenas,
                             enum element type, int64_t columns);
/* A small tensor, checked, in the host's staging area. NULL unless the worker is ready. */
float *forward_read_tensor(const struct forward *forward, struct worker *worker, int tensor);
/* That tensor plus `offset`, as f32; or if it is NONE, `count` times the offset. */
struct buffer forward_vector(const struct forward *forward, struct arenas *arenas, int tensor,
                             int64_t count, float offset);

struct linear {
    const struct forward *forward;
    int module;
    int64_t first_row, rows;
    struct matrix weights; /* all rows, or one tile */
    struct buffer bias;
    struct input_grid inputs;
    struct matrix rounded; /* the inputs on that grid, unless they are kept */
    struct buffer gates; /* optional: the inputs come multiplied by these, and a server's do not */
};

/* `type` is that of its inputs. The second takes only some rows, of a module without a bias. */
struct linear linear_open(const struct forward *forward, struct arenas *arenas, int module,
                          enum element type);
struct linear linear_open_rows(const struct forward *forward, struct arenas *arenas, int module,
                               enum element type, int64_t first_row, int64_t rows);
/* `product` without its weights and bias, which are the out.columns rows from `first_row` on. */
void linear_apply(const struct linear *linear, int64_t first_row, struct matmul_op product);

#endif
