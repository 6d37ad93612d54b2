/* CSV and TSV with a header, through libcsv. */
#include <csv.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/rows/rows.h"
#include "engine/text/scanner.h"

#define DIGITS "0123456789"

enum { LARGEST_ROW = 1 << 22, MOST_TITLE_LINES = 16, LONGEST_HEADER = 1 << 14 };

struct csv_rows {
    struct scanner scanner;
    struct csv_parser parser;
    struct builder line;
    json_t *header, *cells; /* lists of strings */
    int64_t size;           /* of the cells */
    bool ended, failed;     /* the row has; memory ran out */
    bool waiting;           /* the cells are the first row's, and it has not been read yet */
};

static void on_cell(void *bytes, size_t count, void *context)
{
    struct csv_rows *state = context;
    state->size += TREE_VALUE_BYTES;
    if (state->size <= LARGEST_ROW)
        state->failed |= json_array_append_new(
                             state->cells, json_stringn_nocheck(count ? bytes : "", count)) != 0;
}

static void on_row(int ending, void *state)
{
    (void)ending;
    ((struct csv_rows *)state)->ended = true;
}

/* Spaces around a cell are part of its text. */
static int is_never_space(unsigned char byte)
{
    (void)byte;
    return 0;
}

static void start_parser(struct csv_rows *state, char delimiter)
{
    csv_free(&state->parser);
    csv_init(&state->parser, 0);
    csv_set_delim(&state->parser, (unsigned char)delimiter);
    csv_set_space_func(&state->parser, is_never_space);
    csv_set_blk_size(&state->parser, TEXT_PART);
}

/* The next row that is not a blank line. It has no cells at the end of the file. */
static enum quench_status read_cells(struct rows *rows, int64_t limit)
{
    struct csv_rows *state = rows->state;
    struct csv_parser *parser = &state->parser;
    struct builder *line = &state->line;
    const char opening[] = {(char)csv_get_delim(parser), '"'};
    json_array_clear(state->cells);
    state->size = 0;
    for (state->ended = false; !state->ended;) {
        if (state->size == 0) {
            rows->place = state->scanner.at.line;
            csv_set_opts(parser, 0);
        }
        line->length = 0;
        enum quench_status status = scanner_line(&state->scanner, line, TEXT_PART);
        if (line->failed)
            input_lacks_memory(rows->input);
        TRY(status);
        size_t length = (size_t)line->length;
        /* Where no cell starts with a quote, quotes are text, as TSV files have them. */
        if (length && (*line->text == '"' || memmem(line->text, length, opening, 2)))
            csv_set_opts(parser, CSV_STRICT | CSV_STRICT_FINI);
        state->size +=
            length == 1 && !state->size && strchr("\r\n", *line->text) ? 0 : line->length;
        bool sound = length
                         ? csv_parse(parser, line->text, length, on_cell, on_row, state) == length
                         : csv_fini(parser, on_cell, on_row, state) == 0;
        if (state->failed || csv_error(parser) == CSV_ENOMEM)
            input_lacks_memory(rows->input);
        if (!sound)
            return rows_fail(rows, "a quote is out of place or is never closed: put the cell in "
                                   "quotes, and double those inside it");
        if (state->size > limit)
            return rows_fail(rows, "the row is over 4 MiB: close its quote, or save it as JSONL");
        state->ended |= !length;
    }
    return rows->input->status;
}

static const char *text_at(const json_t *cells, size_t index)
{
    const char *text = json_string_value(json_array_get(cells, index));
    return text ? text : "";
}

/* Whether the cells from `first` on are all blank. */
static bool are_empty(const json_t *cells, size_t first)
{
    while (first < json_array_size(cells) &&
           !text_at(cells, first)[strspn(text_at(cells, first), " \t")])
        first++;
    return first >= json_array_size(cells);
}

