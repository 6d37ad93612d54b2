/*
 * Coordinate descent on GPTQ's loss after the sweep, as in QuantEase and CDQuant, and a
 * least-squares refit of each group's scale. The lines are taken in parts: several whole groups, or
 * a piece of a long one. With Y the residuals, P = U'Y is half the loss's descent direction, and
 * changing a part's weights by D changes the loss by D'A D - 2 P'D. Only that part's block of A is
 * needed, and Y is brought up to date once for the part.
 */
#include "kernels/cpu/iqk.h"
#include "kernels/cpu/nearest.h"
#include "kernels/cpu/sweep.h"

enum { USUAL_PART = 64 }; /* lines, where the groups leave a choice */

static struct lines part_before(const struct quantize_op *op, int64_t end)
{
    int64_t group = group_of_line(op, end - 1);
    struct lines part = {end - 1, end};
    if (grid_group_size(&op->grid, op->weights.columns) > LONGEST_POLISHED) {
        while (part.first > max64(end - USUAL_PART, 0) &&
               group_of_line(op, part.first - 1) == group)
            part.first--;
        return part;
    }
    part = group_before(op, end);
    while (part.first > 0 && end - group_before(op, part.first).first <= USUAL_PART)
        part.first = group_before(op, part.first).first;
    return part;
}

/* ---- The blocks of A = U'U ---- */

/* Copies U[rows][columns], with the zeros that it has below the diagonal, at a stride of `step`. */
static void copy_factor(float *to, int64_t step, struct matrix factored, struct lines rows,
                        struct lines columns)
{
    memset(to, 0, (size_t)((rows.end - rows.first) * step) * sizeof *to);
    for (int64_t row = rows.first; row < rows.end; row++) {
        int64_t first = max64(row, columns.first);
        if (first < columns.end)
            memcpy(to + (row - rows.first) * step + first - columns.first,
                   factor_row(factored, row) + first, (size_t)(columns.end - first) * sizeof *to);
    }
}

static void couple_part(const struct sweep *sweep, struct lines part)
{
    _Alignas(64) float left[USUAL_PART * LONGEST_POLISHED], right[USUAL_PART * STRIP];
    for (int64_t row = 0; row < part.end; row += USUAL_PART) {
        struct lines rows = {row, min64(row + USUAL_PART, part.end)};
        copy_factor(left, LONGEST_POLISHED, sweep->op->factored, rows, part);
        for (int64_t column = 0; column < part.end - part.first; column += STRIP) {
            for (int64_t k = 0; k < rows.end - row; k++)
                memcpy(right + k * STRIP, left + k * LONGEST_POLISHED + column,
                       STRIP * sizeof *right);
            VARIANT(strip_multiply)
            (&(struct strip_product){
                .mode = row ? PRODUCT_ADD : PRODUCT_SET,
                .out = sweep->couplings + part.first * LONGEST_POLISHED + column,
                .out_stride = LONGEST_POLISHED,
                .factors = left,
                .row_step = 1,
                .depth_step = LONGEST_POLISHED,
                .strip = right,
                .rows = part.end - part.first,
                .depth = rows.end - row,
            });
        }
    }
}

/* Task t takes every part whose number is t modulo the threads. */
static void couple_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct sweep *sweep = context;
    for (int64_t end = sweep->op->weights.columns, number = 0; end > 0; number++) {
        struct lines part = part_before(sweep->op, end);
        if (number % sweep->threads == task)
            couple_part(sweep, part);
        end = part.first;
    }
}

void VARIANT(polish_prepare)(struct cpu *cpu, struct sweep *sweep)
{
    pool_run(cpu->pool, sweep->threads, couple_task, sweep);
}

/* ---- One part. Lines count from its first. ---- */

struct part {
    _Alignas(64) float descent[LONGEST_POLISHED * STRIP]; /* P, before any change to the part */
    float changes[LONGEST_POLISHED * STRIP];              /* D */
    const float *couplings;
    const struct scanner *scanner; /* NULL unless the grid has a codebook */
    float *levels;
    int64_t size;
};

