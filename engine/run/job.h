/* The engine thread, and the queue of events that leads from it to a front end. */
#ifndef QUENCH_RUN_JOB_H
#define QUENCH_RUN_JOB_H

#include "engine/base/notes.h"

struct job_work {
    enum quench_status (*run)(struct quench_job *job, void *order, struct quench_error *error);
    void (*free_order)(void *order);
    void *order;
};

/* Takes over the work's arguments, even on failure. */
enum quench_status job_start(struct job_work work, struct quench_job **result,
                             struct quench_error *error);

/* These are for the engine thread. */
bool job_is_stopping(const struct quench_job *job);
/* A progress event replaces one that still waits at the end of the queue. */
void job_post(struct quench_job *job, const struct quench_event *event);
void job_set_evaluation(struct quench_job *job, const struct quench_evaluation *evaluation);

#endif
