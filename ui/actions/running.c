/* Starting, pausing, resuming, cancelling and evaluating. */
#include <inttypes.h>
#include <math.h>

#include "ui/actions/actions.h"

enum { MOST_OFFERED = 5 };

const struct quench_run *running_subject(const struct app *app)
{
    const struct history *history = &app->history;
    return history_find(history, app->view == VIEW_HISTORY ? history->selected : history->watched);
}

const struct quench_run *running_live_subject(const struct app *app)
{
    const struct quench_run *run = running_subject(app);
    if (run && run->status == QUENCH_RUN_RUNNING)
        return run;
    if (runner_holds(app, app->runner.current.run))
        return history_find(&app->history, app->runner.current.run);
    return history_newest(&app->history, QUENCH_RUN_RUNNING);
}

static void run_for_server(struct app *app, const char *server)
{
    act_set(app, words_of("serve %s", server).text);
    act_run(app, NULL);
}

static void ask_for_server(struct app *app, const struct quench_plan *plan)
{
    struct quench_error error;
    quench_plan_check(plan, &error);
    dialog_ask(app, run_for_server, "Which server will load it?", "%.*s.",
               (int)strcspn(error.message, ":"), error.message);
    const char *server;
    for (int i = 0; (server = quench_plan_server(plan, i)); i++)
        dialog_add_answer(app, (char)('1' + i), server, server);
    dialog_add_answer(app, 'n', NULL, "None: I will change the recipe");
}

void act_run(struct app *app, const char *output)
{
    struct quench_error error;
    if (output) {
        char *path = text_expand_home(output);
        if (*path)
            runner_create(app, path);
        free(path);
        return;
    }
    if (quench_plan_server(app->draft.plan, 0)) {
        ask_for_server(app, app->draft.plan);
        return;
    }
    if (!app_check(app, quench_plan_check(app->draft.plan, &error), &error)) {
        app_show(app, VIEW_MEMORY);
        return;
    }
    history_refresh(app);
    char *path = runner_next_output(app);
    if (draft_setup(&app->draft)->settings[SETTING_OUTPUT])
        runner_create(app, path);
    else
        dialog_prompt(app, act_run, "Run, writing to", path);
    free(path);
}

void act_pause(struct app *app, IGNORED)
{
    struct quench_error error;
    int64_t run = running_live_subject(app)->id;
    if (runner_holds(app, run))
        runner_stop(&app->runner);
    else if (!app_check(app, quench_run_pause(app->store, run, &error), &error))
        return;
    app_log_command(app, must_format("quench pause %" PRId64, run));
}

void act_resume(struct app *app, const char *number)
{
    int64_t id = number ? strtoll(number, NULL, 10) : running_subject(app)->id;
    history_refresh(app);
    const struct quench_run *run = history_find(&app->history, id);
    if (!run || run->status == QUENCH_RUN_RUNNING || run->status == QUENCH_RUN_DONE ||
        run->status == QUENCH_RUN_CANCELLED || runner_holds(app, id)) {
        app_say(app, STYLE_BAD, "✗ Run %" PRId64 " is %s, so it cannot be resumed.", id,
                run ? quench_run_status_name(run->status) : "unknown");
        return;
    }
    struct errand errand = {.run = id, .new_resources = run->status != QUENCH_RUN_QUEUED};
    app_log_command(app, must_format("quench resume %" PRId64, id));
    app_show(app, VIEW_RUN);
    runner_enqueue(app, errand);
    runner_go_on_with_ladder(app, id);
}

static void cancel_run(struct app *app, const char *number)
{
    struct quench_error error;
    int64_t run = strtoll(number, NULL, 10);
    if (!app_check(app, quench_run_cancel(app->store, run, &error), &error))
        return;
    runner_dequeue(&app->runner, run);
    app_log_command(app, must_format("quench cancel %" PRId64, run));
    history_refresh(app);
}

