#include "engine/formats/renamed_tensors.h"

#include <stdio.h>
#include <string.h>

const struct tensor *renamed_find(const struct renamed_tensors *tensors, const char *stem,
                                  const char *suffix)
{
    char name[2 * LONGEST_TENSOR_NAME];
    snprintf(name, sizeof name, "%s%s", stem, suffix);
    int index = checkpoint_find(&tensors->checkpoint, name);
    return index == NONE ? NULL : &tensors->checkpoint.tensors[index];
}

enum quench_status renamed_require(const struct renamed_tensors *tensors, const char *stem,
                                   const struct stored_tensor *wanted, struct position *start,
                                   struct quench_error *error)
{
    const struct tensor *stored = renamed_find(tensors, stem, wanted->suffix);
    if (!stored || stored->type != wanted->type || stored->rank != wanted->rank ||
        memcmp(stored->shape, wanted->shape, stored->rank * sizeof *stored->shape) != 0)
        return FAIL_INPUT(error,
                          "%s has no %s%s of the shape and type that %s calls for: give the model "
                          "that it was made from as the reference",
                          tensors->path, stem, wanted->suffix, tensors->model->info.source);
    *start = (struct position){&tensors->checkpoint.shards[stored->shard], stored->offset};
    return QUENCH_OK;
}

enum quench_status renamed_fail_absent(const struct renamed_tensors *tensors, const char *name,
                                       struct quench_error *error)
{
    return FAIL_INPUT(error, "%s has no %s, since %s has no place for it", tensors->path, name,
                      tensors->consumer);
}
