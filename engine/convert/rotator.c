#include "engine/convert/rotator.h"

#include <math.h>

#include "engine/base/hadamard.h"

/* Sylvester's element (i, k) is -1 where i and k share an odd number of bits. */
static void upload_turn(struct worker *worker, struct matrix turn)
{
    struct hadamard hadamard = hadamard_of_block(turn.columns);
    int64_t step = worker->staging_bytes / (turn.columns * (int64_t)sizeof(float));
    for (int64_t first = 0; first < turn.rows; first += step) {
        struct matrix part = matrix_rows(turn, first, min64(step, turn.rows - first));
        float *values = worker->host_staging;
        for (int64_t i = first; i < first + part.rows; i++)
            for (int64_t k = 0; k < turn.columns; k++)
                *values++ =
                    (float)(__builtin_parityll((uint64_t)(i & k)) ? -hadamard_sign(hadamard, k)
                                                                  : hadamard_sign(hadamard, k));
        worker_upload_staged(worker, ELEMENT_F32, 1, part);
    }
}

struct rotator rotator_open(const struct model_state *model, struct arenas *arenas, int64_t width)
{
    int64_t size = model->rotation_block;
    if (!size)
        return (struct rotator){0};
    struct rotator rotator = {.worker = arenas->worker};
    rotator.turn = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_BF16, size, size);
    rotator.block = forward_buffer(&model->forward, arenas, ELEMENT_F32, size);
    rotator.result = forward_buffer(&model->forward, arenas, ELEMENT_BF16, width);
    rotator.worker->cost.flops_per_token += 2 * (double)(size * width);
    raise_to(&rotator.worker->workload.product_width, size);
    if (worker_ready(rotator.worker))
        upload_turn(rotator.worker, rotator.turn);
    return rotator;
}

static void rotate(const struct rotator *rotator, struct matrix out, struct matrix in)
{
    int64_t size = rotator->turn.columns;
    struct matrix block = matrix_rows(rotator->block, 0, in.rows);
    for (int64_t first = 0; first < in.columns; first += size) {
        DEVICE_RUN(rotator->worker->device, matmul, block, matrix_columns(in, first, size),
                   rotator->turn, .scale = 1 / sqrtf((float)size));
        DEVICE_RUN(rotator->worker->device, convert, matrix_columns(out, first, size), block,
                   .scale = 1);
    }
}

struct matrix rotator_apply(const struct rotator *rotator, struct matrix in)
{
    if (!rotator->worker)
        return in;
    struct matrix out = matrix_rows(rotator->result, 0, in.rows);
    rotate(rotator, out, in);
    return out;
}

void rotator_overwrite(const struct rotator *rotator, struct matrix values)
{
    if (rotator->worker)
        rotate(rotator, values, values);
}
