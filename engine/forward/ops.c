#include "engine/forward/ops.h"

#include <assert.h>
#include <string.h>

static int weight_of(const struct op_instance *self, int index)
{
    return sublayer_module(self->sublayer, &self->op->weights[index]);
}

static bool accumulates(const struct op *op)
{
    return op->into && op->into != op->in[0];
}

struct matrix op_load_tensor(const struct op_instance *self, struct arenas *arenas, int index)
{
    const struct weight *weight = &self->op->weights[index];
    int64_t rows = weight->taps ? weight->rows : 1,
            columns = weight->taps ? weight->taps : weight->rows;
    if (!weight->name)
        return (struct matrix){0};
    return (struct matrix){forward_vector(self->forward, arenas, weight->index, rows * columns, 0),
                           ELEMENT_F32, rows, columns, columns};
}

static void project_open(struct op_instance *self, struct arenas *arenas)
{
    struct matrix weights = self->matrices[0] = op_load_tensor(self, arenas, 0);
    arenas->worker->cost.flops_per_token += 4 * (double)(weights.rows * weights.columns);
    raise_to(&arenas->worker->workload.product_width, weights.columns);
}

static void project_apply(const struct op_instance *self, const struct operands *operands)
{
    DEVICE_RUN(self->worker->device, matmul, operands->out, operands->in[0], self->matrices[0],
               .scale = 1);
}

/* In place of a mask that would hide nothing, and that attention will not read. */
static void clear_apply(const struct op_instance *self, const struct operands *operands)
{
    struct matrix out = operands->out;
    self->worker->device->clear(self->worker->device, out.data,
                                out.rows * out.stride * element_bytes(out.type));
}

static void embed_open(struct op_instance *self, struct arenas *arenas)
{
    arenas->worker->cost.disk_bytes_per_token += 2 * (double)self->op->weights[0].columns;
}

static void embed_apply(const struct op_instance *self, const struct operands *operands)
{
    struct worker *worker = self->worker;
    struct matrix out = operands->out;
    int64_t others = self->op->weights[0].columns - out.columns; /* each row is read whole */
    int64_t step = (worker->staging_bytes / (int64_t)sizeof(float) - others) / out.columns;
    for (int64_t first = 0; first < out.rows; first += step) {
        struct matrix part = matrix_rows(out, first, min64(step, out.rows - first));
        enum element type = ELEMENT_F32;
        for (int64_t row = 0; row < part.rows; row++) {
            char *values = (char *)worker->host_staging + row * out.columns * element_bytes(type);
            WORKER_DO(worker, weights_read_rows(&self->forward->source, weight_of(self, 0),
                                                operands->batch->ids[first + row], 1, values, &type,
                                                worker->error));
            memmove(values, values + self->op->first * element_bytes(type),
                    (size_t)(out.columns * element_bytes(type)));
        }
        worker_upload_staged(worker, type, self->op->scale, part);
    }
}

static void linears_open(struct op_instance *self, struct arenas *arenas)
{
    const struct op *op = self->op;
    enum element type = self->sublayer->ops[op->in[0]].type;
    for (int i = 0; i < COUNT_OF(self->linears) && weight_of(self, i) != NONE; i++)
        self->linears[i] =
            linear_open_rows(self->forward, arenas, weight_of(self, i), type, op->first,
                             op->kind == OP_LINEAR ? op->width : op->weights[i].rows);
}

/* An expert's input comes multiplied by its gates, so they must multiply the bias too. */
static void linear_op_apply(const struct op_instance *self, const struct operands *operands)
{
    struct linear linear = self->linears[0];
    struct matrix out = operands->out;
    struct buffer bias = linear.bias, gates = operands->batch->gates;
    linear.bias = gates.address ? (struct buffer){0} : bias;
    linear.gates = gates;
    int64_t width = linear.weights.columns, groups = operands->in[0].columns / width,
            rows = out.columns / groups;
    for (int64_t i = 0; i < groups; i++)
        linear_apply(&linear, i * rows,
                     (struct matmul_op){matrix_columns(out, i * rows, rows),
                                        matrix_columns(operands->in[0], i * width, width),
                                        .scale = self->op->scale,
                                        .accumulate = accumulates(self->op)});
    if (gates.address && bias.address)
        DEVICE_RUN(self->worker->device, matmul, out, {gates, ELEMENT_F32, out.rows, 1, 1},
                   {bias, ELEMENT_F32, out.columns, 1, 1}, .scale = self->op->scale,
                   .accumulate = true);
}

