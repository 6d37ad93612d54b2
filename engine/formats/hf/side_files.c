#include "engine/formats/hf/side_files.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/hf/inventory.h"
#include "engine/formats/hf/side_list.h"
#include "engine/model/adapter.h"
#include "engine/text/generation.h"
#include "engine/text/tokenizer/settings.h"

/* The configs, which are parsed and may be rewritten. */
#define CONFIGS "*_config.json config_*.json special_tokens_map.json"

/* ---- What stays behind ---- */

struct leftovers {
    const struct side_list *list;
    const char *folder;
    struct builder names;
    bool surprising; /* one is neither weights, a tool's, nor a replaced file */
    int unnamed;
};

static bool is_taken(const struct side_list *list, const char *name)
{
    const char *taken;
    json_t *path;
    json_object_foreach(list->paths, taken, path)
    {
        if (string_starts_with(taken, name) && strchr("/", taken[strlen(name)]))
            return true;
    }
    return false;
}

static enum quench_status note_leftover(void *context, const char *name, struct quench_error *error)
{
    enum { LONGEST_LIST = 600 };
    (void)error;
    struct leftovers *leftovers = context;
    if (side_name_is_reserved(name) || is_taken(leftovers->list, name) ||
        (leftovers->folder && name_matches(name, ADAPTER_CONFIG " README.md")))
        return QUENCH_OK;
    enum model_file kind = model_file_kind(name);
    leftovers->surprising |=
        !name_matches(name, ".git* .cache *.bin *.pt *.pth *.gguf *.index.json original onnx "
                            "*quant*_config.json") &&
        (kind == MODEL_FILE_NONE || kind == MODEL_FILE_LICENCE);
    if (leftovers->names.length > LONGEST_LIST)
        leftovers->unnamed++;
    else
        builder_format(&leftovers->names, "%s%s%s%s", leftovers->names.length ? ", " : "",
                       leftovers->folder ? leftovers->folder : "", leftovers->folder ? "/" : "",
                       name);
    return QUENCH_OK;
}

static enum quench_status note_leftovers(const struct quench_model *model,
                                         const struct side_list *list, struct notes *notes,
                                         struct quench_error *error)
{
    struct leftovers leftovers = {.list = list};
    enum quench_status status = folder_visit(model->folder, NULL, note_leftover, &leftovers, error);
    if (status == QUENCH_OK && model->adapter) {
        leftovers.folder = path_name(model->adapter->folder);
        status = folder_visit(model->adapter->folder, NULL, note_leftover, &leftovers, error);
    }
    if (leftovers.unnamed)
        builder_format(&leftovers.names, " and %d more", leftovers.unnamed);
    char *names = builder_finish(&leftovers.names);
    notes->failed |= !names;
    if (names && *names)
        notes_add(notes, leftovers.surprising ? QUENCH_WARNING : QUENCH_NOTE,
                  "left out of the output (--add-file FILE copies one): %s", names);
    free(names);
    return status;
}

/* Nothing says whether such an adapter is merged already, and transformers would apply it. */
static void refuse_inner_adapter(const struct quench_model *model, struct notes *notes)
{
    const char *folder = model->folder;
    char merged[PATH_MAX];
    if (!folder_has(folder, ADAPTER_CONFIG) ||
        (!folder_has(folder, ADAPTER_WEIGHTS) && !folder_has(folder, "adapter_model.bin")) ||
        (model->adapter && realpath(model->adapter->folder, merged) && !strcmp(merged, folder)))
        return;
    notes_add(notes, QUENCH_REFUSAL,
              "the model's folder also holds an adapter: if the weights have it merged already, "
              "move " ADAPTER_CONFIG " away; if not, give --adapter %s",
              folder);
}

