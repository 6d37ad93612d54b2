#include "engine/text/jinja/builtins.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"

json_t *builtin_argument(const struct invocation *call, size_t place, const char *name)
{
    json_t *value = json_array_get(call->placed, call->first + place);
    return value ? value : json_object_get(call->named, name);
}

static json_t *argument_or(const struct invocation *call, size_t place, const char *name,
                           json_t *otherwise)
{
    json_t *value = builtin_argument(call, place, name);
    return value ? value : otherwise;
}

static bool is_named(const struct invocation *call, const char *name)
{
    return strcmp(call->name, name) == 0;
}

/* By a path such as "a.b" or "0". An absent path gives the item itself. */
static json_t *attribute(struct rendering *rendering, json_t *item, json_t *path)
{
    if (!json_is_string(path))
        return path && !json_is_null(path) ? value_item(rendering, item, path) : item;
    for (const char *at = json_string_value(path); rendering->status == QUENCH_OK; at++) {
        size_t length = strcspn(at, ".");
        item = value_item(rendering, item,
                          length && strspn(at, "0123456789") == length
                              ? value_integer(rendering, strtoll(at, NULL, 10))
                              : value_string(rendering, at, (int64_t)length));
        if (!*(at += length))
            break;
    }
    return item;
}

/* ---- Functions ---- */

static json_t *raise_exception(const struct invocation *call)
{
    json_t *message = argument_or(call, 0, "message", call->rendering->undefined);
    if (call->rendering->status == QUENCH_OK)
        call->rendering->fault = JINJA_RAISED;
    return value_fail(call->rendering, "%.200s", value_text(call->rendering, message).text);
}

/* dict and namespace, from a dictionary or a list of pairs, and from named arguments. */
static json_t *dict(const struct invocation *call)
{
    struct rendering *rendering = call->rendering;
    json_t *made = value_hold(rendering, json_object()), *given = json_array_get(call->placed, 0);
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_t *pair = json_array_get(given, i);
        if (json_array_size(pair) != 2)
            return value_fail(rendering, "a dictionary is made of pairs");
        value_put(rendering, made, value_as_key(rendering, json_array_get(pair, 0)),
                  json_array_get(pair, 1));
    }
    for (json_t *const *from = (json_t *[]){given, call->named}, *const *end = from + 2; from < end;
         from++)
        for (void *at = json_object_iter(*from); at; at = json_object_iter_next(*from, at))
            value_put(rendering, made, json_object_iter_key(at), json_object_iter_value(at));
    int64_t weight = value_weight(rendering, made);
    if (is_named(call, "namespace")) {
        rendering->lasting_bytes += weight;
        value_append(rendering, rendering->namespaces, made);
    }
    return made;
}

static json_t *range(const struct invocation *call)
{
    size_t count = json_array_size(call->placed);
    int64_t numbers[3] = {0, 0, 1};
    for (size_t i = 0; i < count && i < 3; i++)
        numbers[count == 1 ? 1 : i] =
            max64(min64(json_integer_value(builtin_argument(call, i, "")), INT32_MAX), INT32_MIN);
    json_t *list = value_hold(call->rendering, json_array());
    for (int64_t i = numbers[0];
         (numbers[2] < 0 ? i > numbers[1] : i < numbers[1]) && call->rendering->status == QUENCH_OK;
         i += numbers[2])
        value_append(call->rendering, list, value_integer(call->rendering, i));
    return list;
}

/* ---- Objects ---- */

static json_t *get(const struct invocation *call)
{
    json_t *value =
        value_item(call->rendering, call->subject, argument_or(call, 0, "", json_null()));
    return value != call->rendering->undefined ? value : argument_or(call, 1, "", json_null());
}

/* ---- Orders ---- */

/* What an item is compared by. */
static json_t *key_of(const struct invocation *call, json_t *item, json_t *path, json_t *cased)
{
    json_t *key = attribute(call->rendering, item, path);
    return value_is_string(call->rendering, key) && !value_is_true(cased)
               ? builtin_change_case(&(struct invocation){call->rendering, "lower", .subject = key})
               : key;
}

