/* The operations on single rows in every variant, against their definitions in double precision. */
#include <math.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "tests/unit/kernel_harness.h"

enum { ROWS = 37 }; /* at the largest width, enough for three tasks */

static const int64_t widths[] = {1, 30, 64, 2051};

static void try_widths(void (*test)(struct trial *trial, const void *width))
{
    for (int i = 0; i < COUNT_OF(widths); i++)
        run_trials((struct workload){0}, test, &widths[i]);
}

/* Rows 1, 2 and 3 end in NaN, infinity and minus infinity. */
static struct matrix new_rows(struct trial *trial, enum element type, const void *width,
                              double size)
{
    struct matrix matrix = new_matrix(trial, type, ROWS, *(const int64_t *)width, size);
    const double poisons[] = {NAN, INFINITY, -INFINITY};
    for (int i = 0; i < COUNT_OF(poisons); i++)
        set(matrix, 1 + i, matrix.columns - 1, poisons[i]);
    return matrix;
}

static void assert_rounded(struct matrix out, int64_t row, int64_t column, double wanted)
{
    double least = out.type == ELEMENT_F16 ? 0x1p-25 : 1e-35;
    assert_near(get(out, row, column), wanted, precision_of(out.type) * fabs(wanted) + least);
}

static void check_convert(struct trial *trial, struct convert_op op)
{
    struct matrix in = copy_matrix(trial, op.in);
    trial->device->convert(trial->device, &op);
    for (int64_t row = 0; trial->judged && row < in.rows; row++) {
        for (int64_t i = 0; i < in.columns; i++) {
            double value = op.scale * get(in, row, i);
            bool limited = op.limit != 0 && isfinite(value);
            assert_rounded(op.out, row, i,
                           limited ? fmin(fmax(value, -op.limit), op.limit) : value);
        }
    }
}

static void try_convert(struct trial *trial, const void *width)
{
    for (enum element from = ELEMENT_F32; from <= ELEMENT_F16; from++) {
        struct matrix in = new_rows(trial, from, width, 4);
        for (enum element to = ELEMENT_F32; to <= ELEMENT_F16; to++) {
            struct matrix out = new_matrix(trial, to, ROWS, in.columns, NAN);
            check_convert(trial, (struct convert_op){out, in, 1, 0});
            check_convert(trial, (struct convert_op){out, in, -0.3F, 1});
        }
        check_convert(trial, (struct convert_op){in, in, 1, 2});
    }
}

static void convert_scales_limits_and_rounds(void **state)
{
    (void)state;
    try_widths(try_convert);
}

static void check_norm(struct trial *trial, struct matrix out, struct matrix in, int64_t width,
                       bool accumulate)
{
    struct matrix gain = new_matrix(trial, ELEMENT_F32, 1, width, 2);
    struct matrix before = copy_matrix(trial, out), values = copy_matrix(trial, in);
    DEVICE_RUN(trial->device, norm, out, in, gain.data, width, 0.01F, accumulate);
    for (int64_t row = 0; trial->judged && row < in.rows; row++) {
        for (int64_t left = 0; left < in.columns; left += width) {
            double squares = 0;
            for (int64_t i = left; i < left + width; i++)
                squares += get(values, row, i) * get(values, row, i);
            double root = isinf((float)squares) ? NAN : sqrt(squares / (double)width + 0.01);
            for (int64_t i = left; i < left + width; i++) {
                double value = get(gain, 0, i - left) * get(values, row, i) / root;
                if (accumulate)
                    assert_near(get(out, row, i), get(before, row, i) + value, 1e-5);
                else
                    assert_rounded(out, row, i, value);
            }
        }
    }
}

static void try_norm(struct trial *trial, const void *context)
{
    int64_t width = *(const int64_t *)context, columns = 3 * width;
    struct matrix in = new_rows(trial, ELEMENT_F32, &columns, 3);
    set(in, 4, 0, 1e30); /* its square overflows, which must show */
    check_norm(trial, new_matrix(trial, ELEMENT_BF16, ROWS, columns, NAN), in, columns, false);
    check_norm(trial, new_matrix(trial, ELEMENT_F32, ROWS, columns, 1), in, width, true);
    check_norm(trial, in, in, width, false);
}

static void norm_divides_by_the_root_mean_square(void **state)
{
    (void)state;
    try_widths(try_norm);
}

/* All of 0 to ROWS - 1, out of order. */
static int32_t shuffled(int64_t row)
{
    return (int32_t)((row * 11 + 5) % ROWS);
}

static struct buffer new_shuffle(struct trial *trial)
{
    int32_t rows[ROWS];
    for (int row = 0; row < ROWS; row++)
        rows[row] = shuffled(row);
    return new_integers(trial, rows, ROWS);
}

