/* The indexer's operations and sparse attention, against their definitions in double precision. */
#include <math.h>

#include "engine/base/numbers.h"
#include "tests/unit/kernel_harness.h"

/* Lengths of 1, of less than a group, and of more than a panel of queries and a run of keys. */
static const int32_t STARTS[] = {0, 1, 4, 25, 164};
enum { SAMPLES = COUNT_OF(STARTS) - 1, TOKENS = 164, LONGEST = 139 };
enum { WORDS = (LONGEST + MASK_BITS - 1) / MASK_BITS };

static const struct matrix none;

static int32_t start_of(int64_t token)
{
    int sample = 0;
    while (STARTS[sample + 1] <= token)
        sample++;
    return STARTS[sample];
}

static double dot(struct matrix a, int64_t a_row, int64_t a_head, struct matrix b, int64_t b_row,
                  int64_t b_head, int64_t size)
{
    double sum = 0;
    for (int64_t i = 0; i < size; i++)
        sum += get(a, a_row, a_head * size + i) * get(b, b_row, b_head * size + i);
    return sum;
}

/* Multiples of `unit` within +-1, which bf16 holds, and whose products every variant sums exactly.
 */
static struct matrix new_coarse(struct trial *trial, int64_t columns, double unit)
{
    struct matrix matrix = new_matrix(trial, ELEMENT_F32, TOKENS, columns, 1);
    for (int64_t at = 0; at < TOKENS * columns; at++)
        set(matrix, at / columns, at % columns,
            unit * round(get(matrix, at / columns, at % columns) / unit));
    return matrix;
}

static void try_layer_norm(struct trial *trial, const void *context)
{
    int64_t width = *(const int *)context;
    struct matrix before = new_matrix(trial, ELEMENT_F32, 9, width, 3);
    struct matrix constants = new_matrix(trial, ELEMENT_F32, 2, width, 2);
    for (int64_t i = 0; i < width; i++) /* a mean far above the spread */
        set(before, 3, i, get(before, 3, i) + 50);
    set(before, 5, 0, INFINITY);
    struct matrix out = copy_matrix(trial, before);
    DEVICE_RUN(trial->device, layer_norm, out, width % 2 ? out : before, constants.data,
               matrix_rows(constants, 1, 1).data, 0.25F);
    for (int64_t row = 0; trial->judged && row < out.rows; row++) {
        double mean = 0, variance = 0;
        for (int64_t i = 0; i < width; i++)
            mean += get(before, row, i) / (double)width;
        for (int64_t i = 0; i < width; i++)
            variance += pow(get(before, row, i) - mean, 2) / (double)width;
        for (int64_t i = 0; i < width; i++)
            assert_near(get(out, row, i),
                        get(constants, 0, i) * (get(before, row, i) - mean) /
                                sqrt(variance + 0.25) +
                            get(constants, 1, i),
                        2e-6 * (1 + fabs(mean)));
    }
}

static void layer_norm_centres_and_scales(void **state)
{
    (void)state;
    for (const int *width = (const int[]){5, 128, 0}; *width; width++)
        run_trials((struct workload){0}, try_layer_norm, width);
}

static const struct pooling {
    int64_t width, ratio;
    bool overlaps, gated, biased;
} poolings[] = {{37, 4, true, true, true},
                {16, 8, false, true, true},
                {5, 3, false, false, false},
                {8, 1, true, true, false}};

static double pooled(const struct pool_op *op, int64_t token, int64_t channel)
{
    int64_t own_first = token + 1 - op->ratio, overlap = op->in.columns - op->out.columns;
    if ((own_first - start_of(token)) % op->ratio)
        return 0;
    double sum = 0, total = 0;
    for (int64_t member = max64(own_first - (overlap ? op->ratio : 0), start_of(token));
         member <= token; member++) {
        int64_t column = channel + (member >= own_first ? overlap : 0);
        double gate = op->gates.columns ? get(op->gates, member, column) : 0;
        gate += op->biases.columns ? get(op->biases, (member - start_of(token)) % op->ratio, column)
                                   : 0;
        sum += exp(gate) * get(op->in, member, column);
        total += exp(gate);
    }
    return sum / total;
}

static void try_pool(struct trial *trial, const void *context)
{
    const struct pooling *shape = context;
    int64_t columns = shape->width * (shape->overlaps ? 2 : 1);
    int32_t positions[TOKENS];
    for (int32_t token = 0; token < TOKENS; token++)
        positions[token] = token - start_of(token);
    struct pool_op op = {.positions = new_integers(trial, positions, TOKENS),
                         .ratio = shape->ratio};
    op.out = new_matrix(trial, ELEMENT_F32, TOKENS, shape->width, NAN);
    op.in = new_matrix(trial, ELEMENT_F32, TOKENS, columns, 1);
    /* The exp of the unbiased gates overflows a float. */
    op.gates = shape->gated
                   ? new_matrix(trial, ELEMENT_F32, TOKENS, columns, shape->biased ? 3 : 200)
                   : none;
    op.biases = shape->biased ? new_matrix(trial, ELEMENT_F32, shape->ratio, columns, 2) : none;
    trial->device->pool(trial->device, &op);
    for (int64_t token = 0; trial->judged && token < TOKENS; token++)
        for (int64_t channel = 0; channel < shape->width; channel++)
            assert_near(get(op.out, token, channel), pooled(&op, token, channel), 2e-6);
}

