#include "engine/pipeline/peak.h"

#include <math.h>

#include "engine/pipeline/collective.h"

struct peak peak_open(struct pipeline *pipeline, struct arenas *arenas)
{
    struct device *device = pipeline->worker.device;
    struct peak peak = {ARENAS_HOST(arenas, float, 1), .capacity = pipeline->capacity};
    peak.rows = arenas_words(arenas, peak.capacity);
    if (worker_ready(&pipeline->worker)) {
        *peak.largest = 0;
        device->clear(device, peak.rows, peak.capacity * (int64_t)sizeof(float));
    }
    return peak;
}

void peak_watch(struct worker *worker, const struct peak *peak, struct matrix rows)
{
    DEVICE_RUN(worker->device, row_peaks, .peaks = peak->rows, .in = rows);
}

void peak_collect(struct worker *worker, const struct peak *peak)
{
    if (!worker_ready(worker))
        return;
    const float *rows = worker->host_staging;
    int64_t bytes = peak->capacity * (int64_t)sizeof *rows;
    worker->device->download(worker->device, worker->host_staging, peak->rows, bytes);
    worker->device->clear(worker->device, peak->rows, bytes);
    for (int64_t i = 0; i < peak->capacity; i++)
        *peak->largest = fmaxf(*peak->largest, rows[i]);
}

void peak_share(struct pipeline *pipeline, const struct peak *peak)
{
    if (!worker_ready(&pipeline->worker))
        return;
    peak_collect(&pipeline->worker, peak);
    double peaks[TEAM_MOST_WORKERS] = {0};
    peaks[pipeline->team->rank] = *peak->largest;
    collective_sum_numbers(pipeline, peaks, pipeline->team->size);
    for (int i = 0; i < pipeline->team->size; i++)
        *peak->largest = fmaxf(*peak->largest, (float)peaks[i]);
}
