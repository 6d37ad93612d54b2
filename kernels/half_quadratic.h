/*
 * HQQ's half-quadratic solver (Badri and Shaji, 2023), as all devices share it. HQQ moves only the
 * zero, from the min-max fit. A group's L0.7 error has many local minima, so this one moves the
 * scale too, descends from several starts, and keeps the best point that any of them visits.
 */
#ifndef QUENCH_KERNELS_HALF_QUADRATIC_H
#define QUENCH_KERNELS_HALF_QUADRATIC_H

#include "kernels/grid_fit.h"

enum { STARTS = 16 };

/* The penalty that ties the split variable to the error, in steps of the grid, and its growth. */
#define FIRST_BETA 3.0F
#define BETA_GROWTH 1.01F

/* With 3 bits or more, a second update costs half as much again and gains about 1%. */
static inline int descent_updates(const struct grid *grid)
{
    return grid->bits > 2 ? 1 : 3;
}

/* A group's min-max fit, as a step and the weight at its middle. */
struct minmax_grid {
    float step, middle;
};

/* `top` is the highest code. */
static inline struct minmax_grid minmax_between(const struct grid *grid, float top, float least,
                                                float most)
{
    float largest = most > -least ? most : -least;
    if (grid->symmetric)
        return (struct minmax_grid){largest / (top / 2), 0};
    if (!grid_has_free_zero(grid)) {
        least = least < 0 ? least : 0;
        most = most > 0 ? most : 0;
    }
    /* A nearly constant group gets a step that keeps its zero within what f16 holds. */
    float step = (most - least) / top, finest = largest / 2048;
    if (step < finest)
        return (struct minmax_grid){finest, least + finest * top / 2};
    return (struct minmax_grid){step, least / 2 + most / 2};
}

/* A scale keeps a finite inverse, and never rounds to 0. */
static inline float least_scale(enum element type)
{
    return type == ELEMENT_F16 ? 0x1p-24F : 0x1p-120F;
}

/* The first start is the min-max fit. The others are a ladder of scales. */
static inline float start_scale(enum element type, float top, struct minmax_grid range, int start)
{
    static const float ladder[STARTS] = {0,  -11, -10, -9, -8, -7, -6, -5,
                                         -4, -3,  -2,  -1, 1,  2,  3,  4};
    float spacing = 0.07F / (top > 1 ? top : 1.2F);
    /* Where the type cannot tell those scales apart, they rise by its precision instead. */
    float precision = type == ELEMENT_BF16 ? 0x1p-8F : type == ELEMENT_F16 ? 0x1p-11F : 0;
    float climb = precision > spacing ? precision - spacing : 0;
    return range.step * (1 + spacing * ladder[start] + climb * (float)start);
}

/* Each start's zero is shifted by part of a step. `scale` is the start's, as stored. */
static inline float start_zero(float top, struct minmax_grid range, float scale, int start)
{
    static const float shifts[STARTS] = {0,     0.1F,  -0.1F, 0.3F,   -0.3F, 0,     0.2F, -0.2F,
                                         0.35F, -0.1F, 0.15F, -0.35F, 0.3F,  -0.2F, 0.1F, -0.4F};
    return top / 2 - range.middle / scale + shifts[start];
}

/* Losses are not negative, so they order as their bits do; the lowest four name the start. */
static inline uint32_t start_key(float loss, uint32_t start)
{
    return (float_bits(loss) & ~(uint32_t)(STARTS - 1)) | start;
}

#endif
