#include "engine/formats/hf/qweight.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/formats/hf/groups.h"
#include "engine/formats/hf/sharding.h"

struct qweight_matrix {
    const struct qweight_style *style;
    int64_t group_size;
    struct interleaved_matrix codes, zeros; /* [N, K] and [N, G] */
    struct plain_matrix scales;             /* [N, G], stored transposed */
    struct position column_groups;          /* I32 [K], optional */
};

/* With nothing placed. */
static struct qweight_matrix shape_matrix(const struct qweight_style *style,
                                          const struct quench_module *module, int bits,
                                          int64_t group_size)
{
    int64_t rows = module->rows, groups = divide_up(module->columns, group_size);
    return (struct qweight_matrix){
        .style = style,
        .group_size = group_size,
        .codes = {.rows = rows,
                  .columns = module->columns,
                  .bits = bits,
                  .pack_order = style->codes},
        .zeros = {.rows = rows, .columns = groups, .bits = bits, .pack_order = style->zeros},
        .scales = {.type = ELEMENT_F16, .columns = groups, .column_stride = rows},
    };
}

static struct stored_tensor stored_interleaved(const char *suffix,
                                               const struct interleaved_matrix *matrix)
{
    return stored_matrix(suffix, TENSOR_I32, interleaved_lines(matrix),
                         interleaved_line_words(matrix));
}

int qweight_packing(const struct qweight_style *style, const struct quench_module *module,
                    const struct grid *grid, struct stored_tensor *tensors)
{
    struct qweight_matrix matrix =
        shape_matrix(style, module, grid->bits, grid_group_size(grid, module->columns));
    tensors[QWEIGHT_CODES] = stored_interleaved(".qweight", &matrix.codes);
    tensors[QWEIGHT_ZEROS] = stored_interleaved(".qzeros", &matrix.zeros);
    tensors[QWEIGHT_SCALES] =
        stored_matrix(".scales", TENSOR_F16, matrix.scales.columns, module->rows);
    tensors[QWEIGHT_COLUMN_GROUPS] = stored_matrix(".g_idx", TENSOR_I32, 0, module->columns);
    return QWEIGHT_COLUMN_GROUPS + style->column_groups;
}

/* Without its g_idx, which says nothing new. */
static struct qweight_matrix output_matrix(const struct qweight_style *style,
                                           const struct output *output, int module)
{
    const struct quench_module *about = &output->qconfig->model->modules[module].about;
    const struct grid *grid = &qconfig_scheme(output->qconfig, module)->grid;
    struct qweight_matrix matrix =
        shape_matrix(style, about, grid->bits, grid_group_size(grid, about->columns));
    matrix.codes.start = sharding_piece(output, module, QWEIGHT_CODES);
    matrix.zeros.start = sharding_piece(output, module, QWEIGHT_ZEROS);
    matrix.scales.start = sharding_piece(output, module, QWEIGHT_SCALES);
    return matrix;
}

/* ---- Writing ---- */

static enum quench_status write_column_groups(const struct qweight_matrix *matrix,
                                              struct position to, struct quench_error *error)
{
    int64_t columns = matrix->codes.columns;
    int32_t *groups = NEW(int32_t, columns);
    if (!groups)
        return FAIL_MEMORY(error);
    for (int64_t k = 0; k < columns; k++)
        groups[k] = (int32_t)(k / matrix->group_size);
    enum quench_status status = file_write(to.file, to.offset, groups, 4 * columns, error);
    free(groups);
    return status;
}

/* Zeros that are stored less one are those of symmetric grids, so none borrows. */
static enum quench_status write_zeros(const struct qweight_matrix *matrix,
                                      const struct quantized_rows *rows, struct quench_error *error)
{
    int64_t groups = matrix->zeros.columns,
            batch = min64(interleaved_batch_rows(groups), rows->rows);
    uint8_t *zeros = NEW(uint8_t, batch * groups);
    enum quench_status status = zeros ? QUENCH_OK : FAIL_MEMORY(error);
    for (int64_t row = 0; status == QUENCH_OK && row < rows->rows; row += batch) {
        int64_t count = min64(rows->rows - row, batch);
        for (int64_t i = 0; i < count * groups; i++)
            zeros[i] =
                (uint8_t)((int)rows->zeros[row * groups + i] - matrix->style->zeros_less_one);
        status = interleaved_write(&matrix->zeros, rows->first_row + row, count, zeros, error);
    }
    free(zeros);
    return status;
}