/* out (mode)= A[rows][columns] strip, where `strip` starts at the first of the columns. */
static void multiply_couplings(const struct part *part, enum product_mode mode, float *out,
                               struct lines rows, const float *strip, struct lines columns)
{
    struct strip_product product = {
        .mode = mode,
        .out_stride = STRIP,
        .factors = part->couplings + rows.first * LONGEST_POLISHED + columns.first,
        .row_step = LONGEST_POLISHED,
        .depth_step = 1,
        .strip = strip,
        .rows = rows.end - rows.first,
        .depth = columns.end - columns.first,
    };
    product.out = out;
    VARIANT(strip_multiply)(&product);
}

/* P as it is now. No line before these has changed yet. */
static void find_descent(const struct part *part, struct lines rows, float *out)
{
    memcpy(out, part->descent + rows.first * STRIP,
           (size_t)(rows.end - rows.first) * STRIP * sizeof *out);
    multiply_couplings(part, PRODUCT_SUBTRACT, out, rows, part->changes + rows.first * STRIP,
                       (struct lines){rows.first, part->size});
}

/* With c the centred levels and 1 a line of ones: c'A c, c'A 1, 1'A 1, P'c and P'1. */
struct quadratic {
    _Alignas(64) float cc[STRIP];
    float c1[STRIP], pc[STRIP], p1[STRIP];
    float mass;
};

static void find_quadratic(const struct part *part, struct lines group, const struct fits *fits,
                           struct quadratic *restrict sums)
{
    _Alignas(64) float centred[LONGEST_POLISHED * STRIP], coupled[LONGEST_POLISHED * STRIP];
    int64_t count = (group.end - group.first) * STRIP;
    const float *levels = part->levels + group.first * STRIP;
    for (int64_t at = 0; at < count; at += STRIP)
        FOR_LANES (lane)
            centred[at + lane] = levels[at + lane] - fits->zero[lane];
    memset(sums, 0, sizeof *sums);
    multiply_couplings(part, PRODUCT_SET, coupled, group, centred, group);
    for (int64_t at = 0; at < count; at += STRIP)
        FOR_LANES (lane) {
            sums->cc[lane] += coupled[at + lane] * centred[at + lane];
            sums->c1[lane] += coupled[at + lane];
        }
    find_descent(part, group, coupled);
    for (int64_t at = 0; at < count; at += STRIP)
        FOR_LANES (lane) {
            sums->pc[lane] += coupled[at + lane] * centred[at + lane];
            sums->p1[lane] += coupled[at + lane];
        }
}

static float coupling_mass(const struct part *part, struct lines group)
{
    float sums[LONGEST_POLISHED] = {0}, mass = 0;
    for (int64_t row = group.first; row < group.end; row++)
        for (int64_t column = group.first; column < group.end; column++)
            sums[column] += part->couplings[row * LONGEST_POLISHED + column];
    for (int64_t column = group.first; column < group.end; column++)
        mass += sums[column];
    return mass;
}

/* The storable fit nearest the least-squares one. Its loss is the change that it would bring. */
static void solve_quadratic(const struct quadratic *sums, const struct fit_context *context,
                            const struct fits *fits, struct fits *restrict moved)
{
    float mass = sums->mass, per_mass = mass > 0 ? 1 / mass : 0;
    *moved = *fits;
    FOR_LANES (lane) {
        float centroid = sums->c1[lane] * per_mass;
        float move = (sums->pc[lane] - centroid * sums->p1[lane]) /
                     (sums->cc[lane] - centroid * sums->c1[lane]);
        move = float_abs(move) < 0.5F * float_abs(fits->scale[lane]) ? move : 0;
        moved->scale[lane] += move;
        moved->offset[lane] += sums->p1[lane] * per_mass - centroid * move;
        moved->centroid[lane] = centroid + fits->zero[lane];
    }
    VARIANT(fits_make_storable)(moved, context, 0, 0);
    FOR_LANES (lane) {
        float move = moved->scale[lane] - fits->scale[lane];
        float shift = moved->offset[lane] - fits->offset[lane] -
                      (moved->zero[lane] - fits->zero[lane]) * moved->scale[lane];
        moved->loss[lane] =
            move * (move * sums->cc[lane] + 2 * (shift * sums->c1[lane] - sums->pc[lane])) +
            shift * (shift * mass - 2 * sums->p1[lane]);
    }
}

