/* llama.cpp's named mixes: which type each tensor of a Q4_K_M file and its kin takes. */
#ifndef QUENCH_FORMATS_GGUF_MIXES_H
#define QUENCH_FORMATS_GGUF_MIXES_H

#include "engine/formats/gguf/names.h"
#include "engine/formats/gguf/types.h"
#include "engine/formats/scheme.h"

enum { GGUF_QUANTIZATION_VERSION = 2 };

struct mix {
    const char *name;
    enum gguf_type type; /* of most tensors */
    int file_type;       /* general.file_type */
};

/* In any letter case. Q3_K, Q4_K and Q5_K stand for their medium mixes. NULL if there is none. */
const struct mix *mix_find(const char *name);
const struct mix *mix_of_file_type(int64_t file_type);

/* Before any fallback. `informed` says that the rounding knows the activations. */
enum gguf_type mix_type(const struct mix *mix, const struct qconfig *qconfig, int module,
                        bool informed);
/* The model's own, or F16. */
enum gguf_type gguf_sixteen_bits(const struct quench_model *model);

static inline bool gguf_stays_float(const struct quench_module *module)
{
    return module->role == QUENCH_ROLE_KV_B || module->role == QUENCH_ROLE_LAYER_PROJECTION ||
           gguf_is_column_half(module);
}

/* The type itself if its blocks divide the module's rows, and else the one that stands in. */
enum gguf_type gguf_fallback(enum gguf_type type, const struct quench_model *model, int module);

struct scheme gguf_scheme(enum gguf_type type);
/* The type in which a module is stored. A kept module has a NULL scheme. */
enum gguf_type gguf_module_type(const struct quench_model *model, int module,
                                const struct scheme *scheme);

#endif
