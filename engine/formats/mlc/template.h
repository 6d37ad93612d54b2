/* What a model's Jinja template writes around the messages of a chat, found by running it. */
#ifndef QUENCH_FORMATS_MLC_TEMPLATE_H
#define QUENCH_FORMATS_MLC_TEMPLATE_H

#include "engine/model/model.h"

struct template_parts {
    /* A chat is: opening USER after_user ASSISTANT after_assistant USER after_last. */
    const char *opening, *after_user, *after_assistant, *after_last;
    /* With a system message it opens: before_system SYSTEM after_system. NULL if it takes none. */
    const char *before_system, *after_system;
    char *texts[2]; /* hold the strings above */
};

/* Leaves `opening` NULL if the model has no template. Free the parts whatever the outcome. */
enum quench_status template_parts_find(const struct quench_model *model,
                                       struct template_parts *parts, struct quench_error *error);
void template_parts_free(struct template_parts *parts);

#endif
