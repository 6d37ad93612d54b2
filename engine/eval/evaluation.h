/*
 * The task that compares sets of weights with the model's own. Each goes through the layers, the
 * model's only once, and their logits are compared tile by tile, so that none are ever stored.
 */
#ifndef QUENCH_EVAL_EVALUATION_H
#define QUENCH_EVAL_EVALUATION_H

#include "engine/formats/reader.h"
#include "engine/pipeline/pipeline.h"

struct candidate {
    const struct reader *reader;
    struct quench_evaluation *result;     /* its `tokens` stay 0 if a score is not finite */
    int32_t best[QUENCH_WORST_TOKENS][2]; /* the two top tokens at each of its worst positions */
};

struct evaluation {
    struct candidate *candidates;
    int count;
    int64_t score_from; /* the first position of a sample whose prediction is scored */
};

struct pipeline_task evaluation_task(struct evaluation *evaluation);
uint64_t evaluation_fingerprint(const struct samples *samples, int64_t score_from);

#endif
