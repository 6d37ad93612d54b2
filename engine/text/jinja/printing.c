/* Values as text, as Python writes them: by json.dumps, or by repr. */
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/text/jinja/values.h"

struct printer {
    struct rendering *rendering;
    struct builder text;
    bool json;
    struct json_style style;
};

static void put(struct printer *printer, const char *text, int64_t length)
{
    if (value_spend(printer->rendering, 0, length))
        builder_append(&printer->text, text, length);
}

static void put_word(struct printer *printer, const char *word)
{
    put(printer, word, (int64_t)strlen(word));
}

static void put_code(struct printer *printer, int32_t code)
{
    char escape[32];
    if (!printer->json)
        snprintf(escape, sizeof escape, "\\%c%0*x",
                 code < 0x100     ? 'x'
                 : code < 0x10000 ? 'u'
                                  : 'U',
                 code < 0x100     ? 2
                 : code < 0x10000 ? 4
                                  : 8,
                 (unsigned)code);
    else if (code < 0x10000)
        snprintf(escape, sizeof escape, "\\u%04x", (unsigned)code);
    else
        snprintf(escape, sizeof escape, "\\u%04x\\u%04x", 0xd7c0U + ((unsigned)code >> 10),
                 0xdc00U + ((unsigned)code & 0x3ff));
    put_word(printer, escape);
}

static bool needs_code(const struct printer *printer, int32_t code)
{
    if (code < 0x7f || printer->json)
        return code >= 0 && (code < ' ' || (code >= 0x7f && printer->style.ascii));
    return utf8proc_category(code) >= UTF8PROC_CATEGORY_ZS; /* separators and controls */
}

static void put_string(struct printer *printer, const char *text, size_t length)
{
    static const char escaped[] = "\\\n\r\t\b\f", names[] = "\\nrtbf";
    bool apostrophe = memchr(text, '\'', length) && !memchr(text, '"', length);
    char quote = printer->json || apostrophe ? '"' : '\'';
    value_spend(printer->rendering, (int64_t)length / 8, 0);
    put(printer, &quote, 1);
    for (int64_t at = 0, size; at < (int64_t)length && printer->rendering->status == QUENCH_OK;
         at += size) {
        int32_t code;
        size = utf8proc_iterate((const uint8_t *)text + at, (int64_t)length - at, &code);
        size = size > 0 ? size : 1;
        const char *special = memchr(escaped, text[at], printer->json ? 6 : 4);
        if (special || code == quote)
            put(printer, (char[]){'\\', special ? names[special - escaped] : quote}, 2);
        else if (needs_code(printer, code))
            put_code(printer, code);
        else
            put(printer, text + at, size);
    }
    put(printer, &quote, 1);
}

/* With the fewest digits that read back the same. */
static void put_real(struct printer *printer, double real)
{
    char text[40];
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, real);
        if (strtod(text, NULL) == real)
            break;
    }
    put_word(printer, text);
    put_word(printer, strpbrk(text, ".e") ? "" : ".0");
}

static void put_separator(struct printer *printer, bool comma, int depth)
{
    put_word(printer, !comma ? "" : printer->style.comma);
    put_word(printer, printer->style.indent < 0 ? "" : "\n");
    for (int64_t i = 0; i < depth * printer->style.indent; i++)
        put_word(printer, " ");
}

static void put_value(struct printer *printer, json_t *value, int depth);

/* The member whose key is the next after `last`'s, which may be NULL. */
static void *next_member(struct printer *printer, json_t *object, void *last)
{
    if (!printer->style.sorted)
        return last ? json_object_iter_next(object, last) : json_object_iter(object);
    void *best = NULL;
    for (void *at = json_object_iter(object); at && value_spend(printer->rendering, 1, 0);
         at = json_object_iter_next(object, at))
        if ((!last || strcmp(json_object_iter_key(at), json_object_iter_key(last)) > 0) &&
            (!best || strcmp(json_object_iter_key(at), json_object_iter_key(best)) < 0))
            best = at;
    return best;
}

static void put_container(struct printer *printer, json_t *value, int depth)
{
    size_t count = json_array_size(value) + json_object_size(value);
    void *member = NULL;
    put_word(printer, json_is_array(value) ? "[" : "{");
    for (size_t i = 0; i < count && printer->rendering->status == QUENCH_OK; i++) {
        put_separator(printer, i > 0, depth + 1);
        if ((member = next_member(printer, value, member))) {
            const char *key = json_object_iter_key(member);
            bool number = *key == '\xff';
            if (number && !printer->json)
                put_word(printer, key + 1);
            else
                put_string(printer, key + number, json_object_iter_key_len(member) - number);
            put_word(printer, printer->style.colon);
        }
        put_value(printer, member ? json_object_iter_value(member) : json_array_get(value, i),
                  depth + 1);
    }
    if (count > 0)
        put_separator(printer, false, depth);
    put_word(printer, json_is_array(value) ? "]" : "}");
}

