/*
 * The codebook grids: llama.cpp's IQ1, IQ2 and IQ3 types. Each VECTOR neighbouring weights take
 * their digits from one entry of a table, or from two of half that length. These are the tables,
 * and the rules of the search that all devices share.
 */
#ifndef QUENCH_KERNELS_CODEBOOK_H
#define QUENCH_KERNELS_CODEBOOK_H

#include <math.h>

#include "kernels/codebook_entries.h"
#include "kernels/solver_rules.h"

enum { MOST_ENTRIES = 2048, LONGEST_CODEBOOK_GROUP = 32 };

struct codebook {
    /* Each is `length` digits below `radix`, in equal shares of its bits, the first lowest. */
    const uint16_t *entries;
    int count, length, radix;
    bool even;     /* a vector must have an even number of negative levels */
    float typical; /* a well-fitted group's size in steps: see estimated_scale */
};

static inline struct codebook codebook_of(enum grid_kind kind)
{
    switch (kind) {
    case GRID_BOOK_IQ1:
        return (struct codebook){iq1_s_entries(), 2048, 8, 3, false, 0.76F};
    case GRID_BOOK_IQ2_XXS:
        return (struct codebook){iq2_xxs_entries(), 256, 8, 3, true, 2.87F};
    case GRID_BOOK_IQ2_XS:
        return (struct codebook){iq2_xs_entries(), 512, 8, 3, true, 2.73F};
    case GRID_BOOK_IQ2_S:
        return (struct codebook){iq2_s_entries(), 1024, 8, 3, false, 2.75F};
    case GRID_BOOK_IQ3_XXS:
        return (struct codebook){iq3_xxs_entries(), 256, 4, 8, true, 6.67F};
    default:
        return (struct codebook){iq3_s_entries(), 512, 4, 8, false, 6.3F};
    }
}

static inline int codebook_digit(const struct codebook *book, int entry, int element)
{
    int bits = book->length == VECTOR ? 2 : 4;
    return entry >> bits * element & ((1 << bits) - 1);
}

/* The weights that are rounded at once. Errors are fed forward from each such span to the next. */
static inline int codebook_span(const struct codebook *book)
{
    return book->even ? VECTOR : book->length;
}

/* IQ1_S has one shift for a group, and IQ1_M one for each vector. */
static inline bool grid_shifts_groups(const struct grid *grid)
{
    return grid->kind == GRID_BOOK_IQ1 && grid->group == 32;
}

/* ---- Scales. The constants were tuned on matrices of Granite and SmolLM2. ---- */

/* A line's weight in the estimate, from its importance and the group's mean one. */
static inline float estimate_weight(float importance, float mean)
{
    return sqrtf(importance / mean);
}

/* From the targets' weighted mean square and their largest square, with weights cut off at 1. */
static inline float estimated_scale(const struct codebook *book, float mean, float largest)
{
    return sqrtf(0.55F * mean + 0.1F * largest) / book->typical;
}

/* For a super-block whose largest estimate is this. It leaves room to try larger scales. */
static inline float codebook_unit(const struct grid *grid, float largest)
{
    return rounded_to(ELEMENT_F16, 1.2F * largest / (float)((2 << grid->multiple_bits) - 1));
}

/*
 * Two rules for rounding without a factor, where no later column makes up for an error. Both guard
 * the attention sinks, which grow from large weights on inputs that few tokens have.
 */

/* To the power of 3/4, so that a column that the text hardly used is not given up. */
static inline float tempered_importance(float importance)
{
    return sqrtf(importance) * sqrtf(sqrtf(importance));
}

/*
 * Least squares shrinks the weights W, so the unit is raised until W'Q = W'W, by 1/8 at most. The
 * coarsest types go only half way, since the gain raises their noise too.
 */
static inline float raised_unit(const struct grid *grid, float unit, float ww, float wq)
{
    if (!(wq > 0 && wq < ww))
        return unit;
    bool coarse = grid->kind == GRID_BOOK_IQ1 || grid->kind == GRID_BOOK_IQ2_XXS;
    float gain = coarse ? sqrtf(ww / wq) : ww / wq;
    return rounded_to(ELEMENT_F16, unit * (gain < 1.125F ? gain : 1.125F));
}

static inline int codebook_trials(const struct grid *grid)
{
    return grid->kind == GRID_BOOK_IQ1 ? 3 : 5;
}

/* The trials are the odd multiples of the unit that lie nearest the estimate. */
static inline float trial_scale(const struct grid *grid, float estimate, float unit, int trial)
{
    float count = (float)codebook_trials(grid), most = (float)(1 << grid->multiple_bits) - count;
    return (2 * (round_within((estimate / unit - count) / 2, 0, most) + (float)trial) + 1) * unit;
}

#endif
