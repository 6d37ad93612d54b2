#include "engine/formats/mlc/template.h"

#include <stdlib.h>
#include <string.h>

#include "engine/text/chat/chat.h"
#include "engine/text/chat/formats.h"
#include "engine/text/tokenizer/settings.h"

/* Every message's text: a private-use character, which no template has or trims. */
#define MESSAGE "\ue000"

/* Renders turns of these roles, and cuts the text at each message into count + 1 parts. */
static enum quench_status render(const struct chat *chat, const char *const *roles, int count,
                                 char **text, const char **parts, struct quench_error *error)
{
    json_t *messages = json_array();
    bool failed = json_object_set_new(chat->variables, "messages", messages) ||
                  json_object_set_new(chat->variables, "add_generation_prompt", json_true());
    for (int i = 0; i < count && !failed; i++)
        failed = json_array_append_new(messages,
                                       json_pack("{ssss}", "role", roles[i], "content", MESSAGE));
    struct builder output = {0};
    enum quench_status status = failed ? FAIL_MEMORY(error)
                                       : jinja_render(chat->usual.jinja, chat->variables, &output,
                                                      &(enum jinja_fault){0}, error);
    char *at = *text = builder_finish(&output);
    TRY(status);
    if (!at)
        return FAIL_MEMORY(error);
    for (int i = 0; i <= count; i++) {
        parts[i] = at;
        at = strstr(at, MESSAGE);
        if (!at != (i == count))
            return FAIL_INPUT(error, "it does not write each message once");
        if (at) {
            *at = '\0';
            at += strlen(MESSAGE);
        }
    }
    return QUENCH_OK;
}

static enum quench_status find(const struct quench_model *model, struct chat *chat,
                               struct template_parts *parts, struct quench_error *error)
{
    static const char *const roles[] = {"system", "user", "assistant", "user"};
    const char *found[4];
    TRY(chat_open(chat, model, CHAT_FORMAT_TEMPLATE, error));
    TRY(render(chat, roles + 1, 3, &parts->texts[0], found, error));
    parts->opening = found[0];
    parts->after_user = found[1];
    parts->after_assistant = found[2];
    parts->after_last = found[3];
    enum quench_status status = render(chat, roles, 2, &parts->texts[1], found, error);
    if (status == QUENCH_OK) {
        parts->before_system = found[0];
        parts->after_system = found[1];
    }
    return status == QUENCH_BAD_INPUT ? QUENCH_OK : status;
}

enum quench_status template_parts_find(const struct quench_model *model,
                                       struct template_parts *parts, struct quench_error *error)
{
    json_t *settings = json_object();
    enum quench_status status = tokenizer_settings_read(model, settings, error);
    const json_t *template = json_object_get(settings, "chat_template");
    bool has_template = json_string_length(template) || json_array_size(template);
    json_decref(settings);
    if (status != QUENCH_OK || !has_template)
        return status;
    struct chat chat = {0};
    status = find(model, &chat, parts, error);
    chat_close(&chat);
    if (status != QUENCH_BAD_INPUT)
        return status;
    struct quench_error cause = *error;
    const char *advice = strstr(cause.message, "give --chat-format");
    return FAIL_INPUT(error,
                      "MLC's chat format cannot be made from the model's chat template (%.*s): "
                      "name one with --conv-template",
                      advice ? (int)(advice - cause.message) - 2 : 300, cause.message);
}

void template_parts_free(struct template_parts *parts)
{
    free(parts->texts[0]);
    free(parts->texts[1]);
}
