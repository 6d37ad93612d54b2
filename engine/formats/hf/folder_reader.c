/* Reads a Hugging Face folder: floats here, and quantized modules through an unpacking. */
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/hf/kv_scales.h"
#include "engine/formats/hf/targets.h"
#include "engine/formats/hf/unpacking.h"
#include "engine/formats/reader_format.h"

struct entry {
    int tensor; /* or NONE */
    bool alone; /* the module is all of it; else the tensor is shaped as the original's */
    struct input_grid inputs;
};

struct folder {
    const struct quench_model *model;
    struct packed_folder *packed;
    struct checkpoint checkpoint; /* its view, if anything is quantized */
    struct entry *entries;        /* one for each module of the model */
    struct cache_scales *caches;  /* one for each layer */
};

/* ---- Finding the modules ---- */

static enum quench_status fail_missing(const struct folder *folder, const char *name,
                                       struct quench_error *error)
{
    return FAIL_INPUT(error, "%s has no %s: give the model that it was made from as the reference",
                      folder->packed->path, name);
}

static enum quench_status require(const struct folder *folder, int tensor, bool fits,
                                  struct quench_error *error)
{
    const struct packed_tensor *packed = packed_of(folder->packed, &folder->checkpoint, tensor);
    const struct tensor *found = packed ? packed_piece(folder->packed, packed->tensors[0])
                                        : &folder->checkpoint.tensors[tensor];
    if (fits)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s: %s (%s) has another shape or type than %s calls for: give the model "
                      "that it was made from as the reference",
                      folder->packed->path, found->name, tensor_type_name(found->type),
                      folder->model->info.source);
}

/* The tensor that has the name and shape of `original`, a tensor of the model. */
static enum quench_status find_twin(const struct folder *folder, int original, const char *missing,
                                    int *tensor, struct quench_error *error)
{
    const struct tensor *wanted = &folder->model->checkpoint.tensors[original];
    *tensor = checkpoint_find(&folder->checkpoint, wanted->name);
    if (*tensor == NONE)
        return fail_missing(folder, missing, error);
    const struct tensor *found = &folder->checkpoint.tensors[*tensor];
    return require(folder, *tensor,
                   (tensor_holds_floats(found) ||
                    (found->type == wanted->type && !tensor_type_is_float(found->type))) &&
                       found->rank == wanted->rank &&
                       memcmp(found->shape, wanted->shape, found->rank * sizeof *found->shape) == 0,
                   error);
}

static enum quench_status find_inputs(const struct folder *folder, const char *stem,
                                      struct entry *entry, struct quench_error *error)
{
    const struct unpacking *unpacking = folder->packed->unpacking;
    const struct packed_tensor *packed =
        packed_of(folder->packed, &folder->checkpoint, entry->tensor);
    if (packed && packed->unpacking != unpacking)
        packed = NULL; /* a table has no inputs to round */
    entry->inputs.kind = packed ? unpacking->inputs : INPUTS_KEPT;
    return packed && unpacking->find_inputs
               ? unpacking->find_inputs(folder->packed, packed, stem, &entry->inputs, error)
               : QUENCH_OK;
}

/* Leaves the entry as it is unless the module is stored alone, under this name. */
static enum quench_status find_named(const struct folder *folder, const struct module *module,
                                     const char *stem, struct entry *entry,
                                     struct quench_error *error)
{
    char name[2 * TENSOR_NAME_ROOM];
    snprintf(name, sizeof name, "%s.weight", stem);
    int tensor = checkpoint_find(&folder->checkpoint, name);
    if (tensor == NONE || (!checkpoint_decodes(&folder->checkpoint, tensor) &&
                           !strcmp(name, folder->model->checkpoint.tensors[module->tensor].name)))
        return QUENCH_OK;
    *entry = (struct entry){tensor, .alone = true};
    TRY(require(folder, tensor,
                tensor_holds_floats(&folder->checkpoint.tensors[tensor]) &&
                    tensor_has_shape(&folder->checkpoint.tensors[tensor], module->about.rows,
                                     module->about.columns),
                error));
    return find_inputs(folder, stem, entry, error);
}

/* llm-compressor renames Mixtral's experts. */
static enum quench_status find_renamed(const struct folder *folder, const struct module *module,
                                       struct entry *entry, struct quench_error *error)
{
    const char *name = module->about.name, *dot = strrchr(name, '.');
    const char *alias = dot ? expert_part_alias(dot + 1) : NULL;
    char stem[LONGEST_TENSOR_NAME + 1];
    if (!alias ||
        snprintf(stem, sizeof stem, "%.*s.%s", (int)(dot - name), name, alias) >= (int)sizeof stem)
        return QUENCH_OK;
    return find_named(folder, module, stem, entry, error);
}

