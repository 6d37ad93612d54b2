/* Binds every tensor of an adapter to the model's tensor that it changes. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/adapter_config.h"
#include "engine/model/modules.h"
#include "engine/model/source.h"

#define WRONG_MODEL "give the model that the adapter was trained on"
#define TOKENS ".token_adapter.trainable_tokens_delta"

enum { NAME_SIZE = LONGEST_TENSOR_NAME + 64 };

struct binding {
    struct adapter *adapter;
    bool *used;                           /* for each tensor of the adapter */
    int64_t left, right, rows, stacks[2]; /* the most floats that each of the factors needs */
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

/* transformers renames some routers and stacks all experts, so those are found by their layer. */
static int find_in_layer(const struct quench_model *model, const char *stem, int expert,
                         enum quench_role role)
{
    const char *number = stem + name_stack_length(stem);
    struct quench_module place = {.layer = atoi(number),
                                  .expert = expert,
                                  .role = role,
                                  .block =
                                      expert == NONE ? QUENCH_BLOCK_MLP : QUENCH_BLOCK_EXPERTS};
    return *number && place.layer < model->info.layer_count ? modules_find(model, &place) : NONE;
}

static enum quench_status find_module(const struct quench_model *model, const char *stem,
                                      int *module, struct quench_error *error)
{
    int tensor = find_in_model(model, stem, ".weight");
    if (tensor != NONE)
        *module = model->uses[tensor].first_module;
    else if (name_matches(stem, "*.gate *.router"))
        *module = find_in_layer(model, stem, NONE, QUENCH_ROLE_ROUTER);
    else
        *module =
            string_ends_with(stem, "lm_head") ? model_module_of(model, QUENCH_ROLE_HEAD) : NONE;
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

static enum quench_status add_update(struct binding *binding, const char *stem, int module,
                                     const struct update *update, struct quench_error *error)
{
    struct adapter *adapter = binding->adapter;
    const struct quench_module *about = &adapter->model->modules[module].about;
    if (adapter->update_of[module] != NONE)
        return FAIL_INPUT(error, "it adapts %s twice: save it again with PEFT", stem);
    if (!RESERVE(adapter->updates, adapter->update_capacity, adapter->update_count + 1))
        return FAIL_MEMORY(error);
    adapter->update_of[module] = (int)adapter->update_count;
    adapter->updates[adapter->update_count++] = *update;
    binding->left = max64(binding->left, about->rows * update->rank);
    binding->right = max64(binding->right, update->rank * about->columns);
    binding->rows = max64(binding->rows, update->magnitude == NONE ? 0 : about->rows);
    return QUENCH_OK;
}

/* PEFT wraps the experts once for each of target_parameters, down_proj outermost. */
static enum quench_status bind_experts(struct binding *binding, const char *stem,
                                       struct quench_error *error)
{
    struct adapter *adapter = binding->adapter;
    const struct quench_model *model = adapter->model;
    bool outer = string_ends_with(stem, "experts");
    bool down = outer && adapter_config_lists(adapter->config, "target_parameters", "*down_proj");
    /* One expert's modules that the parameter holds, in the order of its rows. */
    int parts[3], count = 0;
    int64_t outputs = 0;
    static const enum quench_role roles[] = {QUENCH_ROLE_GATE, QUENCH_ROLE_UP, QUENCH_ROLE_GATE_UP,
                                             QUENCH_ROLE_DOWN};
    for (int i = down ? 3 : 0; i < (down ? 4 : 3); i++)
        if ((parts[count] = find_in_layer(model, stem, 0, roles[i])) != NONE)
            outputs += model->modules[parts[count++]].about.rows;
    if (!count)
        return FAIL_INPUT(error, "it adapts %s, and the model has no such experts: " WRONG_MODEL,
                          stem);
    const struct quench_module *first = &model->modules[parts[0]].about;
    struct update update = {.magnitude = NONE, .experts = model->info.expert_count};
    char parameter[NAME_SIZE];
    snprintf(parameter, sizeof parameter, "%.*s.%s",
             (int)(strlen(stem) - (outer ? 0 : strlen(".base_layer"))), stem,
             down                            ? "down_proj"
             : first->role == QUENCH_ROLE_UP ? "up_proj"
                                             : "gate_up_proj");
    TRY(adapter_config_scale(adapter->config, parameter, &update, error));
    int64_t ranks = update.experts * update.rank;
    TRY(take(binding, stem, ".lora_A.weight", ranks, first->columns, &update.a, error));
    TRY(take(binding, stem, ".lora_B.weight", outputs, ranks, &update.b, error));
    binding->stacks[down] = max64(binding->stacks[down], outputs * ranks);
    for (int i = 0; i < count; i++) {
        const struct quench_module *part = &model->modules[parts[i]].about;
        for (int expert = 0; expert < update.experts; expert++) {
            int module = find_in_layer(model, stem, expert, part->role);
            if (module == NONE || model->modules[module].about.rows != part->rows ||
                model->modules[module].about.columns != first->columns)
                return FAIL_INPUT(error, "the experts under %s are not all alike: " WRONG_MODEL,
                                  stem);
            TRY(add_update(binding, stem, module, &update, error));
        }
        update.first_output += part->rows;
    }
    return QUENCH_OK;
}

static enum quench_status bind_update(struct binding *binding, const char *stem, bool embedding,
                                      struct quench_error *error)
{
    struct adapter *adapter = binding->adapter;
    if (name_matches(stem, "*.experts *.experts.base_layer"))
        return bind_experts(binding, stem, error);
    int module;
    TRY(find_module(adapter->model, stem, &module, error));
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
    return add_update(binding, stem, module, &update, error);
}

/* The tensor that holds the module `stem`; the embedding's for a tied head. */
static int find_weight(const struct quench_model *model, const char *stem, const char *suffix)
{
    int tensor = find_in_model(model, stem, suffix),
        head = model_module_of(model, QUENCH_ROLE_HEAD);
    bool is_head = string_ends_with(stem, *suffix ? "lm_head" : "lm_head.weight");
    return tensor == NONE && is_head && head != NONE ? model->modules[head].tensor : tensor;
}

/* Rows that were trained whole: trainable_token_indices. */
static enum quench_status bind_tokens(const struct binding *binding, const char *stem,
                                      struct quench_error *error)
{
    struct adapter *adapter = binding->adapter;
    int tensor = find_weight(adapter->model, stem, ".weight");
    if (tensor == NONE || adapter->model->checkpoint.tensors[tensor].rank != 2)
        return FAIL_INPUT(error, "it adapts %s, and the model has no such matrix: " WRONG_MODEL,
                          stem);
    const int64_t *shape = adapter->model->checkpoint.tensors[tensor].shape;
    struct change *change = &adapter->changes[tensor];
    TRY(adapter_config_tokens(adapter->config, stem, shape[0], &change->token_ids, error));
    return take(binding, stem, TOKENS, (int64_t)json_array_size(change->token_ids), shape[1],
                &change->tokens, error);
}

/* Takes PEFT's wrappers out of the name. True if it is the layer's own weight, under them all. */
static bool unwrap(char *name)
{
    static const char *const wrappers[] = {".modules_to_save.", ".token_adapter.", ".base_layer.",
                                           ".original_module."};
    bool original = false;
    for (int i = 0; i < COUNT_OF(wrappers); i++) {
        char *word = strstr(name, wrappers[i]);
        size_t length = strlen(wrappers[i]) - 1;
        if (word)
            memmove(word, word + length, strlen(word + length) + 1);
        original |= word && i > 0;
    }
    return original;
}

static int replaced_tensor(const struct adapter *adapter, int index, bool *original)
{
    const char *own = adapter->checkpoint.tensors[index].name;
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%s",
             string_starts_with(own, ADAPTER_PREFIX) ? own + strlen(ADAPTER_PREFIX) : own);
    *original = unwrap(name);
    return find_weight(adapter->model, name, "");
}

