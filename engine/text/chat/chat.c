#include "engine/text/chat/chat.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "engine/base/numbers.h"
#include "engine/text/chat/formats.h"
#include "engine/text/tokenizer/settings.h"
#include "engine/text/tokenizer/steps.h"

/* Ends the message in `error` with the formats to choose from. */
static enum quench_status ask_for_format(struct quench_error *error)
{
    size_t length = strlen(error->message);
    const char *before = "give --chat-format one of ";
    for (int i = 0; chat_format_name_at(i); i++) {
        if (!chat_format_template(chat_format_name_at(i)))
            continue;
        snprintf(error->message + length, sizeof error->message - length, "%s%s", before,
                 chat_format_name_at(i));
        length = strlen(error->message);
        before = ", ";
    }
    return QUENCH_BAD_INPUT;
}

/* It is a string, or one of a list of named ones. NULL if there is none. */
static const char *own_template(const json_t *settings)
{
    const json_t *templates = json_object_get(settings, "chat_template");
    for (size_t i = 0; i < json_array_size(templates); i++)
        if (strcmp(steps_string(json_array_get(templates, i), "name", ""), "default") == 0)
            return steps_string(json_array_get(templates, i), "template", NULL);
    return json_string_length(templates) ? json_string_value(templates) : NULL;
}

static enum quench_status parse_own(struct chat *chat, const char *source, bool any,
                                    struct quench_error *error)
{
    if (!source) {
        error_set(error, QUENCH_BAD_INPUT, "the model has no chat template: ");
        return ask_for_format(error);
    }
    struct quench_error cause;
    enum quench_status status = jinja_parse(source, &chat->template, &cause);
    if (status == QUENCH_FAILED)
        return FAIL_MEMORY(error);
    if (status != QUENCH_OK)
        error_set(error, status, "the model's chat template cannot be read (%s): ", cause.message);
    else if (!any && !chat_format_is_known(source))
        error_set(error, QUENCH_BAD_INPUT,
                  "the model's chat template is of no family that quench knows: run it all the "
                  "same with --chat-format " CHAT_FORMAT_TEMPLATE ", or ");
    else
        return QUENCH_OK;
    return ask_for_format(error);
}

static enum quench_status set_up(struct chat *chat, const json_t *settings, const char *format,
                                 struct quench_error *error)
{
    static const char *const tokens[] = {"bos_token", "eos_token", "unk_token", "pad_token"};
    chat->variables = json_pack("{sbsn}", "add_generation_prompt", false, "documents");
    if (!chat->variables)
        return FAIL_MEMORY(error);
    for (int i = 0; i < COUNT_OF(tokens); i++) {
        json_t *token = json_object_get(settings, tokens[i]);
        token = json_is_object(token) ? json_object_get(token, "content") : token;
        if (json_is_string(token) && json_object_set(chat->variables, tokens[i], token))
            return FAIL_MEMORY(error);
    }
    if (chat_format_template(format))
        return jinja_parse(chat_format_template(format), &chat->template, error);
    bool any = strcasecmp(format, CHAT_FORMAT_TEMPLATE) == 0;
    if (!any && strcasecmp(format, CHAT_FORMAT_AUTO) != 0) {
        error_set(error, QUENCH_BAD_INPUT, "there is no chat format '%.100s': ", format);
        return ask_for_format(error);
    }
    const char *source = own_template(settings);
    chat->knows_calls = source && strstr(source, "tool_calls");
    return parse_own(chat, source, any, error);
}

enum quench_status chat_open(struct chat *chat, const struct quench_model *model,
                             const char *format, struct quench_error *error)
{
    json_t *settings = json_object();
    enum quench_status status = tokenizer_settings_read(model, settings, error);
    if (status == QUENCH_OK)
        status = set_up(chat, settings, format ? format : CHAT_FORMAT_AUTO, error);
    json_decref(settings);
    return status;
}

void chat_close(struct chat *chat)
{
    jinja_free(chat->template);
    json_decref(chat->variables);
    free(chat->text.text);
    *chat = (struct chat){0};
}

enum quench_status chat_render(struct chat *chat, json_t *row, const char *column,
                               struct quench_error *error)
{
    enum quench_status status = QUENCH_BAD_INPUT;
    for (enum conversation_form form = 0; form < FORM_COUNT && status == QUENCH_BAD_INPUT; form++) {
        json_t *refused = form > 0 ? json_copy(chat->variables) : NULL;
        enum quench_status made = form > 0 && !refused
                                      ? FAIL_MEMORY(error)
                                      : conversation_from_row(row, column, form, chat->knows_calls,
                                                              chat->variables, error);
        bool same = json_equal(refused, chat->variables);
        json_decref(refused);
        chat->text.length = 0;
        if (made != QUENCH_OK || json_array_size(json_object_get(chat->variables, "messages")) == 0)
            return form > 0 && made == QUENCH_OK ? status : made;
        if (!same)
            status = jinja_render(chat->template, chat->variables, &chat->text, error);
    }
    return status;
}
