/*
 * GPTQ's column sweep, with the Cholesky factor of A itself, so that no inverse is formed (as in
 * LDLQ). It runs from the last line to the first (see factor_row), a group G at a time. The loss is
 * |U (W - Q) + Z|^2, where U'Z is the cross term, so V itself is never needed. With S = Z + what
 * the finished lines carry into G, the group would go to T = W + inverse(U_GG) S if it were not
 * rounded, and its grid is fitted to that. Line l is then rounded from W_l + (S_l + the sum over
 * G's c > l of U_lc (W_c - Q_c)) / U_ll.
 */
#include "kernels/cpu/sweep.h"

#include <assert.h>

#include "kernels/cpu/iqk.h"
#include "kernels/cpu/search.h"
#include "kernels/row_gain.h"

enum {
    PANEL = 48,               /* lines between two long products */
    LEAST_ROUGH_WIDTH = 2048, /* in a narrower matrix, too few sums are long for bf16 to pay */
};

static int64_t slot_bytes(int64_t width)
{
    return 3 * width * STRIP * (int64_t)sizeof(float);
}

static int64_t words_bytes(int64_t count)
{
    return round_up(count * (int64_t)sizeof(float), 64);
}

/* Products in bf16 outrun the memory. Bundles are made only while each thread gets several. */
static int bundled_strips(int64_t rows, int64_t width, int threads)
{
    bool pays = HAS_PAIRS && width >= LEAST_ROUGH_WIDTH &&
                rows >= 4 * MOST_BUNDLED * STRIP * (int64_t)threads;
    return pays ? MOST_BUNDLED : 1;
}

int64_t VARIANT(sweep_workspace)(int64_t rows, int64_t width, int threads)
{
    return 2 * words_bytes(width) + words_bytes(width * LONGEST_POLISHED) +
           strip_slots(rows, threads) * bundled_strips(rows, width, threads) * slot_bytes(width);
}

/* ---- Inside a group ---- */

/* One pass over a group. A trial leaves nothing but the fits' loss; its errors go to the levels. */
struct pass {
    const struct strip_state *state;
    const struct fit_context *context;
    struct fits *fits;
    bool trial;
    float *errors;
    _Alignas(64) float inverses[STRIP];
};

static void sweep_line(const struct pass *pass, int64_t line, const float *sums)
{
    const struct strip_state *state = pass->state;
    _Alignas(64) float targets[STRIP], levels[STRIP], values[STRIP], weights[STRIP];
    float pivot = factor_row(state->op->factored, line)[line], inverse = 1 / pivot;
    float *errors = pass->errors + line * STRIP, *loss = pass->fits->loss;
    memcpy(weights, state->errors + line * STRIP, sizeof weights);
    FOR_LANES (lane)
        targets[lane] = weights[lane] + sums[lane] * inverse;
    VARIANT(round_line)(pass->context, pass->fits, pass->inverses, targets, levels, values);
    FOR_LANES (lane) {
        errors[lane] = weights[lane] - values[lane];
        targets[lane] = (targets[lane] - values[lane]) * pivot;
    }
    if (pass->trial) {
        FOR_LANES (lane)
            loss[lane] += targets[lane] * targets[lane];
    } else {
        memcpy(state->residuals + line * STRIP, targets, sizeof targets);
        memcpy(state->levels + line * STRIP, levels, sizeof levels);
    }
}

static void sweep_panel(const struct pass *pass, struct lines panel, float *sums)
{
    struct matrix factored = pass->state->op->factored;
    for (int64_t stop = panel.end; stop > panel.first; stop -= STRIP_STEP) {
        int64_t start = max64(stop - STRIP_STEP, panel.first);
        VARIANT(multiply_factor)
        (factored, PRODUCT_ADD, sums + (start - panel.first) * STRIP, (struct lines){start, stop},
         pass->errors + stop * STRIP, (struct lines){stop, panel.end});
        for (int64_t line = stop - 1; line >= start; line--) {
            sweep_line(pass, line, sums + (line - panel.first) * STRIP);
            for (int64_t next = line - 1; next >= start; next--)
                line_add(sums + (next - panel.first) * STRIP, factor_row(factored, next)[line],
                         pass->errors + line * STRIP);
        }
    }
}

