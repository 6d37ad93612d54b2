/* One chat with a server, in which the model takes the assistant's turns of a prompt. */
#ifndef QUENCH_COLLECT_DIALOGUE_H
#define QUENCH_COLLECT_DIALOGUE_H

#include "engine/collect/server.h"

/*
 * `settings` are the members that every request has. Sets "tokens", "messages" and perhaps "tools"
 * in `row`. If a later turn is refused, the chat ends with the answer before it.
 */
enum quench_status dialogue_hold(struct server *server, const json_t *settings, json_t *prompt,
                                 json_t *row, struct quench_error *error);

#endif
