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
    json_t *markup;               /* the strings that the filter `safe` has marked */
    int64_t bytes, lasting_bytes; /* of what is held and in scope; of what is in namespaces */
    int64_t steps;
    int line;
    enum quench_status status;
    enum jinja_fault fault;
    struct quench_error *error;
};

struct span_of_text {
    const char *text;
    int64_t length;
};

/* Gives the undefined value. */
json_t *value_fail(struct rendering *rendering, const char *format, ...) PRINTF_LIKE(2, 3);
/* The same for what Jinja can do, and this cannot. */
json_t *value_lack(struct rendering *rendering, const char *what);
/* Counts work and memory against the limits, and gives whether all is still well. */
bool value_spend(struct rendering *rendering, int64_t steps, int64_t bytes);
/* Takes the outcome of a jansson call, which fails only when memory runs out. */
void value_check(struct rendering *rendering, int failed);

/* Takes over a new value. NULL means that memory ran out. */
json_t *value_hold(struct rendering *rendering, json_t *value);
/* Holds a value that something else owns. NULL means undefined. */
json_t *value_borrow(struct rendering *rendering, json_t *value);
json_t *value_integer(struct rendering *rendering, int64_t integer);
json_t *value_real(struct rendering *rendering, double real);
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

/* The arguments of json.dumps. A negative indent gives one line, and NULL the usual separator. */
struct json_style {
    int64_t indent;
    bool ascii, sorted;
    const char *comma, *colon;
};

json_t *value_to_json(struct rendering *rendering, json_t *value, struct json_style style);
/* A dictionary's key as jansson's, which are all strings; and back. */
const char *value_as_key(struct rendering *rendering, json_t *value);
json_t *value_of_key(struct rendering *rendering, void *member);
/* Escaped for HTML, unless it is marked as safe. */
json_t *value_escaped(struct rendering *rendering, json_t *value);
/* A copy of its text, marked as safe. */
json_t *value_marked(struct rendering *rendering, json_t *value);
bool value_is_marked(struct rendering *rendering, const json_t *value);

/* The list of what a loop over it sees. */
json_t *value_items(struct rendering *rendering, json_t *value);
/* Characters, items or members. */
int64_t value_length(struct rendering *rendering, json_t *value);
json_t *value_item(struct rendering *rendering, json_t *container, json_t *key);
/* `bounds` are the start, stop and step, each of which may be null. */
json_t *value_slice(struct rendering *rendering, json_t *container, json_t *const bounds[3]);
/* The items of a list as one string. */
json_t *value_join(struct rendering *rendering, json_t *items, json_t *between);
/* Fills in `{}` as str.format does, or with `percent` %s and %d. `named` may be NULL. */
json_t *value_format(struct rendering *rendering, json_t *format, json_t *placed, json_t *named,
                     bool percent);
/* Any binary operator but "and" and "or". */
json_t *value_operate(struct rendering *rendering, const char *sign, json_t *a, json_t *b);

#endif
