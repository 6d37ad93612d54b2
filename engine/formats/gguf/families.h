/* llama.cpp's architectures: what each does differently, and what it takes for granted. */
#ifndef QUENCH_FORMATS_GGUF_FAMILIES_H
#define QUENCH_FORMATS_GGUF_FAMILIES_H

#include "engine/model/model.h"

/* Whether the experts' weights are made to sum to one. */
enum renormalising { RENORMALISE_BY_KEY, RENORMALISE_ALWAYS, RENORMALISE_NEVER };
/* How it learns which layers have a sliding window. In DeepSeek V4 all have, and pool the rest. */
enum window_keys { WINDOWS_IGNORED, WINDOWS_PERIODIC, WINDOWS_LISTED, WINDOWS_COMPRESSED };

/* What the layers without attention have in its place. */
enum mixer { MIXER_NONE, MIXER_DELTA_NET, MIXER_KDA, MIXER_MAMBA, MIXER_CONVOLUTION };

struct gguf_family {
    const char *type;         /* as struct family's */
    const char *architecture; /* general.architecture */
    const char *wrapper;      /* optional: the row is only for a model of this model_type */
    enum renormalising renormalising;
    enum window_keys windows;
    enum activation activation;
    bool dense_only; /* the row is only for a model without experts */

    /* How its tensors differ from the source's: */
    bool interleaves;  /* q and k rows are reordered, so that RoPE turns neighbours */
    bool tiles_values; /* linear attention's value heads go from [key head, r] to [r, key head] */
    const char *mlp_norm;  /* optional: what the norm before the MLP is called */
    const char *joins;     /* optional: the joined tensors that the converter writes for it */
    bool predicts;         /* it keeps prediction (MTP) layers */
    bool trims_vocabulary; /* the converter leaves out the rows that pad the embedding */

    /* Optional globs: the stems that the converter writes in F32, that llama-quantize passes over,
     * and that it gives Q8_0. */
    const char *f32, *unquantized, *eight_bits;

    /* What it reads: */
    unsigned scalings; /* a bit for each rope_scaling that it takes as a tensor of factors */
    bool biases;       /* also beyond q, k and v */
    bool multipliers;  /* Granite's four */
    bool logit_scale, deepstack;
    bool leading_dense;    /* layers, which it takes too if it renormalises by key */
    bool shared_width;     /* of its one shared expert, where that is not told by their count */
    bool single_blocks;    /* a layer has a mixer or an MLP */
    bool yarn_weights;     /* mscale_all_dim, beta_fast and beta_slow */
    bool shared_layers;    /* Gemma 4's shared keys, inputs by layer, and heads by type of layer */
    int mrope[4];          /* its sections, where config.json has none */
    const char *tokenizer; /* optional: tokenizer.ggml.model, if the tokenizer is SentencePiece's */

    /* What it takes for granted: */
    bool fixed_scale;    /* of attention, by the model's size */
    bool square_heads;   /* the heads together are as wide as the hidden state */
    bool needs_head;     /* it cannot tie the head to the embedding */
    bool no_shared_keys; /* every head has keys of its own */
    bool windowed_rope;  /* only the layers with a window have RoPE */
    int rope_interval;   /* optional: every so many layers, the last has no RoPE */
    bool plain_rope;     /* without YaRN or linear scaling */
    bool sigmoid_gate;   /* behind the delta rule */
    bool rounds_ramp;    /* of YaRN, even where the publisher's config says not to */
    float post_epsilon;  /* optional: of the norms behind the blocks */
};

/* NULL if the model has no forward pass, or llama.cpp no architecture for it. */
const struct gguf_family *gguf_family_of(const struct quench_model *model);
/* By struct family's type and general.architecture. NULL if they do not go together. */
const struct gguf_family *gguf_family_named(const char *type, const char *architecture);
/* Whether a file of that general.architecture can hold the model. */
bool gguf_family_matches(const struct quench_model *model, const char *architecture);

/* The layer whose attention the plain keys describe: the last full one, or else the last with any.
 */
int gguf_full_layer(const struct decoder *decoder);
enum mixer gguf_mixer(const struct decoder *decoder);
/* The channels of a head that RoPE turns; in latent attention, those that all heads' keys share. */
int64_t gguf_rotary_size(const struct quench_model *model);
/* The channels of each of an indexer's heads. There must be one. */
int64_t gguf_index_size(const struct decoder *decoder);

#endif
