#include "engine/base/string.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

/* Where `count` more bytes and a terminator go, or NULL. */
static char *builder_extend(struct builder *builder, int64_t count)
{
    if (count < 0 || !RESERVE(builder->text, builder->capacity, builder->length + count + 1))
        builder->failed = true;
    if (builder->failed)
        return NULL;
    builder->length += count;
    builder->text[builder->length] = '\0';
    return builder->text + builder->length - count;
}

void builder_append(struct builder *builder, const void *bytes, int64_t count)
{
    char *end = builder_extend(builder, count);
    if (end)
        memcpy(end, bytes, (size_t)count);
}

void builder_format(struct builder *builder, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    int length = vsnprintf(NULL, 0, format, values);
    va_end(values);
    char *end = builder_extend(builder, length);
    va_start(values, format);
    if (end)
        vsnprintf(end, (size_t)length + 1, format, values);
    va_end(values);
}

void builder_shell_word(struct builder *builder, const char *word)
{
    const char *quote = *word && !word[strspn(word, PLAIN_CHARACTERS)] ? "" : "'";
    builder_format(builder, " %s", quote);
    for (; *word; word++)
        builder_append(builder, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    builder_format(builder, "%s", quote);
}

char *builder_finish(struct builder *builder)
{
    if (builder_extend(builder, 0))
        return builder->text;
    free(builder->text);
    return NULL;
}

char *string_format(const char *format, ...)
{
    char *text;
    va_list values;
    va_start(values, format);
    int length = vasprintf(&text, format, values);
    va_end(values);
    return length < 0 ? NULL : text;
}

char *string_copy(const char *text)
{
    return strdup(text);
}

bool string_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool string_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && memcmp(text + length - tail, suffix, tail) == 0;
}

bool string_has_extension(const char *name, const char *extension)
{
    size_t length = strlen(name), tail = strlen(extension);
    return length >= tail && strcasecmp(name + length - tail, extension) == 0;
}

int string_distance(const char *a, const char *b)
{
    enum { LONGEST = 127 }; /* later characters do not count */
    int row[LONGEST + 1];
    int width = (int)strnlen(b, LONGEST);
    for (int j = 0; j <= LONGEST; j++)
        row[j] = j;
    for (int i = 0; i < LONGEST && a[i]; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= width; j++) {
            bool differs = tolower((unsigned char)a[i]) != tolower((unsigned char)b[j - 1]);
            int best = (int)min64(diagonal + differs, min64(row[j], row[j - 1]) + 1);
            diagonal = row[j];
            row[j] = best;
        }
    }
    return row[width];
}

bool quench_is_nearer(const char *typed, const char *candidate, int *nearness)
{
    int length = (int)strnlen(typed, 64);
    int allowed = length < 4 ? 1 : 2 + length / 8;
    int distance = string_distance(typed, candidate);
    if (length >= 3 && distance > allowed && string_starts_with(candidate, typed))
        distance = allowed;
    if (allowed + 1 - distance <= *nearness)
        return false;
    *nearness = allowed + 1 - distance;
    return true;
}

struct quench_size_text quench_format_size(int64_t bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB"};
    struct quench_size_text size;
    double value = (double)bytes / 1024;
    int unit = 0;
    for (; (value >= 1024 || value <= -1024) && unit + 1 < COUNT_OF(units); unit++)
        value /= 1024;
    if (bytes > -1024 && bytes < 1024)
        snprintf(size.text, sizeof size.text, "%d B", (int)bytes);
    else
        snprintf(size.text, sizeof size.text, "%.*f %s", value > -10 && value < 10 ? 2 : 1, value,
                 units[unit]);
    return size;
}

enum quench_status quench_parse_size(const char *text, int64_t *bytes, struct quench_error *error)
{
    static const char prefixes[] = "KMGT";
    /* A comma before one or two digits is a decimal mark; before three it may part thousands. */
    char plain[64], *unit;
    bool valid = snprintf(plain, sizeof plain, "%s", text) < (int)sizeof plain;
    char *comma = strchr(plain, ',');
    if (comma && strspn(comma + 1, "0123456789") < 3)
        *comma = '.';
    double value = strtod(plain, &unit);
    valid = valid && unit != plain;
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        bool decimal = strcasecmp(++unit, "B") == 0;
        valid = valid && (decimal || !*unit || strcasecmp(unit, "iB") == 0);
        for (const char *step = prefixes; step <= prefix; step++)
            value *= decimal ? 1000 : 1024;
    } else {
        valid = valid && (!*unit || strcasecmp(unit, "B") == 0);
    }
    if (!valid || !(value >= 1 && value < 0x1p62))
        return FAIL_INPUT(error, "'%s' is not a size: write it like 512M, 1.5GiB or 24GB", text);
    *bytes = (int64_t)value;
    return QUENCH_OK;
}
