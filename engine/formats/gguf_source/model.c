#include "engine/formats/gguf_source/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/system.h"
#include "engine/formats/gguf_source/weights.h"
#include "engine/formats/source.h"
#include "engine/model/architecture.h"
#include "engine/model/fingerprint.h"
#include "engine/model/prediction.h"
#include "engine/model/tensor_list.h"

/* Raise this when the same keys give other files. */
enum { SIDE_FILES_VERSION = 1 };

const struct gguf *gguf_of_source(const struct quench_model *model)
{
    return model->close_packed == gguf_source_close ? &((struct gguf_source *)model->packed)->gguf
                                                    : NULL;
}

/* ---- The side files ---- */

static enum quench_status hash_keys(const struct gguf *gguf, uint64_t *hash,
                                    struct quench_error *error)
{
    char bytes[1 << 15];
    for (const struct gguf_key *key = gguf->keys; key < gguf->keys + gguf->key_count; key++) {
        if (!name_matches(key->name, "tokenizer.* general.sampling.*"))
            continue;
        for (int64_t at = key->start; at < key->end; at += sizeof bytes) {
            int64_t count = min64(sizeof bytes, key->end - at);
            TRY(file_read(gguf->parts, at, bytes, count, error));
            *hash = hash_bytes(*hash, bytes, count);
        }
    }
    return QUENCH_OK;
}

/* The folder is named for what is in it, and is whole once it has config.json. */
static enum quench_status provide_folder(struct quench_model *model, struct quench_error *error)
{
    uint64_t hash = SIDE_FILES_VERSION;
    TRY(config_hash(model->config, true, &hash, error));
    TRY(hash_keys(gguf_of_source(model), &hash, error));
    const char *caches = system_variable("XDG_CACHE_HOME"), *home = system_variable("HOME");
    if (!caches && !home)
        return FAIL_INPUT(error,
                          "a GGUF file's tokenizer is kept in the cache: set XDG_CACHE_HOME");
    char *path = string_format("%s%s/quench/gguf/%016" PRIx64, caches ? caches : home,
                               caches ? "" : "/.cache", hash);
    model->folder = path ? path_absolute(path) : NULL;
    free(path);
    if (!model->folder)
        return FAIL_MEMORY(error);
    if (folder_has(model->folder, "config.json"))
        return QUENCH_OK;
    enum quench_status status = path_make_folders(model->folder, error);
    if (status != QUENCH_OK) {
        error_prefix(error, "a GGUF file's tokenizer is kept under $XDG_CACHE_HOME or ~/.cache");
        return status;
    }
    TRY(gguf_save_tokenizer(gguf_of_source(model), model->folder, &model->opening_bytes, error));
    path = string_format("%s/config.json", model->folder);
    status = path ? json_file_save(path, model->config, error) : FAIL_MEMORY(error);
    free(path);
    return status;
}

/* ---- The tensors ---- */

/* Prediction (MTP) layer `ahead` is as the last layer of `plain`, with a few tensors more. */
static void list_prediction_layer(const struct quench_model *plain, const struct gguf *gguf,
                                  int ahead, struct tensor_list *list)
{
    int layers = plain->decoder->layer_count;
    bool apart = plain->decoder->family->prediction_apart;
    const char *root = apart ? PREDICTION_ROOT : "model.";
    int number = apart ? ahead : layers + ahead;
    char name[WEIGHT_NAME_SIZE];
    for (int i = 0; i < plain->checkpoint.tensor_count; i++) {
        struct tensor tensor = plain->checkpoint.tensors[i];
        if (plain->uses[i].layer != (strstr(tensor.name, ".indexer.")
                                         ? prediction_sublayer(plain->decoder, 0)->layer
                                         : layers - 1))
            continue;
        snprintf(name, sizeof name, "%slayers.%d%s", root, number,
                 strchr(tensor.name + strlen("model.layers."), '.'));
        tensor.name = name;
        tensor_list_add(list, &tensor);
    }
    struct weight own[PREDICTION_MOST_WEIGHTS];
    for (int i = apart && ahead ? 0 : prediction_weights(plain->decoder, own); i--;) {
        struct weight weight = own[i];
        const char *optional = weight.role == QUENCH_ROLE_EMBEDDING ? "nextn.embed_tokens"
                               : weight.role == QUENCH_ROLE_HEAD    ? "nextn.shared_head_head"
                                                                    : NULL;
        if (optional && !gguf_tensor(gguf, gguf_name(layers + ahead, optional, ".weight").text))
            continue;
        weight.role = QUENCH_ROLE_OTHER;
        stpcpy(weight_name(&weight, root, number, NONE, name), ".weight");
        struct tensor tensor = {name,
                                element_tensor_type(plain->float_type),
                                1 + !!weight.columns,
                                {weight.rows, weight.columns},
                                .shard = NONE};
        tensor_measure(&tensor);
        tensor_list_add(list, &tensor);
    }
}

/* Without prediction layers the model's list stays empty, and is derived from the config. */
static enum quench_status list_with_predictions(struct quench_model *model,
                                                struct quench_error *error)
{
    int64_t count = json_whole(model->config, "mtp_num_hidden_layers",
                               json_whole(model->config, "num_nextn_predict_layers", 0));
    struct quench_model *plain = NULL;
    struct tensor_list list = {0};
    if (!count)
        return QUENCH_OK;
    enum quench_status status = model_derive(model, &plain, error);
    if (status == QUENCH_OK && plain->decoder) {
        for (int i = 0; i < plain->checkpoint.tensor_count; i++)
            if (plain->uses[i].layer < plain->decoder->layer_count)
                tensor_list_add(&list, &plain->checkpoint.tensors[i]);
        for (int i = 0; i < count && list.count <= MOST_TENSORS; i++)
            list_prediction_layer(plain, gguf_of_source(model), i, &list);
        status = tensor_list_finish(&list, &model->checkpoint, error);
        model->checkpoint.opening_bytes += plain->table_bytes;
    }
    tensor_list_free(&list);
    quench_model_close(plain);
    return status;
}

/* ---- Opening ---- */

char *gguf_absolute_name(const char *path)
{
    char *parent = path_parent(path), *folder = parent ? path_absolute(parent) : NULL;
    char *name = folder ? string_format("%s/%s", folder[1] ? folder : "", path_name(path)) : NULL;
    free(parent);
    free(folder);
    return name;
}

enum quench_status gguf_open_model(struct quench_model *model, const char *path,
                                   struct quench_error *error)
{
    struct gguf_source *source = model->packed = NEW(struct gguf_source, 1);
    model->close_packed = gguf_source_close;
    if (!source || !(model->info.source = model->source = gguf_absolute_name(path)))
        return FAIL_MEMORY(error);
    TRY(gguf_open(&source->gguf, model->source, error));
    TRY(gguf_read_config(gguf_of_source(model), &model->config, error));
    model->text_config = model->config;
    model->info.architecture = json_string_value(json_object_get(model->config, "model_type"));
    precision_from_config(model);
    enum quench_status status = list_with_predictions(model, error);
    if (status == QUENCH_OK)
        status = model_complete(model, error);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(error, "the keys of %s, read as a config", model->source);
    TRY(status);
    if (!model->decoder)
        return FAIL_INPUT(error, "quench cannot run %s (%s): " GGUF_USE_ORIGINAL, model->source,
                          model->info.no_forward);
    TRY(gguf_source_attach(source, model, error));
    return provide_folder(model, error);
}
