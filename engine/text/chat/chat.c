#include "engine/text/chat/chat.h"

#include <stdlib.h>
#include <string.h>

#include "engine/text/chat/formats.h"
#include "engine/text/tokenizer/settings.h"
#include "engine/text/tokenizer/steps.h"

#define PROBE "Zq7"

enum quench_status chat_ask_for_format(struct quench_error *error)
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

/* ---- Rendering ---- */

/* Only a template that says so has refused a chat's roles. Any other failure may be of its calls.
 */
static enum quench_status render(struct chat *chat, const struct chat_template *template,
                                 json_t *row, struct quench_error *error)
{
    json_t *refused = NULL;
    enum quench_status status = QUENCH_BAD_INPUT;
    bool raised = false;
    chat->fault = JINJA_FAILED;
    for (enum conversation_form form = 0;
         status == QUENCH_BAD_INPUT && chat->fault != JINJA_UNSUPPORTED &&
         form < (raised ? FORM_COUNT : FORM_NO_TOOLS);
         form++) {
        json_t *variables = json_copy(chat->variables);
        enum quench_status made =
            conversation_from_row(row, form, template->traits, variables, error);
        bool same = json_equal(refused, variables);
        json_decref(refused);
        refused = variables;
        chat->text.length = 0;
        if (made != QUENCH_OK || json_array_size(json_object_get(variables, "messages")) == 0) {
            status = made;
            break;
        }
        if (!same)
            status = jinja_render(template->jinja, variables, &chat->text, &chat->fault, error);
        raised |= chat->fault == JINJA_RAISED;
    }
    json_decref(refused);
    return status;
}

enum quench_status chat_render(struct chat *chat, json_t *row, struct quench_error *error)
{
    const json_t *tools = cell_member(row, "tools");
    bool has_tools = json_array_size(tools) || json_string_length(tools) > strlen("[]");
    return render(chat, has_tools && chat->for_tools.jinja ? &chat->for_tools : &chat->usual, row,
                  error);
}

enum quench_status chat_join(struct chat *chat, json_t *row, const char *joint,
                             struct quench_error *error)
{
    json_t *variables = json_object();
    enum quench_status status = conversation_from_row(
        row, FORM_AS_GIVEN, (struct template_traits){.reasoning = REASONING_TAGS}, variables,
        error);
    const json_t *messages = json_object_get(variables, "messages");
    struct builder *text = &chat->text;
    text->length = 0;
    chat->fault = JINJA_FAILED;
    for (size_t i = 0; i < json_array_size(messages) && status == QUENCH_OK; i++) {
        const json_t *content = json_object_get(json_array_get(messages, i), "content");
        /* A preference row's answer may start with its prompt. */
        if (!*joint && text->length && (int64_t)json_string_length(content) > text->length &&
            memcmp(json_string_value(content), text->text, (size_t)text->length) == 0)
            text->length = 0;
        cell_append(text, joint, content);
    }
    json_decref(variables);
    return text->failed ? FAIL_MEMORY(error) : status;
}

/* ---- Opening ---- */

/* Whether the template writes out the answer's member of that name, and not as a list. */
static bool shows(struct chat *chat, const struct chat_template *template, const char *key,
                  enum quench_status *status)
{
    json_t *row = json_pack("{s[{ssss}{ssss}]}", "messages", "role", "user", "content", "a", "role",
                            "assistant", "content", "b");
    json_t *answer = json_array_get(json_object_get(row, "messages"), 1);
    struct quench_error ignored;
    enum quench_status outcome = json_object_set_new(answer, key, json_string(PROBE))
                                     ? QUENCH_FAILED
                                     : render(chat, template, row, &ignored);
    json_decref(row);
    *status = outcome == QUENCH_FAILED ? outcome : *status;
    const char *text = chat->text.text;
    size_t length = (size_t)chat->text.length;
    return outcome == QUENCH_OK && length && memmem(text, length, PROBE, strlen(PROBE)) &&
           !memmem(text, length, "'type': ", 8) && !memmem(text, length, "\"type\": ", 8);
}

