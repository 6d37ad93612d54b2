/* Rounding to nearest, with min-max scales or searched ones. */
#include <assert.h>

#include "kernels/cpu/iqk.h"
#include "kernels/cpu/search.h"
#include "kernels/cpu/sweep.h"

enum {
    ROUNDED_PER_TASK = 1 << 15, /* weights */
    FITTED_AT_ONCE = 16,        /* groups of a row */
    CODED_AT_ONCE = 256,        /* weights */
};

/* One row's part of each array. */
struct row {
    float *weights, *scales, *zeros;
    uint8_t *codes;
    float unit; /* the first */
};

static struct row row_of(const struct quantize_op *op, int64_t index)
{
    int64_t width = op->weights.columns, groups = grid_group_count(&op->grid, width);
    bool one_unit = grid_has_row_unit(&op->grid);
    return (struct row){matrix_floats(op->weights, index),
                        (float *)cpu_pointer(op->scales) + index * groups,
                        (float *)cpu_pointer(op->zeros) + index * groups,
                        (uint8_t *)cpu_pointer(op->codes) + index * width,
                        one_unit ? ((float *)cpu_pointer(op->units))[2 * index] : 0};
}

static struct grid_range widened(struct grid_range range, const float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        range = grid_range_include(range, values[i]);
    return range;
}

static struct grid_range range_of(const float *values, int64_t count)
{
    return widened((struct grid_range){0}, values, count);
}

/* ---- Scales that several groups share ---- */

static void row_unit_task(void *context, int64_t row, int thread)
{
    (void)thread;
    const struct quantize_op *op = context;
    float *units = (float *)cpu_pointer(op->units) + 2 * row;
    units[0] = op->tensor_scale;
    units[1] = 0;
    if (op->grid.scaling != SCALING_E4M3)
        units[0] = row_unit(op, range_of(matrix_floats(op->weights, row), op->weights.columns));
}

static void block_scale_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct quantize_op *op = context;
    int64_t width = op->weights.columns, size = grid_group_size(&op->grid, width);
    int64_t groups = grid_group_count(&op->grid, width), group = task % groups;
    int64_t first = task / groups * SCALE_ROWS, end = min64(first + SCALE_ROWS, op->weights.rows);
    struct grid_range range = {0};
    for (int64_t row = first; row < end; row++)
        range = widened(range, matrix_floats(op->weights, row) + group * size,
                        min64(size, width - group * size));
    struct grid_parameters fitted = grid_minmax_fit(&op->grid, range, op->tensor_scale);
    for (int64_t row = first; row < end; row++) {
        row_of(op, row).scales[group] = fitted.scale;
        row_of(op, row).zeros[group] = fitted.zero;
    }
}

/* ---- Rounding along rows. Each of these finds codes and leaves W - Q. ---- */

/* Weights of one group. Bytes for codes would make the loops too wide for a short group. */
struct run {
    float *restrict weights;
    int32_t *restrict codes;
    int64_t count;
    struct grid_parameters parameters;
};

/* As compressed-tensors divides and rounds, to the last bit. */
static void round_integers(struct grid grid, struct run run)
{
    for (int64_t i = 0; i < run.count; i++) {
        float code = grid_nearest(grid, run.parameters, run.weights[i]);
        run.codes[i] = (int32_t)code;
        run.weights[i] -= grid_decode(run.parameters, code);
    }
}

static void round_in_half(struct run run)
{
    for (int64_t i = 0; i < run.count; i++) {
        float code = half_precision_nearest(run.parameters, run.weights[i]);
        run.codes[i] = (int32_t)code;
        run.weights[i] -= grid_decode(run.parameters, code);
    }
}

static void round_bytes(struct grid grid, float unit, struct run run)
{
    for (int64_t i = 0; i < run.count; i++) {
        float code = grid_nearest(grid, run.parameters, run.weights[i]);
        run.codes[i] = (int32_t)code;
        run.weights[i] -= grid_byte_weight(code - run.parameters.zero, run.parameters.scale, unit);
    }
}

static ALWAYS_INLINE void round_levels(enum grid_kind kind, const struct grid *grid, struct run run)
{
    struct grid_levels levels = grid_levels_of(grid);
    float scale = run.parameters.scale, divisor = scale == 0 ? INFINITY : scale;
    float offset = grid_has_offset(grid) ? run.parameters.zero : 0;
    float zero = run.parameters.zero - offset;
    for (int64_t i = 0; i < run.count; i++) {
        float steps = (run.weights[i] - offset) / divisor + zero;
        float level = grid_snap(kind, steps, levels.low, levels.high);
        run.codes[i] = grid_code(kind, level);
        run.weights[i] -= (level - zero) * scale + offset;
    }
}

