/* The half-quadratic solver in every variant, judged in double precision. */
#include <math.h>

#include "engine/base/numbers.h"
#include "kernels/grid_arithmetic.h"
#include "tests/unit/kernel_harness.h"

enum { ROWS = 40, MOST_COLUMNS = 600 };

struct outcome {
    uint8_t codes[ROWS * MOST_COLUMNS];
    float scales[ROWS * MOST_COLUMNS], zeros[ROWS * MOST_COLUMNS];
    struct row_norms norms[ROWS];
};

static struct outcome solved, again;

static void run(struct trial *trial, struct matrix weights, struct grid grid, enum fitting fitting,
                struct outcome *outcome)
{
    DEVICE_RUN(trial->device, half_quadratic, .weights = weights, .grid = grid, .fitting = fitting,
               .codes = buffer_of(outcome->codes), .scales = buffer_of(outcome->scales),
               .zeros = buffer_of(outcome->zeros), .norms = buffer_of(outcome->norms));
}

/* Heavy-tailed, as weights are. */
static struct matrix new_weights(struct trial *trial, int64_t columns)
{
    struct matrix weights = new_matrix(trial, ELEMENT_F32, ROWS, columns, 0.99);
    for (int64_t i = 0; i < ROWS * columns; i++)
        set(weights, i / columns, i % columns,
            0.05 * atanh(get(weights, i / columns, i % columns)));
    return weights;
}

static void check_parameters(const struct grid *grid, float scale, float zero, double top)
{
    assert_true(scale > 0 && scale == stored_scale(grid->scale_type, scale));
    if (grid->symmetric)
        assert_true(zero == ceil(top / 2));
    else if (grid->zero == ZERO_WHOLE)
        assert_true(zero == roundf(zero) && zero >= 0 && zero <= top);
    else
        assert_true(isfinite(zero) && (zero == 0 || zero == stored_scale(grid->scale_type, zero)));
}

/* Checks that the codes are the nearest and the norms true. Returns the L0.7 error. */
static double judge(struct matrix weights, const struct grid *grid, const struct outcome *outcome)
{
    int64_t columns = weights.columns, size = grid_group_size(grid, columns);
    double top = (1 << grid->bits) - (grid->kind == GRID_BALANCED ? 2 : 1), total = 0;
    for (int64_t row = 0; row < ROWS; row++) {
        double sums[4] = {0};
        for (int64_t k = 0; k < columns; k++) {
            int64_t at = row * grid_group_count(grid, columns) + k / size;
            float scale = outcome->scales[at], zero = outcome->zeros[at];
            float code = outcome->codes[row * columns + k];
            double weight = get(weights, row, k), error = weight - (code - zero) * scale;
            check_parameters(grid, scale, zero, top);
            assert_near(code, fmin(fmax(weight / scale + zero, 0), top), 0.501);
            sums[0] += error * error;
            sums[1] += weight * weight;
            sums[2] += pow(fabs(error), LP_POWER);
            sums[3] += pow(fabs(weight), LP_POWER);
        }
        const struct row_norms *norms = &outcome->norms[row];
        const float found[] = {norms->squared_error, norms->squared_weight, norms->lp_error,
                               norms->lp_weight};
        for (int i = 0; i < COUNT_OF(found); i++)
            assert_near(found[i], sums[i], 1e-4 * sums[i] + 1e-30);
        total += sums[2];
    }
    return total;
}

static void solving_beats_the_range_on_every_affine_grid(void **state)
{
    (void)state;
    static const struct {
        struct grid grid;
        int64_t columns;
    } cases[] = {
        {GRID_HQQ(8, 64, ELEMENT_BF16), 128},
        {GRID_HQQ(4, 64, ELEMENT_F16), 128},
        {GRID_HQQ(3, 8, ELEMENT_F32), 43},
        {GRID_HQQ(2, 0, ELEMENT_BF16), MOST_COLUMNS},
        {GRID_HQQ(1, 32, ELEMENT_BF16), 64},
        {GRID_MLC(3, 40, ELEMENT_F16), 128},
        {{.bits = 4, .group = 32, .symmetric = true, .scale_type = ELEMENT_BF16}, 96},
        {{.bits = 3, .group = 32, .scale_type = ELEMENT_BF16}, 96},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const struct grid *grid = &cases[i].grid;
        struct trial trial = trial_open((struct workload){0}, 2, 0);
        struct matrix weights = new_weights(&trial, cases[i].columns);
        run(&trial, weights, *grid, FITTING_RANGE, &again);
        run(&trial, weights, *grid, FITTING_SOLVED, &solved);
        assert_true(judge(weights, grid, &solved) < 0.96 * judge(weights, grid, &again));
        trial_close(&trial);
    }
}

static void threads_change_nothing_and_given_parameters_stay(void **state)
{
    (void)state;
    const struct grid grid = GRID_HQQ(4, 24, ELEMENT_BF16);
    for (int threads = 1; threads <= 3; threads++) {
        struct trial trial = trial_open((struct workload){0}, threads, 0);
        struct matrix weights = new_weights(&trial, MOST_COLUMNS);
        struct outcome *outcome = threads == 1 ? &solved : &again;
        memset(outcome, 0, sizeof *outcome);
        run(&trial, weights, grid, FITTING_SOLVED, outcome);
        assert_memory_equal(outcome, &solved, sizeof solved);
        if (threads > 1) {
            again.zeros[0] = 0;
            run(&trial, weights, grid, FITTING_GIVEN, &again);
            assert_true(again.zeros[0] == 0 &&
                        again.norms[0].squared_error > solved.norms[0].squared_error);
            judge(weights, &grid, &again);
        }
        trial_close(&trial);
    }
}

static void degenerate_groups_decode_closely(void **state)
{
    (void)state;
    static const struct {
        double middle, spread;
    } rows[] = {{0, 0}, {0.75, 0}, {-3, 1e-6}, {100, 0.1}, {0, 1e-30}, {0, 1e-42}};
    for (enum element type = ELEMENT_F32; type <= ELEMENT_F16; type++) {
        const struct grid grid = GRID_HQQ(4, 0, type);
        struct trial trial = trial_open((struct workload){0}, 1, 0);
        struct matrix weights = new_weights(&trial, 16);
        for (int64_t i = 0; i < COUNT_OF(rows) * weights.columns; i++)
            set(weights, i / 16, i % 16,
                rows[i / 16].middle + rows[i / 16].spread * sin((double)i));
        set(weights, ROWS - 1, 5, NAN);
        run(&trial, weights, grid, FITTING_SOLVED, &solved);
        for (int row = 0; row < COUNT_OF(rows); row++) {
            check_parameters(&grid, solved.scales[row], solved.zeros[row], 15);
            assert_true(solved.norms[row].squared_error <=
                        1e-5 * solved.norms[row].squared_weight + 1e-12);
        }
        assert_true(solved.norms[0].squared_error == 0 &&
                    isnan(solved.norms[ROWS - 1].squared_weight));
        trial_close(&trial);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(solving_beats_the_range_on_every_affine_grid),
        cmocka_unit_test(threads_change_nothing_and_given_parameters_stay),
        cmocka_unit_test(degenerate_groups_decode_closely),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
