/* What the runs of one ladder share. The database keeps a ladder under its folder's name. */
#ifndef QUENCH_RUN_LADDER_H
#define QUENCH_RUN_LADDER_H

#include "engine/plan/plan.h"

/* Records the request, and the runs that its rungs have got. */
enum quench_status ladder_remember(struct quench_store *store, const char *folder,
                                   const struct quench_ladder_request *request,
                                   struct quench_error *error);
/* As samples_load, but a rung takes the tokens of the one before it. */
enum quench_status ladder_load_samples(struct quench_store *store, const struct quench_run *run,
                                       const struct quench_plan *plan,
                                       const struct quench_observer *observer,
                                       struct samples *samples, struct notes *notes,
                                       struct quench_error *error);
/* If the finished run is a rung, makes its mmproj file the one that all rungs share. */
enum quench_status ladder_share_mmproj(struct quench_store *store, const struct quench_run *run,
                                       struct quench_error *error);

#endif
