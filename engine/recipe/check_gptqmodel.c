/* The limits of the GPTQModel and hqq packages. */
#include <inttypes.h>

#include "engine/recipe/checks.h"

enum { QQQ_LONG_SIDE = 128 };

static void check_qqq_tiles(struct serving *serving)
{
    for (int i = 0; i < serving->qconfig->model->info.module_count; i++) {
        const struct quench_module *module = served_module(serving, i);
        if (!qconfig_scheme(serving->qconfig, i) || module->rows % QQQ_LONG_SIDE == 0 ||
            module->columns % QQQ_LONG_SIDE == 0)
            continue;
        notes_add(&serving->remarks, QUENCH_WARNING,
                  "%s is %" PRId64 " by %" PRId64 ", and QQQ's GPU kernel needs one side to be a "
                  "multiple of %d: load it with GPTQModel's qqq_torch backend, or ignore such "
                  "modules",
                  module->name, module->rows, module->columns, QQQ_LONG_SIDE);
        return;
    }
}

/* GPTQModel finds modules under the names of its own model classes, and never renames a file's. */
void gptqmodel_check_model(struct serving *serving)
{
    if (format_is(serving, "qqq"))
        check_qqq_tiles(serving);
    if (serving->quirks & GPTQMODEL_OLD_ROUTER)
        notes_add(&serving->remarks, QUENCH_NOTE,
                  "with transformers 5.21, GPTQModel 7.6 loads this family but fails in its own "
                  "router code");
    if (serving->qconfig->scheme_count && (serving->quirks & GPTQMODEL_RENAMES))
        serving_object(serving, format_is_gptq(serving) ? LOAD_STOPS : LOAD_WRONG, 0,
                       "GPTQModel 7.6 has names of its own for %s's modules, so it fails on this "
                       "output or loads it wrongly: use --format compressed-tensors%s",
                       serving->qconfig->model->info.architecture,
                       format_is(serving, "qqq") ? " --scheme W4A8" : "");
}

void hqq_check_module(struct serving *serving, int index)
{
    const struct quench_module *module = served_module(serving, index);
    if (module->expert >= 0 && module->fused == index && qconfig_scheme(serving->qconfig, index))
        serving_object(serving, LOAD_STOPS, 0,
                       "hqq replaces linear layers, and transformers 5 holds routed experts in 3-D "
                       "tensors: decode those with HQQLinear.dequantize, or ignore them");
}
