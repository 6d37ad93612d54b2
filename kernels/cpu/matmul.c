/*
 * A task packs a block of weights, which then stays in the second-level cache, and takes a few
 * tokens at a time across it. The order of every sum depends on K alone.
 */
#include <assert.h>

#include "kernels/cpu/forward.h"
#include "kernels/cpu/panel.h"

enum {
    /* Words of K in a block. With AMX, a tile's tokens must fit the first-level cache. */
    MOST_DEPTH = HAS_AMX              ? 256
                 : VECTOR_BYTES == 64 ? 512
                                      : 288,
    /* Rows of weights in a block. Every CPU with wide vectors has 1 MiB at the second level. */
    MOST_COLUMNS = VECTOR_BYTES == 64 || HAS_AMX ? 256 : 192,
    LEAST_COLUMNS = 64,
    MOST_TOKENS = 1024, /* in a task: their sums should stay in the last-level cache */
    LEAST_TOKENS = 64,  /* fewer would not repay the packing */
    TASKS_PER_THREAD = 4,
    SLOT_WORDS = (MOST_COLUMNS + PANEL_TILE_ROWS) * MOST_DEPTH,
};

struct multiplying {
    const struct matmul_op *op;
    bool paired;
    int64_t depth; /* elements of K in a block */
    int64_t task_tokens, task_columns, token_tasks;
    float *slots;
};

int64_t VARIANT(matmul_workspace)(int threads)
{
    return (int64_t)threads * SLOT_WORDS * (int64_t)sizeof(float);
}

static void add_bias(const struct matmul_op *op)
{
    const float *bias = cpu_pointer(op->bias);
    for (int64_t row = 0; row < op->out.rows; row++) {
        float *out = matrix_at(op->out, row, 0);
        for (int64_t i = 0; i < op->out.columns; i++)
            out[i] = (op->accumulate ? out[i] : 0) + op->scale * bias[i];
    }
}

static void pack_weights(float *panel, struct matrix weights, bool paired, float *units)
{
    VARIANT(pack_transposed)(panel, weights, paired);
#if HAS_FIXED_POINT
    if (paired)
        VARIANT(fix_panel)(panel, depth_in_words(weights.columns, true), units);
#endif
    (void)units;
}

static void pack_tokens(float *left, struct matrix tokens, bool paired, float *units)
{
#if HAS_FIXED_POINT
    if (paired) {
        VARIANT(fix_rows)(left, MOST_DEPTH, tokens, units);
        return;
    }
#endif
    (void)units;
    VARIANT(pack_rows)(left, MOST_DEPTH, tokens, paired);
}

/* Whether the rows are runs of words as they lie. */
static bool is_packed(struct matrix tokens)
{
    if (tokens.type == ELEMENT_F32)
        return true;
    return HAS_PAIRS && (tokens.columns | tokens.stride) % 2 == 0 && tokens.data.address % 4 == 0;
}

static void prefetch_row(struct matrix matrix, int64_t row)
{
    const char *start = matrix_at(matrix, row, 0);
    for (int64_t at = 0; at < matrix.columns * element_bytes(matrix.type); at += 64)
        __builtin_prefetch(start + at, 0, HAS_AMX ? 2 : 3);
}

/* `op` is cut down to one block of weights. */
static void multiply_block(const struct matmul_op *op, bool paired, float *slot)
{
    float *left = slot, *panels = slot + PANEL_TILE_ROWS * MOST_DEPTH;
    float left_units[PANEL_TILE_ROWS], units[MOST_COLUMNS];
    int64_t depth = depth_in_words(op->in.columns, paired), width = op->out.columns;
    for (int64_t column = 0; column < width; column += PANEL) {
        struct matrix weights = matrix_rows(op->weights, column, min64(PANEL, width - column));
        pack_weights(panels + column * depth, weights, paired, units + column);
    }
    bool in_place = is_packed(op->in);
    struct panel_product product = {
        .out_stride = op->out.stride,
        .left = left,
        .row_step = in_place ? depth_in_words(op->in.stride, paired) : MOST_DEPTH,
        .depth_step = 1,
        .depth = depth,
        .scale = op->scale,
        .accumulate = op->accumulate,
        .paired = paired,
        .left_units = left_units,
    };
    int64_t rows_ahead = divide_up(PANEL_TILE_ROWS, divide_up(width, PANEL));
    for (int64_t top = 0; top < op->out.rows; top += PANEL_TILE_ROWS) {
        product.rows = min64(PANEL_TILE_ROWS, op->out.rows - top);
        if (in_place)
            product.left = matrix_at(op->in, top, 0);
        else
            pack_tokens(left, matrix_rows(op->in, top, product.rows), paired, left_units);
        int64_t next = top + PANEL_TILE_ROWS, end = min64(next + PANEL_TILE_ROWS, op->out.rows);
        for (int64_t column = 0; column < width; column += PANEL) {
            for (int64_t i = 0; i < rows_ahead && next < end; i++)
                prefetch_row(op->in, next++);
            product.out = matrix_at(op->out, top, column);
            product.panel = panels + column * depth;
            product.units = units + column;
            product.columns = min64(PANEL, width - column);
            VARIANT(panel_multiply)(&product);
        }
    }
}

