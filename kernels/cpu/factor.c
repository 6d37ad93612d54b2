/* A right-looking Cholesky factorisation, J A J = U'U, in the Hessian's upper triangle. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu/strip.h"
#include "kernels/cpu/vector.h"

enum {
    PANEL = 128,       /* rows of U finished in one round */
    GATHER_TILE = 128, /* groups stay whole, so a tile of A comes from few cache lines of H */
};

struct factoring {
    const struct factor_op *op;
    int64_t width;
    int32_t *columns;     /* [width]: the Hessian's column for each line */
    float *panel;         /* a strip of PANEL lines for each STRIP columns of U */
    int64_t first, lines; /* the rows of U in the panel */
};

int64_t VARIANT(factor_workspace)(int64_t width)
{
    return round_up(width, STRIP) * (PANEL + 1) * (int64_t)sizeof(float);
}

/* A's element, without what is added to the diagonal, from the Hessians' lower triangles. */
static ALWAYS_INLINE float element_at(const struct factor_op *op, int64_t row, int64_t column)
{
    float element = op->scale * matrix_floats(op->hessian, row)[column];
    if (op->prior.data.address)
        element += op->prior_scale * matrix_floats(op->prior, row)[column];
    return element;
}

static float diagonal_element(const struct factoring *work, int64_t line)
{
    int64_t column = work->columns[line];
    return element_at(work->op, column, column) +
           ((const float *)cpu_pointer(work->op->added))[column];
}

/* Of a tile of J A J, the elements that lie in the Hessian's rows for the lines `own`. */
static void gather_rows(const struct factoring *work, struct lines own, struct lines others,
                        float *restrict tile, int64_t own_step, int64_t other_step)
{
    const struct factor_op op = *work->op;
    const int32_t *columns = work->columns;
    int32_t least = INT32_MAX;
    for (int64_t other = others.first; other < others.end; other++)
        least = columns[other] < least ? columns[other] : least;
    for (int64_t line = own.first; line < own.end; line++, tile += own_step) {
        int32_t row = columns[line];
        if (row < least)
            continue;
        int32_t next = columns[min64(line + 2, own.end - 1)];
        for (int k = 0; k < GATHER_TILE; k += 16) {
            __builtin_prefetch(matrix_floats(op.hessian, next) + least + k);
            if (op.prior.data.address)
                __builtin_prefetch(matrix_floats(op.prior, next) + least + k);
        }
        for (int64_t i = 0; i < others.end - others.first; i++)
            if (columns[others.first + i] <= row)
                tile[i * other_step] = element_at(&op, row, columns[others.first + i]);
    }
}

static void gather_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct factoring *work = context;
    enum { STEP = GATHER_TILE + 16 }; /* spreads a column over the cache's sets */
    _Alignas(64) float tile[GATHER_TILE * STEP];
    struct lines rows = {task * GATHER_TILE, min64((task + 1) * GATHER_TILE, work->width)};
    for (int64_t left = rows.first; left < work->width; left += GATHER_TILE) {
        struct lines columns = {left, min64(left + GATHER_TILE, work->width)};
        gather_rows(work, rows, columns, tile, STEP, 1);
        gather_rows(work, columns, rows, tile, 1, STEP);
        for (int64_t line = rows.first; line < rows.end; line++) {
            int64_t first = max64(left, line);
            memcpy(factor_row(work->op->hessian, line) + first,
                   tile + (line - rows.first) * STEP + first - left,
                   (size_t)(columns.end - first) * sizeof *tile);
        }
    }
    for (int64_t line = rows.first; line < rows.end; line++)
        factor_row(work->op->hessian, line)[line] = diagonal_element(work, line);
}

/* The panel's column of U, which goes on every STRIP floats. */
static float *panel_column(const struct factoring *work, int64_t column)
{
    return work->panel + column / STRIP * PANEL * STRIP + column % STRIP;
}

enum direction { INTO_STRIP, FROM_STRIP };

/* Copies between a strip and U from [top][left], leaving out what lies below U's diagonal. */
static void copy_strip(const struct factoring *work, enum direction direction, float *strip,
                       int64_t top, int64_t lines, int64_t left)
{
    for (int64_t line = 0; line < lines; line++, strip += STRIP) {
        float *row = factor_row(work->op->hessian, top + line) + left;
        int64_t first = max64(top + line - left, 0), end = min64(STRIP, work->width - left);
        if (end - first == STRIP) {
            memcpy(direction == INTO_STRIP ? strip : row, direction == INTO_STRIP ? row : strip,
                   STRIP * sizeof *row);
        } else if (direction == INTO_STRIP) {
            memset(strip, 0, STRIP * sizeof *row);
            memcpy(strip + first, row + first, (size_t)(end - first) * sizeof *row);
        } else {
            memcpy(row + first, strip + first, (size_t)(end - first) * sizeof *row);
        }
    }
}

