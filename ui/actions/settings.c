/* Changing one setting. */
#include "ui/actions/actions.h"

static const struct quench_option *find_option(const char *key)
{
    const struct quench_option *option;
    for (int i = 0; (option = setup_option_at(i)); i++)
        if (strcmp(option->key, key) == 0)
            return option;
    return NULL;
}

/* An empty value restores the default. */
static bool set_value(struct app *app, const char *key, const char *value)
{
    struct setup setup = setup_copy(draft_setup(&app->draft));
    struct quench_error error;
    char *expanded = text_expand_home(value);
    bool set = app_check(app, setup_set(&setup, key, *value ? expanded : NULL, &error), &error);
    if (set)
        app_edit(app, setup, "%s → %s", key, *value ? value : "default");
    else
        setup_free(&setup);
    free(expanded);
    return set;
}

static void accept_value(struct app *app, const char *value);

static void prompt_for_value(struct app *app, const struct quench_option *option, const char *value)
{
    dialog_prompt(app, accept_value, option->key, value);
    SET_TEXT(app->dialog.text, "%s, or nothing for the default", option->value_name);
}

static void accept_value(struct app *app, const char *value)
{
    if (!set_value(app, app->dialog.context, value))
        prompt_for_value(app, find_option(app->dialog.context), value);
}

static const char *choice_at(const struct setup *setup, const char *key, int index)
{
    if (strcmp(key, "scheme") == 0)
        return quench_scheme_at(setup_get(setup, "format"), index);
    return quench_option_choice(key, index);
}

static void ask_for_value(struct app *app, const struct quench_option *option)
{
    const struct setup *setup = draft_setup(&app->draft);
    const char *value = setup_get(setup, option->key), *choice;
    text_replace(&app->dialog.context, option->key);
    if (!option->value_name) {
        set_value(app, option->key, value && strcmp(value, "true") == 0 ? "false" : "true");
    } else if (choice_at(setup, option->key, 0)) {
        bool open_ended = strcmp(option->key, "scheme") == 0;
        dialog_menu(app, accept_value, option->key, open_ended ? setup_scheme_hint(setup) : NULL);
        for (int i = 0; (choice = choice_at(setup, option->key, i)); i++) {
            bool present = value && strcasecmp(value, choice) == 0;
            dialog_add_choice(app, choice, present ? "✓ now" : "");
            app->dialog.cursor = present ? i : app->dialog.cursor;
        }
    } else {
        prompt_for_value(app, option, value ? value : "");
    }
}

void act_set(struct app *app, const char *line)
{
    const struct quench_option *option;
    if (!line) {
        dialog_menu(app, act_set, "Setting", "a setting, and its value if you like");
        for (int i = 0; (option = setup_option_at(i)); i++)
            dialog_add_choice(app, option->key, option->help);
        return;
    }
    int length = (int)strcspn(line, " =");
    const char *value = line + length + strspn(line + length, " =");
    option = find_option(words_of("%.*s", length, line).text);
    if (!option)
        app_say(app, STYLE_BAD, "✗ There is no setting '%.*s'; Settings (3) lists them.", length,
                line);
    else if (*value)
        set_value(app, option->key, value);
    else
        ask_for_value(app, option);
}

void act_change(struct app *app, IGNORED)
{
    ask_for_value(app, settings_view_option(view_item(app)));
}

void act_reset(struct app *app, IGNORED)
{
    set_value(app, settings_view_option(view_item(app))->key, "");
}
