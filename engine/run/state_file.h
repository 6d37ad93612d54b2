/*
 * The file that keeps a run's latest snapshot. It only saves time: without it, or if it is
 * damaged, the activations are computed again through the finished layers.
 */
#ifndef QUENCH_RUN_STATE_FILE_H
#define QUENCH_RUN_STATE_FILE_H

#include "engine/run/run_context.h"

/*
 * The resume point of an undamaged snapshot that lies before all pending work; else the beginning.
 */
struct resume_point state_file_resume_point(const struct run_context *ctx);

/* The recorder's snapshot callbacks; `context` is the run's. */
bool state_file_is_due(void *context, const struct snapshot *snapshot);
void state_file_save(void *context, const struct snapshot *snapshot);
/* `folder` is the partial output's. */
void state_file_restore(const char *folder, const struct snapshot *snapshot);

#endif
