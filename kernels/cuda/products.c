/* The operations that cuBLAS does. */
#include "kernels/cuda/products.h"

/* Of a Hessian in one product. There is no symmetric one for bf16, so each overshoots by half. */
enum { GRAM_ROWS = 1024 };

static const float ONE = 1, ZERO = 0;

static cudaDataType data_type(struct matrix matrix)
{
    return matrix.type == ELEMENT_F32 ? CUDA_R_32F : CUDA_R_16BF;
}

static int leading(struct matrix matrix)
{
    return (int)max64(max64(matrix.stride, matrix.columns), 1);
}

void card_multiply(struct card *card, const struct product *product)
{
    struct matrix out = product->out, a = product->a, b = product->b;
    cublasOperation_t on_a = product->form == PRODUCT_ATB ? CUBLAS_OP_T : CUBLAS_OP_N;
    cublasOperation_t on_b = product->form == PRODUCT_ABT ? CUBLAS_OP_T : CUBLAS_OP_N;
    int depth = (int)(product->form == PRODUCT_ATB ? a.rows : a.columns);
    const float *kept = product->accumulate ? &ONE : &ZERO;
    if (out.rows == 0 || out.columns == 0 || (depth == 0 && product->accumulate))
        return;
    if (product->count == 0)
        CALL(card, cublasGemmEx, card->blas, on_b, on_a, (int)out.columns, (int)out.rows, depth,
             &product->scale, card_pointer(b.data), data_type(b), leading(b), card_pointer(a.data),
             data_type(a), leading(a), kept, card_pointer(out.data), data_type(out), leading(out),
             CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    else
        CALL(card, cublasGemmStridedBatchedEx, card->blas, on_b, on_a, (int)out.columns,
             (int)out.rows, depth, &product->scale, card_pointer(b.data), data_type(b), leading(b),
             product->b_step, card_pointer(a.data), data_type(a), leading(a), product->a_step, kept,
             card_pointer(out.data), data_type(out), leading(out), product->out_step,
             (int)product->count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

void card_apply_triangle(struct card *card, enum triangle_use use, struct matrix upper,
                         struct matrix rows)
{
    cublasOperation_t on_lower = use == TIMES_U || use == SOLVE_U ? CUBLAS_OP_T : CUBLAS_OP_N;
    const float *triangle = card_pointer(upper.data);
    float *values = card_pointer(rows.data);
    if (use == SOLVE_U || use == SOLVE_U_TRANSPOSED)
        CALL(card, cublasStrsm, card->blas, CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_LOWER, on_lower,
             CUBLAS_DIAG_NON_UNIT, (int)rows.columns, (int)rows.rows, &ONE, triangle,
             leading(upper), values, leading(rows));
    else
        CALL(card, cublasStrmm, card->blas, CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_LOWER, on_lower,
             CUBLAS_DIAG_NON_UNIT, (int)rows.columns, (int)rows.rows, &ONE, triangle,
             leading(upper), values, leading(rows), values, leading(rows));
}

void cuda_matmul(struct card *card, const struct matmul_op *op)
{
    if (op->bias.address)
        launch_bias(card, by_pieces(op->out),
                    &(struct bias_launch){op->out, op->bias, op->scale, op->accumulate});
    MULTIPLY(card, PRODUCT_ABT, op->out, op->in, op->weights, .scale = op->scale,
             .accumulate = op->accumulate || op->bias.address);
}

void cuda_gram(struct card *card, const struct gram_op *op)
{
    for (int64_t first = 0; first < op->in.columns; first += GRAM_ROWS) {
        struct lines rows = {first, min64(first + GRAM_ROWS, op->in.columns)}, left = {0, rows.end};
        MULTIPLY(card, PRODUCT_ATB, line_block(op->hessian, rows, left), line_columns(op->in, rows),
                 line_columns(op->in, left), .scale = 1, .accumulate = true);
    }
}

void cuda_cross(struct card *card, const struct cross_op *op)
{
    MULTIPLY(card, PRODUCT_ATB, op->out, op->a, op->b, .scale = 1, .accumulate = true);
}

/* The sum of the elements of H * X'X, which takes a bf16 product of half the size of X H. */
void cuda_energy(struct card *card, const struct energy_op *op)
{
    int64_t width = op->in.columns;
    struct arena arena = card_workspace(card);
    struct energy_buffers buffers = energy_buffers(&arena, op->in.rows, width);
    if (!card_workspace_fits(card, &arena))
        return;
    cuda_convert(card, &(struct convert_op){buffers.rounded, op->in, .scale = 1});
    for (int64_t first = 0; first < width; first += WEIGHED_ROWS) {
        struct lines rows = {first, min64(first + WEIGHED_ROWS, width)}, left = {0, rows.end};
        struct weigh_launch launch = {
            line_block(op->hessian, rows, left),
            line_block(buffers.products, (struct lines){0, rows.end - first}, left),
            buffer_at(buffers.sums, first * (int64_t)sizeof(double))};
        MULTIPLY(card, PRODUCT_ATB, launch.products, line_columns(buffers.rounded, rows),
                 line_columns(buffers.rounded, left), .scale = 1);
        launch_weigh(card, by_rows(launch.products), &launch);
    }
    launch_total(card, (struct extent){.warps = 1},
                 &(struct total_launch){op->out, buffers.sums, op->in.rows, width});
}

void cuda_apply_factor(struct card *card, const struct apply_factor_op *op)
{
    struct arena arena = card_workspace(card);
    struct matrix rows = take_matrix(&arena, ELEMENT_F32, op->in.rows, op->in.columns);
    struct matrix factor = factor_of(op->factored);
    if (!card_workspace_fits(card, &arena))
        return;
    launch_reorder(card, by_pieces(rows), &(struct reorder_launch){rows, op->in, op->order, true});
    card_apply_triangle(card, op->inverse ? SOLVE_U_TRANSPOSED : TIMES_U, factor, rows);
    card_apply_triangle(card, op->inverse ? SOLVE_U : TIMES_U_TRANSPOSED, factor, rows);
    launch_reorder(card, by_pieces(rows),
                   &(struct reorder_launch){rows, op->out, op->order, false});
}
