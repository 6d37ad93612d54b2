/* Every grid at every search level, with and without a factor, in every variant. */
#include <math.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "kernels/grid_fit.h"
#include "tests/unit/grid_reference.h"
#include "tests/unit/solver_problem.h"

enum { ROWS = 6 };

#define SIGNED(bits_, group_)                                                                      \
    SYMMETRIC_GRID(GRID_INTEGER, bits_, group_, .scale_type = ELEMENT_BF16, .signed_scales = true)

/* Some rows end in a short group, and some groups are too long to be polished or tried whole. */
static const struct shape {
    int64_t width;
    struct grid grid;
} shapes[] = {
    {192, SIGNED(4, 64)},
    {300, SIGNED(3, 0)},
    {340, INTEGERS(2, 150, false, ELEMENT_F16)},
    {256, INTEGERS(4, 128, false, ELEMENT_F32)},
    {68, INTEGERS(3, 7, true, ELEMENT_F16)},
    {96, GRID_Q8_0},
    {96, GRID_Q4_0},
    {96, GRID_Q4_1},
    {96, GRID_Q5_0},
    {96, GRID_Q5_1},
    {256, GRID_Q2_K},
    {256, GRID_Q3_K},
    {512, GRID_Q4_K},
    {256, GRID_Q5_K},
    {256, GRID_Q6_K},
    {96, GRID_IQ4_NL},
    {256, GRID_IQ4_XS},
    {96, GRID_MLC(4, 32, ELEMENT_F32)},
    {128, GRID_MLC(3, 40, ELEMENT_F16)},
    {128, GRID_MLX(4, 64, ELEMENT_BF16)},
    {128, GRID_MLX(6, 32, ELEMENT_BF16)},
    {128, GRID_QQQ_CHANNEL},
    {256, GRID_QQQ_GROUP(128)},
    {128, GRID_HQQ(1, 16, ELEMENT_F16)},
    {128, GRID_HQQ(4, 64, ELEMENT_BF16)},
    {100, GRID_FP8_CHANNEL(ELEMENT_BF16)},
    {200, GRID_FP8_BLOCK(ELEMENT_F32)},
    {96, GRID_NVFP4},
    {256, GRID_IQ3_K},
    {256, GRID_IQ4_KS},
};

#define FOR_SHAPES(shape) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                         \
    for (const struct shape *shape = shapes; (shape) < shapes + COUNT_OF(shapes); (shape)++)

/* Bell-shaped weights, since clipping does nothing for uniform ones. It comes factored. */
static struct problem open_problem(const struct shape *shape, int64_t rows, int threads)
{
    struct problem p = new_problem(rows, shape->width, shape->grid, threads);
    uint64_t seed = 5;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < p.width; column++) {
            double sum = uniform(&seed) + uniform(&seed) + uniform(&seed);
            p.weights[row * p.stride + column] = (float)(0.02 * sum * (1 + sum * sum / 9));
        }
    p.tensor_scale = grid_tensor_scale(0.12F);
    assert_true(factor(&p));
    return p;
}

static void add_cross_term(struct problem *p)
{
    uint64_t seed = 6;
    p->cross_term = NEW(float, p->rows * p->stride);
    assert_non_null(p->cross_term);
    for (int64_t row = 0; row < p->rows; row++)
        for (int64_t column = 0; column < p->width; column++)
            p->cross_term[row * p->stride + column] = (float)(0.003 * uniform(&seed));
}

static void add_importance(struct problem *p, double size)
{
    uint64_t seed = 7;
    p->importance = NEW(float, p->width);
    assert_non_null(p->importance);
    for (int64_t column = 0; column < p->width; column++)
        p->importance[column] = column % 29 ? (float)(size * exp(4 * uniform(&seed))) : 0;
}

static struct stored_group stored_at(const struct problem *p, int64_t row, int64_t column)
{
    int64_t at = row * p->groups + column / grid_group_size(&p->grid, p->width);
    int64_t count = grid_unit_count(&p->grid, p->width);
    struct stored_group group = {.scale = p->scales[at], .zero = p->zeros[at]};
    if (count)
        memcpy(group.units, p->units + row * count + grid_unit_index(&p->grid, column),
               sizeof group.units);
    return group;
}

