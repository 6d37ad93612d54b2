/*
 * FP8 and FP4 codes beside their scales. For a matrix X [N, K], or a stack of such:
 *
 *   FP8        X.weight; X.weight_scale_inv, X.weight_scale or X.scale, for all, a row or a block
 *   MXFP4      X.weight, bytes [N, K/2]; X.scale or X.weight_scale, E8M0 [N, K/32]
 *   gpt-oss    X_blocks [E, N, K/32, 16]; X_scales [E, N, K/32]; as floats X is [E, K, N]
 *   ModelOpt   X.weight, U8 [N, K/2]; X.weight_scale, E4M3 [N, K/16], times X.weight_scale_2
 */
#include <inttypes.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/formats/compressed_tensors/packed.h"
#include "engine/model/settings.h"

enum { USUAL_BLOCK = 128, MX_GROUP = 32, NV_GROUP = 16 };

static const char *setting(const struct packed_folder *folder, const char *key)
{
    const char *text = json_string_value(json_object_get(folder->quantization, key));
    return text ? text : "";
}

/* 0 without blocks. transformers has 128 by default, and null for one scale in all. */
static int64_t block_size(const struct packed_folder *folder, int axis)
{
    const json_t *size = json_object_get(folder->quantization, "weight_block_size");
    return size ? json_integer_value(json_array_get(size, axis))
                : (folder->quantization ? USUAL_BLOCK : 0);
}

static enum quench_status read_config(struct packed_folder *folder, struct quench_error *error)
{
    int64_t down = block_size(folder, 0), across = block_size(folder, 1);
    if (json_member(folder->quantization, "weight_block_size") &&
        (min64(down, across) < 1 || max64(down, across) > LARGEST_SETTING))
        return FAIL_INPUT(error,
                          "the model is quantized with fp8, but its weight_block_size is not two "
                          "positive numbers: download config.json again");
    return QUENCH_OK;
}

/* ---- Finding ---- */

static bool holds_exponents(const struct tensor *scales)
{
    return scales->type == TENSOR_U8 || scales->type == TENSOR_F8_E8M0;
}

/* Qwen's n-gram table is cut into shards that share one scale. */
static int find_scales(const struct packed_folder *folder, int codes,
                       const struct found_matrix *found)
{
    const char *name = packed_piece(folder, codes)->name, *shard = strstr(name, ".shard_");
    int scales = packed_find(folder, codes, name, "_scale_inv");
    scales = scales != NONE ? scales : packed_find(folder, codes, name, "_scale");
    scales = scales != NONE ? scales : packed_find(folder, codes, found->stem, ".scale");
    if (scales != NONE || !shard)
        return scales;
    char table[TENSOR_NAME_ROOM];
    *(char *)mempcpy(table, name, (size_t)(shard - name)) = '\0';
    return packed_find(folder, codes, table, ".weight_scale");
}

static enum quench_status find_fp8_scaling(const struct packed_folder *folder,
                                           struct found_matrix *found, struct quench_error *error)
{
    const struct packed_tensor *packed = &found->packed;
    const struct tensor *scales = packed_piece(folder, packed->tensors[PACKED_SCALES]);
    struct source_scheme *scheme = &found->scheme;
    int64_t all = tensor_elements(scales), rows = packed->rows, columns = packed->columns;
    int64_t count = all == 1                        ? 1
                    : all % max64(packed->slabs, 1) ? 0
                                                    : all / max64(packed->slabs, 1);
    int64_t down = block_size(folder, 0), across = block_size(folder, 1);
    int64_t last = scales->rank ? scales->shape[scales->rank - 1] : 1;
    bool whole = scales->rank == packed_piece(folder, packed->tensors[0])->rank;
    if (down && across && count == divide_up(rows, down) * divide_up(columns, across) &&
        (whole ? last == divide_up(columns, across) : scales->rank == 4)) {
        scheme->scale_rows = down;
        scheme->grid.group = across;
    } else if (count == 1) {
        scheme->scale_rows = 0;
    } else if (count > 0 && count % rows == 0 && columns % (count / rows) == 0 &&
               (count == rows ? !whole || last == 1 : whole && last == count / rows)) {
        scheme->grid.group = count == rows ? 0 : columns / last;
    } else {
        return FAIL_INPUT(error,
                          "%s does not hold one scale for each block of %" PRId64 " x %" PRId64
                          ", nor for each row or for all: %s",
                          scales->name, down, across,
                          folder->quantization
                              ? "check weight_block_size in config.json"
                              : "config.json has no quantization_config, so download it again");
    }
    scheme->grid.scale_type = holds_exponents(scales)
                                  ? ELEMENT_BF16
                                  : packed_element(folder, packed->tensors[PACKED_SCALES]);
    return packed_require(folder, packed->tensors[PACKED_SCALES],
                          tensor_holds_floats(scales) || holds_exponents(scales), error);
}

