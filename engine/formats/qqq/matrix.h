/* A module [N, K] in the order that QQQ's kernel wants. PACK_ORDER_ROWS divides N, and 16 divides
 * K. */
#ifndef QUENCH_FORMATS_QQQ_MATRIX_H
#define QUENCH_FORMATS_QQQ_MATRIX_H

#include "engine/formats/hf/interleaved.h"

/*
 * With G > 1 groups in a row, weight = round((nibble - 8) * s_group) * s_channel. With one there is
 * no s_group, and the nibble is the top of a signed byte: weight = byte * s_channel.
 */
struct qqq_matrix {
    int64_t rows, columns, groups;
    struct position codes;          /* B: I32 [K/16, 2N] */
    struct position channel_scales; /* F32 [1, N] */
    struct position group_scales;   /* F16 [G, N] */
};

enum quench_status qqq_write_rows(const struct qqq_matrix *matrix,
                                  const struct quantized_rows *rows, struct quench_error *error);
/* f32 [rows, K]. Safe from several threads. */
enum quench_status qqq_read_rows(const struct qqq_matrix *matrix, int64_t first_row, int64_t rows,
                                 float *values, struct quench_error *error);

#endif