static const struct rope_shape {
    int64_t heads, head_size, first, rotated;
    bool adjacent;
} rope_shapes[] = {{30, 64, 0, 64, false},
                   {3, 50, 0, 22, false},
                   {2, 192, 128, 64, true},
                   {3, 41, 1, 38, true},
                   {1, 2, 0, 2, false}};

static void try_rope(struct trial *trial, const void *context)
{
    const struct rope_shape *shape = context;
    int64_t columns = shape->heads * shape->head_size, pairs = shape->rotated / 2;
    struct matrix in = new_rows(trial, ELEMENT_F32, &columns, 1), out = copy_matrix(trial, in);
    struct matrix table = new_matrix(trial, ELEMENT_F32, ROWS, shape->rotated, 1);
    DEVICE_RUN(trial->device, rope, out, table, new_shuffle(trial), shape->head_size, shape->first,
               shape->adjacent);
    for (int64_t at = 0; trial->judged && at < ROWS * columns; at++) {
        int64_t row = at / columns, column = at % columns;
        int64_t channel = column % shape->head_size - shape->first;
        double wanted = get(in, row, column);
        if (channel >= 0 && channel < shape->rotated) {
            int64_t pair = shape->adjacent ? channel / 2 : channel % pairs;
            int64_t side = (shape->adjacent ? channel % 2 : channel / pairs) ? 1 : -1;
            double other = get(in, row, column - side * (shape->adjacent ? 1 : pairs));
            wanted = wanted * get(table, shuffled(row), pair) +
                     (double)side * other * get(table, shuffled(row), pairs + pair);
        }
        assert_near(get(out, row, column), wanted, 3e-7);
    }
}

static void rope_rotates_its_channels_only(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(rope_shapes); i++)
        run_trials((struct workload){0}, try_rope, &rope_shapes[i]);
}

static void try_gated(struct trial *trial, const void *width)
{
    struct matrix gate = new_rows(trial, ELEMENT_F32, width, 6);
    struct matrix up = new_matrix(trial, ELEMENT_F32, ROWS, gate.columns, 2);
    struct matrix scales = new_matrix(trial, ELEMENT_F32, 1, ROWS, 1);
    const double extremes[] = {0, 87, -87, 88.6, -88.6, 200, -200, 1e30, -1e30};
    for (int i = 0; i < COUNT_OF(extremes); i++)
        set(gate, 4 + i, 0, extremes[i]);
    for (enum activation kind = ACTIVATION_SILU; kind <= ACTIVATION_SIGMOID; kind++) {
        bool gelu = kind == ACTIVATION_GELU_TANH;
        struct matrix out = new_matrix(trial, ELEMENT_BF16, ROWS, gate.columns, NAN);
        DEVICE_RUN(trial->device, gated, out, gate, up, gelu ? (struct buffer){0} : scales.data,
                   .activation = kind);
        for (int64_t row = 0; trial->judged && row < ROWS; row++) {
            for (int64_t i = 0; i < gate.columns; i++) {
                double x = get(gate, row, i);
                double y =
                    gelu ? x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)))
                         : (kind == ACTIVATION_SILU ? x : 1) / (1 + exp(-x)) * get(scales, 0, row);
                y *= get(up, row, i);
                assert_near(get(out, row, i), y, (0x1p-8 + 1e-5) * fabs(y) + 1e-14);
            }
        }
    }
}

static void try_clamped_pairs(struct trial *trial, const void *width)
{
    struct matrix out = new_rows(trial, ELEMENT_BF16, width, NAN);
    struct matrix pairs = new_matrix(trial, ELEMENT_F32, ROWS, 2 * out.columns, 6);
    DEVICE_RUN(trial->device, gated, out, pairs, .activation = ACTIVATION_SWIGLU_OAI, .limit = 3,
               .interleaved = true);
    for (int64_t row = 0; trial->judged && row < ROWS; row++) {
        for (int64_t i = 0; i < out.columns; i++) {
            double x = fmin(get(pairs, row, 2 * i), 3),
                   up = fmax(fmin(get(pairs, row, 2 * i + 1), 3), -3);
            double y = x / (1 + exp(-1.702 * x)) * (up + 1);
            assert_near(get(out, row, i), y, (0x1p-8 + 1e-5) * fabs(y) + 1e-14);
        }
    }
}

