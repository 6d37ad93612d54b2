/*
 * HQQ's part in solve.c: its solver, and its ways to group weights. On a grid with free zeros a
 * row of a tile is one group, wherever its weights lie in the module.
 */
#ifndef QUENCH_CONVERT_HALF_QUADRATIC_H
#define QUENCH_CONVERT_HALF_QUADRATIC_H

#include "engine/formats/container.h"
#include "engine/quant/rounder.h"

struct half_quadratic {
    const struct scheme *scheme; /* NULL if it is not in use */
    struct buffer norms;
    struct row_norms *host_norms;
    float *parameters,
        *gathered; /* on the host: scales, then zeros; strided groups, one to a row */
};

/* How many of a module's groups go into a tile. */
int64_t half_quadratic_tile_groups(const struct scheme *scheme, int64_t width,
                                   int64_t most_weights);
/* For the rounder's tiles. */
struct half_quadratic half_quadratic_open(struct arenas *arenas, const struct scheme *scheme,
                                          const struct rounder *rounder);
/* With strided groups: fills the tile with those from `first` on. */
void half_quadratic_gather(const struct half_quadratic *self, struct worker *worker,
                           const struct weight_source *source, int module, int64_t first,
                           struct matrix tile);
/* Leaves codes and their parameters in the rounder's buffers, and adds to the loss. */
void half_quadratic_round(const struct half_quadratic *self, const struct rounder *rounder,
                          struct matrix tile, bool solves, struct loss *loss);

#endif
