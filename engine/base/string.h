/* Strings: formatting into new memory, a growing builder, and help for error messages. */
#ifndef QUENCH_BASE_STRING_H
#define QUENCH_BASE_STRING_H

#include "engine/base/error.h"

#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./"

/* Both return NULL when memory runs out; the caller frees. */
char *string_copy(const char *text);
char *string_format(const char *format, ...) PRINTF_LIKE(1, 2);

bool string_starts_with(const char *text, const char *prefix);
bool string_ends_with(const char *text, const char *suffix);
/* The same in any letter case. */
bool string_has_extension(const char *name, const char *extension);

/* Edits that turn one into the other, letter case aside: for "did you mean". */
int string_distance(const char *a, const char *b);

/* Start from {0}. A failed append is remembered, so check once, at builder_finish. */
struct builder {
    char *text;
    int64_t length, capacity;
    bool failed;
};

void builder_append(struct builder *builder, const void *bytes, int64_t count);
void builder_format(struct builder *builder, const char *format, ...) PRINTF_LIKE(2, 3);
/* A space, and then the word as a shell reads it. */
void builder_shell_word(struct builder *builder, const char *word);
/* The terminated text, which the caller frees, or NULL if memory ran out. */
char *builder_finish(struct builder *builder);

#endif
