/* Reading and writing a matrix's rows as floats, and sharing its rows among the threads. */
#ifndef QUENCH_KERNELS_CPU_ROWS_H
#define QUENCH_KERNELS_CPU_ROWS_H

#include "kernels/cpu/vector.h"

enum { RUN = 1024 }; /* floats of a row that an operation holds on its stack at a time */

static inline void *matrix_at(struct matrix matrix, int64_t row, int64_t column)
{
    return cpu_pointer(
        buffer_at(matrix.data, (row * matrix.stride + column) * element_bytes(matrix.type)));
}

static inline struct matrix matrix_block(struct matrix matrix, int64_t top, int64_t rows,
                                         int64_t left, int64_t columns)
{
    return matrix_columns(matrix_rows(matrix, top, rows), left, columns);
}

static inline float vector_dot(const float *a, const float *b, int64_t count)
{
    vector sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 * VECTOR_LANES <= count; i += 4 * VECTOR_LANES)
        for (int part = 0; part < 4; part++)
            sums[part] = vector_multiply_add(((const vector *)(a + i))[part],
                                             ((const vector *)(b + i))[part], sums[part]);
    vector sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (; i < count; i += VECTOR_LANES)
        sum += vector_load(a + i, count - i) * vector_load(b + i, count - i);
    return vector_sum(sum);
}

void VARIANT(floats_load)(float *to, const void *from, enum element type, int64_t count);
void VARIANT(floats_store)(void *to, enum element type, const float *from, int64_t count);

typedef void row_function(const void *op, int64_t row);

/* Calls `function` for each row of `shape`, on all threads. */
void VARIANT(for_each_row)(struct device *device, struct matrix shape, row_function *function,
                           const void *op);

#endif
