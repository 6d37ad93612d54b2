/* What a recipe decided for each module: all that a container needs to know. */
#ifndef QUENCH_FORMATS_SCHEME_H
#define QUENCH_FORMATS_SCHEME_H

#include "engine/base/hadamard.h"
#include "engine/model/model.h"
#include "kernels/input_grid.h"

/* As a parsed scheme's group: the recipe chooses one that divides the widths. */
enum { GROUP_AUTOMATIC = -1 };

/* A grid, under a container's name for it. Equal names in one container mean equal schemes. */
struct scheme {
    char name[40]; /* complete and canonical: "W4A16-g64-asym" */
    struct grid grid;
    bool floats; /* no grid: the container itself converts the weights to grid.scale_type */
    bool mix;    /* it stands for other schemes, module by module: see struct container */
    int code;    /* the container's own number for it, if it has one */
    struct input_grid inputs; /* to which the server is told to round them */
    bool static_inputs;       /* with a scale that comes from calibration: see scheme_inputs */
    bool packed;              /* into words, where the container would give each code a byte */

    /* Only in GGUF: */
    bool ik_only;   /* ik_llama.cpp loads it, and llama.cpp does not */
    bool stands_in; /* it was asked for with its rows interleaved */

    /* Only with free zeros: */
    bool strided; /* HQQ's axis 0: with M groups in a module, its weight i is in group i mod M */
    bool byte_zeros, byte_scales; /* quantized to 8 bits in their turn */
};

/* The scheme's grid for inputs of which calibration saw none larger than `peak`. */
static inline struct input_grid scheme_inputs(const struct scheme *scheme, float peak)
{
    struct input_grid inputs = scheme->inputs;
    if (scheme->static_inputs && inputs.kind == INPUTS_NVFP4)
        inputs.tensor_scale = grid_tensor_scale(peak);
    else if (scheme->static_inputs)
        inputs.fixed.scale = stored_scale(scheme->grid.scale_type, peak / E4M3_LARGEST);
    return inputs;
}

/* Whether calibration's tokens pass through the module. */
static inline bool module_has_inputs(const struct quench_model *model,
                                     const struct quench_module *module)
{
    return model->decoder && !module->extra &&
           (module->layer == NONE
                ? module->role == QUENCH_ROLE_HEAD || module->role == QUENCH_ROLE_OTHER
                : !quench_role_is_table(module->role));
}

struct assignment {
    enum quench_action action;
    int scheme; /* into the qconfig's schemes, when quantized */
};

/* What an output may say of the text that calibrated it. */
struct calibration_label {
    const char *name;
    int64_t samples, longest;
};

/* The texts that an output carries about itself. */
enum doc_kind { DOC_RECIPE, DOC_CARD, DOC_MANIFEST, DOC_COUNT };

/* Modules that the decoder does not read. A format with only the decoder drops a kind whole. */
enum extra_kind { EXTRA_TOWER, EXTRA_UNUSED, EXTRA_PREDICTION, EXTRA_KINDS };

static inline enum extra_kind extra_kind_of(const struct quench_model *model, int layer)
{
    return layer == NONE                     ? EXTRA_TOWER
           : layer < model->info.layer_count ? EXTRA_UNUSED
                                             : EXTRA_PREDICTION;
}

struct qconfig {
    const struct quench_model *model;
    struct scheme *schemes;
    int scheme_count;
    struct assignment *modules;           /* one for each module of the model */
    struct calibration_label calibration; /* as asked for, until the samples are loaded */
    const char *conv_template; /* MLC's name for a chat format; NULL to go by the model */
    const char *added_files;   /* paths to copy into a folder, one on each line; or NULL */
    int64_t adapter_rank;      /* of the adapter to emit; 0 for none */
    bool adapter_dora;
    int64_t rotation_block; /* see qconfig_rotation; 0 for none */
    bool fp8_cache;         /* the output has scales for a KV cache in FP8 */

    bool drops[EXTRA_KINDS]; /* a rule drops some module of that kind */
    int prediction_layers;   /* that the source holds whole */

    /* For a container of bare files: */
    const char *file_name, *base_name; /* the output's, without its folder; the base scheme's */
    bool serves_ik;                    /* the recipe names ik_llama.cpp as its server */
    int64_t split_bytes;               /* the most for one file; 0 for no limit */
    int64_t doc_bytes[DOC_COUNT];      /* room to leave blank; 0 for none */
    json_t *origin; /* more keys: strings, counts and lists of strings; NULL for none */
};

/* NULL if the module is kept or dropped. */
static inline const struct scheme *qconfig_storage(const struct qconfig *qconfig, int module)
{
    const struct assignment *assignment = &qconfig->modules[module];
    return assignment->action == QUENCH_QUANTIZE ? &qconfig->schemes[assignment->scheme] : NULL;
}

/* NULL unless the module is quantized, which a mere change of float type is not. */
static inline const struct scheme *qconfig_scheme(const struct qconfig *qconfig, int module)
{
    const struct scheme *scheme = qconfig_storage(qconfig, module);
    return scheme && !scheme->floats ? scheme : NULL;
}

/* The first scheme that only ik_llama.cpp loads, or NULL. */
static inline const struct scheme *qconfig_ik_scheme(const struct qconfig *qconfig)
{
    for (int i = 0; i < qconfig->scheme_count; i++)
        if (qconfig->schemes[i].ik_only)
            return &qconfig->schemes[i];
    return NULL;
}

static inline bool qconfig_is_for_ik(const struct qconfig *qconfig)
{
    return qconfig->serves_ik || qconfig_ik_scheme(qconfig);
}

/* Of the module's rows as they are quantized and stored. An embedding turns only as the head. */
static inline struct hadamard qconfig_rotation(const struct qconfig *qconfig, int module)
{
    const struct quench_model *model = qconfig->model;
    const struct quench_module *about = &model->modules[module].about;
    bool turns =
        qconfig->rotation_block && qconfig_scheme(qconfig, module) && !about->extra &&
        (about->role != QUENCH_ROLE_EMBEDDING || model->modules[model->decoder->head].about.tied);
    return hadamard_of_block(turns ? qconfig->rotation_block : 0);
}

/*
 * Linear attention's gates, which llama.cpp cannot rotate. They share their statistics with
 * matrices that it can, so they are kept.
 */
static inline bool qconfig_cannot_rotate(const struct qconfig *qconfig, int module)
{
    enum quench_role role = qconfig->model->modules[module].about.role;
    return qconfig->rotation_block && (role == QUENCH_ROLE_ALPHA || role == QUENCH_ROLE_BETA);
}

#endif
