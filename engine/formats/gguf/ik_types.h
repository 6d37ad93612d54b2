/* ik_llama.cpp's names for types and mixes. */
#ifndef QUENCH_FORMATS_GGUF_IK_TYPES_H
#define QUENCH_FORMATS_GGUF_IK_TYPES_H

#include "engine/formats/gguf/types.h"

/* The plain type of which `name`, such as IQ4_K_R4, is a repacking with rows interleaved; or NULL.
 */
const char *ik_plain_type(const char *name);
/* For a type or mix of the fork's that quench does not write: the nearest in size; or NULL. */
const char *ik_nearest_type(const char *name);

/* What the fork's mixes go by. */
struct ik_place {
    const char *stem;
    int64_t columns, experts, queries_per_key;
    bool tied;     /* the model's head is its embedding */
    bool early;    /* in the first eighth of the layers */
    bool informed; /* the rounding knows the activations */
};

/* In the mix whose main type is `base`, one of the fork's own. */
enum gguf_type ik_mix_type(enum gguf_type base, const struct ik_place *place);

#endif
