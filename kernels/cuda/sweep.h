/* GPTQ's column sweep, for several matrices at once. */
#ifndef QUENCH_KERNELS_CUDA_SWEEP_H
#define QUENCH_KERNELS_CUDA_SWEEP_H

#include "kernels/cuda/card.h"

/* A block of threads for each span of WARP rows. */
static inline struct extent by_spans(const struct quantize_op *op)
{
    return (struct extent){.blocks = divide_up(op->weights.rows, WARP) *
                                     divide_up(op->weights.columns, span_size(op))};
}

/*
 * Sweeps the first, and those that can go with it, and returns how many that is. Their rows' units,
 * or the scales of their blocks, are already in place.
 */
int card_sweep(struct card *card, const struct quantize_op *ops, int count);

#endif
