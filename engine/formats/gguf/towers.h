/* The tensors of a vision or audio tower, as llama.cpp's mmproj file holds them. */
#ifndef QUENCH_FORMATS_GGUF_TOWERS_H
#define QUENCH_FORMATS_GGUF_TOWERS_H

#include "engine/formats/gguf/contents.h"

/* The row of the embedding that Pixtral puts between an image's lines. Its `first` is left at 0. */
#define IMAGE_BREAK_TENSOR "v.token_embd.img_break"

/* Whether llama.cpp has a name for that source tensor. */
bool tower_has(const struct quench_model *model, int tensor);
/* Each has its type and bytes: `type`, unless llama.cpp needs another. */
enum quench_status tower_visit(const struct quench_model *model, enum gguf_type type,
                               content_visitor *visit, void *context, struct quench_error *error);

#endif
