/* The operations on a residual of several streams, and the n-gram table that adds to them. */
#include <assert.h>

#include "engine/forward/ops.h"

static void mix_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct op *op = self->op;
    DEVICE_RUN(self->worker->device, mix, operands->out, operands->in[0], operands->in[1],
               op->mix.width, op->scale, op->into != 0, op->mix.diagonal);
}

const struct op_class mix_class = {NULL, mix_apply, OPERATION_BIT(mix), "mixing streams"};

static void load_both_tensors(struct op_instance *self, struct arenas *arenas)
{
    for (int i = 0; i < 2; i++)
        self->buffers[i] = op_load_tensor(self, arenas, i).data;
}

static void hyper_weights_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct op *op = self->op;
    DEVICE_RUN(self->worker->device, hyper_weights, operands->out, operands->in[0],
               self->buffers[0], self->buffers[1], op->hyper.streams, op->hyper.iterations,
               op->hyper.epsilon);
}

const struct op_class hyper_weights_class = {load_both_tensors, hyper_weights_apply,
                                             OPERATION_BIT(hyper_weights), "hyper-connections"};

static void agreement_apply(const struct op_instance *self, const struct operands *operands)
{
    DEVICE_RUN(self->worker->device, agreement, operands->out, operands->in[0], operands->in[1]);
}

const struct op_class agreement_class = {NULL, agreement_apply, OPERATION_BIT(agreement),
                                         "the n-gram gates"};

static void depth_attention_apply(const struct op_instance *self, const struct operands *operands)
{
    DEVICE_RUN(self->worker->device, depth_attention, operands->out, operands->in[0],
               operands->in[1], self->buffers[0], self->buffers[1], self->op->norm.epsilon);
}

const struct op_class depth_attention_class = {load_both_tensors, depth_attention_apply,
                                               OPERATION_BIT(depth_attention),
                                               "attention over depth"};

/* Each head's row is a read of its own, which costs a page. */
static void ngrams_open(struct op_instance *self, struct arenas *arenas)
{
    const struct decoder *decoder = self->forward->source.model->decoder;
    arenas->worker->cost.disk_bytes_per_token += 4096.0 * self->sublayer->hash->heads;
    assert(!worker_ready(self->worker) || !decoder->merged_count || decoder->merged_ids);
}

/* `id` points at the token, which has `before` others before it in its sample. */
static void read_ngram_rows(const struct op_instance *self, const int32_t *id, int64_t before,
                            float *values)
{
    const struct ngram_hash *hash = self->sublayer->hash;
    const struct weight *table = self->op->weights;
    const int32_t *merged = self->forward->source.model->decoder->merged_ids;
    int64_t part_rows = divide_up(table->rows, max64(table->parts, 1)),
            each = hash->heads / (hash->orders - 1);
    uint64_t mixed = 0;
    bool ended = false;
    for (int64_t back = 0, head = 0; back < hash->orders; back++) {
        ended |= back > before || (back && !merged && id[-back] == hash->end_token);
        int64_t token = ended ? hash->end_token : id[-back];
        mixed ^= (uint64_t)(merged ? merged[token] : token) * (uint64_t)hash->multipliers[back];
        for (; head < back * each; head++) {
            int64_t row = hash->offsets[head] + (int64_t)(mixed % (uint64_t)hash->sizes[head]);
            int module = table->parts ? hash->modules[row / part_rows] : table->index;
            WORKER_DO(self->worker,
                      weights_read_f32_rows(&self->forward->source, module, row % part_rows, 1,
                                            values + head * table->columns, self->worker->error));
        }
    }
}

static void ngrams_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct batch *batch = operands->batch;
    struct matrix out = operands->out;
    int64_t step = self->worker->staging_bytes / (out.columns * (int64_t)sizeof(float)), sample = 0;
    for (int64_t first = 0; first < out.rows; first += step) {
        struct matrix part = matrix_rows(out, first, min64(step, out.rows - first));
        for (int64_t row = first; row < first + part.rows; row++) {
            while (batch->first + row >= batch->starts[sample + 1])
                sample++;
            read_ngram_rows(self, batch->ids + row, batch->first + row - batch->starts[sample],
                            (float *)self->worker->host_staging + (row - first) * out.columns);
        }
        worker_upload_staged(self->worker, ELEMENT_F32, 1, part);
    }
}

const struct op_class ngrams_class = {ngrams_open, .apply = ngrams_apply};
