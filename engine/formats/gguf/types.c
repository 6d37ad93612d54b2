#include "engine/formats/gguf/types.h"

#include <stddef.h>
#include <strings.h>

#include "engine/base/numbers.h"
#include "engine/formats/container.h"

static const struct gguf_traits TRAITS[GGUF_TYPE_LIMIT] = {
    [GGUF_F32] = {"F32", 1, 4, true},
    [GGUF_F16] = {"F16", 1, 2, true},
    [GGUF_BF16] = {"BF16", 1, 2, true},
    [GGUF_Q4_0] = {"Q4_0", 32, 18, true},
    [GGUF_Q4_1] = {"Q4_1", 32, 20, true},
    [GGUF_Q5_0] = {"Q5_0", 32, 22, true},
    [GGUF_Q5_1] = {"Q5_1", 32, 24, true},
    [GGUF_Q8_0] = {"Q8_0", 32, 34, true},
    [GGUF_Q2_K] = {"Q2_K", 256, 84, true},
    [GGUF_Q3_K] = {"Q3_K", 256, 110, true},
    [GGUF_Q4_K] = {"Q4_K", 256, 144, true},
    [GGUF_Q5_K] = {"Q5_K", 256, 176, true},
    [GGUF_Q6_K] = {"Q6_K", 256, 210, true},
    [GGUF_IQ4_NL] = {"IQ4_NL", 32, 18, true},
    [GGUF_IQ4_XS] = {"IQ4_XS", 256, 136, true},
    [GGUF_IQ2_XXS] = {"IQ2_XXS", 256, 66, true},
    [GGUF_IQ2_XS] = {"IQ2_XS", 256, 74, true},
    [GGUF_IQ3_XXS] = {"IQ3_XXS", 256, 98, true},
    [GGUF_IQ1_S] = {"IQ1_S", 256, 50, true},
    [GGUF_IQ3_S] = {"IQ3_S", 256, 110, true},
    [GGUF_IQ2_S] = {"IQ2_S", 256, 82, true},
    [GGUF_IQ1_M] = {"IQ1_M", 256, 56, true},
    [GGUF_TQ1_0] = {"TQ1_0", 256, 54, true},
    [GGUF_TQ2_0] = {"TQ2_0", 256, 66, true},
    [GGUF_MXFP4] = {"MXFP4", 32, 17, true},
    [GGUF_NVFP4] = {"NVFP4", 64, 36, true},
    [GGUF_Q1_0] = {"Q1_0", 128, 18, true},
    [GGUF_Q2_0] = {"Q2_0", 64, 18, true},
    [GGUF_Q6_0] = {"Q6_0", 32, 26, true},
    [GGUF_IQ2_K] = {"IQ2_K", 256, 76, true},
    [GGUF_IQ3_K] = {"IQ3_K", 256, 110, true},
    [GGUF_IQ4_K] = {"IQ4_K", 256, 144, true},
    [GGUF_IQ5_K] = {"IQ5_K", 256, 176, true},
    [GGUF_IQ6_K] = {"IQ6_K", 256, 212, true},
    [GGUF_IQ4_KS] = {"IQ4_KS", 256, 136, true, 4},
    [GGUF_IQ2_KS] = {"IQ2_KS", 256, 70, true, 2},
    [GGUF_IQ4_KSS] = {"IQ4_KSS", 256, 128, true, 4},
    [GGUF_IQ5_KS] = {"IQ5_KS", 256, 168, true, 4},
    [GGUF_IQ3_KS] = {"IQ3_KS", 256, 102, true, 2},
    [GGUF_IQ2_KL] = {"IQ2_KL", 256, 86, true, 2},
    [153] = {"IQ2_KT", 256, 68, false, 4},
    [154] = {"IQ3_KT", 256, 100, false, 4},
    [155] = {"IQ4_KT", 256, 128, false, 4},
    [158] = {"IQ1_KT", 256, 56, false, 4},
    [24] = {"I8", 1, 1, false},
    [25] = {"I16", 1, 2, false},
    [26] = {"I32", 1, 4, false},
    [27] = {"I64", 1, 8, false},
    [28] = {"F64", 1, 8, false},
};

static const enum gguf_type ELEMENT_TYPES[] = {
    [ELEMENT_F32] = GGUF_F32, [ELEMENT_BF16] = GGUF_BF16, [ELEMENT_F16] = GGUF_F16};

const struct gguf_traits *gguf_traits(int64_t type)
{
    return type >= 0 && type < GGUF_TYPE_LIMIT && TRAITS[type].name ? &TRAITS[type] : NULL;
}

bool gguf_type_find(const char *name, enum gguf_type *type)
{
    for (int i = 0; i < GGUF_TYPE_LIMIT; i++) {
        if (TRAITS[i].supported && strcasecmp(TRAITS[i].name, name) == 0) {
            *type = (enum gguf_type)i;
            return true;
        }
    }
    return false;
}

int64_t gguf_row_bytes(enum gguf_type type, int64_t columns)
{
    return gguf_run_bytes(type, columns, 0, columns);
}

int64_t gguf_run_bytes(enum gguf_type type, int64_t columns, int64_t first, int64_t count)
{
    const struct gguf_traits *traits = &TRAITS[type];
    int64_t starts = traits->row_scale && count
                         ? divide_up(first + count, columns) - divide_up(first, columns)
                         : 0;
    return count / traits->block * traits->bytes + starts * traits->row_scale;
}

bool gguf_type_element(enum gguf_type type, enum element *element)
{
    for (int i = 0; i < COUNT_OF(ELEMENT_TYPES); i++) {
        if (ELEMENT_TYPES[i] == type) {
            *element = (enum element)i;
            return true;
        }
    }
    return false;
}

enum gguf_type gguf_element_type(enum element element)
{
    return ELEMENT_TYPES[element];
}

const char *tensor_type_at(int index)
{
    for (int type = 0; type < GGUF_TYPE_LIMIT; type++)
        if (gguf_traits(type) && gguf_traits(type)->supported && index-- == 0)
            return gguf_traits(type)->name;
    return NULL;
}
