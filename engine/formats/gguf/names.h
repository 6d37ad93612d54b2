/* How llama.cpp names a model's tensors, and in which order it wants their rows and columns. */
#ifndef QUENCH_FORMATS_GGUF_NAMES_H
#define QUENCH_FORMATS_GGUF_NAMES_H

#include "engine/base/permutation.h"
#include "engine/formats/gguf/families.h"
#include "engine/formats/gguf/file.h"

struct gguf_name {
    char text[GGUF_NAME_ROOM];
};

/* "blk.3.attn_q.weight" from 3, "attn_q" and ".weight". `layer` is NONE outside the layers. */
struct gguf_name gguf_name(int layer, const char *stem, const char *suffix);

/*
 * The middle of the name of the tensor that holds the module, or NULL if llama.cpp has no name for
 * it. A layer's routed experts of one role share a tensor, in the order of their numbers. A tied
 * head gives "output", which no file holds; kv_b gives "attn_kv_b", which is stored as two halves.
 */
const char *gguf_module_stem(const struct quench_module *module);
/* Empty without a stem. */
struct gguf_name gguf_module_name(const struct quench_module *module);
/* If the module is cut in two, the stem of the tensor that has its last rows; else NULL. */
const char *gguf_second_stem(const struct quench_module *module);
/* Of a norm or another small tensor. */
struct gguf_name gguf_vector_name(const struct gguf_family *family, const struct weight *weight,
                                  int layer);

#define GGUF_KEY_HALF "attn_k_b"
#define GGUF_VALUE_HALF "attn_v_b"

/* A tensor that may hold the rows of the module `first`, and behind them those of `second`. */
struct gguf_join {
    const char *stem; /* NULL if the module is in no such pair */
    int first, second;
    bool usual; /* the converter writes it for this family */
};

struct gguf_join gguf_join_of(const struct quench_model *model, int module);
/* Whether it is the left or right half of a tensor, as Qwen4's two halves of eh_proj are. */
bool gguf_is_column_half(const struct quench_module *module);

/* From the source's order to the file's: of the rows of a layer's module or tensor in that role. */
struct permutation gguf_row_order(const struct quench_model *model, int layer, int role);
struct permutation gguf_column_order(const struct quench_model *model, int module);

#endif
