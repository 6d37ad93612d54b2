/*
 * transformers expands routed experts at load, all by one scheme and only from per-expert tensors.
 * Experts that it cannot place it fills with random numbers, and it carries on.
 */
#include "engine/base/string.h"
#include "engine/formats/compressed_tensors/schemes.h"
#include "engine/recipe/checks.h"

/* The first routed expert of each kind, or NONE. */
struct experts {
    int quantized;
    int different; /* quantized, but not as the first is */
    int kept;      /* not quantized, and in a tensor of its own */
};

/* A 3-D tensor of experts stays whole unless its layer has a quantized one. */
static int kept_apart(const struct qconfig *qconfig, int expert)
{
    const struct module *module = &qconfig->model->modules[expert];
    int first = module->about.fused;
    if (qconfig_scheme(qconfig, expert))
        return qconfig_scheme(qconfig, first) ? NONE : first;
    bool alone = qconfig->model->checkpoint.tensors[module->tensor].rank == 2;
    return alone || qconfig_scheme(qconfig, first) ? expert : NONE;
}

static struct experts survey_experts(const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    struct experts experts = {NONE, NONE, NONE};
    for (int i = 0; model->info.expert_count && i < model->info.module_count; i++) {
        const struct module *module = &model->modules[i];
        if (module->about.expert < 0 || module->about.extra)
            continue;
        if (experts.kept == NONE)
            experts.kept = kept_apart(qconfig, i);
        if (!qconfig_scheme(qconfig, i))
            continue;
        if (experts.quantized == NONE)
            experts.quantized = i;
        else if (experts.different == NONE && !stored_alike(qconfig, i, experts.quantized))
            experts.different = i;
    }
    return experts;
}

static bool takes_only_stacked_experts(const char *architecture)
{
    return string_starts_with(architecture, "granitemoe") ||
           string_starts_with(architecture, "gpt_oss");
}

static bool decodes_experts(const struct scheme *scheme)
{
    enum code_form form = compressed_form(scheme);
    return form == CODES_PACKED || (form == CODES_E4M3 && scheme->grid.scaling != SCALING_BLOCK);
}

static void check_experts(const struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    const struct quench_model *model = qconfig->model;
    struct experts experts = survey_experts(qconfig);
    if (experts.kept != NONE)
        notes_add(serving->notes, serving->severity,
                  "%s is not quantized, and in a quantized checkpoint transformers fails on such "
                  "experts or fills them with random numbers: quantize every routed expert, use "
                  "--format dense, or serve with vllm or sglang",
                  model->modules[experts.kept].about.name);
    if (experts.quantized == NONE)
        return;
    if (takes_only_stacked_experts(model->info.architecture))
        notes_add(serving->notes, serving->severity,
                  "transformers cannot load the quantized experts of %s and fills them with random "
                  "numbers: ignore '*.experts.*', or use --format dense",
                  model->info.architecture);
    if (experts.different != NONE)
        notes_add(
            serving->notes, serving->severity,
            "%s is %s but %s is %s, and transformers decodes every routed expert by one "
            "scheme, without an error if that is wrong: give them all one scheme, or serve "
            "with vllm or sglang",
            model->modules[experts.quantized].about.name, storage_name(qconfig, experts.quantized),
            model->modules[experts.different].about.name, storage_name(qconfig, experts.different));
    const struct scheme *scheme = qconfig_scheme(qconfig, experts.quantized);
    if (!decodes_experts(scheme))
        notes_add(serving->notes, serving->severity,
                  "transformers cannot load experts that are %s, such as %s: use W4A16, W8A16, "
                  "W4A8-packed or FP8_DYNAMIC, or serve with vllm or sglang",
                  scheme->name, model->modules[experts.quantized].about.name);
    if (serving->server && !scheme->grid.symmetric)
        notes_add(serving->notes, serving->severity,
                  "transformers cannot load asymmetric experts such as %s: remove asym from %s",
                  model->modules[experts.quantized].about.name,
                  storage_name(qconfig, experts.quantized));
}

/* The embedding, where there is one, is the first module. */
static void check_embedding(const struct serving *serving)
{
    const struct quench_module *first = &serving->qconfig->model->modules[0].about;
    if (first->role == QUENCH_ROLE_EMBEDDING && qconfig_scheme(serving->qconfig, 0))
        notes_add(serving->notes, serving->severity,
                  "transformers cannot load a quantized embedding: ignore %s", first->name);
}

static void check_zero_points(const struct serving *serving)
{
    for (int i = 0; i < serving->qconfig->scheme_count; i++) {
        if (serving->qconfig->schemes[i].grid.symmetric)
            continue;
        notes_add(serving->notes, QUENCH_WARNING,
                  "transformers 5.21 loads %s, but 5.27 rejects its zero points: remove asym to "
                  "suit both",
                  serving->qconfig->schemes[i].name);
        return;
    }
}

void check_transformers(const struct serving *serving)
{
    if (!format_is(serving, "compressed-tensors"))
        return;
    check_experts(serving);
    if (!serving->server)
        return;
    check_embedding(serving);
    check_zero_points(serving);
}
