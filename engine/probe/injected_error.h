/*
 * A model in which one module has errors like those of quantizing it, without the cost of that.
 * Each row borrows the error of a sampled row, scaled to its own norm and with a random sign, so
 * the errors lie among the columns as the method leaves them.
 */
#ifndef QUENCH_PROBE_INJECTED_ERROR_H
#define QUENCH_PROBE_INJECTED_ERROR_H

#include "engine/model/model.h"
#include "engine/worker/arenas.h"

struct injected_error {
    const struct quench_model *model;
    int module;
    int64_t rows, columns; /* of the sample */
    float *errors;         /* on the host: each sampled row's, divided by the row's norm */
};

struct injected_error injected_error_open(struct arenas *arenas, const struct quench_model *model,
                                          int module);
/* Both are f32 [rows, columns]. */
void injected_error_record(struct injected_error *injected, struct worker *worker,
                           struct matrix sample, struct matrix errors);
float injected_error_square(const struct injected_error *injected); /* summed over the sample */
struct weight_source weights_with_injected_error(const struct injected_error *injected);

#endif
