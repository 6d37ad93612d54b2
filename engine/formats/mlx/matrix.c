#include "engine/formats/mlx/matrix.h"

#include "engine/base/memory.h"
#include "engine/formats/bits.h"
#include "kernels/grid_codes.h"

enum { BATCH_WEIGHTS = 1 << 17, SMALLEST_GROUP = 32, LARGEST_GROUP = 128 };

/* Rows that lie together in one half's tensors. */
struct batch {
    const struct mlx_matrix *matrix;
    const struct position *pieces; /* the half's */
    int64_t stored_row, count;
    int64_t row; /* of the first among the caller's, in which they are `halves` apart */
    int64_t groups;
    uint8_t *bytes;
    float *floats; /* weights; or scales, and then biases */
};

typedef enum quench_status batch_step(const struct batch *batch, void *context,
                                      struct quench_error *error);

int64_t mlx_row_bytes(struct mlx_storage storage, int64_t columns, int piece)
{
    if (piece == MLX_WEIGHT)
        return storage.bits ? columns * storage.bits / 8 : columns * element_bytes(storage.type);
    return columns / storage.group * (storage.fp4 ? 1 : element_bytes(storage.type));
}

static int64_t row_bytes(const struct batch *batch, int piece)
{
    return mlx_row_bytes(batch->matrix->storage, batch->matrix->columns, piece);
}

static struct position start_of(const struct batch *batch, int piece)
{
    return position_after(batch->pieces[piece], batch->stored_row * row_bytes(batch, piece));
}

static int64_t callers_row(const struct batch *batch, int64_t index)
{
    return batch->row + index * batch->matrix->halves;
}

static enum quench_status in_batches(const struct mlx_matrix *matrix, int64_t first_row,
                                     int64_t rows, batch_step *step, void *context,
                                     struct quench_error *error)
{
    struct mlx_storage storage = matrix->storage;
    int64_t halves = matrix->halves, most = min64(rows, max64(BATCH_WEIGHTS / matrix->columns, 1));
    struct batch batch = {matrix, .groups = storage.bits ? matrix->columns / storage.group : 0};
    int64_t floats = most * (storage.bits ? 2 * batch.groups : matrix->columns);
    batch.floats = malloc((size_t)(4 * floats + most * matrix->columns + BITS_SLACK));
    if (!batch.floats)
        return FAIL_MEMORY(error);
    batch.bytes = (uint8_t *)(batch.floats + floats);
    enum quench_status status = QUENCH_OK;
    for (int64_t start = 0; start < halves; start++) {
        batch.pieces = matrix->pieces + (first_row + start) % halves * mlx_piece_count(storage);
        for (batch.row = start; batch.row < rows && status == QUENCH_OK;
             batch.row += most * halves) {
            batch.stored_row = (first_row + batch.row) / halves;
            batch.count = min64(most, divide_up(rows - batch.row, halves));
            status = step(&batch, context, error);
        }
    }
    free(batch.floats);
    return status;
}

/* ---- Writing ---- */

/* `values` is the caller's [rows, width]. */
static enum quench_status write_piece(const struct batch *batch, int piece, const float *values,
                                      int64_t width, struct quench_error *error)
{
    struct position to = start_of(batch, piece);
    int64_t count = batch->count * width;
    for (int64_t i = 0; i < batch->count; i++)
        memcpy(batch->floats + i * width, values + callers_row(batch, i) * width,
               (size_t)width * sizeof *values);
    if (!batch->matrix->storage.fp4)
        return floats_write(to, batch->matrix->storage.type, batch->floats, count, error);
    for (int64_t i = 0; i < count; i++)
        batch->bytes[i] = (uint8_t)(float_bits(batch->floats[i]) >> 23);
    return file_write(to.file, to.offset, batch->bytes, count, error);
}

static enum quench_status write_codes(const struct batch *batch, void *context,
                                      struct quench_error *error)
{
    const struct quantized_rows *rows = context;
    const struct mlx_matrix *matrix = batch->matrix;
    int64_t bytes = row_bytes(batch, MLX_WEIGHT);
    for (int64_t i = 0; i < batch->count; i++)
        bits_pack(batch->bytes + i * bytes, rows->codes + callers_row(batch, i) * matrix->columns,
                  matrix->columns, matrix->storage.bits);
    struct position to = start_of(batch, MLX_WEIGHT);
    TRY(file_write(to.file, to.offset, batch->bytes, batch->count * bytes, error));
    TRY(write_piece(batch, MLX_SCALES, rows->scales, batch->groups, error));
    return matrix->storage.fp4 ? QUENCH_OK
                               : write_piece(batch, MLX_BIASES, rows->zeros, batch->groups, error);
}