/* Moves the scale, and a real zero, with the levels held. */
static void refit_group(struct part *part, struct lines group, const struct fit_context *context,
                        struct fits *fits)
{
    struct quadratic sums;
    struct fits before = *fits, moved;
    find_quadratic(part, group, fits, &sums);
    sums.mass = grid_has_real_zero(context->grid) ? coupling_mass(part, group) : 0;
    solve_quadratic(&sums, context, fits, &moved);
    memset(fits->loss, 0, sizeof fits->loss);
    VARIANT(fits_keep_better)(fits, &moved);
    for (int64_t at = group.first * STRIP; at < group.end * STRIP; at += STRIP) {
        _Alignas(64) float old[STRIP], new[STRIP];
        VARIANT(decode_line)(context, &before, part->levels + at, old);
        VARIANT(decode_line)(context, fits, part->levels + at, new);
        FOR_LANES (lane)
            part->changes[at + lane] += new[lane] - old[lane];
    }
}

/* Sends each weight in turn to the level nearest Q_l + P_l / A_ll. */
static void descend_group(struct part *part, struct lines group, const struct fit_context *context,
                          const struct fits *fits)
{
    _Alignas(64) float inverses[STRIP], descent[STRIP_STEP * STRIP];
    _Alignas(64) float old[STRIP], targets[STRIP], change[STRIP];
    VARIANT(fits_invert)(fits, inverses);
    for (int64_t stop = group.end; stop > group.first; stop -= STRIP_STEP) {
        int64_t start = max64(stop - STRIP_STEP, group.first);
        find_descent(part, (struct lines){start, stop}, descent);
        for (int64_t line = stop - 1; line >= start; line--) {
            const float *row = part->couplings + line * LONGEST_POLISHED;
            float *levels = part->levels + line * STRIP, inverse = 1 / row[line];
            VARIANT(decode_line)(context, fits, levels, old);
            FOR_LANES (lane)
                targets[lane] = old[lane] + descent[(line - start) * STRIP + lane] * inverse;
            VARIANT(round_line)(context, fits, inverses, targets, levels, change);
            FOR_LANES (lane) {
                change[lane] -= old[lane];
                part->changes[line * STRIP + lane] += change[lane];
            }
            for (int64_t next = line - 1; next >= start; next--)
                line_add(descent + (next - start) * STRIP, -row[next], change);
        }
    }
}

/* The same for lines that move at once. The diagonal of A only guesses, so a move may be refused.
 */
static void descend_span(struct part *part, struct lines span, const struct grid *grid,
                         const struct fits *fits)
{
    _Alignas(64) float descent[VECTOR * STRIP], steps[VECTOR * STRIP], moved[VECTOR * STRIP];
    _Alignas(64) float inverses[STRIP], shifts[STRIP], loss[STRIP] = {0}, diagonal[VECTOR];
    float *levels = part->levels + span.first * STRIP,
          *changes = part->changes + span.first * STRIP;
    int64_t count = (span.end - span.first) * STRIP;
    VARIANT(fits_invert)(fits, inverses);
    find_descent(part, span, descent);
    for (int64_t line = span.first, at = 0; line < span.end; line++, at += STRIP) {
        float own = diagonal[line - span.first] = part->couplings[line * (LONGEST_POLISHED + 1)];
        FOR_LANES (lane)
            steps[at + lane] = levels[at + lane] + descent[at + lane] / own * inverses[lane];
    }
    FOR_LANES (lane)
        shifts[lane] = levels[lane] - round_within(levels[lane], -1, 1);
    const float *fixed_shifts = grid_shifts_groups(grid) ? shifts : NULL;
    if (part->scanner)
        VARIANT(nearest_levels)(part->scanner, steps, diagonal, fixed_shifts, moved);
    else
        VARIANT(iqk_nearest)(grid, steps, diagonal, span.end - span.first, moved);
    for (int64_t at = 0; at < count; at += STRIP)
        FOR_LANES (lane)
            changes[at + lane] = (moved[at + lane] - levels[at + lane]) * fits->scale[lane];
    multiply_couplings(part, PRODUCT_SET, steps, span, changes, span);
    for (int64_t at = 0; at < count; at += STRIP)
        FOR_LANES (lane)
            loss[lane] += changes[at + lane] * (steps[at + lane] - 2 * descent[at + lane]);
    for (int64_t at = 0; at < count; at += VECTOR_LANES) {
        vector_bits gains = LANES_AT(loss, at % STRIP) < 0;
        LANES_AT(levels, at) = vector_select(gains, LANES_AT(moved, at), LANES_AT(levels, at));
        LANES_AT(changes, at) = vector_select(gains, LANES_AT(changes, at), (vector){0});
    }
}

