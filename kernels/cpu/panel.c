/* The micro-kernel. `rows` and `paired` are constants wherever these are inlined. */
#include "kernels/cpu/panel.h"

#if HAS_FIXED_POINT
#include "kernels/cpu/integer_tile.h"
#endif

typedef float word __attribute__((may_alias)); /* a pair is written as two halves */

#if HAS_FIXED_POINT
static ALWAYS_INLINE void multiply_integer_tile(const struct panel_product *product, int64_t top,
                                                float *out, int64_t out_stride, int rows)
{
    _Alignas(VECTOR_BYTES) vector_bits sums[PANEL_TILE_ROWS][PANEL_VECTORS];
    for (int row = 0; row < rows; row++)
        for (int part = 0; part < PANEL_VECTORS; part++)
            __builtin_prefetch(out + row * out_stride + part * VECTOR_LANES);
    sum_integer_tile(product, product->left + top * product->row_step, rows, sums);
    const vector *units = (const vector *)product->units;
    bool accumulate = product->accumulate;
    for (int row = 0; row < rows; row++) {
        vector *to = (vector *)(out + row * out_stride);
        vector scale = vector_of(product->scale * product->left_units[top + row]);
        for (int part = 0; part < PANEL_VECTORS; part++) {
            vector sum = __builtin_convertvector(sums[row][part], vector) * units[part];
            to[part] = accumulate ? vector_multiply_add(scale, sum, to[part]) : scale * sum;
        }
    }
}
#endif

static ALWAYS_INLINE void multiply_tile(const struct panel_product *product, int64_t top,
                                        float *out, int64_t out_stride, int rows, bool paired)
{
#if HAS_FIXED_POINT
    if (paired) {
        multiply_integer_tile(product, top, out, out_stride, rows);
        return;
    }
#endif
    const float *left = product->left + top * product->row_step;
    vector sums[PANEL_TILE_ROWS][PANEL_VECTORS];
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int part = 0; part < PANEL_VECTORS; part++) {
            sums[row][part] = (vector){0};
            __builtin_prefetch(out + row * out_stride + part * VECTOR_LANES);
        }
    }
    const vector *right = (const vector *)product->panel;
    const vector *end = right + product->depth * PANEL_VECTORS;
    int64_t row_step = product->row_step, depth_step = product->depth_step;
#pragma GCC unroll 2
    for (; right < end; right += PANEL_VECTORS, left += depth_step) {
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            vector factor = vector_of(((const word *)left)[row * row_step]);
#pragma GCC unroll 4
            for (int part = 0; part < PANEL_VECTORS; part++)
                sums[row][part] = add_products(sums[row][part], factor, right[part], paired);
        }
    }
    vector scale = vector_of(product->scale);
    bool accumulate = product->accumulate;
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        vector *to = (vector *)(out + row * out_stride);
#pragma GCC unroll 4
        for (int part = 0; part < PANEL_VECTORS; part++) {
            if (accumulate)
                to[part] = vector_multiply_add(scale, sums[row][part], to[part]);
            else
                to[part] = scale * sums[row][part];
        }
    }
}

static ALWAYS_INLINE void multiply_rows(const struct panel_product *product, int64_t top,
                                        float *out, int64_t out_stride, int64_t rows, bool paired)
{
    switch (rows) {
    case 1:
        multiply_tile(product, top, out, out_stride, 1, paired);
        break;
    case 2:
        multiply_tile(product, top, out, out_stride, 2, paired);
        break;
    case 3:
        multiply_tile(product, top, out, out_stride, 3, paired);
        break;
    case 4:
        multiply_tile(product, top, out, out_stride, 4, paired);
        break;
    case 5:
        multiply_tile(product, top, out, out_stride, 5, paired);
        break;
    default:
        multiply_tile(product, top, out, out_stride, PANEL_TILE_ROWS, paired);
    }
}

static __attribute__((noinline)) void multiply_whole(const struct panel_product *product,
                                                     int64_t top, float *out, int64_t out_stride,
                                                     int64_t rows)
{
    if (PAIRS_HALVES && product->paired)
        multiply_rows(product, top, out, out_stride, rows, true);
    else
        multiply_rows(product, top, out, out_stride, rows, false);
}

/* The result is narrower than a panel, so the tile is made beside it. */
static void multiply_narrow(const struct panel_product *product, int64_t top, float *out,
                            int64_t rows)
{
    _Alignas(64) float tile[PANEL_TILE_ROWS * PANEL] = {0};
    size_t bytes = (size_t)product->columns * sizeof *out;
    for (int64_t row = 0; product->accumulate && row < rows; row++)
        memcpy(tile + row * PANEL, out + row * product->out_stride, bytes);
    multiply_whole(product, top, tile, PANEL, rows);
    for (int64_t row = 0; row < rows; row++)
        memcpy(out + row * product->out_stride, tile + row * PANEL, bytes);
}

void VARIANT(panel_multiply)(const struct panel_product *product)
{
    for (int64_t top = 0; top < product->rows; top += PANEL_TILE_ROWS) {
        float *out = product->out + top * product->out_stride;
        int64_t rows = min64(PANEL_TILE_ROWS, product->rows - top);
        if (product->columns == PANEL)
            multiply_whole(product, top, out, product->out_stride, rows);
        else
            multiply_narrow(product, top, out, rows);
    }
}
