#include "engine/formats/compressed_tensors/packed.h"

#include "engine/base/memory.h"
#include "engine/formats/bits.h"
#include "engine/formats/hf/groups.h"
#include "kernels/grid_codes.h"

/* The zeros of a block of rows fill whole words. */
enum { BLOCK_ROWS = 32, BATCH_BYTES = 256 * 1024, BYTE_MIDDLE = 128 };

static int64_t group_count(const struct packed_matrix *matrix)
{
    return divide_up(matrix->columns, matrix->group_size);
}

struct stored_tensor packed_codes_tensor(const struct packed_matrix *matrix)
{
    int64_t rows = matrix->rows, columns = matrix->columns;
    if (matrix->form == CODES_PACKED)
        return stored_matrix(".weight_packed", TENSOR_I32, rows, bits_words(columns, matrix->bits));
    if (matrix->form == CODES_E2M1)
        return stored_matrix(".weight_packed", TENSOR_U8, rows, divide_up(columns, 2));
    return stored_matrix(".weight",
                         matrix->form == CODES_I8     ? TENSOR_I8
                         : matrix->form == CODES_E4M3 ? TENSOR_F8_E4M3
                                                      : TENSOR_F8_E5M2,
                         rows, columns);
}

struct stored_tensor packed_scales_tensor(const struct packed_matrix *matrix)
{
    return stored_matrix(".weight_scale", matrix->scale_type,
                         divide_up(matrix->rows, matrix->scale_rows), group_count(matrix));
}

struct stored_tensor packed_zeros_tensor(const struct packed_matrix *matrix)
{
    return stored_matrix(".weight_zero_point", TENSOR_I32, bits_words(matrix->rows, matrix->bits),
                         group_count(matrix));
}

static int64_t row_bytes(const struct packed_matrix *matrix)
{
    return packed_codes_tensor(matrix).bytes / matrix->rows;
}

static int64_t batch_rows(const struct packed_matrix *matrix)
{
    return max64(BATCH_BYTES / row_bytes(matrix), 1);
}

/* `line` is a row of the scales' tensor. */
static struct position scales_at(const struct packed_matrix *matrix, int64_t line)
{
    return position_after(matrix->scales,
                          line * group_count(matrix) * tensor_type_bytes(matrix->scale_type));
}

/* `row` is the first of a block. */
static struct position zeros_at(const struct packed_matrix *matrix, int64_t row)
{
    return position_after(matrix->zeros, 4 * bits_words(row, matrix->bits) * group_count(matrix));
}

/* ---- Writing. `buffer` has room for a batch of rows, and for a byte for each group of a block. */

static void pack_row(const struct packed_matrix *matrix, uint8_t *stored, const uint8_t *codes)
{
    int64_t columns = matrix->columns;
    int middle = 1 << (matrix->bits - 1);
    if (matrix->form != CODES_I8)
        bits_pack(stored, codes, columns, matrix->bits);
    for (int64_t k = 0; matrix->form == CODES_I8 && k < columns; k++)
        stored[k] = (uint8_t)(codes[k] - middle);
}

static enum quench_status write_codes(const struct packed_matrix *matrix,
                                      const struct quantized_rows *rows, uint8_t *buffer,
                                      struct quench_error *error)
{
    int64_t stride = row_bytes(matrix), batch = batch_rows(matrix);
    for (int64_t row = 0; row < rows->rows; row += batch) {
        int64_t count = min64(rows->rows - row, batch);
        for (int64_t i = 0; i < count; i++)
            pack_row(matrix, buffer + i * stride, rows->codes + (row + i) * matrix->columns);
        TRY(file_write(matrix->codes.file, matrix->codes.offset + (rows->first_row + row) * stride,
                       buffer, count * stride, error));
    }
    return QUENCH_OK;
}

static enum quench_status write_zeros(const struct packed_matrix *matrix,
                                      const struct quantized_rows *rows, uint8_t *buffer,
                                      struct quench_error *error)
{
    int64_t groups = group_count(matrix);
    for (int64_t row = 0; row < rows->rows; row += BLOCK_ROWS) {
        int64_t count = min64(rows->rows - row, BLOCK_ROWS),
                words = bits_words(count, matrix->bits);
        for (int64_t group = 0; group < groups; group++) {
            uint8_t column[BLOCK_ROWS] = {0}, stream[BLOCK_ROWS + BITS_SLACK];
            for (int64_t i = 0; i < count; i++)
                column[i] = (uint8_t)rows->zeros[(row + i) * groups + group];
            bits_pack(stream, column, BLOCK_ROWS, matrix->bits);
            for (int64_t word = 0; word < words; word++)
                memcpy(buffer + 4 * (word * groups + group), stream + 4 * word, 4);
        }
        TRY(file_write(matrix->zeros.file, zeros_at(matrix, rows->first_row + row).offset, buffer,
                       4 * words * groups, error));
    }
    return QUENCH_OK;
}

