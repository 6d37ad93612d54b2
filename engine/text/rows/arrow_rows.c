/*
 * Arrow's IPC stream, as the datasets library saves it: a schema, then batches of rows. Each is a
 * FlatBuffers message and a body of buffers. All is read in place. The numbers of fields and types
 * are those of Arrow's Message.fbs and Schema.fbs.
 */
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/rows/rows.h"

#define REWRITE "save the data set with to_parquet"

enum { MOST_FIELDS = 10000, DEEPEST = 32, NUMBERS_AT_ONCE = 1024 };
enum { MESSAGE_KIND = 1, MESSAGE_HEADER, MESSAGE_BODY_SIZE, KIND_SCHEMA = 1, KIND_BATCH = 3 };
enum { SCHEMA_FIELDS = 1, FIELD_NAME = 0, FIELD_TYPE = 2, FIELD_DETAILS, FIELD_DICTIONARY };
enum { FIELD_CHILDREN = 5, BATCH_ROWS = 0, BATCH_NODES, BATCH_BUFFERS, BATCH_COMPRESSION };
enum type { NOTHING = 1, INTEGER, REAL, STRING = 5, BOOLEAN, LIST = 12, STRUCT, UNION };
enum { BINARY = 4, FIXED_LIST = 16, MAP, LARGE_BINARY = 19, LARGE_STRING, LARGE_LIST, CODED = 0 };

/* The schema is a tree in pre-order: a field's children follow it, up to `end`. */
struct field {
    char name[128];
    const char *key; /* of a column that is read */
    int type, end, buffer_count;
    int64_t width; /* bytes of a number or an offset; items of a fixed list */
    bool is_signed;

    /* In the present batch. The buffers are validity bits, numbers or offsets, and bytes. */
    int64_t length, nulls, buffers[3];
};

struct arrow_rows {
    struct input *input;
    struct field *fields;
    int64_t count, capacity;
    int64_t next_message, row, row_count;
    int64_t place; /* of the string being read */
};

/* ---- FlatBuffers. Places are offsets in the file, and 0 is none. ---- */

static int64_t unsigned_at(struct input *input, int64_t place, int64_t size)
{
    uint64_t number = 0;
    if (place && input_read(input, place, &number, size) && number >> 48)
        input_damaged(input, "a size is too large");
    return input_is_sound(input) ? (int64_t)number : 0;
}

/* A table starts with the way back to the list of its members' offsets. */
static int64_t member(struct input *input, int64_t table, int id)
{
    int64_t list = table - (int32_t)unsigned_at(input, table, 4), entry = 4 + 2 * id;
    int64_t offset = entry < unsigned_at(input, list, 2) ? unsigned_at(input, list + entry, 2) : 0;
    return offset ? table + offset : 0;
}

static int64_t follow(struct input *input, int64_t place)
{
    return place + unsigned_at(input, place, 4);
}

static int64_t number_of(struct input *input, int64_t table, int id, int size)
{
    return unsigned_at(input, member(input, table, id), size);
}

/* A table, or a list or string, which starts with its length. */
static int64_t part_of(struct input *input, int64_t table, int id)
{
    return follow(input, member(input, table, id));
}

/* Gives the header of the next message of that kind, or 0 at the end. */
static int64_t next_message(struct arrow_rows *state, int kind, int64_t *body)
{
    struct input *input = state->input;
    for (int64_t size; (size = unsigned_at(input, state->next_message + 4, 4));) {
        int64_t message = follow(input, state->next_message + 8);
        *body = state->next_message + 8 + size;
        state->next_message = *body + number_of(input, message, MESSAGE_BODY_SIZE, 8);
        if (state->next_message > input->size)
            input_damaged(input, "a batch ends too soon");
        if (number_of(input, message, MESSAGE_KIND, 1) == kind)
            return part_of(input, message, MESSAGE_HEADER);
    }
    return 0;
}

/* ---- The schema ---- */