enum quench_status mlx_matrix_write(const struct mlx_matrix *matrix,
                                    const struct quantized_rows *rows, struct quench_error *error)
{
    return in_batches(matrix, rows->first_row, rows->rows, write_codes, (void *)rows, error);
}

static enum quench_status write_floats(const struct batch *batch, void *context,
                                       struct quench_error *error)
{
    return write_piece(batch, MLX_WEIGHT, context, batch->matrix->columns, error);
}

enum quench_status mlx_matrix_write_floats(const struct mlx_matrix *matrix, int64_t first_row,
                                           int64_t rows, const float *values,
                                           struct quench_error *error)
{
    return in_batches(matrix, first_row, rows, write_floats, (void *)values, error);
}

/* ---- Reading ---- */

static enum quench_status read_floats(const struct batch *batch, void *context,
                                      struct quench_error *error)
{
    int64_t columns = batch->matrix->columns;
    TRY(floats_read(start_of(batch, MLX_WEIGHT), batch->matrix->storage.type, batch->floats,
                    batch->count * columns, error));
    for (int64_t i = 0; i < batch->count; i++)
        memcpy((float *)context + callers_row(batch, i) * columns, batch->floats + i * columns,
               (size_t)columns * sizeof(float));
    return QUENCH_OK;
}

static enum quench_status read_parameters(const struct batch *batch, struct quench_error *error)
{
    struct mlx_storage storage = batch->matrix->storage;
    int64_t count = batch->count * batch->groups;
    if (!storage.fp4) {
        TRY(floats_read(start_of(batch, MLX_SCALES), storage.type, batch->floats, count, error));
        return floats_read(start_of(batch, MLX_BIASES), storage.type, batch->floats + count, count,
                           error);
    }
    TRY(position_read(start_of(batch, MLX_SCALES), batch->bytes, count, error));
    for (int64_t i = 0; i < count; i++)
        batch->floats[i] = e8m0_value(batch->bytes[i]);
    return QUENCH_OK;
}

/* Loops of fixed length are vectorised. */
static void decode_group(float *restrict values, const uint8_t *stream, struct mlx_storage storage,
                         float scale, float bias)
{
    uint8_t codes[LARGEST_GROUP + BITS_SLACK] = {0};
    bits_unpack(codes, stream, storage.group, storage.bits);
    for (int first = 0; first < storage.group; first += SMALLEST_GROUP) {
        if (storage.fp4)
            for (int k = 0; k < SMALLEST_GROUP; k++)
                values[first + k] = e2m1_value(codes[first + k]) * scale;
        else
            for (int k = 0; k < SMALLEST_GROUP; k++)
                values[first + k] = (float)codes[first + k] * scale + bias;
    }
}

static enum quench_status read_codes(const struct batch *batch, void *context,
                                     struct quench_error *error)
{
    struct mlx_storage storage = batch->matrix->storage;
    TRY(read_parameters(batch, error));
    TRY(position_read(start_of(batch, MLX_WEIGHT), batch->bytes,
                      batch->count * row_bytes(batch, MLX_WEIGHT), error));
    const float *scales = batch->floats, *biases = scales + batch->count * batch->groups;
    for (int64_t row = 0, at = 0; row < batch->count; row++) {
        float *values = (float *)context + callers_row(batch, row) * batch->matrix->columns;
        for (int64_t group = 0; group < batch->groups; group++, at++)
            decode_group(values + group * storage.group,
                         batch->bytes + at * storage.group * storage.bits / 8, storage, scales[at],
                         storage.fp4 ? 0 : biases[at]);
    }
    return QUENCH_OK;
}

enum quench_status mlx_matrix_read(const struct mlx_matrix *matrix, int64_t first_row, int64_t rows,
                                   float *values, struct quench_error *error)
{
    return in_batches(matrix, first_row, rows, matrix->storage.bits ? read_codes : read_floats,
                      values, error);
}
