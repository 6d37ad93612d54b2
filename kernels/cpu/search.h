/*
 * The scale search, like llama.cpp's make_qkx2_quants: in each lane it tries a range of scales and
 * zeros, refits each by least squares, and keeps the least sum of importance * (target - weight)^2.
 */
#ifndef QUENCH_KERNELS_CPU_SEARCH_H
#define QUENCH_KERNELS_CPU_SEARCH_H

#include "kernels/cpu/fits.h"

struct search {
    struct fit_context context;
    float low[STRIP], high[STRIP]; /* of the targets */
    const float *targets;          /* [lines, STRIP] */
    const float *importance;       /* [lines] */
    int64_t lines;
    float mass; /* the sum of the importances */
    float skew; /* 0 if they are equal, near 1 if one outweighs the rest */
};

/* Every `count`th of a scan's `steps` candidates, from number `first`. */
struct scan {
    int steps, first, count;
};

/* Leaves the context as it is. */
void VARIANT(search_begin)(struct search *search, const float *targets, const float *importance,
                           int64_t lines);
/* The targets' min-max fit, storable. Its loss is not measured, and is left infinite. */
void VARIANT(search_minmax)(const struct search *search, struct fits *fits);
/* The scan's best, not yet storable. Only SCALING_E4M3 needs the context's units for this. */
void VARIANT(search_scan)(const struct search *search, struct scan scan, struct fits *ideal);
/* Tries the storable fits around `ideal`, and keeps any that beats `best`. */
void VARIANT(search_round)(const struct search *search, const struct fits *ideal,
                           struct fits *best);
/* Sets the loss of `fits`, and `refitted` to the least-squares fit of the levels that it picks. */
void VARIANT(search_measure)(const struct search *search, struct fits *restrict fits,
                             struct fits *restrict refitted);

/* The groups of a super-block, each begun. */
struct super_block {
    struct search groups[MOST_SUPER_GROUPS];
    int64_t first_group, count;
};

/* Stores units with headroom, since a sweep moves the targets before it fits each group. */
void VARIANT(choose_presweep_units)(struct super_block *block, const struct quantize_op *op);
/* Stores the units, scales and zeros that suit these very targets. */
void VARIANT(search_super_block)(struct super_block *block, const struct quantize_op *op);

#endif
