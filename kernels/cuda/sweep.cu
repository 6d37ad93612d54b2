/*
 * One block of GPTQ's column sweep, with a warp for each row. kernels/cpu/sweep.c gives the
 * mathematics. At the start the residuals hold what all lines beyond the block carry into it. The
 * warp then takes its groups from the last to the first: it finds their targets, searches with a
 * lane for each candidate, tries the finalists side by side, and rounds.
 */
#include "kernels/cuda/search.cuh"

/* A block of threads takes WARP lines, and turns a square of U at a time in shared memory. */
KERNEL(band, work)
{
    constexpr int WARPS = band_threads / WARP;
    __shared__ float square[WARP][WARP + 1];
    const matrix &factored = work.op.factored;
    int64_t width = factored.columns, left = (int64_t)blockIdx.x * WARP;
    int lane = lane_index(), warp = (int)(threadIdx.x / WARP);
    for (int64_t top = left; top >= 0 && top >= left - BAND; top -= WARP) {
        for (int i = warp; i < WARP; i += WARPS)
            if (left + lane < width && left + lane >= top + i)
                square[i][lane] = floats(factored, top + i)[FACTOR_SHIFT + left + lane];
        __syncthreads();
        for (int i = warp; i < WARP; i += WARPS) {
            int64_t gap = left + i - (top + lane);
            if (left + i < width && gap >= 0 && gap < BAND)
                pointer<float>(work.band)[(left + i) * BAND + gap] = square[lane][i];
        }
        __syncthreads();
    }
    int64_t line = left + lane;
    if (warp == 0 && line < width) {
        float pivot = floats(factored, line)[FACTOR_SHIFT + line];
        pointer<float>(work.importance)[line] = pivot * pivot;
        pointer<int32_t>(work.lines)[pointer<int32_t>(work.op.order)[width - 1 - line]] =
            (int32_t)line;
    }
}

/* ---- Back substitution in a group. Lines count from the block's first. ---- */

struct row_scratch {
    /*
     * What each chain carries to earlier lines. The first also keeps W - Q of the finished groups.
     */
    float carried[FINALISTS][BAND];
    group_fit fits[WARP];
};

/* One row's part of the block. */
struct row_state {
    row_scratch &scratch;
    float *errors, *residuals, *levels;
    const float *band, *importance;
};

DEVICE row_state row_of_block(row_scratch &scratch, const sweep_state &work, lines block)
{
    int64_t start = warp_index() * work.errors.stride + block.first;
    return {scratch,
            pointer<float>(work.errors.data) + start,
            pointer<float>(work.residuals) + start,
            pointer<float>(work.levels) + start,
            pointer<float>(work.band) + block.first * BAND,
            pointer<float>(work.importance) + block.first};
}

/* The line that a lane has in hand. */
struct held_line {
    int line;
    float weight, pivot, inverse;
};

/* sums[chain] += U[line][c] carried[chain][c], over c from `first` to `end`. */
template <int CHAINS>
DEVICE void add_carried(const row_state &row, int line, int first, int end, float (&sums)[CHAINS])
{
    for (int c = first; c < end; c++) {
        float factor = row.band[c * BAND + c - line];
        for (int chain = 0; chain < CHAINS; chain++)
            sums[chain] = fmaf(factor, row.scratch.carried[chain][c], sums[chain]);
    }
}

/*
 * Runs CHAINS recurrences side by side. A line's sum is its residual plus U times what the group's
 * later lines carry, and it carries carry(chain, line, sum) in turn. WARP lines are held at a time,
 * always by the same lanes, and once all have their sums each goes through finish(chain, line,
 * sum).
 */
