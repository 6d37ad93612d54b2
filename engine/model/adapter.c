/* Binds every tensor of an adapter to the model's tensor that it changes. */
#include "engine/model/adapter.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/adapter_config.h"
#include "engine/model/footprint.h"
#include "engine/model/source.h"

#define WRONG_MODEL "give the model that the adapter was trained on"
#define UNTIE "merge it with PEFT into a model with tie_word_embeddings off, and convert the result"

enum { NAME_SIZE = LONGEST_TENSOR_NAME + 64 };

struct binding {
    struct adapter *adapter;
    bool *used;                /* for each tensor of the adapter */
    int64_t left, right, rows; /* the most floats that each of the factors needs */
};

/* transformers' names for a model's parts, where its checkpoints keep older ones. */
static const struct {
    const char *loaded, *stored;
} ROOTS[] = {
    {"", ""},
    {"model.language_model.", "language_model.model."},
    {"language_model.model.", "model.language_model."},
    {"lm_head", "language_model.lm_head"},
    {"model.", ""},
    {"transformer.", ""},
};

static int find_in_model(const struct quench_model *model, const char *stem, const char *suffix)
{
    int tensor = NONE;
    for (int i = 0; i < COUNT_OF(ROOTS) && tensor == NONE; i++) {
        char name[2 * NAME_SIZE];
        if (!string_starts_with(stem, ROOTS[i].loaded))
            continue;
        snprintf(name, sizeof name, "%s%s%s", ROOTS[i].stored, stem + strlen(ROOTS[i].loaded),
                 suffix);
        tensor = checkpoint_find(&model->checkpoint, name);
    }
    return tensor;
}

/* NONE unless the head shares the embedding's weights. */
static int tied_head(const struct quench_model *model)
{
    for (int i = 0; i < model->info.module_count; i++)
        if (model->modules[i].about.tied)
            return i;
    return NONE;
}

static enum quench_status find_module(const struct quench_model *model, const char *stem,
                                      int *module, struct quench_error *error)
{
    int tensor = find_in_model(model, stem, ".weight");
    *module = tensor != NONE                      ? model->uses[tensor].first_module
              : string_ends_with(stem, "lm_head") ? tied_head(model)
                                                  : NONE;
    if (*module == NONE || (tensor != NONE && model->checkpoint.tensors[tensor].rank != 2))
        return FAIL_INPUT(error, "it adapts %s, and the model has no such matrix: " WRONG_MODEL,
                          stem);
    return QUENCH_OK;
}

/* Claims the adapter's tensor of that name, which must be [rows, columns], or [columns]. */
static enum quench_status take(const struct binding *binding, const char *stem, const char *suffix,
                               int64_t rows, int64_t columns, int *index,
                               struct quench_error *error)
{
    const struct checkpoint *checkpoint = &binding->adapter->checkpoint;
    char name[2 * NAME_SIZE];
    snprintf(name, sizeof name, ADAPTER_PREFIX "%s%s", stem, suffix);
    *index = checkpoint_find(checkpoint, name);
    if (*index == NONE)
        return FAIL_INPUT(error, "it lacks %s: save it again with PEFT", name);
    const struct tensor *tensor = &checkpoint->tensors[*index];
    binding->used[*index] = true;
    if (tensor_type_is_float(tensor->type) && tensor->rank == 1 + (rows > 0) &&
        tensor->shape[tensor->rank - 1] == columns && (!rows || tensor->shape[0] == rows))
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s is not the %" PRId64 " x %" PRId64 " floats that the model and the rank "
                      "in " ADAPTER_CONFIG " call for: check r, and " WRONG_MODEL,
                      name, max64(rows, 1), columns);
}

static bool has(const struct adapter *adapter, const char *stem, const char *suffix)
{
    char name[2 * NAME_SIZE];
    snprintf(name, sizeof name, ADAPTER_PREFIX "%s%s", stem, suffix);
    return checkpoint_find(&adapter->checkpoint, name) != NONE;
}

