/* The gain of kernels/row_gain.h: Q by line, which the host multiplies by U, and then the gain. */
#include "kernels/cuda/fits.cuh"

KERNEL(decode_lines, work)
{
    const quantize_op &op = work.op;
    row_piece own = own_piece(op.weights);
    const float *levels = pointer<float>(work.levels) + own.row * work.errors.stride;
    int64_t size = grid_group_size(&op.grid, op.weights.columns);
    FOR_COLUMNS (column, own) {
        int32_t line = pointer<int32_t>(work.lines)[column];
        group_fit fitted = fit_load(op, {own.row, column / size});
        floats(work.errors, own.row)[line] =
            (levels[line] - fitted.zero) * fitted.scale + fitted.offset;
    }
}

/* A warp takes a row, whose errors hold UQ. */
KERNEL(gain_rows, work)
{
    const quantize_op &op = work.op;
    int64_t row = warp_index(), width = op.weights.columns;
    if (row >= op.weights.rows)
        return;
    matrix residuals = work.errors;
    residuals.data = work.residuals;
    row_piece whole = {row, 0, width};
    float gain = row_gain({piece_dot(work.errors, work.errors, whole),
                           piece_dot(work.errors, residuals, whole),
                           piece_dot(residuals, residuals, whole)});
    for (int64_t i = lane_index(); i < grid_group_count(&op.grid, width); i += WARP) {
        grid_parameters group = parameters_load(op, parameter_index(op, {row, i}));
        parameters_store(gained_parameters(&op.grid, group, units_at(op, {row, i}), gain), op,
                         {row, i});
    }
    __syncwarp();
    float *units = units_at(op, {row, 0});
    for (int64_t i = lane_index(); i < grid_unit_count(&op.grid, width); i += WARP)
        units[i] = gained(&op.grid, units[i], gain);
}
