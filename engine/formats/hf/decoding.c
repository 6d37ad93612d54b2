/* A folder's quantized tensors as a source of weights. */
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/hf/unpacking.h"

enum { BATCH_FLOATS = 1 << 16 };

static enum quench_status read_slab(const struct packed_folder *folder,
                                    const struct packed_tensor *packed,
                                    struct packed_request request, struct quench_error *error)
{
    struct tensor_file files[MODULE_MAX_PIECES];
    struct position pieces[MODULE_MAX_PIECES] = {0};
    for (int i = 0; i < MODULE_MAX_PIECES; i++)
        if (packed->tensors[i] != NONE)
            pieces[i] = position_of_tensor(&files[i], &folder->stored, packed->tensors[i]);
    request.pieces = pieces;
    return request.rows ? packed->unpacking->read(folder, packed, request, error) : QUENCH_OK;
}

/* Elements `first` onward of the slab, or with `turned` of its transpose. */
static enum quench_status read_run(const struct packed_folder *folder,
                                   const struct packed_tensor *packed, int64_t slab, bool turned,
                                   int64_t first, int64_t count, float *values,
                                   struct quench_error *error)
{
    int64_t rows = packed->rows, columns = packed->columns,
            batch = divide_up(BATCH_FLOATS, columns);
    int64_t end = turned ? rows : divide_up(first + count, columns);
    float *buffer = NEW(float, batch *columns);
    enum quench_status status = buffer ? QUENCH_OK : FAIL_MEMORY(error);
    for (int64_t top = turned ? 0 : first / columns; status == QUENCH_OK && top < end;
         top += batch) {
        int64_t height = min64(batch, end - top);
        status = read_slab(folder, packed,
                           (struct packed_request){slab, top, height, .values = buffer}, error);
        int64_t right = turned ? divide_up(first + count, max64(rows, 1)) : columns;
        for (int64_t row = top; row < top + height; row++) {
            for (int64_t k = turned ? first / rows : 0; k < right; k++) {
                int64_t at = (turned ? k * rows + row : row * columns + k) - first;
                if (at >= 0 && at < count)
                    values[at] = buffer[(row - top) * columns + k];
            }
        }
    }
    free(buffer);
    return status;
}

enum quench_status packed_read_module(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      const struct module *module, struct packed_request request,
                                      struct quench_error *error)
{
    bool turned = module->transposed != packed->transposed;
    int64_t rows = turned ? packed->columns : packed->rows, width = module->about.columns;
    request.slab = module->first_row / rows;
    request.first_row += module->first_row % rows;
    return turned ? read_run(folder, packed, request.slab, true, request.first_row * width,
                             request.rows * width, request.values, error)
                  : read_slab(folder, packed, request, error);
}

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct module *matrix = &source->model->modules[module];
    const struct packed_tensor *packed =
        packed_of(source->context, &source->model->checkpoint, matrix->tensor);
    if (!packed)
        return weights_read_rows(source->inner, module, first_row, rows, values, type, error);
    *type = ELEMENT_F32;
    return packed_read_module(source->context, packed, matrix,
                              (struct packed_request){0, first_row, rows, .values = values}, error);
}

static enum quench_status read_codes(const struct weight_source *source, int module,
                                     int64_t first_row, int64_t rows, struct code_rows to,
                                     struct quench_error *error)
{
    const struct module *matrix = &source->model->modules[module];
    return packed_read_module(
        source->context, packed_of(source->context, &source->model->checkpoint, matrix->tensor),
        matrix, (struct packed_request){0, first_row, rows, .codes = to}, error);
}

static enum quench_status read_floats(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    const struct packed_tensor *packed =
        packed_of(source->context, &source->model->checkpoint, tensor);
    if (!packed)
        return weights_read_floats(source->inner, tensor, first, values, count, error);
    int64_t size = packed->rows * packed->columns;
    for (int64_t at = first, part; at < first + count; at += part) {
        part = min64(size - at % size, first + count - at);
        TRY(read_run(source->context, packed, at / size, packed->transposed, at % size, part,
                     values + (at - first), error));
    }
    return QUENCH_OK;
}

struct weight_source weights_unpacked(const struct weight_source *inner,
                                      const struct packed_folder *folder)
{
    return (struct weight_source){inner->model,
                                  inner,
                                  folder,
                                  .read_rows = read_rows,
                                  .read_floats = read_floats,
                                  .read_codes = read_codes};
}
