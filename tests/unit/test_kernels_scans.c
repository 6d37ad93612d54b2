/* The causal convolution and the delta rule, against their definitions in double precision. */
#include <math.h>

#include "engine/base/numbers.h"
#include "tests/unit/kernel_harness.h"

/* Lengths of 1, within a chunk, of exactly one, and across several. */
static const int32_t STARTS[] = {0, 1, 4, 68, 218, 283};
enum { SAMPLES = COUNT_OF(STARTS) - 1, TOKENS = 283, TAPS = 4 };

static void try_convolve(struct trial *trial, const void *width)
{
    int32_t positions[TOKENS];
    for (int sample = 0; sample < SAMPLES; sample++)
        for (int token = STARTS[sample]; token < STARTS[sample + 1]; token++)
            positions[token] = token - STARTS[sample];
    struct matrix in = new_matrix(trial, ELEMENT_F32, TOKENS, *(const int *)width, 3);
    struct matrix out = new_matrix(trial, ELEMENT_F32, TOKENS, in.columns, NAN);
    struct matrix kernel = new_matrix(trial, ELEMENT_F32, TAPS, in.columns, 1);
    DEVICE_RUN(trial->device, convolve, out, in, kernel, new_integers(trial, positions, TOKENS),
               .dilation = 1, .silu = true);
    for (int64_t at = 0; trial->judged && at < TOKENS * in.columns; at++) {
        int64_t token = at / in.columns, channel = at % in.columns;
        double sum = 0;
        for (int back = 0; back < TAPS && back <= positions[token]; back++)
            sum += get(kernel, TAPS - 1 - back, channel) * get(in, token - back, channel);
        assert_near(get(out, token, channel), sum / (1 + exp(-sum)), 1e-5);
    }
}

static void convolve_looks_back_inside_each_sample(void **state)
{
    (void)state;
    for (const int *width = (const int[]){5, 1030, 0}; *width; width++)
        run_trials((struct workload){0}, try_convolve, width);
}

struct heads {
    int64_t key_heads, heads, size, value_size;
    double log_rate; /* the largest: at 5 a head forgets everything at once */
};

static void unit_row(struct matrix from, int64_t row, int64_t first, int64_t size, double *to)
{
    double square = 1e-6;
    for (int64_t i = 0; i < size; i++)
        square += pow(get(from, row, first + i), 2);
    for (int64_t i = 0; i < size; i++)
        to[i] = get(from, row, first + i) / sqrt(square);
}

/* Token by token, for one column of one head's state. */
static void check_column(const struct delta_rule_op *op, const struct heads *shape,
                         struct matrix constants, int sample, int64_t column)
{
    int64_t head = column / shape->value_size, size = shape->size;
    int64_t first = head / (shape->heads / shape->key_heads) * size;
    double state[128] = {0}, q[128], k[128];
    for (int64_t token = STARTS[sample]; token < STARTS[sample + 1]; token++) {
        unit_row(op->q, token, first, size, q);
        unit_row(op->k, token, first, size, k);
        double step = log1p(exp(get(op->a, token, head) + get(constants, 1, head)));
        double decay = exp(-exp(get(constants, 0, head)) * step), known = 0, out = 0;
        for (int64_t i = 0; i < size; i++)
            known += k[i] * (state[i] *= decay);
        double written = (get(op->v, token, column) - known) / (1 + exp(-get(op->b, token, head)));
        for (int64_t i = 0; i < size; i++)
            out += q[i] * (state[i] += k[i] * written);
        assert_near(get(op->out, token, column), out / sqrt((double)size), 2e-5);
    }
}

static void try_delta_rule(struct trial *trial, const void *context)
{
    const struct heads *shape = context;
    int64_t keys = shape->key_heads * shape->size, values = shape->heads * shape->value_size;
    struct matrix constants = new_matrix(trial, ELEMENT_F32, 2, shape->heads, 1);
    set(constants, 0, 0, shape->log_rate);
    set(constants, 0, 1, -6);
    struct delta_rule_op op = {.log_rates = constants.data,
                               .biases = matrix_rows(constants, 1, 1).data,
                               .samples = SAMPLES,
                               .key_heads = shape->key_heads,
                               .heads = shape->heads};
    op.out = new_matrix(trial, ELEMENT_F32, TOKENS, values, NAN);
    op.v = new_matrix(trial, ELEMENT_F32, TOKENS, values, 1);
    op.q = new_matrix(trial, ELEMENT_F32, TOKENS, keys, 2);
    op.k = new_matrix(trial, ELEMENT_F32, TOKENS, keys, 2);
    op.a = new_matrix(trial, ELEMENT_F32, TOKENS, shape->heads, 3);
    op.b = new_matrix(trial, ELEMENT_F32, TOKENS, shape->heads, 3);
    op.starts = new_integers(trial, STARTS, SAMPLES + 1);
    trial->device->delta_rule(trial->device, &op);
    for (int sample = 0; trial->judged && sample < SAMPLES; sample++)
        for (int64_t column = 0; column < values; column += 3)
            check_column(&op, shape, constants, sample, column);
}

static void the_chunked_delta_rule_is_the_recurrent_one(void **state)
{
    (void)state;
    static const struct heads shapes[] = {{1, 2, 7, 5, 0}, {2, 4, 32, 70, 5}};
    for (const struct heads *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++)
        run_trials((struct workload){.key_size = shape->size,
                                     .state_width = shape->heads / shape->key_heads *
                                                    round_up(shape->value_size, 64)},
                   try_delta_rule, shape);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(convolve_looks_back_inside_each_sample),
        cmocka_unit_test(the_chunked_delta_rule_is_the_recurrent_one),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
