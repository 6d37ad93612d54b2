/* Gemma, and Muse Glimmer, which has its norms. */
#include "engine/model/families/tables.h"

#define GEMMA4_KEYS                                                                                \
    "'vocab_size': 262144, 'hidden_size': 2304, 'intermediate_size': 9216,"                        \
    " 'num_hidden_layers': 30, 'num_attention_heads': 8, 'num_key_value_heads': 4,"                \
    " 'head_dim': 256, 'global_head_dim': 512, 'num_global_key_value_heads': null,"                \
    " 'per_layer_config': null, 'hidden_activation': 'gelu_pytorch_tanh',"                         \
    " 'tie_word_embeddings': true, 'attention_bias': false, 'layer_types': null,"                  \
    " 'final_logit_softcapping': null, 'use_bidirectional_attention': null,"                       \
    " 'attention_k_eq_v': false, 'num_kv_shared_layers': 0, 'use_double_wide_mlp': false,"         \
    " 'rope_parameters': {'sliding_attention': {'rope_theta': 1e4}, 'full_attention':"             \
    " {'rope_type': 'proportional', 'partial_rotary_factor': 0.25, 'rope_theta': 1e6}},"
#define GEMMA4_TRAITS                                                                              \
    .wrapped_root = "model.language_model.", .norms = GEMMA_NORMS, .layer = gemma4_layer,          \
    .windows = WINDOW_PATTERN, .last_layer_full = true, .qk_norm = QK_NORM_HEAD,                   \
    .normed_values = true, .unscaled_scores = true, .local_rope = true, .scaled_embedding = true

static const struct expert_names GEMMA_EXPERTS = {
    .router = "router.proj", .experts = "experts", STACKED("experts")};

const struct family GEMMA_FAMILIES[] = {
    {
        .type = "gemma3_text",
        .other_type = "gemma3",
        .keys = "{'vocab_size': 262208, 'hidden_size': 2304, 'intermediate_size': 9216,"
                " 'num_hidden_layers': 26, 'num_attention_heads': 8, 'num_key_value_heads': 4,"
                " 'head_dim': 256, 'hidden_activation': 'gelu_pytorch_tanh',"
                " 'max_position_embeddings': 131072, 'tie_word_embeddings': true,"
                " 'attention_bias': false, 'query_pre_attn_scalar': 256, 'rope_theta': 1e6,"
                " 'rope_local_base_freq': 1e4, 'sliding_window': 4096, 'layer_types': null,"
                " 'sliding_window_pattern': 6, 'final_logit_softcapping': null}",
        .only = "{'use_bidirectional_attention': false}",
        .norms = GEMMA_NORMS,
        .windows = WINDOW_PATTERN,
        .qk_norm = QK_NORM_HEAD,
        .local_rope = true,
        .gain_offset = true,
        .scaled_embedding = true,
        .uncapped_in_wrapper = true,
    },
    {
        .type = "gemma4_text",
        .listed_only = true,
        .keys = "{" GEMMA4_KEYS "'max_position_embeddings': 131072, 'sliding_window': 512,"
                " 'hidden_size_per_layer_input': 256, 'vocab_size_per_layer_input': 262144,"
                " 'enable_moe_block': false, 'num_experts': null, 'top_k_experts': null,"
                " 'moe_intermediate_size': null}",
        GEMMA4_TRAITS,
        .experts = &GEMMA_EXPERTS,
        .always_renormalise = true,
    },
    {
        .type = "gemma4_unified_text",
        .listed_only = true,
        .keys = "{" GEMMA4_KEYS "'max_position_embeddings': 262144, 'sliding_window': 1024}",
        GEMMA4_TRAITS,
    },
    {
        .type = "muse_glimmer_text",
        .listed_only = true,
        .keys = "{'vocab_size': 202048, 'num_key_value_heads': 2, 'head_dim': 128,"
                " 'hidden_activation': 'silu', 'max_position_embeddings': 131072,"
                " 'rms_norm_eps': 1e-5, 'post_norm_eps': 1e-8, 'attention_bias': false,"
                " 'sliding_window': 2048, 'layer_types': null, 'layer_rope_theta': null,"
                " 'qk_scale_factor': 3.87, 'output_multiplier': 0.19611613513818404,"
                " 'final_logit_softcapping': 20}",
        .wrapped_root = "model.language_model.",
        .norms = GEMMA_NORMS,
        .windows = WINDOW_THREE_IN_FOUR,
        .qk_norm = QK_NORM_PLAIN,
        .output_gate = GATE_PROJECTION,
        .gain_offset = true,
        .plain_final_norm = true,
        .normed_embedding = true,
    },
    {0},
};
