/* Opening a model, the terminal's switches, and quitting. */
#include <inttypes.h>

#include "ui/actions/actions.h"
#include "ui/screen/terminal.h"

static void offer_cached(void *context, const char *id)
{
    struct app *app = context;
    for (int i = 0; i < app->dialog.count; i++)
        if (strcmp(app->dialog.choices[i].value, id) == 0)
            return;
    dialog_add_choice(app, id, "hub cache");
}

void act_open(struct app *app, const char *name)
{
    if (name) {
        char *path = text_expand_home(name);
        loader_open(app, path, OPEN_TO_BROWSE);
        app_show(app, VIEW_LAYERS);
        free(path);
        return;
    }
    struct text_list recent = loader_recent(app);
    dialog_menu(app, act_open, "Open a model", "a folder or a hub id; Tab completes");
    SET_TEXT(app->dialog.text, "No models yet. Try HuggingFaceTB/SmolLM2-135M-Instruct.");
    for (int i = 0; i < recent.count; i++)
        dialog_add_choice(app, recent.items[i], "recent");
    quench_hub_cached(offer_cached, app);
    text_list_free(&recent);
}

static void settle_quit(struct app *app, const char *answer)
{
    app->quitting = strcmp(answer, "leave") != 0 || runner_hand_over(app);
}

void act_quit_now(struct app *app, IGNORED)
{
    const struct runner *runner = &app->runner;
    if (app->prober.job) {
        dialog_ask(app, settle_quit, "Quit", "A probe is under way, and would have to start over.");
        dialog_add_answer(app, 'n', NULL, "Do not quit");
        dialog_add_answer(app, 'y', "stop", "Stop it and quit");
        return;
    }
    if (!runner->job) {
        app->quitting = true;
        return;
    }
    bool converts = !runner->current.evaluation;
    for (int i = 0; i < runner->queued; i++)
        converts |= !runner->queue[i].evaluation;
    dialog_ask(app, settle_quit, "Quit", "%s%s.",
               runner->current.evaluation
                   ? "An evaluation is under way, which ends with the workbench"
                   : words_of("Run %" PRId64 " is still going", runner->current.run).text,
               runner->queued ? words_of(", and %d more wait", runner->queued).text : "");
    if (converts)
        dialog_add_answer(app, 'l', "leave", "Quit and leave it running");
    dialog_add_answer(app, 'p', "pause", converts ? "Pause it and quit" : "Stop it and quit");
    dialog_add_answer(app, 'n', NULL, "Do not quit");
}

void act_quit(struct app *app, IGNORED)
{
    if (app->view >= TAB_COUNT)
        app_show(app, app->tab);
    else
        act_quit_now(app, NULL);
}

void act_repaint(struct app *app, IGNORED)
{
    history_refresh(app);
    terminal_repaint();
}

void act_mouse(struct app *app, IGNORED)
{
    terminal_use_mouse(app->mouse = !app->mouse);
    app_say(app, STYLE_PLAIN, "The mouse is %s.",
            app->mouse ? "on: click rows, titles, tabs and keys" : "off, and selects text");
}

void act_colour(struct app *app, IGNORED)
{
    theme_toggle_colour();
    act_repaint(app, NULL);
}

void act_read_only(struct app *app, IGNORED)
{
    app->read_only = !app->read_only;
}
