/*
 * X'X and A'B, a round of tokens at a time. For X'X one set of panels serves as both operands.
 * An energy is the sum of the elements of H * X'X, so it needs no more than a square of X'X at
 * once.
 */
#include <assert.h>

#include "kernels/cpu/forward.h"
#include "kernels/cpu/panel.h"

enum {
    ROUND_WORDS = 512, /* the Hessian is read and written once for this many */
    ROUND_TOKENS = PAIRS_HALVES ? 2 * ROUND_WORDS : ROUND_WORDS,
    /* Words of a panel in one product. An f32 sum of 1,024 squares would be 3e-6 too low. */
    DEPTH = VECTOR_BYTES == 64 && !HAS_PAIRS ? 512 : 256,
    /* An odd number of lines more spreads panels over the cache's sets, and holds any units. */
    UNITS = ROUND_WORDS * PANEL,
    /* AMX reads a left operand row by row, so each block [DEPTH, PANEL] is also kept transposed. */
    PANEL_STEP = (HAS_AMX ? 2 : 1) * UNITS + (HAS_FIXED_POINT ? (PANEL > 16 ? PANEL : 0) : 0) + 16,
    LEFT_OFFSET = HAS_AMX ? UNITS : 0,
    PACK_TOKENS = 32,
    ROUNDED_COLUMNS = 256,
    SPREAD_ROWS = ENERGY_ROWS / 4,
    SQUARE = 128, /* the side of a task's part of the Hessian */
};

struct operand {
    struct matrix tokens;
    float *panels;
    int64_t folded_rows; /* of an energy: all the rows that lie from the tokens' first on */
};

struct round {
    struct matrix out;
    struct operand left, right;
    bool symmetric;   /* the operands are one, and only the lower triangle is made */
    double *energies; /* one for each square; `out` is then H, and is only read */
};

int64_t VARIANT(gram_workspace)(int64_t width)
{
    return divide_up(width, PANEL) * PANEL_STEP * (int64_t)sizeof(float);
}

int64_t VARIANT(cross_workspace)(int64_t both_widths)
{
    return VARIANT(gram_workspace)(both_widths + PANEL);
}

static int64_t square_count(int64_t width)
{
    int64_t side = divide_up(width, SQUARE);
    return side * (side + 1) / 2;
}

int64_t VARIANT(energy_workspace)(int64_t width)
{
    return VARIANT(gram_workspace)(width) + square_count(width) * (int64_t)sizeof(double);
}

int64_t VARIANT(products_workspace)(const struct workload *workload, int threads)
{
    int64_t energy = VARIANT(energy_workspace)(workload->hessian_width); /* more than gram's */
    int64_t cross = workload->crossed_width ? VARIANT(cross_workspace)(workload->crossed_width) : 0;
    int64_t matmul = workload->product_width ? VARIANT(matmul_workspace)(threads) : 0;
    return max64(max64(energy, cross), matmul);
}

static void pack_halves(float *to, struct matrix tokens)
{
    if (PAIRS_HALVES)
        VARIANT(pack_interleaved)(to, PANEL_STEP, tokens);
    else
        VARIANT(pack_straight)(to, PANEL_STEP, tokens);
}

/* Adds every `step`-th row from `row` on, each with a sign that looks random. */
static void fold_rows(float *restrict sums, struct matrix rows, int64_t row, int64_t step)
{
    memcpy(sums, matrix_at(rows, row, 0), (size_t)rows.columns * sizeof *sums);
    while ((row += step) < rows.rows) {
        uint64_t state = (uint64_t)row;
        float sign = random_next(&state) & 1 ? -1.0F : 1.0F;
        const float *values = matrix_at(rows, row, 0);
        for (int64_t i = 0; i < rows.columns; i++)
            sums[i] += sign * values[i];
    }
}

