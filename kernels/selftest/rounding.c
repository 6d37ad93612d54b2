/*
 * Checks of rounding, on every kind of grid. A min-max fit must equal the CPU's. A search or a
 * sweep takes another path after one near tie, so there the codes must be valid and decode to what
 * the operation says, and their loss must be near the CPU's.
 */
#include <assert.h>
#include <math.h>

#include "kernels/codebook.h"
#include "kernels/row_gain.h"
#include "kernels/selftest/problem.h"

enum { WIDEST = 1280, THOROUGH_GRIDS = 16 /* the last ones, which the quick test leaves out */ };

/* Shares of the CPU's loss. A sweep that carried no errors forward would lose several times more.
 */
static const double TOLERANCE_SEARCH = 0.02, TOLERANCE_SWEEP = 0.12;
/* Shares of the loss that a row's codes have. At 8 bits that is small beside the solves' rounding.
 */
static const double TOLERANCE_STATED = 1e-3, TOLERANCE_STATED_AT_8_BITS = 1e-2;

#define INTEGERS(bits_, group_, symmetric_, type)                                                  \
    {                                                                                              \
        .bits = (bits_), .group = (group_), .symmetric = (symmetric_), .scale_type = (type),       \
        .signed_scales = (symmetric_)                                                              \
    }

static const struct named_grid {
    const char *name;
    struct grid grid;
} grids[] = {
    {"W4-g128", INTEGERS(4, 128, true, ELEMENT_BF16)},
    {"W3-g32-asym", INTEGERS(3, 32, false, ELEMENT_F16)},
    {"W8 by channel", INTEGERS(8, 0, true, ELEMENT_F32)},
    {"HQQ 2-bit", GRID_HQQ(2, 64, ELEMENT_F16)},
    {"HQQ 4-bit", GRID_HQQ(4, 8, ELEMENT_BF16)},
    {"q3f16_1", GRID_MLC(3, 40, ELEMENT_F16)},
    {"q4f32_1", GRID_MLC(4, 32, ELEMENT_F32)},
    {"MLX 3-bit", GRID_MLX(3, 64, ELEMENT_BF16)},
    {"QQQ by channel", GRID_QQQ_CHANNEL},
    {"QQQ-g128", GRID_QQQ_GROUP(128)},
    {"FP8", GRID_FP8_CHANNEL(ELEMENT_BF16)},
    {"FP8 in blocks", GRID_FP8_BLOCK(ELEMENT_F32)},
    {"FP8 by tensor", GRID_FP8_TENSOR(ELEMENT_BF16)},
    {"MXFP8", GRID_MXFP8},
    {"NVFP4", GRID_NVFP4},
    {"Q8_0", GRID_Q8_0},
    {"Q4_0", GRID_Q4_0},
    {"Q5_1", GRID_Q5_1},
    {"IQ4_NL", GRID_IQ4_NL},
    {"Q2_K", GRID_Q2_K},
    {"Q3_K", GRID_Q3_K},
    {"Q4_K", GRID_Q4_K},
    {"Q6_K", GRID_Q6_K},
    {"IQ4_XS", GRID_IQ4_XS},
    {"IQ3_XXS", GRID_IQ3_XXS},
    {"IQ3_K", GRID_IQ3_K},
    {"IQ4_KSS", GRID_IQ4_KSS},
    {"MXFP4", GRID_MXFP4},
    {"Q1_0", GRID_Q1_0},
    {"IQ1_S", GRID_IQ1_S},
    {"IQ1_M", GRID_IQ1_M},
    {"IQ2_XXS", GRID_IQ2_XXS},
    {"IQ2_XS", GRID_IQ2_XS},
    {"IQ2_S", GRID_IQ2_S},
    {"IQ3_S", GRID_IQ3_S},
    {"IQ2_K", GRID_IQ2_K},
    {"IQ4_K", GRID_IQ4_K},
    {"IQ5_K", GRID_IQ5_K},
    {"IQ6_K", GRID_IQ6_K},
    {"IQ2_KS", GRID_IQ2_KS},
    {"IQ3_KS", GRID_IQ3_KS},
    {"IQ4_KS", GRID_IQ4_KS},
    {"IQ5_KS", GRID_IQ5_KS},
    {"IQ2_KL", GRID_IQ2_KL},
};

