#include "engine/forward/forward.h"

#include <assert.h>
#include <math.h>

struct matrix forward_buffer(const struct forward *forward, struct arenas *arenas,
                             enum element type, int64_t columns)
{
    arenas->worker->cost.values_per_token += (double)columns;
    return arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, type, forward->capacity, columns);
}

float *forward_read_tensor(const struct forward *forward, struct worker *worker, int tensor)
{
    const struct tensor *about = &forward->source.model->checkpoint.tensors[tensor];
    float *values = worker->host_staging;
    assert(tensor_elements(about) * (int64_t)sizeof *values <= worker->staging_bytes);
    if (worker_ready(worker))
        worker->status = weights_read_tensor(&forward->source, tensor, values, worker->error);
    for (int64_t i = 0, count = tensor_elements(about); i < count && worker_ready(worker); i++)
        if (!isfinite(values[i]))
            WORKER_FAIL(worker, QUENCH_BAD_INPUT,
                        "%s holds NaN or infinity: the checkpoint is damaged, so fetch it again",
                        about->name);
    return worker_ready(worker) ? values : NULL;
}

struct buffer forward_vector(const struct forward *forward, struct arenas *arenas, int tensor,
                             int64_t count, float offset)
{
    struct worker *worker = arenas->worker;
    struct buffer buffer =
        arenas_buffer(arenas, QUENCH_USE_WEIGHTS, count * (int64_t)sizeof(float));
    float *values = worker->host_staging;
    if (!worker_ready(worker) || (tensor != NONE && !forward_read_tensor(forward, worker, tensor)))
        return buffer;
    for (int64_t i = 0; i < count; i++)
        values[i] = tensor == NONE ? offset : values[i] + offset;
    worker->device->upload(worker->device, buffer, values, count * (int64_t)sizeof *values);
    return buffer;
}

/* Stacked experts have their biases in one tensor, in the order of their rows. */
static struct buffer load_bias(const struct forward *forward, struct arenas *arenas,
                               const struct module *module)
{
    struct worker *worker = arenas->worker;
    int64_t bytes = module->about.rows * (int64_t)sizeof(float);
    struct buffer buffer = arenas_buffer(arenas, QUENCH_USE_WEIGHTS, bytes);
    const float *values = forward_read_tensor(forward, worker, module->bias);
    if (values)
        worker->device->upload(worker->device, buffer, values + module->first_row, bytes);
    return buffer;
}

/* All of the rows, loaded, or room for a tile of them. */
static struct matrix open_weights(const struct linear *linear, struct arenas *arenas,
                                  enum element type)
{
    const struct forward *forward = linear->forward;
    const struct quench_module *about = &forward->source.model->modules[linear->module].about;
    struct token_cost *cost = &forward->worker->cost;
    struct held_matrix *held = held_find(forward->held, linear->module);
    if (held && held->weights.type == type) {
        cost->weights_once += (double)held_load(forward->worker, forward->held, held, about->rows);
        return matrix_rows(held->weights, linear->first_row, linear->rows);
    }
    /* Whole, the head could be larger than any layer. */
    int64_t most = about->role == QUENCH_ROLE_HEAD ? WEIGHT_TILE_ROWS
                   : forward->stream_weights       ? forward->tile_rows
                                                   : linear->rows;
    struct matrix weights =
        arenas_matrix(arenas, QUENCH_USE_WEIGHTS, type, min64(linear->rows, most), about->columns);
    bool whole = weights.rows == linear->rows;
    if (whole)
        worker_load_rows(forward->worker, &forward->source, linear->module, linear->first_row,
                         weights);
    *(whole ? &cost->weights_once : &cost->weights_per_batch) +=
        (double)(linear->rows * about->columns);
    return weights;
}

struct linear linear_open(const struct forward *forward, struct arenas *arenas, int module,
                          enum element type)
{
    return linear_open_rows(forward, arenas, module, type, 0,
                            forward->source.model->modules[module].about.rows);
}

struct linear linear_open_rows(const struct forward *forward, struct arenas *arenas, int module,
                               enum element type, int64_t first_row, int64_t rows)
{
    const struct module *matrix = &forward->source.model->modules[module];
    int64_t columns = matrix->about.columns;
    struct linear linear = {forward, module, first_row, rows,
                            .inputs = weights_input_grid(&forward->source, module)};
    linear.weights = open_weights(&linear, arenas, type);
    if (matrix->bias != NONE)
        linear.bias = load_bias(forward, arenas, matrix);
    if (linear.inputs.kind != INPUTS_KEPT)
        linear.rounded = forward_buffer(forward, arenas, type, columns);
    if (worker_ready(forward->worker))
        forward->worker->status = weights_read_input_scale(&forward->source, module, &linear.inputs,
                                                           forward->worker->error);
    forward->worker->cost.flops_per_token += 2 * (double)(rows * columns);
    raise_to(&forward->worker->workload.product_width, columns);
    return linear;
}

static struct matrix linear_tile(const struct linear *linear, int64_t first_row, int64_t rows)
{
    if (linear->weights.rows == linear->rows)
        return matrix_rows(linear->weights, first_row, rows);
    const struct forward *forward = linear->forward;
    struct matrix tile = matrix_rows(linear->weights, 0, rows);
    worker_load_rows(forward->worker, &forward->source, linear->module,
                     linear->first_row + first_row, tile);
    return tile;
}

void linear_apply(const struct linear *linear, int64_t first_row, struct matmul_op product)
{
    struct device *device = linear->forward->worker->device;
    if (linear->inputs.kind != INPUTS_KEPT) {
        struct matrix rounded = matrix_rows(linear->rounded, 0, product.in.rows);
        DEVICE_RUN(device, round_inputs, .out = rounded, .in = product.in, .grid = linear->inputs,
                   .row_scales = linear->gates);
        product.in = rounded;
    }
    int64_t step = min64(linear->forward->tile_rows, linear->weights.rows);
    for (int64_t done = 0; done < product.out.columns; done += step) {
        int64_t rows = min64(step, product.out.columns - done);
        struct matmul_op part = product;
        part.out = matrix_columns(product.out, done, rows);
        part.weights = linear_tile(linear, first_row + done, rows);
        if (linear->bias.address)
            part.bias = buffer_at(linear->bias, (first_row + done) * (int64_t)sizeof(float));
        device->matmul(device, &part);
    }
}
