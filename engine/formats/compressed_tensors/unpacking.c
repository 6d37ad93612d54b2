/*
 * Tools name modules in `targets` as their model classes do, which is not always as the files do.
 * So a module's tensors choose its config group, and targets settle only what those leave open.
 */
#include "engine/base/memory.h"
#include "engine/formats/bits.h"
#include "engine/formats/compressed_tensors/config_groups.h"
#include "engine/formats/compressed_tensors/container.h"
#include "engine/formats/compressed_tensors/packed.h"

/* A module's variant is its config group. */
static const struct config_group *group_at(const struct packed_folder *folder, int index)
{
    return &((const struct config_groups *)folder->details)->list[index];
}

static int group_count(const struct packed_folder *folder)
{
    return ((const struct config_groups *)folder->details)->count;
}

/* ---- Choosing the config group ---- */

struct pieces {
    const struct tensor *codes, *scales;
    int64_t groups, columns; /* the latter is 0 while it is unknown */
};

/* Packed rows give the width only to the nearest word, so whole groups come first. */
static int64_t grouped_width(const struct pieces *pieces, const struct config_group *group)
{
    int64_t columns = min64(pieces->groups, INT32_MAX / 8) * group->group_size;
    return bits_words(columns, group->bits) == pieces->codes->shape[1] ? columns : 0;
}

/* As it would be in that config group, with nothing placed. */
static struct packed_matrix matrix_in(const struct pieces *pieces, const struct config_group *group)
{
    enum code_form form = packed_form_of(pieces->codes);
    int64_t rows = pieces->codes->shape[0], width = pieces->codes->shape[1];
    int64_t columns = form != CODES_PACKED           ? width * (form == CODES_E2M1 ? 2 : 1)
                      : pieces->columns              ? pieces->columns
                      : grouped_width(pieces, group) ? grouped_width(pieces, group)
                                                     : width * 32 / group->bits;
    int64_t scale_rows = tensor_elements(pieces->scales) == 1 ? rows : 1;
    return (struct packed_matrix){
        .rows = rows,
        .columns = columns,
        .scale_rows = group->block_rows ? group->block_rows : scale_rows,
        .group_size = group->block_rows ? group->block_columns : divide_up(columns, pieces->groups),
        .form = form,
        .bits = group->bits,
        .scale_type = pieces->scales->type,
    };
}

/* A tensor of one element may have any rank. */
static bool is_as(const struct tensor *tensor, struct stored_tensor wanted)
{
    return tensor->type == wanted.type &&
           (tensor_has_shape(tensor, wanted.shape[0], wanted.shape[1]) ||
            (tensor_elements(tensor) == 1 && tensor->bytes == wanted.bytes));
}

static bool codes_fit(const struct pieces *pieces, const struct config_group *group)
{
    struct packed_matrix matrix = matrix_in(pieces, group);
    int float_width = matrix.form == CODES_E2M1 ? 4 : matrix.form >= CODES_E4M3 ? 8 : 0;
    return float_width == (group->floating ? group->bits : 0) && matrix.form != CODES_E5M2 &&
           is_as(pieces->codes, packed_codes_tensor(&matrix));
}

static bool group_fits(const struct pieces *pieces, const struct config_group *group)
{
    struct packed_matrix matrix = matrix_in(pieces, group);
    const struct tensor *scales = pieces->scales;
    bool typed = tensor_holds_floats(scales) ||
                 (group->floating && (scales->type == TENSOR_U8 || scales->type == TENSOR_F8_E8M0 ||
                                      (scales->type == TENSOR_F8_E4M3 && group->bits == 4)));
    return codes_fit(pieces, group) && typed && matrix.group_size > 0 && matrix.scale_rows > 0 &&
           (group->block_rows || matrix.columns % matrix.group_size == 0) &&
           is_as(scales, packed_scales_tensor(&matrix));
}

