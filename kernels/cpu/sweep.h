/* GPTQ's column sweep, and the coordinate descent (polish) that may follow it. */
#ifndef QUENCH_KERNELS_CPU_SWEEP_H
#define QUENCH_KERNELS_CPU_SWEEP_H

#include "kernels/cpu/fits.h"

/* What all strips share. Lines are those of factor_row. */
struct sweep {
    const struct quantize_op *op;
    int threads, bundled; /* strips in a task */
    int32_t *lines;       /* [width]: each column's line */
    float *importance;    /* [width]: U_ll^2 */
    float *couplings;     /* [width, LONGEST_POLISHED]: each line's row of A within its part */
    char *slots;
};

/* One strip's share of the workspace, each [width, STRIP]. The loss is the sum of residuals^2. */
struct strip_state {
    const struct sweep *sweep;
    const struct quantize_op *op; /* on the strip's rows */
    float *errors;                /* W, then W - Q once a line is finished */
    float *residuals;             /* U (V - W), then U (V - Q) */
    float *levels;                /* spare until a line is finished */
};

static inline int64_t group_of_line(const struct quantize_op *op, int64_t line)
{
    int64_t width = op->weights.columns;
    const int32_t *order = cpu_pointer(op->order);
    return order[width - 1 - line] / grid_group_size(&op->grid, width);
}

/* The group whose last line is end - 1. */
static inline struct lines group_before(const struct quantize_op *op, int64_t end)
{
    int64_t width = op->weights.columns, size = grid_group_size(&op->grid, width);
    return (struct lines){end - min64(size, width - group_of_line(op, end - 1) * size), end};
}

/* out (mode)= U[rows][columns] strip, where `strip` starts at the first of the columns. */
void VARIANT(multiply_factor)(struct matrix factored, enum product_mode mode, float *out,
                              struct lines rows, const float *strip, struct lines columns);
/* The same with U'. */
void VARIANT(multiply_transpose)(struct matrix factored, enum product_mode mode, float *out,
                                 struct lines rows, const float *strip, struct lines columns);
/* out = U[step] strip, for at most STRIP_STEP lines and the whole strip. */
void VARIANT(multiply_step)(struct matrix factored, float *out, struct lines step,
                            const float *strip);
/* Replaces the lines' part of a strip by inverse(U[lines][lines]) times it, or by inverse(U'). */
void VARIANT(solve_factor)(struct matrix factored, float *strip, struct lines lines);
void VARIANT(solve_transpose)(struct matrix factored, float *strip);

void VARIANT(sweep_matrix)(struct cpu *cpu, const struct quantize_op *op);
/* Adds to the lines' residuals in each strip what all later lines carry into them. */
void VARIANT(carry_finished)(const struct strip_state *states, int count, struct lines lines);
/* Puts W + inverse(U[lines][lines]) residuals in the lines' spare levels. */
void VARIANT(find_targets)(const struct strip_state *state, struct lines lines);

void VARIANT(codebook_sweep)(const struct strip_state *state);
/* Without a factor: one strip's super-block from column `first`, whose weights are a strip too. */
void VARIANT(codebook_round)(const struct quantize_op *op, int64_t first, const float *weights,
                             const float *importance);

/* Fills in the couplings. */
void VARIANT(polish_prepare)(struct cpu *cpu, struct sweep *sweep);
/* Improves the levels and the stored scales. It updates the residuals, but not the errors. */
void VARIANT(polish_strip)(const struct strip_state *state);
/* With Q in the errors: raises the stored scales. See kernels/row_gain.h. */
void VARIANT(gain_strip)(const struct strip_state *state);

#endif
