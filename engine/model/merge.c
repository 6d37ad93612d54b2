/* An adapter as a source of weights. Each weight's sum has one order, whatever rows are read. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/adapter.h"

enum { RUN_LENGTH = 512 };

static enum quench_status read_finite(const struct adapter *adapter, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    TRY(checkpoint_read_floats(&adapter->checkpoint, tensor, first, values, count, error));
    bool finite = true;
    for (int64_t i = 0; i < count; i++)
        finite &= isfinite(values[i]) != 0;
    if (finite)
        return QUENCH_OK;
    return FAIL_INPUT(error, "%s in %s holds NaN or infinity: use an earlier save of the adapter",
                      adapter->checkpoint.tensors[tensor].name, adapter->checkpoint.shards[0].path);
}

static enum quench_status read_factor(const struct adapter *adapter, int tensor, bool transposed,
                                      float *values, struct quench_error *error)
{
    const int64_t *shape = adapter->checkpoint.tensors[tensor].shape, total = shape[0] * shape[1];
    if (!transposed)
        return read_finite(adapter, tensor, 0, values, total, error);
    float run[RUN_LENGTH];
    for (int64_t first = 0; first < total; first += RUN_LENGTH) {
        int64_t count = min64(RUN_LENGTH, total - first);
        TRY(read_finite(adapter, tensor, first, run, count, error));
        for (int64_t i = first; i < first + count; i++)
            values[i % shape[1] * shape[0] + i / shape[1]] = run[i - first];
    }
    return QUENCH_OK;
}

/* An expert's B is strided through the stack, which is therefore read once for all of them. */
static enum quench_status read_expert(const struct adapter *adapter,
                                      const struct quench_module *about,
                                      const struct update *update, struct quench_error *error)
{
    struct factors *factors = adapter->factors;
    bool down = about->role == QUENCH_ROLE_DOWN;
    if (factors->stacked[down] != update->b) {
        factors->stacked[down] = NONE;
        TRY(read_factor(adapter, update->b, false, factors->stacks[down], error));
        factors->stacked[down] = update->b;
    }
    const float *b = factors->stacks[down] + update->first_output * update->rank * update->experts;
    for (int64_t i = 0; i < about->rows * update->rank; i++)
        factors->left[i] = b[i * update->experts + about->expert];
    int64_t count = update->rank * about->columns;
    return read_finite(adapter, update->a, about->expert * count, factors->right, count, error);
}

static enum quench_status load_factors(const struct adapter *adapter, int module,
                                       const struct update *update, struct quench_error *error)
{
    struct factors *factors = adapter->factors;
    bool turned = update->transposed;
    if (factors->module == module)
        return QUENCH_OK;
    factors->module = NONE;
    if (update->experts) {
        TRY(read_expert(adapter, &adapter->model->modules[module].about, update, error));
    } else {
        TRY(read_factor(adapter, turned ? update->a : update->b, turned, factors->left, error));
        TRY(read_factor(adapter, turned ? update->b : update->a, turned, factors->right, error));
    }
    if (update->magnitude != NONE)
        TRY(read_finite(adapter, update->magnitude, 0, factors->magnitudes,
                        adapter->model->modules[module].about.rows, error));
    factors->module = module;
    return QUENCH_OK;
}

/* values[count] += scale * left[rank] right[rank, count], where right's rows are `stride` apart */
static void add_run(float *restrict values, int64_t count, const struct update *update,
                    const float *left, const float *restrict right, int64_t stride)
{
    float sums[RUN_LENGTH];
    memset(sums, 0, (size_t)count * sizeof *sums);
    int64_t k = 0;
    for (; k + 4 <= update->rank; k += 4, right += 4 * stride)
        for (int64_t i = 0; i < count; i++)
            sums[i] += (left[k] * right[i] + left[k + 1] * right[stride + i]) +
                       (left[k + 2] * right[2 * stride + i] + left[k + 3] * right[3 * stride + i]);
    for (; k < update->rank; k++, right += stride)
        for (int64_t i = 0; i < count; i++)
            sums[i] += left[k] * right[i];
    for (int64_t i = 0; i < count; i++)
        values[i] += update->scale * sums[i];
}

/* A row of zeros has no direction, and stays. */
static void set_length(float *row, int64_t columns, float length)
{
    double square = 0;
    for (int64_t i = 0; i < columns; i++)
        square += (double)row[i] * row[i];
    float factor = square > 0 ? (float)(length / sqrt(square)) : 1;
    for (int64_t i = 0; i < columns; i++)
        row[i] *= factor;
}

static enum quench_status update_rows(const struct adapter *adapter, int module, int64_t first_row,
                                      int64_t rows, float *values, struct quench_error *error)
{
    if (adapter->update_of[module] == NONE)
        return QUENCH_OK;
    const struct update *update = &adapter->updates[adapter->update_of[module]];
    struct factors *factors = adapter->factors;
    int64_t columns = adapter->model->modules[module].about.columns;
    pthread_mutex_lock(&factors->lock);
    enum quench_status status = load_factors(adapter, module, update, error);
    for (int64_t first = 0; status == QUENCH_OK && first < columns; first += RUN_LENGTH)
        for (int64_t row = 0; row < rows; row++)
            add_run(values + row * columns + first, min64(RUN_LENGTH, columns - first), update,
                    factors->left + (first_row + row) * update->rank, factors->right + first,
                    columns);
    for (int64_t row = 0; status == QUENCH_OK && update->magnitude != NONE && row < rows; row++)
        set_length(values + row * columns, columns, factors->magnitudes[first_row + row]);
    pthread_mutex_unlock(&factors->lock);
    return status;
}