static void round_run(const struct quantize_op *op, float unit, struct run run)
{
    const struct grid *grid = &op->grid;
    if (grid->default_fit == DEFAULT_FIT_NARROW && grid->scale_type == ELEMENT_F16 &&
        !op_searches(op))
        round_in_half(run);
    else if (grid->scaling == SCALING_BYTES)
        round_bytes(*grid, unit, run);
    else if (grid->kind == GRID_INTEGER && grid->default_fit == DEFAULT_FIT_RANGE &&
             !grid_has_real_zero(grid))
        round_integers(*grid, run);
    else
        WITH_KIND(grid->kind, round_levels, grid, run);
}

static void round_groups(const struct quantize_op *op, struct row row, int64_t group, int64_t end)
{
    int64_t size = grid_group_size(&op->grid, op->weights.columns);
    int64_t stop = min64(end * size, op->weights.columns);
    int32_t codes[CODED_AT_ONCE] = {0};
    for (int64_t first = group * size; first < stop; first += CODED_AT_ONCE) {
        int64_t count = min64(CODED_AT_ONCE, stop - first);
        for (int64_t done = 0; done < count;) {
            int64_t left = (group + 1) * size - first - done;
            struct run run = {row.weights + first + done, codes + done, min64(left, count - done),
                              (struct grid_parameters){row.scales[group], row.zeros[group]}};
            round_run(op, row.unit, run);
            done += run.count;
            group += run.count == left;
        }
        for (int64_t i = 0; i < count; i++)
            row.codes[first + i] = (uint8_t)codes[i];
    }
}

/* ---- Min-max fits ---- */

static void round_row(const struct quantize_op *op, struct row row)
{
    int64_t width = op->weights.columns, size = grid_group_size(&op->grid, width);
    int64_t groups = grid_group_count(&op->grid, width);
    /* Fitting is a long chain of dependent steps, so several groups go through it together. */
    for (int64_t first = 0; first < groups; first += FITTED_AT_ONCE) {
        int64_t end = min64(first + FITTED_AT_ONCE, groups);
        for (int64_t group = first; group < end && !grid_has_shared_scales(&op->grid); group++) {
            struct grid_range range =
                range_of(row.weights + group * size, min64(size, width - group * size));
            struct grid_parameters fitted = grid_minmax_fit(&op->grid, range, row.unit);
            row.scales[group] = fitted.scale;
            row.zeros[group] = fitted.zero;
        }
        round_groups(op, row, first, end);
    }
}

static int64_t rows_per_rounding_task(const struct quantize_op *op)
{
    return divide_up(ROUNDED_PER_TASK, op->weights.columns);
}

static void round_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct quantize_op *op = context;
    int64_t rows = rows_per_rounding_task(op);
    for (int64_t row = task * rows; row < min64((task + 1) * rows, op->weights.rows); row++)
        round_row(op, row_of(op, row));
}

/* ---- Searched fits. A task is one strip's rows by a span of groups. ---- */

struct searching {
    const struct quantize_op *op;
    int64_t span_groups, spans;
    int threads;
    float *slots; /* NULL if a span fits on the stack */
};

static int64_t search_slot_floats(int64_t group)
{
    return round_up(group * (STRIP + 1), 16);
}

int64_t VARIANT(search_workspace)(int64_t rows, int64_t group, int threads)
{
    if (group <= SUPER_BLOCK)
        return 0;
    return strip_slots(rows, threads) * search_slot_floats(group) * (int64_t)sizeof(float);
}

static void load_importance(float *importance, const struct quantize_op *op, int64_t first,
                            int64_t count)
{
    const float *given = cpu_pointer(op->importance);
    float largest = given ? grid_range_above(range_of(given + first, count)) : 0;
    for (int64_t i = 0; i < count; i++)
        importance[tied_line(grid_tied_span(&op->grid), i)] =
            given ? scaled_importance(given[first + i], largest) : 1;
}

/* Columns become lines in the order of tied_line, as their importances do. */
static void load_weights(float *strip, const struct quantize_op *op, int64_t first, int64_t count)
{
    int32_t lines[SUPER_BLOCK];
    int span = grid_tied_span(&op->grid);
    for (int i = 0; span > 1 && i < SUPER_BLOCK; i++)
        lines[i] = (int32_t)tied_line(span, i);
    VARIANT(strip_load)(strip, matrix_columns(op->weights, first, count), span > 1 ? lines : NULL);
}