static struct workload workload_of(const struct selftest *test, const struct grid *grid)
{
    int64_t width = selftest_size(test, grid->group > 0 && grid->group < 64 ? 150 : 270, 1100);
    bool slow = grid_has_codebook(grid) || grid_is_iqk(grid);
    if (grid_has_multiples(grid))
        width = selftest_size(test, SUPER_BLOCK, slow ? 512 : WIDEST);
    int64_t rows = slow ? 5 : grid->scaling == SCALING_BLOCK ? 133 : 37;
    return (struct workload){.hessian_width = width,
                             .rounded_width = width,
                             .longest_group = grid_group_size(grid, width),
                             .quantized_rows = selftest_size(test, 5, rows)};
}

/* Bell-shaped and off centre. One group's worth is zero, and one is all positive. */
static struct matrix new_weights(struct selftest *test, const struct workload *workload)
{
    struct matrix weights =
        selftest_blank(test, ELEMENT_F32, workload->quantized_rows, workload->rounded_width);
    for (int64_t row = 0; row < weights.rows; row++) {
        for (int64_t column = 0; column < weights.columns; column++) {
            float value = 0.01F;
            for (int term = 0; term < 3; term++)
                value += 0.05F * selftest_uniform(test);
            value = row == 1 && column < 40 ? 0 : row == 2 && column < 40 ? fabsf(value) : value;
            selftest_set(test, weights, row, column, value);
        }
    }
    return weights;
}

static struct matrix copy_of(struct selftest *test, struct matrix from)
{
    struct matrix copy = selftest_blank(test, ELEMENT_F32, from.rows, from.columns);
    for (int64_t row = 0; row < from.rows; row++)
        memcpy(selftest_given(test, matrix_rows(copy, row, 1).data),
               selftest_given(test, matrix_rows(from, row, 1).data),
               (size_t)from.columns * sizeof(float));
    return copy;
}

/* An operation on a copy of the weights, with buffers for its outputs. */
static struct quantize_op new_operation(struct selftest *test, struct matrix weights,
                                        const struct grid *grid)
{
    int64_t groups = weights.rows * grid_group_count(grid, weights.columns);
    struct quantize_op op = {.grid = *grid, .tensor_scale = grid_tensor_scale(0.2F)};
    if (grid->scaling == SCALING_TENSOR)
        op.tensor_scale = stored_scale(grid->scale_type, 0.2F / E4M3_LARGEST);
    op.weights = copy_of(test, weights);
    op.codes = selftest_bytes(test, weights.rows * weights.columns);
    op.scales = selftest_bytes(test, groups * 4);
    op.zeros = selftest_bytes(test, groups * 4);
    op.units = selftest_bytes(test, weights.rows * grid_unit_count(grid, weights.columns) * 4);
    return op;
}

static struct matrix by_row(const struct quantize_op *op, struct buffer buffer, int64_t count)
{
    return (struct matrix){buffer, ELEMENT_F32, op->weights.rows, count, count};
}

/* ---- What any result must satisfy ---- */

static bool is_multiple(float value, float unit, int least, int count)
{
    float multiple = unit == 0 ? 0 : rintf(value / unit);
    return rounded_to(ELEMENT_F16, unit) == unit && multiple * unit == value &&
           multiple >= (float)least && multiple < (float)(least + count);
}

static bool is_storable_iqk(const struct grid *grid, struct grid_parameters group, float unit)
{
    int multiple = grid_multiple(group.scale, unit), count = 1 << grid->multiple_bits;
    bool exists = grid->odd_multiples ? multiple % 2 && multiple > -count && multiple < count
                                      : multiple >= -count / 2 && multiple < count / 2;
    return (exists || unit == 0) && rounded_to(grid->scale_type, unit) == unit &&
           (float)multiple * unit == group.scale &&
           (group.zero == 0 || group.zero == iqk_raised_zero(grid));
}

