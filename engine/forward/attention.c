#include "engine/forward/attention.h"

#include <math.h>

struct latent latent_open(struct forward *forward, struct arenas *arenas, int module, int norm)
{
    struct latent latent = {.projection = linear_open(forward, arenas, module)};
    latent.norm = norm_open(forward, arenas, norm);
    latent.norm.epsilon = forward->decoder->latent_norm_epsilon;
    latent.projected = forward_buffer(forward, arenas, ELEMENT_F32, latent.projection.rows);
    return latent;
}

void latent_apply(const struct latent *latent, struct matrix in, struct matrix out)
{
    struct matrix projected = matrix_rows(latent->projected, 0, in.rows);
    linear_apply(&latent->projection, in, 0, projected);
    norm_apply(&latent->norm, matrix_columns(projected, 0, latent->norm.width), out);
}

static bool uses_long_frequencies(const struct rope *rope, int64_t sample_length)
{
    return rope->long_frequencies && sample_length > rope->long_after;
}

/* Row p is position p; with long frequencies, row longest + p is position p of a long sample. */
static struct matrix rope_table_open(struct forward *forward, struct arenas *arenas,
                                     const struct rope *rope)
{
    struct worker *worker = forward->worker;
    int64_t rows = forward->longest * (uses_long_frequencies(rope, forward->longest) ? 2 : 1);
    int64_t pairs = rope->width / 2;
    struct matrix table =
        arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, rows, rope->width);
    int64_t step = worker->staging_bytes / (rope->width * (int64_t)sizeof(float));
    for (int64_t first = 0; first < rows && worker_ready(worker); first += step) {
        struct matrix part = matrix_rows(table, first, min64(step, rows - first));
        float *values = worker->host_staging;
        for (int64_t row = first; row < first + part.rows; row++, values += rope->width) {
            const float *frequencies =
                row < forward->longest ? rope->frequencies : rope->long_frequencies;
            for (int64_t i = 0; i < pairs; i++) {
                float angle = (float)(row % forward->longest) * frequencies[i];
                values[i] = cosf(angle) * rope->magnitude;
                values[pairs + i] = sinf(angle) * rope->magnitude;
            }
        }
        worker_upload_staged(worker, ELEMENT_F32, 1, part);
    }
    return table;
}

static void open_latents(struct attention_heads *attention, struct arenas *arenas)
{
    struct forward *forward = attention->forward;
    const struct attention *layout = attention->layout;
    attention->q_latent = latent_open(forward, arenas, layout->q_a, layout->q_a_norm);
    attention->kv_latent = latent_open(forward, arenas, layout->kv_a, layout->kv_a_norm);
    attention->kv_b = linear_open(forward, arenas, layout->kv_b);
    int64_t width = max64(attention->q_latent.norm.width, attention->kv_latent.norm.width);
    attention->normed_latent = forward_buffer(forward, arenas, ELEMENT_BF16, width);
    attention->expanded = forward_buffer(forward, arenas, ELEMENT_F32, attention->kv_b.rows);
}

struct attention_heads attention_open(struct forward *forward, struct arenas *arenas,
                                      const struct attention *layout)
{
    const struct decoder *decoder = forward->decoder;
    struct attention_heads attention = {.forward = forward, .layout = layout};
    attention.q = linear_open(forward, arenas, layout->q_b == NONE ? layout->q : layout->q_b);
    attention.k = linear_open(forward, arenas, layout->k);
    attention.v = linear_open(forward, arenas, layout->v);
    attention.qkv = linear_open(forward, arenas, layout->qkv);
    attention.q_norm = norm_open(forward, arenas, layout->q_norm);
    attention.k_norm = norm_open(forward, arenas, layout->k_norm);
    if (layout->kv_a != NONE)
        open_latents(&attention, arenas);

    int64_t pair_size = decoder->head_size + decoder->value_size;
    int64_t width = decoder->heads * decoder->head_size + decoder->kv_heads * pair_size;
    attention.heads = forward_buffer(forward, arenas, ELEMENT_F32, width);
    attention.rope_table = rope_table_open(forward, arenas, &decoder->ropes[layout->rope]);
    attention.positions = arenas_words(arenas, forward->capacity);
    attention.starts = arenas_words(arenas, forward->capacity + 1);

    /* A query sees half its sample on average; softmax halves the rate of the products. */
    int64_t seen = min64(forward->longest / 2, layout->window ? layout->window : INT64_MAX);
    forward->token_cost.flops_per_token += 4 * (double)(decoder->heads * pair_size * seen);
    struct workload *workload = &forward->worker->workload;
    workload->longest_sample = forward->longest;
    workload->head_size = decoder->head_size;
    workload->value_size = decoder->value_size;
    return attention;
}

