/* Runs as records: naming, deleting, forking, comparing and exporting them. */
#include <inttypes.h>

#include "ui/actions/actions.h"

void act_watch(struct app *app, IGNORED)
{
    app->history.watched = app->history.selected;
    app_show(app, VIEW_RUN);
}

void act_mark_run(struct app *app, IGNORED)
{
    history_toggle_mark(&app->history, app->history.selected);
    act_down(app, NULL);
}

static void label(struct app *app, int64_t run, const char *name, const char *note)
{
    struct quench_error error;
    if (!app_check(app, quench_store_label(app->store, run, name, note, &error), &error))
        return;
    char *word = shell_word(name ? name : note);
    app_log_command(
        app, must_format("quench label %" PRId64 " --%s %s", run, name ? "name" : "note", word));
    free(word);
    history_refresh(app);
}

static void accept_name(struct app *app, const char *name)
{
    label(app, app->dialog.subject, name, NULL);
}

static void accept_note(struct app *app, const char *note)
{
    label(app, app->dialog.subject, NULL, note);
}

static void ask_for_label(struct app *app, action_function *accept, const char *what,
                          const char *present, const char *given)
{
    app->dialog.subject = running_subject(app)->id;
    if (given)
        accept(app, given);
    else
        dialog_prompt(app, accept, words_of("%s run %" PRId64, what, app->dialog.subject).text,
                      present);
}

void act_rename(struct app *app, const char *name)
{
    ask_for_label(app, accept_name, "Name of", running_subject(app)->name, name);
}

void act_note(struct app *app, const char *note)
{
    ask_for_label(app, accept_note, "Note on", running_subject(app)->note, note);
}

static void delete_run(struct app *app, const char *number)
{
    struct quench_error error;
    int64_t run = strtoll(number, NULL, 10);
    if (runner_holds(app, run) || runner_evaluates(&app->runner, run)) {
        app_say(app, STYLE_BAD, "✗ Run %" PRId64 " is in use; pause or cancel it first.", run);
    } else if (app_check(app, quench_run_delete(app->store, run, &error), &error)) {
        runner_dequeue(&app->runner, run);
        app_log_command(app, must_format("quench delete %" PRId64, run));
        history_refresh(app);
    }
}

void act_delete(struct app *app, IGNORED)
{
    const struct quench_run *run = running_subject(app);
    dialog_ask(app, delete_run, "Delete", "Delete run %s from the history? %s",
               run_view_name(run).text,
               run->status == QUENCH_RUN_DONE ? "Its output stays on disk."
                                              : "Its partial output is removed too.");
    dialog_add_answer(app, 'n', NULL, "No, keep it");
    dialog_add_answer(app, 'y', words_of("%" PRId64, run->id).text, "Yes, delete it");
}

void act_fork(struct app *app, IGNORED)
{
    const struct quench_run *run = running_subject(app);
    struct quench_recipe *recipe;
    struct quench_error error;
    if (!app_check(app, quench_recipe_parse(run->recipe, &recipe, &error), &error))
        return;
    app_edit_recipe(app, recipe, words_of("forked run %" PRId64, run->id).text);
    if (!app->loader.model || strcmp(quench_model_info(app->loader.model)->source, run->model) != 0)
        loader_open(app, run->model, OPEN_TO_FORK);
    app_say(app, STYLE_GOOD, "Forked run %" PRId64 ". The next run reuses the layers it can.",
            run->id);
    app_show(app, VIEW_LAYERS);
}

static char *compare_command(const struct quench_comparison *comparison)
{
    char *command = must(strdup("quench compare"));
    for (int i = 0; i < comparison->run_count; i++) {
        char *shorter = command;
        command = must_format("%s %" PRId64, shorter, comparison->runs[i]->run.id);
        free(shorter);
    }
    return command;
}

void act_compare(struct app *app, IGNORED)
{
    app_show(app, VIEW_COMPARE);
    if (app->history.comparison)
        app_log_command(app, compare_command(app->history.comparison));
}

static void write_export(struct app *app, const char *path)
{
    const struct quench_comparison *comparison = app->history.comparison;
    struct quench_error error;
    if (!comparison || !app_check(app, quench_comparison_save(comparison, path, &error), &error))
        return;
    char *command = compare_command(comparison), *word = shell_word(path);
    app_say(app, STYLE_GOOD, "✓ Wrote %s.", path);
    app_log_command(app, must_format("%s --export %s", command, word));
    free(command);
    free(word);
}

void act_export(struct app *app, const char *name)
{
    if (!name) {
        dialog_menu(app, act_export, "Export", "a file ending in .csv, .json or .svg");
        dialog_add_choice(app, "comparison.csv", "a table");
        dialog_add_choice(app, "comparison.json", "every figure");
        dialog_add_choice(app, "comparison.svg", "the plots");
        return;
    }
    struct quench_error error;
    char *path = text_expand_home(name);
    if (app_check(app, quench_comparison_check_path(path, &error), &error))
        dialog_guard_file(app, write_export, path);
    free(path);
}
