#include "engine/formats/repack.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/formats/gguf/names.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/adapter.h"
#include "engine/model/modules.h"
#include "kernels/grid_codes.h"

/* ---- Which grids hold which ---- */

/* The integers that a grid's scales multiply. */
struct levels {
    int low, high;
};

static bool is_integer(const struct grid *grid)
{
    return grid->kind == GRID_INTEGER || grid->kind == GRID_BALANCED;
}

static bool has_offsets(const struct grid *grid)
{
    return !grid->symmetric && grid->zero == ZERO_OFFSET;
}

/* FP4's are counted in halves. */
static struct levels levels_of(const struct grid *grid)
{
    int middle = 1 << (grid->bits - 1);
    if (grid->kind == GRID_E2M1 || grid->kind == GRID_TABLE)
        return grid->kind == GRID_E2M1 ? (struct levels){-12, 12} : (struct levels){-127, 113};
    if (!grid->symmetric)
        return (struct levels){1 - 2 * middle, 2 * middle - 1};
    return (struct levels){(grid->kind == GRID_BALANCED) - middle, middle - 1};
}

static bool codes_fit(const struct grid *from, const struct grid *to)
{
    if (!is_integer(to) ||
        !(is_integer(from) || from->kind == GRID_E2M1 || from->kind == GRID_TABLE))
        return from->kind == to->kind;
    if (!from->symmetric && !to->symmetric)
        return from->bits <= to->bits && (has_offsets(to) || !has_offsets(from));
    struct levels own = levels_of(from), room = levels_of(to);
    if (!to->symmetric)
        return own.high - own.low < 1 << to->bits;
    bool flips = from->signed_scales && !to->signed_scales;
    return !has_offsets(from) && own.low >= room.low && own.high <= room.high &&
           (!flips || -own.low <= room.high);
}

static bool holds_codes(const struct source_scheme *from, const struct grid *to, int64_t columns)
{
    const struct grid *grid = &from->grid;
    int64_t group = grid_group_size(grid, columns);
    if (!from->has_codes || grid_has_free_zero(to) || !codes_fit(grid, to) ||
        (group < columns && group % grid_group_size(to, columns) != 0))
        return false;
    switch (to->scaling) {
    case SCALING_FLOAT:
        return true;
    case SCALING_BLOCK:
        return from->scale_rows % SCALE_ROWS == 0;
    case SCALING_MULTIPLE:
        return grid->scaling == to->scaling && grid->kind == to->kind && grid->group == to->group &&
               grid->symmetric == to->symmetric && grid->multiple_bits <= to->multiple_bits;
    case SCALING_E4M3:
    case SCALING_POWER:
        return grid->scaling == to->scaling || grid->scaling == SCALING_POWER;
    default:
        return false;
    }
}

/* F16 has BF16's digits, and the range for any scale of a real model. */
static bool holds_scales(const struct source_scheme *from, const struct grid *to)
{
    const struct grid *grid = &from->grid;
    if (to->scaling != SCALING_FLOAT && to->scaling != SCALING_BLOCK)
        return true;
    bool product = grid->scaling == SCALING_MULTIPLE || grid->scaling == SCALING_E4M3;
    enum element type = product                          ? ELEMENT_F32
                        : grid->scaling == SCALING_POWER ? ELEMENT_BF16
                                                         : grid->scale_type;
    bool offsets_exact =
        !has_offsets(to) || has_offsets(grid) || (grid->kind == GRID_INTEGER && grid->symmetric);
    return offsets_exact &&
           (to->scale_type == ELEMENT_F32 || type == ELEMENT_BF16 || type == to->scale_type);
}

static enum repack_fate fate_alone(const struct container *container,
                                   const struct quench_model *model, int module,
                                   const struct scheme *scheme)
{
    const struct module *matrix = &model->modules[module];
    if (!matrix->source || !scheme || scheme->floats || container->write_squares)
        return REPACK_NOT_APPLICABLE;
    bool reordered = !gguf_of_source(model) != !container->column_order &&
                     gguf_column_order(model, module).groups;
    if (reordered || adapter_touches(model->adapter, matrix->tensor) ||
        (model->adapter && model->adapter->update_of[module] != NONE) ||
        !holds_codes(matrix->source, &scheme->grid, matrix->about.columns))
        return REPACK_ROUNDED_AGAIN;
    return holds_scales(matrix->source, &scheme->grid) && !container->decoded
               ? REPACK_LOSSLESS
               : REPACK_SCALES_ROUNDED;
}

