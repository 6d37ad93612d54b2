/*
 * The part of Jinja that chat templates use, set up as transformers does it: trim_blocks and
 * lstrip_blocks are on. Templates come with models, so time and memory are bounded.
 */
#ifndef QUENCH_TEXT_JINJA_JINJA_H
#define QUENCH_TEXT_JINJA_JINJA_H

#include <jansson.h>

#include "engine/base/string.h"

enum {
    JINJA_LONGEST_SOURCE = 1 << 18,
    JINJA_LONGEST_OUTPUT = 1 << 21,
    JINJA_VALUE_BYTES = 1 << 22, /* that one rendering may hold */
};

struct jinja;

/* Why a rendering is bad input. */
enum jinja_fault {
    JINJA_FAILED,      /* the values do not suit the template, or take it over a limit */
    JINJA_RAISED,      /* it called raise_exception */
    JINJA_UNSUPPORTED, /* it needs a part of Jinja that is not here */
};

/* `source` is UTF-8. */
enum quench_status jinja_parse(const char *source, struct jinja **result,
                               struct quench_error *error);
void jinja_free(struct jinja *jinja);

/* Replaces the builder's text. `variables` is an object. */
enum quench_status jinja_render(const struct jinja *jinja, json_t *variables,
                                struct builder *output, enum jinja_fault *fault,
                                struct quench_error *error);

#endif
