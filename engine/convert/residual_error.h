/* How far the quantized model's hidden states are from the original's, for a solver to cancel. */
#ifndef QUENCH_CONVERT_RESIDUAL_ERROR_H
#define QUENCH_CONVERT_RESIDUAL_ERROR_H

#include "engine/worker/worker.h"

/* error = wanted - found, with each row's norm clipped to twice the median. */
void residual_error_measure(struct worker *worker, struct matrix error, struct matrix wanted,
                            struct matrix found);

#endif