static void search_group(struct search *search, const struct quantize_op *op, int64_t group)
{
    struct fits best, ideal;
    VARIANT(context_load)(&search->context, op, group);
    VARIANT(search_minmax)(search, &best);
    VARIANT(search_measure)(search, &best, &ideal);
    VARIANT(search_scan)(search, (struct scan){scan_steps(op), 0, 1}, &ideal);
    VARIANT(search_round)(search, &ideal, &best);
    VARIANT(fits_store)(&best, op, group);
}

/* `scratch` holds STRIP + 1 floats for each column of the groups. */
static void search_span(const struct quantize_op *op, int64_t first, int64_t end, float *scratch)
{
    int64_t size = grid_group_size(&op->grid, op->weights.columns);
    int64_t columns = min64(end * size, op->weights.columns) - first * size;
    float *importance = scratch + columns * STRIP;
    load_weights(scratch, op, first * size, columns);
    load_importance(importance, op, first * size, columns);
    if (grid_has_codebook(&op->grid)) {
        VARIANT(codebook_round)(op, first * size, scratch, importance);
        return;
    }
    bool shares_units = op->grid.scaling == SCALING_MULTIPLE;
    struct super_block block;
    block.first_group = first;
    block.count = end - first;
    for (int64_t group = 0; group < end - first; group++) {
        struct search *search = &block.groups[shares_units ? group : 0];
        VARIANT(search_begin)
        (search, scratch + group * size * STRIP, importance + group * size,
         min64(size, columns - group * size));
        if (!shares_units)
            search_group(search, op, first + group);
    }
    if (shares_units)
        VARIANT(search_super_block)(&block, op);
    if (grid_is_iqk(&op->grid))
        for (int64_t at = 0; at < columns; at += size)
            VARIANT(iqk_store_group)(op, first + at / size, scratch + at * STRIP, importance + at);
    else
        for (int64_t row = 0; row < op->weights.rows; row++)
            round_groups(op, row_of(op, row), first, end);
}

static void search_task(void *context, int64_t task, int thread)
{
    const struct searching *work = context;
    struct quantize_op op = VARIANT(strip_operation)(work->op, task / work->spans);
    int64_t width = op.weights.columns, groups = grid_group_count(&op.grid, width);
    if (!work->slots) {
        _Alignas(64) float scratch[SUPER_BLOCK * (STRIP + 1)];
        int64_t first = task % work->spans * work->span_groups;
        search_span(&op, first, min64(first + work->span_groups, groups), scratch);
        return;
    }
    int64_t slot = strip_slot(work->op->weights.rows, work->threads, task, thread);
    float *scratch = work->slots + slot * search_slot_floats(grid_group_size(&op.grid, width));
    for (int64_t group = 0; group < groups; group++)
        search_span(&op, group, group + 1, scratch);
}

static void search_matrix(struct cpu *cpu, const struct quantize_op *op)
{
    int64_t rows = op->weights.rows, width = op->weights.columns;
    int64_t size = grid_group_size(&op->grid, width);
    struct searching work = {.op = op, .spans = 1, .threads = pool_threads(cpu->pool)};
    if (size > SUPER_BLOCK) {
        int64_t bytes = VARIANT(search_workspace)(rows, size, work.threads);
        work.slots = cpu_workspace(cpu, bytes, "quantize");
        if (!work.slots)
            return;
    } else {
        work.span_groups = SUPER_BLOCK / size;
        work.spans = divide_up(grid_group_count(&op->grid, width), work.span_groups);
    }
    pool_run(cpu->pool, divide_up(rows, STRIP) * work.spans, search_task, &work);
}

void VARIANT(cpu_quantize)(struct device *device, const struct quantize_op *op)
{
    assert(op->weights.type == ELEMENT_F32 && op->grid.bits >= 1 && op->grid.bits <= 8);
    assert(!grid_has_multiples(&op->grid) || op->weights.columns % SUPER_BLOCK == 0);
    assert(!op->factored.data.address || op->factored.columns == op->weights.columns);
    struct cpu *cpu = (struct cpu *)device;
    struct quantize_op shared = *op;
    int64_t rows = op->weights.rows, groups = grid_group_count(&op->grid, op->weights.columns);
    if (grid_has_row_unit(&op->grid))
        pool_run(cpu->pool, rows, row_unit_task, &shared);
    else if (grid_has_shared_scales(&op->grid))
        pool_run(cpu->pool, divide_up(rows, SCALE_ROWS) * groups, block_scale_task, &shared);

    if (op->factored.data.address)
        VARIANT(sweep_matrix)(cpu, op);
    else if (op_searches(op))
        search_matrix(cpu, op);
    else
        pool_run(cpu->pool, divide_up(rows, rows_per_rounding_task(op)), round_task, &shared);
}
