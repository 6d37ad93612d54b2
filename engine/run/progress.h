/* Turns the pipeline's steps into events: a phase, a fraction, and the time that is left. */
#ifndef QUENCH_RUN_PROGRESS_H
#define QUENCH_RUN_PROGRESS_H

#include "engine/pipeline/pipeline.h"
#include "engine/run/job.h"

struct progress {
    struct quench_job *job;
    struct quench_event latest;
    double posted_at;

    /* In predicted seconds: the whole work, and the part of it left when this job began. */
    double whole, left;
    double began_at;
};

struct progress progress_open(struct quench_job *job);
/* Starts the clock. */
void progress_begin(struct progress *progress, double whole, double left);
/* Each of these posts an event, unless the last one was only a moment ago. */
void progress_move(struct progress *progress, const struct task_position *position);
void progress_tell(struct progress *progress, const char *what, int64_t done, int64_t total);
/* Posts the latest figures now, as an event of this kind. `text` is optional. */
void progress_post(struct progress *progress, enum quench_event_kind kind, const char *text);

#endif
