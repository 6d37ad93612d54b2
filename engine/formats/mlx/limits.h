/* What a config.json or a recipe can ask for and mlx-lm would not do. */
#ifndef QUENCH_FORMATS_MLX_LIMITS_H
#define QUENCH_FORMATS_MLX_LIMITS_H

#include "engine/base/notes.h"
#include "engine/formats/scheme.h"

void mlx_review(const struct qconfig *qconfig, struct notes *notes);

#endif
