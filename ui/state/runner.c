#include "ui/state/runner.h"

#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ui/app.h"
#include "ui/state/serving.h"

bool runner_has_errand(const struct runner *runner, int64_t run)
{
    for (int i = 0; i < runner->queued; i++)
        if (runner->queue[i].run == run)
            return true;
    return runner->job && runner->current.run == run;
}

/* Each would take the whole budget. */
static bool must_wait_for_probe(struct app *app)
{
    if (app->prober.job)
        app_say(app, STYLE_WARNING, "Wait until the probe is done; P stops it.");
    return app->prober.job;
}

/* ---- Creating runs ---- */

/* An unfinished run has a claim on its output before anything is there. */
static bool is_taken(const struct app *app, const char *path)
{
    struct stat status;
    const struct quench_run_list *list = app->history.list;
    for (int i = 0; i < list->count; i++) {
        const struct quench_run *run = &list->runs[i];
        if (run->status != QUENCH_RUN_DONE && run->status != QUENCH_RUN_CANCELLED &&
            strcmp(text_after_last(run->output, '/'), text_after_last(path, '/')) == 0)
            return true;
    }
    return lstat(path, &status) == 0 || quench_is_gguf(path);
}

char *runner_next_output(const struct app *app)
{
    const char *given = draft_setup(&app->draft)->settings[SETTING_OUTPUT];
    char *stem =
        given ? must(strdup(given)) : output_suggest_name(app->loader.model, app->draft.plan);
    for (size_t length = strlen(stem); length > 1 && stem[length - 1] == '/';)
        stem[--length] = '\0';
    bool extended = strcmp(text_after_last(stem, '.'), "gguf") == 0 && strchr(stem, '.');
    if (extended)
        *strrchr(stem, '.') = '\0';
    const char *extension = extended ? ".gguf" : "";
    char *path = must_format("%s%s", stem, extension);
    for (int number = 2; is_taken(app, path); number++) {
        free(path);
        path = must_format("%s-%d%s", stem, number, extension);
    }
    free(stem);
    return path;
}

static void create(struct app *app, const struct setup *setup)
{
    struct quench_resources resources = setup_resources(setup);
    struct quench_plan *plan = NULL;
    struct quench_error error;
    const char *output = setup->settings[SETTING_OUTPUT];
    int64_t run = 0;
    enum quench_status status =
        quench_plan_make(app->loader.model, setup->recipe, &resources, output, &plan, &error);
    if (status == QUENCH_OK)
        status = quench_run_create(app->store, plan, app->runner.job != NULL, &run, &error);
    quench_plan_free(plan);
    if (!app_check(app, status, &error))
        return;
    app_log_command(app, setup_command(setup, app->runner.job ? "run --queue" : "run",
                                       app->loader.name, output));
    if (!app->runner.job)
        app_show(app, VIEW_RUN);
    runner_enqueue(app, (struct errand){.run = run});
}

void runner_create(struct app *app, const char *output)
{
    struct runner *runner = &app->runner;
    if (must_wait_for_probe(app))
        return;
    if (app->loader.opening.task.active) {
        app_say(app, STYLE_WARNING, "Wait until %s has come; Esc stops fetching it.",
                app->loader.opening.name);
        return;
    }
    runner->awaiting = setup_copy(draft_setup(&app->draft));
    text_replace(&runner->awaiting.settings[SETTING_OUTPUT], output);
    if (quench_model_info(app->loader.model)->has_weights)
        runner_weights_arrived(app, true);
    else
        loader_open(app, app->loader.name, OPEN_TO_RUN);
}

void runner_weights_arrived(struct app *app, bool arrived)
{
    if (arrived)
        create(app, &app->runner.awaiting);
    setup_free(&app->runner.awaiting);
}

/* ---- Jobs ---- */

struct launch {
    const struct quench_store *store;
    struct errand errand;
    struct quench_resources resources;
    struct quench_eval_request request;
    struct quench_job *job;
};

