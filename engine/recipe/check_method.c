#include "engine/recipe/check_method.h"

#include "engine/formats/hf/kv_scales.h"
#include "engine/recipe/serving.h"

#define NO_PEAKS "an importance matrix has no peaks for static scales, so leave out --imatrix"

/* What keeps the method from the scheme, or NULL. */
static const char *objection(const struct resolution *resolution,
                             const struct quench_module *module, const struct scheme *scheme)
{
    const struct method *method = resolution->method;
    const struct grid *grid = &scheme->grid;
    if (scheme->static_inputs && resolution->imatrix_path)
        return NO_PEAKS;
    if (method->half_quadratic && !grid_is_affine(grid))
        return "it needs evenly spaced codes with a free scale and no float offset, so use another "
               "method";
    if (method->statistic != STATISTIC_NONE && scheme_needs_no_data(scheme))
        return "axis 0 and 8-bit scales or zeros are only for --method hqq and rtn";
    if (method->statistic != STATISTIC_NONE && grid_has_free_zero(grid) && grid->group &&
        module->columns % grid->group)
        return "its groups would span rows, so use a group size that divides the width, or "
               "--method hqq";
    return NULL;
}

/* llama.cpp takes no rotated embedding by itself. */
static void check_rotation(const struct resolution *resolution, struct notes *notes)
{
    const struct qconfig *qconfig = &resolution->qconfig;
    bool any = false;
    for (int i = 0; i < qconfig->model->info.module_count && !any; i++)
        any = qconfig_rotation(qconfig, i).block && i != qconfig->model->decoder->embedding;
    notes_add(notes, QUENCH_WARNING, ROTATION_NEEDS);
    if (!any)
        notes_add(notes, QUENCH_REFUSAL,
                  "--rotate is for quantized matrices, and the recipe has none: leave it out");
    else if (resolution->method->statistic == STATISTIC_SQUARES)
        notes_add(notes, QUENCH_WARNING,
                  "--rotate evens out the columns, which leaves an importance matrix little to "
                  "tell: use --method gptq or best");
}

void method_check(const struct resolution *resolution, struct notes *notes)
{
    const struct qconfig *qconfig = &resolution->qconfig;
    if (qconfig->rotation_block)
        check_rotation(resolution, notes);
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = &qconfig->model->modules[i].about;
        const struct scheme *scheme = qconfig_scheme(qconfig, i);
        const char *reason = scheme ? objection(resolution, module, scheme) : NULL;
        if (!reason)
            continue;
        notes_add(notes, QUENCH_REFUSAL, "%s cannot round %s to %s: %s", resolution->method->name,
                  module->name, scheme->name, reason);
        return;
    }
}

bool method_check_cache(const struct resolution *resolution, struct notes *notes)
{
    const struct quench_model *model = resolution->qconfig.model;
    const char *reason = !resolution->container->write_cache_scales
                             ? "only the compressed-tensors format holds them"
                             : kv_scales_objection(model);
    if (!reason && kv_scales_are_copied(model))
        reason = "it has such scales already, which would be copied";
    if (reason)
        notes_add(notes, QUENCH_REFUSAL,
                  "the KV cache of this %s can get no FP8 scales, since %s: leave out --kv-cache",
                  model->info.architecture, reason);
    else if (resolution->imatrix_path)
        notes_add(notes, QUENCH_REFUSAL, "the KV cache can get no FP8 scales: " NO_PEAKS);
    return !reason && !resolution->imatrix_path;
}
