/* Hessians, and the checks of the operations that read them. */
#include "kernels/selftest/problem.h"

#include <math.h>

/* The Hessians' condition is some thousands, and rounding errors grow by it. */
static const double TOLERANCE_SOLVED = 3e-3;

static float *given_row(const struct selftest *test, struct matrix matrix, int64_t row)
{
    return selftest_given(test, matrix_rows(matrix, row, 1).data);
}

/* H_ij = s_i s_j t(i - j), where t is a sum of positive definite functions. */
struct matrix problem_hessian(struct selftest *test, int64_t width, int variation)
{
    struct matrix hessian =
        selftest_strided(test, ELEMENT_F32, width, width, hessian_stride(width));
    float *t = given_row(test, hessian, width - 1); /* backwards, until it is scaled in its turn */
    for (int64_t distance = 0; distance < width; distance++)
        t[width - 1 - distance] = (float)(exp(-(double)distance / 16) + 0.1 +
                                          0.2 * cos((0.7 + variation) * (double)distance));
    for (int64_t i = 0; i < width; i++) {
        float *row = given_row(test, hessian, i);
        for (int64_t j = 0; j <= i; j++)
            row[j] = (float)((4 + (i + variation) % 4) * (4 + (j + variation) % 4)) / 32 *
                     t[width - 1 - i + j];
    }
    return hessian;
}

void problem_accept_factor(struct selftest *test, struct matrix hessian)
{
    for (int64_t row = 0; row < hessian.rows; row++)
        selftest_accept_matrix(
            test, matrix_columns(matrix_rows(hessian, row, 1), row + 1, hessian.stride - row - 1));
}

struct factor_op problem_make(struct selftest *test, int64_t width, int64_t group, bool with_prior)
{
    struct factor_op op = {.hessian = problem_hessian(test, width, 0), .scale = 0.8F};
    if (with_prior) {
        op.prior = problem_hessian(test, width, 1);
        op.prior_scale = 0.25F;
    }
    op.added = selftest_vector(test, width, 0.01F, 0.03F).data;
    op.failed = selftest_bytes(test, sizeof(int32_t));
    op.order = selftest_bytes(test, width * (int64_t)sizeof(int32_t));
    int32_t *order = selftest_given(test, op.order);
    int64_t groups = group < 0 ? 0 : divide_up(width, group);
    for (int64_t i = 0; group < 0 && i < width; i++)
        order[i] = (int32_t)tied_column((int)-group, (width - 1 - i) ^ 0x58);
    for (int64_t turn = 0; turn < groups; turn++) { /* 7919 is a prime */
        int64_t first = (turn * 7919 + 1) % groups * group, count = min64(group, width - first);
        for (int64_t i = 0; i < count; i++)
            *order++ = (int32_t)(first + (i * 7919 + 3) % count);
    }
    return op;
}

static void expect_verdict(struct selftest *test, const struct factor_op *op)
{
    problem_accept_factor(test, op->hessian);
    selftest_accept(test, op->failed, sizeof(int32_t));
    selftest_expect_value(test, "its failure",
                          *(const int32_t *)selftest_found(test, op->failed) != 0, 0);
}

void problem_factor(struct selftest *test, const struct factor_op *op)
{
    if (selftest_device(test))
        test->device->factor(test->device, op);
    expect_verdict(test, op);
}

static void add_product(const struct selftest *test, struct matrix hessian, double scale,
                        double *out, const double *in)
{
    for (int64_t i = 0; i < hessian.rows; i++) {
        const float *row = given_row(test, hessian, i);
        double sum = row[i] * in[i], scaled = scale * in[i];
        for (int64_t j = 0; j < i; j++) {
            sum += row[j] * in[j];
            out[j] += row[j] * scaled;
        }
        out[i] += scale * sum;
    }
}

void problem_multiply(const struct selftest *test, const struct factor_op *op, double *out,
                      const double *in)
{
    const float *added = selftest_given(test, op->added);
    for (int64_t i = 0; i < op->hessian.rows; i++)
        out[i] = added[i] * in[i];
    add_product(test, op->hessian, op->scale, out, in);
    add_product(test, op->prior, op->prior_scale, out, in);
}

