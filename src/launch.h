/* Carrying recorded runs out, here or in the background. */
#ifndef QUENCH_SRC_LAUNCH_H
#define QUENCH_SRC_LAUNCH_H

#include "src/command.h"

/*
 * Runs them in turn, each with what is left of its ladder, if it is a rung. `resources` may be
 * NULL, to keep each run's own. The caller frees *card, the report on a ladder's.
 */
enum quench_status launch_queue(struct call *call, const int64_t *runs, int count,
                                const struct quench_resources *resources, json_t **card);
/* The same, and reports them. */
enum quench_status launch_here(struct call *call, const int64_t *runs, int count,
                               const struct quench_resources *resources);
/* The same in a process of its own session. Returns once that has started, and prints the ids. */
enum quench_status launch_detached(struct call *call, const int64_t *runs, int count,
                                   const struct quench_resources *resources);

/* Prints the ids of runs that stay queued. */
enum quench_status launch_later(struct call *call, const int64_t *runs, int count);

/* Refuses --detach where this process is one of several ranks. */
enum quench_status launch_check_detach(struct call *call);
/* All that a rank other than 0 does. Rank 0 reports whatever fails in a run. */
enum quench_status launch_follower(struct call *call);

#endif
