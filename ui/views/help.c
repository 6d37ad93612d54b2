/* The help, which is the table of actions. */
#include "ui/actions/actions.h"
#include "ui/views/table.h"

enum { KEYS, MEANING, WHERE, COMMAND };

static const struct column COLUMNS[] = {
    [KEYS] = {"Keys", 10, 4, 0, false},
    [MEANING] = {"Does", 42, 14, 0, false},
    [WHERE] = {"Where", 11, 5, 1, false},
    [COMMAND] = {"Command", 14, 14, 2, false},
};

/* Those of the view that help was called from come first. */
static const struct action *action_at(const struct app *app, int item)
{
    for (int own = 1; own >= 0; own--)
        for (int i = 0; i < ACTION_COUNT; i++)
            if (action_is_of(&ACTIONS[i], app->tab) == own && item-- == 0)
                return &ACTIONS[i];
    return ACTIONS;
}

static void fill(const struct app *app, int item, int column, struct table_cell *cell)
{
    const struct action *action = action_at(app, item);
    const char *const texts[] = {action->keys, action->help, action_view_title(action),
                                 action->name};
    static const enum style STYLES[] = {STYLE_KEY, STYLE_PLAIN, STYLE_FAINT, STYLE_FAINT};
    bool takes = column == COMMAND && action->argument;
    SET_TEXT(cell->text, "%s%s%s", texts[column], takes ? " " : "", takes ? action->argument : "");
    cell->style = STYLES[column];
}

static const struct table TABLE = {COLUMNS, LENGTH(COLUMNS), LENGTH(COLUMNS), false, fill};

static void draw_help(struct app *app, struct canvas canvas)
{
    table_arrange(app, &TABLE, ACTION_COUNT);
    table_draw(app, canvas);
}

const struct view HELP_VIEW = {
    .title = "Help",
    .footer = "filter search page-down command",
    .draw = draw_help,
    .enter = view_start_at_top,
    .back = view_leave,
};
