/* Hessians, and the checks of the operations that read them. */
#include "kernels/selftest/problem.h"

#include <math.h>

/* The Hessians' condition is some thousands, and rounding errors grow by it. */
static const double TOLERANCE_SOLVED = 3e-3;

static float *given_row(const struct exam *exam, struct matrix matrix, int64_t row)
{
    return exam_given(exam, matrix_rows(matrix, row, 1).data);
}

/* H_ij = s_i s_j t(i - j), where t is a sum of positive definite functions. */
struct matrix problem_hessian(struct exam *exam, int64_t width, int flavour)
{
    struct matrix hessian = exam_strided(exam, ELEMENT_F32, width, width, hessian_stride(width));
    float *t = given_row(exam, hessian, width - 1); /* backwards, until it is scaled in its turn */
    for (int64_t distance = 0; distance < width; distance++)
        t[width - 1 - distance] = (float)(exp(-(double)distance / 16) + 0.1 +
                                          0.2 * cos((0.7 + flavour) * (double)distance));
    for (int64_t i = 0; i < width; i++) {
        float *row = given_row(exam, hessian, i);
        for (int64_t j = 0; j <= i; j++)
            row[j] = (float)((4 + (i + flavour) % 4) * (4 + (j + flavour) % 4)) / 32 *
                     t[width - 1 - i + j];
    }
    return hessian;
}

void problem_accept_room(struct exam *exam, struct matrix hessian)
{
    for (int64_t row = 0; row < hessian.rows; row++)
        exam_accept_matrix(
            exam, matrix_columns(matrix_rows(hessian, row, 1), row + 1, hessian.stride - row - 1));
}

struct factor_op problem_make(struct exam *exam, int64_t width, int64_t group, bool with_prior)
{
    struct factor_op op = {.hessian = problem_hessian(exam, width, 0), .scale = 0.8F};
    if (with_prior) {
        op.prior = problem_hessian(exam, width, 1);
        op.prior_scale = 0.25F;
    }
    op.added = exam_vector(exam, width, 0.01F, 0.03F).data;
    op.failed = exam_bytes(exam, sizeof(int32_t));
    op.order = exam_bytes(exam, width * (int64_t)sizeof(int32_t));
    int32_t *order = exam_given(exam, op.order);
    int64_t groups = divide_up(width, group);
    for (int64_t turn = 0; turn < groups; turn++) { /* 7919 is a prime */
        int64_t first = (turn * 7919 + 1) % groups * group, count = min64(group, width - first);
        for (int64_t i = 0; i < count; i++)
            *order++ = (int32_t)(first + (i * 7919 + 3) % count);
    }
    return op;
}

void problem_factor(struct exam *exam, const struct factor_op *op)
{
    if (exam_device(exam))
        exam->device->factor(exam->device, op);
    problem_accept_room(exam, op->hessian);
    exam_accept(exam, op->failed, sizeof(int32_t));
    exam_expect_value(exam, "its failure", *(const int32_t *)exam_found(exam, op->failed) != 0, 0);
}

static void add_product(const struct exam *exam, struct matrix hessian, double scale, double *out,
                        const double *in)
{
    for (int64_t i = 0; i < hessian.rows; i++) {
        const float *row = given_row(exam, hessian, i);
        double sum = row[i] * in[i], scaled = scale * in[i];
        for (int64_t j = 0; j < i; j++) {
            sum += row[j] * in[j];
            out[j] += row[j] * scaled;
        }
        out[i] += scale * sum;
    }
}

void problem_multiply(const struct exam *exam, const struct factor_op *op, double *out,
                      const double *in)
{
    const float *added = exam_given(exam, op->added);
    for (int64_t i = 0; i < op->hessian.rows; i++)
        out[i] = added[i] * in[i];
    add_product(exam, op->hessian, op->scale, out, in);
    add_product(exam, op->prior, op->prior_scale, out, in);
}

/* ---- Checks ---- */

static int64_t row_count(const struct exam *exam)
{
    return exam_size(exam, 7, 261);
}

static int64_t begin(struct exam *exam, int number)
{
    const int64_t widths[] = {exam_size(exam, 531, 1579), 5, exam_size(exam, 128, 1024)};
    int64_t width = widths[number % 3];
    exam_begin(exam, (struct workload){.hessian_width = width, .quantized_rows = row_count(exam)},
               "%lld wide", (long long)width);
    return width;
}

void check_diagonal(struct exam *exam)
{
    for (int i = 0; i < 2; i++) {
        int64_t width = begin(exam, i);
        struct matrix out = exam_vector(exam, width, 5, 6);
        EXAM_RUN(exam, diagonal, out.data, problem_hessian(exam, width, 0));
        exam_expect(exam, out, 0);
    }
}

static void expect_weighed(struct exam *exam, const struct factor_op *op, bool inverse,
                           bool in_place)
{
    struct matrix in = exam_random(exam, ELEMENT_F32, row_count(exam), op->hessian.rows, 1);
    struct matrix out = in_place ? in : exam_blank(exam, ELEMENT_F32, in.rows, in.columns);
    EXAM_RUN(exam, weigh, out, in, op->hessian, op->order, inverse);
    exam_expect(exam, out, inverse ? TOLERANCE_SOLVED : 4 * TOLERANCE_F32);
}

/* Only the device can read its factor, so `weigh` multiplies it out again. */
void check_factor(struct exam *exam)
{
    for (int i = 0; i < 4; i++) {
        struct factor_op op = problem_make(exam, begin(exam, i), 32, i >= 2);
        problem_factor(exam, &op);
        expect_weighed(exam, &op, false, false);
    }
    const float spoilers[] = {-5, NAN, INFINITY};
    for (int i = 0; i < COUNT_OF(spoilers); i++) {
        struct factor_op op = problem_make(exam, begin(exam, 2 * i), 32, false);
        exam_set(exam, op.hessian, 3, 3, spoilers[i]);
        problem_factor(exam, &op);
    }
}

void check_weigh(struct exam *exam)
{
    for (int i = 0; i < 3; i++) {
        struct factor_op op = problem_make(exam, begin(exam, i), 32, false);
        problem_factor(exam, &op);
        for (int kind = 1; kind < 4; kind++)
            expect_weighed(exam, &op, kind / 2, kind % 2);
    }
}

void check_energy(struct exam *exam)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = begin(exam, i);
        struct matrix in = exam_random(exam, ELEMENT_F32, row_count(exam), width, 1);
        struct matrix out = exam_vector(exam, in.rows, 5, 6);
        EXAM_RUN(exam, energy, out.data, in, problem_hessian(exam, width, 0));
        exam_accept_matrix(exam, out);
        double sum = 0;
        for (int64_t row = 0; row < in.rows; row++)
            sum += exam_get(exam, out, 0, row);
        exam_expect_value(exam, "the energy", sum, 3e-3 * sum);
    }
}