/* Whether a container would keep the parameters exactly. */
static bool is_storable(const struct grid *grid, struct grid_parameters group, const float *units)
{
    int multiples = 1 << grid->multiple_bits;
    if (grid_is_iqk(grid))
        return is_storable_iqk(grid, group, units[0]);
    if (grid->symmetric && group.zero != grid_levels_of(grid).zero)
        return false;
    if (grid_has_codebook(grid))
        return is_multiple(group.scale, units[0], 1, 2 * multiples) &&
               grid_multiple(group.scale, units[0]) % 2;
    if (grid->scaling == SCALING_POWER)
        return stored_power(group.scale) == group.scale;
    if (grid->scaling == SCALING_MULTIPLE)
        return is_multiple(group.scale, units[0], grid->symmetric ? -multiples / 2 : 0,
                           multiples) &&
               (grid->symmetric || is_multiple(-group.zero, units[1], 0, multiples));
    if (group.scale < 0 && !grid->signed_scales)
        return false;
    if (grid->scaling == SCALING_BYTES)
        return grid_byte_ratio(group.scale, units[0]) * units[0] == group.scale;
    if (grid->scaling == SCALING_E4M3)
        return e4m3_nearest(group.scale * units[0]) / units[0] == group.scale;
    return rounded_to(grid->scale_type, group.scale) == group.scale &&
           (grid->symmetric ||
            (grid_has_real_zero(grid) ? rounded_to(grid->scale_type, group.zero) == group.zero
                                      : is_multiple(group.zero, 1, 0, 1 << grid->bits)));
}

static bool keeps_tie(const struct grid *grid, const uint8_t *codes, int64_t column)
{
    if (grid->kind == GRID_IQK_PAIRS)
        return iqk_partners(codes[column & ~1] & 7) >> (codes[column | 1] & 7) & 1;
    return grid->kind != GRID_IQK_EVEN ||
           !__builtin_parity(codes[column] ^ codes[column ^ 1] ^ codes[column ^ 16] ^
                             codes[column ^ 17]);
}

/* Whether the grid has the code at this column; of a codebook, the whole vector that starts there.
 */
static bool has_code(const struct grid *grid, const uint8_t *codes, int64_t column)
{
    if (!grid_has_codebook(grid))
        return codes[column] < (1 << grid->bits) - (grid->kind == GRID_BALANCED) &&
               keeps_tie(grid, codes, column);
    struct codebook book = codebook_of(grid->kind);
    int64_t first = column / VECTOR * VECTOR, shifted = grid_shifts_groups(grid) ? 32 : VECTOR;
    int entry = 0, signs = 0, index = 0;
    for (int j = 0; j < book.length; j++)
        entry |= (codes[column / book.length * book.length + j] & 7) << 16 / book.length * j;
    for (int j = 0; j < VECTOR; j++)
        signs += codes[first + j] >> 3;
    while (column % book.length == 0 && index < book.count && book.entries[index] != entry)
        index++;
    if (grid->kind == GRID_BOOK_IQ1 && codes[column] >> 3 != codes[column / shifted * shifted] >> 3)
        return false;
    return codes[column] < 16 && index < book.count && !(book.even && signs % 2);
}

