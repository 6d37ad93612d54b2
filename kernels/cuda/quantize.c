/* Chooses between a sweep and rounding to nearest, and does the latter. */
#include "kernels/cuda/sweep.h"

static void set_shared_scales(struct card *card, const struct quantize_op *op)
{
    int64_t blocks =
        divide_up(op->weights.rows, SCALE_ROWS) * grid_group_count(&op->grid, op->weights.columns);
    if (grid_has_row_unit(&op->grid))
        launch_row_unit(card, by_rows(op->weights), op);
    else if (grid_has_shared_scales(&op->grid))
        launch_block_scale(card, (struct extent){.blocks = blocks}, op);
}

static void fit_groups(struct card *card, const struct quantize_op *op)
{
    struct fit_launch launch = {.op = *op, .mode = FIT_WEIGHTS, .targets = op->weights};
    int64_t size = grid_group_size(&op->grid, op->weights.columns);
    if (op_searches(op)) {
        struct arena arena = card_workspace(card);
        launch.importance = take_words(&arena, op->weights.columns);
        if (!card_workspace_fits(card, &arena))
            return;
        launch_importance(card, by_groups(matrix_rows(op->weights, 0, 1), span_size(op)), &launch);
    }
    if (grid_has_codebook(&op->grid))
        launch_codebook_round(card, by_groups(op->weights, SUPER_BLOCK), &launch);
    else if (size > SPAN_COLUMNS)
        launch_fit_long(card, by_groups(op->weights, size), &launch);
    else
        launch_fit_span(card, by_spans(op), &launch);
    if (grid_is_iqk(&op->grid))
        launch_iqk_round(card, by_pieces(op->weights), &launch);
}

static void round_to_nearest(struct card *card, const struct quantize_op *op)
{
    if (!grid_has_shared_scales(&op->grid))
        fit_groups(card, op);
    if (!grid_has_codebook(&op->grid) && !grid_is_iqk(&op->grid))
        launch_round(card, by_pieces(op->weights), op);
}

void cuda_quantize_batch(struct card *card, const struct quantize_op *ops, int count)
{
    for (int i = 0; i < count; i++)
        set_shared_scales(card, &ops[i]);
    for (int done = 0; done < count;) {
        if (ops[done].factored.data.address)
            done += card_sweep(card, ops + done, count - done);
        else
            round_to_nearest(card, &ops[done++]);
    }
}

void cuda_quantize(struct card *card, const struct quantize_op *op)
{
    cuda_quantize_batch(card, op, 1);
}