static struct field read_field(struct input *input, int64_t table)
{
    struct field field = {.type = (int)number_of(input, table, FIELD_TYPE, 1), .width = 4};
    int64_t name = part_of(input, table, FIELD_NAME),
            details = part_of(input, table, FIELD_DETAILS);
    input_read(input, name + 4, field.name, min64(unsigned_at(input, name, 4), 127));
    int type = field.type = member(input, table, FIELD_DICTIONARY) ? CODED : field.type;
    if (type == INTEGER || type == FIXED_LIST) {
        field.width = number_of(input, details, 0, 4) / (type == INTEGER ? 8 : 1);
        field.is_signed = type == INTEGER && number_of(input, details, 1, 1);
    } else if (type == REAL) {
        field.width = 2 << (number_of(input, details, 0, 2) & 3);
    } else if (type >= LARGE_BINARY) {
        field.width = 8;
        field.type = type == LARGE_STRING ? STRING : type == LARGE_LIST ? LIST : BINARY;
    }
    if (type == UNION || type > LARGE_LIST || field.width > (type == FIXED_LIST ? INT32_MAX : 8))
        input_refuse(input, "has '%s' in a layout that is not supported: " REWRITE, field.name);
    field.buffer_count = type == NOTHING                                ? 0
                         : type == STRUCT || type == FIXED_LIST         ? 1
                         : field.type == STRING || field.type == BINARY ? 3
                                                                        : 2;
    return field;
}

static void read_fields(struct arrow_rows *state, int64_t list, int depth)
{
    struct input *input = state->input;
    for (int64_t i = 0; i < unsigned_at(input, list, 4); i++) {
        int64_t index = state->count, table = follow(input, list + 4 + 4 * i);
        if (index == MOST_FIELDS || depth == DEEPEST)
            input_refuse(input, "has over %d fields or %d levels: save just those needed",
                         MOST_FIELDS, DEEPEST);
        if (!RESERVE(state->fields, state->capacity, index + 1)) {
            input_lacks_memory(input);
            return;
        }
        int type = (state->fields[state->count++] = read_field(input, table)).type;
        bool is_list = type == LIST || type == FIXED_LIST;
        if (is_list || type == STRUCT || type == MAP)
            read_fields(state, part_of(input, table, FIELD_CHILDREN), depth + 1);
        state->fields[index].end = (int)state->count;
        if (is_list && state->count == index + 1)
            input_damaged(input, "a list has no items");
    }
}

static bool is_number(const struct field *field)
{
    return field->type == INTEGER || field->type == BOOLEAN ||
           (field->type == REAL && field->width > 2);
}

static enum cell cell_of(const struct field *field)
{
    if (field->type != LIST && field->type != FIXED_LIST)
        return field->type == STRING    ? CELL_STRING
               : field->type == NOTHING ? CELL_EMPTY
                                        : CELL_OTHER;
    return is_number(field + 1)                                 ? CELL_NUMBERS
           : field[1].type == STRUCT || field[1].type == STRING ? CELL_OBJECTS
                                                                : CELL_OTHER;
}

/* The file format is the stream after a mark. */
bool rows_are_arrow(struct input *input)
{
    return input_starts_with(input, "ARROW1\0\0", 8) ||
           input_starts_with(input, "\xff\xff\xff\xff", 4);
}

