/* gpt-oss, MiniMax, MiMo and Laguna: mixtures of experts with attention of their own. */
#include "engine/model/families/tables.h"

#define MINIMAX_ONLY "'scoring_func': 'sigmoid', 'use_qk_norm': true, 'use_routing_bias': true"

static const struct expert_names GPT_OSS_EXPERTS = {.router = "mlp.router",
                                                    .experts = "mlp.experts",
                                                    STACKED("mlp.experts"),
                                                    .interleaved = true,
                                                    .biases = true};
static const struct expert_names MINIMAX_EXPERTS = {
    .router = "block_sparse_moe.gate",
    .router_bias = "block_sparse_moe.e_score_correction_bias",
    .experts = "block_sparse_moe.experts",
    .mlp = &NUMBERED_NAMES,
    .shared = "block_sparse_moe.shared_experts",
};
static const struct expert_names LAGUNA_EXPERTS = {
    MLP_EXPERTS, .router_bias = "mlp.experts.e_score_correction_bias",
    .shared = "mlp.shared_expert"};

static bool is_listed(struct settings *settings, const char *key, int layer, bool absent)
{
    const json_t *list = config_first(settings->values, key);
    return list ? json_number_value(json_array_get(list, (size_t)layer)) != 0 : absent;
}

static bool is_indexed(struct settings *settings, int layer)
{
    return is_listed(settings, "sparse_attention_freq", layer, false);
}

static bool is_sparse(struct settings *settings, int layer)
{
    return is_listed(settings, "moe_layer_freq", layer, true);
}

static void prepare_minimax(struct settings *settings)
{
    double rotated = (double)settings_count(settings, "rotary_dim", 0);
    if (rotated > 0 && !config_first(settings->values, "partial_rotary_factor"))
        settings_put(settings, "partial_rotary_factor",
                     json_real(rotated / (double)settings_size(settings, "head_dim", 0)));
    settings_list_layers(settings, "layer_types", is_indexed, "indexed_attention",
                         "full_attention");
    settings_list_layers(settings, "mlp_layer_types", is_sparse, "sparse", "dense");
}

static bool is_full(struct settings *settings, int layer)
{
    return !is_listed(settings, "hybrid_layer_pattern", layer, layer && (layer + 1) % 6);
}

static void prepare_mimo(struct settings *settings)
{
    settings_list_layers(settings, "layer_types", is_full, "full_attention", "sliding_attention");
    if (json_is_array(json_object_get(settings->values, "moe_layer_freq")))
        settings_list_layers(settings, "mlp_layer_types", is_sparse, "sparse", "dense");
    if (config_first(settings->values, "sliding_window_size"))
        settings_put(settings, "sliding_window",
                     json_integer(settings_count(settings, "sliding_window_size", 0) + 1));
}

