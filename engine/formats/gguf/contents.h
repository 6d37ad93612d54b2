/* The tensors of a model's GGUF file, in running order, and how each derives from the source. */
#ifndef QUENCH_FORMATS_GGUF_CONTENTS_H
#define QUENCH_FORMATS_GGUF_CONTENTS_H

#include "engine/formats/gguf/names.h"
#include "engine/formats/scheme.h"

#define GGUF_I32 ((enum gguf_type)26)

enum content_kind {
    CONTENT_ROWS,       /* of one module, two that are joined, or the same of each routed expert */
    CONTENT_COLUMNS,    /* of two modules side by side, which stay floats */
    CONTENT_KEY_HALF,   /* kv_b's rows for keys: [heads, rank, unrotated size], so transposed */
    CONTENT_VALUE_HALF, /* kv_b's rows for values: [heads, value size, rank] */
    CONTENT_ELEMENTS,   /* of a tensor that is never quantized */
    CONTENT_ROPE_FACTORS, /* what each plain frequency is divided by */
    CONTENT_SCALES,       /* NVFP4's tensor scales, for the content before it */
};

enum content_function { FUNCTION_NONE, FUNCTION_NEGATIVE_EXP, FUNCTION_SOFTPLUS };

struct content {
    enum content_kind kind;
    struct gguf_tensor tensor; /* only its name, rank and shape are set */
    int module;                /* the first that it holds, or NONE */
    int stride;                /* from one expert's module to the next's */
    int joined;                /* optional: each module is followed by the one so far from it */
    const int *parts;          /* optional: the modules of a table, one behind the other */
    int part_count;
    bool extra;    /* the decoder runs without it */
    int64_t first; /* of the module's rows or the source's elements, once reordered */

    /* Elements are stored as function((source + offset) * gain). */
    bool integers;   /* stored as GGUF_I32 */
    int source;      /* a tensor; NONE stands for zeros */
    bool multiplied; /* element by element, by the tensor `factor` */
    int factor;
    struct permutation order;
    float offset, gain;
    enum content_function function;
    const float *frequencies;
};

/* Any status but OK ends the walk and is returned. */
typedef enum quench_status content_visitor(void *context, const struct content *content,
                                           struct quench_error *error);

/* All that a file can hold of the model, with nothing joined. Nothing without a gguf_family. */
enum quench_status contents_visit(const struct quench_model *model, content_visitor *visit,
                                  void *context, struct quench_error *error);
/* What the output holds, with each tensor's type and bytes. */
enum quench_status contents_visit_output(const struct qconfig *qconfig, content_visitor *visit,
                                         void *context, struct quench_error *error);
/* The output's prediction layers. */
int contents_prediction_layers(const struct qconfig *qconfig);
/* Whether it holds that source tensor, which the decoder does not read. */
bool contents_hold_extra(const struct qconfig *qconfig, int tensor);

/* `rows` of a module's reordered rows, from `first` on, are the tensor's from `start` on. */
struct slab {
    int module;
    int64_t first, rows, start;
};

int content_slab_count(const struct content *content);
struct slab content_slab(const struct quench_model *model, const struct content *content,
                         int index);

#endif
