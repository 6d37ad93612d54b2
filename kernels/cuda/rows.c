/* The operations that are no more than a launch or two. */
#include "kernels/cuda/card.h"

#define ONE_LAUNCH(name, extent)                                                                   \
    void cuda_##name(struct card *card, const struct name##_op *op)                                \
    {                                                                                              \
        launch_##name(card, extent, op);                                                           \
    }

ONE_LAUNCH(convert, by_pieces(op->out))
ONE_LAUNCH(gather, by_pieces(op->out))
ONE_LAUNCH(combine, by_pieces(op->in))
ONE_LAUNCH(route, (struct extent){.warps = divide_up(op->logits.rows, WARP)})
ONE_LAUNCH(decode, by_pieces(op->out))
ONE_LAUNCH(difference, by_pieces(op->out))
ONE_LAUNCH(gated, by_pieces(op->out))
ONE_LAUNCH(rope, by_groups(op->heads, op->head_size))
ONE_LAUNCH(norm, by_groups(op->in, op->width))
ONE_LAUNCH(round_inputs, by_groups(op->in, input_group_size(op)))
ONE_LAUNCH(row_peaks, by_rows(op->in))
ONE_LAUNCH(row_dot, by_rows(op->a))
ONE_LAUNCH(score, by_rows(op->logits[0]))
ONE_LAUNCH(column_squares, (struct extent){.blocks = divide_up(op->in.columns, WARP)})
ONE_LAUNCH(diagonal, (struct extent){.warps = divide_up(op->hessian.columns, WARP)})
ONE_LAUNCH(convolve, by_pieces(op->out))
ONE_LAUNCH(layer_norm, by_rows(op->in))
ONE_LAUNCH(pool, by_groups(op->out, WARP))
ONE_LAUNCH(mix, by_pieces(matrix_columns(op->out, 0, op->width)))
ONE_LAUNCH(hyper_weights, (struct extent){.warps = divide_up(op->in.rows, WARP)})
ONE_LAUNCH(agreement, by_groups(op->out, 1))
ONE_LAUNCH(depth_attention, by_rows(op->out))

void cuda_delta_rule(struct card *card, const struct delta_rule_op *op)
{
    int64_t size = op->k.columns / op->key_heads;
    if (size > LARGEST_SCANNED_KEY && card_works(card))
        error_set(&card->failure, QUENCH_BAD_INPUT,
                  "this model's linear attention has keys of %lld channels, and a card takes at "
                  "most %d: go on with --device cpu",
                  (long long)size, LARGEST_SCANNED_KEY);
    launch_delta_rule(card, (struct extent){.blocks = op->samples * op->heads * scan_blocks(op)},
                      op);
}

void cuda_half_quadratic(struct card *card, const struct half_quadratic_op *op)
{
    int64_t groups = op->weights.rows * grid_group_count(&op->grid, op->weights.columns);
    if (op->fitting != FITTING_GIVEN)
        launch_hqq_fit(card, (struct extent){.warps = divide_up(groups * STARTS, WARP)}, op);
    launch_hqq_encode(card, by_rows(op->weights), op);
}
