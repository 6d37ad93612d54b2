/* GPTQModel finds modules under the names of its own model classes, and never renames a file's. */
#include <inttypes.h>

#include "engine/base/numbers.h"
#include "engine/recipe/checks.h"

enum { QQQ_LONG_SIDE = 128 };

static void check_names(const struct serving *serving)
{
    static const char *const renamed[][2] = {{"mixtral", "experts"}, {"phi3", "gate_up_proj"}};
    for (int i = 0; i < COUNT_OF(renamed); i++)
        if (strcmp(serving->qconfig->model->info.architecture, renamed[i][0]) == 0)
            notes_add(serving->notes, serving->severity,
                      "GPTQModel 7.6 has names of its own for %s's %s, so it fails on this output "
                      "or loads it wrongly: use --format compressed-tensors%s",
                      renamed[i][0], renamed[i][1],
                      format_is(serving, "qqq") ? " --scheme W4A8" : ", or serve with vllm");
}

static void check_qqq_tiles(const struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = &qconfig->model->modules[i].about;
        if (!qconfig_scheme(qconfig, i) || module->rows % QQQ_LONG_SIDE == 0 ||
            module->columns % QQQ_LONG_SIDE == 0)
            continue;
        notes_add(serving->notes, QUENCH_WARNING,
                  "%s is %" PRId64 " by %" PRId64 ", and QQQ's GPU kernel needs one side to be a "
                  "multiple of %d: load it with GPTQModel's qqq_torch backend, or ignore such "
                  "modules",
                  module->name, module->rows, module->columns, QQQ_LONG_SIDE);
        return;
    }
}

void check_gptqmodel(const struct serving *serving)
{
    if (format_is(serving, "qqq"))
        check_qqq_tiles(serving);
    if (format_is(serving, "qqq") || format_is(serving, "awq") || format_is(serving, "gptq") ||
        format_is(serving, "gptq_v2"))
        check_names(serving);
}