int64_t side_files_measure(const struct container *container, const struct qconfig *qconfig,
                           struct layout_totals *totals, struct notes *notes)
{
    /* The usual size of a token in tokenizer files, and the RAM for a byte of parsed JSON. */
    enum { TEXT_PER_TOKEN = 110, TREE_PER_BYTE = 16 };
    const struct quench_model *model = qconfig->model;
    refuse_inner_adapter(model, notes);
    if (container->bare_files && qconfig->added_files)
        notes_add(notes, QUENCH_REFUSAL, "the %s format has no folder for --add-file: leave it out",
                  container->name);
    struct side_list list;
    struct quench_error error;
    enum quench_status status = side_list_make(qconfig, &list, &error);
    if (status == QUENCH_OK && !container->bare_files)
        status = note_leftovers(model, &list, notes, &error);
    if (status == QUENCH_BAD_INPUT)
        notes_add(notes, QUENCH_REFUSAL, "%s", error.message);
    notes->failed |= status != QUENCH_OK && status != QUENCH_BAD_INPUT;
    side_list_free(&list);
    if (container->bare_files)
        return 0;
    if (!model->info.has_weights && !model_vocabulary_file(model))
        list.bytes += model->info.vocabulary_size * TEXT_PER_TOKEN;
    totals->other_bytes += list.bytes;
    totals->frame_bytes += TREE_PER_BYTE * model_file_bytes(model, "tokenizer_config.json");
    return list.bytes;
}

/* ---- Configs ---- */

static bool is_local_path(const char *text)
{
    bool windows =
        isalpha((unsigned char)text[0]) && text[1] == ':' && strspn(text + 2, "\\/") == 1;
    return windows || string_starts_with(text, "~/") || (*text == '/' && strchr(text + 1, '/'));
}

/* Removes where the model was loaded from, and cuts other paths to their last names. */
static bool remove_paths(json_t *value, bool *changed)
{
    const char *text = json_string_value(value), *key;
    if (text && is_local_path(text)) {
        const char *name = text + strlen(text), *class = strstr(text, "--"); /* as in auto_map */
        while (!strchr("/\\", name[-1]))
            name--;
        *changed = true;
        return json_string_set(value, class && class > name ? class + 2 : name) == 0;
    }
    bool made = true;
    for (size_t i = 0; i < json_array_size(value); i++)
        made &= remove_paths(json_array_get(value, i), changed);
    json_t *member;
    void *next;
    json_object_foreach_safe(value, next, key, member)
    {
        if (string_ends_with(key, "name_or_path"))
            *changed |= json_object_del(value, key) == 0;
        else if (!name_matches(key, "*_token *_tokens added_tokens_decoder *template prompts"))
            made &= remove_paths(member, changed);
    }
    return made;
}

/* `tokenizer` is NULL unless it is an adapter's. */
static enum quench_status edit_config(const struct quench_model *model,
                                      const struct tokenizer *tokenizer, const char *name,
                                      json_t *config, bool *changed, struct quench_error *error)
{
    if (strcmp(name, GENERATION_CONFIG) == 0)
        TRY(generation_align(model, tokenizer, config, false, changed, error));
    /* The base's template may be in the file that the adapter's replaces. */
    json_t *template = tokenizer ? json_object_get(tokenizer->settings, "chat_template") : NULL;
    bool lacks = template && strcmp(name, "tokenizer_config.json") == 0 &&
                 !json_member(config, "chat_template") &&
                 !model_file_folder(model, "chat_template.jinja");
    *changed |= lacks;
    return (!lacks || !json_object_set(config, "chat_template", template)) &&
                   remove_paths(config, changed)
               ? QUENCH_OK
               : FAIL_MEMORY(error);
}

/* For config.json or the decoder's part of it. False when memory runs out. */
static bool describe_output(json_t *config, const struct qconfig *qconfig)
{
    static const char *const prediction_counts[] = {"num_nextn_predict_layers",
                                                    "mtp_num_hidden_layers"};
    json_object_del(config, "quantization_config");
    json_object_del(config, "compression_config");
    json_object_del(config, "expert_dtype");
    if (qconfig_drops_layers(qconfig, qconfig->model->info.layer_count, INT_MAX))
        for (int i = 0; i < COUNT_OF(prediction_counts); i++)
            json_integer_set(json_object_get(config, prediction_counts[i]), 0);
    /* vLLM finds this decoder's class in no other way. */
    if (json_says(config, "model_type", "mistral4") && !json_member(config, "architectures") &&
        json_object_set_new(config, "architectures", json_pack("[s]", "Mistral4ForCausalLM")))
        return false;
    return !qconfig_unties_head(qconfig) ||
           json_object_set_new(config, "tie_word_embeddings", json_false()) == 0;
}

