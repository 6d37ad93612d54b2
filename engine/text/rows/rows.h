/* A file as a series of documents, whatever its container. */
#ifndef QUENCH_TEXT_ROWS_ROWS_H
#define QUENCH_TEXT_ROWS_ROWS_H

#include <jansson.h>

#include "engine/text/rows/columns.h"

/* Takes the contents of one row: as the kind says, parts of its text, its ids, or its chat. */
struct row_sink {
    enum quench_status (*text)(void *context, const char *text, int64_t length, bool last);
    enum quench_status (*id)(void *context, int64_t id); /* only those that the mask keeps */
    void (*split)(void *context); /* between sequences that were packed into one row */
    /* The columns by their keys; NULL if they took more than `room`. */
    enum quench_status (*chat)(void *context, json_t *row);
    void *context;
    int64_t room;
    const bool *enough; /* once it is set, the row may be left unfinished and no more are read */
};

enum {
    TEXT_PART = 1 << 16,
    MOST_MASKED = 1 << 18, /* ids that wait for their mask, which may come after them */
};

struct rows {
    struct input *input;
    struct columns columns;
    const char *unit; /* with `place`, where the present row is: "line" or "row" */
    int64_t place;
    int64_t done; /* about how many of the input's bytes have been dealt with */

    const struct row_format *format;
    void *state;

    /* The row being read: */
    const struct row_sink *sink;
    int64_t room;
    struct numbers {
        int32_t *items;
        int64_t count, capacity;
    } ids, mask;
    bool all_ones; /* is the mask, so far */
    char *text;
    int64_t text_capacity;
};

struct row_format {
    size_t state_size;
    int64_t memory; /* that it may take besides */
    /* Settles the columns. Only TEXT_ROWS leaves the kind plain for a file that is its own. */
    enum quench_status (*open)(struct rows *rows);
    enum quench_status (*next)(struct rows *rows, bool *more);
    void (*close)(void *state);
};

extern const struct row_format PARQUET_ROWS, ARROW_ROWS, CSV_ROWS, TEXT_ROWS;

bool rows_are_arrow(struct input *input);

/* `column` may be NULL. Close the rows whatever the outcome. */
enum quench_status rows_open(struct rows *rows, struct input *input, const char *column);
/* Reads one row, or clears *more. */
enum quench_status rows_next(struct rows *rows, const struct row_sink *sink, bool *more);
void rows_close(struct rows *rows);

/* Bad input at the present row. */
enum quench_status rows_fail(const struct rows *rows, const char *format, ...) PRINTF_LIKE(2, 3);

/* ---- For the formats. What gives no status leaves its failure in the input. ---- */

/* Whether the file's name has this extension, perhaps before .gz or the like. */
bool rows_are_named(const struct rows *rows, const char *extension);
/* Refuses a typed column that cannot be read under its key. */
void rows_check_type(struct rows *rows, const char *name, const char *key, enum cell cell);
/* The next item of the ids, or of the mask if that is the key. NaN stands for null. */
enum quench_status rows_number(struct rows *rows, const char *key, double number);

/* A string of a column. `read` gives its next bytes, or skips them if `bytes` is NULL. */
struct stored_string {
    const char *column;
    int64_t length;
    void (*read)(void *context, void *bytes, int64_t count);
    void *context;
};

/* Hands it to the sink as the row's text. */
enum quench_status rows_text(struct rows *rows, struct stored_string string);

/* These build a chat's tree within rows->room, and give NULL once that is used up. */
json_t *rows_string(struct rows *rows, struct stored_string string);
/* Takes over a new value. */
json_t *rows_value(struct rows *rows, json_t *value);
/* Takes over `item`, which may be NULL for null. `key` is NULL for a list. */
void rows_put(struct rows *rows, json_t *parent, const char *key, json_t *item);
/* Hands the tree to the sink, and releases it. */
enum quench_status rows_chat(struct rows *rows, json_t *row);

#endif