/* Spreadsheets leave rows of empty cells, and files that were joined repeat their header. */
static enum quench_status read_row(struct rows *rows)
{
    struct csv_rows *state = rows->state;
    do
        TRY(read_cells(rows, LARGEST_ROW));
    while (json_array_size(state->cells) &&
           (are_empty(state->cells, 0) || json_equal(state->cells, state->header)));
    return QUENCH_OK;
}

/* ---- The header ---- */

/* Data frames write a list as JSON, or as Python or numpy prints it. */
static enum cell cell_of(const char *text)
{
    if (!*text)
        return CELL_EMPTY;
    if (*text == '[' && strcmp(text + 1 + strspn(text + 1, DIGITS "-.,\n "), "]") == 0)
        return text[1] == ']' ? CELL_EMPTY : CELL_NUMBERS;
    return string_starts_with(text, "[{")       ? CELL_OBJECTS
           : text[strspn(text, DIGITS "-.,: ")] ? CELL_STRING
                                                : CELL_OTHER;
}

static const char *name_at(const json_t *header, size_t index, char name[static 128])
{
    const char *text = text_at(header, index);
    text += strspn(text, " ");
    size_t length = strlen(text);
    while (length > 0 && text[length - 1] == ' ')
        length--;
    snprintf(name, 128, "%.*s", (int)length, text);
    return name;
}

static void choose(struct rows *rows, const json_t *header, const json_t *first_row)
{
    char name[128];
    rows->columns = (struct columns){.wanted = rows->columns.wanted};
    for (size_t i = 0; i < json_array_size(header); i++)
        columns_offer(&rows->columns, name_at(header, i, name), cell_of(text_at(first_row, i)));
    columns_choose(&rows->columns);
}

/* Takes the row at `start` for the header, with the delimiter that suits it best. */
static void try_header(struct rows *rows, struct text_position start)
{
    static const char delimiters[] = ",\t;|";
    struct csv_rows *state = rows->state;
    size_t most = 0;
    char best = '\0'; /* a single column has none, so its cells may hold any */
    for (const char *at = delimiters;; at++) {
        state->scanner.at = start;
        start_parser(state, *at ? *at : best);
        if (read_cells(rows, LONGEST_HEADER) != QUENCH_OK)
            json_array_clear(state->cells);
        choose(rows, state->cells, NULL);
        size_t count = json_array_size(state->cells);
        size_t merit = count < 2 ? 0 : count + (*rows->columns.name ? LONGEST_HEADER : 0);
        if (!*at)
            break;
        best = merit > most ? *at : best;
        most = merit > most ? merit : most;
    }
    if (best && *text_at(state->cells, json_array_size(state->cells) - 1) == ' ') {
        csv_set_space_func(&state->parser, NULL); /* "id, text": spaces belong to the delimiter */
        state->scanner.at = start;
        read_cells(rows, LONGEST_HEADER);
    }
    json_array_clear(state->header);
    if (json_array_extend(state->header, state->cells))
        input_lacks_memory(rows->input);
}

/* Under another name, a table shows two of: bare names, usual names, and a row of as many cells. */
static bool is_table(struct rows *rows, enum quench_status *status)
{
    struct csv_rows *state = rows->state;
    size_t count = json_array_size(state->header);
    bool bare = state->parser.is_space != NULL, usual = *rows->columns.name;
    for (size_t i = 0; i < count; i++)
        bare &= !strpbrk(text_at(state->header, i), " ()=") && (!i || *text_at(state->header, i));
    if (count < 2 || !(bare || usual))
        return false;
    *status = read_row(rows);
    return (bare && usual) || (*status == QUENCH_OK && json_array_size(state->cells) == count);
}

