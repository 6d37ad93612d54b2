/* The tensors of a quantized model of which only config.json is here. */
#include <fnmatch.h>
#include <string.h>

#include "engine/formats/hf/unpacking.h"
#include "engine/model/regex.h"
#include "engine/model/settings.h"
#include "engine/model/tensor_list.h"

/* A layer's experts are taken to be stored alike. */
struct prediction {
    struct stored_tensor tensors[ITEM_MAX_TENSORS];
    int count;
};

/* Each tool has its own key, and its own way to match: whole words of a name, globs or patterns. */
static enum quench_status find_kept(const json_t *config, const char *name, bool *kept,
                                    struct quench_error *error)
{
    const json_t *list =
        config_first(config, "modules_to_not_convert ignored_layers exclude_modules ignore");
    *kept = false;
    for (size_t i = 0; i < json_array_size(list) && !*kept; i++) {
        const char *entry = json_string_value(json_array_get(list, i)), *at;
        char glob[TENSOR_NAME_ROOM];
        if (!entry || !*entry || strlen(entry) > LONGEST_TENSOR_NAME)
            continue;
        if (string_starts_with(entry, "re:")) {
            TRY(regex_match(entry + strlen("re:"), name, kept, error));
        } else if (strchr(entry, '*')) {
            stpcpy(stpcpy(glob, entry), ".*");
            *kept = fnmatch(entry, name, 0) == 0 || fnmatch(glob, name, 0) == 0;
        } else if ((at = strstr(name, entry))) {
            *kept = (at == name || at[-1] == '.') && strchr(".", at[strlen(entry)]);
        }
    }
    return QUENCH_OK;
}

static enum quench_status predict(const struct packed_folder *folder,
                                  const struct quench_module *module, struct prediction *result,
                                  struct quench_error *error)
{
    bool kept = module->block == QUENCH_BLOCK_NONE || module_is_router(module);
    result->count = 0;
    if (!kept)
        TRY(find_kept(folder->quantization, module->name, &kept, error));
    return kept
               ? QUENCH_OK
               : folder->unpacking->predict(folder, module, result->tensors, &result->count, error);
}

static void add(struct tensor_list *list, const char *stem, const char *suffix,
                const struct stored_tensor *stored, int64_t slabs)
{
    char name[2 * TENSOR_NAME_ROOM];
    struct tensor tensor = {.name = name, .type = stored->type, .shard = -1};
    stpcpy(stpcpy(name, stem), suffix);
    if (slabs)
        tensor.shape[tensor.rank++] = slabs;
    for (int axis = 0; axis < stored->rank; axis++)
        tensor.shape[tensor.rank++] = stored->shape[axis];
    tensor_measure(&tensor); /* it is smaller than the derived one */
    tensor_list_add(list, &tensor);
}

static enum quench_status add_stack(const struct packed_folder *folder,
                                    const struct quench_model *plain, const struct module *first,
                                    struct tensor_list *list, struct quench_error *error)
{
    const struct tensor *tensor = &plain->checkpoint.tensors[first->tensor];
    struct quench_module slab = first->about;
    struct prediction stack;
    slab.rows = tensor->shape[first->transposed ? 2 : 1];
    TRY(predict(folder, &slab, &stack, error));
    for (int i = 0; i < stack.count; i++) {
        const char *suffix = stack.tensors[i].suffix;
        add(list, tensor->name, suffix + (string_starts_with(suffix, ".weight") ? 7 : 0),
            &stack.tensors[i], tensor->shape[0]);
    }
    if (!stack.count)
        tensor_list_add(list, tensor);
    return QUENCH_OK;
}

static enum quench_status list_tensors(const struct packed_folder *folder,
                                       const struct quench_model *plain, struct tensor_list *list,
                                       struct quench_error *error)
{
    struct prediction by_role[QUENCH_ROLE_COUNT];
    /* The other tools store each expert by itself. */
    bool keeps_stacks = json_says(folder->quantization, "quant_method", "fp8") ||
                        json_says(folder->quantization, "quant_method", "mxfp4");
    for (int i = 0; i < plain->info.module_count; i++) {
        const struct module *module = &plain->modules[i];
        const struct tensor *tensor = &plain->checkpoint.tensors[module->tensor];
        struct prediction *own = &by_role[module->about.role];
        bool first = plain->uses[module->tensor].first_module == i;
        if (tensor->rank == 3 && keeps_stacks) {
            TRY(first ? add_stack(folder, plain, module, list, error) : QUENCH_OK);
            continue;
        }
        if (module->about.expert <= 0)
            TRY(predict(folder, &module->about, own, error));
        for (int piece = 0; piece < own->count; piece++)
            add(list, module->about.name, own->tensors[piece].suffix, &own->tensors[piece], 0);
        struct stored_tensor floats =
            stored_matrix(".weight", tensor->type, module->about.rows, module->about.columns);
        if (!own->count && !module->about.tied)
            add(list, module->about.name, floats.suffix, &floats, 0);
    }
    for (int i = 0; i < plain->checkpoint.tensor_count; i++)
        if (plain->uses[i].first_module == NONE)
            tensor_list_add(list, &plain->checkpoint.tensors[i]);
    return QUENCH_OK;
}

enum quench_status packed_folder_predict(const struct packed_folder *folder,
                                         const struct quench_model *plain,
                                         struct checkpoint *checkpoint, struct quench_error *error)
{
    if (!folder->unpacking->predict)
        return FAIL_INPUT(error,
                          "quench cannot work out the tensors of a model in %s from config.json "
                          "alone: download its weights",
                          folder->unpacking->methods);
    struct tensor_list list = {0};
    /* DeepSeek V4 has this key beside its quantization_config, and V4.1 in it. */
    struct packed_folder whole = *folder;
    json_t *experts = json_member(plain->config, "expert_dtype");
    whole.quantization = json_copy(folder->quantization);
    enum quench_status status =
        !whole.quantization ||
                (experts && json_object_set(whole.quantization, "expert_dtype", experts))
            ? FAIL_MEMORY(error)
            : list_tensors(&whole, plain, &list, error);
    json_decref(whole.quantization);
    if (status == QUENCH_OK)
        status = tensor_list_finish(&list, checkpoint, error);
    tensor_list_free(&list);
    return status;
}
