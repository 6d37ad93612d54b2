/* A residual of several streams: mixing them, and the weights for that. */
#include <assert.h>

#include "kernels/cpu/forward.h"
#include "kernels/cpu/rows.h"
#include "kernels/stream_weights.h"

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

static void hyper_weights_row(const void *context, int64_t row)
{
    const struct hyper_weights_op *op = context;
    hyper_weights_of(op, matrix_at(op->out, row, 0), matrix_at(op->in, row, 0),
                     cpu_pointer(op->bases), cpu_pointer(op->scales));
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
        float dot =
            vector_dot(matrix_at(op->a, row, j * width), matrix_at(op->b, row, j * width), width);
        *(float *)matrix_at(op->out, row, j) = agreement_of(dot, width);
    }
}

void VARIANT(cpu_agreement)(struct device *device, const struct agreement_op *op)
{
    VARIANT(for_each_row)(device, op->a, agreement_row, op);
}

/* Up to RUN columns of a token's vector number `index`. The running one is the last. */
static int64_t load_depth_run(const struct depth_attention_op *op, int64_t row, int64_t index,
                              int64_t first, float *values)
{
    int64_t width = op->out.columns, count = min64(RUN, width - first);
    bool stored = index * width < op->stored.columns;
    struct matrix from = stored ? matrix_columns(op->stored, index * width, width) : op->running;
    VARIANT(floats_load)(values, matrix_at(from, row, first), from.type, count);
    return count;
}

static float depth_score(const struct depth_attention_op *op, int64_t row, int64_t index)
{
    const float *gain = cpu_pointer(op->gain), *query = cpu_pointer(op->query);
    _Alignas(64) float values[RUN];
    float squares = 0, product = 0;
    for (int64_t first = 0; first < op->out.columns; first += RUN) {
        int64_t count = load_depth_run(op, row, index, first, values);
        squares += vector_dot(values, values, count);
        for (int64_t i = 0; i < count; i++)
            values[i] *= gain[first + i];
        product += vector_dot(values, query + first, count);
    }
    return product / sqrtf(squares / (float)op->out.columns + op->epsilon);
}

static void depth_attention_row(const void *context, int64_t row)
{
    const struct depth_attention_op *op = context;
    int64_t width = op->out.columns, vectors = op->stored.columns / width + 1;
    float weights[DEPTH_MOST_VECTORS], largest = -INFINITY, sum = 0;
    for (int64_t j = 0; j < vectors; j++)
        largest = fmaxf(largest, weights[j] = depth_score(op, row, j));
    for (int64_t j = 0; j < vectors; j++)
        sum += weights[j] = expf(weights[j] - largest);
    float *out = memset(matrix_at(op->out, row, 0), 0, (size_t)width * sizeof *out);
    _Alignas(64) float values[RUN];
    for (int64_t first = 0; first < width; first += RUN) {
        for (int64_t j = 0; j < vectors; j++) {
            float weight = weights[j] / sum;
            for (int64_t i = 0, count = load_depth_run(op, row, j, first, values); i < count; i++)
                out[first + i] += weight * values[i];
        }
    }
}

void VARIANT(cpu_depth_attention)(struct device *device, const struct depth_attention_op *op)
{
    assert(op->stored.columns / op->out.columns < DEPTH_MOST_VECTORS);
    VARIANT(for_each_row)(device, op->out, depth_attention_row, op);
}
