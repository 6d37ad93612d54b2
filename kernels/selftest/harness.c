#include "kernels/selftest/harness.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"

enum { BLANK = 0xff, MARGIN = 256 }; /* all ones are NaN in every type */

enum quench_status selftest_open(struct selftest *test, const struct backend *backend, int card,
                                 bool large, struct quench_error *error)
{
    *test = (struct selftest){.backend = backend, .large = large, .error = error};
    test->capacity = selftest_size(test, 3 * MIB, 48 * MIB);
    test->expected = NEW(char, test->capacity);
    test->collected = NEW(char, test->capacity);
    if (!test->expected || !test->collected)
        return FAIL_MEMORY(error);
    TRY(backend->open(card, 1, &test->device, error));
    return test->device->allocate(test->device, test->capacity, &test->memory, error);
}

static void release(struct selftest *test, struct buffer *buffer, int64_t bytes)
{
    if (buffer->address)
        test->device->release(test->device, *buffer, bytes);
    buffer->address = 0;
}

void selftest_close(struct selftest *test)
{
    if (test->device) {
        release(test, &test->workspace, test->workspace_bytes);
        release(test, &test->memory, test->capacity);
        test->device->close(test->device);
    }
    free(test->expected);
    free(test->collected);
}

void selftest_mismatch(struct selftest *test, const char *format, ...)
{
    if (test->mismatch[0])
        return;
    size_t used = (size_t)snprintf(test->mismatch, sizeof test->mismatch, "%s: ", test->label);
    va_list values;
    va_start(values, format);
    vsnprintf(test->mismatch + used, sizeof test->mismatch - used, format, values);
    va_end(values);
}

static bool collect(struct selftest *test)
{
    if (test->stale && test->status == QUENCH_OK) {
        test->device->download(test->device, test->collected, test->memory, test->used);
        test->status = test->device->finish(test->device, test->error);
    }
    test->stale = false;
    return test->status == QUENCH_OK;
}

static void end_case(struct selftest *test)
{
    if (test->used && collect(test) &&
        memcmp(test->expected, test->collected, (size_t)test->used) != 0)
        selftest_mismatch(test, "it changes memory outside its outputs");
    test->used = test->uploaded = 0;
}

enum quench_status selftest_run(struct selftest *test, void (*check)(struct selftest *test),
                                struct record *record)
{
    test->record = record;
    test->compared = 0;
    test->seed = 1;
    test->tolerance_used = 0;
    test->mismatch[0] = 0;
    check(test);
    end_case(test);
    return test->status;
}

static void provide_workspace(struct selftest *test, int64_t bytes)
{
    struct device *device = test->device;
    if (test->status == QUENCH_OK && bytes > test->workspace_bytes) {
        release(test, &test->workspace, test->workspace_bytes);
        test->workspace_bytes = round_up(bytes, 4 * MIB);
        test->status =
            device->allocate(device, test->workspace_bytes, &test->workspace, test->error);
    }
    if (test->status == QUENCH_OK)
        device->set_workspace(device, test->workspace, bytes);
}

void selftest_begin(struct selftest *test, struct workload workload, const char *label, ...)
{
    end_case(test);
    test->cases++;
    test->aligns_bf16 = false;
    va_list values;
    va_start(values, label);
    vsnprintf(test->label, sizeof test->label, label, values);
    va_end(values);
    provide_workspace(test, test->backend->workspace_bytes(&workload, 1));
}

/* ---- Operands ---- */

float selftest_uniform(struct selftest *test)
{
    return (float)(random_next(&test->seed) >> 40) * 0x1p-23F - 1;
}

struct buffer selftest_bytes(struct selftest *test, int64_t bytes)
{
    int64_t start = test->used;
    test->used += round_up(bytes, MARGIN) + 2 * MARGIN;
    assert(test->used <= test->capacity);
    memset(test->expected + start, BLANK, (size_t)(test->used - start));
    return buffer_at(test->memory, start + MARGIN);
}

static int64_t offset_of(const struct selftest *test, struct buffer buffer)
{
    return (int64_t)(buffer.address - test->memory.address);
}

static struct buffer element_of(struct matrix matrix, int64_t row, int64_t column)
{
    return matrix_columns(matrix_rows(matrix, row, 1), column, 1).data;
}

void *selftest_given(const struct selftest *test, struct buffer buffer)
{
    return test->expected + offset_of(test, buffer);
}

struct matrix selftest_strided(struct selftest *test, enum element type, int64_t rows,
                               int64_t columns, int64_t stride)
{
    struct buffer data = selftest_bytes(test, rows * stride * element_bytes(type));
    return (struct matrix){data, type, rows, columns, stride};
}

struct matrix selftest_blank(struct selftest *test, enum element type, int64_t rows,
                             int64_t columns)
{
    if (test->cases % 2 || (test->aligns_bf16 && type == ELEMENT_BF16))
        return selftest_strided(test, type, rows, columns, round_up(columns, 8));
    struct matrix wider = selftest_strided(test, type, rows, columns + 1, (columns + 2) | 1);
    return matrix_columns(wider, 1, columns);
}

