#include "engine/formats/gguf/gguf.h"

#include <inttypes.h>
#include <stdio.h>

#include "engine/base/numbers.h"
#include "engine/formats/gguf/floats.h"
#include "engine/formats/gguf/ik_types.h"
#include "engine/formats/gguf/layout.h"
#include "engine/formats/gguf/matrix.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/formats/gguf/mmproj.h"
#include "engine/formats/gguf/rotation.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/formats/repack.h"

static const char *const USUAL_SCHEMES[] = {
    "IQ1_S",  "IQ1_M",  "IQ2_XXS", "IQ2_XS", "IQ2_S",  "IQ2_M",  "Q2_K_S",    "Q2_K",    "IQ3_XXS",
    "IQ3_XS", "IQ3_S",  "IQ3_M",   "Q3_K",   "Q3_K_S", "Q3_K_M", "Q3_K_L",    "Q4_K",    "Q4_K_S",
    "Q4_K_M", "IQ4_XS", "IQ4_NL",  "Q4_0",   "Q4_1",   "MXFP4",  "MXFP4_MOE", "NVFP4",   "Q5_K",
    "Q5_K_S", "Q5_K_M", "Q5_0",    "Q5_1",   "Q6_K",   "Q8_0",   "Q1_0",      "Q2_0",    "BF16",
    "F16",    "F32",    "IQ2_KS",  "IQ2_K",  "IQ2_KL", "IQ3_KS", "IQ3_K",     "IQ4_KSS", "IQ4_KS",
    "IQ4_K",  "IQ5_KS", "IQ5_K",   "Q6_0",   "IQ6_K",  NULL};

/* A mix gives the scheme of its main type, under the mix's name. */
static enum quench_status parse_scheme(const struct quench_model *model, const char *text,
                                       struct scheme *scheme, struct quench_error *error)
{
    (void)model;
    const char *plain = ik_plain_type(text);
    const struct mix *mix = mix_find(text);
    if (!mix && ik_nearest_type(text))
        return FAIL_INPUT(error,
                          "%.60s is ik_llama.cpp's own type, which quench does not write: "
                          "the nearest is %s",
                          text, ik_nearest_type(text));
    if (!mix)
        return FAIL_INPUT(
            error,
            "quench writes no GGUF type '%.60s': choose from IQ1_S, IQ1_M, IQ2_XXS to "
            "IQ2_M, IQ3_XXS to IQ3_M, IQ4_XS, IQ4_NL, Q2_K to Q6_K and their _S, _M "
            "and _L mixes, Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, TQ1_0, TQ2_0, "
            "MXFP4, MXFP4_MOE, NVFP4, BF16, F16 and F32, or ik_llama.cpp's IQ2_K to IQ6_K and "
            "their kin",
            text);
    enum gguf_type type = mix->type;
    bool is_type = gguf_type_find(plain ? plain : text, &type);
    *scheme = gguf_scheme(type);
    scheme->stands_in = plain;
    if (!is_type) {
        snprintf(scheme->name, sizeof scheme->name, "%s", mix->name);
        scheme->mix = true;
    }
    return QUENCH_OK;
}

static void choose_mix(struct scheme *base, bool pure)
{
    const struct mix *mix = mix_find(base->name);
    bool stands_in = base->stands_in;
    *base = gguf_scheme(pure ? (enum gguf_type)base->code : mix->type);
    if (!pure)
        snprintf(base->name, sizeof base->name, "%s", mix->name);
    base->mix = !pure;
    base->stands_in = stands_in;
}

