#include "engine/text/parquet/footer.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/text/parquet/thrift.h"

enum { MOST_FIELDS = 10000, DEEPEST = 32, MAGIC_SIZE = 4 };

/* Field ids and values, from parquet.thrift. */
enum { FILE_SCHEMA = 2, FILE_ROW_GROUPS = 4 };
enum {
    FIELD_TYPE = 1,
    FIELD_REPETITION = 3,
    FIELD_NAME,
    FIELD_CHILDREN,
    FIELD_CONVERTED,
    FIELD_LOGICAL = 10
};
enum { OPTIONAL = 1, REPEATED = 2 };
enum { CONVERTED_TEXT = 0, CONVERTED_LIST = 3, CONVERTED_ENUM = 4, CONVERTED_JSON = 19 };
enum { LOGICAL_TEXT = 1, LOGICAL_LIST = 3, LOGICAL_NULL = 11, LOGICAL_JSON = 12 };
enum { GROUP_COLUMNS = 1, GROUP_ROWS = 3, COLUMN_DESCRIPTION = 3 };
enum { CHUNK_CODEC = 4, CHUNK_VALUES, CHUNK_SIZE = 7, CHUNK_DATA = 9, CHUNK_DICTIONARY = 11 };

/* ---- The schema ---- */

static void read_field(struct byte_stream *stream, struct schema_field *field)
{
    field->type = PHYSICAL_GROUP;
    for (struct thrift at = {.stream = stream}; thrift_next(&at);) {
        if (at.id == FIELD_TYPE) {
            field->type = thrift_count(&at);
        } else if (at.id == FIELD_REPETITION) {
            int64_t repetition = thrift_count(&at);
            field->optional = repetition == OPTIONAL;
            field->repeated = repetition == REPEATED;
        } else if (at.id == FIELD_NAME) {
            thrift_string(&at, field->name, sizeof field->name);
        } else if (at.id == FIELD_CHILDREN) {
            field->child_count = thrift_count(&at);
        } else if (at.id == FIELD_CONVERTED) {
            int64_t kind = thrift_count(&at);
            field->is_text |=
                kind == CONVERTED_TEXT || kind == CONVERTED_ENUM || kind == CONVERTED_JSON;
            field->is_wrapper |= kind == CONVERTED_LIST;
        } else if (at.id == FIELD_LOGICAL) {
            for (struct thrift kind = thrift_struct(&at); thrift_next(&kind);) {
                field->is_text |= kind.id == LOGICAL_TEXT || kind.id == LOGICAL_JSON;
                field->is_null |= kind.id == LOGICAL_NULL;
                field->is_wrapper |= kind.id == LOGICAL_LIST;
            }
        }
    }
    if (field->child_count > 0)
        field->type = PHYSICAL_GROUP;
    field->is_wrapper &= field->child_count == 1;
}

/* Gives the index after the field's last descendant. */
static int link_children(struct footer *footer, int index, int depth)
{
    struct input *input = footer->stream.input;
    struct schema_field *field = &footer->fields[index];
    field->end = index + 1;
    if (depth > DEEPEST)
        input_refuse(input, "nests its columns over %d deep: write just those needed", DEEPEST);
    for (int64_t i = 0; i < field->child_count && input_is_sound(input); i++) {
        if (field->end == footer->field_count) {
            input_damaged(input, "its schema lacks fields");
            break;
        }
        struct schema_field *child = &footer->fields[field->end];
        child->definition = field->definition + (child->optional || child->repeated);
        child->repetition = field->repetition + child->repeated;
        /* A list wraps its element twice, or once if old writers named the group so. */
        child->is_wrapper |= field->is_wrapper && !field->repeated && child->repeated &&
                             child->child_count == 1 && strcmp(child->name, "array") != 0 &&
                             !string_ends_with(child->name, "_tuple");
        field->end = link_children(footer, field->end, depth + 1);
    }
    return field->end;
}

