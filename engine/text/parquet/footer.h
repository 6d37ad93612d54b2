/* A Parquet file's footer: its schema, then its row groups, which are read one at a time. */
#ifndef QUENCH_TEXT_PARQUET_FOOTER_H
#define QUENCH_TEXT_PARQUET_FOOTER_H

#include "engine/text/input/stream.h"

/* As the file numbers them. */
enum physical_type {
    PHYSICAL_GROUP = -1,
    PHYSICAL_BOOLEAN = 0,
    PHYSICAL_INT32 = 1,
    PHYSICAL_INT64 = 2,
    PHYSICAL_FLOAT = 4,
    PHYSICAL_DOUBLE = 5,
    PHYSICAL_BYTES = 6,
};

/* One leaf's pages in one row group. */
struct chunk {
    int64_t first, size, value_count, codec;
};

/* The schema is a tree in pre-order: a field's children follow it, up to `end`. */
struct schema_field {
    char name[128];
    int64_t type, child_count;
    bool optional, repeated;
    bool is_text, is_null; /* a column of nulls alone has a type of its own */
    bool is_wrapper;       /* a level of a list's layout, which stands for its only child */
    int end;
    /* How many fields on the path to here are not required, and how many are repeated. */
    int definition, repetition;
    struct chunk chunk; /* in the present row group */
};

struct footer {
    struct byte_stream stream;
    struct schema_field *fields; /* the root first */
    int field_count;
    int64_t group_count, groups_read;
};

bool footer_is_parquet(struct input *input);
/* Failures are the input's. Close the footer whatever the outcome. */
void footer_open(struct footer *footer, struct input *input);
/* Sets the leaves' chunks, and gives the number of rows. */
int64_t footer_next_group(struct footer *footer);
void footer_close(struct footer *footer);

#endif
