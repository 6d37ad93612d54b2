/* What mlx-lm's class for each family reads, and under which names. As of mlx-lm 0.32. */
#ifndef QUENCH_FORMATS_MLX_FAMILIES_H
#define QUENCH_FORMATS_MLX_FAMILIES_H

#include "engine/model/model.h"

enum mlx_trait {
    MLX_TIES = 1 << 0, /* without this a tied head is stored by itself */
    MLX_ONLY_TIED = 1 << 1,
    MLX_NESTED = 1 << 2,      /* it has the decoder only as a wrapper's language_model */
    MLX_WINDOWS = 1 << 3,     /* it heeds sliding windows, if some layer has none */
    MLX_NEEDS_BOTH = 1 << 4,  /* full attention in some layers, and windows or a state in others */
    MLX_PLAIN_HEADS = 1 << 5, /* head_dim is always hidden_size over the heads */
    MLX_SHIFTED_NORMS = 1 << 6,   /* a gain of 1 + w is stored as that sum */
    MLX_ROPE_PARAMETERS = 1 << 7, /* it reads those, and not rope_theta and rope_scaling */
    MLX_SOFT_CAP = 1 << 8,
    MLX_GELU = 1 << 9,
};

enum { MLX_MOST_RENAMES = 3 };

struct mlx_family {
    const char *family; /* quench's type */
    const char *type;   /* mlx-lm's model_type, if that is another */
    unsigned traits;
    unsigned scalings; /* a bit for each enum rope_scaling that it applies */
    /*
     * Words, which spaces separate. Those of `keys` go into config.json: "key" is worked out from
     * the decoder or the family's settings, "key=other" is the setting `other`, and "key:JSON" is a
     * constant. Those of `only` are "key:JSON": the one value of a setting that the class computes.
     */
    const char *keys, *only;
    const char *stack; /* in place of the last word of the experts' name; NULL for "switch_mlp" */
    const char *renames[MLX_MOST_RENAMES][2]; /* endings of names without ".weight" */
    int most_layers;                          /* optional: it drops those after */
};

/* NULL if mlx-lm lacks the family, or quench has no description of this model's decoder. */
const struct mlx_family *mlx_family_of(const struct quench_model *model);
/* Whether the output has no head of its own. */
bool mlx_ties_head(const struct quench_model *model);

#endif
