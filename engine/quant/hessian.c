#include "engine/quant/hessian.h"

#include <assert.h>
#include <math.h>
#include <string.h>

int64_t hessian_bytes(int64_t width)
{
    return width * hessian_stride(width) * (int64_t)sizeof(float);
}

struct hessian hessian_open_diagonal(struct arenas *arenas, int64_t width)
{
    struct hessian hessian = {arenas->worker, .sums.columns = width};
    hessian.words = arenas_words(arenas, width);
    hessian.diagonal = ARENAS_HOST(arenas, float, width);
    if (worker_ready(arenas->worker))
        memset(hessian.diagonal, 0, (size_t)width * sizeof(float));
    return hessian;
}

struct hessian hessian_open(struct arenas *arenas, int64_t width)
{
    struct worker *worker = arenas->worker;
    struct buffer sums = arenas_buffer(arenas, QUENCH_USE_HESSIANS, hessian_bytes(width));
    struct hessian hessian = hessian_open_diagonal(arenas, width);
    hessian.sums = (struct matrix){sums, ELEMENT_F32, width, width, hessian_stride(width)};
    raise_to(&worker->workload.hessian_width, width);
    if (worker_ready(worker))
        worker->device->clear(worker->device, sums, hessian_bytes(width));
    return hessian;
}

/* The first token with a norm that is not finite; the last, if only their sum overflowed. */
static int64_t find_bad_token(const struct hessian *hessian, struct matrix in)
{
    const float *norms = worker_row_squares(hessian->worker, in);
    int64_t token = 0;
    while (token + 1 < in.rows && isfinite(norms[token]))
        token++;
    return token;
}

static void add_squares(const struct hessian *hessian, struct matrix in)
{
    struct device *device = hessian->worker->device;
    float *squares = hessian->worker->host_staging;
    DEVICE_RUN(device, column_squares, .out = hessian->words, .in = in);
    device->download(device, squares, hessian->words, in.columns * (int64_t)sizeof(float));
    for (int64_t i = 0; i < in.columns; i++)
        hessian->diagonal[i] += squares[i];
}

static void add_products(const struct hessian *hessian, struct matrix in)
{
    struct device *device = hessian->worker->device;
    DEVICE_RUN(device, gram, .hessian = hessian->sums, .in = in);
    DEVICE_RUN(device, diagonal, .out = hessian->words, .hessian = hessian->sums);
    device->download(device, hessian->diagonal, hessian->words,
                     in.columns * (int64_t)sizeof(float));
}

int64_t hessian_add(struct hessian *hessian, struct matrix in)
{
    assert(in.type == ELEMENT_BF16 && in.columns == hessian->sums.columns);
    if (hessian->sums.rows)
        add_products(hessian, in);
    else
        add_squares(hessian, in);
    hessian->tokens += in.rows;
    return isfinite(hessian_mean_diagonal(hessian)) ? -1 : find_bad_token(hessian, in);
}

double hessian_mean_diagonal(const struct hessian *hessian)
{
    double sum = 0;
    for (int64_t i = 0; i < hessian->sums.columns; i++)
        sum += hessian->diagonal[i];
    return sum / (double)hessian->sums.columns;
}