static enum quench_status write_small_scales(const struct packed_matrix *matrix,
                                             const struct quantized_rows *rows, uint8_t *buffer,
                                             struct quench_error *error)
{
    int64_t groups = group_count(matrix);
    bool powers = matrix->scale_type != TENSOR_F8_E4M3;
    float divisor = powers ? 1 : rows->units[0];
    for (int64_t row = 0; row < rows->rows; row += BLOCK_ROWS) {
        int64_t count = min64(rows->rows - row, BLOCK_ROWS) * groups;
        const float *scales = rows->scales + row * groups;
        for (int64_t i = 0; i < count; i++)
            buffer[i] =
                powers ? (uint8_t)(float_bits(scales[i]) >> 23) : e4m3_code(scales[i] * divisor);
        struct position to = scales_at(matrix, rows->first_row + row);
        TRY(file_write(to.file, to.offset, buffer, count, error));
    }
    return rows->first_row == 0 && !powers
               ? floats_write(matrix->divisor, ELEMENT_F32, &divisor, 1, error)
               : QUENCH_OK;
}

static enum quench_status write_scales(const struct packed_matrix *matrix,
                                       const struct quantized_rows *rows, uint8_t *buffer,
                                       struct quench_error *error)
{
    int64_t groups = group_count(matrix), step = matrix->scale_rows, first = rows->first_row;
    enum element type;
    if (!tensor_type_element(matrix->scale_type, &type))
        return write_small_scales(matrix, rows, buffer, error);
    if (step == 1)
        return floats_write(scales_at(matrix, first), type, rows->scales, rows->rows * groups,
                            error);
    for (int64_t row = round_up(first, step); row < first + rows->rows; row += step)
        TRY(floats_write(scales_at(matrix, row / step), type, rows->scales + (row - first) * groups,
                         groups, error));
    return QUENCH_OK;
}

static uint8_t *new_buffer(const struct packed_matrix *matrix, int64_t rows)
{
    int64_t code_bytes = min64(rows, batch_rows(matrix)) * row_bytes(matrix);
    return NEW(uint8_t, max64(code_bytes, BLOCK_ROWS * group_count(matrix)) + BITS_SLACK);
}

