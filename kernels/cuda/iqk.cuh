/* The nearest levels of the IQK grids that tie codes. kernels/cpu/iqk.c makes the same choices. */
#ifndef QUENCH_KERNELS_CUDA_IQK_CUH
#define QUENCH_KERNELS_CUDA_IQK_CUH

#include "kernels/cuda/warps.cuh"

/* A value for each line of a span. */
struct tied_values {
    float at[IQK_LONGEST_SPAN];
};

/* Among a set of codes. */
DEVICE float nearest_among(const float *table, uint32_t codes, float steps)
{
    float below = table[__ffs((int)codes) - 1], chosen = below;
    while (codes &= codes - 1) {
        float above = table[__ffs((int)codes) - 1];
        chosen = steps + steps > below + above ? above : chosen;
        below = above;
    }
    return chosen;
}

DEVICE float miss_cost(float steps, float level, float importance)
{
    return (steps - level) * (steps - level) * importance;
}

DEVICE tied_values nearest_pair(const float *table, const tied_values &steps,
                                const tied_values &importance)
{
    tied_values levels = {{table[4], table[4], 0, 0}}; /* a pair, in case of NaN */
    float least = INFINITY;
    for (int code = 0; code < 8; code++) {
        float second = nearest_among(table, iqk_partners(code), steps.at[1]);
        float cost = miss_cost(steps.at[0], table[code], importance.at[0]) +
                     miss_cost(steps.at[1], second, importance.at[1]);
        if (cost < least) {
            least = cost;
            levels = {{table[code], second, 0, 0}};
        }
    }
    return levels;
}

DEVICE tied_values nearest_even(const float *table, const tied_values &steps,
                                const tied_values &importance)
{
    tied_values levels, others;
    float least = INFINITY;
    int cheapest = 0;
    bool parity = false;
    for (int j = 0; j < IQK_LONGEST_SPAN; j++) {
        float even = nearest_among(table, IQK_EVEN_CODES, steps.at[j]);
        float odd = nearest_among(table, IQK_ODD_CODES, steps.at[j]);
        float gain = miss_cost(steps.at[j], even, importance.at[j]) -
                     miss_cost(steps.at[j], odd, importance.at[j]);
        levels.at[j] = gain > 0 ? odd : even;
        others.at[j] = gain > 0 ? even : odd;
        parity ^= gain > 0;
        cheapest = fabsf(gain) < least ? j : cheapest;
        least = fabsf(gain) < least ? fabsf(gain) : least;
    }
    for (int j = 0; j < IQK_LONGEST_SPAN; j++)
        levels.at[j] = parity && j == cheapest ? others.at[j] : levels.at[j];
    return levels;
}

/* The levels with the least sum of importance * (steps - level)^2, on any IQK grid. */
DEVICE tied_values nearest_tied(const grid &on, const tied_values &steps,
                                const tied_values &importance)
{
    const float *table = iqk_levels(on.bits);
    if (on.kind == GRID_IQK)
        return {{table[iqk_code(&on, steps.at[0])], 0, 0, 0}};
    return on.kind == GRID_IQK_PAIRS ? nearest_pair(table, steps, importance)
                                     : nearest_even(table, steps, importance);
}

/* Each lane holds a line, and the lanes of a span are neighbours. */
DEVICE float tied_level(const grid &on, float steps, float importance)
{
    int span = grid_tied_span(&on), place = lane_index() % span;
    tied_values all, weights;
    for (int j = 0; j < IQK_LONGEST_SPAN; j++) {
        all.at[j] = __shfl_sync(ALL_LANES, steps, lane_index() - place + j % span);
        weights.at[j] = __shfl_sync(ALL_LANES, importance, lane_index() - place + j % span);
    }
    all = nearest_tied(on, all, weights);
    float level = 0;
    for (int j = 0; j < IQK_LONGEST_SPAN; j++)
        level = j == place ? all.at[j] : level;
    return level;
}

#endif