static enum quench_status find_module(struct folder *folder, int index, struct quench_error *error)
{
    const struct quench_model *model = folder->model;
    const struct module *module = &model->modules[index];
    const char *original = model->checkpoint.tensors[module->tensor].name;
    struct entry *entry = &folder->entries[index];
    entry->tensor = NONE;
    TRY(find_named(folder, module, module->about.name, entry, error));
    if (entry->tensor == NONE)
        TRY(find_renamed(folder, module, entry, error));
    if (entry->tensor == NONE && module->about.tied)
        *entry = folder->entries[model->uses[module->tensor].first_module];
    if (entry->tensor != NONE ||
        (module->about.extra && checkpoint_find(&folder->checkpoint, original) == NONE))
        return QUENCH_OK;
    TRY(find_twin(folder, module->tensor, module->about.name, &entry->tensor, error));
    return find_inputs(folder, original, entry, error);
}

static enum quench_status open_folder(const char *path, const struct quench_model *model,
                                      void **state, struct quench_error *error)
{
    struct folder *folder = *state = NEW(struct folder, 1);
    if (!folder || !(folder->entries = NEW(struct entry, model->info.module_count)) ||
        !(folder->caches = NEW(struct cache_scales, model->info.layer_count)))
        return FAIL_MEMORY(error);
    folder->model = model;
    json_t *config;
    TRY(folder_load_json(path, "config.json", &config, error));
    enum quench_status status = packed_folder_open(path, config, &folder->packed, error);
    json_decref(config);
    TRY(status);
    TRY(checkpoint_open(path, &folder->checkpoint, error));
    TRY(packed_folder_unpack(folder->packed, &folder->checkpoint, error));
    for (int i = 0; i < model->info.module_count; i++)
        TRY(find_module(folder, i, error));
    return kv_scales_read(model, folder->packed->quantization,
                          checkpoint_stored(&folder->checkpoint), folder->caches, error);
}

static void close_folder(void *state)
{
    struct folder *folder = state;
    checkpoint_close(&folder->checkpoint);
    packed_folder_close(folder->packed);
    free(folder->entries);
    free(folder->caches);
    free(folder);
}

static int64_t table_bytes(const void *state)
{
    const struct folder *folder = state;
    return folder->model->info.module_count * (int64_t)sizeof(struct entry) +
           folder->checkpoint.table_bytes;
}

/* ---- Reading ---- */

static enum quench_status read_rows(const void *state, int module, int64_t first_row, int64_t rows,
                                    void *values, enum element *type, struct quench_error *error)
{
    const struct folder *folder = state;
    const struct checkpoint *checkpoint = &folder->checkpoint;
    const struct module *original = &folder->model->modules[module];
    const struct entry *entry = &folder->entries[module];
    if (entry->tensor == NONE)
        return fail_missing(folder, original->about.name, error);
    const struct packed_tensor *packed = packed_of(folder->packed, checkpoint, entry->tensor);
    const struct tensor *tensor = &checkpoint->tensors[entry->tensor];
    *type = ELEMENT_F32;
    if (packed)
        return packed_read_module(
            folder->packed, packed,
            entry->alone ? &(struct module){.about = original->about} : original,
            (struct packed_request){0, first_row, rows, .values = values}, error);
    tensor_type_element(tensor->type, type);
    struct position start = {&checkpoint_stored(checkpoint)->shards[tensor->shard], tensor->offset};
    struct plain_matrix matrix =
        (entry->alone ? plain_alone : plain_inside)(folder->model, module, start, *type);
    return plain_read_rows(&matrix, first_row, rows, values, type, error);
}

static enum quench_status read_vector(const void *state, int tensor, float *values,
                                      struct quench_error *error)
{
    const struct folder *folder = state;
    const struct tensor *wanted = &folder->model->checkpoint.tensors[tensor];
    int found;
    TRY(find_twin(folder, tensor, wanted->name, &found, error));
    TRY(require(folder, found, !checkpoint_decodes(&folder->checkpoint, found), error));
    return checkpoint_read_floats(&folder->checkpoint, found, 0, values, tensor_elements(wanted),
                                  error);
}

static struct input_grid inputs(const void *state, int module)
{
    return ((const struct folder *)state)->entries[module].inputs;
}

static struct cache_scales cache_scales(const void *state, int layer)
{
    return ((const struct folder *)state)->caches[layer];
}

const struct reader_format folder_reader_format = {
    .recognises = path_is_folder,
    .open = open_folder,
    .close = close_folder,
    .table_bytes = table_bytes,
    .read_rows = read_rows,
    .read_vector = read_vector,
    .inputs = inputs,
    .cache_scales = cache_scales,
};
