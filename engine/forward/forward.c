#include "engine/forward/forward.h"

#include <math.h>

void token_cost_move(struct token_cost *to, struct token_cost *from)
{
    to->flops_per_token += from->flops_per_token;
    to->values_per_token += from->values_per_token;
    to->disk_bytes_per_token += from->disk_bytes_per_token;
    to->weights_once += from->weights_once;
    to->weights_per_block += from->weights_per_block;
    *from = (struct token_cost){0};
}

struct matrix forward_buffer(struct forward *forward, struct arenas *arenas, enum element type,
                             int64_t columns)
{
    forward->token_cost.values_per_token += (double)columns;
    return arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, type, forward->capacity, columns);
}

/* A small tensor plus `offset`, as f32 on the device. */
static struct buffer forward_vector(struct forward *forward, struct arenas *arenas, int tensor,
                                    float offset)
{
    struct worker *worker = forward->worker;
    const struct tensor *about = &forward->model->checkpoint.tensors[tensor];
    int64_t count = tensor_elements(about), bytes = count * (int64_t)sizeof(float);
    struct buffer buffer = arenas_buffer(arenas, QUENCH_USE_WEIGHTS, bytes);
    if (!worker_ready(worker))
        return buffer;
    float *values = worker->host_staging;
    worker->status = weights_read_tensor(&forward->source, tensor, values, worker->error);
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            WORKER_FAIL(worker, QUENCH_BAD_INPUT,
                        "%s holds NaN or infinity: the checkpoint is damaged, so fetch it again",
                        about->name);
        values[i] += offset;
    }
    worker->device->upload(worker->device, buffer, values, bytes);
    return buffer;
}

void forward_embed(struct forward *forward, const int32_t *ids, struct matrix out)
{
    struct worker *worker = forward->worker;
    int64_t step = worker->staging_bytes / (out.columns * (int64_t)sizeof(float));
    for (int64_t first = 0; first < out.rows; first += step) {
        struct matrix part = matrix_rows(out, first, min64(step, out.rows - first));
        enum element type = ELEMENT_F32;
        for (int64_t row = 0; row < part.rows; row++) {
            char *values = (char *)worker->host_staging + row * out.columns * element_bytes(type);
            WORKER_DO(worker, weights_read_rows(&forward->source, forward->decoder->embedding,
                                                ids[first + row], 1, values, &type, worker->error));
        }
        worker_upload_staged(worker, type, forward->decoder->embedding_scale, part);
    }
}

struct linear linear_open_as(struct forward *forward, struct arenas *arenas, int module,
                             enum element type, bool streamed)
{
    if (module == NONE)
        return (struct linear){0};
    const struct module *matrix = &forward->model->modules[module];
    int64_t rows = matrix->about.rows, columns = matrix->about.columns;
    int64_t held = streamed ? min64(rows, WEIGHT_TILE_ROWS) : rows;
    struct linear linear = {.forward = forward, .module = module, .rows = rows};
    linear.weights = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, type, held, columns);
    if (matrix->bias != NONE)
        linear.bias = forward_vector(forward, arenas, matrix->bias, 0);
    linear.inputs = weights_input_grid(&forward->source, module);
    if (linear.inputs.kind != INPUTS_KEPT)
        linear.rounded = forward_buffer(forward, arenas, type, columns);
    if (held == rows)
        worker_load_rows(forward->worker, &forward->source, module, 0, linear.weights);

    struct token_cost *token_cost = &forward->token_cost;
    *(held == rows ? &token_cost->weights_once : &token_cost->weights_per_block) +=
        (double)(rows * columns);
    token_cost->flops_per_token += 2 * (double)(rows * columns);
    raise_to(&forward->worker->workload.product_width, columns);
    return linear;
}

struct linear linear_open(struct forward *forward, struct arenas *arenas, int module)
{
    return linear_open_as(forward, arenas, module, ELEMENT_BF16, forward->stream_weights);
}

static struct matrix linear_tile(const struct linear *linear, int64_t first_row, int64_t rows)
{
    if (linear->weights.rows == linear->rows)
        return matrix_rows(linear->weights, first_row, rows);
    struct forward *forward = linear->forward;
    struct matrix tile = matrix_rows(linear->weights, 0, rows);
    worker_load_rows(forward->worker, &forward->source, linear->module, first_row, tile);
    return tile;
}

/* Carries out `whole` one tile of weights at a time. */
static void multiply(const struct linear *linear, int64_t first_row, struct matmul_op whole)
{
    struct device *device = linear->forward->worker->device;
    if (linear->inputs.kind != INPUTS_KEPT) {
        struct matrix rounded = matrix_rows(linear->rounded, 0, whole.in.rows);
        DEVICE_RUN(device, round_inputs, .out = rounded, .in = whole.in, .grid = linear->inputs);
        whole.in = rounded;
    }
    for (int64_t done = 0; done < whole.out.columns; done += WEIGHT_TILE_ROWS) {
        int64_t rows = min64(WEIGHT_TILE_ROWS, whole.out.columns - done);
        struct matmul_op part = whole;
        part.out = matrix_columns(whole.out, done, rows);
        part.weights = linear_tile(linear, first_row + done, rows);
        if (linear->bias.address)
            part.bias = buffer_at(linear->bias, (first_row + done) * (int64_t)sizeof(float));
        device->matmul(device, &part);
    }
}

void linear_apply(const struct linear *linear, struct matrix in, int64_t first_row,
                  struct matrix out)
{
    multiply(linear, first_row, (struct matmul_op){.out = out, .in = in, .scale = 1});
}

void linear_scale(const struct linear *linear, struct matrix in, float scale, struct matrix out)
{
    multiply(linear, 0, (struct matmul_op){.out = out, .in = in, .scale = scale});
}

void linear_accumulate(const struct linear *linear, struct matrix in, float scale,
                       struct matrix out)
{
    multiply(linear, 0,
             (struct matmul_op){.out = out, .in = in, .scale = scale, .accumulate = true});
}

struct norm norm_open(struct forward *forward, struct arenas *arenas, int tensor)
{
    if (tensor == NONE)
        return (struct norm){0};
    return (struct norm){
        .device = forward->worker->device,
        .gain = forward_vector(forward, arenas, tensor, forward->decoder->norm_offset),
        .width = tensor_elements(&forward->model->checkpoint.tensors[tensor]),
        .epsilon = forward->decoder->norm_epsilon,
    };
}

void norm_apply(const struct norm *norm, struct matrix in, struct matrix out)
{
    DEVICE_RUN(norm->device, norm, .out = out, .in = in, .gain = norm->gain, .width = norm->width,
               .epsilon = norm->epsilon);
}

void norm_accumulate(const struct norm *norm, struct matrix in, struct matrix out)
{
    DEVICE_RUN(norm->device, norm, .out = out, .in = in, .gain = norm->gain, .width = norm->width,
               .epsilon = norm->epsilon, .accumulate = true);
}
