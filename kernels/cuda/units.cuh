/* A K-quant super-block's d and dmin, of which its groups' scales and offsets are multiples. */
#ifndef QUENCH_KERNELS_CUDA_UNITS_CUH
#define QUENCH_KERNELS_CUDA_UNITS_CUH

#include "kernels/cuda/fits.cuh"

/* What a group asks of a unit: its value, and the cost of missing that by 1. */
struct unit_target {
    float value, cost;
};

/* `target_of(group)` gives each of `count` targets. Before a sweep, the unit gets headroom. */
template <class Targets>
DEVICE float choose_unit(const grid *on, int count, bool presweep, Targets target_of)
{
    grid_levels multiples = grid_multiples_of(on);
    float largest = 0;
    for (int group = 0; group < count; group++)
        largest = fabsf(target_of(group).value) > fabsf(largest) ? target_of(group).value : largest;
    float absmax = largest / (multiples.low < 0 ? multiples.low : multiples.high);
    if (presweep)
        return stored_unit(on, absmax * UNIT_HEADROOM);
    float best = absmax, least = INFINITY;
    for (int step = 0; step < UNIT_STEPS; step++) {
        float unit = absmax * unit_ratio_at(step), inverse = 1 / unit;
        float loss = 0, gradient = 0, curvature = 0;
        for (int group = 0; group < count; group++) {
            unit_target own = target_of(group);
            float multiple = nearest_multiple(multiples, own.value * inverse, 0);
            float error = own.value - multiple * unit;
            loss += own.cost * error * error;
            gradient += own.cost * error * multiple;
            curvature += own.cost * multiple * multiple;
        }
        float move = curvature > 0 ? gradient / curvature : 0;
        loss -= move * gradient;
        best = loss < least ? unit + move : best;
        least = loss < least ? loss : least;
    }
    return stored_unit(on, best);
}

/* Stores both, given each group's ideal fit, WARP fits apart, and its sum of importances. */
DEVICE void choose_units(float *units, const grid *on, bool presweep, const group_fit *ideals,
                         const float *masses)
{
    grid_levels multiples = grid_multiples_of(on);
    int count = SUPER_BLOCK / (int)on->group;
    float unit = choose_unit(on, count, presweep, [&](int group) {
        return unit_target{ideals[group * WARP].scale, ideals[group * WARP].curvature};
    });
    /*
     * Each offset follows its scale to the nearest multiple, so that the centroid keeps its weight.
     */
    auto offset_target = [&](int group) {
        const group_fit &ideal = ideals[group * WARP];
        float scale = stored_multiple(multiples, ideal.scale, unit, 0);
        return unit_target{fmaxf((scale - ideal.scale) * ideal.centroid - ideal.offset, 0),
                           masses[group]};
    };
    units[0] = unit;
    units[1] = on->symmetric ? 0 : choose_unit(on, count, presweep, offset_target);
}

#endif
