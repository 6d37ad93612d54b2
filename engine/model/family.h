/* The decoder families that quench can run, as a table of traits. */
#ifndef QUENCH_MODEL_FAMILY_H
#define QUENCH_MODEL_FAMILY_H

#include "engine/model/decoder.h"

/* Which layers have a sliding window, where config.json has no `layer_types`. */
enum window_rule {
    WINDOW_ALL,
    WINDOW_EVEN,
    WINDOW_LATE,          /* from max_window_layers on */
    WINDOW_EARLY_EVEN,    /* even layers below max_window_layers */
    WINDOW_PATTERN,       /* all but the last of every sliding_window_pattern */
    WINDOW_THREE_IN_FOUR, /* counted from the last layer, which is full */
};

/* The last is by head too, but has no weights. */
enum qk_norm { QK_NORM_NONE, QK_NORM_HEAD, QK_NORM_WHOLE, QK_NORM_PLAIN };
/* Its sigmoid multiplies attention's result: the second half of each head of q_proj, or gate_proj.
 */
enum output_gate { GATE_NONE, GATE_IN_QUERY, GATE_PROJECTION, GATE_SOFTPLUS /* Laguna's */ };
enum streams { STREAMS_ONE, STREAMS_MHC, STREAMS_GATED };

/* Around one block. The second is optional. */
struct norm_names {
    const char *input, *output;
};

struct mlp_names {
    const char *gate, *up, *down; /* without a gate, the activation is applied to `up` */
};

extern const struct mlp_names PROJECTION_NAMES;

struct sublayer_builder;
/* Appends a block's operations on the value x, and returns its output: see blocks/builder.h. */
typedef int block_builder(struct sublayer_builder *b, int x);
/* The same for an indexer, which may read the queries' latent too. Returns its mask, or 0. */
typedef int indexer_builder(struct sublayer_builder *b, int x, int latent);
struct architecture;
struct settings;
/* Appends a layer's sublayers to the decoder. */
typedef void layer_builder(struct architecture *architecture, int layer);

/* As the family's own checkpoints spell them. Other spellings are recognised too. */
struct expert_names {
    const char *router, *experts;
    const struct mlp_names *mlp;                /* of a routed expert; NULL for the usual ones */
    const char *stacked_gate_up, *stacked_down; /* set if experts are published in 3-D */
    bool stacked_bare;                          /* those two names have no ".weight" */
    bool interleaved; /* gpt-oss's: gate_up_proj has their rows in turn, and is stored transposed */
    bool biases;      /* the router's too */
    const char *shared, *shared_gate;
    const struct mlp_names *shared_mlp;
    const char *router_bias; /* NULL for the router's e_score_correction_bias */
    /* With moe_latent_size: before the routed experts, and behind them. The norm is optional. */
    const char *latent_down, *latent_norm, *latent_up;
};

/* NULL where it is as in Llama. */
struct family_names {
    const char *root, *embedding, *final_norm, *head;
    const char *attention, *q_norm, *k_norm, *attention_gate, *o_proj, *mlp;
    const struct mlp_names *dense;
};

struct family {
    const char *type, *other_type; /* its model_type; optionally one more, such as its wrapper's */
    /*
     * JSON objects, with ' for ". `keys` adds to COMMON_KEYS: together they are all the keys that
     * the family reads, with transformers' defaults. The forward pass knows only one value, given
     * in `only`, for each key or "object.key" there.
     */
    const char *keys, *only;
    const char
        *aliases; /* likewise: other keys, as "key" or "object.key", to those that they set */
    void (*prepare)(
        struct settings *settings); /* optional: derives keys from those of old configs */
    const char *chat_format; /* optional: the built-in one, where its releases have no template */
    struct family_names names;
    const char *wrapped_keys; /* more defaults inside a wrapper, whose config may leave sizes out */
    const char *wrapped_root; /* as published there; NULL for "language_model.model." */
    const struct norm_names *norms;  /* of attention, then of the MLP */
    layer_builder *layer;            /* NULL for usual_layer */
    block_builder *attention;        /* NULL for attention_block */
    block_builder *linear_attention; /* for the layers of that type, if it has any */
    indexer_builder *indexer;
    enum streams streams;
    bool mean_of_streams;               /* is what the head reads */
    bool lagged_streams;                /* a block reads them as the block before it would have */
    const struct expert_names *experts; /* NULL in a dense family */
    enum window_rule windows;
    bool last_layer_full; /* whatever layer_types says */
    enum qk_norm qk_norm;
    enum output_gate output_gate;
    bool normed_values, unscaled_scores;
    const char *sinks;           /* the name of attention's, if it has them */
    bool windowed_sinks;         /* MiMo: only windowed layers have them, and twice the key heads */
    bool growing_queries;        /* by llama_4_scaling_beta */
    bool qkv_bias, never_o_bias; /* whatever attention_bias says */
    bool fused_qkv, fused_qkvz, fused_gate_up;

    bool adjacent_rope, local_rope; /* the latter: windowed layers have a RoPE of their own */
    bool no_rope, adjacent_index_rope;
    bool yarn_is_longrope;
    bool gain_offset, scaled_embedding; /* gains are 1 + w; embeddings are times sqrt(H) */
    bool plain_final_norm, normed_embedding;
    bool uncapped_in_wrapper; /* which has a head of its own */
    enum routing_kind routing;
    bool always_renormalise;
    bool swiglu_oai;          /* whatever hidden_act says */
    bool listed_only;         /* its safetensors outputs are held to share/architectures.jsonl */
    bool prediction_apart;    /* MTP layers are named "mtp.layers.0" and so on */
    bool prediction_has_head; /* an MTP layer has its own embedding and head */
};

static inline const char *name_or(const char *name, const char *usual)
{
    return name ? name : usual;
}

extern const char COMMON_KEYS[];

/* NULL if there is no such family. */
const struct family *family_find(const char *model_type);

#endif
