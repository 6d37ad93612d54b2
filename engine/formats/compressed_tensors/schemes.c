#include "engine/formats/compressed_tensors/schemes.h"

#include <inttypes.h>
#include <strings.h>

#include "engine/base/numbers.h"
#include "engine/formats/integer_scheme.h"

const char *const compressed_usual_schemes[] = {
    "W2A16", "W3A16", "W4A16",       "W4A8",      "MXFP4A16", "MXFP4", "NVFP4A16", "NVFP4",
    "W8A16", "W8A8",  "FP8_DYNAMIC", "FP8_BLOCK", "FP8",      "MXFP8", NULL};

/* Nothing about these can be changed. FP8's scales take the model's float type. */
static const struct scheme float_schemes[] = {
    {.name = "FP8_DYNAMIC", .grid = GRID_FP8_CHANNEL(ELEMENT_F32), .inputs = {.kind = INPUTS_E4M3}},
    {.name = "FP8_BLOCK",
     .grid = GRID_FP8_BLOCK(ELEMENT_F32),
     .inputs = {.kind = INPUTS_E4M3, .group = SCALE_ROWS}},
    {.name = "FP8",
     .grid = GRID_FP8_TENSOR(ELEMENT_F32),
     .inputs = {.kind = INPUTS_E4M3},
     .static_inputs = true},
    {.name = "MXFP8", .grid = GRID_MXFP8, .inputs = {.kind = INPUTS_MXFP8, .group = 32}},
    {.name = "NVFP4A16", .grid = GRID_NVFP4},
    {.name = "NVFP4",
     .grid = GRID_NVFP4,
     .inputs = {.kind = INPUTS_NVFP4, .group = 16},
     .static_inputs = true},
    {.name = "MXFP4A16", .grid = GRID_MXFP4},
    {.name = "MXFP4", .grid = GRID_MXFP4, .inputs = {.kind = INPUTS_MXFP4, .group = 32}},
};

static const struct scheme *float_scheme_named(const char *name)
{
    for (int i = 0; i < COUNT_OF(float_schemes); i++)
        if (strcasecmp(float_schemes[i].name, name) == 0)
            return &float_schemes[i];
    return NULL;
}

enum quench_status compressed_parse_scheme(const struct quench_model *model, const char *text,
                                           struct scheme *scheme, struct quench_error *error)
{
    const struct scheme *preset = float_scheme_named(text);
    if (preset) {
        *scheme = *preset;
        if (model && scheme->grid.kind == GRID_E4M3 && scheme->grid.scaling != SCALING_POWER)
            scheme->grid.scale_type = model->float_type;
        return QUENCH_OK;
    }
    if (!integer_scheme_read(model, text, scheme))
        return FAIL_INPUT(error,
                          "unknown scheme \"%s\": use W2A16, W3A16, W4A16 or W8A16, with -g<size> "
                          "or -channel and -asym if wanted, as in W4A16-g64-asym; or W4A8, W8A8, "
                          "FP8, FP8_DYNAMIC, FP8_BLOCK, MXFP8, NVFP4, NVFP4A16, MXFP4 or MXFP4A16",
                          text);
    return compressed_name_scheme(scheme, error);
}

enum quench_status compressed_name_scheme(struct scheme *scheme, struct quench_error *error)
{
    const struct grid *grid = &scheme->grid;
    const struct scheme *preset = float_scheme_named(scheme->name);
    if (preset &&
        (grid->bits != preset->grid.bits || grid->group != preset->grid.group || !grid->symmetric))
        return FAIL_INPUT(error,
                          "%s has its own width and groups, and is symmetric: leave out --bits, "
                          "--group-size and --asym",
                          preset->name);
    if (preset)
        return QUENCH_OK;
    if (scheme->inputs.kind != INPUTS_KEPT &&
        (!grid->symmetric || (grid->bits != 4 && grid->bits != 8)))
        return FAIL_INPUT(error,
                          "8-bit inputs go with symmetric weights of 4 or 8 bits: use W4A8 or "
                          "W8A8 without asym, or an A16 scheme");
    return integer_name_scheme(scheme, error);
}

enum quench_status compressed_accepts(const struct quench_model *model, int module,
                                      const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    if (quench_role_is_table(about->role) && compressed_form(scheme) != CODES_PACKED)
        return FAIL_INPUT(error, "an embedding cannot be %s: give %s W8A16, or ignore it",
                          scheme->name, about->name);
    if (scheme->static_inputs && !module_has_inputs(model, about))
        return FAIL_INPUT(error,
                          "%s needs a calibrated scale for its inputs, and calibration %s %s: give "
                          "it %s, or ignore it",
                          scheme->name,
                          model->decoder ? "does not reach" : "cannot run the model of",
                          about->name, scheme->grid.bits == 4 ? "NVFP4A16" : "FP8_DYNAMIC");
    if (scheme->grid.kind == GRID_INTEGER)
        return integer_accepts(model, module, scheme, error);
    if (about->columns % grid_group_size(&scheme->grid, about->columns) == 0)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s is %" PRId64 " wide, and %s needs a multiple of %" PRId64
                      ": give it FP8_DYNAMIC, or ignore it",
                      about->name, about->columns, scheme->name, scheme->grid.group);
}

enum code_form compressed_form(const struct scheme *scheme)
{
    if (scheme->grid.kind == GRID_INTEGER)
        return scheme->inputs.kind == INPUTS_KEPT || scheme->packed ? CODES_PACKED : CODES_I8;
    return scheme->grid.kind == GRID_E4M3 ? CODES_E4M3 : CODES_E2M1;
}

const char *compressed_format_name(const struct scheme *scheme)
{
    static const char *const names[] = {[CODES_PACKED] = "pack-quantized",
                                        [CODES_I8] = "int-quantized",
                                        [CODES_E4M3] = "float-quantized",
                                        [CODES_E2M1] = "nvfp4-pack-quantized"};
    if (scheme->grid.scaling == SCALING_POWER)
        return scheme->grid.bits == 4 ? "mxfp4-pack-quantized" : "mxfp8-quantized";
    return names[compressed_form(scheme)];
}
