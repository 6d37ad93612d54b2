#include "engine/pipeline/peak.h"

#include <math.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/pipeline/collective.h"

enum { ROWS_AT_ONCE = 2048 };

static void search_row(struct worker *worker, struct matrix row, float *peak)
{
    const uint16_t *halves = worker->host_staging;
    const float *floats = worker->host_staging;
    worker->device->download(worker->device, worker->host_staging, row.data,
                             row.columns * element_bytes(row.type));
    for (int64_t i = 0; i < row.columns; i++) {
        float size = fabsf(row.type == ELEMENT_F32 ? floats[i] : bf16_to_float(halves[i]));
        if (size > *peak)
            *peak = size;
    }
}

/* No value exceeds its row's norm, so nearly all rows can stay on the device. */
static void watch_some(struct worker *worker, struct matrix rows, float *peak)
{
    float squares[ROWS_AT_ONCE];
    memcpy(squares, worker_row_squares(worker, rows), (size_t)rows.rows * sizeof *squares);
    int64_t longest = 0;
    for (int64_t i = 1; i < rows.rows; i++)
        longest = squares[i] > squares[longest] ? i : longest;
    search_row(worker, matrix_rows(rows, longest, 1), peak);
    for (int64_t i = 0; i < rows.rows; i++)
        if (sqrtf(squares[i]) >= F16_LARGEST / 2 && sqrtf(squares[i]) > *peak)
            search_row(worker, matrix_rows(rows, i, 1), peak);
}

void peak_watch(struct worker *worker, struct matrix rows, float *peak)
{
    for (int64_t first = 0; first < rows.rows && worker_ready(worker); first += ROWS_AT_ONCE)
        watch_some(worker, matrix_rows(rows, first, min64(ROWS_AT_ONCE, rows.rows - first)), peak);
}

void peak_share(struct pipeline *pipeline, float *peak)
{
    if (!worker_ready(&pipeline->worker))
        return;
    double peaks[TEAM_MOST_WORKERS] = {0};
    peaks[pipeline->team->rank] = *peak;
    collective_sum_numbers(pipeline, peaks, pipeline->team->size);
    for (int i = 0; i < pipeline->team->size; i++)
        *peak = fmaxf(*peak, (float)peaks[i]);
}
