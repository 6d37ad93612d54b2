/* A group's scale and zero for each row of a strip, one row in each SIMD lane, and rounding. */
#ifndef QUENCH_KERNELS_CPU_FITS_H
#define QUENCH_KERNELS_CPU_FITS_H

#include "kernels/cpu/strip.h"
#include "kernels/cpu/vector.h"
#include "kernels/grid_fit.h"

/* Unrolled first, such a loop would stay scalar. NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define FOR_LANES(lane) _Pragma("GCC unroll 1") for (int lane = 0; (lane) < STRIP; (lane)++)

#define LANES_AT(floats, index) (*(vector *)&(floats)[index])

/* Calls `function` with a constant for its first argument, so that its loops vectorise. */
#define WITH_KIND(kind, function, ...)                                                             \
    ((kind) == GRID_TABLE  ? function(GRID_TABLE, __VA_ARGS__)                                     \
     : (kind) == GRID_E4M3 ? function(GRID_E4M3, __VA_ARGS__)                                      \
     : (kind) == GRID_E2M1 ? function(GRID_E2M1, __VA_ARGS__)                                      \
     : (kind) == GRID_SIGN ? function(GRID_SIGN, __VA_ARGS__)                                      \
                           : function(GRID_INTEGER, __VA_ARGS__))

/* weight = (level - zero) * scale + offset */
struct fits {
    _Alignas(64) float scale[STRIP];
    float zero[STRIP], offset[STRIP];
    float loss[STRIP];
    /*
     * With the levels held, moving the scale by s and the offset by o from their best values adds
     * curvature * s^2 + (the sum of the importances) * (o + centroid * s)^2 to the loss.
     */
    float curvature[STRIP], centroid[STRIP];
};

/* What does not change while a group is fitted. */
struct fit_context {
    _Alignas(64) float unit[STRIP];
    float offset_unit[STRIP];
    const struct grid *grid;
    struct grid_levels levels;
};

/* The operation on one strip's rows alone. */
struct quantize_op VARIANT(strip_operation)(const struct quantize_op *op, int64_t index);

/* These take a strip's operation. Lanes without a row read its first. */
void VARIANT(context_load)(struct fit_context *context, const struct quantize_op *op,
                           int64_t group);
void VARIANT(fits_load)(struct fits *fits, const struct quantize_op *op, int64_t group);
void VARIANT(fits_store)(const struct fits *fits, const struct quantize_op *op, int64_t group);

/*
 * Rounds scales and then zeros to what the grid can store. A real zero moves so that the centroid
 * keeps its weight. The biases are those of stored_multiple.
 */
void VARIANT(fits_make_storable)(struct fits *fits, const struct fit_context *context,
                                 float scale_bias, float offset_bias);
/* Takes the lanes of `other` whose loss is lower. */
void VARIANT(fits_keep_better)(struct fits *restrict best, const struct fits *restrict other);

void VARIANT(fits_invert)(const struct fits *fits, float *restrict inverses);
/* The weights that a line of levels stands for, exactly as a container decodes them. */
void VARIANT(decode_line)(const struct fit_context *context, const struct fits *fits,
                          const float *restrict levels, float *restrict values);
/* The levels nearest a line of targets, and their weights. */
void VARIANT(round_line)(const struct fit_context *context, const struct fits *fits,
                         const float *inverses, const float *targets, float *restrict levels,
                         float *restrict values);

#endif
