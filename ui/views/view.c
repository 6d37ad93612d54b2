/* The table of views, and the one that shows. */
#include "ui/app.h"
#include "ui/screen/terminal.h"

const struct view *const VIEWS[VIEW_COUNT] = {
    &LAYERS_VIEW,  &RULES_VIEW, &SETTINGS_VIEW, &MEMORY_VIEW, &RUN_VIEW,    &HISTORY_VIEW,
    &COMPARE_VIEW, &MAP_VIEW,   &HELP_VIEW,     &LOG_VIEW,    &TOKENS_VIEW,
};

struct view_state *view_state(struct app *app)
{
    return &app->views[app->view];
}

int view_item(const struct app *app)
{
    const struct view_state *state = &app->views[app->view];
    return state->table && state->cursor < state->count ? state->items[state->cursor] : -1;
}

void view_move_to(struct app *app, int row)
{
    struct view_state *state = view_state(app);
    state->cursor = clamp(row, 0, state->count - 1);
    if (VIEWS[app->view]->select && view_item(app) >= 0)
        VIEWS[app->view]->select(app, view_item(app));
}

void view_leave(struct app *app)
{
    app_show(app, app->tab);
}

void view_start_at_top(struct app *app)
{
    app->views[app->view].cursor = 0;
}

void view_draw(struct app *app, struct canvas canvas)
{
    const struct view *view = VIEWS[app->view];
    app->views[app->view].table = NULL;
    app->views[app->view].count = 0;
    if (app->loader.model || !view->needs_model)
        view->draw(app, canvas);
    else if (!app->loader.opening.task.active && app->dialog.kind == DIALOG_NONE)
        canvas_notice(canvas, "No model is open",
                      "Press o to open a folder or a hub id, or 6 to see earlier runs.");
}

void view_arrange(struct app *app)
{
    struct rect screen = terminal_begin_frame();
    view_draw(app, canvas_of(frame_layout(app, screen).body));
}
