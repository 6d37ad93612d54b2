/* Python's comparisons, items, slices and operators. */
#include <math.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/text/jinja/values.h"

/* ---- Looking ---- */

bool value_is_string(const struct rendering *rendering, const json_t *value)
{
    return json_is_string(value) && value != rendering->undefined;
}

static bool is_number(const json_t *value)
{
    return json_is_number(value) || json_is_boolean(value);
}

static double number_of(const json_t *value)
{
    return json_is_true(value) ? 1 : json_number_value(value);
}

bool value_is_true(const json_t *value)
{
    return number_of(value) != 0 || json_string_length(value) || json_array_size(value) ||
           json_object_size(value);
}

bool value_equals(struct rendering *rendering, json_t *a, json_t *b)
{
    if (is_number(a) && is_number(b))
        return number_of(a) == number_of(b);
    if (a == rendering->undefined || b == rendering->undefined)
        return a == b;
    return value_spend(rendering, value_weight(rendering, a) / BYTES_PER_STEP, 0) &&
           json_equal(a, b);
}

/* The offset after `count` more characters. */
static int64_t skip_characters(const json_t *string, int64_t at, int64_t count)
{
    const char *text = json_string_value(string);
    for (; count > 0 && at < (int64_t)json_string_length(string); count--)
        while ((text[++at] & 0xc0) == 0x80)
            continue;
    return at;
}

int64_t value_length(struct rendering *rendering, json_t *value)
{
    if (is_number(value) || json_is_null(value))
        value_fail(rendering, "a number or none has no length");
    int64_t count = (int64_t)(json_array_size(value) + json_object_size(value));
    int64_t size = (int64_t)json_string_length(value);
    value_spend(rendering, size / BYTES_PER_STEP, 0);
    for (int64_t at = 0; at < size; count++)
        at = skip_characters(value, at, 1);
    return count;
}

json_t *value_items(struct rendering *rendering, json_t *value)
{
    if (json_is_array(value))
        return value;
    if (is_number(value) || json_is_null(value))
        return value_fail(rendering, "a number or none has no items");
    json_t *items = value_hold(rendering, json_array());
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        value_append(rendering, items, value_of_key(rendering, at));
    for (int64_t at = 0, end; at < (int64_t)json_string_length(value); at = end) {
        end = skip_characters(value, at, 1);
        value_append(rendering, items,
                     value_string(rendering, json_string_value(value) + at, end - at));
    }
    return items;
}

static json_t *substring(struct rendering *rendering, json_t *string, int64_t first, int64_t count)
{
    int64_t start = skip_characters(string, 0, first);
    return value_string(rendering, json_string_value(string) + start,
                        skip_characters(string, start, count) - start);
}

json_t *value_item(struct rendering *rendering, json_t *container, json_t *key)
{
    if (container == rendering->undefined)
        return value_fail(rendering, "'%.40s' is asked of something undefined",
                          value_text(rendering, key).text);
    if (json_is_object(container) && json_is_integer(key))
        return value_borrow(rendering, json_object_get(container, value_as_key(rendering, key)));
    if (json_is_object(container) && json_is_string(key)) {
        value_spend(rendering, (int64_t)json_string_length(key) / BYTES_PER_STEP, 0);
        return value_borrow(rendering, json_object_getn(container, json_string_value(key),
                                                        json_string_length(key)));
    }
    if (!json_is_integer(key) || !(json_is_array(container) || json_is_string(container)))
        return rendering->undefined;
    int64_t length = value_length(rendering, container), index = json_integer_value(key);
    index += index < 0 ? length : 0;
    if (index < 0 || index >= length)
        return rendering->undefined;
    return json_is_array(container)
               ? value_borrow(rendering, json_array_get(container, (size_t)index))
               : substring(rendering, container, index, 1);
}

static int64_t slice_bound(const json_t *bound, int64_t length, bool backward, int64_t usual)
{
    int64_t index = json_integer_value(bound);
    index += index < 0 ? length : 0;
    return json_is_integer(bound) ? min64(max64(index, -backward), length - backward) : usual;
}

json_t *value_slice(struct rendering *rendering, json_t *container, json_t *const bounds[3])
{
    int64_t step = json_is_integer(bounds[2]) ? json_integer_value(bounds[2]) : 1;
    bool is_string = value_is_string(rendering, container), backward = step < 0;
    if (!(is_string || json_is_array(container)) || step == 0 || step > INT32_MAX ||
        step < INT32_MIN)
        return value_fail(rendering, "only a string or a list has slices, and their step is not 0");
    int64_t length = value_length(rendering, container);
    int64_t start = slice_bound(bounds[0], length, backward, backward ? length - 1 : 0);
    int64_t stop = slice_bound(bounds[1], length, backward, backward ? -1 : length);
    if (is_string && step == 1)
        return substring(rendering, container, start, stop - start);
    json_t *items = value_items(rendering, container), *slice = value_hold(rendering, json_array());
    for (int64_t i = start; backward ? i > stop : i < stop; i += step)
        value_append(rendering, slice, json_array_get(items, (size_t)i));
    return is_string ? value_join(rendering, slice, rendering->undefined) : slice;
}

