/*
 * The host's part of GPTQ's sweep and the polish. A run of lines is halved until it is one block,
 * which one launch takes for the whole batch. Between halves, a product carries the later one's
 * errors into the earlier, so most of the work is in a few large products. Those are per matrix,
 * or for experts per stack, and give the same bits in any batch.
 */
#include "kernels/cuda/sweep.h"

#include "kernels/cuda/stack.h"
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
    struct stack stack;  /* optional */
    struct matrix copy;  /* the stack's first U; without one, room for a part's columns of any U */
};

#define FOR_MATRICES(work, sweep)                                                                  \
    for (const struct sweep_state *(work) = (sweep)->launch.matrices;                              \
         (work) < (sweep)->launch.matrices + (sweep)->count; (work)++)

/* For a library's calls: a stack's first matrix stands for all. */
#define FOR_CALLS(work, sweep)                                                                     \
    for (const struct sweep_state *(work) = (sweep)->launch.matrices;                              \
         (work) < (sweep)->launch.matrices + ((sweep)->stack.height ? 1 : (sweep)->count);         \
         (work)++)

static struct matrix factor_in_calls(const struct sweep *sweep, const struct sweep_state *work)
{
    return sweep->stack.height ? sweep->copy : factor_of(work->op.factored);
}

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

/* ---- The sweep ---- */

static void carry(const struct sweep *sweep, struct lines from, struct lines to)
{
    FOR_CALLS(work, sweep)
    STACK_MULTIPLY(
        sweep->card, &sweep->stack, PRODUCT_ABT, line_columns(by_line(work, work->residuals), to),
        line_columns(work->errors, from), line_block(factor_in_calls(sweep, work), to, from),
        .scale = 1, .accumulate = true);
}

/* Solves with U[lines][lines] in those lines of the levels, or else of the residuals. */
static void solve(const struct sweep *sweep, enum triangle_use use, struct lines lines,
                  bool in_levels)
{
    FOR_CALLS(work, sweep)
    stack_solve(sweep->card, &sweep->stack, use,
                line_block(factor_in_calls(sweep, work), lines, lines),
                line_columns(by_line(work, in_levels ? work->levels : work->residuals), lines));
}

static void sweep_block(struct sweep *sweep, struct lines lines)
{
    sweep->launch.lines = lines;
    if (grid_has_codebook(&sweep->op->grid))
        launch_codebook_sweep(sweep->card, by_batch(sweep), &sweep->launch);
    else
        launch_sweep(sweep->card, by_batch(sweep), &sweep->launch);
}

/* Puts W + inverse(U[lines][lines]) residuals in the lines' spare levels, and fits to them. */
static void fit_targets(const struct sweep *sweep, struct lines lines, enum fit_mode mode)
{
    struct card *card = sweep->card;
    bool moved = sweep->op->cross_term.data.address || lines.end < sweep->width;
    FOR_MATRICES (work, sweep) {
        struct matrix from = moved ? by_line(work, work->residuals) : work->errors;
        cuda_convert(card, &(struct convert_op){line_columns(by_line(work, work->levels), lines),
                                                line_columns(from, lines), .scale = 1});
    }
    if (moved)
        solve(sweep, SOLVE_U, lines, true);
    FOR_MATRICES (work, sweep) {
        struct fit_launch launch = {work->op,         mode,        by_line(work, work->levels),
                                    work->importance, work->lines, lines};
        if (moved)
            cuda_combine(card, &(struct combine_op){.out = line_columns(launch.targets, lines),
                                                    .in = line_columns(work->errors, lines)});
        if (mode == FIT_LONG_GROUP)
            launch_fit_long(card, by_rows(work->errors), &launch);
        else
            launch_fit_span(card, by_spans(&work->op), &launch);
    }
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
    if (!grid_has_shared_scales(&sweep->op->grid))
        fit_targets(sweep, group, FIT_LONG_GROUP);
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
    if (op->cross_term.data.address)
        launch_reorder(card, by_pieces(residuals),
                       &(struct reorder_launch){residuals, op->cross_term, op->order, true});
    else
        card_clear(card, residuals.data,
                   residuals.rows * residuals.stride * (int64_t)sizeof(float));
}

/* The order scatters a super-block's groups, so its units are chosen beforehand. */
static bool fits_units_first(const struct grid *grid)
{
    return grid->scaling == SCALING_MULTIPLE && !grid_has_codebook(grid);
}

static void load_batch(const struct sweep *sweep)
{
    const struct stack *stack = &sweep->stack;
    struct lines all = {0, sweep->width};
    for (int i = 0; i < sweep->count; i++) {
        const struct sweep_state *work = &sweep->launch.matrices[i];
        if (stack->height)
            launch_excerpt(sweep->card, by_pieces(sweep->copy),
                           &(struct excerpt_launch){stack_at(stack, sweep->copy, i),
                                                    factor_of(work->op.factored), 0, 0});
        load_matrix(sweep->card, work);
    }
    if (stack->height)
        card_clear(sweep->card, stack_at(stack, sweep->copy, sweep->count).data,
                   (stack->height - sweep->count) * stack->step_bytes);
    if (sweep->op->cross_term.data.address)
        solve(sweep, SOLVE_U_TRANSPOSED, all, false);
    if (fits_units_first(&sweep->op->grid))
        fit_targets(sweep, all, FIT_PRESWEEP_UNITS);
}

/* ---- The polish ---- */

static struct matrix part_matrix(struct buffer data, int64_t rows, struct lines part)
{
    return (struct matrix){data, ELEMENT_F32, rows, part.end - part.first, LONGEST_POLISHED};
}

