/*
 * The host's part of GPTQ's sweep and the polish. A run of lines is halved until it is one block,
 * which one launch takes for the whole batch. Between halves, a product carries the later one's
 * errors into the earlier, so most of the work is in a few large products. Those are per matrix,
 * and give the same bits in any batch.
 */
#include "kernels/cuda/sweep.h"

#include "kernels/cuda/products.h"
#include "kernels/row_gain.h"

enum {
    BLOCK_LINES = LONGEST_POLISHED, /* but a group of up to BAND is swept as one block */
    ORDER_AT_ONCE = 4096,
};

_Static_assert(sizeof(struct block_launch) <= 4096, "a kernel takes no larger parameter");

struct sweep {
    struct card *card;
    struct block_launch launch;
    int count;
    const struct quantize_op *op; /* the first, for what all have in common */
    int64_t width, size, groups;
    int64_t short_place; /* of the one short group, among the groups by line; else `groups` */
};

#define FOR_MATRICES(work, sweep)                                                                  \
    for (const struct sweep_state *(work) = (sweep)->launch.matrices;                              \
         (work) < (sweep)->launch.matrices + (sweep)->count; (work)++)

static struct matrix by_line(const struct sweep_state *work, struct buffer data)
{
    struct matrix matrix = work->errors;
    matrix.data = data;
    return matrix;
}

static struct extent by_batch(const struct sweep *sweep)
{
    return (struct extent){.warps = sweep->op->weights.rows, .depth = sweep->count};
}

/* ---- Where the groups lie ---- */

static bool has_short_group(const struct quantize_op *op)
{
    return op->weights.columns % grid_group_size(&op->grid, op->weights.columns) != 0;
}

/* Only the order on the card knows. */
static int64_t find_short_place(const struct sweep *sweep)
{
    int32_t order[ORDER_AT_ONCE];
    for (int64_t first = 0; first < sweep->width; first += ORDER_AT_ONCE) {
        int64_t count = min64(ORDER_AT_ONCE, sweep->width - first), word = sizeof *order;
        card_download(sweep->card, order, buffer_at(sweep->op->order, first * word), count * word);
        for (int64_t i = 0; i < count; i++)
            if (order[i] / sweep->size == sweep->groups - 1)
                return sweep->groups - 1 - (first + i) / sweep->size;
    }
    return sweep->groups - 1;
}

/* The lines of the groups at places `first` to `end`. */
static struct lines lines_of(const struct sweep *sweep, int64_t first, int64_t end)
{
    int64_t missing = sweep->groups * sweep->size - sweep->width;
    return (struct lines){first * sweep->size - (first > sweep->short_place ? missing : 0),
                          end * sweep->size - (end > sweep->short_place ? missing : 0)};
}

static int64_t groups_in_block(const struct sweep *sweep)
{
    return max64((grid_has_codebook(&sweep->op->grid) ? SUPER_BLOCK : BLOCK_LINES) / sweep->size,
                 1);
}

/* Where to halve a run of more than one `unit`. */
static int64_t middle_of(int64_t first, int64_t end, int64_t unit)
{
    return first + divide_up(end - first, unit) / 2 * unit;
}

/* ---- The sweep ---- */

static void carry(const struct sweep *sweep, struct lines from, struct lines to)
{
    FOR_MATRICES (work, sweep)
        MULTIPLY(sweep->card, PRODUCT_ABT, line_columns(by_line(work, work->residuals), to),
                 line_columns(work->errors, from),
                 line_block(factor_of(work->op.factored), to, from), .scale = 1,
                 .accumulate = true);
}

static void sweep_block(struct sweep *sweep, struct lines lines)
{
    sweep->launch.lines = lines;
    if (grid_has_codebook(&sweep->op->grid))
        launch_codebook_sweep(sweep->card, by_batch(sweep), &sweep->launch);
    else
        launch_sweep(sweep->card, by_batch(sweep), &sweep->launch);
}

