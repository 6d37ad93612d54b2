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
    int64_t rows = module->rows, groups = divide_up(module->columns, max64(group_size, 1));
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
    struct packed_request to; /* moves on with each row */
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

static void take_row(struct decoding *decoding, const uint8_t *codes, int64_t row)
{
    int64_t columns = decoding->matrix->codes.columns, groups = decoding->matrix->zeros.columns;
    const float *scales = decoding->scales + row * groups;
    struct packed_request *to = &decoding->to;
    float *zeros = to->values ? decoding->row_zeros : to->codes.zeros;
    for (int64_t group = 0; group < groups; group++)
        zeros[group] = decoding->zeros[row * groups + group];
    if (to->values) {
        memcpy(decoding->row_codes, codes, (size_t)columns);
        grouping_decode_row(&decoding->grouping, to->values, decoding->row_codes, scales, zeros);
        to->values += columns;
    } else {
        to->codes.scales = mempcpy(to->codes.scales, scales, (size_t)groups * sizeof *scales);
        to->codes.zeros += groups;
    }
}

static enum quench_status decode_rows(struct decoding *decoding, struct quench_error *error)
{
    const struct qweight_matrix *matrix = decoding->matrix;
    const struct packed_request *to = &decoding->to;
    int64_t columns = matrix->codes.columns, first_row = to->first_row, end = first_row + to->rows;
    uint8_t *codes =
        to->values ? interleaved_staging(to->values, to->rows * columns) : to->codes.codes;
    TRY(grouping_load(&decoding->grouping, matrix->column_groups, error));
    if (decoding->grouping.table && !to->values)
        return FAIL_INPUT(error,
                          "%s has a g_idx out of order, which its quantization_config denies: set "
                          "desc_act to true there, and static_groups to false",
                          matrix->column_groups.file->path);
    TRY(interleaved_read(&matrix->codes, first_row, to->rows, codes, error));
    for (int64_t top = first_row - first_row % PACK_ORDER_ROWS; top < end; top += decoding->batch) {
        int64_t rows = min64(decoding->batch, end - top);
        TRY(load_parameters(decoding, top, rows, error));
        for (int64_t i = max64(first_row - top, 0); i < rows; i++, codes += columns)
            take_row(decoding, codes, i);
    }
    return QUENCH_OK;
}

static enum quench_status read_matrix(const struct qweight_matrix *matrix,
                                      struct packed_request request, struct quench_error *error)
{
    int64_t columns = matrix->codes.columns, groups = matrix->zeros.columns;
    int64_t batch = min64(interleaved_batch_rows(groups), round_up(request.rows, PACK_ORDER_ROWS));
    struct decoding decoding = {.matrix = matrix,
                                .grouping = {columns, matrix->group_size, NULL},
                                .batch = batch,
                                .scales = NEW(float, batch *groups),
                                .zeros = NEW(uint8_t, batch * groups),
                                .row_zeros = NEW(float, groups),
                                .row_codes = NEW(uint8_t, columns),
                                .to = request};
    enum quench_status status =
        decoding.scales && decoding.zeros && decoding.row_zeros && decoding.row_codes
            ? decode_rows(&decoding, error)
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
    return read_matrix(&matrix, (struct packed_request){0, first_row, rows, .values = values},
                       error);
}

/* ---- Any tool's checkpoint. Shapes tell a module's size, bits and groups. ---- */

/* The last group may be short if the size is a power of two. 0 if no size gives that many. */
static int64_t group_size_for(int64_t columns, int64_t groups, int64_t stated)
{
    int64_t size = 1;
    if (stated > 0 && divide_up(columns, stated) == groups)
        return min64(stated, columns);
    while (divide_up(columns, size) > groups)
        size *= 2;
    if (columns % groups == 0)
        return columns / groups;
    return divide_up(columns, size) == groups ? size : 0;
}

static bool holds(const struct tensor *tensor, const struct interleaved_matrix *matrix)
{
    return tensor->type == TENSOR_I32 &&
           tensor_has_shape(tensor, interleaved_lines(matrix), interleaved_line_words(matrix));
}

/* The config's value, or that of any module that `dynamic` sets apart. */
static bool says_anywhere(const json_t *config, const char *key, bool value)
{
    const char *pattern;
    json_t *entry, *wanted = json_boolean(value);
    json_object_foreach(json_object_get(config, "dynamic"), pattern, entry)
    {
        if (json_object_get(entry, key) == wanted)
            return true;
    }
    return json_object_get(config, key) == wanted;
}

