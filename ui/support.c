#include "ui/support.h"

#include <stdarg.h>
#include <time.h>
#include <unistd.h>

#include "engine/quench.h"
#include "ui/screen/terminal.h"

void *must(void *allocated)
{
    if (allocated)
        return allocated;
    terminal_rescue();
    fputs("quench: out of memory. Edits and runs are kept: free some and start again.\n", stderr);
    _exit(QUENCH_FAILED);
}

void *must_allocate(int64_t count, size_t size)
{
    return must(calloc(count > 0 ? (size_t)count : 1, size));
}

char *must_format(const char *format, ...)
{
    char *text;
    va_list values;
    va_start(values, format);
    int length = vasprintf(&text, format, values);
    va_end(values);
    return must(length < 0 ? NULL : text);
}

void text_replace(char **text, const char *value)
{
    char *copy = value ? must(strdup(value)) : NULL;
    free(*text);
    *text = copy;
}

void text_set(char *text, size_t size, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(text, size, format, values);
    va_end(values);
}

bool text_passes(const char *text, const char *filter)
{
    if (filter[0] == '!')
        return !filter[1] || !strcasestr(text, filter + 1);
    return strcasestr(text, filter) != NULL;
}

bool text_has_word(const char *words, const char *word)
{
    size_t length = strlen(word);
    for (const char *at = words; length && (at = strstr(at, word)); at++)
        if ((at == words || at[-1] == ' ') && (!at[length] || at[length] == ' '))
            return true;
    return false;
}

char *text_expand_home(const char *path)
{
    const char *home = getenv("HOME");
    if (home && strncmp(path, "~/", 2) == 0)
        return must_format("%s%s", home, path + 1);
    return must(strdup(path));
}

const char *text_after_last(const char *text, char separator)
{
    const char *last = strrchr(text, separator);
    return last && last[1] ? last + 1 : text;
}

void text_list_add(struct text_list *list, char *text)
{
    list->items = must(reallocarray(list->items, list->count + 1, sizeof *list->items));
    list->items[list->count++] = text;
}

void text_list_free(struct text_list *list)
{
    for (int i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct text_list){0};
}

double clock_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
