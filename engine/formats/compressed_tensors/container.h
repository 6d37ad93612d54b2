/* The compressed-tensors format, which transformers, vLLM and SGLang load. */
#ifndef QUENCH_FORMATS_COMPRESSED_TENSORS_CONTAINER_H
#define QUENCH_FORMATS_COMPRESSED_TENSORS_CONTAINER_H

#include "engine/formats/container.h"
#include "engine/formats/hf/inventory.h"
#include "engine/formats/hf/unpacking.h"

extern const struct container compressed_tensors_container;
extern const struct unpacking compressed_tensors_unpacking;
module_packing compressed_tensors_packing;

#endif
