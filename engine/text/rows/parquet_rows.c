/* Rows put together again from the leaves of a Parquet file. */
#include <math.h>

#include "engine/base/numbers.h"
#include "engine/text/parquet/column.h"
#include "engine/text/rows/rows.h"

enum {
    MOST_LEAVES = 64,
    GROUP_BYTES = 4 << 20, /* for the dictionaries and levels of one row group */
    CODEC_BYTES = 10 << 20,
};

struct parquet_rows {
    struct rows *rows;
    struct footer footer;
    int leaves[MOST_LEAVES];       /* the fields that are read, in order */
    const char *keys[MOST_LEAVES]; /* of the table's column that each is in */
    struct parquet_column columns[MOST_LEAVES];
    int leaf_count;
    int64_t rows_left, group_room;
};

static bool is_integer(const struct schema_field *field)
{
    return field->type == PHYSICAL_INT32 || field->type == PHYSICAL_INT64 ||
           field->type == PHYSICAL_BOOLEAN;
}

static bool is_real(const struct schema_field *field)
{
    return field->type == PHYSICAL_FLOAT || field->type == PHYSICAL_DOUBLE;
}

/* ---- Choosing columns ---- */

static enum cell cell_of(const struct schema_field *field)
{
    while (field->is_wrapper)
        field++;
    if (field->repetition == 0)
        return field->type == PHYSICAL_BYTES ? CELL_STRING
               : field->is_null              ? CELL_EMPTY
                                             : CELL_OTHER;
    if (field->repetition > 1)
        return CELL_OTHER;
    /* Messages of several shapes are stored as JSON text. */
    bool objects = field->type == PHYSICAL_GROUP || field->type == PHYSICAL_BYTES;
    return objects ? CELL_OBJECTS : is_integer(field) || is_real(field) ? CELL_NUMBERS : CELL_OTHER;
}

/* Inside a message, what is neither text nor a number, such as an image, is left out. */
static void choose_leaves(struct parquet_rows *state, int top, const char *key)
{
    const struct schema_field *fields = state->footer.fields;
    for (int i = 0; i < state->leaf_count; i++)
        if (state->keys[i] == key) /* a name that differs only in letter case */
            return;
    rows_check_type(state->rows, fields[top].name, key, cell_of(&fields[top]));
    for (int i = top; i < fields[top].end; i++) {
        bool text = fields[i].type == PHYSICAL_BYTES && (fields[i].is_text || i == top);
        if (!text && !is_integer(&fields[i]) && !is_real(&fields[i]))
            continue;
        if (state->leaf_count == MOST_LEAVES) {
            input_refuse(state->rows->input, "has chats of over %d fields: save it as JSONL",
                         MOST_LEAVES);
            return;
        }
        state->keys[state->leaf_count] = key;
        state->leaves[state->leaf_count++] = i;
    }
}

static enum quench_status open_rows(struct rows *rows)
{
    struct parquet_rows *state = rows->state;
    if (!footer_is_parquet(rows->input))
        return QUENCH_OK;
    state->rows = rows;
    footer_open(&state->footer, rows->input);
    TRY(rows->input->status);
    const struct schema_field *fields = state->footer.fields;
    for (int i = 1; i < fields->end; i = fields[i].end)
        columns_offer(&rows->columns, fields[i].name, cell_of(&fields[i]));
    columns_choose(&rows->columns);
    TRY(columns_check(&rows->columns, rows->input));
    for (int i = 1; i < fields->end; i = fields[i].end)
        if (columns_key(&rows->columns, fields[i].name))
            choose_leaves(state, i, columns_key(&rows->columns, fields[i].name));
    if (state->leaf_count == 0)
        input_refuse(rows->input, "has no text in '%s': give --text-column another",
                     rows->columns.name);
    return QUENCH_OK;
}

/* ---- Text and ids ---- */

static void read_bytes(void *column, void *bytes, int64_t count)
{
    column_bytes(column, bytes, count);
}

static struct stored_string next_string(struct parquet_column *column)
{
    return (struct stored_string){column->field->name, column_string_length(column), read_bytes,
                                  column};
}

static enum quench_status read_text(struct rows *rows, struct parquet_column *column)
{
    if (column->definition == column->field->definition)
        TRY(rows_text(rows, next_string(column)));
    if (!*rows->sink->enough)
        column_advance(column);
    return QUENCH_OK;
}

static enum quench_status read_numbers(struct rows *rows, struct parquet_column *column,
                                       const char *key)
{
    const struct schema_field *field = column->field;
    do {
        if (column->definition == field->definition)
            TRY(rows_number(rows, key,
                            is_real(field) ? column_real(column) : (double)column_integer(column)));
        else if (field->repetition && field->optional &&
                 column->definition == field->definition - 1)
            TRY(rows_number(rows, key, NAN));
        column_advance(column);
    } while (column->repetition > 0);
    return QUENCH_OK;
}