/* ---- Checks ---- */

static int64_t row_count(const struct selftest *test)
{
    return selftest_size(test, 7, 261);
}

static int64_t begin(struct selftest *test, int number)
{
    const int64_t widths[] = {selftest_size(test, 531, 1579), 5, selftest_size(test, 128, 1024)};
    int64_t width = widths[number % 3];
    selftest_begin(test,
                   (struct workload){.hessian_width = width, .quantized_rows = row_count(test)},
                   "%lld wide", (long long)width);
    return width;
}

void check_diagonal(struct selftest *test)
{
    for (int i = 0; i < 2; i++) {
        int64_t width = begin(test, i);
        struct matrix out = selftest_vector(test, width, 5, 6);
        SELFTEST_RUN(test, diagonal, out.data, problem_hessian(test, width, 0));
        selftest_expect(test, out, 0);
    }
}

static void expect_applied(struct selftest *test, const struct factor_op *op, bool inverse,
                           bool in_place)
{
    struct matrix in = selftest_random(test, ELEMENT_F32, row_count(test), op->hessian.rows, 1);
    struct matrix out = in_place ? in : selftest_blank(test, ELEMENT_F32, in.rows, in.columns);
    SELFTEST_RUN(test, apply_factor, out, in, op->hessian, op->order, inverse);
    selftest_expect(test, out, inverse ? TOLERANCE_SOLVED : 4 * TOLERANCE_F32);
}

/* Only the device can read its factor, so `apply_factor` multiplies it out again. */
void check_factor(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        struct factor_op op = problem_make(test, begin(test, i), 32, i >= 2);
        problem_factor(test, &op);
        expect_applied(test, &op, false, false);
    }
    const float bad_pivots[] = {-5, NAN, INFINITY};
    for (int i = 0; i < COUNT_OF(bad_pivots); i++) {
        struct factor_op op = problem_make(test, begin(test, 2 * i), 32, false);
        selftest_set(test, op.hessian, 3, 3, bad_pivots[i]);
        problem_factor(test, &op);
    }
}

/* The first of each batch has no factor, and must not spoil its neighbours'. */
static void check_experts_factors(struct selftest *test, int count, int64_t width)
{
    struct workload workload = {
        .hessian_width = width, .quantized_rows = row_count(test), .of_experts = true};
    struct factor_op ops[MOST_CHECKED];
    selftest_begin(test, workload, "%d of experts, %lld wide", count, (long long)width);
    for (int i = 0; i < count; i++) {
        ops[i] = problem_make(test, width, 32, i == 2);
        ops[i].scale += 0.1F * (float)i;
        ops[i].of_expert = true;
    }
    selftest_set(test, ops->hessian, 3, 3, count % 2 ? NAN : -5);
    if (selftest_device(test))
        device_factor_batch(test->device, ops, count);
    for (int i = 0; i < count; i++)
        expect_verdict(test, &ops[i]);
    for (int i = 1; i < count; i++)
        expect_applied(test, &ops[i], false, false);
}

void check_factor_batch(struct selftest *test)
{
    check_experts_factors(test, 2, selftest_size(test, 531, 1579));
    check_experts_factors(test, MOST_CHECKED, selftest_size(test, 21, 320));
}

void check_apply_factor(struct selftest *test)
{
    for (int i = 0; i < 3; i++) {
        struct factor_op op = problem_make(test, begin(test, i), 32, false);
        problem_factor(test, &op);
        for (int kind = 1; kind < 4; kind++)
            expect_applied(test, &op, kind / 2, kind % 2);
    }
}

void check_energy(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = begin(test, i);
        int64_t rows = min64(row_count(test), ENERGY_ROWS);
        struct matrix in = selftest_random(test, ELEMENT_F32, rows, width, 1);
        struct matrix out = selftest_vector(test, in.rows, 5, 6);
        SELFTEST_RUN(test, energy, out.data, in, problem_hessian(test, width, 0), false);
        selftest_accept_matrix(test, out);
        double sum = 0;
        for (int64_t row = 0; row < in.rows; row++)
            sum += selftest_get(test, out, 0, row);
        selftest_expect_value(test, "the energy", sum, 3e-3 * sum);
    }
}
