/*
 * A randomised Hadamard rotation of rows: x becomes x D S. D is a diagonal of signs, and S is
 * block-diagonal, with Sylvester's Hadamard matrices over the root of their size. S S = D D = I.
 */
#ifndef QUENCH_BASE_HADAMARD_H
#define QUENCH_BASE_HADAMARD_H

#include <stdbool.h>
#include <stdint.h>

enum { HADAMARD_USUAL_BLOCK = 256 };

/* {0} does nothing. */
struct hadamard {
    int64_t block;       /* a power of two that divides the rows' width */
    const int8_t *signs; /* [period], repeated along the rows; NULL if all are 1 */
    int64_t period;
};

/* quench's own, for a block up to the usual one, or 0. Blocks do not mix, so all have like signs.
 */
struct hadamard hadamard_of_block(int64_t block);

static inline int hadamard_sign(struct hadamard hadamard, int64_t column)
{
    return hadamard.signs ? hadamard.signs[column % hadamard.period] : 1;
}

/* In place, on whole blocks: `count` elements of consecutive rows, from element `first` on. */
void hadamard_apply(struct hadamard hadamard, int64_t first, float *values, int64_t count);
void hadamard_undo(struct hadamard hadamard, int64_t first, float *values, int64_t count);

#endif
