/*
 * The scale search of kernels/cpu/search.h. LANES lanes, 1 or WARP, share a group's lines, and all
 * get the same result.
 */
#ifndef QUENCH_KERNELS_CUDA_SEARCH_CUH
#define QUENCH_KERNELS_CUDA_SEARCH_CUH

#include "kernels/cuda/fits.cuh"

template <int LANES> struct search {
    group_context context;
    const float *targets; /* `step` floats apart */
    int step;
    const float *importance;
    int count;
    float low, high; /* of the targets */
    float mass;      /* the sum of the importances */
    float skew;
};

#define FOR_SEARCHED(line, own)                                                                    \
    for (int line = lane_index() % LANES; line < (own).count; line += LANES)

template <int LANES>
DEVICE search<LANES> search_begin(const group_context &context, const float *targets, int step,
                                  const float *importance, int64_t count)
{
    search<LANES> own = {context, targets, step, importance, (int)count, 0, 0, 0, 0};
    float below = -INFINITY, above = -INFINITY, mass = 0, squares = 0;
    FOR_SEARCHED (line, own) {
        below = fmaxf(below, -targets[line * step]);
        above = fmaxf(above, targets[line * step]);
        mass += importance[line];
        squares += importance[line] * importance[line];
    }
    own.low = -lanes_max<LANES>(below);
    own.high = lanes_max<LANES>(above);
    own.mass = lanes_sum<LANES>(mass);
    own.skew = importance_skew(own.mass, lanes_sum<LANES>(squares), count);
    return own;
}

/* ---- Measuring ---- */

/* Sums of importance times these, with c a centred level and e its error. */
struct moments {
    float ee, ec, cc, e, c;
};

/*
 * With a real zero the levels are centred on 0, and else on the zero. EVEN levels are whole
 * numbers.
 */
template <bool EVEN, int LANES>
DEVICE moments sum_moments(const search<LANES> &own, const group_fit &tried)
{
    bool real_zero = grid_has_real_zero(own.context.on);
    float origin = real_zero ? tried.offset - tried.zero * tried.scale : 0;
    float centre = real_zero ? 0 : tried.zero, inverse = 1 / tried.scale;
    float low = own.context.levels.low - centre, high = own.context.levels.high - centre;
    grid_kind kind = EVEN ? GRID_INTEGER : own.context.on->kind;
    moments sums = {};
    FOR_SEARCHED (line, own) {
        float target = own.targets[line * own.step] - origin;
        float level = grid_snap(kind, target * inverse, low, high);
        float error = fmaf(level, -tried.scale, target);
        float weighted_error = own.importance[line] * error;
        float weighted_level = own.importance[line] * level;
        sums = {fmaf(weighted_error, error, sums.ee), fmaf(weighted_error, level, sums.ec),
                fmaf(weighted_level, level, sums.cc), sums.e + weighted_error,
                sums.c + weighted_level};
    }
    return {lanes_sum<LANES>(sums.ee), lanes_sum<LANES>(sums.ec), lanes_sum<LANES>(sums.cc),
            real_zero ? lanes_sum<LANES>(sums.e) : 0, real_zero ? lanes_sum<LANES>(sums.c) : 0};
}

/* An IQK grid's groups are short, so one lane has them whole. */
DEVICE moments sum_iqk_moments(const search<1> &own, const group_fit &tried)
{
    int span = grid_tied_span(own.context.on);
    float inverse = scale_inverse(tried.scale);
    moments sums = {};
    for (int first = 0; first < own.count; first += span) {
        tied_values targets = {}, steps = {}, importance = {};
        for (int j = 0; j < IQK_LONGEST_SPAN; j++) {
            targets.at[j] = j < span ? own.targets[(first + j) * own.step] : 0;
            importance.at[j] = j < span ? own.importance[first + j] : 0;
            steps.at[j] = targets.at[j] * inverse + tried.zero;
        }
        tied_values levels = nearest_tied(*own.context.on, steps, importance);
        for (int j = 0; j < IQK_LONGEST_SPAN && j < span; j++) {
            float level = levels.at[j] - tried.zero, error = targets.at[j] - level * tried.scale;
            sums.ee = fmaf(importance.at[j] * error, error, sums.ee);
            sums.ec = fmaf(importance.at[j] * error, level, sums.ec);
            sums.cc = fmaf(importance.at[j] * level, level, sums.cc);
        }
    }
    return sums;
}

template <int LANES> DEVICE moments moments_of(const search<LANES> &own, const group_fit &tried)
{
    const grid *on = own.context.on;
    if constexpr (LANES == 1)
        if (grid_is_iqk(on))
            return sum_iqk_moments(own, tried);
    bool even = on->kind == GRID_INTEGER || on->kind == GRID_BALANCED;
    return even ? sum_moments<true>(own, tried) : sum_moments<false>(own, tried);
}

/*
 * Sets the loss of `tried`, and returns the least-squares fit of the levels that it picks. A refit
 * that would turn the scale's sign, or lift a super-block's origin over 0, stays put.
 */