/* Some templates write reasoning only beside a tool call, so the usual name is taken on trust. */
static enum quench_status find_traits(struct chat *chat, struct chat_template *template,
                                      const char *source, struct quench_error *error)
{
    struct template_traits *traits = &template->traits;
    enum quench_status status = QUENCH_OK;
    traits->calls = strstr(source, "tool_calls");
    traits->developer = strstr(source, "'developer'") || strstr(source, "\"developer\"");
    if (!shows(chat, template, "content", &status)) {
        traits->parts = true;
        traits->parts = shows(chat, template, "content", &status);
    }
    while (!strstr(source, "reasoning_content") && traits->reasoning < REASONING_UNREAD &&
           !shows(chat, template, "thinking", &status))
        traits->reasoning++;
    return status == QUENCH_OK ? QUENCH_OK : FAIL_MEMORY(error);
}

/* The setting is a string, or a list of named ones. *template stays empty if there is none. */
static enum quench_status open_own(struct chat *chat, const json_t *setting, const char *name,
                                   struct chat_template *template, struct quench_error *error)
{
    const char *source = strcmp(name, "default") == 0 ? json_string_value(setting) : NULL;
    for (size_t i = 0; i < json_array_size(setting) && !source; i++)
        if (strcmp(steps_string(json_array_get(setting, i), "name", ""), name) == 0)
            source = steps_string(json_array_get(setting, i), "template", NULL);
    if (!source || !*source)
        return QUENCH_OK;
    struct quench_error cause;
    enum quench_status status = jinja_parse(source, &template->jinja, &cause);
    if (status != QUENCH_BAD_INPUT)
        return status == QUENCH_OK ? find_traits(chat, template, source, error)
                                   : FAIL_MEMORY(error);
    error_set(error, status, "the model's chat template cannot be read (%s): ", cause.message);
    return chat_ask_for_format(error);
}

/* The older formats have no place for reasoning or calls. */
static enum quench_status open_built_in(struct chat *chat, const char *source,
                                        struct quench_error *error)
{
    chat->usual.traits.calls = strstr(source, "tool_calls");
    if (!strstr(source, "reasoning_content"))
        chat->usual.traits.reasoning = REASONING_TAGS;
    return jinja_parse(source, &chat->usual.jinja, error);
}

/* `fallback`, which is optional, is the format of a model that has no template. */
static enum quench_status set_up(struct chat *chat, json_t *settings, const char *format,
                                 const char *fallback, struct quench_error *error)
{
    const char *key;
    json_t *token;
    if (!(chat->variables = json_pack("{sb}", "add_generation_prompt", false)))
        return FAIL_MEMORY(error);
    json_object_foreach(settings, key, token)
    {
        if (string_ends_with(key, "_token") && tokenizer_token_text(token) &&
            json_object_set_new(chat->variables, key,
                                json_string_nocheck(tokenizer_token_text(token))))
            return FAIL_MEMORY(error);
    }
    if (chat_format_template(format))
        return open_built_in(chat, chat_format_template(format), error);
    if (!chat_format_is_own(format)) {
        error_set(error, QUENCH_BAD_INPUT, "there is no chat format '%.100s': ", format);
        return chat_ask_for_format(error);
    }
    const json_t *setting = json_object_get(settings, "chat_template");
    TRY(open_own(chat, setting, "default", &chat->usual, error));
    if (chat->usual.jinja)
        return open_own(chat, setting, "tool_use", &chat->for_tools, error);
    if (fallback)
        return open_built_in(chat, chat_format_template(fallback), error);
    chat->has_none = true;
    error_set(error, QUENCH_BAD_INPUT, "the model has no chat template: ");
    return chat_ask_for_format(error);
}

enum quench_status chat_open(struct chat *chat, const struct quench_model *model,
                             const char *format, struct quench_error *error)
{
    json_t *settings = json_object();
    enum quench_status status = tokenizer_settings_read(model, settings, error);
    if (status == QUENCH_OK)
        status = set_up(chat, settings, format ? format : CHAT_FORMAT_AUTO,
                        chat_format_of_family(model), error);
    json_decref(settings);
    return status;
}

void chat_close(struct chat *chat)
{
    jinja_free(chat->usual.jinja);
    jinja_free(chat->for_tools.jinja);
    json_decref(chat->variables);
    free(chat->text.text);
    *chat = (struct chat){0};
}
