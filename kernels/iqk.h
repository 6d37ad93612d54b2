/*
 * The IQK grids, ik_llama.cpp's own: rules that all devices share. The sets of codes below are
 * constants of its formats (MIT licence, copyright Iwan Kawrakow). Bit c of a set is code c.
 */
#ifndef QUENCH_KERNELS_IQK_H
#define QUENCH_KERNELS_IQK_H

#include "kernels/grid_fit.h"

enum { IQK_LONGEST_GROUP = 32, IQK_LONGEST_SPAN = 4 };

/* GRID_IQK_EVEN: the codes with an even number of set bits, and the rest. */
enum { IQK_EVEN_CODES = 0x9669, IQK_ODD_CODES = 0x6996 };

/* GRID_IQK_PAIRS: byte a is the set of second codes that may follow the first code a. */
#define IQK_PAIRS 0x24d53e7cb176a924ULL

static inline uint32_t iqk_partners(int first)
{
    return (uint32_t)(IQK_PAIRS >> 8 * first) & 255;
}

/* Of the level nearest `steps`. NaN gives 0. */
static inline int32_t iqk_code(const struct grid *grid, float steps)
{
    const float *levels = iqk_levels(grid->bits);
    int32_t code = 0;
    for (int gap = 1 << (grid->bits - 1); gap > 0; gap /= 2)
        code += steps > (levels[code + gap - 1] + levels[code + gap]) / 2 ? gap : 0;
    return code;
}

/* The zero of a group whose flag raises its levels. */
static inline float iqk_raised_zero(const struct grid *grid)
{
    static const float raises[] = {5, 4, 4, 2, 1};
    return grid->kind == GRID_IQK_PAIRS ? 0 : -raises[grid->bits - 2];
}

/*
 * As scale_type holds it. Subnormal f16 values lie far apart, and a unit too small would clip. But
 * no odd multiple is 0, so with those a unit of 0 is nearer to weights of only a few times 2^-24.
 */
static inline float iqk_stored_unit(const struct grid *grid, float unit)
{
    float stored = rounded_to(grid->scale_type, unit);
    bool clips = float_abs(stored) < 0.99F * float_abs(unit) &&
                 !(grid->odd_multiples && float_abs(unit) < 0x1p-32F);
    return clips ? stored + (unit < 0 ? -0x1p-24F : 0x1p-24F) : stored;
}

/*
 * The unit of a row of SCALING_ROW_MULTIPLE: the lowest level of the lowest multiple lies somewhat
 * past the row's largest weight, which a sweep may raise.
 */
static inline float iqk_row_unit(const struct grid *grid, struct grid_range range)
{
    float below = grid_range_below(range), above = grid_range_above(range);
    float headroom = grid->bits == 2 ? 1 : grid->bits == 3 ? 1.05F : 1.25F;
    float reach = grid_levels_of(grid).low * grid_multiples_of(grid).low;
    return iqk_stored_unit(grid, (below > above ? -below : above) * (headroom / reach));
}

#endif
