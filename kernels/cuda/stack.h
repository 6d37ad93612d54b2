/*
 * The libraries' batched calls, on a stack in the workspace. Each names the first matrix's
 * operands, and does the same at every place of the stack. Without a height the calls are the plain
 * ones.
 */
#ifndef QUENCH_KERNELS_CUDA_STACK_H
#define QUENCH_KERNELS_CUDA_STACK_H

#include "kernels/cuda/products.h"

static inline struct matrix stack_at(const struct stack *stack, struct matrix first, int place)
{
    first.data = buffer_at(first.data, place * stack->step_bytes);
    return first;
}

/* A table on the card of that matrix's addresses. It lasts until the next with that number, 0 or 1.
 */
void *stack_addresses(struct card *card, const struct stack *stack, int number,
                      struct matrix first);

void stack_multiply(struct card *card, const struct stack *stack, struct product product);
#define STACK_MULTIPLY(card, stack, ...) stack_multiply(card, stack, (struct product){__VA_ARGS__})

/* As card_apply_triangle, for SOLVE_U and SOLVE_U_TRANSPOSED. */
void stack_solve(struct card *card, const struct stack *stack, enum triangle_use use,
                 struct matrix upper, struct matrix rows);

#endif
