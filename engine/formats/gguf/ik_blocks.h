/* The blocks of ik_llama.cpp's own types, one at a time, for blocks.c. */
#ifndef QUENCH_FORMATS_GGUF_IK_BLOCKS_H
#define QUENCH_FORMATS_GGUF_IK_BLOCKS_H

#include "engine/formats/gguf/blocks.h"

/* Into zeroed bytes. A row's first block follows its scale; this returns the bytes of that. */
int ik_block_pack(enum gguf_type type, const struct quantized_rows *rows, int64_t columns,
                  int64_t first, uint8_t *bytes);
void ik_block_decode(enum gguf_type type, const uint8_t *row_scale, const uint8_t *bytes,
                     float *values);

#endif