/* Puts W + inverse(U[lines][lines]) residuals in the lines' spare levels, for a fit to them. */
static struct fit_launch find_targets(struct card *card, const struct sweep_state *work,
                                      struct lines lines, enum fit_mode mode)
{
    struct fit_launch launch = {work->op,         mode,        by_line(work, work->levels),
                                work->importance, work->lines, lines};
    struct matrix targets = line_columns(launch.targets, lines);
    struct matrix weights = line_columns(work->errors, lines);
    struct matrix residuals = line_columns(by_line(work, work->residuals), lines);
    bool moved = work->op.cross_term.data.address || lines.end < work->errors.columns;
    cuda_convert(card, &(struct convert_op){targets, moved ? residuals : weights, .scale = 1});
    if (moved) {
        card_apply_triangle(card, SOLVE_U, line_block(factor_of(work->op.factored), lines, lines),
                            targets);
        cuda_combine(card, &(struct combine_op){.out = targets, .in = weights});
    }
    return launch;
}

static void sweep_fitted(struct sweep *sweep, struct lines lines)
{
    if (lines.end - lines.first <= BLOCK_LINES) {
        sweep_block(sweep, lines);
        return;
    }
    int64_t middle = middle_of(lines.first, lines.end, BLOCK_LINES);
    struct lines low = {lines.first, middle}, high = {middle, lines.end};
    sweep_fitted(sweep, high);
    carry(sweep, high, low);
    sweep_fitted(sweep, low);
}

static void sweep_long_group(struct sweep *sweep, struct lines group)
{
    FOR_MATRICES (work, sweep) {
        if (grid_has_shared_scales(&work->op.grid))
            continue;
        struct fit_launch launch = find_targets(sweep->card, work, group, FIT_LONG_GROUP);
        launch_fit_long(sweep->card, by_rows(work->errors), &launch);
    }
    sweep_fitted(sweep, group);
}

static void sweep_groups(struct sweep *sweep, int64_t first, int64_t end)
{
    if (end - first > groups_in_block(sweep)) {
        int64_t middle = middle_of(first, end, groups_in_block(sweep));
        sweep_groups(sweep, middle, end);
        carry(sweep, lines_of(sweep, middle, end), lines_of(sweep, first, middle));
        sweep_groups(sweep, first, middle);
    } else if (sweep->size > LONGEST_TRIAL) {
        sweep_long_group(sweep, lines_of(sweep, first, end));
    } else {
        sweep_block(sweep, lines_of(sweep, first, end));
    }
}

static void load_matrix(struct card *card, const struct sweep_state *work)
{
    const struct quantize_op *op = &work->op;
    struct matrix residuals = by_line(work, work->residuals);
    launch_band(card, (struct extent){.blocks = divide_up(residuals.columns, WARP)}, work);
    launch_reorder(card, by_pieces(residuals),
                   &(struct reorder_launch){work->errors, op->weights, op->order, true});
    if (op->cross_term.data.address) {
        launch_reorder(card, by_pieces(residuals),
                       &(struct reorder_launch){residuals, op->cross_term, op->order, true});
        card_apply_triangle(card, SOLVE_U_TRANSPOSED, factor_of(op->factored), residuals);
    } else {
        card_clear(card, residuals.data,
                   residuals.rows * residuals.stride * (int64_t)sizeof(float));
    }
    /* The order scatters a super-block's groups, so its units are chosen beforehand. */
    if (op->grid.scaling == SCALING_MULTIPLE && !grid_has_codebook(&op->grid)) {
        struct fit_launch launch =
            find_targets(card, work, (struct lines){0, residuals.columns}, FIT_PRESWEEP_UNITS);
        launch_fit_span(card, by_spans(op), &launch);
    }
}

/* ---- The polish ---- */

static struct matrix part_matrix(struct buffer data, int64_t rows, struct lines part)
{
    return (struct matrix){data, ELEMENT_F32, rows, part.end - part.first, LONGEST_POLISHED};
}

