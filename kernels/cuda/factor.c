/*
 * A right-looking Cholesky factorisation, J A J = U'U, in the Hessian's upper triangle. cuSOLVER
 * factors each corner in a copy, and cuBLAS does the rest. So cuSOLVER never sees the triangle that
 * holds the Hessian, and its workspace does not grow with the width. Experts' matrices
 * are factored side by side in a stack, left-looking, since there is no batched rank-k update.
 */
#include "kernels/cuda/stack.h"

/*
 * cuSOLVER works in cuBLAS's workspace: both are on one stream, and neither keeps anything there.
 */
static void factor_corner(struct card *card, struct matrix corner, struct buffer info)
{
    int words = 0, size = (int)corner.columns, stride = (int)corner.stride;
    float *elements = card_pointer(corner.data);
    if (CALL(card, cusolverDnSpotrf_bufferSize, card->solver, CUBLAS_FILL_MODE_LOWER, size,
             elements, stride, &words) &&
        (size_t)words > LIBRARY_BYTES / sizeof(float))
        error_set(&card->failure, QUENCH_FAILED,
                  "this cuSOLVER needs %lld MiB to factor %d columns, and %d MiB were planned: use "
                  "another version of it, or --device cpu",
                  (long long)divide_up(words * (int64_t)sizeof(float), MIB), size,
                  LIBRARY_BYTES >> 20);
    CALL(card, cusolverDnSpotrf, card->solver, CUBLAS_FILL_MODE_LOWER, size, elements, stride,
         card_pointer((struct buffer){card->library_workspace}), words, card_pointer(info));
}

/* Finishes the panel's rows of U beyond the corner, and takes their share out of the rows below. */
static void update_rest(struct card *card, struct matrix factor, struct lines panel,
                        struct matrix corner)
{
    const float one = 1, minus_one = -1;
    struct lines rest = {panel.end, factor.columns};
    int count = (int)(rest.end - rest.first), stride = (int)factor.stride;
    float *beside = card_pointer(line_block(factor, panel, rest).data);
    CALL(card, cublasStrsm, card->blas, CUBLAS_SIDE_RIGHT, CUBLAS_FILL_MODE_LOWER, CUBLAS_OP_T,
         CUBLAS_DIAG_NON_UNIT, count, (int)corner.columns, &one, card_pointer(corner.data),
         (int)corner.stride, beside, stride);
    CALL(card, cublasSsyrk, card->blas, CUBLAS_FILL_MODE_LOWER, CUBLAS_OP_N, count,
         (int)corner.columns, &minus_one, beside, stride, &one,
         card_pointer(line_block(factor, rest, rest).data), stride);
}

static void factor_alone(struct card *card, const struct factor_op *op)
{
    int64_t width = op->hessian.columns;
    struct arena arena = card_workspace(card);
    struct factor_buffers buffers = factor_buffers(&arena, width);
    struct matrix factor = factor_of(op->hessian);
    if (!card_workspace_fits(card, &arena))
        return;
    card_clear(card, op->failed, sizeof(int32_t));
    card_clear(card, buffers.info,
               sizeof(int32_t)); /* CUDA 12.0's cuSOLVER may set only failures */
    launch_arrange(card, by_pieces(op->hessian),
                   &(struct arrange_launch){*op, factor, buffers.diagonal});
    for (int64_t first = 0; first < width; first += CORNER_LINES) {
        struct lines panel = {first, min64(first + CORNER_LINES, width)},
                     all = {0, panel.end - first};
        struct matrix corner = line_block(buffers.corner, all, all);
        launch_excerpt(card, by_pieces(corner),
                       &(struct excerpt_launch){corner, factor, first, first});
        factor_corner(card, corner, buffers.info);
        struct corner_launch back = {line_block(factor, panel, panel), corner,
                                     buffer_at(buffers.diagonal, first * (int64_t)sizeof(float)),
                                     buffers.info, op->failed};
        launch_corner(card, by_pieces(corner), &back);
        if (panel.end < width)
            update_rest(card, factor, panel, corner);
    }
}

