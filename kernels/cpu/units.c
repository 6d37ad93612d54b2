/* A K-quant super-block's d and dmin, of which its groups' scales and offsets are multiples. */
#include "kernels/cpu/search.h"

/* The value that each group would like, and the cost of missing it by 1. */
struct targets {
    _Alignas(64) float values[MOST_SUPER_GROUPS][STRIP];
    float costs[MOST_SUPER_GROUPS][STRIP];
    int64_t count;
    const struct grid *grid;
    struct grid_levels multiples;
};

static void round_units(const struct targets *targets, float *units)
{
    struct grid grid = *targets->grid;
    FOR_LANES (lane)
        units[lane] = stored_unit(&grid, units[lane]);
}

/* The unit whose outermost multiple is the largest value. */
static void absmax_units(const struct targets *targets, float *restrict units)
{
    float outermost = targets->multiples.low < 0 ? targets->multiples.low : targets->multiples.high;
    memset(units, 0, STRIP * sizeof *units);
    for (int64_t group = 0; group < targets->count; group++)
        FOR_LANES (lane) {
            float value = targets->values[group][lane];
            units[lane] = float_abs(value) > float_abs(units[lane]) ? value : units[lane];
        }
    FOR_LANES (lane)
        units[lane] /= outermost;
}

/* The loss with these units, which then move to their least-squares values. */
static void try_units(const struct targets *targets, float *restrict units, float *restrict losses)
{
    _Alignas(64) float inverses[STRIP], gradient[STRIP] = {0}, curvature[STRIP] = {0};
    struct grid_levels multiples = targets->multiples;
    FOR_LANES (lane) {
        inverses[lane] = 1 / units[lane];
        losses[lane] = 0;
    }
    for (int64_t group = 0; group < targets->count; group++)
        FOR_LANES (lane) {
            float value = targets->values[group][lane], cost = targets->costs[group][lane];
            float multiple = nearest_multiple(multiples, value * inverses[lane], 0);
            float error = value - multiple * units[lane];
            losses[lane] += cost * error * error;
            gradient[lane] += cost * error * multiple;
            curvature[lane] += cost * multiple * multiple;
        }
    FOR_LANES (lane) {
        float move = curvature[lane] > 0 ? gradient[lane] / curvature[lane] : 0;
        units[lane] += move;
        losses[lane] -= move * gradient[lane];
    }
}

static void search_units(const struct targets *targets, float *restrict best)
{
    _Alignas(64) float absmax[STRIP], units[STRIP], losses[STRIP], least[STRIP];
    absmax_units(targets, absmax);
    FOR_LANES (lane) {
        best[lane] = absmax[lane];
        least[lane] = INFINITY;
    }
    for (int step = 0; step < UNIT_STEPS; step++) {
        float ratio = unit_ratio_at(step);
        FOR_LANES (lane)
            units[lane] = absmax[lane] * ratio;
        try_units(targets, units, losses);
        FOR_LANES (lane) {
            best[lane] = losses[lane] < least[lane] ? units[lane] : best[lane];
            least[lane] = losses[lane] < least[lane] ? losses[lane] : least[lane];
        }
    }
    round_units(targets, best);
}

static void scale_targets(struct targets *targets, const struct super_block *block,
                          const struct fits *ideals)
{
    targets->count = block->count;
    targets->grid = block->groups[0].context.grid;
    targets->multiples = grid_multiples_of(targets->grid);
    for (int64_t group = 0; group < block->count; group++) {
        memcpy(targets->values[group], ideals[group].scale, sizeof *targets->values);
        memcpy(targets->costs[group], ideals[group].curvature, sizeof *targets->costs);
    }
}

/* Each offset follows its scale to the nearest multiple, so that the centroid keeps its weight. */
static void offset_targets(struct targets *restrict targets, const struct super_block *block,
                           const struct fits *ideals, const float *units)
{
    for (int64_t group = 0; group < block->count; group++) {
        const struct fits *ideal = &ideals[group];
        FOR_LANES (lane) {
            float scale = stored_multiple(targets->multiples, ideal->scale[lane], units[lane], 0);
            float depth =
                (scale - ideal->scale[lane]) * ideal->centroid[lane] - ideal->offset[lane];
            targets->values[group][lane] = depth > 0 ? depth : 0;
            targets->costs[group][lane] = block->groups[group].mass;
        }
    }
}

static void store_units(const struct fit_context *context, const struct quantize_op *op,
                        int64_t group)
{
    int64_t count = grid_unit_count(&op->grid, op->weights.columns);
    float *units = cpu_pointer(op->units);
    units += grid_unit_index(&op->grid, group * op->grid.group);
    for (int lane = 0; lane < op->weights.rows; lane++) {
        units[lane * count] = context->unit[lane];
        units[lane * count + 1] = context->offset_unit[lane];
    }
}

/* Returns a context without units. */
static struct fit_context scan_groups(struct super_block *block, const struct grid *grid, int steps,
                                      struct fits *ideals)
{
    struct fit_context context = {.grid = grid, .levels = grid_levels_of(grid)};
    for (int64_t group = 0; group < block->count; group++) {
        block->groups[group].context = context;
        VARIANT(search_scan)(&block->groups[group], (struct scan){steps, 0, 1}, &ideals[group]);
    }
    return context;
}

static void add_headroom(const struct targets *targets, float *units)
{
    absmax_units(targets, units);
    FOR_LANES (lane)
        units[lane] *= UNIT_HEADROOM;
    round_units(targets, units);
}

void VARIANT(choose_presweep_units)(struct super_block *block, const struct quantize_op *op)
{
    struct fits ideals[MOST_SUPER_GROUPS];
    struct fit_context context = scan_groups(block, &op->grid, PRESWEEP_STEPS, ideals);
    struct targets targets;
    scale_targets(&targets, block, ideals);
    add_headroom(&targets, context.unit);
    if (!op->grid.symmetric) {
        offset_targets(&targets, block, ideals, context.unit);
        add_headroom(&targets, context.offset_unit);
    }
    store_units(&context, op, block->first_group);
}

void VARIANT(search_super_block)(struct super_block *block, const struct quantize_op *op)
{
    struct fits ideals[MOST_SUPER_GROUPS];
    struct fit_context context = scan_groups(block, &op->grid, scan_steps(op), ideals);
    struct targets targets;
    scale_targets(&targets, block, ideals);
    search_units(&targets, context.unit);
    if (!op->grid.symmetric) {
        offset_targets(&targets, block, ideals, context.unit);
        search_units(&targets, context.offset_unit);
    }
    store_units(&context, op, block->first_group);
    for (int64_t group = 0; group < block->count; group++) {
        struct search *search = &block->groups[group];
        struct fits best;
        search->context = context;
        VARIANT(search_minmax)(search, &best);
        VARIANT(search_round)(search, &ideals[group], &best);
        VARIANT(fits_store)(&best, op, block->first_group + group);
    }
}
