/* The engine thread, and the queue of events that leads from it to a front end. */
#ifndef QUENCH_RUN_JOB_H
#define QUENCH_RUN_JOB_H

#include "engine/base/notes.h"

/* What a job is given. Each kind of job reads some of it. */
struct job_args {
    const char *database;
    struct quench_resources resources;
    int64_t run;
    const char *model;
    struct quench_recipe *recipe;
    struct quench_eval_request eval;
};

typedef enum quench_status job_function(struct quench_job *job, const struct job_args *args,
                                        struct quench_error *error);

/* The job keeps copies of `args`, and of the three that may be NULL. */
enum quench_status job_start(job_function *function, const struct quench_store *store,
                             const struct quench_recipe *recipe,
                             const struct quench_resources *resources, struct job_args args,
                             struct quench_job **result, struct quench_error *error);

/* These are for the engine thread. */
bool job_is_stopping(const struct quench_job *job);
/* A progress event replaces one that still waits at the end of the queue. */
void job_post(struct quench_job *job, const struct quench_event *event);
/* Room for what quench_job_finish gives; NULL when memory runs out. */
struct quench_evaluation *job_new_evaluations(struct quench_job *job, int count);

#endif
