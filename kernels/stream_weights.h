/* One token's weights for a residual of several streams. Both backends compile this. */
#ifndef QUENCH_KERNELS_STREAM_WEIGHTS_H
#define QUENCH_KERNELS_STREAM_WEIGHTS_H

#include <math.h>

#include "engine/base/numbers.h"
#include "kernels/kernels.h"

static inline float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* Divides each of n lines by its sum. They start `line` apart, with elements `step` apart. */
static inline void normalise_lines(float *square, int64_t n, int64_t line, int64_t step,
                                   float epsilon)
{
    for (float *at = square; at < square + n * line; at += line) {
        float sum = epsilon;
        for (int64_t i = 0; i < n; i++)
            sum += at[i * step];
        for (int64_t i = 0; i < n; i++)
            at[i * step] /= sum;
    }
}

static inline void sinkhorn(float *square, int64_t n, int iterations, float epsilon)
{
    for (float *line = square; line < square + n * n; line += n) {
        float largest = line[0];
        for (int64_t i = 1; i < n; i++)
            largest = fmaxf(largest, line[i]);
        for (int64_t i = 0; i < n; i++)
            line[i] = expf(line[i] - largest);
    }
    normalise_lines(square, n, n, 1, 0);
    for (int64_t i = 0; i < n * n; i++)
        square[i] += epsilon;
    for (int i = 0; i < iterations; i++) {
        if (i)
            normalise_lines(square, n, n, 1, epsilon);
        normalise_lines(square, n, 1, n, epsilon);
    }
}

/* One row of a hyper_weights_op. */
static inline void hyper_weights_of(const struct hyper_weights_op *op, float *out, const float *in,
                                    const float *bases, const float *scales)
{
    int64_t n = op->streams;
    for (int64_t i = 0; i < op->in.columns; i++) {
        float x = in[i] * scales[min64(i / n, 2)] + bases[i];
        out[i] = i < n ? sigmoid(x) + op->epsilon : i < 2 * n ? 2 * sigmoid(x) : x;
    }
    if (op->in.columns > n)
        sinkhorn(out + 2 * n, n, op->iterations, op->epsilon);
}

/* One element of an agreement_op, from a . b. */
static inline float agreement_of(float dot, int64_t width)
{
    float g = dot / sqrtf((float)width);
    float root = sqrtf(fabsf(g) < 1e-6F ? 1e-6F : fabsf(g));
    return sigmoid(g == 0 ? 0 : copysignf(root, g));
}

#endif
