/* The units of a super-block, of which its groups' scales and offsets are whole multiples. */
#include "kernels/cpu/search.h"

/* What a unit is to serve: each group's value, and the cost of missing it by 1. */
struct targets {
    _Alignas(64) float values[MOST_SUPER_GROUPS][STRIP];
    float costs[MOST_SUPER_GROUPS][STRIP];
    int64_t count;
    struct grid_levels multiples;
};

static void round_units(float *units)
{
    FOR_LANES (lane)
        units[lane] = stored_unit(units[lane]);
}

/* The unit whose outermost multiple is the largest value. */
static void spanning_units(const struct targets *targets, float *restrict units)
{
    float outermost = targets->multiples.low < 0 ? targets->multiples.low : targets->multiples.high;
    memset(units, 0, STRIP * sizeof *units);
    for (int64_t group = 0; group < targets->count; group++)
        FOR_LANES (lane) {
            float value = targets->values[group][lane];
            units[lane] = float_size(value) > float_size(units[lane]) ? value : units[lane];
        }
    FOR_LANES (lane)
        units[lane] /= outermost;
}

/* What the wishes lose with these units, which then move to their least-squares values. */
static void try_units(const struct targets *targets, float *restrict units, float *restrict losses)
{
    _Alignas(64) float inverses[STRIP], gradient[STRIP] = {0}, curvature[STRIP] = {0};
    float low = targets->multiples.low, high = targets->multiples.high;
    FOR_LANES (lane) {
        inverses[lane] = 1 / units[lane];
        losses[lane] = 0;
    }
    for (int64_t group = 0; group < targets->count; group++)
        FOR_LANES (lane) {
            float value = targets->values[group][lane], cost = targets->costs[group][lane];
            float multiple = round_within(value * inverses[lane], low, high);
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
    _Alignas(64) float spanning[STRIP], units[STRIP], losses[STRIP], least[STRIP];
    spanning_units(targets, spanning);
    FOR_LANES (lane) {
        best[lane] = spanning[lane];
        least[lane] = INFINITY;
    }
    for (int step = 0; step < UNIT_STEPS; step++) {
        float ratio = unit_ratio_at(step);
        FOR_LANES (lane)
            units[lane] = spanning[lane] * ratio;
        try_units(targets, units, losses);
        FOR_LANES (lane) {
            best[lane] = losses[lane] < least[lane] ? units[lane] : best[lane];
            least[lane] = losses[lane] < least[lane] ? losses[lane] : least[lane];
        }
    }
    round_units(best);
}

static void target_for_scales(struct targets *targets, const struct super_block *block,
                              const struct fits *ideals)
{
    targets->count = block->count;
    targets->multiples = grid_multiples_of(block->groups[0].frame.grid);
    for (int64_t group = 0; group < block->count; group++) {
        memcpy(targets->values[group], ideals[group].scale, sizeof *targets->values);
        memcpy(targets->costs[group], ideals[group].curvature, sizeof *targets->costs);
    }
}

/* Each offset follows its scale to the nearest multiple, so that the pivot stays in place. */
static void target_for_offsets(struct targets *restrict targets, const struct super_block *block,
                               const struct fits *ideals, const float *units)
{
    for (int64_t group = 0; group < block->count; group++) {
        const struct fits *ideal = &ideals[group];
        FOR_LANES (lane) {
            float scale = stored_multiple(targets->multiples, ideal->scale[lane], units[lane], 0);
            float depth = (scale - ideal->scale[lane]) * ideal->pivot[lane] - ideal->offset[lane];
            targets->values[group][lane] = depth > 0 ? depth : 0;
            targets->costs[group][lane] = block->groups[group].mass;
        }
    }
}

static void store_units(const struct frame *frame, const struct quantize_op *op, int64_t group)
{
    int64_t count = grid_unit_count(&op->grid, op->weights.columns);
    float *units = cpu_pointer(op->units);
    units += grid_unit_index(&op->grid, group * op->grid.group);
    for (int lane = 0; lane < op->weights.rows; lane++) {
        units[lane * count] = frame->unit[lane];
        units[lane * count + 1] = frame->offset_unit[lane];
    }
}

/* Returns a frame without units. */
static struct frame explore_groups(struct super_block *block, const struct grid *grid, int steps,
                                   struct fits *ideals)
{
    struct frame frame = {.grid = grid, .levels = grid_levels_of(grid)};
    for (int64_t group = 0; group < block->count; group++) {
        block->groups[group].frame = frame;
        VARIANT(search_explore)(&block->groups[group], (struct scan){steps, 0, 1}, &ideals[group]);
    }
    return frame;
}

static void loosen(const struct targets *targets, float *units)
{
    spanning_units(targets, units);
    FOR_LANES (lane)
        units[lane] *= UNIT_HEADROOM;
    round_units(units);
}

void VARIANT(choose_loose_units)(struct super_block *block, const struct quantize_op *op)
{
    struct fits ideals[MOST_SUPER_GROUPS];
    struct frame frame = explore_groups(block, &op->grid, LOOSE_STEPS, ideals);
    struct targets targets;
    target_for_scales(&targets, block, ideals);
    loosen(&targets, frame.unit);
    if (!op->grid.symmetric) {
        target_for_offsets(&targets, block, ideals, frame.unit);
        loosen(&targets, frame.offset_unit);
    }
    store_units(&frame, op, block->first_group);
}

void VARIANT(search_super_block)(struct super_block *block, const struct quantize_op *op)
{
    struct fits ideals[MOST_SUPER_GROUPS];
    struct frame frame = explore_groups(block, &op->grid, scan_steps(op), ideals);
    struct targets targets;
    target_for_scales(&targets, block, ideals);
    search_units(&targets, frame.unit);
    if (!op->grid.symmetric) {
        target_for_offsets(&targets, block, ideals, frame.unit);
        search_units(&targets, frame.offset_unit);
    }
    store_units(&frame, op, block->first_group);
    for (int64_t group = 0; group < block->count; group++) {
        struct search *search = &block->groups[group];
        struct fits best;
        search->frame = frame;
        VARIANT(search_plain)(search, &best);
        VARIANT(search_settle)(search, &ideals[group], &best);
        VARIANT(fits_store)(&best, op, block->first_group + group);
    }
}