/* The file can hold the row, and decodes it to W less the errors. */
static void check_row(const struct problem *p, int64_t row)
{
    for (int64_t column = 0; column < p->width; column++) {
        struct stored_group group = stored_at(p, row, column);
        int code = p->codes[row * p->width + column];
        if (column % grid_group_size(&p->grid, p->width) == 0)
            assert_true(reference_is_storable(&p->grid, group));
        assert_true(code < reference_code_count(&p->grid));
        float decoded = grid_weight(&p->grid, (struct grid_parameters){group.scale, group.zero},
                                    group.units[0], (uint8_t)code);
        assert_true(decoded == reference_weight(&p->grid, group, code));
        int64_t at = row * p->stride + column;
        assert_true(p->errors[at] == p->weights[at] - decoded);
    }
}

static void run(struct problem *p, bool sweep, enum search_level search_level)
{
    p->search_level = search_level;
    quantize(p, sweep);
    for (int64_t row = 0; row < p->rows; row++)
        check_row(p, row);
}

/* Returns the chosen weight. Bytes and MLC's f16 round twice, which can cost part of a step. */
static double check_nearest(const struct problem *p, int64_t row, int64_t column, double target)
{
    struct stored_group group = stored_at(p, row, column);
    double chosen = reference_weight(&p->grid, group, p->codes[row * p->width + column]);
    double slack = p->grid.scaling == SCALING_BYTES ? group.units[0] : 0.02 * fabsf(group.scale);
    for (int code = 0; code < reference_code_count(&p->grid); code++)
        assert_false(fabs(reference_weight(&p->grid, group, code) - target) + slack <
                     fabs(chosen - target));
    return chosen;
}

static double rounding_loss(const struct problem *p, const float *importance)
{
    double loss = 0;
    for (int64_t row = 0; row < p->rows; row++)
        for (int64_t column = 0; column < p->width; column++) {
            double error = p->errors[row * p->stride + column];
            loss += (importance ? importance[column] : 1) * error * error;
        }
    return loss;
}

/* (V - Q) A (V - Q)', less the constant C inverse(A) C', with C the cross term. */
static double sweep_loss(const struct problem *p, int64_t row)
{
    const float *errors = p->errors + row * p->stride;
    double loss = 0;
    for (int64_t i = 0; i < p->width; i++) {
        double sum = p->cross_term ? p->cross_term[row * p->stride + i] : 0;
        for (int64_t j = 0; j < i; j++)
            sum += target_element(p, i, j) * errors[j];
        loss += errors[i] * (2 * sum + target_element(p, i, i) * errors[i]);
    }
    return loss;
}

static double total_sweep_loss(const struct problem *p)
{
    double loss = 0;
    for (int64_t row = 0; row < p->rows; row++)
        loss += sweep_loss(p, row);
    return loss;
}

static bool has_search(const struct grid *grid)
{
    return grid->scaling != SCALING_BLOCK;
}

static void rounding_takes_the_nearest_point(void **state)
{
    (void)state;
    FOR_SHAPES (shape) {
        struct problem p = open_problem(shape, ROWS, 2);
        for (enum search_level search_level = SEARCH_DEFAULT; search_level <= SEARCH_SCALES;
             search_level++) {
            run(&p, false, search_level);
            for (int64_t column = 0; column < p.width; column++)
                check_nearest(&p, 1, column, p.weights[p.stride + column]);
        }
        free_problem(&p);
    }
}

static void search_and_importance_lower_their_losses(void **state)
{
    (void)state;
    FOR_SHAPES (shape) {
        if (!has_search(&shape->grid))
            continue;
        struct problem p = open_problem(shape, ROWS, 1), weighted = open_problem(shape, ROWS, 1);
        run(&p, false, SEARCH_DEFAULT);
        double plain = rounding_loss(&p, NULL);
        run(&p, false, SEARCH_SCALES);
        assert_true(rounding_loss(&p, NULL) <
                    (p.grid.default_fit == DEFAULT_FIT_SEARCH ? 1.04 : 0.99) * plain);
        add_importance(&weighted, shape->grid.bits % 2 ? 1e-25 : 1e25);
        run(&weighted, false, SEARCH_SCALES);
        assert_true(rounding_loss(&weighted, weighted.importance) <
                    0.99 * rounding_loss(&p, weighted.importance));
        free_problem(&p);
        free_problem(&weighted);
    }
}

