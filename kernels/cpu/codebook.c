/*
 * Quantizing to a codebook grid, a super-block at a time. With a factor this is the sweep of
 * sweep.c with a vector in place of a line (block LDLQ, as in QuIP#): a vector v is rounded from
 * T_v + inverse(U_vv) U_v,later (T - Q)_later, by the diagonal of U_vv' U_vv. Each group is rounded
 * at several multiples of the unit, and keeps the one whose exact loss is least.
 */
#include "kernels/cpu/nearest.h"
#include "kernels/cpu/sweep.h"

struct group {
    const struct quantize_op *op;
    const struct scanner *scanner;
    const float *targets;    /* T: [size, STRIP] */
    const float *importance; /* [size] */
    int64_t line, size;      /* the first line matters only with a factor */
};

/* A group's scale and loss, with its levels and U (T - Q). */
struct rounding {
    struct fits fits;
    float levels[LONGEST_CODEBOOK_GROUP * STRIP], residuals[LONGEST_CODEBOOK_GROUP * STRIP];
};

static float factor_at(const struct group *group, int64_t row, int64_t column)
{
    return factor_row(group->op->factored, group->line + row)[group->line + column];
}

static void scale_line(float *restrict to, const float *restrict from, const float *restrict by)
{
    FOR_LANES (lane)
        to[lane] = from[lane] * by[lane];
}

/* Where a span would go if it were not rounded, given what the later ones have carried to it. */
static void move_targets(const struct group *group, struct lines span, const float *residuals,
                         float *restrict moved)
{
    memcpy(moved, residuals + span.first * STRIP, sizeof *moved * STRIP * (span.end - span.first));
    for (int64_t line = span.end - 1; line >= span.first; line--) {
        float *own = moved + (line - span.first) * STRIP,
              inverse = 1 / factor_at(group, line, line);
        FOR_LANES (lane)
            own[lane] *= inverse;
        for (int64_t next = span.first; next < line; next++)
            line_add(moved + (next - span.first) * STRIP, -factor_at(group, next, line), own);
        line_add(own, 1, group->targets + line * STRIP);
    }
}

static void carry_errors(const struct group *group, struct lines span, const float *errors,
                         float *residuals)
{
    VARIANT(multiply_factor)
    (group->op->factored, PRODUCT_ADD, residuals,
     (struct lines){group->line, group->line + span.first}, errors,
     (struct lines){group->line + span.first, group->line + span.end});
    for (int64_t line = span.first; line < span.end; line++)
        for (int64_t next = span.first; next <= line; next++)
            line_add(residuals + next * STRIP, factor_at(group, next, line),
                     errors + (line - span.first) * STRIP);
}

/* At the scales that `trial` holds. */
static void round_group(const struct group *group, const float *shifts, struct rounding *trial)
{
    _Alignas(64) float inverses[STRIP], moved[VECTOR * STRIP] = {0}, steps[VECTOR * STRIP] = {0};
    int64_t count = codebook_span(&group->scanner->book);
    bool feeds = group->op->factored.data.address;
    VARIANT(fits_invert)(&trial->fits, inverses);
    memset(trial->fits.loss, 0, sizeof trial->fits.loss);
    memset(trial->residuals, 0, sizeof trial->residuals);
    for (struct lines span = {group->size - count, group->size}; span.first >= 0;
         span = (struct lines){span.first - count, span.first}) {
        const float *targets = group->targets + span.first * STRIP;
        float *levels = trial->levels + span.first * STRIP;
        if (feeds)
            move_targets(group, span, trial->residuals, moved);
        for (int64_t at = 0; at < count * STRIP; at += STRIP)
            scale_line(steps + at, (feeds ? moved : targets) + at, inverses);
        VARIANT(nearest_levels)
        (group->scanner, steps, group->importance + span.first, shifts, levels);
        for (int64_t at = 0; at < count * STRIP; at += STRIP)
            FOR_LANES (lane)
                steps[at + lane] = targets[at + lane] - levels[at + lane] * trial->fits.scale[lane];
        if (feeds)
            carry_errors(group, span, steps, trial->residuals);
        const float *errors = feeds ? trial->residuals + span.first * STRIP : steps;
        for (int64_t line = 0; line < count; line++) {
            float weight = feeds ? 1 : group->importance[span.first + line];
            FOR_LANES (lane)
                trial->fits.loss[lane] +=
                    weight * errors[line * STRIP + lane] * errors[line * STRIP + lane];
        }
    }
}

