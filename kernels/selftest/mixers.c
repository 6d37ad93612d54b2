/* Checks of the operations of mixers.h. */
#include <math.h>
#include <string.h>

#include "kernels/selftest/harness.h"

enum { SAMPLES = 4 };

static const struct matrix no_matrix;

/* A lone token, a long sample, and two short ones. */
struct samples {
    int64_t tokens, longest;
    struct buffer starts, positions;
};

static struct samples make_samples(struct selftest *test, int64_t longest)
{
    const int32_t starts[SAMPLES + 1] = {0, 9, 10, 10 + (int32_t)longest, 13 + (int32_t)longest};
    struct samples samples = {.tokens = starts[SAMPLES], .longest = longest};
    samples.starts = selftest_bytes(test, sizeof starts);
    memcpy(selftest_given(test, samples.starts), starts, sizeof starts);
    samples.positions = selftest_bytes(test, 4 * samples.tokens);
    int32_t *positions = selftest_given(test, samples.positions);
    for (int i = 0; i < SAMPLES; i++)
        for (int32_t token = starts[i]; token < starts[i + 1]; token++)
            positions[token] = token - starts[i];
    return samples;
}

static struct matrix random_floats(struct selftest *test, int64_t rows, int64_t columns, float size)
{
    return selftest_random(test, ELEMENT_F32, rows, columns, size);
}

static struct matrix blank_floats(struct selftest *test, int64_t rows, int64_t columns)
{
    return selftest_blank(test, ELEMENT_F32, rows, columns);
}

/* Narrower than a warp, or wider than a warp's piece of a row. */
static int64_t begin_rows(struct selftest *test, int number)
{
    int64_t width = number % 2 ? 7 : selftest_size(test, 133, 1061);
    selftest_begin(test, (struct workload){0}, "case %d, %lld wide", number, (long long)width);
    return width;
}

void check_convolve(struct selftest *test)
{
    for (int i = 0; i < 3; i++) {
        int64_t width = begin_rows(test, i);
        struct samples samples = make_samples(test, selftest_size(test, 12, 300));
        struct convolve_op op = {.positions = samples.positions, .dilation = i + 1, .silu = i != 1};
        op.in = random_floats(test, samples.tokens, width, 3);
        op.kernel = random_floats(test, 4 - i % 2, width, 1);
        op.bias = i ? selftest_vector(test, width, -1, 1).data : op.bias;
        op.out = blank_floats(test, samples.tokens, width);
        selftest_set(test, op.in, 8, 2, INFINITY); /* the next sample must not see it */
        if (selftest_device(test))
            test->device->convolve(test->device, &op);
        selftest_expect(test, op.out, TOLERANCE_F32);
    }
}

void check_delta_rule(struct selftest *test)
{
    static const struct {
        const char *name;
        int64_t key_heads, heads, size, value_size;
        bool by_channel, mamba;
        float lower_bound;
    } shapes[] = {
        {"the delta rule", 1, 2, 128, 35, false, false, 0},
        {"the delta rule", 2, 4, 7, 5, false, false, 0},
        {"KDA", 2, 2, 40, 9, true, false, 0},
        {"bounded KDA", 1, 1, 32, 32, true, false, -5},
        {"Mamba-2", 2, 4, 24, 16, false, true, 0},
        {"Mamba-2", 1, 1, 300, 9, false, true, 0},
    };
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int64_t heads = shapes[i].heads, key_heads = shapes[i].key_heads, size = shapes[i].size;
        int64_t values = heads * shapes[i].value_size,
                gates = heads * (shapes[i].by_channel ? size : 1);
        struct workload workload = {.key_size = size,
                                    .state_width =
                                        heads / key_heads * round_up(shapes[i].value_size, 64)};
        selftest_begin(test, workload, "%s, %lld heads of %lld", shapes[i].name, (long long)heads,
                       (long long)size);
        struct samples samples = make_samples(test, selftest_size(test, size > 40 ? 19 : 70, 700));
        struct delta_rule_op op = {.starts = samples.starts,
                                   .samples = SAMPLES,
                                   .key_heads = key_heads,
                                   .heads = heads,
                                   .lower_bound = shapes[i].lower_bound};
        op.q = random_floats(test, samples.tokens, key_heads * size, 2);
        op.k = random_floats(test, samples.tokens, key_heads * size, 2);
        op.v = random_floats(test, samples.tokens, values, 1);
        op.a = random_floats(test, samples.tokens, gates, 2);
        op.b = shapes[i].mamba ? no_matrix : random_floats(test, samples.tokens, heads, 3);
        op.log_rates = selftest_vector(test, heads, -2, 0.5F).data;
        op.biases = selftest_vector(test, gates, -4, 0).data;
        op.skips = shapes[i].mamba ? selftest_vector(test, heads, 0.5F, 2).data : op.skips;
        op.out = blank_floats(test, samples.tokens, values);
        if (selftest_device(test))
            test->device->delta_rule(test->device, &op);
        selftest_expect(test, op.out, TOLERANCE_F32);
    }
}