static void matmul_task(void *context, int64_t task, int thread)
{
    const struct multiplying *work = context;
    const struct matmul_op *op = work->op;
    int64_t top = task % work->token_tasks * work->task_tokens;
    int64_t left = task / work->token_tasks * work->task_columns;
    int64_t tokens = min64(work->task_tokens, op->out.rows - top);
    int64_t columns = min64(work->task_columns, op->out.columns - left);
    struct matmul_op part = *op;
    part.out = matrix_block(op->out, top, tokens, left, columns);
    if (op->bias.address) {
        part.bias = buffer_at(op->bias, left * (int64_t)sizeof(float));
        add_bias(&part);
        part.accumulate = true;
    }
    for (int64_t first = 0; first < op->in.columns; first += work->depth) {
        int64_t depth = min64(work->depth, op->in.columns - first);
        part.in = matrix_block(op->in, top, tokens, first, depth);
        part.weights = matrix_block(op->weights, left, columns, first, depth);
        multiply_block(&part, work->paired, work->slots + (int64_t)thread * SLOT_WORDS);
        part.accumulate = true;
    }
}

/* The size of the fewest equal parts that are at most about `most`, as a multiple of `unit`. */
static int64_t part_size(int64_t total, int64_t most, int64_t unit)
{
    return round_up(divide_up(total, divide_up(total, most)), unit);
}

/* Groups tiles into tasks as large as still keep every thread busy. Returns how many. */
static int64_t share_tiles(struct multiplying *work, int threads)
{
    struct matrix out = work->op->out;
    int64_t tokens = MOST_TOKENS, columns = out.rows < LEAST_TOKENS ? LEAST_COLUMNS : MOST_COLUMNS;
    for (;;) {
        work->task_tokens = part_size(out.rows, tokens, PANEL_TILE_ROWS);
        work->task_columns = part_size(out.columns, columns, PANEL);
        work->token_tasks = divide_up(out.rows, work->task_tokens);
        int64_t tasks = work->token_tasks * divide_up(out.columns, work->task_columns);
        if (threads == 1 || tasks >= (int64_t)TASKS_PER_THREAD * threads || tokens == LEAST_TOKENS)
            return tasks;
        if (tokens <= 4 * LEAST_TOKENS && columns > LEAST_COLUMNS)
            columns -= LEAST_COLUMNS;
        else
            tokens /= 2;
    }
}

void VARIANT(cpu_matmul)(struct device *device, const struct matmul_op *op)
{
    assert(op->out.type == ELEMENT_F32 && op->in.type == op->weights.type);
    assert(op->in.rows == op->out.rows && op->weights.rows == op->out.columns &&
           op->weights.columns == op->in.columns);
    struct cpu *cpu = (struct cpu *)device;
    int threads = pool_threads(cpu->pool);
    if (op->out.rows == 0 || op->out.columns == 0)
        return;
    struct multiplying work = {.op = op, .paired = PAIRS_HALVES && op->in.type == ELEMENT_BF16};
    work.depth = part_size(op->in.columns, work.paired ? 2 * MOST_DEPTH : MOST_DEPTH, 32);
    work.slots = cpu_workspace(cpu, VARIANT(matmul_workspace)(threads), "matmul");
    if (work.slots)
        pool_run(cpu->pool, share_tiles(&work, threads), matmul_task, &work);
}