static void try_situ(struct trial *trial, const void *width)
{
    struct matrix gate = new_rows(trial, ELEMENT_F32, width, 12);
    struct matrix up = new_matrix(trial, ELEMENT_F32, ROWS, gate.columns, 40);
    struct matrix out = new_matrix(trial, ELEMENT_F32, ROWS, gate.columns, NAN);
    const double extremes[] = {0, 1e-6, -1e-3, 4.9, 5.1, 2000, -2000, 1e30, -1e30};
    for (int i = 0; i < COUNT_OF(extremes); i++) {
        set(gate, i, 0, extremes[i]);
        set(up, ROWS - 1 - i, 0, extremes[i]);
    }
    DEVICE_RUN(trial->device, gated, out, gate, up, .activation = ACTIVATION_SITU);
    for (int64_t row = 0; trial->judged && row < ROWS; row++) {
        for (int64_t i = 0; i < gate.columns; i++) {
            double x = get(gate, row, i);
            double y = 4 * tanh(x / 4) / (1 + exp(-x)) * 25 * tanh(get(up, row, i) / 25);
            y = isfinite(x) ? y : NAN; /* the limit must hide no overflow */
            assert_near(get(out, row, i), y, 1e-5 * fabs(y) + 1e-14);
        }
    }
}

static void gated_applies_each_activation(void **state)
{
    (void)state;
    try_widths(try_gated);
    try_widths(try_situ);
    try_widths(try_clamped_pairs);
}

/* Bit 0 of `choice` asks for rows, and bit 1 for scales. */
static void check_moves(struct trial *trial, struct matrix in, enum element type, int choice)
{
    const struct buffer none = {0};
    struct matrix scales = new_matrix(trial, ELEMENT_F32, 1, ROWS, 2);
    struct buffer rows = choice & 1 ? new_shuffle(trial) : none;
    struct matrix out =
        choice == 2 ? copy_matrix(trial, in) : new_matrix(trial, type, ROWS - 2, in.columns, NAN);
    DEVICE_RUN(trial->device, gather, out, choice == 2 ? out : in, rows,
               choice & 2 ? scales.data : none);
    struct matrix before = new_matrix(trial, ELEMENT_F32, ROWS, in.columns, 1);
    struct matrix sums = copy_matrix(trial, before);
    int64_t combined = in.type == ELEMENT_F32 ? ROWS - 2 : 0;
    DEVICE_RUN(trial->device, combine, sums, matrix_rows(in, 0, combined), rows,
               choice & 2 ? scales.data : none);
    for (int64_t row = 0; trial->judged && row < ROWS; row++) {
        int64_t other = choice & 1 ? shuffled(row) : row;
        double scale = choice & 2 ? get(scales, 0, row) : 1;
        for (int64_t i = 0; i < in.columns; i++) {
            if (row < out.rows)
                assert_rounded(out, row, i, scale * get(in, other, i));
            double added = row < combined ? scale * get(in, row, i) : 0;
            assert_near(get(sums, other, i), get(before, other, i) + added, 1e-6);
        }
    }
}

static void try_moves(struct trial *trial, const void *width)
{
    for (enum element from = ELEMENT_F32; from <= ELEMENT_BF16; from++) {
        struct matrix in = new_rows(trial, from, width, 1);
        for (int choice = 0; choice < 8; choice++)
            check_moves(trial, in, choice & 4 ? ELEMENT_BF16 : ELEMENT_F32, choice & 3);
    }
}

static void gather_and_combine_move_scaled_rows(void **state)
{
    (void)state;
    try_widths(try_moves);
}

static void try_difference(struct trial *trial, const void *width)
{
    for (enum element type = ELEMENT_F32; type <= ELEMENT_BF16; type++) {
        struct matrix a = new_rows(trial, type, width, 1);
        struct matrix b = new_matrix(trial, ELEMENT_F32, ROWS, a.columns, 1);
        struct matrix out = copy_matrix(trial, a);
        DEVICE_RUN(trial->device, difference, out, out, b);
        for (int64_t row = 0; trial->judged && row < ROWS; row++)
            for (int64_t i = 0; i < a.columns; i++)
                assert_near(get(out, row, i), get(a, row, i) - get(b, row, i),
                            2 * precision_of(type));
    }
}

static void difference_subtracts_in_place(void **state)
{
    (void)state;
    try_widths(try_difference);
}

static void try_row_dot(struct trial *trial, const void *width)
{
    for (enum element type = ELEMENT_F32; type <= ELEMENT_BF16; type++) {
        struct matrix a = new_rows(trial, type, width, 1);
        struct matrix b = new_matrix(trial, type, ROWS, a.columns, 1);
        struct matrix out = new_matrix(trial, ELEMENT_F32, 1, ROWS, NAN);
        DEVICE_RUN(trial->device, row_dot, out.data, a, b);
        for (int64_t row = 0; trial->judged && row < ROWS; row++) {
            double sum = 0;
            for (int64_t i = 0; i < a.columns; i++)
                sum += get(a, row, i) * get(b, row, i);
            assert_near(get(out, 0, row), sum, 1e-6 * sqrt((double)a.columns));
        }
    }
}

static void row_dot_sums_products(void **state)
{
    (void)state;
    try_widths(try_row_dot);
}

