/* matmul, gram and attention in every variant, against plain sums in double precision. */
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "tests/unit/kernel_harness.h"

/* What rounding `count` pairs of bf16 numbers below 1 to 16-bit integers may add to their sum. */
static double fixed_point_error(int64_t count)
{
    bool integers = !strcmp(variant->name, "avx2") || !strcmp(variant->name, "wide");
    return integers ? 5e-4 * sqrt((double)count) : 0;
}

static const struct matmul_shape {
    int64_t tokens, columns, depth;
    enum element type;
    bool bias, accumulate, poisoned;
} matmul_shapes[] = {
    {1, 1, 1, ELEMENT_BF16, true, false, false},
    {3, 200, 576, ELEMENT_BF16, false, false, false},
    {2, 9, 28672, ELEMENT_BF16, false, true, false},
    {4, 4099, 64, ELEMENT_BF16, true, true, false},
    {71, 193, 611, ELEMENT_BF16, true, false, true},
    {1031, 67, 33, ELEMENT_BF16, false, true, false},
    {300, 200, 70, ELEMENT_BF16, true, true, false},
    {13, 160, 301, ELEMENT_F32, false, false, true},
    {5, 7, 3, ELEMENT_F32, true, true, false},
    {0, 64, 64, ELEMENT_BF16, true, false, false},
};

static void try_matmul(struct trial *trial, const void *context)
{
    const struct matmul_shape *shape = context;
    struct matrix in = new_matrix(trial, shape->type, shape->tokens, shape->depth, 1);
    struct matrix weights = new_matrix(trial, shape->type, shape->columns, shape->depth, 1);
    struct matrix bias = new_matrix(trial, ELEMENT_F32, 1, shape->columns, 1);
    struct matrix before =
        new_matrix(trial, ELEMENT_F32, shape->tokens, shape->columns, shape->accumulate ? 1 : NAN);
    struct matrix out = copy_matrix(trial, before);
    if (shape->poisoned) {
        set(in, 2, shape->depth - 1, NAN);
        set(weights, 5, 0, INFINITY);
    }
    DEVICE_RUN(trial->device, matmul, out, in, weights,
               shape->bias ? bias.data : (struct buffer){0}, -0.75F, shape->accumulate);
    for (int64_t t = 0; trial->judged && t < out.rows; t++) {
        for (int64_t n = 0; n < out.columns; n++) {
            double sum = shape->bias ? get(bias, 0, n) : 0;
            for (int64_t k = 0; k < in.columns; k++)
                sum += get(in, t, k) * get(weights, n, k);
            assert_near(get(out, t, n), (shape->accumulate ? get(before, t, n) : 0) - 0.75 * sum,
                        3e-6 * sqrt((double)in.columns) +
                            (in.type == ELEMENT_BF16 ? fixed_point_error(in.columns) : 0));
        }
    }
}

static void matmul_is_the_product(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(matmul_shapes); i++)
        run_trials((struct workload){.product_width = matmul_shapes[i].depth}, try_matmul,
                   &matmul_shapes[i]);
}

/* A budget may change how tokens and weights are cut into calls. */
static void a_part_of_a_product_has_the_same_bits(void **state)
{
    (void)state;
    struct trial trial = trial_open((struct workload){.product_width = 700}, 2, 0);
    struct matrix in = new_matrix(&trial, ELEMENT_BF16, 70, 700, 1);
    struct matrix weights = new_matrix(&trial, ELEMENT_BF16, 130, 700, 1);
    struct matrix whole = new_matrix(&trial, ELEMENT_F32, 70, 130, 1);
    struct matrix part = new_matrix(&trial, ELEMENT_F32, 3, 21, 1);
    DEVICE_RUN(trial.device, matmul, whole, in, weights, .scale = 0.3F);
    DEVICE_RUN(trial.device, matmul, part, matrix_rows(in, 11, 3), matrix_rows(weights, 50, 21),
               .scale = 0.3F);
    for (int64_t t = 0; t < part.rows; t++)
        for (int64_t n = 0; n < part.columns; n++)
            assert_near(get(part, t, n), get(whole, 11 + t, 50 + n), 0);
    trial_close(&trial);
}

