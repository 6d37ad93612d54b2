#include "kernels/row_gain.h"

#include "kernels/cpu/sweep.h"

static void gain_row(const struct quantize_op *op, int64_t row, float gain)
{
    const struct grid *grid = &op->grid;
    int64_t groups = grid_group_count(grid, op->weights.columns);
    int64_t unit_count = grid_unit_count(grid, op->weights.columns);
    float *scales = (float *)cpu_pointer(op->scales) + row * groups;
    float *zeros = (float *)cpu_pointer(op->zeros) + row * groups;
    float *units = unit_count ? (float *)cpu_pointer(op->units) + row * unit_count : scales;
    for (int64_t i = 0; i < groups; i++) {
        struct grid_parameters group =
            gained_parameters(grid, (struct grid_parameters){scales[i], zeros[i]},
                              units + grid_unit_index(grid, i * grid->group), gain);
        scales[i] = group.scale;
        zeros[i] = group.zero;
    }
    for (int64_t i = 0; i < unit_count; i++)
        units[i] = gained(grid, units[i], gain);
}

void VARIANT(gain_strip)(const struct strip_state *state)
{
    const struct quantize_op *op = state->op;
    _Alignas(64) float product[STRIP_STEP * STRIP];
    _Alignas(64) float qq[STRIP] = {0}, qy[STRIP] = {0}, yy[STRIP] = {0};
    for (int64_t first = 0; first < op->weights.columns; first += STRIP_STEP) {
        struct lines step = {first, min64(first + STRIP_STEP, op->weights.columns)};
        VARIANT(multiply_step)(op->factored, product, step, state->errors);
        const float *residuals = state->residuals + first * STRIP;
        for (int64_t at = 0; at < (step.end - first) * STRIP; at += STRIP)
            FOR_LANES (lane) {
                qq[lane] += product[at + lane] * product[at + lane];
                qy[lane] += product[at + lane] * residuals[at + lane];
                yy[lane] += residuals[at + lane] * residuals[at + lane];
            }
    }
    for (int row = 0; row < op->weights.rows; row++)
        gain_row(op, row, row_gain((struct row_products){qq[row], qy[row], yy[row]}));
}
