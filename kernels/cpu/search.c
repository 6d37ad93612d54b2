#include "kernels/cpu/search.h"

#include "kernels/cpu/iqk.h"

void VARIANT(search_begin)(struct search *search, const float *targets, const float *importance,
                           int64_t lines)
{
    search->targets = targets;
    search->importance = importance;
    search->lines = lines;
    float mass = 0, squares = 0;
    for (int64_t line = 0; line < lines; line++) {
        mass += importance[line];
        squares += importance[line] * importance[line];
    }
    search->mass = mass;
    search->skew = importance_skew(mass, squares, lines);
    for (int lane = 0; lane < STRIP; lane += VECTOR_LANES) {
        vector below = vector_of(-INFINITY), above = below;
        for (int64_t line = 0; line < lines; line++) {
            vector target = LANES_AT(targets, line * STRIP + lane);
            below = vector_max(-target, below);
            above = vector_max(target, above);
        }
        LANES_AT(search->low, lane) = -below;
        LANES_AT(search->high, lane) = above;
    }
}

/* ---- Measuring ---- */

/* Sums of importance times these, with c a centred level and e its error. */
struct moments {
    _Alignas(64) float ee[STRIP];
    float ec[STRIP], cc[STRIP], e[STRIP], c[STRIP];
};

/* grid_snap of targets * inverses. The even grids, which are the busiest, have a shorter way. */
static ALWAYS_INLINE vector snap_vector(enum grid_kind kind, vector targets, vector inverses,
                                        vector low, vector high)
{
    if (kind == GRID_INTEGER) {
        vector shift = vector_of(0x1.8p23F);
        vector whole = vector_multiply_add(targets, inverses, shift) - shift;
        return vector_min(vector_max(whole, low), high);
    }
    float levels[VECTOR_LANES];
    *(vector *)levels = targets * inverses;
#pragma GCC unroll 1
    for (int lane = 0; lane < VECTOR_LANES; lane++)
        levels[lane] = grid_snap(kind, levels[lane], 0, 0);
    return *(vector *)levels;
}

/* With a real zero the levels are centred on 0, and else on the zero. */
static ALWAYS_INLINE void sum_moments(enum grid_kind kind, bool real_zero,
                                      const struct search *search, const struct fits *fits,
                                      struct moments *moments)
{
    for (int lane = 0; lane < STRIP; lane += VECTOR_LANES) {
        vector scale = LANES_AT(fits->scale, lane), zero = LANES_AT(fits->zero, lane);
        vector origin = LANES_AT(fits->offset, lane) - zero * scale, none = {0};
        vector inverse = 1 / scale, centre = real_zero ? none : zero;
        vector low = search->context.levels.low - centre,
               high = search->context.levels.high - centre;
        vector ee = none, ec = none, cc = none, e = none, c = none;
        for (int64_t line = 0; line < search->lines; line++) {
            vector target = LANES_AT(search->targets, line * STRIP + lane);
            target = real_zero ? target - origin : target;
            vector level = snap_vector(kind, target, inverse, low, high);
            vector error = vector_multiply_add(level, -scale, target);
            vector weighted_error = search->importance[line] * error;
            vector weighted_level = search->importance[line] * level;
            ee = vector_multiply_add(weighted_error, error, ee);
            ec = vector_multiply_add(weighted_error, level, ec);
            cc = vector_multiply_add(weighted_level, level, cc);
            e += real_zero ? weighted_error : none;
            c += real_zero ? weighted_level : none;
        }
        LANES_AT(moments->ee, lane) = ee;
        LANES_AT(moments->ec, lane) = ec;
        LANES_AT(moments->cc, lane) = cc;
        LANES_AT(moments->e, lane) = e;
        LANES_AT(moments->c, lane) = c;
    }
}

