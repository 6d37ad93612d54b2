#include "engine/convert/residual_error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"

enum { ROWS_AT_ONCE = 2048 };
/*
 * In medians of the rows' norms. An attention sink's state is hundreds of times larger than the
 * rest, and so is its error, which the next norm makes harmless. To cancel it, least squares would
 * spoil a matrix for all other tokens.
 */
static const float CLIP_NORM = 2;

/* NaN comes last. */
static int compare_squares(const void *left, const void *right)
{
    float a = fminf(*(const float *)left, INFINITY), b = fminf(*(const float *)right, INFINITY);
    return (a > b) - (a < b);
}

/* Turns the rows' squared norms into the scales that clip them. */
static void find_scales(float *values, int64_t count)
{
    float sorted[ROWS_AT_ONCE];
    memcpy(sorted, values, (size_t)count * sizeof *sorted);
    qsort(sorted, (size_t)count, sizeof *sorted, compare_squares);
    float longest = CLIP_NORM * sqrtf(sorted[count / 2]);
    for (int64_t i = 0; i < count; i++)
        values[i] = fminf(longest / sqrtf(values[i]), 1);
}

void residual_error_measure(struct worker *worker, struct matrix error, struct matrix wanted,
                            struct matrix found)
{
    struct device *device = worker->device;
    DEVICE_RUN(device, difference, .out = error, .a = wanted, .b = found);
    float *values = worker_row_squares(worker, error);
    for (int64_t first = 0; first < error.rows; first += ROWS_AT_ONCE)
        find_scales(values + first, min64(ROWS_AT_ONCE, error.rows - first));
    device->upload(device, worker->staging, values, error.rows * (int64_t)sizeof *values);
    DEVICE_RUN(device, gather, .out = error, .in = error, .row_scales = worker->staging);
}
