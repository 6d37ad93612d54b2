/* Telling when a model is evaluated on the text that it was calibrated on. */
#ifndef QUENCH_RUN_OVERLAP_H
#define QUENCH_RUN_OVERLAP_H

#include "engine/text/samples.h"

/* Keeps a sketch of a run's samples in the database. */
enum quench_status overlap_remember(struct quench_store *store, const struct samples *samples,
                                    struct quench_error *error);
/* Adds a warning if much of the samples calibrated the run. */
enum quench_status overlap_check(struct quench_store *store, const struct quench_run *run,
                                 const struct samples *samples, struct notes *notes,
                                 struct quench_error *error);

#endif