/* Sets errors to W - Q for one row, by decoding it. */
static void decode_errors(struct selftest *test, const struct quantize_op *op,
                          struct matrix weights, int64_t row, double *errors)
{
    const struct grid *grid = &op->grid;
    int64_t width = weights.columns, groups = grid_group_count(grid, width);
    const uint8_t *codes = selftest_found(test, buffer_at(op->codes, row * width));
    const float *scales = selftest_found(test, buffer_at(op->scales, row * groups * 4));
    const float *zeros = selftest_found(test, buffer_at(op->zeros, row * groups * 4));
    const float *units =
        selftest_found(test, buffer_at(op->units, row * grid_unit_count(grid, width) * 4));
    for (int64_t column = 0; column < width; column++) {
        int64_t group = column / grid_group_size(grid, width);
        struct grid_parameters parameters = {scales[group], zeros[group]};
        if (!has_code(grid, codes, column) ||
            !is_storable(grid, parameters, units + grid_unit_index(grid, column)))
            selftest_mismatch(test, "the code or the scale of [%lld, %lld] cannot be stored",
                              (long long)row, (long long)column);
        errors[column] = selftest_get(test, weights, row, column) -
                         grid_weight(grid, parameters, units[0], codes[column]);
    }
}

static void accept_outputs(struct selftest *test, const struct quantize_op *op)
{
    int64_t width = op->weights.columns, groups = grid_group_count(&op->grid, width);
    selftest_accept(test, op->codes, op->weights.rows * width);
    selftest_accept_matrix(test, by_row(op, op->scales, groups));
    selftest_accept_matrix(test, by_row(op, op->zeros, groups));
    selftest_accept_matrix(test, by_row(op, op->units, grid_unit_count(&op->grid, width)));
}

/* ---- quantize ---- */

struct objective {
    struct matrix weights;
    const struct factor_op *factoring; /* NULL without a factor */
    struct matrix shift, cross_term;   /* V - W, and that times A; optional */
};

static void add_cross_term(struct selftest *test, struct objective *objective)
{
    double shift[WIDEST], cross_term[WIDEST];
    objective->shift = selftest_random(test, ELEMENT_F32, objective->weights.rows,
                                       objective->weights.columns, 0.02F);
    objective->cross_term =
        selftest_blank(test, ELEMENT_F32, objective->weights.rows, objective->weights.columns);
    for (int64_t row = 0; row < objective->shift.rows; row++) {
        const float *given = selftest_given(test, matrix_rows(objective->shift, row, 1).data);
        for (int64_t column = 0; column < objective->shift.columns; column++)
            shift[column] = given[column];
        problem_multiply(test, objective->factoring, cross_term, shift);
        for (int64_t column = 0; column < objective->shift.columns; column++)
            selftest_set(test, objective->cross_term, row, column, (float)cross_term[column]);
    }
}

static void check_stated_loss(struct selftest *test, const struct quantize_op *op, int64_t row,
                              double loss)
{
    struct matrix stated = matrix_rows(by_row(op, op->losses, 1), row, 1);
    selftest_accept_matrix(test, stated);
    double share = op->grid.bits == 8 ? TOLERANCE_STATED_AT_8_BITS : TOLERANCE_STATED;
    if (!isfinite(loss) ||
        !selftest_agree(test, selftest_get(test, stated, 0, 0), loss, share * loss))
        selftest_mismatch(test, "the loss of row %lld is %g, and not the %g that it states",
                          (long long)row, loss, selftest_get(test, stated, 0, 0));
}

/* What the operation was to minimise. */
static double loss_of(struct selftest *test, const struct quantize_op *op,
                      const struct objective *objective)
{
    double errors[WIDEST] = {0}, weighted[WIDEST], loss = 0;
    int64_t width = op->weights.columns;
    const float *importance = op->importance.address ? selftest_found(test, op->importance) : NULL;
    accept_outputs(test, op);
    selftest_accept_matrix(test, op->weights);
    for (int64_t row = 0; row < op->weights.rows; row++) {
        decode_errors(test, op, objective->weights, row, errors);
        for (int64_t column = 0; column < width; column++) {
            if (!(fabs(selftest_get(test, op->weights, row, column) - errors[column]) < 1e-6))
                selftest_mismatch(test, "the error left in [%lld, %lld] is not that of its code",
                                  (long long)row, (long long)column);
            errors[column] +=
                op->cross_term.rows ? selftest_get(test, objective->shift, row, column) : 0;
            weighted[column] = errors[column] * (importance ? importance[column] : 1);
        }
        if (objective->factoring)
            problem_multiply(test, objective->factoring, weighted, errors);
        double own = 0;
        for (int64_t column = 0; column < width; column++)
            own += errors[column] * weighted[column];
        if (op->losses.address)
            check_stated_loss(test, op, row, own);
        loss += own;
    }
    return loss;
}

