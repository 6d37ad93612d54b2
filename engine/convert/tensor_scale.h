/* The pass over whole modules that a grid with a tensor-wide scale needs before its first tile. */
#ifndef QUENCH_CONVERT_TENSOR_SCALE_H
#define QUENCH_CONVERT_TENSOR_SCALE_H

#include "engine/model/model.h"
#include "engine/worker/worker.h"

/*
 * The same for all modules that a server joins into one matrix, since it keeps only one of their
 * scales. It is 0, and nothing is read, if the grid has no such scale.
 */
float tensor_scale_find(struct worker *worker, const struct weight_source *source, int module,
                        const struct grid *grid);

#endif
