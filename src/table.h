/* Tables on standard output. */
#ifndef QUENCH_SRC_TABLE_H
#define QUENCH_SRC_TABLE_H

#include "src/text.h"

/* Aligned columns under a header. Start from {.alignment = "lrr"}; its last letter repeats. */
struct text_table {
    const char *alignment;
    FILE *stream;
    char *cells;
    size_t length;
    bool failed;
};

/* Tabs part the cells and newlines end the rows, so foreign text must be made SAFE. */
void table_add(struct text_table *table, const char *format, ...) PRINTF_LIKE(2, 3);
/* Prints and frees. */
enum quench_status table_print(struct call *call, struct text_table *table);

#endif
