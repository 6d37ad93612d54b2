/* Opens an adapter, and gives the model the vocabulary and head that it was trained with. */
#include "engine/model/adapter.h"

#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/adapter_config.h"
#include "engine/model/footprint.h"
#include "engine/model/resized.h"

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

/* Whether the embedding and the head, tied in the base, are different matrices under the adapter.
 */
static bool unties(const struct adapter *adapter)
{
    const json_t *config = adapter->config;
    if (!adapter->model->ties_head)
        return false;
    for (int i = 0; i < adapter->checkpoint.tensor_count; i++)
        if (name_matches(adapter->checkpoint.tensors[i].name,
                         "*.lora_embedding_A *lm_head.lora_A.weight"))
            return true;
    return !adapter_config_flag(config, "ensure_weight_tying") &&
           (adapter_config_lists(config, "modules_to_save", "*lm_head *embed* *wte") ||
            json_object_size(json_object_get(config, "trainable_token_indices")) > 1);
}

static enum quench_status load(struct adapter *adapter, const char *folder,
                               struct quench_error *error)
{
    const struct quench_model *base = adapter->model;
    TRY(adapter_config_load(folder, &adapter->config, error));
    if (!folder_has(folder, ADAPTER_WEIGHTS))
        return FAIL_INPUT(error, "there is no " ADAPTER_WEIGHTS " there: download it, or save the "
                                 "adapter again with safe_serialization=True");
    TRY(checkpoint_open_file(folder, ADAPTER_WEIGHTS, &adapter->checkpoint, error));
    adapter->folder = string_copy(folder);
    if (!adapter->folder)
        return FAIL_MEMORY(error);
    TRY(check_side_files(adapter, error));
    adapter->table_bytes = adapter->checkpoint.table_bytes + json_footprint(adapter->config);
    int64_t vocabulary = adapter_vocabulary(adapter);
    bool untie = unties(adapter);
    if (vocabulary != base->info.vocabulary_size || untie) {
        if (!adapter->merges)
            return FAIL_INPUT(error,
                              "it %s, so it cannot be served beside an output: merge it, with "
                              "`quench run --adapter`",
                              untie ? "unties the head from the embedding"
                                    : "resizes the vocabulary");
        TRY(model_resize(base, vocabulary, untie, &adapter->resized, error));
        adapter->model = adapter->resized;
        adapter->table_bytes += base->table_bytes;
    }
    return adapter_bind(adapter, base, error);
}

enum quench_status adapter_open(const char *folder, const struct quench_model *model, bool merges,
                                struct adapter **result, struct quench_error *error)
{
    struct adapter *adapter = NEW(struct adapter, 1);
    *result = NULL;
    if (!adapter)
        return FAIL_MEMORY(error);
    adapter->model = model;
    adapter->merges = merges;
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
    quench_model_close(adapter->resized);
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
    TRY(adapter_open(adapter_folder, base, true, &adapter, error));
    struct quench_model *merged = *result = NEW(struct quench_model, 1);
    if (!merged) {
        adapter_close(adapter);
        return FAIL_MEMORY(error);
    }
    *merged = *adapter->model;
    merged->adapter = adapter;
    merged->weights = weights_with_adapter(&adapter->model->weights, adapter);
    merged->table_bytes += adapter->table_bytes;
    merged->opening_bytes = max64(base->opening_bytes, adapter->checkpoint.opening_bytes);
    return QUENCH_OK;
}
