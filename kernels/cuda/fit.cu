/* Fitting many groups at once: a thread for each short one, and a warp for each long one. */
#include "kernels/cuda/search.cuh"
#include "kernels/cuda/units.cuh"

/* A warp takes a span. */
KERNEL(importance, launch)
{
    int64_t width = launch.op.weights.columns;
    matrix given = {launch.op.importance, ELEMENT_F32, 1, width, width};
    row_piece own = own_piece(given, span_size(&launch.op));
    float largest = given.data.address ? grid_range_above(piece_range(given, own)) : 0;
    FOR_COLUMNS (column, own)
        pointer<float>(launch.importance)[column] =
            given.data.address ? scaled_importance(floats(given, 0)[column], largest) : 1;
}

/* ---- Short groups. A block takes a span of WARP rows: a lane is a row, and a warp a group. ----
 */

constexpr int TILE_STEP = WARP + 1; /* so that a row and a column both lie in all the banks */

struct span_tile {
    float targets[SPAN_COLUMNS * TILE_STEP];
    float importance[SPAN_COLUMNS];
    group_fit ideals[MOST_SUPER_GROUPS * WARP];
    float masses[MOST_SUPER_GROUPS];
};

struct span_work {
    const fit_launch &launch;
    span_tile &tile;
    int64_t first_row, first_group;
    int rows, columns, size;
};

/* Lanes without a row rest. */
#define FOR_OWN_GROUPS(group, work)                                                                \
    for (int group = (int)(threadIdx.x / WARP);                                                    \
         lane_index() < (work).rows && group * (work).size < (work).columns; group += SPAN_WARPS)

DEVICE void load_span(const span_work &work)
{
    static_assert(fit_span_threads == SPAN_COLUMNS, "a thread loads a column");
    const fit_launch &launch = work.launch;
    int own = (int)threadIdx.x;
    if (own >= work.columns)
        return;
    int64_t at = work.first_group * work.size + own;
    at = launch.mode == FIT_PRESWEEP_UNITS ? pointer<int32_t>(launch.lines)[at]
                                           : tied_column(grid_tied_span(&launch.op.grid), at);
    for (int row = 0; row < work.rows; row++)
        work.tile.targets[own * TILE_STEP + row] = floats(launch.targets, work.first_row + row)[at];
    if (launch.importance.address)
        work.tile.importance[own] = pointer<float>(launch.importance)[at];
}

DEVICE group_index index_in_span(const span_work &work, int group)
{
    return {work.first_row + lane_index(), work.first_group + group};
}

DEVICE search<1> search_in_span(const span_work &work, int group, const group_context &context)
{
    int first = group * work.size;
    return search_begin<1>(context, work.tile.targets + first * TILE_STEP + lane_index(), TILE_STEP,
                           work.tile.importance + first, min64(work.size, work.columns - first));
}

DEVICE void minmax_span(const span_work &work)
{
    const quantize_op &op = work.launch.op;
    FOR_OWN_GROUPS (group, work) {
        grid_range range = {0, 0};
        int end = (int)min64((group + 1) * work.size, work.columns);
        for (int column = group * work.size; column < end; column++)
            range = grid_range_include(range, work.tile.targets[column * TILE_STEP + lane_index()]);
        group_index at = index_in_span(work, group);
        parameters_store(grid_minmax_fit(&op.grid, range, context_load(op, at).unit), op, at);
    }
}

DEVICE void search_span(const span_work &work)
{
    const quantize_op &op = work.launch.op;
    FOR_OWN_GROUPS (group, work) {
        group_index at = index_in_span(work, group);
        search<1> own = search_in_span(work, group, context_load(op, at));
        fit_store(searched_fit(own, scan_steps(&op)), op, at);
    }
}

DEVICE void search_super_block(const span_work &work)
{
    const quantize_op &op = work.launch.op;
    bool presweep = work.launch.mode == FIT_PRESWEEP_UNITS;
    group_fit *ideals = work.tile.ideals + lane_index();
    FOR_OWN_GROUPS (group, work) {
        search<1> own = search_in_span(work, group, context_without_units(op));
        ideals[group * WARP] =
            refine(own, scan(own, presweep ? PRESWEEP_STEPS : scan_steps(&op), 0, 1));
        if (lane_index() == 0)
            work.tile.masses[group] = own.mass;
    }
    __syncthreads();
    if ((int)threadIdx.x < work.rows)
        choose_units(units_at(op, index_in_span(work, 0)), &op.grid, presweep, ideals,
                     work.tile.masses);
    if (presweep)
        return;
    __syncthreads();
    FOR_OWN_GROUPS (group, work) {
        group_index at = index_in_span(work, group);
        search<1> own = search_in_span(work, group, context_load(op, at));
        fit_store(round_fit(own, ideals[group * WARP], minmax_fit(own)), op, at);
    }
}

KERNEL(fit_span, launch)
{
    __shared__ span_tile tile;
    const quantize_op &op = launch.op;
    int64_t width = op.weights.columns, size = grid_group_size(&op.grid, width);
    int64_t columns = span_size(&op), spans = divide_up(width, columns);
    int64_t first_row = blockIdx.x / spans * WARP, first = blockIdx.x % spans * columns;
    span_work work = {launch,
                      tile,
                      first_row,
                      first / size,
                      (int)min64(WARP, op.weights.rows - first_row),
                      (int)min64(columns, width - first),
                      (int)size};
    load_span(work);
    __syncthreads();
    if (op.grid.scaling == SCALING_MULTIPLE)
        search_super_block(work);
    else if (op_searches(&op))
        search_span(work);
    else
        minmax_span(work);
}

/* ---- Long groups ---- */

KERNEL(fit_long, launch)
{
    const quantize_op &op = launch.op;
    bool in_sweep = launch.mode == FIT_LONG_GROUP;
    int64_t size = grid_group_size(&op.grid, op.weights.columns);
    row_piece own = in_sweep ? row_piece{warp_index(), launch.group.first, launch.group.end}
                             : own_piece(op.weights, size);
    if (own.row >= op.weights.rows || own.first == own.end)
        return;
    group_index at = {own.row, in_sweep ? group_of_line(op, own.first) : own.first / size};
    group_context context = context_load(op, at);
    grid_parameters fitted;
    if (in_sweep || op_searches(&op)) {
        search<WARP> shared =
            search_begin<WARP>(context, floats(launch.targets, own.row) + own.first, 1,
                               pointer<float>(launch.importance) + own.first, own.end - own.first);
        group_fit best =
            op_searches(&op) ? searched_fit(shared, scan_steps(&op)) : minmax_fit(shared);
        fitted = fit_parameters(best, &op.grid);
    } else {
        fitted = grid_minmax_fit(&op.grid, piece_range(launch.targets, own), context.unit);
    }
    if (lane_index() == 0)
        parameters_store(fitted, op, at);
}