template <int CHAINS, class Carry, class Finish>
DEVICE void back_substitute(const row_state &row, int first, int end, Carry carry, Finish finish)
{
    for (int low = first + (end - first - 1) / WARP * WARP; low >= first; low -= WARP) {
        int high = low + WARP < end ? low + WARP : end;
        held_line own = {low + lane_index(), 0, 0, 0};
        float sums[CHAINS] = {};
        if (own.line < high) {
            own.weight = row.errors[own.line];
            own.pivot = row.band[own.line * BAND];
            own.inverse = 1 / own.pivot;
            for (int chain = 0; chain < CHAINS; chain++)
                sums[chain] = row.residuals[own.line];
            add_carried(row, own.line, high, end, sums);
        }
        for (int line = high - 1; line >= low; line--) {
            /* Loaded first, so that it arrives while the line is rounded. */
            float factor = own.line < line ? row.band[line * BAND + line - own.line] : 0;
            if (own.line == line)
                for (int chain = 0; chain < CHAINS; chain++)
                    row.scratch.carried[chain][line] = carry(chain, own, sums[chain]);
            __syncwarp();
            if (own.line < line)
                for (int chain = 0; chain < CHAINS; chain++)
                    sums[chain] = fmaf(factor, row.scratch.carried[chain][line], sums[chain]);
        }
        if (own.line < high)
            for (int chain = 0; chain < CHAINS; chain++)
                finish(chain, own, sums[chain]);
    }
    __syncwarp();
}

struct rounded_line {
    float level, error, residual;
};

DEVICE rounded_line round_line(const group_context &context, const group_fit &own, float inverse,
                               const held_line &held, float sum)
{
    float target = held.weight + sum * held.inverse;
    float level = nearest_level(context, own, inverse, target);
    float value = level_weight(context, own, level);
    return {level, held.weight - value, (target - value) * held.pivot};
}

/* For a grid that ties codes, with a lane for each of the group's lines: see kernels/cpu/iqk.c. */
DEVICE rounded_line round_tied(const row_state &row, int first, const grid &on,
                               const group_fit &own)
{
    int lane = lane_index(), span = grid_tied_span(&on);
    auto factor = [&](int line) {
        return lane <= line ? row.band[(first + line) * BAND + line - lane] : 0;
    };
    float weight = row.errors[first + lane], inverse = 1 / factor(lane), importance = 0;
    for (int gap = 0; gap <= lane % span; gap++)
        importance += row.band[(first + lane) * BAND + gap] * row.band[(first + lane) * BAND + gap];
    rounded_line result = {0, 0, row.residuals[first + lane]};
    for (int low = WARP - span; low >= 0; low -= span) {
        float sum = result.residual;
        for (int line = low + span - 1; line > low; line--) {
            float move = __shfl_sync(ALL_LANES, sum * inverse, line);
            sum -= lane < line ? factor(line) * move : 0;
        }
        float level = tied_level(on, (weight + sum * inverse) * scale_inverse(own.scale) + own.zero,
                                 importance);
        if (lane >= low && lane < low + span)
            result = {level, weight - (level - own.zero) * own.scale, result.residual};
        for (int line = low + span - 1; line >= low; line--)
            result.residual += factor(line) * __shfl_sync(ALL_LANES, result.error, line);
    }
    return result;
}

DEVICE void round_group(const row_state &row, int first, int end, const group_context &context,
                        const group_fit &own)
{
    if (grid_tied_span(context.on) > 1) {
        rounded_line rounded = round_tied(row, first, *context.on, own);
        int line = first + lane_index();
        __syncwarp();
        row.levels[line] = rounded.level;
        row.scratch.carried[0][line] = row.errors[line] = rounded.error;
        row.residuals[line] = rounded.residual;
        __syncwarp();
        return;
    }
    float inverse = scale_inverse(own.scale);
    back_substitute<1>(
        row, first, end,
        [&](int, const held_line &held, float sum) {
            return round_line(context, own, inverse, held, sum).error;
        },
        [&](int, const held_line &held, float sum) {
            rounded_line rounded = round_line(context, own, inverse, held, sum);
            row.levels[held.line] = rounded.level;
            row.errors[held.line] = rounded.error;
            row.residuals[held.line] = rounded.residual;
        });
}

/* ---- Fitting a group when the sweep reaches it ---- */

/* W + inverse(U[group][group]) residuals, which lasts until the next back substitution. */
DEVICE const float *find_targets(const row_state &row, int first, int end)
{
    float *targets = row.scratch.carried[1];
    back_substitute<1>(
        row, first, end, [](int, const held_line &held, float sum) { return -sum * held.inverse; },
        [&](int, const held_line &held, float sum) {
            targets[held.line] = held.weight + sum * held.inverse;
        });
    return targets + first;
}

