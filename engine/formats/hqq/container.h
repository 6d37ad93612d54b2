/* The hqq package's state dictionaries, in safetensors. */
#ifndef QUENCH_FORMATS_HQQ_CONTAINER_H
#define QUENCH_FORMATS_HQQ_CONTAINER_H

#include "engine/formats/container.h"
#include "engine/formats/hf/unpacking.h"

extern const struct container hqq_container;
extern const struct unpacking hqq_unpacking;

#endif
