#include "engine/probe/grids.h"

#include <math.h>

#include "engine/base/numbers.h"

/* A squared step follows the group's largest weight, which grows about so with the group. */
static const double GROUP_EXPONENT = 0.2;

#define INTEGERS(bits_, group_, symmetric_)                                                        \
    {                                                                                              \
        .kind = GRID_INTEGER, .bits = (bits_), .group = (group_), .symmetric = (symmetric_),       \
        .scale_type = ELEMENT_BF16, .signed_scales = (symmetric_)                                  \
    }
#define EVERY_GROUP(bits, symmetric)                                                               \
    INTEGERS(bits, 32, symmetric), INTEGERS(bits, 64, symmetric), INTEGERS(bits, 128, symmetric),  \
        INTEGERS(bits, 0, symmetric)

/* Stored probes are in this order: raise PROBE_VERSION with any change. */
const struct grid probe_grids[] = {
    EVERY_GROUP(4, true),
    EVERY_GROUP(4, false),
    EVERY_GROUP(3, true),
    EVERY_GROUP(3, false),
    EVERY_GROUP(2, true),
    EVERY_GROUP(2, false),
    INTEGERS(8, 64, true),
    INTEGERS(8, 0, true),
    GRID_Q2_K,
    GRID_Q3_K,
    GRID_Q4_K,
    GRID_Q5_K,
    GRID_Q6_K,
    GRID_Q4_0,
    GRID_Q4_1,
    GRID_Q5_0,
    GRID_Q5_1,
    GRID_Q8_0,
    GRID_IQ4_NL,
    GRID_IQ4_XS,
    GRID_FP8_CHANNEL(ELEMENT_BF16),
    GRID_NVFP4,
    GRID_QQQ_CHANNEL,
    GRID_MLC(4, 32, ELEMENT_F16),
    GRID_MLC(3, 40, ELEMENT_F16),
    GRID_HQQ(1, 64, ELEMENT_F16),
    GRID_MXFP4,
    GRID_Q1_0,
    GRID_Q2_0,
    GRID_IQ2_XS,
    GRID_IQ3_XXS,
};
_Static_assert(COUNT_OF(probe_grids) == PROBE_GRID_COUNT, "the count is part of a probe's layout");

/* These are slow to try, and their errors keep much the same ratios on any weights. */
static const struct {
    struct grid grid, like;
    double factor;
} RELATIVES[] = {
    {GRID_IQ1_S, GRID_IQ2_XS, 2.6},    {GRID_IQ1_M, GRID_IQ2_XS, 2.15},
    {GRID_IQ2_XXS, GRID_IQ2_XS, 1.3},  {GRID_IQ2_S, GRID_IQ2_XS, 0.72},
    {GRID_IQ3_S, GRID_IQ3_XXS, 0.56},  {GRID_IQ2_KS, GRID_Q2_K, 1.37},
    {GRID_IQ2_K, GRID_Q2_K, 1.1},      {GRID_IQ2_KL, GRID_Q3_K, 2.36},
    {GRID_IQ3_KS, GRID_Q3_K, 1.06},    {GRID_IQ3_K, GRID_Q3_K, 0.79},
    {GRID_IQ4_KSS, GRID_IQ4_XS, 1.38}, {GRID_IQ4_KS, GRID_IQ4_XS, 0.93},
    {GRID_IQ4_K, GRID_IQ4_XS, 0.68},   {GRID_IQ5_KS, GRID_Q5_K, 1.06},
    {GRID_IQ5_K, GRID_Q5_K, 0.79},     {GRID_IQ6_K, GRID_Q6_K, 0.7},
};

static double group_ratio(const struct grid *a, const struct grid *b)
{
    return a->group > 0 && b->group > 0 ? (double)a->group / (double)b->group : 1;
}

/* The differences that no formula corrects for count most. */
static double distance(const struct grid *a, const struct grid *b)
{
    return 256 * (a->kind != b->kind) +
           128 * (a->multiple_bits != b->multiple_bits ||
                  (a->scaling == SCALING_POWER) != (b->scaling == SCALING_POWER)) +
           64 * (a->default_fit != b->default_fit) + 32 * (a->bits != b->bits) +
           16 * (a->symmetric != b->symmetric) + 8 * ((a->group > 0) != (b->group > 0)) +
           fabs(log2(group_ratio(a, b))) + fabs((double)(a->bits - b->bits));
}

struct grid_estimate probe_grid_nearest(const struct grid *grid)
{
    for (int i = 0; i < COUNT_OF(RELATIVES); i++)
        if (distance(grid, &RELATIVES[i].grid) == 0)
            return (struct grid_estimate){probe_grid_nearest(&RELATIVES[i].like).probe_grid,
                                          RELATIVES[i].factor};
    if (grid->kind == GRID_E4M3 && grid->group) /* its exponents leave little for groups to gain */
        return probe_grid_nearest(&(struct grid)GRID_FP8_CHANNEL(ELEMENT_BF16));
    int nearest = 0;
    for (int i = 1; i < PROBE_GRID_COUNT; i++)
        if (distance(grid, &probe_grids[i]) < distance(grid, &probe_grids[nearest]))
            nearest = i;
    const struct grid *known = &probe_grids[nearest];
    double step = (exp2(known->bits) - 1) / (exp2(grid->bits) - 1);
    return (struct grid_estimate){nearest,
                                  step * step * pow(group_ratio(grid, known), GROUP_EXPONENT)};
}
