/* Searching and filtering any list. */
#include "ui/actions/actions.h"
#include "ui/views/table.h"

static bool find(struct app *app, int direction)
{
    struct view_state *state = view_state(app);
    if (!state->table || !state->count)
        return false;
    if (VIEWS[app->view]->find)
        return VIEWS[app->view]->find(app, direction);
    for (int step = direction != 0; step <= state->count; step++) {
        int row = (state->cursor + (direction < 0 ? state->count - step : step)) % state->count;
        if (table_row_passes(app, state->items[row], state->search)) {
            view_move_to(app, row);
            return true;
        }
    }
    return false;
}

static void seek(struct app *app, int direction)
{
    const char *search = view_state(app)->search;
    if (!*search)
        app_say(app, STYLE_PLAIN, "There is no search; / starts one.");
    else if (!find(app, direction))
        app_say(app, STYLE_PLAIN, "Nothing matches '%s'.", search);
}

static void follow_search(struct app *app, const char *text)
{
    struct view_state *state = view_state(app);
    SET_TEXT(state->search, "%s", text ? text : "");
    /* Each key searches afresh from where the search began. */
    if (app->view == VIEW_LAYERS)
        outline_restore_folds(&app->outline);
    else
        view_move_to(app, state->search_origin);
    if (state->search[0])
        seek(app, 0);
}

void act_search(struct app *app, const char *text)
{
    struct view_state *state = view_state(app);
    if (text) {
        SET_TEXT(state->search, "%s", text);
        seek(app, 0);
        return;
    }
    state->search_origin = state->cursor;
    outline_save_folds(&app->outline);
    dialog_prompt(app, act_search, "Search", "");
    app->dialog.follow = follow_search;
    SET_TEXT(app->dialog.text, "then n and N go to the other matches");
}

void act_next_match(struct app *app, IGNORED)
{
    seek(app, 1);
}

void act_previous_match(struct app *app, IGNORED)
{
    seek(app, -1);
}

static void set_filter(struct app *app, const char *text)
{
    SET_TEXT(view_state(app)->filter, "%s", text ? text : "");
    if (VIEWS[app->view]->refilter)
        VIEWS[app->view]->refilter(app);
}

void act_filter(struct app *app, const char *text)
{
    if (text) {
        set_filter(app, text);
        return;
    }
    dialog_prompt(app, act_filter, "Filter", view_state(app)->filter);
    app->dialog.follow = set_filter;
    SET_TEXT(app->dialog.text, "a leading ! hides the matches instead");
}

void act_back(struct app *app, IGNORED)
{
    struct view_state *state = view_state(app);
    if (state->search[0])
        state->search[0] = '\0';
    else if (state->filter[0])
        set_filter(app, NULL);
    else if (app->loader.opening.task.active && app->view < TAB_COUNT)
        task_cancel(&app->loader.opening.task);
    else if (VIEWS[app->view]->back)
        VIEWS[app->view]->back(app);
}
