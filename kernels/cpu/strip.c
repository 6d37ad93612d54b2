#include "kernels/cpu/strip.h"

#include <assert.h>

#include "kernels/cpu/panel.h"

/* A tile of sums is TILE_ROWS by two vectors, and stays in registers. */
enum {
    TILE_ROWS = VECTOR_BYTES == 64 ? 8 : 6,
    DEPTH_CHUNK = 1024, /* lines of the strip that stay in the second-level cache */
    PAIRED_DEPTH = 512, /* and that are rounded to bf16 at a time */
};

#define MULTIPLY_ADD(factor, line, sum) vector_multiply_add(vector_of(factor), line, sum)

/*
 * What the next tile will read: TILE_ROWS runs of floats, `step` apart. They lie on pages of their
 * own and come from memory, so each step in depth fetches a part.
 */
struct ahead {
    const float *first; /* NULL for none */
    int64_t step;
};

/* `rows` and `paired` are constants wherever this is inlined. */
static ALWAYS_INLINE void multiply_tile(const struct strip_product *product, int64_t first_row,
                                        int rows, int lane, bool paired, struct ahead ahead)
{
    const float *factors = product->factors + first_row * product->row_step;
    const float *line = product->strip + lane;
    float *out = product->out + first_row * product->out_stride + lane;
    vector sums[TILE_ROWS][2];
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
        sums[row][0] = sums[row][1] = (vector){0};
        __builtin_prefetch(out + row * product->out_stride);
        __builtin_prefetch(out + row * product->out_stride + VECTOR_LANES);
    }
    for (int64_t k = 0; k < product->depth; k++, line += STRIP, factors += product->depth_step) {
        vector low = *(const vector *)line, high = *(const vector *)(line + VECTOR_LANES);
        if (ahead.first)
            __builtin_prefetch(ahead.first + (k & 7) * ahead.step + (k & ~7) * (paired + 1), 0, 2);
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            vector factor = vector_of(factors[row * product->row_step]);
            sums[row][0] = add_products(sums[row][0], factor, low, paired);
            sums[row][1] = add_products(sums[row][1], factor, high, paired);
        }
    }
    float sign = product->mode == PRODUCT_SUBTRACT ? -1.0F : 1.0F;
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
        vector *to = (vector *)(out + row * product->out_stride);
        if (product->mode != PRODUCT_SET) {
            sums[row][0] = MULTIPLY_ADD(sign, sums[row][0], to[0]);
            sums[row][1] = MULTIPLY_ADD(sign, sums[row][1], to[1]);
        }
        to[0] = sums[row][0];
        to[1] = sums[row][1];
    }
}

static ALWAYS_INLINE void multiply_rows(const struct strip_product *product, int64_t first_row,
                                        int rows)
{
    int lane = 0;
    if (rows == TILE_ROWS && product->depth_step == 1) {
        struct ahead ahead = {product->factors + (first_row + rows) * product->row_step,
                              product->row_step};
        multiply_tile(product, first_row, rows, lane, false, ahead);
        lane += 2 * VECTOR_LANES;
    }
    for (; lane < STRIP; lane += 2 * VECTOR_LANES)
        multiply_tile(product, first_row, rows, lane, false, (struct ahead){0});
}

static void multiply_chunk(struct strip_product chunk)
{
    int64_t row = 0;
    /* Eight rows go faster as four and four than as six, one and one. */
    for (; chunk.rows - row >= TILE_ROWS && chunk.rows - row != TILE_ROWS + 2; row += TILE_ROWS)
        multiply_rows(&chunk, row, TILE_ROWS);
    for (; chunk.rows - row >= 4; row += 4)
        multiply_rows(&chunk, row, 4);
    for (; row < chunk.rows; row++)
        multiply_rows(&chunk, row, 1);
}

void VARIANT(strip_multiply)(const struct strip_product *product)
{
    struct strip_product chunk = *product;
    for (; chunk.depth > DEPTH_CHUNK; chunk.depth -= DEPTH_CHUNK) {
        struct strip_product part = chunk;
        part.depth = DEPTH_CHUNK;
        multiply_chunk(part);
        chunk.factors += DEPTH_CHUNK * chunk.depth_step;
        chunk.strip += (int64_t)DEPTH_CHUNK * STRIP;
        chunk.mode = chunk.mode == PRODUCT_SET ? PRODUCT_ADD : chunk.mode;
    }
    multiply_chunk(chunk);
}