/* By insertion, which is stable; lists are small. */
static json_t *sorted(const struct invocation *call, json_t *items, json_t *path, json_t *cased,
                      bool falling)
{
    struct rendering *rendering = call->rendering;
    json_t *list = value_hold(rendering, json_array()), *keys = value_hold(rendering, json_array());
    for (size_t i = 0; i < json_array_size(items) && rendering->status == QUENCH_OK; i++) {
        json_t *item = json_array_get(items, i), *key = key_of(call, item, path, cased);
        size_t at = i;
        while (at > 0 && value_spend(rendering, 1, 0) &&
               !value_equals(rendering, key, json_array_get(keys, at - 1)) &&
               json_is_true(value_operate(rendering, falling ? ">" : "<", key,
                                          json_array_get(keys, at - 1))))
            at--;
        if (value_spend(rendering, 1, 4 * sizeof item))
            value_check(rendering,
                        json_array_insert(keys, at, key) || json_array_insert(list, at, item));
    }
    return list;
}

static json_t *sort(const struct invocation *call)
{
    return sorted(call, value_items(call->rendering, call->subject),
                  builtin_argument(call, 2, "attribute"),
                  builtin_argument(call, 1, "case_sensitive"),
                  value_is_true(builtin_argument(call, 0, "reverse")));
}

/* min and max */
static json_t *extreme(const struct invocation *call)
{
    json_t *list = sorted(call, value_items(call->rendering, call->subject),
                          builtin_argument(call, 1, "attribute"),
                          builtin_argument(call, 0, "case_sensitive"), is_named(call, "max"));
    return value_borrow(call->rendering, json_array_get(list, 0));
}

static json_t *unique(const struct invocation *call)
{
    struct rendering *rendering = call->rendering;
    json_t *items = value_items(rendering, call->subject);
    json_t *list = value_hold(rendering, json_array()), *keys = value_hold(rendering, json_array());
    for (size_t i = 0; i < json_array_size(items) && rendering->status == QUENCH_OK; i++) {
        json_t *key = key_of(call, json_array_get(items, i), builtin_argument(call, 1, "attribute"),
                             builtin_argument(call, 0, "case_sensitive"));
        if (json_is_true(value_operate(rendering, "in", key, keys)))
            continue;
        value_append(rendering, keys, key);
        value_append(rendering, list, json_array_get(items, i));
    }
    return list;
}

/* items, dictsort, keys and values */
static json_t *members(const struct invocation *call)
{
    struct rendering *rendering = call->rendering;
    if (!json_is_object(call->subject) && call->subject != rendering->undefined)
        return value_fail(rendering, "'%s' needs a dictionary", call->name);
    json_t *keys = value_items(rendering, call->subject),
           *list = value_hold(rendering, json_array());
    for (size_t i = 0; i < json_array_size(keys) && rendering->status == QUENCH_OK; i++) {
        json_t *key = json_array_get(keys, i), *value = value_item(rendering, call->subject, key);
        value_append(rendering, list,
                     is_named(call, "keys") ? key
                     : is_named(call, "values")
                         ? value
                         : value_hold(rendering, json_pack("[OO]", key, value)));
    }
    if (!is_named(call, "dictsort"))
        return list;
    bool by_value =
        strcmp(value_text(rendering, argument_or(call, 1, "by", json_null())).text, "value") == 0;
    return sorted(call, list, value_integer(rendering, by_value),
                  builtin_argument(call, 0, "case_sensitive"),
                  value_is_true(builtin_argument(call, 2, "reverse")));
}

/* ---- Filters ---- */

/* safe, escape and e */
static json_t *mark(const struct invocation *call)
{
    return value_marked(call->rendering, is_named(call, "safe")
                                             ? call->subject
                                             : value_escaped(call->rendering, call->subject));
}

static json_t *length(const struct invocation *call)
{
    return value_integer(call->rendering, value_length(call->rendering, call->subject));
}