static void pool_weighs_each_complete_group(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(poolings); i++)
        run_trials((struct workload){0}, try_pool, &poolings[i]);
}

static const struct selection {
    int64_t heads, size, ratio, budget, local;
    bool weighted, by_block, tail, narrowed;
    int64_t span;
} selections[] = {
    {3, 20, 1, 16, .weighted = true},
    {1, 3, 4, 5, .tail = true},
    {2, 8, 3, 7, .weighted = true},
    {2, 16, 8, 4, 2, .by_block = true},
    {1, 4, 1, .budget = 200},
    {2, 8, 2, 3, .weighted = true, .span = 5},
    {2, 8, 2, 4, .weighted = true, .narrowed = true},
};

static bool shows(struct matrix mask, int64_t token, int64_t index, int64_t position)
{
    return (int)get(mask, token, index * WORDS + position / MASK_BITS) >> position % MASK_BITS & 1;
}

static double group_score(const struct select_op *op, int64_t token, int64_t index, int64_t group)
{
    int64_t size = op->k.columns, first = start_of(token) + group * op->ratio;
    double score = op->by_block ? -INFINITY : 0;
    if (op->candidates.columns && !shows(op->candidates, token, 0, group * op->ratio))
        return -INFINITY;
    if (op->by_block && first + op->local * op->ratio > token)
        return INFINITY;
    for (int64_t key = first; op->by_block && key < first + op->ratio && key <= token; key++)
        score = fmax(score, dot(op->q, token, index, op->k, key, 0, size));
    for (int64_t head = 0; !op->by_block && head < op->q.columns / size; head++)
        score += (op->weights.columns ? get(op->weights, token, head) : 1) *
                 fmax(dot(op->q, token, head, op->k, first + op->ratio - 1, 0, size), 0);
    return score;
}

/* A block is shown if fewer than the budget score higher, or as high and earlier. */
static void check_mask(const struct select_op *op, int64_t token, int64_t index)
{
    int64_t length = token + 1 - start_of(token);
    int64_t count = op->by_block ? divide_up(length, op->ratio) : length / op->ratio;
    double scores[LONGEST] = {0};
    int64_t span = max64(op->span, 1), blocks = divide_up(count, span);
    for (int64_t group = 0; group < count; group++) {
        double score =
            op->span && group == count - 1 ? INFINITY : group_score(op, token, index, group);
        scores[group / span] = group % span ? fmax(scores[group / span], score) : score;
    }
    for (int64_t position = 0; position < WORDS * MASK_BITS; position++) {
        int64_t group = position / op->ratio, own = group / span, better = 0;
        for (int64_t other = 0; group < count && other < blocks; other++)
            better += scores[other] > scores[own] || (scores[other] == scores[own] && other < own);
        assert_int_equal(shows(op->mask, token, index, position),
                         position < length && (group < count ? better < op->budget : op->tail));
    }
}

static void try_select(struct trial *trial, const void *context)
{
    const struct selection *how = context;
    int64_t masks = how->by_block ? how->heads : 1;
    struct select_op op = {.starts = new_integers(trial, STARTS, SAMPLES + 1),
                           SAMPLES,
                           LONGEST,
                           how->ratio,
                           how->budget,
                           how->local,
                           how->by_block,
                           how->tail,
                           .span = how->span};
    op.candidates = how->narrowed ? new_matrix(trial, ELEMENT_F32, TOKENS, WORDS, 0) : none;
    for (int64_t at = 0; how->narrowed && at < (int64_t)TOKENS * WORDS; at++)
        set(op.candidates, at / WORDS, at % WORDS, (double)(random_next(&trial->seed) >> 48));
    op.mask = new_matrix(trial, ELEMENT_F32, TOKENS, masks * WORDS, NAN);
    op.q = new_coarse(trial, how->heads * how->size, 0.25);
    op.k = new_coarse(trial, how->size, 0.25);
    op.weights = how->weighted ? new_coarse(trial, how->heads, 0.25) : none;
    trial->device->select(trial->device, &op);
    for (int64_t at = 0; trial->judged && at < TOKENS * masks; at++)
        check_mask(&op, at / masks, at % masks);
}

