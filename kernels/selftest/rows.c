/* Checks of transfers, and of the operations that take each row by itself. */
#include <math.h>
#include <string.h>

#include "kernels/selftest/harness.h"

static const char *const type_names[] = {"f32", "bf16", "f16"};
static const struct buffer none;

static int64_t token_count(const struct exam *exam)
{
    return exam_size(exam, 11, 333);
}

/* Narrower than a warp, wider than a block, and a multiple of any vector. */
static int64_t width_of(const struct exam *exam, int number)
{
    const int64_t widths[] = {exam_size(exam, 301, 5003), 7, exam_size(exam, 136, 2048)};
    return widths[number % 3];
}

static void begin(struct exam *exam, int64_t width, enum element out, enum element in)
{
    exam_begin(exam, (struct workload){.tokens = token_count(exam)}, "%s from %s, %lld wide",
               type_names[out], type_names[in], (long long)width);
}

static struct matrix random_rows(struct exam *exam, enum element type, int64_t width)
{
    return exam_random(exam, type, token_count(exam), width, 3);
}

/* No operation may hide an overflow. */
static void add_overflow(struct exam *exam, struct matrix matrix)
{
    exam_set(exam, matrix, 1, 2, INFINITY);
    exam_set(exam, matrix, 4, matrix.columns - 1, NAN);
}

/* `count` different rows out of `among`. */
static struct buffer scattered_rows(struct exam *exam, int64_t count, int64_t among)
{
    struct buffer rows = exam_bytes(exam, count * 4);
    int32_t *given = exam_given(exam, rows);
    for (int64_t i = 0; i < count; i++)
        given[i] = (int32_t)((i * 7919 + 3) % among);
    return rows;
}

void check_transfers(struct exam *exam)
{
    int64_t count = exam_size(exam, 100003, 10000019);
    exam_begin(exam, (struct workload){0}, "%lld bytes", (long long)count * 4);
    struct buffer all = exam_vector(exam, count, -1, 1).data;
    struct device *device = exam_device(exam);
    if (!device)
        return;
    char patch[] = "the host's copy may change at once";
    device->clear(device, buffer_at(all, 1001), 5003);
    memset(exam_given(exam, buffer_at(all, 1001)), 0, 5003);
    for (int64_t at = 1990; at < 2400; at += 21) {
        device->upload(device, buffer_at(all, at), patch, sizeof patch);
        memcpy(exam_given(exam, buffer_at(all, at)), patch, sizeof patch);
        patch[0]++;
    }
}

void check_convert(struct exam *exam)
{
    for (int i = 0; i < 10; i++) {
        bool in_place = i == 9;
        enum element to = i % 3, from = i / 3 % 3;
        int64_t width = width_of(exam, i + i / 3);
        begin(exam, width, to, from);
        struct matrix in = random_rows(exam, from, width);
        add_overflow(exam, in);
        exam_set(exam, in, 0, 0, 3e-6F); /* subnormal in f16 */
        struct matrix out = in_place ? in : exam_blank(exam, to, in.rows, width);
        EXAM_RUN(exam, convert, out, in, .scale = i % 2 ? 0.7F : 1, .limit = i % 4 == 1 ? 1.5F : 0);
        exam_expect(exam, out, 0);
    }
}

void check_round_inputs(struct exam *exam)
{
    static const struct input_grid grids[] = {
        {INPUTS_INT8, 0, {0, 0}},       {INPUTS_BALANCED, 0, {0, 0}},
        {INPUTS_ASYMMETRIC, 0, {0, 0}}, {INPUTS_E4M3, 0, {0, 0}},
        {INPUTS_E4M3, 128, {0, 0}},     {INPUTS_ASYMMETRIC, 0, {0.02F, -7}},
        {INPUTS_INT8, 32, {0, 0}},      {INPUTS_E4M3, 0, {0.005F, 0}},
    };
    for (int i = 0; i < COUNT_OF(grids); i++) {
        enum element to = i % 2, from = i / 2 % 2;
        int64_t width = width_of(exam, i);
        begin(exam, width, to, from);
        struct matrix in = random_rows(exam, from, width);
        struct matrix out = to == from ? in : exam_blank(exam, to, in.rows, width);
        EXAM_RUN(exam, round_inputs, out, in, grids[i]);
        exam_expect(exam, out, 0);
    }
}