static void sweep_group(const struct strip_state *state, struct lines group,
                        const struct fit_context *context, struct fits *fits, bool trial)
{
    if (grid_is_iqk(context->grid)) {
        VARIANT(iqk_sweep_group)(state, group, fits, trial);
        return;
    }
    struct pass pass = {state, context, fits, trial,
                        .errors = trial ? state->levels : state->errors};
    _Alignas(64) float sums[PANEL * STRIP];
    VARIANT(fits_invert)(fits, pass.inverses);
    memset(fits->loss, 0, sizeof fits->loss);
    for (int64_t end = group.end; end > group.first; end -= PANEL) {
        struct lines panel = {max64(end - PANEL, group.first), end};
        memcpy(sums, state->residuals + panel.first * STRIP,
               (size_t)(end - panel.first) * STRIP * sizeof *sums);
        VARIANT(multiply_factor)
        (state->op->factored, PRODUCT_ADD, sums, panel, pass.errors + end * STRIP,
         (struct lines){end, group.end});
        sweep_panel(&pass, panel, sums);
    }
}

/* ---- Fitting a group when the sweep reaches it ---- */

void VARIANT(find_targets)(const struct strip_state *state, struct lines lines)
{
    const struct quantize_op *op = state->op;
    int64_t first = lines.first * STRIP, count = (lines.end - lines.first) * STRIP;
    float *restrict targets = state->levels + first;
    memcpy(targets, state->residuals + first, (size_t)count * sizeof *targets);
    if (op->cross_term.data.address || lines.end < op->weights.columns)
        VARIANT(solve_factor)(op->factored, state->levels, lines);
    for (int64_t at = 0; at < count; at++)
        targets[at] += state->errors[first + at];
}

static void begin_search(struct search *search, const struct strip_state *state, struct lines lines)
{
    VARIANT(search_begin)
    (search, state->levels + lines.first * STRIP, state->sweep->importance + lines.first,
     lines.end - lines.first);
}

/*
 * Each finalist is the best, by the factor's diagonal, of its share of the scan, and a trial sweep
 * decides between them. For a long group that would cost whole sweeps and gain under 1%.
 */
static void choose_finalist(const struct strip_state *state, struct lines group,
                            const struct search *search, struct fits *best)
{
    struct fits finalists[FINALISTS], ideal;
    int count = search->lines > LONGEST_TRIAL ? 1 : FINALISTS;
    for (int i = 0; i < count; i++) {
        finalists[i] = *best;
        VARIANT(search_scan)(search, (struct scan){scan_steps(state->op), i, count}, &ideal);
        VARIANT(search_round)(search, &ideal, &finalists[i]);
    }
    for (int i = 0; i < count; i++) {
        if (count > 1)
            sweep_group(state, group, &search->context, &finalists[i], true);
        VARIANT(fits_keep_better)(best, &finalists[i]);
    }
}

static void finish_group(const struct strip_state *state, struct lines group)
{
    const struct quantize_op *op = state->op;
    int64_t index = group_of_line(op, group.first);
    struct search search;
    struct fits fits;
    VARIANT(context_load)(&search.context, op, index);
    if (grid_has_shared_scales(&op->grid)) {
        VARIANT(fits_load)(&fits, op, index);
    } else {
        VARIANT(find_targets)(state, group);
        begin_search(&search, state, group);
        VARIANT(search_minmax)(&search, &fits);
        if (op_searches(op))
            choose_finalist(state, group, &search, &fits);
        VARIANT(fits_store)(&fits, op, index);
    }
    sweep_group(state, group, &search.context, &fits, false);
}

/* The order scatters a super-block's groups, so its units are chosen beforehand, for V. */
static void choose_units(const struct strip_state *state)
{
    const struct quantize_op *op = state->op;
    int64_t width = op->weights.columns, size = op->grid.group;
    VARIANT(find_targets)(state, (struct lines){0, width});
    struct super_block block;
    block.count = SUPER_BLOCK / size;
    for (block.first_group = 0; block.first_group < width / size;
         block.first_group += block.count) {
        for (int64_t i = 0; i < block.count; i++) {
            int64_t first = state->sweep->lines[(block.first_group + i) * size] / size * size;
            begin_search(&block.groups[i], state, (struct lines){first, first + size});
        }
        VARIANT(choose_presweep_units)(&block, op);
    }
}

/* ---- A whole strip ---- */

