/*
 * The min-max fit and the nearest level on every grid. Like grid_arithmetic.h, this is scalar and
 * free of branches on data. A loop vectorises once the grid's kind and scaling are constants.
 */
#ifndef QUENCH_KERNELS_GRID_FIT_H
#define QUENCH_KERNELS_GRID_FIT_H

#include "kernels/grid_codes.h"

static inline float float_abs(float value)
{
    return float_from_bits(float_bits(value) & 0x7fffffffU);
}

/* As rounded_to f16, and quicker, but it stops at the largest one. */
static inline float half_nearest(float value)
{
    return small_float_nearest(value, 10, 0x1p-14F, 65504);
}

/* ---- Levels ---- */

/* A grid's outermost levels, and the zero that it has when symmetric. */
struct grid_levels {
    float low, high, zero;
};

static inline struct grid_levels grid_levels_of(const struct grid *grid)
{
    float middle = grid_middle(*grid);
    if (grid_is_iqk(grid))
        return (struct grid_levels){iqk_levels(grid->bits)[0],
                                    iqk_levels(grid->bits)[(1 << grid->bits) - 1], 0};
    switch (grid->kind) {
    case GRID_BALANCED:
        return (struct grid_levels){0, 2 * middle - 2, middle - 1};
    case GRID_TABLE:
        return (struct grid_levels){table_level(0), table_level(15), 0};
    case GRID_E4M3:
        return (struct grid_levels){-E4M3_LARGEST, E4M3_LARGEST, 0};
    case GRID_E2M1:
        return (struct grid_levels){-E2M1_LARGEST, E2M1_LARGEST, 0};
    case GRID_INTEGER:
        return (struct grid_levels){0, 2 * middle - 1, middle};
    default: /* of a codebook, only the zero is read */
        return (struct grid_levels){-1, 1, 0};
    }
}

static inline bool grid_has_offset(const struct grid *grid)
{
    return !grid->symmetric && grid->zero == ZERO_OFFSET;
}

/* Whether the zero point or offset is a real number, and not a code. */
static inline bool grid_has_real_zero(const struct grid *grid)
{
    return !grid->symmetric && grid->zero != ZERO_WHOLE;
}

/* The level nearest `steps`. Only the evenly spaced kinds read `low` and `high`. */
static inline float grid_snap(enum grid_kind kind, float steps, float low, float high)
{
    if (kind == GRID_E4M3)
        return e4m3_nearest(steps);
    if (kind == GRID_E2M1)
        return small_float_nearest(steps, 1, 1, E2M1_LARGEST);
    if (kind == GRID_SIGN)
        return steps < 0 ? -1.0F : 1.0F;
    if (kind != GRID_TABLE)
        return round_within(steps, low, high);
    float level = table_level(0);
#pragma GCC unroll 16
    for (int code = 1; code < 16; code++) {
        float below = table_level(code - 1), above = table_level(code);
        level += steps > (below + above) / 2 ? above - below : 0;
    }
    return level;
}

static inline int32_t grid_code(enum grid_kind kind, float level)
{
    if (kind == GRID_E4M3)
        return (int32_t)small_float_code(level, 3, 0x1p-6F, 0x80U);
    if (kind == GRID_E2M1)
        return (int32_t)small_float_code(level, 1, 1, 8U);
    if (kind == GRID_SIGN)
        return level > 0;
    if (kind >= GRID_BOOK_IQ1)
        return codebook_code(kind, level);
    if (kind != GRID_TABLE)
        return (int32_t)level;
    int32_t code = 0;
#pragma GCC unroll 16
    for (int below = 0; below < 15; below++)
        code += level > table_level(below);
    return code;
}

/* 1 / scale, or 0 where there is no such float: every weight of the group then takes the zero. */
static inline float scale_inverse(float scale)
{
    return float_abs(scale) > 0x1p-126F ? 1 / scale : 0;
}

/* MLC's choice of a code, with the weight and each intermediate result held in f16. */
static inline float half_precision_nearest(struct grid_parameters parameters, float weight)
{
    float steps = half_nearest(half_nearest(weight) / parameters.scale);
    return round_within(half_nearest(steps + parameters.zero), 0, 2 * parameters.zero);
}