static enum quench_status find_fp4_scaling(const struct packed_folder *folder,
                                           struct found_matrix *found, struct quench_error *error)
{
    const struct packed_tensor *packed = &found->packed;
    const struct tensor *scales = packed_piece(folder, packed->tensors[PACKED_SCALES]);
    bool nvidia = scales->type == TENSOR_F8_E4M3 && !packed->slabs;
    found->scheme.grid = nvidia ? (struct grid)GRID_NVFP4 : (struct grid)GRID_MXFP4;
    int64_t group = found->scheme.grid.group, groups = packed->columns / group;
    TRY(packed_require(
        folder, packed->tensors[PACKED_SCALES],
        (nvidia || holds_exponents(scales)) && packed->columns % group == 0 &&
            scales->rank == 2 + (packed->slabs > 0) && scales->shape[scales->rank - 1] == groups &&
            tensor_elements(scales) == max64(packed->slabs, 1) * packed->rows * groups,
        error));
    if (!nvidia)
        return QUENCH_OK;
    TRY(packed_need(folder, found, PACKED_DIVISOR, ".weight_scale_2", error));
    const struct tensor *factor = packed_piece(folder, packed->tensors[PACKED_DIVISOR]);
    found->packed.variant = true;
    return packed_require(folder, packed->tensors[PACKED_DIVISOR],
                          factor->type == TENSOR_F32 && tensor_elements(factor) == 1, error);
}

static enum quench_status find_blocks(const struct packed_folder *folder,
                                      struct found_matrix *found, struct quench_error *error)
{
    struct packed_tensor *packed = &found->packed;
    const struct tensor *codes = packed_piece(folder, packed->tensors[0]);
    TRY(packed_need(folder, found, PACKED_SCALES, "_scales", error));
    TRY(packed_require(folder, packed->tensors[0],
                       codes->rank == 4 && codes->shape[0] <= INT32_MAX &&
                           codes->shape[3] == MX_GROUP / 2,
                       error));
    packed->slabs = (int)codes->shape[0];
    packed->rows = codes->shape[1];
    packed->columns = codes->shape[2] * MX_GROUP;
    packed->transposed = found->bare = found->scheme.has_codes = true;
    return find_fp4_scaling(folder, found, error);
}

static enum quench_status find(const struct packed_folder *folder, int tensor,
                               struct found_matrix *found, struct quench_error *error)
{
    const struct tensor *codes = packed_piece(folder, tensor);
    struct packed_tensor *packed = &found->packed;
    bool fp8 = codes->type == TENSOR_F8_E4M3 || codes->type == TENSOR_F8_E5M2;
    if ((!fp8 && codes->type != TENSOR_U8 && codes->type != TENSOR_I8) || !codes->bytes)
        return QUENCH_OK;
    if (!fp8 && packed_take_codes(folder, tensor, "_blocks", found))
        return find_blocks(folder, found, error);
    if (codes->rank < 2 || codes->rank > 3 || (codes->rank == 3 && codes->shape[0] > INT32_MAX))
        return QUENCH_OK;
    found->bare = !packed_take_codes(folder, tensor, ".weight", found) &&
                  packed_take_codes(folder, tensor, "", found);
    int scales = packed->tensors[PACKED_SCALES] = find_scales(folder, tensor, found);
    if (scales == NONE || (!fp8 && tensor_holds_floats(packed_piece(folder, scales)))) {
        packed->tensors[0] = NONE;
        return QUENCH_OK;
    }
    packed->slabs = codes->rank == 3 ? (int)codes->shape[0] : 0;
    packed->rows = codes->shape[codes->rank - 2];
    packed->columns = codes->shape[codes->rank - 1] * (fp8 ? 1 : 2);
    found->scheme.has_codes = codes->type != TENSOR_F8_E5M2;
    if (!fp8)
        return find_fp4_scaling(folder, found, error);
    found->scheme.grid = (struct grid)GRID_FP8_CHANNEL(ELEMENT_F32);
    stpcpy(found->scheme.name, found->scheme.has_codes ? "" : "F8_E5M2");
    return find_fp8_scaling(folder, found, error);
}

/* ---- Reading ---- */

static enum quench_status read_rows(const struct packed_folder *folder,
                                    const struct packed_tensor *packed,
                                    struct packed_request request, struct quench_error *error)
{
    struct packed_matrix matrix = packed_matrix_of(folder, packed, request.pieces);
    matrix.multiplies = packed->variant;
    if (matrix.form == CODES_I8)
        matrix.form = CODES_E2M1;
    return packed_read(&matrix, request, error);
}

