/* Reads a folder of MLX weights, quench's or those of mlx-lm's own converter. */
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/mlx/container.h"
#include "engine/formats/mlx/parameters.h"
#include "engine/formats/renamed_tensors.h"

struct small_tensor {
    float offset;
    struct mlx_matrix matrix;
};

struct folder {
    struct renamed_tensors tensors;
    bool nested;
    struct mlx_matrix *matrices; /* for each module */
    int *places;                 /* for each tensor of the model: 1 + its place in `small`, or 0 */
    struct small_tensor *small;
    int64_t small_count, capacity;
};

static bool recognises(const char *path)
{
    json_t *config = NULL;
    bool found =
        path_is_folder(path) &&
        folder_load_json(path, "config.json", &config, &(struct quench_error){0}) == QUENCH_OK &&
        mlx_quantization(config);
    json_decref(config);
    return found;
}

static int64_t last_size(const struct tensor *tensor)
{
    return tensor && tensor->rank ? tensor->shape[tensor->rank - 1] : 0;
}

/* Shapes and types tell, as they tell mlx-lm. False for a mode that quench does not read. */
static bool find_storage(const struct folder *folder, const struct mlx_parameter *parameter,
                         const char *stem, struct mlx_storage *storage)
{
    struct stored_tensor plain[MLX_MOST_TENSORS];
    *storage = (struct mlx_storage){0};
    mlx_tensors(parameter, *storage, plain);
    char half[2 * WEIGHT_NAME_SIZE];
    stpcpy(stpcpy(half, stem), mlx_half_name(parameter, 0));
    const struct tensor *weight = renamed_find(&folder->tensors, stem, plain->suffix),
                        *scales = renamed_find(&folder->tensors, half, ".scales");
    if (!scales || parameter->kind != MLX_MATRIX) {
        if (weight)
            tensor_type_element(weight->type, &storage->type);
        return true;
    }
    int64_t columns = parameter->columns, group = columns / max64(last_size(scales), 1),
            bits = min64(last_size(weight), columns) * 32 / columns;
    storage->bits = (int)bits;
    storage->group = (int)min64(group, 256);
    storage->fp4 = !tensor_type_element(scales->type, &storage->type);
    if (storage->fp4 ? bits != 4 || group != 32 : group != 32 && group != 64 && group != 128)
        return false;
    return bits >= 1 && bits <= 8 && columns % group == 0;
}

static enum quench_status find_tensors(const struct folder *folder,
                                       const struct mlx_parameter *parameter,
                                       struct mlx_storage *storage, struct position *starts,
                                       struct quench_error *error)
{
    char stem[WEIGHT_NAME_SIZE];
    struct stored_tensor wanted[MLX_MOST_TENSORS];
    mlx_name(folder->tensors.model, parameter, folder->nested, stem);
    if (!find_storage(folder, parameter, stem, storage))
        return FAIL_INPUT(error,
                          "%s: %s is in neither of the modes that quench reads, affine and mxfp4, "
                          "or has another width than %s calls for",
                          folder->tensors.path, stem, folder->tensors.model->info.source);
    if (parameter->weight->role == QUENCH_ROLE_KV_B &&
        !renamed_find(&folder->tensors, stem, ".weight"))
        return FAIL_INPUT(error,
                          "%s has no %s: quench does not read the two parts into which "
                          "mlx-lm's converter cuts it",
                          folder->tensors.path, stem);
    for (int i = 0, count = mlx_tensors(parameter, *storage, wanted); i < count; i++)
        TRY(renamed_require(&folder->tensors, stem, &wanted[i], &starts[i], error));
    return QUENCH_OK;
}

