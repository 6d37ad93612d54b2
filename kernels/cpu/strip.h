/*
 * A strip is STRIP rows of weights (or columns of the factor), transposed to f32 [lines, STRIP], so
 * that each has a SIMD lane of its own. A strip is already the packed operand of a matrix product,
 * and the other operand is read where it lies, so no product repacks anything.
 */
#ifndef QUENCH_KERNELS_CPU_STRIP_H
#define QUENCH_KERNELS_CPU_STRIP_H

#include "engine/base/numbers.h"
#include "kernels/cpu/solver.h"
#include "kernels/solver_rules.h"

enum {
    STRIP = 32,
    STRIP_STEP = 8,   /* lines that a triangular recurrence takes between two products */
    STRIP_BLOCK = 64, /* lines that are transposed at a time */
    MOST_BUNDLED = 2, /* strips that go through the factor together, so that it is read once */
};

enum product_mode { PRODUCT_SET, PRODUCT_ADD, PRODUCT_SUBTRACT };

/* out[r][lane] (=, +=, -=) sum over k of factors[r * row_step + k * depth_step] * strip[k][lane] */
struct strip_product {
    enum product_mode mode;
    float *out;
    int64_t out_stride;
    const float *factors;
    int64_t row_step, depth_step;
    const float *strip;
    int64_t rows, depth;
};

void VARIANT(strip_multiply)(const struct strip_product *product);
/*
 * Products that add, have a depth_step of 1, and differ only in `out` and `strip`. Their operands
 * may be rounded to bf16.
 */
void VARIANT(strip_multiply_roughly)(const struct strip_product *products, int count);

/*
 * Transposes up to STRIP rows of an f32 matrix into a strip, and fills the other lanes with 0.
 * Column c becomes line lines[c], or line c if `lines` is NULL.
 */
void VARIANT(strip_load)(float *strip, struct matrix rows, const int32_t *lines);
/* The reverse, for up to STRIP_BLOCK columns. */
void VARIANT(strip_unload)(float rows[STRIP][STRIP_BLOCK], const float *strip, const int32_t *lines,
                           int64_t count);

/* line += factor * other */
static inline void line_add(float *restrict line, float factor, const float *restrict other)
{
#pragma GCC unroll 1 /* unrolled first, it would stay scalar */
    for (int lane = 0; lane < STRIP; lane++)
        line[lane] += factor * other[lane];
}

static inline float *matrix_floats(struct matrix matrix, int64_t row)
{
    return (float *)cpu_pointer(matrix.data) + row * matrix.stride;
}

/* The rows that strip number `index` holds. */
static inline struct matrix strip_rows(struct matrix matrix, int64_t index)
{
    return matrix_rows(matrix, index * STRIP, min64(STRIP, matrix.rows - index * STRIP));
}

/* Strips in flight: each needs a slot of the workspace. */
static inline int64_t strip_slots(int64_t rows, int threads)
{
    return min64(divide_up(rows, STRIP), threads);
}

static inline int64_t strip_slot(int64_t rows, int threads, int64_t index, int thread)
{
    return divide_up(rows, STRIP) <= threads ? index : thread;
}

/* A row of U: see FACTOR_SHIFT. */
static inline float *factor_row(struct matrix hessian, int64_t line)
{
    return matrix_floats(hessian, line) + FACTOR_SHIFT;
}

int64_t VARIANT(factor_workspace)(int64_t width);
int64_t VARIANT(search_workspace)(int64_t rows, int64_t group, int threads);
int64_t VARIANT(sweep_workspace)(int64_t rows, int64_t width, int threads);
int64_t VARIANT(apply_factor_workspace)(int64_t rows, int64_t width, int threads);

#endif
