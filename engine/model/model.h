/* A source checkpoint: its config, its tensors, and the weight matrices among them. */
#ifndef QUENCH_MODEL_MODEL_H
#define QUENCH_MODEL_MODEL_H

#include <jansson.h>

#include "engine/model/decoder.h"
#include "engine/model/safetensors.h"
#include "engine/model/weights.h"

struct module {
    struct quench_module about;
    int tensor;        /* a tied head has the embedding's */
    int64_t first_row; /* in the tensor seen as [all its rows, columns] */
    bool transposed;   /* stored [.., columns, rows]; first_row still counts the module's rows */
    bool sensitive;    /* in a layer, and yet kept unless a rule of the user's names it */
    int bias;          /* tensor, or NONE; stacked experts share one, [experts, rows] */
    const struct source_scheme *source; /* NULL unless the source is quantized */
};

static inline bool module_is_router(const struct quench_module *module)
{
    return module->role == QUENCH_ROLE_ROUTER || module->role == QUENCH_ROLE_SHARED_GATE;
}

/* What a source tensor is to the model. */
struct tensor_use {
    /* Its first module, or NONE, a tied head aside. Those of a 3-D tensor are not consecutive. */
    int first_module, module_count;
    int layer;
    bool extra;  /* as for modules */
    bool unused; /* and so never copied */
};

struct quench_model {
    struct quench_model_info info;
    char *folder;                 /* on this disk: config.json and the side files are here */
    json_t *config;               /* the whole of config.json */
    json_t *text_config;          /* the decoder's part, often the same object */
    struct checkpoint checkpoint; /* a view, if the source is quantized */
    struct weight_source weights; /* `plain`, decoded and with any adapter applied */
    struct weight_source plain;
    void *packed; /* what decodes a quantized source, and holds its files */
    void (*close_packed)(void *packed);
    struct tensor_use *uses; /* one for each tensor */
    struct module *modules;
    bool ties_head; /* by config.json, though a copy of the embedding may be stored as the head */
    /* It has no head that predicts tokens, as a classifier has none: the embedding stands in. */
    bool headless;
    enum element float_type;   /* of unquantized weights; quantized ones are copied as this */
    struct decoder *decoder;   /* NULL when info.no_forward says why */
    int64_t table_bytes;       /* RAM that the open model holds */
    int64_t opening_bytes;     /* RAM taken on top of that while it was being opened */
    char *names;               /* holds every module's name */
    char *source, *no_forward; /* info's strings */
    struct adapter *adapter;   /* only in a result of model_merge, which owns nothing else */
};

/* The decoder's embedding or head, or NONE. */
int model_module_of(const struct quench_model *model, enum quench_role role);

/* Starts fetching a module from the disk. */
void model_read_ahead(const struct quench_model *model, int module);

/* Works out the modules and the decoder from the config and the checkpoint, derived if empty. */
enum quench_status model_complete(struct quench_model *model, struct quench_error *error);

#endif