void selftest_set(struct selftest *test, struct matrix matrix, int64_t row, int64_t column,
                  float value)
{
    void *at = selftest_given(test, element_of(matrix, row, column));
    if (matrix.type == ELEMENT_F32)
        *(float *)at = value;
    else
        *(uint16_t *)at = matrix.type == ELEMENT_BF16 ? float_to_bf16(value) : float_to_f16(value);
}

struct matrix selftest_random(struct selftest *test, enum element type, int64_t rows,
                              int64_t columns, float size)
{
    struct matrix matrix = selftest_blank(test, type, rows, columns);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            selftest_set(test, matrix, row, column, size * selftest_uniform(test));
    return matrix;
}

struct matrix selftest_vector(struct selftest *test, int64_t count, float low, float high)
{
    struct matrix vector = selftest_strided(test, ELEMENT_F32, 1, count, count);
    for (int64_t i = 0; i < count; i++)
        selftest_set(test, vector, 0, i, low + (high - low) * (selftest_uniform(test) + 1) / 2);
    return vector;
}

struct device *selftest_device(struct selftest *test)
{
    if (test->status != QUENCH_OK)
        return NULL;
    if (test->uploaded < test->used)
        test->device->upload(test->device, buffer_at(test->memory, test->uploaded),
                             test->expected + test->uploaded, test->used - test->uploaded);
    test->uploaded = test->used;
    test->stale = true;
    return test->device;
}

/* ---- Results ---- */

const void *selftest_found(const struct selftest *test, struct buffer buffer)
{
    return test->collected + offset_of(test, buffer);
}

float selftest_get(const struct selftest *test, struct matrix matrix, int64_t row, int64_t column)
{
    const void *at = selftest_found(test, element_of(matrix, row, column));
    if (matrix.type == ELEMENT_F32)
        return *(const float *)at;
    uint16_t half = *(const uint16_t *)at;
    return matrix.type == ELEMENT_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

void selftest_accept(struct selftest *test, struct buffer buffer, int64_t bytes)
{
    collect(test);
    memcpy(selftest_given(test, buffer), selftest_found(test, buffer), (size_t)bytes);
}

void selftest_accept_matrix(struct selftest *test, struct matrix matrix)
{
    for (int64_t row = 0; row < matrix.rows; row++)
        selftest_accept(test, element_of(matrix, row, 0),
                        matrix.columns * element_bytes(matrix.type));
}

/* Records the value and returns it, or returns the one that was recorded in its place. */
static float exchange(struct selftest *test, float value)
{
    struct record *record = test->record;
    if (test->backend != &cpu_backend)
        return test->compared < record->count ? record->values[test->compared++] : NAN;
    if (RESERVE(record->values, record->capacity, record->count + 1))
        record->values[record->count++] = value;
    else
        test->status = FAIL_MEMORY(test->error);
    return value;
}

bool selftest_agree(struct selftest *test, double found, double wanted, double tolerance)
{
    if (!isfinite(wanted) || !isfinite(found))
        return !isfinite(wanted) && !isfinite(found);
    double distance = fabs(found - wanted);
    if (tolerance > 0 && distance > test->tolerance_used * tolerance)
        test->tolerance_used = distance / tolerance;
    return distance <= tolerance;
}

void selftest_expect_value(struct selftest *test, const char *what, double value, double tolerance)
{
    float wanted = exchange(test, (float)value);
    if (!selftest_agree(test, (float)value, wanted, exchange(test, (float)tolerance)))
        selftest_mismatch(test, "%s is %.7g, and on the CPU %.7g", what, value, wanted);
}

static float root_mean_square(const struct selftest *test, struct matrix matrix)
{
    double squares = 0, count = 0;
    for (int64_t row = 0; row < matrix.rows; row++) {
        for (int64_t column = 0; column < matrix.columns; column++) {
            double value = selftest_get(test, matrix, row, column);
            squares += isfinite(value) ? value * value : 0;
            count += isfinite(value) != 0;
        }
    }
    return (float)sqrt(squares / fmax(count, 1));
}

void selftest_expect(struct selftest *test, struct matrix matrix, double tolerance)
{
    selftest_accept_matrix(test, matrix);
    double step = matrix.type == ELEMENT_BF16 ? 0x1p-7 : matrix.type == ELEMENT_F16 ? 0x1p-10 : 0;
    double relative = tolerance > 0 ? tolerance + step : 0;
    double absolute = tolerance * exchange(test, root_mean_square(test, matrix));
    for (int64_t row = 0; row < matrix.rows; row++) {
        for (int64_t column = 0; column < matrix.columns; column++) {
            float found = selftest_get(test, matrix, row, column), wanted = exchange(test, found);
            if (!selftest_agree(test, found, wanted, absolute + relative * fabsf(wanted)))
                selftest_mismatch(test, "[%lld, %lld] is %.7g, and on the CPU %.7g", (long long)row,
                                  (long long)column, found, wanted);
        }
    }
}
