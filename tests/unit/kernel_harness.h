/* Runs an operation's test on every CPU variant, with several thread counts and addresses. */
#ifndef QUENCH_TESTS_KERNEL_HARNESS_H
#define QUENCH_TESTS_KERNEL_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/cpu/variant.h"

/* Runs the tests once for each variant that this CPU has, and once for avx512 through SIMDe. */
int test_each_variant(const struct CMUnitTest *tests, int count);
extern const struct cpu_variant *variant;
/* Whether `variant` may round attention's operands to bf16. */
bool variant_has_pairs(void);

/* A device, and the matrices made for it. */
struct trial {
    struct device *device;
    int threads;
    bool judged; /* false once the values are known, and only their bits are to be compared */
    uint64_t seed;
    struct guarded *matrices;
};

/* With exactly the workspace that the workload is promised, less `shortfall` bytes. */
struct trial trial_open(struct workload workload, int threads, int64_t shortfall);
/* Fails if an operation failed or wrote outside a matrix. Returns a hash of all the matrices. */
uint64_t trial_close(struct trial *trial);

/* Runs `test` on 1, 2 and 3 threads, with different strides and addresses: the bits must agree. */
void run_trials(struct workload workload, void (*test)(struct trial *trial, const void *shape),
                const void *shape);

/* Random values within +-size, with NaN before, after and between the rows. */
struct matrix new_matrix(struct trial *trial, enum element type, int64_t rows, int64_t columns,
                         double size);
struct matrix copy_matrix(struct trial *trial, struct matrix from);
struct buffer new_integers(struct trial *trial, const int32_t *values, int64_t count);

static inline struct buffer buffer_of(const void *pointer)
{
    return (struct buffer){(uintptr_t)pointer};
}

double get(struct matrix matrix, int64_t row, int64_t column);
void set(struct matrix matrix, int64_t row, int64_t column, double value);

/* A finite `wanted` needs a finite value within the tolerance; any other needs a non-finite one. */
#define assert_near(found, wanted, tolerance)                                                      \
    check_near(found, wanted, tolerance, __FILE__, __LINE__)
void check_near(double found, double wanted, double tolerance, const char *file, int line);
/* The relative error of rounding to a type, with room for a few f32 operations. */
double precision_of(enum element type);

#endif
