/* A residual of several streams: mixing them, and the weights for that. */
#include <assert.h>

#include "kernels/cpu/forward.h"
#include "kernels/cpu/rows.h"

static void mix_row(const void *context, int64_t row)
{
    const struct mix_op *op = context;
    int64_t width = op->width, inputs = op->in.columns / width, outputs = op->out.columns / width;
    const float *weights = op->weights.columns ? matrix_at(op->weights, row, 0) : NULL;
    for (int64_t j = 0; j < outputs; j++) {
        float *restrict out = matrix_at(op->out, row, j * width);
        if (!op->accumulate)
            memset(out, 0, (size_t)width * sizeof *out);
        for (int64_t i = op->diagonal ? j : 0; i < (op->diagonal ? j + 1 : inputs); i++) {
            const float *restrict in = matrix_at(op->in, row, i * width);
            float weight = op->scale * (weights ? weights[op->diagonal ? j : i * outputs + j] : 1);
            for (int64_t c = 0; c < width; c++)
                out[c] += weight * in[c];
        }
    }
}

void VARIANT(cpu_mix)(struct device *device, const struct mix_op *op)
{
    assert(op->in.type == ELEMENT_F32 && op->out.type == ELEMENT_F32);
    VARIANT(for_each_row)(device, op->out, mix_row, op);
}

static float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* Divides each of n lines by its sum. They start `line` apart, with elements `step` apart. */
static void normalise_lines(float *square, int64_t n, int64_t line, int64_t step, float epsilon)
{
    for (float *at = square; at < square + n * line; at += line) {
        float sum = epsilon;
        for (int64_t i = 0; i < n; i++)
            sum += at[i * step];
        for (int64_t i = 0; i < n; i++)
            at[i * step] /= sum;
    }
}

static void sinkhorn(float *square, int64_t n, int iterations, float epsilon)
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

static void hyper_weights_row(const void *context, int64_t row)
{
    const struct hyper_weights_op *op = context;
    const float *in = matrix_at(op->in, row, 0), *bases = cpu_pointer(op->bases),
                *scales = cpu_pointer(op->scales);
    float *out = matrix_at(op->out, row, 0);
    int64_t n = op->streams;
    for (int64_t i = 0; i < op->in.columns; i++) {
        float x = in[i] * scales[min64(i / n, 2)] + bases[i];
        out[i] = i < n ? sigmoid(x) + op->epsilon : i < 2 * n ? 2 * sigmoid(x) : x;
    }
    if (op->in.columns > n)
        sinkhorn(out + 2 * n, n, op->iterations, op->epsilon);
}

void VARIANT(cpu_hyper_weights)(struct device *device, const struct hyper_weights_op *op)
{
    VARIANT(for_each_row)(device, op->in, hyper_weights_row, op);
}

static void agreement_row(const void *context, int64_t row)
{
    const struct agreement_op *op = context;
    int64_t width = op->a.columns / op->out.columns;
    for (int64_t j = 0; j < op->out.columns; j++) {
        float g =
            vector_dot(matrix_at(op->a, row, j * width), matrix_at(op->b, row, j * width), width) /
            sqrtf((float)width);
        float root = sqrtf(fabsf(g) < 1e-6F ? 1e-6F : fabsf(g));
        *(float *)matrix_at(op->out, row, j) = sigmoid(g == 0 ? 0 : copysignf(root, g));
    }
}

void VARIANT(cpu_agreement)(struct device *device, const struct agreement_op *op)
{
    VARIANT(for_each_row)(device, op->a, agreement_row, op);
}
