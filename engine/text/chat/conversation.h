/* Rows of many layouts as the `messages` and `tools` that chat templates take. */
#ifndef QUENCH_TEXT_CHAT_CONVERSATION_H
#define QUENCH_TEXT_CHAT_CONVERSATION_H

#include "engine/text/chat/cells.h"

/* Templates differ in what they take, so these are tried in turn. */
enum conversation_form {
    FORM_AS_GIVEN,
    FORM_CALL_IDS,        /* tool calls and results without ids get some */
    FORM_OTHER_ARGUMENTS, /* that, and arguments as an object where they were text, and back */
    FORM_PARTS,           /* content in parts stays so */
    FORM_NO_TOOLS,        /* calls are the assistant's words, and results the user's */
    FORM_NO_SYSTEM,       /* that, and the system prompt opens the first turn */
    FORM_COUNT
};

enum reasoning_place {
    REASONING_FIELDS, /* reasoning_content and thinking, as transformers offers it */
    REASONING_FIELD,  /* those, and `reasoning` */
    REASONING_PART,   /* a part of the content, of the type "thinking" */
    REASONING_UNREAD, /* the fields if it came in one; else as the next */
    REASONING_TAGS,   /* <think> and </think> at the start of the content */
};

/* What a template has a place for. */
struct template_traits {
    bool calls;     /* else they become the assistant's words */
    bool developer; /* else that role is "system" */
    bool parts;     /* it reads content only in parts */
    enum reasoning_place reasoning;
};

/*
 * Sets "messages", "tools", "documents" and the row's own variables. The row's keys are those of
 * columns_key. A row that is no conversation is bad input.
 */
enum quench_status conversation_from_row(json_t *row, enum conversation_form form,
                                         struct template_traits traits, json_t *variables,
                                         struct quench_error *error);

#endif
