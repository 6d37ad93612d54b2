#include "kernels/cpu/forward.h"
#include "kernels/cpu/rows.h"

static struct grid_parameters fit_parameters(const struct round_inputs_op *op, int64_t row,
                                             int64_t first, int64_t end)
{
    _Alignas(64) float values[RUN];
    struct grid_range range = {0};
    for (; first < end; first += RUN) {
        int64_t count = min64(RUN, end - first);
        VARIANT(floats_load)(values, matrix_at(op->in, row, first), op->in.type, count);
        for (int64_t i = 0; i < count; i++)
            range = grid_range_include(range, values[i]);
    }
    return input_fit(op->grid.kind, range.below >> 31 ? float_from_bits(range.below) : 0,
                     float_from_bits((uint32_t)range.above));
}

static void round_group(const struct round_inputs_op *op, int64_t row, int64_t first, int64_t end)
{
    _Alignas(64) float values[RUN];
    enum input_kind kind = op->grid.kind;
    struct grid_parameters parameters =
        op->grid.fixed.scale != 0 ? op->grid.fixed : fit_parameters(op, row, first, end);
    for (; first < end; first += RUN) {
        int64_t count = min64(RUN, end - first);
        VARIANT(floats_load)(values, matrix_at(op->in, row, first), op->in.type, count);
        for (int64_t i = 0; i < count; i++)
            values[i] = input_nearest(kind, parameters, values[i]);
        VARIANT(floats_store)(matrix_at(op->out, row, first), op->out.type, values, count);
    }
}

static void round_row(const void *context, int64_t row)
{
    const struct round_inputs_op *op = context;
    int64_t columns = op->in.columns, group = op->grid.group ? op->grid.group : columns;
    for (int64_t first = 0; first < columns; first += group)
        round_group(op, row, first, min64(first + group, columns));
}

void VARIANT(cpu_round_inputs)(struct device *device, const struct round_inputs_op *op)
{
    VARIANT(for_each_row)(device, op->out, round_row, op);
}
