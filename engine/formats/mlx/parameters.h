/* A decoder's weights as mlx-lm names, stacks and shapes them once it has converted a model. */
#ifndef QUENCH_FORMATS_MLX_PARAMETERS_H
#define QUENCH_FORMATS_MLX_PARAMETERS_H

#include "engine/formats/hf/inventory.h"
#include "engine/formats/mlx/families.h"
#include "engine/formats/mlx/matrix.h"
#include "engine/model/architecture.h"

#define MLX_NESTED_PREFIX "language_model."

enum mlx_kind { MLX_MATRIX, MLX_BIAS, MLX_TENSOR };

/* A matrix, its bias or a small tensor; for routed experts, that of each of them in a stack. */
struct mlx_parameter {
    enum mlx_kind kind;
    const struct weight *weight;
    int layer;
    int parts, stride;     /* experts, and from one's module to the next's; 1 and 0 without them */
    int64_t rows, columns; /* of a part; only a matrix has several columns */
    int halves;            /* see struct mlx_matrix */
    float offset;          /* is added to what is stored */
};

/* Start with *at 0. A model without a family has none. */
bool mlx_next_parameter(const struct quench_model *model, int *at, struct mlx_parameter *parameter);

/* The module of a matrix or a bias. */
static inline int mlx_module(const struct mlx_parameter *parameter, int part)
{
    return parameter->weight->index + part * parameter->stride;
}

/* Writes what comes before its tensors' suffixes. */
void mlx_name(const struct quench_model *model, const struct mlx_parameter *parameter, bool nested,
              char name[WEIGHT_NAME_SIZE]);
/* What comes between that and ".weight". */
const char *mlx_half_name(const struct mlx_parameter *parameter, int half);

/* `scheme` is NULL for floats of the model's type. */
struct mlx_storage mlx_storage_of(const struct quench_model *model, const struct scheme *scheme);
/* How an output stores it. */
struct mlx_storage mlx_storage_in(const struct qconfig *qconfig,
                                  const struct mlx_parameter *parameter);
/* Lists its tensors in the order of a matrix's pieces, and returns their number. */
int mlx_tensors(const struct mlx_parameter *parameter, struct mlx_storage storage,
                struct stored_tensor *tensors);
/* One part, where those tensors lie at `starts`. */
struct mlx_matrix mlx_part(const struct mlx_parameter *parameter, struct mlx_storage storage,
                           const struct position *starts, int part);

#endif