static enum quench_status change_floats(const struct adapter *adapter, int tensor, int64_t first,
                                        float *values, int64_t count, struct quench_error *error)
{
    const struct change *change = &adapter->changes[tensor];
    if (change->replacement != NONE)
        TRY(read_finite(adapter, change->replacement, first, values, count, error));
    int64_t width = adapter->model->checkpoint.tensors[tensor].shape[1];
    for (size_t i = 0; i < json_array_size(change->token_ids); i++) {
        int64_t start = json_integer_value(json_array_get(change->token_ids, i)) * width;
        int64_t from = max64(start, first), to = min64(start + width, first + count);
        if (from < to)
            TRY(read_finite(adapter, change->tokens, (int64_t)i * width + from - start,
                            values + from - first, to - from, error));
    }
    float run[RUN_LENGTH];
    for (int64_t done = 0; change->addend != NONE && done < count; done += RUN_LENGTH) {
        int64_t part = min64(RUN_LENGTH, count - done);
        TRY(read_finite(adapter, change->addend, first + done, run, part, error));
        for (int64_t i = 0; i < part; i++)
            values[done + i] += change->scale * run[i];
    }
    return QUENCH_OK;
}

bool adapter_touches(const struct adapter *adapter, int tensor)
{
    if (!adapter)
        return false;
    const struct change *change = &adapter->changes[tensor];
    int module = adapter->model->uses[tensor].first_module;
    return change->replacement != NONE || change->addend != NONE || change->tokens != NONE ||
           (module != NONE && adapter->update_of[module] != NONE);
}

/* A merge ends, as PEFT's does, in the type that the tensor is stored in. */
static void round_merged(const struct adapter *adapter, int tensor, float *values, int64_t count)
{
    const struct quench_model *model = adapter->model;
    int module = model->uses[tensor].first_module;
    bool quantized = module != NONE && model->modules[module].source;
    enum tensor_type type =
        adapter->merges && !quantized ? model->checkpoint.tensors[tensor].type : TENSOR_F32;
    for (int64_t i = 0; type == TENSOR_BF16 && i < count; i++)
        values[i] = bf16_to_float(float_to_bf16(values[i]));
    for (int64_t i = 0; type == TENSOR_F16 && i < count; i++)
        values[i] = f16_to_float(float_to_f16(values[i]));
}

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct adapter *adapter = source->context;
    const struct module *matrix = &source->model->modules[module];
    int64_t columns = matrix->about.columns;
    if (adapter->update_of[module] == NONE && !adapter_touches(adapter, matrix->tensor))
        return weights_read_rows(source->inner, module, first_row, rows, values, type, error);
    *type = ELEMENT_F32;
    TRY(weights_read_f32_rows(source->inner, module, first_row, rows, values, error));
    TRY(change_floats(adapter, matrix->tensor, first_row * columns, values, rows * columns, error));
    TRY(update_rows(adapter, module, first_row, rows, values, error));
    round_merged(adapter, matrix->tensor, values, rows * columns);
    return QUENCH_OK;
}

/* DoRA scales whole rows, so a part of one is cut from the whole. */
static enum quench_status read_inside_row(const struct weight_source *source, int module,
                                          int64_t first, float *values, int64_t count,
                                          struct quench_error *error)
{
    int64_t columns = source->model->modules[module].about.columns;
    float *row = NEW(float, columns);
    enum quench_status status =
        row ? weights_read_f32_rows(source, module, first / columns, 1, row, error)
            : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        memcpy(values, row + first % columns, (size_t)count * sizeof *row);
    free(row);
    return status;
}

static enum quench_status read_floats(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    const struct adapter *adapter = source->context;
    int module = source->model->uses[tensor].first_module;
    if (module == NONE || !adapter_touches(adapter, tensor)) {
        TRY(weights_read_floats(source->inner, tensor, first, values, count, error));
        TRY(change_floats(adapter, tensor, first, values, count, error));
        round_merged(adapter, tensor, values, count);
        return QUENCH_OK;
    }
    assert(source->model->checkpoint.tensors[tensor].rank == 2); /* stacks are read by module */
    int64_t width = source->model->modules[module].about.columns;
    for (int64_t at = first, end = first + count, part; at < end; at += part, values += part) {
        int64_t rows = at % width ? 0 : (end - at) / width;
        part = rows ? rows * width : min64(width - at % width, end - at);
        TRY(rows ? weights_read_f32_rows(source, module, at / width, rows, values, error)
                 : read_inside_row(source, module, at, values, part, error));
    }
    return QUENCH_OK;
}

struct weight_source weights_with_adapter(const struct weight_source *inner,
                                          const struct adapter *adapter)
{
    return (struct weight_source){inner->model, inner, adapter, .read_rows = read_rows,
                                  .read_floats = read_floats};
}
