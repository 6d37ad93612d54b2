/* The prompts that a server is to answer: the bundled chats', or those of the user's sources. */
#ifndef QUENCH_COLLECT_PROMPTS_H
#define QUENCH_COLLECT_PROMPTS_H

#include <jansson.h>

#include "engine/base/error.h"

/*
 * Fills the object with {hash of the prompt: {"messages": [...], "tools": [...] or null}}, in the
 * order of asking, and with no more than `most` of each source.
 */
enum quench_status prompts_load(const struct quench_text *text, int64_t most,
                                const struct quench_observer *observer, json_t *prompts,
                                struct quench_error *error);

#endif