static void select_shows_the_best_groups(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(selections); i++)
        run_trials((struct workload){.longest_sample = LONGEST, .index_size = selections[i].size},
                   try_select, &selections[i]);
}

enum { HEAD_SIZE = 6 };

static const struct sparsity {
    int64_t heads, kv_heads, window, masks, ratio;
    bool sunk;
} sparsities[] = {{4, 2, 0, 2, 0, false}, {2, 1, 12, 1, 4, true}, {1, 1, 5, 0, 1, false}};

/* The softmax's weighted sums of values, and their total weight last. */
static void add_key(double *sums, const struct attention_op *op, int64_t token, int64_t head,
                    struct matrix k, struct matrix v, int64_t row)
{
    int64_t shared = head * (k.columns / HEAD_SIZE) / op->heads;
    double weight = exp(op->scale * dot(op->q, token, head, k, row, shared, HEAD_SIZE));
    for (int i = 0; i < HEAD_SIZE; i++)
        sums[i] += weight * get(v, row, shared * HEAD_SIZE + i);
    sums[HEAD_SIZE] += weight;
}

static void check_query(const struct sparse_attention_op *sparse, int64_t token, int64_t head,
                        double sink)
{
    const struct attention_op *op = &sparse->dense;
    double sums[HEAD_SIZE + 1] = {[HEAD_SIZE] = exp(sink)};
    for (int64_t row = start_of(token), position = 0; row <= token; row++, position++) {
        bool shown = !sparse->mask.columns ||
                     shows(sparse->mask, token, head * sparse->masks / op->heads, position);
        if ((shown || sparse->entries.columns) && (!op->window || token - row < op->window))
            add_key(sums, op, token, head, op->k, op->v, row);
        if (shown && sparse->entries.columns && (position + 1) % sparse->ratio == 0)
            add_key(sums, op, token, head, sparse->entries, sparse->entries, row);
    }
    for (int i = 0; i < HEAD_SIZE; i++) {
        double wanted = sums[i] / sums[HEAD_SIZE];
        assert_near(get(op->out, token, head * HEAD_SIZE + i), wanted,
                    0x1p-8 * fabs(wanted) + (variant_has_pairs() ? 0x1p-8 : 0) + 1e-5);
    }
}

static void try_sparse_attention(struct trial *trial, const void *context)
{
    const struct sparsity *shape = context;
    struct sparse_attention_op sparse = {{.starts = new_integers(trial, STARTS, SAMPLES + 1),
                                          SAMPLES,
                                          LONGEST,
                                          shape->heads,
                                          shape->kv_heads,
                                          shape->window,
                                          2},
                                         .masks = max64(shape->masks, 1),
                                         shape->ratio};
    struct attention_op *op = &sparse.dense;
    struct matrix sinks = new_matrix(trial, ELEMENT_F32, 1, op->heads, 3);
    op->sinks = shape->sunk ? sinks.data : op->sinks;
    op->out = new_matrix(trial, ELEMENT_BF16, TOKENS, op->heads * HEAD_SIZE, NAN);
    op->q = new_coarse(trial, op->heads * HEAD_SIZE, 0x1p-6);
    op->k = new_coarse(trial, op->kv_heads * HEAD_SIZE, 0x1p-6);
    op->v = new_coarse(trial, op->kv_heads * HEAD_SIZE, 0x1p-6);
    sparse.entries = shape->ratio ? new_coarse(trial, HEAD_SIZE, 0x1p-6) : none;
    sparse.mask =
        shape->masks ? new_matrix(trial, ELEMENT_F32, TOKENS, shape->masks * WORDS, 0) : none;
    for (int64_t token = 0; token < TOKENS; token++) /* each shows the first position at least */
        for (int64_t word = 0; word < sparse.mask.columns; word++)
            set(sparse.mask, token, word,
                (double)(random_next(&trial->seed) >> 48 | (word % WORDS == 0)));
    trial->device->sparse_attention(trial->device, &sparse);
    for (int64_t token = 0; trial->judged && token < TOKENS; token++)
        for (int64_t head = 0; head < op->heads; head++)
            check_query(&sparse, token, head, shape->sunk ? get(sinks, 0, head) : -INFINITY);
}

static void sparse_attention_sees_what_is_shown(void **state)
{
    (void)state;
    for (int i = 0; i < COUNT_OF(sparsities); i++)
        run_trials((struct workload){.longest_sample = LONGEST,
                                     .head_size = HEAD_SIZE,
                                     .value_size = HEAD_SIZE},
                   try_sparse_attention, &sparsities[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layer_norm_centres_and_scales),
        cmocka_unit_test(pool_weighs_each_complete_group),
        cmocka_unit_test(select_shows_the_best_groups),
        cmocka_unit_test(sparse_attention_sees_what_is_shown),
    };
    return test_each_variant(tests, COUNT_OF(tests));
}
