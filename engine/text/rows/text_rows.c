/* Plain text, JSONL and JSON arrays. The first row decides which, and names the column. */
#include <ctype.h>
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/rows/rows.h"
#include "engine/text/scanner.h"

#define ADVICE "each line must be a row like {\"text\": \"...\"} or {\"messages\": [...]}"

enum { LONGEST_MESSAGE = 200 };

struct text_rows {
    struct rows *rows;
    struct scanner scanner;
    struct builder text;
    bool in_array;
    bool bare; /* the items are the documents themselves */
    int64_t index;

    /* The row being read: */
    const char *key;        /* of the present member */
    bool has_column, found; /* found: and it is not null */
    json_t *chat;
    struct columns others;
};

static const char *key_of(struct scanner *scanner)
{
    builder_append(&scanner->key, "", 1);
    scanner->key.length -= !scanner->key.failed;
    return scanner->key.failed ? "" : scanner->key.text;
}

/* ---- Finding the layout ---- */

static enum cell cell_ahead(struct scanner *scanner)
{
    int first = scanner_look(scanner);
    struct text_position start = scanner->at;
    if (first != '[')
        return first == '"' ? CELL_STRING : first == 'n' || first == 'N' ? CELL_EMPTY : CELL_OTHER;
    scanner->at.offset++;
    int item = scanner_look(scanner);
    scanner->at = start;
    return item == '{'     ? CELL_OBJECTS
           : item == ']'   ? CELL_EMPTY
           : isdigit(item) ? CELL_NUMBERS
                           : CELL_OTHER;
}

static enum quench_status offer_member(struct scanner *scanner, void *columns)
{
    columns_offer(columns, key_of(scanner), cell_ahead(scanner));
    return scanner_skip(scanner);
}

static bool is_named_json(const struct rows *rows)
{
    return rows_are_named(rows, ".jsonl") || rows_are_named(rows, ".json") ||
           rows_are_named(rows, ".ndjson");
}

/* Rows below a comment or a code fence, or a server's answer, would otherwise pass for prose. */
static enum quench_status check_plain(struct text_rows *state)
{
    struct scanner *scanner = &state->scanner;
    const struct rows *rows = state->rows;
    if (rows_are_named(rows, ".parquet") || rows_are_named(rows, ".arrow"))
        input_refuse(scanner->input, "is plain text, and not what its name says: fetch it again");
    struct text_position start = scanner->at;
    struct builder *text = &state->text;
    TRY(scanner_text(scanner, text, 4 * KIB));
    size_t length = (size_t)text->length;
    text->length = 0;
    scanner->at = start;
    if (memmem(text->text, length, "'}\n{'", 5) || (length > 2 && !memcmp(text->text, "[{'", 3)))
        return scanner_fail(scanner, "the rows are Python's, not JSON: write them with json.dumps");
    if (!is_named_json(rows))
        return QUENCH_OK;
    if (memmem(text->text, length, "\n{\"", 3) || memmem(text->text, length, "\n[\n", 3) ||
        memmem(text->text, length, "\n[{", 3))
        return scanner_fail(scanner, "remove what comes before the first row");
    return length < LONGEST_MESSAGE
               ? scanner_fail(scanner, "this is no JSON, and may be a failed download; " ADVICE)
               : QUENCH_OK;
}

/* An array of strings, of lists of ids or of lists of messages; or a string on each line. */
static enum quench_status find_bare_rows(struct text_rows *state)
{
    struct scanner *scanner = &state->scanner;
    enum cell cell = cell_ahead(scanner);
    TRY(scanner_skip(scanner));
    int after = scanner_look(scanner);
    state->bare = cell != CELL_OTHER && (after == ',' || after == ']' || !state->in_array);
    if (after == ']') {
        scanner->at.offset++;
        state->bare &= scanner_look(scanner) == SCANNER_END;
    }
    const char *name = cell == CELL_STRING    ? "text"
                       : cell == CELL_OBJECTS ? "messages"
                                              : "input_ids";
    if (state->bare) {
        state->rows->columns.wanted = NULL;
        columns_offer(&state->rows->columns, name, cell);
    }
    return QUENCH_OK;
}

