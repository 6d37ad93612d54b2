/* The event loop: it sleeps in poll until a key, an engine event, a task or a signal wakes it. */
#include "ui/workbench.h"

#include <poll.h>
#include <unistd.h>

#include "ui/actions/actions.h"
#include "ui/screen/terminal.h"

enum { OPENING_MILLISECONDS = 200 };
static const double LONGEST_UNPAINTED_SECONDS = 0.05;

static void hang_up(struct app *app)
{
    app->quitting = app->leaving_runs = true;
}

static void handle_signals(struct app *app)
{
    unsigned signals = terminal_take_signals();
    if (signals & TERMINAL_HUNG_UP) {
        hang_up(app);
    } else if (signals & TERMINAL_INTERRUPTED) {
        app->quitting = true;
    } else if (signals & TERMINAL_SUSPENDED) {
        double before = clock_seconds();
        app_record_edits(app);
        terminal_suspend();
        app->runner.started += clock_seconds() - before;
    } else if (signals & TERMINAL_RESIZED) {
        terminal_resize();
    }
}

/* A job has the whole budget, so no tokenizer is loaded beside it. */
static void count_tokens(struct app *app)
{
    struct draft *draft = &app->draft;
    if (counter_collect(&app->counter, draft, !app->runner.job && !app->prober.job) &&
        draft->text_fault)
        app_say(app, STYLE_WARNING, "! %s", draft->text_fault);
}

static void collect_model(struct app *app)
{
    const struct task *opening = &app->loader.opening.task;
    if (loader_collect(app))
        runner_weights_arrived(app, opening->status == QUENCH_OK && !opening->cancelled);
}

static void collect(struct app *app)
{
    handle_signals(app);
    collect_model(app);
    runner_collect(app);
    prober_collect(app);
    fitting_go_on(app);
    publishing_go_on(app);
    count_tokens(app);
    history_collect(app);
    app_offer_edits(app);
}

/* Each key acts on a frame of its own, but only the last is sent. Says whether more may wait. */
static bool handle_keys(struct app *app)
{
    struct key key;
    double deadline = clock_seconds() + LONGEST_UNPAINTED_SECONDS;
    while (!app->quitting && key_read(&key)) {
        action_handle_key(app, &key);
        collect_model(app);
        fitting_go_on(app);
        publishing_go_on(app);
        count_tokens(app);
        history_follow_draft(app);
        app_offer_edits(app);
        frame_draw(app);
        if (clock_seconds() >= deadline)
            return true;
    }
    return false;
}

/* Says whether there is news besides keys. */
static bool wait_for_news(struct app *app, bool keys_wait)
{
    struct pollfd sources[] = {
        {.fd = STDIN_FILENO, .events = POLLIN},
        {.fd = terminal_wake_descriptor(), .events = POLLIN},
        {.fd = app->runner.job ? quench_job_descriptor(app->runner.job) : -1, .events = POLLIN},
        {.fd = app->prober.job ? quench_job_descriptor(app->prober.job) : -1, .events = POLLIN},
    };
    if (!app->runner.job && !app->prober.job)
        quench_cards_let_go();
    int ready = poll(sources, LENGTH(sources), keys_wait ? 0 : history_timeout(&app->history));
    if (sources[0].revents & (POLLHUP | POLLERR | POLLNVAL))
        hang_up(app);
    return ready < 0 || sources[1].revents || sources[2].revents || sources[3].revents ||
           history_timeout(&app->history) == 0;
}

static void run_loop(struct app *app)
{
    for (bool news = true;;) {
        if (news) {
            collect(app);
            frame_draw(app);
        }
        bool keys_wait = handle_keys(app);
        if (app->quitting)
            break;
        terminal_show();
        app_record_edits(app);
        news = wait_for_news(app, keys_wait);
    }
    app_record_edits(app);
    if (!app->leaving_runs) {
        runner_pause_and_wait(app);
    } else if (!runner_hand_over(app)) {
        app->outcome.status = QUENCH_STOPPED;
        SET_TEXT(app->outcome.message, "the run could not be left going: `quench resume` goes on");
    }
}

static void greet(struct app *app, const struct workbench_options *options)
{
    history_refresh(app);
    bool live = history_newest(&app->history, QUENCH_RUN_RUNNING);
    if (live)
        app_show(app, VIEW_RUN);
    else
        running_offer_resume(app);
    if (options->model) {
        loader_open(app, options->model, OPEN_AT_START);
        /* A model on disk is there for the first frame, and for keys typed ahead. */
        poll(&(struct pollfd){.fd = terminal_wake_descriptor(), .events = POLLIN}, 1,
             OPENING_MILLISECONDS);
    } else if (!live && app->dialog.kind == DIALOG_NONE) {
        act_open(app, NULL);
    }
}

static void release(struct app *app)
{
    dialog_close(&app->dialog);
    free(app->dialog.context);
    counter_stop(&app->counter);
    history_free(&app->history);
    preview_close(&app->preview);
    runner_free(&app->runner);
    free(app->ladder.rungs);
    free(app->ladder.folder);
    prober_free(&app->prober);
    draft_free(&app->draft);
    setup_free(&app->defaults);
    map_close(&app->map);
    outline_close(&app->outline);
    loader_close(&app->loader);
    for (int view = 0; view < VIEW_COUNT; view++)
        free(app->views[view].items);
    text_list_free(&app->log);
    free(app->typed_pattern);
    text_list_free(&app->generated_patterns);
    free(app->rejected_yaml);
    free(app->offered_yaml);
}

static enum quench_status operate(struct app *app, const struct workbench_options *options,
                                  struct quench_error *error)
{
    if (quench_store_runs(app->store, &app->history.list, error) != QUENCH_OK)
        return error->status;
    if (terminal_open(error) != QUENCH_OK) {
        quench_run_list_free(app->history.list);
        return error->status;
    }
    draft_start(&app->draft, setup_from_options(options), options->recipe_path);
    app->defaults = setup_from_options(&(struct workbench_options){0});
    app->read_only = options->read_only;
    terminal_use_mouse(app->mouse = options->mouse);
    greet(app, options);
    run_loop(app);
    release(app); /* first, since tasks wake the terminal */
    terminal_close();
    if (app->exit_message[0])
        puts(app->exit_message);
    *error = app->outcome;
    return error->status;
}

enum quench_status workbench_run(const struct workbench_options *options,
                                 struct quench_error *error)
{
    struct app *app = ALLOCATE(struct app, 1);
    enum quench_status status = quench_store_open(options->database, &app->store, error);
    if (status == QUENCH_OK) {
        status = operate(app, options, error);
        quench_store_close(app->store);
    }
    free(app);
    return status;
}
