/* round_inputs and row_peaks in every variant, against a search of each grid's levels in double
 * precision. */
#include <math.h>

#include "engine/base/numbers.h"
#include "tests/unit/kernel_harness.h"

enum { ROWS = 19, LEVELS = 256 };

struct shape {
    int64_t width;
    struct input_grid grid;
};

static double level_at(enum input_kind kind, int index)
{
    static const double nibbles[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    if (kind == INPUTS_MXFP4 || kind == INPUTS_NVFP4)
        return (index & 8 ? -1 : 1) * nibbles[index & 7];
    if (kind != INPUTS_E4M3 && kind != INPUTS_MXFP8)
        return index - 128;
    int exponent = index >> 3 & 15, fraction = index & 7;
    double size = exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
    return (index & 128 ? -1 : 1) * fmin(size, 448);
}

static double nearest_e4m3(double value)
{
    double best = 0;
    for (int index = 0; index < LEVELS / 2; index++)
        if (fabs(level_at(INPUTS_E4M3, index) - value) < fabs(best - value) ||
            (fabs(level_at(INPUTS_E4M3, index) - value) == fabs(best - value) && index % 2 == 0))
            best = level_at(INPUTS_E4M3, index);
    return best;
}

/* The scale, and in *zero the level that stands for 0. */
static double scale_of(const struct input_grid *grid, struct matrix group, double *zero)
{
    static const double reaches[] = {
        [INPUTS_INT8] = 127.5, [INPUTS_BALANCED] = 127, [INPUTS_E4M3] = 448};
    double least = 0, most = 0;
    for (int64_t i = 0; i < group.columns; i++) {
        least = fmin(least, get(group, 0, i));
        most = fmax(most, get(group, 0, i));
    }
    *zero = grid->fixed.zero;
    if (grid->fixed.scale != 0)
        return grid->fixed.scale;
    if (grid->kind == INPUTS_NVFP4)
        return nearest_e4m3(fmax(most, -least) / 6 * grid->tensor_scale) / grid->tensor_scale;
    if (grid->kind == INPUTS_MXFP4 || grid->kind == INPUTS_MXFP8)
        return exp2(floor(log2(fmax(most, -least) / (grid->kind == INPUTS_MXFP4 ? 3.5 : 224))));
    if (grid->kind != INPUTS_ASYMMETRIC)
        return fmax(most, -least) / reaches[grid->kind];
    *zero = rint(-128 - 255 * least / (most - least));
    return (most - least) / 255;
}

/* Each result is a level, and none is nearer. A tie may go either way. */
static void check_group(const struct input_grid *grid, struct matrix in, struct matrix out)
{
    double zero, scale = scale_of(grid, in, &zero);
    for (int64_t i = 0; i < in.columns; i++) {
        double value = get(in, 0, i), found = get(out, 0, i);
        double nearest = INFINITY, off_grid = INFINITY;
        for (int index = 0; index < LEVELS; index++) {
            double point = (level_at(grid->kind, index) - zero) * scale;
            nearest = fmin(nearest, fabs(point - value));
            off_grid = fmin(off_grid, fabs(point - found));
        }
        double tolerance = precision_of(out.type) * fabs(found) + 1e-4 * scale;
        assert_near(off_grid, 0, tolerance);
        assert_near(fabs(found - value), nearest, tolerance);
    }
}

static void try_shape(struct trial *trial, const void *context)
{
    const struct shape *shape = context;
    int64_t width = shape->width, group = shape->grid.group ? shape->grid.group : width;
    for (enum element type = ELEMENT_F32; type <= ELEMENT_BF16; type++) {
        struct matrix in = new_matrix(trial, type, ROWS, width, 3);
        struct matrix out = new_matrix(trial, type, ROWS, width, NAN);
        for (int64_t row = 0; row < ROWS; row++)
            set(in, row, width - 1, (double)row - 8.25); /* an outlier, at the very end */
        DEVICE_RUN(trial->device, round_inputs, .out = out, .in = in, .grid = shape->grid);
        for (int64_t row = 0; trial->judged && row<ROWS; row += width> 1000 ? ROWS - 1 : 3) {
            for (int64_t first = 0; first < width; first += group) {
                int64_t count = min64(group, width - first);
                check_group(&shape->grid, matrix_columns(matrix_rows(in, row, 1), first, count),
                            matrix_columns(matrix_rows(out, row, 1), first, count));
            }
        }
    }
}

static void inputs_go_to_the_nearest_level(void **state)
{
    static const struct shape shapes[] = {
        {1, {.kind = INPUTS_BALANCED}},
        {70, {.kind = INPUTS_BALANCED}},
        {1031, {.kind = INPUTS_INT8}},
        {70, {.kind = INPUTS_ASYMMETRIC}},
        {70, {.kind = INPUTS_E4M3}},
        {150, {.kind = INPUTS_E4M3, .group = 128}},
        {70, {.kind = INPUTS_E4M3, .fixed = {0.004F, 0}}},
        {70, {.kind = INPUTS_ASYMMETRIC, .fixed = {0.02F, -30}}},
        {70, {.kind = INPUTS_MXFP8, .group = 32}},
        {1031, {.kind = INPUTS_MXFP4, .group = 32}},
        {70,
         {.kind = INPUTS_NVFP4, .group = 16, .tensor_scale = 512}}, /* the outliers are clipped */
        {70, {.kind = INPUTS_NVFP4, .group = 16, .tensor_scale = 0x1p-6F}},
    };
    (void)state;
    for (int i = 0; i < COUNT_OF(shapes); i++)
        run_trials((struct workload){0}, try_shape, &shapes[i]);
}

static void try_oddities(struct trial *trial, const void *kind)
{
    const double values[] = {0, NAN, INFINITY, -INFINITY};
    struct matrix rows = new_matrix(trial, ELEMENT_BF16, COUNT_OF(values), 40, 0);
    for (int row = 0; row < COUNT_OF(values); row++)
        set(rows, row, 7, values[row]);
    DEVICE_RUN(trial->device, round_inputs, .out = rows, .in = rows,
               .grid = {*(const enum input_kind *)kind, .tensor_scale = 3});
    for (int row = 0; row < COUNT_OF(values); row++)
        assert_near(get(rows, row, 7), values[row], 0);
}

static void zeros_stay_and_overflow_shows(void **state)
{
    (void)state;
    for (enum input_kind kind = INPUTS_INT8; kind <= INPUTS_NVFP4; kind++)
        run_trials((struct workload){0}, try_oddities, &kind);
}

/* The gates' multiples are exact here, so a gated row must give the plain one's results. */
static void try_gates(struct trial *trial, const void *grid)
{
    enum { WIDTH = 70 };
    struct matrix plain = new_matrix(trial, ELEMENT_F32, ROWS, WIDTH, 3);
    struct matrix gated = new_matrix(trial, ELEMENT_F32, ROWS, WIDTH, 0);
    struct matrix gates = new_matrix(trial, ELEMENT_F32, 1, ROWS, 0);
    struct matrix peaks = new_matrix(trial, ELEMENT_F32, 1, ROWS, 0);
    double wanted[ROWS];
    for (int row = 0; row < ROWS; row++) {
        set(gates, 0, row, ldexp(1, -row));
        set(peaks, 0, row, wanted[row] = row % 2 ? 100 : 0);
        for (int i = 0; i < WIDTH; i++) {
            set(gated, row, i, ldexp(get(plain, row, i), -row));
            wanted[row] = fmax(wanted[row], fabs(get(plain, row, i)));
        }
    }
    DEVICE_RUN(trial->device, row_peaks, peaks.data, gated, gates.data);
    DEVICE_RUN(trial->device, round_inputs, plain, plain, .grid = *(const struct input_grid *)grid);
    DEVICE_RUN(trial->device, round_inputs, gated, gated, *(const struct input_grid *)grid,
               gates.data);
    for (int row = 0; row < ROWS; row++) {
        assert_near(get(peaks, 0, row), wanted[row], 0);
        for (int i = 0; i < WIDTH; i++)
            assert_near(ldexp(get(gated, row, i), row), get(plain, row, i), 0);
    }
}

static void gates_change_neither_rounding_nor_peaks(void **state)
{
    static const struct input_grid grids[] = {{INPUTS_INT8, .fixed = {0.02F, 0}},
                                              {INPUTS_NVFP4, 16, .tensor_scale = 900}};
    (void)state;
    for (int i = 0; i < COUNT_OF(grids); i++)
        run_trials((struct workload){0}, try_gates, &grids[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(inputs_go_to_the_nearest_level),
        cmocka_unit_test(zeros_stay_and_overflow_shows),
        cmocka_unit_test(gates_change_neither_rounding_nor_peaks),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