/* weight_shape is read only if the config leaves a doubt: a model may have 70,000 of them. */
static enum quench_status find_width(const struct packed_folder *folder,
                                     const struct found_matrix *found, struct pieces *pieces,
                                     struct quench_error *error)
{
    bool doubtful = false;
    for (int i = 0; i < group_count(folder); i++) {
        int64_t columns = grouped_width(pieces, group_at(folder, i));
        doubtful |= (columns && pieces->columns && columns != pieces->columns) ||
                    (pieces->groups == 1 && !group_at(folder, i)->group_size) ||
                    32 % group_at(folder, i)->bits != 0;
        pieces->columns = columns ? columns : pieces->columns;
    }
    if (pieces->columns && !doubtful)
        return QUENCH_OK;
    pieces->columns = 0;
    int tensor = packed_find(folder, found->packed.tensors[0], found->stem, ".weight_shape");
    const struct tensor *stated = tensor == NONE ? NULL : packed_piece(folder, tensor);
    if (!stated || stated->shard < 0 || tensor_elements(stated) != 2 ||
        (stated->type != TENSOR_I64 && stated->type != TENSOR_I32))
        return QUENCH_OK;
    TRY(checkpoint_read(&folder->stored, tensor, stated->bytes / 2, &pieces->columns,
                        stated->bytes / 2, error));
    return packed_require(folder, tensor, pieces->columns > 0 && pieces->columns <= INT32_MAX,
                          error);
}

/* The group whose targets name the module most nearly, among those that fit its tensors if given.
 */
static enum quench_status find_claimant(const struct packed_folder *folder,
                                        const struct pieces *pieces, const char *name, int *index,
                                        struct quench_error *error)
{
    enum claim strongest = CLAIM_NONE;
    *index = NONE;
    for (int i = 0; i < group_count(folder); i++) {
        enum claim claim = CLAIM_NONE;
        if (!pieces || group_fits(pieces, group_at(folder, i)))
            TRY(config_group_claim(group_at(folder, i), name, &claim, error));
        *index = claim > strongest ? i : *index;
        strongest = claim > strongest ? claim : strongest;
    }
    return QUENCH_OK;
}

static enum quench_status choose_group(const struct packed_folder *folder,
                                       const struct pieces *pieces, struct found_matrix *found,
                                       struct quench_error *error)
{
    int first = NONE, old_bits = 0; /* the latter of a group with whole codes in each word */
    bool agree = true, any_codes = false;
    for (int i = 0; i < group_count(folder); i++) {
        const struct config_group *group = group_at(folder, i);
        any_codes |= codes_fit(pieces, group);
        if (pieces->columns && 32 % group->bits != 0 &&
            pieces->codes->shape[1] == divide_up(pieces->columns, 32 / group->bits))
            old_bits = group->bits;
        if (!group_fits(pieces, group))
            continue;
        first = first == NONE ? i : first;
        agree &= config_groups_agree(group, group_at(folder, first));
    }
    if (!any_codes && old_bits)
        return FAIL_INPUT(error,
                          "%s: %s has the %d-bit layout of compressed-tensors before 0.18: "
                          "quantize it again with a later release",
                          folder->path, found->stem, old_bits);
    TRY(packed_require(folder, found->packed.tensors[any_codes ? PACKED_SCALES : PACKED_CODES],
                       first != NONE, error));
    found->packed.variant = first;
    if (!agree)
        TRY(find_claimant(folder, pieces, found->stem, &found->packed.variant, error));
    if (found->packed.variant == NONE)
        return FAIL_INPUT(error,
                          "%s: %s fits several config groups and none names it: add it to the "
                          "targets of its own",
                          folder->path, found->stem);
    return QUENCH_OK;
}

/* ---- The other tensors ---- */

static enum quench_status find_zeros(const struct packed_folder *folder,
                                     const struct packed_matrix *matrix, struct found_matrix *found,
                                     struct quench_error *error)
{
    int *tensors = found->packed.tensors;
    int tensor = tensors[PACKED_ZEROS] =
        packed_find(folder, tensors[0], found->stem, ".weight_zero_point");
    if (tensor == NONE)
        return QUENCH_OK;
    const struct tensor *zeros = packed_piece(folder, tensor);
    struct packed_matrix bytes = *matrix;
    bytes.scale_type = TENSOR_I8;
    bool packed = matrix->form == CODES_PACKED && matrix->scale_rows == 1 &&
                  is_as(zeros, packed_zeros_tensor(matrix));
    return packed_require(folder, tensor, packed || is_as(zeros, packed_scales_tensor(&bytes)),
                          error);
}

