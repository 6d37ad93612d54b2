/* A checkpoint as a source of weights, with experts cut from their stacks. */
#include "engine/base/numbers.h"
#include "engine/model/precision.h"

enum { RUN_LENGTH = 1024 };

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
    const struct tensor *tensor = &source->model->checkpoint.tensors[module->tensor];
    int64_t columns = module->about.columns, stored = tensor->shape[tensor->rank - 1];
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

void model_read_ahead(const struct quench_model *model, int module)
{
    const struct module *matrix = &model->modules[module];
    const struct tensor *tensor = &model->checkpoint.tensors[matrix->tensor];
    int64_t row_bytes = matrix->about.columns * tensor_type_bytes(tensor->type);
    if (tensor->shard >= 0 && !matrix->source)
        file_read_ahead(&checkpoint_stored(&model->checkpoint)->shards[tensor->shard],
                        tensor->offset + matrix->first_row * row_bytes,
                        matrix->about.rows * row_bytes);
}
