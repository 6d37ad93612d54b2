#include "engine/base/json.h"

#include <math.h>
#include <string.h>

#include "engine/base/file.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/base/wrong_file.h"

#define DIGITS "0123456789"
/* Leads the string that stands for a number. */
#define MARK "\1number:"
#define QUOTED_MARK "\"\\u0001number:"

enum { MOST_VALUES = 1 << 22, SURE_DIGITS = 18 };
static const int64_t LARGEST_FILE = 256 * MIB;

/* The length of the string at the start of `text`, quotes included, within `left` bytes. */
static int64_t quoted_length(const char *text, int64_t left)
{
    int64_t length = 1;
    while (length < left && text[length] != '"')
        length += text[length] == '\\' ? 2 : 1;
    return min64(length + 1, left);
}

enum quench_status json_check_size(const char *text, int64_t length, struct quench_error *error)
{
    int64_t values = 0;
    for (int64_t at = 0; length > MOST_VALUES && at < length;) {
        values += text[at] == ',' || text[at] == '[' || text[at] == '{';
        at += text[at] == '"' ? quoted_length(text + at, length - at) : 1;
    }
    if (values > MOST_VALUES)
        return FAIL_INPUT(error, "it holds over %d JSON values, far more than any model calls for",
                          MOST_VALUES);
    return QUENCH_OK;
}

static bool is_unheld(const char *word, int64_t length)
{
    int sign = *word == '-';
    if (length == 3 ? string_starts_with(word, "NaN")
                    : length - sign == 8 && string_starts_with(word + sign, "Infinity"))
        return true;
    return length - sign > SURE_DIGITS && (int64_t)strspn(word + sign, DIGITS) == length - sign;
}

/* NULL when memory runs out. */
static char *with_numbers_marked(const char *text)
{
    struct builder marked = {0};
    for (int64_t left = (int64_t)strlen(text), length; left; text += length, left -= length) {
        length = *text == '"' ? quoted_length(text, left)
                              : max64((int64_t)strcspn(text, "\",:[]{} \t\r\n"), 1);
        if (is_unheld(text, length))
            builder_format(&marked, QUOTED_MARK "%.*s\"", (int)length, text);
        else
            builder_append(&marked, text, length);
    }
    return builder_finish(&marked);
}

/* In place. */
static void unmark_numbers(char *text)
{
    if (!strstr(text, QUOTED_MARK))
        return;
    char *kept = text;
    const int64_t mark = (int64_t)strlen(QUOTED_MARK);
    for (int64_t left = (int64_t)strlen(text), length; left; text += length, left -= length) {
        length = *text == '"' ? quoted_length(text, left) : 1;
        bool marked = string_starts_with(text, QUOTED_MARK) && text[length] != ':' &&
                      is_unheld(text + mark, length - mark - 1);
        int64_t count = marked ? length - mark - 1 : length;
        memmove(kept, text + (marked ? mark : 0), (size_t)count);
        kept += count;
    }
    *kept = '\0';
}

bool json_is_unheld_number(const json_t *value)
{
    return json_is_string(value) && string_starts_with(json_string_value(value), MARK);
}

const char *json_quotes_advice(const json_t *value)
{
    return json_is_string(value) && !json_is_unheld_number(value) ? ", without quotes" : "";
}

static enum quench_status parse_object(const char *text, json_t **object,
                                       struct quench_error *error)
{
    TRY(json_check_size(text, (int64_t)strlen(text), error));
    json_error_t fault;
    json_t *value = json_loads(text, 0, &fault);
    if (!value) {
        char *marked = with_numbers_marked(text);
        if (!marked)
            return FAIL_MEMORY(error);
        value = json_loads(marked, 0, &fault);
        free(marked);
    }
    if (!value && json_error_code(&fault) == json_error_out_of_memory)
        return FAIL_MEMORY(error);
    if (!value)
        return FAIL_INPUT(error, "line %d: not valid JSON (%s)", fault.line, fault.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return FAIL_INPUT(error, "it must hold a JSON object");
    }
    *object = value;
    return QUENCH_OK;
}

enum quench_status json_file_load(const char *path, json_t **object, struct quench_error *error)
{
    char *text;
    *object = NULL;
    TRY(quench_text_load(path, LARGEST_FILE, &text, error));
    enum quench_status status = parse_object(text, object, error);
    if (status == QUENCH_BAD_INPUT && wrong_file_refuse(path, text, error) == QUENCH_OK)
        error_prefix(error, "%s", path);
    free(text);
    return status;
}

enum quench_status json_file_save(const char *path, const json_t *value, struct quench_error *error)
{
    char *text = json_dumps(value, JSON_INDENT(2));
    if (!text)
        return FAIL_MEMORY(error);
    unmark_numbers(text);
    size_t length = strlen(text);
    text[length] = '\n';
    enum quench_status status = file_save(path, text, (int64_t)length + 1, error);
    free(text);
    return status;
}

json_t *json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) || json_is_unheld_number(value) ? NULL : value;
}

int64_t json_whole(const json_t *object, const char *key, int64_t absent)
{
    const json_t *value = json_object_get(object, key);
    double number = json_number_value(value);
    return json_is_number(value) && fabs(number) < 0x1p53 && number == floor(number)
               ? (int64_t)number
               : absent;
}

bool json_says(const json_t *object, const char *key, const char *text)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}
