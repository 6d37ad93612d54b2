/* Quantized weights decoded again, in the source's own tensors: loads wherever the source does. */
#ifndef QUENCH_FORMATS_HF_DENSE_H
#define QUENCH_FORMATS_HF_DENSE_H

#include "engine/formats/container.h"

extern const struct container dense_container;

#endif
