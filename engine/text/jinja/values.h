/*
 * A template's values, which are jansson's, with Python's meaning. Every value that a function
 * gives is held by the rendering until the present statement ends, and none is NULL. The first
 * failure sticks, and after it values mean nothing.
 */
#ifndef QUENCH_TEXT_JINJA_VALUES_H
#define QUENCH_TEXT_JINJA_VALUES_H

#include "engine/text/jinja/jinja.h"

enum { BYTES_PER_STEP = 64 }; /* of text that is copied or searched */

struct rendering {
    json_t *undefined; /* an empty string, known by its address */
    json_t *held, *namespaces;
    int64_t bytes, lasting_bytes; /* of what is held and in scope; of what is in namespaces */
    int64_t steps;
    int line;
    enum quench_status status;
    struct quench_error *error;
};

struct span_of_text {
    const char *text;
    int64_t length;
};

/* Gives the undefined value. */
json_t *value_fail(struct rendering *rendering, const char *format, ...) PRINTF_LIKE(2, 3);
/* Counts work and memory against the limits, and gives whether all is still well. */
bool value_spend(struct rendering *rendering, int64_t steps, int64_t bytes);
/* Takes the outcome of a jansson call, which fails only when memory runs out. */
void value_check(struct rendering *rendering, int failed);

/* Takes over a new value. NULL means that memory ran out. */
json_t *value_hold(struct rendering *rendering, json_t *value);
/* Holds a value that something else owns. NULL means undefined. */
json_t *value_borrow(struct rendering *rendering, json_t *value);
json_t *value_integer(struct rendering *rendering, int64_t integer);
json_t *value_string(struct rendering *rendering, const char *text, int64_t length);
/* Takes over the builder's text. */
json_t *value_built(struct rendering *rendering, struct builder *text);
void value_append(struct rendering *rendering, json_t *list, json_t *item);
void value_put(struct rendering *rendering, json_t *object, const char *key, json_t *item);
/* About the bytes that it takes. Nesting that is too deep fails. */
int64_t value_weight(struct rendering *rendering, json_t *value);

bool value_is_string(const struct rendering *rendering, const json_t *value);
bool value_is_true(const json_t *value);
bool value_equals(struct rendering *rendering, json_t *a, json_t *b);
/* As Python's str. */
struct span_of_text value_text(struct rendering *rendering, json_t *value);
/* As json.dumps. A negative indent gives one line. */
json_t *value_to_json(struct rendering *rendering, json_t *value, int64_t indent, bool ascii);
/* The list of what a loop over it sees. */
json_t *value_items(struct rendering *rendering, json_t *value);
/* Characters, items or members. */
int64_t value_length(struct rendering *rendering, json_t *value);
json_t *value_item(struct rendering *rendering, json_t *container, json_t *key);
/* `bounds` are the start, stop and step, each of which may be null. */
json_t *value_slice(struct rendering *rendering, json_t *container, json_t *const bounds[3]);
/* Any binary operator but "and" and "or". */
json_t *value_operate(struct rendering *rendering, const char *sign, json_t *a, json_t *b);

#endif
