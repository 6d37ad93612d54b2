/* The JSON values in a row's cells. The first failure sticks, and NULL values then fail too. */
#ifndef QUENCH_TEXT_CHAT_CELLS_H
#define QUENCH_TEXT_CHAT_CELLS_H

#include <jansson.h>

#include "engine/base/string.h"

/* The most that a row may take as a tree. */
enum { CONVERSATION_BYTES = 1 << 20 };

struct cells {
    int64_t room; /* for JSON inside strings */
    enum quench_status status;
    struct quench_error *error;
};

void cells_refuse(struct cells *cells, const char *cause);
/* Takes the outcome of a jansson call, which fails only when memory runs out. */
void cells_check(struct cells *cells, int failed);
/* A new reference: to the list or object that a string spells, or else to the value itself. */
json_t *cells_unquoted(struct cells *cells, json_t *value);

/* The first of the members, whose names are between spaces, that is there and not null. */
json_t *cell_member(const json_t *object, const char *names);
/* Anything but a string goes in as JSON. `between` comes first, if there is text on both sides. */
void cell_append(struct builder *text, const char *between, const json_t *value);
/* A new string, which takes over the builder's text. */
json_t *cell_built(struct builder *text);
/* A new string, with a blank line between. Either may be NULL. */
json_t *cell_joined(const json_t *first, const json_t *second);

/* A message's role under its usual name; NULL if it has none. */
const char *cell_role(const json_t *turn);
bool cell_has_role(const json_t *turn, const char *role);
/* Letter case and spaces around it aside. */
bool cell_speaks_as(const json_t *turn, const char *speaker);

#endif