/* A module that is rounded again gets a new tensor scale, and so must all that share it. */
enum repack_fate repack_fate(const struct container *container, const struct quench_model *model,
                             int module, const struct scheme *scheme)
{
    enum repack_fate fate = fate_alone(container, model, module, scheme);
    if (fate >= REPACK_ROUNDED_AGAIN || !container->joins_tensor_scales ||
        scheme->grid.scaling != SCALING_E4M3)
        return fate;
    for (int other = NONE; (other = modules_next_joined(model, module, other)) != NONE;)
        if (fate_alone(container, model, other, scheme) >= REPACK_ROUNDED_AGAIN ||
            model->modules[other].source->grid.scaling !=
                model->modules[module].source->grid.scaling)
            return REPACK_ROUNDED_AGAIN;
    return fate;
}

/* ---- Telling the user ---- */

/* The first few different names. */
struct name_list {
    const char *names[3];
    char text[3 * sizeof(struct scheme){0}.name];
};

static void name_list_add(struct name_list *list, const char *name)
{
    int i = 0;
    while (i < COUNT_OF(list->names) && list->names[i] && strcmp(list->names[i], name) != 0)
        i++;
    if (i == COUNT_OF(list->names) || list->names[i])
        return;
    list->names[i] = name;
    size_t length = strlen(list->text);
    snprintf(list->text + length, sizeof list->text - length, "%s%s", i ? ", " : "",
             i + 1 < COUNT_OF(list->names) ? name : "...");
}

/* The smallest of the format's usual schemes that keeps the module's codes, in its own groups. */
static bool find_keeper(const struct container *container, const struct quench_model *model,
                        int module, struct scheme *scheme)
{
    const struct grid *own = &model->modules[module].source->grid;
    struct quench_error ignored;
    for (const char *const *name = container->usual_schemes; *name; name++) {
        if (container->parse_scheme(model, *name, scheme, &ignored) != QUENCH_OK || scheme->mix ||
            scheme->ik_only)
            continue;
        if (!container->choose_mix && grid_is_affine(&scheme->grid)) {
            scheme->grid.group = own->group;
            scheme->grid.symmetric = own->symmetric;
        }
        if (scheme->grid.group != GROUP_AUTOMATIC &&
            (container->choose_mix || container->name_scheme(scheme, &ignored) == QUENCH_OK) &&
            container->accepts(model, module, scheme, &ignored) == QUENCH_OK &&
            repack_fate(container, model, module, scheme) < REPACK_ROUNDED_AGAIN)
            return true;
    }
    return false;
}

void repack_review(const struct container *container, const struct qconfig *qconfig, bool advise,
                   struct notes *notes)
{
    static const char *const verdicts[] = {"repacked without loss as",
                                           "repacked, with the same codes but rounded scales, as",
                                           "rounded again, on top of the source's error, to"};
    struct {
        int count, coarsest;
        struct name_list from, to;
    } fates[REPACK_NOT_APPLICABLE] = {0};
    const struct module *modules = qconfig->model->modules;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct scheme *scheme = qconfig_scheme(qconfig, i);
        enum repack_fate fate = repack_fate(container, qconfig->model, i, scheme);
        if (fate == REPACK_NOT_APPLICABLE)
            continue;
        fate = qconfig_rotation(qconfig, i).block ? REPACK_ROUNDED_AGAIN : fate;
        if (!fates[fate].count++ ||
            modules[i].source->grid.bits < modules[fates[fate].coarsest].source->grid.bits)
            fates[fate].coarsest = i;
        name_list_add(&fates[fate].from, modules[i].source->name);
        name_list_add(&fates[fate].to, scheme->name);
    }
    for (int fate = 0; fate < COUNT_OF(fates); fate++) {
        int count = fates[fate].count, module = fates[fate].coarsest;
        if (!count)
            continue;
        struct scheme keeper;
        char advice[2 * sizeof keeper.name + 32] = "";
        bool harms = fate == REPACK_ROUNDED_AGAIN && modules[module].source->grid.bits < 8;
        if (advise && harms && !qconfig->rotation_block &&
            find_keeper(container, qconfig->model, module, &keeper))
            snprintf(advice, sizeof advice, "; %s would keep the codes of %s", keeper.name,
                     modules[module].source->name);
        notes_add(notes, harms ? QUENCH_WARNING : QUENCH_NOTE,
                  "%d module%s, quantized in the source (%s), %s %s %s%s", count,
                  count == 1 ? "" : "s", fates[fate].from.text, count == 1 ? "is" : "are",
                  verdicts[fate], fates[fate].to.text, advice);
    }
}