/* ---- Chats ---- Each function gives NULL for null, and for anything once the room is used up. */

static json_t *read_leaf(struct rows *rows, struct parquet_column *column)
{
    if (column->field->type == PHYSICAL_BOOLEAN)
        return json_boolean(column_integer(column));
    if (is_integer(column->field))
        return rows_value(rows, json_integer(column_integer(column)));
    if (!is_real(column->field))
        return rows_string(rows, next_string(column));
    double real = column_real(column);
    return isfinite(real) ? rows_value(rows, json_real(real)) : NULL;
}

/* The first column that is read under a field, or NULL. Its levels tell the field's shape. */
static struct parquet_column *guide_of(struct parquet_rows *state, int index)
{
    for (int i = 0; i < state->leaf_count; i++)
        if (state->leaves[i] >= index && state->leaves[i] < state->footer.fields[index].end)
            return &state->columns[i];
    return NULL;
}

static json_t *read_field(struct parquet_rows *state, int index);

static json_t *read_group(struct parquet_rows *state, int index)
{
    const struct schema_field *fields = state->footer.fields;
    if (fields[index].is_wrapper)
        return read_field(state, index + 1);
    json_t *object = rows_value(state->rows, json_object());
    for (int i = index + 1; i < fields[index].end; i = fields[i].end) {
        json_t *value = read_field(state, i);
        bool is_column = value && index == 0;
        rows_put(state->rows, object,
                 is_column ? state->keys[guide_of(state, i) - state->columns] : fields[i].name,
                 value);
    }
    return object;
}

/* One value of a field that is there. */
static json_t *read_value(struct parquet_rows *state, int index, struct parquet_column *guide)
{
    if (state->footer.fields[index].type == PHYSICAL_GROUP)
        return read_group(state, index);
    json_t *value = read_leaf(state->rows, guide);
    column_advance(guide);
    return value;
}

static json_t *read_field(struct parquet_rows *state, int index)
{
    const struct schema_field *field = &state->footer.fields[index];
    struct parquet_column *guide = guide_of(state, index);
    if (!guide)
        return NULL;
    if (guide->definition < field->definition) {
        for (int i = 0; i < state->leaf_count; i++)
            if (state->leaves[i] >= index && state->leaves[i] < field->end)
                column_advance(&state->columns[i]);
        return NULL;
    }
    if (!field->repeated)
        return read_value(state, index, guide);
    json_t *list = rows_value(state->rows, json_array());
    do
        rows_put(state->rows, list, NULL, read_value(state, index, guide));
    while (guide->repetition == field->repetition);
    return list;
}

/* ---- Rows ---- */

static void close_columns(struct parquet_rows *state)
{
    for (int i = 0; i < state->leaf_count; i++)
        column_close(&state->columns[i]);
}

static void next_group(struct parquet_rows *state)
{
    close_columns(state);
    state->rows_left = footer_next_group(&state->footer);
    state->group_room = GROUP_BYTES;
    for (int i = 0; i < state->leaf_count; i++)
        column_open(&state->columns[i], state->rows->input, &state->footer.fields[state->leaves[i]],
                    &state->group_room);
}

static enum quench_status next_row(struct rows *rows, bool *more)
{
    struct parquet_rows *state = rows->state;
    const struct footer *footer = &state->footer;
    while (!state->rows_left && footer->groups_read < footer->group_count &&
           input_is_sound(rows->input))
        next_group(state);
    *more = state->rows_left > 0;
    for (int i = 0; *more && i < state->leaf_count; i++)
        if (state->columns[i].ended || state->columns[i].repetition > 0)
            input_damaged(rows->input, "its columns do not agree on the rows");
    if (!*more || !input_is_sound(rows->input))
        return rows->input->status;
    state->rows_left--;
    rows->place++;
    rows->done = state->columns->values.stream.next;
    if (rows->columns.kind == DOCUMENT_CHAT)
        return rows_chat(rows, read_group(state, 0));
    if (rows->columns.kind == DOCUMENT_TEXT)
        return read_text(rows, state->columns);
    for (int i = 0; i < state->leaf_count; i++)
        TRY(read_numbers(rows, &state->columns[i], state->keys[i]));
    return QUENCH_OK;
}

static void close_rows(void *context)
{
    struct parquet_rows *state = context;
    close_columns(state);
    footer_close(&state->footer);
}

const struct row_format PARQUET_ROWS = {sizeof(struct parquet_rows), GROUP_BYTES + CODEC_BYTES,
                                        open_rows, next_row, close_rows};
