/* What a tensor's name tells, whatever the architecture. */
#ifndef QUENCH_MODEL_NAMES_H
#define QUENCH_MODEL_NAMES_H

#include "engine/model/safetensors.h"

/* Modules of one block that servers join into one matrix. */
enum fusion {
    FUSION_NONE,
    FUSION_QKV,
    FUSION_LATENTS,
    FUSION_GATE_UP,
    FUSION_QKVZ,
    FUSION_BA,
    FUSION_KEY_VALUE,
    FUSION_COUNT
};

struct stack {
    char prefix[LONGEST_TENSOR_NAME + 1]; /* of the decoder's layers: "model.layers." */
    char root[LONGEST_TENSOR_NAME + 1];   /* "model." */
    int layer_count;                      /* one more than the highest number seen */
};

struct tensor_place {
    int layer;  /* -1 outside the layers */
    int expert; /* -1 unless the name numbers a routed expert */
    enum quench_block block;
    enum quench_role role; /* if the tensor is a matrix */
    enum fusion fusion;
    bool extra;
    bool built;     /* a block of the family names it */
    bool small;     /* as a tensor that is no module, whatever its shape */
    bool sensitive; /* publishers keep it in 16 bits */
    int leaf;       /* where the module's own word starts in the name */
};

/* Picks out the decoder's layers from those of vision towers and the like. */
void stack_find(const struct checkpoint *checkpoint, struct stack *stack);
/* Layers from `layer_count` on are for prediction (MTP). */
struct tensor_place name_place(const char *name, const struct stack *stack, int layer_count);

/* The length of what comes before the first number in the name: of "model.layers.". */
int name_stack_length(const char *name);

/* Writes "N." at `end` and returns the new end. */
char *name_add_number(char *end, int number);

#endif