enum quench_status qweight_write_rows(const struct qweight_style *style,
                                      const struct output *output, int module,
                                      const struct quantized_rows *rows, struct quench_error *error)
{
    struct qweight_matrix matrix = output_matrix(style, output, module);
    TRY(sharding_check_scales(output, module, rows, ELEMENT_F16, error));
    if (style->column_groups && rows->first_row == 0)
        TRY(write_column_groups(&matrix, sharding_piece(output, module, QWEIGHT_COLUMN_GROUPS),
                                error));
    TRY(plain_write_rows(&matrix.scales, rows->first_row, rows->rows, rows->scales, error));
    TRY(write_zeros(&matrix, rows, error));
    return interleaved_write(&matrix.codes, rows->first_row, rows->rows, rows->codes, error);
}

/* ---- Reading ---- */

struct decoding {
    const struct qweight_matrix *matrix;
    struct grouping grouping;
    int64_t batch;
    float *scales;  /* [batch, G] */
    uint8_t *zeros; /* [batch, G] */
    float *row_zeros;
    uint8_t *row_codes;
};

/* A zero of 0 borrowed from the next in its word, except at 3 bits, where each stands alone. */
static void add_ones(uint8_t *zeros, int64_t rows, int64_t groups, int bits)
{
    for (int64_t group = 0; group < groups; group++) {
        unsigned sum = 0;
        for (int64_t row = 0; row < rows; row++) {
            bool carries = bits != 3 && row * bits % 32 != 0;
            sum = zeros[row * groups + group] + 1U + (carries ? sum >> bits : 0);
            zeros[row * groups + group] = (uint8_t)(sum & ((1U << bits) - 1));
        }
    }
}

static enum quench_status load_parameters(const struct decoding *decoding, int64_t first_row,
                                          int64_t rows, struct quench_error *error)
{
    const struct qweight_matrix *matrix = decoding->matrix;
    enum element type;
    TRY(plain_read_rows(&matrix->scales, first_row, rows, decoding->scales, &type, error));
    TRY(interleaved_read(&matrix->zeros, first_row, rows, decoding->zeros, error));
    if (matrix->style->zeros_less_one)
        add_ones(decoding->zeros, rows, matrix->zeros.columns, matrix->zeros.bits);
    return QUENCH_OK;
}

static enum quench_status decode_rows(struct decoding *decoding, int64_t first_row, int64_t end,
                                      float *values, struct quench_error *error)
{
    const struct qweight_matrix *matrix = decoding->matrix;
    int64_t columns = matrix->codes.columns, groups = matrix->zeros.columns;
    uint8_t *codes = interleaved_staging(values, (end - first_row) * columns);
    TRY(grouping_load(&decoding->grouping, matrix->column_groups, error));
    TRY(interleaved_read(&matrix->codes, first_row, end - first_row, codes, error));
    for (int64_t top = first_row - first_row % PACK_ORDER_ROWS; top < end; top += decoding->batch) {
        int64_t rows = min64(decoding->batch, end - top);
        TRY(load_parameters(decoding, top, rows, error));
        for (int64_t i = max64(first_row - top, 0); i < rows; i++) {
            for (int64_t group = 0; group < groups; group++)
                decoding->row_zeros[group] = decoding->zeros[i * groups + group];
            memcpy(decoding->row_codes, codes, (size_t)columns);
            grouping_decode_row(&decoding->grouping, values, decoding->row_codes,
                                decoding->scales + i * groups, decoding->row_zeros);
            codes += columns;
            values += columns;
        }
    }
    return QUENCH_OK;
}

static enum quench_status read_matrix(const struct qweight_matrix *matrix, int64_t first_row,
                                      int64_t rows, float *values, struct quench_error *error)
{
    int64_t columns = matrix->codes.columns, groups = matrix->zeros.columns;
    int64_t batch = min64(interleaved_batch_rows(groups), round_up(rows, PACK_ORDER_ROWS));
    struct decoding decoding = {.matrix = matrix,
                                .grouping = {columns, matrix->group_size, NULL},
                                .batch = batch,
                                .scales = NEW(float, batch *groups),
                                .zeros = NEW(uint8_t, batch * groups),
                                .row_zeros = NEW(float, groups),
                                .row_codes = NEW(uint8_t, columns)};
    enum quench_status status =
        decoding.scales && decoding.zeros && decoding.row_zeros && decoding.row_codes
            ? decode_rows(&decoding, first_row, first_row + rows, values, error)
            : FAIL_MEMORY(error);
    free(decoding.grouping.table);
    free(decoding.scales);
    free(decoding.zeros);
    free(decoding.row_zeros);
    free(decoding.row_codes);
    return status;
}

