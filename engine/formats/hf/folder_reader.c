/* Reads a Hugging Face folder: floats here, and quantized modules through an unpacking. */
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/awq/container.h"
#include "engine/formats/compressed_tensors/container.h"
#include "engine/formats/gptq/container.h"
#include "engine/formats/hf/targets.h"
#include "engine/formats/hf/unpacking.h"
#include "engine/formats/hqq/container.h"
#include "engine/formats/qqq/container.h"
#include "engine/formats/reader_format.h"

static const struct unpacking *const unpackings[] = {
    &compressed_tensors_unpacking, &gptq_unpacking, &awq_unpacking, &qqq_unpacking, &hqq_unpacking,
};

enum storage {
    STORAGE_MISSING,
    STORAGE_ALONE,  /* floats, in a tensor of its own */
    STORAGE_INSIDE, /* floats, in a tensor shaped as the original's */
    STORAGE_PACKED,
};

struct entry {
    enum storage storage;
    struct shelved found; /* floats are in tensors[0] */
};

struct folder {
    struct shelf shelf;
    json_t *config;
    const struct unpacking *unpacking; /* NULL if nothing is quantized */
    struct entry *entries;             /* one for each module of the model */
};

/* ---- config.json ---- */

static enum quench_status fail_unknown_method(const struct shelf *shelf, struct quench_error *error)
{
    const char *method = json_string_value(json_object_get(shelf->quantization, "quant_method"));
    char known[128] = "";
    for (int i = 0; i < COUNT_OF(unpackings); i++)
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s, ",
                 unpackings[i]->quant_method);
    return FAIL_INPUT(error,
                      "%s is quantized as \"%s\": quench reads %sand plain floating-point "
                      "checkpoints",
                      shelf->path, method ? method : "unknown", known);
}

static enum quench_status read_config(struct folder *folder, struct quench_error *error)
{
    struct shelf *shelf = &folder->shelf;
    TRY(folder_load_json(shelf->path, "config.json", &folder->config, error));
    const json_t *quantization = json_object_get(folder->config, "quantization_config");
    if (!json_is_object(quantization))
        return QUENCH_OK;
    shelf->quantization = quantization;
    for (int i = 0; i < COUNT_OF(unpackings); i++)
        if (json_says(quantization, "quant_method", unpackings[i]->quant_method))
            folder->unpacking = unpackings[i];
    if (!folder->unpacking)
        return fail_unknown_method(shelf, error);
    return folder->unpacking->read_config ? folder->unpacking->read_config(shelf, error)
                                          : QUENCH_OK;
}

/* ---- Finding the modules ---- */

static enum quench_status fail_missing(const struct shelf *shelf, const char *name,
                                       struct quench_error *error)
{
    return FAIL_INPUT(error, "%s has no %s: give the model that it was made from as the reference",
                      shelf->path, name);
}

/* The floats that have the name and shape of `original`, a tensor of the model. */
static enum quench_status find_twin(const struct shelf *shelf, int original, const char *missing,
                                    int *tensor, struct quench_error *error)
{
    const struct tensor *wanted = &shelf->model->checkpoint.tensors[original];
    *tensor = checkpoint_find(&shelf->checkpoint, wanted->name);
    if (*tensor == NONE)
        return fail_missing(shelf, missing, error);
    const struct tensor *found = shelf_tensor(shelf, *tensor);
    bool same_shape = found->rank == wanted->rank &&
                      memcmp(found->shape, wanted->shape, found->rank * sizeof *found->shape) == 0;
    return shelf_require(shelf, *tensor,
                         (tensor_holds_floats(found) ||
                          (found->type == wanted->type && !tensor_type_is_float(found->type))) &&
                             same_shape,
                         error);
}

