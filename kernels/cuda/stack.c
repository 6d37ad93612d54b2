#include "kernels/cuda/stack.h"

void *stack_addresses(struct card *card, const struct stack *stack, int number, struct matrix first)
{
    struct buffer addresses[MOST_BATCHED];
    struct buffer table = buffer_at(stack->tables, number * (int64_t)sizeof addresses);
    for (int i = 0; i < stack->height; i++)
        addresses[i] = stack_at(stack, first, i).data;
    card_upload(card, table, addresses, stack->height * (int64_t)sizeof *addresses);
    return card_pointer(table);
}

void stack_multiply(struct card *card, const struct stack *stack, struct product product)
{
    product.count = stack->height;
    product.out_step = product.a_step = product.b_step = stack->step_bytes / (int64_t)sizeof(float);
    card_multiply(card, &product);
}

/* cuBLAS's batched solve is meant for small triangles, so products do the rest, by halves. */
static void solve_lines(struct card *card, const struct stack *stack, bool transposed,
                        struct matrix upper, struct matrix rows, struct lines lines)
{
    if (lines.end - lines.first <= CORNER_LINES) {
        const float one = 1;
        void *triangles = stack_addresses(card, stack, 0, line_block(upper, lines, lines));
        void *values = stack_addresses(card, stack, 1, line_columns(rows, lines));
        CALL(card, cublasStrsmBatched, card->blas, CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_LOWER,
             transposed ? CUBLAS_OP_N : CUBLAS_OP_T, CUBLAS_DIAG_NON_UNIT,
             (int)(lines.end - lines.first), (int)rows.rows, &one, triangles, (int)upper.stride,
             values, (int)rows.stride, stack->height);
        return;
    }
    int64_t middle = middle_of(lines.first, lines.end, CORNER_LINES);
    struct lines low = {lines.first, middle}, high = {middle, lines.end};
    struct lines sooner = transposed ? low : high, later = transposed ? high : low;
    solve_lines(card, stack, transposed, upper, rows, sooner);
    STACK_MULTIPLY(card, stack, transposed ? PRODUCT_AB : PRODUCT_ABT, line_columns(rows, later),
                   line_columns(rows, sooner), line_block(upper, low, high), .scale = -1,
                   .accumulate = true);
    solve_lines(card, stack, transposed, upper, rows, later);
}

void stack_solve(struct card *card, const struct stack *stack, enum triangle_use use,
                 struct matrix upper, struct matrix rows)
{
    if (stack->height)
        solve_lines(card, stack, use == SOLVE_U_TRANSPOSED, upper, rows,
                    (struct lines){0, rows.columns});
    else
        card_apply_triangle(card, use, upper, rows);
}
