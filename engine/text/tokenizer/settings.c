#include "engine/text/tokenizer/settings.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/model/adapter.h"

static const int64_t LARGEST_TEMPLATE = MIB;
enum { MOST_SETTINGS = 256 };

enum quench_status model_file_scan(const struct quench_model *model, const char *name,
                                   scanner_visit *read, void *context, struct quench_error *error)
{
    const char *folder = model_file_folder(model, name);
    if (!folder)
        return QUENCH_OK;
    char *path = string_format("%s/%s", folder, name);
    if (!path)
        return FAIL_MEMORY(error);
    struct scanner scanner;
    enum quench_status status = scanner_open(&scanner, path, "download the file again", error);
    if (status == QUENCH_OK)
        status = read(&scanner, context);
    scanner_close(&scanner);
    free(path);
    return status;
}

enum quench_status text_scan(const char *name, const struct builder *text, scanner_visit *read,
                             void *context, struct quench_error *error)
{
    struct input input;
    struct scanner scanner = {0};
    enum quench_status status = input_open_memory(&input, name, text->text, text->length, error);
    if (status == QUENCH_OK)
        status = scanner_open_input(&scanner, &input, "download the files again");
    if (status == QUENCH_OK)
        status = read(&scanner, context);
    scanner_close(&scanner);
    input_close(&input);
    return status;
}

static enum quench_status read_tree(struct scanner *scanner, void *tree)
{
    return scanner_tree(scanner, (json_t **)tree);
}

enum quench_status model_file_tree(const struct quench_model *model, const char *name,
                                   json_t **tree, struct quench_error *error)
{
    *tree = NULL;
    return model_file_scan(model, name, read_tree, (void *)tree, error);
}

const char *tokenizer_token_text(const json_t *token)
{
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

/* A later file's value replaces an earlier one's, unless it is null. */
static enum quench_status take_member(struct scanner *scanner, void *settings)
{
    char key[64];
    snprintf(key, sizeof key, "%.*s", (int)scanner->key.length,
             scanner->key.length ? scanner->key.text : "");
    bool marked = scanner_key_is(scanner, "added_tokens_decoder");
    bool wanted =
        json_object_size(settings) < MOST_SETTINGS &&
        name_matches(key, "*_token *_special_tokens chat_template auto_map "
                          "clean_up_tokenization_spaces tokenizer_class legacy add_prefix_space");
    json_t *value = marked ? json_true() : NULL;
    /* A list of thousands of special tokens is skipped: tokenizer.json has such tokens too. */
    TRY(!wanted                            ? scanner_skip(scanner)
        : string_ends_with(key, "_tokens") ? scanner_tree_within(scanner, &(int64_t){MIB}, &value)
                                           : scanner_tree(scanner, &value));
    return !value || json_is_null(value) || json_object_set_new_nocheck(settings, key, value) == 0
               ? QUENCH_OK
               : FAIL_MEMORY(scanner->error);
}

static enum quench_status take_members(struct scanner *scanner, void *settings)
{
    return scanner_each(scanner, '{', take_member, settings);
}

/* Appends {name, template} to the list. */
static enum quench_status take_template(struct scanner *scanner, void *list)
{
    struct builder text = {0};
    const char *name = path_name(scanner->input->name);
    name = strcmp(name, "chat_template.jinja") == 0 ? "default.jinja" : name;
    enum quench_status status = scanner_text(scanner, &text, LARGEST_TEMPLATE);
    if (status == QUENCH_OK && text.length >= LARGEST_TEMPLATE)
        status = scanner_fail(scanner, "a template of over 1 MiB is not supported");
    if (status == QUENCH_OK &&
        json_array_append_new(
            list,
            json_pack("{soso}", "name", json_stringn_nocheck(name, strlen(name) - strlen(".jinja")),
                      "template", json_stringn_nocheck(text.length ? text.text : "", text.length))))
        status = FAIL_MEMORY(scanner->error);
    free(text.text);
    return status;
}

struct templates {
    const struct quench_model *model;
    json_t *list;
};

static enum quench_status visit_template(void *context, const char *name,
                                         struct quench_error *error)
{
    const struct templates *templates = context;
    return model_file_kind(name) == MODEL_FILE_TEMPLATE
               ? model_file_scan(templates->model, name, take_template, templates->list, error)
               : QUENCH_OK;
}

/* special_tokens_map.json overrides a tokenizer_config.json from before added_tokens_decoder. */
static enum quench_status read_files(const struct quench_model *model, json_t *settings,
                                     json_t *older, json_t *templates, struct quench_error *error)
{
    TRY(model_file_scan(model, "chat_template.json", take_members, settings, error));
    TRY(model_file_scan(model, "tokenizer_config.json", take_members, settings, error));
    TRY(model_file_scan(model, "special_tokens_map.json", take_members, older, error));
    TRY(model_file_scan(model, "chat_template.jinja", take_template, templates, error));
    const char *folder = model_file_folder(model, TEMPLATES_FOLDER);
    if (folder)
        TRY(folder_visit(folder, TEMPLATES_FOLDER, visit_template,
                         &(struct templates){model, templates}, error));
    bool failed = json_object_get(settings, "added_tokens_decoder")
                      ? json_object_update_missing(settings, older)
                      : json_object_update(settings, older);
    json_t *first = json_array_get(templates, 0);
    if (json_array_size(templates) == 1 && model_file_folder(model, "chat_template.jinja"))
        templates = json_object_get(first, "template");
    return failed || (first && json_object_set(settings, "chat_template", templates))
               ? FAIL_MEMORY(error)
               : QUENCH_OK;
}

enum quench_status tokenizer_settings_read(const struct quench_model *model, json_t *settings,
                                           struct quench_error *error)
{
    json_t *older = json_object(), *templates = json_array();
    enum quench_status status = settings && older && templates
                                    ? read_files(model, settings, older, templates, error)
                                    : FAIL_MEMORY(error);
    /* An adapter whose tokenizer has no template keeps the base's. */
    if (status == QUENCH_OK && model->adapter && !json_object_get(settings, "chat_template")) {
        status = tokenizer_settings_read(model->adapter->model, older, error);
        json_t *template = json_object_get(older, "chat_template");
        if (status == QUENCH_OK && template && json_object_set(settings, "chat_template", template))
            status = FAIL_MEMORY(error);
    }
    json_decref(older);
    json_decref(templates);
    return status;
}
