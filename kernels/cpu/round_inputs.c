/* The rounding of a linear's inputs, and the peaks from which their static scales come. */
#include "kernels/cpu/forward.h"
#include "kernels/cpu/rows.h"

static float row_factor(struct buffer row_scales, int64_t row)
{
    return row_scales.address ? input_row_factor(((const float *)cpu_pointer(row_scales))[row]) : 1;
}

static struct grid_range widened(struct grid_range range, const float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        range = grid_range_include(range, values[i]);
    return range;
}

static struct grid_range range_of(struct matrix in, int64_t row, int64_t first, int64_t end)
{
    _Alignas(64) float values[RUN];
    struct grid_range range = {0};
    for (; first < end; first += RUN) {
        int64_t count = min64(RUN, end - first);
        VARIANT(floats_load)(values, matrix_at(in, row, first), in.type, count);
        range = widened(range, values, count);
    }
    return range;
}

/* Each call has a constant kind of level, so that its loop vectorises. */
static inline void snap_as(enum input_kind kind, struct grid_parameters parameters, float *values,
                           int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = input_nearest(kind, parameters, values[i]);
}

static void snap(enum input_kind kind, struct grid_parameters parameters, float *values,
                 int64_t count)
{
    if (kind >= INPUTS_MXFP4)
        snap_as(INPUTS_MXFP4, parameters, values, count);
    else if (kind >= INPUTS_E4M3)
        snap_as(INPUTS_E4M3, parameters, values, count);
    else
        snap_as(INPUTS_INT8, parameters, values, count);
}

/* One group, or with `short_groups` as many as fill a run. */
static void round_span(const struct round_inputs_op *op, int64_t row, int64_t first, int64_t end,
                       int64_t short_groups)
{
    _Alignas(64) float values[RUN];
    float factor = row_factor(op->row_scales, row);
    struct grid_range range = {0};
    if (!short_groups && op->grid.fixed.scale == 0)
        range = range_of(op->in, row, first, end);
    for (; first < end; first += RUN) {
        int64_t count = min64(RUN, end - first), step = short_groups ? short_groups : count;
        VARIANT(floats_load)(values, matrix_at(op->in, row, first), op->in.type, count);
        for (int64_t at = 0; at < count; at += step) {
            int64_t size = min64(step, count - at);
            if (short_groups)
                range = widened((struct grid_range){0}, values + at, size);
            snap(op->grid.kind, input_parameters(op->grid, range, factor), values + at, size);
        }
        VARIANT(floats_store)(matrix_at(op->out, row, first), op->out.type, values, count);
    }
}

static void round_row(const void *context, int64_t row)
{
    const struct round_inputs_op *op = context;
    int64_t columns = op->in.columns, group = op->grid.group ? op->grid.group : columns;
    int64_t span = group <= RUN ? RUN / group * group : group;
    for (int64_t first = 0; first < columns; first += span)
        round_span(op, row, first, min64(first + span, columns), group <= RUN ? group : 0);
}

void VARIANT(cpu_round_inputs)(struct device *device, const struct round_inputs_op *op)
{
    VARIANT(for_each_row)(device, op->out, round_row, op);
}

static void raise_peak(const void *context, int64_t row)
{
    const struct row_peaks_op *op = context;
    float *peak = (float *)cpu_pointer(op->peaks) + row;
    *peak = input_peak(*peak, range_of(op->in, row, 0, op->in.columns),
                       row_factor(op->row_scales, row));
}

void VARIANT(cpu_row_peaks)(struct device *device, const struct row_peaks_op *op)
{
    VARIANT(for_each_row)(device, op->in, raise_peak, op);
}
