#include "engine/text/rows/rows.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/scanner.h"

enum quench_status rows_open(struct rows *rows, struct input *input, const char *column)
{
    static const struct row_format *const formats[] = {&PARQUET_ROWS, &ARROW_ROWS, &CSV_ROWS,
                                                       &TEXT_ROWS};
    for (int i = 0;; i++) {
        *rows = (struct rows){input,
                              {.wanted = column},
                              "row",
                              .format = formats[i],
                              .state = memory_new(1, formats[i]->state_size)};
        TRY(rows->state ? rows->format->open(rows) : FAIL_MEMORY(input->error));
        if (!input_is_sound(input) || rows->columns.kind != DOCUMENT_PLAIN ||
            i + 1 == COUNT_OF(formats))
            return input->status;
        rows_close(rows);
    }
}

void rows_close(struct rows *rows)
{
    if (rows->state && rows->format->close)
        rows->format->close(rows->state);
    free(rows->state);
    free(rows->ids.items);
    free(rows->mask.items);
    free(rows->text);
    *rows = (struct rows){0};
}

enum quench_status rows_fail(const struct rows *rows, const char *format, ...)
{
    TRY(rows->input->status);
    char message[sizeof rows->input->error->message];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return FAIL_INPUT(rows->input->error, "%s, %s %lld: %s", rows->input->name, rows->unit,
                      (long long)rows->place, message);
}

bool rows_are_named(const struct rows *rows, const char *extension)
{
    for (const char *at = path_name(rows->input->name); (at = strcasestr(at, extension)); at++)
        if (!at[strlen(extension)] || at[strlen(extension)] == '.')
            return true;
    return false;
}

void rows_check_type(struct rows *rows, const char *name, const char *key, enum cell cell)
{
    enum document_kind kind = rows->columns.kind;
    bool chat = kind == DOCUMENT_CHAT;
    if (kind == DOCUMENT_IDS ? cell != CELL_NUMBERS && (key != MASK_COLUMN || cell != CELL_EMPTY)
        : chat
            ? key == *COLUMN_NAMES[COLUMN_MESSAGES] && cell != CELL_STRING && cell != CELL_OBJECTS
            : cell != CELL_STRING)
        input_refuse(rows->input, "has no %s in '%s': give --text-column another of %s",
                     kind == DOCUMENT_IDS ? "lists of integers"
                     : chat               ? "lists of messages"
                                          : "strings",
                     name, rows->columns.seen);
}

/* ---- Ids and their mask ---- */

/* A mask of 0 is padding. One that counts 1, 2, 3 numbers the sequences of a packed row. */
static enum quench_status pass_ids(struct rows *rows, const int32_t *mask)
{
    const struct row_sink *sink = rows->sink;
    for (int32_t i = 0, last = 0; i < min64(rows->ids.count, MOST_MASKED); i++) {
        if (mask && !mask[i])
            continue;
        if (last && mask[i] != last)
            sink->split(sink->context);
        last = mask ? mask[i] : 0;
        TRY(sink->id(sink->context, rows->ids.items[i]));
    }
    return QUENCH_OK;
}

enum quench_status rows_number(struct rows *rows, const char *key, double number)
{
    bool is_mask = key == MASK_COLUMN;
    struct numbers *list = is_mask ? &rows->mask : &rows->ids;
    if (number != floor(number) || fabs(number) > INT32_MAX || (is_mask && number < 0)) {
        char text[32] = "null";
        if (!isnan(number))
            snprintf(text, sizeof text, "%.15g", number);
        return rows_fail(rows, "%s is not %s", text,
                         is_mask ? "an attention mask's: it has 1 for a token and 0 for padding"
                                 : "a token id: ids are whole numbers from 0");
    }
    rows->all_ones &= !is_mask || number == 1;
    if (!is_mask && list->count == MOST_MASKED)
        TRY(pass_ids(rows, NULL));
    if (list->count++ >= MOST_MASKED)
        return is_mask ? QUENCH_OK : rows->sink->id(rows->sink->context, (int64_t)number);
    if (!RESERVE(list->items, list->capacity, list->count))
        return FAIL_MEMORY(rows->input->error);
    list->items[list->count - 1] = (int32_t)number;
    return QUENCH_OK;
}

