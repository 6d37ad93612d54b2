/* Chooses a folder's unpacking, and lists its tensors as floats. */
#include "engine/formats/hf/unpacking.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/awq/container.h"
#include "engine/formats/compressed_tensors/container.h"
#include "engine/formats/gptq/container.h"
#include "engine/formats/hqq/container.h"
#include "engine/formats/mlx/container.h"
#include "engine/formats/qqq/container.h"
#include "engine/model/family.h"
#include "engine/model/settings.h"
#include "engine/model/tensor_list.h"

#define USE_ORIGINAL "start from the original 16-bit checkpoint"

static const struct unpacking *const UNPACKINGS[] = {
    &scaled_unpacking, &compressed_tensors_unpacking,
    &gptq_unpacking,   &awq_unpacking,
    &qqq_unpacking,    &hqq_unpacking,
};

/* ---- For unpackings ---- */

bool packed_take_codes(const struct packed_folder *folder, int tensor, const char *suffix,
                       struct found_matrix *found)
{
    const char *name = packed_piece(folder, tensor)->name;
    if (!string_ends_with(name, suffix))
        return false;
    *(char *)mempcpy(found->stem, name, strlen(name) - strlen(suffix)) = '\0';
    found->packed.tensors[0] = tensor;
    return true;
}

int packed_find(const struct packed_folder *folder, int near, const char *stem, const char *suffix)
{
    char name[2 * TENSOR_NAME_ROOM];
    stpcpy(stpcpy(name, stem), suffix);
    return checkpoint_find_near(&folder->stored, name, near);
}

enum quench_status packed_need(const struct packed_folder *folder, struct found_matrix *found,
                               int piece, const char *suffix, struct quench_error *error)
{
    int *tensors = found->packed.tensors;
    if ((tensors[piece] = packed_find(folder, tensors[0], found->stem, suffix)) == NONE)
        return FAIL_INPUT(error, "%s is damaged: %s has no %s", folder->path, found->stem,
                          suffix + 1);
    return QUENCH_OK;
}

enum quench_status packed_require(const struct packed_folder *folder, int tensor, bool fits,
                                  struct quench_error *error)
{
    if (fits)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s: %s (%s) has another shape or type than its module's other tensors and "
                      "the quantization_config call for: download the model again",
                      folder->path, packed_piece(folder, tensor)->name,
                      tensor_type_name(packed_piece(folder, tensor)->type));
}

enum quench_status packed_find_column_groups(const struct packed_folder *folder,
                                             struct found_matrix *found, int piece,
                                             const char *suffix, struct quench_error *error)
{
    int *tensors = found->packed.tensors;
    if ((tensors[piece] = packed_find(folder, tensors[0], found->stem, suffix)) == NONE)
        return QUENCH_OK;
    const struct tensor *groups = packed_piece(folder, tensors[piece]);
    return packed_require(
        folder, tensors[piece],
        groups->type == TENSOR_I32 && tensor_elements(groups) == found->packed.columns, error);
}

enum quench_status packed_read_input_scale(const struct packed_folder *folder, int tensor,
                                           float *scale, struct quench_error *error)
{
    const struct tensor *stored = packed_piece(folder, tensor);
    if (tensor_holds_floats(stored) && tensor_elements(stored) == 1)
        TRY(checkpoint_read_floats(&folder->stored, tensor, 0, scale, 1, error));
    return packed_require(folder, tensor, *scale > 0 && isfinite(*scale), error);
}

enum quench_status packed_refuse_rotation(const struct packed_folder *folder, const char *key,
                                          struct quench_error *error)
{
    const json_t *rotation = json_object_get(folder->quantization, key);
    if (json_object_size(rotation) == 0 && json_string_length(rotation) == 0)
        return QUENCH_OK;
    return FAIL_INPUT(
        error, "%s has a %s: its weights are rotated, and quench reads only those that are not",
        folder->path, key);
}

enum element packed_element(const struct packed_folder *folder, int tensor)
{
    enum element type = ELEMENT_F32;
    tensor_type_element(packed_piece(folder, tensor)->type, &type);
    return type;
}

bool tensor_has_shape(const struct tensor *tensor, int64_t rows, int64_t columns)
{
    return tensor->rank == 2 && tensor->shape[0] == rows && tensor->shape[1] == columns;
}