static json_t *to_string(const struct invocation *call)
{
    if (value_is_string(call->rendering, call->subject))
        return call->subject;
    struct span_of_text text = value_text(call->rendering, call->subject);
    return value_string(call->rendering, text.text, text.length);
}

/* int and float */
static json_t *to_number(const struct invocation *call)
{
    json_t *value = call->subject;
    const char *text = json_string_value(value);
    char *end = NULL;
    double number = text ? strtod(text, &end) : json_number_value(value) + json_is_true(value);
    bool sound = text ? end > text && !end[strspn(end, " \t\r\n")] && !strpbrk(text, "xX")
                      : json_is_number(value) || json_is_boolean(value);
    if (!sound && builtin_argument(call, 0, "default"))
        return builtin_argument(call, 0, "default");
    number = sound ? number : 0;
    return is_named(call, "float") ? value_real(call->rendering, number)
           : fabs(number) < 0x1p53 ? value_integer(call->rendering, (int64_t)number)
                                   : value_lack(call->rendering, "an integer of over 53 bits");
}

static json_t *absolute(const struct invocation *call)
{
    return value_operate(
        call->rendering, "*", call->subject,
        value_integer(call->rendering, json_number_value(call->subject) < 0 ? -1 : 1));
}

static json_t *rounded(const struct invocation *call)
{
    char text[400];
    int64_t digits = json_integer_value(builtin_argument(call, 0, "precision"));
    if (digits < 0 || digits > 20 || !json_is_real(call->subject))
        return digits < 0 ? value_lack(call->rendering, "rounding to tens") : call->subject;
    snprintf(text, sizeof text, "%.*f", (int)digits, json_real_value(call->subject));
    return value_real(call->rendering, strtod(text, NULL));
}

/* The method fills in braces, and the filter percent signs. */
static json_t *format(const struct invocation *call)
{
    return value_format(call->rendering, call->subject, call->placed, call->named, call->is_filter);
}

static json_t *to_list(const struct invocation *call)
{
    return value_items(call->rendering, call->subject);
}

static json_t *to_json(const struct invocation *call)
{
    json_t *indent = builtin_argument(call, 1, "indent"),
           *marks = builtin_argument(call, 2, "separators");
    if (json_is_string(indent))
        return value_lack(call->rendering, "an indent that is a string");
    return value_to_json(
        call->rendering, call->subject,
        (struct json_style){json_is_integer(indent) ? json_integer_value(indent) : -1,
                            value_is_true(builtin_argument(call, 0, "ensure_ascii")),
                            value_is_true(builtin_argument(call, 3, "sort_keys")),
                            json_string_value(json_array_get(marks, 0)),
                            json_string_value(json_array_get(marks, 1))});
}

/* Servers have it, though transformers does not. */
static json_t *from_json(const struct invocation *call)
{
    struct span_of_text text = value_text(call->rendering, call->subject);
    if (!value_spend(call->rendering, 1, 128 * text.length)) /* the most that its tree can take */
        return call->rendering->undefined;
    call->rendering->bytes -= 128 * text.length;
    json_t *tree = json_loadb(text.text, (size_t)text.length, JSON_DECODE_ANY, NULL);
    if (!tree)
        return value_fail(call->rendering, "from_json is given no JSON");
    value_spend(call->rendering, 1, value_weight(call->rendering, tree));
    return value_hold(call->rendering, tree);
}

static json_t *or_default(const struct invocation *call)
{
    bool lacking = value_is_true(builtin_argument(call, 1, "boolean"))
                       ? !value_is_true(call->subject)
                       : call->subject == call->rendering->undefined;
    return lacking ? argument_or(call, 0, "default_value", value_string(call->rendering, "", 0))
                   : call->subject;
}

/* first and last */
static json_t *end_item(const struct invocation *call)
{
    return value_item(call->rendering, to_list(call),
                      value_integer(call->rendering, -is_named(call, "last")));
}

