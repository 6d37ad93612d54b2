#include "ui/state/runner.h"

#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ui/app.h"
#include "ui/state/serving.h"

bool runner_evaluates(const struct runner *runner, int64_t run)
{
    for (int i = 0; runner->job && i < runner->together_count; i++)
        if (runner->together[i].run == run)
            return true;
    return false;
}

bool runner_has_errand(const struct runner *runner, int64_t run)
{
    for (int i = 0; i < runner->queued; i++)
        if (runner->queue[i].run == run)
            return true;
    return (runner->job && runner->current.run == run) || runner_evaluates(runner, run);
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
    if (arrived && app->runner.awaiting.recipe)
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

static void push(struct errand **errands, int *count, const struct errand *errand)
{
    *errands = must(reallocarray(*errands, *count + 1, sizeof *errand));
    (*errands)[(*count)++] = *errand;
}

/* Takes the queued evaluations of the same model along, and gives a run of that model, or NULL. */
static const struct quench_run *gather(struct app *app, const struct errand *first)
{
    struct runner *runner = &app->runner;
    const struct quench_run *lead = history_find(&app->history, first->run);
    int kept = 0;
    push(&runner->together, &runner->together_count, first);
    for (int i = 0; i < runner->queued; i++) {
        const struct errand *errand = &runner->queue[i];
        const struct quench_run *run = history_find(&app->history, errand->run);
        lead = lead || !errand->evaluation ? lead : run;
        if (errand->evaluation && !errand->ladder &&
            (run ? run->source_fingerprint == lead->source_fingerprint : *errand->rival != '\0'))
            push(&runner->together, &runner->together_count, errand);
        else
            memmove(&runner->queue[kept++], errand, sizeof *errand);
    }
    runner->queued = kept;
    return lead;
}

/* The caller frees its outputs. */
static struct quench_eval_request request_evaluation(struct app *app, const struct errand *first)
{
    const struct setup *setup = draft_setup(&app->draft);
    const struct runner *runner = &app->runner;
    const struct quench_run *lead = gather(app, first);
    struct quench_eval_request request = setup_eval_request(setup);
    struct quench_eval_output *outputs =
        ALLOCATE(struct quench_eval_output, runner->together_count);
    for (int i = 0; i < runner->together_count; i++) {
        const struct errand *errand = &runner->together[i];
        const struct quench_run *run = history_find(&app->history, errand->run);
        outputs[i] = (struct quench_eval_output){run ? run->output : errand->rival, errand->run};
    }
    request.outputs = outputs;
    request.output_count = runner->together_count;
    request.reference = lead ? NULL : app->loader.name;
    app_log_command(app,
                    setup_eval_command(setup, &request, lead ? lead->model : app->loader.name));
    return request;
}

/* NULL unless the run is a rung. The caller frees. */
static struct quench_ladder *find_ladder(struct app *app, int64_t run)
{
    struct quench_ladder *ladder = NULL;
    struct quench_error error;
    if (history_find(&app->history, run))
        app_check(app, quench_ladder_find(app->store, run, NULL, &ladder, &error), &error);
    return ladder;
}

static void start(struct app *app, struct errand errand)
{
    struct runner *runner = &app->runner;
    const struct quench_run *run =
        errand.run ? history_find(&app->history, errand.run) : &(struct quench_run){0};
    if (!run || run->status == QUENCH_RUN_CANCELLED || must_wait_for_probe(app))
        return;
    struct launch launch = {app->store, errand,
                            .resources = setup_resources(draft_setup(&app->draft))};
    runner->together_count = 0;
    struct quench_ladder *ladder = errand.ladder ? find_ladder(app, errand.run) : NULL;
    for (int i = 0; ladder && i < ladder->eval.output_count; i++)
        push(&runner->together, &runner->together_count,
             &(struct errand){.run = ladder->eval.outputs[i].run});
    if (ladder && ladder->eval.output_count)
        launch.request = ladder->eval;
    else if (errand.evaluation)
        launch.request = request_evaluation(app, &errand);
    counter_stop(&app->counter);
    struct task task;
    task_start(&task, launch_job, &launch);
    task_wait(&task);
    if (!ladder || !ladder->eval.output_count)
        free((void *)launch.request.outputs);
    quench_ladder_free(ladder);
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
    if (errand.run)
        history_watch(app, errand.run);
}

void runner_enqueue(struct app *app, struct errand errand)
{
    struct runner *runner = &app->runner;
    history_refresh(app);
    if (errand.run)
        runner_dequeue(runner, errand.run);
    if (!runner->job) {
        start(app, errand);
        return;
    }
    push(&runner->queue, &runner->queued, &errand);
    app_say(
        app, STYLE_GOOD, "Queued %s%s, behind %s.", errand.evaluation ? "the evaluation of " : "",
        errand.run ? words_of("run %" PRId64, errand.run).text : text_after_last(errand.rival, '/'),
        words_plural(runner->queued, "job").text);
}

void runner_evaluate(struct app *app, const struct errand *errands, int count)
{
    struct runner *runner = &app->runner;
    if (!count || must_wait_for_probe(app))
        return;
    int apart = runner->job ? count - 1 : 0; /* it starts them, or else is the last to wait */
    for (int i = 0; i < count; i++)
        if (i != apart)
            push(&runner->queue, &runner->queued, &errands[i]);
    runner_enqueue(app, errands[apart]);
}

bool runner_write_card(struct app *app, const struct quench_model_card_request *request)
{
    struct quench_model_card *card;
    struct quench_error error;
    if (!app_check(app, quench_model_card_write(app->store, request, &card, &error), &error))
        return false;
    for (int i = 0; i < card->warning_count; i++)
        app_say(app, STYLE_WARNING, "! %s", card->warnings[i]);
    app_say(app, STYLE_GOOD, "✓ Wrote the card of %s%s. To upload: %s",
            words_plural(card->output_count, "output").text,
            card->warning_count
                ? words_of(", with %s (L)", words_plural(card->warning_count, "warning").text).text
                : "",
            card->upload);
    quench_model_card_free(card);
    return true;
}

static bool write_ladder_card(struct app *app, const struct quench_ladder *ladder)
{
    bool written = runner_write_card(app, &ladder->card);
    if (written && ladder->failed_count)
        app_say(app, STYLE_WARNING,
                "! The card lacks %s that failed: History (6) says why, and L how to upload.",
                words_plural(ladder->failed_count, "rung").text);
    return written;
}

/* Unless a rung is yet to be converted. */
static void end_ladder(struct app *app, const struct quench_ladder *ladder)
{
    for (int i = 0; i < ladder->waiting_count; i++)
        if (runner_has_errand(&app->runner, ladder->waiting[i]))
            return;
    if (ladder->busy || !ladder->card.run_count)
        return;
    if (ladder->eval.output_count)
        runner_enqueue(
            app, (struct errand){.run = ladder->card.runs[0], .evaluation = true, .ladder = true});
    else
        write_ladder_card(app, ladder);
}

void runner_go_on_with_ladder(struct app *app, int64_t run)
{
    history_refresh(app);
    struct quench_ladder *ladder = find_ladder(app, run);
    if (!ladder)
        return;
    for (int i = 0; i < ladder->waiting_count; i++)
        if (!runner_has_errand(&app->runner, ladder->waiting[i]) || !app->runner.job)
            runner_enqueue(app, (struct errand){.run = ladder->waiting[i]});
    if (!ladder->waiting_count && !runner_has_errand(&app->runner, run))
        end_ladder(app, ladder);
    quench_ladder_free(ladder);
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

static enum quench_status finish(struct app *app, struct quench_evaluations *results,
                                 struct quench_error *error)
{
    enum quench_status status = quench_job_finish(app->runner.job, results, error);
    app->runner.job = NULL;
    history_refresh(app);
    return status;
}

/* Several, or a rival, become the runs to compare. */
static void report_evaluations(struct app *app, struct quench_evaluations results)
{
    struct history *history = &app->history;
    const struct runner *runner = &app->runner;
    int count = runner->together_count;
    bool rivals = false;
    for (int i = 0; i < count; i++)
        rivals |= !runner->together[i].run;
    for (int i = 0; rivals && i < count; i++)
        if (results.items[i].run && !history_is_marked(history, results.items[i].run))
            history_toggle_mark(history, results.items[i].run);
    if (count > 1)
        app_say(app, STYLE_GOOD, "✓ %d outputs are evaluated%s.", count,
                app->view == VIEW_COMPARE ? "" : "; c compares them");
    else
        app_say(app, STYLE_GOOD, "✓ Run %" PRId64 " is evaluated: KL %s, perplexity %.3f.",
                results.items->run ? results.items->run : runner->current.run,
                words_figure(results.items->kl_mean).text, results.items->perplexity);
}

static void report_success(struct app *app, const struct quench_run *run)
{
    if (run->layers_reused)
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
    struct quench_evaluations results;
    enum quench_status status = finish(app, &results, &error);
    int64_t id = runner->current.run;
    const struct quench_run *run = history_find(&app->history, id);
    bool evaluation = runner->current.evaluation;
    bool cancelled = !evaluation && (!run || run->status == QUENCH_RUN_CANCELLED);
    if (cancelled)
        app_say(app, STYLE_WARNING, "Run %" PRId64 " is cancelled.", id);
    else if (status == QUENCH_OK && evaluation)
        report_evaluations(app, results);
    else if (status == QUENCH_OK)
        report_success(app, run);
    else if (status != QUENCH_STOPPED)
        app_check(app, status, &error);
    else if (evaluation)
        app_say(app, STYLE_WARNING, "The evaluation is stopped.");
    else if (runner->stopping)
        app_say(app, STYLE_WARNING, "Run %" PRId64 " is paused and its memory is free; R resumes.",
                id);
    else
        app_say(app, STYLE_WARNING, "Run %" PRId64 " is paused: %s", id, error.message);
    free(results.items);
    if (app->view == VIEW_COMPARE)
        history_compare(app);
    bool paused = status == QUENCH_STOPPED && !cancelled && !evaluation;
    struct quench_ladder *ladder =
        (evaluation ? runner->current.ladder && status != QUENCH_STOPPED : !paused)
            ? find_ladder(app, id)
            : NULL;
    if (ladder && evaluation && write_ladder_card(app, ladder))
        app_check(app, status, &error);
    else if (ladder && !evaluation)
        end_ladder(app, ladder);
    quench_ladder_free(ladder);
    while (!paused && !runner->job && runner->queued) {
        struct errand next = runner->queue[0];
        memmove(runner->queue, runner->queue + 1, (size_t)--runner->queued * sizeof next);
        runner_enqueue(app, next);
    }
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
    quench_cards_let_go(); /* one in exclusive mode would not admit the child */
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
    free(runner->together);
}