static void polish_groups(struct part *part, const struct quantize_op *op, int64_t first_line)
{
    bool whole = grid_group_size(&op->grid, op->weights.columns) <= LONGEST_POLISHED;
    bool refits = polish_refits(&op->grid, op->weights.columns);
    for (int64_t end = part->size; end > 0;) {
        int64_t index = group_of_line(op, first_line + end - 1);
        struct lines group = {whole ? group_before(op, first_line + end).first - first_line : 0,
                              end};
        struct fit_context context;
        struct fits fits;
        VARIANT(context_load)(&context, op, index);
        VARIANT(fits_load)(&fits, op, index);
        int span = part->scanner ? codebook_span(&part->scanner->book) : grid_tied_span(&op->grid);
        if (!part->scanner && !grid_is_iqk(&op->grid))
            descend_group(part, group, &context, &fits);
        else
            for (; end > group.first; end -= span)
                descend_span(part, (struct lines){end - span, end}, &op->grid, &fits);
        if (refits)
            refit_group(part, group, &context, &fits);
        VARIANT(fits_store)(&fits, op, index);
        end = group.first;
    }
}

/* ---- A whole strip ---- */

/* P = U'Y for the part's lines. `corner` is U[lines][lines], zeros included. */
static void load_descent(struct part *part, const struct strip_state *state, struct lines lines,
                         const float *corner)
{
    VARIANT(multiply_transpose)
    (state->op->factored, PRODUCT_SET, part->descent, lines, state->residuals,
     (struct lines){0, lines.first});
    VARIANT(strip_multiply)
    (&(struct strip_product){PRODUCT_ADD, part->descent, STRIP, corner, 1, part->size,
                             state->residuals + lines.first * STRIP, part->size, part->size});
}

/* Y -= U D */
static void update_residuals(const struct part *part, const struct strip_state *state,
                             struct lines lines, const float *corner)
{
    VARIANT(multiply_factor)
    (state->op->factored, PRODUCT_SUBTRACT, state->residuals, (struct lines){0, lines.first},
     part->changes, lines);
    VARIANT(strip_multiply)
    (&(struct strip_product){PRODUCT_SUBTRACT, state->residuals + lines.first * STRIP, STRIP,
                             corner, part->size, 1, part->changes, part->size, part->size});
}

void VARIANT(polish_strip)(const struct strip_state *state)
{
    struct part part;
    struct scanner scanner;
    float corner[LONGEST_POLISHED * LONGEST_POLISHED];
    part.scanner = grid_has_codebook(&state->op->grid) ? &scanner : NULL;
    if (part.scanner)
        VARIANT(scanner_open)(&scanner, state->op->grid.kind);
    for (int64_t end = state->op->weights.columns; end > 0;) {
        struct lines lines = part_before(state->op, end);
        part.size = end - lines.first;
        part.couplings = state->sweep->couplings + lines.first * LONGEST_POLISHED;
        part.levels = state->levels + lines.first * STRIP;
        memset(part.changes, 0, (size_t)part.size * STRIP * sizeof *part.changes);
        copy_factor(corner, part.size, state->op->factored, lines, lines);
        load_descent(&part, state, lines, corner);
        polish_groups(&part, state->op, lines.first);
        update_residuals(&part, state, lines, corner);
        end = lines.first;
    }
}
