/*
 * What workers do together. All of them make the same calls in the same order, unless one has
 * failed. Data goes by way of the host, and sums are taken in the workers' order. For a worker
 * without partners each call does nothing.
 */
#ifndef QUENCH_PIPELINE_COLLECTIVE_H
#define QUENCH_PIPELINE_COLLECTIVE_H

#include "engine/pipeline/pipeline.h"

#include "engine/worker/location.h"

/* Of each of a worker's two boxes. */
enum { COLLECTIVE_BOX_BYTES = 2 << 20 };

/* Waits for the partners, and takes on their failure. Returns whether the work goes on. */
bool collective_wait(struct pipeline *pipeline);
/* From the host of one partner to that of another. The rest ignore `data`. */
void collective_pass(struct pipeline *pipeline, int from, int to, void *data, int64_t bytes);

/* Each partner is left with the sums. */
void collective_sum_numbers(struct pipeline *pipeline, double *numbers, int count);
void collective_sum_floats(struct pipeline *pipeline, struct location location, int64_t count);

/* `pooled` has a row for each of the team's tokens. Fills in those of the others from theirs. */
void collective_pool_rows(struct pipeline *pipeline, struct location pooled, int64_t row_bytes);
/* The row of each of the worker's own tokens += that token's row of every partner. All f32. */
void collective_add_rows(struct pipeline *pipeline, struct location pooled, struct location own,
                         int64_t row_bytes);

#endif