static void keep_better(struct rounding *best, const struct rounding *trial, int64_t size)
{
    for (int64_t at = 0; at < size * STRIP; at += VECTOR_LANES) {
        vector_bits better =
            LANES_AT(trial->fits.loss, at % STRIP) < LANES_AT(best->fits.loss, at % STRIP);
        LANES_AT(best->levels, at) =
            vector_select(better, LANES_AT(trial->levels, at), LANES_AT(best->levels, at));
        LANES_AT(best->residuals, at) =
            vector_select(better, LANES_AT(trial->residuals, at), LANES_AT(best->residuals, at));
    }
    VARIANT(fits_keep_better)(&best->fits, &trial->fits);
}

static void estimate_scales(const struct group *group, float *restrict scales)
{
    _Alignas(64) float squares[STRIP] = {0}, largest[STRIP] = {0};
    float mass = 0, mean = 0;
    for (int64_t line = 0; line < group->size; line++)
        mean += group->importance[line] / (float)group->size;
    for (int64_t line = 0; line < group->size; line++) {
        float weight = estimate_weight(group->importance[line], mean);
        mass += weight;
        FOR_LANES (lane) {
            float square =
                group->targets[line * STRIP + lane] * group->targets[line * STRIP + lane];
            squares[lane] += weight * square;
            square *= weight < 1 ? weight : 1;
            largest[lane] = square > largest[lane] ? square : largest[lane];
        }
    }
    FOR_LANES (lane)
        scales[lane] = estimated_scale(&group->scanner->book, squares[lane] / mass, largest[lane]);
}

static void fit_group(const struct group *group, const float *units, struct rounding *best)
{
    const struct grid *grid = &group->op->grid;
    _Alignas(64) float estimates[STRIP], shifts[STRIP];
    struct rounding trial;
    int turns = grid_shifts_groups(grid) ? 2 : 1;
    estimate_scales(group, estimates);
    memset(&trial.fits, 0, sizeof trial.fits);
    for (int i = 0; i < codebook_trials(grid) * turns; i++) {
        FOR_LANES (lane) {
            trial.fits.scale[lane] = trial_scale(grid, estimates[lane], units[lane], i / turns);
            shifts[lane] = i % 2 ? -IQ1_SHIFT : IQ1_SHIFT;
        }
        round_group(group, turns > 1 ? shifts : NULL, &trial);
        if (i == 0)
            *best = trial;
        else
            keep_better(best, &trial, group->size);
    }
}

/* `block` is the first group of a super-block. */
static void choose_units(struct group block, float *units)
{
    _Alignas(64) float scales[STRIP];
    memset(units, 0, STRIP * sizeof *units);
    for (int64_t line = 0; line < SUPER_BLOCK; line += block.size) {
        estimate_scales(&block, scales);
        FOR_LANES (lane)
            units[lane] = scales[lane] > units[lane] ? scales[lane] : units[lane];
        block.targets += block.size * STRIP;
        block.importance += block.size;
    }
    FOR_LANES (lane)
        units[lane] = codebook_unit(&block.op->grid, units[lane]);
}

static void store_units(const struct quantize_op *op, int64_t column, const float *units)
{
    float *stored = (float *)cpu_pointer(op->units) + grid_unit_index(&op->grid, column);
    for (int lane = 0; lane < op->weights.rows; lane++)
        memcpy(stored + lane * grid_unit_count(&op->grid, op->weights.columns),
               (float[]){units[lane], 0}, 2 * sizeof *stored);
}

/* ---- Without a factor ---- */

static void store_group(const struct quantize_op *op, int64_t column, const struct fits *fits,
                        const float *levels)
{
    int32_t coded[LONGEST_CODEBOOK_GROUP * STRIP] = {0};
    VARIANT(fits_store)(fits, op, column / op->grid.group);
    for (int64_t at = 0; at < op->grid.group * STRIP; at += STRIP)
        FOR_LANES (lane)
            coded[at + lane] = codebook_code(op->grid.kind, levels[at + lane]);
    for (int lane = 0; lane < op->weights.rows; lane++) {
        float *errors = matrix_floats(op->weights, lane) + column;
        uint8_t *codes = (uint8_t *)cpu_pointer(op->codes) + lane * op->weights.columns + column;
        for (int64_t line = 0; line < op->grid.group; line++) {
            errors[line] -= levels[line * STRIP + lane] * fits->scale[lane];
            codes[line] = (uint8_t)coded[line * STRIP + lane];
        }
    }
}

