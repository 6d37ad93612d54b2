#include "engine/formats/compressed_tensors/container.h"

#include "engine/formats/compressed_tensors/config.h"
#include "engine/formats/compressed_tensors/schemes.h"

/* Packed integers come with a shape, and NVFP4 with a divisor. */
enum { PIECE_CODES, PIECE_SCALES, PIECE_SHAPE, PIECE_DIVISOR = PIECE_SHAPE, PIECE_ZEROS };

/* With nothing placed. */
static struct packed_matrix shape_matrix(const struct quench_module *module,
                                         const struct scheme *scheme)
{
    const struct grid *grid = &scheme->grid;
    return (struct packed_matrix){
        .rows = module->rows,
        .columns = module->columns,
        .scale_rows = grid->scaling == SCALING_BLOCK ? SCALE_ROWS : 1,
        .group_size = grid_group_size(grid, module->columns),
        .form = compressed_form(scheme),
        .bits = grid->bits,
        .scale_type =
            grid->scaling == SCALING_E4M3 ? TENSOR_F8_E4M3 : element_tensor_type(grid->scale_type),
    };
}

int compressed_tensors_packing(const struct quench_module *module, const struct scheme *scheme,
                               struct stored_tensor *tensors)
{
    struct packed_matrix matrix = shape_matrix(module, scheme);
    int count = 0;
    tensors[count++] = packed_codes_tensor(&matrix);
    tensors[count++] = packed_scales_tensor(&matrix);
    if (matrix.form == CODES_E2M1)
        tensors[count++] = stored_matrix(".weight_global_scale", TENSOR_F32, 0, 1);
    if (matrix.form == CODES_PACKED)
        tensors[count++] = stored_matrix(".weight_shape", TENSOR_I64, 0, 2);
    if (!scheme->grid.symmetric)
        tensors[count++] = packed_zeros_tensor(&matrix);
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
    matrix.zeros = sharding_piece(output, module, PIECE_ZEROS);
    if (matrix.form == CODES_E2M1)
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

const struct container compressed_tensors_container = {
    .name = "compressed-tensors",
    .default_scheme = "W4A16",
    .usual_schemes = compressed_usual_schemes,
    .reads_as_grid = true,
    .parse_scheme = compressed_parse_scheme,
    .name_scheme = compressed_name_scheme,
    .accepts = compressed_accepts,
    .write_frame = write_frame,
    .write_rows = write_rows,
    .read_rows = read_rows,
    SHARDED_MEMBERS,
};
