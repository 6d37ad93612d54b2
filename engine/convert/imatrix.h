/*
 * llama.cpp's importance matrix: each column of a matrix is weighted by its mean squared input in
 * the original model. The squares come from a pass, or from a file.
 */
#ifndef QUENCH_CONVERT_IMATRIX_H
#define QUENCH_CONVERT_IMATRIX_H

#include "engine/convert/conversion.h"
#include "engine/pipeline/stages.h"
#include "engine/quant/hessian.h"

/* Quantizes the stage's pending modules, or writes their sums. `prior` is as in statistics.h. */
void imatrix_stage(const struct stage_pass *stage, struct arenas arenas,
                   struct conversion *conversion, const struct hessian *prior);
/* Quantizes a pending module by the conversion's file. */
void imatrix_from_file(struct pipeline *pipeline, struct arenas arenas,
                       struct conversion *conversion, int module);

#endif
