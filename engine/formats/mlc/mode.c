#include "engine/formats/mlc/mode.h"

#include <string.h>
#include <strings.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/mlc/parameters.h"
#include "engine/model/files.h"
#include "engine/model/source.h"

const char *const mlc_usual_schemes[] = {"q3f16_1", "q4f16_1", "q4f32_1", NULL};

static const struct scheme modes[] = {
    {.name = "q4f16_1", .grid = GRID_MLC(4, 32, ELEMENT_F16)},
    {.name = "q4f32_1", .grid = GRID_MLC(4, 32, ELEMENT_F32)},
    {.name = "q3f16_1", .grid = GRID_MLC(3, 40, ELEMENT_F16)},
};

const struct scheme *mlc_mode_find(const char *name)
{
    for (int i = 0; i < COUNT_OF(modes); i++)
        if (strcasecmp(modes[i].name, name) == 0)
            return &modes[i];
    return NULL;
}

const struct scheme *mlc_mode_of(const struct qconfig *qconfig)
{
    return qconfig->scheme_count ? qconfig->schemes : modes;
}

enum quench_status mlc_parse_scheme(const struct quench_model *model, const char *text,
                                    struct scheme *scheme, struct quench_error *error)
{
    (void)model;
    const struct scheme *mode = mlc_mode_find(text);
    if (!mode)
        return FAIL_INPUT(error, "unknown scheme \"%s\": use q4f16_1, q4f32_1 or q3f16_1", text);
    *scheme = *mode;
    return QUENCH_OK;
}

enum quench_status mlc_name_scheme(struct scheme *scheme, struct quench_error *error)
{
    const struct grid *grid = &scheme->grid, *own = &mlc_mode_find(scheme->name)->grid;
    if (grid->bits == own->bits && grid->group == own->group && grid->symmetric)
        return QUENCH_OK;
    return FAIL_INPUT(error, "an MLC mode fixes the bits, the group size and the symmetry: remove "
                             "those options, and use --scheme q4f16_1, q4f32_1 or q3f16_1");
}

enum quench_status mlc_accepts(const struct quench_model *model, int module,
                               const struct scheme *scheme, struct quench_error *error)
{
    (void)scheme;
    const struct quench_module *about = &model->modules[module].about;
    if (about->tied && mlc_ties_head(model))
        return FAIL_INPUT(error, "%s is the quantized embedding itself in MLC: remove its rule",
                          about->name);
    if (about->extra)
        return FAIL_INPUT(error, "MLC has no place for %s: remove its rule", about->name);
    return QUENCH_OK;
}

static enum quench_status check_model(const struct quench_model *model, struct quench_error *error)
{
    const struct mlc_family *family = mlc_family_of(model);
    if (!family)
        return FAIL_INPUT(error,
                          "the mlc format is for llama, mistral, mixtral, qwen2 and qwen3, and not "
                          "for this model (%s): use another --format",
                          model->decoder ? model->info.architecture : model->info.no_forward);
    const char *lack = model->decoder->activation != ACTIVATION_SILU ? "GELU" : NULL;
    const char *scaling = mlc_rope_type(model);
    if (scaling && !(family->scales_rope && strcmp(scaling, "llama3") == 0))
        lack = "RoPE scaling of this type";
    if (model_file_folder(model, "modules.json"))
        lack = "pooling, which modules.json asks for";
    if (model->headless || source_task_head(model))
        lack = name_or(source_task_head(model), "a decoder without a head");
    for (int i = 0; family->slides && i < model->decoder->layer_count; i++)
        if (decoder_attention(model->decoder, i)->window !=
            decoder_attention(model->decoder, 0)->window)
            lack = "sliding window in only some layers";
    for (int i = 0; i < model->info.module_count; i++) {
        const struct module *module = &model->modules[i];
        if (module->bias != NONE && !module->about.extra &&
            !(family->qwen_settings && module->about.block == QUENCH_BLOCK_ATTENTION))
            lack = "biases";
    }
    if (lack)
        return FAIL_INPUT(error,
                          "MLC's %s has no %s, and would run this model wrongly: use "
                          "another --format",
                          family->type, lack);
    return QUENCH_OK;
}

enum quench_status mlc_accepts_all(const struct qconfig *qconfig, struct quench_error *error)
{
    const struct quench_model *model = qconfig->model;
    TRY(check_model(model, error));
    const struct scheme *mode = mlc_mode_of(qconfig);
    struct mlc_parameter parameter;
    for (int at = 0; mlc_next_parameter(model, &at, &parameter);) {
        for (int i = 0; parameter.kind == MLC_QUANTIZED && i < parameter.part_count; i++) {
            int module = mlc_part(&parameter, i);
            const struct scheme *scheme = qconfig_scheme(qconfig, module);
            if (scheme != mode)
                return FAIL_INPUT(error,
                                  "%s is %s, but MLC has one mode for the whole model, here %s: "
                                  "remove the ignores and the rules",
                                  model->modules[module].about.name,
                                  scheme ? scheme->name : "not quantized", mode->name);
        }
    }
    return QUENCH_OK;
}

void mlc_review(const struct qconfig *qconfig, struct notes *notes)
{
    const struct quench_model *model = qconfig->model;
    bool *stored = NEW(bool, model->checkpoint.tensor_count);
    notes->failed |= !stored;
    struct mlc_parameter parameter;
    for (int at = 0; stored && mlc_next_parameter(model, &at, &parameter);) {
        for (int i = 0; i < parameter.part_count; i++) {
            int part = mlc_part(&parameter, i);
            stored[mlc_is_vector(&parameter) ? part : model->modules[part].tensor] = true;
        }
    }
    int left = 0, first = NONE;
    for (int i = 0; stored && mlc_family_of(model) && i < model->checkpoint.tensor_count; i++)
        if (!stored[i] && !model->uses[i].unused &&
            !(model->uses[i].extra && model->uses[i].module_count) && left++ == 0)
            first = i;
    if (left)
        notes_add(notes, QUENCH_WARNING,
                  "MLC has no place for %d of the source's tensors, such as %s: they are left out",
                  left, model->checkpoint.tensors[first].name);
    free(stored);
}
