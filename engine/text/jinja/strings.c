/* Python's string methods. */
#include <string.h>
#include <time.h>
#include <utf8proc.h>

#include "engine/text/jinja/builtins.h"
#include "engine/text/tokenizer/chain.h"

static struct span_of_text subject_of(const struct invocation *call)
{
    struct span_of_text subject = value_text(call->rendering, call->subject);
    value_spend(call->rendering, subject.length / 64, 0);
    return subject;
}

/* `text` is NULL if the argument is absent or none. */
static struct span_of_text text_argument(const struct invocation *call, size_t place,
                                         const char *name)
{
    json_t *value = builtin_argument(call, place, name);
    return value && !json_is_null(value) ? value_text(call->rendering, value)
                                         : (struct span_of_text){0};
}

static int64_t limit_argument(const struct invocation *call, size_t place, const char *name)
{
    json_t *value = builtin_argument(call, place, name);
    return json_is_integer(value) && json_integer_value(value) >= 0 ? json_integer_value(value)
                                                                    : INT64_MAX;
}

static int64_t take_character(struct span_of_text text, int64_t at, int32_t *code)
{
    int64_t size = utf8proc_iterate((const uint8_t *)text.text + at, text.length - at, code);
    return size > 0 ? size : 1;
}

static bool is_space(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= 0x1f) || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* The size of the character at `at` if it is among `set`, which is white space if NULL; else 0. */
static int64_t size_if_among(struct rendering *rendering, struct span_of_text text, int64_t at,
                             struct span_of_text set)
{
    int32_t code;
    if (at >= text.length || !value_spend(rendering, 1 + set.length / 64, 0))
        return 0;
    int64_t size = take_character(text, at, &code);
    bool among = set.text
                     ? memmem(set.text, (size_t)set.length, text.text + at, (size_t)size) != NULL
                     : is_space(code);
    return among ? size : 0;
}

json_t *builtin_strip(const struct invocation *call)
{
    struct span_of_text text = subject_of(call), set = text_argument(call, 0, "chars");
    int64_t start = 0;
    for (int64_t size;
         call->name[0] != 'r' && (size = size_if_among(call->rendering, text, start, set));)
        start += size;
    while (call->name[0] != 'l' && text.length > start) {
        int64_t last = character_start(text.text, text.length - 1);
        if (last < start || !size_if_among(call->rendering, text, last, set))
            break;
        text.length = last;
    }
    return value_string(call->rendering, text.text + start, text.length - start);
}

/* The offset of the next `part` from `at`, or the text's length. */
static int64_t find(struct span_of_text text, int64_t at, struct span_of_text part)
{
    const char *found =
        memmem(text.text + at, (size_t)(text.length - at), part.text, (size_t)part.length);
    return found ? found - text.text : text.length;
}

json_t *builtin_split(const struct invocation *call)
{
    struct rendering *rendering = call->rendering;
    struct span_of_text text = subject_of(call), mark = text_argument(call, 0, "sep");
    if (mark.text && mark.length == 0)
        return value_fail(rendering, "split has an empty separator");
    json_t *parts = value_hold(rendering, json_array());
    int64_t left = limit_argument(call, 1, "maxsplit");
    for (int64_t at = 0, end; at <= text.length && rendering->status == QUENCH_OK;
         at = end + mark.length) {
        for (int64_t size; !mark.text && (size = size_if_among(rendering, text, at, mark));)
            at += size;
        if (!mark.text && at == text.length)
            break;
        end = left-- == 0 ? text.length : mark.text ? find(text, at, mark) : at;
        for (int32_t code;
             !mark.text && end < text.length && !size_if_among(rendering, text, end, mark);)
            end += take_character(text, end, &code);
        value_append(rendering, parts, value_string(rendering, text.text + at, end - at));
    }
    return parts;
}

/* Only at line feeds. */
json_t *builtin_split_lines(const struct invocation *call)
{
    struct span_of_text text = subject_of(call);
    json_t *lines = value_hold(call->rendering, json_array());
    for (int64_t at = 0, end; at < text.length && call->rendering->status == QUENCH_OK;
         at = end + 1) {
        end = find(text, at, (struct span_of_text){"\n", 1});
        bool returns = end > at && text.text[end - 1] == '\r';
        value_append(call->rendering, lines,
                     value_string(call->rendering, text.text + at, end - at - returns));
    }
    return lines;
}

