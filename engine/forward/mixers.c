/* The operations that know where each sample starts: RoPE, attention and linear attention. */
#include <math.h>

#include "engine/forward/ops.h"

/* With long frequencies, RoPE's table has the rows of long samples behind the others. */
void op_upload_positions(const struct op_instance *self, const struct batch *batch, int64_t lag,
                         struct buffer to)
{
    const struct rope *rope = self->op->kind == OP_ROPE ? self->op->rope.table : NULL;
    int32_t *positions = self->worker->host_staging;
    for (int64_t sample = 0, token = 0; sample < batch->samples; sample++) {
        int64_t length = batch->starts[sample + 1] - batch->starts[sample];
        int64_t shift = rope && rope->long_frequencies && length > rope->long_after
                            ? self->forward->longest
                            : 0;
        for (int64_t position = 0; position < length; position++)
            positions[token++] = (int32_t)(max64(position - lag, 0) + shift);
    }
    self->worker->device->upload(self->worker->device, to, positions,
                                 batch->count * (int64_t)sizeof *positions);
}

void op_upload_starts(const struct op_instance *self, const struct batch *batch, struct buffer to)
{
    int32_t *starts = self->worker->host_staging;
    for (int64_t i = 0; i <= batch->samples; i++)
        starts[i] = (int32_t)(batch->starts[i] - batch->first);
    self->worker->device->upload(self->worker->device, to, starts,
                                 (batch->samples + 1) * (int64_t)sizeof *starts);
}

/* Row p of the table is position p; with long frequencies, row longest + p is that of a long
 * sample. */
static void rope_open(struct op_instance *self, struct arenas *arenas)
{
    struct worker *worker = self->worker;
    const struct rope *rope = self->op->rope.table;
    int64_t longest = self->forward->longest, pairs = rope->width / 2;
    int64_t rows = longest * (rope->long_frequencies && longest > rope->long_after ? 2 : 1);
    int64_t step = worker->staging_bytes / (rope->width * (int64_t)sizeof(float));
    self->matrices[0] = arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, rows, rope->width);
    self->buffers[0] = arenas_words(arenas, self->forward->capacity);
    if (self->op->type != ELEMENT_F32)
        self->matrices[1] =
            forward_buffer(self->forward, arenas, ELEMENT_F32,
                           self->op->width / self->op->rope.head_size * rope->width);
    for (int64_t first = 0; first < rows && worker_ready(worker); first += step) {
        struct matrix part = matrix_rows(self->matrices[0], first, min64(step, rows - first));
        float *values = worker->host_staging;
        for (int64_t row = first; row < first + part.rows; row++, values += rope->width) {
            const float *frequencies = row >= longest && rope->long_frequencies
                                           ? rope->long_frequencies
                                           : rope->frequencies;
            for (int64_t i = 0; i < pairs; i++) {
                float angle = (float)(row % longest) * frequencies[i];
                values[i] = cosf(angle) * rope->magnitude;
                values[pairs + i] = sinf(self->op->rope.inverse ? -angle : angle) * rope->magnitude;
            }
        }
        worker_upload_staged(worker, ELEMENT_F32, 1, part);
    }
}

/* Between the channels of each head that turn, and `turned`, which has only those. */
static void copy_turned(const struct op_instance *self, struct matrix heads, struct matrix turned,
                        bool back)
{
    const struct op *op = self->op;
    int64_t width = op->rope.table->width;
    for (int64_t head = 0; head < turned.columns / width; head++) {
        struct matrix own = matrix_columns(heads, head * op->rope.head_size + op->first, width);
        struct matrix copy = matrix_columns(turned, head * width, width);
        DEVICE_RUN(self->worker->device, convert, .out = back ? own : copy, .in = back ? copy : own,
                   .scale = 1);
    }
}

static void rope_apply(const struct op_instance *self, const struct operands *operands)
{
    struct device *device = self->worker->device;
    const struct op *op = self->op;
    const struct rope *rope = op->rope.table;
    const struct batch *batch = operands->batch;
    op_upload_positions(self, batch, op->rope.lag, self->buffers[0]);
    struct rope_op turn = {.heads = operands->out,
                           .table = self->matrices[0],
                           .positions = self->buffers[0],
                           .head_size = op->rope.head_size,
                           .first = op->first,
                           .adjacent = op->rope.adjacent};
    if (op->type != ELEMENT_F32) {
        turn.heads = matrix_rows(self->matrices[1], 0, batch->count);
        turn.head_size = rope->width;
        turn.first = 0;
        copy_turned(self, operands->out, turn.heads, false);
    }
    device->rope(device, &turn);
    if (op->type != ELEMENT_F32)
        copy_turned(self, operands->out, turn.heads, true);
    for (int64_t i = 0; op->rope.query && rope->query_growth > 0 && i < batch->samples; i++) {
        int64_t period = max64(rope->trained_positions, 1), end = batch->starts[i + 1];
        for (int64_t at = batch->starts[i] + period, count = 2; at < end; at += period, count++) {
            struct matrix rows =
                matrix_rows(operands->out, at - batch->first, min64(period, end - at));
            DEVICE_RUN(device, convert, .out = rows, .in = rows,
                       .scale = 1 + rope->query_growth * logf((float)count));
        }
    }
}

const struct op_class rope_class = {rope_open, rope_apply, OPERATION_BIT(rope), "RoPE"};

