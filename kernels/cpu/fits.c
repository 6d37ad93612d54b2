#include "kernels/cpu/fits.h"

struct quantize_op VARIANT(strip_operation)(const struct quantize_op *op, int64_t index)
{
    struct quantize_op own = *op;
    int64_t width = op->weights.columns, row = index * STRIP, word = sizeof(float);
    int64_t parameter_bytes = row * grid_group_count(&op->grid, width) * word;
    own.weights = strip_rows(op->weights, index);
    if (op->cross_term.data.address)
        own.cross_term = strip_rows(op->cross_term, index);
    if (op->losses.address)
        own.losses = buffer_at(op->losses, row * word);
    own.codes = buffer_at(op->codes, row * width);
    own.scales = buffer_at(op->scales, parameter_bytes);
    own.zeros = buffer_at(op->zeros, parameter_bytes);
    own.units = buffer_at(op->units, row * grid_unit_count(&op->grid, width) * word);
    return own;
}

static void gather(float *line, const float *first, int64_t stride, int64_t rows)
{
    for (int lane = 0; lane < STRIP; lane++)
        line[lane] = first[lane < rows ? lane * stride : 0];
}

void VARIANT(context_load)(struct fit_context *context, const struct quantize_op *op, int64_t group)
{
    *context = (struct fit_context){.grid = &op->grid, .levels = grid_levels_of(&op->grid)};
    int64_t count = grid_unit_count(&op->grid, op->weights.columns);
    if (count == 0)
        return;
    const float *units = cpu_pointer(op->units);
    units += grid_unit_index(&op->grid, group * op->grid.group);
    gather(context->unit, units, count, op->weights.rows);
    gather(context->offset_unit, units + 1, count, op->weights.rows);
}

void VARIANT(fits_load)(struct fits *fits, const struct quantize_op *op, int64_t group)
{
    int64_t groups = grid_group_count(&op->grid, op->weights.columns);
    const float *scales = cpu_pointer(op->scales), *zeros = cpu_pointer(op->zeros);
    memset(fits, 0, sizeof *fits);
    gather(fits->scale, scales + group, groups, op->weights.rows);
    gather(grid_has_offset(&op->grid) ? fits->offset : fits->zero, zeros + group, groups,
           op->weights.rows);
}

void VARIANT(fits_store)(const struct fits *fits, const struct quantize_op *op, int64_t group)
{
    int64_t groups = grid_group_count(&op->grid, op->weights.columns);
    float *scales = cpu_pointer(op->scales), *zeros = cpu_pointer(op->zeros);
    const float *own_zeros = grid_has_offset(&op->grid) ? fits->offset : fits->zero;
    for (int lane = 0; lane < op->weights.rows; lane++) {
        scales[lane * groups + group] = fits->scale[lane];
        zeros[lane * groups + group] = own_zeros[lane];
    }
}

static void round_to_type(enum element type, float *line)
{
    if (type == ELEMENT_F16)
        FOR_LANES (lane)
            line[lane] = rounded_to(ELEMENT_F16, line[lane]);
    else if (type == ELEMENT_BF16)
        FOR_LANES (lane)
            line[lane] = rounded_to(ELEMENT_BF16, line[lane]);
}

static void round_scales(const struct fit_context *context, float *restrict scales, float bias)
{
    const struct grid *grid = context->grid;
    if (grid_has_multiples(grid)) {
        struct grid_levels multiples = grid_multiples_of(grid);
        FOR_LANES (lane)
            scales[lane] = stored_multiple(multiples, scales[lane], context->unit[lane], bias);
    } else if (grid->scaling == SCALING_BYTES) {
        FOR_LANES (lane)
            scales[lane] = stored_byte_scale(scales[lane], context->unit[lane]);
    } else if (grid->scaling == SCALING_E4M3) {
        FOR_LANES (lane)
            scales[lane] = stored_e4m3_scale(scales[lane], context->unit[lane]);
    } else if (grid->scaling == SCALING_POWER) {
        FOR_LANES (lane)
            scales[lane] = stored_power(scales[lane]);
    } else {
        float epsilon = grid_stores_zero_scales(grid) ? 0 : stored_scale(grid->scale_type, 0);
        round_to_type(grid->scale_type, scales);
        FOR_LANES (lane)
            scales[lane] = scales[lane] == 0 ? epsilon : scales[lane];
    }
}

