#include "engine/formats/hf/copying.h"

#include "engine/base/memory.h"
#include "engine/base/observer.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/plain.h"
#include "engine/model/adapter.h"

enum { BUFFER_FLOATS = 1 << 18 };

struct copier {
    const struct qconfig *qconfig;
    const struct quench_model *model;
    const struct quench_observer *observer;
    float *buffer;
    int64_t capacity;    /* in floats */
    int64_t done, total; /* bytes written */
};

static enum quench_status report(struct copier *copier, int64_t bytes, struct quench_error *error)
{
    copier->done += bytes;
    return observer_tell(copier->observer, "copying", copier->done, copier->total, error);
}

static enum quench_status copy_bytes(struct copier *copier, const struct checkpoint *source,
                                     int tensor, struct position to, struct quench_error *error)
{
    const int64_t bytes = source->tensors[tensor].bytes, step = BUFFER_FLOATS * sizeof(float);
    for (int64_t done = 0; done < bytes; done += step) {
        int64_t count = min64(bytes - done, step);
        TRY(checkpoint_read(source, tensor, done, copier->buffer, count, error));
        TRY(file_write(to.file, to.offset + done, copier->buffer, count, error));
        TRY(report(copier, count, error));
    }
    return QUENCH_OK;
}

static enum quench_status copy_decoded(struct copier *copier, int tensor, struct position to,
                                       enum element type, struct quench_error *error)
{
    int64_t elements = tensor_elements(&copier->model->checkpoint.tensors[tensor]);
    for (int64_t done = 0; done < elements; done += BUFFER_FLOATS) {
        int64_t count = min64(elements - done, BUFFER_FLOATS);
        TRY(weights_read_floats(&copier->model->weights, tensor, done, copier->buffer, count,
                                error));
        TRY(floats_write(position_after(to, done * element_bytes(type)), type, copier->buffer,
                         count, error));
        TRY(report(copier, count * element_bytes(type), error));
    }
    return QUENCH_OK;
}

/* From a GGUF file: the experts of each token, or a hash's constants, which no float holds. */
static enum quench_status copy_integers(struct copier *copier, int tensor, struct position to,
                                        struct quench_error *error)
{
    const int64_t *constants = decoder_constants(copier->model->decoder, tensor);
    int64_t count = tensor_elements(&copier->model->checkpoint.tensors[tensor]), wide[1024];
    for (int64_t done = 0; done < count; done += COUNT_OF(wide)) {
        int64_t part = min64(count - done, COUNT_OF(wide));
        if (done % BUFFER_FLOATS == 0)
            TRY(weights_read_floats(&copier->model->weights, tensor, done, copier->buffer,
                                    min64(count - done, BUFFER_FLOATS), error));
        for (int64_t i = 0; i < part; i++)
            wide[i] =
                constants ? constants[done + i] : (int64_t)copier->buffer[done % BUFFER_FLOATS + i];
        TRY(file_write(to.file, to.offset + 8 * done, wide, 8 * part, error));
    }
    return report(copier, 8 * count, error);
}

static enum quench_status copy_module(struct copier *copier, int module, struct plain_matrix to,
                                      struct quench_error *error)
{
    if (qconfig_scheme(copier->qconfig, module))
        return QUENCH_OK;
    int64_t rows = copier->model->modules[module].about.rows, batch = plain_batch_rows(to.columns);
    if (!RESERVE(copier->buffer, copier->capacity, batch * to.columns))
        return FAIL_MEMORY(error);
    for (int64_t row = 0; row < rows; row += batch) {
        int64_t count = min64(rows - row, batch);
        TRY(weights_read_f32_rows(&copier->model->weights, module, row, count, copier->buffer,
                                  error));
        TRY(plain_write_rows(&to, row, count, copier->buffer, error));
        TRY(report(copier, count * to.columns * element_bytes(to.type), error));
    }
    return QUENCH_OK;
}

/* The bytes of an item that write_rows or write_cache_scales fills. */
static int64_t quantized_bytes(const struct qconfig *qconfig, const struct inventory_item *item)
{
    if (item->kind != ITEM_SOURCE)
        return item->kind == ITEM_CACHE || qconfig_scheme(qconfig, item->index) ? item_bytes(item)
                                                                                : 0;
    const struct quench_model *model = qconfig->model;
    int64_t elements = 0;
    for (int i = NONE; (i = next_module_inside(model, item->index, i)) != NONE;)
        if (qconfig_scheme(qconfig, i))
            elements += model->modules[i].about.rows * model->modules[i].about.columns;
    return elements * tensor_type_bytes(item->tensors[0].type);
}

static enum quench_status copy_item(struct copier *copier, const struct inventory_item *item,
                                    struct position to, struct quench_error *error)
{
    const struct quench_model *model = copier->model;
    enum element type = ELEMENT_F32;
    if (item->kind == ITEM_CACHE)
        return QUENCH_OK;
    tensor_type_element(item->tensors[0].type, &type);
    if (item->kind != ITEM_SOURCE)
        return copy_module(copier, item->index, plain_alone(model, item->index, to, type), error);
    int first = model->uses[item->index].first_module;
    bool changed = adapter_touches(model->adapter, item->index) ||
                   checkpoint_decodes(&model->checkpoint, item->index);
    if (quantized_bytes(copier->qconfig, item) > 0 ||
        (changed && first != NONE &&
         (model->modules[first].transposed || model->modules[first].about.expert >= 0))) {
        for (int i = NONE; (i = next_module_inside(model, item->index, i)) != NONE;)
            TRY(copy_module(copier, i, plain_inside(model, i, to, type), error));
        return QUENCH_OK;
    }
    if (item->tensors[0].type == model->checkpoint.tensors[item->index].type && !changed)
        return copy_bytes(copier, &model->checkpoint, item->index, to, error);
    if (item->tensors[0].type == TENSOR_I64)
        return copy_integers(copier, item->index, to, error);
    return copy_decoded(copier, item->index, to, type, error);
}

static enum quench_status copy_table(struct copier *copier, const struct tour *tour,
                                     const struct file *file, struct quench_error *error)
{
    int stored[2];
    table_as_released(copier->model, tour->item.index, stored);
    for (int i = 0; i < tour->item.tensor_count; i++)
        TRY(copy_bytes(copier, checkpoint_stored(&copier->model->checkpoint), stored[i],
                       (struct position){file, tour->offsets[i]}, error));
    return QUENCH_OK;
}

enum quench_status copy_unquantized(const struct output *output,
                                    const struct quench_observer *observer,
                                    struct quench_error *error)
{
    const struct qconfig *qconfig = output->qconfig;
    struct copier copier = {.qconfig = qconfig, .model = qconfig->model, .observer = observer};
    if (!RESERVE(copier.buffer, copier.capacity, BUFFER_FLOATS))
        return FAIL_MEMORY(error);
    struct tour tour = tour_start(qconfig, &output->layout);
    while (tour_next(&tour))
        copier.total += item_bytes(&tour.item) - quantized_bytes(qconfig, &tour.item);

    enum quench_status status = QUENCH_OK;
    tour = tour_start(qconfig, &output->layout);
    while (status == QUENCH_OK && tour_next(&tour)) {
        struct position to = {&output->files[tour.shard], tour.offsets[0]};
        status = tour.item.kind == ITEM_TABLE ? copy_table(&copier, &tour, to.file, error)
                                              : copy_item(&copier, &tour.item, to, error);
    }
    free(copier.buffer);
    return status;
}
