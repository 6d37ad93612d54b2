/*
 * Attention as two batched bf16 products, over several heads and a tile of queries at a time. A
 * tile skips the runs of keys that none of its queries sees. Queries, keys, values and the softmax
 * are rounded to bf16, and the scores and all sums are f32. Entries take two more products, and a
 * mask acts in the softmax.
 */
#include "kernels/cuda/products.h"

enum {
    STARTS_AT_ONCE = 1024,
    KEY_RUN = 8, /* cuBLAS's fast kernels need sizes that are multiples of 16 bytes */
};

struct heads {
    const struct attention_op *op;
    const struct sparse_attention_op *sparse;
    struct lines sample;
    int64_t first, count;
    struct attention_buffers buffers;
};

static void pack(struct card *card, const struct heads *heads, struct matrix to, struct matrix from,
                 int64_t sharing)
{
    int64_t length = heads->sample.end - heads->sample.first;
    struct heads_launch launch = {matrix_rows(to, 0, heads->count * length),
                                  matrix_rows(from, heads->sample.first, length), heads->first,
                                  sharing};
    launch_heads(card, by_pieces(launch.out), &launch);
}

/* Packed keys and values, whose heads lie `head_rows` apart, and their columns of the softmax. */
struct packed_keys {
    struct matrix k, v;
    int64_t head_rows;
    struct key_run run;
};

static struct packed_keys keys_seen(const struct heads *heads, struct lines queries)
{
    const struct attention_buffers *buffers = &heads->buffers;
    int64_t window = heads->op->window;
    int64_t first = window ? max64(queries.first + 1 - window, 0) / KEY_RUN * KEY_RUN : 0;
    int64_t count = queries.end - first;
    return (struct packed_keys){matrix_rows(buffers->k, first, count),
                                matrix_rows(buffers->v, first, count),
                                heads->sample.end - heads->sample.first,
                                {matrix_columns(buffers->weights, 0, count),
                                 matrix_columns(buffers->scores, 0, count), first, 1,
                                 .window = window}};
}

static struct packed_keys entries_seen(const struct heads *heads, struct lines queries)
{
    const struct attention_buffers *buffers = &heads->buffers;
    int64_t ratio = heads->sparse->entries.columns ? heads->sparse->ratio : 1;
    int64_t count = min64(queries.end / ratio, buffers->entries.rows);
    struct matrix entries = matrix_rows(buffers->entries, 0, count);
    return (struct packed_keys){entries,
                                entries,
                                0,
                                {matrix_columns(buffers->entry_weights, 0, count),
                                 matrix_columns(buffers->entry_scores, 0, count), ratio - 1,
                                 .step = ratio}};
}

static void attend_tile(struct card *card, const struct heads *heads, int64_t first, int64_t count)
{
    const struct attention_op *op = heads->op;
    const struct sparse_attention_op *sparse = heads->sparse;
    struct lines queries = {first, first + count};
    struct packed_keys seen[2] = {keys_seen(heads, queries), entries_seen(heads, queries)};
    struct matrix q = matrix_rows(heads->buffers.q, first, count);
    for (const struct packed_keys *keys = seen; keys < seen + 2; keys++)
        MULTIPLY(
            card, PRODUCT_ABT, matrix_rows(keys->run.scores, 0, count), q, keys->k,
            .scale = op->scale, .count = heads->count, .out_step = count * keys->run.scores.stride,
            .a_step = seen[0].head_rows * q.stride, .b_step = keys->head_rows * keys->k.stride);

    struct softmax_launch softmax = {{seen[0].run, seen[1].run},
                                     first,
                                     count,
                                     heads->first,
                                     op->heads / sparse->masks,
                                     sparse->mask.columns / sparse->masks,
                                     op->sinks};
    softmax.runs[0].scores.rows = heads->count * count;
    softmax.runs[sparse->entries.columns > 0].mask =
        matrix_rows(sparse->mask, heads->sample.first + first, count);
    launch_softmax(card, by_rows(softmax.runs[0].scores), &softmax);

    int64_t size = heads->buffers.v.columns;
    struct matrix out = matrix_rows(op->out, heads->sample.first + first, count);
    for (const struct packed_keys *keys = seen; keys < seen + 2; keys++)
        MULTIPLY(card, PRODUCT_AB, matrix_columns(out, heads->first * size, size),
                 matrix_rows(keys->run.weights, 0, count), keys->v, .scale = 1,
                 .accumulate = keys > seen, .count = heads->count, .out_step = size,
                 .a_step = count * keys->run.weights.stride,
                 .b_step = keys->head_rows * keys->v.stride);
}

