/* The header of one GGUF file: parsing it, and file.h's functions that look into it. */
#ifndef QUENCH_FORMATS_GGUF_HEADER_H
#define QUENCH_FORMATS_GGUF_HEADER_H

#include "engine/formats/gguf/file.h"

/* Adds the keys and tensors of `file` to an empty `gguf`, which must be closed whatever happens. */
enum quench_status gguf_parse_header(const struct file *file, struct gguf *gguf,
                                     struct quench_error *error);

#endif