static void sum_iqk_moments(const struct search *search, const struct fits *fits,
                            struct moments *restrict moments)
{
    _Alignas(64) float levels[IQK_LONGEST_GROUP * STRIP];
    VARIANT(iqk_round)
    (search->context.grid, fits, search->targets, search->importance, search->lines, levels);
    for (int lane = 0; lane < STRIP; lane += VECTOR_LANES) {
        vector ee = {0}, ec = {0}, cc = {0};
        for (int64_t line = 0, at = lane; line < search->lines; line++, at += STRIP) {
            vector level = LANES_AT(levels, at) - LANES_AT(fits->zero, lane);
            vector error = LANES_AT(search->targets, at) - level * LANES_AT(fits->scale, lane);
            ee = vector_multiply_add(search->importance[line] * error, error, ee);
            ec = vector_multiply_add(search->importance[line] * error, level, ec);
            cc = vector_multiply_add(search->importance[line] * level, level, cc);
        }
        LANES_AT(moments->ee, lane) = ee;
        LANES_AT(moments->ec, lane) = ec;
        LANES_AT(moments->cc, lane) = cc;
    }
}

/* A refit that would turn the scale's sign, or lift the origin over `highest`, stays put. */
static ALWAYS_INLINE void refit(bool real_zero, const struct search *search,
                                const struct moments *moments, struct fits *restrict fits,
                                struct fits *restrict refitted)
{
    float per_mass = 1 / search->mass;
    float highest = search->context.grid->scaling == SCALING_MULTIPLE ? 0 : INFINITY;
    FOR_LANES (lane) {
        float scale = fits->scale[lane], origin = 0, centroid = 0, mean = 0;
        float gradient = moments->ec[lane], curvature = moments->cc[lane];
        if (real_zero) {
            origin = fits->offset[lane] - fits->zero[lane] * scale;
            centroid = moments->c[lane] * per_mass;
            mean = moments->e[lane] * per_mass;
            gradient -= centroid * moments->e[lane];
            curvature = curvature * (1 + 0x1p-18F) - centroid * moments->c[lane];
        }
        float move = gradient / curvature, shift = real_zero ? mean - centroid * move : 0;
        float gain = move * gradient + (real_zero ? mean * moments->e[lane] : 0);
        bool moves = (move / scale > -0.5F) & (origin + shift <= highest);
        fits->loss[lane] = moments->ee[lane];
        fits->curvature[lane] = refitted->curvature[lane] = curvature;
        fits->centroid[lane] = refitted->centroid[lane] = centroid;
        refitted->scale[lane] = scale + (moves ? move : 0);
        refitted->zero[lane] = real_zero ? 0 : fits->zero[lane];
        refitted->offset[lane] = origin + (moves ? shift : 0);
        refitted->loss[lane] = moments->ee[lane] - (moves ? gain : 0);
    }
}

void VARIANT(search_measure)(const struct search *search, struct fits *restrict fits,
                             struct fits *restrict refitted)
{
    struct moments moments;
    if (grid_has_real_zero(search->context.grid)) {
        sum_moments(GRID_INTEGER, true, search, fits, &moments);
        refit(true, search, &moments, fits, refitted);
    } else {
        if (grid_is_iqk(search->context.grid))
            sum_iqk_moments(search, fits, &moments);
        else
            WITH_KIND(search->context.grid->kind, sum_moments, false, search, fits, &moments);
        refit(false, search, &moments, fits, refitted);
    }
}

/* ---- Candidates ---- */

static void propose_symmetric(const struct search *search, struct candidate candidate,
                              struct fits *restrict fits)
{
    float factor = candidate.ratio / grid_half_range(search->context.levels),
          zero = search->context.levels.zero;
    float when_below = candidate.side < 0 ? -factor : factor,
          when_above = candidate.side > 0 ? -factor : factor;
    FOR_LANES (lane) {
        float below = -search->low[lane], above = search->high[lane];
        fits->scale[lane] = below > above ? below * when_below : above * when_above;
        fits->zero[lane] = zero;
        fits->offset[lane] = fits->centroid[lane] = 0;
    }
}