/* A type that holds the publisher's own values, in no more bytes, beats the mix's choice. */
static enum gguf_type prefer_lossless(enum gguf_type type, const struct quench_model *model,
                                      int module)
{
    static const char *const names[] = {"MXFP4", "Q4_0", "Q8_0"};
    int64_t columns = model->modules[module].about.columns;
    int64_t room = gguf_row_bytes(gguf_fallback(type, model, module), columns);
    int count = gguf_traits(type)->block == 1 ? 0 : gguf_of_source(model) ? 1 : COUNT_OF(names);
    enum gguf_type own;
    for (int i = 0; model->modules[module].source && i < count; i++) {
        if (!gguf_type_find(names[i], &own) || gguf_fallback(own, model, module) != own ||
            gguf_row_bytes(own, columns) > room)
            continue;
        struct scheme scheme = gguf_scheme(own);
        if (repack_fate(&gguf_container, model, module, &scheme) == REPACK_LOSSLESS)
            return own;
    }
    return type;
}

static struct scheme type_in_mix(const struct qconfig *qconfig, int module,
                                 const struct scheme *scheme, bool informed)
{
    const struct mix *mix = mix_find(scheme->name);
    if (!gguf_family_of(qconfig->model))
        return gguf_scheme(mix->type);
    enum gguf_type type = mix_type(mix, qconfig, module, informed);
    /* Rotated weights have other values. */
    return gguf_scheme(qconfig->rotation_block ? type
                                               : prefer_lossless(type, qconfig->model, module));
}

static struct scheme fallback(const struct quench_model *model, int module,
                              const struct scheme *type)
{
    return gguf_scheme(gguf_fallback((enum gguf_type)type->code, model, module));
}

static bool ties_head(const struct quench_model *model)
{
    return model->decoder && model->modules[model->decoder->head].about.tied;
}

static enum quench_status name_scheme(struct scheme *scheme, struct quench_error *error)
{
    return FAIL_INPUT(error,
                      "a GGUF type such as %s has its own bits, groups and zero points: leave out "
                      "--bits, --group-size and --asym, and choose with --scheme",
                      scheme->name);
}

static bool holds_extra(const struct qconfig *qconfig, int tensor)
{
    return contents_hold_extra(qconfig, tensor) || mmproj_holds(qconfig, tensor);
}

static enum quench_status accepts(const struct quench_model *model, int module,
                                  const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    enum gguf_type type = (enum gguf_type)scheme->code, stored = gguf_fallback(type, model, module);
    if (about->extra && !gguf_module_stem(about))
        return FAIL_INPUT(error, "%s lies outside the decoder, and GGUF does not quantize it",
                          about->name);
    if (stored == type)
        return QUENCH_OK;
    if (gguf_stays_float(about))
        return FAIL_INPUT(
            error, "%s stays %s, since llama.cpp %s", about->name, gguf_traits(stored)->name,
            about->role == QUENCH_ROLE_KV_B ? "takes half of it transposed" : "never quantizes it");
    if (about->columns % gguf_traits(type)->block == 0)
        return FAIL_INPUT(error,
                          "llama.cpp has no tensor scale for %s, so its NVFP4 falls back to %s",
                          about->name, gguf_traits(stored)->name);
    return FAIL_INPUT(error,
                      "%s has rows of %" PRId64 " weights, which %s's blocks of %d do not divide, "
                      "so it falls back to %s (%.4g bits a weight)",
                      about->name, about->columns, gguf_traits(type)->name,
                      gguf_traits(type)->block, gguf_traits(stored)->name,
                      8.0 * gguf_traits(stored)->bytes / gguf_traits(stored)->block);
}

static enum quench_status check_stack(void *context, const struct content *content,
                                      struct quench_error *error)
{
    const struct qconfig *qconfig = context;
    const struct quench_model *model = qconfig->model;
    for (int i = 1, first = content->module; i < content_slab_count(content); i++) {
        int other = content_slab(model, content, i).module;
        enum gguf_type type = gguf_module_type(model, first, qconfig_storage(qconfig, first));
        enum gguf_type own = gguf_module_type(model, other, qconfig_storage(qconfig, other));
        if (own != type)
            return FAIL_INPUT(error,
                              "%s is %s but %s is %s, and GGUF stacks them in one tensor of one "
                              "type: write the rule for all of %s",
                              model->modules[first].about.name, gguf_traits(type)->name,
                              model->modules[other].about.name, gguf_traits(own)->name,
                              content->tensor.name);
    }
    return QUENCH_OK;
}

