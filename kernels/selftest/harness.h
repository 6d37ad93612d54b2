/*
 * An operation's check runs twice, with the same random numbers. On the CPU it records its results,
 * and on the card it compares them with the record. A check is a series of cases:
 *
 *   selftest_begin, make the operands, run the operation, selftest_expect each output
 *
 * Operands lie among NaNs, and any byte that changes outside an output is a mismatch too.
 */
#ifndef QUENCH_KERNELS_SELFTEST_HARNESS_H
#define QUENCH_KERNELS_SELFTEST_HARNESS_H

#include "engine/base/numbers.h"
#include "kernels/kernels.h"

struct record {
    float *values;
    int64_t count, capacity;
};

struct selftest {
    const struct backend *backend;
    struct device *device;
    bool large;
    bool aligns_bf16; /* for the rest of this case */
    /* `memory` has two copies on the host: as it should be, and as it was last collected. */
    struct buffer memory, workspace;
    char *expected, *collected;
    int64_t capacity, used, uploaded, workspace_bytes;
    bool stale; /* the device has run since `collected` was */

    struct record *record;
    int64_t compared;
    uint64_t seed;
    int cases;
    double tolerance_used;     /* the largest share of one, in this check */
    char label[96];            /* of the case */
    char mismatch[256];        /* the first, or empty */
    enum quench_status status; /* of the device itself; it sticks */
    struct quench_error *error;
};

/* Close it whatever the status. */
enum quench_status selftest_open(struct selftest *test, const struct backend *backend, int card,
                                 bool large, struct quench_error *error);
void selftest_close(struct selftest *test);
/* Runs a check. On the CPU it fills `record`, and elsewhere it compares with it. */
enum quench_status selftest_run(struct selftest *test, void (*check)(struct selftest *test),
                                struct record *record);

/* The case has exactly the workspace that its workload is promised. */
void selftest_begin(struct selftest *test, struct workload workload, const char *label, ...)
    PRINTF_LIKE(3, 4);

static inline int64_t selftest_size(const struct selftest *test, int64_t small, int64_t large)
{
    return test->large ? large : small;
}

/* ---- Operands ---- */

/* From -1 to 1. */
float selftest_uniform(struct selftest *test);
/* All NaN. From case to case, its rows are either aligned or have odd addresses and strides. */
struct matrix selftest_blank(struct selftest *test, enum element type, int64_t rows,
                             int64_t columns);
/* All NaN, aligned, and with that stride. */
struct matrix selftest_strided(struct selftest *test, enum element type, int64_t rows,
                               int64_t columns, int64_t stride);
/* Random values within +-size. */
struct matrix selftest_random(struct selftest *test, enum element type, int64_t rows,
                              int64_t columns, float size);
/* f32 [1, count], from `low` to `high`. */
struct matrix selftest_vector(struct selftest *test, int64_t count, float low, float high);
void selftest_set(struct selftest *test, struct matrix matrix, int64_t row, int64_t column,
                  float value);
/* A buffer of that many bytes, and where to write what the device is to be given. */
struct buffer selftest_bytes(struct selftest *test, int64_t bytes);
void *selftest_given(const struct selftest *test, struct buffer buffer);

/* Uploads the operands made since the last call. Gives the device, or NULL if it has failed. */
struct device *selftest_device(struct selftest *test);
#define SELFTEST_RUN(test, name, ...)                                                              \
    do {                                                                                           \
        struct name##_op selftest_op = {__VA_ARGS__};                                              \
        if (selftest_device(test))                                                                 \
            (test)->device->name((test)->device, &selftest_op);                                    \
    } while (0)

/* ---- Results ---- */

const void *selftest_found(const struct selftest *test, struct buffer buffer);
float selftest_get(const struct selftest *test, struct matrix matrix, int64_t row, int64_t column);
/* Collects the device's memory, for the two above, and allows those bytes to have changed. */
void selftest_accept(struct selftest *test, struct buffer buffer, int64_t bytes);
void selftest_accept_matrix(struct selftest *test, struct matrix matrix);

/* Where `wanted` is not finite, `found` must not be either. It notes the share of the tolerance. */
bool selftest_agree(struct selftest *test, double found, double wanted, double tolerance);
/* Compares that way with the CPU's value. */
void selftest_expect_value(struct selftest *test, const char *what, double value, double tolerance);
/*
 * Accepts and compares. Each element may differ by `tolerance` times the sum of its size
 * and the matrix's root mean square, and unless that is 0, by one step of a 16-bit type too.
 */
void selftest_expect(struct selftest *test, struct matrix matrix, double tolerance);
void selftest_mismatch(struct selftest *test, const char *format, ...) PRINTF_LIKE(2, 3);

/* ---- The checks: one for each operation ---- */

#define DECLARE_CHECK(name) void check_##name(struct selftest *test);
CARD_OPERATIONS(DECLARE_CHECK)
DECLARE_CHECK(transfers)
DECLARE_CHECK(factor_batch)
DECLARE_CHECK(quantize_batch)
#undef DECLARE_CHECK

/* Two orders of summing in f32 stay well within this. */
#define TOLERANCE_F32 5e-5
/* A device may round the queries, keys, values and softmax to bf16. */
#define TOLERANCE_ATTENTION 4e-2

#endif
