/*
 * Min-max fit, rounding and decoding on integer grids, as compressed-tensors does them. They are
 * scalar and free of branches on data, so that one text serves a CPU's vectorised loops and a GPU's
 * threads. Codes are whole floats.
 */
#ifndef QUENCH_KERNELS_GRID_ARITHMETIC_H
#define QUENCH_KERNELS_GRID_ARITHMETIC_H

#include "engine/base/floats.h"
#include "kernels/grid.h"

/* A group's parameters, exactly as they are stored. */
struct grid_parameters {
    float scale, zero;
};

/* A group's minimum and maximum. Start from {0}: every range includes 0. */
struct grid_range {
    uint32_t below; /* the bits of the lowest value, if it is negative */
    int32_t above;  /* the bits of the highest */
};

/* Floats of one sign order as their bits do, and compilers vectorise maxima of integers. */
static inline struct grid_range grid_range_include(struct grid_range range, float value)
{
    uint32_t bits = float_bits(value);
    range.below = bits > range.below ? bits : range.below;
    range.above = (int32_t)bits > range.above ? (int32_t)bits : range.above;
    return range;
}

static inline float grid_range_below(struct grid_range range)
{
    return float_from_bits(range.below >> 31 ? range.below & 0x7fffffffU : 0);
}

static inline float grid_range_above(struct grid_range range)
{
    return float_from_bits((uint32_t)range.above);
}

static inline float grid_range_absmax(struct grid_range range)
{
    float below = grid_range_below(range), above = grid_range_above(range);
    return below > above ? below : above;
}

/* The nearest whole number in [low, high], ties to even. NaN gives `low`. */
static inline float round_within(float value, float low, float high)
{
    const float shift = 0x1.8p23F; /* floats of this size are whole, so the sum rounds */
    value = (value + shift) - shift;
    value = value > low ? value : low;
    return value < high ? value : high;
}

static inline float rounded_to(enum element type, float value)
{
    if (type == ELEMENT_BF16)
        return bf16_to_float(float_to_bf16(value));
    return type == ELEMENT_F16 ? f16_to_float(float_to_f16(value)) : value;
}

/* A scale as `type` holds it. One that comes to 0 is replaced by the type's epsilon. */
static inline float stored_scale(enum element type, float scale)
{
    float epsilon = type == ELEMENT_BF16 ? 0x1p-7F : type == ELEMENT_F16 ? 0x1p-10F : 0x1p-23F;
    scale = rounded_to(type, scale);
    return scale == 0 ? epsilon : scale;
}

/* The code in the middle of an integer grid: 2^(bits-1). */
static inline float grid_middle(struct grid grid)
{
    return (float)(1 << (grid.bits - 1));
}

static inline struct grid_parameters grid_fit(struct grid grid, struct grid_range range)
{
    float below = grid_range_below(range), above = grid_range_above(range);
    float middle = grid_middle(grid);
    if (grid.symmetric) {
        float scale = grid_range_absmax(range) / (middle - 0.5F);
        return (struct grid_parameters){stored_scale(grid.scale_type, scale), middle};
    }
    float scale = stored_scale(grid.scale_type, (above + below) / (2 * middle - 1));
    float zero = round_within(below / scale - middle, -middle, middle - 1) + middle;
    return (struct grid_parameters){scale, zero};
}

static inline float grid_nearest(struct grid grid, struct grid_parameters parameters, float value)
{
    float middle = grid_middle(grid);
    float centred = value / parameters.scale + (parameters.zero - middle);
    return round_within(centred, -middle, middle - 1) + middle;
}

static inline float grid_decode(struct grid_parameters parameters, float code)
{
    return (code - parameters.zero) * parameters.scale;
}

#endif
