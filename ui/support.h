/* What C lacks: allocation that cannot fail, strings, small arithmetic and a clock. */
#ifndef QUENCH_UI_SUPPORT_H
#define QUENCH_UI_SUPPORT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ui/words.h"

#define FORMATS(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define LENGTH(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define SET_TEXT(array, ...) text_set(array, sizeof(array), __VA_ARGS__)

/* When memory runs out these give the terminal back and exit. Edits and runs are on disk. */
void *must(void *allocated) __attribute__((returns_nonnull));
void *must_allocate(int64_t count, size_t size) __attribute__((returns_nonnull));
char *must_format(const char *format, ...) FORMATS(1) __attribute__((returns_nonnull));
#define ALLOCATE(type, count) ((type *)must_allocate(count, sizeof(type)))
/* Frees *text and puts a copy of `value`, which may be NULL, in its place. */
void text_replace(char **text, const char *value);
/* snprintf for text that is only shown, and so may be cut short. */
void text_set(char *text, size_t size, const char *format, ...) FORMATS(3);
/* Letter case aside. An empty filter passes everything, and a leading "!" inverts. */
bool text_passes(const char *text, const char *filter);
/* Whether `word` is among the space-separated `words`. */
bool text_has_word(const char *words, const char *word);
/* With a leading "~/" expanded. The caller frees. */
char *text_expand_home(const char *path);
const char *text_after_last(const char *text, char separator);

struct text_list {
    char **items;
    int count;
};

/* Takes `text` over. */
void text_list_add(struct text_list *list, char *text);
void text_list_free(struct text_list *list);

static inline int smaller(int a, int b)
{
    return a < b ? a : b;
}

static inline int larger(int a, int b)
{
    return a > b ? a : b;
}

/* `low` wins if the range is empty. */
static inline int clamp(int value, int low, int high)
{
    return larger(low, smaller(value, high));
}

double clock_seconds(void);

#endif
