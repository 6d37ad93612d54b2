/* The format of Apple's mlx-lm: safetensors under its names, with experts stacked. */
#ifndef QUENCH_FORMATS_MLX_CONTAINER_H
#define QUENCH_FORMATS_MLX_CONTAINER_H

#include "engine/formats/container.h"
#include "engine/formats/reader_format.h"

extern const struct container mlx_container;
extern const struct reader_format mlx_reader_format;

/* The part of a config.json that says how MLX's weights are quantized, or NULL. */
json_t *mlx_quantization(const json_t *config);

#endif
