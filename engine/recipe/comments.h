/* Finds the comments of a recipe file, which libyaml drops, and gives each to a key or a rule. */
#ifndef QUENCH_RECIPE_COMMENTS_H
#define QUENCH_RECIPE_COMMENTS_H

#include "engine/base/string.h"
#include "engine/recipe/recipe.h"

/* As libyaml counts: from 0, and columns in characters. */
struct text_mark {
    int64_t line, column;
};

struct span {
    struct text_mark start, end;
    enum key key;
    int rule; /* its number within the key's list, or -1 for the key and its value */
};

/* `spans` are the scalars of `text`, in order. False if memory ran out. */
bool comments_attach(struct quench_recipe *recipe, const char *text, const struct span *spans,
                     int64_t span_count);

/* Appends a line of `lead` and any text, with a "?" for what a comment cannot hold. */
void comment_line_append(struct builder *lines, const char *lead, const char *text);

#endif