static enum quench_status bind_magnitude(const struct binding *binding, const char *stem,
                                         int64_t rows, struct update *update,
                                         struct quench_error *error)
{
    if (update->transposed)
        return FAIL_INPUT(error,
                          "DoRA on %s scales whole columns, which quench cannot do tile by tile: "
                          "merge it with PEFT's merge_and_unload, and convert the result",
                          stem);
    const char *older = ".lora_magnitude_vector.weight";
    return take(binding, stem,
                has(binding->adapter, stem, older) ? older : ".lora_magnitude_vector", 0, rows,
                &update->magnitude, error);
}

static enum quench_status bind_bias(const struct binding *binding, const char *stem, int64_t rows,
                                    float scale, struct quench_error *error)
{
    const struct quench_model *model = binding->adapter->model;
    int bias = find_in_model(model, stem, ".bias");
    if (bias == NONE || tensor_elements(&model->checkpoint.tensors[bias]) != rows)
        return FAIL_INPUT(error,
                          "its lora_bias adds a bias to %s, which has none, so it cannot be "
                          "merged: serve the adapter beside the quantized base",
                          stem);
    struct change *change = &binding->adapter->changes[bias];
    change->scale = scale;
    return take(binding, stem, ".lora_B.bias", 0, rows, &change->addend, error);
}

static enum quench_status bind_update(struct binding *binding, const char *stem, bool embedding,
                                      struct quench_error *error)
{
    struct adapter *adapter = binding->adapter;
    int module;
    TRY(find_module(adapter->model, stem, &module, error));
    if (adapter->update_of[module] != NONE)
        return FAIL_INPUT(error, "it adapts %s twice: save it again with PEFT", stem);
    const struct quench_module *about = &adapter->model->modules[module].about;
    /* The known families have only Linear layers, for which PEFT ignores fan_in_fan_out. */
    struct update update = {.magnitude = NONE,
                            .transposed = embedding ||
                                          (adapter_config_flag(adapter->config, "fan_in_fan_out") &&
                                           !source_family(adapter->model) &&
                                           !adapter->model->modules[module].transposed)};
    int64_t inputs = update.transposed ? about->rows : about->columns;
    int64_t outputs = update.transposed ? about->columns : about->rows;
    TRY(adapter_config_scale(adapter->config, stem, &update, error));
    TRY(take(binding, stem, embedding ? ".lora_embedding_A" : ".lora_A.weight", update.rank, inputs,
             &update.a, error));
    TRY(take(binding, stem, embedding ? ".lora_embedding_B" : ".lora_B.weight", outputs,
             update.rank, &update.b, error));
    if (adapter_config_flag(adapter->config, "use_dora"))
        TRY(bind_magnitude(binding, stem, outputs, &update, error));
    if (has(adapter, stem, ".lora_B.bias"))
        TRY(bind_bias(binding, stem, outputs, update.scale, error));
    if (!RESERVE(adapter->updates, adapter->update_capacity, adapter->update_count + 1))
        return FAIL_MEMORY(error);
    adapter->update_of[module] = (int)adapter->update_count;
    adapter->updates[adapter->update_count++] = update;
    binding->left = max64(binding->left, about->rows * update.rank);
    binding->right = max64(binding->right, update.rank * about->columns);
    binding->rows = max64(binding->rows, update.magnitude == NONE ? 0 : about->rows);
    return QUENCH_OK;
}

