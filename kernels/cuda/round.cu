/* Scales that several groups share, and rounding to nearest. */
#include "kernels/cuda/fits.cuh"

/* A warp takes a row. */
KERNEL(row_unit, op)
{
    row_piece own = {warp_index(), 0, op.weights.columns};
    if (own.row >= op.weights.rows)
        return;
    float unit = op.grid.scaling == SCALING_E4M3 ? op.tensor_scale
                                                 : row_unit(&op, piece_range(op.weights, own));
    if (lane_index() < 2)
        units_at(op, {own.row, 0})[lane_index()] = lane_index() == 0 ? unit : 0;
}

/* A block takes one group of SCALE_ROWS rows. */
KERNEL(block_scale, op)
{
    constexpr int WARPS = block_scale_threads / WARP;
    __shared__ grid_range ranges[WARPS];
    int64_t width = op.weights.columns, size = grid_group_size(&op.grid, width);
    int64_t groups = grid_group_count(&op.grid, width), group = blockIdx.x % groups;
    int64_t first = blockIdx.x / groups * SCALE_ROWS;
    int64_t end = min64(first + SCALE_ROWS, op.weights.rows);
    row_piece own = {first + threadIdx.x / WARP, group * size, min64((group + 1) * size, width)};
    grid_range range = {0, 0};
    for (; own.row < end; own.row += WARPS)
        FOR_COLUMNS (column, own)
            range = grid_range_include(range, floats(op.weights, own.row)[column]);
    range = lanes_range(range);
    if (lane_index() == 0)
        ranges[threadIdx.x / WARP] = range;
    __syncthreads();
    range = lanes_range<WARPS>(ranges[lane_index() % WARPS]);
    if (first + threadIdx.x < end)
        parameters_store(grid_minmax_fit(&op.grid, range, op.tensor_scale), op,
                         {first + threadIdx.x, group});
}

/* Each format's own tool divides and rounds like this, to the last bit. */
DEVICE uint8_t nearest_code(const quantize_op &op, grid_parameters fitted, float weight)
{
    const grid &on = op.grid;
    if (on.default_fit == DEFAULT_FIT_NARROW && on.scale_type == ELEMENT_F16 && !op_searches(&op))
        return (uint8_t)(int32_t)half_precision_nearest(fitted, weight);
    if (on.scaling == SCALING_BYTES ||
        (on.kind == GRID_INTEGER && on.default_fit == DEFAULT_FIT_RANGE &&
         !grid_has_real_zero(&on)))
        return (uint8_t)(int32_t)grid_nearest(on, fitted, weight);
    grid_levels levels = grid_levels_of(&on);
    float offset = grid_has_offset(&on) ? fitted.zero : 0;
    float divisor = fitted.scale == 0 ? INFINITY : fitted.scale;
    float steps = (weight - offset) / divisor + (fitted.zero - offset);
    return (uint8_t)grid_code(on.kind, grid_snap(on.kind, steps, levels.low, levels.high));
}

/* Writes the piece's codes, which `code_of(column, parameters, weight)` gives, and leaves W - Q. */
template <class Codes> DEVICE void store_codes(const quantize_op &op, row_piece own, Codes code_of)
{
    uint32_t size = (uint32_t)grid_group_size(&op.grid, op.weights.columns);
    int64_t first_group = parameter_index(op, {own.row, 0});
    float unit = context_load(op, {own.row, 0}).unit, *weights = floats(op.weights, own.row);
    FOR_COLUMNS (column, own) {
        grid_parameters fitted = parameters_load(op, first_group + (uint32_t)column / size);
        float weight = weights[column];
        uint8_t code = code_of(column, fitted, weight);
        pointer<uint8_t>(op.codes)[own.row * op.weights.columns + column] = code;
        weights[column] = weight - grid_weight(&op.grid, fitted, unit, code);
    }
}

KERNEL(round, op)
{
    store_codes(op, own_piece(op.weights), [&](int64_t, grid_parameters fitted, float weight) {
        return nearest_code(op, fitted, weight);
    });
}

/* A lane for each line, in the order of tied_line. */
KERNEL(iqk_round, launch)
{
    const quantize_op &op = launch.op;
    row_piece own = own_piece(op.weights);
    FOR_COLUMNS (line, own) {
        int64_t column = tied_column(grid_tied_span(&op.grid), line);
        group_fit fitted = fit_load(op, {own.row, column / op.grid.group});
        float &weight = floats(op.weights, own.row)[column];
        float level = tied_level(op.grid, weight * scale_inverse(fitted.scale) + fitted.zero,
                                 pointer<float>(launch.importance)[column]);
        pointer<uint8_t>(op.codes)[own.row * op.weights.columns + column] =
            (uint8_t)iqk_code(&op.grid, level);
        weight -= (level - fitted.zero) * fitted.scale;
    }
}

/* After a sweep, which has left the levels by line. */
KERNEL(encode, work)
{
    row_piece own = own_piece(work.op.weights);
    const float *levels = pointer<float>(work.levels) + own.row * work.errors.stride;
    store_codes(work.op, own, [&](int64_t column, grid_parameters, float) {
        const grid &on = work.op.grid;
        float level = levels[pointer<int32_t>(work.lines)[column]];
        return (uint8_t)(grid_is_iqk(&on) ? iqk_code(&on, level) : grid_code(on.kind, level));
    });
}
