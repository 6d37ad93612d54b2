/*
 * The task that measures how much each module's errors matter, in one walk through the layers.
 * A module's divergence is the product of two things. The energy of the error that it leaves in
 * the states varies wildly from one module to the next, and takes only its own branch to measure.
 * The divergence for each unit of that energy takes the rest of the model, but varies slowly with
 * depth, so that a few lanes find it.
 */
#ifndef QUENCH_PROBE_PROBE_H
#define QUENCH_PROBE_PROBE_H

#include "engine/probe/replicas.h"
#include "engine/probe/sensitivity.h"

struct probe_args {
    struct replicas replicas;   /* the pipeline's samples must be these very ones */
    struct quench_probe *probe; /* from sensitivity_new; filled in */
};

struct pipeline_task probe_task(struct probe_args *args);

#endif
