/* Writes chats out in a model's own format. */
#ifndef QUENCH_TEXT_CHAT_CHAT_H
#define QUENCH_TEXT_CHAT_CHAT_H

#include "engine/text/chat/conversation.h"
#include "engine/text/jinja/jinja.h"

/* Start from {0}. */
struct chat {
    struct jinja *template;
    json_t *variables;
    bool knows_calls;
    struct builder text; /* of the latest chat, start token included; empty if it had no turns */
};

/* `format` is a name from formats.h, or NULL for "auto". Close the chat whatever the outcome. */
enum quench_status chat_open(struct chat *chat, const struct quench_model *model,
                             const char *format, struct quench_error *error);
void chat_close(struct chat *chat);

/* Sets chat->text. Bad input is a row that is no chat, or one that the template refuses. */
enum quench_status chat_render(struct chat *chat, json_t *row, const char *column,
                               struct quench_error *error);

#endif
