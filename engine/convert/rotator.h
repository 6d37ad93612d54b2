/*
 * Turns a stage's inputs as its rotated matrices will get them, x D S, so that all statistics are
 * in the basis of the stored weights. The forward pass itself stays in the model's own.
 */
#ifndef QUENCH_CONVERT_ROTATOR_H
#define QUENCH_CONVERT_ROTATOR_H

#include "engine/pipeline/model_state.h"

/* {0} leaves them as they are. */
struct rotator {
    struct worker *worker;
    struct matrix turn;   /* bf16 [block, block]: S D without S's factor, so all 1 or -1 */
    struct matrix block;  /* f32 [T, block] */
    struct matrix result; /* bf16 [T, width] */
};

struct rotator rotator_open(const struct model_state *model, struct arenas *arenas, int64_t width);
/* in: bf16 [T, width]. The result lasts until the next call. */
struct matrix rotator_apply(const struct rotator *rotator, struct matrix in);
/* The same, over its input. */
void rotator_overwrite(const struct rotator *rotator, struct matrix values);

#endif
