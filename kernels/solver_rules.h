/* The constants and rules of GPTQ's sweep and of the scale search, which all devices share. */
#ifndef QUENCH_KERNELS_SOLVER_RULES_H
#define QUENCH_KERNELS_SOLVER_RULES_H

#include "kernels/iqk.h"
#include "kernels/kernels.h"

/* ---- The factor and the sweep ---- */

/*
 * The Cholesky factor is kept as U = J R' J, with J the reversal, so J A J = U'U. A *line* is a
 * weight column under its index in U: line l is the column that the sweep visits at step K - 1 - l.
 * Row l of U is then the column of R that a step needs, in one run. It lies FACTOR_SHIFT to the
 * right of the Hessian's own elements, so only U[r][c] with c >= r exists.
 */
enum { FACTOR_SHIFT = 16 };

/* A pivot that keeps less of its diagonal element than this is rounding noise. */
#define LEAST_PIVOT 1e-6F

/* A run of lines. They are visited from the last to the first. */
struct lines {
    int64_t first, end;
};

enum {
    FINALISTS = 3,          /* a group's best fits, between which trial sweeps decide */
    LONGEST_TRIAL = 256,    /* lines */
    LONGEST_POLISHED = 128, /* lines; a longer group is polished in parts, at a fixed scale */
};

static inline bool polish_refits(const struct grid *grid, int64_t columns)
{
    return grid_group_size(grid, columns) <= LONGEST_POLISHED && !grid_has_shared_scales(grid) &&
           grid->scaling != SCALING_BYTES && !grid_has_codebook(grid);
}

/* ---- The search for a group's scale and zero ---- */

static inline bool op_searches(const struct quantize_op *op)
{
    return !grid_has_shared_scales(&op->grid) &&
           (op->search_level != SEARCH_DEFAULT || op->grid.default_fit == DEFAULT_FIT_SEARCH);
}

/* Whether the storable scales lie too far apart for a refit to survive being stored. */
static inline bool grid_has_coarse_scales(const struct grid *grid)
{
    return grid->scaling == SCALING_E4M3 || grid->scaling == SCALING_POWER;
}

/* A grid with a zero to choose has two dimensions to cover. */
static inline int scan_steps(const struct quantize_op *op)
{
    if (op->grid.scaling == SCALING_POWER || op->grid.kind == GRID_SIGN)
        return FINALISTS;
    int steps = grid_is_iqk(&op->grid) ? 24 : op->grid.symmetric ? 12 : 18;
    return op->search_level == SEARCH_DEFAULT ? steps : 2 * steps;
}

/* Scaled to at most about 1, and with a floor: no column counts for nothing at all. */
static inline float scaled_importance(float importance, float largest)
{
    return largest > 1e-36F && float_bits(largest) < 0x7f800000U ? importance / largest + 1e-7F : 1;
}

/* From the importances' sum and their squares': 0 if they are equal, near 1 if one dominates. */
static inline float importance_skew(float mass, float squares, int64_t lines)
{
    float evenness = mass * mass / (squares * (float)lines);
    return evenness < 1 ? 1 - evenness : 0;
}

struct ratios {
    float least, most;
};

/*
 * The scales worth trying, as ratios to the min-max scale. Fewer levels and longer groups gain more
 * from clipping. Short groups gain from lucky fits, the more so where a few columns matter most.
 */
static inline struct ratios ratios_of(const struct grid *grid, int64_t lines, float skew)
{
    static const float clipping[] = {0, 0.8F, 0.55F, 0.35F, 0.2F, 0.1F, 0.05F, 0.025F, 0.01F};
    if (grid->scaling == SCALING_POWER)
        return (struct ratios){0.5F, 1.7F};
    if (grid->kind == GRID_E4M3 || grid->kind == GRID_E2M1)
        return (struct ratios){0.8F, 1.6F};
    float odds = clipping[grid->bits] / (1 - clipping[grid->bits]);
    if (lines > 256)
        return (struct ratios){1 / (1 + 4 * odds), 1.04F};
    if (lines > 40)
        return (struct ratios){1 / (1 + (grid->symmetric ? 1.7F : 1.2F) * odds), 1.1F};
    if (!grid->symmetric)
        return (struct ratios){1 / (1 + (0.4F + 0.5F * skew) * odds), 1.1F};
    return (struct ratios){1 / (1 + (0.8F + 1.5F * skew) * odds),
                           grid->bits < 7 ? 1.16F + 0.2F * skew : 1.13F};
}

