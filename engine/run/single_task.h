/* A task that one worker does in one go, and that a stop ends for good: an evaluation, a probe. */
#ifndef QUENCH_RUN_SINGLE_TASK_H
#define QUENCH_RUN_SINGLE_TASK_H

#include "engine/run/progress.h"

/* The job fills this in as it goes, and single_task_close frees what it has loaded. */
struct single_task {
    struct progress progress;
    const struct quench_resources *resources;
    const char *beside;  /* the file next to which scratch lies by default */
    const char *stopped; /* the message of a stop */
    struct quench_model *model;
    struct sample_request request;
    struct notes notes;
    int64_t notes_posted;
};

/* For slow work before the task. It reports progress, and heeds a stop. */
struct quench_observer single_task_observer(struct single_task *single);
/* Posts the notes that are new; of those below a warning, none unless `all`. */
void single_task_post_notes(struct single_task *single, bool all);
/* Fits the task into the resources, less the `held_bytes` that the job holds, and does it. */
enum quench_status single_task_run(struct single_task *single, struct pipeline_task task,
                                   const struct samples *samples, int64_t held_bytes,
                                   struct quench_error *error);
void single_task_close(struct single_task *single);

#endif