enum quench_status packed_write_rows(const struct packed_matrix *matrix,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    uint8_t *buffer = new_buffer(matrix, rows->rows);
    enum quench_status status =
        buffer ? write_scales(matrix, rows, buffer, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = write_codes(matrix, rows, buffer, error);
    if (status == QUENCH_OK && matrix->zeros.file)
        status = write_zeros(matrix, rows, buffer, error);
    free(buffer);
    return status;
}

/* ---- Reading ---- */

struct unpacker {
    const struct packed_matrix *matrix;
    struct grouping grouping;
    int64_t groups;
    int64_t first_line, lines; /* of the scales' tensor, for the current block */
    float *scales, *zeros;     /* [lines, G] */
    uint8_t *stored;           /* a batch of rows, or a block's parameters, as in the file */
    uint8_t *codes;            /* [K] */
    float divisor;
    float levels[256];      /* of small floats */
    float byte_scales[256]; /* what a scale of one byte stands for */
    float *values;          /* where the next row goes, or else: */
    struct code_rows to;
};

static enum quench_status load_scales(const struct unpacker *unpacker, struct quench_error *error)
{
    const struct packed_matrix *matrix = unpacker->matrix;
    struct position from = scales_at(matrix, unpacker->first_line);
    int64_t count = unpacker->lines * unpacker->groups;
    enum element type;
    if (tensor_type_element(matrix->scale_type, &type))
        return floats_read(from, type, unpacker->scales, count, error);
    TRY(position_read(from, unpacker->stored, count, error));
    for (int64_t i = 0; i < count; i++)
        unpacker->scales[i] = unpacker->byte_scales[unpacker->stored[i]];
    return QUENCH_OK;
}

static enum quench_status load_zeros(const struct unpacker *unpacker, struct quench_error *error)
{
    const struct packed_matrix *matrix = unpacker->matrix;
    const struct file *file = matrix->zeros.file;
    int64_t groups = unpacker->groups, lines = unpacker->lines, first = unpacker->first_line;
    if (!file || matrix->byte_zeros) {
        int middle = matrix->form == CODES_I8       ? BYTE_MIDDLE
                     : matrix->form == CODES_PACKED ? 1 << (matrix->bits - 1)
                                                    : 0;
        if (file)
            TRY(position_read(position_after(matrix->zeros, first * groups), unpacker->stored,
                              lines * groups, error));
        for (int64_t i = 0; i < lines * groups; i++)
            unpacker->zeros[i] = (float)(middle + (file ? (int8_t)unpacker->stored[i] : 0));
        return QUENCH_OK;
    }
    int64_t words = bits_words(lines, matrix->bits);
    TRY(position_read(zeros_at(matrix, first), unpacker->stored, 4 * words * groups, error));
    for (int64_t group = 0; group < groups; group++) {
        uint8_t column[BLOCK_ROWS], stream[BLOCK_ROWS + BITS_SLACK] = {0};
        for (int64_t word = 0; word < words; word++)
            memcpy(stream + 4 * word, unpacker->stored + 4 * (word * groups + group), 4);
        bits_unpack(column, stream, BLOCK_ROWS, matrix->bits);
        for (int64_t i = 0; i < lines; i++)
            unpacker->zeros[i * groups + group] = column[i];
    }
    return QUENCH_OK;
}

static enum quench_status load_block(struct unpacker *unpacker, int64_t block,
                                     struct quench_error *error)
{
    const struct packed_matrix *matrix = unpacker->matrix;
    int64_t end = min64(block + BLOCK_ROWS, matrix->rows);
    unpacker->first_line = block / matrix->scale_rows;
    unpacker->lines = divide_up(end, matrix->scale_rows) - unpacker->first_line;
    TRY(load_scales(unpacker, error));
    return load_zeros(unpacker, error);
}

static void decode_floats(const struct unpacker *unpacker, const float *scales, float *values)
{
    int64_t columns = unpacker->matrix->columns, size = unpacker->matrix->group_size;
    for (int64_t first = 0; first < columns; first += size) {
        float scale = *scales++;
        for (int64_t k = first; k < min64(first + size, columns); k++)
            values[k] = unpacker->levels[unpacker->codes[k]] * scale;
    }
}

/* A byte's codes are counted from BYTE_MIDDLE here, and a grid's from its own middle. */
static void hand_over(struct unpacker *unpacker, const float *scales, const float *zeros)
{
    const struct packed_matrix *matrix = unpacker->matrix;
    struct code_rows *to = &unpacker->to;
    int excess = matrix->form == CODES_I8 ? BYTE_MIDDLE - (1 << (matrix->bits - 1)) : 0;
    memcpy(to->codes, unpacker->codes, (size_t)matrix->columns);
    for (int64_t k = 0; excess && k < matrix->columns; k++)
        to->codes[k] -= excess;
    to->codes += matrix->columns;
    for (int64_t i = 0; i < unpacker->groups; i++) {
        *to->scales++ = scales[i];
        *to->zeros++ = zeros[i] - (float)excess;
    }
    if (matrix->scale_type != TENSOR_F8_E4M3)
        return;
    *to->units++ = matrix->multiplies ? 1 / unpacker->divisor : unpacker->divisor;
    *to->units++ = 0;
}

static void unpack_row(struct unpacker *unpacker, const uint8_t *stored, int64_t row)
{
    const struct packed_matrix *matrix = unpacker->matrix;
    int64_t at = (row / matrix->scale_rows - unpacker->first_line) * unpacker->groups;
    if (matrix->form != CODES_I8)
        bits_unpack(unpacker->codes, stored, matrix->columns, matrix->bits);
    for (int64_t k = 0; matrix->form == CODES_I8 && k < matrix->columns; k++)
        unpacker->codes[k] = stored[k] ^ BYTE_MIDDLE;
    if (!unpacker->values) {
        hand_over(unpacker, unpacker->scales + at, unpacker->zeros + at);
        return;
    }
    if (matrix->form >= CODES_E4M3)
        decode_floats(unpacker, unpacker->scales + at, unpacker->values);
    else
        grouping_decode_row(&unpacker->grouping, unpacker->values, unpacker->codes,
                            unpacker->scales + at, unpacker->zeros + at);
    unpacker->values += matrix->columns;
}

static void fill_tables(struct unpacker *unpacker)
{
    const struct packed_matrix *matrix = unpacker->matrix;
    for (int i = 0; i < COUNT_OF(unpacker->levels); i++) {
        uint8_t byte = (uint8_t)i;
        unpacker->levels[i] = matrix->form == CODES_E2M1   ? e2m1_value(byte)
                              : matrix->form == CODES_E5M2 ? f16_to_float((uint16_t)(i << 8))
                                                           : e4m3_value(byte);
        unpacker->byte_scales[i] = matrix->scale_type != TENSOR_F8_E4M3 ? e8m0_value(byte)
                                   : matrix->multiplies ? e4m3_value(byte) * unpacker->divisor
                                                        : e4m3_value(byte) / unpacker->divisor;
    }
}

static enum quench_status unpack_rows(struct unpacker *unpacker, int64_t first_row, int64_t end,
                                      struct quench_error *error)
{
    const struct packed_matrix *matrix = unpacker->matrix;
    int64_t stride = row_bytes(matrix);
    TRY(grouping_load(&unpacker->grouping, matrix->column_groups, error));
    if (matrix->divisor.file)
        TRY(floats_read(matrix->divisor, ELEMENT_F32, &unpacker->divisor, 1, error));
    fill_tables(unpacker);
    for (int64_t row = first_row; row < end;) {
        int64_t block = row - row % BLOCK_ROWS;
        if (row == first_row || row == block)
            TRY(load_block(unpacker, block, error));
        int64_t count = min64(min64(end, block + BLOCK_ROWS) - row, batch_rows(matrix));
        TRY(position_read(position_after(matrix->codes, row * stride), unpacker->stored,
                          count * stride, error));
        for (int64_t i = 0; i < count; i++, row++)
            unpack_row(unpacker, unpacker->stored + i * stride, row);
    }
    return QUENCH_OK;
}

enum quench_status packed_read(const struct packed_matrix *stack, struct packed_request request,
                               struct quench_error *error)
{
    struct packed_matrix matrix = *stack;
    matrix.codes.offset += request.slab * packed_codes_tensor(stack).bytes;
    matrix.scales.offset += stack->one_scale ? 0 : request.slab * packed_scales_tensor(stack).bytes;
    int64_t groups = group_count(stack);
    struct unpacker unpacker = {
        .matrix = &matrix,
        .grouping = {matrix.columns, matrix.group_size, NULL},
        .groups = groups,
        .scales = NEW(float, groups *BLOCK_ROWS),
        .zeros = NEW(float, groups *BLOCK_ROWS),
        .stored = new_buffer(stack, BLOCK_ROWS),
        .codes = NEW(uint8_t, matrix.columns + BITS_SLACK),
        .divisor = 1,
        .values = request.values,
        .to = request.codes,
    };
    enum quench_status status =
        unpacker.scales && unpacker.zeros && unpacker.stored && unpacker.codes
            ? unpack_rows(&unpacker, request.first_row, request.first_row + request.rows, error)
            : FAIL_MEMORY(error);
    free(unpacker.grouping.table);
    free(unpacker.scales);
    free(unpacker.zeros);
    free(unpacker.stored);
    free(unpacker.codes);
    return status;
}

enum code_form packed_form_of(const struct tensor *codes)
{
    if (codes->type == TENSOR_F8_E4M3 || codes->type == TENSOR_F8_E5M2)
        return codes->type == TENSOR_F8_E4M3 ? CODES_E4M3 : CODES_E5M2;
    return codes->type == TENSOR_I8   ? CODES_I8
           : codes->type == TENSOR_U8 ? CODES_E2M1
                                      : CODES_PACKED;
}

struct packed_matrix packed_matrix_of(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      const struct position *pieces)
{
    const struct checkpoint *stored = &folder->stored;
    const struct source_scheme *scheme = packed->scheme;
    const int *tensors = packed->tensors;
    return (struct packed_matrix){
        .rows = packed->rows,
        .columns = packed->columns,
        .scale_rows = scheme->scale_rows ? scheme->scale_rows : packed->rows,
        .group_size = grid_group_size(&scheme->grid, packed->columns),
        .form = packed_form_of(&stored->tensors[tensors[PACKED_CODES]]),
        .bits = scheme->grid.bits,
        .scale_type = stored->tensors[tensors[PACKED_SCALES]].type,
        .codes = pieces[PACKED_CODES],
        .scales = pieces[PACKED_SCALES],
        .zeros = pieces[PACKED_ZEROS],
        .divisor = pieces[PACKED_DIVISOR],
        .column_groups = pieces[PACKED_COLUMN_GROUPS],
        .byte_zeros = tensors[PACKED_ZEROS] != NONE &&
                      stored->tensors[tensors[PACKED_ZEROS]].type == TENSOR_I8,
        .one_scale = tensor_elements(&stored->tensors[tensors[PACKED_SCALES]]) == 1,
    };
}
