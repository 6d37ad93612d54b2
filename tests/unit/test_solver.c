/* The solver's operations in every variant, against textbook arithmetic in double precision. */
#include <math.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "tests/unit/solver_problem.h"
#include "tests/unit/solver_reference.h"

static void check_parameters(const struct problem *p, const double *targets, int64_t group)
{
    static const double precisions[] = {
        [ELEMENT_F32] = 0, [ELEMENT_BF16] = 0x1p-8, [ELEMENT_F16] = 0x1p-11};
    int64_t size = p->width / p->groups;
    float scale = p->scales[group], zero = p->zeros[group];
    double wanted = reference_scale(&p->grid, targets, size);
    assert_true(fabs(scale - wanted) <= (precisions[p->grid.scale_type] + 3e-4) * wanted);
    assert_true(p->grid.scale_type != ELEMENT_BF16 || bf16_to_float(float_to_bf16(scale)) == scale);
    assert_true(p->grid.scale_type != ELEMENT_F16 || f16_to_float(float_to_f16(scale)) == scale);
    assert_true(zero == rintf(zero));
    assert_true(fabs(zero - reference_zero(&p->grid, targets, size, scale)) < 0.51);
}

/*
 * Follows the paper along one row, checking each of the solver's choices and then adopting it, so
 * that a near tie does not part the two. Returns the loss, the sum of ((u - Q) / C_jj)^2.
 */
static double follow_row(const struct problem *p, const double *factor, int64_t row)
{
    int64_t size = p->width / p->groups;
    double *targets = NEW(double, p->width), loss = 0;
    assert_non_null(targets);
    for (int64_t step = 0; step < p->width; step++)
        targets[step] = p->weights[row * p->stride + p->order[step]];
    for (int64_t step = 0; step < p->width; step++) {
        int64_t column = p->order[step], group = row * p->groups + column / size;
        if (step % size == 0)
            check_parameters(p, targets + step, group);
        float scale = p->scales[group], zero = p->zeros[group];
        float code = p->codes[row * p->width + column], value = (code - zero) * scale;
        double wanted = fmin(fmax(targets[step] / scale + zero, 0), (1 << p->grid.bits) - 1);
        assert_true(fabs(code - wanted) < (factor ? 0.51 : 0.5001));
        int64_t at = row * p->stride + column;
        assert_true(p->errors[at] == p->weights[at] - value);
        if (!factor)
            continue;
        double error = (targets[step] - value) / factor[step * p->width + step];
        loss += error * error;
        for (int64_t later = step + 1; later < p->width; later++)
            targets[later] -= error * factor[step * p->width + later];
    }
    free(targets);
    return loss;
}

static double hessian_element(const struct problem *p, int64_t i, int64_t j)
{
    return *element(p, p->hessian, i, j);
}

/* e M e', for a row's errors and the M whose lower triangle is given. */
static double weighed_errors(const struct problem *p, int64_t row,
                             double (*lower)(const struct problem *, int64_t, int64_t))
{
    const float *errors = p->errors + row * p->stride;
    double sum = 0;
    for (int64_t i = 0; i < p->width; i++)
        for (int64_t j = 0; j <= i; j++)
            sum += (i == j ? 1.0 : 2.0) * errors[i] * errors[j] * lower(p, i, j);
    return sum;
}

/*
 * Checks the energy of all rows, and returns it. Rounding the errors to bf16 adds noise that the
 * Hessian's diagonal weighs, and the noise's sum with the errors averages out over the rows.
 */
static double check_energy(const struct problem *p)
{
    double wanted = 0, found = 0, noise = 0;
    for (int64_t row = 0; row < p->rows; row++) {
        for (int64_t i = 0; i < p->width; i++)
            noise += pow(0x1p-9 * p->errors[row * p->stride + i], 2) * hessian_element(p, i, i);
        wanted += weighed_errors(p, row, hessian_element);
        found += p->energies[row];
    }
    assert_true(fabs(found - wanted) < 2 * noise + 4 * sqrt(noise * wanted / (double)p->rows));
    return found;
}

static const struct shape {
    int64_t rows, width;
    struct grid grid;
} shapes[] = {
    {70, 384, INTEGERS(4, 128, true, ELEMENT_BF16)}, {33, 320, INTEGERS(3, 32, false, ELEMENT_F16)},
    {32, 300, INTEGERS(2, 150, false, ELEMENT_F32)}, {5, 273, INTEGERS(8, 0, true, ELEMENT_F32)},
    {40, 147, INTEGERS(5, 7, true, ELEMENT_F16)},    {3, 64, INTEGERS(6, 64, false, ELEMENT_BF16)},
    {1, 3, INTEGERS(7, 0, false, ELEMENT_F32)},
};

static void rounding_takes_the_nearest_point(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        struct problem p = new_problem(shapes[i].rows, shapes[i].width, shapes[i].grid, 2);
        quantize(&p, false);
        for (int64_t row = 0; row < p.rows; row++)
            follow_row(&p, NULL, row);
        free_problem(&p);
    }
}

