#include "ui/views/table.h"

#include <math.h>

#include "ui/actions/actions.h"

enum { FIGURE_WIDTH = 8, ANY_WIDTH = 400 };

static struct table_cell cell_at(const struct app *app, int item, int column, int width)
{
    struct table_cell cell = {.width = width, .style = STYLE_PLAIN};
    app->views[app->view].table->fill(app, item, column, &cell);
    return cell;
}

bool table_row_passes(const struct app *app, int item, const char *filter)
{
    char text[2048];
    size_t length = 0;
    for (int column = 0; column < app->views[app->view].table->searched_columns; column++) {
        text_set(text + length, sizeof text - length, "%s ",
                 cell_at(app, item, column, ANY_WIDTH).text);
        length = strlen(text);
    }
    return length && text_passes(text, filter);
}

struct sorted_row {
    double key;
    char *text;
    int item;
};

static int compare_rows(const void *left, const void *right)
{
    const struct sorted_row *a = left, *b = right;
    int order = a->key != b->key ? (a->key < b->key) - (a->key > b->key) : strcmp(a->text, b->text);
    return order ? order : a->item - b->item;
}

static void sort_items(const struct app *app, int *items, int count, int column)
{
    struct sorted_row *rows = ALLOCATE(struct sorted_row, count);
    for (int i = 0; i < count; i++) {
        struct table_cell cell = cell_at(app, items[i], column, ANY_WIDTH);
        rows[i] = (struct sorted_row){fmax(cell.key, -INFINITY), must(strdup(cell.text)), items[i]};
    }
    qsort(rows, count, sizeof *rows, compare_rows);
    for (int i = 0; i < count; i++) {
        items[i] = rows[i].item;
        free(rows[i].text);
    }
    free(rows);
}

void table_set_rows(struct app *app, const struct table *table, const int *items, int count)
{
    struct view_state *state = &app->views[app->view];
    state->table = table;
    state->count = count;
    state->cursor = clamp(state->cursor, 0, count - 1);
    state->items = must(reallocarray(state->items, count + 1, sizeof *items));
    for (int i = 0; i < count; i++)
        state->items[i] = items[i];
}

void table_arrange(struct app *app, const struct table *table, int count)
{
    struct view_state *state = &app->views[app->view];
    int *items = ALLOCATE(int, count), kept = 0;
    state->table = table;
    for (int item = 0; item < count; item++)
        if (!state->filter[0] || table_row_passes(app, item, state->filter))
            items[kept++] = item;
    if (state->sort > 0 && state->sort < table->column_count)
        sort_items(app, items, kept, state->sort);
    for (int low = 0, high = kept - 1; state->reversed && low < high; low++, high--) {
        int item = items[low];
        items[low] = items[high];
        items[high] = item;
    }
    table_set_rows(app, table, items, kept);
    free(items);
}

static void draw_titles(struct app *app, struct canvas line, const int *widths)
{
    const struct view_state *state = &app->views[app->view];
    canvas_fill(line, 0, 0, line.area.width, STYLE_COLUMNS, " ");
    for (int i = 0, x = 1; i < state->table->column_count; x += widths[i] + (widths[i] > 0), i++) {
        const struct column *column = &state->table->columns[i];
        struct canvas part = canvas_part(line, x, 0, widths[i], 1);
        bool sorted = state->sort == i && (i > 0 || state->reversed);
        struct words title = words_of("%s%s", column->title,
                                      !sorted           ? ""
                                      : state->reversed ? "↑"
                                                        : "↓");
        if (column->right)
            canvas_put_right(canvas_part(part, 0, 0, widths[i] - 1, 1), 0, STYLE_COLUMNS,
                             title.text);
        else
            canvas_put(part, 0, 0, STYLE_COLUMNS, title.text);
        app_add_hotspot(app, part, act_sort_by, i);
    }
}

/* Figures keep a free column after them, to stand clear of the text that follows. */
static void draw_cell(struct canvas part, const struct column *column,
                      const struct table_cell *cell)
{
    int width = part.area.width;
    if (column->right)
        canvas_put_right(canvas_part(part, 0, 0, width - 1, 1), 0, cell->style, cell->text);
    else
        (cell->is_path ? canvas_put_end : canvas_put)(part, 0, 0, cell->style, cell->text);
    if (cell->bar > 0 && width > FIGURE_WIDTH + 1)
        canvas_bar(part, FIGURE_WIDTH, 0, width - FIGURE_WIDTH, STYLE_ACCENT, cell->bar);
}

static void draw_row(struct app *app, struct canvas line, int row, const int *widths)
{
    const struct view_state *state = &app->views[app->view];
    line.selected = row == state->cursor && !app->typed_pattern;
    canvas_fill(line, 0, 0, line.selected ? line.area.width : 0, STYLE_PLAIN, " ");
    for (int i = 0, x = 1; i < state->table->column_count; i++) {
        if (!widths[i])
            continue;
        struct table_cell cell = cell_at(app, state->items[row], i, widths[i]);
        if (state->search[0] && i < state->table->searched_columns &&
            strcasestr(cell.text, state->search))
            cell.style = STYLE_LIT;
        if (cell.first_word_will_do && widths[i] < 2 * FIGURE_WIDTH)
            cell.text[strcspn(cell.text, " ")] = '\0';
        draw_cell(canvas_part(line, x, 0, widths[i], 1), &state->table->columns[i], &cell);
        x += widths[i] + 1;
    }
    app_add_hotspot(app, line, act_click_row, row);
}

void table_draw(struct app *app, struct canvas canvas)
{
    struct view_state *state = &app->views[app->view];
    int widths[MOST_COLUMNS], width = canvas.area.width;
    layout_columns(state->table->columns, state->table->column_count, width - 1, widths);
    draw_titles(app, canvas_part(canvas, 0, 0, width, 1), widths);
    struct canvas rows = canvas_part(canvas, 0, 1, width, canvas.area.height - 1);
    state->page = rows.area.height;
    state->top = layout_scroll(state->top, state->cursor, state->count, state->page);
    for (int y = 0; y < smaller(state->page, state->count - state->top); y++)
        draw_row(app, canvas_part(rows, 0, y, width, 1), state->top + y, widths);
    view_draw_scrollbar(rows, state->top, state->count);
    if (!state->count && state->filter[0])
        canvas_notice(rows, "Nothing passes the filter", "Esc clears it.");
}
