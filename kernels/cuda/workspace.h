/*
 * How each operation lays out the workspace. As in the engine, an arena that starts at 0 only
 * counts, so these functions are both the prediction and the allocation. They need no CUDA.
 */
#ifndef QUENCH_KERNELS_CUDA_WORKSPACE_H
#define QUENCH_KERNELS_CUDA_WORKSPACE_H

#include "engine/base/arena.h"
#include "kernels/cuda/launches.h"

/* What an open card holds besides. */
enum {
    LIBRARY_BYTES = 32 << 20, /* cuBLAS's workspace, as NVIDIA advises for sm_90, and cuSOLVER's */
    SLOTS = 16,               /* for transfers, each both on the card and in pinned RAM */
    SLOT_BYTES = 2 << 20,
};

/* Rows start on 128 bytes. */
struct matrix take_matrix(struct arena *arena, enum element type, int64_t rows, int64_t columns);
struct buffer take_words(struct arena *arena, int64_t count);

enum { ATTENDED_QUERIES = 512 }; /* of a head at a time */

/* Some heads of one sample, one after another. */
struct attention_buffers {
    struct matrix q, k, v;         /* bf16 [heads * length, size] */
    struct matrix scores, weights; /* f32 and bf16, [heads * queries, length] */
    struct matrix entries;         /* bf16 [entries, size], which all heads share */
    struct matrix entry_scores, entry_weights;
};

int64_t heads_at_once(int64_t length);
struct attention_buffers attention_buffers(struct arena *arena, int64_t rows, int64_t length,
                                           int64_t entries, int64_t head_size, int64_t value_size);

enum { INDEXED_QUERIES = 512, INDEXED_HEADS = 4 }; /* at a time */

/* Leaves out the operation and the place of the queries. */
struct index_launch index_buffers(struct arena *arena, int64_t length);

/*
 * Places for experts' matrices, all laid out alike. The libraries choose their kernels by a batch's
 * size, so their calls always take every place, and the height follows from the shape alone.
 */
struct stack {
    int height; /* 0 for matrices so large that each fills a card */
    int64_t step_bytes;
    struct buffer tables; /* for stack_addresses */
};

struct factor_buffers {
    struct matrix corner;
    struct buffer diagonal, info;
};

struct factor_buffers factor_buffers(struct arena *arena, int64_t width);

struct factor_stack {
    struct stack stack;
    struct matrix factor;   /* of the first place, as is the next */
    struct buffer diagonal; /* f32 [width] */
    struct buffer info;     /* i32 [corners, MOST_BATCHED] */
};

struct factor_stack factor_stack(struct arena *arena, int64_t width);

enum { WEIGHED_ROWS = 2048 }; /* of a Hessian at a time, for an energy */

struct energy_buffers {
    struct matrix rounded;  /* bf16: X */
    struct matrix products; /* f32: some rows of X'X */
    struct buffer sums;     /* f64 [width] */
};

struct energy_buffers energy_buffers(struct arena *arena, int64_t rows, int64_t width);

/* Leaves the operation out. */
struct sweep_state sweep_buffers(struct arena *arena, int64_t rows, int64_t width);
/* For the columns of U that belong to the part being polished. A batch shares it. */
struct matrix polish_buffer(struct arena *arena, int64_t width);

struct sweep_stack {
    struct stack stack;
    struct matrix factor; /* the first place's copy of U, with its zeros */
    struct sweep_state places[MOST_BATCHED];
};

struct sweep_stack sweep_stack(struct arena *arena, int64_t rows, int64_t width);

int64_t cuda_workspace_bytes(const struct workload *workload, int threads);

#endif