static struct quantize_op operation_for(struct selftest *test, const struct objective *objective,
                                        const struct grid *grid, enum search_level search_level)
{
    struct quantize_op op = new_operation(test, objective->weights, grid);
    op.search_level = search_level;
    op.cross_term = objective->cross_term;
    if (objective->factoring) {
        op.factored = objective->factoring->hessian;
        op.order = objective->factoring->order;
        if (search_level != SEARCH_POLISH)
            op.losses = selftest_bytes(test, op.weights.rows * 4);
    }
    return op;
}

static double run_quantize(struct selftest *test, const struct quantize_op *op,
                           const struct objective *objective)
{
    if (selftest_device(test))
        test->device->quantize(test->device, op);
    return loss_of(test, op, objective);
}

static void check_nearest(struct selftest *test, const struct named_grid *named, bool weighted)
{
    struct workload workload = workload_of(test, &named->grid);
    workload.hessian_width = 0;
    selftest_begin(test, workload, "%s without a factor", named->name);
    struct objective objective = {.weights = new_weights(test, &workload)};
    for (enum search_level search_level = SEARCH_DEFAULT; search_level <= SEARCH_SCALES;
         search_level++) {
        struct quantize_op op = operation_for(test, &objective, &named->grid, search_level);
        bool searches = search_level != SEARCH_DEFAULT || op.grid.default_fit == DEFAULT_FIT_SEARCH;
        if (searches && weighted == (search_level == SEARCH_DEFAULT))
            op.importance = selftest_vector(test, op.weights.columns, 0, 50).data;
        double loss = run_quantize(test, &op, &objective);
        if (searches)
            selftest_expect_value(test, "a search's loss", loss, TOLERANCE_SEARCH * loss);
        else
            selftest_expect(test, op.weights, 0);
    }
}

static double sum_of_scales(struct selftest *test, const struct quantize_op *op, int64_t row)
{
    struct matrix scales = by_row(op, op->scales, grid_group_count(&op->grid, op->weights.columns));
    double sum = 0;
    for (int64_t i = 0; i < scales.columns; i++)
        sum += fabsf(selftest_get(test, scales, row, i));
    return sum;
}

/* W A W' / W A Q' for a row of a finished sweep, within row_gain's limits. */
static double wanted_gain(struct selftest *test, const struct quantize_op *done,
                          const struct objective *objective, int64_t row)
{
    double errors[WIDEST] = {0}, weights[WIDEST] = {0}, weighted[WIDEST], lost = 0, whole = 0;
    decode_errors(test, done, objective->weights, row, errors);
    for (int64_t column = 0; column < done->weights.columns; column++)
        weights[column] = selftest_get(test, objective->weights, row, column);
    problem_multiply(test, objective->factoring, weighted, weights);
    for (int64_t column = 0; column < done->weights.columns; column++) {
        lost += weighted[column] * errors[column];
        whole += weighted[column] * weights[column];
    }
    return 1 + fmin(fmax(lost / (whole - lost), 0), MOST_SHRINKAGE);
}

/* The same sweep once more, whose scales must rise by that, up to their rounding. */
static void check_gain(struct selftest *test, const struct quantize_op *done,
                       const struct objective *objective)
{
    if (!op_has_gain(&(struct quantize_op){.grid = done->grid, .gain = true}))
        return;
    struct quantize_op op = operation_for(test, objective, &done->grid, done->search_level);
    op.gain = true;
    run_quantize(test, &op, objective);
    for (int64_t row = 0; row < op.weights.rows; row++) {
        double found = sum_of_scales(test, &op, row) / sum_of_scales(test, done, row);
        double wanted = wanted_gain(test, done, objective, row);
        if (!selftest_agree(test, found, wanted,
                            op.grid.scale_type == ELEMENT_BF16 ? 0x1p-7 : 0x1p-10))
            selftest_mismatch(test, "row %lld has a gain of %g, and not %g", (long long)row, found,
                              wanted);
    }
}

