/*
 * The imatrix method: each column of a matrix is weighed by its mean squared input in the original
 * model. The squares come from a file, or from a pass that also takes the track across the branch.
 */
#ifndef QUENCH_CONVERT_IMATRIX_H
#define QUENCH_CONVERT_IMATRIX_H

#include "engine/pipeline/feed.h"

/* As passes_cross and passes_quantize_stage. */
void weighing_cross(const struct crossing *crossing, struct arenas arenas);
void weighing_quantize_stage(const struct crossing *crossing, struct arenas arenas,
                             const struct stage *stage);

/* Quantizes a pending module by the conversion's imatrix file. */
void weighing_from_file(struct pipeline *pipeline, struct arenas arenas,
                        struct conversion *conversion, int module);

#endif
