/* Writes chats out in a model's own format. */
#ifndef QUENCH_TEXT_CHAT_CHAT_H
#define QUENCH_TEXT_CHAT_CHAT_H

#include "engine/text/chat/conversation.h"
#include "engine/text/jinja/jinja.h"

struct chat_template {
    struct jinja *jinja;
    struct template_traits traits;
};

/* Start from {0}. */
struct chat {
    struct chat_template usual,
        for_tools;       /* a model may have one of its own for chats with tools */
    json_t *variables;   /* bos_token and the like */
    bool has_none;       /* the model has no template, and no format was named */
    struct builder text; /* of the latest chat, start token included; empty if it had no turns */
    enum jinja_fault fault;
};

/*
 * `format` is a name from formats.h, or NULL for "auto". Close the chat whatever the outcome, and
 * before it is opened again.
 */
enum quench_status chat_open(struct chat *chat, const struct quench_model *model,
                             const char *format, struct quench_error *error);
void chat_close(struct chat *chat);

/* Sets chat->text. Bad input is a row that is no chat, or else chat->fault tells what it is. */
enum quench_status chat_render(struct chat *chat, json_t *row, struct quench_error *error);
/* Sets chat->text to the turns' contents with `joint` between. The chat need not be open. */
enum quench_status chat_join(struct chat *chat, json_t *row, const char *joint,
                             struct quench_error *error);
/* Ends the message in `error` with the formats to choose from. */
enum quench_status chat_ask_for_format(struct quench_error *error);

#endif
