/*
 * One text serves every IQK grid: the levels are read from a table. Where a grid ties the codes of
 * a span of lines, the span is rounded at once, as a codebook's vector is in codebook.c.
 */
#include "kernels/cpu/iqk.h"

enum { VECTORS = STRIP / VECTOR_LANES };

#define FOR_VECTORS(i) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                            \
    _Pragma("GCC unroll 8") for (int i = 0; (i) < VECTORS; (i)++)

/* ---- The nearest levels. Each argument is a line, or the lines of a span. ---- */

/* Among a set of codes. */
static void nearest_among(const float *table, uint64_t codes, const vector *steps, vector *levels)
{
    vector doubled[VECTORS], chosen[VECTORS];
    vector below = vector_of(table[__builtin_ctzll(codes)]);
    FOR_VECTORS(i)
    {
        doubled[i] = steps[i] + steps[i];
        chosen[i] = below;
    }
    while (codes &= codes - 1) {
        vector above = vector_of(table[__builtin_ctzll(codes)]);
        FOR_VECTORS(i)
        chosen[i] = vector_select(doubled[i] > below + above, above, chosen[i]);
        below = above;
    }
    FOR_VECTORS(i)
    levels[i] = chosen[i];
}

static ALWAYS_INLINE vector cost_of(vector steps, vector level, float importance)
{
    return (steps - level) * (steps - level) * importance;
}

/* Each first level is tried with its best partner. */
static void nearest_pair(const float *table, const vector *steps, const float *importance,
                         vector *levels)
{
    vector least[VECTORS], second[VECTORS];
    FOR_VECTORS(i)
    {
        least[i] = vector_of(INFINITY);
        levels[i] = levels[VECTORS + i] = vector_of(table[4]); /* a pair, in case of NaN */
    }
    for (int code = 0; code < 8; code++) {
        vector first = vector_of(table[code]);
        nearest_among(table, iqk_partners(code), steps + VECTORS, second);
        for (int i = 0; i < VECTORS; i++) {
            vector cost = cost_of(steps[i], first, importance[0]) +
                          cost_of(steps[VECTORS + i], second[i], importance[1]);
            vector_bits better = cost < least[i];
            least[i] = vector_select(better, cost, least[i]);
            levels[i] = vector_select(better, first, levels[i]);
            levels[VECTORS + i] = vector_select(better, second[i], levels[VECTORS + i]);
        }
    }
}

/* If the nearest codes' parity is odd, the line that it costs least takes the other kind of code.
 */
static void nearest_even(const float *table, const vector *steps, const float *importance,
                         vector *levels)
{
    vector odd[IQK_LONGEST_SPAN * VECTORS];
    for (int at = 0; at < IQK_LONGEST_SPAN * VECTORS; at += VECTORS) {
        nearest_among(table, IQK_EVEN_CODES, steps + at, levels + at);
        nearest_among(table, IQK_ODD_CODES, steps + at, odd + at);
    }
    for (int i = 0; i < VECTORS; i++) {
        vector_bits takes_odd[IQK_LONGEST_SPAN], parity = {0}, cheapest = {0};
        vector least = vector_of(INFINITY);
        for (int j = 0, at = i; j < IQK_LONGEST_SPAN; j++, at += VECTORS) {
            vector gain = cost_of(steps[at], levels[at], importance[j]) -
                          cost_of(steps[at], odd[at], importance[j]);
            parity ^= takes_odd[j] = gain > 0;
            gain = vector_max(gain, -gain);
            cheapest ^= (gain < least) & (cheapest ^ j);
            least = vector_min(gain, least);
        }
        for (int j = 0, at = i; j < IQK_LONGEST_SPAN; j++, at += VECTORS)
            levels[at] =
                vector_select(takes_odd[j] ^ (parity & (cheapest == j)), odd[at], levels[at]);
    }
}

void VARIANT(iqk_nearest)(const struct grid *grid, const float *steps, const float *importance,
                          int64_t lines, float *levels)
{
    const float *table = iqk_levels(grid->bits);
    for (int64_t line = 0; line < lines; line += grid_tied_span(grid)) {
        const vector *from = (const vector *)(steps + line * STRIP);
        vector *to = (vector *)(levels + line * STRIP);
        if (grid->kind == GRID_IQK_PAIRS)
            nearest_pair(table, from, importance + line, to);
        else if (grid->kind == GRID_IQK_EVEN)
            nearest_even(table, from, importance + line, to);
        else
            nearest_among(table, UINT64_MAX >> (64 - (1 << grid->bits)), from, to);
    }
}