static enum quench_status find_shape(const struct qweight_style *style,
                                     const struct packed_folder *folder, struct found_matrix *found,
                                     struct quench_error *error)
{
    static const int widths[] = {4, 8, 3, 2};
    const int *tensors = found->packed.tensors;
    const struct tensor *codes = packed_piece(folder, tensors[QWEIGHT_CODES]),
                        *zeros = packed_piece(folder, tensors[QWEIGHT_ZEROS]),
                        *scales = packed_piece(folder, tensors[QWEIGHT_SCALES]);
    TRY(packed_require(folder, tensors[QWEIGHT_SCALES],
                       scales->rank == 2 && scales->bytes && tensor_holds_floats(scales), error));
    for (int i = 0; i < COUNT_OF(widths) && codes->rank == 2 && codes->bytes; i++) {
        struct quench_module shape = {.rows = scales->shape[1],
                                      .columns = codes->shape[0] * (style->codes ? 1 : 32) /
                                                 (style->codes ? 1 : widths[i])};
        int64_t size = group_size_for(shape.columns, scales->shape[0],
                                      json_whole(folder->quantization, "group_size", 0));
        if (size <= 0 || size > INT32_MAX)
            continue;
        struct qweight_matrix matrix = shape_matrix(style, &shape, widths[i], size);
        if (!holds(codes, &matrix.codes) || !holds(zeros, &matrix.zeros))
            continue;
        found->packed.rows = shape.rows;
        found->packed.columns = shape.columns;
        found->scheme.grid.bits = widths[i];
        found->scheme.grid.group = size < shape.columns ? size : 0;
        return QUENCH_OK;
    }
    return packed_require(folder, tensors[QWEIGHT_CODES], false, error);
}

enum quench_status qweight_find(const struct qweight_style *style,
                                const struct packed_folder *folder, int tensor,
                                struct found_matrix *found, struct quench_error *error)
{
    const json_t *config = folder->quantization;
    if (!packed_take_codes(folder, tensor, ".qweight", found))
        return QUENCH_OK;
    TRY(packed_need(folder, found, QWEIGHT_ZEROS, ".qzeros", error));
    TRY(packed_need(folder, found, QWEIGHT_SCALES, ".scales", error));
    TRY(find_shape(style, folder, found, error));
    struct grid *grid = &found->scheme.grid;
    grid->scale_type = packed_element(folder, found->packed.tensors[QWEIGHT_SCALES]);
    grid->symmetric = style->column_groups && json_is_true(json_object_get(config, "sym")) &&
                      !says_anywhere(config, "sym", false);
    found->scheme.has_codes = !grid->group || !says_anywhere(config, "desc_act", true) ||
                              json_is_true(json_object_get(config, "static_groups"));
    return packed_find_column_groups(folder, found, QWEIGHT_COLUMN_GROUPS, ".g_idx", error);
}

enum quench_status qweight_read_packed(const struct qweight_style *style,
                                       const struct packed_folder *folder,
                                       const struct packed_tensor *packed,
                                       struct packed_request request, struct quench_error *error)
{
    const struct grid *grid = &packed->scheme->grid;
    (void)folder;
    struct qweight_matrix matrix = shape_matrix(
        style, &(struct quench_module){.rows = packed->rows, .columns = packed->columns},
        grid->bits, grid_group_size(grid, packed->columns));
    matrix.codes.start = request.pieces[QWEIGHT_CODES];
    matrix.zeros.start = request.pieces[QWEIGHT_ZEROS];
    matrix.scales.start = request.pieces[QWEIGHT_SCALES];
    matrix.scales.type = grid->scale_type;
    matrix.column_groups = request.pieces[QWEIGHT_COLUMN_GROUPS];
    return read_matrix(&matrix, request, error);
}

int qweight_predict(const struct qweight_style *style, const struct packed_folder *folder,
                    const struct quench_module *module, struct stored_tensor *tensors)
{
    int64_t bits = json_whole(folder->quantization, "bits", 4);
    struct grid grid = {.bits = (int)min64(max64(bits, 2), 8),
                        .group = max64(json_whole(folder->quantization, "group_size", 128), 0)};
    grid.group = min64(grid.group, module->columns);
    return qweight_packing(style, module, &grid, tensors);
}