void check_layer_norm(struct selftest *test)
{
    for (int i = 0; i < 2; i++) {
        int64_t width = begin_rows(test, i);
        struct matrix in = random_floats(test, selftest_size(test, 11, 333), width, 3);
        selftest_set(test, in, 1, 2, INFINITY);
        struct matrix out = i ? in : blank_floats(test, in.rows, width);
        struct buffer gain = selftest_vector(test, width, 0.5F, 2).data;
        SELFTEST_RUN(test, layer_norm, out, in, gain, selftest_vector(test, width, -1, 1).data,
                     0.1F);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

void check_pool(struct selftest *test)
{
    for (int i = 0; i < 4; i++) {
        int64_t width = begin_rows(test, i), columns = i < 2 ? 2 * width : width, ratio = 4 - i % 2;
        struct samples samples = make_samples(test, selftest_size(test, 14, 300));
        struct matrix in = random_floats(test, samples.tokens, columns, 1);
        struct matrix gates = i < 3 ? random_floats(test, samples.tokens, columns, 3) : no_matrix;
        struct matrix biases = i % 2 ? no_matrix : random_floats(test, ratio, columns, 2);
        struct matrix out = blank_floats(test, samples.tokens, width);
        SELFTEST_RUN(test, pool, out, in, gates, biases, samples.positions, ratio);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

/* From -size to size. Every device sums their products exactly, and many sums tie. */
static struct matrix whole_numbers(struct selftest *test, int64_t rows, int64_t columns, float size)
{
    struct matrix matrix = blank_floats(test, rows, columns);
    for (int64_t at = 0; at < rows * columns; at++)
        selftest_set(test, matrix, at / columns, at % columns,
                     roundf(size * selftest_uniform(test)));
    return matrix;
}

void check_select(struct selftest *test)
{
    static const struct {
        int64_t heads, size, ratio, budget, local;
        bool weighted, by_block, tail;
        int64_t span; /* optional: of a first step, which chooses 3 blocks */
    } shapes[] = {
        {6, 32, 1, 8, 0, true, false, false, 0}, {1, 5, 4, 3, 0, false, false, true, 0},
        {2, 8, 3, 5, 0, true, false, false, 0},  {2, 16, 8, 3, 1, false, true, false, 0},
        {2, 8, 2, 4, 0, true, false, false, 3},
    };
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int64_t heads = shapes[i].heads, size = shapes[i].size,
                longest = selftest_size(test, 45, 700);
        selftest_begin(test, (struct workload){.longest_sample = longest, .index_size = size},
                       "%lld heads, %lld groups of %lld", (long long)heads,
                       (long long)shapes[i].budget, (long long)shapes[i].ratio);
        struct samples samples = make_samples(test, longest);
        struct matrix q = whole_numbers(test, samples.tokens, heads * size, 2);
        struct matrix k = whole_numbers(test, samples.tokens, size, 2);
        struct matrix weights =
            shapes[i].weighted ? whole_numbers(test, samples.tokens, heads, 3) : no_matrix;
        int64_t words = (shapes[i].by_block ? heads : 1) * divide_up(longest, MASK_BITS);
        struct matrix mask = blank_floats(test, samples.tokens, words);
        struct matrix candidates =
            shapes[i].span ? blank_floats(test, samples.tokens, words) : no_matrix;
        if (shapes[i].span) {
            struct matrix earlier = whole_numbers(test, samples.tokens, heads * size, 2);
            SELFTEST_RUN(test, select, candidates, earlier, k, weights, samples.starts, SAMPLES,
                         longest, shapes[i].ratio, 3, .span = shapes[i].span);
            selftest_expect(test, candidates, 0);
        }
        SELFTEST_RUN(test, select, mask, q, k, weights, samples.starts, SAMPLES, longest,
                     shapes[i].ratio, shapes[i].budget, shapes[i].local, shapes[i].by_block,
                     shapes[i].tail, .candidates = candidates);
        selftest_expect(test, mask, 0);
    }
}

/* Each shows half of the positions, and always the first. */
static struct matrix random_masks(struct selftest *test, struct samples samples, int64_t masks)
{
    int64_t words = divide_up(samples.longest, MASK_BITS);
    struct matrix mask = blank_floats(test, samples.tokens, masks * words);
    for (int64_t at = 0; at < mask.rows * mask.columns; at++) {
        int bits = (int)((selftest_uniform(test) + 1) * (1 << (MASK_BITS - 1))) | (at % words == 0);
        selftest_set(test, mask, at / mask.columns, at % mask.columns, (float)bits);
    }
    return mask;
}

void check_sparse_attention(struct selftest *test)
{
    static const struct {
        int64_t heads, kv_heads, size, value_size, window, masks, ratio;
    } shapes[] = {{2, 2, 24, 10, 0, 1, 0},
                  {4, 2, 16, 16, 0, 2, 0},
                  {3, 1, 32, 32, 6, 1, 4},
                  {2, 1, 8, 8, 3, 0, 7}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int64_t heads = shapes[i].heads, size = shapes[i].size, ratio = shapes[i].ratio;
        int64_t longest = selftest_size(test, 37, 1100), value_size = shapes[i].value_size;
        struct workload workload = {.longest_sample = longest,
                                    .head_size = size,
                                    .value_size = value_size,
                                    .entries = ratio ? longest / ratio : 0};
        selftest_begin(test, workload, "%lld heads, %lld masks, entries for each %lld",
                       (long long)heads, (long long)shapes[i].masks, (long long)ratio);
        struct samples samples = make_samples(test, longest);
        struct attention_op op = {.starts = samples.starts,
                                  .samples = SAMPLES,
                                  .longest = longest,
                                  .heads = heads,
                                  .kv_heads = shapes[i].kv_heads,
                                  .window = shapes[i].window,
                                  .scale = 3 / sqrtf((float)size)};
        op.q = random_floats(test, samples.tokens, heads * size, 1);
        op.k = random_floats(test, samples.tokens, op.kv_heads * size, 1);
        op.v = random_floats(test, samples.tokens, op.kv_heads * value_size, 1);
        op.sinks = i == 2 ? selftest_vector(test, heads, -2, 2).data : op.sinks;
        op.out = selftest_blank(test, ELEMENT_BF16, samples.tokens, heads * value_size);
        struct matrix mask =
            shapes[i].masks ? random_masks(test, samples, shapes[i].masks) : no_matrix;
        struct matrix entries = ratio ? random_floats(test, samples.tokens, size, 1) : no_matrix;
        SELFTEST_RUN(test, sparse_attention, op, mask, entries, max64(shapes[i].masks, 1), ratio);
        for (int64_t token = 0; token < samples.tokens; token++)
            selftest_expect(test, matrix_rows(op.out, token, 1), TOLERANCE_ATTENTION);
    }
}

void check_mix(struct selftest *test)
{
    static const struct {
        int64_t inputs, outputs, weights;
    } shapes[] = {{4, 3, 12}, {4, 1, 0}, {3, 3, 3}, {1, 4, 4}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int64_t width = begin_rows(test, i), tokens = selftest_size(test, 11, 333);
        bool accumulate = i > 1;
        struct matrix in = random_floats(test, tokens, shapes[i].inputs * width, 3);
        struct matrix weights =
            shapes[i].weights ? random_floats(test, tokens, shapes[i].weights, 1) : no_matrix;
        struct matrix out =
            random_floats(test, tokens, shapes[i].outputs * width, accumulate ? 1 : NAN);
        SELFTEST_RUN(test, mix, out, in, weights, width, i % 3 ? 0.25F : 1, accumulate, i == 2);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

void check_hyper_weights(struct selftest *test)
{
    for (int i = 0; i < 3; i++) {
        int64_t streams = i == 1 ? 3 : 4, width = i == 2 ? streams : streams * (streams + 2);
        selftest_begin(test, (struct workload){0}, "%lld streams, %lld wide", (long long)streams,
                       (long long)width);
        struct matrix in = random_floats(test, selftest_size(test, 37, 333), width, 3);
        struct matrix out = blank_floats(test, in.rows, width);
        struct buffer bases = selftest_vector(test, width, -1, 1).data;
        SELFTEST_RUN(test, hyper_weights, out, in, bases,
                     selftest_vector(test, i == 2 ? 1 : 3, 0.5F, 2).data, streams, i ? 2 : 20,
                     1e-3F);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

void check_agreement(struct selftest *test)
{
    for (int i = 0; i < 2; i++) {
        int64_t width = begin_rows(test, i), tokens = selftest_size(test, 11, 333), streams = 4 - i;
        /* The root is steep at 0, where it would magnify the rounding of other numbers. */
        struct matrix a = whole_numbers(test, tokens, streams * width, 2);
        struct matrix b = whole_numbers(test, tokens, streams * width, 2);
        struct matrix out = blank_floats(test, tokens, streams);
        SELFTEST_RUN(test, agreement, out, a, b);
        selftest_expect(test, out, TOLERANCE_F32);
    }
}

void check_depth_attention(struct selftest *test)
{
    static const int counts[] = {3, DEPTH_MOST_VECTORS - 1, 0};
    for (int i = 0; i < COUNT_OF(counts); i++) {
        int64_t width = begin_rows(test, i), tokens = selftest_size(test, 5, 333);
        float size = 1 / sqrtf((float)width);
        struct depth_attention_op op = {.epsilon = 0.25F};
        op.running = random_floats(test, tokens, width, 1);
        if (counts[i])
            op.stored = selftest_random(test, ELEMENT_BF16, tokens, counts[i] * width, 2);
        op.gain = selftest_vector(test, width, 0, 2).data;
        op.query = selftest_vector(test, width, -2 * size, 2 * size).data;
        op.out = blank_floats(test, tokens, width);
        if (selftest_device(test))
            test->device->depth_attention(test->device, &op);
        selftest_expect(test, op.out, TOLERANCE_F32);
    }
}
