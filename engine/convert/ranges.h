/*
 * The largest inputs that calibration meets, from which static scales come. Each result is the
 * team's, and is infinite if any input is not finite.
 */
#ifndef QUENCH_CONVERT_RANGES_H
#define QUENCH_CONVERT_RANGES_H

#include "engine/pipeline/stages.h"

/* Of the stage's input, without an expert's gates. The pass fills stage->kept, if there is one. */
float ranges_of_stage(const struct stage_pass *stage, struct arenas arenas);

/*
 * Of the inputs of all routed experts, and then of all their output projections. Some kernels keep
 * one scale for a layer's experts, and some experts see no token. The experts run with the weights
 * of `source`, so that the result does not depend on which of them are finished.
 */
void ranges_of_experts(const struct moe *moe, struct weight_source source, struct arenas arenas,
                       float peaks[2]);

#endif
