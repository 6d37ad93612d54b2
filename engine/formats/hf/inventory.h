/*
 * The tensors of a Hugging Face output, in the order they are placed: the modules as they run,
 * then whatever else the source holds. They are listed on demand, so no table of them is kept.
 */
#ifndef QUENCH_FORMATS_HF_INVENTORY_H
#define QUENCH_FORMATS_HF_INVENTORY_H

#include "engine/formats/layout.h"

struct stored_tensor {
    const char *suffix; /* follows its item's name */
    enum tensor_type type;
    int rank;
    int64_t shape[TENSOR_MAX_RANK];
    int64_t bytes;
    bool constant; /* a setting, which is no piece of its module; these come last */
};

enum { ITEM_MAX_TENSORS = 20 };

/* [rows, columns], or [columns] if rows is 0. */
struct stored_tensor stored_matrix(const char *suffix, enum tensor_type type, int64_t rows,
                                   int64_t columns);
/* Shows the tensor to `visit`, with `stem` before its suffix. */
void stored_tensor_visit(const char *stem, const struct stored_tensor *tensor,
                         quench_tensor_visitor *visit, void *context);

/*
 * Lists the tensors that hold a quantized module and returns their number, at most
 * MODULE_MAX_PIECES besides constants. Where this is NULL, decoded weights take the place of the
 * source's.
 */
typedef int module_packing(const struct quench_module *module, const struct scheme *scheme,
                           struct stored_tensor *tensors);

enum item_kind {
    ITEM_SOURCE, /* a source tensor, under its own name and shape */
    ITEM_MATRIX, /* a module cut out of its tensor, as floats: one expert, or a head untied */
    ITEM_PACKED, /* a quantized module */
    ITEM_TABLE,  /* a table of n-grams, as the source's codes and scales */
    ITEM_CACHE,  /* the scales of a layer's KV cache */
};

/* Tensors that belong in one shard. */
struct inventory_item {
    enum item_kind kind;
    int index; /* of the source tensor, the module or the layer */
    const char *name;
    int64_t parameters;
    int tensor_count;
    struct stored_tensor tensors[ITEM_MAX_TENSORS];
};

int64_t item_bytes(const struct inventory_item *item);

struct inventory {
    const struct qconfig *qconfig;
    module_packing *packing;
    int module, tensor, cache; /* the next of each */
    int layer_end;             /* the module after the current layer's */
    bool experts_apart;        /* this layer's fused experts are stored one by one */
    int first_extra;           /* module */
    char cache_name[LONGEST_TENSOR_NAME + 1];
};

struct inventory inventory_start(const struct qconfig *qconfig, module_packing *packing);
bool inventory_next(struct inventory *inventory, struct inventory_item *item);

/* The modules that a source tensor holds, a tied head aside. Start with NONE; NONE ends. */
int next_module_inside(const struct quench_model *model, int tensor, int previous);
/* The type in which a source tensor is written: its own, unless it must be decoded. */
enum tensor_type written_type(const struct quench_model *model, int tensor);
/*
 * Servers read DeepSeek V4.1's tables only as released, in FP8 beside exponents, so a kept one is
 * not decoded. For such a module, gives those two tensors of the stored checkpoint.
 */
bool table_as_released(const struct quench_model *model, int module, int stored[2]);
/* Whether the head cannot be tied to the embedding, because one of them is quantized. */
bool qconfig_unties_head(const struct qconfig *qconfig);
/* Whether there are extra modules in layers `first` to `last`, and all are dropped. */
bool qconfig_drops_layers(const struct qconfig *qconfig, int first, int last);

/* As struct container's module_bytes and measure, less the room that shards add. */
int64_t inventory_module_bytes(const struct quench_model *model, int module,
                               const struct scheme *scheme, module_packing *packing);
struct layout_totals inventory_measure(const struct qconfig *qconfig, module_packing *packing);
void inventory_list_tensors(const struct qconfig *qconfig, module_packing *packing,
                            quench_tensor_visitor *visit, void *context);

#endif
