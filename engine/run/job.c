#include "engine/run/job.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "engine/base/memory.h"
#include "engine/plan/resources.h"
#include "engine/store/region.h"

struct quench_job {
    job_function *function;
    struct job_args args;
    struct region copies; /* that `args` points to */
    pthread_t thread;
    atomic_bool stopping;
    int wake; /* readable while events wait */

    pthread_mutex_t mutex;
    struct quench_event *events;
    int64_t taken, count, capacity;
    bool finished, end_reported;

    enum quench_status status;
    struct quench_error error;
    struct quench_evaluations results;
};

bool job_is_stopping(const struct quench_job *job)
{
    return atomic_load(&job->stopping);
}

void job_post(struct quench_job *job, const struct quench_event *event)
{
    pthread_mutex_lock(&job->mutex);
    if (job->count > job->taken && event->kind != QUENCH_EVENT_WARNING &&
        job->events[job->count - 1].kind == QUENCH_EVENT_PROGRESS)
        job->count--;
    /* Without memory an event is lost; the database still has what it told of. */
    if (RESERVE(job->events, job->capacity, job->count + 1))
        job->events[job->count++] = *event;
    eventfd_write(job->wake, 1);
    pthread_mutex_unlock(&job->mutex);
}

struct quench_evaluation *job_new_evaluations(struct quench_job *job, int count)
{
    job->results = (struct quench_evaluations){count, NEW(struct quench_evaluation, count)};
    return job->results.items;
}

static void *run_thread(void *context)
{
    struct quench_job *job = context;
    job->status = job->function(job, &job->args, &job->error);
    memory_trim();
    pthread_mutex_lock(&job->mutex);
    job->finished = true;
    eventfd_write(job->wake, 1);
    pthread_mutex_unlock(&job->mutex);
    return NULL;
}

/* The thread and those that it starts leave all signals but their own faults to the front end. */
static int start_thread(struct quench_job *job)
{
    sigset_t blocked, before;
    sigfillset(&blocked);
    const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int cause = pthread_create(&job->thread, NULL, run_thread, job);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return cause;
}

static void job_free(struct quench_job *job)
{
    region_free(&job->copies);
    resources_free(&job->args.resources);
    quench_recipe_free(job->args.recipe);
    if (job->wake >= 0)
        close(job->wake);
    pthread_mutex_destroy(&job->mutex);
    free(job->events);
    free(job);
}

/* False if memory runs out. */
static bool copy_strings(struct quench_job *job)
{
    struct quench_eval_request *eval = &job->args.eval;
    const char **strings[] = {&job->args.database, &job->args.model,   &eval->reference,
                              &eval->text,         &eval->text_column, &eval->chat_format,
                              &eval->encoding,     &eval->adapter,     &eval->reference_adapter};
    for (int i = 0; i < COUNT_OF(strings); i++)
        *strings[i] = *strings[i] ? region_text(&job->copies, *strings[i]) : NULL;
    struct quench_eval_output *outputs =
        REGION_NEW(&job->copies, struct quench_eval_output, eval->output_count);
    for (int i = 0; outputs && i < eval->output_count; i++)
        outputs[i] = (struct quench_eval_output){region_text(&job->copies, eval->outputs[i].path),
                                                 eval->outputs[i].run};
    eval->outputs = outputs;
    return !job->copies.failed;
}

enum quench_status job_start(job_function *function, const struct quench_store *store,
                             const struct quench_recipe *recipe,
                             const struct quench_resources *resources, struct job_args args,
                             struct quench_job **result, struct quench_error *error)
{
    struct quench_job *job = NEW(struct quench_job, 1);
    if (!job)
        return FAIL_MEMORY(error);
    *job = (struct quench_job){function, args, .wake = -1, .mutex = PTHREAD_MUTEX_INITIALIZER};
    job->args.database = store ? quench_store_path(store) : NULL;
    job->args.recipe = recipe ? quench_recipe_copy(recipe) : NULL;
    if (!resources_copy(&job->args.resources, resources) || !copy_strings(job) ||
        (recipe && !job->args.recipe)) {
        job_free(job);
        return FAIL_MEMORY(error);
    }
    job->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int cause = job->wake < 0 ? errno : start_thread(job);
    if (cause) {
        job_free(job);
        return FAIL(error, QUENCH_FAILED, "cannot start the engine thread: %s", strerror(cause));
    }
    *result = job;
    return QUENCH_OK;
}

int quench_job_descriptor(const struct quench_job *job)
{
    return job->wake;
}

bool quench_job_next_event(struct quench_job *job, struct quench_event *event)
{
    pthread_mutex_lock(&job->mutex);
    bool found = job->taken < job->count;
    if (found) {
        *event = job->events[job->taken++];
    } else if (job->finished && !job->end_reported) {
        *event = (struct quench_event){.kind = QUENCH_EVENT_FINISHED, .fraction = 1};
        found = job->end_reported = true;
    }
    if (job->taken == job->count && job->finished == job->end_reported) {
        eventfd_t ignored;
        eventfd_read(job->wake, &ignored);
        job->taken = job->count = 0;
    }
    pthread_mutex_unlock(&job->mutex);
    return found;
}

void quench_job_stop(struct quench_job *job)
{
    atomic_store(&job->stopping, true);
}

enum quench_status quench_job_finish(struct quench_job *job, struct quench_evaluations *results,
                                     struct quench_error *error)
{
    pthread_join(job->thread, NULL);
    enum quench_status status = job->status;
    if (status != QUENCH_OK)
        *error = job->error;
    if (results)
        *results = job->results;
    else
        free(job->results.items);
    job_free(job);
    return status;
}
