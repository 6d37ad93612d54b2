/* A module's rows in a GGUF tensor, addressed by the source's row numbers. */
#ifndef QUENCH_FORMATS_GGUF_MATRIX_H
#define QUENCH_FORMATS_GGUF_MATRIX_H

#include <string.h>

#include "engine/formats/container.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/plain.h"

struct gguf_matrix {
    struct position start;
    enum gguf_type type;
    int64_t columns;
    struct permutation order; /* of the rows */
    int64_t first, rows;      /* of the reordered rows, those that lie here. Calls skip the rest. */
    struct position scale;    /* optional: of an f32 that multiplies the values */
};

/* `file` holds the tensor. */
struct gguf_matrix gguf_matrix_of(const struct quench_model *model, const struct file *file,
                                  const struct gguf_tensor *tensor, struct slab slab);

/* Gemma 4 keeps its experts' gains under the name that their tensor scales would have. */
static inline bool gguf_scales_are_gains(const char *architecture, const char *name)
{
    return strcmp(architecture, "gemma4") == 0 && strstr(name, "ffn_down_exps");
}

/* Of the f32 that multiplies that matrix of a weight's stack. It has no file if there is none. */
struct position gguf_scale_of(const struct gguf *gguf, const struct gguf_tensor *weight,
                              int64_t matrix);
/* Does nothing without a file. */
enum quench_status gguf_apply_scale(struct position scale, float *values, int64_t count,
                                    struct quench_error *error);

/* Of any supported type: whole blocks, from weight `first` of the rows that start at `from`. */
enum quench_status gguf_read_floats(struct position from, enum gguf_type type, int64_t columns,
                                    int64_t first, float *values, int64_t count,
                                    struct quench_error *error);

/* `type`, that of the values, is the matrix's own or else f32. */
enum quench_status gguf_matrix_read(const struct gguf_matrix *matrix, int64_t first_row,
                                    int64_t rows, void *values, enum element type,
                                    struct quench_error *error);
enum quench_status gguf_matrix_write_codes(const struct gguf_matrix *matrix,
                                           const struct quantized_rows *rows,
                                           struct quench_error *error);
/* The matrix is of floats. `type`, that of the values, is its own or else f32. */
enum quench_status gguf_matrix_write_floats(const struct gguf_matrix *matrix, int64_t first_row,
                                            int64_t rows, const void *values, enum element type,
                                            struct quench_error *error);

#endif