static enum quench_status open_rows(struct rows *rows)
{
    struct arrow_rows *state = rows->state;
    struct input *input = state->input = rows->input;
    if (!rows_are_arrow(input))
        return QUENCH_OK;
    state->next_message = input_starts_with(input, "A", 1) ? 8 : 0;
    read_fields(state,
                part_of(input, next_message(state, KIND_SCHEMA, &(int64_t){0}), SCHEMA_FIELDS), 0);
    TRY(input->status);
    struct field *fields = state->fields;
    for (int i = 0; i < state->count; i = fields[i].end)
        columns_offer(&rows->columns, fields[i].name, cell_of(&fields[i]));
    columns_choose(&rows->columns);
    TRY(columns_check(&rows->columns, input));
    for (int i = 0; i < state->count; i = fields[i].end) {
        fields[i].key = columns_key(&rows->columns, fields[i].name);
        for (int j = i; fields[i].key && j < fields[i].end; j++)
            if (fields[j].type == CODED)
                input_refuse(input, "has '%s' as a dictionary: " REWRITE, fields[j].name);
        if (fields[i].key)
            rows_check_type(rows, fields[i].name, fields[i].key, cell_of(&fields[i]));
    }
    return QUENCH_OK;
}

/* Nodes are {length, nulls} and buffers {offset, size}, both in the order of the fields. */
static bool next_batch(struct arrow_rows *state)
{
    struct input *input = state->input;
    int64_t body = 0, batch = next_message(state, KIND_BATCH, &body);
    if (member(input, batch, BATCH_COMPRESSION))
        input_refuse(input, "is compressed Arrow, or Feather: " REWRITE);
    int64_t node = part_of(input, batch, BATCH_NODES) + 4;
    int64_t buffer = part_of(input, batch, BATCH_BUFFERS) + 4;
    state->row = 0;
    state->row_count = number_of(input, batch, BATCH_ROWS, 8);
    for (struct field *field = state->fields; batch && field < state->fields + state->count;
         field++, node += 16) {
        field->length = unsigned_at(input, node, 8);
        field->nulls = unsigned_at(input, node + 8, 8);
        for (int i = 0; i < field->buffer_count; i++, buffer += 16)
            field->buffers[i] = body + unsigned_at(input, buffer, 8);
    }
    return batch && input_is_sound(input);
}

/* ---- Values ---- */

static bool bit_at(struct input *input, int64_t buffer, int64_t index)
{
    return unsigned_at(input, buffer + index / 8, 1) >> index % 8 & 1;
}

static bool has_value(struct input *input, const struct field *field, int64_t index)
{
    if (index >= field->length)
        input_damaged(input, "its columns do not agree on the rows");
    return input_is_sound(input) && field->type != NOTHING &&
           (!field->nulls || bit_at(input, field->buffers[0], index));
}

/* Gives the length of a list or a string, and the index of its first item. */
static int64_t span_at(struct input *input, const struct field *field, int64_t index,
                       int64_t *first)
{
    int64_t width = field->width, place = field->buffers[1] + index * width;
    if (field->type == FIXED_LIST) {
        *first = min64(index, INT32_MAX) * width;
        return width;
    }
    *first = unsigned_at(input, place, width);
    int64_t count = unsigned_at(input, place + width, width) - *first;
    if (count < 0 || count > 8 * input->size)
        input_damaged(input, "its offsets are out of order");
    return input_is_sound(input) ? count : 0;
}

/* Up to NUMBERS_AT_ONCE. */
static void read_numbers(struct input *input, const struct field *field, int64_t first,
                         int64_t count, double *numbers)
{
    uint8_t bytes[8 * NUMBERS_AT_ONCE];
    int64_t width = field->type == BOOLEAN ? 0 : field->width;
    bool sound = input_read(input, field->buffers[1] + first * width, bytes, count * width);
    for (int64_t i = 0; i < count; i++) {
        union {
            int64_t integer;
            float single;
            double real;
        } value = {sound && width && field->is_signed && bytes[(i + 1) * width - 1] >> 7 ? -1 : 0};
        memcpy(&value, bytes + i * width, sound ? (size_t)width : 0);
        numbers[i] = !has_value(input, field, first + i) ? NAN
                     : field->type == BOOLEAN ? (double)bit_at(input, field->buffers[1], first + i)
                     : field->type == INTEGER ? (double)value.integer
                     : width == 4             ? value.single
                                              : value.real;
    }
}

