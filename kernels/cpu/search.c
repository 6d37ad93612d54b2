#include "kernels/cpu/search.h"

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
        vector depth = vector_of(-INFINITY), height = depth;
        for (int64_t line = 0; line < lines; line++) {
            vector target = LANES_AT(targets, line * STRIP + lane);
            depth = vector_max(-target, depth);
            height = vector_max(target, height);
        }
        LANES_AT(search->low, lane) = -depth;
        LANES_AT(search->high, lane) = height;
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

/* Where the levels slide they are centred on 0, and else on the zero. */
static ALWAYS_INLINE void sum_moments(enum grid_kind kind, bool slides, const struct search *search,
                                      const struct fits *fits, struct moments *moments)
{
    for (int lane = 0; lane < STRIP; lane += VECTOR_LANES) {
        vector scale = LANES_AT(fits->scale, lane), zero = LANES_AT(fits->zero, lane);
        vector origin = LANES_AT(fits->offset, lane) - zero * scale, none = {0};
        vector inverse = 1 / scale, centre = slides ? none : zero;
        vector low = search->frame.levels.low - centre, high = search->frame.levels.high - centre;
        vector ee = none, ec = none, cc = none, e = none, c = none;
        for (int64_t line = 0; line < search->lines; line++) {
            vector target = LANES_AT(search->targets, line * STRIP + lane);
            target = slides ? target - origin : target;
            vector level = snap_vector(kind, target, inverse, low, high);
            vector error = vector_multiply_add(level, -scale, target);
            vector weighted_error = search->importance[line] * error;
            vector weighted_level = search->importance[line] * level;
            ee = vector_multiply_add(weighted_error, error, ee);
            ec = vector_multiply_add(weighted_error, level, ec);
            cc = vector_multiply_add(weighted_level, level, cc);
            e += slides ? weighted_error : none;
            c += slides ? weighted_level : none;
        }
        LANES_AT(moments->ee, lane) = ee;
        LANES_AT(moments->ec, lane) = ec;
        LANES_AT(moments->cc, lane) = cc;
        LANES_AT(moments->e, lane) = e;
        LANES_AT(moments->c, lane) = c;
    }
}

/* A refit that would turn the scale's sign, or lift the origin over `highest`, stays put. */
static ALWAYS_INLINE void refit(bool slides, const struct search *search,
                                const struct moments *moments, struct fits *restrict fits,
                                struct fits *restrict refitted)
{
    float per_mass = 1 / search->mass;
    float highest = search->frame.grid->scaling == SCALING_MULTIPLE ? 0 : INFINITY;
    FOR_LANES (lane) {
        float scale = fits->scale[lane], origin = 0, pivot = 0, mean = 0;
        float gradient = moments->ec[lane], curvature = moments->cc[lane];
        if (slides) {
            origin = fits->offset[lane] - fits->zero[lane] * scale;
            pivot = moments->c[lane] * per_mass;
            mean = moments->e[lane] * per_mass;
            gradient -= pivot * moments->e[lane];
            curvature = curvature * (1 + 0x1p-18F) - pivot * moments->c[lane];
        }
        float move = gradient / curvature, shift = slides ? mean - pivot * move : 0;
        float gain = move * gradient + (slides ? mean * moments->e[lane] : 0);
        bool moves = (move / scale > -0.5F) & (origin + shift <= highest);
        fits->loss[lane] = moments->ee[lane];
        fits->curvature[lane] = refitted->curvature[lane] = curvature;
        fits->pivot[lane] = refitted->pivot[lane] = pivot;
        refitted->scale[lane] = scale + (moves ? move : 0);
        refitted->zero[lane] = slides ? 0 : fits->zero[lane];
        refitted->offset[lane] = origin + (moves ? shift : 0);
        refitted->loss[lane] = moments->ee[lane] - (moves ? gain : 0);
    }
}

void VARIANT(search_measure)(const struct search *search, struct fits *restrict fits,
                             struct fits *restrict refitted)
{
    struct moments moments;
    if (grid_slides(search->frame.grid)) {
        sum_moments(GRID_INTEGER, true, search, fits, &moments);
        refit(true, search, &moments, fits, refitted);
    } else {
        WITH_KIND(search->frame.grid->kind, sum_moments, false, search, fits, &moments);
        refit(false, search, &moments, fits, refitted);
    }
}

/* ---- Candidates ---- */

