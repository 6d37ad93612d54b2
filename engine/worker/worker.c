#include "engine/worker/worker.h"

#include <assert.h>

#include "engine/base/numbers.h"

/* After a failure too, so that no fetch is left to arrive later. */
void worker_finish(struct worker *worker)
{
    if (worker_ready(worker))
        worker->status = worker->device->finish(worker->device, worker->error);
    else if (worker->device)
        (void)worker->device->finish(worker->device, &(struct quench_error){0});
}

void worker_poll(struct worker *worker)
{
    struct device *device = worker->device;
    if (worker_ready(worker))
        worker->status = (device->poll ? device->poll : device->finish)(device, worker->error);
}

void worker_fetch(struct worker *worker, void *host, struct buffer from, int64_t bytes)
{
    struct device *device = worker->device;
    if (worker_ready(worker) && bytes)
        (device->fetch ? device->fetch : device->download)(device, host, from, bytes);
}

void worker_upload_staged(struct worker *worker, enum element type, float scale, struct matrix to)
{
    if (!worker_ready(worker))
        return;
    struct device *device = worker->device;
    int64_t bytes = to.rows * to.columns * element_bytes(type);
    assert(bytes <= worker->staging_bytes);
    if (type == to.type && scale == 1 && to.stride == to.columns) {
        device->upload(device, to.data, worker->host_staging, bytes);
        return;
    }
    struct matrix staged = {worker->staging, type, to.rows, to.columns, to.columns};
    device->upload(device, staged.data, worker->host_staging, bytes);
    DEVICE_RUN(device, convert, .out = to, .in = staged, .scale = scale);
}

float *worker_row_squares(struct worker *worker, struct matrix rows)
{
    assert(rows.rows * (int64_t)sizeof(float) <= worker->staging_bytes);
    struct device *device = worker->device;
    DEVICE_RUN(device, row_dot, .out = worker->staging, .a = rows, .b = rows);
    device->download(device, worker->host_staging, worker->staging,
                     rows.rows * (int64_t)sizeof(float));
    return worker->host_staging;
}

bool worker_load_rows(struct worker *worker, const struct weight_source *source, int module,
                      int64_t first_row, struct matrix to)
{
    int64_t step = worker->staging_bytes / (to.columns * (int64_t)sizeof(float));
    bool as_read = true;
    assert(step > 0);
    for (int64_t row = 0; row < to.rows && worker_ready(worker); row += step) {
        struct matrix part = matrix_rows(to, row, min64(step, to.rows - row));
        enum element type = ELEMENT_F32;
        worker->status = weights_read_rows(source, module, first_row + row, part.rows,
                                           worker->host_staging, &type, worker->error);
        worker_upload_staged(worker, type, 1, part);
        as_read &= type == to.type;
    }
    return as_read;
}