static void the_sweep_is_gptq(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        struct problem p = new_problem(shapes[i].rows, shapes[i].width, shapes[i].grid, 2);
        p.prior = i % 2 ? new_hessian(&p, 20, 3) : NULL;
        p.prior_scale = 0.02F;
        assert_true(factor(&p));
        quantize(&p, true);
        double *reference = new_reference_factor(&p);
        for (int64_t row = 0; row < p.rows; row++) {
            double loss = follow_row(&p, reference, row);
            assert_true(fabs(weighed_errors(&p, row, target_element) - loss) < 1e-5 * loss);
        }
        check_energy(&p);
        free(reference);
        free_problem(&p);
    }
}

/* |in A - product|^2 / |product|^2, for one row */
static double product_error(const struct problem *p, const float *in, const float *product)
{
    double squared_error = 0, whole = 0;
    for (int64_t j = 0; j < p->width; j++) {
        double sum = -product[j];
        for (int64_t i = 0; i < p->width; i++)
            sum += in[i] * target_element(p, i, j);
        squared_error += sum * sum;
        whole += (double)product[j] * product[j];
    }
    return squared_error / whole;
}

static void apply_factor_multiplies_and_solves(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        struct problem p = new_problem(shapes[i].rows, shapes[i].width, shapes[i].grid, 2);
        struct matrix in = {buffer_of(p.weights), ELEMENT_F32, p.rows, p.width, p.stride}, out = in;
        const float *given = p.weights + (p.rows - 1) * p.stride;
        const float *found = p.errors + (p.rows - 1) * p.stride;
        out.data = buffer_of(p.errors);
        assert_true(factor(&p));
        DEVICE_RUN(p.device, apply_factor, out, in, hessian_of(&p, p.hessian), buffer_of(p.order),
                   false);
        assert_true(product_error(&p, given, found) < 1e-9);
        DEVICE_RUN(p.device, apply_factor, out, in, hessian_of(&p, p.hessian), buffer_of(p.order),
                   true);
        assert_true(product_error(&p, found, given) < 1e-6);
        free_problem(&p);
    }
}

/* Too wide for the reference. The products are cut into chunks here. */
static void a_wide_sweep_beats_rounding(void **state)
{
    (void)state;
    struct problem p = new_problem(2, 2144, shapes[1].grid, 2);
    quantize(&p, false);
    double rounded = check_energy(&p);
    assert_true(factor(&p));
    quantize(&p, true);
    assert_true(check_energy(&p) < 0.5 * rounded);
    /* The sweep's own account of its loss shows what long sums in bf16 have let slip. */
    for (int64_t row = 0; row < p.rows; row++)
        assert_true(fabs(p.losses[row] / weighed_errors(&p, row, target_element) - 1) < 2e-3);
    free_problem(&p);
}

/* The rows share a large mean, which would add up if their signs were not mixed. */
static void the_energy_of_many_rows_is_estimated(void **state)
{
    (void)state;
    struct problem p = new_problem(1101, 288, shapes[1].grid, 2);
    struct matrix rows = {buffer_of(p.errors), ELEMENT_F32, p.rows, p.width, p.stride};
    double wanted = 0, found = 0;
    memcpy(p.errors, p.weights, (size_t)(p.rows * p.stride) * sizeof(float));
    DEVICE_RUN(p.device, energy, buffer_of(p.energies), rows, hessian_of(&p, p.hessian), false);
    for (int64_t row = 0; row < p.rows; row++) {
        wanted += weighed_errors(&p, row, hessian_element);
        found += p.energies[row];
    }
    /* Two standard deviations of the worst case, in which H has one direction. */
    assert_true(fabs(found / wanted - 1) < 2 * sqrt(2.0 / ENERGY_ROWS));
    /* Every row counts, so one that outweighs the rest is never missed. */
    for (int64_t i = 0; i < p.width; i++)
        p.errors[1100 * p.stride + i] *= 1e4F;
    DEVICE_RUN(p.device, energy, buffer_of(p.energies), rows, hessian_of(&p, p.hessian), false);
    found = p.energies[0] * (double)p.rows;
    assert_true(fabs(found / weighed_errors(&p, 1100, hessian_element) - 1) < 0.01);
    free_problem(&p);
}

static void a_sweeps_errors_need_fewer_terms(void **state)
{
    (void)state;
    struct problem p = new_problem(601, 288, shapes[1].grid, 2);
    struct matrix rows = {buffer_of(p.errors), ELEMENT_F32, p.rows, p.width, p.stride};
    double wanted = 0;
    assert_true(factor(&p));
    quantize(&p, true);
    DEVICE_RUN(p.device, energy, buffer_of(p.energies), rows, hessian_of(&p, p.hessian), true);
    for (int64_t row = 0; row < p.rows; row++)
        wanted += weighed_errors(&p, row, hessian_element);
    assert_true(fabs(p.energies[0] * (double)p.rows / wanted - 1) < 0.04);
    free_problem(&p);
}