/* `origins` holds the weights that level 0 should stand for. */
static void round_origins(struct fits *restrict fits, const struct fit_context *context,
                          const float *origins, float bias)
{
    const struct grid *grid = context->grid;
    if (grid->scaling == SCALING_MULTIPLE) {
        struct grid_levels multiples = grid_multiples_of(grid);
        FOR_LANES (lane)
            fits->offset[lane] =
                -stored_multiple(multiples, -origins[lane], context->offset_unit[lane], bias);
    } else if (grid_has_offset(grid)) {
        memcpy(fits->offset, origins, sizeof fits->offset);
        round_to_type(grid->scale_type, fits->offset);
    } else {
        FOR_LANES (lane) {
            fits->zero[lane] = -origins[lane] * scale_inverse(fits->scale[lane]);
            fits->offset[lane] = 0;
        }
        round_to_type(grid->scale_type, fits->zero);
    }
}

void VARIANT(fits_make_storable)(struct fits *fits, const struct fit_context *context,
                                 float scale_bias, float offset_bias)
{
    _Alignas(64) float origins[STRIP];
    FOR_LANES (lane)
        origins[lane] =
            fits->offset[lane] + (fits->centroid[lane] - fits->zero[lane]) * fits->scale[lane];
    round_scales(context, fits->scale, scale_bias);
    if (!grid_has_real_zero(context->grid))
        return;
    FOR_LANES (lane)
        origins[lane] -= fits->centroid[lane] * fits->scale[lane];
    round_origins(fits, context, origins, offset_bias);
}

static ALWAYS_INLINE void take(vector_bits mask, float *to, const float *from, int lane)
{
    LANES_AT(to, lane) = vector_select(mask, LANES_AT(from, lane), LANES_AT(to, lane));
}

void VARIANT(fits_keep_better)(struct fits *restrict best, const struct fits *restrict other)
{
    for (int lane = 0; lane < STRIP; lane += VECTOR_LANES) {
        vector_bits better = LANES_AT(other->loss, lane) < LANES_AT(best->loss, lane);
        take(better, best->scale, other->scale, lane);
        take(better, best->zero, other->zero, lane);
        take(better, best->offset, other->offset, lane);
        take(better, best->loss, other->loss, lane);
        take(better, best->curvature, other->curvature, lane);
        take(better, best->centroid, other->centroid, lane);
    }
}

void VARIANT(fits_invert)(const struct fits *fits, float *restrict inverses)
{
    FOR_LANES (lane)
        inverses[lane] = scale_inverse(fits->scale[lane]);
}

void VARIANT(decode_line)(const struct fit_context *context, const struct fits *fits,
                          const float *restrict levels, float *restrict values)
{
    if (context->grid->scaling == SCALING_BYTES)
        FOR_LANES (lane)
            values[lane] = grid_byte_weight(levels[lane] - fits->zero[lane], fits->scale[lane],
                                            context->unit[lane]);
    else
        FOR_LANES (lane)
            values[lane] =
                (levels[lane] - fits->zero[lane]) * fits->scale[lane] + fits->offset[lane];
}

static ALWAYS_INLINE void snap_line(enum grid_kind kind, struct grid_levels range,
                                    const struct fits *fits, const float *inverses,
                                    const float *targets, float *restrict levels)
{
    FOR_LANES (lane) {
        float steps = (targets[lane] - fits->offset[lane]) * inverses[lane] + fits->zero[lane];
        levels[lane] = grid_snap(kind, steps, range.low, range.high);
    }
}

void VARIANT(round_line)(const struct fit_context *context, const struct fits *fits,
                         const float *inverses, const float *targets, float *restrict levels,
                         float *restrict values)
{
    WITH_KIND(context->grid->kind, snap_line, context->levels, fits, inverses, targets, levels);
    VARIANT(decode_line)(context, fits, levels, values);
}