int64_t adapter_vocabulary(const struct adapter *adapter)
{
    const struct quench_model *model = adapter->model;
    for (int i = 0; i < adapter->checkpoint.tensor_count; i++) {
        const struct tensor *own = &adapter->checkpoint.tensors[i];
        bool original;
        int tensor = replaced_tensor(adapter, i, &original);
        int module = tensor == NONE ? NONE : model->uses[tensor].first_module;
        if (module != NONE && module == model_module_of(model, QUENCH_ROLE_EMBEDDING) &&
            own->rank == 2 && own->shape[0] > 0)
            return own->shape[0];
    }
    return model->info.vocabulary_size;
}

/* modules_to_save, trained biases, and the embeddings that PEFT saves beside their adapters. */
static enum quench_status bind_replacement(const struct binding *binding, int index,
                                           struct quench_error *error)
{
    struct adapter *adapter = binding->adapter;
    const struct tensor *own = &adapter->checkpoint.tensors[index];
    bool original;
    int tensor = replaced_tensor(adapter, index, &original);
    if (tensor == NONE && name_matches(own->name, "*.score.* *.classifier.* *.qa_outputs.*"))
        return FAIL_INPUT(error,
                          "it adds the head %s, which the model lacks: save the base under that "
                          "head's class, such as AutoModelForSequenceClassification, and give that",
                          own->name);
    if (tensor == NONE)
        return FAIL_INPUT(
            error,
            "%s is no tensor of the model, and no part of an update that " ADAPTER_CONFIG
            " describes: " WRONG_MODEL,
            own->name);
    const struct tensor *replaced = &adapter->model->checkpoint.tensors[tensor];
    if (!tensor_type_is_float(own->type) || !tensor_type_is_float(replaced->type) ||
        own->rank != replaced->rank || own->rank > 2 ||
        memcmp(own->shape, replaced->shape, own->rank * sizeof *own->shape) != 0)
        return FAIL_INPUT(error,
                          "it replaces %s by a tensor of another shape or kind: " WRONG_MODEL,
                          replaced->name);
    int module = adapter->model->uses[tensor].first_module;
    if (module != NONE && adapter->model->modules[module].transposed)
        return FAIL_INPUT(error,
                          "it replaces the Conv1D %s: merge it with PEFT, and convert the result",
                          replaced->name);
    struct change *change = &adapter->changes[tensor];
    change->original = original ? index : change->original;
    if (!original || change->replacement == NONE)
        change->replacement = index;
    return QUENCH_OK;
}

