/*
 * A right-looking Cholesky factorisation, J A J = U'U, in the Hessian's upper triangle. cuSOLVER
 * factors each corner in a copy, and cuBLAS does the rest. So cuSOLVER never sees the triangle that
 * holds the Hessian, and its workspace does not grow with the width.
 */
#include "kernels/cuda/products.h"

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

void cuda_factor(struct card *card, const struct factor_op *op)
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
    launch_arrange(card, by_pieces(op->hessian), &(struct arrange_launch){*op, buffers.diagonal});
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
