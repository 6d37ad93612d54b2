/*
 * transformers expands routed experts at load, all by one scheme and only from compressed-tensors'
 * per-expert tensors. What it cannot place it fills with random numbers, and it carries on.
 */
#include "engine/formats/compressed_tensors/schemes.h"
#include "engine/recipe/checks.h"

static bool is_compressed(const struct serving *serving)
{
    return format_is(serving, "compressed-tensors");
}

static void object_to_kept_expert(struct serving *serving, int expert)
{
    serving_object(serving, LOAD_WRONG, 0,
                   "%s is not quantized, and in a quantized checkpoint transformers fills such "
                   "experts with random numbers: quantize every routed expert, or use --format "
                   "dense",
                   served_module(serving, expert)->name);
}

/* Codes of another width are cut or padded without an error. */
static void object_to_second_scheme(struct serving *serving, int expert)
{
    const struct qconfig *qconfig = serving->qconfig;
    serving_object(
        serving, LOAD_WRONG, 0,
        "%s is %s but other experts are %s, and transformers decodes every routed expert "
        "by one scheme, without an error if that is wrong: give them all one scheme",
        served_module(serving, expert)->name, storage_name(serving, expert),
        qconfig->schemes[leading_scheme(qconfig)].name);
}

/* Its decoder for FP8 experts lets a weight without a scale through. */
static bool passes_floats(const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    int floats = 0;
    for (int i = 0; i < qconfig->scheme_count; i++)
        floats += qconfig->schemes[i].grid.kind == GRID_E4M3;
    for (int i = 0; floats && i < model->info.module_count; i++)
        if (model->modules[i].about.expert >= 0 && qconfig_scheme(qconfig, i))
            return qconfig_scheme(qconfig, i)->grid.kind == GRID_E4M3;
    /* It goes by the first pattern that mentions experts, which may be one for shared ones. */
    for (int i = 0; floats && i < model->info.module_count; i++)
        if (model->modules[i].about.role == QUENCH_ROLE_GATE && qconfig_scheme(qconfig, i) &&
            strstr(model->modules[i].about.name, ".shared_experts."))
            return qconfig_scheme(qconfig, i)->grid.kind == GRID_E4M3;
    return floats == qconfig->scheme_count;
}

bool transformers_expects_packed(const struct serving *serving)
{
    return is_compressed(serving) && !passes_floats(serving->qconfig);
}

/* It passes over NVFP4's global scale. */
static bool decodes_experts(const struct scheme *scheme)
{
    enum grid_scaling scaling = scheme->grid.scaling;
    if (compressed_form(scheme) == CODES_E4M3)
        return scaling == SCALING_FLOAT || scaling == SCALING_TENSOR;
    return compressed_form(scheme) == CODES_PACKED || scaling == SCALING_POWER;
}

static void check_experts(struct serving *serving, int first, const struct scheme *scheme)
{
    const struct qconfig *qconfig = serving->qconfig;
    const char *name = served_module(serving, first)->name;
    if (!scheme) {
        if (is_compressed(serving) && !stays_stacked(serving, first) && !passes_floats(qconfig))
            object_to_kept_expert(serving, first);
    } else if (serving->quirks & PUBLISHED_STACKED) {
        serving_object(serving, LOAD_WRONG, 0,
                       "transformers fills the quantized experts of %s with random numbers: ignore "
                       "'*.experts.*', or use --format dense",
                       qconfig->model->info.architecture);
    } else if (!is_compressed(serving)) {
        serving_object(
            serving, LOAD_WRONG, 0,
            "transformers fills routed experts in the %s format with random numbers: use "
            "--format compressed-tensors",
            serving->format);
    } else if (scheme != &qconfig->schemes[leading_scheme(qconfig)]) {
        object_to_second_scheme(serving, first);
    } else if (!scheme->grid.symmetric) {
        serving_object(
            serving, LOAD_STOPS, 0,
            "transformers cannot load asymmetric experts such as %s: remove asym from %s", name,
            scheme->name);
    } else if (!decodes_experts(scheme)) {
        bool gateless = served_module(serving, first)->role == QUENCH_ROLE_UP;
        bool silent = compressed_form(scheme) == CODES_E2M1 ||
                      (gateless && compressed_form(scheme) == CODES_I8);
        serving_object(serving, silent ? LOAD_WRONG : LOAD_STOPS, 0,
                       "transformers %s experts that are %s, such as %s: use W4A16, W8A16, "
                       "W4A8-packed or FP8_DYNAMIC",
                       silent ? "misreads" : "cannot load", scheme->name, name);
    }
}

