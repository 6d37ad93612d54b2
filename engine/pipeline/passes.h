/* The passes over the tokens that take a track across one branch, quantizing it on the way. */
#ifndef QUENCH_PIPELINE_PASSES_H
#define QUENCH_PIPELINE_PASSES_H

#include "engine/pipeline/feed.h"

/* Quantizes what the branch has pending, and adds its output to the states. */
void passes_cross(const struct crossing *crossing, struct arenas arenas);
/*
 * The same for each of up to strategy.batch experts in turn, but their matrices are swept at once.
 * They have the same schemes pending, and together no more tokens than their input has rows.
 */
void passes_cross_squad(const struct crossing *squad, int count, struct arenas arenas);
/* Quantizes one stage that is not an output projection. The states stay as they are. */
void passes_quantize_stage(const struct crossing *crossing, struct arenas arenas,
                           const struct stage *stage);

#endif
