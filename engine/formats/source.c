/* Opens a model from whatever holds it. */
#include "engine/formats/source.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/formats/hf/unpacking.h"
#include "engine/hub/cache.h"
#include "engine/model/source.h"
#include "engine/text/merged_ids.h"

static enum quench_status check_quantization(const struct quench_model *model,
                                             struct quench_error *error)
{
    struct packed_folder *folder;
    enum quench_status status = packed_folder_open(model->folder, model->config, &folder, error);
    packed_folder_close(folder);
    return status;
}

enum quench_status model_derive(const struct quench_model *model, struct quench_model **plain,
                                struct quench_error *error)
{
    if (!(*plain = NEW(struct quench_model, 1)))
        return FAIL_MEMORY(error);
    **plain = (struct quench_model){.info = model->info,
                                    .config = json_incref(model->config),
                                    .text_config = model->text_config,
                                    .float_type = model->float_type};
    return model_complete(*plain, error);
}

static enum quench_status predict_tensors(struct quench_model *model, struct quench_error *error)
{
    struct quench_model *plain;
    enum quench_status status = model_derive(model, &plain, error);
    if (status == QUENCH_OK)
        status = packed_folder_predict(model->packed, plain, &model->checkpoint, error);
    model->checkpoint.opening_bytes += plain ? plain->table_bytes : 0;
    quench_model_close(plain);
    return status;
}

/* A module that lies across the rows of its codes has none of its own. */
static void note_schemes(struct quench_model *model)
{
    static const struct source_scheme turned = {"FP8-transposed", .grid = {GRID_E4M3, 8}};
    const struct packed_folder *folder = model->packed;
    int64_t weights[MOST_SOURCE_SCHEMES] = {0}, most = 0;
    for (int i = 0; i < model->info.module_count; i++) {
        struct module *module = &model->modules[i];
        const struct packed_tensor *packed = packed_of(folder, &model->checkpoint, module->tensor);
        *(packed ? &weights[packed->scheme - folder->schemes] : &most) +=
            module->about.rows * module->about.columns;
        if (packed)
            module->source = module->transposed == packed->transposed ? packed->scheme : &turned;
        module->about.source_scheme = packed ? module->source->name : NULL;
    }
    for (int i = 0; i < folder->scheme_count; i++) {
        const struct source_scheme *scheme = &folder->schemes[i];
        if (weights[i] > most)
            model->info.type =
                scheme->grid.kind == GRID_E4M3 && scheme->has_codes ? "F8_E4M3" : scheme->name;
        most = max64(most, weights[i]);
    }
}

static enum quench_status open_folder(struct quench_model *model, struct quench_error *error)
{
    struct packed_folder *folder;
    enum quench_status status = packed_folder_open(model->folder, model->config, &folder, error);
    model->packed = folder;
    model->close_packed = packed_folder_close;
    TRY(status);
    if (!model->checkpoint.tensor_count && folder->quantization)
        TRY(predict_tensors(model, error));
    TRY(packed_folder_unpack(folder, &model->checkpoint, error));
    TRY(model_complete(model, error));
    if (folder->count) {
        model->weights = weights_unpacked(&model->plain, folder);
        note_schemes(model);
    }
    return merged_ids_load(model, error);
}

enum quench_status quench_model_open(const char *source, enum quench_fetch fetch,
                                     const struct quench_observer *observer,
                                     struct quench_model **result, struct quench_error *error)
{
    struct quench_model *model = NEW(struct quench_model, 1);
    bool gguf = gguf_recognise(source) || (string_has_extension(source, ".gguf") &&
                                           !path_exists(source) && !hub_is_id(source));
    enum quench_status status =
        model && gguf ? gguf_open_model(model, source, error)
        : model       ? source_open(model, source, fetch, observer, check_quantization, error)
                      : FAIL_MEMORY(error);
    if (status == QUENCH_OK && !gguf)
        status = open_folder(model, error);
    *result = status == QUENCH_OK ? model : NULL;
    if (status != QUENCH_OK)
        quench_model_close(model);
    return status;
}