enum quench_status rows_next(struct rows *rows, const struct row_sink *sink, bool *more)
{
    rows->sink = sink;
    rows->room = sink->room;
    rows->ids.count = rows->mask.count = 0;
    rows->all_ones = true;
    TRY(rows->format->next(rows, more));
    TRY(rows->input->status);
    long long ids = rows->ids.count, mask = rows->mask.count;
    if (ids && mask && ids != mask)
        return rows_fail(rows, "it has %lld ids, but %lld in its attention mask", ids, mask);
    if (ids <= MOST_MASKED)
        return pass_ids(rows, mask ? rows->mask.items : NULL);
    return rows->all_ones
               ? QUENCH_OK
               : rows_fail(rows, "a padded row has over %d ids: remove the padding", MOST_MASKED);
}

/* ---- Strings ---- */

/* Reads `count` bytes after the `held` ones, and gives the length of the whole characters. */
static int64_t read_characters(struct rows *rows, const struct stored_string *string, int64_t held,
                               int64_t count, bool last)
{
    if (!RESERVE(rows->text, rows->text_capacity, held + count + 1))
        input_lacks_memory(rows->input);
    if (!input_is_sound(rows->input))
        return 0;
    string->read(string->context, rows->text + held, count);
    const uint8_t *text = (uint8_t *)rows->text;
    int64_t at = 0, end = input_is_sound(rows->input) ? held + count : 0;
    for (int32_t code; at < end;) {
        int64_t size = text[at] & 0x80 ? utf8proc_iterate(text + at, end - at, &code) : 1;
        if (size <= 0)
            break;
        at += size;
    }
    if (end - at > (last ? 0 : 3))
        input_refuse(rows->input,
                     "has bytes that are not UTF-8 in '%s' of row %lld: mend or drop that row",
                     string->column, (long long)rows->place);
    return at;
}

enum quench_status rows_text(struct rows *rows, struct stored_string string)
{
    for (int64_t left = string.length, held = 0; left > 0 && !*rows->sink->enough;) {
        int64_t count = min64(left, TEXT_PART - held);
        left -= count;
        int64_t whole = read_characters(rows, &string, held, count, left == 0);
        TRY(rows->input->status);
        TRY(rows->sink->text(rows->sink->context, rows->text, whole, left == 0));
        held += count - whole;
        memmove(rows->text, rows->text + whole, (size_t)held);
    }
    return QUENCH_OK;
}

/* ---- Trees ---- */

static bool afford(struct rows *rows, int64_t bytes)
{
    rows->room = max64(rows->room - bytes, -1);
    return rows->room >= 0 && input_is_sound(rows->input);
}

json_t *rows_value(struct rows *rows, json_t *value)
{
    if (!value)
        input_lacks_memory(rows->input);
    if (afford(rows, TREE_VALUE_BYTES +
                         (json_is_array(value) || json_is_object(value)) * TREE_OBJECT_BYTES))
        return value;
    json_decref(value);
    return NULL;
}

json_t *rows_string(struct rows *rows, struct stored_string string)
{
    if (!afford(rows, string.length)) {
        string.read(string.context, NULL, string.length);
        return NULL;
    }
    int64_t length = read_characters(rows, &string, 0, string.length, true);
    return rows_value(rows, json_stringn_nocheck(rows->text, (size_t)length));
}

void rows_put(struct rows *rows, json_t *parent, const char *key, json_t *item)
{
    if (!item || !afford(rows, TREE_VALUE_BYTES + (key ? (int64_t)strlen(key) : 0)))
        json_decref(item);
    else if (key ? json_object_set_new_nocheck(parent, key, item)
                 : json_array_append_new(parent, item))
        input_lacks_memory(rows->input);
}

enum quench_status rows_chat(struct rows *rows, json_t *row)
{
    enum quench_status status = rows->input->status;
    if (status == QUENCH_OK)
        status = rows->sink->chat(rows->sink->context, rows->room < 0 ? NULL : row);
    json_decref(row);
    return status;
}