json_t *builtin_indent(const struct invocation *call)
{
    struct rendering *rendering = call->rendering;
    json_t *width = builtin_argument(call, 0, "width"), *feed = value_string(rendering, "\n", 1);
    json_t *margin = json_is_string(width)
                         ? width
                         : value_operate(rendering, "*", value_string(rendering, " ", 1),
                                         width ? width : value_integer(rendering, 4));
    json_t *lines = builtin_split_lines(&(struct invocation){
        rendering, .subject = value_operate(rendering, "~", call->subject, feed)});
    for (size_t i = 0; i < json_array_size(lines); i++) {
        json_t *line = json_array_get(lines, i);
        if (i ? json_string_length(line) || value_is_true(builtin_argument(call, 2, "blank"))
              : value_is_true(builtin_argument(call, 1, "first")))
            value_check(rendering,
                        json_array_set(lines, i, value_operate(rendering, "~", margin, line)));
    }
    return value_join(rendering, lines, feed);
}

/* find, rfind and count */
json_t *builtin_find(const struct invocation *call)
{
    struct span_of_text text = subject_of(call), part = text_argument(call, 0, "");
    if (!part.length)
        return value_lack(call->rendering, "finding an empty string");
    int64_t count = 0, last = -1;
    for (int64_t at = 0;
         (at = find(text, at, part)) < text.length && value_spend(call->rendering, 1, 0);
         at += call->name[0] == 'r' ? 1 : part.length) {
        last = count == 0 || call->name[0] == 'r' ? at : last;
        count++;
    }
    if (last > 0)
        last = value_length(call->rendering, value_string(call->rendering, text.text, last));
    return value_integer(call->rendering, call->name[0] == 'c' ? count : last);
}

/* startswith, endswith, removeprefix and removesuffix */
json_t *builtin_has_end(const struct invocation *call)
{
    struct span_of_text text = subject_of(call);
    json_t *ends = builtin_argument(call, 0, "");
    bool removes = call->name[0] == 'r',
         at_start = call->name[0] == 's' || strstr(call->name, "prefix");
    size_t count = json_is_array(ends) ? json_array_size(ends) : ends != NULL;
    for (size_t i = 0; i < count; i++) {
        struct span_of_text end =
            value_text(call->rendering, json_is_array(ends) ? json_array_get(ends, i) : ends);
        int64_t at = at_start ? 0 : text.length - end.length;
        if (value_spend(call->rendering, 1 + end.length / 64, 0) && end.length <= text.length &&
            memcmp(text.text + at, end.text, (size_t)end.length) == 0)
            return removes ? value_string(call->rendering, text.text + (at_start ? end.length : 0),
                                          text.length - end.length)
                           : json_true();
    }
    return removes ? call->subject : json_false();
}

json_t *builtin_replace(const struct invocation *call)
{
    struct span_of_text text = subject_of(call);
    struct span_of_text old = text_argument(call, 0, "old"), new = text_argument(call, 1, "new");
    if (!old.length || !new.text)
        return value_lack(call->rendering, "replacing an empty string");
    struct builder result = {0};
    int64_t left = limit_argument(call, 2, "count");
    for (int64_t at = 0, end; at < text.length && value_spend(call->rendering, 1, new.length);
         at = end + old.length) {
        end = left-- == 0 ? text.length : find(text, at, old);
        builder_append(&result, text.text + at, end - at);
        builder_append(&result, new.text, end < text.length ? new.length : 0);
    }
    return value_built(call->rendering, &result);
}

/* upper, lower, capitalize and title */
json_t *builtin_change_case(const struct invocation *call)
{
    struct span_of_text text = subject_of(call);
    struct builder result = {0};
    char how = call->name[0];
    bool after_letter = false;
    for (int64_t at = 0; at < text.length && value_spend(call->rendering, 1, 0);) {
        int32_t code;
        uint8_t bytes[4];
        bool upper = how == 'u' || (how == 'c' && at == 0) || (how == 't' && !after_letter);
        at += take_character(text, at, &code);
        /* The filter's words end only at white space, a hyphen or an opening bracket. */
        after_letter = call->is_filter ? !is_space(code) && !(code < 0x80 && strchr("-({[<", code))
                                       : utf8proc_toupper(code) != utf8proc_tolower(code);
        builder_append(
            &result, bytes,
            utf8proc_encode_char(upper ? utf8proc_toupper(code) : utf8proc_tolower(code), bytes));
    }
    return value_built(call->rendering, &result);
}

/* Always 26 July 2024, which Llama 3.1 also assumes, so that tokens do not change from day to day.
 */
json_t *builtin_format_date(const struct invocation *call)
{
    const struct tm date = {
        .tm_year = 124, .tm_mon = 6, .tm_mday = 26, .tm_wday = 5, .tm_yday = 207, .tm_zone = ""};
    struct span_of_text format = text_argument(call, 0, "format");
    char text[256];
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    size_t length = strftime(text, sizeof text, format.text ? format.text : "", &date);
#pragma GCC diagnostic pop
    return value_string(call->rendering, text, (int64_t)length);
}