static json_t *reverse(const struct invocation *call)
{
    json_t *bounds[] = {json_null(), json_null(), value_integer(call->rendering, -1)};
    return value_slice(call->rendering,
                       json_is_object(call->subject) ? to_list(call) : call->subject, bounds);
}

/* Each item's attribute. */
static json_t *attributes(const struct invocation *call, json_t *path, json_t *otherwise)
{
    json_t *items = to_list(call), *list = value_hold(call->rendering, json_array());
    for (size_t i = 0; i < json_array_size(items) && call->rendering->status == QUENCH_OK; i++) {
        json_t *value = attribute(call->rendering, json_array_get(items, i), path);
        value_append(call->rendering, list,
                     value == call->rendering->undefined && otherwise ? otherwise : value);
    }
    return list;
}

static json_t *join(const struct invocation *call)
{
    struct rendering *rendering = call->rendering;
    json_t *argument = argument_or(call, 0, "d", rendering->undefined);
    if (!call->is_filter)
        return value_join(rendering, value_items(rendering, argument), call->subject);
    return value_join(rendering, attributes(call, builtin_argument(call, 1, "attribute"), NULL),
                      argument);
}

static json_t *sum(const struct invocation *call)
{
    json_t *items = attributes(call, builtin_argument(call, 0, "attribute"), NULL);
    json_t *total = argument_or(call, 1, "start", value_integer(call->rendering, 0));
    for (size_t i = 0; i < json_array_size(items) && call->rendering->status == QUENCH_OK; i++)
        total = value_operate(call->rendering, "+", total, json_array_get(items, i));
    return total;
}

/* Calls the filter or test that is named by the argument at `place`, with the ones after it. */
static json_t *call_named(enum syntax_kind kind, const struct invocation *call, size_t place,
                          json_t *subject)
{
    struct invocation inner = *call;
    inner.name = value_text(call->rendering, argument_or(call, place, "", json_null())).text;
    inner.subject = subject;
    inner.first += place + 1;
    return inner.first > 8 ? value_lack(call->rendering, "over 8 filters in one")
                           : builtin_call(kind, &inner);
}

static json_t *map(const struct invocation *call)
{
    json_t *list = value_hold(call->rendering, json_array());
    if (!value_is_true(call->subject))
        return list;
    if (json_array_size(call->placed) == call->first)
        return attributes(call, json_object_get(call->named, "attribute"),
                          json_object_get(call->named, "default"));
    json_t *items = to_list(call);
    for (size_t i = 0; i < json_array_size(items) && call->rendering->status == QUENCH_OK; i++)
        value_append(call->rendering, list,
                     call_named(SYNTAX_FILTER, call, 0, json_array_get(items, i)));
    return list;
}

/* select, reject, selectattr and rejectattr */
static json_t *pick(const struct invocation *call)
{
    json_t *items = value_is_true(call->subject) ? to_list(call) : NULL;
    json_t *list = value_hold(call->rendering, json_array());
    bool by_member = string_ends_with(call->name, "attr");
    for (size_t i = 0; i < json_array_size(items) && value_spend(call->rendering, 1, 0); i++) {
        json_t *item = json_array_get(items, i);
        json_t *tested =
            attribute(call->rendering, item, by_member ? builtin_argument(call, 0, "") : NULL);
        if (builtin_argument(call, by_member, ""))
            tested = call_named(SYNTAX_TEST, call, by_member, tested);
        if (value_is_true(tested) == (call->name[0] == 's'))
            value_append(call->rendering, list, item);
    }
    return list;
}

/* ---- Tests ---- */