template <int LANES> DEVICE group_fit measure(const search<LANES> &own, group_fit &tried)
{
    const grid *on = own.context.on;
    bool real_zero = grid_has_real_zero(on);
    moments sums = moments_of(own, tried);
    float origin = 0, centroid = 0, mean = 0, gradient = sums.ec, curvature = sums.cc;
    if (real_zero) {
        float per_mass = 1 / own.mass;
        origin = tried.offset - tried.zero * tried.scale;
        centroid = sums.c * per_mass;
        mean = sums.e * per_mass;
        gradient -= centroid * sums.e;
        curvature = curvature * (1 + 0x1p-18F) - centroid * sums.c;
    }
    float move = gradient / curvature, shift = real_zero ? mean - centroid * move : 0;
    float highest = on->scaling == SCALING_MULTIPLE ? 0 : INFINITY;
    bool moves = move / tried.scale > -0.5F && origin + shift <= highest;
    tried.loss = sums.ee;
    tried.curvature = curvature;
    tried.centroid = centroid;
    return {tried.scale + (moves ? move : 0),
            real_zero ? 0 : tried.zero,
            origin + (moves ? shift : 0),
            sums.ee - (moves ? move * gradient + mean * sums.e : 0),
            curvature,
            centroid};
}

/* ---- Candidates ---- */

/* Its loss is not measured, and is left infinite. */
template <int LANES> DEVICE group_fit propose(const search<LANES> &own, candidate wanted)
{
    const grid *on = own.context.on;
    group_fit proposed = {0, own.context.levels.zero, 0, INFINITY, 0, 0};
    if (on->symmetric) {
        float factor = wanted.ratio / grid_half_range(own.context.levels);
        proposed.scale = -own.low > own.high ? -own.low * (wanted.side < 0 ? -factor : factor)
                                             : own.high * (wanted.side > 0 ? -factor : factor);
        return proposed;
    }
    /* Only a float offset can lie far from 0. */
    float limit = grid_has_offset(on) && on->scaling != SCALING_MULTIPLE ? INFINITY : 0;
    float top = own.context.levels.high, low = fminf(own.low, limit);
    float range = fmaxf(own.high, -limit) - low;
    float origin = fminf(low + range * candidate_margin(wanted, top), limit);
    proposed.scale = range * (wanted.ratio / top);
    proposed.zero = grid_has_real_zero(on) ? 0 : round_within(-origin / proposed.scale, 0, top);
    proposed.offset = grid_has_real_zero(on) ? origin : 0;
    return proposed;
}

/* The targets' min-max fit, storable and of infinite loss. */
template <int LANES> DEVICE group_fit minmax_fit(const search<LANES> &own)
{
    group_fit plain = storable(propose(own, {1, 0}), own.context);
    if (!own.context.on->symmetric && !grid_has_real_zero(own.context.on))
        plain.zero = round_within(-own.low / plain.scale, 0, own.context.levels.high);
    return plain;
}

/* The best of every `stride`th of `steps` candidates, from number `first`; not yet storable. */
template <int LANES>
DEVICE group_fit scan(const search<LANES> &own, int steps, int first, int stride)
{
    group_fit best = propose(own, {1, 0});
    for (int step = first; step < steps; step += stride) {
        group_fit tried =
            propose(own, candidate_at(own.context.on, own.count, own.skew, step, steps));
        if (grid_is_iqk(own.context.on))
            tried.zero = iqk_candidate_zero(own.context.on, step);
        if (grid_has_coarse_scales(own.context.on))
            tried = storable(tried, own.context);
        group_fit refitted = measure(own, tried);
        best = better_fit(best, grid_has_coarse_scales(own.context.on) ? tried : refitted);
    }
    return best;
}

/* One more round of least squares for a scan's best. */
template <int LANES> DEVICE group_fit refine(const search<LANES> &own, const group_fit &ideal)
{
    group_fit tried = ideal;
    return grid_has_coarse_scales(own.context.on) ? ideal : better_fit(ideal, measure(own, tried));
}

/* The best of `best` and the storable fits around `ideal`. */
template <int LANES>
DEVICE group_fit round_fit(const search<LANES> &own, const group_fit &ideal, group_fit best)
{
    int scales = grid_has_multiples(own.context.on) ? 2 : 1;
    int offsets = own.context.on->symmetric ? 1 : scales;
    for (int choice = 0; choice < scales * offsets; choice++) {
        group_fit tried =
            storable(ideal, own.context, (float)(2 * (choice / offsets) + 1 - scales) / 2,
                     (float)(2 * (choice % offsets) + 1 - offsets) / 2);
        measure(own, tried);
        best = better_fit(best, tried);
    }
    return best;
}

/* The whole search, where the units are known. */
template <int LANES> DEVICE group_fit searched_fit(const search<LANES> &own, int steps)
{
    group_fit plain = minmax_fit(own);
    measure(own, plain);
    return round_fit(own, refine(own, scan(own, steps, 0, 1)), plain);
}

#endif