/* ---- Moving codes ---- */

static float narrowed(enum element type, float value)
{
    return type == ELEMENT_F32    ? value
           : type == ELEMENT_BF16 ? bf16_to_float(float_to_bf16(value))
                                  : f16_to_float(float_to_f16(value));
}

/* codes = sign * (level - zero) + new_zero. False if one had to be clipped. */
static bool move_codes(const struct grid *from, const uint8_t *codes, int zero, int sign,
                       int new_zero, int most, uint8_t *moved, int64_t count)
{
    static const int8_t halves[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    bool fit = true;
    for (int64_t k = 0; k < count; k++) {
        int level = from->kind == GRID_E2M1    ? halves[codes[k] & 15]
                    : from->kind == GRID_TABLE ? (int)table_level(codes[k])
                                               : codes[k];
        int code = sign * (level - zero) + new_zero;
        moved[k] = (uint8_t)min64(max64(code, 0), most);
        fit &= moved[k] == code;
    }
    return fit;
}

/* One group of an integer grid. The parameters come as the source's, and leave unrounded. */
static enum repack_loss move_group(const struct grid *from, const uint8_t *codes,
                                   const struct grid *to, uint8_t *moved, int64_t count,
                                   struct grid_parameters *parameters)
{
    int zero = has_offsets(from) ? 0 : (int)parameters->zero;
    if (from->symmetric && is_integer(from) && zero != -levels_of(from).low)
        return LOSS_INVALID;
    int new_zero = to->symmetric     ? -levels_of(to).low
                   : from->symmetric ? -levels_of(from).low
                                     : zero;
    int sign = parameters->scale < 0 && to->symmetric && !to->signed_scales ? -1 : 1;
    int most = to->symmetric ? new_zero + levels_of(to).high : (1 << to->bits) - 1;
    parameters->scale *= (float)sign / (from->kind == GRID_E2M1 ? 2.0F : 1.0F);
    if (!has_offsets(from))
        parameters->zero = has_offsets(to) ? (float)-new_zero * parameters->scale : (float)new_zero;
    if (is_integer(from) && sign > 0 && new_zero == zero) {
        memcpy(moved, codes, (size_t)count);
        return LOSS_NONE;
    }
    return move_codes(from, codes, zero, sign, new_zero, most, moved, count) ? LOSS_NONE
                                                                             : LOSS_SOME;
}

enum repack_loss repack_row(const struct grid *from, struct code_rows source, const struct grid *to,
                            struct code_rows result, int64_t columns, float tensor_scale)
{
    int64_t size = grid_group_size(to, columns), own_size = grid_group_size(from, columns);
    enum repack_loss worst = LOSS_NONE;
    bool rescales =
        tensor_scale > 0 && (from->scaling != to->scaling || source.units[0] != tensor_scale);
    if (rescales)
        memcpy(result.units, (float[]){tensor_scale, 0}, 2 * sizeof(float));
    else if (from->scaling == to->scaling)
        memcpy(result.units, source.units, (size_t)grid_unit_count(to, columns) * sizeof(float));
    if (!is_integer(to))
        memcpy(result.codes, source.codes, (size_t)columns);
    if (to->kind == GRID_E4M3 && (memchr(source.codes, 0x7f, (size_t)columns) ||
                                  memchr(source.codes, 0xff, (size_t)columns)))
        return LOSS_INVALID;
    for (int64_t first = 0, group = 0; first < columns; first += size, group++) {
        struct grid_parameters own = {source.scales[first / own_size],
                                      source.zeros[first / own_size]};
        enum repack_loss loss =
            is_integer(to) ? move_group(from, source.codes + first, to, result.codes + first,
                                        min64(size, columns - first), &own)
                           : LOSS_NONE;
        struct grid_parameters stored = own;
        if (to->scaling == SCALING_FLOAT || to->scaling == SCALING_BLOCK)
            stored = (struct grid_parameters){narrowed(to->scale_type, own.scale),
                                              narrowed(to->scale_type, own.zero)};
        else if (rescales)
            stored.scale = e4m3_nearest(own.scale * tensor_scale) / tensor_scale;
        if (!loss && (stored.scale != own.scale || stored.zero != own.zero))
            loss = LOSS_SOME;
        if (!isfinite(own.scale + stored.scale + stored.zero))
            return LOSS_INVALID;
        result.scales[group] = stored.scale;
        result.zeros[group] = stored.zero;
        worst = loss > worst ? loss : worst;
    }
    return worst;
}
