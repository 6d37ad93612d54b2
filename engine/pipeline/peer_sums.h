/*
 * The all-reduce of a team of cards in one process, which copy from each other and add on the card.
 * Its sums are those of the way through the host, bit for bit.
 */
#ifndef QUENCH_PIPELINE_PEER_SUMS_H
#define QUENCH_PIPELINE_PEER_SUMS_H

#include "engine/pipeline/pipeline.h"

/* Whether the team is such a one. It may still find that its cards cannot. */
bool peer_sums_planned(const struct pipeline *pipeline);
/* Takes pipeline->packed_buffer, and sets pipeline->peer_links if all cards' copies prove sound. */
void peer_sums_open(struct pipeline *pipeline, struct arenas *arenas);
/* How many floats one sum takes at most. */
int64_t peer_sums_capacity(const struct pipeline *pipeline);
/*
 * Sums the packed buffer's first floats; `done` of `total` is the progress. It leaves copies
 * queued, so the next sum or worker_finish must come before anything that could agree on a failure:
 * after that the peers free their memory.
 */
bool peer_sums_add(struct pipeline *pipeline, int64_t count, int64_t done, int64_t total);

#endif
