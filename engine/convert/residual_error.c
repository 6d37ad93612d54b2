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

static void clip_rows(struct worker *worker, struct matrix rows)
{
    struct device *device = worker->device;
    float squares[ROWS_AT_ONCE], *scratch = worker_row_squares(worker, rows);
    int64_t bytes = rows.rows * (int64_t)sizeof *squares;
    memcpy(squares, scratch, (size_t)bytes);
    qsort(scratch, (size_t)rows.rows, sizeof *scratch, compare_squares);
    float longest = CLIP_NORM * sqrtf(scratch[rows.rows / 2]);
    for (int64_t i = 0; i < rows.rows; i++)
        scratch[i] = fminf(longest / sqrtf(squares[i]), 1);
    device->upload(device, worker->staging, scratch, bytes);
    DEVICE_RUN(device, gather, .out = rows, .in = rows, .row_scales = worker->staging);
}

void residual_error_measure(struct worker *worker, struct matrix error, struct matrix wanted,
                            struct matrix found)
{
    DEVICE_RUN(worker->device, difference, .out = error, .a = wanted, .b = found);
    for (int64_t first = 0; first < error.rows && worker_ready(worker); first += ROWS_AT_ONCE)
        clip_rows(worker, matrix_rows(error, first, min64(ROWS_AT_ONCE, error.rows - first)));
}
