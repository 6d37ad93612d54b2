/*
 * The task that compares two sets of weights for one model. Both go through the layers, one after
 * the other, and their logits are compared tile by tile, so that none are ever stored.
 */
#ifndef QUENCH_EVAL_EVALUATION_H
#define QUENCH_EVAL_EVALUATION_H

#include "engine/formats/reader.h"
#include "engine/pipeline/pipeline.h"

struct evaluation {
    const struct reader *quantized;
    int64_t score_from; /* the first position of a sample whose prediction is scored */
    struct quench_evaluation result;
};

struct pipeline_task evaluation_task(struct evaluation *evaluation);

#endif
