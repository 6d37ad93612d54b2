#include "tests/unit/kernel_harness.h"

#include <math.h>

#include "engine/base/floats.h"
#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"

enum { GUARD = 0xff, GUARD_BYTES = 1024 }; /* all ones are NaN in every type */

extern const struct cpu_variant cpu_variant_emulated;
const struct cpu_variant *variant;

struct guarded {
    struct guarded *next;
    struct matrix matrix;
    bool hashed;
    int64_t size;
    unsigned char bytes[];
};

int test_each_variant(const struct CMUnitTest *tests, int count)
{
    const struct cpu_variant *const *variants;
    int native = cpu_supported_variants(&variants), failures = 0;
    for (int i = 0; i <= native; i++) {
        variant = i < native ? variants[i] : &cpu_variant_emulated;
        failures += _cmocka_run_group_tests(variant->name, tests, (size_t)count, NULL, NULL);
    }
    return failures != 0;
}

bool variant_has_pairs(void)
{
    return variant == &cpu_variant_emulated || strcmp(variant->name, "avx512") == 0 ||
           strcmp(variant->name, "amx") == 0;
}

static unsigned char *element_at(struct matrix matrix, int64_t row, int64_t column)
{
    return cpu_pointer(matrix_columns(matrix_rows(matrix, row, 1), column, 1).data);
}

double get(struct matrix matrix, int64_t row, int64_t column)
{
    const void *at = element_at(matrix, row, column);
    if (matrix.type == ELEMENT_F32)
        return *(const float *)at;
    uint16_t half = *(const uint16_t *)at;
    return matrix.type == ELEMENT_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

void set(struct matrix matrix, int64_t row, int64_t column, double value)
{
    void *at = element_at(matrix, row, column);
    if (matrix.type == ELEMENT_F32)
        *(float *)at = (float)value;
    else if (matrix.type == ELEMENT_BF16)
        *(uint16_t *)at = float_to_bf16((float)value);
    else
        *(uint16_t *)at = float_to_f16((float)value);
}

static struct matrix new_guarded(struct trial *trial, enum element type, int64_t rows,
                                 int64_t columns)
{
    int64_t stride = columns + 3 * (trial->threads - 1);
    int64_t size = rows * stride * element_bytes(type) + 2 * GUARD_BYTES;
    struct guarded *guarded = memory_new(1, sizeof *guarded + (size_t)size);
    assert_non_null(guarded);
    memset(guarded->bytes, GUARD, (size_t)size);
    struct buffer data = {(uintptr_t)(guarded->bytes + GUARD_BYTES - 4 * trial->threads)};
    guarded->matrix = (struct matrix){data, type, rows, columns, stride};
    guarded->size = size;
    guarded->hashed = true;
    guarded->next = trial->matrices;
    trial->matrices = guarded;
    return guarded->matrix;
}

struct matrix new_matrix(struct trial *trial, enum element type, int64_t rows, int64_t columns,
                         double size)
{
    struct matrix matrix = new_guarded(trial, type, rows, columns);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            set(matrix, row, column,
                size * ((double)(random_next(&trial->seed) >> 11) * 0x1p-52 - 1));
    return matrix;
}

struct matrix copy_matrix(struct trial *trial, struct matrix from)
{
    struct matrix matrix = new_guarded(trial, from.type, from.rows, from.columns);
    for (int64_t row = 0; row < from.rows; row++)
        memcpy(element_at(matrix, row, 0), element_at(from, row, 0),
               (size_t)(from.columns * element_bytes(from.type)));
    return matrix;
}

struct buffer new_integers(struct trial *trial, const int32_t *values, int64_t count)
{
    struct matrix words = {{(uintptr_t)values}, ELEMENT_F32, 1, count, count};
    return copy_matrix(trial, words).data;
}

struct trial trial_open(struct workload workload, int threads, int64_t shortfall)
{
    struct quench_error error;
    struct trial trial = {.threads = threads, .judged = threads == 1, .seed = 1};
    assert_int_equal(cpu_open_variant(variant, threads, &trial.device, &error), QUENCH_OK);
    int64_t bytes = variant->workspace_bytes(&workload, threads) - shortfall;
    struct matrix workspace = new_guarded(&trial, ELEMENT_F32, 1, divide_up(bytes, 4));
    trial.matrices->hashed = false;
    trial.device->set_workspace(trial.device, workspace.data, bytes);
    return trial;
}

/* Hashes the elements and turns them into guards, after which nothing else may be left. */
static uint64_t close_matrix(uint64_t hash, struct guarded *guarded)
{
    struct matrix matrix = guarded->matrix;
    for (int64_t row = 0; row < matrix.rows; row++) {
        int64_t bytes = matrix.columns * element_bytes(matrix.type);
        if (guarded->hashed)
            hash = hash_bytes(hash, element_at(matrix, row, 0), bytes);
        memset(element_at(matrix, row, 0), GUARD, (size_t)bytes);
    }
    int64_t damaged = 0;
    for (int64_t i = 0; i < guarded->size; i++)
        damaged += guarded->bytes[i] != GUARD;
    free(guarded);
    assert_int_equal(damaged, 0);
    return hash;
}

uint64_t trial_close(struct trial *trial)
{
    struct quench_error error;
    assert_int_equal(trial->device->finish(trial->device, &error), QUENCH_OK);
    trial->device->close(trial->device);
    uint64_t hash = 0;
    while (trial->matrices) {
        struct guarded *guarded = trial->matrices;
        trial->matrices = guarded->next;
        hash = close_matrix(hash, guarded);
    }
    return hash;
}

void run_trials(struct workload workload, void (*test)(struct trial *trial, const void *shape),
                const void *shape)
{
    uint64_t hashes[3];
    for (int i = 0; i < COUNT_OF(hashes); i++) {
        struct trial trial = trial_open(workload, i + 1, 0);
        test(&trial, shape);
        hashes[i] = trial_close(&trial);
        assert_int_equal(hashes[i], hashes[0]);
    }
}

void check_near(double found, double wanted, double tolerance, const char *file, int line)
{
    if (isfinite(wanted) ? fabs(found - wanted) <= tolerance : !isfinite(found))
        return;
    print_error("%.9g is not within %.3g of %.9g\n", found, tolerance, wanted);
    _fail(file, line);
}

double precision_of(enum element type)
{
    return 1e-6 + (type == ELEMENT_BF16 ? 0x1p-8 : type == ELEMENT_F16 ? 0x1p-11 : 0);
}
