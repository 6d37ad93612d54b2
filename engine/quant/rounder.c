#include "engine/quant/rounder.h"

#include <assert.h>
#include <stddef.h>

#include "kernels/row_gain.h"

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
    rounder.weight_sums = ARENAS_HOST(arenas, float, rows);
    rounder.error_sums = ARENAS_HOST(arenas, float, rows);
    rounder.ridge_sum = ARENAS_HOST(arenas, float, 1);
    raise_to(&arenas->worker->workload.rounded_width, columns);
    raise_to(&arenas->worker->workload.longest_group, grid_group_size(grid, columns));
    raise_to(&arenas->worker->workload.quantized_rows, rows);
    return rounder;
}

bool rounder_measures_output(const struct factoring *factoring)
{
    return factoring && hessian_mean_diagonal(factoring->stats.hessian) > 0;
}

static void fetch_sums(const struct rounder *rounder, float *sums, int64_t count)
{
    worker_fetch(rounder->worker, sums, rounder->row_sums, count * (int64_t)sizeof *sums);
}

static void measure(const struct rounder *rounder, struct matrix tile,
                    const struct factoring *factoring, bool swept, float *sums)
{
    struct device *device = rounder->worker->device;
    if (rounder_measures_output(factoring))
        DEVICE_RUN(device, energy, .out = rounder->row_sums, .in = tile,
                   .hessian = factoring->stats.hessian->sums, .spread = swept);
    else
        DEVICE_RUN(device, row_dot, .out = rounder->row_sums, .a = tile, .b = tile);
    fetch_sums(rounder, sums, tile.rows);
}

void rounder_measure_weights(const struct rounder *rounder, struct matrix tile,
                             const struct factoring *factoring)
{
    measure(rounder, tile, factoring, false, rounder->weight_sums);
}

bool rounder_derives_loss(const struct stage_stats *stats, const struct quantize_op *op)
{
    return op->search_level != SEARCH_POLISH && !op_has_gain(op) && !stats->prior &&
           !stats->cross_term.sums.rows;
}

/* The trace of E diag(added) E'. */
static void measure_ridge_loss(const struct rounder *rounder, struct matrix errors,
                               const struct factoring *factoring)
{
    struct device *device = rounder->worker->device;
    struct matrix added = {factoring->added, ELEMENT_F32, 1, errors.columns, errors.columns};
    struct matrix squares = added;
    squares.data = factoring->stats.hessian->words;
    DEVICE_RUN(device, column_squares, .out = squares.data, .in = errors);
    DEVICE_RUN(device, row_dot, .out = rounder->row_sums, .a = squares, .b = added);
    fetch_sums(rounder, rounder->ridge_sum, 1);
}

/* With A = data_scale H + diag(added), the sweep's own loss E A E' saves a product with H. */
void rounder_measure_errors(const struct rounder *rounder, const struct quantize_op *done,
                            const struct factoring *factoring)
{
    if (!done->losses.address) {
        measure(rounder, done->weights, factoring, done->factored.data.address,
                rounder->error_sums);
        return;
    }
    fetch_sums(rounder, rounder->error_sums, done->weights.rows);
    measure_ridge_loss(rounder, done->weights, factoring);
}

static double sum_of(const float *values, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i];
    return sum;
}

static double squared_error(const struct rounder *rounder, const struct quantize_op *done,
                            const struct factoring *factoring)
{
    if (done->losses.address) {
        double sweep_loss = sum_of(rounder->error_sums, done->weights.rows);
        double on_data = sweep_loss - *rounder->ridge_sum;
        if (on_data > LEAST_DERIVED_SHARE * sweep_loss)
            return on_data / factoring->data_scale;
        measure(rounder, done->weights, factoring, true, rounder->error_sums);
        worker_finish(rounder->worker);
    }
    return sum_of(rounder->error_sums, done->weights.rows);
}

void rounder_add_loss(const struct rounder *rounder, const struct quantize_op *done,
                      const struct factoring *factoring, struct loss *loss)
{
    if (!worker_ready(rounder->worker))
        return;
    loss->squared_weight += sum_of(rounder->weight_sums, done->weights.rows);
    loss->squared_error += squared_error(rounder, done, factoring);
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
        op->of_expert = factoring->of_expert;
        if (rounder_derives_loss(&factoring->stats, op))
            op->losses = rounder->row_sums;
    }
}
