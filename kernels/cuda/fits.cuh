/* One group's scale and zero, as one thread holds them, and rounding. */
#ifndef QUENCH_KERNELS_CUDA_FITS_CUH
#define QUENCH_KERNELS_CUDA_FITS_CUH

#include "kernels/cuda/iqk.cuh"

/* weight = (level - zero) * scale + offset */
struct group_fit {
    float scale, zero, offset;
    float loss;
    /*
     * With the levels held, moving the scale by s and the offset by o from their best values adds
     * curvature * s^2 + (the sum of the importances) * (o + centroid * s)^2 to the loss.
     */
    float curvature, centroid;
};

/* What does not change while a group is fitted. */
struct group_context {
    const grid *on;
    grid_levels levels;
    float unit, offset_unit;
};

/* One group of one row. Groups count by column. */
struct group_index {
    int64_t row, group;
};

DEVICE float *units_at(const quantize_op &op, group_index at)
{
    return pointer<float>(op.units) + at.row * grid_unit_count(&op.grid, op.weights.columns) +
           grid_unit_index(&op.grid, at.group * op.grid.group);
}

DEVICE group_context context_without_units(const quantize_op &op)
{
    return {&op.grid, grid_levels_of(&op.grid), 0, 0};
}

DEVICE group_context context_load(const quantize_op &op, group_index at)
{
    group_context context = context_without_units(op);
    if (grid_unit_count(&op.grid, op.weights.columns) > 0) {
        context.unit = units_at(op, at)[0];
        context.offset_unit = units_at(op, at)[1];
    }
    return context;
}

DEVICE int64_t parameter_index(const quantize_op &op, group_index at)
{
    return at.row * grid_group_count(&op.grid, op.weights.columns) + at.group;
}

DEVICE grid_parameters parameters_load(const quantize_op &op, int64_t index)
{
    return {pointer<float>(op.scales)[index], pointer<float>(op.zeros)[index]};
}

DEVICE void parameters_store(grid_parameters fitted, const quantize_op &op, group_index at)
{
    pointer<float>(op.scales)[parameter_index(op, at)] = fitted.scale;
    pointer<float>(op.zeros)[parameter_index(op, at)] = fitted.zero;
}

DEVICE group_fit fit_load(const quantize_op &op, group_index at)
{
    grid_parameters stored = parameters_load(op, parameter_index(op, at));
    bool offset = grid_has_offset(&op.grid);
    return {stored.scale, offset ? 0 : stored.zero, offset ? stored.zero : 0, 0, 0, 0};
}

DEVICE grid_parameters fit_parameters(const group_fit &own, const grid *on)
{
    return {own.scale, grid_has_offset(on) ? own.offset : own.zero};
}

DEVICE void fit_store(const group_fit &own, const quantize_op &op, group_index at)
{
    parameters_store(fit_parameters(own, &op.grid), op, at);
}

DEVICE group_fit better_fit(const group_fit &best, const group_fit &other)
{
    return other.loss < best.loss ? other : best;
}

DEVICE float storable_scale(const group_context &context, float scale, float bias)
{
    const grid *on = context.on;
    if (grid_has_multiples(on))
        return stored_multiple(grid_multiples_of(on), scale, context.unit, bias);
    if (on->scaling == SCALING_BYTES)
        return stored_byte_scale(scale, context.unit);
    if (on->scaling == SCALING_E4M3)
        return stored_e4m3_scale(scale, context.unit);
    if (on->scaling == SCALING_POWER)
        return stored_power(scale);
    return grid_stores_zero_scales(on) ? rounded_to(on->scale_type, scale)
                                       : stored_scale(on->scale_type, scale);
}

/*
 * Rounds the scale and then the zero to what the grid can store. A real zero moves so that the
 * centroid keeps its weight. The biases are those of stored_multiple.
 */
DEVICE group_fit storable(group_fit own, const group_context &context, float scale_bias = 0,
                          float offset_bias = 0)
{
    const grid *on = context.on;
    float origin = own.offset + (own.centroid - own.zero) * own.scale;
    own.scale = storable_scale(context, own.scale, scale_bias);
    if (!grid_has_real_zero(on))
        return own;
    origin -= own.centroid * own.scale;
    if (on->scaling == SCALING_MULTIPLE) {
        own.offset =
            -stored_multiple(grid_multiples_of(on), -origin, context.offset_unit, offset_bias);
    } else if (grid_has_offset(on)) {
        own.offset = rounded_to(on->scale_type, origin);
    } else {
        own.zero = rounded_to(on->scale_type, -origin * scale_inverse(own.scale));
        own.offset = 0;
    }
    return own;
}

/* On a grid that ties no codes. `inverse` is scale_inverse of the scale. */
DEVICE float nearest_level(const group_context &context, const group_fit &own, float inverse,
                           float target)
{
    float steps = (target - own.offset) * inverse + own.zero;
    if (context.on->kind == GRID_IQK)
        return iqk_levels(context.on->bits)[iqk_code(context.on, steps)];
    return grid_snap(context.on->kind, steps, context.levels.low, context.levels.high);
}

/* Exactly as a container decodes it. */
DEVICE float level_weight(const group_context &context, const group_fit &own, float level)
{
    if (context.on->scaling == SCALING_BYTES)
        return grid_byte_weight(level - own.zero, own.scale, context.unit);
    return (level - own.zero) * own.scale + own.offset;
}

/* ---- Groups in the order of a sweep ---- */

DEVICE int64_t group_of_line(const quantize_op &op, int64_t line)
{
    int64_t width = op.weights.columns;
    return pointer<int32_t>(op.order)[width - 1 - line] / (int32_t)grid_group_size(&op.grid, width);
}

/* The lines within `block` of the group whose last one there is end - 1. */
DEVICE lines group_before(const quantize_op &op, lines block, int64_t end)
{
    int64_t width = op.weights.columns, size = grid_group_size(&op.grid, width);
    int64_t length = min64(size, width - group_of_line(op, end - 1) * size);
    return {max64(end - length, block.first), end};
}

#endif
