#include "kernels/selftest/harness.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"

enum { BLANK = 0xff, MARGIN = 256 }; /* all ones are NaN in every type */

enum quench_status exam_open(struct exam *exam, const struct backend *backend, int card, bool large,
                             struct quench_error *error)
{
    *exam = (struct exam){.backend = backend, .large = large, .error = error};
    exam->capacity = exam_size(exam, 3 * MIB, 48 * MIB);
    exam->expected = NEW(char, exam->capacity);
    exam->collected = NEW(char, exam->capacity);
    if (!exam->expected || !exam->collected)
        return FAIL_MEMORY(error);
    TRY(backend->open(card, 1, &exam->device, error));
    return exam->device->allocate(exam->device, exam->capacity, &exam->memory, error);
}

static void release(struct exam *exam, struct buffer *buffer, int64_t bytes)
{
    if (buffer->address)
        exam->device->release(exam->device, *buffer, bytes);
    buffer->address = 0;
}

void exam_close(struct exam *exam)
{
    if (exam->device) {
        release(exam, &exam->workspace, exam->workspace_bytes);
        release(exam, &exam->memory, exam->capacity);
        exam->device->close(exam->device);
    }
    free(exam->expected);
    free(exam->collected);
}

void exam_mismatch(struct exam *exam, const char *format, ...)
{
    if (exam->mismatch[0])
        return;
    size_t used = (size_t)snprintf(exam->mismatch, sizeof exam->mismatch, "%s: ", exam->label);
    va_list values;
    va_start(values, format);
    vsnprintf(exam->mismatch + used, sizeof exam->mismatch - used, format, values);
    va_end(values);
}

static bool collect(struct exam *exam)
{
    if (exam->stale && exam->status == QUENCH_OK) {
        exam->device->download(exam->device, exam->collected, exam->memory, exam->used);
        exam->status = exam->device->finish(exam->device, exam->error);
    }
    exam->stale = false;
    return exam->status == QUENCH_OK;
}

static void end_case(struct exam *exam)
{
    if (exam->used && collect(exam) &&
        memcmp(exam->expected, exam->collected, (size_t)exam->used) != 0)
        exam_mismatch(exam, "it changes memory outside its outputs");
    exam->used = exam->uploaded = 0;
}

enum quench_status exam_run(struct exam *exam, void (*check)(struct exam *exam),
                            struct record *record)
{
    exam->record = record;
    exam->compared = 0;
    exam->seed = 1;
    exam->mismatch[0] = 0;
    check(exam);
    end_case(exam);
    return exam->status;
}

static void provide_workspace(struct exam *exam, int64_t bytes)
{
    struct device *device = exam->device;
    if (exam->status == QUENCH_OK && bytes > exam->workspace_bytes) {
        release(exam, &exam->workspace, exam->workspace_bytes);
        exam->workspace_bytes = round_up(bytes, 4 * MIB);
        exam->status =
            device->allocate(device, exam->workspace_bytes, &exam->workspace, exam->error);
    }
    if (exam->status == QUENCH_OK)
        device->set_workspace(device, exam->workspace, bytes);
}

void exam_begin(struct exam *exam, struct workload workload, const char *label, ...)
{
    end_case(exam);
    exam->cases++;
    va_list values;
    va_start(values, label);
    vsnprintf(exam->label, sizeof exam->label, label, values);
    va_end(values);
    provide_workspace(exam, exam->backend->workspace_bytes(&workload, 1));
}

/* ---- Operands ---- */

float exam_uniform(struct exam *exam)
{
    return (float)(random_next(&exam->seed) >> 40) * 0x1p-23F - 1;
}

struct buffer exam_bytes(struct exam *exam, int64_t bytes)
{
    int64_t start = exam->used;
    exam->used += round_up(bytes, MARGIN) + 2 * MARGIN;
    assert(exam->used <= exam->capacity);
    memset(exam->expected + start, BLANK, (size_t)(exam->used - start));
    return buffer_at(exam->memory, start + MARGIN);
}

static int64_t offset_of(const struct exam *exam, struct buffer buffer)
{
    return (int64_t)(buffer.address - exam->memory.address);
}

static struct buffer element_of(struct matrix matrix, int64_t row, int64_t column)
{
    return matrix_columns(matrix_rows(matrix, row, 1), column, 1).data;
}

void *exam_given(const struct exam *exam, struct buffer buffer)
{
    return exam->expected + offset_of(exam, buffer);
}

struct matrix exam_strided(struct exam *exam, enum element type, int64_t rows, int64_t columns,
                           int64_t stride)
{
    struct buffer data = exam_bytes(exam, rows * stride * element_bytes(type));
    return (struct matrix){data, type, rows, columns, stride};
}

struct matrix exam_blank(struct exam *exam, enum element type, int64_t rows, int64_t columns)
{
    if (exam->cases % 2)
        return exam_strided(exam, type, rows, columns, round_up(columns, 8));
    struct matrix wider = exam_strided(exam, type, rows, columns + 1, (columns + 2) | 1);
    return matrix_columns(wider, 1, columns);
}

