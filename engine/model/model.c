#include "engine/model/model.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/adapter.h"
#include "engine/model/architecture.h"
#include "engine/model/footprint.h"
#include "engine/model/modules.h"
#include "engine/model/precision.h"
#include "engine/model/source.h"
#include "engine/model/tensor_list.h"

/* Covers the model itself, its few strings, and each table's last page. */
static const int64_t SMALL_ALLOCATIONS = 64 * KIB;

static enum quench_status index_tensors(struct quench_model *model,
                                        const struct module_rules *rules,
                                        struct quench_error *error)
{
    int count = model->checkpoint.tensor_count;
    model->uses = NEW(struct tensor_use, count);
    if (!model->uses)
        return FAIL_MEMORY(error);
    for (int i = 0; i < count; i++)
        model->uses[i] = (struct tensor_use){.first_module = NONE};
    TRY(modules_make(model, rules, error));
    int head = model_module_of(model, QUENCH_ROLE_HEAD);
    model->ties_head = head != NONE && !model->headless &&
                       (rules->stored_head_is_copy || model->modules[head].about.tied);

    struct quench_model_info *info = &model->info;
    const struct checkpoint *stored = checkpoint_stored(&model->checkpoint);
    info->tensor_count = stored->tensor_count;
    for (int i = 0; i < stored->tensor_count; i++)
        info->bytes += stored->tensors[i].bytes;
    for (int i = 0; i < count; i++) {
        const struct tensor *tensor = &model->checkpoint.tensors[i];
        if (model->uses[i].layer < info->layer_count && tensor_type_is_float(tensor->type) &&
            !string_ends_with(tensor->name, ".inv_freq"))
            info->parameters += tensor_elements(tensor);
    }
    for (int i = 0; i < info->module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        if (module->extra)
            continue;
        info->expert_count = (int)max64(info->expert_count, module->expert + 1);
        if (module->role == QUENCH_ROLE_HEAD && rules->stored_head_is_copy && !module->tied)
            info->parameters -= module->rows * module->columns;
        if (module->role == QUENCH_ROLE_EMBEDDING) {
            info->vocabulary_size = module->rows;
            info->hidden_size = info->hidden_size ? info->hidden_size : module->columns;
        }
    }
    return QUENCH_OK;
}

static enum quench_status set_no_forward(struct quench_model *model, char *reason,
                                         struct quench_error *error)
{
    model->info.no_forward = model->no_forward = reason;
    return reason ? QUENCH_OK : FAIL_MEMORY(error);
}

static int find_head(const struct checkpoint *checkpoint, const struct stack *stack, int layers)
{
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        if (tensor->rank != 2 || string_starts_with(tensor->name, stack->prefix))
            continue;
        struct tensor_place place = name_place(tensor->name, stack, layers);
        if (place.role == QUENCH_ROLE_HEAD && !place.extra)
            return i;
    }
    return NONE;
}

/* A tied matrix may be stored under either name, and a decoder without its head. */
static enum quench_status settle_head(struct quench_model *model,
                                      const struct architecture *architecture,
                                      const struct stack *stack, struct quench_error *error)
{
    const struct sublayer *first = architecture->decoder->sublayers;
    const struct weight *embedding = first->ops[sublayer_find(first, OP_EMBED)].weights;
    int head = find_head(&model->checkpoint, stack, model->info.layer_count);
    model->headless =
        head == NONE && !architecture->tied && (source_other_class(model) || !stack->root[0]);
    if (head == NONE || !architecture->tied ||
        weight_find(embedding, &model->checkpoint, stack->root, NONE) != NONE)
        return QUENCH_OK;
    char name[WEIGHT_NAME_SIZE];
    stpcpy(weight_name(embedding, stack->root, NONE, NONE, name), ".weight");
    return checkpoint_rename(&model->checkpoint, head, name, error);
}

