/*
 * Coordinate descent on one part of the lines, with a warp for each row; kernels/cpu/polish.c gives
 * the mathematics. P = U'Y is half the loss's descent direction at the start, and D the change made
 * to the part's weights. Lines count from the part's first.
 */
#include "kernels/cuda/codebook.cuh"

struct polished_row {
    float *changes, *centred; /* in shared memory */
    float *levels;
    const float *descent, *couplings;
    int count;
};

DEVICE float coupling(const polished_row &row, int other, int line)
{
    return row.couplings[other * LONGEST_POLISHED + line];
}

/* P as it is now, where no line before `first` has changed. */
DEVICE float current_descent(const polished_row &row, int line, int first)
{
    float descent = row.descent[line];
    for (int other = first; other < row.count; other++)
        descent = fmaf(-coupling(row, other, line), row.changes[other], descent);
    return descent;
}

/*
 * Sends each weight in turn to the level nearest Q_l + P_l / A_ll. Few of them move, so the lanes
 * look at all their lines at once, and go straight to the next that does.
 */
DEVICE void descend_group(const polished_row &row, int first, int end, const group_context &context,
                          const group_fit &own)
{
    float inverse = scale_inverse(own.scale);
    for (int low = first + (end - first - 1) / WARP * WARP; low >= first; low -= WARP) {
        int high = low + WARP < end ? low + WARP : end, line = high - 1 - lane_index();
        bool waits = line >= low;
        float level = waits ? row.levels[line] : 0, weight = level_weight(context, own, level);
        float descent = waits ? current_descent(row, line, high) : 0;
        float inverse_diagonal = waits ? 1 / coupling(row, line, line) : 0;
        for (;;) {
            float wanted =
                nearest_level(context, own, inverse, weight + descent * inverse_diagonal);
            unsigned moving = __ballot_sync(ALL_LANES, waits && wanted != level);
            if (!moving)
                break;
            int mover = high - __ffs((int)moving);
            if (line == mover) {
                row.levels[line] = wanted;
                row.changes[line] = level_weight(context, own, wanted) - weight;
            }
            __syncwarp();
            waits = waits && line < mover;
            if (waits)
                descent = fmaf(-coupling(row, mover, line), row.changes[mover], descent);
        }
    }
}

/* The same for lines that move at once. The diagonal of A only guesses, so a move may be refused.
 */
DEVICE void descend_vectors(const polished_row &row, int first, int end, const grid &on,
                            float scale)
{
    codebook book = codebook_of(on.kind);
    bool tied = grid_is_iqk(&on);
    for (int span = tied ? grid_tied_span(&on) : codebook_span(&book); end > first; end -= span) {
        int line = end - span + lane_index() % span;
        float level = row.levels[line], diagonal = coupling(row, line, line);
        float descent = current_descent(row, line, end), coupled = 0;
        float last = row.levels[end - 1];
        float shift = grid_shifts_groups(&on) ? last - round_within(last, -1, 1) : 0;
        float steps = level + descent / diagonal * scale_inverse(scale);
        float moved = tied ? tied_level(on, steps, diagonal)
                           : nearest_in_span(on.kind, book, 0, steps, diagonal, shift);
        float change = lane_index() < span ? (moved - level) * scale : 0;
        for (int j = 0; j < span; j++)
            coupled += coupling(row, end - span + j, line) * __shfl_sync(ALL_LANES, change, j);
        bool gains = lanes_sum(change * (coupled - 2 * descent)) < 0;
        __syncwarp();
        if (gains && lane_index() < span) {
            row.levels[line] = moved;
            row.changes[line] = change;
        }
        __syncwarp();
    }
}

/* With c the centred levels and 1 a line of ones: c'A c, c'A 1, 1'A 1, P'c and P'1. */
struct quadratic {
    float cc, c1, mass, pc, p1;
};