/*
 * Operands in bf16 add about 2^-18 of the sum of A_cc E_c^2 to a loss of at least damp times the
 * sum of E_c^2, where A's mean diagonal is 1: under 0.1% at the default damping.
 */
void VARIANT(carry_finished)(const struct strip_state *states, int count, struct lines lines)
{
    struct matrix factored = states->op->factored;
    struct strip_product products[MOST_BUNDLED] = {0};
    for (int i = 0; i < count; i++)
        products[i] = (struct strip_product){PRODUCT_ADD,
                                             states[i].residuals + lines.first * STRIP,
                                             STRIP,
                                             factor_row(factored, lines.first) + lines.end,
                                             factored.stride,
                                             1,
                                             states[i].errors + lines.end * STRIP,
                                             lines.end - lines.first,
                                             factored.columns - lines.end};
    if (factored.columns >= LEAST_ROUGH_WIDTH)
        VARIANT(strip_multiply_roughly)(products, count);
    else
        for (int i = 0; i < count; i++)
            VARIANT(strip_multiply)(&products[i]);
}

static void finish_groups(const struct strip_state *state, struct lines run)
{
    for (int64_t end = run.end; end > run.first;) {
        struct lines group = group_before(state->op, end);
        VARIANT(multiply_factor)
        (state->op->factored, PRODUCT_ADD, state->residuals + group.first * STRIP, group,
         state->errors + end * STRIP, (struct lines){end, run.end});
        finish_group(state, group);
        end = group.first;
    }
}

/* Short groups share one long product, as far as they fill a panel. */
static void sweep_strips(const struct strip_state *states, int count)
{
    const struct quantize_op *op = states->op;
    for (int i = 0; op->grid.scaling == SCALING_MULTIPLE && i < count; i++)
        choose_units(&states[i]);
    for (int64_t end = op->weights.columns; end > 0;) {
        struct lines run = group_before(op, end);
        while (run.first > 0 && end - group_before(op, run.first).first <= PANEL)
            run.first = group_before(op, run.first).first;
        VARIANT(carry_finished)(states, count, run);
        for (int i = 0; i < count; i++)
            finish_groups(&states[i], run);
        end = run.first;
    }
}

static void store_losses(const struct strip_state *state)
{
    double sums[STRIP] = {0};
    for (int64_t line = 0; line < state->op->weights.columns; line++) {
        const float *residuals = state->residuals + line * STRIP;
        FOR_LANES (lane)
            sums[lane] += (double)residuals[lane] * residuals[lane];
    }
    for (int lane = 0; lane < state->op->weights.rows; lane++)
        ((float *)cpu_pointer(state->op->losses))[lane] = (float)sums[lane];
}

/* Puts Q in the errors. */
static void decode_strip(const struct strip_state *state)
{
    const struct quantize_op *op = state->op;
    for (int64_t end = op->weights.columns; end > 0;) {
        struct lines group = group_before(op, end);
        struct fit_context context;
        struct fits fits;
        VARIANT(context_load)(&context, op, group_of_line(op, group.first));
        VARIANT(fits_load)(&fits, op, group_of_line(op, group.first));
        for (int64_t at = group.first * STRIP; at < end * STRIP; at += STRIP)
            VARIANT(decode_line)(&context, &fits, state->levels + at, state->errors + at);
        end = group.first;
    }
}

static ALWAYS_INLINE void encode_line(enum grid_kind kind, float *line)
{
    FOR_LANES (lane)
        line[lane] = (float)grid_code(kind, line[lane]);
}

/* Replaces the levels by their codes. */
static void encode_strip(const struct strip_state *state)
{
    const struct grid grid = state->op->grid;
    for (int64_t i = 0; i < state->op->weights.columns; i++) {
        float *line = state->levels + i * STRIP;
        if (grid_has_codebook(&grid))
            FOR_LANES (lane)
                line[lane] = (float)codebook_code(grid.kind, line[lane]);
        else if (grid_is_iqk(&grid))
            FOR_LANES (lane)
                line[lane] = (float)iqk_code(&grid, line[lane]);
        else
            WITH_KIND(grid.kind, encode_line, line);
    }
}

