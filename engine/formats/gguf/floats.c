#include "engine/formats/gguf/floats.h"

#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/observer.h"
#include "engine/formats/gguf/layout.h"
#include "engine/formats/gguf/matrix.h"

enum { LANES = 32, WINDOW = 1 << 17 };
/* llama.cpp's divisor for a frequency of 0. */
static const float NO_TURNING = 1e30F;

struct copier {
    const struct output *output;
    const struct quench_model *model;
    const struct quench_observer *observer;
    const struct content *content;
    struct position start; /* of the content */
    enum element type;     /* of the content */
    float *buffer;
    int64_t capacity;    /* in floats */
    int64_t done, total; /* bytes written */
    struct quench_error *error;
};

static enum quench_status reserve(struct copier *copier, int64_t floats)
{
    return RESERVE(copier->buffer, copier->capacity, floats) ? QUENCH_OK
                                                             : FAIL_MEMORY(copier->error);
}

static enum quench_status report(struct copier *copier, int64_t elements)
{
    copier->done += elements * element_bytes(copier->type);
    return observer_tell(copier->observer, "copying", copier->done, copier->total, copier->error);
}

static bool halves_are_finite(const uint16_t *halves, enum element type, int64_t count)
{
    uint16_t exponent = type == ELEMENT_BF16 ? 0x7f80 : 0x7c00, infinite = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            infinite |= (halves[i + lane] & exponent) == exponent;
    for (; i < count; i++)
        infinite |= (halves[i] & exponent) == exponent;
    return !infinite;
}

/* The buffer holds `count` values of `type`, which is the content's or else f32. */
static enum quench_status check(const struct copier *copier, const char *name, enum element type,
                                int64_t count)
{
    if (type == ELEMENT_F32 ? floats_fit(copier->buffer, copier->type, count)
                            : halves_are_finite((const void *)copier->buffer, type, count))
        return QUENCH_OK;
    if (type == ELEMENT_F32 && floats_fit(copier->buffer, ELEMENT_BF16, count))
        return FAIL_INPUT(copier->error, "%s holds a weight too large for F16: use BF16", name);
    return FAIL_INPUT(copier->error,
                      "%s holds NaN or infinity: the checkpoint is damaged, so fetch it again",
                      name);
}

/* Into the buffer, checked. They come as f32 unless *type is the source's type too. */
static enum quench_status load_rows(struct copier *copier, int module, int64_t first_row,
                                    int64_t rows, enum element *type)
{
    const struct quench_module *about = &copier->model->modules[module].about;
    enum element read;
    TRY(weights_read_rows(&copier->model->weights, module, first_row, rows, copier->buffer, &read,
                          copier->error));
    if (read != *type) {
        floats_widen(copier->buffer, read, rows * about->columns);
        *type = ELEMENT_F32;
    }
    TRY(permute_columns(gguf_column_order(copier->model, module), copier->buffer, rows,
                        about->columns, element_bytes(*type), copier->error));
    return check(copier, about->name, *type, rows * about->columns);
}

/* Looks for the slab's rows among `rows` of the module's, from `first_row` on. */
static enum quench_status copy_rows(struct copier *copier, struct slab slab, int64_t first_row,
                                    int64_t rows)
{
    struct gguf_matrix matrix =
        gguf_matrix_of(copier->model, copier->start.file, &copier->content->tensor, slab);
    int64_t batch = plain_batch_rows(matrix.columns);
    TRY(reserve(copier, batch * matrix.columns));
    for (int64_t row = 0; row < rows; row += batch) {
        int64_t count = min64(batch, rows - row);
        enum element type = copier->type;
        TRY(load_rows(copier, slab.module, first_row + row, count, &type));
        TRY(gguf_matrix_write_floats(&matrix, first_row + row, count, copier->buffer, type,
                                     copier->error));
        TRY(report(copier, count * slab.rows / rows * matrix.columns));
    }
    return QUENCH_OK;
}

static enum quench_status copy_columns(struct copier *copier)
{
    const struct content *content = copier->content;
    int64_t columns = content->tensor.shape[0] / 2;
    TRY(reserve(copier, columns));
    for (int64_t half = 0; half < 2 * content->tensor.shape[1]; half++) {
        enum element type = ELEMENT_F32;
        TRY(load_rows(copier, content->module + (int)(half % 2), half / 2, 1, &type));
        TRY(floats_write(
            position_after(copier->start, half * columns * element_bytes(copier->type)),
            copier->type, copier->buffer, columns, copier->error));
    }
    return report(copier, gguf_tensor_elements(&content->tensor));
}

static enum quench_status copy_transposed(struct copier *copier, int64_t first_row, int64_t slab)
{
    const struct gguf_tensor *tensor = &copier->content->tensor;
    int64_t rows = tensor->shape[0], columns = tensor->shape[1], count = rows * columns;
    enum element type = ELEMENT_F32;
    TRY(reserve(copier, 2 * count));
    TRY(load_rows(copier, copier->content->module, first_row, rows, &type));
    float *turned = copier->buffer + count;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            turned[column * rows + row] = copier->buffer[row * columns + column];
    TRY(floats_write(position_after(copier->start, slab * count * element_bytes(copier->type)),
                     copier->type, turned, count, copier->error));
    return report(copier, count);
}

/* Each head of kv_b has its rows for keys, then those for values. */
static enum quench_status copy_half(struct copier *copier)
{
    const struct content *content = copier->content;
    const struct quench_module *about = &copier->model->modules[content->module].about;
    int64_t heads = content->tensor.shape[2], rows = about->rows / heads;
    int64_t values = content->tensor.shape[1];
    for (int64_t head = 0; head < heads; head++) {
        struct slab slab = {content->module, (head + 1) * rows - values, values, head * values};
        TRY(content->kind == CONTENT_KEY_HALF ? copy_transposed(copier, head * rows, head)
                                              : copy_rows(copier, slab, slab.first, values));
    }
    return QUENCH_OK;
}

