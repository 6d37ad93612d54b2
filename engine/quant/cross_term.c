#include "engine/quant/cross_term.h"

struct cross_term cross_term_open(struct arenas *arenas, int64_t rows, int64_t width)
{
    struct worker *worker = arenas->worker;
    struct cross_term cross_term = {.of_output = rows > 0};
    rows = cross_term.of_output ? rows : width;
    cross_term.sums = arenas_matrix(arenas, QUENCH_USE_HESSIANS, ELEMENT_F32, rows, width);
    raise_to(&worker->workload.crossed_width, rows + width);
    raise_to(&worker->workload.product_width, width);
    if (worker_ready(worker))
        worker->device->clear(worker->device, cross_term.sums.data,
                              rows * width * (int64_t)sizeof(float));
    return cross_term;
}

void cross_term_of_rows(const struct cross_term *cross_term, struct device *device,
                        struct matrix weights, int64_t first_row, float scale, struct matrix out)
{
    if (cross_term->of_output)
        DEVICE_RUN(device, convert, .out = out, .scale = scale,
                   .in = matrix_rows(cross_term->sums, first_row, weights.rows));
    else
        DEVICE_RUN(device, matmul, .out = out, .in = weights, .weights = cross_term->sums,
                   .scale = scale);
}