/* With C the part's columns of U: its block of A is C'C, P = Y C, and afterwards Y -= D C'. */
static void polish_part(struct sweep *sweep, struct buffer buffers, struct lines part)
{
    struct card *card = sweep->card;
    struct matrix columns = part_matrix(buffers, part.end, part);
    struct lines earlier = {0, part.first};
    int64_t rows = sweep->op->weights.rows;
    FOR_MATRICES (work, sweep) {
        launch_excerpt(
            card, by_pieces(columns),
            &(struct excerpt_launch){columns, factor_of(work->op.factored), 0, part.first});
        MULTIPLY(card, PRODUCT_ATB, part_matrix(work->couplings, columns.columns, part), columns,
                 columns, .scale = 1);
        MULTIPLY(card, PRODUCT_AB, part_matrix(work->descent, rows, part),
                 matrix_columns(by_line(work, work->residuals), 0, part.end), columns, .scale = 1);
    }
    sweep->launch.lines = part;
    launch_polish(card, by_batch(sweep), &sweep->launch);
    FOR_MATRICES (work, sweep) {
        struct matrix factor = line_block(factor_of(work->op.factored), earlier, part);
        /* Only a gain reads the part's own residuals again. */
        if (op_has_gain(&work->op)) {
            launch_excerpt(
                card, by_pieces(columns),
                &(struct excerpt_launch){columns, factor_of(work->op.factored), 0, part.first});
            factor = columns;
        }
        MULTIPLY(card, PRODUCT_ABT, matrix_columns(by_line(work, work->residuals), 0, factor.rows),
                 part_matrix(work->changes, rows, part), factor, .scale = -1, .accumulate = true);
    }
}

static void polish(struct sweep *sweep, struct buffer buffers)
{
    for (int64_t end = sweep->groups; end > 0; end -= groups_in_block(sweep)) {
        struct lines run = lines_of(sweep, max64(end - groups_in_block(sweep), 0), end);
        for (; run.end > run.first; run.end -= LONGEST_POLISHED)
            polish_part(sweep, buffers,
                        (struct lines){max64(run.end - LONGEST_POLISHED, run.first), run.end});
    }
}

/* ---- A batch ---- */

/* All else may differ, since each kernel reads its own matrix's operation. */
static bool can_batch(const struct quantize_op *a, const struct quantize_op *b)
{
    return b->factored.data.address && a->weights.rows == b->weights.rows &&
           a->weights.columns == b->weights.columns && a->grid.group == b->grid.group &&
           grid_has_codebook(&a->grid) == grid_has_codebook(&b->grid) &&
           a->search_level == b->search_level && !has_short_group(a);
}

int card_sweep_count(const struct card *card, const struct quantize_op *ops, int count)
{
    struct arena arena = {0};
    int taken = 0;
    polish_buffer(&arena, ops->weights.columns);
    for (; taken < count && taken < MOST_BATCHED && can_batch(ops, &ops[taken]); taken++) {
        sweep_buffers(&arena, ops->weights.rows, ops->weights.columns);
        if (arena.used > card->workspace_bytes)
            break;
    }
    return taken > 0 ? taken : 1;
}

void card_sweep(struct card *card, const struct quantize_op *ops, int count)
{
    int64_t width = ops->weights.columns;
    struct sweep sweep = {.card = card,
                          .count = count,
                          .op = ops,
                          .width = width,
                          .size = grid_group_size(&ops->grid, width),
                          .groups = grid_group_count(&ops->grid, width)};
    struct arena arena = card_workspace(card);
    struct matrix part_buffer = polish_buffer(&arena, width);
    for (int i = 0; i < count; i++) {
        sweep.launch.matrices[i] = sweep_buffers(&arena, ops->weights.rows, width);
        sweep.launch.matrices[i].op = ops[i];
    }
    if (ops->weights.rows == 0 || !card_workspace_fits(card, &arena))
        return;
    sweep.short_place = has_short_group(ops) ? find_short_place(&sweep) : sweep.groups;
    FOR_MATRICES (work, &sweep)
        load_matrix(card, work);
    sweep_groups(&sweep, 0, sweep.groups);
    if (ops->search_level == SEARCH_POLISH)
        polish(&sweep, part_buffer.data);
    FOR_MATRICES (work, &sweep) {
        struct matrix residuals = by_line(work, work->residuals);
        if (ops->search_level != SEARCH_POLISH && work->op.losses.address)
            cuda_row_dot(card, &(struct row_dot_op){work->op.losses, residuals, residuals});
        if (op_has_gain(&work->op)) {
            launch_decode_lines(card, by_pieces(work->op.weights), work);
            card_apply_triangle(card, TIMES_U, factor_of(work->op.factored), work->errors);
            launch_gain_rows(card, by_rows(work->errors), work);
        }
        launch_encode(card, by_pieces(work->op.weights), work);
    }
}