static enum quench_status launch_job(void *data, const struct quench_observer *observer,
                                     struct quench_error *error)
{
    (void)observer;
    struct launch *launch = data;
    task_yield_to_screen();
    if (launch->errand.evaluation)
        return quench_job_eval(launch->store, &launch->request, &launch->resources, &launch->job,
                               error);
    return quench_job_run(launch->store, launch->errand.run,
                          launch->errand.new_resources ? &launch->resources : NULL, &launch->job,
                          error);
}

static void start(struct app *app, struct errand errand)
{
    struct runner *runner = &app->runner;
    const struct quench_run *run = history_find(&app->history, errand.run);
    if (!run || run->status == QUENCH_RUN_CANCELLED || must_wait_for_probe(app))
        return;
    const struct setup *setup = draft_setup(&app->draft);
    struct launch launch = {app->store, errand, setup_resources(setup),
                            setup_eval_request(setup, run), NULL};
    counter_stop(&app->counter);
    struct task task;
    task_start(&task, launch_job, &launch);
    task_wait(&task);
    if (!app_check(app, task.status, &task.error))
        return;
    runner->job = launch.job;
    runner->current = errand;
    runner->stopping = false;
    runner->started = clock_seconds();
    runner->earlier_seconds = run->seconds;
    runner->progress = (struct quench_event){
        .text = "starting",
        .fraction = errand.evaluation ? 0 : run->fraction,
        .seconds_left = -1,
        .layers_done = errand.evaluation ? 0 : run->layers_done,
        .layer_count = run->layer_count,
    };
    history_watch(app, errand.run);
}

void runner_enqueue(struct app *app, struct errand errand)
{
    struct runner *runner = &app->runner;
    history_refresh(app);
    runner_dequeue(runner, errand.run);
    if (!runner->job) {
        start(app, errand);
        return;
    }
    runner->queue = must(reallocarray(runner->queue, runner->queued + 1, sizeof errand));
    runner->queue[runner->queued++] = errand;
    app_say(app, STYLE_GOOD, "Queued %srun %" PRId64 ", behind %s.",
            errand.evaluation ? "the evaluation of " : "", errand.run,
            words_plural(runner->queued, "job").text);
}

void runner_dequeue(struct runner *runner, int64_t run)
{
    int kept = 0;
    for (int i = 0; i < runner->queued; i++)
        if (runner->queue[i].run != run)
            runner->queue[kept++] = runner->queue[i];
    runner->queued = kept;
}

void runner_stop(struct runner *runner)
{
    runner->stopping = true;
    quench_job_stop(runner->job);
}

static enum quench_status finish(struct app *app, struct quench_evaluation *evaluation,
                                 struct quench_error *error)
{
    enum quench_status status = quench_job_finish(app->runner.job, evaluation, error);
    app->runner.job = NULL;
    history_refresh(app);
    return status;
}

static void report_success(struct app *app, const struct quench_run *run,
                           const struct quench_evaluation *evaluation)
{
    if (app->runner.current.evaluation)
        app_say(app, STYLE_GOOD, "✓ Run %" PRId64 " is evaluated: KL %s, perplexity %.3f.", run->id,
                words_figure(evaluation->kl_mean).text, evaluation->perplexity);
    else if (run->layers_reused)
        app_say(app, STYLE_GOOD, "✓ Run %" PRId64 " is done in %s, with %d of %d layers reused.",
                run->id, words_duration(run->seconds).text, run->layers_reused, run->layer_count);
    else
        app_say(app, STYLE_GOOD, "✓ Run %" PRId64 " is done in %s. Press e to evaluate it.",
                run->id, words_duration(run->seconds).text);
}

