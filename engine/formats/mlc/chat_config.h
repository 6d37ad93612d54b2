/* mlc-chat-config.json, from which MLC compiles a model library and sets up a chat. */
#ifndef QUENCH_FORMATS_MLC_CHAT_CONFIG_H
#define QUENCH_FORMATS_MLC_CHAT_CONFIG_H

#include "engine/formats/container.h"

/* Call it once the tokenizer files are in the output's folder. */
enum quench_status mlc_chat_config_write(const struct output *output, struct quench_error *error);

#endif
