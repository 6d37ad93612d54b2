/* The operations on a residual of several streams, against their definitions in double precision.
 */
#include <math.h>

#include "engine/base/numbers.h"
#include "tests/unit/kernel_harness.h"

enum { TOKENS = 23, MOST_STREAMS = 4 };

static double logistic(double x)
{
    return 1 / (1 + exp(-x));
}

static const struct mixing {
    int64_t inputs, outputs, width;
    bool weighted, accumulate, diagonal;
} mixings[] = {
    {4, 3, 1030, true, false, false},
    {4, 1, 5, false, false, false},
    {1, 4, 64, true, true, false},
    {3, 3, 37, true, true, true},
};

static void try_mix(struct trial *trial, const void *context)
{
    const struct mixing *how = context;
    int64_t width = how->width, outputs = how->outputs;
    struct matrix in = new_matrix(trial, ELEMENT_F32, TOKENS, how->inputs * width, 1);
    struct matrix weights =
        new_matrix(trial, ELEMENT_F32, TOKENS, outputs * (how->diagonal ? 1 : how->inputs), 1);
    struct matrix before =
        new_matrix(trial, ELEMENT_F32, TOKENS, outputs * width, how->accumulate ? 1 : NAN);
    struct matrix out = copy_matrix(trial, before);
    DEVICE_RUN(trial->device, mix, out, in,
               matrix_columns(weights, 0, how->weighted ? weights.columns : 0), width, -0.75F,
               how->accumulate, how->diagonal);
    for (int64_t at = 0; trial->judged && at < TOKENS * out.columns; at++) {
        int64_t token = at / out.columns, column = at % out.columns, j = column / width;
        double sum = 0;
        for (int64_t i = 0; i < how->inputs; i++) {
            double weight = how->diagonal   ? (i == j) * get(weights, token, j)
                            : how->weighted ? get(weights, token, i * outputs + j)
                                            : 1;
            sum += weight * get(in, token, i * width + column % width);
        }
        assert_near(get(out, token, column),
                    (how->accumulate ? get(before, token, column) : 0) - 0.75 * sum, 1e-6);
    }
}

static void mix_sums_weighted_streams(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(mixings); i++)
        run_trials((struct workload){0}, try_mix, &mixings[i]);
}

static void divide_by_sums(double square[][MOST_STREAMS], int64_t n, bool by_rows, double epsilon)
{
    double sums[MOST_STREAMS] = {0};
    for (int64_t at = 0; at < n * n; at++)
        sums[by_rows ? at / n : at % n] += square[at / n][at % n];
    for (int64_t at = 0; at < n * n; at++)
        square[at / n][at % n] /= sums[by_rows ? at / n : at % n] + epsilon;
}

static void check_weights(const struct hyper_weights_op *op, struct matrix constants, int64_t token)
{
    int64_t n = op->streams;
    double square[MOST_STREAMS][MOST_STREAMS] = {{0}};
    for (int64_t i = 0; i < op->in.columns; i++) {
        int64_t part = min64(i / n, 2);
        double x = get(op->in, token, i) * get(constants, 1, part) + get(constants, 0, i);
        if (part < 2)
            assert_near(get(op->out, token, i), part ? 2 * logistic(x) : logistic(x) + op->epsilon,
                        1e-6);
        else
            square[i / n - 2][i % n] = exp(x);
    }
    if (op->in.columns == n)
        return;
    divide_by_sums(square, n, true, 0);
    for (int64_t at = 0; at < n * n; at++)
        square[at / n][at % n] += op->epsilon;
    for (int step = 1; step < 2 * op->iterations; step++) /* columns first and last */
        divide_by_sums(square, n, step % 2 == 0, op->epsilon);
    for (int64_t at = 0; at < n * n; at++)
        assert_near(get(op->out, token, 2 * n + at), square[at / n][at % n], 3e-6);
}

static const struct hyper_shape {
    int64_t streams, width;
    int iterations;
} hyper_shapes[] = {{4, 24, 20}, {3, 15, 2}, {4, 4, 20}};