static enum quench_status open_rows(struct rows *rows)
{
    struct csv_rows *state = rows->state;
    struct scanner *scanner = &state->scanner;
    rows->unit = "line";
    TRY(scanner_open_input(scanner, rows->input, ""));
    struct text_position start = scanner->at;
    int first = scanner_look(scanner);
    if (first == '{' || first == '[' || first == SCANNER_END)
        return QUENCH_OK;
    if (!(state->header = json_array()) || !(state->cells = json_array()))
        return FAIL_MEMORY(scanner->error);
    bool named = rows_are_named(rows, ".csv") || rows_are_named(rows, ".tsv");
    try_header(rows, start);
    /* A title, or Excel's "sep=;", may stand above it. */
    for (int i = 0; named && !*rows->columns.name && i <= MOST_TITLE_LINES; i++)
        try_header(rows, i < MOST_TITLE_LINES ? scanner->at : start);
    enum quench_status status = named ? read_row(rows) : QUENCH_OK;
    if (!named && !is_table(rows, &status)) {
        rows->columns.kind = DOCUMENT_PLAIN;
        return QUENCH_OK;
    }
    TRY(status);
    state->waiting = true;
    choose(rows, state->header, state->cells);
    return columns_check(&rows->columns, rows->input);
}

/* ---- Rows ---- */

static enum quench_status read_numbers(struct rows *rows, const char *key, const char *text)
{
    for (char *end; *(text += strspn(text, "[], \n")); text = end) {
        double number = strtod(text, &end);
        if (key == MASK_COLUMN && strchr("tTfF", *text)) { /* true or false */
            number = *text == 't' || *text == 'T';
            end += strcspn(text, "], \n");
        }
        if (end == text)
            return rows_fail(rows, "%s must be a whole list of numbers, and has '%.10s'", key,
                             text);
        TRY(rows_number(rows, key, number));
    }
    return QUENCH_OK;
}

static void read_bytes(void *text, void *bytes, int64_t count)
{
    if (bytes)
        memcpy(bytes, *(const char **)text, (size_t)count);
    *(const char **)text += count;
}

static enum quench_status read_columns(struct rows *rows, json_t *chat)
{
    struct csv_rows *state = rows->state;
    size_t count = json_array_size(state->cells), named = json_array_size(state->header);
    bool has_text = false;
    for (size_t i = 0; i < named; i++) {
        char name[128];
        const char *key = columns_key(&rows->columns, name_at(state->header, i, name));
        const char *text = text_at(state->cells, i);
        struct stored_string string = {
            name, (int64_t)json_string_length(json_array_get(state->cells, i)), read_bytes, &text};
        if (!key || has_text)
            continue;
        if (i >= count || !are_empty(state->cells, named))
            return rows_fail(rows,
                             "the row has %zu cells, and the header %zu: put quotes around a cell "
                             "that holds the delimiter or a line break",
                             count, named);
        has_text = rows->columns.kind == DOCUMENT_TEXT;
        if (rows->columns.kind != DOCUMENT_CHAT)
            TRY(has_text ? rows_text(rows, string) : read_numbers(rows, key, text));
        else if (*text)
            rows_put(rows, chat, key, rows_string(rows, string));
    }
    return QUENCH_OK;
}

static enum quench_status next_row(struct rows *rows, bool *more)
{
    struct csv_rows *state = rows->state;
    if (!state->waiting)
        TRY(read_row(rows));
    state->waiting = false;
    rows->done = state->scanner.stream.next;
    *more = json_array_size(state->cells) > 0;
    if (!*more || rows->columns.kind != DOCUMENT_CHAT)
        return *more ? read_columns(rows, NULL) : QUENCH_OK;
    json_t *chat = rows_value(rows, json_object());
    enum quench_status status = read_columns(rows, chat);
    if (status == QUENCH_OK)
        return rows_chat(rows, chat);
    json_decref(chat);
    return status;
}

static void close_rows(void *context)
{
    struct csv_rows *state = context;
    scanner_close(&state->scanner);
    csv_free(&state->parser);
    json_decref(state->header);
    json_decref(state->cells);
    free(state->line.text);
}

const struct row_format CSV_ROWS = {sizeof(struct csv_rows), 2 * LARGEST_ROW, open_rows, next_row,
                                    close_rows};