/* Parallel operands give the largest integer sums, and an outlier leaves the fewest bits. */
static void products_hold_at_any_size_and_with_outliers(void **state)
{
    (void)state;
    enum { DEPTH = 1100 };
    struct trial trial =
        trial_open((struct workload){.product_width = DEPTH, .hessian_width = 1}, 1, 0);
    struct matrix row = new_matrix(&trial, ELEMENT_BF16, 1, DEPTH, 1);
    struct matrix column = new_matrix(&trial, ELEMENT_BF16, DEPTH, 1, 1);
    struct matrix out = new_matrix(&trial, ELEMENT_F32, 1, 1, 1);
    for (int step = -200; step < 180; step++) {
        double squares = 0;
        for (int64_t k = 0; k < DEPTH; k++) {
            double value = exp2(step / 4.0) * (step % 3 == 0 && k == 7 ? -1000 : 1);
            set(row, 0, k, value);
            set(column, k, 0, value);
            squares += get(row, 0, k) * get(row, 0, k);
        }
        DEVICE_RUN(trial.device, matmul, out, row, row, .scale = 1);
        assert_near(get(out, 0, 0), squares, 2e-4 * squares);
        set(out, 0, 0, 0);
        DEVICE_RUN(trial.device, gram, out, column);
        assert_near(get(out, 0, 0), squares, 2e-4 * squares);
    }
    trial_close(&trial);
}

static const struct gram_shape {
    int64_t tokens, width;
    bool poisoned;
} gram_shapes[] = {{1, 1, false},     {3, 576, false},   {67, 273, true},
                   {1301, 70, false}, {256, 128, false}, {0, 16, false}};

static void try_gram(struct trial *trial, const void *context)
{
    const struct gram_shape *shape = context;
    struct matrix in = new_matrix(trial, ELEMENT_BF16, shape->tokens, shape->width, 1);
    struct matrix before = new_matrix(trial, ELEMENT_F32, shape->width, shape->width, 1);
    struct matrix hessian = copy_matrix(trial, before);
    if (shape->poisoned)
        set(in, shape->tokens - 1, 100, INFINITY);
    DEVICE_RUN(trial->device, gram, hessian, in);
    for (int64_t i = 0; trial->judged && i < in.columns; i++) {
        for (int64_t j = 0; j <= i; j++) {
            double sum = get(before, i, j);
            for (int64_t t = 0; t < in.rows; t++)
                sum += get(in, t, i) * get(in, t, j);
            assert_near(get(hessian, i, j), sum,
                        2e-6 * (sqrt((double)in.rows) + fabs(sum)) + fixed_point_error(in.rows));
        }
    }
}

static void gram_adds_to_the_lower_triangle(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(gram_shapes); i++)
        run_trials((struct workload){.hessian_width = gram_shapes[i].width}, try_gram,
                   &gram_shapes[i]);
}

static const struct cross_shape {
    int64_t tokens, height, width;
} cross_shapes[] = {{1, 1, 1}, {67, 273, 70}, {1301, 17, 130}, {0, 16, 16}};

static void try_cross(struct trial *trial, const void *context)
{
    const struct cross_shape *shape = context;
    struct matrix a = new_matrix(trial, ELEMENT_BF16, shape->tokens, shape->height, 1);
    struct matrix b = new_matrix(trial, ELEMENT_BF16, shape->tokens, shape->width, 1);
    struct matrix before = new_matrix(trial, ELEMENT_F32, shape->height, shape->width, 1);
    struct matrix out = copy_matrix(trial, before);
    DEVICE_RUN(trial->device, cross, out, a, b);
    for (int64_t i = 0; trial->judged && i < out.rows; i++) {
        for (int64_t j = 0; j < out.columns; j++) {
            double sum = get(before, i, j);
            for (int64_t t = 0; t < a.rows; t++)
                sum += get(a, t, i) * get(b, t, j);
            assert_near(get(out, i, j), sum,
                        2e-6 * (sqrt((double)a.rows) + fabs(sum)) + fixed_point_error(a.rows));
        }
    }
}

