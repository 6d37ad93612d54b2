/* Rules typed as on the command line, with their effect shown at every key. */
#include "ui/actions/actions.h"

enum { NEW_RULE = -1 };

/* Splits PATTERN=SCHEME in place at the last "=", unless that is part of a look-around. */
static struct quench_rule parse_rule(char *text)
{
    char *equals = strrchr(text, '=');
    if (!equals || strchr(equals, ')'))
        return (struct quench_rule){.pattern = text};
    *equals = '\0';
    bool ignores = !equals[1] || strcmp(equals + 1, "ignore") == 0;
    return (struct quench_rule){.pattern = text, .scheme = ignores ? NULL : equals + 1};
}

/* The present setup with the rule put first, or in the place of the one being edited. */
static enum quench_status with_rule(const struct app *app, struct quench_rule rule, int replaced,
                                    struct setup *setup, struct quench_error *error)
{
    *setup = setup_copy(draft_setup(&app->draft));
    enum quench_status status =
        replaced == NEW_RULE ? quench_recipe_insert_rule(setup->recipe, 0, rule, error)
                             : quench_recipe_replace_rule(setup->recipe, replaced, rule, error);
    if (status != QUENCH_OK)
        setup_free(setup);
    return status;
}

static void end_typing(struct app *app)
{
    text_replace(&app->typed_pattern, NULL);
    draft_end_trial(&app->draft);
}

static void follow_rule(struct app *app, const char *text)
{
    struct setup setup;
    struct quench_error error;
    end_typing(app);
    if (!text)
        return;
    char *copy = must(strdup(text));
    struct quench_rule rule = parse_rule(copy);
    text_replace(&app->typed_pattern, rule.pattern);
    if (*text && with_rule(app, rule, (int)app->dialog.subject, &setup, &error) != QUENCH_OK) {
        app_say(app, STYLE_PLAIN, "%s", error.message);
    } else if (*text) {
        int count = 0;
        draft_try(&app->draft, setup);
        outline_light(&app->outline, rule.pattern, true);
        for (int i = 0; i < app->outline.module_count; i++)
            count += app->outline.lit[i];
        app_say(app, STYLE_PLAIN, "%s → %s%s", words_plural(count, "module").text,
                rule.scheme ? rule.scheme : "ignored, or add =SCHEME",
                app->draft.trial_plan ? "" : "?");
    }
    free(copy);
}

static void ask_for_rule(struct app *app, action_function *accept, int replaced, const char *text)
{
    dialog_prompt(app, accept, "Rule", text);
    app->dialog.subject = replaced;
    app->dialog.follow = follow_rule;
    SET_TEXT(app->dialog.text, "such as %s; no scheme ignores",
             app->outline.gguf ? "gguf:ffn_down=Q6_K" : "*.down_proj=W8A16");
    follow_rule(app, text);
}

static void commit_rule(struct app *app, action_function *accept, int replaced, const char *text)
{
    struct setup setup;
    struct quench_error error;
    char *copy = must(strdup(text));
    end_typing(app);
    if (*text && with_rule(app, parse_rule(copy), replaced, &setup, &error) == QUENCH_OK) {
        app_edit(app, setup, "rule %s", text);
    } else if (*text) {
        ask_for_rule(app, accept, replaced, text);
        app_check(app, error.status, &error);
    }
    free(copy);
}

void act_add_rule(struct app *app, const char *text)
{
    if (app->view != VIEW_LAYERS && app->view != VIEW_MAP)
        app_show(app, VIEW_RULES);
    if (text)
        commit_rule(app, act_add_rule, NEW_RULE, text);
    else
        ask_for_rule(app, act_add_rule, NEW_RULE, "");
}

static void accept_edited_rule(struct app *app, const char *text)
{
    commit_rule(app, accept_edited_rule, (int)app->dialog.subject, text);
}

void act_edit_rule(struct app *app, const char *text)
{
    const struct quench_recipe *recipe = draft_setup(&app->draft)->recipe;
    int index = view_item(app);
    if (index == quench_recipe_rule_count(recipe)) {
        act_set(app, "scheme");
    } else if (text) {
        commit_rule(app, accept_edited_rule, index, text);
    } else {
        struct quench_rule rule = quench_recipe_rule(recipe, index);
        char *present = must_format("%s%s%s", rule.pattern, rule.scheme ? "=" : "",
                                    rule.scheme ? rule.scheme : "");
        ask_for_rule(app, accept_edited_rule, index, present);
        free(present);
    }
}

void act_delete_rule(struct app *app, IGNORED)
{
    const struct setup *present = draft_setup(&app->draft);
    struct setup setup = setup_copy(present);
    int index = view_item(app);
    quench_recipe_remove_rule(setup.recipe, index);
    app_edit(app, setup, "deleted %s", quench_recipe_rule(present->recipe, index).pattern);
}

static void move_rule(struct app *app, int direction)
{
    struct setup setup = setup_copy(draft_setup(&app->draft));
    int from = view_item(app), last = quench_recipe_rule_count(setup.recipe) - 1;
    int to = quench_recipe_move_rule(setup.recipe, from, clamp(from + direction, 0, last));
    if (to == from) {
        setup_free(&setup);
        app_say(app, STYLE_PLAIN, "It can go no further: ignores always come before other rules.");
        return;
    }
    app->views[VIEW_RULES].filter[0] = '\0';
    app->views[VIEW_RULES].cursor = to;
    app_edit(app, setup, "rule %d → place %d", from + 1, to + 1);
}

void act_raise_rule(struct app *app, IGNORED)
{
    move_rule(app, -1);
}

void act_lower_rule(struct app *app, IGNORED)
{
    move_rule(app, 1);
}