/* Q4_0's least loss on one group, over 2000 scales of either sign. */
static double exhaustive_loss(const float *weights, const float *importance)
{
    double largest = 0, least = INFINITY;
    for (int i = 0; i < 32; i++)
        largest = fmax(largest, fabsf(weights[i]));
    for (int step = -1000; step < 1000; step++) {
        double scale = largest / 4 * (step + 0.5) / 1000, loss = 0;
        for (int i = 0; i < 32; i++) {
            double error = weights[i] - scale * fmin(fmax(rint(weights[i] / scale), -8), 7);
            loss += importance[i] * error * error;
        }
        least = fmin(least, loss);
    }
    return least;
}

static void the_search_comes_near_an_exhaustive_one(void **state)
{
    (void)state;
    struct problem p = open_problem(&(struct shape){128, GRID_Q4_0}, 12, 1);
    add_importance(&p, 1);
    run(&p, false, SEARCH_SCALES);
    double least = 0;
    for (int64_t row = 0; row < p.rows; row++)
        for (int64_t first = 0; first < p.width; first += 32)
            least += exhaustive_loss(p.weights + row * p.stride + first, p.importance + first);
    assert_true(rounding_loss(&p, p.importance) < 1.03 * least);
    free_problem(&p);
}

/* Follows the paper from V = W + cross_term C'C, checking each choice and then adopting it. */
static void follow_row(const struct problem *p, const double *factor, int64_t row)
{
    int64_t width = p->width;
    double targets[512];
    for (int64_t step = 0; step < width; step++)
        targets[step] = p->weights[row * p->stride + p->order[step]];
    for (int64_t step = 0; step < width; step++) {
        double sum = 0;
        for (int64_t later = step; later < width; later++)
            sum += factor[step * width + later] * p->cross_term[row * p->stride + p->order[later]];
        for (int64_t later = step; later < width; later++)
            targets[later] += factor[step * width + later] * sum;
    }
    for (int64_t step = 0; step < width; step++) {
        double error = targets[step] - check_nearest(p, row, p->order[step], targets[step]);
        for (int64_t later = step + 1; later < width; later++)
            targets[later] -= error / factor[step * width + step] * factor[step * width + later];
    }
}

static void a_sweep_with_a_cross_term_is_gptq_toward_v(void **state)
{
    (void)state;
    FOR_SHAPES (shape) {
        struct problem p = open_problem(shape, 2, 1);
        double *reference = new_reference_factor(&p);
        add_cross_term(&p);
        for (enum search_level search_level = SEARCH_DEFAULT; search_level <= SEARCH_SCALES;
             search_level++) {
            run(&p, true, search_level);
            follow_row(&p, reference, 1);
        }
        free(reference);
        free_problem(&p);
    }
}

static void sweep_and_search_each_lower_the_loss(void **state)
{
    (void)state;
    FOR_SHAPES (shape) {
        struct problem p = open_problem(shape, ROWS, 1);
        run(&p, false, SEARCH_DEFAULT);
        double rounded = total_sweep_loss(&p);
        run(&p, true, SEARCH_DEFAULT);
        double swept = total_sweep_loss(&p);
        assert_true(swept < rounded);
        run(&p, true, SEARCH_SCALES);
        if (has_search(&p.grid) && p.grid.default_fit != DEFAULT_FIT_SEARCH)
            assert_true(total_sweep_loss(&p) < swept);
        free_problem(&p);
    }
}

static void polish_helps_and_harms_no_row(void **state)
{
    (void)state;
    FOR_SHAPES (shape) {
        struct problem p = open_problem(shape, ROWS, 1);
        add_cross_term(&p);
        run(&p, true, SEARCH_SCALES);
        double before[ROWS], gain = 0;
        for (int row = 0; row < ROWS; row++)
            before[row] = sweep_loss(&p, row);
        run(&p, true, SEARCH_POLISH);
        for (int row = 0; row < ROWS; row++) {
            double change = sweep_loss(&p, row) - before[row];
            assert_true(change <= 1e-6 * fabs(before[row]));
            gain -= change;
        }
        assert_true(gain > 0);
        free_problem(&p);
    }
}