DEVICE quadratic find_quadratic(const polished_row &row, int first, int end,
                                const group_context &context, const group_fit &own)
{
    for (int line = first + lane_index(); line < end; line += WARP)
        row.centred[line] = row.levels[line] - own.zero;
    __syncwarp();
    quadratic sums = {};
    for (int line = first + lane_index(); line < end; line += WARP) {
        float coupled = 0, mass = 0, descent = current_descent(row, line, first);
        for (int other = first; other < end; other++) {
            coupled = fmaf(coupling(row, other, line), row.centred[other], coupled);
            mass += coupling(row, other, line);
        }
        sums = {sums.cc + coupled * row.centred[line], sums.c1 + coupled, sums.mass + mass,
                sums.pc + descent * row.centred[line], sums.p1 + descent};
    }
    if (!grid_has_real_zero(context.on))
        return {lanes_sum(sums.cc), 0, 0, lanes_sum(sums.pc), 0};
    return {lanes_sum(sums.cc), lanes_sum(sums.c1), lanes_sum(sums.mass), lanes_sum(sums.pc),
            lanes_sum(sums.p1)};
}

/* The storable fit nearest the least-squares one. Its loss is the change that it would bring. */
DEVICE group_fit solve_quadratic(const quadratic &sums, const group_context &context,
                                 const group_fit &own)
{
    float per_mass = sums.mass > 0 ? 1 / sums.mass : 0, centroid = sums.c1 * per_mass;
    float move = (sums.pc - centroid * sums.p1) / (sums.cc - centroid * sums.c1);
    move = fabsf(move) < 0.5F * fabsf(own.scale) ? move : 0;
    float offset = own.offset + (sums.p1 * per_mass - centroid * move);
    group_fit moved =
        storable({own.scale + move, own.zero, offset, 0, 0, centroid + own.zero}, context);
    move = moved.scale - own.scale;
    float shift = moved.offset - own.offset - (moved.zero - own.zero) * moved.scale;
    moved.loss = move * (move * sums.cc + 2 * (shift * sums.c1 - sums.pc)) +
                 shift * (shift * sums.mass - 2 * sums.p1);
    return moved;
}

/* Moves the scale, and a real zero, with the levels held. */
DEVICE group_fit refit_group(const polished_row &row, int first, int end,
                             const group_context &context, const group_fit &own)
{
    group_fit moved = solve_quadratic(find_quadratic(row, first, end, context, own), context, own);
    if (!(moved.loss < 0))
        return own;
    __syncwarp();
    for (int line = first + lane_index(); line < end; line += WARP)
        row.changes[line] += level_weight(context, moved, row.levels[line]) -
                             level_weight(context, own, row.levels[line]);
    __syncwarp();
    return moved;
}

KERNEL(polish, launch)
{
    __shared__ float scratches[SWEEP_ROWS][2][LONGEST_POLISHED];
    const sweep_state &work = launch.matrices[blockIdx.y];
    const quantize_op &op = work.op;
    int64_t index = warp_index();
    if (index >= op.weights.rows)
        return;
    lines part = launch.lines;
    polished_row row = {scratches[threadIdx.x / WARP][0],
                        scratches[threadIdx.x / WARP][1],
                        pointer<float>(work.levels) + index * work.errors.stride + part.first,
                        pointer<float>(work.descent) + index * LONGEST_POLISHED,
                        pointer<float>(work.couplings),
                        (int)(part.end - part.first)};
    for (int line = lane_index(); line < row.count; line += WARP)
        row.changes[line] = 0;
    __syncwarp();
    for (int end = row.count; end > 0;) {
        int first = (int)(group_before(op, part, part.first + end).first - part.first);
        group_index at = {index, group_of_line(op, part.first + first)};
        group_context context = context_load(op, at);
        group_fit own = fit_load(op, at);
        if (grid_has_codebook(&op.grid) || grid_tied_span(&op.grid) > 1)
            descend_vectors(row, first, end, op.grid, own.scale);
        else
            descend_group(row, first, end, context, own);
        if (polish_refits(&op.grid, op.weights.columns)) {
            own = refit_group(row, first, end, context, own);
            if (lane_index() == 0)
                fit_store(own, op, at);
        }
        end = first;
    }
    for (int line = lane_index(); line < row.count; line += WARP)
        pointer<float>(work.changes)[index * LONGEST_POLISHED + line] = row.changes[line];
}
