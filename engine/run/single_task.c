#include "engine/run/single_task.h"

#include "engine/base/memory.h"
#include "engine/plan/choice.h"

static bool observe(void *context, const char *what, int64_t done, int64_t total)
{
    struct progress *progress = context;
    progress_tell(progress, what, done, total);
    return !job_is_stopping(progress->job);
}

struct quench_observer single_task_observer(struct single_task *single)
{
    return (struct quench_observer){observe, &single->progress};
}

static enum quench_status step(void *context, const struct task_position *position,
                               struct quench_error *error)
{
    struct single_task *single = context;
    progress_move(&single->progress, position);
    if (job_is_stopping(single->progress.job))
        return FAIL(error, QUENCH_STOPPED, "%s", single->stopped);
    return QUENCH_OK;
}

void single_task_post_notes(struct single_task *single, bool all)
{
    for (; single->notes_posted < single->notes.count; single->notes_posted++) {
        const struct quench_note *note = &single->notes.items[single->notes_posted];
        if (all || note->severity != QUENCH_NOTE)
            progress_post(&single->progress, QUENCH_EVENT_WARNING, note->text);
    }
}

enum quench_status single_task_run(struct single_task *single, struct pipeline_task task,
                                   const struct samples *samples, int64_t held_bytes,
                                   struct quench_error *error)
{
    struct allotment allotment;
    TRY(allotment_of(single->resources, single->model, &allotment, error));
    allotment_add_samples(&allotment, single->model, &single->request);
    allotment.budget.held_bytes += held_bytes;
    if (!allotment.named.automatic)
        allotment.named.count = 1;
    devices_try(&allotment.named);
    struct allotted_work work = {task, .setup = {.model = single->model,
                                                 .tokens = samples->starts[samples->count],
                                                 .longest = samples->longest}};
    struct memory_plan fit = choose_devices(&allotment, &work, NULL, &single->notes).fit;
    TRY(allotment_check_device(&allotment, error));
    single_task_post_notes(single, false);
    fit.demand.hessian_bytes *= fit.fits; /* the advice that goes with them is for runs */
    TRY(allotment_check_fit(&allotment, &fit, error));
    devices_let_others_go(&allotment.devices);
    char *beside = path_parent(single->beside);
    if (!beside)
        return FAIL_MEMORY(error);
    const char *scratch = single->resources->scratch;
    struct pipeline_args args = {fit.setup, fit.demand, samples, scratch ? scratch : beside,
                                 .monitor = {step, single}};
    progress_begin(&single->progress, fit.demand.seconds, fit.demand.seconds);
    memory_trim();
    enum quench_status status = pipeline_run(&args, task, error);
    free(beside);
    return status;
}

void single_task_close(struct single_task *single)
{
    notes_free(&single->notes);
    quench_model_close(single->model);
}