static void attention_open(struct op_instance *self, struct arenas *arenas)
{
    const struct attention *shape = &self->op->attention;
    struct workload *workload = &self->worker->workload;
    self->buffers[0] = arenas_words(arenas, self->forward->capacity + 1);
    self->buffers[1] = op_load_tensor(self, arenas, 0).data;
    /* A query sees half its sample on average; softmax halves the rate of the products. */
    int64_t seen = min64(self->forward->longest / 2, shape->window ? shape->window : INT64_MAX) +
                   (shape->ratio ? self->forward->longest / 2 / shape->ratio : 0);
    self->worker->cost.flops_per_token +=
        4 * (double)(shape->heads * (shape->head_size + shape->value_size) * seen);
    workload->longest_sample = self->forward->longest;
    raise_to(&workload->head_size, shape->head_size);
    raise_to(&workload->value_size, shape->value_size);
    raise_to(&workload->entries, shape->ratio ? self->forward->longest / shape->ratio : 0);
}

static struct attention_op dense_attention(const struct op_instance *self,
                                           const struct operands *operands)
{
    const struct attention *shape = &self->op->attention;
    op_upload_starts(self, operands->batch, self->buffers[0]);
    return (struct attention_op){operands->out,
                                 operands->in[0],
                                 operands->in[1],
                                 operands->in[2],
                                 self->buffers[0],
                                 operands->batch->samples,
                                 self->forward->longest,
                                 shape->heads,
                                 shape->kv_heads,
                                 shape->window,
                                 shape->scale,
                                 self->buffers[1],
                                 self->worker->host_staging};
}

static void attention_apply(const struct op_instance *self, const struct operands *operands)
{
    struct attention_op op = dense_attention(self, operands);
    self->worker->device->attention(self->worker->device, &op);
}

static void sparse_attention_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct matrix none = {0};
    bool masked = self->op->in[3] && forward_is_sparse(self->forward);
    DEVICE_RUN(self->worker->device, sparse_attention, .dense = dense_attention(self, operands),
               .mask = masked ? operands->in[3] : none, .entries = operands->in[4],
               .masks = masked ? self->sublayer->ops[self->op->in[3]].width : 1,
               .ratio = self->op->attention.ratio);
}

const struct op_class sparse_attention_class = {
    attention_open, sparse_attention_apply, OPERATION_BIT(sparse_attention), "sparse attention"};

const struct op_class attention_class = {attention_open, attention_apply, OPERATION_BIT(attention),
                                         "attention"};

/* The kernel is stored [channels, taps], and is used the other way round. */
static void convolve_open(struct op_instance *self, struct arenas *arenas)
{
    const struct weight *weight = &self->op->weights[0];
    struct worker *worker = self->worker;
    int64_t channels = weight->rows, count = channels * weight->taps;
    self->matrices[0] =
        arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, weight->taps, channels);
    self->buffers[0] = arenas_words(arenas, self->forward->capacity);
    self->buffers[1] = op_load_tensor(self, arenas, 1).data;
    float *stored = forward_read_tensor(self->forward, worker, weight->index);
    if (!stored)
        return;
    for (int64_t i = 0; i < count; i++)
        stored[count + i] = stored[i % channels * weight->taps + i / channels];
    worker->device->upload(worker->device, self->matrices[0].data, stored + count,
                           count * (int64_t)sizeof *stored);
}

static void convolve_apply(const struct op_instance *self, const struct operands *operands)
{
    op_upload_positions(self, operands->batch, 0, self->buffers[0]);
    DEVICE_RUN(self->worker->device, convolve, operands->out, operands->in[0], self->matrices[0],
               self->buffers[0], self->buffers[1], self->op->convolution.dilation,
               self->op->convolution.silu);
}

const struct op_class convolve_class = {convolve_open, convolve_apply, OPERATION_BIT(convolve),
                                        "the convolution"};

static void delta_rule_open(struct op_instance *self, struct arenas *arenas)
{
    const struct op *op = self->op;
    struct workload *workload = &self->worker->workload;
    int64_t heads = op->weights[0].rows;
    for (int i = 0; i < 3; i++)
        self->buffers[i] = op_load_tensor(self, arenas, i).data;
    self->buffers[3] = arenas_words(arenas, self->forward->capacity + 1);
    /* Three products with the state and two within a chunk, in f32 and so at half the rate. */
    self->worker->cost.flops_per_token += 4 * (double)(op->width * (3 * op->heads.size + 96));
    raise_to(&workload->key_size, op->heads.size);
    raise_to(&workload->state_width, heads / op->heads.count * round_up(op->width / heads, 64));
}

static void delta_rule_apply(const struct op_instance *self, const struct operands *operands)
{
    struct matrix qkv = operands->in[0];
    int64_t key_heads = self->op->heads.count, keys = key_heads * self->op->heads.size;
    op_upload_starts(self, operands->batch, self->buffers[3]);
    DEVICE_RUN(self->worker->device, delta_rule, .out = operands->out,
               .q = matrix_columns(qkv, 0, keys), .k = matrix_columns(qkv, keys, keys),
               .v = matrix_columns(qkv, 2 * keys, self->op->width), .a = operands->in[1],
               .b = operands->in[2], .log_rates = self->buffers[0], .biases = self->buffers[1],
               .starts = self->buffers[3], .skips = self->buffers[2],
               .lower_bound = self->op->heads.lower_bound, .heads = self->op->weights[0].rows,
               .samples = operands->batch->samples, .key_heads = key_heads);
}

const struct op_class delta_rule_class = {delta_rule_open, delta_rule_apply,
                                          OPERATION_BIT(delta_rule), "the delta rule"};