/* modules_to_save, trained biases, and the embeddings that PEFT saves beside their adapters. */
static enum quench_status bind_replacement(const struct binding *binding, int index,
                                           struct quench_error *error)
{
    static const char wrapper[] = ".base_layer";
    struct adapter *adapter = binding->adapter;
    const struct tensor *own = &adapter->checkpoint.tensors[index];
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%s", own->name + strlen(ADAPTER_PREFIX));
    char *inner = strstr(name, wrapper);
    if (inner)
        memmove(inner, inner + strlen(wrapper), strlen(inner + strlen(wrapper)) + 1);
    int tensor = find_in_model(adapter->model, name, "");
    if (tensor == NONE && string_ends_with(name, "lm_head.weight") &&
        tied_head(adapter->model) != NONE)
        return FAIL_INPUT(error, "it replaces lm_head, which is tied to the embedding: " UNTIE);
    if (tensor == NONE)
        return FAIL_INPUT(
            error,
            "%s is no tensor of the model, and no part of an update that " ADAPTER_CONFIG
            " describes: " WRONG_MODEL,
            own->name);
    const struct tensor *original = &adapter->model->checkpoint.tensors[tensor];
    if (!tensor_type_is_float(own->type) || !tensor_type_is_float(original->type) ||
        own->rank != original->rank || own->rank > 2 ||
        memcmp(own->shape, original->shape, own->rank * sizeof *own->shape) != 0)
        return FAIL_INPUT(error,
                          "it replaces %s by a tensor of another shape or kind, as after resizing "
                          "the vocabulary: merge it with PEFT, and convert the result",
                          original->name);
    int module = adapter->model->uses[tensor].first_module;
    if (module != NONE && adapter->model->modules[module].transposed)
        return FAIL_INPUT(error,
                          "it replaces the Conv1D %s: merge it with PEFT, and convert the result",
                          original->name);
    adapter->changes[tensor].replacement = index;
    return QUENCH_OK;
}

static enum quench_status bind_tensors(struct binding *binding, struct quench_error *error)
{
    static const char *const first_factors[] = {".lora_A.weight", ".lora_embedding_A"};
    const struct checkpoint *checkpoint = &binding->adapter->checkpoint;
    if (!checkpoint->tensor_count)
        return FAIL_INPUT(error, "it holds no tensors: save it again with PEFT");
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        const char *name = checkpoint->tensors[i].name;
        if (!string_starts_with(name, ADAPTER_PREFIX))
            return FAIL_INPUT(error,
                              "%s does not start with " ADAPTER_PREFIX " as PEFT's names do: "
                              "save it with save_pretrained",
                              name);
        name += strlen(ADAPTER_PREFIX);
        for (int kind = 0; kind < COUNT_OF(first_factors); kind++) {
            char stem[NAME_SIZE];
            if (!string_ends_with(name, first_factors[kind]))
                continue;
            snprintf(stem, sizeof stem, "%.*s", (int)(strlen(name) - strlen(first_factors[kind])),
                     name);
            TRY(bind_update(binding, stem, kind == 1, error));
        }
    }
    for (int i = 0; i < checkpoint->tensor_count; i++)
        if (!binding->used[i])
            TRY(bind_replacement(binding, i, error));
    return QUENCH_OK;
}

static enum quench_status open_factors(const struct binding *binding, struct quench_error *error)
{
    struct adapter *adapter = binding->adapter;
    int64_t count = binding->left + binding->right + binding->rows;
    struct factors *factors = adapter->factors = NEW(struct factors, 1);
    if (!factors)
        return FAIL_MEMORY(error);
    *factors = (struct factors){PTHREAD_MUTEX_INITIALIZER, NONE, .left = NEW(float, count)};
    if (!factors->left)
        return FAIL_MEMORY(error);
    factors->right = factors->left + binding->left;
    factors->magnitudes = factors->right + binding->right;
    adapter->table_bytes += count * (int64_t)sizeof(float);
    return QUENCH_OK;
}

/* Trainers save the tokenizer beside the adapter, with any tokens and template that they added. */
static enum quench_status check_side_files(struct adapter *adapter, struct quench_error *error)
{
    static const char *const other_weights[] = {"non_lora_trainables.bin", "trainable_params.bin",
                                                "new_embeddings.safetensors", "new_embeddings.bin"};
    const char *folder = adapter->folder;
    for (int i = 0; i < COUNT_OF(other_weights); i++)
        if (folder_has(folder, other_weights[i]))
            return FAIL_INPUT(error,
                              "%s holds trained weights that PEFT does not load: merge the adapter "
                              "with the program that trained it, and convert the result",
                              other_weights[i]);
    json_t *settings = NULL;
    if (folder_has(folder, "tokenizer_config.json"))
        TRY(folder_load_json(folder, "tokenizer_config.json", &settings, error));
    adapter->hides[MODEL_FILE_VOCABULARY] = folder_has(folder, "tokenizer.json");
    adapter->hides[MODEL_FILE_TOKENIZER_CONFIG] = settings != NULL;
    adapter->hides[MODEL_FILE_TEMPLATE] =
        folder_has(folder, "chat_template.jinja") || json_member(settings, "chat_template");
    adapter->checkpoint.opening_bytes += 2 * json_footprint(settings);
    json_decref(settings);
    return QUENCH_OK;
}

