/* Traces an activation that is not finite back to its cause. */
#ifndef QUENCH_PIPELINE_TRACE_NAN_H
#define QUENCH_PIPELINE_TRACE_NAN_H

#include "engine/pipeline/pipeline.h"

/*
 * Fails, naming the module that would have read the token, its sample, and any damaged matrix. The
 * token is counted from the worker's first.
 */
void trace_nan(struct pipeline *pipeline, int module, int64_t token);

#endif
