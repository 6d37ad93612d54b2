/* GPTQ's checkpoint format, which GPTQModel, vLLM and SGLang load. */
#ifndef QUENCH_FORMATS_GPTQ_CONTAINER_H
#define QUENCH_FORMATS_GPTQ_CONTAINER_H

#include "engine/formats/container.h"
#include "engine/formats/hf/unpacking.h"

/* The first writes version 1 unless a scheme is asymmetric. */
extern const struct container gptq_container, gptq_v2_container;
extern const struct unpacking gptq_unpacking;

#endif
