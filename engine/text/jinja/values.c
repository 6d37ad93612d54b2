#include "engine/text/jinja/values.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/text/scanner.h"

enum { MOST_STEPS = 1 << 22, DEEPEST = 64 };

/* ---- Limits ---- */

json_t *value_fail(struct rendering *rendering, const char *format, ...)
{
    char message[300];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    if (rendering->status == QUENCH_OK)
        rendering->status =
            FAIL_INPUT(rendering->error, "%s (line %d of the template)", message, rendering->line);
    return rendering->undefined;
}

json_t *value_lack(struct rendering *rendering, const char *what)
{
    if (rendering->status == QUENCH_OK)
        rendering->fault = JINJA_UNSUPPORTED;
    return value_fail(rendering, "'%.60s' is not supported", what);
}

bool value_spend(struct rendering *rendering, int64_t steps, int64_t bytes)
{
    rendering->steps += steps + max64(bytes, 0) / BYTES_PER_STEP;
    rendering->bytes += bytes;
    if (rendering->steps > MOST_STEPS)
        value_fail(rendering, "it takes over 4 million steps");
    if (rendering->bytes + rendering->lasting_bytes > JINJA_VALUE_BYTES)
        value_fail(rendering, "it takes over 4 MiB");
    return rendering->status == QUENCH_OK;
}

void value_check(struct rendering *rendering, int failed)
{
    if (failed && rendering->status == QUENCH_OK)
        rendering->status = FAIL_MEMORY(rendering->error);
}

static int64_t own_weight(const json_t *value)
{
    return TREE_VALUE_BYTES + (int64_t)json_string_length(value) +
           (json_is_array(value) || json_is_object(value)) * TREE_OBJECT_BYTES;
}

static int64_t weigh(struct rendering *rendering, json_t *value, int depth)
{
    int64_t weight = own_weight(value);
    if (depth > DEEPEST)
        value_fail(rendering, "a value is nested over %d deep", DEEPEST);
    if (!value_spend(rendering, 1, 0))
        return 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        weight += weigh(rendering, json_array_get(value, i), depth + 1);
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        weight += TREE_VALUE_BYTES + (int64_t)json_object_iter_key_len(at) +
                  weigh(rendering, json_object_iter_value(at), depth + 1);
    return weight;
}

int64_t value_weight(struct rendering *rendering, json_t *value)
{
    return weigh(rendering, value, 0);
}

/* ---- Making ---- */

static json_t *hold(struct rendering *rendering, json_t *value, int64_t bytes)
{
    value_spend(rendering, 1, bytes);
    int failed = json_array_append_new(rendering->held, value);
    value_check(rendering, failed);
    return failed ? rendering->undefined : value;
}

json_t *value_hold(struct rendering *rendering, json_t *value)
{
    return hold(rendering, value, own_weight(value));
}

json_t *value_borrow(struct rendering *rendering, json_t *value)
{
    return value ? hold(rendering, json_incref(value), 2 * sizeof value) : rendering->undefined;
}

json_t *value_integer(struct rendering *rendering, int64_t integer)
{
    return value_hold(rendering, json_integer(integer));
}

json_t *value_real(struct rendering *rendering, double real)
{
    return isfinite(real) ? value_hold(rendering, json_real(real)) : value_lack(rendering, "inf");
}

json_t *value_string(struct rendering *rendering, const char *text, int64_t length)
{
    if (rendering->status != QUENCH_OK)
        return rendering->undefined;
    return value_hold(rendering, json_stringn_nocheck(length ? text : "", (size_t)length));
}

json_t *value_built(struct rendering *rendering, struct builder *text)
{
    value_check(rendering, text->failed);
    json_t *value = value_string(rendering, text->text, text->length);
    free(text->text);
    return value;
}

void value_append(struct rendering *rendering, json_t *list, json_t *item)
{
    if (value_spend(rendering, 1, 2 * sizeof item))
        value_check(rendering, json_array_append(list, item));
}

void value_put(struct rendering *rendering, json_t *object, const char *key, json_t *item)
{
    if (value_spend(rendering, 1, TREE_VALUE_BYTES + (int64_t)strlen(key)))
        value_check(rendering, json_object_set_nocheck(object, key, item));
}

/* ---- Keys ---- An integer is its digits, after a byte that UTF-8 never has. */

const char *value_as_key(struct rendering *rendering, json_t *value)
{
    char key[24];
    if (json_is_string(value))
        return json_string_value(value);
    if (!json_is_integer(value))
        return json_string_value(value_lack(rendering, "a key that is no string or integer"));
    int length = snprintf(key, sizeof key, "\xff%lld", (long long)json_integer_value(value));
    return json_string_value(value_string(rendering, key, length));
}

json_t *value_of_key(struct rendering *rendering, void *member)
{
    const char *key = json_object_iter_key(member);
    return *key == '\xff' ? value_integer(rendering, strtoll(key + 1, NULL, 10))
                          : value_string(rendering, key, (int64_t)json_object_iter_key_len(member));
}