bool tensor_holds_floats(const struct tensor *tensor)
{
    enum element type;
    return tensor_type_element(tensor->type, &type);
}

/* ---- The config ---- */

/* Older tools wrote a file of their own, which may not name the method. */
static enum quench_status find_config(struct packed_folder *folder, const json_t *config,
                                      const char **method, struct quench_error *error)
{
    static const char keys[] = "quantization_config compression_config";
    static const char *const files[][2] = {{"hf_quant_config.json", "modelopt"},
                                           {"quantize_config.json", "gptq"},
                                           {"quant_config.json", "awq"}};
    json_t *found = config_first(config, keys);
    found = found ? found : config_first(config_first(config, TEXT_CONFIG_KEYS), keys);
    folder->quantization = json_object_size(found) ? json_incref(found) : NULL;
    *method = !folder->quantization                     ? "fp8"
              : json_object_get(found, "quant_algo")    ? "modelopt"
              : json_object_get(found, "config_groups") ? "compressed-tensors"
                                                        : NULL;
    for (int i = 0; !folder->quantization && i < COUNT_OF(files); i++) {
        if (!folder_has(folder->path, files[i][0]))
            continue;
        TRY(folder_load_json(folder->path, files[i][0], &found, error));
        json_t *inner = json_object_get(found, "quantization");
        folder->quantization = json_incref(json_is_object(inner) ? inner : found);
        json_decref(found);
        *method = files[i][1];
    }
    const char *named = json_string_value(json_object_get(folder->quantization, "quant_method"));
    *method = named ? named : *method;
    return QUENCH_OK;
}

enum quench_status packed_folder_open(const char *path, const json_t *config,
                                      struct packed_folder **result, struct quench_error *error)
{
    struct packed_folder *folder = *result = NEW(struct packed_folder, 1);
    if (!folder || !(folder->path = string_copy(path)))
        return FAIL_MEMORY(error);
    const char *method;
    if (mlx_quantization(config))
        return FAIL_INPUT(error,
                          "%s holds MLX weights, which only eval, diff and verify read, beside "
                          "their model: " USE_ORIGINAL,
                          path);
    TRY(find_config(folder, config, &method, error));
    for (int i = 0; method && i < COUNT_OF(UNPACKINGS); i++)
        if (name_matches(method, UNPACKINGS[i]->methods))
            folder->unpacking = UNPACKINGS[i];
    if (!folder->unpacking)
        return FAIL_INPUT(
            error,
            "%s is quantized as \"%.60s\", and quench reads compressed-tensors, gptq, "
            "awq, qqq, hqq, fp8, mxfp4 and modelopt: " USE_ORIGINAL,
            path, method ? method : "unknown");
    return folder->unpacking->read_config ? folder->unpacking->read_config(folder, error)
                                          : QUENCH_OK;
}

void packed_folder_close(void *context)
{
    struct packed_folder *folder = context;
    if (!folder)
        return;
    checkpoint_close(&folder->stored);
    json_decref(folder->quantization);
    free(folder->details);
    free(folder->packed);
    free(folder->path);
    free(folder);
}

/* ---- The view ---- */

static void name_scheme(struct source_scheme *scheme)
{
    const struct grid *grid = &scheme->grid;
    char shared[24] = "";
    if (grid->kind == GRID_E2M1 && grid->scaling != SCALING_FLOAT) {
        stpcpy(scheme->name, grid->scaling == SCALING_POWER ? "MXFP4" : "NVFP4");
        return;
    }
    if (!grid->group)
        stpcpy(shared, scheme->scale_rows == 1 ? "channel" : "tensor");
    else if (scheme->scale_rows == 1)
        snprintf(shared, sizeof shared, "g%d", (int)grid->group);
    else
        snprintf(shared, sizeof shared, "%dx%d", (int)scheme->scale_rows, (int)grid->group);
    snprintf(scheme->name, sizeof scheme->name, "%s%d-%.11s%s%s",
             grid->kind == GRID_INTEGER ? "INT" : "FP", grid->bits % 10, shared,
             grid->symmetric ? "" : "-asym", scheme->has_codes ? "" : "-actorder");
}

