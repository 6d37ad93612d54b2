/* AWQ's GEMM format, which AutoAWQ defined. It holds any method's 4-bit codes. */
#ifndef QUENCH_FORMATS_AWQ_CONTAINER_H
#define QUENCH_FORMATS_AWQ_CONTAINER_H

#include "engine/formats/container.h"
#include "engine/formats/hf/unpacking.h"

extern const struct container awq_container;
extern const struct unpacking awq_unpacking;

#endif
