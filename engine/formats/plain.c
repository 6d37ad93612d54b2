#include "engine/formats/plain.h"

#include "engine/base/floats.h"
#include "engine/base/numbers.h"

/* LANES is the fixed length of the loops that the compiler is to vectorise. */
enum { LANES = 16, WRITE_ELEMENTS = 32 * 1024, COLUMN_ELEMENTS = 1024, BATCH_ELEMENTS = 1 << 18 };

enum { NO_DESCRIPTOR = -1 };

struct position position_of_tensor(struct tensor_file *file, const struct checkpoint *checkpoint,
                                   int tensor)
{
    const struct tensor *about = &checkpoint->tensors[tensor];
    *file = (struct tensor_file){{(char *)about->name, NO_DESCRIPTOR}, checkpoint, tensor};
    return (struct position){&file->file, 0};
}

enum quench_status position_read(struct position from, void *bytes, int64_t count,
                                 struct quench_error *error)
{
    if (from.file->descriptor != NO_DESCRIPTOR)
        return file_read(from.file, from.offset, bytes, count, error);
    const struct tensor_file *own = (const struct tensor_file *)from.file;
    return checkpoint_read(own->checkpoint, own->tensor, from.offset, bytes, count, error);
}

bool floats_fit(const float *values, enum element type, int64_t count)
{
    /* The bits of the least magnitude that rounds to infinity. NaNs lie above. */
    static const uint32_t overflow[] = {
        [ELEMENT_F32] = 0x7f800000U, [ELEMENT_BF16] = 0x7f7f8000U, [ELEMENT_F16] = 0x477ff000U};
    uint32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t magnitude = float_bits(values[i]) & 0x7fffffffU;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest < overflow[type];
}

static void narrow(uint16_t *halves, enum element type, const float *values, int64_t count)
{
    int64_t i = 0;
    for (; type == ELEMENT_BF16 && i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            halves[i + lane] = float_to_bf16(values[i + lane]);
    for (; i < count; i++)
        halves[i] = type == ELEMENT_BF16 ? float_to_bf16(values[i]) : float_to_f16(values[i]);
}

enum quench_status floats_write(struct position to, enum element type, const float *values,
                                int64_t count, struct quench_error *error)
{
    if (type == ELEMENT_F32)
        return file_write(to.file, to.offset, values, 4 * count, error);
    uint16_t halves[WRITE_ELEMENTS];
    for (int64_t done = 0; done < count; done += WRITE_ELEMENTS) {
        int64_t part = min64(count - done, WRITE_ELEMENTS);
        narrow(halves, type, values + done, part);
        TRY(file_write(to.file, to.offset + 2 * done, halves, 2 * part, error));
    }
    return QUENCH_OK;
}

enum quench_status floats_read(struct position from, enum element type, float *values,
                               int64_t count, struct quench_error *error)
{
    TRY(position_read(from, values, count * element_bytes(type), error));
    floats_widen(values, type, count);
    return QUENCH_OK;
}

struct plain_matrix plain_alone(const struct quench_model *model, int module, struct position start,
                                enum element type)
{
    return (struct plain_matrix){start, type, model->modules[module].about.columns, 0};
}

struct plain_matrix plain_inside(const struct quench_model *model, int module,
                                 struct position start, enum element type)
{
    const struct module *source = &model->modules[module];
    struct plain_matrix matrix = plain_alone(model, module, start, type);
    int64_t within = 0; /* rows before the module's in its own [columns, rows] slab */
    if (source->transposed) {
        const struct tensor *tensor = &model->checkpoint.tensors[source->tensor];
        matrix.column_stride = tensor->shape[tensor->rank - 1];
        within = source->first_row % matrix.column_stride;
    }
    matrix.start.offset +=
        ((source->first_row - within) * matrix.columns + within) * element_bytes(type);
    return matrix;
}

static struct position position_of(const struct plain_matrix *matrix, int64_t row, int64_t column)
{
    int64_t index = matrix->column_stride ? column * matrix->column_stride + row
                                          : row * matrix->columns + column;
    return position_after(matrix->start, index * element_bytes(matrix->type));
}

struct piece plain_piece(const struct plain_matrix *matrix, int64_t rows)
{
    int64_t last = position_of(matrix, rows - 1, matrix->columns - 1).offset;
    return (struct piece){matrix->start.offset,
                          last + element_bytes(matrix->type) - matrix->start.offset};
}

int64_t plain_batch_rows(int64_t columns)
{
    return max64(BATCH_ELEMENTS / max64(columns, 1), 1);
}

enum quench_status plain_write_rows(const struct plain_matrix *matrix, int64_t first_row,
                                    int64_t rows, const float *values, struct quench_error *error)
{
    if (!matrix->column_stride)
        return floats_write(position_of(matrix, first_row, 0), matrix->type, values,
                            rows * matrix->columns, error);
    float run[COLUMN_ELEMENTS];
    for (int64_t row = 0; row < rows; row += COLUMN_ELEMENTS) {
        int64_t count = min64(rows - row, COLUMN_ELEMENTS);
        for (int64_t column = 0; column < matrix->columns; column++) {
            for (int64_t i = 0; i < count; i++)
                run[i] = values[(row + i) * matrix->columns + column];
            TRY(floats_write(position_of(matrix, first_row + row, column), matrix->type, run, count,
                             error));
        }
    }
    return QUENCH_OK;
}

static enum quench_status read_transposed(const struct plain_matrix *matrix, int64_t first_row,
                                          int64_t rows, float *values, struct quench_error *error)
{
    float run[COLUMN_ELEMENTS];
    for (int64_t row = 0; row < rows; row += COLUMN_ELEMENTS) {
        int64_t count = min64(rows - row, COLUMN_ELEMENTS);
        for (int64_t column = 0; column < matrix->columns; column++) {
            TRY(floats_read(position_of(matrix, first_row + row, column), matrix->type, run, count,
                            error));
            for (int64_t i = 0; i < count; i++)
                values[(row + i) * matrix->columns + column] = run[i];
        }
    }
    return QUENCH_OK;
}

enum quench_status plain_read_rows(const struct plain_matrix *matrix, int64_t first_row,
                                   int64_t rows, void *values, enum element *type,
                                   struct quench_error *error)
{
    *type = matrix->column_stride ? ELEMENT_F32 : matrix->type;
    if (matrix->column_stride)
        return read_transposed(matrix, first_row, rows, values, error);
    return position_read(position_of(matrix, first_row, 0), values,
                         rows * matrix->columns * element_bytes(matrix->type), error);
}