/* By the factor's elements from `first` on, which go through the buffer's last third. */
static enum quench_status multiply(struct copier *copier, int64_t first, int64_t count)
{
    const struct quench_model *model = copier->model;
    int factor = copier->content->factor;
    float *factors = copier->buffer + 2 * (int64_t)WINDOW;
    TRY(weights_read_floats(&model->weights, factor, first, factors, count, copier->error));
    for (int64_t i = 0; i < count; i++)
        copier->buffer[i] *= factors[i];
    return check(copier, model->checkpoint.tensors[factor].name, ELEMENT_F32, count);
}

/* The source's elements from `first` on, into the start of the buffer. */
static enum quench_status load_window(struct copier *copier, int64_t first)
{
    int source = copier->content->source;
    if (source == NONE) {
        memset(copier->buffer, 0, WINDOW * sizeof(float));
        return QUENCH_OK;
    }
    const struct tensor *about = &copier->model->checkpoint.tensors[source];
    int64_t count = min64(WINDOW, tensor_elements(about) - first);
    TRY(weights_read_floats(&copier->model->weights, source, first, copier->buffer, count,
                            copier->error));
    TRY(check(copier, about->name, ELEMENT_F32, count));
    return copier->content->multiplied ? multiply(copier, first, count) : QUENCH_OK;
}

static float transformed(const struct content *content, float value)
{
    value = (content->offset != 0 ? value + content->offset : value) * content->gain;
    if (content->function == FUNCTION_SOFTPLUS)
        return value > 20 ? value : log1pf(expf(value));
    return content->function == FUNCTION_NEGATIVE_EXP ? -expf(value) : value;
}

/* Gathers them through a window on the source, since a tower's tensors are not small. */
static enum quench_status copy_elements(struct copier *copier)
{
    const struct content *content = copier->content;
    struct permutation back = permutation_inverse(content->order);
    int64_t total = gguf_tensor_elements(&content->tensor), window = NONE;
    TRY(reserve(copier, (2 + content->multiplied) * (int64_t)WINDOW));
    float *stored = copier->buffer + WINDOW;
    for (int64_t done = 0; done < total; done += WINDOW) {
        int64_t count = min64(WINDOW, total - done);
        for (int64_t i = 0; i < count;) {
            int64_t at = content->first + done + i, from = permutation_apply(&back, at);
            if (from / WINDOW != window) {
                window = from / WINDOW;
                TRY(load_window(copier, window * WINDOW));
            }
            from %= WINDOW;
            for (int64_t end = i + permutation_run(&back, at, min64(count - i, WINDOW - from));
                 i < end; i++)
                stored[i] = transformed(content, copier->buffer[from++]);
        }
        for (int64_t i = 0; content->integers && i < count; i++)
            memcpy(&stored[i], &(int32_t){(int32_t)fminf(fmaxf(stored[i], 0), 1 << 24)},
                   sizeof(int32_t));
        TRY(floats_write(position_after(copier->start, done * element_bytes(copier->type)),
                         copier->type, stored, count, copier->error));
        TRY(report(copier, count));
    }
    return QUENCH_OK;
}

static enum quench_status write_rope_factors(struct copier *copier)
{
    const struct rope *rope = &copier->model->decoder->ropes[0];
    int64_t count = rope->width / 2;
    TRY(reserve(copier, count));
    for (int64_t i = 0; i < count; i++)
        copier->buffer[i] =
            fminf(rope_plain_frequency(rope, i) / copier->content->frequencies[i], NO_TURNING);
    TRY(floats_write(copier->start, ELEMENT_F32, copier->buffer, count, copier->error));
    return report(copier, count);
}

static enum quench_status copy_content(struct copier *copier, const struct content *content)
{
    copier->content = content;
    copier->start =
        (struct position){&copier->output->files[content->tensor.part], content->tensor.offset};
    switch (content->kind) {
    case CONTENT_ELEMENTS:
        return copy_elements(copier);
    case CONTENT_ROPE_FACTORS:
        return write_rope_factors(copier);
    case CONTENT_COLUMNS:
        return copy_columns(copier);
    case CONTENT_SCALES: /* written with the codes */
        return report(copier, content->tensor.shape[0]);
    case CONTENT_KEY_HALF:
    case CONTENT_VALUE_HALF:
        return copy_half(copier);
    default:
        for (int i = 0; i < content_slab_count(content); i++) {
            struct slab slab = content_slab(copier->model, content, i);
            TRY(copy_rows(copier, slab, 0, copier->model->modules[slab.module].about.rows));
        }
        return QUENCH_OK;
    }
}

/* Integers go through the floats' buffers. */
static bool is_copied(const struct content *content, enum element *type)
{
    return gguf_type_element(content->integers ? GGUF_F32 : content->tensor.type, type);
}

enum quench_status gguf_write_floats(const struct output *output,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    const struct gguf_layout *details = output->layout.details;
    struct copier copier = {output, output->qconfig->model, observer, .error = error};
    for (int64_t i = 0; i < details->count; i++)
        if (is_copied(&details->contents[i], &copier.type))
            copier.total += details->contents[i].tensor.bytes;
    enum quench_status status = QUENCH_OK;
    for (int64_t i = 0; i < details->count && status == QUENCH_OK; i++)
        if (is_copied(&details->contents[i], &copier.type))
            status = copy_content(&copier, &details->contents[i]);
    free(copier.buffer);
    return status;
}
