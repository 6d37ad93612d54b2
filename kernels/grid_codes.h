/* What codes stand for on every grid, and the fields that a container stores. See grid.h. */
#ifndef QUENCH_KERNELS_GRID_CODES_H
#define QUENCH_KERNELS_GRID_CODES_H

#include "kernels/grid_arithmetic.h"

#define E4M3_LARGEST 448.0F
#define E2M1_LARGEST 6.0F

/*
 * The small floats have no infinity, and `fraction` bits after the point. Their normal numbers
 * start at `least`, a power of two. This is the nearest one, ties to even; NaN gives -largest.
 */
static inline float small_float_nearest(float value, int fraction, float least, float largest)
{
    value = value > -largest ? value : -largest;
    value = value < largest ? value : largest;
    float binade = float_from_bits(float_bits(value) & 0x7f800000U);
    float shift = (binade > least ? binade : least) * (float)(3 << (22 - fraction));
    return (value + shift) - shift;
}

/* The bits of such a number, with `sign` set if it is below 0. */
static inline uint32_t small_float_code(float value, int fraction, float least, uint32_t sign)
{
    float size = float_from_bits(float_bits(value) & 0x7fffffffU);
    uint32_t subnormal = (float_bits(size + least) - float_bits(least)) >> (23 - fraction);
    uint32_t normal = (float_bits(size) - float_bits(least / 2)) >> (23 - fraction);
    return (size < least ? subnormal : normal) | (value < 0 ? sign : 0);
}

static inline float small_float_abs(uint32_t bits, int fraction, float least)
{
    float subnormal = (float)(int32_t)bits * (least / (float)(1 << fraction));
    float normal = float_from_bits((bits << (23 - fraction)) + float_bits(least / 2));
    return bits >> fraction ? normal : subnormal;
}

static inline float e4m3_nearest(float value)
{
    return small_float_nearest(value, 3, 0x1p-6F, E4M3_LARGEST);
}

static inline uint8_t e4m3_code(float value)
{
    return (uint8_t)small_float_code(e4m3_nearest(value), 3, 0x1p-6F, 0x80U);
}

static inline float e4m3_value(uint8_t code)
{
    float size = small_float_abs(code & 0x7fU, 3, 0x1p-6F);
    size = (code & 0x7fU) == 0x7fU ? float_from_bits(0x7fc00000U) : size;
    return code & 0x80U ? -size : size;
}

static inline float e2m1_value(uint8_t code)
{
    float size = small_float_abs(code & 7U, 1, 1);
    return code & 8U ? -size : size;
}

/* The scale of the MX formats: 2^(code - 127). */
static inline float e8m0_value(uint8_t code)
{
    return float_from_bits(code == 255 ? 0x7fc00000U : code ? (uint32_t)code << 23 : 0x00400000U);
}

/*
 * The 2^bits levels of 2 to 6 bits, ascending. They are constants of the formats: ggml's for 4
 * bits, and ik_llama.cpp's for the rest (both under the MIT licence).
 */
static inline const float *iqk_levels(int bits)
{
    /* clang-format off */
    static const float levels[] = {
        -31, -13, 1, 17,
        -63, -40, -23, -10, 1, 13, 28, 47,
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
        -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
        -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
        -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
        -51, -47, -44, -40, -37, -34, -31, -28, -25, -22, -19, -16, -13, -11, -8, -5,
        -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44,
        47, 51, 55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
    };
    /* clang-format on */
    return levels + (1 << bits) - 4;
}

static inline float table_level(int code)
{
    return iqk_levels(4)[code & 15];
}

#define IQ1_SHIFT 0.125F

/* A digit's level, without its sign or shift. */
static inline float codebook_size(enum grid_kind kind, int digit)
{
    if (kind == GRID_BOOK_IQ1)
        return (float)(digit - 1);
    if (kind < GRID_BOOK_IQ3_XXS)
        return digit == 0 ? 1 : digit == 1 ? 3.125F : 5.375F;
    return kind == GRID_BOOK_IQ3_XXS && digit == 7 ? 15.5F : (float)(2 * digit + 1);
}

static inline float codebook_level(enum grid_kind kind, int code)
{
    float size = codebook_size(kind, code & 7), sign = code & 8 ? -1.0F : 1.0F;
    return kind == GRID_BOOK_IQ1 ? size + sign * IQ1_SHIFT : size * sign;
}

static inline int32_t codebook_code(enum grid_kind kind, float level)
{
    int32_t digit = (int32_t)(level + 1.5F);
    if (kind == GRID_BOOK_IQ1)
        return digit | (level + 1 < (float)digit ? 8 : 0);
    return level < 0 ? (int32_t)(level / -2) | 8 : (int32_t)(level / 2);
}

/* Of any kind but the IQK ones, whose levels go by the bits. */
static inline float grid_level(enum grid_kind kind, uint8_t code)
{
    if (kind >= GRID_BOOK_IQ1)
        return codebook_level(kind, code);
    if (kind == GRID_SIGN)
        return code ? 1.0F : -1.0F;
    if (kind == GRID_TABLE)
        return table_level(code);
    if (kind == GRID_E4M3)
        return e4m3_value(code);
    return kind == GRID_E2M1 ? e2m1_value(code) : (float)code;
}

/* The integer by which SCALING_MULTIPLE multiplies a unit. */
static inline int grid_multiple(float value, float unit)
{
    return unit == 0 ? 0 : (int)round_within(value / unit, -128, 127);
}

/* What SCALING_BYTES stores for a group. */
static inline float grid_byte_ratio(float scale, float unit)
{
    return round_within(scale / unit * 16, -254, 254) / 16;
}

static inline float grid_byte_weight(float steps, float scale, float unit)
{
    return round_within(steps * grid_byte_ratio(scale, unit), -128, 127) * unit;
}

/* The tensor_scale of SCALING_E4M3, for weights no larger than this. */
static inline float grid_tensor_scale(float largest)
{
    return largest > 1e-30F ? E4M3_LARGEST * E2M1_LARGEST / largest : 1;
}

/* The weight that a code stands for. Only SCALING_BYTES reads `unit`. */
static inline float grid_weight(const struct grid *grid, struct grid_parameters parameters,
                                float unit, uint8_t code)
{
    float level = grid_is_iqk(grid) ? iqk_levels(grid->bits)[code] : grid_level(grid->kind, code);
    if (grid->scaling == SCALING_BYTES)
        return grid_byte_weight(level - parameters.zero, parameters.scale, unit);
    if (!grid->symmetric && grid->zero == ZERO_OFFSET)
        return level * parameters.scale + parameters.zero;
    return grid_decode(parameters, level);
}

#endif
