/* The pass that sums a stage's inputs: for GPTQ, for the importance matrix and for the probe. */
#ifndef QUENCH_CONVERT_STATISTICS_H
#define QUENCH_CONVERT_STATISTICS_H

#include "engine/pipeline/stages.h"
#include "engine/quant/factoring.h"

/*
 * Adds the stage's input to the Hessian, and shows it to the observer, if any. An expert's inputs
 * are multiplied by their gates, unless `ungated`.
 */
void statistics_collect(const struct stage_pass *stage, struct arenas arenas,
                        struct hessian *hessian, bool ungated, struct input_observer observer);
/* One batch of that. If a token is not finite it fails, and names the module that reads it. */
void statistics_add(const struct pass *pass, const struct batch *batch, struct matrix in,
                    int module, struct hessian *hessian);
/* Leaves each of the team's workers with the sum of all theirs. */
void statistics_sum(struct pipeline *pipeline, struct hessian *hessian);
/* `prior`, the Hessian of the experts' input over all tokens, is optional. */
struct stage_stats statistics_describe(const struct stage_pass *stage,
                                       const struct hessian *hessian, const struct hessian *prior);

#endif
