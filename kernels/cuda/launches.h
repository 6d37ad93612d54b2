/*
 * Every kernel, with the one structure that it takes by value and the threads in each of its
 * blocks. Blocks have one dimension. X(convert, ...) is the kernel `convert_kernel`.
 */
#ifndef QUENCH_KERNELS_CUDA_LAUNCHES_H
#define QUENCH_KERNELS_CUDA_LAUNCHES_H

#include "engine/base/numbers.h"
#include "kernels/half_quadratic.h"
#include "kernels/solver_rules.h"

enum {
    WARP = 32,
    PIECE_COLUMNS = 512, /* what a warp takes of a row, where elements are independent */
};

static inline int64_t input_group_size(const struct round_inputs_op *op)
{
    return op->grid.group ? op->grid.group : op->in.columns;
}

/* out[t] (+)= scale * bias */
struct bias_launch {
    struct matrix out;
    struct buffer bias;
    float scale;
    bool accumulate;
};

/* sums[i] = row i's share of the sum of hessian * products, two symmetric matrices. */
struct weigh_launch {
    struct matrix hessian, products; /* some rows of each, whose last ends on the diagonal */
    struct buffer sums;              /* f64 */
};

/* out[0] = the sum of `sums`, and the rest of it is 0. */
struct total_launch {
    struct buffer out, sums; /* f32 [rows] and f64 [count] */
    int64_t rows, count;
};

/* ---- Attention ---- */

/* out[h * in.rows + t] = in[t], from column (first_head + h) / sharing * out.columns. */
struct heads_launch {
    struct matrix out, in; /* bf16 and f32 */
    int64_t first_head, sharing;
};

/* Scores against the keys at positions first, first + step and so on. A row is a query of a head.
 */
struct key_run {
    struct matrix weights, scores; /* bf16, out; and f32 */
    int64_t first, step;
    int64_t window;     /* 0 for none */
    struct matrix mask; /* optional: the queries' rows */
};

/* Each head has `queries` rows, from position `first_query` on. */
struct softmax_launch {
    struct key_run runs[2]; /* the keys, and any entries */
    int64_t first_query, queries, first_head;
    int64_t mask_heads, mask_words; /* of each mask */
    struct buffer sinks;            /* optional */
};

/* ---- The indexer ---- */

/* Some queries of one sample, from position `first_query` on, and some heads from `first_head`. */
struct index_launch {
    struct select_op op;    /* with only those queries' rows */
    struct matrix scores;   /* [queries, groups] */
    struct matrix products; /* [heads * queries, keys] */
    int64_t first_query, first_head;
};

/* ---- Linear attention ---- */

enum {
    SCAN_THREADS = 128,
    SCAN_ROWS = 16, /* of the state, in a thread's registers */
    SCAN_COLUMNS = 2,
    LARGEST_SCANNED_KEY = SCAN_ROWS * WARP,
};

/* So many lanes share a column of the state. */
static inline int scan_lanes(const struct delta_rule_op *op)
{
    int lanes = 1;
    while (lanes * SCAN_ROWS < op->k.columns / op->key_heads)
        lanes *= 2;
    return lanes;
}

/* For one head of one sample. */
static inline int64_t scan_blocks(const struct delta_rule_op *op)
{
    return divide_up(op->v.columns / op->heads, SCAN_THREADS / scan_lanes(op) * SCAN_COLUMNS);
}

/* ---- The factor. U is the matrix of solver_rules.h. ---- */

enum {
    CORNER_LINES = 512, /* that cuSOLVER factors at a time */
    MOST_BATCHED = 8,
};

/* Puts J A J in the upper triangle of `out`. */
struct arrange_launch {
    struct factor_op op;
    struct matrix out;
    struct buffer diagonal; /* out: f32 [K] */
};

/* out = U[first_row...][first_column...], with the zeros that it has below the diagonal. */
struct excerpt_launch {
    struct matrix out, factor;
    int64_t first_row, first_column;
};

/* Copies the upper triangle of a factored corner into U, and judges its pivots. */
struct corner_launch {
    struct matrix out, corner;
    struct buffer diagonal; /* f32: of the corner's lines, as `arrange` left it */
    struct buffer info;     /* i32: cuSOLVER's verdict on each CORNER_LINES, MOST_BATCHED apart */
    struct buffer failed;
};

/* Between columns and lines: line l is column order[K - 1 - l]. */
struct reorder_launch {
    struct matrix by_line, by_column; /* f32 */
    struct buffer order;
    bool to_lines;
};

/* ---- Fitting grids ---- */

enum {
    SPAN_COLUMNS = SUPER_BLOCK, /* a block of threads fits the whole groups within so many */
    SPAN_WARPS = 8,
};

/* The columns that are fitted together, and whose importances share a scale. */
static inline int64_t span_size(const struct quantize_op *op)
{
    int64_t size = grid_group_size(&op->grid, op->weights.columns);
    return size > SPAN_COLUMNS ? size : SPAN_COLUMNS / size * size;
}