void check_norm(struct exam *exam)
{
    for (int i = 0; i < 6; i++) {
        enum element to = i == 1 || i == 3 ? ELEMENT_BF16 : ELEMENT_F32;
        int64_t width = width_of(exam, i), columns = i % 3 ? 3 * width : width;
        begin(exam, width, to, ELEMENT_F32);
        struct matrix in = random_rows(exam, ELEMENT_F32, columns);
        add_overflow(exam, in);
        struct matrix out = i == 2 ? in : random_rows(exam, to, columns);
        EXAM_RUN(exam, norm, out, in, exam_vector(exam, width, 0.5F, 2).data, width,
                 .epsilon = 0.1F, .accumulate = i > 3);
        exam_expect(exam, out, TOLERANCE_F32);
    }
}

void check_rope(struct exam *exam)
{
    static const struct {
        int64_t heads, size, first, rotated;
    } shapes[] = {{3, 64, 0, 64}, {5, 24, 0, 10}, {2, 192, 128, 64}, {1, 130, 0, 130}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int64_t width = shapes[i].heads * shapes[i].size, positions = token_count(exam) + 5;
        begin(exam, width, ELEMENT_F32, ELEMENT_F32);
        struct matrix heads = random_rows(exam, ELEMENT_F32, width);
        struct matrix table = exam_random(exam, ELEMENT_F32, positions, shapes[i].rotated, 1);
        EXAM_RUN(exam, rope, heads, table, scattered_rows(exam, heads.rows, positions),
                 shapes[i].size, shapes[i].first, .adjacent = i == 1 || i == 2);
        exam_expect(exam, heads, TOLERANCE_F32);
    }
}

void check_gated(struct exam *exam)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(exam, i);
        begin(exam, width, ELEMENT_BF16, ELEMENT_F32);
        struct matrix gate = random_rows(exam, ELEMENT_F32, width);
        struct matrix up = random_rows(exam, ELEMENT_F32, width);
        add_overflow(exam, gate);
        exam_set(exam, gate, 2, 0, -200); /* exp overflows */
        exam_set(exam, gate, 2, 1, 100);
        struct matrix out = exam_blank(exam, ELEMENT_BF16, up.rows, width);
        EXAM_RUN(exam, gated, out, gate, up, i / 2 ? exam_vector(exam, up.rows, 0, 2).data : none,
                 (enum activation)(i % (ACTIVATION_SIGMOID + 1)));
        exam_expect(exam, out, TOLERANCE_F32);
    }
}

void check_gather(struct exam *exam)
{
    for (int i = 0; i < 5; i++) {
        bool in_place = i == 4;
        enum element to = i % 2, from = i / 2 % 2;
        int64_t width = width_of(exam, i);
        begin(exam, width, to, from);
        struct matrix in = random_rows(exam, from, width);
        struct matrix out = in_place ? in : exam_blank(exam, to, in.rows - 3, width);
        EXAM_RUN(exam, gather, out, in, in_place ? none : scattered_rows(exam, out.rows, in.rows),
                 i % 3 ? exam_vector(exam, out.rows, -2, 2).data : none);
        exam_expect(exam, out, 0);
    }
}

void check_combine(struct exam *exam)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(exam, i);
        begin(exam, width, ELEMENT_F32, ELEMENT_F32);
        struct matrix out = random_rows(exam, ELEMENT_F32, width);
        struct matrix in = exam_random(exam, ELEMENT_F32, out.rows - 3, width, 1);
        EXAM_RUN(exam, combine, out, in, i % 2 ? none : scattered_rows(exam, in.rows, out.rows),
                 i / 2 ? none : exam_vector(exam, in.rows, -2, 2).data);
        exam_expect(exam, out, TOLERANCE_F32);
    }
}

