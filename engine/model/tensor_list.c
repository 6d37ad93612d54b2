#include "engine/model/tensor_list.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/fingerprint.h"

/* Low enough that sizes summed over a whole model, even in bits, stay far from overflow. */
static const int64_t MOST_BYTES = INT64_C(1) << 48;

bool tensor_measure(struct tensor *tensor)
{
    int64_t bound = tensor_type_bytes(tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 0 ||
            __builtin_mul_overflow(bound, max64(tensor->shape[axis], 1), &bound))
            return false;
    }
    tensor->bytes = tensor_elements(tensor) * tensor_type_bytes(tensor->type);
    return bound <= MOST_BYTES;
}

void tensor_list_add(struct tensor_list *list, const struct tensor *tensor)
{
    if (list->count == MOST_TENSORS || !RESERVE(list->tensors, list->capacity, list->count + 1)) {
        list->failed = true;
        return;
    }
    list->tensors[list->count++] = *tensor;
    builder_append(&list->names, tensor->name, (int64_t)strlen(tensor->name) + 1);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct tensor *)a)->name, ((const struct tensor *)b)->name);
}

enum quench_status tensor_list_finish(struct tensor_list *list, struct checkpoint *checkpoint,
                                      struct quench_error *error)
{
    if (list->failed && list->count == MOST_TENSORS)
        return FAIL_INPUT(error, "the model has over %d tensors, more than quench takes",
                          MOST_TENSORS);
    int64_t name_bytes = list->names.length;
    checkpoint->names = memory_shrink(builder_finish(&list->names), name_bytes + 1);
    list->names = (struct builder){0};
    if (list->failed || !checkpoint->names)
        return FAIL_MEMORY(error);

    const char *name = checkpoint->names;
    int64_t total = 0;
    for (int64_t i = 0; i < list->count; i++, name += strlen(name) + 1) {
        list->tensors[i].name = name;
        total += list->tensors[i].bytes;
        if (total > MOST_BYTES)
            return FAIL_INPUT(error, "the model is over %s, more than quench takes",
                              quench_format_size(MOST_BYTES).text);
    }
    if (list->count)
        qsort(list->tensors, (size_t)list->count, sizeof *list->tensors, by_name);
    int64_t tensor_bytes = list->count * (int64_t)sizeof(struct tensor);
    checkpoint->tensors = memory_shrink(list->tensors, tensor_bytes);
    checkpoint->tensor_count = (int)list->count;
    list->tensors = NULL;

    /* Growing may copy an array, and qsort takes less. */
    int64_t bytes = tensor_bytes + name_bytes;
    checkpoint->table_bytes += bytes + list->count * RUNNING_HASH_BYTES_PER_TENSOR;
    checkpoint->opening_bytes += bytes;
    return QUENCH_OK;
}

void tensor_list_free(struct tensor_list *list)
{
    free(list->tensors);
    free(list->names.text);
    *list = (struct tensor_list){0};
}