static void check_sweeps(struct selftest *test, const struct named_grid *named, bool has_cross_term)
{
    static const char *const names[] = {"a plain sweep's loss", "a searched sweep's loss",
                                        "a polished sweep's loss"};
    struct workload workload = workload_of(test, &named->grid);
    selftest_begin(test, workload, "%s with a factor%s", named->name,
                   has_cross_term ? " and a cross term" : "");
    struct factor_op factoring =
        problem_make(test, workload.hessian_width,
                     grid_order_group(&named->grid, workload.hessian_width), false);
    problem_factor(test, &factoring);
    struct objective objective = {.weights = new_weights(test, &workload), .factoring = &factoring};
    if (has_cross_term)
        add_cross_term(test, &objective);
    for (enum search_level search_level = SEARCH_DEFAULT; search_level <= SEARCH_POLISH;
         search_level++) {
        struct quantize_op op = operation_for(test, &objective, &named->grid, search_level);
        double loss = run_quantize(test, &op, &objective);
        selftest_expect_value(test, names[search_level], loss, TOLERANCE_SWEEP * loss);
        if (search_level == SEARCH_POLISH && !has_cross_term)
            check_gain(test, &op, &objective);
    }
}

void check_quantize(struct selftest *test)
{
    int count = COUNT_OF(grids) - (test->large ? 0 : THOROUGH_GRIDS);
    for (int i = 0; i < count; i++)
        check_nearest(test, &grids[i], i % 2);
    for (int i = 0; i < count; i++)
        check_sweeps(test, &grids[i], i % 3 == 0);
}

static const struct batch_case {
    struct named_grid named;
    int count;
    int64_t width;
    bool of_experts, has_cross_term;
} batch_cases[] = {
    {{"W3-g32-asym", INTEGERS(3, 32, false, ELEMENT_F16)}, 5, 160, false, false},
    {{"W4-g32", INTEGERS(4, 32, true, ELEMENT_BF16)}, MOST_CHECKED + 1, 160, true, false},
    {{"Q4_K", GRID_Q4_K}, 2, SUPER_BLOCK, true, true},
    {{"W4 by channel", INTEGERS(4, 0, true, ELEMENT_F32)}, 3, 531, true, true},
};

/* The libraries do not promise this, and a card is of use without it: so only when thorough. */
static void expect_the_same_alone(struct selftest *test, const struct quantize_op *done,
                                  const struct objective *objective)
{
    struct quantize_op op = operation_for(test, objective, &done->grid, done->search_level);
    op.of_expert = done->of_expert;
    op.gain = done->gain;
    run_quantize(test, &op, objective);
    for (int64_t row = 0; row < op.weights.rows; row++)
        for (int64_t column = 0; column < op.weights.columns; column++)
            if (selftest_get(test, op.weights, row, column) !=
                selftest_get(test, done->weights, row, column))
                selftest_mismatch(test, "a matrix's result depends on its batch");
}

