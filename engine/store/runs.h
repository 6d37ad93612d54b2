/* Rows of the runs table. */
#ifndef QUENCH_STORE_RUNS_H
#define QUENCH_STORE_RUNS_H

#include "engine/store/database.h"
#include "engine/store/region.h"

/* The strings go into `region`. A run whose process has died reads as interrupted. */
enum quench_status runs_read_one(struct quench_store *store, int64_t id, struct region *region,
                                 struct stored_run *run, struct quench_error *error);
enum quench_status evaluations_read(struct quench_store *store, struct region *region,
                                    struct quench_run *run, struct quench_error *error);

#endif
