#include "engine/formats/hf/unpacking.h"

#include <stdio.h>
#include <string.h>

int shelf_find(const struct shelf *shelf, const char *stem, const char *suffix)
{
    char name[LONGEST_TENSOR_NAME + 1];
    if (snprintf(name, sizeof name, "%s%s", stem, suffix) >= (int)sizeof name)
        return NONE;
    return checkpoint_find(&shelf->checkpoint, name);
}

enum quench_status shelf_need(const struct shelf *shelf, const char *stem, const char *suffix,
                              int *tensor, struct quench_error *error)
{
    *tensor = shelf_find(shelf, stem, suffix);
    if (*tensor == NONE)
        return FAIL_INPUT(error, "%s is damaged: %s has no %s", shelf->path, stem, suffix + 1);
    return QUENCH_OK;
}

enum quench_status shelf_require(const struct shelf *shelf, int tensor, bool fits,
                                 struct quench_error *error)
{
    if (fits)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s: %s (%s) has another shape or type than %s calls for: give the model "
                      "that it was made from as the reference",
                      shelf->path, shelf_tensor(shelf, tensor)->name,
                      tensor_type_name(shelf_tensor(shelf, tensor)->type),
                      shelf->model->info.source);
}

enum quench_status shelf_find_column_groups(const struct shelf *shelf,
                                            const struct quench_module *module, const char *stem,
                                            const char *suffix, int *tensor,
                                            struct quench_error *error)
{
    *tensor = shelf_find(shelf, stem, suffix);
    if (*tensor == NONE)
        return QUENCH_OK;
    const struct tensor *found = shelf_tensor(shelf, *tensor);
    return shelf_require(shelf, *tensor,
                         found->type == TENSOR_I32 && tensor_elements(found) == module->columns,
                         error);
}

enum quench_status shelf_refuse_rotation(const struct shelf *shelf, const char *key,
                                         struct quench_error *error)
{
    const json_t *rotation = json_object_get(shelf->quantization, key);
    if (json_object_size(rotation) == 0 && json_string_length(rotation) == 0)
        return QUENCH_OK;
    return FAIL_INPUT(
        error, "%s has a %s: its weights are rotated, and quench reads only those that are not",
        shelf->path, key);
}

struct position shelf_position(const struct shelf *shelf, int tensor)
{
    if (tensor == NONE)
        return (struct position){0};
    const struct tensor *found = shelf_tensor(shelf, tensor);
    return (struct position){&shelf->checkpoint.shards[found->shard], found->offset};
}

enum element shelf_element(const struct shelf *shelf, int tensor)
{
    enum element type = ELEMENT_F32;
    tensor_type_element(shelf_tensor(shelf, tensor)->type, &type);
    return type;
}

bool tensor_has_shape(const struct tensor *tensor, int64_t rows, int64_t columns)
{
    return tensor->rank == 2 && tensor->shape[0] == rows && tensor->shape[1] == columns;
}

bool tensor_holds_floats(const struct tensor *tensor)
{
    enum element type;
    return tensor_type_element(tensor->type, &type);
}
