/*
 * Codes [N, K] stored the other way up, as GPTQ, AWQ and QQQ have them: the tensor is a list of
 * lines of 32-bit words, and each line holds a few columns of every row.
 */
#ifndef QUENCH_FORMATS_HF_INTERLEAVED_H
#define QUENCH_FORMATS_HF_INTERLEAVED_H

#include "engine/formats/container.h"
#include "engine/formats/plain.h"

/* Each line repeats its pattern after this many rows, which ROW_ALIGNMENT is a multiple of. */
enum { PACK_ORDER_ROWS = 64, PACK_ORDER_MOST_COLUMNS = 16 };

struct spot {
    int row, column;
};

/* A line that is one bit stream. */
struct pack_order {
    int columns;
    /* Which code comes at this place, among the PACK_ORDER_ROWS x columns of a repeat. */
    struct spot (*locate)(int place);
};

struct interleaved_matrix {
    struct position start;
    int64_t rows, columns;
    int bits;
    /* NULL if each row is a bit stream instead, and line j holds word j of every row. */
    const struct pack_order *pack_order;
    int shift; /* added to each code, modulo 2^bits, as it is stored */
};

/* The shape of the I32 tensor. */
int64_t interleaved_lines(const struct interleaved_matrix *matrix);
int64_t interleaved_line_words(const struct interleaved_matrix *matrix);

/* `codes` is [rows, K]. The rows are aligned as those of struct quantized_rows. */
enum quench_status interleaved_write(const struct interleaved_matrix *matrix, int64_t first_row,
                                     int64_t rows, const uint8_t *codes,
                                     struct quench_error *error);
/* Any rows. Safe from several threads. */
enum quench_status interleaved_read(const struct interleaved_matrix *matrix, int64_t first_row,
                                    int64_t rows, uint8_t *codes, struct quench_error *error);

/*
 * Short runs of a line are slow to read, so a decoder fetches all its codes at once, into the last
 * quarter of its f32 result. Decoding in order overwrites only codes that it has used.
 */
static inline uint8_t *interleaved_staging(float *values, int64_t count)
{
    return (uint8_t *)values + 3 * count;
}

/* How many rows' scales, of `groups` each, to handle at a time: a multiple of PACK_ORDER_ROWS. */
int64_t interleaved_batch_rows(int64_t groups);

#endif