static void put_value(struct printer *printer, json_t *value, int depth)
{
    char integer[24];
    value_spend(printer->rendering, 1 + depth * (printer->style.indent + 1), 0);
    if (value == printer->rendering->undefined) {
        value_fail(printer->rendering, "something undefined is written out");
    } else if (json_is_string(value)) {
        put_string(printer, json_string_value(value), json_string_length(value));
    } else if (json_is_integer(value)) {
        snprintf(integer, sizeof integer, "%lld", (long long)json_integer_value(value));
        put_word(printer, integer);
    } else if (json_is_real(value)) {
        put_real(printer, json_real_value(value));
    } else if (json_is_boolean(value)) {
        static const char *const words[2][2] = {{"False", "True"}, {"false", "true"}};
        put_word(printer, words[printer->json][json_is_true(value)]);
    } else if (json_is_null(value)) {
        put_word(printer, printer->json ? "null" : "None");
    } else {
        put_container(printer, value, depth);
    }
}

static json_t *print(struct printer printer, json_t *value)
{
    struct json_style *style = &printer.style;
    style->comma = style->comma ? style->comma : style->indent < 0 ? ", " : ",";
    style->colon = style->colon ? style->colon : ": ";
    put_value(&printer, value, 0);
    return value_built(printer.rendering, &printer.text);
}

json_t *value_to_json(struct rendering *rendering, json_t *value, struct json_style style)
{
    if (style.indent > 16)
        return value_lack(rendering, "an indent of over 16");
    style.indent = style.indent < 0 ? -1 : style.indent;
    return print((struct printer){rendering, .json = true, .style = style}, value);
}

struct span_of_text value_text(struct rendering *rendering, json_t *value)
{
    if (!json_is_string(value))
        value = print((struct printer){rendering, .style.indent = -1}, value);
    return (struct span_of_text){json_string_value(value), (int64_t)json_string_length(value)};
}

json_t *value_join(struct rendering *rendering, json_t *items, json_t *between)
{
    struct printer printer = {.rendering = rendering};
    struct span_of_text mark = value_text(rendering, between);
    for (size_t i = 0; i < json_array_size(items) && value_spend(rendering, 1, 0); i++) {
        struct span_of_text part = value_text(rendering, json_array_get(items, i));
        put(&printer, mark.text, i ? mark.length : 0);
        put(&printer, part.text, part.length);
    }
    return value_built(rendering, &printer.text);
}

/* The value that the field at *at stands for, or NULL. Widths and precisions are not supported. */
static json_t *take_field(struct rendering *rendering, const char **at, json_t *placed,
                          json_t *named, size_t *place)
{
    const char *name = *at + 1;
    size_t length = strcspn(name, "}:!.[");
    if (**at == '%') {
        json_t *value = json_array_get(placed, (*place)++);
        ++*at;
        return *name == 's' || (*name == 'd' && json_is_integer(value))
                   ? value
                   : value_lack(rendering, name - 1);
    }
    if (**at != '{' || name[length] != '}')
        return value_lack(rendering, *at);
    *at = name + length;
    return strspn(name, "0123456789") < length
               ? json_object_getn(named, name, length)
               : json_array_get(placed, length ? strtoul(name, NULL, 10) : (*place)++);
}

json_t *value_format(struct rendering *rendering, json_t *format, json_t *placed, json_t *named,
                     bool percent)
{
    struct printer printer = {.rendering = rendering};
    size_t place = 0;
    for (const char *at = value_text(rendering, format).text; value_spend(rendering, 1, 0) && *at;
         at++) {
        bool special = percent ? *at == '%' : *at == '{' || *at == '}';
        if (!special || at[1] == *at) {
            put(&printer, at += special, 1);
            continue;
        }
        json_t *value = take_field(rendering, &at, placed, named, &place);
        struct span_of_text text =
            value_text(rendering, value ? value : value_fail(rendering, "a format lacks a value"));
        put(&printer, text.text, text.length);
    }
    return value_built(rendering, &printer.text);
}

/* ---- Jinja's Markup: a string that is added to a safe one is escaped first. ---- */

json_t *value_marked(struct rendering *rendering, json_t *value)
{
    struct span_of_text text = value_text(rendering, value);
    json_t *copy = value_string(rendering, text.text, text.length);
    rendering->lasting_bytes += value_weight(rendering, copy);
    value_append(rendering, rendering->markup, copy);
    return copy;
}

bool value_is_marked(struct rendering *rendering, const json_t *value)
{
    size_t at = json_array_size(rendering->markup);
    value_spend(rendering, (int64_t)at / BYTES_PER_STEP, 0);
    while (at > 0 && json_array_get(rendering->markup, at - 1) != value)
        at--;
    return at > 0;
}

json_t *value_escaped(struct rendering *rendering, json_t *value)
{
    static const char signs[] = "&<>'\"", *const names[] = {"&amp;", "&lt;", "&gt;", "&#39;",
                                                            "&#34;"};
    if (value_is_marked(rendering, value))
        return value;
    struct printer printer = {.rendering = rendering};
    struct span_of_text text = value_text(rendering, value);
    for (int64_t at = 0; at < text.length && value_spend(rendering, at % 8 == 0, 0); at++) {
        const char *sign = memchr(signs, text.text[at], sizeof signs - 1);
        put(&printer, sign ? names[sign - signs] : text.text + at,
            sign ? (int64_t)strlen(names[sign - signs]) : 1);
    }
    return value_built(rendering, &printer.text);
}
