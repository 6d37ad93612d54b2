/* Globs, with a shell's braces. Braces that hold only numbers and ranges match a whole number. */
#ifndef QUENCH_RECIPE_GLOB_H
#define QUENCH_RECIPE_GLOB_H

#include "engine/base/string.h"

/* Appends an expression that is to be anchored at the start. */
enum quench_status glob_to_regex(const char *glob, struct builder *regex,
                                 struct quench_error *error);

/* The length of the "{0-2,9}" that begins here; 0 if none does. */
size_t glob_numbers_length(const char *at);
bool glob_numbers_hold(const char *numbers, int64_t number);

#endif
