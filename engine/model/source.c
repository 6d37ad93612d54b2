#include "engine/model/source.h"

#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/model/hub.h"
#include "engine/model/precision.h"
#include "engine/model/settings.h"
#include "engine/model/shards.h"
#include "engine/model/tensor_list.h"

static enum quench_status read_config(struct quench_model *model, struct quench_error *error)
{
    char *path = string_format("%s/config.json", model->folder);
    json_decref(model->config);
    model->config = NULL;
    if (!path)
        return FAIL_MEMORY(error);
    enum quench_status status = path_exists(path)
                                    ? json_file_load(path, &model->config, error)
                                    : FAIL_INPUT(error,
                                                 "%s has no config.json: give the folder of a "
                                                 "Hugging Face model, or a GGUF file itself",
                                                 model->folder);
    free(path);
    TRY(status);
    json_t *inner = config_first(model->config, TEXT_CONFIG_KEYS);
    model->text_config = json_is_object(inner) ? inner : model->config;
    model->info.architecture = json_string_value(json_object_get(model->config, "model_type"));
    if (!model->info.architecture)
        return FAIL_INPUT(error, "%s/config.json has no model_type: give a transformers model",
                          model->folder);
    return QUENCH_OK;
}

static enum quench_status load_config(struct quench_model *model, config_check *check,
                                      struct quench_error *error)
{
    TRY(read_config(model, error));
    const char *named = json_string_value(json_object_get(model->config, "transformers_weights"));
    if (named)
        return FAIL_INPUT(error,
                          "config.json has transformers_weights, which quench does not follow: "
                          "remove it, and name %.200s " SINGLE_SHARD " or " SHARD_INDEX,
                          named);
    precision_from_config(model);
    return check(model, error);
}

const char *source_other_class(const struct quench_model *model)
{
    const char *class =
        json_string_value(json_array_get(json_object_get(model->config, "architectures"), 0));
    return class && !strstr(class, "CausalLM") && !strstr(class, "ConditionalGeneration") ? class
                                                                                          : NULL;
}

const char *source_task_head(const struct quench_model *model)
{
    const char *class = source_other_class(model);
    return class && (strstr(class, "For") || !string_ends_with(class, "Model")) ? class : NULL;
}

const struct family *source_family(const struct quench_model *model)
{
    const struct family *family = family_find(model->info.architecture);
    const char *inner = json_string_value(json_object_get(model->text_config, "model_type"));
    return family || !inner ? family : family_find(inner);
}

/* Weights that are partly here are an error, unless a download can bring the rest. */
static enum quench_status open_weights(struct quench_model *model, enum quench_fetch fetch,
                                       bool from_hub, struct quench_error *error)
{
    enum quench_status status = checkpoint_open(model->folder, &model->checkpoint, error);
    model->info.has_weights = status == QUENCH_OK;
    if (status == QUENCH_OK)
        return checkpoint_unwrap(&model->checkpoint, error);
    if (status != QUENCH_BAD_INPUT || fetch == QUENCH_FETCH_WEIGHTS)
        return status;
    struct shard_list shards;
    TRY(shard_list_open(model->folder, &shards, error));
    int listed = (int)json_object_size(shards.names), present = shards.present;
    model->opening_bytes += shards.parse_bytes;
    shard_list_close(&shards);
    if (present && (!from_hub || present == listed))
        return status;
    return from_hub ? QUENCH_OK : shards_refuse_foreign(model->folder, error);
}

static enum quench_status settle_in(struct quench_model *model, const char *folder,
                                    struct quench_error *error)
{
    model->folder = path_absolute(folder);
    model->info.source = model->source = model->folder ? string_copy(model->folder) : NULL;
    return model->source ? QUENCH_OK : FAIL_MEMORY(error);
}

static enum quench_status open_folder(struct quench_model *model, const char *folder,
                                      enum quench_fetch fetch, config_check *check,
                                      struct quench_error *error)
{
    TRY(settle_in(model, folder, error));
    TRY(load_config(model, check, error));
    TRY(open_weights(model, fetch, false, error));
    if (model->info.has_weights || source_family(model))
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "quench cannot work out the tensors of the architecture %s from config.json "
                      "alone: add the weights to %s, or give the model's hub id",
                      model->info.architecture, model->folder);
}

static enum quench_status fetch_snapshot(struct quench_model *model, struct hub *hub,
                                         enum quench_fetch fetch, config_check *check,
                                         struct quench_error *error)
{
    free(model->folder);
    model->folder = NULL;
    TRY(hub_fetch(hub, fetch, &model->folder, error));
    return load_config(model, check, error);
}

/* The config comes first, so that a model that will be refused is not downloaded. */
static enum quench_status open_from_hub(struct quench_model *model, struct hub *hub,
                                        enum quench_fetch fetch, config_check *check,
                                        struct quench_error *error)
{
    TRY(fetch_snapshot(model, hub, QUENCH_FETCH_CONFIG, check, error));
    if (fetch != QUENCH_FETCH_CONFIG)
        TRY(fetch_snapshot(model, hub, fetch, check, error));
    TRY(open_weights(model, fetch, true, error));
    if (model->info.has_weights || source_family(model))
        return QUENCH_OK;
    char *headers;
    TRY(hub_fetch_headers(hub, &headers, error));
    enum quench_status status = checkpoint_open_headers(headers, &model->checkpoint, error);
    free(headers);
    TRY(status);
    return checkpoint_unwrap(&model->checkpoint, error);
}

enum quench_status source_open(struct quench_model *model, const char *source,
                               enum quench_fetch fetch, const struct quench_observer *observer,
                               config_check *check, struct quench_error *error)
{
    if (path_is_folder(source))
        return open_folder(model, source, fetch, check, error);
    if (path_exists(source))
        return FAIL_INPUT(error,
                          "%s is not a folder: give the one that holds config.json and the "
                          "safetensors files, or a GGUF file",
                          source);
    if (!hub_is_id(source))
        return FAIL_INPUT(
            error, "%s is neither a folder nor a hub id, which has the form owner/name", source);
    model->info.source = model->source = string_copy(source);
    if (!model->source)
        return FAIL_MEMORY(error);
    struct hub *hub;
    TRY(hub_open(source, observer, &hub, error));
    enum quench_status status = open_from_hub(model, hub, fetch, check, error);
    model->table_bytes += hub_resident_bytes(hub);
    hub_close(hub);
    return status;
}