const struct family OTHER_FAMILIES[] = {
    {
        .type = "gpt_oss",
        .listed_only = true,
        .keys = "{'vocab_size': 201088, 'num_attention_heads': 64, 'num_key_value_heads': 8,"
                " 'head_dim': 64, 'max_position_embeddings': 131072, 'rms_norm_eps': 1e-5,"
                " 'attention_bias': true, 'sliding_window': 128, 'layer_types': null,"
                " 'num_experts': 128, 'num_experts_per_tok': 4, 'swiglu_limit': 7,"
                " 'rope_theta': 1.5e5, 'rope_parameters': {'rope_type': 'yarn', 'factor': 32,"
                " 'truncate': false, 'original_max_position_embeddings': 4096}}",
        .only = "{'swiglu_alpha': 1.702}",
        .norms = PLAIN_NORMS,
        .experts = &GPT_OSS_EXPERTS,
        .windows = WINDOW_EVEN,
        .sinks = "sinks",
        .always_renormalise = true,
        .swiglu_oai = true,
    },
    {
        .type = "minimax_m2",
        .listed_only = true,
        .keys = "{'vocab_size': 200064, 'num_attention_heads': 48, 'num_key_value_heads': 8,"
                " 'head_dim': 128, 'max_position_embeddings': 196608, 'rope_theta': 5e6,"
                " 'rotary_dim': null, 'partial_rotary_factor': null, 'num_experts': 256,"
                " 'num_experts_per_tok': 8}",
        .only = "{" MINIMAX_ONLY ", 'qk_norm_type': 'per_layer'}",
        .prepare = prepare_minimax,
        .norms = PLAIN_NORMS,
        .experts = &MINIMAX_EXPERTS,
        .qk_norm = QK_NORM_WHOLE,
        .routing = ROUTING_SIGMOID,
        .always_renormalise = true,
    },
    {
        .type = "minimax_m3_vl_text",
        .other_type = "minimax_m3_vl",
        .listed_only = true,
        .keys = "{'vocab_size': 200064, 'num_attention_heads': 64, 'num_key_value_heads': 4,"
                " 'head_dim': 128, 'max_position_embeddings': 524288, 'rope_theta': 5e6,"
                " 'rotary_dim': 64, 'partial_rotary_factor': null, 'num_experts': 128,"
                " 'num_experts_per_tok': 4, 'dense_intermediate_size': 12288, 'swiglu_limit': 7,"
                " 'shared_expert_intermediate_size': 3072, 'routed_scaling_factor': 2,"
                " 'layer_types': null, 'mlp_layer_types': null, 'moe_layer_freq': null,"
                " 'index_n_heads': 4, 'index_head_dim': 128, 'index_block_size': 128,"
                " 'index_topk_blocks': 16, 'index_local_blocks': 1}",
        .aliases = "{'shared_intermediate_size': 'shared_expert_intermediate_size',"
                   " 'sparse_attention_config.sparse_num_index_heads': 'index_n_heads',"
                   " 'sparse_attention_config.sparse_index_dim': 'index_head_dim',"
                   " 'sparse_attention_config.sparse_block_size': 'index_block_size',"
                   " 'sparse_attention_config.sparse_topk_blocks': 'index_topk_blocks',"
                   " 'sparse_attention_config.sparse_local_block': 'index_local_blocks',"
                   " 'sparse_attention_config.sparse_attention_freq': 'sparse_attention_freq'}",
        .only = "{" MINIMAX_ONLY ", 'qk_norm_type': 'per_head', 'swiglu_alpha': 1.702,"
                " 'use_gemma_norm': true, 'attention_output_gate': false,"
                " 'sparse_attention_config.use_sparse_attention': true,"
                " 'sparse_attention_config.sparse_score_type': 'max',"
                " 'sparse_attention_config.sparse_init_block': 0}",
        .prepare = prepare_minimax,
        .norms = PLAIN_NORMS,
        .indexer = block_indexer,
        .experts = &MINIMAX_EXPERTS,
        .qk_norm = QK_NORM_HEAD,
        .gain_offset = true,
        .routing = ROUTING_SIGMOID,
        .always_renormalise = true,
        .swiglu_oai = true,
    },
    {
        .type = "mimo_v2_flash",
        .listed_only = true,
        .keys = "{'vocab_size': 152576, 'num_attention_heads': 64, 'num_key_value_heads': 4,"
                " 'head_dim': 192, 'v_head_dim': 128, 'max_position_embeddings': 131072,"
                " 'rms_norm_eps': 1e-5, 'attention_bias': false, 'attention_value_scale': 0.707,"
                " 'sliding_window': 129, 'sliding_window_size': null, 'layer_types': null,"
                " 'partial_rotary_factor': 0.334, 'rope_theta': 5e6, 'rope_local_base_freq': 1e4,"
                " 'mlp_layer_types': null, 'first_k_dense_replace': 1, 'num_experts': 256,"
                " 'num_experts_per_tok': 8, 'moe_intermediate_size': 2048, 'n_group': 1,"
                " 'topk_group': 1, 'norm_topk_prob': true, 'routed_scaling_factor': 1,"
                " 'hybrid_layer_pattern': null, 'moe_layer_freq': null, 'rope_parameters': null}",
        .aliases =
            "{'swa_rope_theta': 'rope_local_base_freq', 'layernorm_epsilon': 'rms_norm_eps'}",
        .only = "{'scoring_func': 'sigmoid', 'add_swa_attention_sink_bias': true,"
                " 'add_full_attention_sink_bias': false}",
        .prepare = prepare_mimo,
        .norms = PLAIN_NORMS,
        .experts = &PLAIN_EXPERTS,
        .sinks = "attention_sink_bias",
        .windowed_sinks = true,
        .never_o_bias = true,
        .local_rope = true,
        .routing = ROUTING_SIGMOID,
    },
    {
        .type = "laguna",
        .listed_only = true,
        .keys = "{'vocab_size': 100352, 'num_attention_heads': 48, 'num_key_value_heads': 8,"
                " 'head_dim': 128, 'num_attention_heads_per_layer': null, 'gating': true,"
                " 'max_position_embeddings': 131072, 'attention_bias': false,"
                " 'sliding_window': 512, 'layer_types': null, 'max_window_layers': 4096,"
                " 'partial_rotary_factor': 1, 'rope_parameters': {'sliding_attention':"
                " {'rope_theta': 1e4}, 'full_attention': {'rope_theta': 5e5,"
                " 'partial_rotary_factor': 0.5}}, 'mlp_layer_types': null,"
                " 'first_k_dense_replace': 1, 'num_experts': 256, 'num_experts_per_tok': 8,"
                " 'moe_intermediate_size': 512, 'shared_expert_intermediate_size': 512,"
                " 'routed_scaling_factor': 1}",
        .aliases = "{'moe_routed_scaling_factor': 'routed_scaling_factor'}",
        .only = "{'moe_apply_router_weight_on_input': false, 'moe_router_logit_softcapping': 0.0}",
        .norms = PLAIN_NORMS,
        .experts = &LAGUNA_EXPERTS,
        .windows = WINDOW_LATE,
        .qk_norm = QK_NORM_HEAD,
        .output_gate = GATE_SOFTPLUS,
        .local_rope = true,
        .routing = ROUTING_SIGMOID,
        .always_renormalise = true,
    },
    {0},
};
