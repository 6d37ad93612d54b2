#include "engine/model/resized.h"

#include <assert.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/settings.h"
#include "engine/model/tensor_list.h"

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct quench_module *about = &source->inner->model->modules[module].about;
    int64_t stored = max64(0, min64(rows, about->rows - first_row));
    *type = ELEMENT_F32;
    if (stored)
        TRY(weights_read_rows(source->inner, module, first_row, stored, values, type, error));
    int64_t row_bytes = about->columns * element_bytes(*type);
    memset((char *)values + stored * row_bytes, 0, (size_t)((rows - stored) * row_bytes));
    return QUENCH_OK;
}

static enum quench_status read_floats(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    const struct quench_model *base = source->inner->model;
    int own = checkpoint_find(&base->checkpoint, source->model->checkpoint.tensors[tensor].name);
    own = own != NONE ? own : base->modules[model_module_of(base, QUENCH_ROLE_HEAD)].tensor;
    int64_t stored =
        max64(0, min64(count, tensor_elements(&base->checkpoint.tensors[own]) - first));
    memset(values + stored, 0, (size_t)(count - stored) * sizeof *values);
    return stored ? weights_read_floats(source->inner, own, first, values, stored, error)
                  : QUENCH_OK;
}

/* The embedding, the head and its bias, and the copies of them in prediction layers. */
static bool has_row_for_each_token(const struct quench_model *base, int index)
{
    const struct tensor *tensor = &base->checkpoint.tensors[index];
    int module = base->uses[index].first_module, head = model_module_of(base, QUENCH_ROLE_HEAD);
    return (module != NONE &&
            (module == head || module == model_module_of(base, QUENCH_ROLE_EMBEDDING))) ||
           (head != NONE && index == base->modules[head].bias) ||
           (tensor->shape[0] == base->info.vocabulary_size &&
            name_matches(tensor->name, "*.embed_tokens.weight *.head.weight"));
}

static enum quench_status list_tensors(struct quench_model *model, const struct quench_model *base,
                                       int64_t vocabulary, bool untie, struct quench_error *error)
{
    struct tensor_list list = {0};
    int head = model_module_of(base, QUENCH_ROLE_HEAD);
    for (int i = 0; i < base->checkpoint.tensor_count; i++) {
        struct tensor tensor = base->checkpoint.tensors[i];
        tensor.origin = base->checkpoint.stored ? tensor.origin : i;
        if (has_row_for_each_token(base, i)) {
            tensor.shape[0] = vocabulary;
            tensor.origin = tensor.shard = NONE;
            list.failed |= !tensor_measure(&tensor);
        }
        tensor_list_add(&list, &tensor);
        tensor.name = "lm_head.weight";
        if (untie && base->modules[head].about.tied && base->modules[head].tensor == i)
            tensor_list_add(&list, &tensor);
    }
    model->checkpoint.stored = checkpoint_stored(&base->checkpoint);
    enum quench_status status = tensor_list_finish(&list, &model->checkpoint, error);
    tensor_list_free(&list);
    return status;
}

static bool edit_config(struct quench_model *model, const struct quench_model *base,
                        int64_t vocabulary, bool untie)
{
    model->config = json_deep_copy(base->config);
    model->text_config = base->text_config == base->config
                             ? model->config
                             : config_first(model->config, TEXT_CONFIG_KEYS);
    json_t *parts[] = {model->text_config, model->config};
    bool failed = !model->config;
    for (int i = 0; !failed && i < COUNT_OF(parts); i++) {
        if (i == 0 || json_object_get(parts[i], "vocab_size"))
            failed |= json_object_set_new(parts[i], "vocab_size", json_integer(vocabulary)) != 0;
        failed |= untie && json_object_set_new(parts[i], "tie_word_embeddings", json_false());
    }
    return !failed;
}

enum quench_status model_resize(const struct quench_model *base, int64_t vocabulary, bool untie,
                                struct quench_model **result, struct quench_error *error)
{
    *result = NULL;
    if (base->decoder && base->decoder->merged_count)
        return FAIL_INPUT(error,
                          "the n-gram tables of %s were trained on its own vocabulary: give an "
                          "adapter that adds no tokens",
                          base->info.source);
    struct quench_model *model = *result = NEW(struct quench_model, 1);
    if (!model || !edit_config(model, base, vocabulary, untie) ||
        !(model->folder = string_copy(base->folder)))
        return FAIL_MEMORY(error);
    model->info = (struct quench_model_info){.source = base->info.source,
                                             .architecture = base->info.architecture,
                                             .has_weights = base->info.has_weights};
    model->float_type = base->float_type;
    TRY(list_tensors(model, base, vocabulary, untie, error));
    TRY(model_complete(model, error));
    assert(model->info.module_count == base->info.module_count);
    model->info.type = base->info.type;
    model->weights = (struct weight_source){model, &base->weights, .read_rows = read_rows,
                                            .read_floats = read_floats};
    for (int i = 0; i < model->info.module_count; i++) {
        if (model->modules[i].about.rows != base->modules[i].about.rows)
            continue;
        model->modules[i].source = base->modules[i].source;
        model->modules[i].about.source_scheme = base->modules[i].about.source_scheme;
    }
    return QUENCH_OK;
}