void transformers_check_odd(struct serving *serving, int index)
{
    const struct quench_module *module = served_module(serving, index);
    if (module->expert < 0 || module->extra)
        return;
    if (!qconfig_scheme(serving->qconfig, index))
        object_to_kept_expert(serving, index);
    else if (!qconfig_scheme(serving->qconfig, module->fused))
        object_to_kept_expert(serving, module->fused);
    else
        object_to_second_scheme(serving, index);
}

void transformers_check_module(struct serving *serving, int index)
{
    const struct quench_module *module = served_module(serving, index);
    const struct scheme *scheme = qconfig_scheme(serving->qconfig, index);
    if (module->expert >= 0 && module->fused == index)
        check_experts(serving, index, scheme);
    if (scheme && quench_role_is_table(module->role))
        serving_object(serving, LOAD_STOPS, 0,
                       "transformers cannot load a quantized embedding: ignore %s", module->name);
    if (scheme && module->extra && is_compressed(serving) &&
        compressed_form(scheme) == CODES_PACKED && (serving->quirks & TRANSFORMERS_NO_TOWER))
        serving_object(serving, LOAD_STOPS, 0,
                       "transformers cannot load a quantized vision tower: ignore %s",
                       module->name);
    bool unpacked = is_compressed(serving) ||
                    ((serving->quirks & TRANSFORMERS_AWQ_TOWER) && format_is(serving, "awq") &&
                     strstr(module->name, "vision_tower"));
    if (scheme && module->layer < 0 && !unpacked)
        serving_object(serving, LOAD_WRONG, 0,
                       "in the %s format transformers unpacks only the decoder's layers, and fills "
                       "%s with random numbers: ignore it",
                       serving->format, module->name);
}

void transformers_check_model(struct serving *serving)
{
    const struct scheme *schemes = serving->qconfig->schemes;
    int count = serving->qconfig->scheme_count, asymmetric = 0;
    check_class(serving, TRANSFORMERS_NO_CLASS);
    check_family_limits(serving, LOADER_TRANSFORMERS);
    if (serving->qconfig->fp8_cache && (serving->quirks & TRANSFORMERS_NO_KV_SCALES))
        serving_object(serving, LOAD_WRONG, 0,
                       "transformers computes the attention of %s wrongly beside the KV cache's "
                       "scales: leave out --kv-cache",
                       serving->qconfig->model->info.architecture);
    if (count && !is_compressed(serving))
        notes_add(&serving->remarks, QUENCH_NOTE, "transformers needs GPTQModel%s for this format",
                  format_is_gptq(serving) ? " and optimum" : "");
    if (count && format_is_gptq(serving) && (serving->quirks & TRANSFORMERS_NO_GPTQ))
        serving_object(serving, LOAD_STOPS, 0,
                       "transformers cannot find the layers of %s in the %s format: use --format "
                       "compressed-tensors",
                       serving->qconfig->model->info.architecture, serving->format);
    for (int i = 1; i < count && format_is_gptq(serving); i++) {
        bool wider = schemes[i].grid.bits != schemes->grid.bits;
        /* Only a forward pass stops at the width, so that overrules no module left random. */
        if (wider ? !*serving->first[LOAD_WRONG].message
                  : !schemes[i].grid.group != !schemes->grid.group)
            serving_object(serving, wider ? LOAD_STOPS : LOAD_WRONG, 0,
                           "transformers builds every kernel for a gptq config's base scheme, and "
                           "this has %s and %s: use --format compressed-tensors",
                           schemes->name, schemes[i].name);
    }
    while (asymmetric < count && schemes[asymmetric].grid.symmetric)
        asymmetric++;
    if (asymmetric < count && is_compressed(serving))
        notes_add(&serving->remarks, QUENCH_WARNING,
                  "transformers 5.21 loads %s, but 5.27 rejects its zero points: remove asym to "
                  "suit both",
                  schemes[asymmetric].name);
}
