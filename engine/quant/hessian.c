#include "engine/quant/hessian.h"

#include <assert.h>
#include <string.h>

int64_t hessian_bytes(int64_t width)
{
    return width * hessian_stride(width) * (int64_t)sizeof(float);
}

static struct hessian open_common(struct arenas *arenas, int64_t width)
{
    struct hessian hessian = {arenas->worker, .sums.columns = width};
    hessian.words = arenas_words(arenas, width);
    hessian.diagonal = ARENAS_HOST(arenas, float, width);
    if (worker_ready(arenas->worker))
        memset(hessian.diagonal, 0, (size_t)width * sizeof(float));
    return hessian;
}

struct hessian hessian_open_diagonal(struct arenas *arenas, int64_t width)
{
    struct worker *worker = arenas->worker;
    struct hessian hessian = open_common(arenas, width);
    hessian.squares = arenas_words(arenas, width);
    if (worker_ready(worker))
        worker->device->clear(worker->device, hessian.squares, width * (int64_t)sizeof(float));
    return hessian;
}

struct hessian hessian_open(struct arenas *arenas, int64_t width)
{
    struct worker *worker = arenas->worker;
    struct buffer sums = arenas_buffer(arenas, QUENCH_USE_HESSIANS, hessian_bytes(width));
    struct hessian hessian = open_common(arenas, width);
    hessian.sums = (struct matrix){sums, ELEMENT_F32, width, width, hessian_stride(width)};
    raise_to(&worker->workload.hessian_width, width);
    if (worker_ready(worker))
        worker->device->clear(worker->device, sums, hessian_bytes(width));
    return hessian;
}

void hessian_add(struct hessian *hessian, struct matrix in)
{
    struct device *device = hessian->worker->device;
    int64_t width = hessian->sums.columns;
    assert(in.type == ELEMENT_BF16 && in.columns == width);
    hessian->tokens += in.rows;
    if (hessian->sums.rows) {
        DEVICE_RUN(device, gram, .hessian = hessian->sums, .in = in);
        return;
    }
    DEVICE_RUN(device, column_squares, .out = hessian->words, .in = in);
    DEVICE_RUN(device, combine, .out = {hessian->squares, ELEMENT_F32, 1, width, width},
               .in = {hessian->words, ELEMENT_F32, 1, width, width});
}

void hessian_read(const struct hessian *hessian)
{
    struct worker *worker = hessian->worker;
    if (!worker_ready(worker))
        return;
    if (hessian->sums.rows)
        DEVICE_RUN(worker->device, diagonal, .out = hessian->words, .hessian = hessian->sums);
    worker_fetch(worker, hessian->diagonal, hessian->sums.rows ? hessian->words : hessian->squares,
                 hessian->sums.columns * (int64_t)sizeof(float));
    worker_finish(worker);
}

double hessian_mean_diagonal(const struct hessian *hessian)
{
    double sum = 0;
    for (int64_t i = 0; i < hessian->sums.columns; i++)
        sum += hessian->diagonal[i];
    return sum / (double)hessian->sums.columns;
}
