/* From a key, a click or a typed name to an action. */
#include "ui/actions/actions.h"

enum { WHEEL_ROWS = 3 };

static void action_perform(struct app *app, const struct action *action, const char *argument)
{
    if (action->view != ANYWHERE && !action_is_of(action, app->view)) {
        app_show(app, action->view == MODULE_VIEWS ? VIEW_LAYERS : action->view);
        view_arrange(app);
    }
    const char *obstacle = action_obstacle(app, action);
    /* A run that is named need not be the one on the screen. */
    if (obstacle && !(argument && action->perform == act_resume && !app->read_only))
        app_say(app, STYLE_PLAIN, "%s", obstacle);
    else
        action->perform(app, argument);
}

void act_click_action(struct app *app, const char *index)
{
    action_perform(app, &ACTIONS[strtol(index, NULL, 10)], NULL);
}

void act_command(struct app *app, const char *line)
{
    if (!line) {
        dialog_menu(app, act_command, "Command", "a name, and its argument if it takes one");
        for (int i = 0; i < ACTION_COUNT; i++)
            dialog_add_choice(app, ACTIONS[i].name, ACTIONS[i].help);
        return;
    }
    line += strspn(line, " ");
    int length = (int)strcspn(line, " ");
    const char *argument = line + length + strspn(line + length, " ");
    const struct action *action =
        action_named(length == 1 && *line == 'q' ? "quit" : words_of("%.*s", length, line).text);
    if (!action)
        app_say(app, STYLE_BAD, "✗ There is no action '%.*s'; ? lists them.", length, line);
    else if (*argument && !action->argument)
        app_say(app, STYLE_BAD, "✗ %s takes no argument.", action->name);
    else
        action_perform(app, action, *argument ? argument : NULL);
}

/* A click on the selected row opens it. */
void act_click_row(struct app *app, const char *number)
{
    int row = (int)strtol(number, NULL, 10);
    if (row != view_state(app)->cursor)
        view_move_to(app, row);
    else if (app->view < TAB_COUNT)
        action_handle_key(app, &(struct key){.name = "Enter"});
}

static void click(struct app *app, int x, int y)
{
    for (int i = app->hotspot_count - 1; i >= 0; i--) {
        struct hotspot spot = app->hotspots[i];
        if (x >= spot.area.x && x < spot.area.x + spot.area.width && y >= spot.area.y &&
            y < spot.area.y + spot.area.height) {
            app->click_x = x;
            spot.act(app, words_of("%d", spot.number).text);
            return;
        }
    }
}

static const struct action *action_for_key(const struct app *app, const struct key *key)
{
    const struct action *general = NULL;
    for (int i = 0; i < ACTION_COUNT; i++) {
        if (action_is_of(&ACTIONS[i], app->view) && key_is(key, ACTIONS[i].keys))
            return &ACTIONS[i];
        if (ACTIONS[i].view == ANYWHERE && key_is(key, ACTIONS[i].keys))
            general = &ACTIONS[i];
    }
    return general;
}

void action_handle_key(struct app *app, const struct key *key)
{
    const struct action *action = action_for_key(app, key);
    if (!key->name[0])
        return;
    app->message[0] = '\0';
    if (app->too_small) { /* nothing may happen unseen */
        app->leaving_runs = app->quitting = key_is(key, "q Q");
    } else if (key_is(key, "Click")) {
        click(app, key->x, key->y);
    } else if (app->dialog.kind != DIALOG_NONE && !key_is(key, "Ctrl-L")) {
        dialog_handle(app, key);
    } else if (key_is(key, "WheelUp WheelDown")) {
        for (int i = 0; i < WHEEL_ROWS; i++)
            (key_is(key, "WheelUp") ? act_up : act_down)(app, NULL);
    } else if (action) {
        action_perform(app, action, action->perform == act_view ? key->name : NULL);
    } else if (key->typed > ' ') {
        app_say(app, STYLE_PLAIN, "%s does nothing here; ? lists the keys.", key->name);
    }
}
