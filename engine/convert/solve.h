/*
 * Reads a module's weights tile by tile, chooses its codes, and writes them into the output.
 * Partners take turns at the tiles, and hand their codes to the first of them.
 */
#ifndef QUENCH_CONVERT_SOLVE_H
#define QUENCH_CONVERT_SOLVE_H

#include "engine/convert/conversion.h"
#include "engine/quant/importance.h"

/* A stage's modules share one input, and so its statistics. */
struct measured_stage {
    const struct stage *stage;
    struct stage_stats stage_stats;
};

/* The pending modules of up to MOST_BATCHED stages. */
void solve_stages(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                  const struct measured_stage *stages, int count);
void solve_by_importance(struct pipeline *pipeline, struct arenas arenas,
                         struct conversion *conversion, int module,
                         const struct importance *importance);
void solve_without_data(struct pipeline *pipeline, struct arenas arenas,
                        struct conversion *conversion, int module);

#endif