/* ---- Operators ---- */

static json_t *contains(struct rendering *rendering, json_t *whole, json_t *part)
{
    if (json_is_object(whole))
        return json_boolean(value_item(rendering, whole, part) != rendering->undefined);
    if (value_is_string(rendering, whole) && value_is_string(rendering, part)) {
        value_spend(rendering, (int64_t)json_string_length(whole) / BYTES_PER_STEP, 0);
        return json_boolean(memmem(json_string_value(whole), json_string_length(whole),
                                   json_string_value(part), json_string_length(part)));
    }
    if (!json_is_array(whole) && whole != rendering->undefined)
        return value_fail(rendering, "'in' is used on values that do not go together");
    for (size_t i = 0; i < json_array_size(whole) && value_spend(rendering, 1, 0); i++)
        if (value_equals(rendering, part, json_array_get(whole, i)))
            return json_true();
    return json_false();
}

static json_t *ordered(const char *sign, double a, double b)
{
    return json_boolean((sign[0] == '<' ? a < b : a > b) || (sign[1] == '=' && a == b));
}

static json_t *calculate(struct rendering *rendering, const char *sign, json_t *left, json_t *right)
{
    double a = number_of(left), b = number_of(right), result;
    if (*sign == '<' || *sign == '>')
        return ordered(sign, a, b);
    if (*sign == '/' || *sign == '%')
        result = *sign == '%' ? a - b * floor(a / b) : sign[1] ? floor(a / b) : a / b;
    else
        result = *sign == '+' ? a + b : *sign == '-' ? a - b : sign[1] ? pow(a, b) : a * b;
    bool real = json_is_real(left) || json_is_real(right) || strcmp(sign, "/") == 0 ||
                result != floor(result);
    if (b == 0 && (*sign == '/' || *sign == '%'))
        return value_fail(rendering, "a number is divided by 0");
    return real                    ? value_real(rendering, result)
           : fabs(result) < 0x1p53 ? value_integer(rendering, (int64_t)result)
                                   : value_lack(rendering, "an integer of over 53 bits");
}

/* Strings, or else lists: `first` that many times, then `second`, which may be NULL. */
static json_t *joined(struct rendering *rendering, bool strings, json_t *first, int64_t count,
                      json_t *second)
{
    json_t *items = value_hold(rendering, json_array());
    struct builder text = {0};
    for (int64_t i = 0; i <= max64(count, 0); i++) {
        json_t *part = i < count ? first : second;
        struct span_of_text span =
            strings && part ? value_text(rendering, part) : (struct span_of_text){"", 0};
        if (!value_spend(rendering, 1, i > 0 && i < count ? span.length : 0))
            break;
        builder_append(&text, span.text, span.length);
        for (size_t j = 0; !strings && j < json_array_size(part); j++)
            value_append(rendering, items, json_array_get(part, j));
    }
    json_t *string = value_built(rendering, &text);
    return strings ? string : items;
}

json_t *value_operate(struct rendering *rendering, const char *sign, json_t *a, json_t *b)
{
    bool strings = value_is_string(rendering, a) && value_is_string(rendering, b);
    if (*sign == '=' || *sign == '!')
        return json_boolean(value_equals(rendering, a, b) == (*sign == '='));
    if (*sign == 'i')
        return contains(rendering, b, a);
    if (*sign == '+' && strings && (value_is_marked(rendering, a) || value_is_marked(rendering, b)))
        return value_marked(rendering, joined(rendering, true, value_escaped(rendering, a), 1,
                                              value_escaped(rendering, b)));
    bool lists = json_is_array(a) && json_is_array(b);
    if (*sign == '~' || (*sign == '+' && (strings || lists)))
        return joined(rendering, *sign == '~' || strings, a, 1, b);
    if (is_number(a) && is_number(b))
        return calculate(rendering, sign, a, b);
    json_t *times = json_is_integer(a) ? a : b, *repeated = times == a ? b : a;
    if (strcmp(sign, "*") == 0 && json_is_integer(times) &&
        (value_is_string(rendering, repeated) || json_is_array(repeated)))
        return joined(rendering, json_is_string(repeated), repeated, json_integer_value(times),
                      NULL);
    if (*sign == '%' && value_is_string(rendering, a))
        return value_format(rendering, a,
                            json_is_array(b) ? b : value_hold(rendering, json_pack("[O]", b)), NULL,
                            true);
    if ((*sign == '<' || *sign == '>') && strings) {
        value_spend(rendering, (int64_t)json_string_length(a) / BYTES_PER_STEP, 0);
        int order = strcmp(json_string_value(a), json_string_value(b));
        return ordered(sign, order, 0);
    }
    return lists ? value_lack(rendering, "comparing or subtracting lists")
                 : value_fail(rendering, "'%s' is used on values that do not go together", sign);
}