/* Leaves the entry missing if no tensor of the module goes by this name. */
static enum quench_status find_named(const struct folder *folder, const struct module *module,
                                     const char *stem, struct entry *entry,
                                     struct quench_error *error)
{
    const struct shelf *shelf = &folder->shelf;
    for (int i = 0; i < MODULE_MAX_PIECES; i++)
        entry->found.tensors[i] = NONE;
    if (folder->unpacking)
        TRY(folder->unpacking->find(shelf, &module->about, stem, &entry->found, error));
    if (entry->found.tensors[0] != NONE) {
        entry->storage = STORAGE_PACKED;
        return QUENCH_OK;
    }
    const struct tensor *original = &shelf->model->checkpoint.tensors[module->tensor];
    int weights = shelf_find(shelf, stem, ".weight");
    if (weights == NONE || strcmp(shelf_tensor(shelf, weights)->name, original->name) == 0)
        return QUENCH_OK;
    const struct tensor *tensor = shelf_tensor(shelf, weights);
    entry->storage = STORAGE_ALONE;
    entry->found.tensors[0] = weights;
    return shelf_require(shelf, weights,
                         tensor_holds_floats(tensor) &&
                             tensor_has_shape(tensor, module->about.rows, module->about.columns),
                         error);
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
    const struct shelf *shelf = &folder->shelf;
    const struct quench_model *model = shelf->model;
    const struct module *module = &model->modules[index];
    struct entry *entry = &folder->entries[index];
    TRY(find_named(folder, module, module->about.name, entry, error));
    if (entry->storage == STORAGE_MISSING)
        TRY(find_renamed(folder, module, entry, error));
    if (entry->storage == STORAGE_MISSING && module->about.tied)
        *entry = folder->entries[model->uses[module->tensor].first_module];
    if (entry->storage != STORAGE_MISSING ||
        (module->about.extra &&
         shelf_find(shelf, model->checkpoint.tensors[module->tensor].name, "") == NONE))
        return QUENCH_OK;
    entry->storage = STORAGE_INSIDE;
    return find_twin(shelf, module->tensor, module->about.name, &entry->found.tensors[0], error);
}

static enum quench_status open_folder(const char *path, const struct quench_model *model,
                                      void **state, struct quench_error *error)
{
    struct folder *folder = *state = NEW(struct folder, 1);
    if (!folder)
        return FAIL_MEMORY(error);
    folder->shelf = (struct shelf){.model = model, .path = path};
    folder->entries = NEW(struct entry, model->info.module_count);
    if (!folder->entries)
        return FAIL_MEMORY(error);
    TRY(read_config(folder, error));
    TRY(checkpoint_open(path, &folder->shelf.checkpoint, error));
    for (int i = 0; i < model->info.module_count; i++)
        TRY(find_module(folder, i, error));
    return QUENCH_OK;
}

static void close_folder(void *state)
{
    struct folder *folder = state;
    if (folder->shelf.details)
        folder->unpacking->free_details(folder->shelf.details);
    checkpoint_close(&folder->shelf.checkpoint);
    json_decref(folder->config);
    free(folder->entries);
    free(folder);
}

static int64_t table_bytes(const void *state)
{
    const struct shelf *shelf = &((const struct folder *)state)->shelf;
    return shelf->model->info.module_count * (int64_t)sizeof(struct entry) +
           shelf->checkpoint.table_bytes;
}

/* ---- Reading ---- */

static enum quench_status read_rows(const void *state, int module, int64_t first_row, int64_t rows,
                                    void *values, enum element *type, struct quench_error *error)
{
    const struct folder *folder = state;
    const struct shelf *shelf = &folder->shelf;
    const struct quench_module *about = &shelf->model->modules[module].about;
    const struct entry *entry = &folder->entries[module];
    if (entry->storage == STORAGE_MISSING)
        return fail_missing(shelf, about->name, error);
    if (entry->storage == STORAGE_PACKED) {
        *type = ELEMENT_F32;
        return folder->unpacking->read_rows(shelf, about, &entry->found, first_row, rows, values,
                                            error);
    }
    int weights = entry->found.tensors[0];
    struct plain_matrix matrix = (entry->storage == STORAGE_ALONE ? plain_alone : plain_inside)(
        shelf->model, module, shelf_position(shelf, weights), shelf_element(shelf, weights));
    return plain_read_rows(&matrix, first_row, rows, values, type, error);
}

static enum quench_status read_vector(const void *state, int tensor, float *values,
                                      struct quench_error *error)
{
    const struct shelf *shelf = &((const struct folder *)state)->shelf;
    int found;
    TRY(find_twin(shelf, tensor, shelf->model->checkpoint.tensors[tensor].name, &found, error));
    return checkpoint_read_floats(&shelf->checkpoint, found, 0, values,
                                  tensor_elements(shelf_tensor(shelf, found)), error);
}

static struct input_grid inputs(const void *state, int module)
{
    return ((const struct folder *)state)->entries[module].found.inputs;
}

const struct reader_format folder_reader_format = {
    .recognises = path_is_folder,
    .open = open_folder,
    .close = close_folder,
    .table_bytes = table_bytes,
    .read_rows = read_rows,
    .read_vector = read_vector,
    .inputs = inputs,
};
