/* The operations that sum along a row or a group of its columns, with a warp for each. */
#include "kernels/cuda/warps.cuh"

DEVICE float piece_dot(const matrix &a, const matrix &b, row_piece own)
{
    quad sums = {};
    FOR_QUADS (column, own) {
        quad left = load_quad(a, own.row, column, own.end);
        quad right = load_quad(b, own.row, column, own.end);
        FOR_QUAD (i)
            sums.at[i] = fmaf(left.at[i], right.at[i], sums.at[i]);
    }
    return lanes_sum((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]));
}

KERNEL(row_dot, op)
{
    int64_t row = warp_index();
    if (row >= op.a.rows)
        return;
    float sum = piece_dot(op.a, op.b, {row, 0, op.a.columns});
    if (lane_index() == 0)
        pointer<float>(op.out)[row] = sum;
}

/* Large terms of both signs may cancel, so they are summed in double precision. */
KERNEL(weigh, launch)
{
    int64_t row = warp_index();
    if (row >= launch.products.rows)
        return;
    row_piece own = {row, 0, launch.products.columns - launch.products.rows + row + 1};
    double sum = 0;
    FOR_COLUMNS (column, own) {
        float product = floats(launch.products, row)[column];
        sum += (double)floats(launch.hessian, row)[column] *
               (column + 1 < own.end ? product : product / 2);
    }
    sum = lanes_sum(sum);
    if (lane_index() == 0)
        pointer<double>(launch.sums)[row] = 2 * sum;
}

KERNEL(total, launch)
{
    double sum = 0;
    for (int64_t i = lane_index(); i < launch.count; i += WARP)
        sum += pointer<double>(launch.sums)[i];
    sum = lanes_sum(sum);
    for (int64_t row = lane_index(); row < launch.rows; row += WARP)
        pointer<float>(launch.out)[row] = row == 0 ? (float)sum : 0;
}

KERNEL(norm, op)
{
    row_piece own = own_piece(op.in, op.width);
    float mean = piece_dot(op.in, op.in, own) / (float)op.width;
    /* Dividing by an infinite mean would turn an overflow into zeros. */
    float scale = mean == INFINITY ? NAN : 1 / sqrtf(mean + op.epsilon);
    matrix gains = {op.gain, ELEMENT_F32, 1, op.width, op.width};
    FOR_QUADS (column, own) {
        quad values = load_quad(op.in, own.row, column, own.end);
        quad gain = load_quad(gains, 0, column - own.first, op.width);
        quad before = op.accumulate ? load_quad(op.out, own.row, column, own.end) : quad{};
        FOR_QUAD (i) {
            float value = values.at[i] * scale * gain.at[i];
            values.at[i] = op.accumulate ? value + before.at[i] : value;
        }
        store_quad(op.out, own.row, column, own.end, values);
    }
}

DEVICE float row_factor(buffer row_scales, int64_t row)
{
    return row_scales.address ? input_row_factor(pointer<float>(row_scales)[row]) : 1;
}

KERNEL(row_peaks, op)
{
    int64_t row = warp_index();
    if (row >= op.in.rows)
        return;
    grid_range range = piece_range(op.in, {row, 0, op.in.columns});
    float *peak = pointer<float>(op.peaks) + row;
    if (lane_index() == 0)
        *peak = input_peak(*peak, range, row_factor(op.row_scales, row));
}

KERNEL(round_inputs, op)
{
    row_piece own = own_piece(op.in, input_group_size(&op));
    grid_range range = op.grid.fixed.scale == 0 ? piece_range(op.in, own) : grid_range{0, 0};
    grid_parameters parameters =
        input_parameters(op.grid, range, row_factor(op.row_scales, own.row));
    FOR_QUADS (column, own) {
        quad values = load_quad(op.in, own.row, column, own.end);
        FOR_QUAD (i)
            values.at[i] = input_nearest(op.grid.kind, parameters, values.at[i]);
        store_quad(op.out, own.row, column, own.end, values);
    }
}

/* A block takes WARP columns, and its warps share the rows. */
KERNEL(column_squares, op)
{
    constexpr int WARPS = column_squares_threads / WARP;
    __shared__ float sums[WARPS][WARP];
    int64_t column = (int64_t)blockIdx.x * WARP + lane_index();
    int warp = (int)(threadIdx.x / WARP);
    float sum = 0;
    for (int64_t row = warp; row < op.in.rows && column < op.in.columns; row += WARPS) {
        float value = op.in.type == ELEMENT_F32 ? floats(op.in, row)[column]
                                                : bf16_to_float(halves(op.in, row)[column]);
        sum = fmaf(value, value, sum);
    }
    sums[warp][lane_index()] = sum;
    __syncthreads();
    if (warp > 0 || column >= op.in.columns)
        return;
    for (int other = 1; other < WARPS; other++)
        sum += sums[other][lane_index()];
    pointer<float>(op.out)[column] = sum;
}

/* ---- Scores: running sums, rescaled whenever a larger logit arrives ---- */

/* Infinity passes the cap. */
DEVICE float logit_at(const score_op &op, int model, int64_t row, int64_t column)
{
    float logit = floats(op.logits[model], row)[column] * op.scale;
    return op.soft_cap != 0 && logit * 0 == 0 ? op.soft_cap * tanhf(logit / op.soft_cap) : logit;
}

DEVICE void raise_largest(score &running, const score_op &op, int model, row_piece own)
{
    float own_largest = -INFINITY;
    int32_t own_best = INT32_MAX;
    FOR_COLUMNS (column, own) {
        float logit = logit_at(op, model, own.row, column);
        own_best = logit > own_largest ? (int32_t)column : own_best;
        own_largest = logit > own_largest ? logit : own_largest;
    }
    float largest = lanes_max(own_largest);
    int32_t best = -lanes_max(own_largest == largest ? -own_best : -INT32_MAX);
    if (!(largest > running.largest[model]))
        return;
    double shrink = exp((double)running.largest[model] - largest);
    running.sum[model] *= shrink;
    running.logit_gap *= model == 0 ? shrink : 1;
    running.largest[model] = largest;
    running.best[model] = (int32_t)(op.first_id + best);
}

KERNEL(score, op)
{
    row_piece own = {warp_index(), 0, op.logits[0].columns};
    if (own.row >= op.logits[0].rows)
        return;
    score running = pointer<score>(op.scores)[own.row];
    int64_t target = pointer<int32_t>(op.targets)[own.row] - op.first_id;
    for (int model = 0; model < 2; model++) {
        running.largest[model] = op.first_id == 0 ? -INFINITY : running.largest[model];
        raise_largest(running, op, model, own);
        if (target >= 0 && target < own.end)
            running.target[model] = logit_at(op, model, own.row, target);
    }
    double r_sum = 0, q_sum = 0, logit_gap = 0;
    FOR_COLUMNS (column, own) {
        float r = logit_at(op, 0, own.row, column), q = logit_at(op, 1, own.row, column);
        float weight = expf(r - running.largest[0]);
        r_sum += weight;
        q_sum += expf(q - running.largest[1]);
        logit_gap += weight * (r - q);
    }
    running.sum[0] += lanes_sum(r_sum);
    running.sum[1] += lanes_sum(q_sum);
    running.logit_gap += lanes_sum(logit_gap);
    __syncwarp(); /* every lane has read the old score */
    if (lane_index() == 0)
        pointer<score>(op.scores)[own.row] = running;
}
