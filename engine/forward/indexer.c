/* The operations of an indexer. */
#include "engine/forward/ops.h"

static void layer_norm_open(struct op_instance *self, struct arenas *arenas)
{
    for (int i = 0; i < 2; i++)
        self->buffers[i] = op_load_tensor(self, arenas, i).data;
}

static void layer_norm_apply(const struct op_instance *self, const struct operands *operands)
{
    DEVICE_RUN(self->worker->device, layer_norm, operands->out, operands->in[0], self->buffers[0],
               self->buffers[1], self->op->norm.epsilon);
}

const struct op_class layer_norm_class = {layer_norm_open, layer_norm_apply,
                                          OPERATION_BIT(layer_norm), "the indexer's norm"};

static void pool_open(struct op_instance *self, struct arenas *arenas)
{
    self->matrices[0] = op_load_tensor(self, arenas, 0);
    self->buffers[0] = arenas_words(arenas, self->forward->capacity);
}

static void pool_apply(const struct op_instance *self, const struct operands *operands)
{
    op_upload_positions(self, operands->batch, 0, self->buffers[0]);
    DEVICE_RUN(self->worker->device, pool, operands->out, operands->in[0], operands->in[1],
               self->matrices[0], self->buffers[0], self->op->select.ratio);
}

const struct op_class pool_class = {pool_open, pool_apply, OPERATION_BIT(pool), "pooling keys"};

static void select_open(struct op_instance *self, struct arenas *arenas)
{
    const struct op *op = self->op, *ops = self->sublayer->ops;
    int64_t longest = self->forward->longest,
            keys = longest / 2 / (op->select.by_block ? 1 : op->select.ratio);
    self->buffers[0] = arenas_words(arenas, self->forward->capacity + 1);
    self->worker->cost.flops_per_token += 4 * (double)(ops[op->in[0]].width * keys); /* in f32 */
    self->worker->workload.longest_sample = longest;
    raise_to(&self->worker->workload.index_size, ops[op->in[1]].width);
}

static void select_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct key_selection *how = &self->op->select;
    op_upload_starts(self, operands->batch, self->buffers[0]);
    DEVICE_RUN(self->worker->device, select, operands->out, operands->in[0], operands->in[1],
               operands->in[2], self->buffers[0], operands->batch->samples, self->forward->longest,
               how->ratio, how->budget, how->local, how->by_block, how->tail,
               self->worker->host_staging, how->span, operands->in[3]);
}

const struct op_class select_class = {select_open, select_apply, OPERATION_BIT(select),
                                      "the indexer"};
