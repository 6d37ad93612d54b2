/*
 * The causal convolution, and linear attention a token at a time: the gated delta rule, KDA and
 * Mamba-2. The columns of a head's state never mix, so a few lanes keep some of them in registers
 * for a whole sample, and meet twice for each token, to sum k S and q S.
 */
#include "kernels/cuda/warps.cuh"

KERNEL(convolve, op)
{
    row_piece own = own_piece(op.out);
    int64_t taps = op.kernel.rows, position = pointer<int32_t>(op.positions)[own.row];
    matrix bias = {op.bias, ELEMENT_F32, 1, op.out.columns, op.out.columns};
    FOR_QUADS (column, own) {
        quad sums = op.bias.address ? load_quad(bias, 0, column, own.end) : quad{};
        for (int64_t back = min64(position / op.dilation, taps - 1); back >= 0; back--) {
            quad in = load_quad(op.in, own.row - back * op.dilation, column, own.end);
            quad weights = load_quad(op.kernel, taps - 1 - back, column, own.end);
            FOR_QUAD (i)
                sums.at[i] += weights.at[i] * in.at[i];
        }
        FOR_QUAD (i)
            sums.at[i] = op.silu ? activate(ACTIVATION_SILU, sums.at[i]) : sums.at[i];
        store_quad(op.out, own.row, column, own.end, sums);
    }
}

/* What a lane needs of a token. It is 13 times 16 bytes, so eight lanes read different banks. */
struct __align__(16) token_part
{
    float q[SCAN_ROWS], k[SCAN_ROWS], decays[SCAN_ROWS];
    float rate; /* of its write: beta, or Mamba's step */
};

#define FOR_SCAN_ROWS(i) _Pragma("unroll") for (int i = 0; i < SCAN_ROWS; i++)
#define FOR_SCAN_COLUMNS(c) _Pragma("unroll") for (int c = 0; c < SCAN_COLUMNS; c++)

DEVICE float sum_among(int lanes, float value)
{
    for (int gap = lanes / 2; gap > 0; gap /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, gap);
    return value;
}

/* `count` channels, then zeros. With a length, the lanes' channels together are scaled to it. */
DEVICE void stage_channels(float *to, const float *from, int count, int lanes, float length)
{
    float values[SCAN_ROWS], squares = 0;
    FOR_SCAN_ROWS (i) {
        values[i] = i < count ? from[i] : 0;
        squares = fmaf(values[i], values[i], squares);
    }
    float scale = length > 0 ? length / sqrtf(sum_among(lanes, squares) + 1e-6F) : 1;
    FOR_SCAN_ROWS (i)
        to[i] = values[i] * scale;
}

/* Of a token and a head, the channels from `first` on. There is no token from row `end` on. */
DEVICE void stage_token(token_part &part, const delta_rule_op &op, int lanes, int64_t row,
                        int64_t end, int64_t head, int first)
{
    int size = (int)(op.k.columns / op.key_heads), count = row < end ? size - first : 0;
    int64_t left = head / (op.heads / op.key_heads) * size + first;
    bool delta = op.b.columns > 0, by_channel = op.a.columns > op.heads;
    stage_channels(part.q, floats(op.q, row) + left, count, lanes,
                   delta ? 1 / sqrtf((float)size) : 0);
    stage_channels(part.k, floats(op.k, row) + left, count, lanes, delta ? 1 : 0);
    if (row >= end)
        return;
    float rate = expf(pointer<float>(op.log_rates)[head]), decay = 0, step = 0;
#pragma unroll 1
    for (int i = 0; i < SCAN_ROWS; i++) {
        if (by_channel ? i < count : i == 0) {
            int64_t at = by_channel ? head * size + first + i : head;
            float x = floats(op.a, row)[at] + pointer<float>(op.biases)[at];
            step = op.lower_bound < 0 ? 0 : activate(ACTIVATION_SOFTPLUS, x);
            decay = expf(op.lower_bound < 0 ? op.lower_bound * sigmoid(rate * x) : -rate * step);
        }
        part.decays[i] = decay;
    }
    part.rate = delta ? sigmoid(floats(op.b, row)[head]) : step;
}

/* Takes v in `values`, and leaves the output there. */
DEVICE void scan_token(float (&state)[SCAN_COLUMNS][SCAN_ROWS], float (&values)[SCAN_COLUMNS],
                       const token_part &part, int lanes, bool delta, float skip)
{
    float known[SCAN_COLUMNS] = {}, seen[SCAN_COLUMNS] = {}, written[SCAN_COLUMNS];
    FOR_SCAN_ROWS (i) {
        FOR_SCAN_COLUMNS (c) {
            state[c][i] *= part.decays[i];
            known[c] = fmaf(part.k[i], state[c][i], known[c]);
        }
    }
    FOR_SCAN_COLUMNS (c)
        written[c] = part.rate * (values[c] - (delta ? sum_among(lanes, known[c]) : 0));
    FOR_SCAN_ROWS (i) {
        FOR_SCAN_COLUMNS (c) {
            state[c][i] = fmaf(part.k[i], written[c], state[c][i]);
            seen[c] = fmaf(part.q[i], state[c][i], seen[c]);
        }
    }
    FOR_SCAN_COLUMNS (c)
        values[c] = sum_among(lanes, seen[c]) + skip * values[c];
}

/*
 * A block takes some columns of one head over one sample. Its threads form teams of `lanes`. In
 * each round every team prepares one token for all, and then takes its columns through them all.
 */
KERNEL(delta_rule, op)
{
    __shared__ token_part parts[SCAN_THREADS];
    int lanes = scan_lanes(&op), teams = SCAN_THREADS / lanes;
    int team = (int)threadIdx.x / lanes, member = (int)threadIdx.x % lanes;
    int64_t blocks = scan_blocks(&op), head = blockIdx.x / blocks % op.heads;
    int64_t size = op.v.columns / op.heads;
    int64_t column = (blockIdx.x % blocks * teams + team) * SCAN_COLUMNS,
            left = head * size + column;
    const int32_t *start = pointer<int32_t>(op.starts) + blockIdx.x / blocks / op.heads;
    int64_t end = start[1];
    bool busy = __any_sync(ALL_LANES, column < size);
    float skip = op.skips.address ? pointer<float>(op.skips)[head] : 0;
    float state[SCAN_COLUMNS][SCAN_ROWS] = {}, next[SCAN_COLUMNS], values[SCAN_COLUMNS];
    FOR_SCAN_COLUMNS (c)
        next[c] = start[0] < end && column + c < size ? floats(op.v, start[0])[left + c] : 0;
    for (int64_t first = start[0]; first < end; first += teams) {
        stage_token(parts[threadIdx.x], op, lanes, first + team, end, head, member * SCAN_ROWS);
        __syncthreads();
        for (int64_t row = first; busy && row < min64(first + teams, end); row++) {
            FOR_SCAN_COLUMNS (c) { /* the next token's values arrive meanwhile */
                values[c] = next[c];
                next[c] = row + 1 < end && column + c < size ? floats(op.v, row + 1)[left + c] : 0;
            }
            scan_token(state, values, parts[(row - first) * lanes + member], lanes,
                       op.b.columns > 0, skip);
            FOR_SCAN_COLUMNS (c)
                if (member == 0 && column + c < size)
                    floats(op.out, row)[left + c] = values[c];
        }
        __syncthreads();
    }
}
