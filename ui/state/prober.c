#include "ui/state/prober.h"

#include "ui/app.h"

static enum quench_status launch(void *data, const struct quench_observer *observer,
                                 struct quench_error *error)
{
    (void)observer;
    struct app *app = data;
    const struct setup *setup = draft_setup(&app->draft);
    struct quench_resources resources = setup_resources(setup);
    resources.no_reuse |= app->draft.probe != NULL;
    task_yield_to_screen();
    return quench_job_probe(app->store, app->loader.name, setup->recipe, &resources,
                            &app->prober.job, error);
}

bool prober_start(struct app *app)
{
    if (app->runner.job) {
        app_say(app, STYLE_WARNING,
                app->runner.current.evaluation
                    ? "A probe and an evaluation would each take the whole budget: wait, or stop "
                      "the evaluation with X."
                    : "A probe and a run would each take the whole budget: wait, or pause the run "
                      "with p.");
        return false;
    }
    counter_stop(&app->counter);
    struct task task;
    task_start(&task, launch, app);
    task_wait(&task);
    app->prober.progress = (struct quench_event){.text = "starting", .seconds_left = -1};
    return app_check(app, task.status, &task.error);
}

static void conclude(struct app *app)
{
    struct prober *prober = &app->prober;
    struct quench_error error;
    enum quench_status status = quench_job_finish(prober->job, NULL, &error);
    prober->job = NULL;
    if (status != QUENCH_OK)
        text_replace(&prober->awaited_target, NULL);
    if (status == QUENCH_STOPPED)
        app_say(app, STYLE_WARNING, "! %s", error.message);
    if (status == QUENCH_STOPPED || !app_check(app, status, &error))
        return;
    prober_recall(app, true);
    app_say(app, STYLE_GOOD, "✓ Probed: the predicted KL follows each edit, and F fits to a size.");
    if (!quench_model_info(app->loader.model)->has_weights) /* the probe has fetched them */
        loader_open(app, app->loader.name, OPEN_TO_BROWSE);
}

void prober_collect(struct app *app)
{
    struct prober *prober = &app->prober;
    struct quench_event event;
    while (prober->job && quench_job_next_event(prober->job, &event)) {
        if (event.kind == QUENCH_EVENT_PROGRESS)
            prober->progress = event;
        else if (event.kind == QUENCH_EVENT_FINISHED)
            conclude(app);
    }
}

void prober_free(struct prober *prober)
{
    struct quench_error ignored;
    if (prober->job) {
        quench_job_stop(prober->job);
        quench_job_finish(prober->job, NULL, &ignored);
    }
    free(prober->calibration);
    free(prober->awaited_target);
}