static void propose_asymmetric(const struct search *search, struct candidate candidate,
                               struct fits *restrict fits)
{
    const struct grid *grid = search->context.grid;
    float top = search->context.levels.high, factor = candidate.ratio / top;
    float margin = candidate_margin(candidate, top);
    /* Only a float offset can lie far from 0. */
    bool any_offset = grid_has_offset(grid) && grid->scaling != SCALING_MULTIPLE;
    float limit = any_offset ? INFINITY : 0;
    FOR_LANES (lane) {
        float low = search->low[lane] < limit ? search->low[lane] : limit;
        float high = search->high[lane] > -limit ? search->high[lane] : -limit;
        float origin = low + (high - low) * margin;
        fits->scale[lane] = (high - low) * factor;
        fits->offset[lane] = origin < limit ? origin : limit;
        fits->zero[lane] = fits->centroid[lane] = 0;
    }
    if (grid_has_real_zero(grid))
        return;
    FOR_LANES (lane) {
        fits->zero[lane] = round_within(-fits->offset[lane] / fits->scale[lane], 0, top);
        fits->offset[lane] = 0;
    }
}

static void propose(const struct search *search, struct candidate candidate, struct fits *fits)
{
    if (search->context.grid->symmetric)
        propose_symmetric(search, candidate, fits);
    else
        propose_asymmetric(search, candidate, fits);
}

static void propose_minmax(const struct search *search, struct fits *fits)
{
    propose(search, (struct candidate){1, 0}, fits);
    FOR_LANES (lane) {
        fits->loss[lane] = INFINITY;
        fits->curvature[lane] = 0;
    }
}

void VARIANT(search_minmax)(const struct search *search, struct fits *fits)
{
    const struct grid *grid = search->context.grid;
    propose_minmax(search, fits);
    VARIANT(fits_make_storable)(fits, &search->context, 0, 0);
    if (grid->symmetric || grid_has_real_zero(grid))
        return;
    FOR_LANES (lane)
        fits->zero[lane] =
            round_within(-search->low[lane] / fits->scale[lane], 0, search->context.levels.high);
}

void VARIANT(search_scan)(const struct search *search, struct scan scan, struct fits *ideal)
{
    struct fits fits, refitted;
    bool coarse = grid_has_coarse_scales(search->context.grid);
    propose_minmax(search, ideal);
    for (int step = scan.first; step < scan.steps; step += scan.count) {
        propose(search,
                candidate_at(search->context.grid, search->lines, search->skew, step, scan.steps),
                &fits);
        if (grid_is_iqk(search->context.grid))
            FOR_LANES (lane)
                fits.zero[lane] = iqk_candidate_zero(search->context.grid, step);
        if (coarse)
            VARIANT(fits_make_storable)(&fits, &search->context, 0, 0);
        VARIANT(search_measure)(search, &fits, &refitted);
        VARIANT(fits_keep_better)(ideal, coarse ? &fits : &refitted);
    }
    if (!coarse) {
        fits = *ideal;
        VARIANT(search_measure)(search, &fits, &refitted);
        VARIANT(fits_keep_better)(ideal, &refitted);
    }
}

void VARIANT(search_round)(const struct search *search, const struct fits *ideal, struct fits *best)
{
    const struct grid *grid = search->context.grid;
    int scales = grid_has_multiples(grid) ? 2 : 1;
    int offsets = grid->symmetric ? 1 : scales;
    for (int scale = 0; scale < scales; scale++) {
        for (int offset = 0; offset < offsets; offset++) {
            struct fits fits = *ideal, refitted;
            VARIANT(fits_make_storable)
            (&fits, &search->context, (float)(2 * scale + 1 - scales) / 2,
             (float)(2 * offset + 1 - offsets) / 2);
            VARIANT(search_measure)(search, &fits, &refitted);
            VARIANT(fits_keep_better)(best, &fits);
        }
    }
}