static void try_column_squares(struct trial *trial, const void *width)
{
    for (enum element type = ELEMENT_F32; type <= ELEMENT_BF16; type++) {
        struct matrix in = new_rows(trial, type, width, 1);
        struct matrix out = new_matrix(trial, ELEMENT_F32, 1, in.columns, NAN);
        DEVICE_RUN(trial->device, column_squares, out.data, in);
        for (int64_t i = 0; trial->judged && i < in.columns; i++) {
            double sum = 0;
            for (int64_t row = 0; row < ROWS; row++)
                sum += get(in, row, i) * get(in, row, i);
            assert_near(get(out, 0, i), sum, 1e-6 * sum);
        }
    }
}

static void column_squares_sums_down_the_rows(void **state)
{
    (void)state;
    try_widths(try_column_squares);
}

static double logit(const struct score_op *op, int model, int64_t row, int64_t id)
{
    double value = op->scale * get(op->logits[model], row, id);
    return op->soft_cap != 0 && isfinite(value) ? op->soft_cap * tanh(value / op->soft_cap) : value;
}

static void check_score(const struct score_op *op, int64_t row, const struct score *score)
{
    int64_t count = op->logits[0].columns;
    double wanted[2], found[2], kl = 0;
    for (int model = 0; model < 2; model++) {
        double sum = 0;
        int64_t best = 0;
        for (int64_t id = 0; id < count; id++) {
            sum += exp(logit(op, model, row, id));
            best = logit(op, model, row, id) > logit(op, model, row, best) ? id : best;
        }
        wanted[model] = log(sum);
        found[model] = score->largest[model] + log(score->sum[model]);
        assert_near(found[model], wanted[model], 1e-5);
        if (!isfinite(wanted[model]))
            return;
        assert_int_equal(score->best[model], best);
        int32_t target = ((const int32_t *)cpu_pointer(op->targets))[row];
        assert_near(score->target[model], logit(op, model, row, target), 1e-5);
    }
    for (int64_t id = 0; id < count; id++) {
        double r = logit(op, 0, row, id) - wanted[0], q = logit(op, 1, row, id) - wanted[1];
        kl += exp(r) * (r - q);
    }
    assert_near(score->logit_gap / score->sum[0] - found[0] + found[1], kl, 2e-5);
}

static void check_scores(struct trial *trial, struct score_op op)
{
    struct score scores[ROWS] = {0};
    int64_t count = op.logits[0].columns, tile = count / 2 + 7;
    for (int64_t first = 0; first < count; first += tile) {
        struct score_op part = op;
        part.scores = (struct buffer){(uintptr_t)scores};
        part.first_id = first;
        for (int model = 0; model < 2; model++)
            part.logits[model] =
                matrix_columns(op.logits[model], first, min64(tile, count - first));
        trial->device->score(trial->device, &part);
    }
    for (int64_t row = 0; trial->judged && row < ROWS; row++)
        check_score(&op, row, &scores[row]);
    int32_t words[sizeof scores / 4];
    memcpy(words, scores, sizeof scores);
    new_integers(trial, words, COUNT_OF(words)); /* for the comparison of bits */
}

static void try_score(struct trial *trial, const void *width)
{
    struct score_op op = {.logits = {new_rows(trial, ELEMENT_F32, width, 20)}, .scale = 0.5F};
    int64_t count = op.logits[0].columns;
    op.logits[1] = new_matrix(trial, ELEMENT_F32, ROWS, count, 20);
    set(op.logits[1], 4, 0, NAN);
    set(op.logits[0], 5, count / 3, 25); /* a tie */
    set(op.logits[0], 5, count - 1, 25);
    int32_t targets[ROWS];
    for (int row = 0; row < ROWS; row++)
        targets[row] = (int32_t)((count - 1) * row / (ROWS - 1));
    op.targets = new_integers(trial, targets, ROWS);
    op.soft_cap = 8;
    check_scores(trial, op);
    for (int64_t id = 0; id < count; id++) /* far below the zeros that scores start from */
        set(op.logits[0], 6, id, get(op.logits[0], 6, id) - 300);
    op.soft_cap = 0;
    check_scores(trial, op);
}

static void score_gives_log_sums_and_divergence(void **state)
{
    (void)state;
    try_widths(try_score);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(convert_scales_limits_and_rounds),
        cmocka_unit_test(norm_divides_by_the_root_mean_square),
        cmocka_unit_test(rope_rotates_its_channels_only),
        cmocka_unit_test(gated_applies_each_activation),
        cmocka_unit_test(gather_and_combine_move_scaled_rows),
        cmocka_unit_test(difference_subtracts_in_place),
        cmocka_unit_test(row_dot_sums_products),
        cmocka_unit_test(column_squares_sums_down_the_rows),
        cmocka_unit_test(score_gives_log_sums_and_divergence),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
