#include "engine/model/weights.h"

#include <assert.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/model/model.h"

enum quench_status weights_read_rows(const struct weight_source *source, int module,
                                     int64_t first_row, int64_t rows, void *values,
                                     enum element *type, struct quench_error *error)
{
    const struct quench_module *about = &source->model->modules[module].about;
    if (first_row < 0 || rows < 0 || first_row > about->rows - rows)
        return FAIL(error, QUENCH_FAILED, "cannot read past the rows of %s", about->name);
    while (!source->read_rows)
        source = source->inner;
    return source->read_rows(source, module, first_row, rows, values, type, error);
}

enum quench_status weights_read_f32_rows(const struct weight_source *source, int module,
                                         int64_t first_row, int64_t rows, float *values,
                                         struct quench_error *error)
{
    enum element type;
    TRY(weights_read_rows(source, module, first_row, rows, values, &type, error));
    floats_widen(values, type, rows * source->model->modules[module].about.columns);
    return QUENCH_OK;
}

enum quench_status weights_read_floats(const struct weight_source *source, int tensor,
                                       int64_t first, float *values, int64_t count,
                                       struct quench_error *error)
{
    assert(first + count <= tensor_elements(&source->model->checkpoint.tensors[tensor]));
    while (!source->read_floats)
        source = source->inner;
    return source->read_floats(source, tensor, first, values, count, error);
}

enum quench_status weights_read_tensor(const struct weight_source *source, int tensor,
                                       float *values, struct quench_error *error)
{
    int64_t count = tensor_elements(&source->model->checkpoint.tensors[tensor]);
    return weights_read_floats(source, tensor, 0, values, count, error);
}

enum quench_status weights_read_codes(const struct weight_source *source, int module,
                                      int64_t first_row, int64_t rows, struct code_rows to,
                                      struct quench_error *error)
{
    assert(source->model->modules[module].source->has_codes);
    while (!source->read_codes)
        source = source->inner;
    return source->read_codes(source, module, first_row, rows, to, error);
}

struct input_grid weights_input_grid(const struct weight_source *source, int module)
{
    while (source && !source->input_grid)
        source = source->inner;
    return source ? source->input_grid(source, module) : (struct input_grid){0};
}

enum quench_status weights_read_input_scale(const struct weight_source *source, int module,
                                            struct input_grid *inputs, struct quench_error *error)
{
    while (source && !source->read_input_scale)
        source = source->inner;
    return source ? source->read_input_scale(source, module, inputs, error) : QUENCH_OK;
}

struct cache_scales weights_cache_scales(const struct weight_source *source, int layer)
{
    while (source && !source->cache_scales)
        source = source->inner;
    return source ? source->cache_scales(source, layer) : (struct cache_scales){0};
}

void floats_widen(void *values, enum element type, int64_t count)
{
    if (type == ELEMENT_F32)
        return;
    for (int64_t i = count - 1; i >= 0; i--) {
        uint16_t half;
        memcpy(&half, (char *)values + 2 * i, sizeof half);
        float value = type == ELEMENT_BF16 ? bf16_to_float(half) : f16_to_float(half);
        memcpy((char *)values + 4 * i, &value, sizeof value);
    }
}