void exam_set(struct exam *exam, struct matrix matrix, int64_t row, int64_t column, float value)
{
    void *at = exam_given(exam, element_of(matrix, row, column));
    if (matrix.type == ELEMENT_F32)
        *(float *)at = value;
    else
        *(uint16_t *)at = matrix.type == ELEMENT_BF16 ? float_to_bf16(value) : float_to_f16(value);
}

struct matrix exam_random(struct exam *exam, enum element type, int64_t rows, int64_t columns,
                          float size)
{
    struct matrix matrix = exam_blank(exam, type, rows, columns);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            exam_set(exam, matrix, row, column, size * exam_uniform(exam));
    return matrix;
}

struct matrix exam_vector(struct exam *exam, int64_t count, float low, float high)
{
    struct matrix vector = exam_strided(exam, ELEMENT_F32, 1, count, count);
    for (int64_t i = 0; i < count; i++)
        exam_set(exam, vector, 0, i, low + (high - low) * (exam_uniform(exam) + 1) / 2);
    return vector;
}

struct device *exam_device(struct exam *exam)
{
    if (exam->status != QUENCH_OK)
        return NULL;
    if (exam->uploaded < exam->used)
        exam->device->upload(exam->device, buffer_at(exam->memory, exam->uploaded),
                             exam->expected + exam->uploaded, exam->used - exam->uploaded);
    exam->uploaded = exam->used;
    exam->stale = true;
    return exam->device;
}

/* ---- Results ---- */

const void *exam_found(const struct exam *exam, struct buffer buffer)
{
    return exam->collected + offset_of(exam, buffer);
}

float exam_get(const struct exam *exam, struct matrix matrix, int64_t row, int64_t column)
{
    const void *at = exam_found(exam, element_of(matrix, row, column));
    if (matrix.type == ELEMENT_F32)
        return *(const float *)at;
    uint16_t half = *(const uint16_t *)at;
    return matrix.type == ELEMENT_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

void exam_accept(struct exam *exam, struct buffer buffer, int64_t bytes)
{
    collect(exam);
    memcpy(exam_given(exam, buffer), exam_found(exam, buffer), (size_t)bytes);
}

void exam_accept_matrix(struct exam *exam, struct matrix matrix)
{
    for (int64_t row = 0; row < matrix.rows; row++)
        exam_accept(exam, element_of(matrix, row, 0), matrix.columns * element_bytes(matrix.type));
}

/* Records the value and returns it, or returns the one that was recorded in its place. */
static float exchange(struct exam *exam, float value)
{
    struct record *record = exam->record;
    if (exam->backend != &cpu_backend)
        return exam->compared < record->count ? record->values[exam->compared++] : NAN;
    if (RESERVE(record->values, record->capacity, record->count + 1))
        record->values[record->count++] = value;
    else
        exam->status = FAIL_MEMORY(exam->error);
    return value;
}

static bool agree(float found, float wanted, double tolerance)
{
    return isfinite(wanted) ? fabs((double)found - wanted) <= tolerance : !isfinite(found);
}

void exam_expect_value(struct exam *exam, const char *what, double value, double tolerance)
{
    float wanted = exchange(exam, (float)value);
    if (!agree((float)value, wanted, exchange(exam, (float)tolerance)))
        exam_mismatch(exam, "%s is %.7g, and on the CPU %.7g", what, value, wanted);
}

static float root_mean_square(const struct exam *exam, struct matrix matrix)
{
    double squares = 0, count = 0;
    for (int64_t row = 0; row < matrix.rows; row++) {
        for (int64_t column = 0; column < matrix.columns; column++) {
            double value = exam_get(exam, matrix, row, column);
            squares += isfinite(value) ? value * value : 0;
            count += isfinite(value) != 0;
        }
    }
    return (float)sqrt(squares / fmax(count, 1));
}

void exam_expect(struct exam *exam, struct matrix matrix, double tolerance)
{
    exam_accept_matrix(exam, matrix);
    double step = matrix.type == ELEMENT_BF16 ? 0x1p-7 : matrix.type == ELEMENT_F16 ? 0x1p-10 : 0;
    double relative = tolerance > 0 ? tolerance + step : 0;
    double absolute = tolerance * exchange(exam, root_mean_square(exam, matrix));
    for (int64_t row = 0; row < matrix.rows; row++) {
        for (int64_t column = 0; column < matrix.columns; column++) {
            float found = exam_get(exam, matrix, row, column), wanted = exchange(exam, found);
            if (!agree(found, wanted, absolute + relative * fabsf(wanted)))
                exam_mismatch(exam, "[%lld, %lld] is %.7g, and on the CPU %.7g", (long long)row,
                              (long long)column, found, wanted);
        }
    }
}
