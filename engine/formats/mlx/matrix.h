/*
 * Rows in MLX's tensors. `weight` holds a row's codes as one bit stream. With the affine mode a
 * weight is scale * code + bias; with MXFP4 the scales are E8M0 bytes, and there are no biases.
 */
#ifndef QUENCH_FORMATS_MLX_MATRIX_H
#define QUENCH_FORMATS_MLX_MATRIX_H

#include "engine/formats/container.h"
#include "engine/formats/plain.h"

enum { MLX_WEIGHT, MLX_SCALES, MLX_BIASES, MLX_PIECES, MLX_MOST_TENSORS = 2 * MLX_PIECES };

/* How the rows are stored. */
struct mlx_storage {
    int bits; /* 0 for floats, which are all in `weight` */
    int group;
    bool fp4;
    enum element type; /* of those floats, or of scales and biases */
};

static inline int mlx_piece_count(struct mlx_storage storage)
{
    return !storage.bits ? 1 : storage.fp4 ? 2 : MLX_PIECES;
}

/* A small tensor is a matrix of one column. */
struct mlx_matrix {
    struct mlx_storage storage;
    int64_t columns;
    int halves; /* 2 if even and odd rows have tensors of their own, as gpt-oss's gate and up do */
    struct position pieces[MLX_MOST_TENSORS]; /* all of the first half, then all of the second */
};

int64_t mlx_row_bytes(struct mlx_storage storage, int64_t columns, int piece);

enum quench_status mlx_matrix_write(const struct mlx_matrix *matrix,
                                    const struct quantized_rows *rows, struct quench_error *error);
enum quench_status mlx_matrix_write_floats(const struct mlx_matrix *matrix, int64_t first_row,
                                           int64_t rows, const float *values,
                                           struct quench_error *error);
enum quench_status mlx_matrix_read(const struct mlx_matrix *matrix, int64_t first_row, int64_t rows,
                                   float *values, struct quench_error *error);

#endif