/* With random signs, a sum of rows has on average the sum of their energies (a count sketch). */
static void pack_folded(float *to, const struct operand *operand, int64_t top, int64_t height)
{
    struct matrix tokens = matrix_rows(operand->tokens, 0, operand->folded_rows);
    _Alignas(64) uint16_t halves[PACK_TOKENS][ROUNDED_COLUMNS];
    _Alignas(64) float sums[ROUNDED_COLUMNS];
    for (int64_t left = 0; left < tokens.columns; left += ROUNDED_COLUMNS) {
        int64_t count = min64(ROUNDED_COLUMNS, tokens.columns - left);
        for (int64_t row = 0; row < height; row++) {
            fold_rows(sums, matrix_columns(tokens, left, count), top + row, operand->tokens.rows);
            VARIANT(floats_store)(halves[row], ELEMENT_BF16, sums, count);
        }
        pack_halves(to + left / PANEL * PANEL_STEP,
                    matrix_of(halves, ELEMENT_BF16, height, count, ROUNDED_COLUMNS));
    }
}

static void pack_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct operand *operand = context;
    int64_t top = task * PACK_TOKENS, count = min64(PACK_TOKENS, operand->tokens.rows - top);
    float *to = operand->panels + depth_in_words(top, PAIRS_HALVES) * PANEL;
    if (operand->folded_rows)
        pack_folded(to, operand, top, count);
    else
        pack_halves(to, matrix_rows(operand->tokens, top, count));
}

#if HAS_FIXED_POINT
static void finish_panel_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct operand *operand = context;
    float *panel = operand->panels + task * PANEL_STEP;
    VARIANT(fix_panel)(panel, depth_in_words(operand->tokens.rows, true), panel + UNITS);
}
#elif HAS_AMX
static void finish_panel_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct operand *operand = context;
    int64_t words = depth_in_words(operand->tokens.rows, true);
    for (int64_t word = 0; word < words; word += DEPTH) {
        float *block = operand->panels + task * PANEL_STEP + word * PANEL;
        struct matrix lines =
            matrix_of(block, ELEMENT_F32, min64(DEPTH, words - word), PANEL, PANEL);
        VARIANT(transpose_floats)(block + LEFT_OFFSET, DEPTH, lines);
    }
}
#endif

static void pack(struct cpu *cpu, struct operand *operand, struct matrix in, int64_t top)
{
    operand->tokens = matrix_rows(in, top, min64(ROUND_TOKENS, in.rows - top));
    pool_run(cpu->pool, divide_up(operand->tokens.rows, PACK_TOKENS), pack_task, operand);
#if HAS_FIXED_POINT || HAS_AMX
    pool_run(cpu->pool, divide_up(in.columns, PANEL), finish_panel_task, operand);
#endif
}

/* Panels on the diagonal are made whole, which spills into the Hessian's upper triangle. */
static void add_square(const struct round *round, int64_t top, int64_t left, float *out,
                       int64_t out_stride)
{
    int64_t height = round->left.tokens.columns, width = round->right.tokens.columns;
    int64_t words = depth_in_words(round->left.tokens.rows, PAIRS_HALVES);
    struct panel_product product = {
        .out_stride = out_stride,
        .row_step = HAS_AMX ? DEPTH : 1,
        .depth_step = HAS_AMX ? 1 : PANEL,
        .scale = 1,
        .accumulate = true,
        .paired = PAIRS_HALVES,
    };
    for (int64_t word = 0; word < words; word += DEPTH) {
        product.depth = min64(DEPTH, words - word);
        for (int64_t row = top; row < min64(top + SQUARE, height); row += PANEL) {
            int64_t end = min64(left + SQUARE, round->symmetric ? row + 1 : width);
            const float *left_panel = round->left.panels + row / PANEL * PANEL_STEP;
            product.left = left_panel + LEFT_OFFSET + word * PANEL;
            product.left_units = left_panel + UNITS;
            product.rows = min64(PANEL, height - row);
            for (int64_t column = left; column < end; column += PANEL) {
                product.out = out + (row - top) * out_stride + column - left;
                const float *panel = round->right.panels + column / PANEL * PANEL_STEP;
                product.panel = panel + word * PANEL;
                product.units = panel + UNITS;
                product.columns = min64(PANEL, width - column);
                VARIANT(panel_multiply)(&product);
            }
        }
    }
}

static void add_in_place(const struct round *round, int64_t top, int64_t left)
{
    add_square(round, top, left, matrix_at(round->out, top, left), round->out.stride);
}