static void cross_adds_to_a_rectangle(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(cross_shapes); i++)
        run_trials(
            (struct workload){.crossed_width = cross_shapes[i].height + cross_shapes[i].width},
            try_cross, &cross_shapes[i]);
}

static const struct attention_shape {
    int64_t samples;
    int32_t starts[5];
    int64_t heads, kv_heads, head_size, value_size, window;
    float scale;
} attention_shapes[] = {
    {1, {0, 1}, 1, 1, 2, 1, 0, 1},
    {4, {0, 17, 17, 147, 150}, 6, 2, 64, 64, 0, 0.5F},
    {1, {0, 531}, 1, 1, 16, 16, 0, 1},
    {2, {0, 5, 420}, 2, 1, 13, 21, 100, 1},
    {1, {0, 300}, 1, 1, 8, 8, 1, 1},
    {1, {0, 270}, 1, 1, 8, 8, 7, 1},
    {2, {0, 70, 99}, 2, 2, 192, 128, 0, 0.25F},
    {1, {0, 200}, 1, 1, 32, 5, 0, 100}, /* exp of these scores overflows */
};

/* The values are bf16 numbers, so that every variant computes the same scores. */
static struct matrix new_heads(struct trial *trial, int64_t rows, int64_t columns)
{
    struct matrix halves = new_matrix(trial, ELEMENT_BF16, rows, columns, 1);
    struct matrix heads = new_matrix(trial, ELEMENT_F32, rows, columns, 1);
    for (int64_t at = 0; at < rows * columns; at++)
        set(heads, at / columns, at % columns, get(halves, at / columns, at % columns));
    return heads;
}

static struct attention_op new_attention(struct trial *trial, const struct attention_shape *shape)
{
    int64_t tokens = shape->starts[shape->samples];
    struct attention_op op = {.samples = shape->samples,
                              .longest = tokens,
                              .heads = shape->heads,
                              .kv_heads = shape->kv_heads,
                              .window = shape->window,
                              .scale = shape->scale};
    op.out = new_matrix(trial, ELEMENT_BF16, tokens, shape->heads * shape->value_size, NAN);
    op.q = new_heads(trial, tokens, shape->heads * shape->head_size);
    op.k = new_heads(trial, tokens, shape->kv_heads * shape->head_size);
    op.v = new_heads(trial, tokens, shape->kv_heads * shape->value_size);
    op.starts = new_integers(trial, shape->starts, shape->samples + 1);
    return op;
}

static struct workload workload_of(const struct attention_shape *shape)
{
    return (struct workload){.longest_sample = shape->starts[shape->samples],
                             .head_size = shape->head_size,
                             .value_size = shape->value_size};
}

static void check_query(const struct attention_op *op, int64_t head, int64_t first, int64_t query,
                        double sink)
{
    int64_t d = op->q.columns / op->heads, dv = op->v.columns / op->kv_heads;
    int64_t shared = head * op->kv_heads / op->heads;
    double *weights = NEW(double, query + 1), largest = -INFINITY, total = 0;
    assert_non_null(weights);
    for (int64_t key = first; key <= query; key++) {
        for (int64_t i = 0; i < d; i++)
            weights[key] += get(op->q, query, head * d + i) * get(op->k, key, shared * d + i);
        largest = fmax(largest, weights[key]);
    }
    for (int64_t key = first; key <= query; key++)
        total += weights[key] = exp(op->scale * (weights[key] - largest));
    total += exp(sink - op->scale * largest);
    for (int64_t i = 0; i < dv; i++) {
        double sum = 0, size = 0;
        for (int64_t key = first; key <= query; key++) {
            sum += weights[key] / total * get(op->v, key, shared * dv + i);
            size += weights[key] / total * fabs(get(op->v, key, shared * dv + i));
        }
        double weight_error = (variant_has_pairs() ? 0x1p-8 : 0) + 1e-5 * (1 + op->scale);
        assert_near(get(op->out, query, head * dv + i), sum,
                    0x1p-8 * fabs(sum) + weight_error * size);
    }
    free(weights);
}