#if HAS_PAIRS
/* Each lane's two values, rounded to bf16, in one word. */
static ALWAYS_INLINE vector pair_up(const float *low, const float *high)
{
    typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
    words a = (words)(*(const vector *)low) + 0x8000, b = (words)(*(const vector *)high) + 0x8000;
    return (vector)(a >> 16 | (b & 0xffff0000));
}

/* Whole tiles of rows, and `depth` lines from `first` on, in whole vectors of pairs. */
static void multiply_paired(const struct strip_product *products, int count, int64_t first,
                            int64_t depth)
{
    enum { WORDS = PAIRED_DEPTH / 2 };
    _Alignas(64) float lines[MOST_BUNDLED][WORDS * STRIP], factors[TILE_ROWS * WORDS];
    int64_t words = depth / 2, row_step = products->row_step;
    for (int i = 0; i < count; i++)
        for (int64_t at = 0; at < words * STRIP; at += VECTOR_LANES) {
            const float *line = products[i].strip + (first + at / STRIP) * STRIP + at;
            *(vector *)(lines[i] + at) = pair_up(line, line + STRIP);
        }
    for (int64_t top = 0; top < products->rows; top += TILE_ROWS) {
        const float *from = products->factors + top * row_step + first;
        for (int row = 0; row < TILE_ROWS; row++, from += row_step)
            for (int64_t word = 0; word < words; word += VECTOR_LANES)
                *(vector *)(factors + row * WORDS + word) =
                    (vector)_mm512_cvtne2ps_pbh(*(const vector *)(from + 2 * word + VECTOR_LANES),
                                                *(const vector *)(from + 2 * word));
        if (top + TILE_ROWS == products->rows)
            from = products->factors + first + depth;
        for (int i = 0; i < count; i++) {
            float *out = products[i].out + top * products->out_stride;
            struct strip_product tile = {PRODUCT_ADD, out,       products->out_stride,
                                         factors,     WORDS,     1,
                                         lines[i],    TILE_ROWS, words};
            multiply_tile(&tile, 0, TILE_ROWS, 0, true, (struct ahead){i ? NULL : from, row_step});
        }
    }
}
#endif

void VARIANT(strip_multiply_roughly)(const struct strip_product *products, int count)
{
    assert(products->mode == PRODUCT_ADD && products->depth_step == 1 && count <= MOST_BUNDLED);
    int64_t depth = products->depth;
    int64_t exact =
        HAS_PAIRS && products->rows % TILE_ROWS == 0 ? depth % (2 * VECTOR_LANES) : depth;
    for (int i = 0; exact && i < count; i++) {
        struct strip_product part = products[i];
        part.depth = exact;
        VARIANT(strip_multiply)(&part);
    }
#if HAS_PAIRS
    for (int64_t done = exact; done < depth; done += PAIRED_DEPTH)
        multiply_paired(products, count, done, min64(PAIRED_DEPTH, depth - done));
#endif
}

void VARIANT(strip_load)(float *strip, struct matrix rows, const int32_t *lines)
{
    _Alignas(64) float block[STRIP_BLOCK * STRIP] = {0};
    for (int64_t first = 0; first < rows.columns; first += STRIP_BLOCK) {
        int64_t count = min64(STRIP_BLOCK, rows.columns - first);
        VARIANT(transpose_floats)(block, STRIP, matrix_columns(rows, first, count));
        for (int64_t i = 0; i < count; i++)
            memcpy(strip + (lines ? lines[first + i] : first + i) * STRIP, block + i * STRIP,
                   STRIP * sizeof *strip);
    }
}

void VARIANT(strip_unload)(float rows[STRIP][STRIP_BLOCK], const float *strip, const int32_t *lines,
                           int64_t count)
{
    _Alignas(64) float block[STRIP_BLOCK * STRIP];
    for (int64_t i = 0; i < count; i++)
        memcpy(block + i * STRIP, strip + (int64_t)lines[i] * STRIP, STRIP * sizeof *strip);
    VARIANT(transpose_floats)
    (rows[0], STRIP_BLOCK, matrix_of(block, ELEMENT_F32, count, STRIP, STRIP));
}
