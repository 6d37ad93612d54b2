/* Moving about: the cursor, and between views and pages. */
#include "ui/actions/actions.h"

void act_up(struct app *app, IGNORED)
{
    view_move_to(app, view_state(app)->cursor - 1);
}

void act_down(struct app *app, IGNORED)
{
    view_move_to(app, view_state(app)->cursor + 1);
}

static void turn_screen(struct app *app, int direction)
{
    struct view_state *state = view_state(app);
    state->top += direction * state->page;
    view_move_to(app, state->cursor + direction * state->page);
}

void act_page_up(struct app *app, IGNORED)
{
    turn_screen(app, -1);
}

void act_page_down(struct app *app, IGNORED)
{
    turn_screen(app, 1);
}

void act_first(struct app *app, IGNORED)
{
    view_move_to(app, 0);
}

void act_last(struct app *app, IGNORED)
{
    view_move_to(app, view_state(app)->count);
}

/* ---- Views ---- */

void act_view(struct app *app, const char *name)
{
    if (!name)
        dialog_menu(app, act_view, "View", NULL);
    for (int view = 0; view < VIEW_COUNT; view++) {
        if (!name) {
            dialog_add_choice(app, VIEWS[view]->title, "");
        } else if (strtol(name, NULL, 10) == view + 1 || !strcasecmp(name, VIEWS[view]->title)) {
            app_show(app, view);
            return;
        }
    }
    if (name)
        app_say(app, STYLE_BAD, "✗ There is no view '%s'.", name);
}

void act_next_view(struct app *app, IGNORED)
{
    app_show(app, (app->tab + 1) % TAB_COUNT);
}

void act_previous_view(struct app *app, IGNORED)
{
    app_show(app, (app->tab + TAB_COUNT - 1) % TAB_COUNT);
}

void act_help(struct app *app, IGNORED)
{
    app_show(app, app->view == VIEW_HELP ? app->tab : VIEW_HELP);
}

void act_log(struct app *app, IGNORED)
{
    app_show(app, app->view == VIEW_LOG ? app->tab : VIEW_LOG);
}

static void show_page(struct app *app, int page)
{
    app->compare_page = (page + COMPARE_PAGE_COUNT) % COMPARE_PAGE_COUNT;
    view_state(app)->cursor = 0;
}

void act_next_page(struct app *app, IGNORED)
{
    show_page(app, app->compare_page + 1);
}

void act_previous_page(struct app *app, IGNORED)
{
    show_page(app, app->compare_page - 1);
}

void act_click_page(struct app *app, const char *page)
{
    show_page(app, (int)strtol(page, NULL, 10));
}
