/* The grids on which a probe measures errors. Any other's is estimated from the nearest of them. */
#ifndef QUENCH_PROBE_GRIDS_H
#define QUENCH_PROBE_GRIDS_H

#include "kernels/grid.h"

enum { PROBE_GRID_COUNT = 49 };
/* Symmetric, 4 bits, groups of 32: errors are given as multiples of this one's. */
enum { REFERENCE_GRID = 0 };

extern const struct grid probe_grids[];

/* A grid's squared error is `factor` times that of a probe grid. */
struct grid_estimate {
    int probe_grid;
    double factor;
};

struct grid_estimate probe_grid_nearest(const struct grid *grid);

#endif
