/*
 * cuBLAS on row-major matrices. It reads each as its transpose, so it is asked for C' = B'A', a
 * Hessian's lower triangle is its upper one, and U is its lower triangular L = U'.
 */
#ifndef QUENCH_KERNELS_CUDA_PRODUCTS_H
#define QUENCH_KERNELS_CUDA_PRODUCTS_H

#include "kernels/cuda/card.h"

enum product_form { PRODUCT_AB, PRODUCT_ABT, PRODUCT_ATB }; /* T marks the transposed one */

/* out (+)= scale * the product, summed in f32. */
struct product {
    enum product_form form;
    struct matrix out, a, b;
    float scale;
    bool accumulate;
    /* If not 0, so many products, whose matrices lie these numbers of elements apart. */
    int64_t count, out_step, a_step, b_step;
};

void card_multiply(struct card *card, const struct product *product);
#define MULTIPLY(card, ...) card_multiply(card, &(struct product){__VA_ARGS__})

/* U, of which only the upper triangle exists. */
static inline struct matrix factor_of(struct matrix hessian)
{
    return matrix_columns(hessian, FACTOR_SHIFT, hessian.columns);
}

static inline struct matrix line_columns(struct matrix matrix, struct lines lines)
{
    return matrix_columns(matrix, lines.first, lines.end - lines.first);
}

static inline struct matrix line_block(struct matrix matrix, struct lines rows,
                                       struct lines columns)
{
    return line_columns(matrix_rows(matrix, rows.first, rows.end - rows.first), columns);
}

/* Where to halve a run of more than one `unit`. */
static inline int64_t middle_of(int64_t first, int64_t end, int64_t unit)
{
    return first + divide_up(end - first, unit) / 2 * unit;
}

/* The last row of each complete group of `ratio` among those rows. */
static inline struct matrix last_of_groups(struct matrix matrix, struct lines rows, int64_t ratio)
{
    matrix = matrix_rows(matrix, rows.first + ratio - 1, (rows.end - rows.first) / ratio);
    matrix.stride *= ratio;
    return matrix;
}

/* The host sizes the products within samples, so it fetches their starts, many at a time. */
typedef void samples_visitor(struct card *card, const void *op, const int32_t *starts,
                             int64_t count);
void card_visit_samples(struct card *card, struct buffer given, int64_t samples,
                        samples_visitor *visit, const void *op);

enum triangle_use { TIMES_U, TIMES_U_TRANSPOSED, SOLVE_U, SOLVE_U_TRANSPOSED };

/* Replaces each row x of `rows` by U x, U'x, inverse(U) x or inverse(U') x. */
void card_apply_triangle(struct card *card, enum triangle_use use, struct matrix upper,
                         struct matrix rows);

#endif