void act_cancel(struct app *app, IGNORED)
{
    const struct quench_run *run = running_subject(app);
    if (!run || run->status == QUENCH_RUN_DONE || run->status == QUENCH_RUN_CANCELLED) {
        runner_stop(&app->runner); /* an evaluation, which leaves nothing to lose */
        return;
    }
    dialog_ask(app, cancel_run, "Cancel",
               "Cancel run %s? Its partial output is removed, and it cannot be resumed.",
               run_view_name(run).text);
    dialog_add_answer(app, 'n', NULL, "No, keep it");
    dialog_add_answer(app, 'y', words_of("%" PRId64, run->id).text, "Yes, cancel the run");
}

static bool can_evaluate(const struct app *app, const struct quench_run *run)
{
    return run && run->status == QUENCH_RUN_DONE && strcmp(run->format, "imatrix") != 0 &&
           !runner_has_errand(&app->runner, run->id);
}

int running_subjects(const struct app *app, int64_t **ids)
{
    const struct history *history = &app->history;
    const struct quench_comparison *comparison =
        app->view == VIEW_COMPARE ? history->comparison : NULL;
    bool marked = app->view == VIEW_HISTORY && history->mark_count;
    int count = comparison ? comparison->run_count
                : marked   ? history->mark_count
                           : running_subject(app) != NULL;
    *ids = ALLOCATE(int64_t, count + 1);
    for (int i = 0; i < count; i++)
        (*ids)[i] = comparison ? comparison->runs[i]->run.id
                    : marked   ? history->marks[i]
                               : running_subject(app)->id;
    return count;
}

/* Those that have figures on the text already cost nothing. */
static void evaluate(struct app *app, const char *rival)
{
    int64_t *ids;
    int subjects = running_subjects(app, &ids), count = 0;
    struct errand *errands = ALLOCATE(struct errand, subjects + 1);
    for (int i = 0; i < subjects; i++)
        if (can_evaluate(app, history_find(&app->history, ids[i])))
            errands[count++] = (struct errand){.run = ids[i], .evaluation = true};
    if (rival && (count || app->loader.model)) {
        errands[count].evaluation = true;
        SET_TEXT(errands[count].rival, "%s", rival);
        count++;
    }
    if (!count)
        app_say(app, STYLE_PLAIN,
                rival ? "Open the original model first, with o."
                      : "Choose a finished run that is not being evaluated.");
    runner_evaluate(app, errands, count);
    free(errands);
    free(ids);
}

void act_evaluate(struct app *app, IGNORED)
{
    evaluate(app, NULL);
}

void act_evaluate_on(struct app *app, const char *text)
{
    if (!text) {
        dialog_prompt(app, act_evaluate_on, "Evaluate on", "");
        SET_TEXT(app->dialog.text, "a file, a folder or hf:OWNER/NAME:SPLIT");
    } else if (*text) {
        char *setting = must_format("eval-text %s", text);
        act_set(app, setting);
        evaluate(app, NULL);
        free(setting);
    }
}

void act_add_rival(struct app *app, const char *name)
{
    if (!name) {
        dialog_prompt(app, act_add_rival, "Evaluate and compare", "");
        SET_TEXT(app->dialog.text, "another tool's GGUF file or folder");
    } else if (*name) {
        char *path = text_expand_home(name);
        evaluate(app, path);
        free(path);
    }
}

void running_offer_resume(struct app *app)
{
    const struct quench_run_list *list = app->history.list;
    if (app->read_only || !history_newest(&app->history, QUENCH_RUN_INTERRUPTED))
        return;
    dialog_ask(app, act_resume, "Resume?", "These runs were paused or interrupted, and can go on.");
    for (int i = 0; i < list->count && app->dialog.count < MOST_OFFERED; i++) {
        const struct quench_run *run = &list->runs[i];
        if (run->status != QUENCH_RUN_INTERRUPTED)
            continue;
        char *label = must_format("Resume run %s, at %.0f%%", run_view_name(run).text,
                                  floor(100 * run->fraction));
        dialog_add_answer(app, "y2345"[app->dialog.count], words_of("%" PRId64, run->id).text,
                          label);
        free(label);
    }
    dialog_add_answer(app, 'n', NULL, "Not now");
}