static enum quench_status find_inputs(const struct packed_folder *folder,
                                      const struct packed_tensor *packed, const char *stem,
                                      struct input_grid *inputs, struct quench_error *error)
{
    const struct source_scheme *scheme = packed->scheme;
    int scale = packed_find(folder, packed->tensors[0], stem, ".input_scale");
    scale =
        scale != NONE ? scale : packed_find(folder, packed->tensors[0], stem, ".activation_scale");
    if (scheme->grid.bits == 4 && scale != NONE) {
        if (scheme->grid.scaling != SCALING_E4M3 ||
            strcmp(setting(folder, "quant_algo"), "NVFP4") != 0)
            return FAIL_INPUT(
                error,
                "%s: %s has FP4 weights and static inputs, but not as quant_algo NVFP4, "
                "which quench cannot simulate: evaluate the model in its server",
                folder->path, stem);
        float step = 0; /* ModelOpt's scales multiply */
        TRY(packed_read_input_scale(folder, scale, &step, error));
        *inputs = (struct input_grid){INPUTS_NVFP4, NV_GROUP, .tensor_scale = 1 / step};
        return QUENCH_OK;
    }
    if (scheme->grid.bits == 4 || name_matches(setting(folder, "quant_algo"), "*_WO"))
        return QUENCH_OK;
    inputs->kind = INPUTS_E4M3;
    inputs->group = scale == NONE ? (int32_t)scheme->grid.group : 0;
    return scale == NONE ? QUENCH_OK
                         : packed_read_input_scale(folder, scale, &inputs->fixed.scale, error);
}

/* ---- From the config ---- */

static enum quench_status predict(const struct packed_folder *folder,
                                  const struct quench_module *module, struct stored_tensor *tensors,
                                  int *count, struct quench_error *error)
{
    (void)error;
    int64_t rows = module->rows, columns = module->columns;
    const json_t *own =
        json_object_get(json_object_get(folder->quantization, "quantized_layers"), module->name);
    const char *algorithm =
        own ? json_string_value(json_object_get(own, "quant_algo")) : setting(folder, "quant_algo");
    bool blocks = strcmp(setting(folder, "quant_method"), "mxfp4") == 0;
    if (!algorithm || !name_matches(algorithm, *algorithm ? "*NVFP4* FP8*" : "*") ||
        (blocks && (module->expert < 0 || columns % MX_GROUP)))
        return QUENCH_OK;
    if (blocks) {
        tensors[(*count)++] = (struct stored_tensor){
            "_blocks", TENSOR_U8, 3, .shape = {rows, columns / MX_GROUP, MX_GROUP / 2}};
        tensors[(*count)++] = stored_matrix("_scales", TENSOR_U8, rows, columns / MX_GROUP);
    } else if (module->role == QUENCH_ROLE_LAYER_EMBEDDING) {
        if (!json_says(folder->quantization, "scale_fmt", "ue8m0") || columns % MX_GROUP)
            return QUENCH_OK;
        tensors[(*count)++] = stored_matrix(".weight", TENSOR_F8_E4M3, rows, columns);
        tensors[(*count)++] = stored_matrix(".scale", TENSOR_F8_E8M0, rows, columns / MX_GROUP);
    } else if (module->expert >= 0 && json_says(folder->quantization, "expert_dtype", "fp4") &&
               columns % MX_GROUP == 0) {
        tensors[(*count)++] = stored_matrix(".weight", TENSOR_I8, rows, columns / 2);
        tensors[(*count)++] = stored_matrix(".scale", TENSOR_F8_E8M0, rows, columns / MX_GROUP);
    } else if (strstr(algorithm, "NVFP4") && columns % NV_GROUP == 0) {
        tensors[(*count)++] = stored_matrix(".weight", TENSOR_U8, rows, columns / 2);
        tensors[(*count)++] =
            stored_matrix(".weight_scale", TENSOR_F8_E4M3, rows, columns / NV_GROUP);
        tensors[(*count)++] = stored_matrix(".weight_scale_2", TENSOR_F32, 0, 1);
    } else if (!strstr(algorithm, "NVFP4")) {
        int64_t down = *algorithm ? 0 : block_size(folder, 0), across = block_size(folder, 1);
        tensors[(*count)++] = stored_matrix(".weight", TENSOR_F8_E4M3, rows, columns);
        tensors[(*count)++] = stored_matrix(*algorithm ? ".weight_scale" : ".weight_scale_inv",
                                            TENSOR_F32, down ? divide_up(rows, down) : 1,
                                            across && down ? divide_up(columns, across) : 1);
    }
    return QUENCH_OK;
}

const struct unpacking scaled_unpacking = {
    .methods = "fp8 fbgemm_fp8 mxfp8 mxfp4 modelopt*",
    .read_config = read_config,
    .find = find,
    .read = read_rows,
    .find_inputs = find_inputs,
    .predict = predict,
};
