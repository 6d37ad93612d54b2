/* The grids to which a server rounds a linear's inputs, or its KV cache. */
#ifndef QUENCH_KERNELS_INPUT_GRID_H
#define QUENCH_KERNELS_INPUT_GRID_H

#include "kernels/grid_codes.h"

/* With the scale that a group of inputs gets, if none is fixed. */
enum input_kind {
    INPUTS_KEPT,
    INPUTS_INT8,       /* largest magnitude / 127.5 */
    INPUTS_BALANCED,   /* largest magnitude / 127 */
    INPUTS_ASYMMETRIC, /* range / 255, and a zero */
    INPUTS_E4M3,       /* largest magnitude / 448 */
    INPUTS_MXFP8,      /* E4M3, and the power of two that puts the largest in [224, 448) */
    INPUTS_MXFP4,      /* E2M1, and the one that puts it in [3.5, 7) */
    INPUTS_NVFP4,      /* E2M1, and E4M3(largest magnitude / 6 * tensor_scale) / tensor_scale */
};

/* {0} rounds nothing. */
struct input_grid {
    enum input_kind kind;
    int32_t group;                /* columns of a token that share a scale, 0 for all */
    struct grid_parameters fixed; /* for all inputs, unless the scale is 0; the zero is signed */
    float tensor_scale;           /* of INPUTS_NVFP4 */
};

static inline int input_kind_bits(enum input_kind kind)
{
    return kind == INPUTS_KEPT ? 16 : kind >= INPUTS_MXFP4 ? 4 : 8;
}

/* For inputs from `least` to `most`, a range that includes 0. */
static inline struct grid_parameters input_fit(struct input_grid grid, float least, float most)
{
    enum input_kind kind = grid.kind;
    float largest = most > -least ? most : -least;
    if (kind == INPUTS_NVFP4) {
        float stored = e4m3_nearest(largest / E2M1_LARGEST * grid.tensor_scale);
        return (struct grid_parameters){(stored > 0 ? stored : 1) / grid.tensor_scale, 0};
    }
    if (kind == INPUTS_MXFP8 || kind == INPUTS_MXFP4) {
        /* From 1.75 times a power of two on, the sum carries into the exponent. */
        float power = float_from_bits((float_bits(largest) + 0x00200000U) & 0x7f800000U);
        power = power > 0x1p-100F ? power : 0x1p-100F;
        return (struct grid_parameters){power * (kind == INPUTS_MXFP8 ? 0x1p-8F : 0x1p-2F), 0};
    }
    float reach = kind == INPUTS_E4M3 ? E4M3_LARGEST : kind == INPUTS_BALANCED ? 127 : 127.5F;
    float scale = kind == INPUTS_ASYMMETRIC ? (most - least) / 255 : largest / reach;
    scale = scale > 0 ? scale : 1;
    float zero = round_within(-128 - least / scale, -128, 127);
    return (struct grid_parameters){scale, kind == INPUTS_ASYMMETRIC ? zero : 0};
}

/* NaN and infinity give NaN, so that rounding hides no overflow. */
static inline float input_nearest(enum input_kind kind, struct grid_parameters parameters,
                                  float value)
{
    float steps = value / parameters.scale + parameters.zero;
    float level = kind >= INPUTS_MXFP4  ? small_float_nearest(steps, 1, 1, E2M1_LARGEST)
                  : kind >= INPUTS_E4M3 ? e4m3_nearest(steps)
                                        : round_within(steps, -128, 127);
    return (level - parameters.zero) * parameters.scale + value * 0;
}

/* The factor that a row carries, as one to divide by. A row of factor 0 is all zeros anyway. */
static inline float input_row_factor(float row_scale)
{
    float size = float_from_bits(float_bits(row_scale) & 0x7fffffffU);
    return size > 0x1p-60F ? size : 1;
}

/* A group's parameters in a row that carries `factor`. */
static inline struct grid_parameters input_parameters(struct input_grid grid,
                                                      struct grid_range range, float factor)
{
    struct grid_parameters own = grid.fixed;
    if (own.scale == 0)
        own = input_fit(grid, -grid_range_below(range) / factor, grid_range_above(range) / factor);
    return (struct grid_parameters){own.scale * factor, own.zero};
}

/* The larger of `peak` and the range's largest magnitude over `factor`. NaN counts as infinite. */
static inline float input_peak(float peak, struct grid_range range, float factor)
{
    uint32_t below = range.below & (range.below >> 31 ? 0x7fffffffU : 0);
    uint32_t bits = below > (uint32_t)range.above ? below : (uint32_t)range.above;
    float size = float_from_bits(bits < 0x7f800000U ? bits : 0x7f800000U) / factor;
    return size > peak ? size : peak;
}

#endif
