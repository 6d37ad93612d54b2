/*
 * Collective operations, as in MPI. All workers make the same calls in the same order, unless one
 * has failed. Data goes through the host, but see peer_sums.h, and sums are taken in rank order.
 * For a worker without peers each call does nothing.
 */
#ifndef QUENCH_PIPELINE_COLLECTIVE_H
#define QUENCH_PIPELINE_COLLECTIVE_H

#include "engine/pipeline/pipeline.h"

#include "engine/worker/location.h"

/* Of a worker's send buffer, and of its receive buffer. */
enum { COLLECTIVE_BUFFER_BYTES = 2 << 20 };

/* Takes the buffers. */
void collective_open(struct pipeline *pipeline, struct arenas *arenas);

/*
 * A barrier for the hosts, at which every peer takes on any failure that has come to light. Returns
 * whether the work goes on.
 */
bool collective_wait(struct pipeline *pipeline);
enum { ALL_PEERS = -1 };
/* A send from one peer's host to another's, or to all others'. The rest ignore `data`. */
void collective_pass(struct pipeline *pipeline, int from, int to, void *data, int64_t bytes);

/* All-gather on the hosts, for a worker with peers. Returns whether the work goes on. */
bool collective_gather(struct pipeline *pipeline, const void *own, void *all, int64_t bytes);

/* All-reduce: each peer is left with the sums. */
void collective_sum_numbers(struct pipeline *pipeline, double *numbers, int count);
void collective_sum_floats(struct pipeline *pipeline, struct location location, int64_t count);
/* The lower triangle of a square f32 matrix on the device. It may change the upper one too. */
void collective_sum_triangle(struct pipeline *pipeline, struct matrix matrix);

/* All-gather: `pooled` has a row for each of the team's tokens, and gets the other peers' rows. */
void collective_pool_rows(struct pipeline *pipeline, struct location pooled, int64_t row_bytes);
/* Reduce-scatter: each of the worker's own rows += that token's row of every peer. All f32. */
void collective_add_rows(struct pipeline *pipeline, struct location pooled, struct location own,
                         int64_t row_bytes);

#endif
