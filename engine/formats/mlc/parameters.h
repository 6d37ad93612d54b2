/* A model's weights as MLC's own implementation of its family names, joins and stores them. */
#ifndef QUENCH_FORMATS_MLC_PARAMETERS_H
#define QUENCH_FORMATS_MLC_PARAMETERS_H

#include "engine/formats/hf/inventory.h"

struct mlc_family {
    const char *type;
    const char *qkv; /* its name for q, k and v joined */
    const char *conv_template;
    bool can_tie;       /* without this a tied head is stored by itself */
    bool slides;        /* it has a sliding window */
    bool scales_rope;   /* in Llama 3's way */
    bool qwen_settings; /* its config has Qwen's keys, and its attention may have biases */
    int64_t longest_prefill;
};

/* NULL if MLC lacks the family, or quench has no description of this model's decoder. */
const struct mlc_family *mlc_family_of(const struct quench_model *model);
/* Whether the output has no head of its own. */
bool mlc_ties_head(const struct quench_model *model);

enum mlc_kind {
    MLC_QUANTIZED, /* of modules */
    MLC_ROUTER,    /* one module, in floats */
    MLC_NORM,      /* these two are vectors, of tensors */
    MLC_BIAS,
};

enum { MLC_MOST_JOINED = 3, MLC_NAME_LENGTH = 96 };

/* Parts joined along their rows, or for a vector end to end; with experts, [E, rows, columns]. */
struct mlc_parameter {
    enum mlc_kind kind;
    char name[MLC_NAME_LENGTH]; /* without its suffix */
    int joined[MLC_MOST_JOINED], joined_count;
    int expert_stride; /* 0 without experts; with them, `joined` is the first one's */
    int part_count;
    int64_t rows, columns; /* of all parts together; a vector has one column */
};

static inline bool mlc_is_vector(const struct mlc_parameter *parameter)
{
    return parameter->kind == MLC_NORM || parameter->kind == MLC_BIAS;
}

/* Start with *at 0. A model without a family has none. */
bool mlc_next_parameter(const struct quench_model *model, int *at, struct mlc_parameter *parameter);
/* The module or tensor that is part number `index`. */
int mlc_part(const struct mlc_parameter *parameter, int index);
int64_t mlc_part_rows(const struct quench_model *model, const struct mlc_parameter *parameter,
                      int index);

enum { MLC_CODES, MLC_SCALES, MLC_MOST_TENSORS };

/* The tensors that hold it in the mode of `grid`, and their number: one unless it is quantized. */
int mlc_tensors(const struct mlc_parameter *parameter, const struct grid *grid,
                struct stored_tensor tensors[MLC_MOST_TENSORS]);
/* As TVM spells it: "float16". */
const char *mlc_type_name(enum tensor_type type);

/* The config's rope_scaling or rope_parameters. */
json_t *mlc_rope_settings(const struct quench_model *model);
/* The type of the model's RoPE scaling, or NULL if it has none. */
const char *mlc_rope_type(const struct quench_model *model);

#endif
