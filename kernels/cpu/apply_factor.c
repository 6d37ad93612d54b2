/* Products with the factored matrix, U'U in the order of its lines, and with its inverse. */
#include <string.h>

#include "kernels/cpu/sweep.h"

struct applying {
    const struct apply_factor_op *op;
    int threads;
    int32_t *lines; /* [width]: each column's line */
    float *slots;
};

static int64_t lines_bytes(int64_t width)
{
    return round_up(width * (int64_t)sizeof(int32_t), 64);
}

int64_t VARIANT(apply_factor_workspace)(int64_t rows, int64_t width, int threads)
{
    return lines_bytes(width) +
           strip_slots(rows, threads) * 2 * width * STRIP * (int64_t)sizeof(float);
}

static void multiply(struct matrix factored, float *strip, float *product)
{
    int64_t width = factored.columns;
    for (int64_t first = 0; first < width; first += STRIP_STEP) {
        struct lines step = {first, min64(first + STRIP_STEP, width)};
        VARIANT(multiply_step)(factored, product + first * STRIP, step, strip);
    }
    memset(strip, 0, (size_t)width * STRIP * sizeof *strip);
    for (int64_t first = 0; first < width; first += STRIP_STEP) {
        struct lines step = {first, min64(first + STRIP_STEP, width)};
        if (step.end < width)
            VARIANT(multiply_transpose)
        (factored, PRODUCT_ADD, strip + step.end * STRIP, (struct lines){step.end, width},
         product + first * STRIP, step);
        for (int64_t line = first; line < step.end; line++)
            for (int64_t other = line; other < step.end; other++)
                line_add(strip + other * STRIP, factor_row(factored, line)[other],
                         product + line * STRIP);
    }
}

static void apply_task(void *context, int64_t task, int thread)
{
    const struct applying *work = context;
    const struct apply_factor_op *op = work->op;
    struct matrix in = strip_rows(op->in, task), out = strip_rows(op->out, task);
    int64_t width = in.columns, slot = strip_slot(op->in.rows, work->threads, task, thread);
    float *strip = work->slots + slot * 2 * width * STRIP;
    VARIANT(strip_load)(strip, in, work->lines);
    if (op->inverse) {
        VARIANT(solve_transpose)(op->factored, strip);
        VARIANT(solve_factor)(op->factored, strip, (struct lines){0, width});
    } else {
        multiply(op->factored, strip, strip + width * STRIP);
    }
    for (int64_t lane = 0; lane < out.rows; lane++)
        for (int64_t column = 0; column < width; column++)
            matrix_floats(out, lane)[column] = strip[(int64_t)work->lines[column] * STRIP + lane];
}

void VARIANT(cpu_apply_factor)(struct device *device, const struct apply_factor_op *op)
{
    struct cpu *cpu = (struct cpu *)device;
    struct applying work = {.op = op, .threads = pool_threads(cpu->pool)};
    int64_t rows = op->in.rows, width = op->in.columns;
    char *scratch = cpu_workspace(cpu, VARIANT(apply_factor_workspace)(rows, width, work.threads),
                                  "apply_factor");
    if (!scratch)
        return;
    work.lines = (int32_t *)scratch;
    work.slots = (float *)(scratch + lines_bytes(width));
    const int32_t *order = cpu_pointer(op->order);
    for (int64_t line = 0; line < width; line++)
        work.lines[order[width - 1 - line]] = (int32_t)line;
    pool_run(cpu->pool, divide_up(rows, STRIP), apply_task, &work);
}