/* Up to more than fit in a batch, with two factors, and the last with another search level. */
static void check_batch(struct selftest *test, const struct batch_case *own)
{
    const struct grid *grid = &own->named.grid;
    int count = own->count;
    assert(count >= 2 && count <= MOST_CHECKED + 1);
    struct workload workload = workload_of(test, grid);
    workload.hessian_width = workload.rounded_width = own->width;
    workload.longest_group = grid_group_size(grid, own->width);
    workload.batch = 3;
    workload.of_experts = own->of_experts;
    selftest_begin(test, workload, "%d of %s", count, own->named.name);
    struct factor_op factorings[2];
    for (int i = 0; i < 2; i++) {
        factorings[i] = problem_make(test, own->width, grid_order_group(grid, own->width), false);
        factorings[i].scale *= (float)(1 + 3 * i);
        problem_factor(test, &factorings[i]);
    }
    struct objective objectives[MOST_CHECKED + 1] = {0};
    struct quantize_op ops[MOST_CHECKED + 1];
    for (int i = 0; i < count; i++) {
        objectives[i].weights = new_weights(test, &workload);
        objectives[i].factoring = &factorings[i % 2];
        if (own->has_cross_term)
            add_cross_term(test, &objectives[i]);
        ops[i] = operation_for(test, &objectives[i], grid,
                               i < 2 || i < count - 1 ? SEARCH_POLISH : SEARCH_DEFAULT);
        ops[i].of_expert = own->of_experts;
        ops[i].gain = own->has_cross_term && ops[i].search_level == SEARCH_POLISH;
    }
    if (selftest_device(test))
        device_quantize_batch(test->device, ops, count);
    for (int i = 0; i < count; i++) {
        double loss = loss_of(test, &ops[i], &objectives[i]);
        selftest_expect_value(test, "a sweep's loss", loss, TOLERANCE_SWEEP * loss);
    }
    if (test->large)
        expect_the_same_alone(test, &ops[1], &objectives[1]);
}

void check_quantize_batch(struct selftest *test)
{
    for (int i = 0; i < COUNT_OF(batch_cases); i++)
        check_batch(test, &batch_cases[i]);
}

/* ---- half_quadratic ---- */

static void expect_norms(struct selftest *test, const struct quantize_op *op, struct buffer norms,
                         double tolerance)
{
    double errors[WIDEST], total = 0;
    accept_outputs(test, op);
    selftest_accept(test, norms, op->weights.rows * (int64_t)sizeof(struct row_norms));
    for (int64_t row = 0; row < op->weights.rows; row++) {
        const struct row_norms *found = (const struct row_norms *)selftest_found(test, norms) + row;
        double sums[4] = {0};
        decode_errors(test, op, op->weights, row, errors);
        for (int64_t column = 0; column < op->weights.columns; column++) {
            double pair[] = {fabs(errors[column]),
                             fabsf(selftest_get(test, op->weights, row, column))};
            for (int i = 0; i < 4; i++)
                sums[i] += i < 2 ? pair[i] * pair[i] : pow(pair[i - 2], LP_POWER);
        }
        const float claimed[] = {found->squared_error, found->squared_weight, found->lp_error,
                                 found->lp_weight};
        for (int i = 0; i < 4; i++)
            if (!(fabs(claimed[i] - sums[i]) <= 1e-3 * sums[i]))
                selftest_mismatch(test, "row %lld's norms are not its codes'", (long long)row);
        total += sums[2];
    }
    selftest_expect_value(test, "the loss", total, tolerance * total);
}

void check_half_quadratic(struct selftest *test)
{
    for (int i = 0; i < COUNT_OF(grids); i++) {
        const struct grid *grid = &grids[i].grid;
        if (!grid_is_affine(grid) || grid->default_fit == DEFAULT_FIT_SEARCH)
            continue;
        struct workload workload = workload_of(test, grid);
        selftest_begin(test, workload, "%s", grids[i].name);
        struct matrix weights = new_weights(test, &workload);
        struct quantize_op op = new_operation(test, weights, grid);
        op.weights = weights;
        /* The last is given what the solver found, and fresh buffers for its codes and norms. */
        const enum fitting fittings[] = {FITTING_RANGE, FITTING_SOLVED, FITTING_GIVEN};
        for (int turn = 0; turn < COUNT_OF(fittings); turn++) {
            struct buffer norms = selftest_bytes(test, weights.rows * sizeof(struct row_norms));
            op.codes = selftest_bytes(test, weights.rows * weights.columns);
            SELFTEST_RUN(test, half_quadratic, weights, *grid, fittings[turn], op.codes, op.scales,
                         op.zeros, norms);
            expect_norms(test, &op, norms, turn ? TOLERANCE_SEARCH : 1e-3);
        }
    }
}
