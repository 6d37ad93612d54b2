#include "tests/unit/grid_reference.h"

#include <math.h>

#include "engine/base/floats.h"

int reference_code_count(const struct grid *grid)
{
    return (1 << grid->bits) - (grid->kind == GRID_BALANCED);
}

float reference_small_float(int code, int exponent_bits, int fraction_bits)
{
    int exponent = code >> fraction_bits & ((1 << exponent_bits) - 1);
    int fraction = code & ((1 << fraction_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
    float size =
        exponent ? ldexpf((float)(fraction + (1 << fraction_bits)), exponent - 1) : (float)fraction;
    size = ldexpf(size, 1 - bias - fraction_bits);
    return code >> (exponent_bits + fraction_bits) ? -size : size;
}

static bool type_holds(enum element type, float value)
{
    if (type == ELEMENT_BF16)
        return isfinite(value) && bf16_to_float(float_to_bf16(value)) == value;
    return isfinite(value) && (type == ELEMENT_F32 || f16_to_float(float_to_f16(value)) == value);
}

static bool is_multiple(float value, float unit, int low, int high)
{
    float multiple = unit == 0 ? 0 : rintf(value / unit);
    return type_holds(ELEMENT_F16, unit) && multiple * unit == value && multiple >= (float)low &&
           multiple <= (float)high;
}

static float byte_ratio(struct stored_group group)
{
    return rintf(group.scale / group.units[0] * 16) / 16;
}

static bool scale_is_storable(const struct grid *grid, struct stored_group group)
{
    int count = 1 << grid->multiple_bits, low = grid->symmetric ? -count / 2 : 0;
    if (grid->odd_multiples) {
        float unit = group.units[0], multiple = unit == 0 ? 1 : rintf(group.scale / unit);
        return type_holds(grid->scale_type, unit) && multiple * unit == group.scale &&
               fabsf(multiple) < (float)count && fmodf(multiple, 2) != 0;
    }
    if (grid_has_multiples(grid))
        return is_multiple(group.scale, group.units[0], low, low + count - 1);
    if ((group.scale == 0 && grid->default_fit != DEFAULT_FIT_SEARCH &&
         (grid->symmetric || grid->zero != ZERO_OFFSET)) ||
        (group.scale < 0 && !grid->signed_scales))
        return false;
    if (grid->scaling == SCALING_BYTES)
        return group.units[0] > 0 && byte_ratio(group) * group.units[0] == group.scale &&
               8 * byte_ratio(group) <= 127;
    if (grid->scaling != SCALING_E4M3)
        return type_holds(grid->scale_type, group.scale);
    for (int code = 1; code < 127; code++)
        if (reference_small_float(code, 4, 3) / group.units[0] == group.scale)
            return true;
    return false;
}

static bool zero_is_storable(const struct grid *grid, struct stored_group group)
{
    int middle = 1 << (grid->bits - 1);
    if (grid->kind == GRID_BALANCED)
        return group.zero == (float)(middle - 1);
    if (grid->kind == GRID_IQK)
        return group.zero == 0 || group.zero == (grid->bits == 2 ? -5.0F : -4.0F);
    if (grid->symmetric)
        return group.zero == (float)(grid->kind == GRID_INTEGER ? middle : 0);
    if (grid->zero == ZERO_WHOLE)
        return is_multiple(group.zero, 1, 0, 2 * middle - 1);
    if (grid->scaling == SCALING_MULTIPLE)
        return is_multiple(-group.zero, group.units[1], 0, (1 << grid->multiple_bits) - 1);
    return type_holds(grid->scale_type, group.zero);
}

bool reference_is_storable(const struct grid *grid, struct stored_group group)
{
    return scale_is_storable(grid, group) && zero_is_storable(grid, group);
}

float reference_weight(const struct grid *grid, struct stored_group group, int code)
{
    static const int8_t table[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
    static const int8_t two[] = {-31, -13, 1, 17}, three[] = {-63, -40, -23, -10, 1, 13, 28, 47};
    const int8_t *levels = grid->bits == 2 ? two : grid->bits == 3 ? three : table;
    if (grid->kind == GRID_IQK)
        return group.scale * ((float)levels[code] - group.zero);
    if (grid->kind == GRID_TABLE)
        return group.scale * (float)table[code];
    if (grid->kind == GRID_E4M3)
        return code % 128 == 127 ? NAN : group.scale * reference_small_float(code, 4, 3);
    if (grid->kind == GRID_E2M1)
        return group.scale * reference_small_float(code, 2, 1);
    if (grid->scaling == SCALING_BYTES)
        return rintf((float)(code - 8) * byte_ratio(group)) * group.units[0];
    if (!grid->symmetric && grid->zero == ZERO_OFFSET)
        return group.scale * (float)code + group.zero;
    return ((float)code - group.zero) * group.scale;
}
