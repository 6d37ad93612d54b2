#include "src/table.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void table_add(struct text_table *table, const char *format, ...)
{
    if (!table->stream && !table->failed)
        table->stream = open_memstream(&table->cells, &table->length);
    va_list values;
    va_start(values, format);
    table->failed |= !table->stream || vfprintf(table->stream, format, values) < 0;
    va_end(values);
}

struct cell {
    const char *text;
    size_t length;
    int row, column;
};

static bool next_cell(struct cell *cell, const char *cells)
{
    if (!cell->text) {
        cell->text = cells;
    } else {
        char separator = cell->text[cell->length];
        cell->text += cell->length + (separator != '\0');
        cell->row += separator == '\n';
        cell->column = separator == '\n' ? 0 : cell->column + 1;
    }
    cell->length = strcspn(cell->text, "\t\n");
    return *cell->text != '\0';
}

static void print_cells(const struct text_table *table, const int *widths)
{
    int last_letter = (int)strlen(table->alignment) - 1, owed = 0; /* spaces, held back at ends */
    for (struct cell cell = {0}; next_cell(&cell, table->cells);) {
        int padding = widths[cell.column] - text_width(cell.text, cell.length);
        bool right = table->alignment[cell.column < last_letter ? cell.column : last_letter] == 'r';
        owed += 2 + (right ? padding : 0);
        if (cell.length) {
            printf("%*s%s%.*s%s", owed, "", cell.row ? "" : text_style.dim, (int)cell.length,
                   cell.text, cell.row ? "" : text_style.plain);
            owed = 0;
        }
        owed += right ? 0 : padding;
        if (cell.text[cell.length] != '\t') {
            putchar('\n');
            owed = 0;
        }
    }
}

static bool align_and_print(const struct text_table *table)
{
    int columns = 1;
    for (struct cell cell = {0}; next_cell(&cell, table->cells);)
        columns = cell.column < columns ? columns : cell.column + 1;
    int *widths = calloc((size_t)columns, sizeof *widths);
    if (!widths)
        return false;
    for (struct cell cell = {0}; next_cell(&cell, table->cells);) {
        int width = text_width(cell.text, cell.length);
        widths[cell.column] = width > widths[cell.column] ? width : widths[cell.column];
    }
    print_cells(table, widths);
    free(widths);
    return true;
}

enum quench_status table_print(struct call *call, struct text_table *table)
{
    bool printed = table->stream && fclose(table->stream) == 0 && !table->failed && table->cells &&
                   align_and_print(table);
    free(table->cells);
    return printed ? QUENCH_OK : FAIL_MEMORY(call);
}
