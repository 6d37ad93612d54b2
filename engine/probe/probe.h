/*
 * The sensitivity probe: each module's share of the KL divergence, from one run through the layers.
 * That share is a product. The squared error that the module leaves in the residual stream varies
 * widely between modules, and takes only its own sublayer to measure. The divergence per unit of
 * squared error takes the rest of the model, but varies slowly with depth, so a few replicas of the
 * text (replicas.h) find it.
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