/* Gate and up go a tile at a time, so only their product is ever as wide as the MLP. */
static void gated_open(struct op_instance *self, struct arenas *arenas)
{
    int64_t tile = min64(self->op->width, self->forward->tile_rows);
    linears_open(self, arenas);
    for (int i = 0, count = self->op->interleaved ? 1 : 2; i < count; i++)
        self->matrices[i] = forward_buffer(self->forward, arenas, ELEMENT_F32, 2 * tile / count);
    arenas->worker->cost.values_per_token += 2 * (double)(self->op->width - tile);
}

/* An expert's result comes multiplied by its gates. */
static void gated_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct op *op = self->op;
    struct matrix in = operands->in[0], out = operands->out;
    bool fused = weight_of(self, 1) == NONE,
         has_up = !op->interleaved && (!fused || op->weights[0].rows > op->width);
    int64_t step = op->interleaved ? 2 : 1;
    for (int64_t first = 0; first < out.columns; first += self->forward->tile_rows) {
        int64_t width = min64(self->forward->tile_rows, out.columns - first);
        struct matrix gate =
            matrix_columns(matrix_rows(self->matrices[0], 0, in.rows), 0, step * width);
        struct matrix up =
            matrix_columns(matrix_rows(self->matrices[1], 0, in.rows), 0, has_up ? width : 0);
        linear_apply(&self->linears[0], step * first, (struct matmul_op){gate, in, .scale = 1});
        if (has_up)
            linear_apply(&self->linears[!fused], first + (fused ? out.columns : 0),
                         (struct matmul_op){up, in, .scale = 1});
        DEVICE_RUN(self->worker->device, gated, matrix_columns(out, first, width), gate, up,
                   operands->batch->gates, op->activation, op->limit, op->interleaved);
    }
}

/* The result is in the order of the columns of the matrix that reads it, the next operation's. */
static void gate_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct forward *forward = self->forward;
    const struct weight *reader = self->op[1].weights;
    struct permutation order = {0};
    if (forward->column_order && reader->columns)
        order =
            forward->column_order(forward->source.model, sublayer_module(self->sublayer, reader));
    for (int64_t i = 0, run; i < operands->out.columns; i += run) {
        run = permutation_run(&order, i, operands->out.columns - i);
        DEVICE_RUN(self->worker->device, gated,
                   .out = matrix_columns(operands->out, permutation_apply(&order, i), run),
                   .gate = matrix_columns(operands->in[0], i, run),
                   .up = matrix_columns(operands->in[1], i, min64(run, operands->in[1].columns)),
                   .activation = self->op->activation);
    }
}

static void add_apply(const struct op_instance *self, const struct operands *operands)
{
    DEVICE_RUN(self->worker->device, combine, .out = operands->out, .in = operands->in[0]);
}

static int64_t gain_width(const struct op *op)
{
    return max64(op->norm.width, op->weights[0].rows * max64(op->weights[0].taps, 1));
}

static void norm_open(struct op_instance *self, struct arenas *arenas)
{
    self->buffers[0] = forward_vector(self->forward, arenas, weight_of(self, 0),
                                      gain_width(self->op), self->op->norm.offset);
}

/* A gain that is wider than a run has a part for each. */
static void norm_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct op *op = self->op;
    int64_t step = gain_width(op) > op->norm.width ? op->norm.width : op->width;
    for (int64_t first = 0; first < op->width; first += step)
        DEVICE_RUN(self->worker->device, norm, matrix_columns(operands->out, first, step),
                   matrix_columns(operands->in[0], first, step),
                   buffer_at(self->buffers[0], first * (int64_t)sizeof(float)), op->norm.width,
                   op->norm.epsilon, accumulates(op));
}