void VARIANT(codebook_round)(const struct quantize_op *op, int64_t first, const float *weights,
                             const float *importance)
{
    _Alignas(64) float units[STRIP], raised[STRIP], ww[STRIP] = {0}, wq[STRIP] = {0};
    _Alignas(64) float levels[SUPER_BLOCK * STRIP];
    struct fits fits[MOST_SUPER_GROUPS];
    struct scanner scanner;
    struct rounding best;
    int64_t size = op->grid.group;
    float tempered[SUPER_BLOCK];
    for (int line = 0; line < SUPER_BLOCK; line++)
        tempered[line] = tempered_importance(importance[line]);
    struct group group = {op, &scanner, weights, tempered, .size = size};
    VARIANT(scanner_open)(&scanner, op->grid.kind);
    choose_units(group, units);
    for (int64_t i = 0; i < SUPER_BLOCK / size; i++) {
        fit_group(&group, units, &best);
        fits[i] = best.fits;
        memcpy(levels + i * size * STRIP, best.levels, (size_t)size * STRIP * sizeof *levels);
        for (int64_t at = 0; at < size * STRIP; at += STRIP) {
            FOR_LANES (lane) {
                float weighted = *group.importance * group.targets[lane];
                ww[lane] += weighted * group.targets[lane];
                wq[lane] += weighted * best.levels[at + lane] * best.fits.scale[lane];
            }
            group.targets += STRIP;
            group.importance++;
        }
    }
    FOR_LANES (lane)
        raised[lane] = raised_unit(&op->grid, units[lane], ww[lane], wq[lane]);
    store_units(op, first, raised);
    for (int64_t i = 0; i < SUPER_BLOCK / size; i++) {
        FOR_LANES (lane)
            fits[i].scale[lane] =
                (float)grid_multiple(fits[i].scale[lane], units[lane]) * raised[lane];
        store_group(op, first + i * size, &fits[i], levels + i * size * STRIP);
    }
}

/* ---- With one ---- */

/* The diagonal of U_vv' U_vv, for each span v of a super-block. */
static void weigh_lines(const struct group *block, float *importance)
{
    int64_t span = codebook_span(&block->scanner->book);
    for (int64_t line = 0; line < SUPER_BLOCK; line++) {
        importance[line] = 0;
        for (int64_t row = line / span * span; row <= line; row++)
            importance[line] += factor_at(block, row, line) * factor_at(block, row, line);
    }
}

static void sweep_block(const struct strip_state *state, const struct scanner *scanner,
                        struct lines block)
{
    const struct quantize_op *op = state->op;
    _Alignas(64) float units[STRIP], importance[SUPER_BLOCK];
    struct rounding best;
    int64_t size = op->grid.group;
    struct group group = {op,         scanner,     state->levels + block.first * STRIP,
                          importance, block.first, size};
    weigh_lines(&group, importance);
    VARIANT(find_targets)(state, block);
    choose_units(group, units);
    store_units(op, group_of_line(op, block.first) * size, units);
    for (int64_t end = block.end; end > block.first; end -= size) {
        struct lines lines = {end - size, end};
        int64_t first = lines.first * STRIP;
        VARIANT(multiply_factor)
        (op->factored, PRODUCT_ADD, state->residuals + first, lines, state->errors + end * STRIP,
         (struct lines){end, block.end});
        VARIANT(find_targets)(state, lines);
        group = (struct group){
            op,          scanner, state->levels + first, importance + lines.first - block.first,
            lines.first, size};
        fit_group(&group, units, &best);
        VARIANT(fits_store)(&best.fits, op, group_of_line(op, lines.first));
        memcpy(state->levels + first, best.levels, (size_t)size * STRIP * sizeof(float));
        memcpy(state->residuals + first, best.residuals, (size_t)size * STRIP * sizeof(float));
        for (int64_t at = 0; at < size * STRIP; at += STRIP)
            FOR_LANES (lane)
                state->errors[first + at + lane] -= best.levels[at + lane] * best.fits.scale[lane];
    }
}

void VARIANT(codebook_sweep)(const struct strip_state *state)
{
    const struct quantize_op *op = state->op;
    struct scanner scanner;
    VARIANT(scanner_open)(&scanner, op->grid.kind);
    for (int64_t end = op->weights.columns; end > 0; end -= SUPER_BLOCK) {
        struct lines block = {end - SUPER_BLOCK, end};
        VARIANT(carry_finished)(state, 1, block);
        sweep_block(state, &scanner, block);
    }
}
