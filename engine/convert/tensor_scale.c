#include "engine/convert/tensor_scale.h"

#include "engine/base/numbers.h"
#include "engine/model/modules.h"
#include "kernels/grid_fit.h"

/* In each of the types, magnitudes order as their bits do. */
static float absmax_of(const void *values, enum element type, int64_t count)
{
    if (type == ELEMENT_F32) {
        struct grid_range range = {0};
        for (int64_t i = 0; i < count; i++)
            range = grid_range_include(range, ((const float *)values)[i]);
        return grid_range_absmax(range);
    }
    uint16_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        uint16_t size = ((const uint16_t *)values)[i] & 0x7fffU;
        largest = size > largest ? size : largest;
    }
    return type == ELEMENT_BF16 ? bf16_to_float(largest) : f16_to_float(largest);
}

static float largest_weight(struct worker *worker, const struct weight_source *source, int module)
{
    const struct quench_module *about = &source->model->modules[module].about;
    int64_t step = worker->staging_bytes / (about->columns * (int64_t)sizeof(float));
    float largest = 0;
    for (int64_t row = 0; row < about->rows && worker_ready(worker); row += step) {
        int64_t rows = min64(step, about->rows - row);
        enum element type = ELEMENT_F32;
        worker->status = weights_read_rows(source, module, row, rows, worker->host_staging, &type,
                                           worker->error);
        float size = absmax_of(worker->host_staging, type, rows * about->columns);
        largest = size > largest ? size : largest;
    }
    return largest;
}

float tensor_scale_find(struct worker *worker, const struct weight_source *source, int module,
                        const struct grid *grid)
{
    if (grid->scaling != SCALING_E4M3 && grid->scaling != SCALING_TENSOR)
        return 0;
    float largest = 0;
    for (int other = NONE; (other = modules_next_joined(source->model, module, other)) != NONE;) {
        float size = largest_weight(worker, source, other);
        largest = size > largest ? size : largest;
    }
    return grid->scaling == SCALING_TENSOR ? stored_scale(grid->scale_type, largest / E4M3_LARGEST)
                                           : grid_tensor_scale(largest);
}
