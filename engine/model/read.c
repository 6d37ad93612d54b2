/* A checkpoint as a source of weights: experts cut from their stacks, FP8 block scales applied. */
#include <math.h>

#include "engine/base/numbers.h"

#include "engine/model/precision.h"

enum { SCALES_AT_ONCE = 256, RUN_LENGTH = 1024 };

/* The scales last read. Consecutive rows mostly share them. */
struct scale_window {
    int64_t first, count;
    float values[SCALES_AT_ONCE];
};

/* Scales stored as bytes are powers of two. */
static enum quench_status load_scales(const struct checkpoint *checkpoint, int scales,
                                      int64_t first, struct scale_window *window,
                                      struct quench_error *error)
{
    const struct tensor *about = &checkpoint->tensors[scales];
    window->first = first;
    window->count = min64(SCALES_AT_ONCE, tensor_elements(about) - first);
    if (about->type != TENSOR_U8)
        return checkpoint_read_floats(checkpoint, scales, first, window->values, window->count,
                                      error);
    uint8_t exponents[SCALES_AT_ONCE];
    TRY(checkpoint_read(checkpoint, scales, first, exponents, window->count, error));
    for (int64_t i = 0; i < window->count; i++)
        window->values[i] = ldexpf(1, exponents[i] - 127);
    return QUENCH_OK;
}

/* The tensor is [.., rows, columns], and its scales [.., blocks down, blocks across]. */
static enum quench_status apply_scales(const struct quench_model *model, int tensor, int64_t first,
                                       float *values, int64_t count, struct quench_error *error)
{
    const struct tensor *about = &model->checkpoint.tensors[tensor];
    int64_t rows = about->shape[about->rank - 2], columns = about->shape[about->rank - 1];
    int64_t down = divide_up(rows, model->block_rows);
    int64_t across = divide_up(columns, model->block_columns);
    struct scale_window window = {0};
    for (int64_t done = 0; done < count;) {
        int64_t row = (first + done) / columns, column = (first + done) % columns;
        int64_t block = (row / rows * down + row % rows / model->block_rows) * across +
                        column / model->block_columns;
        if (block < window.first || block >= window.first + window.count)
            TRY(load_scales(&model->checkpoint, model->uses[tensor].block_scales, block, &window,
                            error));
        float scale = window.values[block - window.first];
        int64_t left =
            min64(model->block_columns - column % model->block_columns, columns - column);
        for (int64_t end = min64(done + left, count); done < end; done++)
            values[done] *= scale;
    }
    return QUENCH_OK;
}

static enum quench_status read_scaled(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    TRY(weights_read_floats(source->inner, tensor, first, values, count, error));
    if (source->model->uses[tensor].block_scales == NONE)
        return QUENCH_OK;
    return apply_scales(source->model, tensor, first, values, count, error);
}

static enum quench_status read_stored(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    return checkpoint_read_floats(&source->model->checkpoint, tensor, first, values, count, error);
}

/* `type` is the tensor's own, or else f32. */
static enum quench_status read_elements(const struct weight_source *source, int tensor,
                                        int64_t first, enum element type, void *values,
                                        int64_t count, struct quench_error *error)
{
    if (type == ELEMENT_F32)
        return weights_read_floats(source, tensor, first, values, count, error);
    return checkpoint_read(&source->model->checkpoint, tensor, first * element_bytes(type), values,
                           count * element_bytes(type), error);
}

/* Each column of the module is a stored row. */
static enum quench_status read_transposed(const struct weight_source *source,
                                          const struct module *module, int64_t first_row,
                                          int64_t rows, enum element type, void *values,
                                          struct quench_error *error)
{
    int64_t columns = module->about.columns,
            stored = source->model->checkpoint.tensors[module->tensor].shape[2];
    int64_t within = module->first_row % stored,
            start = (module->first_row - within) * columns + within + first_row;
    union {
        float floats[RUN_LENGTH];
        uint16_t halves[RUN_LENGTH];
    } run = {0};
    for (int64_t row = 0; row < rows; row += RUN_LENGTH) {
        int64_t count = min64(RUN_LENGTH, rows - row);
        for (int64_t column = 0; column < columns; column++) {
            TRY(read_elements(source, module->tensor, start + column * stored + row, type, &run,
                              count, error));
            for (int64_t i = 0, to = row * columns + column; i < count; i++, to += columns) {
                if (type == ELEMENT_F32)
                    ((float *)values)[to] = run.floats[i];
                else
                    ((uint16_t *)values)[to] = run.halves[i];
            }
        }
    }
    return QUENCH_OK;
}

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct module *matrix = &source->model->modules[module];
    int64_t columns = matrix->about.columns;
    if (!tensor_type_element(source->model->checkpoint.tensors[matrix->tensor].type, type))
        *type = ELEMENT_F32;
    if (matrix->transposed)
        return read_transposed(source, matrix, first_row, rows, *type, values, error);
    return read_elements(source, matrix->tensor, (matrix->first_row + first_row) * columns, *type,
                         values, rows * columns, error);
}

struct weight_source weights_of_checkpoint(const struct quench_model *model)
{
    return (struct weight_source){model, .read_rows = read_rows, .read_floats = read_stored};
}

struct weight_source weights_with_block_scales(const struct weight_source *stored)
{
    return (struct weight_source){stored->model, stored, .read_rows = read_rows,
                                  .read_floats = read_scaled};
}

void model_read_ahead(const struct quench_model *model, int module)
{
    const struct module *matrix = &model->modules[module];
    const struct tensor *tensor = &model->checkpoint.tensors[matrix->tensor];
    int64_t row_bytes = matrix->about.columns * tensor_type_bytes(tensor->type);
    if (tensor->shard >= 0)
        file_read_ahead(&model->checkpoint.shards[tensor->shard],
                        tensor->offset + matrix->first_row * row_bytes,
                        matrix->about.rows * row_bytes);
}