void VARIANT(iqk_round)(const struct grid *grid, const struct fits *fits, const float *targets,
                        const float *importance, int64_t lines, float *levels)
{
    _Alignas(64) float inverses[STRIP], steps[IQK_LONGEST_GROUP * STRIP];
    VARIANT(fits_invert)(fits, inverses);
    int64_t at = 0;
    do {
        FOR_LANES (lane)
            steps[at + lane] = targets[at + lane] * inverses[lane] + fits->zero[lane];
    } while ((at += STRIP) < lines * STRIP);
    VARIANT(iqk_nearest)(grid, steps, importance, lines, levels);
}

/* ---- Without a factor ---- */

void VARIANT(iqk_store_group)(const struct quantize_op *op, int64_t group, const float *weights,
                              const float *importance)
{
    _Alignas(64) float levels[IQK_LONGEST_GROUP * STRIP];
    const struct grid *grid = &op->grid;
    struct fits fits;
    VARIANT(fits_load)(&fits, op, group);
    VARIANT(iqk_round)(grid, &fits, weights, importance, grid->group, levels);
    for (int lane = 0; lane < op->weights.rows; lane++) {
        float *errors = matrix_floats(op->weights, lane);
        uint8_t *codes = (uint8_t *)cpu_pointer(op->codes) + lane * op->weights.columns;
        for (int64_t line = 0; line < grid->group; line++) {
            int64_t column = tied_column(grid_tied_span(grid), group * grid->group + line);
            float level = levels[line * STRIP + lane];
            errors[column] -= (level - fits.zero[lane]) * fits.scale[lane];
            codes[column] = (uint8_t)iqk_code(grid, level);
        }
    }
}

/* ---- With one. Lines count from the group's first. ---- */

/* U[group][group] */
struct corner {
    const float *first;
    int64_t stride;
};

static float corner_at(struct corner corner, int64_t row, int64_t column)
{
    return corner.first[row * corner.stride + column];
}

/* Where a span v would go if it were not rounded, and the diagonal of U_vv' U_vv. */
static void find_span_targets(struct corner corner, struct lines span, const float *weights,
                              const float *sums, float *restrict targets, float *importance)
{
    memcpy(targets, sums + span.first * STRIP, sizeof *sums * STRIP * (span.end - span.first));
    for (int64_t line = span.end - 1; line >= span.first; line--) {
        float *own = targets + (line - span.first) * STRIP, pivot = corner_at(corner, line, line);
        float inverse = 1 / pivot, squares = pivot * pivot;
        FOR_LANES (lane)
            own[lane] *= inverse;
        for (int64_t next = span.first; next < line; next++) {
            float factor = corner_at(corner, next, line);
            line_add(targets + (next - span.first) * STRIP, -factor, own);
            squares += factor * factor;
        }
        line_add(own, 1, weights + line * STRIP);
        importance[line - span.first] = squares;
    }
}

void VARIANT(iqk_sweep_group)(const struct strip_state *state, struct lines group,
                              struct fits *fits, bool trial)
{
    _Alignas(64) float sums[IQK_LONGEST_GROUP * STRIP], errors[IQK_LONGEST_GROUP * STRIP];
    _Alignas(64) float targets[IQK_LONGEST_SPAN * STRIP], loss[STRIP] = {0};
    float importance[IQK_LONGEST_SPAN];
    const struct quantize_op *op = state->op;
    struct corner corner = {factor_row(op->factored, group.first) + group.first,
                            op->factored.stride};
    int64_t first = group.first * STRIP, size = op->grid.group, count = grid_tied_span(&op->grid);
    size_t bytes = (size_t)size * STRIP * sizeof *sums;
    float *weights = state->errors + first, *levels = state->levels + first;
    memcpy(sums, state->residuals + first, bytes);
    for (struct lines span = {size - count, size}; span.first >= 0;
         span = (struct lines){span.first - count, span.first}) {
        find_span_targets(corner, span, weights, sums, targets, importance);
        VARIANT(iqk_round)
        (&op->grid, fits, targets, importance, count, levels + span.first * STRIP);
        for (int64_t line = span.end - 1, at = line * STRIP; line >= span.first;
             line--, at -= STRIP) {
            FOR_LANES (lane)
                errors[at + lane] =
                    weights[at + lane] - (levels[at + lane] - fits->zero[lane]) * fits->scale[lane];
            for (int64_t next = line; next >= 0; next--)
                line_add(sums + next * STRIP, corner_at(corner, next, line), errors + at);
            FOR_LANES (lane)
                loss[lane] += sums[at + lane] * sums[at + lane];
        }
    }
    memcpy(fits->loss, loss, sizeof loss);
    if (trial)
        return;
    memcpy(weights, errors, bytes);
    memcpy(state->residuals + first, sums, bytes);
}