static void store_strip(const struct strip_state *state)
{
    struct matrix weights = state->op->weights;
    _Alignas(64) float values[STRIP][STRIP_BLOCK], coded[STRIP][STRIP_BLOCK];
    decode_strip(state);
    encode_strip(state);
    for (int64_t first = 0; first < weights.columns; first += STRIP_BLOCK) {
        int64_t count = min64(STRIP_BLOCK, weights.columns - first);
        VARIANT(strip_unload)(values, state->errors, state->sweep->lines + first, count);
        VARIANT(strip_unload)(coded, state->levels, state->sweep->lines + first, count);
        for (int lane = 0; lane < weights.rows; lane++) {
            float *restrict errors = matrix_floats(weights, lane) + first;
            uint8_t *restrict codes =
                (uint8_t *)cpu_pointer(state->op->codes) + lane * weights.columns + first;
            for (int64_t i = 0; i < count; i++) {
                errors[i] -= values[lane][i];
                codes[i] = (uint8_t)(int32_t)coded[lane][i];
            }
        }
    }
}

static struct strip_state begin_strip(const struct sweep *sweep, const struct quantize_op *op,
                                      int64_t slot)
{
    int64_t width = op->weights.columns;
    float *scratch = (float *)(sweep->slots + slot * slot_bytes(width));
    struct strip_state state = {sweep, op, scratch, scratch + width * STRIP,
                                scratch + 2 * width * STRIP};
    VARIANT(strip_load)(state.errors, op->weights, sweep->lines);
    if (op->cross_term.data.address) {
        VARIANT(strip_load)(state.residuals, op->cross_term, sweep->lines);
        VARIANT(solve_transpose)(op->factored, state.residuals);
    } else {
        memset(state.residuals, 0, (size_t)width * STRIP * sizeof *scratch);
    }
    return state;
}

static void end_strip(const struct strip_state *state)
{
    if (state->op->search_level == SEARCH_POLISH)
        VARIANT(polish_strip)(state);
    else if (state->op->losses.address)
        store_losses(state);
    if (op_has_gain(state->op)) {
        decode_strip(state);
        VARIANT(gain_strip)(state);
    }
    store_strip(state);
}

static void sweep_task(void *context, int64_t task, int thread)
{
    const struct sweep *sweep = context;
    int64_t rows = sweep->op->weights.rows, first = task * sweep->bundled;
    int64_t slot = strip_slot(rows, sweep->threads, task, thread) * sweep->bundled;
    int count = (int)min64(sweep->bundled, divide_up(rows, STRIP) - first);
    assert(count >= 1 && count <= MOST_BUNDLED);
    struct quantize_op ops[MOST_BUNDLED];
    struct strip_state states[MOST_BUNDLED] = {0};
    for (int i = 0; i < count; i++) {
        ops[i] = VARIANT(strip_operation)(sweep->op, first + i);
        states[i] = begin_strip(sweep, &ops[i], slot + i);
    }
    if (grid_has_codebook(&sweep->op->grid))
        for (int i = 0; i < count; i++)
            VARIANT(codebook_sweep)(&states[i]);
    else
        sweep_strips(states, count);
    for (int i = 0; i < count; i++)
        end_strip(&states[i]);
}

void VARIANT(sweep_matrix)(struct cpu *cpu, const struct quantize_op *op)
{
    int64_t rows = op->weights.rows, width = op->weights.columns;
    struct sweep sweep = {.op = op, .threads = pool_threads(cpu->pool)};
    sweep.bundled = bundled_strips(rows, width, sweep.threads);
    int64_t bytes = VARIANT(sweep_workspace)(rows, width, sweep.threads);
    char *scratch = cpu_workspace(cpu, bytes, "quantize");
    if (!scratch)
        return;
    sweep.lines = (int32_t *)scratch;
    sweep.importance = (float *)(scratch + words_bytes(width));
    sweep.couplings = (float *)(scratch + 2 * words_bytes(width));
    sweep.slots = (char *)sweep.couplings + words_bytes(width * LONGEST_POLISHED);
    const int32_t *order = cpu_pointer(op->order);
    for (int64_t line = 0; line < width; line++) {
        float pivot = factor_row(op->factored, line)[line];
        sweep.lines[order[width - 1 - line]] = (int32_t)line;
        sweep.importance[line] = pivot * pivot;
    }
    if (op->search_level == SEARCH_POLISH)
        VARIANT(polish_prepare)(cpu, &sweep);
    pool_run(cpu->pool, divide_up(rows, STRIP * sweep.bundled), sweep_task, &sweep);
}
