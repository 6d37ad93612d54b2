/* A quantized source's codes are moved onto the output's grid where that has the same levels. */
#ifndef QUENCH_FORMATS_REPACK_H
#define QUENCH_FORMATS_REPACK_H

#include "engine/formats/container.h"

/* What a scheme does to a module that is quantized in the source. The later, the worse. */
enum repack_fate {
    REPACK_LOSSLESS,
    REPACK_SCALES_ROUNDED, /* the codes are kept, but scales or offsets lose digits */
    REPACK_ROUNDED_AGAIN,
    REPACK_NOT_APPLICABLE, /* the module is floats in the source, or in the output */
};

/* `scheme` may be NULL. */
enum repack_fate repack_fate(const struct container *container, const struct quench_model *model,
                             int module, const struct scheme *scheme);

static inline bool repack_keeps_codes(const struct container *container,
                                      const struct qconfig *qconfig, int module)
{
    return qconfig->model->modules[module].source && !qconfig_rotation(qconfig, module).block &&
           repack_fate(container, qconfig->model, module, qconfig_scheme(qconfig, module)) <
               REPACK_ROUNDED_AGAIN;
}

/* A sentence for each fate that some module has, shorter than REPACK_SENTENCE_BYTES. */
void repack_review(const struct container *container, const struct qconfig *qconfig, bool advise,
                   struct notes *notes);
enum { REPACK_SENTENCE_BYTES = 320 };

/* What a repacked row lost. */
enum repack_loss {
    LOSS_NONE,
    LOSS_SOME, /* a scale's digits, or a level that has no opposite on a grid of positive scales */
    LOSS_INVALID, /* NaN, a scale that overflows, or a symmetric source with a zero point */
};

/* `tensor_scale` is for the NVFP4 grid; with 0, a source on that grid keeps its own. */
enum repack_loss repack_row(const struct grid *from, struct code_rows source, const struct grid *to,
                            struct code_rows result, int64_t columns, float tensor_scale);

#endif