static void convert_open(struct op_instance *self, struct arenas *arenas)
{
    const float *factor =
        weight_of(self, 0) == NONE
            ? NULL
            : forward_read_tensor(self->forward, arenas->worker, weight_of(self, 0));
    self->scale = self->op->scale * (factor ? *factor : 1);
}

static void convert_apply(const struct op_instance *self, const struct operands *operands)
{
    DEVICE_RUN(self->worker->device, convert, .out = operands->out, .in = operands->in[0],
               .scale = self->scale, .limit = self->op->limit);
}

static void heads_apply(const struct op_instance *self, const struct operands *operands)
{
    struct device *device = self->worker->device;
    struct matrix in = operands->in[0], shared = operands->in[1];
    int64_t heads = self->op->heads.count, size = self->op->heads.size;
    for (int64_t head = 0, to = 0; head < heads; head++, to += size + shared.columns) {
        DEVICE_RUN(device, convert, .out = matrix_columns(operands->out, to, size), .scale = 1,
                   .in = matrix_columns(in, head * (in.columns / heads) + self->op->first, size));
        if (shared.columns)
            DEVICE_RUN(device, convert,
                       .out = matrix_columns(operands->out, to + size, shared.columns),
                       .in = shared, .scale = 1);
    }
}

static void join_apply(const struct op_instance *self, const struct operands *operands)
{
    for (int64_t i = 0, to = 0; i < OP_MAX_INPUTS && self->op->in[i];
         to += operands->in[i++].columns)
        DEVICE_RUN(self->worker->device, convert,
                   .out = matrix_columns(operands->out, to, operands->in[i].columns),
                   .in = operands->in[i], .scale = 1);
}

static const struct op_class *const CLASSES[OP_KIND_COUNT + 1] = {
    [OP_EMBED] = &(const struct op_class){embed_open, .apply = embed_apply},
    [OP_LINEAR] = &(const struct op_class){linears_open, .apply = linear_op_apply},
    [OP_GATED] = &(const struct op_class){gated_open, .apply = gated_apply},
    [OP_NORM] = &(const struct op_class){norm_open, norm_apply, OPERATION_BIT(norm), "RMS norm"},
    [OP_GATE] = &(const struct op_class){.apply = gate_apply},
    [OP_ADD] = &(const struct op_class){.apply = add_apply},
    [OP_CONVERT] = &(const struct op_class){convert_open, .apply = convert_apply},
    [OP_JOIN] = &(const struct op_class){.apply = join_apply},
    [OP_HEADS] = &(const struct op_class){.apply = heads_apply},
    [OP_ROPE] = &rope_class,
    [OP_ATTENTION] = &attention_class,
    [OP_CONVOLVE] = &convolve_class,
    [OP_DELTA_RULE] = &delta_rule_class,
    [OP_PROJECT] = &(const struct op_class){project_open, .apply = project_apply},
    [OP_NGRAMS] = &ngrams_class,
    [OP_LAYER_NORM] = &layer_norm_class,
    [OP_POOL] = &pool_class,
    [OP_SELECT] = &select_class,
    [OP_MIX] = &mix_class,
    [OP_HYPER_WEIGHTS] = &hyper_weights_class,
    [OP_AGREEMENT] = &agreement_class,
    [OP_DEPTH_ATTENTION] = &depth_attention_class,
    [OP_KIND_COUNT] = &sparse_attention_class,
};

static const struct op_class *class_of(const struct forward *forward, const struct op *op)
{
    static const struct op_class no_mask = {.apply = clear_apply};
    if (op->kind == OP_ATTENTION && (op->in[4] || (op->in[3] && forward_is_sparse(forward))))
        return &sparse_attention_class;
    return op->kind == OP_SELECT && !forward_is_sparse(forward) ? &no_mask : CLASSES[op->kind];
}

/* ---- What a backend lacks, the CPU does, in buffers of the host's arena. ---- */

/* Input `index`, or for OP_MAX_INPUTS the operation itself. */
static const struct op *operand_shape(const struct op_instance *self, int index)
{
    return index == OP_MAX_INPUTS ? self->op : &self->sublayer->ops[self->op->in[index]];
}

