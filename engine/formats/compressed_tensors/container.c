#include "engine/formats/compressed_tensors/container.h"

#include "engine/formats/compressed_tensors/config.h"
#include "engine/formats/compressed_tensors/schemes.h"
#include "engine/formats/hf/kv_scales.h"

/* Packed integers come with a shape, and NVFP4 with a divisor. An input scale comes last. */
enum { PIECE_CODES, PIECE_SCALES, PIECE_SHAPE, PIECE_DIVISOR = PIECE_SHAPE, PIECE_ZEROS };

/* With nothing placed. */
static struct packed_matrix shape_matrix(const struct quench_module *module,
                                         const struct scheme *scheme)
{
    const struct grid *grid = &scheme->grid;
    return (struct packed_matrix){
        .rows = module->rows,
        .columns = module->columns,
        .scale_rows = grid->scaling == SCALING_BLOCK    ? SCALE_ROWS
                      : grid->scaling == SCALING_TENSOR ? module->rows
                                                        : 1,
        .group_size = grid_group_size(grid, module->columns),
        .form = compressed_form(scheme),
        .bits = grid->bits,
        .scale_type = grid->scaling == SCALING_E4M3    ? TENSOR_F8_E4M3
                      : grid->scaling == SCALING_POWER ? TENSOR_U8
                                                       : element_tensor_type(grid->scale_type),
    };
}

int compressed_tensors_packing(const struct quench_module *module, const struct scheme *scheme,
                               struct stored_tensor *tensors)
{
    struct packed_matrix matrix = shape_matrix(module, scheme);
    int count = 0;
    tensors[count++] = packed_codes_tensor(&matrix);
    tensors[count++] = scheme->grid.scaling == SCALING_TENSOR
                           ? stored_matrix(".weight_scale", matrix.scale_type, 0, 1)
                           : packed_scales_tensor(&matrix);
    if (matrix.scale_type == TENSOR_F8_E4M3)
        tensors[count++] = stored_matrix(".weight_global_scale", TENSOR_F32, 0, 1);
    if (matrix.form == CODES_PACKED)
        tensors[count++] = stored_matrix(".weight_shape", TENSOR_I64, 0, 2);
    if (!scheme->grid.symmetric)
        tensors[count++] = packed_zeros_tensor(&matrix);
    if (scheme->static_inputs)
        tensors[count++] = scheme->inputs.kind == INPUTS_NVFP4
                               ? stored_matrix(".input_global_scale", TENSOR_F32, 0, 1)
                               : stored_matrix(".input_scale", matrix.scale_type, 0, 1);
    return count;
}

DEFINE_SHARDED_LAYOUT(compressed_tensors_packing)

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    return sharding_write_frame(output, compressed_config, NULL, error);
}

static struct packed_matrix matrix_of(const struct output *output, int module)
{
    struct packed_matrix matrix = shape_matrix(&output->qconfig->model->modules[module].about,
                                               qconfig_scheme(output->qconfig, module));
    matrix.codes = sharding_piece(output, module, PIECE_CODES);
    matrix.scales = sharding_piece(output, module, PIECE_SCALES);
    if (matrix.form == CODES_PACKED)
        matrix.zeros = sharding_piece(output, module, PIECE_ZEROS);
    if (matrix.scale_type == TENSOR_F8_E4M3)
        matrix.divisor = sharding_piece(output, module, PIECE_DIVISOR);
    return matrix;
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    struct packed_matrix matrix = matrix_of(output, module);
    TRY(sharding_check_scales(output, module, rows,
                              qconfig_scheme(output->qconfig, module)->grid.scale_type, error));
    if (matrix.form == CODES_PACKED && rows->first_row == 0) {
        const int64_t shape[] = {matrix.rows, matrix.columns};
        struct position to = sharding_piece(output, module, PIECE_SHAPE);
        TRY(file_write(to.file, to.offset, shape, sizeof shape, error));
    }
    return packed_write_rows(&matrix, rows, error);
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    struct packed_matrix matrix = matrix_of(output, module);
    return packed_read(&matrix, (struct packed_request){0, first_row, rows, .values = values},
                       error);
}

static struct position input_scale_at(const struct output *output, int module)
{
    return sharding_piece(output, module, output->layout.modules[module].piece_count - 1);
}

/* NVFP4's scale_type is f32. */
static enum quench_status write_inputs(const struct output *output, int module,
                                       const struct input_grid *inputs, struct quench_error *error)
{
    return floats_write(
        input_scale_at(output, module), qconfig_scheme(output->qconfig, module)->grid.scale_type,
        inputs->kind == INPUTS_NVFP4 ? &inputs->tensor_scale : &inputs->fixed.scale, 1, error);
}

static enum quench_status read_inputs(const struct output *output, int module,
                                      struct input_grid *inputs, struct quench_error *error)
{
    return floats_read(
        input_scale_at(output, module), qconfig_scheme(output->qconfig, module)->grid.scale_type,
        inputs->kind == INPUTS_NVFP4 ? &inputs->tensor_scale : &inputs->fixed.scale, 1, error);
}

const struct container compressed_tensors_container = {
    .name = "compressed-tensors",
    .default_scheme = "W4A16",
    .usual_schemes = compressed_usual_schemes,
    .reads_as_grid = true,
    .joins_tensor_scales = true,
    .parse_scheme = compressed_parse_scheme,
    .name_scheme = compressed_name_scheme,
    .accepts = compressed_accepts,
    .write_frame = write_frame,
    .write_rows = write_rows,
    .read_rows = read_rows,
    .write_inputs = write_inputs,
    .read_inputs = read_inputs,
    .write_cache_scales = kv_scales_write,
    SHARDED_MEMBERS,
};