static void propose_symmetric(const struct search *search, struct candidate candidate,
                              struct fits *restrict fits)
{
    float factor = candidate.ratio / grid_reach(search->frame.levels),
          zero = search->frame.levels.zero;
    float when_deep = candidate.lean < 0 ? -factor : factor,
          when_high = candidate.lean > 0 ? -factor : factor;
    FOR_LANES (lane) {
        float depth = -search->low[lane], height = search->high[lane];
        fits->scale[lane] = depth > height ? depth * when_deep : height * when_high;
        fits->zero[lane] = zero;
        fits->offset[lane] = fits->pivot[lane] = 0;
    }
}

static void propose_asymmetric(const struct search *search, struct candidate candidate,
                               struct fits *restrict fits)
{
    const struct grid *grid = search->frame.grid;
    float top = search->frame.levels.high, factor = candidate.ratio / top;
    float margin = candidate_margin(candidate, top);
    /* Only a float offset can lie far from 0. */
    bool roams = grid_has_offset(grid) && grid->scaling != SCALING_MULTIPLE;
    float limit = roams ? INFINITY : 0;
    FOR_LANES (lane) {
        float low = search->low[lane] < limit ? search->low[lane] : limit;
        float high = search->high[lane] > -limit ? search->high[lane] : -limit;
        float origin = low + (high - low) * margin;
        fits->scale[lane] = (high - low) * factor;
        fits->offset[lane] = origin < limit ? origin : limit;
        fits->zero[lane] = fits->pivot[lane] = 0;
    }
    if (grid_slides(grid))
        return;
    FOR_LANES (lane) {
        fits->zero[lane] = round_within(-fits->offset[lane] / fits->scale[lane], 0, top);
        fits->offset[lane] = 0;
    }
}

static void propose(const struct search *search, struct candidate candidate, struct fits *fits)
{
    if (search->frame.grid->symmetric)
        propose_symmetric(search, candidate, fits);
    else
        propose_asymmetric(search, candidate, fits);
}

static void propose_plain(const struct search *search, struct fits *fits)
{
    propose(search, (struct candidate){1, 0}, fits);
    FOR_LANES (lane) {
        fits->loss[lane] = INFINITY;
        fits->curvature[lane] = 0;
    }
}

void VARIANT(search_plain)(const struct search *search, struct fits *fits)
{
    const struct grid *grid = search->frame.grid;
    propose_plain(search, fits);
    VARIANT(fits_make_storable)(fits, &search->frame, 0, 0);
    if (grid->symmetric || grid_slides(grid))
        return;
    FOR_LANES (lane)
        fits->zero[lane] =
            round_within(-search->low[lane] / fits->scale[lane], 0, search->frame.levels.high);
}

void VARIANT(search_explore)(const struct search *search, struct scan scan, struct fits *ideal)
{
    struct fits fits, refitted;
    /* E4M3 values lie too far apart for a refit to survive being stored. */
    bool coarse = search->frame.grid->scaling == SCALING_E4M3;
    propose_plain(search, ideal);
    for (int step = scan.first; step < scan.steps; step += scan.count) {
        propose(search,
                candidate_at(search->frame.grid, search->lines, search->skew, step, scan.steps),
                &fits);
        if (coarse)
            VARIANT(fits_make_storable)(&fits, &search->frame, 0, 0);
        VARIANT(search_measure)(search, &fits, &refitted);
        VARIANT(fits_keep_better)(ideal, coarse ? &fits : &refitted);
    }
    if (!coarse) {
        fits = *ideal;
        VARIANT(search_measure)(search, &fits, &refitted);
        VARIANT(fits_keep_better)(ideal, &refitted);
    }
}

void VARIANT(search_settle)(const struct search *search, const struct fits *ideal,
                            struct fits *best)
{
    const struct grid *grid = search->frame.grid;
    int scales = grid->scaling == SCALING_MULTIPLE ? 2 : 1;
    int offsets = grid->symmetric ? 1 : scales;
    for (int scale = 0; scale < scales; scale++) {
        for (int offset = 0; offset < offsets; offset++) {
            struct fits fits = *ideal, refitted;
            VARIANT(fits_make_storable)
            (&fits, &search->frame, (float)(2 * scale + 1 - scales) / 2,
             (float)(2 * offset + 1 - offsets) / 2);
            VARIANT(search_measure)(search, &fits, &refitted);
            VARIANT(fits_keep_better)(best, &fits);
        }
    }
}
