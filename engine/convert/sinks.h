/*
 * Drops the sink samples (see engine/text/sink_samples.h) once they have become attention sinks.
 * Their states are then huge and all alike, so later errors hardly touch them, and they would only
 * crowd the other tokens out of the statistics.
 */
#ifndef QUENCH_CONVERT_SINKS_H
#define QUENCH_CONVERT_SINKS_H

#include "engine/pipeline/snapshot.h"

/* After each sublayer, with the original model's states if it runs alongside. */
void sinks_check(struct pipeline *pipeline, const struct activations *states);
void sinks_add_to_snapshot(struct snapshot *snapshot);

#endif
