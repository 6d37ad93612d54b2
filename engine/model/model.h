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
};

static inline bool module_is_router(const struct quench_module *module)
{
    return module->role == QUENCH_ROLE_ROUTER || module->role == QUENCH_ROLE_SHARED_GATE;
}

/* What a source tensor is to the model. */
struct tensor_use {
    /* Its first module, or NONE, a tied head aside. Those of a 3-D tensor are not consecutive. */
    int first_module, module_count;
    int block_scales;     /* of an FP8 tensor: the tensor of its scales, else NONE */
    bool is_block_scales; /* used up in reading, so never copied */
    int layer;
    bool extra; /* as for modules */
};

struct quench_model {
    struct quench_model_info info;
    char *folder;        /* on this disk: config.json and the side files are here */
    json_t *config;      /* the whole of config.json */
    json_t *text_config; /* the decoder's part, often the same object */
    struct checkpoint checkpoint;
    struct weight_source weights; /* `stored`, with any block scales and adapter applied */
    struct weight_source stored;
    struct tensor_use *uses; /* one for each tensor */
    struct module *modules;
    enum element float_type; /* of unquantized weights; FP8 sources decode to this when copied */
    int64_t block_rows, block_columns; /* of FP8 block scales */
    struct decoder *decoder;           /* NULL when info.no_forward says why */
    int64_t table_bytes;               /* RAM that the open model holds */
    int64_t opening_bytes;             /* RAM taken on top of that while it was being opened */
    char *names;                       /* holds every module's name */
    char *source, *no_forward;         /* info's strings */
    struct adapter *adapter; /* only in a result of model_merge, which owns nothing else */
};

/* Starts fetching a module from the disk. */
void model_read_ahead(const struct quench_model *model, int module);

/*
 * The tensors that the config.json of any checkpoint in `folder` calls for, quantized or not. It
 * has no weights of its own, and serves to address those of a reader.
 */
enum quench_status model_open_outline(const char *folder, struct quench_model **result,
                                      struct quench_error *error);

#endif
