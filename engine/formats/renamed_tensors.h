/* For readers of formats that give tensors their own names: what an output is expected to hold. */
#ifndef QUENCH_FORMATS_RENAMED_TENSORS_H
#define QUENCH_FORMATS_RENAMED_TENSORS_H

#include "engine/formats/hf/inventory.h"
#include "engine/formats/plain.h"

struct renamed_tensors {
    const struct quench_model *model;
    const char *path;
    const char *consumer; /* the program whose names they have */
    struct checkpoint checkpoint;
};

/* NULL if there is none of that name. */
const struct tensor *renamed_find(const struct renamed_tensors *tensors, const char *stem,
                                  const char *suffix);
/* Fails unless the tensor is there, with the wanted shape and type. */
enum quench_status renamed_require(const struct renamed_tensors *tensors, const char *stem,
                                   const struct stored_tensor *wanted, struct position *start,
                                   struct quench_error *error);
/* For a weight of the model that the format never holds. */
enum quench_status renamed_fail_absent(const struct renamed_tensors *tensors, const char *name,
                                       struct quench_error *error);

#endif
