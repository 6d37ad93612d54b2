/* The operations on a residual of several streams, and the n-gram table that adds to them. */
#include "engine/forward/ops.h"

static void mix_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct op *op = self->op;
    DEVICE_RUN(self->worker->device, mix, operands->out, operands->in[0], operands->in[1],
               op->mix.width, op->scale, op->into != 0, op->mix.diagonal);
}

const struct op_class mix_class = {NULL, mix_apply, OPERATION_BIT(mix), "mixing streams"};

static void hyper_weights_open(struct op_instance *self, struct arenas *arenas)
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

const struct op_class hyper_weights_class = {hyper_weights_open, hyper_weights_apply,
                                             OPERATION_BIT(hyper_weights), "hyper-connections"};

static void agreement_apply(const struct op_instance *self, const struct operands *operands)
{
    DEVICE_RUN(self->worker->device, agreement, operands->out, operands->in[0], operands->in[1]);
}

const struct op_class agreement_class = {NULL, agreement_apply, OPERATION_BIT(agreement),
                                         "the n-gram gates"};

/* Each head's row is a read of its own, which costs a page. */
static void ngrams_open(struct op_instance *self, struct arenas *arenas)
{
    arenas->worker->cost.disk_bytes_per_token += 4096.0 * self->sublayer->hash->heads;
}

/* `id` points at the token, which has `before` others before it in its sample. */
static void read_ngram_rows(const struct op_instance *self, const int32_t *id, int64_t before,
                            float *values)
{
    const struct ngram_hash *hash = self->sublayer->hash;
    const struct weight *table = self->op->weights;
    int64_t part_rows = divide_up(table->rows, table->parts),
            each = hash->heads / (hash->orders - 1);
    uint64_t mixed = (uint64_t)*id * (uint64_t)hash->multipliers[0];
    bool ended = false;
    for (int64_t back = 1, head = 0; back < hash->orders; back++) {
        ended |= back > before || id[-back] == hash->end_token;
        mixed ^=
            (uint64_t)(ended ? hash->end_token : id[-back]) * (uint64_t)hash->multipliers[back];
        for (; head < back * each; head++) {
            int64_t row = hash->offsets[head] + (int64_t)(mixed % (uint64_t)hash->sizes[head]);
            WORKER_DO(self->worker,
                      weights_read_f32_rows(&self->forward->source, hash->modules[row / part_rows],
                                            row % part_rows, 1, values + head * table->columns,
                                            self->worker->error));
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