static void upload_positions(const struct attention_heads *attention, struct block block)
{
    struct forward *forward = attention->forward;
    struct device *device = forward->worker->device;
    const struct rope *rope = &forward->decoder->ropes[attention->layout->rope];
    int32_t *values = forward->worker->host_staging;
    int64_t count = 0;
    for (int64_t sample = 0; sample < block.samples; sample++) {
        int64_t length = block.starts[sample + 1] - block.starts[sample];
        int64_t first_row = uses_long_frequencies(rope, length) ? forward->longest : 0;
        for (int64_t position = 0; position < length; position++)
            values[count++] = (int32_t)(first_row + position);
    }
    device->upload(device, attention->positions, values, count * (int64_t)sizeof *values);
    for (count = 0; count <= block.samples; count++)
        values[count] = (int32_t)(block.starts[count] - block.starts[0]);
    device->upload(device, attention->starts, values, count * (int64_t)sizeof *values);
}

static void copy_columns(struct device *device, struct matrix in, struct matrix out, int64_t first)
{
    DEVICE_RUN(device, convert, .out = matrix_columns(out, first, in.columns), .in = in,
               .scale = 1);
}

/* A head's key is its own unrotated part, then the rotary part that all heads share. */
static void project_latents(const struct attention_heads *attention, struct matrix in,
                            struct attention_op *op)
{
    const struct decoder *decoder = attention->forward->decoder;
    struct device *device = attention->forward->worker->device;
    struct matrix normed = matrix_rows(attention->normed_latent, 0, in.rows);
    struct matrix q_in = in;
    if (attention->q_latent.projection.rows) {
        q_in = matrix_columns(normed, 0, attention->q_latent.norm.width);
        latent_apply(&attention->q_latent, in, q_in);
    }
    linear_apply(&attention->q, q_in, 0, op->q);

    int64_t rank = attention->kv_latent.norm.width, rotated = attention->rope_table.columns;
    int64_t plain = decoder->head_size - rotated, values = decoder->value_size;
    struct matrix kv_in = matrix_columns(normed, 0, rank);
    struct matrix expanded = matrix_rows(attention->expanded, 0, in.rows);
    latent_apply(&attention->kv_latent, in, kv_in);
    linear_apply(&attention->kv_b, kv_in, 0, expanded);
    struct matrix shared =
        matrix_columns(matrix_rows(attention->kv_latent.projected, 0, in.rows), rank, rotated);
    for (int64_t head = 0; head < decoder->kv_heads; head++) {
        int64_t from = head * (plain + values), to = head * decoder->head_size;
        copy_columns(device, matrix_columns(expanded, from, plain), op->k, to);
        copy_columns(device, shared, op->k, to + plain);
        copy_columns(device, matrix_columns(expanded, from + plain, values), op->v, head * values);
    }
}

void attention_apply(const struct attention_heads *attention, struct matrix in, struct block block,
                     struct matrix out)
{
    const struct decoder *decoder = attention->forward->decoder;
    struct device *device = attention->forward->worker->device;
    struct matrix heads = matrix_rows(attention->heads, 0, in.rows);
    int64_t q_width = decoder->heads * decoder->head_size;
    int64_t k_width = decoder->kv_heads * decoder->head_size;
    struct attention_op op = {
        .out = out,
        .q = matrix_columns(heads, 0, q_width),
        .k = matrix_columns(heads, q_width, k_width),
        .v = matrix_columns(heads, q_width + k_width, heads.columns - q_width - k_width),
        .starts = attention->starts,
        .samples = block.samples,
        .longest = attention->forward->longest,
        .heads = decoder->heads,
        .kv_heads = decoder->kv_heads,
        .window = attention->layout->window,
        .scale = decoder->attention_scale,
    };
    bool latent = attention->kv_b.rows > 0;
    if (latent) {
        project_latents(attention, in, &op);
    } else if (attention->qkv.rows) {
        linear_apply(&attention->qkv, in, 0, heads);
    } else {
        linear_apply(&attention->q, in, 0, op.q);
        linear_apply(&attention->k, in, 0, op.k);
        linear_apply(&attention->v, in, 0, op.v);
    }
    if (attention->q_norm.width) {
        norm_apply(&attention->q_norm, op.q, op.q);
        norm_apply(&attention->k_norm, op.k, op.k);
    }
    if (decoder->qkv_limit > 0)
        DEVICE_RUN(device, convert, .out = heads, .in = heads, .scale = 1,
                   .limit = decoder->qkv_limit);

    upload_positions(attention, block);
    DEVICE_RUN(device, rope, .heads = matrix_columns(heads, 0, q_width + k_width),
               .table = attention->rope_table, .positions = attention->positions,
               .head_size = decoder->head_size, .adjacent = decoder->rope_adjacent,
               .first = latent ? decoder->head_size - attention->rope_table.columns : 0);
    device->attention(device, &op);
}
