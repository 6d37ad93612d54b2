#include "engine/formats/reader.h"

#include <assert.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/mlc/container.h"
#include "engine/formats/mlx/container.h"
#include "engine/formats/plain.h"
#include "engine/formats/reader_format.h"
#include "engine/model/adapter.h"

/* The last takes any folder. */
static const struct reader_format *const formats[] = {
    &mlc_reader_format,
    &gguf_reader_format,
    &mlx_reader_format,
    &folder_reader_format,
};

struct reader {
    const struct quench_model *model;
    char *path;
    const struct reader_format *format;
    void *state;
    struct adapter *adapter;              /* or NULL */
    struct weight_source stored, weights; /* the latter with the adapter */
};

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct reader *reader = source->context;
    return reader->format->read_rows(reader->state, module, first_row, rows, values, type, error);
}

static enum quench_status read_floats(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    const struct reader *reader = source->context;
    assert(first == 0 && count == tensor_elements(&source->model->checkpoint.tensors[tensor]));
    return reader->format->read_vector(reader->state, tensor, values, error);
}

static struct input_grid input_grid(const struct weight_source *source, int module)
{
    const struct reader *reader = source->context;
    return reader->format->inputs ? reader->format->inputs(reader->state, module)
                                  : (struct input_grid){0};
}

static struct cache_scales cache_scales(const struct weight_source *source, int layer)
{
    const struct reader *reader = source->context;
    return reader->format->cache_scales ? reader->format->cache_scales(reader->state, layer)
                                        : (struct cache_scales){0};
}

struct vector_check {
    const struct reader *reader;
    enum quench_status status;
    struct quench_error *error;
};

static void check_vector(struct vector_check *check, int tensor)
{
    if (tensor == NONE || check->status != QUENCH_OK)
        return;
    float *values = NEW(float, tensor_elements(&check->reader->model->checkpoint.tensors[tensor]));
    check->status = values
                        ? weights_read_tensor(&check->reader->weights, tensor, values, check->error)
                        : FAIL_MEMORY(check->error);
    free(values);
}

static void check_weight(void *context, struct weight *weight, int layer, int expert)
{
    (void)layer, (void)expert;
    check_vector(context, weight->columns ? NONE : weight->index);
}

static enum quench_status check_vectors(const struct reader *reader, const struct decoder *decoder,
                                        struct quench_error *error)
{
    const struct quench_model *model = reader->model;
    struct vector_check check = {reader, QUENCH_OK, error};
    for (int i = 0; i < model->info.module_count; i++)
        check_vector(&check, model->modules[i].about.extra ? NONE : model->modules[i].bias);
    for (int i = 0; i < decoder->sublayer_count; i++)
        sublayer_visit_weights(decoder, &decoder->sublayers[i], check_weight, &check);
    return check.status;
}

static enum quench_status load(struct reader *reader, const char *path, struct quench_error *error)
{
    const struct quench_model *model = reader->model;
    reader->path = string_copy(path);
    if (!reader->path)
        return FAIL_MEMORY(error);
    for (int i = 0; i < COUNT_OF(formats) && !reader->format; i++)
        if (formats[i]->recognises(path))
            reader->format = formats[i];
    if (!reader->format)
        return FAIL_INPUT(error,
                          "%s is not a folder or a GGUF file: give one of those, the folder with "
                          "config.json and safetensors",
                          path);
    TRY(reader->format->open(reader->path, model, &reader->state, error));
    return model->decoder ? check_vectors(reader, model->decoder, error) : QUENCH_OK;
}

enum quench_status reader_open(const char *path, const struct quench_model *model,
                               struct reader **result, struct quench_error *error)
{
    struct reader *reader = NEW(struct reader, 1);
    *result = NULL;
    if (!reader)
        return FAIL_MEMORY(error);
    reader->model = model;
    reader->weights = reader->stored = (struct weight_source){model,
                                                              NULL,
                                                              reader,
                                                              read_rows,
                                                              read_floats,
                                                              .input_grid = input_grid,
                                                              .cache_scales = cache_scales};
    enum quench_status status = load(reader, path, error);
    if (status == QUENCH_OK)
        *result = reader;
    else
        reader_close(reader);
    return status;
}

enum quench_status reader_adapt(struct reader *reader, const char *folder,
                                struct quench_error *error)
{
    TRY(adapter_open(folder, reader->model, false, &reader->adapter, error));
    reader->weights = weights_with_adapter(&reader->stored, reader->adapter);
    return QUENCH_OK;
}

void reader_close(struct reader *reader)
{
    if (!reader)
        return;
    if (reader->state)
        reader->format->close(reader->state);
    adapter_close(reader->adapter);
    free(reader->path);
    free(reader);
}

int64_t reader_table_bytes(const struct reader *reader)
{
    return reader->format->table_bytes(reader->state) +
           (reader->adapter ? reader->adapter->table_bytes : 0);
}

const struct weight_source *reader_weights(const struct reader *reader)
{
    return &reader->weights;
}