static enum quench_status share_scheme(struct packed_folder *folder, struct found_matrix *found,
                                       struct quench_error *error)
{
    for (int i = 0; i < folder->scheme_count && !found->packed.scheme; i++) {
        const struct source_scheme *own = &found->scheme, *known = &folder->schemes[i];
        if (own->grid.kind == known->grid.kind && own->grid.bits == known->grid.bits &&
            own->grid.group == known->grid.group && own->grid.symmetric == known->grid.symmetric &&
            own->grid.scale_type == known->grid.scale_type &&
            own->grid.scaling == known->grid.scaling && own->scale_rows == known->scale_rows &&
            own->has_codes == known->has_codes && (!*own->name || !strcmp(own->name, known->name)))
            found->packed.scheme = known;
    }
    if (found->packed.scheme)
        return QUENCH_OK;
    if (folder->scheme_count == MOST_SOURCE_SCHEMES)
        return FAIL_INPUT(error, "%s has over %d schemes, more than quench takes", folder->path,
                          MOST_SOURCE_SCHEMES);
    if (!*found->scheme.name)
        name_scheme(&found->scheme);
    folder->schemes[folder->scheme_count] = found->scheme;
    found->packed.scheme = &folder->schemes[folder->scheme_count++];
    return QUENCH_OK;
}

/* Of the rounding of activations and of the KV cache, which the output does not inherit. */
static bool is_activation_scale(const char *name)
{
    static const char *const endings[] = {
        "input_scale",   "activation_scale", "input_global_scale", "input_zero_point",
        ".output_scale", ".k_scale",         ".v_scale",           ".q_scale",
        ".kv_scale",     ".prob_scale",      ".k_zero_point",      ".v_zero_point"};
    for (int i = 0;
         string_ends_with(name, "scale") + string_ends_with(name, "point") && i < COUNT_OF(endings);
         i++)
        if (string_ends_with(name, endings[i]))
            return true;
    return false;
}

/* A tensor of the module that is not understood would change its weights: AWQ's pre_quant_scale. */
static enum quench_status take_siblings(const struct packed_folder *folder,
                                        const struct found_matrix *found, bool *taken,
                                        struct quench_error *error)
{
    size_t length = strlen(found->stem);
    int first = found->packed.tensors[0];
    while (first > 0 && !strncmp(packed_piece(folder, first - 1)->name, found->stem, length))
        first--;
    for (int i = first; i < folder->stored.tensor_count; i++) {
        const char *name = packed_piece(folder, i)->name, *leaf = name + length;
        if (strncmp(name, found->stem, length) != 0 || *leaf > '.')
            break;
        if (taken[i] || *leaf != '.' || strchr(leaf + 1, '.') || strcmp(leaf, ".bias") == 0)
            continue;
        taken[i] = folder->unpacking->has_settings || strcmp(leaf, ".weight_shape") == 0 ||
                   is_activation_scale(name) ||
                   (strcmp(leaf, ".weight_zero_point") == 0 && found->scheme.grid.symmetric);
        if (!taken[i])
            return FAIL_INPUT(
                error,
                "%s: quench does not know how %s changes its module's weights: " USE_ORIGINAL,
                folder->path, name);
    }
    return QUENCH_OK;
}

static enum quench_status add_packed(struct packed_folder *folder, struct found_matrix *found,
                                     bool *taken, struct tensor_list *list,
                                     struct quench_error *error)
{
    const struct packed_tensor *packed = &found->packed;
    for (int i = 0; i < MODULE_MAX_PIECES; i++)
        if (packed->tensors[i] != NONE)
            taken[packed->tensors[i]] = true;
    TRY(take_siblings(folder, found, taken, error));
    TRY(share_scheme(folder, found, error));
    if (!RESERVE(folder->packed, folder->capacity, folder->count + 1))
        return FAIL_MEMORY(error);
    folder->packed[folder->count++] = *packed;
    stpcpy(found->stem + strlen(found->stem), found->bare ? "" : ".weight");
    struct tensor tensor = {.name = found->stem,
                            .type = TENSOR_F32,
                            .shard = packed_piece(folder, packed->tensors[0])->shard,
                            .origin = (int)-folder->count};
    if (packed->slabs)
        tensor.shape[tensor.rank++] = packed->slabs;
    tensor.shape[tensor.rank++] = packed->transposed ? packed->columns : packed->rows;
    tensor.shape[tensor.rank++] = packed->transposed ? packed->rows : packed->columns;
    TRY(packed_require(folder, packed->tensors[0],
                       packed->rows > 0 && packed->columns > 0 && tensor_measure(&tensor) &&
                           strlen(tensor.name) <= LONGEST_TENSOR_NAME,
                       error));
    tensor_list_add(list, &tensor);
    return QUENCH_OK;
}