static json_t *test(const struct invocation *call)
{
    static const char *const operators[][2] = {
        {"equalto", "=="}, {"eq", "=="}, {"==", "=="},      {"ne", "!="},
        {"!=", "!="},      {"lt", "<"},  {"le", "<="},      {"gt", ">"},
        {"ge", ">="},      {"in", "in"}, {"<", "<"},        {"<=", "<="},
        {">", ">"},        {">=", ">="}, {"lessthan", "<"}, {"greaterthan", ">"}};
    json_t *value = call->subject, *other = argument_or(call, 0, "", json_null());
    bool defined = value != call->rendering->undefined;
    bool has_items = json_is_string(value) || json_is_array(value) || json_is_object(value);
    const struct {
        const char *name;
        bool passed;
    } tests[] = {
        {"defined", defined},
        {"undefined", !defined},
        {"none", json_is_null(value)},
        {"string", json_is_string(value) && defined},
        {"mapping", json_is_object(value)},
        {"iterable", has_items},
        {"sequence", has_items},
        {"boolean", json_is_boolean(value)},
        {"true", json_is_true(value)},
        {"false", json_is_false(value)},
        {"number", json_is_number(value) || json_is_boolean(value)},
        {"integer", json_is_integer(value)},
        {"float", json_is_real(value)},
        {"odd", json_integer_value(value) % 2 != 0},
        {"even", json_integer_value(value) % 2 == 0},
        {"sameas", value == other},
    };
    for (int i = 0; i < COUNT_OF(tests); i++)
        if (is_named(call, tests[i].name))
            return json_boolean(tests[i].passed);
    for (int i = 0; i < COUNT_OF(operators); i++)
        if (is_named(call, operators[i][0]))
            return value_operate(call->rendering, operators[i][1], value, other);
    if (is_named(call, "divisibleby"))
        return json_boolean(!value_is_true(value_operate(call->rendering, "%", value, other)));
    return value_lack(call->rendering, call->name);
}

/* ---- The table ---- */

enum use { FUNCTION = 1, FILTER = 2, OF_STRINGS = 4, OF_OBJECTS = 8 };

/* `parameters` are between spaces, and NULL takes any. What else is given would be ignored. */
static const struct entry {
    const char *name;
    unsigned uses;
    builtin *perform;
    const char *parameters;
} builtins[] = {
    {"raise_exception", FUNCTION, raise_exception, "message"},
    {"strftime_now", FUNCTION, builtin_format_date, "format"},
    {"dict", FUNCTION, dict, NULL},
    {"namespace", FUNCTION, dict, NULL},
    {"range", FUNCTION, range, "_ _ _"},
    {"get", OF_OBJECTS, get, "_ _"},
    {"keys", OF_OBJECTS, members, ""},
    {"values", OF_OBJECTS, members, ""},
    {"items", OF_OBJECTS | FILTER, members, ""},
    {"dictsort", FILTER, members, "case_sensitive by reverse"},
    {"trim", FILTER, builtin_strip, "chars"},
    {"strip", OF_STRINGS, builtin_strip, "_"},
    {"lstrip", OF_STRINGS, builtin_strip, "_"},
    {"rstrip", OF_STRINGS, builtin_strip, "_"},
    {"split", OF_STRINGS, builtin_split, "sep maxsplit"},
    {"splitlines", OF_STRINGS, builtin_split_lines, ""},
    {"startswith", OF_STRINGS, builtin_has_end, "_"},
    {"endswith", OF_STRINGS, builtin_has_end, "_"},
    {"removeprefix", OF_STRINGS, builtin_has_end, "_"},
    {"removesuffix", OF_STRINGS, builtin_has_end, "_"},
    {"find", OF_STRINGS, builtin_find, "_"},
    {"rfind", OF_STRINGS, builtin_find, "_"},
    {"count", OF_STRINGS, builtin_find, "_"},
    {"replace", OF_STRINGS | FILTER, builtin_replace, "old new count"},
    {"upper", OF_STRINGS | FILTER, builtin_change_case, ""},
    {"lower", OF_STRINGS | FILTER, builtin_change_case, ""},
    {"capitalize", OF_STRINGS | FILTER, builtin_change_case, ""},
    {"title", OF_STRINGS | FILTER, builtin_change_case, ""},
    {"format", OF_STRINGS | FILTER, format, NULL},
    {"join", OF_STRINGS | FILTER, join, "d attribute"},
    {"indent", FILTER, builtin_indent, "width first blank"},
    {"safe", FILTER, mark, ""},
    {"escape", FILTER, mark, ""},
    {"e", FILTER, mark, ""},
    {"length", FILTER, length, ""},
    {"count", FILTER, length, ""},
    {"string", FILTER, to_string, ""},
    {"int", FILTER, to_number, "default"},
    {"float", FILTER, to_number, "default"},
    {"abs", FILTER, absolute, ""},
    {"round", FILTER, rounded, "precision"},
    {"list", FILTER, to_list, ""},
    {"tojson", FILTER, to_json, "ensure_ascii indent separators sort_keys"},
    {"from_json", FILTER, from_json, ""},
    {"default", FILTER, or_default, "default_value boolean"},
    {"d", FILTER, or_default, "default_value boolean"},
    {"first", FILTER, end_item, ""},
    {"last", FILTER, end_item, ""},
    {"reverse", FILTER, reverse, ""},
    {"sort", FILTER, sort, "reverse case_sensitive attribute"},
    {"min", FILTER, extreme, "case_sensitive attribute"},
    {"max", FILTER, extreme, "case_sensitive attribute"},
    {"unique", FILTER, unique, "case_sensitive attribute"},
    {"sum", FILTER, sum, "attribute start"},
    {"map", FILTER, map, NULL},
    {"select", FILTER, pick, NULL},
    {"reject", FILTER, pick, NULL},
    {"selectattr", FILTER, pick, NULL},
    {"rejectattr", FILTER, pick, NULL},
};

