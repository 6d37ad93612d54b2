#include "engine/formats/gguf/matrix.h"

#include <stdio.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/blocks.h"

/* No type takes over 34 bytes for 32 weights, even with its row scales. */
enum { CHUNK_WEIGHTS = 1 << 16, CHUNK_BYTES = CHUNK_WEIGHTS / 32 * 34 };

struct gguf_matrix gguf_matrix_of(const struct quench_model *model, const struct file *file,
                                  const struct gguf_tensor *tensor, struct slab slab)
{
    const struct quench_module *about = &model->modules[slab.module].about;
    return (struct gguf_matrix){
        {file, tensor->offset + slab.start * gguf_row_bytes(tensor->type, about->columns)},
        tensor->type,
        about->columns,
        gguf_row_order(model, about->layer, about->role),
        slab.first,
        .rows = slab.rows};
}

struct position gguf_scale_of(const struct gguf *gguf, const struct gguf_tensor *weight,
                              int64_t matrix)
{
    char name[GGUF_NAME_ROOM];
    if (!string_ends_with(weight->name, ".weight") ||
        gguf_scales_are_gains(gguf_text(gguf, "general.architecture", ""), weight->name))
        return (struct position){0};
    snprintf(name, sizeof name, "%.*sscale", (int)(strlen(weight->name) - strlen("weight")),
             weight->name);
    const struct gguf_tensor *found = gguf_tensor(gguf, name);
    if (!found || found->type != GGUF_F32 ||
        gguf_tensor_elements(found) != weight->shape[2] * weight->shape[3])
        return (struct position){0};
    return (struct position){&gguf->parts[found->part], found->offset + 4 * matrix};
}

enum quench_status gguf_apply_scale(struct position scale, float *values, int64_t count,
                                    struct quench_error *error)
{
    float factor;
    if (!scale.file)
        return QUENCH_OK;
    TRY(floats_read(scale, ELEMENT_F32, &factor, 1, error));
    for (int64_t i = 0; i < count; i++)
        values[i] *= factor;
    return QUENCH_OK;
}

/* Rows that lie together in the file: the caller's from `row` on, and so many weights. */
struct run {
    int64_t row, rows, count;
    struct position position;
};

/* Moves `run`, which starts as {0}, on within the `rows` from `first_row` on. False at the end. */
static bool next_run(const struct gguf_matrix *matrix, int64_t first_row, int64_t rows,
                     struct run *run)
{
    while ((run->row += run->rows) < rows) {
        int64_t at = permutation_apply(&matrix->order, first_row + run->row) - matrix->first;
        run->rows = permutation_run(&matrix->order, first_row + run->row, rows - run->row);
        if (at < 0)
            run->rows = min64(run->rows, -at);
        if (at < 0 || at >= matrix->rows)
            continue;
        run->count = min64(run->rows, matrix->rows - at) * matrix->columns;
        run->position =
            position_after(matrix->start, at * gguf_row_bytes(matrix->type, matrix->columns));
        return true;
    }
    return false;
}

static enum quench_status read_chunk(struct position from, enum gguf_type type, int64_t columns,
                                     int64_t first, float *values, int64_t count,
                                     struct quench_error *error)
{
    uint8_t bytes[CHUNK_BYTES], earlier[sizeof(float)] = {0};
    const uint8_t *next = bytes, *row_scale = earlier;
    int scale_bytes = gguf_traits(type)->row_scale;
    TRY(position_read(position_after(from, gguf_run_bytes(type, columns, 0, first)), bytes,
                      gguf_run_bytes(type, columns, first, count), error));
    if (scale_bytes && first % columns)
        TRY(position_read(position_after(from, first / columns * gguf_row_bytes(type, columns)),
                          earlier, scale_bytes, error));
    for (int64_t at = first, part; at < first + count; at += part) {
        bool starts = scale_bytes && at % columns == 0;
        part = scale_bytes ? min64(columns - at % columns, first + count - at) : count;
        row_scale = starts ? next : row_scale;
        gguf_decode(type, row_scale, next + (starts ? scale_bytes : 0), part, values + at - first);
        next += gguf_run_bytes(type, columns, at, part);
    }
    return QUENCH_OK;
}

enum quench_status gguf_read_floats(struct position from, enum gguf_type type, int64_t columns,
                                    int64_t first, float *values, int64_t count,
                                    struct quench_error *error)
{
    enum element element;
    if (gguf_type_element(type, &element))
        return floats_read(position_after(from, first * element_bytes(element)), element, values,
                           count, error);
    for (int64_t done = 0; done < count; done += CHUNK_WEIGHTS)
        TRY(read_chunk(from, type, columns, first + done, values + done,
                       min64(count - done, CHUNK_WEIGHTS), error));
    return QUENCH_OK;
}

enum quench_status gguf_matrix_read(const struct gguf_matrix *matrix, int64_t first_row,
                                    int64_t rows, void *values, enum element type,
                                    struct quench_error *error)
{
    for (struct run run = {0}; next_run(matrix, first_row, rows, &run);) {
        void *to = (char *)values + run.row * matrix->columns * element_bytes(type);
        TRY(type == ELEMENT_F32 ? gguf_read_floats(run.position, matrix->type, matrix->columns, 0,
                                                   to, run.count, error)
                                : file_read(run.position.file, run.position.offset, to,
                                            run.count * element_bytes(type), error));
        TRY(gguf_apply_scale(matrix->scale, to, run.count, error));
    }
    return QUENCH_OK;
}

enum quench_status gguf_matrix_write_codes(const struct gguf_matrix *matrix,
                                           const struct quantized_rows *rows,
                                           struct quench_error *error)
{
    uint8_t bytes[CHUNK_BYTES];
    if (matrix->scale.file)
        TRY(floats_write(matrix->scale, ELEMENT_F32, &(float){1 / rows->units[0]}, 1, error));
    for (struct run run = {0}; next_run(matrix, rows->first_row, rows->rows, &run);) {
        for (int64_t done = 0; done < run.count; done += CHUNK_WEIGHTS) {
            int64_t part = min64(run.count - done, CHUNK_WEIGHTS);
            gguf_pack(matrix->type, rows, matrix->columns, run.row * matrix->columns + done, part,
                      bytes);
            TRY(file_write(
                run.position.file,
                run.position.offset + gguf_run_bytes(matrix->type, matrix->columns, 0, done), bytes,
                gguf_run_bytes(matrix->type, matrix->columns, done, part), error));
        }
    }
    return QUENCH_OK;
}

enum quench_status gguf_matrix_write_floats(const struct gguf_matrix *matrix, int64_t first_row,
                                            int64_t rows, const void *values, enum element type,
                                            struct quench_error *error)
{
    enum element stored = ELEMENT_F32;
    gguf_type_element(matrix->type, &stored);
    for (struct run run = {0}; next_run(matrix, first_row, rows, &run);) {
        const void *from = (const char *)values + run.row * matrix->columns * element_bytes(type);
        TRY(type == stored ? file_write(run.position.file, run.position.offset, from,
                                        run.count * element_bytes(type), error)
                           : floats_write(run.position, stored, from, run.count, error));
    }
    return QUENCH_OK;
}
