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

/* A warp takes one query. The keys that it does not see get exactly 0. */
KERNEL(softmax, launch)
{
    int64_t row = warp_index(), keys = launch.scores.columns;
    if (row >= launch.scores.rows)
        return;
    int64_t end = keys - (launch.queries - 1 - row % launch.queries);
    row_piece seen = {row, launch.window ? max64(end - launch.window, 0) : 0, end};
    const float *scores = floats(launch.scores, row);
    float sink =
        launch.sinks.address ? pointer<float>(launch.sinks)[row / launch.queries] : -INFINITY;
    float largest = sink, total = 0;
    FOR_COLUMNS (key, seen)
        largest = fmaxf(largest, scores[key]);
    largest = lanes_max(largest);
    FOR_COLUMNS (key, seen)
        total += expf(scores[key] - largest);
    float share = 1 / (lanes_sum(total) + expf(sink - largest));
    uint16_t *out = halves(launch.out, row);
    for (int64_t key = lane_index(); key < keys; key += WARP) {
        bool sees = key >= seen.first && key < seen.end;
        out[key] = sees ? float_to_bf16(expf(scores[key] - largest) * share) : 0;
    }
}
