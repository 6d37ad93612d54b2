#include "engine/recipe/glob.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/recipe/dialect.h"

#define DIGITS "0123456789"

enum { MOST_DIGITS = 9 };

/* ---- Numbers ---- */

/* Reads the "9" or "0-2" after *at, and stops on what follows it. */
static bool next_range(const char **at, int64_t range[2])
{
    for (int end = 0; end < 2; end++) {
        size_t digits = strspn(*at + 1, DIGITS);
        if (!digits || digits > MOST_DIGITS)
            return false;
        range[end] = range[1] = strtoll(*at + 1, NULL, 10);
        *at += 1 + digits;
        if (**at != '-')
            break;
    }
    return true;
}

size_t glob_numbers_length(const char *at)
{
    const char *end = at;
    int64_t range[2];
    while (*end == (end == at ? '{' : ','))
        if (!next_range(&end, range))
            return 0;
    return end > at && *end == '}' ? (size_t)(end + 1 - at) : 0;
}

bool glob_numbers_hold(const char *numbers, int64_t number)
{
    int64_t range[2];
    while (*numbers != '}' && next_range(&numbers, range))
        if (number >= range[0] && number <= range[1])
            return true;
    return false;
}

/* 8-120 becomes 8|9|1\d|...|9\d|10\d|11\d|120. */
static enum quench_status append_numbers(const char *at, struct builder *regex,
                                         struct quench_error *error)
{
    int64_t range[2];
    const char *before = "(?<!\\d)(?:";
    while (*at != '}' && next_range(&at, range)) {
        if (range[0] > range[1])
            return FAIL_INPUT(error, "the range %" PRId64 "-%" PRId64 " runs backwards", range[0],
                              range[1]);
        for (int64_t number = range[0], span; number <= range[1]; number += span, before = "|") {
            int free_digits = 0;
            for (span = 1;
                 number && number % (10 * span) == 0 && number + 10 * span <= range[1] + 1;
                 span *= 10)
                free_digits++;
            builder_format(regex, "%s%" PRId64 "\\d{%d}", before, number / span, free_digits);
        }
    }
    builder_format(regex, ")(?!\\d)");
    return QUENCH_OK;
}

char *quench_glob_numbers(const uint8_t *memberships, int count)
{
    struct builder list = {0};
    for (int first = 0; first < count; first++) {
        if (memberships[first] != QUENCH_MEMBER_IN)
            continue;
        int last = first;
        for (int next = first; next < count && memberships[next] != QUENCH_MEMBER_OUT; next++)
            last = memberships[next] == QUENCH_MEMBER_IN ? next : last;
        builder_format(&list, "%s%d", list.length ? "," : "", first);
        if (last > first)
            builder_format(&list, "-%d", last);
        first = last;
    }
    char *bare = builder_finish(&list);
    char *glob = bare ? string_format(strpbrk(bare, ",-") ? "{%s}" : "%s", bare) : NULL;
    free(bare);
    return glob;
}

/* ---- Text ---- */

char *quench_glob_literal(const char *text, size_t length)
{
    struct builder glob = {0};
    for (const char *at = text; at < text + length; at++)
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            builder_format(&glob, "?");
        else
            builder_format(&glob, strchr("*?[{},:", *at) ? "[%c]" : "%c", *at);
    return builder_finish(&glob);
}

/* The "]" of the set that begins here, or NULL. */
static const char *set_end(const char *at)
{
    at += 1 + (at[1] == '!' || at[1] == '^');
    return *at ? strchr(at + 1, ']') : NULL;
}

/* The "}" of the choices that begin here. NULL if there is none, or no comma before it. */
static const char *choices_end(const char *at)
{
    bool several = false;
    for (at++; *at && *at != '}'; at++) {
        several |= *at == ',';
        if (glob_numbers_length(at))
            at += glob_numbers_length(at) - 1;
        else if (*at == '[' && set_end(at))
            at = set_end(at);
    }
    return *at && several ? at : NULL;
}

static void append_set(const char *at, const char *end, struct builder *regex)
{
    bool negated = at[1] == '!' || at[1] == '^';
    builder_format(regex, "[%s", negated ? "^" : "");
    for (at += 1 + negated; at < end; at++)
        dialect_escape((char[]){*at, '\0'}, regex);
    builder_format(regex, "]");
}

enum quench_status glob_to_regex(const char *glob, struct builder *regex,
                                 struct quench_error *error)
{
    const char *closing = NULL; /* of the choices that are open */
    builder_format(regex, "(?s)");
    for (const char *at = glob; *at; at++) {
        if (*at == '*') {
            at += strspn(at, "*") - 1;
            builder_format(regex, ".*");
        } else if (*at == '?') {
            builder_format(regex, ".");
        } else if (*at == '[') {
            if (!set_end(at))
                return FAIL_INPUT(error, "a '[' has no ']'");
            append_set(at, set_end(at), regex);
            at = set_end(at);
        } else if (glob_numbers_length(at)) {
            TRY(append_numbers(at, regex, error));
            at += glob_numbers_length(at) - 1;
        } else if (*at == '{' && !closing && (closing = choices_end(at))) {
            builder_format(regex, "(?:");
        } else if (closing && (at == closing || *at == ',')) {
            builder_format(regex, at == closing ? ")" : "|");
            closing = at == closing ? NULL : closing;
        } else {
            dialect_escape((char[]){*at, '\0'}, regex);
        }
    }
    builder_format(regex, "\\z");
    return QUENCH_OK;
}
