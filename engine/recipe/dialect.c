#include "engine/recipe/dialect.h"

#include <string.h>

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

static bool is_among(char character, const char *set)
{
    return character && strchr(set, character);
}

static void append_literal(struct builder *regex, char character)
{
    if (is_among(character, "\\^$.[]|()?*+{}:="))
        builder_append(regex, "\\", 1);
    builder_append(regex, &character, 1);
}

void dialect_escape(const char *text, struct builder *regex)
{
    for (; *text; text++)
        append_literal(regex, *text);
}

/* The functions below rewrite one item at *at and move past it. */

static enum quench_status rewrite_escape(const char **at, bool in_set, struct builder *regex,
                                         struct quench_error *error)
{
    char letter = (*at)[1];
    if (!letter)
        return FAIL_INPUT(error, "it ends with a backslash");
    *at += 2;
    int hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (hex_digits) {
        if (strspn(*at, DIGITS "abcdefABCDEF") < (size_t)hex_digits)
            return FAIL_INPUT(error, "\\%c needs %d hexadecimal digits", letter, hex_digits);
        builder_format(regex, "\\x{%.*s}", hex_digits, *at);
        *at += hex_digits;
    } else if (letter == 'v') {
        builder_format(regex, "\\x{b}");
    } else if (letter == 'Z' && !in_set) {
        builder_format(regex, "\\z");
    } else if (is_among(letter, LETTERS) && !is_among(letter, "abfnrtdDsSwW") &&
               (in_set || !is_among(letter, "AB"))) {
        return FAIL_INPUT(error, "the escape \\%c is not supported", letter);
    } else {
        builder_format(regex, "\\%c", letter);
    }
    return QUENCH_OK;
}

/* Python has no [:alpha:] classes: inside a set, all those characters are plain. */
static enum quench_status rewrite_set(const char **at, struct builder *regex,
                                      struct quench_error *error)
{
    int opening = (*at)[1] == '^' ? 2 : 1;
    builder_append(regex, *at, opening);
    *at += opening;
    for (const char *first = *at; **at != ']' || *at == first;) {
        if (!**at)
            return FAIL_INPUT(error, "a '[' has no ']'");
        if (**at == '\\')
            TRY(rewrite_escape(at, true, regex, error));
        else
            append_literal(regex, *(*at)++);
    }
    builder_append(regex, (*at)++, 1);
    return QUENCH_OK;
}

/* Python reads {,n} as {0,n}, and a brace that opens no count as itself. */
static void rewrite_brace(const char **at, struct builder *regex)
{
    const char *count = ++*at;
    const char *end = count + strspn(count, DIGITS);
    if (*end == ',')
        end += 1 + strspn(end + 1, DIGITS);
    bool is_count = *end == '}' && end > count;
    builder_format(regex, "%s", !is_count ? "\\{" : *count == ',' ? "{0" : "{");
}

/* `group` follows "(?". Flags without a colon may only open the pattern. */
static bool is_python_group(const char *group, bool first)
{
    if (is_among(*group, ":=!>"))
        return true;
    if (*group == '<')
        return is_among(group[1], "=!");
    if (*group == 'P')
        return is_among(group[1], "<=");
    if (*group == '(')
        return is_among(group[1], DIGITS LETTERS "_");
    size_t flags = strspn(group, "imsx-");
    return flags && (group[flags] == ':' || (group[flags] == ')' && first));
}

static enum quench_status rewrite_group(const char **at, bool first, struct builder *regex,
                                        struct quench_error *error)
{
    const char *group = *at;
    int64_t length = 1;
    if (string_starts_with(group, "(?#"))
        length = (int64_t)strcspn(group, ")");
    else if (group[1] == '*' || (group[1] == '?' && !is_python_group(group + 2, first)))
        return FAIL_INPUT(error, "the group at '%s' is not supported", group);
    builder_append(regex, group, length);
    *at += length;
    return QUENCH_OK;
}

enum quench_status dialect_from_python(const char *python, struct builder *regex,
                                       struct quench_error *error)
{
    for (const char *at = python; *at;) {
        if (*at == '\\')
            TRY(rewrite_escape(&at, false, regex, error));
        else if (*at == '[')
            TRY(rewrite_set(&at, regex, error));
        else if (*at == '(')
            TRY(rewrite_group(&at, at == python, regex, error));
        else if (*at == '{')
            rewrite_brace(&at, regex);
        else
            builder_append(regex, at++, 1);
    }
    return QUENCH_OK;
}
