/*
 * The micro-kernel on AMX, for pairs of bf16 whose left operand lies row by row. A tile register is
 * 16 rows of 16 words. Tiles 0 to 3 hold a square of 32 by 32 sums, 4 and 5 the upper and lower
 * rows of the left operand, and 6 and 7 the panel's two halves.
 */
#include <assert.h>

#include "kernels/cpu/amx.h"
#include "kernels/cpu/panel.h"

#if BUILDS_AMX
#define WITH_TILES __attribute__((target("amx-tile,amx-bf16")))

enum { SIDE = 16, ROW_BYTES = SIDE * 4, PANEL_BYTES = PANEL * 4 };

/* As LDTILECFG reads it. */
struct tile_shapes {
    _Alignas(64) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

/* GCC's intrinsics do not tell it what memory they touch. */
static ALWAYS_INLINE void touched(const void *memory)
{
    __asm__ volatile("" : : "r"(memory) : "memory");
}

/* Loading shapes is slow and reading them is not. Another library may have changed this thread's.
 */
static WITH_TILES void shape_tiles(int64_t rows)
{
    const uint8_t upper = (uint8_t)min64(rows, SIDE), lower = (uint8_t)(rows - upper);
    struct tile_shapes present,
        wanted = {1, .rows = {upper, upper, lower, lower, upper, lower, SIDE, SIDE}};
    for (int tile = 0; tile < 8; tile++)
        wanted.row_bytes[tile] = wanted.rows[tile] ? ROW_BYTES : 0;
    _tile_storeconfig(&present);
    touched(&present);
    touched(&wanted);
    if (memcmp(&present, &wanted, sizeof wanted) != 0) /* NOLINT: it has no padding */
        _tile_loadconfig(&wanted);
    touched(&wanted);
}

/* The left operand stays in the first-level cache, and the panel only passes through. */
static WITH_TILES void add_steps(const float *left, int64_t row_step, const float *panel,
                                 int64_t steps, bool lower)
{
    touched(left);
    touched(panel);
    for (; steps > 0; steps--, left += SIDE, panel += SIDE * PANEL) {
        _tile_loadd(4, left, 4 * row_step);
        _tile_stream_loadd(6, panel, PANEL_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, panel + SIDE, PANEL_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        if (lower) {
            _tile_loadd(5, left + SIDE * row_step, 4 * row_step);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    touched(left);
}

/* The words after the last whole step, filled up with zeros on both sides. */
static void add_last_step(const struct panel_product *product, int64_t words)
{
    _Alignas(64) float left[PANEL_TILE_ROWS * SIDE] = {0}, panel[SIDE * PANEL] = {0};
    int64_t first = product->depth - words;
    for (int64_t row = 0; row < product->rows; row++)
        memcpy(left + row * SIDE, product->left + row * product->row_step + first,
               (size_t)words * sizeof *left);
    memcpy(panel, product->panel + first * PANEL, (size_t)words * PANEL_BYTES);
    add_steps(left, SIDE, panel, 1, product->rows > SIDE);
}

static WITH_TILES void sum_square(const struct panel_product *product, float *sums)
{
    bool lower = product->rows > SIDE;
    shape_tiles(product->rows);
    _tile_zero(0);
    _tile_zero(1);
    if (lower) {
        _tile_zero(2);
        _tile_zero(3);
    }
    add_steps(product->left, product->row_step, product->panel, product->depth / SIDE, lower);
    if (product->depth % SIDE)
        add_last_step(product, product->depth % SIDE);
    _tile_stored(0, sums, PANEL_BYTES);
    _tile_stored(1, sums + SIDE, PANEL_BYTES);
    if (lower) {
        _tile_stored(2, sums + SIDE * PANEL, PANEL_BYTES);
        _tile_stored(3, sums + SIDE * PANEL + SIDE, PANEL_BYTES);
    }
}

void VARIANT(panel_multiply)(const struct panel_product *product)
{
    assert(product->paired && product->depth_step == 1 && product->rows <= PANEL_TILE_ROWS);
    _Alignas(64) float sums[PANEL_TILE_ROWS * PANEL];
    for (int64_t row = 0; row < product->rows; row++)
        for (int column = 0; column < PANEL; column += SIDE)
            __builtin_prefetch(product->out + row * product->out_stride + column);
    sum_square(product, sums);
    float scale = product->scale;
    for (int64_t row = 0, columns = product->columns; row < product->rows; row++) {
        float *restrict out = product->out + row * product->out_stride;
        const float *from = sums + row * PANEL;
        if (product->accumulate)
            for (int64_t i = 0; i < columns; i++)
                out[i] = fmaf(scale, from[i], out[i]);
        else
            for (int64_t i = 0; i < columns; i++)
                out[i] = scale * from[i];
    }
}
#endif
