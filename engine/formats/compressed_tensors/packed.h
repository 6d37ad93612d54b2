/* A matrix [N, K] as compressed-tensors stores it, with G groups in a row. */
#ifndef QUENCH_FORMATS_COMPRESSED_TENSORS_PACKED_H
#define QUENCH_FORMATS_COMPRESSED_TENSORS_PACKED_H

#include "engine/formats/container.h"
#include "engine/formats/hf/unpacking.h"

/* How the codes are stored. Integers are plus 2^(bits-1) when packed, as the methods leave them. */
enum code_form {
    CODES_PACKED, /* I32 [N, words(K)]: each row is a bit stream */
    CODES_I8,     /* I8 [N, K], signed, at any width */
    CODES_E4M3,   /* F8_E4M3 [N, K] */
    CODES_E5M2,   /* F8_E5M2 [N, K]; only read */
    CODES_E2M1,   /* U8 [N, K/2], the even column in the low nibble */
};

struct packed_matrix {
    int64_t rows, columns;
    int64_t scale_rows, group_size; /* of the weights that share a scale; edges may be short */
    enum code_form form;
    int bits;
    enum tensor_type
        scale_type; /* an element, F8_E4M3, or F8_E8M0 or U8 for the exponent plus 127 */
    struct position codes;
    struct position scales; /* [N / scale_rows, G] */
    struct position zeros; /* I32 [words(N), G]: each column is a bit stream; absent if symmetric */
    struct position divisor; /* F32 [1], of every scale; optional */

    /* Other tools write these; quench only reads them. */
    struct position column_groups; /* I32 [K]; absent when groups are runs of columns */
    bool byte_zeros;               /* I8 and signed, shaped as the scales */
    bool multiplies;               /* by the divisor, as ModelOpt does */
    bool one_scale;                /* for all slabs of a stack */
};

/* The tensors that these members call for. */
struct stored_tensor packed_codes_tensor(const struct packed_matrix *matrix);
struct stored_tensor packed_scales_tensor(const struct packed_matrix *matrix);
struct stored_tensor packed_zeros_tensor(const struct packed_matrix *matrix);

enum quench_status packed_write_rows(const struct packed_matrix *matrix,
                                     const struct quantized_rows *rows, struct quench_error *error);
/* Safe from several threads. There are no codes of E5M2. */
enum quench_status packed_read(const struct packed_matrix *stack, struct packed_request request,
                               struct quench_error *error);

/* The pieces of a packed_tensor that is such a matrix, or a stack of them. */
enum { PACKED_CODES, PACKED_SCALES, PACKED_ZEROS, PACKED_DIVISOR, PACKED_COLUMN_GROUPS };
enum code_form packed_form_of(const struct tensor *codes);
struct packed_matrix packed_matrix_of(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      const struct position *pieces);

#endif