static void attend_sample(struct card *card, const struct sparse_attention_op *sparse,
                          struct lines sample)
{
    const struct attention_op *op = &sparse->dense;
    int64_t length = sample.end - sample.first, most = min64(heads_at_once(length), op->heads);
    int64_t entries = sparse->entries.columns ? length / sparse->ratio : 0;
    struct arena arena = card_workspace(card);
    struct heads heads = {.op = op, .sparse = sparse, .sample = sample};
    heads.buffers = attention_buffers(&arena, most * length, length, entries,
                                      op->q.columns / op->heads, op->v.columns / op->kv_heads);
    if (entries && card_workspace_fits(card, &arena))
        cuda_convert(card, &(struct convert_op){
                               heads.buffers.entries,
                               last_of_groups(sparse->entries, sample, sparse->ratio), .scale = 1});
    for (; heads.first < op->heads && card_workspace_fits(card, &arena); heads.first += most) {
        heads.count = min64(most, op->heads - heads.first);
        pack(card, &heads, heads.buffers.q, op->q, 1);
        pack(card, &heads, heads.buffers.k, op->k, op->heads / op->kv_heads);
        pack(card, &heads, heads.buffers.v, op->v, op->heads / op->kv_heads);
        for (int64_t first = 0; first < length; first += ATTENDED_QUERIES)
            attend_tile(card, &heads, first, min64(ATTENDED_QUERIES, length - first));
    }
}

/* Samples of one token, which sees itself only. */
static void attend_lone_tokens(struct card *card, const struct attention_op *op,
                               struct lines tokens)
{
    int64_t size = op->v.columns / op->kv_heads;
    for (int64_t head = 0; head < op->heads; head++) {
        int64_t own = head * size, shared = head / (op->heads / op->kv_heads) * size;
        cuda_convert(card, &(struct convert_op){
                               line_block(op->out, tokens, (struct lines){own, own + size}),
                               line_block(op->v, tokens, (struct lines){shared, shared + size}),
                               .scale = 1});
    }
}

static void attend_samples(struct card *card, const void *context, const int32_t *starts,
                           int64_t count)
{
    const struct sparse_attention_op *sparse = context;
    const struct attention_op *op = &sparse->dense;
    bool plain = !op->sinks.address && !sparse->entries.columns;
    for (int64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && starts[end + 1] - starts[end] == 1 && plain)
            end++;
        if (end > first)
            attend_lone_tokens(card, op, (struct lines){starts[first], starts[end]});
        else if (starts[++end] > starts[first])
            attend_sample(card, sparse, (struct lines){starts[first], starts[end]});
    }
}

void card_visit_samples(struct card *card, struct buffer given, int64_t samples,
                        samples_visitor *visit, const void *op)
{
    int32_t starts[STARTS_AT_ONCE + 1];
    for (int64_t first = 0; first < samples; first += STARTS_AT_ONCE) {
        int64_t count = min64(STARTS_AT_ONCE, samples - first), word = sizeof *starts;
        card_download(card, starts, buffer_at(given, first * word), (count + 1) * word);
        visit(card, op, starts, count);
    }
}

void cuda_sparse_attention(struct card *card, const struct sparse_attention_op *op)
{
    if (op->dense.host_starts)
        attend_samples(card, op, op->dense.host_starts, op->dense.samples);
    else
        card_visit_samples(card, op->dense.starts, op->dense.samples, attend_samples, op);
}

void cuda_attention(struct card *card, const struct attention_op *op)
{
    cuda_sparse_attention(card, &(struct sparse_attention_op){*op, .masks = 1});
}
