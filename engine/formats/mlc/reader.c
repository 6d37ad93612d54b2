/* Reads a folder of MLC weights, quench's or those of MLC's own converter. */
#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/formats/mlc/container.h"
#include "engine/formats/mlc/matrix.h"
#include "engine/formats/mlc/mode.h"
#include "engine/formats/mlc/parameters.h"
#include "engine/formats/mlc/tensors.h"
#include "engine/formats/renamed_tensors.h"

/* A stored tensor, from the first row of one part on. */
struct found {
    struct position start;
    enum element type; /* unless it holds codes */
};

struct cache {
    struct renamed_tensors tensors;
    const struct scheme *mode;
    struct mlc_matrix *matrices; /* for each module; a router has only `scales`, its floats */
    struct found *vectors;       /* for each tensor */
    int64_t table_bytes;
};

static bool recognises(const char *path)
{
    return mlc_index_name(path) != NULL;
}

static enum quench_status read_mode(struct cache *cache, struct quench_error *error)
{
    json_t *config;
    TRY(folder_load_json(cache->tensors.path, MLC_CHAT_CONFIG, &config, error));
    const char *name = json_string_value(json_object_get(config, "quantization"));
    cache->mode = name ? mlc_mode_find(name) : NULL;
    enum quench_status status = QUENCH_OK;
    if (!cache->mode)
        status =
            FAIL_INPUT(error, "%s is in the mode %s: quench reads q4f16_1, q4f32_1 and q3f16_1",
                       cache->tensors.path, name ? name : "unknown");
    json_decref(config);
    return status;
}

static enum quench_status find(const struct cache *cache, const char *stem,
                               struct stored_tensor wanted, struct found *found,
                               struct quench_error *error)
{
    const struct tensor *stored = renamed_find(&cache->tensors, stem, wanted.suffix);
    bool halved = stored && wanted.type == TENSOR_F32 && stored->type == TENSOR_BF16;
    wanted.type = halved ? TENSOR_BF16 : wanted.type;
    found->type = halved ? ELEMENT_BF16 : cache->mode->grid.scale_type;
    return renamed_require(&cache->tensors, stem, &wanted, &found->start, error);
}

static enum quench_status find_parts(struct cache *cache, const struct mlc_parameter *parameter,
                                     struct quench_error *error)
{
    struct stored_tensor tensors[MLC_MOST_TENSORS];
    struct found codes = {0}, floats;
    int count = mlc_tensors(parameter, &cache->mode->grid, tensors);
    if (parameter->kind == MLC_QUANTIZED)
        TRY(find(cache, parameter->name, tensors[MLC_CODES], &codes, error));
    TRY(find(cache, parameter->name, tensors[count - 1], &floats, error));
    struct mlc_matrix whole = {&cache->mode->grid, parameter->columns, floats.type, codes.start,
                               floats.start};
    int64_t first = 0;
    for (int i = 0; i < parameter->part_count; i++) {
        int part = mlc_part(parameter, i);
        if (mlc_is_vector(parameter))
            cache->vectors[part] = (struct found){
                position_after(floats.start, first * element_bytes(floats.type)), floats.type};
        else
            cache->matrices[part] = mlc_matrix_after(whole, first);
        first += mlc_part_rows(cache->tensors.model, parameter, i);
    }
    return QUENCH_OK;
}

static enum quench_status find_parameters(struct cache *cache, struct quench_error *error)
{
    const struct quench_model *model = cache->tensors.model;
    cache->matrices = NEW(struct mlc_matrix, model->info.module_count);
    cache->vectors = NEW(struct found, model->checkpoint.tensor_count);
    if (!cache->matrices || !cache->vectors)
        return FAIL_MEMORY(error);
    struct mlc_parameter parameter;
    for (int at = 0; mlc_next_parameter(model, &at, &parameter);)
        TRY(find_parts(cache, &parameter, error));
    if (mlc_ties_head(model))
        cache->matrices[model->decoder->head] = cache->matrices[model->decoder->embedding];
    cache->table_bytes = model->info.module_count * (int64_t)sizeof *cache->matrices +
                         model->checkpoint.tensor_count * (int64_t)sizeof *cache->vectors +
                         cache->tensors.checkpoint.table_bytes;
    return QUENCH_OK;
}

static enum quench_status open_cache(const char *path, const struct quench_model *model,
                                     void **state, struct quench_error *error)
{
    struct cache *cache = *state = NEW(struct cache, 1);
    if (!cache)
        return FAIL_MEMORY(error);
    *cache = (struct cache){.tensors = {model, path, .consumer = "MLC"}};
    if (!mlc_family_of(model))
        return FAIL_INPUT(error,
                          "%s holds MLC weights, which quench reads only for llama, mistral, "
                          "mixtral, qwen2 and qwen3: give the model that it was made from",
                          path);
    TRY(read_mode(cache, error));
    TRY(mlc_tensors_open(path, &cache->tensors.checkpoint, error));
    return find_parameters(cache, error);
}

static void close_cache(void *state)
{
    struct cache *cache = state;
    checkpoint_close(&cache->tensors.checkpoint);
    free(cache->matrices);
    free(cache->vectors);
    free(cache);
}

static int64_t table_bytes(const void *state)
{
    return ((const struct cache *)state)->table_bytes;
}

static enum quench_status read_rows(const void *state, int module, int64_t first_row, int64_t rows,
                                    void *values, enum element *type, struct quench_error *error)
{
    const struct cache *cache = state;
    const struct mlc_matrix *matrix = &cache->matrices[module];
    if (!matrix->scales.file)
        return renamed_fail_absent(&cache->tensors,
                                   cache->tensors.model->modules[module].about.name, error);
    *type = ELEMENT_F32;
    if (matrix->codes.file)
        return mlc_matrix_read(matrix, first_row, rows, values, error);
    struct plain_matrix router =
        plain_alone(cache->tensors.model, module, matrix->scales, matrix->scale_type);
    return plain_read_rows(&router, first_row, rows, values, type, error);
}

static enum quench_status read_vector(const void *state, int tensor, float *values,
                                      struct quench_error *error)
{
    const struct cache *cache = state;
    const struct tensor *original = &cache->tensors.model->checkpoint.tensors[tensor];
    const struct found *found = &cache->vectors[tensor];
    if (!found->start.file)
        return renamed_fail_absent(&cache->tensors, original->name, error);
    return floats_read(found->start, found->type, values, tensor_elements(original), error);
}

const struct reader_format mlc_reader_format = {
    .recognises = recognises,
    .open = open_cache,
    .close = close_cache,
    .table_bytes = table_bytes,
    .read_rows = read_rows,
    .read_vector = read_vector,
};
