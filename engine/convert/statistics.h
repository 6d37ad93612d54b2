/* The pass that sums a stage's inputs: for GPTQ, for the importance matrix and for the probe. */
#ifndef QUENCH_CONVERT_STATISTICS_H
#define QUENCH_CONVERT_STATISTICS_H

#include "engine/convert/rotator.h"
#include "engine/pipeline/stages.h"
#include "engine/quant/factoring.h"

/*
 * Adds the stage's input to the Hessian, and shows it to the observer, if any. An expert's inputs
 * are multiplied by their gates, unless `ungated`.
 */
void statistics_collect(const struct stage_pass *stage, struct arenas arenas,
                        struct hessian *hessian, bool ungated, struct input_observer observer);

/* The sums of one such pass, for a caller that runs it. Nothing waits for the device until its end.
 */
struct summing {
    const struct pass *pass;
    struct hessian *hessian;
    struct buffer norms; /* f32: each token's, squared, to tell which one spoiled the sums */
    int64_t tokens;
    struct rotator rotator;
};

struct summing summing_open(const struct pass *pass, struct arenas *arenas,
                            struct hessian *hessian);
void summing_add(struct summing *summing, const struct batch *batch, struct matrix in);
/* If a token was not finite it fails, and names the module that reads it. */
void summing_end(const struct summing *summing, int module);

/* Leaves each of the team's workers with the sum of all theirs. */
void statistics_sum(struct pipeline *pipeline, struct hessian *hessian);
/* `prior`, the Hessian of the experts' input over all tokens, is optional. */
struct stage_stats statistics_describe(const struct stage_pass *stage,
                                       const struct hessian *hessian, const struct hessian *prior);

#endif
