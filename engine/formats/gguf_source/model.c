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
enum { SIDE_FILES_VERSION = 2 };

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

/* If the file has the tensor `stored` of that layer. `root` and `number` are as in weight_name. */
static void list_optional(const struct quench_model *plain, const struct gguf *gguf,
                          struct gguf_name stored, struct weight weight, const char *root,
                          int number, struct tensor_list *list)
{
    char name[WEIGHT_NAME_SIZE];
    weight.role = QUENCH_ROLE_OTHER;
    stpcpy(weight_name(&weight, root, number, NONE, name), weight.bare ? "" : ".weight");
    struct tensor tensor = {name,
                            weight.f32 ? TENSOR_F32 : element_tensor_type(plain->float_type),
                            1 + !!weight.columns,
                            {weight.rows, weight.columns},
                            .shard = NONE};
    if (gguf_tensor(gguf, stored.text) && tensor_measure(&tensor))
        tensor_list_add(list, &tensor);
}

/* A prediction (MTP) layer may have an embedding and a head, and a router a bias for images. */
static void list_tensors(const struct quench_model *plain, const struct gguf *gguf, int predictions,
                         struct tensor_list *list)
{
    static const char *const stems[] = {"nextn.embed_tokens", "nextn.shared_head_head"};
    const struct decoder *decoder = plain->decoder;
    const char *root = name_or(decoder->family->names.root, "model.");
    for (int i = 0; i < plain->checkpoint.tensor_count; i++)
        if (plain->uses[i].layer < decoder->layer_count ||
            !name_matches(plain->checkpoint.tensors[i].name,
                          "*.embed_tokens.* *.shared_head.head.*"))
            tensor_list_add(list, &plain->checkpoint.tensors[i]);
    struct weight own[PREDICTION_MOST_WEIGHTS];
    const struct weight *optional = own + prediction_weights(decoder, own) - COUNT_OF(stems);
    for (int ahead = 0; ahead < predictions; ahead++)
        for (int i = 0; i < COUNT_OF(stems) && !(optional[i].common && ahead); i++)
            list_optional(plain, gguf, gguf_name(decoder->layer_count + ahead, stems[i], ".weight"),
                          optional[i],
                          prediction_has_root(decoder->family) ? PREDICTION_ROOT : root,
                          prediction_number(decoder, &optional[i], ahead), list);
    struct weight bias = {"ffn.gate.bias_vl", .rows = decoder->routing.expert_count, .bare = true,
                          .f32 = true};
    for (int i = 0; decoder->routing.kind == ROUTING_SQRT_SOFTPLUS && i < decoder->layer_count; i++)
        list_optional(plain, gguf, gguf_name(i, "exp_probs_b_vl", ".bias"), bias, root, i, list);
}

/* Without such tensors the model's list stays empty, and is derived from the config. */
static enum quench_status list_with_extras(struct quench_model *model, struct quench_error *error)
{
    const struct gguf *gguf = gguf_of_source(model);
    int64_t count = json_integer_value(config_first(model->config, PREDICTION_KEYS));
    struct quench_model *plain = NULL;
    struct tensor_list list = {0};
    if (!count && family_find(model->info.architecture)->routing != ROUTING_SQRT_SOFTPLUS)
        return QUENCH_OK;
    enum quench_status status = model_derive(model, &plain, error);
    if (status == QUENCH_OK && plain->decoder) {
        list_tensors(plain, gguf, (int)count, &list);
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
    enum quench_status status = list_with_extras(model, error);
    if (status == QUENCH_OK)
        status = model_complete(model, error);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(error, "the keys of %s, read as a config", model->source);
    TRY(status);
    if (!model->decoder)
        return FAIL_INPUT(error, "quench cannot run %s (%s): " GGUF_USE_ORIGINAL, model->source,
                          model->info.no_forward);
    TRY(gguf_source_attach(source, model, error));
    TRY(gguf_read_hashes(model, error));
    return provide_folder(model, error);
}
