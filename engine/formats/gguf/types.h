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
    /* ik_llama.cpp's own, which llama.cpp cannot load. */
    GGUF_Q6_0 = 133,
    GGUF_IQ2_K = 137,
    GGUF_IQ3_K = 138,
    GGUF_IQ4_K = 139,
    GGUF_IQ5_K = 140,
    GGUF_IQ6_K = 141,
    GGUF_IQ4_KS = 144,
    GGUF_IQ2_KS = 145,
    GGUF_IQ4_KSS = 146,
    GGUF_IQ5_KS = 152,
    GGUF_IQ3_KS = 156,
    GGUF_IQ2_KL = 157,
    GGUF_TYPE_LIMIT = 159
};

struct gguf_traits {
    const char *name;
    int block, bytes; /* so many weights take so many bytes */
    bool supported;   /* otherwise quench knows only its name and size */
    int row_scale;    /* bytes that lie before each row's blocks */
};

static inline bool gguf_is_ik(enum gguf_type type)
{
    return type >= GGUF_Q6_0;
}

/* NULL for an unknown number. */
const struct gguf_traits *gguf_traits(int64_t type);
/* Among the supported types, in any letter case. */
bool gguf_type_find(const char *name, enum gguf_type *type);
/* Here and below, rows and counts of weights are whole blocks. */
int64_t gguf_row_bytes(enum gguf_type type, int64_t columns);
/* Of `count` weights from weight `first` of a tensor, with the scales of the rows that they start.
 */
int64_t gguf_run_bytes(enum gguf_type type, int64_t columns, int64_t first, int64_t count);

/* False unless the type is F32, F16 or BF16. */
bool gguf_type_element(enum gguf_type type, enum element *element);
enum gguf_type gguf_element_type(enum element element);

#endif
