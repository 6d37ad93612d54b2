/* RoPE and causal attention, which both need to know where each sample starts. */
#include <math.h>

#include "engine/forward/ops.h"

static bool uses_long_frequencies(const struct rope *rope, int64_t sample_length)
{
    return rope->long_frequencies && sample_length > rope->long_after;
}

/* Row p of the table is position p; with long frequencies, row longest + p is that of a long
 * sample. */
static void rope_open(struct op_instance *self, struct arenas *arenas)
{
    struct worker *worker = self->worker;
    const struct rope *rope = self->op->rope.table;
    int64_t longest = self->forward->longest, pairs = rope->width / 2;
    int64_t rows = longest * (uses_long_frequencies(rope, longest) ? 2 : 1);
    int64_t step = worker->staging_bytes / (rope->width * (int64_t)sizeof(float));
    self->matrices[0] = arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, rows, rope->width);
    self->buffers[0] = arenas_words(arenas, self->forward->capacity);
    for (int64_t first = 0; first < rows && worker_ready(worker); first += step) {
        struct matrix part = matrix_rows(self->matrices[0], first, min64(step, rows - first));
        float *values = worker->host_staging;
        for (int64_t row = first; row < first + part.rows; row++, values += rope->width) {
            const float *frequencies = row < longest ? rope->frequencies : rope->long_frequencies;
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
    const struct batch *batch = operands->batch;
    int32_t *rows = self->worker->host_staging;
    for (int64_t sample = 0, token = 0; sample < batch->samples; sample++) {
        int64_t length = batch->starts[sample + 1] - batch->starts[sample];
        int64_t first_row =
            uses_long_frequencies(op->rope.table, length) ? self->forward->longest : 0;
        for (int64_t position = 0; position < length; position++)
            rows[token++] = (int32_t)(first_row + position);
    }
    device->upload(device, self->buffers[0], rows, batch->count * (int64_t)sizeof *rows);
    DEVICE_RUN(device, rope, .heads = operands->out, .table = self->matrices[0],
               .positions = self->buffers[0], .head_size = op->rope.head_size,
               .first = op->rope.first, .adjacent = op->rope.adjacent);
}

const struct op_class rope_class = {rope_open, rope_apply, OPERATION_BIT(rope), "RoPE"};

static void attention_open(struct op_instance *self, struct arenas *arenas)
{
    const struct attention *shape = &self->op->attention;
    struct workload *workload = &self->worker->workload;
    self->buffers[0] = arenas_words(arenas, self->forward->capacity + 1);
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
    int32_t *starts = self->worker->host_staging;
    for (int64_t i = 0; i <= batch->samples; i++)
        starts[i] = (int32_t)(batch->starts[i] - batch->first);
    device->upload(device, self->buffers[0], starts,
                   (batch->samples + 1) * (int64_t)sizeof *starts);
    DEVICE_RUN(device, attention, .out = operands->out, .q = operands->in[0], .k = operands->in[1],
               .v = operands->in[2], .starts = self->buffers[0], .samples = batch->samples,
               .longest = self->forward->longest, .heads = shape->heads,
               .kv_heads = shape->kv_heads, .window = shape->window, .scale = shape->scale);
}

const struct op_class attention_class = {attention_open, attention_apply, OPERATION_BIT(attention),
                                         "attention"};
