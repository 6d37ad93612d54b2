/* Which columns of a table hold its documents, and of what kind they are. */
#ifndef QUENCH_TEXT_ROWS_COLUMNS_H
#define QUENCH_TEXT_ROWS_COLUMNS_H

#include "engine/text/input/input.h"

enum document_kind {
    DOCUMENT_PLAIN, /* the whole file is one */
    DOCUMENT_TEXT,
    DOCUMENT_IDS,
    DOCUMENT_CHAT, /* a list of messages, or a prompt and its answer in several columns */
};

enum cell { CELL_ABSENT, CELL_EMPTY, CELL_STRING, CELL_NUMBERS, CELL_OBJECTS, CELL_OTHER };

enum column_role {
    COLUMN_IDS,
    COLUMN_MESSAGES,
    COLUMN_TEXT,
    COLUMN_PROMPT,
    COLUMN_CONTEXT, /* follows the prompt */
    COLUMN_ANSWER,
    COLUMN_REASONING,
    COLUMN_SYSTEM,
    COLUMN_HISTORY,
    COLUMN_VARIABLES, /* of the template */
    COLUMN_ROLES
};

enum { NAMES_PER_ROLE = 12, MOST_JOINED = 4 };

/* The usual names of each role, best first, ended by NULL. */
extern const char *const COLUMN_NAMES[COLUMN_ROLES][NAMES_PER_ROLE];
extern const char MASK_COLUMN[];

/* Start from `wanted` alone, offer every column, then choose. */
struct columns {
    const char *wanted; /* "a,b" is the first of them to exist, "a+b" both; or NULL */

    enum document_kind kind;
    char name[128];    /* of the main column; empty while there is none */
    bool in_parts;     /* a chat whose turns are columns */
    const char *joint; /* what joins those as text, if they need no template; else NULL */
    bool prefers_text; /* even if the model has a template */

    enum cell cells[COLUMN_ROLES][NAMES_PER_ROLE], joined[MOST_JOINED], cell;
    int merit;         /* of the wanted column in `name`, whose cell is `cell` */
    unsigned listed;   /* the roles of the wanted columns, as bits */
    char unknown[128]; /* a column of strings that may be text */
    char seen[256];    /* all names, for messages */
};

void columns_offer(struct columns *columns, const char *name, enum cell cell);
/* Gives whether there is a main column that is not empty. An empty one is a last resort. */
bool columns_choose(struct columns *columns);
/* Fails unless the choice takes all of a row's text. */
enum quench_status columns_check(const struct columns *columns, const struct input *input);
/* NULL if the column is not read; else MASK_COLUMN, or its name in COLUMN_NAMES. */
const char *columns_key(const struct columns *columns, const char *name);

#endif
