#include "engine/probe/injected_error.h"

#include <math.h>

#include "engine/base/numbers.h"

enum { SAMPLED_ROWS = 64, NORM_LANES = 8 };

struct injected_error injected_error_open(struct arenas *arenas, const struct quench_model *model,
                                          int module)
{
    const struct quench_module *about = &model->modules[module].about;
    int64_t rows = min64(about->rows, SAMPLED_ROWS);
    return (struct injected_error){model, module, rows, about->columns,
                                   ARENAS_HOST(arenas, float, rows * about->columns)};
}

/* Several sums at once, which the compiler can keep in one vector. */
static float norm_of(const float *values, int64_t count)
{
    float sums[NORM_LANES] = {0}, sum = 0;
    int64_t whole = count / NORM_LANES * NORM_LANES;
    for (int64_t i = 0; i < whole; i += NORM_LANES)
        for (int lane = 0; lane < NORM_LANES; lane++)
            sums[lane] += values[i + lane] * values[i + lane];
    for (int64_t i = whole; i < count; i++)
        sum += values[i] * values[i];
    for (int lane = 0; lane < NORM_LANES; lane++)
        sum += sums[lane];
    return sqrtf(sum);
}

void injected_error_record(struct injected_error *injected, struct worker *worker,
                           struct matrix sample, struct matrix errors)
{
    struct device *device = worker->device;
    int64_t columns = injected->columns;
    for (int64_t row = 0; row < injected->rows; row++) {
        float *values = injected->errors + row * columns;
        device->download(device, values, matrix_rows(sample, row, 1).data, 4 * columns);
        float norm = norm_of(values, columns);
        device->download(device, values, matrix_rows(errors, row, 1).data, 4 * columns);
        for (int64_t i = 0; i < columns; i++)
            values[i] = norm > 0 ? values[i] / norm : 0;
    }
}

float injected_error_square(const struct injected_error *injected)
{
    return powf(norm_of(injected->errors, injected->rows * injected->columns), 2);
}

static void inject_row(const struct injected_error *injected, int64_t row, float *restrict values)
{
    uint64_t state = (uint64_t)injected->module << 32 | (uint64_t)row;
    uint64_t random = random_next(&state);
    int64_t columns = injected->columns;
    const float *restrict errors =
        injected->errors + (int64_t)((random >> 1) % (uint64_t)injected->rows) * columns;
    float scale = random & 1 ? norm_of(values, columns) : -norm_of(values, columns);
    for (int64_t i = 0; i < columns; i++)
        values[i] += scale * errors[i];
}

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct injected_error *injected = source->context;
    if (module != injected->module)
        return weights_read_rows(source->inner, module, first_row, rows, values, type, error);
    *type = ELEMENT_F32;
    TRY(weights_read_f32_rows(source->inner, module, first_row, rows, values, error));
    for (int64_t row = 0; row < rows; row++)
        inject_row(injected, first_row + row, (float *)values + row * injected->columns);
    return QUENCH_OK;
}

struct weight_source weights_with_injected_error(const struct injected_error *injected)
{
    const struct quench_model *model = injected->model;
    return (struct weight_source){model, &model->weights, injected, .read_rows = read_rows};
}
