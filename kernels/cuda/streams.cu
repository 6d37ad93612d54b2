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

/* The running one is the last. */
DEVICE matrix depth_vector(const depth_attention_op &op, int index)
{
    int64_t first = index * op.out.columns;
    return first < op.stored.columns ? matrix_columns(op.stored, first, op.out.columns)
                                     : op.running;
}

DEVICE float depth_score(const depth_attention_op &op, const matrix &vector, row_piece own)
{
    matrix gains = {op.gain, ELEMENT_F32, 1, own.end, own.end};
    matrix queries = {op.query, ELEMENT_F32, 1, own.end, own.end};
    float squares = 0, product = 0;
    FOR_QUADS (column, own) {
        quad values = load_quad(vector, own.row, column, own.end);
        quad gain = load_quad(gains, 0, column, own.end);
        quad query = load_quad(queries, 0, column, own.end);
        FOR_QUAD (i) {
            squares = fmaf(values.at[i], values.at[i], squares);
            product = fmaf(values.at[i] * gain.at[i], query.at[i], product);
        }
    }
    squares = lanes_sum(squares);
    return lanes_sum(product) / sqrtf(squares / (float)own.end + op.epsilon);
}

/* A warp takes one token, and lane j holds the weight of vector j. */
KERNEL(depth_attention, op)
{
    static_assert(DEPTH_MOST_VECTORS <= (int)WARP, "a lane for each vector");
    row_piece own = {warp_index(), 0, op.out.columns};
    if (own.row >= op.out.rows)
        return;
    int vectors = (int)(op.stored.columns / own.end) + 1;
    float own_score = -INFINITY, largest = -INFINITY;
    for (int j = 0; j < vectors; j++) {
        float found = depth_score(op, depth_vector(op, j), own);
        own_score = j == lane_index() ? found : own_score;
        largest = fmaxf(largest, found);
    }
    float own_weight = expf(own_score - largest);
    own_weight /= lanes_sum(own_weight);
    for (int j = 0; j < vectors; j++) {
        float weight = __shfl_sync(ALL_LANES, own_weight, j);
        matrix vector = depth_vector(op, j);
        FOR_QUADS (column, own) {
            quad sums = j ? load_quad(op.out, own.row, column, own.end) : quad{};
            quad values = load_quad(vector, own.row, column, own.end);
            FOR_QUAD (i)
                sums.at[i] += weight * values.at[i];
            store_quad(op.out, own.row, column, own.end, sums);
        }
    }
}