/* W A Q' / W A W' */
static double kept_share(const struct problem *p, int64_t row)
{
    const float *weights = p->weights + row * p->stride, *errors = p->errors + row * p->stride;
    double lost = 0, whole = 0;
    for (int64_t i = 0; i < p->width; i++) {
        double sum = 0;
        for (int64_t j = 0; j < p->width; j++)
            sum += target_element(p, i, j) * weights[j];
        lost += sum * errors[i];
        whole += sum * weights[i];
    }
    return 1 - lost / whole;
}

static void the_gain_undoes_the_shrinkage(void **state)
{
    (void)state;
    static const struct shape low[] = {{256, GRID_Q2_K}, {256, GRID_Q2_0}, {256, GRID_Q3_K}};
    for (int i = 0; i < COUNT_OF(low); i++) {
        struct problem p = open_problem(&low[i], 3, 1);
        double shrinkage = 0;
        run(&p, true, SEARCH_POLISH);
        for (int row = 0; row < p.rows; row++)
            shrinkage += (1 - kept_share(&p, row)) / (double)p.rows;
        assert_true(shrinkage > 5e-3);
        p.gain = true;
        run(&p, true, SEARCH_POLISH);
        for (int row = 0; row < p.rows; row++)
            assert_true(fabs(kept_share(&p, row) - 1) < shrinkage / 10); /* f16 leaves some */
        free_problem(&p);
    }
}

static void assert_same_rows(const struct problem *few, const struct problem *many)
{
    size_t parameters = (size_t)(few->rows * few->groups) * sizeof(float);
    size_t units = (size_t)(few->rows * grid_unit_count(&few->grid, few->width)) * sizeof(float);
    assert_memory_equal(few->codes, many->codes, few->rows * few->width);
    assert_memory_equal(few->scales, many->scales, parameters);
    assert_memory_equal(few->zeros, many->zeros, parameters);
    assert_memory_equal(few->units, many->units, units);
}

static void threads_and_other_rows_change_nothing(void **state)
{
    (void)state;
    static const int chosen[] = {1, 2, 10, 12, 18, 20, 25};
    for (int i = 0; i < COUNT_OF(chosen); i++) {
        struct problem few = open_problem(&shapes[chosen[i]], 35, 1);
        struct problem many = open_problem(&shapes[chosen[i]], 100, 3);
        add_cross_term(&few);
        add_cross_term(&many);
        for (int sweep = 0; sweep < 2; sweep++) {
            run(&few, sweep, SEARCH_POLISH);
            run(&many, sweep, SEARCH_POLISH);
            assert_same_rows(&few, &many);
        }
        free_problem(&few);
        free_problem(&many);
    }
}

/* Rows from FINITE_ROWS on hold what no scale can serve, and must only leave the others alone. */
static void check_degenerate_rows(struct problem *p, bool sweep, enum search_level search_level)
{
    enum { FINITE_ROWS = 8, NAN_ROW = 10 };
    bool shares = p->grid.scaling == SCALING_BLOCK, narrow = p->grid.scale_type == ELEMENT_F16;
    const float levels[] = {0,
                            1e-30F,
                            -1e-44F,
                            0.25F,
                            -0.25F,
                            1e-7F,
                            500,
                            narrow ? 3000 : 1e30F,
                            shares ? 0 : 3e38F,
                            shares ? 0 : INFINITY,
                            shares ? 0 : NAN};
    for (int64_t at = 0; at < p->rows * p->stride; at++) {
        int64_t row = at / p->stride;
        p->weights[at] = levels[row] * (row < 5 ? 1 : (float)(at % 7 - 3) / 3);
    }
    p->tensor_scale = grid_tensor_scale(0.25F);
    p->search_level = search_level;
    quantize(p, sweep);
    for (int64_t row = 0; row < FINITE_ROWS; row++) {
        check_row(p, row);
        for (int64_t column = 0; column < p->width; column++) { /* a sweep moves weights */
            float error = fabsf(p->errors[row * p->stride + column]);
            assert_true(error <= (sweep ? 100 : 2) * fabsf(levels[row]));
        }
    }
    for (int64_t at = 0; at < p->rows * p->width; at++)
        assert_true(p->codes[at] < reference_code_count(&p->grid));
    assert_true(shares || isnan(p->energies[NAN_ROW]));
}

