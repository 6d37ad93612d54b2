/* The last step of a conversion: the output's recipe, model card and manifest. */
#ifndef QUENCH_RUN_SEAL_H
#define QUENCH_RUN_SEAL_H

#include "engine/run/run_context.h"

/* Has a GGUF file reserve space for them. Call it before the output is laid out. */
enum quench_status seal_reserve(struct quench_plan *plan, struct quench_error *error);
/* Call it once all data is written and all results are committed. May be repeated. */
enum quench_status seal_output(struct run_context *ctx, const struct quench_observer *observer,
                               struct quench_error *error);

#endif