/* A file that merely starts with a bracket is text, unless a member's name or its own says JSON. */
static enum quench_status open_rows(struct rows *rows)
{
    struct text_rows *state = rows->state;
    struct scanner *scanner = &state->scanner;
    struct input *input = rows->input;
    state->rows = rows;
    rows->unit = "line";
    TRY(scanner_open_input(scanner, input, ADVICE));
    struct text_position start = scanner->at;
    if (scanner_look(scanner) == SCANNER_END)
        input_refuse(input, "is empty: give a file with text in it");
    state->in_array = scanner_look(scanner) == '[';
    scanner->at.offset += state->in_array;
    int first = scanner_look(scanner);
    bool named = is_named_json(rows);
    enum quench_status status = QUENCH_OK;
    if (first == '{')
        status = scanner_each(scanner, '{', offer_member, &rows->columns);
    else if ((first == '"' && (state->in_array || named)) || (first == '[' && state->in_array))
        status = find_bare_rows(state);
    columns_choose(&rows->columns);
    scanner->at = start;
    TRY(input->status);
    if (status == QUENCH_FAILED || (status != QUENCH_OK && (named || *rows->columns.seen)))
        return status;
    if (status == QUENCH_OK && (first == '{' || state->bare))
        return columns_check(&rows->columns, input);
    if (state->in_array && named)
        return scanner_fail(scanner, "the array has no rows; " ADVICE);
    return check_plain(state);
}

/* ---- Reading ---- */

static void note_progress(struct text_rows *state)
{
    state->rows->done = state->scanner.stream.next;
}

/* The rest of the file, or of the string that the scanner is in. */
static enum quench_status read_text(struct text_rows *state, bool plain)
{
    struct builder *text = &state->text;
    const struct row_sink *sink = state->rows->sink;
    for (bool last = false; !last && !*sink->enough; text->length = 0) {
        TRY(plain ? scanner_text(&state->scanner, text, TEXT_PART)
                  : scanner_string_part(&state->scanner, text, TEXT_PART, &last));
        last |= plain && text->length < TEXT_PART;
        note_progress(state);
        TRY(sink->text(sink->context, text->text, text->length, last));
    }
    return *sink->enough ? QUENCH_STOPPED : QUENCH_OK;
}

static enum quench_status read_number(struct scanner *scanner, void *context)
{
    struct text_rows *state = context;
    json_t *item;
    TRY(scanner_tree(scanner, &item));
    bool sound = json_is_number(item) || json_is_null(item) ||
                 (json_is_boolean(item) && state->key == MASK_COLUMN);
    double number = json_is_null(item) ? NAN : json_number_value(item) + json_is_true(item);
    json_decref(item);
    return sound ? rows_number(state->rows, state->key, number)
                 : scanner_fail(scanner, "%s must be a flat list of numbers", state->key);
}

static enum quench_status read_cell(struct text_rows *state, const char *key)
{
    struct scanner *scanner = &state->scanner;
    const struct columns *columns = &state->rows->columns;
    int first = scanner_look(scanner);
    bool main = key != MASK_COLUMN && (columns->kind != DOCUMENT_CHAT || columns->in_parts ||
                                       key == *COLUMN_NAMES[COLUMN_MESSAGES]);
    state->key = key;
    state->has_column |= main;
    if (first == 'n' || first == 'N' || (main && state->found && !state->chat))
        return scanner_skip(scanner); /* data frames write an empty cell as null or NaN */
    state->found |= main;
    if (state->chat) {
        json_t *value;
        TRY(scanner_tree_within(scanner, &state->rows->room, &value));
        rows_put(state->rows, state->chat, key, value);
        return QUENCH_OK;
    }
    if (columns->kind == DOCUMENT_IDS)
        return first == '[' ? scanner_each(scanner, '[', read_number, state)
                            : scanner_fail(scanner, "\"%s\" must be a list of numbers",
                                           main ? columns->name : key);
    if (first != '"')
        return scanner_fail(scanner, "\"%s\" must be a string", columns->name);
    scanner->at.offset++;
    return read_text(state, false);
}