static enum quench_status load(struct adapter *adapter, const char *folder,
                               struct quench_error *error)
{
    const struct quench_model_info *info = &adapter->model->info;
    TRY(adapter_config_load(folder, &adapter->config, error));
    if (!folder_has(folder, ADAPTER_WEIGHTS))
        return FAIL_INPUT(error, "there is no " ADAPTER_WEIGHTS " there: download it, or save the "
                                 "adapter again with safe_serialization=True");
    TRY(checkpoint_open_file(folder, ADAPTER_WEIGHTS, &adapter->checkpoint, error));
    adapter->folder = string_copy(folder);
    adapter->update_of = NEW(int, info->module_count);
    adapter->changes = NEW(struct change, info->tensor_count);
    if (!adapter->folder || !adapter->update_of || !adapter->changes)
        return FAIL_MEMORY(error);
    TRY(check_side_files(adapter, error));
    for (int i = 0; i < info->module_count; i++)
        adapter->update_of[i] = NONE;
    for (int i = 0; i < info->tensor_count; i++)
        adapter->changes[i] = (struct change){NONE, NONE, 0};
    struct binding binding = {adapter, .used = NEW(bool, adapter->checkpoint.tensor_count)};
    enum quench_status status = binding.used ? bind_tensors(&binding, error) : FAIL_MEMORY(error);
    free(binding.used);
    TRY(status);
    adapter->table_bytes = adapter->checkpoint.table_bytes + json_footprint(adapter->config) +
                           info->module_count * (int64_t)sizeof(int) +
                           info->tensor_count * (int64_t)sizeof(struct change) +
                           adapter->update_capacity * (int64_t)sizeof(struct update);
    return open_factors(&binding, error);
}

enum quench_status adapter_open(const char *folder, const struct quench_model *model,
                                struct adapter **result, struct quench_error *error)
{
    struct adapter *adapter = NEW(struct adapter, 1);
    *result = NULL;
    if (!adapter)
        return FAIL_MEMORY(error);
    adapter->model = model;
    enum quench_status status = load(adapter, folder, error);
    if (status == QUENCH_OK) {
        *result = adapter;
    } else {
        error_prefix(error, "the adapter %s", folder);
        adapter_close(adapter);
    }
    return status;
}

void adapter_close(struct adapter *adapter)
{
    if (!adapter)
        return;
    if (adapter->factors)
        free(adapter->factors->left);
    checkpoint_close(&adapter->checkpoint);
    json_decref(adapter->config);
    free(adapter->folder);
    free(adapter->factors);
    free(adapter->update_of);
    free(adapter->updates);
    free(adapter->changes);
    free(adapter);
}

enum quench_status model_merge(const struct quench_model *base, const char *adapter_folder,
                               struct quench_model **result, struct quench_error *error)
{
    struct adapter *adapter;
    *result = NULL;
    TRY(adapter_open(adapter_folder, base, &adapter, error));
    int head = tied_head(base);
    if (head != NONE && (adapter->update_of[head] != NONE ||
                         adapter_touches(adapter, base->modules[head].tensor))) {
        adapter_close(adapter);
        return FAIL_INPUT(error,
                          "the adapter %s changes the embedding or lm_head, which are tied, so a "
                          "merge would change both: " UNTIE,
                          adapter_folder);
    }
    struct quench_model *merged = *result = NEW(struct quench_model, 1);
    if (!merged) {
        adapter_close(adapter);
        return FAIL_MEMORY(error);
    }
    *merged = *base;
    adapter->merges = true;
    merged->adapter = adapter;
    merged->weights = weights_with_adapter(&base->weights, adapter);
    merged->table_bytes += adapter->table_bytes;
    merged->opening_bytes = max64(base->opening_bytes, adapter->checkpoint.opening_bytes);
    return QUENCH_OK;
}
