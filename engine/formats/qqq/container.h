/* QQQ's format: 4-bit weights that widen to 8 bits, for 8-bit inputs. GPTQModel loads it. */
#ifndef QUENCH_FORMATS_QQQ_CONTAINER_H
#define QUENCH_FORMATS_QQQ_CONTAINER_H

#include "engine/formats/container.h"
#include "engine/formats/hf/unpacking.h"

extern const struct container qqq_container;
extern const struct unpacking qqq_unpacking;

#endif
