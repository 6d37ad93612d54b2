/*
 * The entries of one Parquet leaf in one row group. Each has two levels: `repetition`, the depth
 * of the list that it continues (0 starts a row), and `definition`, how much of the path to the
 * leaf is there. It has a value only if all is.
 */
#ifndef QUENCH_TEXT_PARQUET_COLUMN_H
#define QUENCH_TEXT_PARQUET_COLUMN_H

#include "engine/text/parquet/dictionary.h"
#include "engine/text/parquet/footer.h"
#include "engine/text/parquet/integers.h"

/* {0} is closed. Failures are the input's, and after one all reads give zeros. */
struct parquet_column {
    int repetition, definition; /* both 0 once ended */
    bool ended;

    struct input *input;
    const struct schema_field *field;
    int64_t *room;
    int64_t next_page, entries_left, page_entries_left;
    struct runs repetitions, definitions, values;
    struct dictionary dictionary;
    int64_t encoding; /* of the page's values */
    struct deltas deltas;
    struct block prefixes, lengths; /* uint32_t, of the page's strings */
    struct block string; /* the first `held` bytes of the present one; or a page of split numbers */
    int64_t held, value_index, value_count;
    int64_t place; /* in the dictionary, or in the present string */
};

/* Stands at the first entry of field->chunk. Dictionaries, levels and lengths are paid for from
 * *room. */
void column_open(struct parquet_column *column, struct input *input,
                 const struct schema_field *field, int64_t *room);
void column_close(struct parquet_column *column);
/* The present value, if there is one, must have been read. */
void column_advance(struct parquet_column *column);

int64_t column_integer(struct parquet_column *column);
double column_real(struct parquet_column *column);
/* A string is its length, then that many bytes, in any parts. With NULL they are skipped. */
int64_t column_string_length(struct parquet_column *column);
void column_bytes(struct parquet_column *column, void *bytes, int64_t count);

#endif
