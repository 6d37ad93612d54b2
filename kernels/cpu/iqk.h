/* Rounding to the IQK grids, for each row of a strip. Lines are in the order of tied_line. */
#ifndef QUENCH_KERNELS_CPU_IQK_H
#define QUENCH_KERNELS_CPU_IQK_H

#include "kernels/cpu/sweep.h"
#include "kernels/iqk.h"

/* For whole spans: the levels with the least sum of importance * (steps - level)^2. */
void VARIANT(iqk_nearest)(const struct grid *grid, const float *steps, const float *importance,
                          int64_t lines, float *levels);
/* The same for up to a group's targets, at the scales and zeros of `fits`. */
void VARIANT(iqk_round)(const struct grid *grid, const struct fits *fits, const float *targets,
                        const float *importance, int64_t lines, float *levels);

/* Without a factor: writes the codes of a group whose fits are stored, and leaves W - Q. */
void VARIANT(iqk_store_group)(const struct quantize_op *op, int64_t group, const float *weights,
                              const float *importance);
/* One pass of the sweep over a group. A trial leaves nothing but the fits' loss. */
void VARIANT(iqk_sweep_group)(const struct strip_state *state, struct lines group,
                              struct fits *fits, bool trial);

#endif
