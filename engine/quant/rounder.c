#include "engine/quant/rounder.h"

#include <assert.h>
#include <stddef.h>

/* A smaller difference of two f32 sums has too few digits left. */
static const double LEAST_DERIVED_SHARE = 1e-2;

struct rounder rounder_open(struct arenas *arenas, int64_t rows, int64_t columns,
                            const struct grid *grid)
{
    struct rounder rounder = {.worker = arenas->worker, .grid = *grid};
    int64_t groups = rows * grid_group_count(grid, columns);
    rounder.weights = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, rows, columns);
    rounder.codes = arenas_buffer(arenas, QUENCH_USE_WEIGHTS, rows * columns);
    rounder.scales = arenas_words(arenas, groups);
    rounder.zeros = arenas_words(arenas, groups);
    rounder.units = arenas_words(arenas, rows * grid_unit_count(grid, columns));
    rounder.row_sums = arenas_words(arenas, rows);
    rounder.host_row_sums = ARENAS_HOST(arenas, float, rows);
    raise_to(&arenas->worker->workload.rounded_width, columns);
    raise_to(&arenas->worker->workload.longest_group, grid_group_size(grid, columns));
    raise_to(&arenas->worker->workload.quantized_rows, rows);
    return rounder;
}

bool rounder_measures_output(const struct factoring *factoring)
{
    return factoring && hessian_mean_diagonal(factoring->stats.hessian) > 0;
}

static double sum_rows(const struct rounder *rounder, int64_t count)
{
    struct device *device = rounder->worker->device;
    device->download(device, rounder->host_row_sums, rounder->row_sums,
                     count * (int64_t)sizeof(float));
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += rounder->host_row_sums[i];
    return sum;
}

double rounder_squared_norm(const struct rounder *rounder, struct matrix tile,
                            const struct factoring *factoring)
{
    struct device *device = rounder->worker->device;
    if (rounder_measures_output(factoring))
        DEVICE_RUN(device, energy, .out = rounder->row_sums, .in = tile,
                   .hessian = factoring->stats.hessian->sums);
    else
        DEVICE_RUN(device, row_dot, .out = rounder->row_sums, .a = tile, .b = tile);
    return sum_rows(rounder, tile.rows);
}

bool rounder_derives_loss(const struct stage_stats *stats, enum search_level search_level)
{
    return search_level != SEARCH_POLISH && !stats->prior && !stats->cross_term.sums.rows;
}

/* The trace of E diag(added) E'. */
static double ridge_loss(const struct rounder *rounder, struct matrix errors,
                         const struct factoring *factoring)
{
    struct device *device = rounder->worker->device;
    struct matrix added = {factoring->added, ELEMENT_F32, 1, errors.columns, errors.columns};
    struct matrix squares = added;
    squares.data = factoring->stats.hessian->words;
    DEVICE_RUN(device, column_squares, .out = squares.data, .in = errors);
    DEVICE_RUN(device, row_dot, .out = rounder->row_sums, .a = squares, .b = added);
    return sum_rows(rounder, 1);
}

/* With A = data_scale H + diag(added), the sweep's own loss E A E' saves a product with H. */
double rounder_squared_error(const struct rounder *rounder, const struct quantize_op *done,
                             const struct factoring *factoring)
{
    if (done->losses.address) {
        double sweep_loss = sum_rows(rounder, done->weights.rows);
        double on_data = sweep_loss - ridge_loss(rounder, done->weights, factoring);
        if (on_data > LEAST_DERIVED_SHARE * sweep_loss)
            return on_data / factoring->data_scale;
    }
    return rounder_squared_norm(rounder, done->weights, factoring);
}

void rounder_prepare(const struct rounder *rounder, const struct factoring *factoring,
                     struct quantize_op *op)
{
    assert(!factoring || !factoring->usable ||
           factoring->group == grid_order_group(&rounder->grid, op->weights.columns));
    op->grid = rounder->grid;
    op->codes = rounder->codes;
    op->scales = rounder->scales;
    op->zeros = rounder->zeros;
    op->units = rounder->units;
    if (factoring && factoring->usable) {
        op->factored = factoring->stats.hessian->sums;
        op->order = factoring->order;
        if (rounder_derives_loss(&factoring->stats, op->search_level))
            op->losses = rounder->row_sums;
    }
}