static enum quench_status find_parts(struct folder *folder, const struct mlx_parameter *parameter,
                                     struct quench_error *error)
{
    struct mlx_storage storage;
    struct position starts[MLX_MOST_TENSORS];
    TRY(find_tensors(folder, parameter, &storage, starts, error));
    for (int part = 0; part < parameter->parts; part++) {
        struct mlx_matrix matrix = mlx_part(parameter, storage, starts, part);
        int index = mlx_module(parameter, part);
        if (parameter->kind == MLX_MATRIX) {
            folder->matrices[index] = matrix;
            continue;
        }
        /* A source's stack of biases is read from its first expert's on. */
        index = parameter->kind == MLX_BIAS ? folder->tensors.model->modules[index].bias : index;
        if (folder->places[index])
            continue;
        if (!RESERVE(folder->small, folder->capacity, folder->small_count + 1))
            return FAIL_MEMORY(error);
        folder->small[folder->small_count++] = (struct small_tensor){parameter->offset, matrix};
        folder->places[index] = (int)folder->small_count;
    }
    return QUENCH_OK;
}

static enum quench_status open_folder(const char *path, const struct quench_model *model,
                                      void **state, struct quench_error *error)
{
    struct folder *folder = *state = NEW(struct folder, 1);
    if (!folder)
        return FAIL_MEMORY(error);
    *folder = (struct folder){{model, path, .consumer = "mlx-lm"},
                              .matrices = NEW(struct mlx_matrix, model->info.module_count),
                              .places = NEW(int, model->checkpoint.tensor_count)};
    if (!folder->matrices || !folder->places)
        return FAIL_MEMORY(error);
    if (!mlx_family_of(model))
        return FAIL_INPUT(error,
                          "%s holds MLX weights, which quench does not read for %s: give the model "
                          "that it was made from",
                          path, model->info.architecture);
    TRY(checkpoint_open(path, &folder->tensors.checkpoint, error));
    for (int i = 0; i < folder->tensors.checkpoint.tensor_count; i++)
        folder->nested |=
            string_starts_with(folder->tensors.checkpoint.tensors[i].name, MLX_NESTED_PREFIX);
    struct mlx_parameter parameter;
    for (int at = 0; mlx_next_parameter(model, &at, &parameter);)
        TRY(find_parts(folder, &parameter, error));
    if (mlx_ties_head(model))
        folder->matrices[model->decoder->head] = folder->matrices[model->decoder->embedding];
    return QUENCH_OK;
}

static void close_folder(void *state)
{
    struct folder *folder = state;
    checkpoint_close(&folder->tensors.checkpoint);
    free(folder->matrices);
    free(folder->places);
    free(folder->small);
    free(folder);
}

static int64_t table_bytes(const void *state)
{
    const struct folder *folder = state;
    return folder->tensors.model->info.module_count * (int64_t)sizeof *folder->matrices +
           folder->tensors.model->checkpoint.tensor_count * (int64_t)sizeof *folder->places +
           folder->capacity * (int64_t)sizeof *folder->small +
           folder->tensors.checkpoint.table_bytes;
}

static enum quench_status read_rows(const void *state, int module, int64_t first_row, int64_t rows,
                                    void *values, enum element *type, struct quench_error *error)
{
    const struct folder *folder = state;
    if (!folder->matrices[module].columns)
        return renamed_fail_absent(&folder->tensors,
                                   folder->tensors.model->modules[module].about.name, error);
    *type = ELEMENT_F32;
    return mlx_matrix_read(&folder->matrices[module], first_row, rows, values, error);
}

static enum quench_status read_vector(const void *state, int tensor, float *values,
                                      struct quench_error *error)
{
    const struct folder *folder = state;
    const struct tensor *original = &folder->tensors.model->checkpoint.tensors[tensor];
    if (!folder->places[tensor])
        return renamed_fail_absent(&folder->tensors, original->name, error);
    const struct small_tensor *small = &folder->small[folder->places[tensor] - 1];
    int64_t count = tensor_elements(original);
    TRY(mlx_matrix_read(&small->matrix, 0, count, values, error));
    for (int64_t i = 0; i < count; i++)
        values[i] -= small->offset;
    return QUENCH_OK;
}

const struct reader_format mlx_reader_format = {
    .recognises = recognises,
    .open = open_folder,
    .close = close_folder,
    .table_bytes = table_bytes,
    .read_rows = read_rows,
    .read_vector = read_vector,
};