static void review(const struct qconfig *qconfig, struct notes *notes)
{
    struct quench_error reason;
    gguf_check_model(qconfig->model, notes);
    mmproj_review(qconfig, notes);
    gguf_review_rotation(qconfig, notes);
    if (contents_visit(qconfig->model, check_stack, (void *)qconfig, &reason) != QUENCH_OK)
        notes_add(notes, QUENCH_REFUSAL, "%s", reason.message);
}

static int64_t module_bytes(const struct quench_model *model, int module,
                            const struct scheme *scheme)
{
    const struct quench_module *about = &model->modules[module].about;
    if (about->tied)
        return 0;
    enum gguf_type type = gguf_module_type(model, module, scheme);
    return about->rows * gguf_row_bytes(type, about->columns) + (type == GGUF_NVFP4 ? 4 : 0);
}

/* A module that is cut into two tensors has two pieces. NVFP4's second is its tensor scale. */
static int matrix_count(const struct output *output, int module)
{
    return qconfig_scheme(output->qconfig, module)->code == GGUF_NVFP4
               ? 1
               : output->layout.modules[module].piece_count;
}

static struct gguf_matrix matrix_of(const struct output *output, int module, int piece)
{
    const struct quench_model *model = output->qconfig->model;
    const struct placement *placement = &output->layout.modules[module];
    struct gguf_tensor tensor = {
        .type = gguf_module_type(model, module, qconfig_scheme(output->qconfig, module)),
        .offset = placement->pieces[piece].offset};
    int64_t row_bytes = gguf_row_bytes(tensor.type, model->modules[module].about.columns);
    struct slab slab = {module, piece * placement->pieces[0].bytes / row_bytes,
                        .rows = placement->pieces[piece].bytes / row_bytes};
    struct gguf_matrix matrix =
        gguf_matrix_of(model, &output->files[placement->file], &tensor, slab);
    if (tensor.type == GGUF_NVFP4)
        matrix.scale = (struct position){matrix.start.file, placement->pieces[1].offset};
    return matrix;
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    for (int i = 0; i < matrix_count(output, module); i++) {
        struct gguf_matrix matrix = matrix_of(output, module, i);
        TRY(gguf_matrix_write_codes(&matrix, rows, error));
    }
    return QUENCH_OK;
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    for (int i = 0; i < matrix_count(output, module); i++) {
        struct gguf_matrix matrix = matrix_of(output, module, i);
        TRY(gguf_matrix_read(&matrix, first_row, rows, values, ELEMENT_F32, error));
    }
    return QUENCH_OK;
}

const struct container gguf_container = {
    .name = "gguf",
    .title = "GGUF",
    .default_scheme = "Q4_K_M",
    .usual_schemes = USUAL_SCHEMES,
    .reads_as_grid = true,
    .bare_files = true,
    .decoder_only = true,
    .parse_scheme = parse_scheme,
    .name_scheme = name_scheme,
    .accepts = accepts,
    .choose_mix = choose_mix,
    .mix_type = type_in_mix,
    .fallback = fallback,
    .ties_head = ties_head,
    .holds_extra = holds_extra,
    .column_order = gguf_column_order,
    .rotation_block = gguf_rotation_block,
    .review = review,
    .module_bytes = module_bytes,
    .measure = gguf_measure,
    .lay_out = gguf_lay_out,
    .free_details = gguf_free_details,
    .list_tensors = gguf_list_tensors,
    .write_frame = gguf_write_frame,
    .write_rows = write_rows,
    .write_rest = gguf_write_floats,
    .read_rows = read_rows,
};