static void open_on_host(struct op_instance *self, struct arenas *arenas)
{
    struct worker *worker = arenas->worker, *host = self->worker = worker->host;
    struct arenas on_host = {host, .device = arenas->host};
    host->status = worker->status;
    self->class->open(self, &on_host);
    for (int i = 0; i <= OP_MAX_INPUTS; i++) {
        const struct op *shape = operand_shape(self, i);
        self->on_host[i] = forward_buffer(self->forward, &on_host, shape->type,
                                          forward_width(self->forward, shape))
                               .data;
        worker->cost.disk_bytes_per_token +=
            (double)shape->width; /* a bus is a few times as fast */
    }
    assert(!on_host.host.used);
    arenas->host = on_host.device;
    worker->status = host->status;
    worker->ran_on_host |= self->class->needs;
    worker->cost.host_flops_per_token += host->cost.flops_per_token;
    host->cost = (struct token_cost){0};
}

static void transfer(struct device *device, struct matrix on_device, struct matrix on_host, bool up)
{
    int64_t step = on_device.stride == on_device.columns ? on_device.rows : 1;
    int64_t bytes = step * on_device.columns * element_bytes(on_device.type);
    for (int64_t row = 0; row < on_device.rows; row += step) {
        void *host = buffer_on_host(matrix_rows(on_host, row, step).data);
        if (up)
            device->upload(device, matrix_rows(on_device, row, step).data, host, bytes);
        else
            device->download(device, host, matrix_rows(on_device, row, step).data, bytes);
    }
}

static void apply_on_host(const struct op_instance *self, const struct operands *operands)
{
    struct device *device = self->forward->worker->device;
    struct operands copies = *operands;
    for (int i = 0; i <= OP_MAX_INPUTS; i++) {
        struct matrix *copy = i == OP_MAX_INPUTS ? &copies.out : &copies.in[i], original = *copy;
        copy->data = self->on_host[i];
        copy->stride = copy->columns;
        if (i < OP_MAX_INPUTS || accumulates(self->op))
            transfer(device, original, *copy, false);
    }
    if (self->op->into == self->op->in[0])
        copies.out = copies.in[0];
    self->class->apply(self, &copies);
    transfer(device, operands->out, copies.out, true);
}

void op_open(struct op_instance *self, const struct forward *forward,
             const struct sublayer *sublayer, int value, struct arenas *arenas)
{
    *self = (struct op_instance){sublayer, &sublayer->ops[value],
                                 class_of(forward, &sublayer->ops[value]), forward,
                                 .worker = forward->worker};
    const struct op_class *class = self->class;
    if (class->needs & forward->worker->lacks)
        open_on_host(self, arenas);
    else if (class->open)
        class->open(self, arenas);
}

/* Attention's keys and values, as they pass through a server's cache. */
static void cache_apply(const struct op_instance *self, const struct operands *operands)
{
    const struct forward *forward = self->forward;
    struct device *device = forward->worker->device;
    struct cache_scales scales = weights_cache_scales(&forward->source, self->sublayer->layer);
    for (int i = 0; i < COUNT_OF(scales.of); i++) {
        struct matrix cached = operands->in[1 + i];
        if (forward->cache_peaks[i].address)
            DEVICE_RUN(device, row_peaks, .peaks = forward->cache_peaks[i], .in = cached);
        if (scales.of[i] != 0)
            DEVICE_RUN(device, round_inputs, .out = cached, .in = cached,
                       .grid = {INPUTS_E4M3, .fixed = {scales.of[i], 0}});
    }
}

void op_apply(const struct op_instance *self, const struct operands *operands)
{
    if (self->op->kind == OP_ATTENTION)
        cache_apply(self, operands);
    if (self->worker == self->forward->worker)
        self->class->apply(self, operands);
    else
        apply_on_host(self, operands);
}

const char *op_name_needing(uint64_t *operations)
{
    for (int kind = 0; kind < COUNT_OF(CLASSES); kind++) {
        if (CLASSES[kind] && CLASSES[kind]->needs & *operations) {
            *operations &= ~CLASSES[kind]->needs;
            return CLASSES[kind]->name;
        }
    }
    return NULL;
}