static const struct entry *find(const char *name, unsigned uses)
{
    for (int i = 0; i < COUNT_OF(builtins); i++)
        if (builtins[i].uses & uses && strcmp(name, builtins[i].name) == 0)
            return &builtins[i];
    return NULL;
}

bool builtin_is_function(const char *name)
{
    return find(name, FUNCTION);
}

bool builtin_is_method(const char *name)
{
    return find(name, OF_OBJECTS);
}

static bool has_word(const char *words, const char *word)
{
    for (size_t length; *words; words += length + (words[length] != 0))
        if ((length = strcspn(words, " ")) == strlen(word) && memcmp(words, word, length) == 0)
            return true;
    return false;
}

static bool takes_arguments(const char *parameters, const struct invocation *call)
{
    size_t count = call->first + (*parameters != 0);
    for (const char *at = parameters; *at; at++)
        count += *at == ' ';
    for (void *at = json_object_iter(call->named); at; at = json_object_iter_next(call->named, at))
        if (!has_word(parameters, json_object_iter_key(at)))
            return false;
    return json_array_size(call->placed) <= count;
}

json_t *builtin_call(enum syntax_kind kind, const struct invocation *call)
{
    struct rendering *rendering = call->rendering;
    if (!value_spend(rendering, 1, 0))
        return rendering->undefined;
    if (kind == SYNTAX_TEST)
        return test(call);
    unsigned use = kind == SYNTAX_CALL                         ? FUNCTION
                   : kind == SYNTAX_FILTER                     ? FILTER
                   : json_is_object(call->subject)             ? OF_OBJECTS
                   : value_is_string(rendering, call->subject) ? OF_STRINGS
                                                               : 0;
    const struct entry *entry = find(call->name, use);
    if (entry && (!entry->parameters || takes_arguments(entry->parameters, call)))
        return entry->perform(call);
    /* These fail in transformers too, whose sandbox lets no value be changed. */
    if (!entry && kind == SYNTAX_METHOD &&
        !(json_is_array(call->subject) && is_named(call, "count")) &&
        (find(call->name, OF_OBJECTS | OF_STRINGS) || call->subject == rendering->undefined ||
         has_word("append extend insert pop remove update setdefault clear", call->name)))
        return value_fail(rendering, "'%s' is no method of that value", call->name);
    char what[100];
    snprintf(what, sizeof what, entry ? "%.40s with those arguments" : "%.60s", call->name);
    return value_lack(rendering, what);
}
