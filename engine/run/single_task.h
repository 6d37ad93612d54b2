/* A task that one worker does in one go, and that a stop ends for good: an evaluation, a probe. */
#ifndef QUENCH_RUN_SINGLE_TASK_H
#define QUENCH_RUN_SINGLE_TASK_H

#include "engine/run/progress.h"

/* The job fills this in as it goes, and solo_close frees what it has loaded. */
struct solo {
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
struct quench_observer solo_observer(struct solo *solo);
/* Posts the notes that are new; of those below a warning, none unless `all`. */
void solo_post_notes(struct solo *solo, bool all);
/* Fits the task into the resources, less the `held_bytes` that the job holds, and does it. */
enum quench_status solo_run(struct solo *solo, struct task task, const struct samples *samples,
                            int64_t held_bytes, struct quench_error *error);
void solo_close(struct solo *solo);

#endif