static enum quench_status find_divisor(const struct packed_folder *folder,
                                       struct found_matrix *found, struct quench_error *error)
{
    TRY(packed_need(folder, found, PACKED_DIVISOR, ".weight_global_scale", error));
    int tensor = found->packed.tensors[PACKED_DIVISOR];
    return packed_require(folder, tensor,
                          is_as(packed_piece(folder, tensor), stored_matrix("", TENSOR_F32, 1, 1)),
                          error);
}

static void describe(const struct packed_matrix *matrix, struct found_matrix *found)
{
    struct grid *grid = &found->scheme.grid;
    found->packed.rows = matrix->rows;
    found->packed.columns = matrix->columns;
    found->scheme.scale_rows =
        matrix->scale_rows >= matrix->rows && matrix->group_size >= matrix->columns
            ? 0
            : matrix->scale_rows;
    *grid = (struct grid){.kind = matrix->form == CODES_E2M1   ? GRID_E2M1
                                  : matrix->form == CODES_E4M3 ? GRID_E4M3
                                                               : GRID_INTEGER,
                          .bits = matrix->bits,
                          .group = matrix->group_size,
                          .symmetric = true,
                          .scale_type = ELEMENT_BF16};
    if (tensor_type_element(matrix->scale_type, &grid->scale_type) ||
        (grid->kind != GRID_E2M1 && (matrix->scale_rows > 1 || matrix->group_size != 32)))
        grid->group =
            matrix->group_size < matrix->columns || found->scheme.scale_rows > 1 ? grid->group : 0;
    else
        grid->scaling = matrix->scale_type == TENSOR_F8_E4M3 ? SCALING_E4M3 : SCALING_POWER;
}

static enum quench_status find(const struct packed_folder *folder, int tensor,
                               struct found_matrix *found, struct quench_error *error)
{
    const struct tensor *codes = packed_piece(folder, tensor);
    int *tensors = found->packed.tensors;
    if (!packed_take_codes(folder, tensor, ".weight_packed", found) &&
        !packed_take_codes(folder, tensor, ".weight", found))
        return QUENCH_OK;
    if (tensor_holds_floats(codes)) {
        tensors[0] = NONE;
        if (packed_find(folder, tensor, found->stem, ".weight_scale") == NONE)
            return QUENCH_OK;
        return FAIL_INPUT(error,
                          "%s: %s has scales but its weights are still floats: save the model "
                          "again with save_compressed=True",
                          folder->path, found->stem);
    }
    TRY(packed_need(folder, found, PACKED_SCALES, ".weight_scale", error));
    TRY(packed_require(folder, tensor, codes->rank == 2 && codes->bytes, error));
    const struct tensor *scales = packed_piece(folder, tensors[PACKED_SCALES]);
    struct pieces pieces = {codes, scales,
                            .groups = scales->rank == 2 ? max64(scales->shape[1], 1) : 1};
    if (packed_form_of(codes) == CODES_PACKED)
        TRY(find_width(folder, found, &pieces, error));
    TRY(choose_group(folder, &pieces, found, error));

    const struct config_group *group = group_at(folder, found->packed.variant);
    struct packed_matrix matrix = matrix_in(&pieces, group);
    describe(&matrix, found);
    if (matrix.scale_type == TENSOR_F8_E4M3)
        TRY(find_divisor(folder, found, error));
    if (!group->floating) {
        TRY(find_zeros(folder, &matrix, found, error));
        TRY(packed_find_column_groups(folder, found, PACKED_COLUMN_GROUPS, ".weight_g_idx", error));
    }
    found->scheme.grid.symmetric = tensors[PACKED_ZEROS] == NONE;
    found->scheme.has_codes = tensors[PACKED_COLUMN_GROUPS] == NONE;
    return QUENCH_OK;
}

