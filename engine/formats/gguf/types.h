/* GGUF's tensor types. */
#ifndef QUENCH_FORMATS_GGUF_TYPES_H
#define QUENCH_FORMATS_GGUF_TYPES_H

#include "kernels/grid.h"

/* Those that quench reads and writes, under the numbers that files hold. */
enum gguf_type {
    GGUF_F32 = 0,
    GGUF_F16 = 1,
    GGUF_Q4_0 = 2,
    GGUF_Q4_1 = 3,
    GGUF_Q5_0 = 6,
    GGUF_Q5_1 = 7,
    GGUF_Q8_0 = 8,
    GGUF_Q2_K = 10,
    GGUF_Q3_K = 11,
    GGUF_Q4_K = 12,
    GGUF_Q5_K = 13,
    GGUF_Q6_K = 14,
    GGUF_IQ2_XXS = 16,
    GGUF_IQ2_XS = 17,
    GGUF_IQ3_XXS = 18,
    GGUF_IQ1_S = 19,
    GGUF_IQ4_NL = 20,
    GGUF_IQ3_S = 21,
    GGUF_IQ2_S = 22,
    GGUF_IQ4_XS = 23,
    GGUF_IQ1_M = 29,
    GGUF_BF16 = 30,
    GGUF_TQ1_0 = 34,
    GGUF_TQ2_0 = 35,
    GGUF_MXFP4 = 39,
    GGUF_NVFP4 = 40,
    GGUF_Q1_0 = 41,
    GGUF_Q2_0 = 42,
    GGUF_TYPE_LIMIT
};

struct gguf_traits {
    const char *name;
    int block, bytes; /* so many weights take so many bytes */
    bool supported;   /* otherwise quench knows only its name and size */
};

/* NULL for an unknown number. */
const struct gguf_traits *gguf_traits(int64_t type);
/* Among the supported types, in any letter case. */
bool gguf_type_find(const char *name, enum gguf_type *type);
/* Of `count` weights, a whole number of blocks. */
int64_t gguf_type_bytes(enum gguf_type type, int64_t count);

/* False unless the type is F32, F16 or BF16. */
bool gguf_type_element(enum gguf_type type, enum element *element);
enum gguf_type gguf_element_type(enum element element);

#endif
