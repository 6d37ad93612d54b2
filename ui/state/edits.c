/* What follows an edit: the probe that serves the new recipe, and keeping unsaved edits. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "ui/app.h"

static char *calibration_of(const struct setup *setup)
{
    const char *text = setup_get(setup, "calib"), *column = setup_get(setup, "text-column");
    const char *adapter = setup_get(setup, "adapter"), *encoding = setup_get(setup, "encoding");
    return must_format("%s\n\n%s\n\n%s\n\n%s\n\n%s", text ? text : "", column ? column : "",
                       setup_get(setup, "chat-format"), adapter ? adapter : "",
                       encoding ? encoding : "");
}

void prober_recall(struct app *app, bool afresh)
{
    const struct setup *setup = draft_setup(&app->draft);
    char *before = app->prober.calibration;
    app->prober.calibration = calibration_of(setup);
    afresh |= !before || strcmp(before, app->prober.calibration) != 0;
    free(before);
    if (!afresh || !app->loader.model)
        return;
    struct quench_probe *probe = NULL;
    struct quench_error error;
    app_check(app,
              quench_probe_find(app->store, app->loader.model, setup->recipe, NULL, &probe, &error),
              &error);
    draft_set_probe(&app->draft, probe);
}

void app_after_edit(struct app *app)
{
    app->edits_unrecorded = true;
    text_replace(&app->rejected_yaml, NULL);
    prober_recall(app, false);
    if (app->draft.new_warning)
        app_say(app, STYLE_WARNING, "! %s", app->draft.new_warning);
    if (app->loader.model)
        app_log_command(app,
                        setup_command(draft_setup(&app->draft), "plan", app->loader.name, NULL));
}

void app_edit(struct app *app, struct setup setup, const char *format, ...)
{
    char what[512];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    draft_commit(&app->draft, setup, what);
    app_after_edit(app);
}

void app_edit_recipe(struct app *app, struct quench_recipe *recipe, const char *what)
{
    struct setup setup = setup_copy(draft_setup(&app->draft));
    quench_recipe_free(setup.recipe);
    setup.recipe = recipe;
    app_edit(app, setup, "%s", what);
}

static char *edits_key(const struct app *app)
{
    return must_format("edits of %s", quench_model_info(app->loader.model)->source);
}

void app_record_edits(struct app *app)
{
    if (!app->edits_unrecorded || !app->loader.model || app->read_only)
        return;
    struct quench_error error;
    const struct draft *draft = &app->draft;
    char *key = edits_key(app);
    char *yaml = draft->modified ? must(quench_recipe_yaml(draft_setup(draft)->recipe)) : NULL;
    app->edits_unrecorded = false;
    app_check(app, quench_store_remember(app->store, key, yaml, &error), &error);
    free(yaml);
    free(key);
}

static void settle_offer(struct app *app, const char *answer)
{
    struct quench_error error;
    struct quench_recipe *recipe;
    char *yaml = app->dialog.context;
    app->edits_unrecorded = true;
    if (strcmp(answer, "restore") == 0 &&
        app_check(app, quench_recipe_parse(yaml, &recipe, &error), &error)) {
        app_edit_recipe(app, recipe, "restored unsaved edits");
        app_say(app, STYLE_GOOD, "Restored your unsaved edits; u undoes that.");
    }
}

void app_recover_edits(struct app *app)
{
    struct quench_error error;
    char *key = edits_key(app), *yaml = NULL;
    char *present = must(quench_recipe_yaml(draft_setup(&app->draft)->recipe));
    if (app_check(app, quench_store_recall(app->store, key, &yaml, &error), &error))
        text_replace(&app->offered_yaml, yaml && strcmp(yaml, present) != 0 ? yaml : NULL);
    free(present);
    free(yaml);
    free(key);
}

void app_offer_edits(struct app *app)
{
    if (!app->offered_yaml || app->dialog.kind != DIALOG_NONE)
        return;
    dialog_ask(app, settle_offer, "Unsaved edits",
               "The recipe for this model had edits that were never saved.");
    dialog_add_answer(app, 'y', "restore", "Restore them");
    dialog_add_answer(app, 'n', "discard", "Discard them");
    text_replace(&app->dialog.context, app->offered_yaml);
    text_replace(&app->offered_yaml, NULL);
}
