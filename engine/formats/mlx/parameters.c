#include "engine/formats/mlx/parameters.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"

/* A cursor counts sublayers, then these, then operations, then a slot for each weight and bias. */
enum { OWN, ROUTED, SHARED, SUBLAYER_PARTS };
enum { OP_SLOTS = 2 * OP_MAX_WEIGHTS, PART_SLOTS = SUBLAYER_MAX_OPS * OP_SLOTS };

/* False if the slot is empty. */
static bool describe(const struct quench_model *model, const struct op *op, int slot,
                     struct mlx_parameter *parameter)
{
    const struct weight *weight = parameter->weight = &op->weights[slot / 2];
    if (!weight->name || (slot % 2 && !(weight->columns && weight->bias)) ||
        (weight->common && parameter->layer > 0) ||
        (weight->role == QUENCH_ROLE_HEAD && mlx_ties_head(model)))
        return false;
    parameter->kind = slot % 2 ? MLX_BIAS : weight->columns ? MLX_MATRIX : MLX_TENSOR;
    parameter->rows = weight->rows * max64(weight->taps, 1);
    parameter->columns = parameter->kind == MLX_MATRIX ? weight->columns : 1;
    parameter->halves = op->kind == OP_GATED && op->interleaved ? 2 : 1;
    parameter->offset = op->kind == OP_NORM && (mlx_family_of(model)->traits & MLX_SHIFTED_NORMS)
                            ? op->norm.offset
                            : 0;
    return true;
}

bool mlx_next_parameter(const struct quench_model *model, int *at, struct mlx_parameter *parameter)
{
    const struct decoder *decoder = model->decoder;
    int end = mlx_family_of(model) ? decoder->sublayer_count * SUBLAYER_PARTS * PART_SLOTS : 0;
    while (*at < end) {
        int part = *at / PART_SLOTS % SUBLAYER_PARTS, op = *at % PART_SLOTS / OP_SLOTS;
        const struct sublayer *outer = &decoder->sublayers[*at / PART_SLOTS / SUBLAYER_PARTS];
        const struct sublayer *own = part == OWN      ? outer
                                     : part == ROUTED ? outer->routed
                                                      : outer->shared;
        if ((part != OWN && !own) || op >= own->op_count) {
            *at = (int)round_up(*at + 1, PART_SLOTS);
            continue;
        }
        parameter->layer = outer->layer;
        parameter->parts = part == ROUTED ? decoder->routing.expert_count : 1;
        parameter->stride = part == ROUTED ? outer->modules_in_expert : 0;
        if (describe(model, &own->ops[op], (*at)++ % OP_SLOTS, parameter))
            return true;
    }
    return false;
}

/* `end` is that of "...experts.w1". */
static char *name_stack(const struct mlx_family *family, const struct mlx_parameter *parameter,
                        char *end)
{
    end -= strlen(parameter->weight->name) + strlen("experts.");
    end = stpcpy(end, name_or(family->stack, "switch_mlp"));
    if (parameter->halves > 1)
        return end;
    return stpcpy(stpcpy(stpcpy(end, "."), quench_role_name(parameter->weight->role)), "_proj");
}

void mlx_name(const struct quench_model *model, const struct mlx_parameter *parameter, bool nested,
              char name[WEIGHT_NAME_SIZE])
{
    const struct mlx_family *family = mlx_family_of(model);
    char own[WEIGHT_NAME_SIZE];
    char *end =
        weight_name(parameter->weight, name_or(model->decoder->family->names.root, "model."),
                    parameter->layer, NONE, own);
    if (parameter->stride)
        end = name_stack(family, parameter, end);
    for (int i = 0; i < MLX_MOST_RENAMES && family->renames[i][0]; i++)
        if (string_ends_with(own, family->renames[i][0]))
            end = stpcpy(end - strlen(family->renames[i][0]), family->renames[i][1]);
    stpcpy(stpcpy(name, nested ? MLX_NESTED_PREFIX : ""), own);
}

