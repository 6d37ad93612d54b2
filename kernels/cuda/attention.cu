/* What attention needs around its two batched products. */
#include "kernels/cuda/warps.cuh"

KERNEL(heads, launch)
{
    row_piece own = own_piece(launch.out);
    int64_t head = (launch.first_head + own.row / launch.in.rows) / launch.sharing;
    matrix in = matrix_columns(launch.in, head * launch.out.columns, launch.out.columns);
    int64_t token = own.row % launch.in.rows;
    FOR_QUADS (column, own)
        store_quad(launch.out, own.row, column, own.end, load_quad(in, token, column, own.end));
}

/* What one query sees of a run of keys: those of some columns that the mask, if any, shows. */
struct view {
    row_piece columns;
    const float *scores, *mask;
    int first, step;
};

DEVICE view view_of(const softmax_launch &launch, const key_run &run, int64_t row)
{
    int64_t query = row % launch.queries, head = launch.first_head + row / launch.queries;
    int64_t end =
        min64((launch.first_query + query - run.first + run.step) / run.step, run.scores.columns);
    const float *mask = floats(run.mask, query) + head / launch.mask_heads * launch.mask_words;
    return {{row, run.window ? max64(end - run.window, 0) : 0, end},
            floats(run.scores, row),
            run.mask.columns ? mask : nullptr,
            (int)run.first,
            (int)run.step};
}

DEVICE bool is_shown(const view &seen, int64_t key)
{
    int position = seen.first + (int)key * seen.step;
    return !seen.mask || ((int)seen.mask[position / MASK_BITS] >> position % MASK_BITS & 1);
}

/* A warp takes one query. The keys that it does not see get exactly 0. */
KERNEL(softmax, launch)
{
    int64_t row = warp_index();
    if (row >= launch.runs[0].scores.rows)
        return;
    const view views[2] = {view_of(launch, launch.runs[0], row),
                           view_of(launch, launch.runs[1], row)};
    int64_t head = launch.first_head + row / launch.queries;
    float sink = launch.sinks.address ? pointer<float>(launch.sinks)[head] : -INFINITY;
    float largest = sink, total = 0;
#pragma unroll
    for (const view &seen : views)
        FOR_COLUMNS (key, seen.columns)
            largest = is_shown(seen, key) ? fmaxf(largest, seen.scores[key]) : largest;
    largest = lanes_max(largest);
#pragma unroll
    for (const view &seen : views)
        FOR_COLUMNS (key, seen.columns)
            total += is_shown(seen, key) ? expf(seen.scores[key] - largest) : 0;
    float share = 1 / (lanes_sum(total) + expf(sink - largest));
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const view &seen = views[i];
        uint16_t *out = halves(launch.runs[i].weights, row);
        for (int64_t key = lane_index(); key < launch.runs[i].scores.columns; key += WARP) {
            bool sees = key >= seen.columns.first && key < seen.columns.end && is_shown(seen, key);
            out[key] = sees ? float_to_bf16(expf(seen.scores[key] - largest) * share) : 0;
        }
    }
}
