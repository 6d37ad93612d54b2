/* Products and solves with the factor, on strips. */
#include "kernels/cpu/sweep.h"

enum { PANEL = 48 }; /* lines that a solve takes between two long products */

void VARIANT(multiply_factor)(struct matrix factored, enum product_mode mode, float *out,
                              struct lines rows, const float *strip, struct lines columns)
{
    struct strip_product product = {
        .mode = mode,
        .out_stride = STRIP,
        .factors = factor_row(factored, rows.first) + columns.first,
        .row_step = factored.stride,
        .depth_step = 1,
        .strip = strip,
        .rows = rows.end - rows.first,
        .depth = columns.end - columns.first,
    };
    product.out = out;
    if (product.depth > 0 || mode == PRODUCT_SET)
        VARIANT(strip_multiply)(&product);
}

void VARIANT(multiply_step)(struct matrix factored, float *out, struct lines step,
                            const float *strip)
{
    VARIANT(multiply_factor)
    (factored, PRODUCT_SET, out, step, strip + step.end * STRIP,
     (struct lines){step.end, factored.columns});
    for (int64_t line = step.first; line < step.end; line++)
        for (int64_t other = line; other < step.end; other++)
            line_add(out + (line - step.first) * STRIP, factor_row(factored, line)[other],
                     strip + other * STRIP);
}

/* A few rows of U at a time, since each lies on a page of its own. */
void VARIANT(multiply_transpose)(struct matrix factored, enum product_mode mode, float *out,
                                 struct lines rows, const float *strip, struct lines columns)
{
    int64_t first = columns.first;
    do {
        struct strip_product product = {
            .mode = mode,
            .out_stride = STRIP,
            .factors = factor_row(factored, first) + rows.first,
            .row_step = 1,
            .depth_step = factored.stride,
            .strip = strip + (first - columns.first) * STRIP,
            .rows = rows.end - rows.first,
            .depth = min64(64, columns.end - first),
        };
        product.out = out;
        VARIANT(strip_multiply)(&product);
        mode = mode == PRODUCT_SET ? PRODUCT_ADD : mode;
        first += product.depth;
    } while (first < columns.end);
}

static void divide_line(float *line, float divisor)
{
    float inverse = 1 / divisor;
    FOR_LANES (lane)
        line[lane] *= inverse;
}

static void solve_panel(struct matrix factored, float *strip, struct lines panel)
{
    for (int64_t stop = panel.end; stop > panel.first; stop -= STRIP_STEP) {
        int64_t start = max64(stop - STRIP_STEP, panel.first);
        VARIANT(multiply_factor)
        (factored, PRODUCT_SUBTRACT, strip + start * STRIP, (struct lines){start, stop},
         strip + stop * STRIP, (struct lines){stop, panel.end});
        for (int64_t line = stop - 1; line >= start; line--) {
            divide_line(strip + line * STRIP, factor_row(factored, line)[line]);
            for (int64_t next = line - 1; next >= start; next--)
                line_add(strip + next * STRIP, -factor_row(factored, next)[line],
                         strip + line * STRIP);
        }
    }
}

void VARIANT(solve_factor)(struct matrix factored, float *strip, struct lines lines)
{
    for (int64_t end = lines.end; end > lines.first; end -= PANEL) {
        struct lines panel = {max64(end - PANEL, lines.first), end};
        VARIANT(multiply_factor)
        (factored, PRODUCT_SUBTRACT, strip + panel.first * STRIP, panel, strip + end * STRIP,
         (struct lines){end, lines.end});
        solve_panel(factored, strip, panel);
    }
}

static void solve_transposed_panel(struct matrix factored, float *strip, struct lines panel)
{
    for (int64_t start = panel.first; start < panel.end; start += STRIP_STEP) {
        int64_t stop = min64(start + STRIP_STEP, panel.end);
        VARIANT(multiply_transpose)
        (factored, PRODUCT_SUBTRACT, strip + start * STRIP, (struct lines){start, stop},
         strip + panel.first * STRIP, (struct lines){panel.first, start});
        for (int64_t line = start; line < stop; line++) {
            const float *row = factor_row(factored, line);
            divide_line(strip + line * STRIP, row[line]);
            for (int64_t next = line + 1; next < stop; next++)
                line_add(strip + next * STRIP, -row[next], strip + line * STRIP);
        }
    }
}

void VARIANT(solve_transpose)(struct matrix factored, float *strip)
{
    for (int64_t first = 0; first < factored.columns; first += PANEL) {
        struct lines panel = {first, min64(first + PANEL, factored.columns)};
        solve_transposed_panel(factored, strip, panel);
        VARIANT(multiply_transpose)
        (factored, PRODUCT_SUBTRACT, strip + panel.end * STRIP,
         (struct lines){panel.end, factored.columns}, strip + first * STRIP, panel);
    }
}