enum quench_status qweight_read_rows(const struct qweight_style *style, const struct output *output,
                                     int module, int64_t first_row, int64_t rows, float *values,
                                     struct quench_error *error)
{
    struct qweight_matrix matrix = output_matrix(style, output, module);
    return read_matrix(&matrix, first_row, rows, values, error);
}

/* ---- Any tool's checkpoint. Shapes tell a module's bits, and its group size: the variant. ---- */

/* The last group may be short if the size is a power of two. 0 if no size gives that many. */
static int64_t group_size_for(int64_t columns, int64_t groups)
{
    int64_t size = 1;
    while (groups > 0 && divide_up(columns, size) > groups)
        size *= 2;
    if (groups > 0 && columns % groups == 0)
        return columns / groups;
    return divide_up(columns, size) == groups ? size : 0;
}

static struct qweight_matrix shelved_matrix(const struct qweight_style *style,
                                            const struct shelf *shelf,
                                            const struct quench_module *module,
                                            const struct shelved *found)
{
    const int *tensors = found->tensors;
    struct qweight_matrix matrix = shape_matrix(style, module, found->bits, found->variant);
    matrix.codes.start = shelf_position(shelf, tensors[QWEIGHT_CODES]);
    matrix.zeros.start = shelf_position(shelf, tensors[QWEIGHT_ZEROS]);
    matrix.scales.start = shelf_position(shelf, tensors[QWEIGHT_SCALES]);
    matrix.scales.type = shelf_element(shelf, tensors[QWEIGHT_SCALES]);
    matrix.column_groups = shelf_position(shelf, tensors[QWEIGHT_COLUMN_GROUPS]);
    return matrix;
}

static bool holds(const struct tensor *tensor, const struct interleaved_matrix *matrix)
{
    return tensor->type == TENSOR_I32 &&
           tensor_has_shape(tensor, interleaved_lines(matrix), interleaved_line_words(matrix));
}

static enum quench_status find_bits(const struct qweight_style *style, const struct shelf *shelf,
                                    const struct quench_module *module, struct shelved *found,
                                    struct quench_error *error)
{
    static const int widths[] = {4, 8, 3, 2};
    const int *tensors = found->tensors;
    for (int i = 0; i < COUNT_OF(widths); i++) {
        struct qweight_matrix matrix = shape_matrix(style, module, widths[i], found->variant);
        found->bits = widths[i];
        if (holds(shelf_tensor(shelf, tensors[QWEIGHT_CODES]), &matrix.codes))
            return shelf_require(shelf, tensors[QWEIGHT_ZEROS],
                                 holds(shelf_tensor(shelf, tensors[QWEIGHT_ZEROS]), &matrix.zeros),
                                 error);
    }
    return shelf_require(shelf, tensors[QWEIGHT_CODES], false, error);
}

enum quench_status qweight_find(const struct qweight_style *style, const struct shelf *shelf,
                                const struct quench_module *module, const char *stem,
                                struct shelved *found, struct quench_error *error)
{
    int *tensors = found->tensors;
    tensors[QWEIGHT_CODES] = shelf_find(shelf, stem, ".qweight");
    if (tensors[QWEIGHT_CODES] == NONE)
        return QUENCH_OK;
    TRY(shelf_need(shelf, stem, ".qzeros", &tensors[QWEIGHT_ZEROS], error));
    TRY(shelf_need(shelf, stem, ".scales", &tensors[QWEIGHT_SCALES], error));
    const struct tensor *scales = shelf_tensor(shelf, tensors[QWEIGHT_SCALES]);
    int64_t groups = scales->rank == 2 ? scales->shape[0] : 0;
    int64_t group_size = group_size_for(module->columns, groups);
    if (group_size <= 0 || group_size > INT32_MAX || !tensor_holds_floats(scales) ||
        !tensor_has_shape(scales, groups, module->rows))
        return shelf_require(shelf, tensors[QWEIGHT_SCALES], false, error);
    found->variant = (int)group_size;
    TRY(find_bits(style, shelf, module, found, error));
    return shelf_find_column_groups(shelf, module, stem, ".g_idx", &tensors[QWEIGHT_COLUMN_GROUPS],
                                    error);
}

enum quench_status qweight_read_shelved(const struct qweight_style *style,
                                        const struct shelf *shelf,
                                        const struct quench_module *module,
                                        const struct shelved *found, int64_t first_row,
                                        int64_t rows, float *values, struct quench_error *error)
{
    struct qweight_matrix matrix = shelved_matrix(style, shelf, module, found);
    return read_matrix(&matrix, first_row, rows, values, error);
}
