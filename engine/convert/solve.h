/*
 * Reads a module's weights tile by tile, chooses its codes, and writes them into the output. Peers
 * take turns at the tiles, and hand their codes to the first of them, and to those that hold the
 * weights.
 */
#ifndef QUENCH_CONVERT_SOLVE_H
#define QUENCH_CONVERT_SOLVE_H

#include "engine/convert/conversion.h"
#include "engine/pipeline/stages.h"
#include "engine/quant/importance.h"

/* The pending modules of up to MOST_BATCHED stages, each of which has its `stats`. */
void solve_stages(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                  const struct stage_pass *stages, const struct stage_stats *stats, int count);
/* A pending module, without a Hessian. `importance` is optional. */
void solve_module(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                  int module, const struct importance *importance);

#endif