/* One thread takes these strips in bundles, where the CPU has bf16, and three take them singly. */
static void threads_and_addresses_change_nothing(void **state)
{
    (void)state;
    struct problem one = new_problem(270, 2080, shapes[1].grid, 1);
    struct problem three = new_problem(270, 2080, shapes[1].grid, 3);
    assert_true(factor(&one) && factor(&three));
    assert_memory_equal(one.hessian, three.hessian, 2080 * hessian_stride(2080) * sizeof(float));
    for (int sweep = 0; sweep < 2; sweep++) {
        quantize(&one, sweep);
        quantize(&three, sweep);
        assert_memory_equal(one.codes, three.codes, one.rows * one.width);
        assert_memory_equal(one.scales, three.scales, one.rows * one.groups * sizeof(float));
        assert_memory_equal(one.zeros, three.zeros, one.rows * one.groups * sizeof(float));
        assert_memory_equal(one.energies, three.energies, one.rows * sizeof(float));
    }
    free_problem(&one);
    free_problem(&three);
}

static void a_failed_factor_can_be_tried_again(void **state)
{
    (void)state;
    struct problem p = new_problem(1, 256, shapes[0].grid, 2);
    float *whole = new_hessian(&p, 100, 1), diagonal[256];
    memset(p.added, 0, sizeof diagonal);
    assert_false(factor(&p)); /* fewer tokens than columns */
    DEVICE_RUN(p.device, diagonal, buffer_of(diagonal), hessian_of(&p, p.hessian));
    for (int64_t i = 0; i < p.width; i++) {
        assert_true(diagonal[i] == *element(&p, whole, i, i));
        p.added[i] = 0.1F;
    }
    assert_true(factor(&p));
    for (int64_t i = 0; i < p.width; i++)
        assert_memory_equal(element(&p, p.hessian, i, 0), element(&p, whole, i, 0),
                            (size_t)(i + 1) * sizeof(float));
    const float bad[] = {NAN, INFINITY, -1e9F};
    for (int i = 0; i < 2 * COUNT_OF(bad); i++) {
        float *place = element(&p, p.hessian, 200, i % 2 ? 200 : 3), good = *place;
        *place = bad[i / 2];
        assert_false(factor(&p));
        *place = good;
    }
    free(whole);
    free_problem(&p);
}

static void check_degenerate_rows(struct grid grid, bool sweep)
{
    const float levels[] = {0, 1e-30F, 1e-44F, 0.25F, -0.25F, 1e7F, 0.5F};
    enum { HUGE_ROW = 5, NAN_ROW = 6 };
    struct problem p = new_problem(COUNT_OF(levels), 64, grid, 1);
    for (int64_t at = 0; at < p.rows * p.stride; at++)
        p.weights[at] = levels[at / p.stride];
    p.weights[NAN_ROW * p.stride + 9] = NAN;
    assert_true(factor(&p));
    quantize(&p, sweep);
    for (int64_t at = 0; at < HUGE_ROW * p.groups; at++)
        assert_true(isfinite(p.scales[at]) && p.scales[at] > 0);
    for (int64_t at = 0; at < p.rows * p.width; at++) {
        int64_t row = at / p.width;
        assert_true(p.codes[at] < 16);
        float error = p.errors[row * p.stride + at % p.width];
        if (row < HUGE_ROW) /* a sweep moves weights on purpose */
            assert_true(fabsf(error) <= (sweep ? 100 : 1) * fabsf(levels[row]));
    }
    float first_scale = p.scales[HUGE_ROW * p.groups + p.order[0] / grid.group];
    assert_int_equal(isinf(first_scale) != 0, grid.scale_type == ELEMENT_F16);
    assert_true(isnan(p.errors[NAN_ROW * p.stride + 9]) && isnan(p.energies[NAN_ROW]));
    free_problem(&p);
}

static void degenerate_groups_get_usable_scales(void **state)
{
    (void)state;
    for (enum element type = ELEMENT_F32; type <= ELEMENT_F16; type++)
        for (int choice = 0; choice < 4; choice++)
            check_degenerate_rows((struct grid)INTEGERS(4, 32, choice & 1, type), choice & 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounding_takes_the_nearest_point),
        cmocka_unit_test(the_sweep_is_gptq),
        cmocka_unit_test(apply_factor_multiplies_and_solves),
        cmocka_unit_test(a_wide_sweep_beats_rounding),
        cmocka_unit_test(the_energy_of_many_rows_is_estimated),
        cmocka_unit_test(a_sweeps_errors_need_fewer_terms),
        cmocka_unit_test(threads_and_addresses_change_nothing),
        cmocka_unit_test(a_failed_factor_can_be_tried_again),
        cmocka_unit_test(degenerate_groups_get_usable_scales),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
