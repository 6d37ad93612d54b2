/* GGUF, llama.cpp's format, as a container. */
#ifndef QUENCH_FORMATS_GGUF_GGUF_H
#define QUENCH_FORMATS_GGUF_GGUF_H

#include "engine/formats/container.h"

extern const struct container gguf_container;
/* The keys that hold an output's docs. */
extern const char *const DOC_KEYS[DOC_COUNT];

#endif