void check_difference(struct exam *exam)
{
    for (int i = 0; i < 8; i++) {
        enum element to = i % 2, from = i / 2 % 2;
        int64_t width = width_of(exam, i);
        begin(exam, width, to, from);
        struct matrix a = random_rows(exam, from, width), b = random_rows(exam, i / 4, width);
        struct matrix out = i == 0 ? a : i == 7 ? b : exam_blank(exam, to, a.rows, width);
        EXAM_RUN(exam, difference, out, a, b);
        exam_expect(exam, out, 0);
    }
}

void check_row_dot(struct exam *exam)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(exam, i);
        begin(exam, width, ELEMENT_F32, i % 2);
        struct matrix a = random_rows(exam, i % 2, width), b = random_rows(exam, i % 2, width);
        add_overflow(exam, a);
        struct matrix out = exam_vector(exam, a.rows, 5, 6);
        EXAM_RUN(exam, row_dot, out.data, a, b);
        exam_expect(exam, out, TOLERANCE_F32);
    }
}

void check_column_squares(struct exam *exam)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = width_of(exam, i), tokens = token_count(exam) * (i == 1 ? 29 : 1);
        exam_begin(exam, (struct workload){.tokens = tokens}, "%s, %lld by %lld", type_names[i % 2],
                   (long long)tokens, (long long)width);
        struct matrix in = exam_random(exam, i % 2, tokens, width, 3);
        add_overflow(exam, in);
        struct matrix out = exam_vector(exam, width, 5, 6);
        EXAM_RUN(exam, column_squares, out.data, in);
        exam_expect(exam, out, TOLERANCE_F32);
    }
}

static void expect_score(struct exam *exam, const struct score *score)
{
    exam_expect_value(exam, "a drift", score->drift / score->sum[0], 1e-4);
    for (int model = 0; model < 2; model++) {
        exam_expect_value(exam, "a log sum", score->largest[model] + log(score->sum[model]), 1e-4);
        exam_expect_value(exam, "a target's logit", score->target[model], 1e-4);
        exam_expect_value(exam, "a best token", score->best[model], 0);
    }
}

void check_score(struct exam *exam)
{
    int64_t tokens = token_count(exam), bytes = tokens * (int64_t)sizeof(struct score);
    int64_t tile = width_of(exam, 0), vocabulary = 2 * tile + 5;
    for (int i = 0; i < 2; i++) {
        begin(exam, vocabulary, ELEMENT_F32, ELEMENT_F32);
        struct matrix logits[2];
        for (int model = 0; model < 2; model++) {
            logits[model] = random_rows(exam, ELEMENT_F32, vocabulary);
            /* A clear winner, which comes twice in most rows. */
            for (int64_t at = 0; at < 2 * tokens; at++)
                exam_set(exam, logits[model], at / 2, (at * 131 + model) % vocabulary, 4);
        }
        struct buffer scores = exam_bytes(exam, bytes);
        memset(exam_given(exam, scores), 0, (size_t)bytes);
        struct buffer targets = scattered_rows(exam, tokens, vocabulary);
        for (int64_t first = 0; first < vocabulary; first += tile) {
            int64_t count = min64(tile, vocabulary - first);
            EXAM_RUN(
                exam, score, scores,
                {matrix_columns(logits[0], first, count), matrix_columns(logits[1], first, count)},
                targets, first, .scale = 1.5F, .soft_cap = i ? 5 : 0);
        }
        exam_accept(exam, scores, bytes);
        for (int64_t token = 0; token < tokens; token++)
            expect_score(exam, (const struct score *)exam_found(exam, scores) + token);
    }
}
