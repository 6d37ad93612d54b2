/* What a run's results say that its user should know. */
#ifndef QUENCH_RUN_ADVICE_H
#define QUENCH_RUN_ADVICE_H

#include "engine/run/run_context.h"

/* Adds warnings. They come from the database, so reused and resumed work counts too. */
enum quench_status advice_give(struct run_context *ctx, struct quench_error *error);

#endif
