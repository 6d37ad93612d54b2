/* GGUF's blocks: what a method leaves, packed into bytes, and any file's bytes decoded. */
#ifndef QUENCH_FORMATS_GGUF_BLOCKS_H
#define QUENCH_FORMATS_GGUF_BLOCKS_H

#include "engine/formats/container.h"
#include "engine/formats/gguf/types.h"

/* Of a supported type that is not floating-point, as in the two functions below. */
const struct grid *gguf_grid(enum gguf_type type);

/* The gguf_run_bytes of the rows' weights, taken as one sequence. */
void gguf_pack(enum gguf_type type, const struct quantized_rows *rows, int64_t columns,
               int64_t first, int64_t count, uint8_t *bytes);
/* Whole blocks. If the type has row scales, they are of one row, whose scale is given. */
void gguf_decode(enum gguf_type type, const uint8_t *row_scale, const uint8_t *bytes, int64_t count,
                 float *values);

/* Whether gguf_unpack takes the type. */
bool gguf_unpacks(enum gguf_type type);
/* The inverse of gguf_pack. */
void gguf_unpack(enum gguf_type type, const uint8_t *bytes, int64_t first, int64_t count,
                 struct code_rows to);

#endif