static void read_schema(struct footer *footer, int64_t count)
{
    struct input *input = footer->stream.input;
    if (count > MOST_FIELDS) {
        input_refuse(input, "has over %d columns: write just those needed", MOST_FIELDS);
        return;
    }
    footer->fields = NEW(struct schema_field, count + 1);
    if (!footer->fields) {
        input_lacks_memory(input);
        return;
    }
    while (footer->field_count < count && input_is_sound(input))
        read_field(&footer->stream, &footer->fields[footer->field_count++]);
    footer->fields->is_wrapper = false;
    if (link_children(footer, 0, 0) != count || footer->fields->type != PHYSICAL_GROUP)
        input_damaged(input, "its schema is not a tree");
}

/* ---- Row groups ---- */

static struct chunk read_chunk(struct thrift at)
{
    struct chunk chunk = {0};
    while (thrift_next(&at)) {
        if (at.id == CHUNK_CODEC) {
            chunk.codec = thrift_count(&at);
        } else if (at.id == CHUNK_VALUES) {
            chunk.value_count = thrift_count(&at);
        } else if (at.id == CHUNK_SIZE) {
            chunk.size = thrift_count(&at);
        } else if (at.id == CHUNK_DATA || at.id == CHUNK_DICTIONARY) {
            int64_t offset = thrift_count(&at); /* some writers give 0 for "none" */
            if (offset > 0 && (!chunk.first || offset < chunk.first))
                chunk.first = offset;
        }
    }
    return chunk;
}

static void read_chunks(struct footer *footer, int64_t count)
{
    for (int i = 0; i < footer->field_count; i++) {
        if (footer->fields[i].type == PHYSICAL_GROUP || count-- <= 0)
            continue;
        for (struct thrift at = {.stream = &footer->stream}; thrift_next(&at);)
            if (at.id == COLUMN_DESCRIPTION)
                footer->fields[i].chunk = read_chunk(thrift_struct(&at));
    }
    if (count != 0)
        input_damaged(footer->stream.input, "a row group does not match its schema");
}

int64_t footer_next_group(struct footer *footer)
{
    int64_t rows = 0;
    footer->groups_read++;
    for (int i = 0; i < footer->field_count; i++)
        footer->fields[i].chunk = (struct chunk){0};
    for (struct thrift at = {.stream = &footer->stream}; thrift_next(&at);) {
        if (at.id == GROUP_COLUMNS)
            read_chunks(footer, thrift_list(&at));
        else if (at.id == GROUP_ROWS)
            rows = thrift_count(&at);
    }
    return rows;
}

/* ---- The file: PAR1, pages, the footer, its length, PAR1 ---- */

bool footer_is_parquet(struct input *input)
{
    /* What follows the mark is the start of a Thrift struct, which no text has. */
    return input_starts_with(input, "PAR1\x15", MAGIC_SIZE + 1);
}

void footer_open(struct footer *footer, struct input *input)
{
    *footer = (struct footer){0};
    struct {
        uint32_t length;
        char magic[MAGIC_SIZE];
    } tail;
    int64_t end = input->size - (int64_t)sizeof tail;
    if (!input_read(input, end, &tail, sizeof tail))
        return;
    if (memcmp(tail.magic, "PAR1", MAGIC_SIZE) != 0)
        input_damaged(input, "it starts as Parquet, but has no footer");
    byte_stream_open(&footer->stream, input, end - tail.length, tail.length, CODEC_NONE);
    for (struct thrift at = {.stream = &footer->stream}; thrift_next(&at);) {
        if (at.id == FILE_SCHEMA && !footer->fields) {
            read_schema(footer, thrift_list(&at));
        } else if (at.id == FILE_ROW_GROUPS && footer->fields) {
            footer->group_count = thrift_list(&at);
            return;
        }
    }
    input_damaged(input, "its footer lacks the schema or the row groups");
}

void footer_close(struct footer *footer)
{
    byte_stream_close(&footer->stream);
    free(footer->fields);
}
