/* The order of any list. */
#include "ui/actions/actions.h"
#include "ui/views/table.h"

static void sort_by(struct app *app, int column, bool reversed)
{
    struct view_state *state = view_state(app);
    int count = state->table->column_count;
    if (state->table->fixed_order) {
        app_say(app, STYLE_PLAIN, "This list keeps its order.");
        return;
    }
    state->sort = (column + count) % count;
    state->reversed = reversed;
    app_say(app, STYLE_PLAIN, "%s%s%s.", state->sort ? "Sorted by " : "In the usual order",
            state->sort ? state->table->columns[state->sort].title : "",
            reversed ? ", reversed" : "");
}

void act_sort_by(struct app *app, const char *number)
{
    int column = (int)strtol(number, NULL, 10);
    sort_by(app, column, column == view_state(app)->sort && !view_state(app)->reversed);
}

void act_sort_next(struct app *app, IGNORED)
{
    sort_by(app, view_state(app)->sort + 1, false);
}

void act_sort_previous(struct app *app, IGNORED)
{
    sort_by(app, view_state(app)->sort - 1, false);
}

void act_reverse(struct app *app, IGNORED)
{
    sort_by(app, view_state(app)->sort, !view_state(app)->reversed);
}