/* Takes the share of the rows above out of the panel's, and finishes them. */
static void factor_panels(struct card *card, const struct factor_stack *buffers, struct lines panel)
{
    const float one = 1;
    const struct stack *stack = &buffers->stack;
    struct matrix factor = buffers->factor;
    struct lines above = {0, panel.first}, onward = {panel.first, factor.columns};
    struct lines rest = {panel.end, factor.columns};
    int size = (int)(panel.end - panel.first), stride = (int)factor.stride;
    struct buffer info = buffer_at(buffers->info, panel.first / CORNER_LINES *
                                                      (int64_t)sizeof(int32_t[MOST_BATCHED]));
    STACK_MULTIPLY(card, stack, PRODUCT_ATB, line_block(factor, panel, onward),
                   line_block(factor, above, panel), line_block(factor, above, onward), .scale = -1,
                   .accumulate = true);
    void *corners = stack_addresses(card, stack, 0, line_block(factor, panel, panel));
    CALL(card, cusolverDnSpotrfBatched, card->solver, CUBLAS_FILL_MODE_LOWER, size, corners, stride,
         card_pointer(info), stack->height);
    if (rest.first == rest.end)
        return;
    void *beside = stack_addresses(card, stack, 1, line_block(factor, panel, rest));
    CALL(card, cublasStrsmBatched, card->blas, CUBLAS_SIDE_RIGHT, CUBLAS_FILL_MODE_LOWER,
         CUBLAS_OP_T, CUBLAS_DIAG_NON_UNIT, (int)(rest.end - rest.first), size, &one, corners,
         stride, beside, stride, stack->height);
}

/* The places that are left over hold zeros, whose failure concerns nobody. */
static void factor_stacked(struct card *card, const struct factor_stack *buffers,
                           const struct factor_op *ops, int count)
{
    const struct stack *stack = &buffers->stack;
    int64_t width = buffers->factor.columns, word = sizeof(int32_t);
    card_clear(card, buffers->info, divide_up(width, CORNER_LINES) * MOST_BATCHED * word);
    card_clear(card, buffers->factor.data, stack->height * stack->step_bytes);
    for (int i = 0; i < count; i++) {
        card_clear(card, ops[i].failed, word);
        launch_arrange(
            card, by_pieces(buffers->factor),
            &(struct arrange_launch){ops[i], stack_at(stack, buffers->factor, i),
                                     buffer_at(buffers->diagonal, i * stack->step_bytes)});
    }
    for (int64_t first = 0; first < width; first += CORNER_LINES)
        factor_panels(card, buffers, (struct lines){first, min64(first + CORNER_LINES, width)});
    for (int i = 0; i < count; i++) {
        struct corner_launch back = {factor_of(ops[i].hessian), stack_at(stack, buffers->factor, i),
                                     buffer_at(buffers->diagonal, i * stack->step_bytes),
                                     buffer_at(buffers->info, i * word), ops[i].failed};
        launch_corner(card, by_pieces(buffers->factor), &back);
    }
}

/* Factors the first, and those that can go with it. Returns how many that is. */
static int factor_some(struct card *card, const struct factor_op *ops, int count)
{
    int64_t width = ops->hessian.columns;
    struct arena arena = card_workspace(card);
    struct factor_stack buffers =
        ops->of_expert ? factor_stack(&arena, width) : (struct factor_stack){0};
    int taken = 1;
    while (taken < count && taken < buffers.stack.height && ops[taken].of_expert &&
           ops[taken].hessian.columns == width)
        taken++;
    if (!buffers.stack.height)
        factor_alone(card, ops);
    else if (card_workspace_fits(card, &arena))
        factor_stacked(card, &buffers, ops, taken);
    return taken;
}

void cuda_factor_batch(struct card *card, const struct factor_op *ops, int count)
{
    for (int done = 0; done < count;)
        done += factor_some(card, ops + done, count - done);
}

void cuda_factor(struct card *card, const struct factor_op *op)
{
    cuda_factor_batch(card, op, 1);
}