static enum quench_status make_config(const struct qconfig *qconfig,
                                      const struct tokenizer *tokenizer, json_t *config,
                                      struct quench_error *error)
{
    const struct quench_model *model = qconfig->model;
    bool changed = false;
    json_t *decoder = config, *part;
    const char *key;
    json_object_foreach(model->config, key, part)
    {
        decoder = part == model->text_config ? json_object_get(config, key) : decoder;
    }
    TRY(generation_align(model, tokenizer, config, true, &changed, error));
    TRY(generation_align(model, tokenizer, decoder, true, &changed, error));
    return describe_output(config, qconfig) && describe_output(decoder, qconfig) &&
                   remove_paths(config, &changed)
               ? QUENCH_OK
               : FAIL_MEMORY(error);
}

/* ---- Writing ---- */

struct copying {
    const struct output *output;
    struct side_list list;
    struct tokenizer *tokenizer; /* only an adapter's */
};

/* Byte for byte, but for a config that must change. */
static enum quench_status copy_file(const struct copying *copying, const char *name,
                                    const char *from, struct quench_error *error)
{
    char *to = string_format("%s/%s", copying->output->folder, name);
    json_t *config = NULL;
    bool changed = false;
    enum quench_status status = to ? make_parent_folders(to, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK && name_matches(name, CONFIGS) &&
        !json_object_get(copying->list.added, name))
        status = json_file_load(from, &config, error);
    if (status == QUENCH_OK && config)
        status = edit_config(copying->output->qconfig->model, copying->tokenizer, name, config,
                             &changed, error);
    if (status == QUENCH_OK)
        status = changed ? json_file_save(to, config, error) : file_copy(from, to, error);
    json_decref(config);
    free(to);
    return status;
}

/* A resumed output may hold files that were copied when the source or the list was another. */
static enum quench_status remove_stale(void *context, const char *name, struct quench_error *error)
{
    if (side_name_is_reserved(name))
        return QUENCH_OK;
    char *path = string_format("%s/%s", ((const struct copying *)context)->output->folder, name);
    enum quench_status status = path ? path_remove(path, error) : FAIL_MEMORY(error);
    free(path);
    return status;
}

static enum quench_status copy_files(struct copying *copying, struct quench_error *error)
{
    const struct qconfig *qconfig = copying->output->qconfig;
    TRY(side_list_make(qconfig, &copying->list, error));
    if (generation_needs_tokens(qconfig->model))
        TRY(tokenizer_inspect(qconfig->model, &copying->tokenizer, error));
    TRY(folder_visit(copying->output->folder, NULL, remove_stale, copying, error));
    const char *name;
    json_t *path;
    json_object_foreach(copying->list.paths, name, path)
    {
        TRY(copy_file(copying, name, json_string_value(path), error));
    }
    return QUENCH_OK;
}

/* `config` is a copy of the model's, to be made the output's, or NULL. */
static enum quench_status copy_and_edit(const struct output *output, json_t *config,
                                        struct quench_error *error)
{
    struct copying copying = {.output = output};
    enum quench_status status = copy_files(&copying, error);
    if (status == QUENCH_OK && config)
        status = make_config(output->qconfig, copying.tokenizer, config, error);
    tokenizer_close(copying.tokenizer);
    side_list_free(&copying.list);
    return status;
}

enum quench_status side_files_copy(const struct output *output, struct quench_error *error)
{
    return copy_and_edit(output, NULL, error);
}

enum quench_status side_files_config(const struct output *output, json_t **config,
                                     struct quench_error *error)
{
    *config = json_deep_copy(output->qconfig->model->config);
    return *config ? copy_and_edit(output, *config, error) : FAIL_MEMORY(error);
}

enum quench_status side_files_write(const struct output *output, json_t *quantization,
                                    struct quench_error *error)
{
    json_t *config = NULL;
    char *path = string_format("%s/config.json", output->folder);
    enum quench_status status =
        path ? side_files_config(output, &config, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = quantization && json_object_set(config, "quantization_config", quantization)
                     ? FAIL_MEMORY(error)
                     : json_file_save(path, config, error);
    free(path);
    json_decref(config);
    return status;
}
