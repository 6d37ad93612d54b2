/* Checks of transfers, and of the operations that take each row by itself. */
#include <math.h>
#include <string.h>

#include "kernels/selftest/harness.h"

static const char *const type_names[] = {"f32", "bf16", "f16"};
static const struct buffer none;

static int64_t token_count(const struct selftest *test)
{
    return selftest_size(test, 11, 333);
}

/* Narrower than a warp, wider than a block, and a multiple of any vector. */
static int64_t width_of(const struct selftest *test, int number)
{
    const int64_t widths[] = {selftest_size(test, 301, 5003), 7, selftest_size(test, 136, 2048)};
    return widths[number % 3];
}

static void begin(struct selftest *test, int64_t width, enum element out, enum element in)
{
    selftest_begin(test, (struct workload){.tokens = token_count(test)}, "%s from %s, %lld wide",
                   type_names[out], type_names[in], (long long)width);
}

static struct matrix random_rows(struct selftest *test, enum element type, int64_t width)
{
    return selftest_random(test, type, token_count(test), width, 3);
}

/* No operation may hide an overflow. */
static void add_overflow(struct selftest *test, struct matrix matrix)
{
    selftest_set(test, matrix, 1, 2, INFINITY);
    selftest_set(test, matrix, 4, matrix.columns - 1, NAN);
}

/* `count` different rows out of `among`. */
static struct buffer scattered_rows(struct selftest *test, int64_t count, int64_t among)
{
    struct buffer rows = selftest_bytes(test, count * 4);
    int32_t *given = selftest_given(test, rows);
    for (int64_t i = 0; i < count; i++)
        given[i] = (int32_t)((i * 7919 + 3) % among);
    return rows;
}

void check_transfers(struct selftest *test)
{
    int64_t count = selftest_size(test, 100003, 10000019);
    selftest_begin(test, (struct workload){0}, "%lld bytes", (long long)count * 4);
    struct buffer all = selftest_vector(test, count, -1, 1).data;
    struct device *device = selftest_device(test);
    if (!device)
        return;
    char patch[] = "the host's copy may change at once";
    device->clear(device, buffer_at(all, 1001), 5003);
    memset(selftest_given(test, buffer_at(all, 1001)), 0, 5003);
    for (int64_t at = 1990; at < 2400; at += 21) {
        device->upload(device, buffer_at(all, at), patch, sizeof patch);
        memcpy(selftest_given(test, buffer_at(all, at)), patch, sizeof patch);
        patch[0]++;
    }
}

void check_convert(struct selftest *test)
{
    for (int i = 0; i < 10; i++) {
        bool in_place = i == 9;
        enum element to = i % 3, from = i / 3 % 3;
        int64_t width = width_of(test, i + i / 3);
        begin(test, width, to, from);
        struct matrix in = random_rows(test, from, width);
        add_overflow(test, in);
        selftest_set(test, in, 0, 0, 3e-6F); /* subnormal in f16 */
        struct matrix out = in_place ? in : selftest_blank(test, to, in.rows, width);
        SELFTEST_RUN(test, convert, out, in, .scale = i % 2 ? 0.7F : 1,
                     .limit = i % 4 == 1 ? 1.5F : 0);
        selftest_expect(test, out, 0);
    }
}

void check_round_inputs(struct selftest *test)
{
    static const struct input_grid grids[] = {
        {.kind = INPUTS_INT8},
        {.kind = INPUTS_BALANCED},
        {.kind = INPUTS_ASYMMETRIC},
        {.kind = INPUTS_E4M3},
        {INPUTS_E4M3, .group = 128},
        {INPUTS_ASYMMETRIC, .fixed = {0.02F, -7}},
        {INPUTS_INT8, .group = 32},
        {INPUTS_E4M3, .fixed = {0.005F, 0}},
        {INPUTS_MXFP8, .group = 32},
        {INPUTS_MXFP4, .group = 32},
        {INPUTS_NVFP4, 16, .tensor_scale = 1100},
        {INPUTS_NVFP4, 16, .tensor_scale = 0.01F},
    };
    for (int i = 0; i < COUNT_OF(grids); i++) {
        enum element to = i % 2, from = i / 2 % 2;
        int64_t width = width_of(test, i);
        begin(test, width, to, from);
        struct matrix in = random_rows(test, from, width);
        struct matrix out = to == from ? in : selftest_blank(test, to, in.rows, width);
        struct buffer gates = i % 3 == 1 ? selftest_vector(test, in.rows, 0.5F, 2).data : none;
        SELFTEST_RUN(test, round_inputs, out, in, grids[i], gates);
        selftest_expect(test, out, 0);
    }
}