/* Finishes lines `first` to `end` of a strip, given all before them. False at a bad pivot. */
static bool solve_step(const struct factoring *work, float *strip, int64_t left, int64_t first,
                       int64_t end)
{
    const float *factors = panel_column(work, work->first + first);
    VARIANT(strip_multiply)
    (&(struct strip_product){PRODUCT_SUBTRACT, strip + first * STRIP, STRIP, factors, 1, STRIP,
                             strip, end - first, first});
    for (int64_t line = first; line < end; line++) {
        const float *own = factors + line * STRIP - first; /* by line: this row of U */
        float pivot = own[line];
        if (work->first + line >= left) { /* the diagonal runs through this very strip */
            float least = LEAST_PIVOT * diagonal_element(work, work->first + line);
            if (!(pivot > least && pivot > 0 && isfinite(pivot)))
                return false;
            pivot = sqrtf(pivot);
        }
        float inverse = 1 / pivot;
#pragma GCC unroll 1
        for (int lane = 0; lane < STRIP; lane++)
            strip[line * STRIP + lane] *= inverse;
        for (int64_t later = line + 1; later < end; later++)
            line_add(strip + later * STRIP, -own[later], strip + line * STRIP);
    }
    return true;
}

/* Finishes the panel's rows in the columns from `left`. It reads the strips on the diagonal. */
static bool solve_strip(const struct factoring *work, int64_t left)
{
    float *strip = panel_column(work, left);
    int64_t lines = min64(work->lines, left + STRIP - work->first);
    copy_strip(work, INTO_STRIP, strip, work->first, lines, left);
    for (int64_t line = 0; line < lines; line += STRIP_STEP)
        if (!solve_step(work, strip, left, line, min64(line + STRIP_STEP, lines)))
            return false;
    copy_strip(work, FROM_STRIP, strip, work->first, lines, left);
    return true;
}

static void solve_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct factoring *work = context;
    solve_strip(work, work->first + PANEL + task * STRIP);
}

/* Takes the panel's share out of STRIP of the rows below it. */
static void update_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct factoring *work = context;
    int64_t top = work->first + PANEL + task * STRIP, rows = min64(STRIP, work->width - top);
    _Alignas(64) float edge[STRIP * STRIP];
    for (int64_t left = top; left < work->width; left += STRIP) {
        bool whole = left > top && left + STRIP <= work->width;
        struct strip_product product = {
            .mode = PRODUCT_SUBTRACT,
            .out = whole ? factor_row(work->op->hessian, top) + left : edge,
            .out_stride = whole ? work->op->hessian.stride : STRIP,
            .factors = panel_column(work, top),
            .row_step = 1,
            .depth_step = STRIP,
            .strip = panel_column(work, left),
            .rows = rows,
            .depth = PANEL,
        };
        if (!whole)
            copy_strip(work, INTO_STRIP, edge, top, rows, left);
        VARIANT(strip_multiply)(&product);
        if (!whole)
            copy_strip(work, FROM_STRIP, edge, top, rows, left);
    }
}

static bool factor_panels(struct pool *pool, struct factoring *work)
{
    for (work->first = 0; work->first < work->width; work->first += PANEL) {
        work->lines = min64(PANEL, work->width - work->first);
        int64_t end = work->first + work->lines;
        for (int64_t left = work->first; left < end; left += STRIP)
            if (!solve_strip(work, left))
                return false;
        int64_t strips = divide_up(work->width - end, STRIP);
        pool_run(pool, strips, solve_task, work);
        pool_run(pool, strips, update_task, work);
    }
    return true;
}

void VARIANT(cpu_factor)(struct device *device, const struct factor_op *op)
{
    assert(op->hessian.stride >= op->hessian.columns + FACTOR_SHIFT);
    assert(!op->prior.data.address || op->prior.columns == op->hessian.columns);
    struct cpu *cpu = (struct cpu *)device;
    int64_t width = op->hessian.columns;
    float *panel = cpu_workspace(cpu, VARIANT(factor_workspace)(width), "factor");
    if (!panel)
        return;
    struct factoring work = {.op = op, .width = width, .panel = panel};
    work.columns = (int32_t *)(panel + round_up(width, STRIP) * PANEL);
    const int32_t *order = cpu_pointer(op->order);
    for (int64_t line = 0; line < width; line++)
        work.columns[line] = order[width - 1 - line];
    pool_run(cpu->pool, divide_up(width, GATHER_TILE), gather_task, &work);
    *(int32_t *)cpu_pointer(op->failed) = !factor_panels(cpu->pool, &work);
}
