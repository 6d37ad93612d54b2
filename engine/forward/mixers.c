/* The operations that know where each sample starts: RoPE, attention and linear attention. */
#include <math.h>

#include "engine/forward/ops.h"

/* Each token's place in its sample, plus `shift` in samples of over `longer` tokens. */
static void upload_positions(const struct op_instance *self, const struct batch *batch,
                             int64_t longer, int64_t shift, struct buffer to)
{
    int32_t *positions = self->worker->host_staging;
    for (int64_t sample = 0, token = 0; sample < batch->samples; sample++) {
        int64_t length = batch->starts[sample + 1] - batch->starts[sample];
        for (int64_t position = 0; position < length; position++)
            positions[token++] = (int32_t)(position + (length > longer ? shift : 0));
    }
    self->worker->device->upload(self->worker->device, to, positions,
                                 batch->count * (int64_t)sizeof *positions);
}

static void upload_starts(const struct op_instance *self, const struct batch *batch,
                          struct buffer to)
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
                values[pairs + i] = sinf(angle) * rope->magnitude;
            }
        }
        worker_upload_staged(worker, ELEMENT_F32, 1, part);
    }
}

static void rope_apply(const struct op_instance *self, const struct operands *operands)
{
    struct device *device = self->worker->device;
    const struct op *op = self->op;
    const struct rope *rope = op->rope.table;
    const struct batch *batch = operands->batch;
    int64_t longest = self->forward->longest;
    upload_positions(self, batch, rope->long_after, rope->long_frequencies ? longest : 0,
                     self->buffers[0]);
    DEVICE_RUN(device, rope, .heads = operands->out, .table = self->matrices[0],
               .positions = self->buffers[0], .head_size = op->rope.head_size, .first = op->first,
               .adjacent = op->rope.adjacent);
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
    if (self->op->weights[0].name)
        self->buffers[1] =
            forward_vector(self->forward, arenas, self->op->weights[0].index, shape->heads, 0);
    /* A query sees half its sample on average; softmax halves the rate of the products. */
    int64_t seen = min64(self->forward->longest / 2, shape->window ? shape->window : INT64_MAX);
    self->worker->cost.flops_per_token +=
        4 * (double)(shape->heads * (shape->head_size + shape->value_size) * seen);
    workload->longest_sample = self->forward->longest;
    raise_to(&workload->head_size, shape->head_size);
    raise_to(&workload->value_size, shape->value_size);
}

static void attention_apply(const struct op_instance *self, const struct operands *operands)
{
    struct device *device = self->worker->device;
    const struct attention *shape = &self->op->attention;
    const struct batch *batch = operands->batch;
    upload_starts(self, batch, self->buffers[0]);
    DEVICE_RUN(device, attention, .out = operands->out, .q = operands->in[0], .k = operands->in[1],
               .v = operands->in[2], .starts = self->buffers[0], .samples = batch->samples,
               .longest = self->forward->longest, .heads = shape->heads,
               .kv_heads = shape->kv_heads, .window = shape->window, .scale = shape->scale,
               .sinks = self->buffers[1]);
}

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
    upload_positions(self, operands->batch, 0, 0, self->buffers[0]);
    DEVICE_RUN(self->worker->device, convolve, operands->out, operands->in[0], self->matrices[0],
               self->buffers[0]);
}

const struct op_class convolve_class = {convolve_open, convolve_apply, OPERATION_BIT(convolve),
                                        "the convolution"};

static void delta_rule_open(struct op_instance *self, struct arenas *arenas)
{
    const struct op *op = self->op;
    struct workload *workload = &self->worker->workload;
    int64_t heads = op->weights[0].rows;
    for (int i = 0; i < 2; i++)
        self->buffers[i] = forward_vector(self->forward, arenas, op->weights[i].index, heads, 0);
    self->buffers[2] = arenas_words(arenas, self->forward->capacity + 1);
    /* Three products with the state and two within a chunk, in f32 and so at half the rate. */
    self->worker->cost.flops_per_token += 4 * (double)(op->width * (3 * op->heads.size + 96));
    raise_to(&workload->key_size, op->heads.size);
    raise_to(&workload->state_width, heads / op->heads.count * round_up(op->width / heads, 64));
}

static void delta_rule_apply(const struct op_instance *self, const struct operands *operands)
{
    struct matrix qkv = operands->in[0];
    int64_t key_heads = self->op->heads.count, keys = key_heads * self->op->heads.size;
    upload_starts(self, operands->batch, self->buffers[2]);
    DEVICE_RUN(self->worker->device, delta_rule, .out = operands->out,
               .q = matrix_columns(qkv, 0, keys), .k = matrix_columns(qkv, keys, keys),
               .v = matrix_columns(qkv, 2 * keys, self->op->width), .a = operands->in[1],
               .b = operands->in[2], .log_rates = self->buffers[0], .biases = self->buffers[1],
               .starts = self->buffers[2], .samples = operands->batch->samples,
               .key_heads = key_heads);
}

const struct op_class delta_rule_class = {delta_rule_open, delta_rule_apply,
                                          OPERATION_BIT(delta_rule), "the delta rule"};
