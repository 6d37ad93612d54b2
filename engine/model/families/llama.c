/* Llama, and the families that differ from it least. */
#include <string.h>

#include "engine/model/families/tables.h"

#define GRANITE_KEYS                                                                               \
    "'max_position_embeddings': 2048, 'attention_bias': false, 'embedding_multiplier': 1,"         \
    " 'residual_multiplier': 1, 'attention_multiplier': 1, 'logits_scaling': 1,"
#define MISTRAL_YARN                                                                               \
    "'vocab_size': 131072, 'rope_parameters': {'type': 'yarn', 'mscale': 1, 'mscale_all_dim': 1,"  \
    " 'llama_4_scaling_beta': 0.1,"

static const struct expert_names MIXTRAL_EXPERTS = {
    .router = "block_sparse_moe.gate",
    .experts = "block_sparse_moe.experts",
    .mlp = &NUMBERED_NAMES,
};
static const struct expert_names GRANITE_EXPERTS = {
    .router = "block_sparse_moe.router.layer",
    .experts = "block_sparse_moe.experts",
    .stacked_gate_up = "block_sparse_moe.input_linear",
    .stacked_down = "block_sparse_moe.output_linear",
};

/* Unless layer_types says otherwise, the window is in the layers without RoPE. */
static void prepare_smollm3(struct settings *settings)
{
    if (settings_flag(settings, "use_sliding_window", false)) {
        settings_list_layers(settings, "layer_types", attention_skips_rope, "sliding_attention",
                             "full_attention");
        return;
    }
    /* transformers' masks would keep such a layer's window, and its flash attention would not. */
    const json_t *types = config_first(settings->values, "layer_types"), *type;
    size_t i;
    json_array_foreach(types, i, type)
    {
        if (strcmp(name_or(json_string_value(type), ""), "sliding_attention") == 0)
            settings_lack(settings, "sliding_attention layers without use_sliding_window");
    }
}

const struct family LLAMA_FAMILIES[] = {
    {
        .type = "llama",
        .keys = "{'max_position_embeddings': 2048, 'attention_bias': false, 'mlp_bias': false}",
        .wrapped_keys =
            "{'hidden_size': 4096, 'intermediate_size': 11008, 'num_hidden_layers': 32}",
        .norms = PLAIN_NORMS,
    },
    {
        .type = "mistral",
        .keys = "{'num_key_value_heads': 8, 'max_position_embeddings': 131072,"
                " 'sliding_window': 4096, 'layer_types': null}",
        .wrapped_keys =
            "{'hidden_size': 4096, 'intermediate_size': 14336, 'num_hidden_layers': 32}",
        .norms = PLAIN_NORMS,
    },
    {
        .type = "mixtral",
        .keys = "{'num_key_value_heads': 8, 'max_position_embeddings': 131072,"
                " 'rms_norm_eps': 1e-5, 'rope_theta': 1e6, 'sliding_window': null,"
                " 'num_experts': 8, 'num_experts_per_tok': 2}",
        .norms = PLAIN_NORMS,
        .experts = &MIXTRAL_EXPERTS,
        .always_renormalise = true,
    },
    {
        .type = "ministral3",
        .listed_only = true,
        .keys = "{" MISTRAL_YARN "'rope_theta': 1e6, 'factor': 16,"
                " 'original_max_position_embeddings': 16384}, 'num_key_value_heads': 8,"
                " 'head_dim': 128, 'max_position_embeddings': 262144, 'rms_norm_eps': 1e-5,"
                " 'sliding_window': null}",
        .norms = PLAIN_NORMS,
        .growing_queries = true,
    },
    {
        .type = "mistral4",
        .listed_only = true,
        .keys = "{" GROUPED_EXPERT_KEYS MISTRAL_YARN "'rope_theta': 1e4, 'factor': 128,"
                " 'original_max_position_embeddings': 8192}, 'num_key_value_heads': 32,"
                " 'max_position_embeddings': 1048576, 'q_lora_rank': 1024, 'kv_lora_rank': 256,"
                " 'qk_nope_head_dim': 64, 'qk_rope_head_dim': 64, 'v_head_dim': 128,"
                " 'rope_interleave': true, 'num_experts': 128, 'num_experts_per_tok': 4,"
                " 'moe_intermediate_size': 2048, 'first_k_dense_replace': 0, 'n_group': 1,"
                " 'topk_group': 1, 'routed_scaling_factor': 1}",
        .norms = PLAIN_NORMS,
        .attention = latent_attention_block,
        .experts = &STACKED_EXPERTS,
        .growing_queries = true,
    },
    {
        .type = "olmoe",
        .keys = "{'vocab_size': 50304, 'num_attention_heads': 16, 'rms_norm_eps': 1e-5,"
                " 'max_position_embeddings': 4096, 'attention_bias': false, 'clip_qkv': null,"
                " 'num_experts': 64, 'num_experts_per_tok': 8, 'norm_topk_prob': false}",
        .norms = PLAIN_NORMS,
        .experts = &PLAIN_EXPERTS,
        .qk_norm = QK_NORM_WHOLE,
    },
    {
        .type = "granite",
        .keys = "{" GRANITE_KEYS "'mlp_bias': false}",
        .norms = PLAIN_NORMS,
    },
    {
        .type = "granitemoe",
        .keys = "{" GRANITE_KEYS "'num_experts': 8, 'num_experts_per_tok': 2}",
        .norms = PLAIN_NORMS,
        .experts = &GRANITE_EXPERTS,
        .always_renormalise = true,
    },
    {
        .type = "phi3",
        .keys = "{'vocab_size': 32064, 'max_position_embeddings': 4096, 'rms_norm_eps': 1e-5,"
                " 'original_max_position_embeddings': 4096, 'partial_rotary_factor': 1,"
                " 'sliding_window': null}",
        .norms = PLAIN_NORMS,
        .fused_qkv = true,
        .fused_gate_up = true,
        .yarn_is_longrope = true,
    },
    {
        .type = "smollm3",
        .listed_only = true,
        .keys = "{'vocab_size': 128256, 'num_attention_heads': 16, 'num_key_value_heads': 4,"
                " 'tie_word_embeddings': true, 'rope_theta': 2e6, 'attention_bias': false,"
                " 'mlp_bias': false, 'no_rope_layers': null, 'no_rope_layer_interval': 4,"
                " 'use_sliding_window': false, 'sliding_window': null, 'layer_types': null}",
        .prepare = prepare_smollm3,
        .norms = PLAIN_NORMS,
    },
    {0},
};