/* In a tied base, what lies under PEFT's wrappers is one matrix, whichever name saved it. */
static void share_tied(struct change *embedding, struct change *head, bool still_tied)
{
    if (head->replacement == NONE)
        head->replacement = still_tied ? embedding->replacement : embedding->original;
    if (embedding->replacement == NONE)
        embedding->replacement = still_tied ? head->replacement : head->original;
    if (head->tokens == NONE) {
        head->tokens = embedding->tokens;
        head->token_ids = embedding->token_ids;
    }
}

static enum quench_status check_tables(const struct adapter *adapter,
                                       const struct quench_model *base, struct quench_error *error)
{
    const struct quench_model *model = adapter->model;
    int tables[] = {model_module_of(model, QUENCH_ROLE_EMBEDDING),
                    model_module_of(model, QUENCH_ROLE_HEAD)};
    if (tables[0] == NONE || tables[1] == NONE)
        return QUENCH_OK;
    struct change *embedding = &adapter->changes[model->modules[tables[0]].tensor],
                  *head = &adapter->changes[model->modules[tables[1]].tensor];
    if (base->ties_head)
        share_tied(embedding, head, model->ties_head);
    if (model->info.vocabulary_size > base->info.vocabulary_size && head->replacement == NONE)
        return FAIL_INPUT(error, "it adds tokens to the embedding, and lacks the head's rows for "
                                 "them: save it again with save_embedding_layers=True");
    return QUENCH_OK;
}

static enum quench_status bind_tensors(struct binding *binding, struct quench_error *error)
{
    static const char *const first_factors[] = {".lora_A.weight", ".lora_embedding_A", TOKENS};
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
            TRY(kind == 2 ? bind_tokens(binding, stem, error)
                          : bind_update(binding, stem, kind == 1, error));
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
    int64_t count =
        binding->left + binding->right + binding->rows + binding->stacks[0] + binding->stacks[1];
    struct factors *factors = adapter->factors = NEW(struct factors, 1);
    if (!factors)
        return FAIL_MEMORY(error);
    *factors = (struct factors){PTHREAD_MUTEX_INITIALIZER, NONE, .left = NEW(float, count),
                                .stacked = {NONE, NONE}};
    if (!factors->left)
        return FAIL_MEMORY(error);
    factors->right = factors->left + binding->left;
    factors->magnitudes = factors->right + binding->right;
    factors->stacks[0] = factors->magnitudes + binding->rows;
    factors->stacks[1] = factors->stacks[0] + binding->stacks[0];
    adapter->table_bytes += count * (int64_t)sizeof(float);
    return QUENCH_OK;
}

enum quench_status adapter_bind(struct adapter *adapter, const struct quench_model *base,
                                struct quench_error *error)
{
    int modules = adapter->model->info.module_count,
        tensors = adapter->model->checkpoint.tensor_count;
    adapter->update_of = NEW(int, modules);
    adapter->changes = NEW(struct change, tensors);
    if (!adapter->update_of || !adapter->changes)
        return FAIL_MEMORY(error);
    for (int i = 0; i < modules; i++)
        adapter->update_of[i] = NONE;
    for (int i = 0; i < tensors; i++)
        adapter->changes[i] = (struct change){NONE, NONE, NONE, .tokens = NONE};
    struct binding binding = {adapter, .used = NEW(bool, adapter->checkpoint.tensor_count)};
    enum quench_status status = binding.used ? bind_tensors(&binding, error) : FAIL_MEMORY(error);
    free(binding.used);
    TRY(status);
    TRY(check_tables(adapter, base, error));
    adapter->table_bytes += modules * (int64_t)sizeof(int) +
                            tensors * (int64_t)sizeof(struct change) +
                            adapter->update_capacity * (int64_t)sizeof(struct update);
    return open_factors(&binding, error);
}