static void degenerate_groups_get_storable_grids(void **state)
{
    (void)state;
    FOR_SHAPES (shape) {
        struct problem p = open_problem(shape, 11, 1);
        for (int choice = 0; choice < 4; choice++)
            check_degenerate_rows(&p, choice & 1, choice & 2 ? SEARCH_POLISH : SEARCH_DEFAULT);
        free_problem(&p);
    }
}

static float half(float value)
{
    return f16_to_float(float_to_f16(value));
}

static void mlc_rounds_in_half_precision(void **state)
{
    (void)state;
    struct problem p = open_problem(&(struct shape){128, GRID_MLC(3, 40, ELEMENT_F16)}, 64, 1);
    run(&p, false, SEARCH_DEFAULT);
    int unlike_f32 = 0;
    for (int64_t at = 0; at < p.rows * p.width; at++) {
        const float *weights = p.weights + at / p.width * p.stride;
        int64_t column = at % p.width, first = column / 40 * 40;
        float largest = 0;
        for (int64_t i = first; i < min64(first + 40, p.width); i++)
            largest = fmaxf(largest, fabsf(half(weights[i])));
        float scale = half(largest / 3);
        assert_true(stored_at(&p, at / p.width, column).scale == scale);
        assert_int_equal(p.codes[at], lrintf(half(half(half(weights[column]) / scale) + 3)));
        unlike_f32 += p.codes[at] != lrintf(weights[column] / scale + 3);
    }
    assert_true(unlike_f32 > 0);
    free_problem(&p);
}

static void a_block_shares_its_largest_weight_as_scale(void **state)
{
    (void)state;
    struct problem p = open_problem(&(struct shape){140, GRID_FP8_BLOCK(ELEMENT_F32)}, 130, 2);
    const float peaks[2][2] = {{1, -2}, {-3, 4}};
    for (int block = 0; block < 4; block++)
        p.weights[(127 + block / 2) * p.stride + 127 + block % 2] = peaks[block / 2][block % 2];
    for (int sweep = 0; sweep < 2; sweep++) {
        run(&p, sweep, SEARCH_POLISH);
        for (int64_t at = 0; at < 2 * p.rows; at++)
            assert_true(p.scales[at] == fabsf(peaks[at / 2 / SCALE_ROWS][at % 2]) / 448);
    }
    free_problem(&p);
}

static void check_small_float(uint8_t (*encode)(float), float (*decode)(uint8_t), int exponent_bits,
                              int fraction_bits, int last)
{
    int sign = 1 << (exponent_bits + fraction_bits);
    for (int code = 1; code <= last; code++) {
        float value = reference_small_float(code, exponent_bits, fraction_bits);
        float tie = (value + reference_small_float(code - 1, exponent_bits, fraction_bits)) / 2;
        assert_true(decode((uint8_t)code) == value && decode((uint8_t)(code | sign)) == -value);
        assert_int_equal(encode(-value), code | sign);
        assert_int_equal(encode(tie), code & ~1);
        assert_int_equal(encode(nextafterf(tie, 0)), code - 1);
        assert_int_equal(encode(nextafterf(tie, INFINITY)), code);
    }
    assert_int_equal(encode(INFINITY), last);
}

static uint8_t e2m1_code(float value)
{
    return (uint8_t)grid_code(GRID_E2M1, grid_snap(GRID_E2M1, value, 0, 0));
}

static void small_floats_round_to_even_and_saturate(void **state)
{
    (void)state;
    check_small_float(e4m3_code, e4m3_value, 4, 3, 126);
    check_small_float(e2m1_code, e2m1_value, 2, 1, 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounding_takes_the_nearest_point),
        cmocka_unit_test(search_and_importance_lower_their_losses),
        cmocka_unit_test(the_search_comes_near_an_exhaustive_one),
        cmocka_unit_test(a_sweep_with_a_cross_term_is_gptq_toward_v),
        cmocka_unit_test(sweep_and_search_each_lower_the_loss),
        cmocka_unit_test(polish_helps_and_harms_no_row),
        cmocka_unit_test(the_gain_undoes_the_shrinkage),
        cmocka_unit_test(threads_and_other_rows_change_nothing),
        cmocka_unit_test(degenerate_groups_get_storable_grids),
        cmocka_unit_test(mlc_rounds_in_half_precision),
        cmocka_unit_test(a_block_shares_its_largest_weight_as_scale),
        cmocka_unit_test(small_floats_round_to_even_and_saturate),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
