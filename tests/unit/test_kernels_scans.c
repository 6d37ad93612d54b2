/* The causal convolution and the scans, against their definitions in double precision. */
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
    struct matrix bias = new_matrix(trial, ELEMENT_F32, 1, in.columns, 1);
    bool dilated = in.columns % 2; /* it then has a bias, and no SiLU */
    int dilation = dilated ? 3 : 1;
    DEVICE_RUN(trial->device, convolve, out, in, kernel, new_integers(trial, positions, TOKENS),
               dilated ? bias.data : (struct buffer){0}, dilation, .silu = !dilated);
    for (int64_t at = 0; trial->judged && at < TOKENS * in.columns; at++) {
        int64_t token = at / in.columns, channel = at % in.columns;
        double sum = dilated ? get(bias, 0, channel) : 0;
        for (int back = 0; back < TAPS && back * dilation <= positions[token]; back++)
            sum +=
                get(kernel, TAPS - 1 - back, channel) * get(in, token - back * dilation, channel);
        assert_near(get(out, token, channel), dilated ? sum : sum / (1 + exp(-sum)), 1e-5);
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
    bool by_channel, mamba;
    float lower_bound;
};

/* One head's q or k: of length 1, except in Mamba. */
static void load_row(struct matrix from, int64_t row, int64_t first, const struct heads *shape,
                     double *to)
{
    double square = 1e-6;
    for (int64_t i = 0; i < shape->size; i++)
        square += pow(get(from, row, first + i), 2);
    for (int64_t i = 0; i < shape->size; i++)
        to[i] = get(from, row, first + i) / (shape->mamba ? 1 : sqrt(square));
}

/* Token by token, for one column of one head's state. `constants` are log rates, biases and skips.
 */
static void check_column(const struct delta_rule_op *op, const struct heads *shape,
                         struct matrix constants, int sample, int64_t column)
{
    int64_t head = column / shape->value_size, size = shape->size;
    int64_t first = head / (shape->heads / shape->key_heads) * size;
    double state[128] = {0}, q[128], k[128], rate = exp(get(constants, 0, head));
    for (int64_t token = STARTS[sample]; token < STARTS[sample + 1]; token++) {
        load_row(op->q, token, first, shape, q);
        load_row(op->k, token, first, shape, k);
        double value = get(op->v, token, column), step = 0, decay = 0, known = 0, out = 0,
               sizes = 0;
        for (int64_t i = 0; i < size; i++) {
            if (i == 0 || shape->by_channel) {
                int64_t at = shape->by_channel ? head * size + i : head;
                double x = get(op->a, token, at) + get(constants, 1, at);
                step = log1p(exp(x));
                decay = exp(op->lower_bound < 0 ? op->lower_bound / (1 + exp(-rate * x))
                                                : -rate * step);
            }
            known += k[i] * (state[i] *= decay);
        }
        double written =
            shape->mamba ? step * value : (value - known) / (1 + exp(-get(op->b, token, head)));
        for (int64_t i = 0; i < size; i++) {
            out += q[i] * (state[i] += k[i] * written);
            sizes += fabs(q[i] * state[i]);
        }
        if (shape->mamba)
            assert_near(get(op->out, token, column), out + get(constants, 2, head) * value,
                        5e-6 * (1 + sizes));
        else
            assert_near(get(op->out, token, column), out / sqrt((double)size), 2e-5);
    }
}

static void try_delta_rule(struct trial *trial, const void *context)
{
    const struct heads *shape = context;
    int64_t keys = shape->key_heads * shape->size, values = shape->heads * shape->value_size;
    int64_t gates = shape->heads * (shape->by_channel ? shape->size : 1);
    struct matrix constants = new_matrix(trial, ELEMENT_F32, 3, gates, 1);
    set(constants, 0, 0, shape->log_rate);
    set(constants, 0, 1, -6);
    struct delta_rule_op op = {.log_rates = constants.data,
                               .biases = matrix_rows(constants, 1, 1).data,
                               .samples = SAMPLES,
                               .key_heads = shape->key_heads,
                               .heads = shape->heads,
                               .lower_bound = shape->lower_bound};
    op.out = new_matrix(trial, ELEMENT_F32, TOKENS, values, NAN);
    op.v = new_matrix(trial, ELEMENT_F32, TOKENS, values, 1);
    op.q = new_matrix(trial, ELEMENT_F32, TOKENS, keys, 2);
    op.k = new_matrix(trial, ELEMENT_F32, TOKENS, keys, 2);
    op.a = new_matrix(trial, ELEMENT_F32, TOKENS, gates, 3);
    if (shape->mamba)
        op.skips = matrix_rows(constants, 2, 1).data;
    else
        op.b = new_matrix(trial, ELEMENT_F32, TOKENS, shape->heads, 3);
    op.starts = new_integers(trial, STARTS, SAMPLES + 1);
    trial->device->delta_rule(trial->device, &op);
    for (int sample = 0; trial->judged && sample < SAMPLES; sample++)
        for (int64_t column = 0; column < values; column += 3)
            check_column(&op, shape, constants, sample, column);
}

static void run_scan(struct heads shape)
{
    run_trials((struct workload){.key_size = shape.size,
                                 .state_width = shape.heads / shape.key_heads *
                                                round_up(shape.value_size, 64)},
               try_delta_rule, &shape);
}

static void the_chunked_delta_rule_is_the_recurrent_one(void **state)
{
    (void)state;
    run_scan((struct heads){1, 2, 7, 5, .log_rate = 0});
    run_scan((struct heads){2, 4, 32, 70, .log_rate = 5});
}

static void kda_decays_each_channel(void **state)
{
    (void)state;
    run_scan((struct heads){2, 2, 7, 70, 5, .by_channel = true});
    run_scan((struct heads){2, 2, 20, 5, 0, .by_channel = true, .lower_bound = -5});
}

static void mamba_sums_decayed_steps(void **state)
{
    (void)state;
    run_scan((struct heads){2, 4, 20, 17, 5, .mamba = true});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(convolve_looks_back_inside_each_sample),
        cmocka_unit_test(the_chunked_delta_rule_is_the_recurrent_one),
        cmocka_unit_test(kda_decays_each_channel),
        cmocka_unit_test(mamba_sums_decayed_steps),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