void check_row_peaks(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(test, i);
        begin(test, width, ELEMENT_F32, i % 2);
        struct matrix in = random_rows(test, i % 2, width);
        add_overflow(test, in);
        struct matrix peaks = selftest_vector(test, in.rows, 1, 4);
        struct buffer gates = i / 2 ? selftest_vector(test, in.rows, 0.5F, 2).data : none;
        SELFTEST_RUN(test, row_peaks, peaks.data, in, gates);
        selftest_expect(test, peaks, 0);
    }
}

void check_norm(struct selftest *test)
{
    for (int i = 0; i < 6; i++) {
        enum element to = i == 1 || i == 3 ? ELEMENT_BF16 : ELEMENT_F32;
        int64_t width = width_of(test, i), columns = i % 3 ? 3 * width : width;
        begin(test, width, to, ELEMENT_F32);
        struct matrix in = random_rows(test, ELEMENT_F32, columns);
        add_overflow(test, in);
        struct matrix out = i == 2 ? in : random_rows(test, to, columns);
        SELFTEST_RUN(test, norm, out, in, selftest_vector(test, width, 0.5F, 2).data, width,
                     .epsilon = 0.1F, .accumulate = i > 3);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

void check_rope(struct selftest *test)
{
    static const struct {
        int64_t heads, size, first, rotated;
    } shapes[] = {{3, 64, 0, 64}, {5, 24, 0, 10}, {2, 192, 128, 64}, {1, 130, 0, 130}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int64_t width = shapes[i].heads * shapes[i].size, positions = token_count(test) + 5;
        begin(test, width, ELEMENT_F32, ELEMENT_F32);
        struct matrix heads = random_rows(test, ELEMENT_F32, width);
        struct matrix table = selftest_random(test, ELEMENT_F32, positions, shapes[i].rotated, 1);
        SELFTEST_RUN(test, rope, heads, table, scattered_rows(test, heads.rows, positions),
                     shapes[i].size, shapes[i].first, .adjacent = i == 1 || i == 2);
        selftest_expect(test, heads, TOLERANCE_F32);
    }
}

void check_gated(struct selftest *test)
{
    for (int i = 0; i < ACTIVATION_COUNT; i++) {
        int64_t width = width_of(test, i);
        begin(test, width, ELEMENT_BF16, ELEMENT_F32);
        bool interleaved = i == ACTIVATION_SWIGLU_OAI;
        struct matrix gate = random_rows(test, ELEMENT_F32, interleaved ? 2 * width : width);
        struct matrix up = random_rows(test, ELEMENT_F32, width);
        add_overflow(test, gate);
        selftest_set(test, gate, 2, 0, -200); /* exp overflows */
        selftest_set(test, gate, 2, 1, 100);
        struct matrix out =
            selftest_blank(test, i == ACTIVATION_NONE ? ELEMENT_F32 : ELEMENT_BF16, up.rows, width);
        up.columns = i == ACTIVATION_RELU_SQUARED ? 0 : up.columns;
        SELFTEST_RUN(test, gated, out, gate, up,
                     i / 2 ? selftest_vector(test, up.rows, 0, 2).data : none, (enum activation)i,
                     interleaved ? 0.5F : 0, interleaved);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

void check_gather(struct selftest *test)
{
    for (int i = 0; i < 5; i++) {
        bool in_place = i == 4;
        enum element to = i % 2, from = i / 2 % 2;
        int64_t width = width_of(test, i);
        begin(test, width, to, from);
        struct matrix in = random_rows(test, from, width);
        struct matrix out = in_place ? in : selftest_blank(test, to, in.rows - 3, width);
        SELFTEST_RUN(test, gather, out, in,
                     in_place ? none : scattered_rows(test, out.rows, in.rows),
                     i % 3 ? selftest_vector(test, out.rows, -2, 2).data : none);
        selftest_expect(test, out, 0);
    }
}

void check_combine(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(test, i);
        begin(test, width, ELEMENT_F32, ELEMENT_F32);
        struct matrix out = random_rows(test, ELEMENT_F32, width);
        struct matrix in = selftest_random(test, ELEMENT_F32, out.rows - 3, width, 1);
        SELFTEST_RUN(test, combine, out, in, i % 2 ? none : scattered_rows(test, in.rows, out.rows),
                     i / 2 ? none : selftest_vector(test, in.rows, -2, 2).data);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

/* The last token's logits are not finite. */
void check_route(struct selftest *test)
{
    static const struct routing routings[] = {{ROUTING_SOFTMAX, 37, 4, 1, 1, true, 1},
                                              {ROUTING_SIGMOID, 24, 5, 4, 2, true, 2.5F},
                                              {ROUTING_SQRT_SOFTPLUS, 9, 2, 1, 1, false, 1.5F}};
    for (int i = 0; i < COUNT_OF(routings); i++) {
        struct route_op op = {routings[i], .given = i == 2};
        int64_t experts = op.routing.expert_count, active = op.routing.active_count;
        int64_t tokens = token_count(test), bytes = 8 * tokens * active;
        begin(test, experts, ELEMENT_F32, ELEMENT_F32);
        op.logits = random_rows(test, ELEMENT_F32, experts);
        selftest_set(test, op.logits, tokens - 1, 3, NAN);
        op.shared_logits = i ? random_rows(test, ELEMENT_F32, 1) : op.shared_logits;
        op.correction = selftest_vector(test, experts, 0, 0.3F).data;
        op.factors = selftest_vector(test, experts, 0.5F, 2).data;
        op.spare = selftest_blank(test, ELEMENT_F32, tokens, experts + op.routing.group_count);
        struct matrix shared_gates = selftest_vector(test, tokens, 5, 6);
        op.shared_gates = shared_gates.data;
        op.choices = selftest_bytes(test, bytes);
        struct expert_choice *given = selftest_given(test, op.choices);
        for (int64_t at = 0; at < tokens * active; at++)
            given[at] = (struct expert_choice){.expert = (int32_t)(at % experts)};
        if (selftest_device(test))
            test->device->route(test->device, &op);
        selftest_accept_matrix(test, op.logits);
        selftest_accept_matrix(test, op.spare);
        selftest_expect(test, shared_gates, TOLERANCE_F32);
        selftest_accept(test, op.choices, bytes);
        const struct expert_choice *found = selftest_found(test, op.choices);
        for (int64_t at = 0; at < tokens * active; at++) {
            selftest_expect_value(test, "an expert", found[at].expert, 0);
            selftest_expect_value(test, "a gate", found[at].gate, TOLERANCE_F32);
        }
    }
}

void check_decode(struct selftest *test)
{
    static const struct grid grids[] = {
        GRID_HQQ(4, 64, ELEMENT_F16),   GRID_Q4_K,  GRID_IQ4_NL, GRID_QQQ_GROUP(128),
        GRID_FP8_CHANNEL(ELEMENT_BF16), GRID_NVFP4, GRID_IQ3_XXS};
    for (int i = 0; i < COUNT_OF(grids); i++) {
        const struct grid *grid = &grids[i];
        int64_t rows = token_count(test);
        int64_t width = grid->scaling == SCALING_MULTIPLE ? 3 * SUPER_BLOCK : width_of(test, 0);
        int64_t groups = rows * grid_group_count(grid, width);
        begin(test, width, i % 2, ELEMENT_F32);
        struct buffer codes = selftest_bytes(test, rows * width);
        uint8_t *given = selftest_given(test, codes);
        for (int64_t at = 0; at < rows * width; at++)
            given[at] = (uint8_t)(at * 7919 % 1009 % (grid->bits == 8 ? 256 : 16));
        struct buffer scales = selftest_vector(test, groups, 0.1F, 2).data;
        struct buffer zeros = selftest_vector(test, groups, 0, 9).data;
        struct buffer units =
            selftest_vector(test, rows * grid_unit_count(grid, width) + 1, 0.2F, 0.3F).data;
        struct matrix out = selftest_blank(test, i % 2, rows, width);
        SELFTEST_RUN(test, decode, out, *grid, codes, scales, zeros, units);
        selftest_expect(test, out, 0);
    }
}

void check_difference(struct selftest *test)
{
    for (int i = 0; i < 8; i++) {
        enum element to = i % 2, from = i / 2 % 2;
        int64_t width = width_of(test, i);
        begin(test, width, to, from);
        struct matrix a = random_rows(test, from, width), b = random_rows(test, i / 4, width);
        struct matrix out = i == 0 ? a : i == 7 ? b : selftest_blank(test, to, a.rows, width);
        SELFTEST_RUN(test, difference, out, a, b);
        selftest_expect(test, out, 0);
    }
}

void check_row_dot(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(test, i);
        begin(test, width, ELEMENT_F32, i % 2);
        struct matrix a = random_rows(test, i % 2, width), b = random_rows(test, i % 2, width);
        add_overflow(test, a);
        struct matrix out = selftest_vector(test, a.rows, 5, 6);
        SELFTEST_RUN(test, row_dot, out.data, a, b);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

void check_column_squares(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(test, i), tokens = token_count(test) * (i == 1 ? 29 : 1);
        selftest_begin(test, (struct workload){.tokens = tokens}, "%s, %lld by %lld",
                       type_names[i % 2], (long long)tokens, (long long)width);
        struct matrix in = selftest_random(test, i % 2, tokens, width, 3);
        add_overflow(test, in);
        struct matrix out = selftest_vector(test, width, 5, 6);
        SELFTEST_RUN(test, column_squares, out.data, in);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

static void expect_score(struct selftest *test, const struct score *score)
{
    selftest_expect_value(test, "a logit gap", score->logit_gap / score->sum[0], 1e-4);
    for (int model = 0; model < 2; model++) {
        selftest_expect_value(test, "a log sum", score->largest[model] + log(score->sum[model]),
                              1e-4);
        selftest_expect_value(test, "a target's logit", score->target[model], 1e-4);
        selftest_expect_value(test, "a best token", score->best[model], 0);
    }
}

void check_score(struct selftest *test)
{
    int64_t tokens = token_count(test), bytes = tokens * (int64_t)sizeof(struct score);
    int64_t tile = width_of(test, 0), vocabulary = 2 * tile + 5;
    for (int i = 0; i < 2; i++) {
        begin(test, vocabulary, ELEMENT_F32, ELEMENT_F32);
        struct matrix logits[2];
        for (int model = 0; model < 2; model++) {
            logits[model] = random_rows(test, ELEMENT_F32, vocabulary);
            /* A clear winner, which comes twice in most rows. */
            for (int64_t at = 0; at < 2 * tokens; at++)
                selftest_set(test, logits[model], at / 2, (at * 131 + model) % vocabulary, 4);
        }
        struct buffer scores = selftest_bytes(test, bytes);
        memset(selftest_given(test, scores), 0, (size_t)bytes);
        struct buffer targets = scattered_rows(test, tokens, vocabulary);
        for (int64_t first = 0; first < vocabulary; first += tile) {
            int64_t count = min64(tile, vocabulary - first);
            SELFTEST_RUN(
                test, score, scores,
                {matrix_columns(logits[0], first, count), matrix_columns(logits[1], first, count)},
                targets, first, .scale = 1.5F, .soft_cap = i ? 5 : 0);
        }
        selftest_accept(test, scores, bytes);
        for (int64_t token = 0; token < tokens; token++)
            expect_score(test, (const struct score *)selftest_found(test, scores) + token);
    }
}