/* Codes that no unpacking took. AWQ's `act.scales` divide the inputs of a module. */
static bool is_stray(const struct packed_folder *folder, const struct tensor *tensor)
{
    if (tensor_holds_floats(tensor))
        return folder->count && string_ends_with(tensor->name, ".act.scales");
    bool bytes = tensor_type_bytes(tensor->type) == 1 && tensor->type != TENSOR_BOOL;
    return (bytes && tensor->rank >= 2 && (folder->count || tensor_type_is_float(tensor->type))) ||
           (!tensor_type_is_float(tensor->type) &&
            name_matches(tensor->name, "*weight *.weight_packed *.W_q *_blocks"));
}

/* See table_as_released: such a table lies beside matrices of any quant_method. */
static const struct unpacking *unpacking_for(const struct packed_folder *folder, int tensor)
{
    const struct tensor *codes = packed_piece(folder, tensor);
    bool table =
        codes->type == TENSOR_F8_E4M3 && string_ends_with(codes->name, ".engram.embed.weight");
    return table ? &scaled_unpacking : folder->unpacking;
}

static enum quench_status list_view(struct packed_folder *folder, bool *taken,
                                    struct tensor_list *list, struct quench_error *error)
{
    const struct checkpoint *stored = &folder->stored;
    struct found_matrix found;
    for (int i = 0; i < stored->tensor_count; i++) {
        found.packed = (struct packed_tensor){.unpacking = unpacking_for(folder, i)};
        memset(found.packed.tensors, NONE, sizeof found.packed.tensors);
        found.scheme = (struct source_scheme){.scale_rows = 1};
        found.bare = false;
        if (!taken[i])
            TRY(found.packed.unpacking->find(folder, i, &found, error));
        if (found.packed.tensors[0] != NONE)
            TRY(add_packed(folder, &found, taken, list, error));
    }
    for (int i = 0; i < stored->tensor_count; i++) {
        struct tensor tensor = stored->tensors[i];
        tensor.origin = i;
        if (taken[i] || (folder->count && is_activation_scale(tensor.name)))
            continue;
        if (is_stray(folder, &tensor))
            return FAIL_INPUT(
                error, "%s is quantized in a way that %s (%s holds %s): " USE_ORIGINAL,
                folder->path,
                folder->quantization ? "quench does not read" : "no quantization_config describes",
                tensor.name, tensor_type_name(tensor.type));
        if (folder->count)
            tensor_list_add(list, &tensor);
    }
    return QUENCH_OK;
}

enum quench_status packed_folder_unpack(struct packed_folder *folder, struct checkpoint *checkpoint,
                                        struct quench_error *error)
{
    /* What a read takes at most: a batch of codes, and a block's scales and zeros. */
    const int64_t buffers = MIB;
    struct tensor_list list = {0};
    bool *taken = NEW(bool, checkpoint->tensor_count);
    folder->stored = *checkpoint;
    enum quench_status status = taken ? list_view(folder, taken, &list, error) : FAIL_MEMORY(error);
    free(taken);
    if (status == QUENCH_OK && folder->count) {
        int64_t bytes = folder->count * (int64_t)sizeof *folder->packed;
        *checkpoint =
            (struct checkpoint){.stored = &folder->stored,
                                .table_bytes = folder->stored.table_bytes + bytes + buffers,
                                .opening_bytes = folder->stored.opening_bytes};
        folder->packed = memory_shrink(folder->packed, bytes);
        status = tensor_list_finish(&list, checkpoint, error);
    } else {
        folder->stored = (struct checkpoint){0};
    }
    tensor_list_free(&list);
    for (int i = 1; status == QUENCH_OK && checkpoint->stored && i < checkpoint->tensor_count; i++)
        if (strcmp(checkpoint->tensors[i - 1].name, checkpoint->tensors[i].name) == 0)
            status = FAIL_INPUT(error, "%s holds %s both quantized and not: remove what is stale",
                                folder->path, checkpoint->tensors[i].name);
    return status;
}
