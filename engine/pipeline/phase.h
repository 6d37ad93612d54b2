/* A phase is a stretch of work over one set of buffers: the unit of prediction and of progress. */
#ifndef QUENCH_PIPELINE_PHASE_H
#define QUENCH_PIPELINE_PHASE_H

#include "engine/pipeline/pipeline.h"

struct phase_cost {
    double product_flops, solver_flops;
    double carry_flops; /* of a sweep, from column to column */
    double host_flops;  /* of operations that the backend lacks */
    double values;      /* that go through element-wise kernels */
    double weights;     /* that are read and decoded, or packed and written */
    double bus_bytes;   /* of activations, between a card and RAM */
    double disk_bytes;
};

/* What the operations opened since the last call will cost over `tokens`. */
struct phase_cost phase_forward_cost(struct pipeline *pipeline, int64_t tokens);
/* Call when all of the phase's buffers have been taken from `arenas`. */
void phase_begin(struct pipeline *pipeline, const struct arenas *arenas, const char *name,
                 struct phase_cost cost);
/* Reports that `done` of the phase's `total` is done. False if the work must end, or is a count. */
bool phase_step(struct pipeline *pipeline, int64_t done, int64_t total);

#endif
