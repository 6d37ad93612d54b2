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

enum quench_status checkpoint_rename(struct checkpoint *checkpoint, int tensor, const char *name,
                                     struct quench_error *error)
{
    struct tensor_list list = {0};
    checkpoint->tensors[tensor].name = name;
    for (int i = 0; i < checkpoint->tensor_count; i++)
        tensor_list_add(&list, &checkpoint->tensors[i]);
    free(checkpoint->tensors);
    free(checkpoint->names);
    checkpoint->tensors = NULL;
    checkpoint->names = NULL;
    checkpoint->tensor_count = 0;
    enum quench_status status = tensor_list_finish(&list, checkpoint, error);
    tensor_list_free(&list);
    return status;
}

/* These wrap the whole model, so they start every name. */
static const char *const OUTER_WRAPPERS[] = {"module.", "_module.", "_forward_module.",
                                             "base_model.model."};
/* These wrap any module. */
static const char *const WRAPPERS[] = {"_orig_mod.", "_fsdp_wrapped_module.",
                                       "_checkpoint_wrapped_module.", "base_layer."};
/* PEFT keeps a layer's own weights under these, and the adapter's beside them. */
static const char *const ADAPTED[] = {".base_layer.", ".original_module."};

static size_t wrapper_length(const char *name, const char *const *wrappers, int count)
{
    for (int i = 0; i < count; i++)
        if (string_starts_with(name, wrappers[i]))
            return strlen(wrappers[i]);
    return 0;
}

/* Names are sorted, so an adapter's tensor lies next to one of its layer's. */
static const char *adapter_beside(const struct checkpoint *checkpoint, int index)
{
    const char *name = checkpoint->tensors[index].name;
    for (int i = 0; i < COUNT_OF(ADAPTED); i++) {
        const char *word = strstr(name, ADAPTED[i]);
        for (int j = index ? index - 1 : 1; word && j <= index + 1 && j < checkpoint->tensor_count;
             j++) {
            const char *other = checkpoint->tensors[j].name;
            if (strncmp(name, other, (size_t)(word + 1 - name)) == 0 && !strstr(other, ADAPTED[i]))
                return other;
        }
    }
    return NULL;
}

static bool unwrap_name(char *name)
{
    bool changed = false;
    for (char *word = name, *dot; (dot = strchr(word, '.'));) {
        size_t length = wrapper_length(word, WRAPPERS, COUNT_OF(WRAPPERS));
        if (length)
            memmove(word, word + length, strlen(word + length) + 1);
        else
            word = dot + 1;
        changed |= length > 0;
    }
    return changed;
}

enum quench_status checkpoint_unwrap(struct checkpoint *checkpoint, struct quench_error *error)
{
    struct tensor *tensors = checkpoint->tensors;
    int count = checkpoint->tensor_count;
    for (int i = 0; i < count; i++)
        if (adapter_beside(checkpoint, i))
            return FAIL_INPUT(error,
                              "%s is of a PEFT adapter, stored beside %s without its settings: "
                              "save the model after merge_and_unload, or give the base model and "
                              "--adapter",
                              adapter_beside(checkpoint, i), tensors[i].name);
    bool changed = false;
    for (int i = 0; i < count; i++)
        changed |= unwrap_name(checkpoint->names + (tensors[i].name - checkpoint->names));
    if (changed)
        qsort(tensors, (size_t)count, sizeof *tensors, by_name);
    for (int i = 1; changed && i < count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return FAIL_INPUT(error,
                              "%s is stored twice, once under a wrapper's prefix such as %s: "
                              "remove the stale copy",
                              tensors[i].name, WRAPPERS[0]);
    while (count) {
        size_t length = wrapper_length(tensors[0].name, OUTER_WRAPPERS, COUNT_OF(OUTER_WRAPPERS));
        if (!length || strncmp(tensors[0].name, tensors[count - 1].name, length) != 0)
            break;
        for (int i = 0; i < count; i++)
            tensors[i].name += length;
    }
    return QUENCH_OK;
}