static void read_bytes(void *context, void *bytes, int64_t count)
{
    struct arrow_rows *state = context;
    if (bytes)
        input_read(state->input, state->place, bytes, count);
    state->place += count;
}

static struct stored_string string_at(struct arrow_rows *state, const struct field *field,
                                      int64_t index)
{
    int64_t length = span_at(state->input, field, index, &state->place);
    state->place += field->buffers[2];
    return (struct stored_string){field->name, length, read_bytes, state};
}

/* What is neither text nor a number, such as an image, is left out. */
static json_t *read_tree(struct rows *rows, const struct field *field, int64_t index)
{
    struct arrow_rows *state = rows->state;
    if (!has_value(rows->input, field, index) || rows->room < 0)
        return NULL;
    if (field->type == STRING)
        return rows_string(rows, string_at(state, field, index));
    if (is_number(field)) {
        double number;
        read_numbers(rows->input, field, index, 1, &number);
        return !isfinite(number)        ? NULL
               : field->type == BOOLEAN ? json_boolean(number != 0)
               : field->type == INTEGER && fabs(number) < 0x1p63
                   ? rows_value(rows, json_integer((json_int_t)number))
                   : rows_value(rows, json_real(number));
    }
    bool is_list = field->type == LIST || field->type == FIXED_LIST;
    if (!is_list && field->type != STRUCT)
        return NULL;
    json_t *tree = rows_value(rows, is_list ? json_array() : json_object());
    int64_t first = 0, count = is_list ? span_at(rows->input, field, index, &first) : 0;
    for (int64_t i = 0; i < count && rows->room-- > 0; i++) /* a null costs a byte */
        rows_put(rows, tree, NULL, read_tree(rows, field + 1, first + i));
    for (const struct field *child = field + 1; !is_list && child < state->fields + field->end;
         child = state->fields + child->end)
        rows_put(rows, tree, child->name, read_tree(rows, child, index));
    return tree;
}

static enum quench_status read_ids(struct rows *rows, const struct field *field, int64_t row)
{
    double numbers[NUMBERS_AT_ONCE];
    int64_t first, count = span_at(rows->input, field, row, &first);
    for (int64_t i = 0; i < count; i++) {
        if (i % NUMBERS_AT_ONCE == 0)
            read_numbers(rows->input, field + 1, first + i, min64(count - i, NUMBERS_AT_ONCE),
                         numbers);
        TRY(rows_number(rows, field->key, numbers[i % NUMBERS_AT_ONCE]));
    }
    return QUENCH_OK;
}

static enum quench_status next_row(struct rows *rows, bool *more)
{
    struct arrow_rows *state = rows->state;
    for (*more = true; *more && state->row == state->row_count;)
        *more = next_batch(state);
    if (state->row_count > 8 * rows->input->size)
        input_damaged(rows->input, "it has more rows than bits");
    if (!*more)
        return QUENCH_OK;
    enum document_kind kind = rows->columns.kind;
    json_t *chat = kind == DOCUMENT_CHAT ? rows_value(rows, json_object()) : NULL;
    int64_t row = state->row++;
    rows->place++;
    rows->done = state->next_message;
    for (int i = 0; i < state->count; i = state->fields[i].end) {
        const struct field *field = &state->fields[i];
        if (!field->key || !has_value(rows->input, field, row))
            continue;
        if (kind == DOCUMENT_TEXT)
            return rows_text(rows, string_at(state, field, row));
        if (kind == DOCUMENT_IDS)
            TRY(read_ids(rows, field, row));
        else
            rows_put(rows, chat, field->key, read_tree(rows, field, row));
    }
    return kind == DOCUMENT_CHAT ? rows_chat(rows, chat) : QUENCH_OK;
}

static void close_rows(void *state)
{
    free(((struct arrow_rows *)state)->fields);
}

const struct row_format ARROW_ROWS = {sizeof(struct arrow_rows), 0, open_rows, next_row,
                                      close_rows};
