/* The parts of the serving check. Each says what is wrong and how to fix it. */
#ifndef QUENCH_RECIPE_CHECKS_H
#define QUENCH_RECIPE_CHECKS_H

#include <string.h>

#include "engine/base/notes.h"
#include "engine/formats/hf/targets.h"

struct serving {
    const struct qconfig *qconfig;
    const char *format;
    const char *server; /* NULL if none was named */
    int64_t cards;
    enum quench_severity severity;
    struct notes *notes;
};

/* vLLM and SGLang: modules that they join must be stored alike. */
void check_fused_modules(const struct serving *serving);
/* vLLM and SGLang: the schemes and shapes that their kernels take. */
void check_kernels(const struct serving *serving);
/* Heads, widths and groups must divide among the cards. */
void check_split(const struct serving *serving);
/* The models that GPTQModel misreads, and the shapes that its QQQ kernel takes. */
void check_gptqmodel(const struct serving *serving);
/* What transformers makes of routed experts, embeddings and zero points. */
void check_transformers(const struct serving *serving);
/* The hqq package has a layer only for a linear by itself. */
void check_hqq_experts(const struct serving *serving);

static inline bool format_is(const struct serving *serving, const char *format)
{
    return strcmp(serving->format, format) == 0;
}

/* A scheme's name, or what becomes of a module that has none. */
static inline const char *storage_name(const struct qconfig *qconfig, int module)
{
    const struct scheme *scheme = qconfig_scheme(qconfig, module);
    if (scheme)
        return scheme->name;
    return qconfig->modules[module].action == QUENCH_DROP ? "dropped" : "not quantized";
}

#endif
