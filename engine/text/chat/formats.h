/* The chat formats that quench knows by name. */
#ifndef QUENCH_TEXT_CHAT_FORMATS_H
#define QUENCH_TEXT_CHAT_FORMATS_H

#include "engine/quench.h"

/* Both stand for the model's own template. With the second, a prompt and its answer are a chat. */
#define CHAT_FORMAT_AUTO "auto"
#define CHAT_FORMAT_TEMPLATE "template"

/* NULL past the last. */
const char *chat_format_name_at(int index);
/* In Jinja. NULL if the name, in any letter case, is not that of a built-in format. */
const char *chat_format_template(const char *name);
/* The name of the one that stands in if the model has no template, or NULL. */
const char *chat_format_of_family(const struct quench_model *model);

/* Whether the name, which may be NULL, asks for the model's own template. */
bool chat_format_is_own(const char *name);

#endif