/* ---- Scales in their stored form ---- */

/* The integers by which units can be multiplied. A `zero` of 1 leaves only the odd ones. */
static inline struct grid_levels grid_multiples_of(const struct grid *grid)
{
    float count = (float)(1 << grid->multiple_bits), low = grid->symmetric ? -count / 2 : 0;
    if (grid->odd_multiples)
        return (struct grid_levels){1 - count, count - 1, 1};
    return (struct grid_levels){low, low + count - 1, 0};
}

/* A bias of -0.5 rounds down instead of to nearest, and one of 0.5 up. */
static inline float nearest_multiple(struct grid_levels multiples, float steps, float bias)
{
    float odd = multiples.zero, half = 1 - odd / 2;
    float low = (multiples.low - odd) * half, high = (multiples.high - odd) * half;
    return round_within((steps - odd) * half + bias, low, high) * (1 + odd) + odd;
}

static inline float stored_multiple(struct grid_levels multiples, float value, float unit,
                                    float bias)
{
    return nearest_multiple(multiples, value * scale_inverse(unit), bias) * unit;
}

static inline float stored_byte_scale(float scale, float unit)
{
    float ratio = grid_byte_ratio(scale, unit);
    return (ratio == 0 ? 1.0F / 16 : ratio) * unit;
}

static inline float stored_e4m3_scale(float scale, float tensor_scale)
{
    float stored = e4m3_nearest(scale * tensor_scale);
    return (stored > 0 ? stored : 0x1p-9F) / tensor_scale;
}

/* The min-max scale becomes one that puts the largest weight between 3.5 and 7 steps out. */
static inline float stored_power(float scale)
{
    float power = float_from_bits(float_bits(scale * (12.0F / 7)) & 0x7f800000U);
    return power > 0x1p-125F ? power : 0x1p-125F;
}

/* The unit of a row of SCALING_BYTES: its largest group's lowest level is byte -127. */
static inline float grid_byte_unit(const struct grid *grid, float largest)
{
    float middle = grid_middle(*grid);
    return largest > 1e-30F ? largest * (middle / (middle - 0.5F) / 127) : 1;
}

/* ---- The min-max fit ---- */

/* How many steps from the zero a symmetric grid's min-max fit puts the largest weight. */
static inline float grid_half_range(struct grid_levels levels)
{
    return (levels.high - levels.low) / 2;
}

/* Elsewhere a consumer may divide by the scale, and stored_scale's epsilon stands in for 0. */
static inline bool grid_stores_zero_scales(const struct grid *grid)
{
    return grid->default_fit == DEFAULT_FIT_SEARCH || grid_has_offset(grid);
}

/* The min-max fit, on any grid but one of SCALING_MULTIPLE. `unit` is the row's, if it has one, or
 * else the tensor scale. */
static inline struct grid_parameters grid_minmax_fit(const struct grid *grid,
                                                     struct grid_range range, float unit)
{
    struct grid_levels levels = grid_levels_of(grid);
    float below = grid_range_below(range), size = grid_range_absmax(range);
    if (grid_has_real_zero(grid)) {
        float scale =
            stored_scale(grid->scale_type, (below + grid_range_above(range)) / levels.high);
        float zero = grid_has_offset(grid) ? -below : below / scale;
        return (struct grid_parameters){scale, rounded_to(grid->scale_type, zero)};
    }
    if (!grid->symmetric)
        return grid_fit(*grid, range);
    if (grid->default_fit == DEFAULT_FIT_NARROW)
        size = rounded_to(grid->scale_type, size);
    float scale = size / grid_half_range(levels);
    if (grid->scaling == SCALING_BYTES)
        scale = stored_byte_scale(scale, unit);
    else if (grid->scaling == SCALING_E4M3)
        scale = stored_e4m3_scale(scale, unit);
    else if (grid->scaling == SCALING_POWER)
        scale = stored_power(scale);
    else
        scale = grid->scaling == SCALING_TENSOR ? unit : stored_scale(grid->scale_type, scale);
    return (struct grid_parameters){scale, levels.zero};
}

#endif
