/* Checks of the matrix products and of attention. */
#include <math.h>
#include <string.h>

#include "kernels/selftest/problem.h"

/* Tensor cores truncate as they sum, and one CPU variant multiplies bf16 as 16-bit integers. */
static const double TOLERANCE_BF16_PRODUCT = 3e-3;

struct shape {
    int64_t tokens, outputs, inputs;
};

static struct shape begin_product(struct selftest *test, int number)
{
    static const struct shape small[] = {{37, 45, 203}, {1, 3, 5}, {64, 48, 128}};
    static const struct shape large[] = {{1031, 515, 1283}, {3, 2049, 1030}, {512, 1024, 1536}};
    struct shape shape = (test->large ? large : small)[number % 3];
    struct workload workload = {.tokens = shape.tokens,
                                .product_width = shape.inputs,
                                .hessian_width = shape.inputs,
                                .crossed_width = shape.outputs + shape.inputs};
    selftest_begin(test, workload, "%lld tokens, %lld by %lld", (long long)shape.tokens,
                   (long long)shape.outputs, (long long)shape.inputs);
    /* Models' rows are aligned, and cuBLAS may have no kernel for others on a new card. */
    test->aligns_bf16 = !test->large;
    return shape;
}

void check_matmul(struct selftest *test)
{
    for (int i = 0; i < 12; i++) {
        struct shape shape = begin_product(test, i);
        enum element type = i < 6 ? ELEMENT_BF16 : ELEMENT_F32;
        bool accumulate = i % 4 > 1, biased = i % 5 % 2;
        struct matmul_op op = {.scale = i % 2 ? 1 : -0.3F, .accumulate = accumulate};
        op.in = selftest_random(test, type, shape.tokens, shape.inputs, 1);
        op.weights = selftest_random(test, type, shape.outputs, shape.inputs, 1);
        op.bias = biased ? selftest_vector(test, shape.outputs, -3, 3).data : op.bias;
        op.out = accumulate ? selftest_random(test, ELEMENT_F32, shape.tokens, shape.outputs, 3)
                            : selftest_blank(test, ELEMENT_F32, shape.tokens, shape.outputs);
        SELFTEST_RUN(test, matmul, op.out, op.in, op.weights, op.bias, op.scale, op.accumulate);
        selftest_expect(test, op.out, type == ELEMENT_F32 ? TOLERANCE_F32 : TOLERANCE_BF16_PRODUCT);
    }
}

void check_gram(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        struct shape shape = begin_product(test, i);
        struct matrix hessian = problem_hessian(test, shape.inputs, 0);
        struct matrix in = selftest_random(test, ELEMENT_BF16, shape.tokens, shape.inputs, 1);
        SELFTEST_RUN(test, gram, hessian, in);
        problem_accept_factor(test, hessian);
        for (int64_t row = 0; row < hessian.rows; row++)
            selftest_expect(test, matrix_columns(matrix_rows(hessian, row, 1), 0, row + 1),
                            TOLERANCE_BF16_PRODUCT);
    }
}

void check_cross(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        struct shape shape = begin_product(test, i);
        struct matrix out = selftest_random(test, ELEMENT_F32, shape.outputs, shape.inputs, 1);
        struct matrix a = selftest_random(test, ELEMENT_BF16, shape.tokens, shape.outputs, 1);
        struct matrix b = selftest_random(test, ELEMENT_BF16, shape.tokens, shape.inputs, 1);
        SELFTEST_RUN(test, cross, out, a, b);
        selftest_expect(test, out, TOLERANCE_BF16_PRODUCT);
    }
}

void check_attention(struct selftest *test)
{
    static const struct {
        int64_t heads, kv_heads, head_size, value_size, window;
    } shapes[] = {{4, 2, 64, 64, 0}, {3, 1, 24, 10, 0}, {2, 2, 192, 128, 5}, {6, 2, 8, 8, 33}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int32_t longest = (int32_t)selftest_size(test, i % 2 ? 70 : 19, i % 2 ? 2100 : 600);
        const int32_t starts[] = {0,           8, 9, 10, 10 + longest, 19 + longest, 27 + longest,
                                  28 + longest};
        int64_t samples = COUNT_OF(starts) - 1, tokens = starts[samples];
        int64_t heads = shapes[i].heads, kv_heads = shapes[i].kv_heads;
        int64_t size = shapes[i].head_size, value_size = shapes[i].value_size;
        struct workload workload = {.tokens = tokens,
                                    .longest_sample = longest,
                                    .head_size = size,
                                    .value_size = value_size};
        selftest_begin(test, workload, "%lld heads of %lld, window %lld", (long long)heads,
                       (long long)size, (long long)shapes[i].window);
        struct matrix q = selftest_random(test, ELEMENT_F32, tokens, heads * size, 1);
        struct matrix k = selftest_random(test, ELEMENT_F32, tokens, kv_heads * size, 1);
        struct matrix v = selftest_random(test, ELEMENT_F32, tokens, kv_heads * value_size, 1);
        struct matrix out = selftest_blank(test, ELEMENT_BF16, tokens, heads * value_size);
        struct buffer sinks =
            i == 3 ? selftest_vector(test, heads, -2, 4).data : (struct buffer){0};
        struct buffer given = selftest_bytes(test, sizeof starts);
        memcpy(selftest_given(test, given), starts, sizeof starts);
        SELFTEST_RUN(test, attention, out, q, k, v, given, samples, longest, heads, kv_heads,
                     shapes[i].window, 4 / sqrtf((float)size), sinks, i % 2 ? starts : NULL);
        for (int64_t token = 0; token < tokens; token++)
            selftest_expect(test, matrix_rows(out, token, 1), TOLERANCE_ATTENTION);
    }
}