static enum quench_status read_packed(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      struct packed_request request, struct quench_error *error)
{
    struct packed_matrix matrix = packed_matrix_of(folder, packed, request.pieces);
    return packed_read(&matrix, request, error);
}

static enum quench_status find_inputs(const struct packed_folder *folder,
                                      const struct packed_tensor *packed, const char *stem,
                                      struct input_grid *inputs, struct quench_error *error)
{
    const struct config_group *group = group_at(folder, packed->variant);
    *inputs = group->inputs;
    if (group->strange_inputs)
        return FAIL_INPUT(error,
                          "%s: config group %s rounds activations in a way that quench cannot "
                          "simulate: it takes weight-only schemes, NVFP4, MXFP4, MXFP8, and 8-bit "
                          "inputs with a static "
                          "scale or one for each token or group",
                          folder->path, group->name);
    if (!group->static_inputs)
        return QUENCH_OK;
    struct found_matrix found = {.packed = *packed};
    const int *piece = &found.packed.tensors[PACKED_SCALES];
    snprintf(found.stem, sizeof found.stem, "%s", stem);
    bool global = inputs->kind == INPUTS_NVFP4;
    TRY(packed_need(folder, &found, PACKED_SCALES, global ? ".input_global_scale" : ".input_scale",
                    error));
    TRY(packed_read_input_scale(folder, *piece,
                                global ? &inputs->tensor_scale : &inputs->fixed.scale, error));
    if (inputs->kind != INPUTS_ASYMMETRIC)
        return QUENCH_OK;
    int8_t byte = 0;
    TRY(packed_need(folder, &found, PACKED_SCALES, ".input_zero_point", error));
    TRY(packed_require(folder, *piece,
                       is_as(packed_piece(folder, *piece), stored_matrix("", TENSOR_I8, 1, 1)),
                       error));
    TRY(checkpoint_read(&folder->stored, *piece, 0, &byte, 1, error));
    inputs->fixed.zero = byte;
    return QUENCH_OK;
}

static enum quench_status predict(const struct packed_folder *folder,
                                  const struct quench_module *module, struct stored_tensor *tensors,
                                  int *count, struct quench_error *error)
{
    int index;
    TRY(find_claimant(folder, NULL, module->name, &index, error));
    const struct config_group *group = index == NONE ? NULL : group_at(folder, index);
    if (!group || (group->group_size && module->columns % group->group_size))
        return QUENCH_OK;
    bool bytes = json_says(folder->quantization, "format", "int-quantized");
    struct packed_matrix matrix = {
        .rows = module->rows,
        .columns = module->columns,
        .scale_rows = max64(group->block_rows, 1),
        .group_size = group->block_rows   ? group->block_columns
                      : group->group_size ? group->group_size
                                          : module->columns,
        .form = group->floating ? (group->bits == 4 ? CODES_E2M1 : CODES_E4M3)
                                : (bytes ? CODES_I8 : CODES_PACKED),
        .bits = group->bits,
        .scale_type = !group->floating || !group->group_size        ? TENSOR_BF16
                      : group->bits == 4 && group->group_size == 16 ? TENSOR_F8_E4M3
                                                                    : TENSOR_U8};
    tensors[(*count)++] = packed_codes_tensor(&matrix);
    tensors[(*count)++] = packed_scales_tensor(&matrix);
    if (matrix.scale_type == TENSOR_F8_E4M3)
        tensors[(*count)++] = stored_matrix(".weight_global_scale", TENSOR_F32, 0, 1);
    if (matrix.form == CODES_PACKED)
        tensors[(*count)++] = stored_matrix(".weight_shape", TENSOR_I64, 0, 2);
    if (matrix.form == CODES_PACKED && !group->symmetric)
        tensors[(*count)++] = packed_zeros_tensor(&matrix);
    return QUENCH_OK;
}

const struct unpacking compressed_tensors_unpacking = {
    .methods = "compressed-tensors",
    .read_config = config_groups_read,
    .find = find,
    .read = read_packed,
    .find_inputs = find_inputs,
    .predict = predict,
};