const char *mlx_half_name(const struct mlx_parameter *parameter, int half)
{
    return parameter->halves == 1 ? "" : half ? ".up_proj" : ".gate_proj";
}

struct mlx_storage mlx_storage_of(const struct quench_model *model, const struct scheme *scheme)
{
    if (!scheme)
        return (struct mlx_storage){.type = model->float_type};
    const struct grid *grid = &scheme->grid;
    return (struct mlx_storage){grid->bits, (int)grid->group, grid->kind == GRID_E2M1,
                                grid->scale_type};
}

/* One stray f32 tensor would make MLX compute all that follows in f32. */
struct mlx_storage mlx_storage_in(const struct qconfig *qconfig,
                                  const struct mlx_parameter *parameter)
{
    if (parameter->kind == MLX_TENSOR && parameter->weight->f32)
        return (struct mlx_storage){.type = ELEMENT_F32};
    return mlx_storage_of(qconfig->model, parameter->kind == MLX_MATRIX
                                              ? qconfig_scheme(qconfig, mlx_module(parameter, 0))
                                              : NULL);
}

static const char *suffix_of(const struct mlx_parameter *parameter, int half, int piece)
{
    static const char *const suffixes[][MLX_PIECES + 1] = {
        {".weight", ".scales", ".biases", ".bias"},
        {".gate_proj.weight", ".gate_proj.scales", ".gate_proj.biases", ".gate_proj.bias"},
        {".up_proj.weight", ".up_proj.scales", ".up_proj.biases", ".up_proj.bias"}};
    if (parameter->weight->bare)
        return "";
    return suffixes[parameter->halves - 1 + half][parameter->kind == MLX_BIAS ? MLX_PIECES : piece];
}

static struct stored_tensor tensor_of(const struct mlx_parameter *parameter,
                                      struct mlx_storage storage, int half, int piece)
{
    struct stored_tensor tensor = {suffix_of(parameter, half, piece),
                                   .type = storage.bits && piece == MLX_WEIGHT ? TENSOR_U32
                                           : storage.fp4                       ? TENSOR_U8
                                                         : element_tensor_type(storage.type)};
    int64_t rows = parameter->rows / parameter->halves,
            row_bytes = mlx_row_bytes(storage, parameter->columns, piece);
    tensor.bytes = parameter->parts * rows * row_bytes;
    if (parameter->stride)
        tensor.shape[tensor.rank++] = parameter->parts;
    tensor.shape[tensor.rank++] = parameter->weight->rows / parameter->halves;
    if (parameter->weight->taps) /* a convolution is [channels, taps, 1] */
        tensor.shape[tensor.rank++] = parameter->weight->taps;
    if (parameter->weight->taps || parameter->kind == MLX_MATRIX)
        tensor.shape[tensor.rank++] = row_bytes / tensor_type_bytes(tensor.type);
    return tensor;
}

int mlx_tensors(const struct mlx_parameter *parameter, struct mlx_storage storage,
                struct stored_tensor *tensors)
{
    int pieces = mlx_piece_count(storage);
    for (int i = 0; i < parameter->halves * pieces; i++)
        tensors[i] = tensor_of(parameter, storage, i / pieces, i % pieces);
    return parameter->halves * pieces;
}

struct mlx_matrix mlx_part(const struct mlx_parameter *parameter, struct mlx_storage storage,
                           const struct position *starts, int part)
{
    struct mlx_matrix matrix = {storage, parameter->columns, .halves = parameter->halves};
    int pieces = mlx_piece_count(storage);
    for (int i = 0; i < parameter->halves * pieces; i++)
        matrix.pieces[i] =
            position_after(starts[i], part * (parameter->rows / parameter->halves) *
                                          mlx_row_bytes(storage, parameter->columns, i % pieces));
    return matrix;
}