/* Large terms of both signs may cancel, so they are summed in double precision. */
static double square_energy(const struct round *round, int64_t top, int64_t left)
{
    _Alignas(64) float square[SQUARE][SQUARE] = {{0}};
    double sums[SQUARE] = {0}, total = 0;
    add_square(round, top, left, square[0], SQUARE);
    for (int64_t row = 0; row < min64(SQUARE, round->out.rows - top); row++) {
        const float *hessian = matrix_at(round->out, top + row, left);
        if (top == left)
            square[row][row] /= 2;
        for (int64_t i = 0; i < (top == left ? row + 1 : SQUARE); i++)
            sums[i] += (double)hessian[i] * square[row][i];
    }
    for (int i = 0; i < SQUARE; i++)
        total += sums[i];
    return 2 * total;
}

/* Tasks number the squares of the lower triangle row by row. */
static void triangle_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct round *round = context;
    int64_t row = 0, column = task;
    while (column > row)
        column -= ++row;
    if (round->energies)
        round->energies[task] += square_energy(round, row * SQUARE, column * SQUARE);
    else
        add_in_place(round, row * SQUARE, column * SQUARE);
}

static void run_triangle(struct cpu *cpu, struct round *round, struct matrix in)
{
    for (int64_t top = 0; top < in.rows; top += ROUND_TOKENS) {
        pack(cpu, &round->left, in, top);
        round->right = round->left;
        pool_run(cpu->pool, square_count(in.columns), triangle_task, round);
    }
}

void VARIANT(cpu_gram)(struct device *device, const struct gram_op *op)
{
    assert(op->in.type == ELEMENT_BF16 && op->in.columns == op->hessian.columns);
    struct cpu *cpu = (struct cpu *)device;
    struct round round = {.out = op->hessian, .symmetric = true};
    round.left.panels = cpu_workspace(cpu, VARIANT(gram_workspace)(op->in.columns), "gram");
    if (round.left.panels)
        run_triangle(cpu, &round, op->in);
}

void VARIANT(cpu_energy)(struct device *device, const struct energy_op *op)
{
    struct cpu *cpu = (struct cpu *)device;
    int64_t width = op->in.columns, squares = square_count(width);
    struct round round = {.out = op->hessian, .symmetric = true};
    round.left.panels = cpu_workspace(cpu, VARIANT(energy_workspace)(width), "energy");
    if (!round.left.panels)
        return;
    round.energies = (double *)((char *)round.left.panels + VARIANT(gram_workspace)(width));
    memset(round.energies, 0, (size_t)squares * sizeof *round.energies);
    round.left.folded_rows = op->in.rows;
    int64_t sums = op->in.rows <= ENERGY_ROWS ? op->in.rows
                   : op->spread               ? SPREAD_ROWS
                                              : ENERGY_ROWS;
    run_triangle(cpu, &round, matrix_rows(op->in, 0, sums));
    double total = 0;
    for (int64_t i = 0; i < squares; i++)
        total += round.energies[i];
    for (int64_t row = 0; row < op->in.rows; row++)
        ((float *)cpu_pointer(op->out))[row] = (float)(total / (double)op->in.rows);
}

static void rectangle_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct round *round = context;
    int64_t across = divide_up(round->out.columns, SQUARE);
    add_in_place(round, task / across * SQUARE, task % across * SQUARE);
}

void VARIANT(cpu_cross)(struct device *device, const struct cross_op *op)
{
    assert(op->a.rows == op->b.rows && op->a.columns == op->out.rows &&
           op->b.columns == op->out.columns);
    struct cpu *cpu = (struct cpu *)device;
    struct round round = {.out = op->out};
    int64_t height = op->a.columns, width = op->b.columns;
    round.left.panels = cpu_workspace(cpu, VARIANT(cross_workspace)(height + width), "cross");
    for (int64_t top = 0; round.left.panels && top < op->a.rows; top += ROUND_TOKENS) {
        round.right.panels = round.left.panels + divide_up(height, PANEL) * PANEL_STEP;
        pack(cpu, &round.left, op->a, top);
        pack(cpu, &round.right, op->b, top);
        pool_run(cpu->pool, divide_up(height, SQUARE) * divide_up(width, SQUARE), rectangle_task,
                 &round);
    }
}
