/* The blocks of the IQ1, IQ2 and IQ3 types, one at a time, for blocks.c. */
#ifndef QUENCH_FORMATS_GGUF_CODEBOOK_BLOCKS_H
#define QUENCH_FORMATS_GGUF_CODEBOOK_BLOCKS_H

#include "engine/formats/gguf/blocks.h"

void codebook_block_pack(enum gguf_type type, const struct quantized_rows *rows, int64_t first,
                         uint8_t *bytes);
void codebook_block_decode(enum gguf_type type, const uint8_t *bytes, float *values);

#endif