static void try_hyper_weights(struct trial *trial, const void *context)
{
    const struct hyper_shape *shape = context;
    struct matrix constants = new_matrix(trial, ELEMENT_F32, 2, shape->width, 2);
    struct hyper_weights_op op = {.bases = constants.data,
                                  matrix_rows(constants, 1, 1).data,
                                  shape->streams,
                                  shape->iterations,
                                  1e-3F};
    op.in = new_matrix(trial, ELEMENT_F32, TOKENS, shape->width, 3);
    op.out = new_matrix(trial, ELEMENT_F32, TOKENS, shape->width, NAN);
    set(constants, 1, 2, 1);
    set(op.in, 2, shape->width - 1, 200); /* its exp overflows a float */
    trial->device->hyper_weights(trial->device, &op);
    for (int64_t token = 0; trial->judged && token < TOKENS; token++)
        check_weights(&op, constants, token);
}

static void hyper_weights_are_gates_and_sinkhorns_matrix(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(hyper_shapes); i++)
        run_trials((struct workload){0}, try_hyper_weights, &hyper_shapes[i]);
}

static void try_agreement(struct trial *trial, const void *context)
{
    int64_t width = *(const int *)context;
    struct matrix a = new_matrix(trial, ELEMENT_F32, TOKENS, MOST_STREAMS * width, 2);
    struct matrix b = new_matrix(trial, ELEMENT_F32, TOKENS, MOST_STREAMS * width, 2);
    struct matrix out = new_matrix(trial, ELEMENT_F32, TOKENS, MOST_STREAMS, NAN);
    for (int64_t i = 0; i < width; i++)
        set(a, 1, i, 0);
    set(a, 2, 0, NAN);
    DEVICE_RUN(trial->device, agreement, out, a, b);
    for (int64_t at = 0; trial->judged && at < TOKENS * MOST_STREAMS; at++) {
        int64_t token = at / MOST_STREAMS, stream = at % MOST_STREAMS;
        double g = 0;
        for (int64_t i = stream * width; i < (stream + 1) * width; i++)
            g += get(a, token, i) * get(b, token, i) / sqrt((double)width);
        assert_near(get(out, token, stream), logistic(copysign(sqrt(fabs(g)), g)), 1e-5);
    }
}

static void agreement_is_the_sigmoid_of_a_signed_root(void **state)
{
    (void)state;
    for (const int *width = (const int[]){5, 200, 0}; *width; width++)
        run_trials((struct workload){0}, try_agreement, width);
}

static double depth_value(const struct depth_attention_op *op, int64_t token, int64_t vector,
                          int64_t column)
{
    int64_t at = vector * op->out.columns + column;
    return at < op->stored.columns ? get(op->stored, token, at) : get(op->running, token, column);
}

static void try_depth_attention(struct trial *trial, const void *context)
{
    enum { STORED = 3 };
    int64_t width = *(const int *)context;
    struct matrix constants =
        new_matrix(trial, ELEMENT_F32, 2, width, 2 / pow((double)width, 0.25));
    struct depth_attention_op op = {
        .gain = constants.data, matrix_rows(constants, 1, 1).data, 0.1F};
    op.running = new_matrix(trial, ELEMENT_F32, TOKENS, width, 1);
    op.stored = new_matrix(trial, ELEMENT_BF16, TOKENS, STORED * width, 2);
    op.out = new_matrix(trial, ELEMENT_F32, TOKENS, width, NAN);
    trial->device->depth_attention(trial->device, &op);
    for (int64_t token = 0; trial->judged && token < TOKENS; token++) {
        double weights[STORED + 1], total = 0;
        for (int j = 0; j <= STORED; j++) {
            double squares = 0, product = 0;
            for (int64_t i = 0; i < width; i++) {
                double value = depth_value(&op, token, j, i);
                squares += value * value / (double)width;
                product += value * get(constants, 0, i) * get(constants, 1, i);
            }
            total += weights[j] = exp(product / sqrt(squares + op.epsilon));
        }
        for (int64_t i = 0; i < width; i++) {
            double sum = 0;
            for (int j = 0; j <= STORED; j++)
                sum += weights[j] / total * depth_value(&op, token, j, i);
            assert_near(get(op.out, token, i), sum, 2e-5);
        }
    }
}

static void depth_attention_weights_vectors_by_a_softmax(void **state)
{
    (void)state;
    for (const int *width = (const int[]){5, 1100, 0}; *width; width++)
        run_trials((struct workload){0}, try_depth_attention, width);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mix_sums_weighted_streams),
        cmocka_unit_test(hyper_weights_are_gates_and_sinkhorns_matrix),
        cmocka_unit_test(agreement_is_the_sigmoid_of_a_signed_root),
        cmocka_unit_test(depth_attention_weights_vectors_by_a_softmax),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
