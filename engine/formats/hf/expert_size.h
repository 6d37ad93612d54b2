/* Quantized experts that are alike take the same room, so a plan of 45,000 sizes only a few. */
#ifndef QUENCH_FORMATS_HF_EXPERT_SIZE_H
#define QUENCH_FORMATS_HF_EXPERT_SIZE_H

#include "engine/formats/scheme.h"

enum { EXPERT_SIZE_SCHEMES = 4 };

struct expert_size {
    const struct scheme *scheme;
    int64_t rows, columns, bytes;
    int tensor_count;
};

/* The latest for each role and, as far as there is room, each scheme. Start from {0}. */
struct expert_sizes {
    struct expert_size slots[QUENCH_ROLE_COUNT][EXPERT_SIZE_SCHEMES];
};

/* NULL unless the module is a quantized expert like one that was kept. */
static inline const struct expert_size *expert_size_find(const struct expert_sizes *sizes,
                                                         const struct qconfig *qconfig, int index)
{
    const struct module *module = &qconfig->model->modules[index];
    const struct scheme *scheme = qconfig_scheme(qconfig, index);
    if (!scheme || module->about.expert < 0)
        return NULL;
    const struct expert_size *size =
        &sizes->slots[module->about.role][qconfig->modules[index].scheme % EXPERT_SIZE_SCHEMES];
    bool alike = size->scheme == scheme && size->rows == module->about.rows &&
                 size->columns == module->about.columns;
    return alike ? size : NULL;
}

/* For a quantized module. */
static inline void expert_size_keep(struct expert_sizes *sizes, const struct qconfig *qconfig,
                                    int index, int64_t bytes, int tensor_count)
{
    const struct module *module = &qconfig->model->modules[index];
    if (module->about.expert < 0)
        return;
    sizes->slots[module->about.role][qconfig->modules[index].scheme % EXPERT_SIZE_SCHEMES] =
        (struct expert_size){
            .scheme = qconfig_scheme(qconfig, index),
            .rows = module->about.rows,
            .columns = module->about.columns,
            .bytes = bytes,
            .tensor_count = tensor_count,
        };
}

#endif