static void conclude(struct app *app)
{
    struct runner *runner = &app->runner;
    struct quench_error error;
    struct quench_evaluation evaluation;
    enum quench_status status = finish(app, &evaluation, &error);
    int64_t id = runner->current.run;
    const struct quench_run *run = history_find(&app->history, id);
    bool cancelled = !run || run->status == QUENCH_RUN_CANCELLED;
    if (cancelled)
        app_say(app, STYLE_WARNING, "Run %" PRId64 " is cancelled.", id);
    else if (status == QUENCH_OK)
        report_success(app, run, &evaluation);
    else if (status != QUENCH_STOPPED)
        app_check(app, status, &error);
    else if (runner->current.evaluation)
        app_say(app, STYLE_WARNING, "The evaluation of run %" PRId64 " is stopped.", id);
    else if (runner->stopping)
        app_say(app, STYLE_WARNING, "Run %" PRId64 " is paused and its memory is free; R resumes.",
                id);
    else
        app_say(app, STYLE_WARNING, "Run %" PRId64 " is paused: %s", id, error.message);
    if (app->view == VIEW_COMPARE)
        history_compare(app);
    bool paused = status == QUENCH_STOPPED && !cancelled && !runner->current.evaluation;
    while (!paused && !runner->job && runner->queued)
        runner_enqueue(app, runner->queue[0]);
}

void runner_collect(struct app *app)
{
    struct runner *runner = &app->runner;
    struct quench_event event;
    bool changed = false;
    while (runner->job && quench_job_next_event(runner->job, &event)) {
        if (event.kind == QUENCH_EVENT_PROGRESS || event.kind == QUENCH_EVENT_COMMIT)
            runner->progress = event;
        else if (event.kind == QUENCH_EVENT_WARNING)
            app_say(app, STYLE_WARNING, "! %s", event.text);
        else if (event.kind == QUENCH_EVENT_FINISHED)
            conclude(app);
        changed |= event.kind != QUENCH_EVENT_PROGRESS;
    }
    if (changed)
        history_refresh(app);
}

/* ---- Leaving ---- */

/* Says whether a conversion is left unfinished. */
static bool stop_and_wait(struct app *app)
{
    struct quench_error error;
    if (!app->runner.job)
        return false;
    runner_stop(&app->runner);
    finish(app, NULL, &error);
    const struct quench_run *run = history_find(&app->history, app->runner.current.run);
    return run && (run->status == QUENCH_RUN_INTERRUPTED || run->status == QUENCH_RUN_QUEUED);
}

void runner_pause_and_wait(struct app *app)
{
    int64_t run = app->runner.current.run;
    if (!stop_and_wait(app))
        return;
    app->outcome.status = QUENCH_STOPPED;
    SET_TEXT(app->outcome.message, "run %" PRId64 " is paused: `quench resume %" PRId64 "` goes on",
             run, run);
}

/* Runs this executable, away from the terminal, and waits for it to detach. */
static bool spawn_self(struct text_list *arguments)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    pid_t child;
    int status = -1;
    text_list_add(arguments, NULL);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_init(&files);
    for (int descriptor = 0; descriptor <= STDERR_FILENO; descriptor++)
        posix_spawn_file_actions_addopen(&files, descriptor, "/dev/null", O_RDWR, 0);
    if (posix_spawn(&child, "/proc/self/exe", &files, &attributes, arguments->items, environ) == 0)
        waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return status == 0;
}

bool runner_hand_over(struct app *app)
{
    struct runner *runner = &app->runner;
    struct text_list arguments = {0};
    if (!runner->job)
        return true;
    text_list_add(&arguments, must(strdup("quench")));
    text_list_add(&arguments, must(strdup("resume")));
    if (stop_and_wait(app))
        text_list_add(&arguments, must_format("%" PRId64, runner->current.run));
    for (int i = 0; i < runner->queued; i++)
        if (!runner->queue[i].evaluation)
            text_list_add(&arguments, must_format("%" PRId64, runner->queue[i].run));
    bool handed = true;
    if (arguments.count > 2) {
        const char *first = arguments.items[2];
        text_list_add(&arguments, must(strdup("--detach")));
        text_list_add(&arguments, must(strdup("--db")));
        text_list_add(&arguments, must(strdup(quench_store_path(app->store))));
        handed = spawn_self(&arguments);
        if (handed)
            SET_TEXT(app->exit_message, "Run %s goes on. To watch it: quench, or quench show %s",
                     first, first);
        else
            app_say(app, STYLE_BAD, "✗ Run %s could not be left going. It is paused; R resumes.",
                    first);
    }
    text_list_free(&arguments);
    return handed;
}

void runner_free(struct runner *runner)
{
    setup_free(&runner->awaiting);
    free(runner->queue);
}
