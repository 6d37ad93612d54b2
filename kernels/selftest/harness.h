/*
 * An operation's check runs twice, with the same random numbers. On the CPU it records its results,
 * and on the card it compares them with the record. A check is a series of cases:
 *
 *   exam_begin, make the operands, run the operation, exam_expect each output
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

struct exam {
    const struct backend *backend;
    struct device *device;
    bool large;
    /* `memory` has two copies on the host: as it should be, and as it was last collected. */
    struct buffer memory, workspace;
    char *expected, *collected;
    int64_t capacity, used, uploaded, workspace_bytes;
    bool stale; /* the device has run since `collected` was */

    struct record *record;
    int64_t compared;
    uint64_t seed;
    int cases;
    char label[96];            /* of the case */
    char mismatch[256];        /* the first, or empty */
    enum quench_status status; /* of the device itself; it sticks */
    struct quench_error *error;
};

/* Close it whatever the status. */
enum quench_status exam_open(struct exam *exam, const struct backend *backend, int card, bool large,
                             struct quench_error *error);
void exam_close(struct exam *exam);
/* Runs a check. The CPU's exam fills `record`, and any other compares with it. */
enum quench_status exam_run(struct exam *exam, void (*check)(struct exam *exam),
                            struct record *record);

/* The case has exactly the workspace that its workload is promised. */
void exam_begin(struct exam *exam, struct workload workload, const char *label, ...)
    PRINTF_LIKE(3, 4);

static inline int64_t exam_size(const struct exam *exam, int64_t small, int64_t large)
{
    return exam->large ? large : small;
}

/* ---- Operands ---- */

/* From -1 to 1. */
float exam_uniform(struct exam *exam);
/* All NaN. From case to case, its rows are either aligned or have odd addresses and strides. */
struct matrix exam_blank(struct exam *exam, enum element type, int64_t rows, int64_t columns);
/* All NaN, aligned, and with that stride. */
struct matrix exam_strided(struct exam *exam, enum element type, int64_t rows, int64_t columns,
                           int64_t stride);
/* Random values within +-size. */
struct matrix exam_random(struct exam *exam, enum element type, int64_t rows, int64_t columns,
                          float size);
/* f32 [1, count], from `low` to `high`. */
struct matrix exam_vector(struct exam *exam, int64_t count, float low, float high);
void exam_set(struct exam *exam, struct matrix matrix, int64_t row, int64_t column, float value);
/* Room for that many bytes, and where to write what the device is to be given. */
struct buffer exam_bytes(struct exam *exam, int64_t bytes);
void *exam_given(const struct exam *exam, struct buffer buffer);

/* Uploads the operands made since the last call. Gives the device, or NULL if it has failed. */
struct device *exam_device(struct exam *exam);
#define EXAM_RUN(exam, name, ...)                                                                  \
    do {                                                                                           \
        struct name##_op exam_op = {__VA_ARGS__};                                                  \
        if (exam_device(exam))                                                                     \
            (exam)->device->name((exam)->device, &exam_op);                                        \
    } while (0)

/* ---- Results ---- */

const void *exam_found(const struct exam *exam, struct buffer buffer);
float exam_get(const struct exam *exam, struct matrix matrix, int64_t row, int64_t column);
/* Collects the device's memory, for the two above, and allows those bytes to have changed. */
void exam_accept(struct exam *exam, struct buffer buffer, int64_t bytes);
void exam_accept_matrix(struct exam *exam, struct matrix matrix);

/* Where the CPU's value is not finite, the card's must not be either. */
void exam_expect_value(struct exam *exam, const char *what, double value, double tolerance);
/*
 * Accepts and compares. Each element may differ by `tolerance` times the sum of its size
 * and the matrix's root mean square, and unless that is 0, by one step of a 16-bit type too.
 */
void exam_expect(struct exam *exam, struct matrix matrix, double tolerance);
void exam_mismatch(struct exam *exam, const char *format, ...) PRINTF_LIKE(2, 3);

/* ---- The checks: one for each operation ---- */

#define DECLARE_CHECK(name) void check_##name(struct exam *exam);
CARD_OPERATIONS(DECLARE_CHECK)
DECLARE_CHECK(transfers)
DECLARE_CHECK(quantize_batch)
#undef DECLARE_CHECK

/* Two orders of summing in f32 stay well within this. */
#define TOLERANCE_F32 5e-5

#endif
