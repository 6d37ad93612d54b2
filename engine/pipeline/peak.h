/* The largest activation that a layer meets, which tells whether the model can run in fp16. */
#ifndef QUENCH_PIPELINE_PEAK_H
#define QUENCH_PIPELINE_PEAK_H

#include "engine/pipeline/pipeline.h"

#define F16_LARGEST 65504.0F

/*
 * Raises *peak to the largest magnitude in the row of largest norm, f32 or bf16, and in any row
 * whose norm comes near fp16's limit. So a peak of half that limit or more is exact.
 */
void peak_watch(struct worker *worker, struct matrix rows, float *peak);
/* Leaves each worker with the team's largest. */
void peak_share(struct pipeline *pipeline, float *peak);

#endif
