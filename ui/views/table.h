/* Rows under column titles, with the cursor, filter and order of the view that shows. */
#ifndef QUENCH_UI_TABLE_H
#define QUENCH_UI_TABLE_H

#include "ui/app.h"

struct table_cell {
    int width; /* of its column, for the view to read */
    char text[400];
    enum style style;
    double key;              /* sorts largest first; cells with equal keys sort by text */
    double bar;              /* when above 0, a bar this full follows the text if there is room */
    bool first_word_will_do; /* in a narrow column */
    bool is_path;            /* its end matters most */
};

struct table {
    const struct column *columns;
    int column_count;
    int searched_columns; /* search and filter read this many, from the first */
    bool fixed_order;
    void (*fill)(const struct app *app, int item, int column, struct table_cell *cell);
};

/* Lists items 0 to count - 1, filtered and sorted. */
void table_arrange(struct app *app, const struct table *table, int count);
/* For a view that arranges its rows itself. */
void table_set_rows(struct app *app, const struct table *table, const int *items, int count);
void table_draw(struct app *app, struct canvas canvas);
bool table_row_passes(const struct app *app, int item, const char *filter);

#endif
