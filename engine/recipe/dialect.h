/* Python's regular expressions, rewritten for PCRE2. */
#ifndef QUENCH_RECIPE_DIALECT_H
#define QUENCH_RECIPE_DIALECT_H

#include "engine/base/string.h"

/* Appends an expression that matches the text as it stands. */
void dialect_escape(const char *text, struct builder *regex);

/* Refuses what only PCRE2 would take, so that a recipe's patterns also work in Python tools. */
enum quench_status dialect_from_python(const char *python, struct builder *regex,
                                       struct quench_error *error);

#endif