static enum quench_status open_known(struct quench_model *model, struct architecture *architecture,
                                     struct quench_error *error)
{
    if (!model->checkpoint.tensor_count) {
        TRY(architecture_derive(architecture, model, error));
        precision_from_tensors(model);
    }
    struct stack stack;
    stack_find(&model->checkpoint, &stack);
    model->info.layer_count = architecture->decoder->layer_count;
    model->info.hidden_size = architecture->decoder->hidden_size;
    TRY(settle_head(model, architecture, &stack, error));
    struct module_rules rules = {.stack = &stack,
                                 .tied = architecture->tied || model->headless,
                                 .stored_head_is_copy = architecture->tied,
                                 .decoder = architecture->decoder};
    TRY(index_tensors(model, &rules, error));
    TRY(architecture_bind(architecture, model, stack.root, error));
    for (int i = 0; i < model->checkpoint.tensor_count; i++)
        if (model->uses[i].unused)
            model->info.parameters -= tensor_elements(&model->checkpoint.tensors[i]);
    model->table_bytes += architecture->decoder_bytes;
    if (architecture->settings.no_forward[0])
        return set_no_forward(model, string_copy(architecture->settings.no_forward), error);
    model->decoder = architecture->decoder;
    architecture->decoder = NULL;
    return QUENCH_OK;
}

/* A whole number from 1 to `most`, or else `absent`. */
static int64_t loose_size(const json_t *config, const char *keys, int64_t most, int64_t absent)
{
    double size = json_number_value(config_first(config, keys));
    return size >= 1 && size <= (double)most ? (int64_t)size : absent;
}

static enum quench_status open_unknown(struct quench_model *model, struct quench_error *error)
{
    struct quench_model_info *info = &model->info;
    struct stack stack;
    stack_find(&model->checkpoint, &stack);
    info->layer_count = (int)loose_size(model->text_config, "num_hidden_layers n_layer num_layers",
                                        MOST_LAYERS, stack.layer_count);
    info->hidden_size =
        loose_size(model->text_config, "hidden_size n_embd d_model", LARGEST_SETTING, 0);
    /* transformers ties by default, and then stores no head. */
    const json_t *tie = config_first(model->config, "tie_word_embeddings");
    struct module_rules rules = {
        .stack = &stack, .tied = !json_is_false(tie), .stored_head_is_copy = json_is_true(tie)};
    TRY(index_tensors(model, &rules, error));
    return set_no_forward(model,
                          string_format("quench has no forward pass for the architecture %s",
                                        model->info.architecture),
                          error);
}

static enum quench_status understand(struct quench_model *model, struct quench_error *error)
{
    memory_trim(); /* so that the parsed index and the tables to come do not add up */
    model->weights = model->plain = weights_of_checkpoint(model);
    precision_from_tensors(model);
    const struct family *family = source_family(model);
    if (!family)
        return open_unknown(model, error);
    struct architecture architecture;
    enum quench_status status = architecture_open(&architecture, family, model, error);
    if (status == QUENCH_OK)
        status = open_known(model, &architecture, error);
    architecture_close(&architecture);
    return status;
}

enum quench_status model_complete(struct quench_model *model, struct quench_error *error)
{
    TRY(understand(model, error));
    model->table_bytes += model->checkpoint.table_bytes + json_footprint(model->config) +
                          model->checkpoint.tensor_count * (int64_t)sizeof(struct tensor_use) +
                          SMALL_ALLOCATIONS;
    model->opening_bytes = max64(model->opening_bytes, model->checkpoint.opening_bytes) +
                           json_footprint(model->config) + SMALL_ALLOCATIONS;
    memory_trim();
    return QUENCH_OK;
}

int model_module_of(const struct quench_model *model, enum quench_role role)
{
    return modules_find(
        model, &(struct quench_module){
                   .role = role, .layer = NONE, .expert = NONE, .block = QUENCH_BLOCK_NONE});
}

void quench_model_close(struct quench_model *model)
{
    if (!model)
        return;
    if (model->adapter) {
        adapter_close(model->adapter);
        free(model);
        return;
    }
    decoder_free(model->decoder);
    checkpoint_close(&model->checkpoint);
    if (model->packed)
        model->close_packed(model->packed);
    json_decref(model->config);
    free(model->uses);
    free(model->modules);
    free(model->names);
    free(model->folder);
    free(model->source);
    free(model->no_forward);
    free(model);
}

const struct quench_model_info *quench_model_info(const struct quench_model *model)
{
    return &model->info;
}

const struct quench_module *quench_model_module(const struct quench_model *model, int index)
{
    return &model->modules[index].about;
}

struct quench_tensor quench_model_tensor(const struct quench_model *model, int index)
{
    const struct tensor *tensor = &checkpoint_stored(&model->checkpoint)->tensors[index];
    return (struct quench_tensor){.name = tensor->name,
                                  .type = tensor_type_name(tensor->type),
                                  .rank = tensor->rank,
                                  .shape = tensor->shape,
                                  .bytes = tensor->bytes};
}