enum fit_mode {
    FIT_WEIGHTS,        /* scales and zeros, for rounding to nearest */
    FIT_PRESWEEP_UNITS, /* only the super-blocks' units, before a sweep */
    FIT_LONG_GROUP,     /* the one long group that a sweep has reached */
};

/* But for FIT_WEIGHTS, targets and importances go by line. */
struct fit_launch {
    struct quantize_op op;
    enum fit_mode mode;
    struct matrix targets;
    struct buffer importance; /* f32 [K] */
    struct buffer lines;      /* FIT_PRESWEEP_UNITS: i32 [K], each column's line */
    struct lines group;       /* FIT_LONG_GROUP */
};

/* ---- The sweep ---- */

enum {
    BAND = LONGEST_TRIAL, /* no block of the sweep has more lines */
    SWEEP_ROWS = 4,       /* in a block of threads, a warp for each */
};

/* One matrix in a sweep. Its loss is the sum of residuals^2. */
struct sweep_state {
    struct quantize_op op;
    /* f32 [N, K] by line, and of one stride: */
    struct matrix errors;    /* W, then W - Q once a line is finished */
    struct buffer residuals; /* U (V - W), then U (V - Q) */
    struct buffer levels;    /* spare until a line is finished */

    struct buffer band;       /* f32 [K, BAND]: band[c][d] = U[c - d][c] */
    struct buffer importance; /* f32 [K]: U_ll^2 */
    struct buffer lines;      /* i32 [K]: each column's line */

    /* For the part being polished, of stride LONGEST_POLISHED: */
    struct buffer couplings;        /* its block of A */
    struct buffer descent, changes; /* P and D of polish.cu, a row for each of the N */
};

/* The grid's second dimension counts the matrices, which have one shape. */
struct block_launch {
    struct lines lines; /* whole groups, or a part of one */
    struct sweep_state matrices[MOST_BATCHED];
};

#define CUDA_KERNELS(X)                                                                            \
    X(convert, struct convert_op, 256)                                                             \
    X(gather, struct gather_op, 256)                                                               \
    X(combine, struct combine_op, 256)                                                             \
    X(difference, struct difference_op, 256)                                                       \
    X(route, struct route_op, 64)                                                                  \
    X(decode, struct decode_op, 256)                                                               \
    X(gated, struct gated_op, 256)                                                                 \
    X(bias, struct bias_launch, 256)                                                               \
    X(rope, struct rope_op, 256)                                                                   \
    X(diagonal, struct diagonal_op, 256)                                                           \
    X(round_inputs, struct round_inputs_op, 128)                                                   \
    X(row_peaks, struct row_peaks_op, 128)                                                         \
    X(norm, struct norm_op, 128)                                                                   \
    X(row_dot, struct row_dot_op, 128)                                                             \
    X(weigh, struct weigh_launch, 128)                                                             \
    X(total, struct total_launch, WARP)                                                            \
    X(column_squares, struct column_squares_op, 512)                                               \
    X(score, struct score_op, 128)                                                                 \
    X(heads, struct heads_launch, 256)                                                             \
    X(softmax, struct softmax_launch, 128)                                                         \
    X(convolve, struct convolve_op, 256)                                                           \
    X(delta_rule, struct delta_rule_op, SCAN_THREADS)                                              \
    X(layer_norm, struct layer_norm_op, 128)                                                       \
    X(pool, struct pool_op, 128)                                                                   \
    X(show_all, struct select_op, 128)                                                             \
    X(group_scores, struct index_launch, 256)                                                      \
    X(show_best, struct index_launch, 128)                                                         \
    X(mix, struct mix_op, 256)                                                                     \
    X(hyper_weights, struct hyper_weights_op, 64)                                                  \
    X(agreement, struct agreement_op, 128)                                                         \
    X(depth_attention, struct depth_attention_op, 128)                                             \
    X(arrange, struct arrange_launch, 256)                                                         \
    X(excerpt, struct excerpt_launch, 256)                                                         \
    X(corner, struct corner_launch, 256)                                                           \
    X(reorder, struct reorder_launch, 256)                                                         \
    X(row_unit, struct quantize_op, 128)                                                           \
    X(block_scale, struct quantize_op, 256)                                                        \
    X(importance, struct fit_launch, 128)                                                          \
    X(fit_span, struct fit_launch, SPAN_WARPS *WARP)                                               \
    X(fit_long, struct fit_launch, 128)                                                            \
    X(round, struct quantize_op, 256)                                                              \
    X(iqk_round, struct fit_launch, 256)                                                           \
    X(band, struct sweep_state, 256)                                                               \
    X(sweep, struct block_launch, SWEEP_ROWS *WARP)                                                \
    X(polish, struct block_launch, SWEEP_ROWS *WARP)                                               \
    X(codebook_round, struct fit_launch, 128)                                                      \
    X(codebook_sweep, struct block_launch, SWEEP_ROWS *WARP)                                       \
    X(decode_lines, struct sweep_state, 256)                                                       \
    X(gain_rows, struct sweep_state, 128)                                                          \
    X(encode, struct sweep_state, 256)                                                             \
    X(hqq_fit, struct half_quadratic_op, 128)                                                      \
    X(hqq_encode, struct half_quadratic_op, 128)

#endif
