/* The grids on which a probe measures errors. Any other is reckoned from the nearest of them. */
#ifndef QUENCH_PROBE_GRIDS_H
#define QUENCH_PROBE_GRIDS_H

#include "kernels/grid.h"

enum { YARDSTICK_COUNT = 44 };
/* Symmetric, 4 bits, groups of 32: errors are given as multiples of this one's. */
enum { REFERENCE_YARDSTICK = 0 };

const struct grid *yardstick_at(int index);

/* A grid's squared error is `factor` times that of a yardstick. */
struct reckoning {
    int yardstick;
    double factor;
};

struct reckoning yardstick_nearest(const struct grid *grid);

#endif
