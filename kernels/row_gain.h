/*
 * One gain for each row, after a sweep. Least squares at 3 bits and under leaves every output too
 * small: Q A V' < V A V'. Raising a row's scales to equality adds to the layer's error, and
 * lowers the model's KL divergence.
 */
#ifndef QUENCH_KERNELS_ROW_GAIN_H
#define QUENCH_KERNELS_ROW_GAIN_H

#include "kernels/solver_rules.h"

/* With A = U'U and the residuals Y = U (V - Q): the dot products of a row's UQ and Y. */
struct row_products {
    float qq, qy, yy;
};

static inline bool op_has_gain(const struct quantize_op *op)
{
    return op->gain && op->grid.bits <= 3 &&
           (op->grid.scaling == SCALING_FLOAT || grid_has_multiples(&op->grid));
}

/* A row that lost more than this is mostly noise, which a gain would only raise. */
#define MOST_SHRINKAGE 0.3F

/* V A V' / Q A V' */
static inline float row_gain(struct row_products row)
{
    float shrinkage = (row.qy + row.yy) / (row.qq + row.qy);
    return shrinkage > 0 ? 1 + (shrinkage < MOST_SHRINKAGE ? shrinkage : MOST_SHRINKAGE) : 1;
}

/* Of a unit, or of a scale or offset that is stored by itself. */
static inline float gained(const struct grid *grid, float value, float gain)
{
    return rounded_to(grid->scale_type, value * gain);
}

/* `units` are the group's, before their own gain. */
static inline struct grid_parameters gained_parameters(const struct grid *grid,
                                                       struct grid_parameters group,
                                                       const float *units, float gain)
{
    bool offset = grid_has_offset(grid);
    if (grid_has_multiples(grid)) {
        group.scale = (float)grid_multiple(group.scale, units[0]) * gained(grid, units[0], gain);
        if (offset)
            group.zero = (float)grid_multiple(group.zero, units[1]) * gained(grid, units[1], gain);
    } else {
        group.scale = gained(grid, group.scale, gain);
        group.zero = offset ? gained(grid, group.zero, gain) : group.zero;
    }
    return group;
}

#endif
