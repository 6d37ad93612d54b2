/* A residual of several streams: mixing them, and the weights for that. */
#include "kernels/cuda/warps.cuh"

/* A warp takes the same piece of every stream, so it finds the inputs in the cache again. */
KERNEL(mix, op)
{
    row_piece own = own_piece(matrix_columns(op.out, 0, op.width));
    int inputs = (int)(op.in.columns / op.width), outputs = (int)(op.out.columns / op.width);
    const float *weights = op.weights.columns ? floats(op.weights, own.row) : nullptr;
    FOR_QUADS (column, own) {
        for (int j = 0; j < outputs; j++) {
            matrix out = matrix_columns(op.out, j * op.width, op.width);
            quad sums = op.accumulate ? load_quad(out, own.row, column, own.end) : quad{};
            for (int from = op.diagonal ? j : 0; from < (op.diagonal ? j + 1 : inputs); from++) {
                matrix in = matrix_columns(op.in, from * op.width, op.width);
                quad values = load_quad(in, own.row, column, own.end);
                float weight = weights ? weights[op.diagonal ? j : from * outputs + j] : 1;
                FOR_QUAD (i)
                    sums.at[i] += op.scale * weight * values.at[i];
            }
            store_quad(out, own.row, column, own.end, sums);
        }
    }
}

/* A token has some two dozen weights, so one thread takes them all. */
KERNEL(hyper_weights, op)
{
    int64_t row = warp_index() * WARP + lane_index();
    if (row < op.in.rows)
        hyper_weights_of(&op, floats(op.out, row), floats(op.in, row), pointer<float>(op.bases),
                         pointer<float>(op.scales));
}

/* A warp takes one stream of one token. */
KERNEL(agreement, op)
{
    int64_t width = op.a.columns / op.out.columns;
    row_piece own = own_piece(op.a, width);
    float dot = piece_dot(op.a, op.b, own);
    if (own.end > 0 && lane_index() == 0)
        floats(op.out, own.row)[own.first / width] = agreement_of(dot, width);
}