/* Leaves in the scratch's first fits the best, by the factor's diagonal, of each share of the scan.
 */
DEVICE void find_finalists(const row_state &row, const search<1> &own, int steps,
                           const group_fit &plain)
{
    constexpr int SCANNING = WARP / FINALISTS * FINALISTS;
    group_fit *fits = row.scratch.fits;
    int lane = lane_index();
    if (lane < SCANNING)
        fits[lane] = scan(own, steps, lane, SCANNING);
    __syncwarp();
    if (lane < FINALISTS) {
        group_fit ideal = fits[lane];
        for (int other = lane + FINALISTS; other < SCANNING; other += FINALISTS)
            ideal = better_fit(ideal, fits[other]);
        fits[lane] = round_fit(own, refine(own, ideal), plain);
    }
    __syncwarp();
}

DEVICE group_fit try_finalists(const row_state &row, int first, int end,
                               const group_context &context, group_fit best)
{
    group_fit finalists[FINALISTS];
    float inverses[FINALISTS];
    for (int i = 0; i < FINALISTS; i++) {
        finalists[i] = row.scratch.fits[i];
        finalists[i].loss = 0;
        inverses[i] = scale_inverse(finalists[i].scale);
    }
    back_substitute<FINALISTS>(
        row, first, end,
        [&](int i, const held_line &held, float sum) {
            return round_line(context, finalists[i], inverses[i], held, sum).error;
        },
        [&](int i, const held_line &held, float sum) {
            float residual = round_line(context, finalists[i], inverses[i], held, sum).residual;
            finalists[i].loss += residual * residual;
        });
    for (int i = 0; i < FINALISTS; i++) {
        finalists[i].loss = lanes_sum(finalists[i].loss);
        best = better_fit(best, finalists[i]);
    }
    return best;
}

DEVICE group_fit try_tied_finalists(const row_state &row, int first, const grid &on, group_fit best)
{
    for (int i = 0; i < FINALISTS; i++) {
        group_fit tried = row.scratch.fits[i];
        float residual = round_tied(row, first, on, tried).residual;
        tried.loss = lanes_sum(residual * residual);
        best = better_fit(best, tried);
    }
    return best;
}

DEVICE group_fit fit_group(const row_state &row, int first, int end, const quantize_op &op,
                           const group_context &context)
{
    search<1> own = search_begin<1>(context, find_targets(row, first, end), 1,
                                    row.importance + first, end - first);
    group_fit plain = minmax_fit(own);
    if (!op_searches(&op))
        return plain;
    find_finalists(row, own, scan_steps(&op), plain);
    if (grid_tied_span(&op.grid) > 1)
        return try_tied_finalists(row, first, op.grid, plain);
    return try_finalists(row, first, end, context, plain);
}

KERNEL(sweep, launch)
{
    __shared__ row_scratch scratches[SWEEP_ROWS];
    const sweep_state &work = launch.matrices[blockIdx.y];
    const quantize_op &op = work.op;
    if (warp_index() >= op.weights.rows)
        return;
    lines block = launch.lines;
    row_state row = row_of_block(scratches[threadIdx.x / WARP], work, block);
    bool fitted = grid_has_shared_scales(&op.grid) ||
                  grid_group_size(&op.grid, op.weights.columns) > LONGEST_TRIAL;
    int count = (int)(block.end - block.first);
    for (int end = count; end > 0;) {
        int first = (int)(group_before(op, block, block.first + end).first - block.first);
        for (int line = first + lane_index(); line < end; line += WARP) {
            float sums[1] = {row.residuals[line]};
            add_carried(row, line, end, count, sums);
            row.residuals[line] = sums[0];
        }
        group_index at = {warp_index(), group_of_line(op, block.first + first)};
        group_context context = context_load(op, at);
        group_fit own = fitted ? fit_load(op, at) : fit_group(row, first, end, op, context);
        if (!fitted && lane_index() == 0)
            fit_store(own, op, at);
        round_group(row, first, end, context, own);
        end = first;
    }
}
