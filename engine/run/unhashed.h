/* Finished runs of quench 0.1.0, which recorded no hash of their source or their output. */
#ifndef QUENCH_RUN_UNHASHED_H
#define QUENCH_RUN_UNHASHED_H

#include "engine/run/provenance.h"

/* By the checksums of the run's modules. */
enum quench_status unhashed_check_output(struct quench_store *store, const struct quench_run *run,
                                         bool *same, struct quench_error *error);
/* The same only if the output's values agree with the model's, and its sizes and times are too. */
enum quench_status unhashed_check_source(const struct quench_run *run,
                                         const struct quench_model *model,
                                         const struct quench_observer *observer,
                                         enum source_verdict *verdict, struct quench_error *error);

#endif
