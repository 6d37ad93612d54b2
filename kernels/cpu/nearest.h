/* The nearest point of a codebook grid, for each row of a strip. */
#ifndef QUENCH_KERNELS_CPU_NEAREST_H
#define QUENCH_KERNELS_CPU_NEAREST_H

#include "kernels/codebook.h"
#include "kernels/cpu/fits.h"

/* A half is the first or last digits of an entry. Its number reads them in the radix. */
enum { MOST_HALVES = 81 };

struct scanner {
    enum grid_kind kind;
    struct codebook book;
    float sizes[8];            /* by digit: the level, without sign or shift */
    int32_t bits[MOST_HALVES]; /* by number: the half as an entry holds it */
    /* The entries by their high half: the low halves' numbers, in runs of even length. */
    uint8_t lows[MOST_ENTRIES + MOST_HALVES];
    int run_ends[MOST_HALVES], half_count;
};

void VARIANT(scanner_open)(struct scanner *scanner, enum grid_kind kind);

/*
 * For codebook_span lines: the levels with the least sum of importance * (steps - level)^2.
 * `shifts` is a line of IQ1's shifts, or NULL if each vector may choose.
 */
void VARIANT(nearest_levels)(const struct scanner *scanner, const float *steps,
                             const float *importance, const float *shifts, float *levels);

#endif