static enum quench_status read_member(struct scanner *scanner, void *context)
{
    struct text_rows *state = context;
    const char *name = key_of(scanner), *key = columns_key(&state->rows->columns, name);
    if (!state->found)
        columns_offer(&state->others, name, cell_ahead(scanner));
    return key ? read_cell(state, key) : scanner_skip(scanner);
}

static enum quench_status read_object(struct text_rows *state)
{
    struct rows *rows = state->rows;
    struct scanner *scanner = &state->scanner;
    state->others = (struct columns){.wanted = rows->columns.wanted};
    enum quench_status status = scanner_each(scanner, '{', read_member, state);
    if (status == QUENCH_BAD_INPUT && scanner->at.line > rows->place) {
        struct quench_error cause = *scanner->error;
        error_set(scanner->error, status, "%s (the row starts on line %lld)", cause.message,
                  (long long)rows->place);
    }
    if (status != QUENCH_OK || state->found)
        return status;
    if (columns_choose(&state->others))
        return rows_fail(rows,
                         "rows of %s and of %s are mixed: put each kind in a file of its own, "
                         "and give them all",
                         rows->columns.name, state->others.name);
    return state->has_column
               ? QUENCH_OK
               : rows_fail(rows, "the row has no \"%s\", as the first row has", rows->columns.name);
}

static enum quench_status read_row(struct text_rows *state)
{
    struct rows *rows = state->rows;
    bool is_chat = rows->columns.kind == DOCUMENT_CHAT;
    if (is_chat && !(state->chat = json_object()))
        return FAIL_MEMORY(state->scanner.error);
    state->found = state->has_column = false;
    enum quench_status status =
        state->bare ? read_cell(state, columns_key(&rows->columns, rows->columns.name))
                    : read_object(state);
    if (status == QUENCH_OK && is_chat)
        return rows_chat(rows, state->chat);
    json_decref(state->chat);
    return status;
}

static enum quench_status step_to_row(struct text_rows *state, bool *more)
{
    struct scanner *scanner = &state->scanner;
    if (state->in_array) {
        TRY(scanner_next(scanner, '[', state->index, more));
        if (!*more && scanner_look(scanner) != SCANNER_END)
            return scanner_fail(scanner, "there is more after the array of rows; " ADVICE);
    } else {
        /* Files that were joined keep their marks. */
        while (scanner_look(scanner) != '{' && scanner_has_bytes(scanner, UTF8_MARK))
            scanner->at.offset += 3;
        *more = scanner_look(scanner) != SCANNER_END;
    }
    scanner_look(scanner);
    return QUENCH_OK;
}

static enum quench_status next_row(struct rows *rows, bool *more)
{
    struct text_rows *state = rows->state;
    bool plain = rows->columns.kind == DOCUMENT_PLAIN;
    *more = state->index == 0;
    if (!plain)
        TRY(step_to_row(state, more));
    if (!*more)
        return QUENCH_OK;
    state->index++;
    rows->place = state->scanner.at.line;
    enum quench_status status = plain ? read_text(state, true) : read_row(state);
    note_progress(state);
    /* read_text leaves a row that is no longer needed as a stop does. */
    return status == QUENCH_STOPPED && *rows->sink->enough ? QUENCH_OK : status;
}

static void close_rows(void *context)
{
    struct text_rows *state = context;
    scanner_close(&state->scanner);
    free(state->text.text);
}

const struct row_format TEXT_ROWS = {sizeof(struct text_rows), 0, open_rows, next_row, close_rows};