static void try_attention(struct trial *trial, const void *context)
{
    const struct attention_shape *shape = context;
    struct attention_op op = new_attention(trial, shape);
    struct matrix sinks = new_matrix(trial, ELEMENT_F32, 1, op.heads, 3);
    bool sunk = (shape - attention_shapes) % 2;
    op.sinks = sunk ? sinks.data : op.sinks;
    trial->device->attention(trial->device, &op);
    for (int64_t sample = 0; trial->judged && sample < op.samples; sample++) {
        int64_t start = shape->starts[sample];
        for (int64_t query = start; query < shape->starts[sample + 1]; query++)
            for (int64_t head = 0; head < op.heads; head++)
                check_query(&op, head, op.window ? max64(start, query + 1 - op.window) : start,
                            query, sunk ? get(sinks, 0, head) : -INFINITY);
    }
}

static void attention_is_the_causal_softmax(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(attention_shapes); i++)
        run_trials(workload_of(&attention_shapes[i]), try_attention, &attention_shapes[i]);
}

static void attention_passes_on_nan_and_infinity(void **state)
{
    (void)state;
    const struct attention_shape shape = {2, {0, 120, 130}, 1, 1, 4, 4, 0, 1};
    for (int i = 0; i < 6; i++) {
        struct trial trial = trial_open(workload_of(&shape), 2, 0);
        struct attention_op op = new_attention(&trial, &shape);
        const struct matrix operands[] = {op.q, op.k, op.v};
        set(op.q, 119, 0, 1);
        set(operands[i / 2], i < 2 ? 119 : 3, 0, i % 2 ? NAN : INFINITY);
        trial.device->attention(trial.device, &op);
        assert_false(isfinite(get(op.out, 119, 0)));
        check_query(&op, 0, 120, 129, -INFINITY); /* the next sample is untouched */
        trial_close(&trial);
    }
}

static void expect_shortage(struct trial *trial, const char *operation)
{
    struct quench_error error;
    assert_int_equal(trial->device->finish(trial->device, &error), QUENCH_FAILED);
    assert_non_null(strstr(error.message, operation));
    trial_close(trial);
}

static void too_small_a_workspace_is_reported(void **state)
{
    (void)state;
    struct trial trial = trial_open((struct workload){.product_width = 8}, 2, 1);
    struct matrix in = new_matrix(&trial, ELEMENT_BF16, 8, 8, 1);
    struct matrix out = new_matrix(&trial, ELEMENT_F32, 8, 8, NAN);
    DEVICE_RUN(trial.device, matmul, out, in, in, .scale = 1);
    in = new_matrix(&trial, ELEMENT_F32, 8, 8, 1); /* with AMX either type may need more */
    DEVICE_RUN(trial.device, matmul, out, in, in, .scale = 1);
    expect_shortage(&trial, "matmul");

    trial = trial_open((struct workload){.hessian_width = 8}, 2, 0);
    in = new_matrix(&trial, ELEMENT_BF16, 8, 100, 1);
    out = new_matrix(&trial, ELEMENT_F32, 100, 100, NAN);
    DEVICE_RUN(trial.device, gram, out, in);
    expect_shortage(&trial, "gram");

    trial = trial_open(workload_of(&attention_shapes[0]), 2, 1);
    struct attention_op op = new_attention(&trial, &attention_shapes[0]);
    trial.device->attention(trial.device, &op);
    expect_shortage(&trial, "attention");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmul_is_the_product),
        cmocka_unit_test(a_part_of_a_product_has_the_same_bits),
        cmocka_unit_test(products_hold_at_any_size_and_with_outliers),
        cmocka_unit_test(gram_adds_to_the_lower_triangle),
        cmocka_unit_test(cross_adds_to_a_rectangle),
        cmocka_unit_test(attention_is_the_causal_softmax),
        cmocka_unit_test(attention_passes_on_nan_and_infinity),
        cmocka_unit_test(too_small_a_workspace_is_reported),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
