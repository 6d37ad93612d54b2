#include "engine/run/single_task.h"

#include "engine/base/memory.h"
#include "engine/plan/resources.h"

static bool observe(void *context, const char *what, int64_t done, int64_t total)
{
    struct progress *progress = context;
    progress_tell(progress, what, done, total);
    return !job_is_stopping(progress->job);
}

struct quench_observer solo_observer(struct solo *solo)
{
    return (struct quench_observer){observe, &solo->progress};
}

static enum quench_status step(void *context, const struct position *position,
                               struct quench_error *error)
{
    struct solo *solo = context;
    progress_move(&solo->progress, position);
    if (job_is_stopping(solo->progress.job))
        return FAIL(error, QUENCH_STOPPED, "%s", solo->stopped);
    return QUENCH_OK;
}

void solo_post_notes(struct solo *solo, bool all)
{
    for (; solo->notes_posted < solo->notes.count; solo->notes_posted++) {
        const struct quench_note *note = &solo->notes.items[solo->notes_posted];
        if (all || note->severity != QUENCH_NOTE)
            progress_post(&solo->progress, QUENCH_EVENT_WARNING, note->text);
    }
}

enum quench_status solo_run(struct solo *solo, struct task task, const struct samples *samples,
                            int64_t held_bytes, struct quench_error *error)
{
    struct allotment allotment;
    TRY(allotment_of(solo->resources, solo->model, &allotment, &solo->notes, error));
    TRY(allotment_check_device(&allotment, error));
    solo_post_notes(solo, false);
    allotment_add_samples(&allotment, solo->model, &solo->request);
    allotment.budget.held_bytes += held_bytes;
    struct setup setup =
        allotment_setup(&allotment, solo->model, samples->starts[samples->count], samples->longest);
    struct fit fit = budget_fit(&allotment.budget, setup, task, NULL);
    fit.demand.hessian_bytes *= fit.fits; /* the advice that goes with them is for runs */
    TRY(budget_check(&allotment.budget, &fit, error));
    char *beside = path_parent(solo->beside);
    if (!beside)
        return FAIL_MEMORY(error);
    const char *scratch = solo->resources->scratch;
    struct engagement engagement = {fit.setup, fit.demand, samples, scratch ? scratch : beside,
                                    .monitor = {step, solo}};
    progress_begin(&solo->progress, fit.demand.seconds, fit.demand.seconds);
    memory_trim();
    enum quench_status status = pipeline_run(&engagement, task, error);
    free(beside);
    return status;
}

void solo_close(struct solo *solo)
{
    notes_free(&solo->notes);
    quench_model_close(solo->model);
}
