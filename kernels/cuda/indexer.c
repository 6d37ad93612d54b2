/*
 * An indexer's choice, a tile of queries at a time. Its products are in f32, as on the CPU, since
 * rounding would change which keys are chosen.
 */
#include "kernels/cuda/products.h"

/* `queries` are positions in the sample. */
static void choose_for_tile(struct card *card, const struct select_op *op, struct lines sample,
                            struct lines queries, struct index_launch launch)
{
    int64_t size = op->k.columns, heads = op->q.columns / size;
    int64_t top = sample.first + queries.first, count = queries.end - queries.first;
    struct matrix keys = last_of_groups(op->k, (struct lines){sample.first, top + count},
                                        op->by_block ? 1 : op->ratio);
    launch.op = *op;
    launch.op.mask = matrix_rows(op->mask, top, count);
    launch.op.weights = matrix_rows(op->weights, top, count);
    launch.op.candidates = matrix_rows(op->candidates, top, count);
    launch.first_query = queries.first;
    launch.scores =
        matrix_columns(matrix_rows(launch.scores, 0, count), 0, divide_up(queries.end, op->ratio));
    launch.products.columns = keys.rows;
    for (int64_t most = op->by_block ? 1 : INDEXED_HEADS; launch.first_head < heads;
         launch.first_head += most) {
        int64_t taken = min64(most, heads - launch.first_head);
        launch.products.rows = taken * count;
        MULTIPLY(card, PRODUCT_ABT, matrix_rows(launch.products, 0, count),
                 matrix_columns(matrix_rows(op->q, top, count), launch.first_head * size, size),
                 keys, .scale = 1, .count = taken, .out_step = count * launch.products.stride,
                 .a_step = size);
        launch_group_scores(card, by_groups(launch.scores, 4 * WARP), &launch);
        if (op->by_block || launch.first_head + taken == heads)
            launch_show_best(card, by_rows(launch.scores), &launch);
    }
}

static void choose_for_samples(struct card *card, const void *context, const int32_t *starts,
                               int64_t count)
{
    const struct select_op *op = context;
    struct arena arena = card_workspace(card);
    struct index_launch buffers = index_buffers(&arena, op->longest);
    int64_t dense = op->budget * op->ratio * max64(op->span, 1);
    for (int64_t i = 0; i < count && card_workspace_fits(card, &arena); i++) {
        int64_t length = starts[i + 1] - starts[i];
        for (int64_t first = dense; first < length; first += INDEXED_QUERIES)
            choose_for_tile(card, op, (struct lines){starts[i], starts[i + 1]},
                            (struct lines){first, min64(first + INDEXED_QUERIES, length)}, buffers);
    }
}

void cuda_select(struct card *card, const struct select_op *op)
{
    launch_show_all(card, by_rows(op->mask), op);
    if (op->host_starts)
        choose_for_samples(card, op, op->host_starts, op->samples);
    else
        card_visit_samples(card, op->starts, op->samples, choose_for_samples, op);
}
