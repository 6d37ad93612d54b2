/* The largest activation that a layer meets, which tells whether the model can run in fp16. */
#ifndef QUENCH_PIPELINE_PEAK_H
#define QUENCH_PIPELINE_PEAK_H

#include "engine/pipeline/pipeline.h"

#define F16_LARGEST 65504.0F

struct peak {
    float *largest;     /* on the host, up to the last peak_collect */
    struct buffer rows; /* f32: since then, the largest in each row of any batch */
    int64_t capacity;
};

struct peak peak_open(struct pipeline *pipeline, struct arenas *arenas);
/* rows: f32 or bf16, of one batch */
void peak_watch(struct worker *worker, const struct peak *peak, struct matrix rows);
void peak_collect(struct worker *worker, const struct peak *peak);
/* Collects, and leaves each worker with the team's largest. */
void peak_share(struct pipeline *pipeline, const struct peak *peak);

#endif