static inline float ratio_at(struct ratios ratios, int step, int steps)
{
    return ratios.least + (ratios.most - ratios.least) * ((float)step + 0.5F) / (float)steps;
}

/*
 * A fit that covers `ratio` times the min-max range. On a symmetric grid, a side of 1 gives the
 * weights' larger side the extra level (a negative scale, as in Q4_0), -1 gives it to the other,
 * and 0 keeps the scale positive. Other grids lie that far (-1 to 1) toward one end of the range.
 */
struct candidate {
    float ratio, side;
};

/* Number `step` of `steps`. */
static inline struct candidate candidate_at(const struct grid *grid, int64_t lines, float skew,
                                            int step, int steps)
{
    struct ratios ratios = ratios_of(grid, lines, skew);
    if (!grid->symmetric) {
        float turns = (float)step * 0.618034F; /* the golden ratio spreads the sides evenly */
        return (struct candidate){ratio_at(ratios, step, steps),
                                  2 * (turns - (float)(int)turns) - 1};
    }
    bool uneven = grid->kind == GRID_TABLE || grid_is_iqk(grid);
    if (!grid->signed_scales || (grid->kind != GRID_INTEGER && !uneven))
        return (struct candidate){ratio_at(ratios, step, steps), 0};
    /* The less likely sign comes last. It matters most where the levels are few or uneven. */
    int sixths = uneven || grid->bits < 3 ? 3 : lines > 40 ? 2 : 1;
    int likely = steps - steps * sixths / 6;
    if (step < likely)
        return (struct candidate){ratio_at(ratios, step, likely), 1};
    return (struct candidate){ratio_at(ratios, step - likely, steps - likely), -1};
}

/* On an IQK grid, every other candidate raises the levels. */
static inline float iqk_candidate_zero(const struct grid *grid, int step)
{
    return step % 2 ? iqk_raised_zero(grid) : 0;
}

/* The share of the range that lies below an asymmetric candidate's level 0. */
static inline float candidate_margin(struct candidate candidate, float top)
{
    return (1 - candidate.ratio) / 2 +
           candidate.side * (float_abs(1 - candidate.ratio) + 0.6F / top) / 2;
}

/* ---- The unit of a row ---- */

/* `range` is the row's. */
static inline float row_unit(const struct quantize_op *op, struct grid_range range)
{
    if (op->grid.scaling == SCALING_ROW_MULTIPLE)
        return iqk_row_unit(&op->grid, range);
    return grid_byte_unit(&op->grid, grid_range_absmax(range));
}

/* ---- The units of a super-block ---- */

enum {
    MOST_SUPER_GROUPS = SUPER_BLOCK / 16,
    UNIT_STEPS = 12,    /* units tried */
    PRESWEEP_STEPS = 4, /* of each group's scan, before a sweep */
};

/* A sweep's updated weights outgrow the original ones, and a clipped scale costs more than this. */
#define UNIT_HEADROOM 1.08F

/* Over the unit whose outermost multiple is the largest value. */
static inline float unit_ratio_at(int step)
{
    return 0.97F + 0.18F * (float)step / (float)UNIT_STEPS;
}

/* Units are f16. One too small for that becomes the smallest, which serves better than 0. */
static inline float stored_unit(const struct grid *grid, float unit)
{
    if (grid_is_iqk(grid))
        return iqk_stored_unit(grid, unit);
    unit = rounded_to(ELEMENT_F16, unit);
    return unit == 0 ? 0x1p-24F : unit;
}

#endif
