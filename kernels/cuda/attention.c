/*
 * Attention as two batched bf16 products, over several heads and a tile of queries at a time. A
 * tile skips the runs of keys that none of its queries sees. Queries, keys, values and the softmax
 * are rounded to bf16, and the scores and all sums are f32.
 */
#include "kernels/cuda/products.h"

enum {
    STARTS_AT_ONCE = 1024,
    KEY_RUN = 8, /* cuBLAS's fast kernels need sizes that are multiples of 16 bytes */
};

struct heads {
    const struct attention_op *op;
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

static void attend_tile(struct card *card, const struct heads *heads, int64_t first, int64_t count)
{
    const struct attention_op *op = heads->op;
    const struct attention_buffers *buffers = &heads->buffers;
    int64_t length = heads->sample.end - heads->sample.first, size = buffers->v.columns;
    int64_t first_key = op->window ? max64(first + 1 - op->window, 0) / KEY_RUN * KEY_RUN : 0;
    int64_t keys = first + count - first_key;
    struct matrix scores = matrix_columns(buffers->scores, 0, keys);
    struct matrix weights = matrix_columns(buffers->weights, 0, keys);
    MULTIPLY(card, PRODUCT_ABT, matrix_rows(scores, 0, count),
             matrix_rows(buffers->q, first, count), matrix_rows(buffers->k, first_key, keys),
             .scale = op->scale, .count = heads->count, .out_step = count * scores.stride,
             .a_step = length * buffers->q.stride, .b_step = length * buffers->k.stride);

    struct buffer sinks = buffer_at(op->sinks, op->sinks.address ? 4 * heads->first : 0);
    struct softmax_launch softmax = {weights, matrix_rows(scores, 0, heads->count * count), count,
                                     op->window, sinks};
    launch_softmax(card, by_rows(softmax.scores), &softmax);

    struct matrix out = matrix_rows(op->out, heads->sample.first + first, count);
    MULTIPLY(card, PRODUCT_AB, matrix_columns(out, heads->first * size, size),
             matrix_rows(weights, 0, count), matrix_rows(buffers->v, first_key, keys), .scale = 1,
             .count = heads->count, .out_step = size, .a_step = count * weights.stride,
             .b_step = length * buffers->v.stride);
}

static void attend_sample(struct card *card, const struct attention_op *op, struct lines sample)
{
    int64_t length = sample.end - sample.first, most = min64(heads_at_once(length), op->heads);
    struct arena arena = card_workspace(card);
    struct heads heads = {.op = op, .sample = sample};
    heads.buffers = attention_buffers(&arena, most * length, length, op->q.columns / op->heads,
                                      op->v.columns / op->kv_heads);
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

static void attend_samples(struct card *card, const struct attention_op *op, const int32_t *starts,
                           int64_t count)
{
    for (int64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && starts[end + 1] - starts[end] == 1 && !op->sinks.address)
            end++;
        if (end > first)
            attend_lone_tokens(card, op, (struct lines){starts[first], starts[end]});
        else if (starts[++end] > starts[first])
            attend_sample(card, op, (struct lines){starts[first], starts[end]});
    }
}

/* The host sizes the products, so it fetches the samples' starts. */
void cuda_attention(struct card *card, const struct attention_op *op)
{
    int32_t starts[STARTS_AT_ONCE + 1];
    for (int64_t first = 0; first < op->samples; first += STARTS_AT_ONCE) {
        int64_t count = min64(STARTS_AT_ONCE, op->samples - first), word = sizeof *starts;
        card_download(card, starts, buffer_at(op->starts, first * word), (count + 1) * word);
        attend_samples(card, op, starts, count);
    }
}
