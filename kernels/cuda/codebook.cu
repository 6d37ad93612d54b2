/*
 * Quantizing a super-block to a codebook grid, with a warp for each row and a lane for each line of
 * a group. kernels/cpu/codebook.c gives the mathematics.
 */
#include "kernels/cuda/codebook.cuh"

/* One lane's part of a group. The lanes past its end hold zeros. */
struct group_line {
    float target, importance;
    const float *band; /* of the group's first line; NULL without a factor */
};

struct vector_rounding {
    float scale, loss, level, residual;
};

/* U[the lane's line][line], or 0 below the diagonal. */
DEVICE float band_at(const group_line &own, int line)
{
    return lane_index() <= line ? own.band[line * BAND + line - lane_index()] : 0;
}

DEVICE vector_rounding round_vectors(const grid &on, const codebook &book, const group_line &own,
                                     float scale, float shift)
{
    int lane = lane_index(), span = codebook_span(&book);
    float inverse = own.band && lane < on.group ? 1 / band_at(own, lane) : 0;
    vector_rounding result = {scale, 0, 0, 0};
    for (int first = (int)on.group - span; first >= 0; first -= span) {
        float sum = result.residual;
        for (int line = first + span - 1; own.band && line > first; line--) {
            float move = __shfl_sync(ALL_LANES, sum * inverse, line);
            sum -= lane < line ? band_at(own, line) * move : 0;
        }
        float steps = (own.target + sum * inverse) * scale_inverse(scale);
        float level = nearest_in_span(on.kind, book, first, steps, own.importance, shift);
        result.level = lane >= first && lane < first + span ? level : result.level;
        for (int line = first; own.band && line < first + span; line++)
            result.residual +=
                band_at(own, line) * __shfl_sync(ALL_LANES, own.target - level * scale, line);
    }
    float error = own.target - result.level * scale;
    result.loss =
        lanes_sum(own.band ? result.residual * result.residual : own.importance * error * error);
    return result;
}

DEVICE float estimate_scale(const grid &on, const codebook &book, const group_line &own)
{
    float weight = estimate_weight(own.importance, lanes_sum(own.importance) / (float)on.group);
    float square = own.target * own.target;
    uint32_t peak = lanes_max(float_bits(square * (weight < 1 ? weight : 1)));
    return estimated_scale(&book, lanes_sum(weight * square) / lanes_sum(weight),
                           float_from_bits(peak));
}

DEVICE vector_rounding fit_vectors(const quantize_op &op, const codebook &book,
                                   const group_line &own, float unit)
{
    int turns = grid_shifts_groups(&op.grid) ? 2 : 1;
    float estimate = estimate_scale(op.grid, book, own);
    vector_rounding best = {};
    for (int i = 0; i < codebook_trials(&op.grid) * turns; i++) {
        float scale = trial_scale(&op.grid, estimate, unit, i / turns);
        float shift = turns == 1 ? 0 : i % 2 ? -IQ1_SHIFT : IQ1_SHIFT;
        vector_rounding trial = round_vectors(op.grid, book, own, scale, shift);
        best = i == 0 || trial.loss < best.loss ? trial : best;
    }
    return best;
}

/* `line_of(first)` gives the lane's part of the group that starts at that line of the block. */
template <class Lines>
DEVICE float choose_unit(const quantize_op &op, const codebook &book, Lines line_of)
{
    float largest = 0;
    for (int first = 0; first < SUPER_BLOCK; first += (int)op.grid.group) {
        float estimate = estimate_scale(op.grid, book, line_of(first));
        largest = estimate > largest ? estimate : largest;
    }
    return codebook_unit(&op.grid, largest);
}

DEVICE void store_unit(const quantize_op &op, group_index at, float unit)
{
    if (lane_index() < 2)
        units_at(op, at)[lane_index()] = lane_index() == 0 ? unit : 0;
}

KERNEL(codebook_round, launch)
{
    const quantize_op &op = launch.op;
    row_piece own = own_piece(op.weights, SUPER_BLOCK);
    if (own.first == own.end)
        return;
    codebook book = codebook_of(op.grid.kind);
    int size = (int)op.grid.group;
    int64_t column = own.first + lane_index();
    bool holds = lane_index() < size;
    float *weights = floats(op.weights, own.row);
    auto line_of = [&](int first) {
        const float *importance = pointer<float>(launch.importance);
        return holds ? group_line{weights[column + first],
                                  tempered_importance(importance[column + first]), nullptr}
                     : group_line{};
    };
    uint8_t *codes = pointer<uint8_t>(op.codes) + own.row * op.weights.columns;
    float unit = choose_unit(op, book, line_of), ww = 0, wq = 0;
    int multiple = 0; /* of the group with the lane's number */
    for (int first = 0; first < SUPER_BLOCK; first += size) {
        group_line line = line_of(first);
        vector_rounding best = fit_vectors(op, book, line, unit);
        ww += line.importance * line.target * line.target;
        wq += line.importance * line.target * best.level * best.scale;
        multiple = lane_index() == first / size ? grid_multiple(best.scale, unit) : multiple;
        if (holds)
            codes[column + first] = (uint8_t)codebook_code(op.grid.kind, best.level);
    }
    unit = raised_unit(&op.grid, unit, lanes_sum(ww), lanes_sum(wq));
    store_unit(op, {own.row, own.first / size}, unit);
    for (int first = 0; first < SUPER_BLOCK; first += size) {
        float scale = (float)__shfl_sync(ALL_LANES, multiple, first / size) * unit;
        if (lane_index() == 0)
            parameters_store({scale, 0}, op, {own.row, (own.first + first) / size});
        if (holds)
            weights[column + first] -= codebook_level(op.grid.kind, codes[column + first]) * scale;
    }
}

KERNEL(codebook_sweep, launch)
{
    __shared__ row_scratch scratches[SWEEP_ROWS];
    const sweep_state &work = launch.matrices[blockIdx.y];
    const quantize_op &op = work.op;
    if (warp_index() >= op.weights.rows)
        return;
    row_state row = row_of_block(scratches[threadIdx.x / WARP], work, launch.lines);
    codebook book = codebook_of(op.grid.kind);
    int size = (int)op.grid.group, lane = lane_index();
    const float *targets = find_targets(row, 0, SUPER_BLOCK);
    auto line_of = [&](int first) {
        group_line own = {lane < size ? targets[first + lane] : 0, 0, row.band + first * BAND};
        for (int gap = 0; lane < size && gap <= lane % codebook_span(&book); gap++)
            own.importance += own.band[lane * BAND + gap] * own.band[lane * BAND + gap];
        return own;
    };
    float unit = choose_unit(op, book, line_of);
    store_unit(op, {warp_index(), group_of_line(op, launch.lines.first)}, unit);
    for (int first = SUPER_BLOCK - size; first >= 0; first -= size) {
        int line = first + lane;
        __syncwarp();
        if (lane < size) {
            float sums[1] = {row.residuals[line]};
            add_carried(row, line, first + size, SUPER_BLOCK, sums);
            row.residuals[line] = sums[0];
        }
        find_targets(row, first, first + size);
        vector_rounding best = fit_vectors(op, book, line_of(first), unit);
        if (lane == 0)
            parameters_store({best.scale, 0}, op,
                             {warp_index(), group_of_line(op, launch.lines.first + first)});
        if (lane < size) {
            row.levels[line] = best.level;
            row.residuals[line] = best.residual;
            row.scratch.carried[0][line] = row.errors[line] -= best.level * best.scale;
        }
    }
}
