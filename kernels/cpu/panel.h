/*
 * The matrix product under matmul, gram and attention. Its operands are packed into 32-bit words.
 * A word is one float, or a pair of neighbours in the sum: two bf16 where the CPU multiplies those,
 * or two 16-bit integers: AVX2 multiplies those half again as fast as floats, and VNNI twice.
 * A panel is [depth in words, PANEL]: the right operand for PANEL columns of the result.
 * Each element is summed alone and in order, so its bits do not depend on the tile it falls in.
 */
#ifndef QUENCH_KERNELS_CPU_PANEL_H
#define QUENCH_KERNELS_CPU_PANEL_H

#include "kernels/cpu/rows.h"

#ifndef HAS_AMX /* its micro-kernel is amx_panel.c */
#define HAS_AMX 0
#endif
#define HAS_FIXED_POINT (VECTOR_BYTES > 16 && !HAS_PAIRS && !HAS_AMX)
/* bf16 operands go two to a word */
#define PAIRS_HALVES (HAS_PAIRS || HAS_FIXED_POINT || HAS_AMX)

/* A tile of sums fills the registers: 24 of 32 with AVX-512, 4 of AMX's 8, otherwise 12 of 16. */
enum {
    PANEL_TILE_ROWS = HAS_AMX ? 32 : 6,
    PANEL_VECTORS = VECTOR_BYTES == 64 || HAS_AMX ? 4 : 2,
    PANEL = PANEL_VECTORS * VECTOR_LANES,
};

static inline int64_t depth_in_words(int64_t elements, bool paired)
{
    return paired ? divide_up(elements, 2) : elements;
}

static ALWAYS_INLINE vector add_products(vector sum, vector left, vector right, bool paired)
{
#if HAS_PAIRS
    if (paired)
        return (vector)_mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
#endif
    (void)paired;
    return vector_multiply_add(left, right, sum);
}

/* out[r][c] (+)= scale * sum over k of left[r * row_step + k * depth_step] . panel[k][c] */
struct panel_product {
    float *out;
    int64_t out_stride;
    const float *left;
    int64_t row_step, depth_step;
    const float *panel;
    int64_t rows, columns, depth; /* at most PANEL columns */
    float scale;
    bool accumulate, paired;
    const float *left_units, *units; /* of integer pairs: [rows] and [PANEL] */
};

void VARIANT(panel_multiply)(const struct panel_product *product);

/* These take f32 or bf16, and fill what is left of a pair or a panel with zeros. */

/* A left operand: each row of `from` becomes a run of words, `step` after the one before. */
void VARIANT(pack_rows)(float *to, int64_t step, struct matrix from, bool paired);
/* One panel from `from` [PANEL or fewer, depth]. Pairs can be made from bf16 only. */
void VARIANT(pack_transposed)(float *panel, struct matrix from, bool paired);
/* Panels, `step` words apart, from `from` [depth, any]. In pairs if HAS_PAIRS. */
void VARIANT(pack_straight)(float *panels, int64_t step, struct matrix from);
/* The same from bf16, always in pairs of bf16. */
void VARIANT(pack_interleaved)(float *panels, int64_t step, struct matrix from);

#if HAS_FIXED_POINT
/* Turns a panel of bf16 pairs into integer pairs, with a unit for each of its columns. */
void VARIANT(fix_panel)(float *panel, int64_t depth, float *units);
/* As pack_rows from bf16, into integer pairs with a unit for each row. Writes whole vectors. */
void VARIANT(fix_rows)(float *to, int64_t step, struct matrix from, float *units);
#endif

/* to[c * to_stride + r] = from[r][c], for f32. */
void VARIANT(transpose_floats)(float *to, int64_t to_stride, struct matrix from);

static inline struct matrix matrix_of(const void *data, enum element type, int64_t rows,
                                      int64_t columns, int64_t stride)
{
    return (struct matrix){{(uintptr_t)data}, type, rows, columns, stride};
}

#endif