/* The part's columns of U down to its last line, with their zeros, until the next call. */
static struct matrix part_columns(const struct sweep *sweep, const struct sweep_state *work,
                                  struct lines part)
{
    if (sweep->stack.height)
        return line_block(sweep->copy, (struct lines){0, part.end}, part);
    struct matrix columns = part_matrix(sweep->copy.data, part.end, part);
    launch_excerpt(sweep->card, by_pieces(columns),
                   &(struct excerpt_launch){columns, factor_of(work->op.factored), 0, part.first});
    return columns;
}

/*
 * With C the part's columns of U: its block of A is C'C, P = Y C, and afterwards Y -= D C'. The
 * next part reads all of that Y, so changes cannot wait to be carried by halves.
 */
static void polish_part(struct sweep *sweep, struct lines part)
{
    struct card *card = sweep->card;
    const struct stack *stack = &sweep->stack;
    struct lines earlier = {0, part.first};
    int64_t rows = sweep->op->weights.rows;
    FOR_CALLS(work, sweep)
    {
        struct matrix columns = part_columns(sweep, work, part);
        STACK_MULTIPLY(card, stack, PRODUCT_ATB,
                       part_matrix(work->couplings, columns.columns, part), columns, columns,
                       .scale = 1);
        STACK_MULTIPLY(card, stack, PRODUCT_AB, part_matrix(work->descent, rows, part),
                       matrix_columns(by_line(work, work->residuals), 0, part.end), columns,
                       .scale = 1);
    }
    sweep->launch.lines = part;
    launch_polish(card, by_batch(sweep), &sweep->launch);
    FOR_CALLS(work, sweep)
    {
        /* Only a gain reads the part's own residuals again. */
        struct matrix factor = op_has_gain(sweep->op)
                                   ? part_columns(sweep, work, part)
                                   : line_block(factor_in_calls(sweep, work), earlier, part);
        STACK_MULTIPLY(card, stack, PRODUCT_ABT,
                       matrix_columns(by_line(work, work->residuals), 0, factor.rows),
                       part_matrix(work->changes, rows, part), factor, .scale = -1,
                       .accumulate = true);
    }
}

static void polish(struct sweep *sweep)
{
    for (int64_t end = sweep->groups; end > 0; end -= groups_in_block(sweep)) {
        struct lines run = lines_of(sweep, max64(end - groups_in_block(sweep), 0), end);
        for (; run.end > run.first; run.end -= LONGEST_POLISHED)
            polish_part(sweep,
                        (struct lines){max64(run.end - LONGEST_POLISHED, run.first), run.end});
    }
}

/* ---- A batch ---- */

static bool take_the_same_steps(const struct quantize_op *a, const struct quantize_op *b)
{
    return a->search_level == b->search_level && op_has_gain(a) == op_has_gain(b) &&
           !a->cross_term.data.address == !b->cross_term.data.address &&
           grid_has_codebook(&a->grid) == grid_has_codebook(&b->grid) &&
           grid_has_shared_scales(&a->grid) == grid_has_shared_scales(&b->grid) &&
           fits_units_first(&a->grid) == fits_units_first(&b->grid);
}

/* All else may differ, since each kernel reads its own matrix's operation. */
static bool can_batch(const struct quantize_op *a, const struct quantize_op *b)
{
    return b->factored.data.address && a->weights.rows == b->weights.rows &&
           a->weights.columns == b->weights.columns && a->grid.group == b->grid.group &&
           a->of_expert == b->of_expert && take_the_same_steps(a, b) && !has_short_group(a);
}

/* Lays out the workspace for the first, and for those that can go with it. */
static void take_batch(struct sweep *sweep, struct arena *arena, int count)
{
    const struct quantize_op *ops = sweep->op;
    int64_t rows = ops->weights.rows;
    struct sweep_stack stacked = ops->of_expert && !has_short_group(ops)
                                     ? sweep_stack(arena, rows, sweep->width)
                                     : (struct sweep_stack){0};
    int height = stacked.stack.height;
    sweep->stack = stacked.stack;
    sweep->copy = height ? stacked.factor : polish_buffer(arena, sweep->width);
    for (int i = 0; i < min64(count, height ? height : MOST_BATCHED); i++) {
        struct arena larger = *arena;
        struct sweep_state work =
            height ? stacked.places[i] : sweep_buffers(&larger, rows, sweep->width);
        if (i && (!can_batch(ops, &ops[i]) || larger.used > sweep->card->workspace_bytes))
            return;
        *arena = larger;
        work.op = ops[i];
        sweep->launch.matrices[sweep->count++] = work;
    }
}

int card_sweep(struct card *card, const struct quantize_op *ops, int count)
{
    int64_t width = ops->weights.columns;
    struct sweep sweep = {.card = card,
                          .op = ops,
                          .width = width,
                          .size = grid_group_size(&ops->grid, width),
                          .groups = grid_group_count(&ops->grid, width)};
    struct arena arena = card_workspace(card);
    take_batch(&sweep, &arena, count);
    if (ops->weights.rows == 0 || !card_workspace_fits(card, &arena))
        return sweep.count;
    sweep.short_place = has_short_group(ops) ? find_short_place(&sweep) : sweep.groups;
    load_batch(&sweep);
    sweep_groups(&sweep, 0, sweep.groups);
    if (ops->search_level == SEARCH_POLISH)
        polish(&sweep);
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
    return sweep.count;
}
