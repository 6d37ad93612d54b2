/* DeepSeek's families, and GLM's and Kimi's, which follow them. */
#include <string.h>

#include "engine/model/families/tables.h"

#define GLM_KEYS                                                                                   \
    "'vocab_size': 151552, 'max_position_embeddings': 131072, 'partial_rotary_factor': 0.5,"
#define INDEXED_KEYS                                                                               \
    GROUPED_EXPERT_KEYS "'kv_lora_rank': 512, 'qk_rope_head_dim': 64, 'num_experts': 256,"         \
                        " 'moe_intermediate_size': 2048, 'routed_scaling_factor': 2.5, "           \
                        "'first_k_dense_replace': 3,"                                              \
                        " 'mlp_layer_types': null, 'layer_types': null, 'index_topk': 2048, "      \
                        "'index_head_dim': 128,"
#define GLM5_KEYS                                                                                  \
    INDEXED_KEYS "'vocab_size': 154880, 'num_attention_heads': 64, 'num_key_value_heads': 64,"     \
                 " 'rms_norm_eps': 1e-5, 'v_head_dim': 256, 'n_group': 1, 'topk_group': 1, "       \
                 "'index_n_heads': 32,"                                                            \
                 " 'indexer_types': null, 'index_topk_pattern': null, 'index_topk_freq': 1,"       \
                 " 'index_skip_topk_offset': 2,"
#define INDEXED_TRAITS                                                                             \
    .listed_only = true, .norms = PLAIN_NORMS, .attention = latent_attention_block,                \
    .indexer = latent_indexer, .experts = &SHARED_EXPERTS, .routing = ROUTING_SIGMOID
#define KDA_ALIASES                                                                                \
    "'linear_attn_config.head_dim': 'linear_head_dim',"                                            \
    " 'linear_attn_config.num_heads': 'linear_num_heads',"                                         \
    " 'linear_attn_config.short_conv_kernel_size': 'linear_conv_kernel_dim',"                      \
    " 'linear_attn_config.gate_lower_bound': 'linear_lower_bound'"
#define MHC_KEYS "'hc_mult': 4, 'hc_eps': 1e-6, 'hc_sinkhorn_iters': 20, 'swiglu_limit': 10,"
#define V4_KEYS                                                                                    \
    MHC_KEYS                                                                                       \
    "'vocab_size': 129280, 'num_attention_heads': 64, 'head_dim': 512,"                            \
    " 'num_key_value_heads': 1, 'max_position_embeddings': 1048576, 'qk_rope_head_dim': 64,"       \
    " 'sliding_window': 128, 'o_groups': 8, 'o_lora_rank': 1024, 'compress_ratios': null,"         \
    " 'compress_rope_theta': 1.6e5, 'index_head_dim': 128, 'index_topk': 512,"                     \
    " 'num_experts_per_tok': 6, 'n_shared_experts': 1, 'routed_scaling_factor': 1.5,"
#define V4_ONLY "'scoring_func': 'sqrtsoftplus', 'n_shared_experts': 1"
#define V4_TRAITS                                                                                  \
    .listed_only = true,                                                                           \
    .names = {.root = "", .embedding = "embed", .head = "head", .attention = "attn"},              \
    .norms = V4_NORMS, .attention = compressed_attention_block, .streams = STREAMS_MHC,            \
    .experts = &V4_EXPERTS, .sinks = "attn_sink", .local_rope = true,                              \
    .routing = ROUTING_SQRT_SOFTPLUS, .always_renormalise = true

static const struct norm_names GLM_NORMS[] = {{"input_layernorm", "post_self_attn_layernorm"},
                                              {"post_attention_layernorm", "post_mlp_layernorm"}};
static const struct norm_names V4_NORMS[] = {{.input = "attn_norm"}, {.input = "ffn_norm"}};
static const struct expert_names V4_EXPERTS = {
    .router = "ffn.gate",
    .router_bias = "ffn.gate.bias",
    .experts = "ffn.experts",
    .mlp = &NUMBERED_NAMES,
    .shared = "ffn.shared_experts",
    .shared_mlp = &NUMBERED_NAMES,
};

static const struct expert_names K3_EXPERTS = {
    .router = "block_sparse_moe.gate",
    .experts = "block_sparse_moe.experts",
    .mlp = &NUMBERED_NAMES,
    .shared = "block_sparse_moe.shared_experts",
    .latent_down = "block_sparse_moe.routed_expert_down_proj",
    .latent_norm = "block_sparse_moe.routed_expert_norm",
    .latent_up = "block_sparse_moe.routed_expert_up_proj",
};

/* Layers with entries have the first RoPE, whose YaRN has no magnitude, and the others the second.
 */
static void prepare_v4_ropes(struct settings *settings)
{
    json_t *given = config_first(settings->values, "rope_scaling rope_parameters");
    json_t *main = json_object_get(given, "main"), *compress = json_object_get(given, "compress");
    json_t *plain = main ? json_incref(main)
                         : json_pack("{sf}", "rope_theta",
                                     (double)settings_scalar(settings, "rope_theta", 1e4));
    json_t *scaled = compress
                         ? json_incref(compress)
                         : json_pack("{sfsi}", "rope_theta",
                                     (double)settings_scalar(settings, "compress_rope_theta", 0),
                                     "attention_factor", 1);
    if (!compress && json_is_object(given) && json_object_update_missing(scaled, given))
        settings_require_memory(settings, NULL);
    settings_put(settings, "rope_parameters",
                 json_pack("{soso}", "full_attention", scaled, "sliding_attention", plain));
    settings_put(settings, "rope_scaling", json_null());
}

/* transformers saves lists of types in place of the publisher's keys. */
static void prepare_v4(struct settings *settings)
{
    const json_t *types = config_first(settings->values, "layer_types"), *type;
    json_t *ratios = json_array();
    size_t i, hashed = 0;
    json_array_foreach(types, i, type)
    {
        json_t *rate = json_object_get(json_object_get(settings->values, "compress_rates"),
                                       name_or(json_string_value(type), ""));
        settings_require_memory(
            settings,
            json_array_append_new(ratios, json_integer(json_integer_value(rate))) ? NULL : ratios);
    }
    settings_put(settings, types ? "compress_ratios" : "compress_rates", ratios);
    settings_put(settings, "layer_types", json_null());
    types = config_first(settings->values, "mlp_layer_types");
    while (strcmp(name_or(json_string_value(json_array_get(types, hashed)), ""), "hash_moe") == 0)
        hashed++;
    if (types)
        settings_put(settings, "num_hash_layers", json_integer((json_int_t)hashed));
    settings_put(settings, "mlp_layer_types", json_null());
    prepare_v4_ropes(settings);
}

static void prepare_v41(struct settings *settings)
{
    if (settings_count(settings, "num_experts_per_tok", 0) == 1) /* whose weight is its score */
        settings_put(settings, "norm_topk_prob", json_false());
    prepare_v4_ropes(settings);
}

/* In the publisher's spelling, gates without a lower bound take the usual one. */
static void prepare_glm5_next(struct settings *settings)
{
    if (config_first(settings->values, "linear_attn_config") &&
        !config_first(settings->values, "linear_lower_bound") &&
        settings_flag(settings, "safe_gate", true))
        settings_put(settings, "linear_lower_bound", json_integer(-5));
}

static bool has_full_attention(struct settings *settings, int layer)
{
    return settings_lists(settings, "full_attn_layers", layer + 1);
}

static void prepare_k3(struct settings *settings)
{
    settings_require(settings, json_is_array(json_object_get(settings->values, "full_attn_layers")),
                     "linear_attn_config must list full_attn_layers");
    settings_size(settings, "moe_latent_size", 0);
    settings_size(settings, "n_shared_experts", 0);
    if (!settings_flag(settings, "use_full_rank_gate", false))
        settings_lack(settings, "Kimi K3 without use_full_rank_gate");
    settings_list_layers(settings, "layer_types", has_full_attention, "full_attention",
                         "linear_attention");
}

const struct family DEEPSEEK_FAMILIES[] = {
    {
        .type = "deepseek_v3",
        .other_type = "kimi_k2",
        .keys = "{" GROUPED_EXPERT_KEYS
                "'vocab_size': 129280, 'num_attention_heads': 128, 'num_key_value_heads': 128,"
                " 'max_position_embeddings': 4096, 'q_lora_rank': 1536, 'kv_lora_rank': 512,"
                " 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, 'v_head_dim': 128,"
                " 'rope_interleave': true, 'num_experts': 256, 'moe_intermediate_size': 2048,"
                " 'first_k_dense_replace': 3, 'n_group': 8, 'topk_group': 4,"
                " 'routed_scaling_factor': 2.5}",
        .only = "{" GROUPED_ONLY "}",
        .norms = PLAIN_NORMS,
        .experts = &SHARED_EXPERTS,
        .attention = latent_attention_block,
        .routing = ROUTING_SIGMOID,
        .prediction_has_head = true,
    },
    {
        .type = "glm4",
        .keys = "{" GLM_KEYS "'num_key_value_heads': 2, 'head_dim': 128,"
                " 'rms_norm_eps': 1.5625e-7, 'attention_bias': true}",
        .norms = GLM_NORMS,
        .never_o_bias = true,
        .fused_gate_up = true,
        .adjacent_rope = true,
    },
    {
        .type = "glm4_moe",
        .keys = "{" GLM_KEYS GROUPED_EXPERT_KEYS
                "'num_attention_heads': 96, 'num_key_value_heads': 8, 'rms_norm_eps': 1e-5,"
                " 'use_qk_norm': false, 'num_experts': 128, 'moe_intermediate_size': 1408,"
                " 'first_k_dense_replace': 1, 'n_group': 1, 'topk_group': 1,"
                " 'routed_scaling_factor': 1}",
        .only = "{" GROUPED_ONLY "}",
        .norms = PLAIN_NORMS,
        .experts = &SHARED_EXPERTS,
        .never_o_bias = true,
        .routing = ROUTING_SIGMOID,
    },
    {
        .type = "glm4_moe_lite",
        .listed_only = true,
        .keys = "{" GROUPED_EXPERT_KEYS
                "'vocab_size': 154880, 'num_attention_heads': 20, 'num_key_value_heads': 20,"
                " 'max_position_embeddings': 202752, 'rms_norm_eps': 1e-5, 'q_lora_rank': 768,"
                " 'kv_lora_rank': 512, 'qk_nope_head_dim': 192, 'qk_rope_head_dim': 64,"
                " 'v_head_dim': 256, 'rope_interleave': true, 'num_experts': 64,"
                " 'num_experts_per_tok': 4, 'moe_intermediate_size': 1536, 'n_group': 1,"
                " 'topk_group': 1, 'routed_scaling_factor': 1.8, 'first_k_dense_replace': 1,"
                " 'mlp_layer_types': null}",
        .only = "{" GROUPED_ONLY "}",
        .norms = PLAIN_NORMS,
        .attention = latent_attention_block,
        .experts = &SHARED_EXPERTS,
        .routing = ROUTING_SIGMOID,
        .prediction_has_head = true,
    },
    {
        .type = "deepseek_v32",
        .keys = "{" INDEXED_KEYS "'vocab_size': 129280, 'num_attention_heads': 128,"
                " 'num_key_value_heads': 128, 'max_position_embeddings': 163840, 'n_group': 8,"
                " 'topk_group': 4, 'q_lora_rank': 1536, 'qk_nope_head_dim': 128,"
                " 'v_head_dim': 128, 'index_n_heads': 64}",
        .only = "{" GROUPED_ONLY "}",
        .chat_format = "deepseek-v3.2",
        INDEXED_TRAITS,
        .adjacent_rope = true,
        .prediction_has_head = true,
    },
    {
        .type = "glm_moe_dsa",
        .keys = "{" GLM5_KEYS "'max_position_embeddings': 202752, 'q_lora_rank': 2048,"
                " 'qk_nope_head_dim': 192}",
        .only = "{" GROUPED_ONLY ", 'rope_interleave': true, 'indexer_rope_interleave': true}",
        INDEXED_TRAITS,
        .adjacent_rope = true,
        .adjacent_index_rope = true,
    },
    {
        .type = "glm5_next_text",
        .keys = "{" GLM5_KEYS MHC_KEYS "'max_position_embeddings': 1048576, 'num_experts': 288,"
                " 'q_lora_rank': 1536, 'qk_nope_head_dim': 256, 'qk_rope_head_dim': 0,"
                " 'index_kpool': 16, 'full_attention_interval': 4, 'linear_head_dim': 128,"
                " 'linear_num_heads': 64, 'linear_conv_kernel_dim': 4, 'linear_lower_bound': -5,"
                " 'linear_attn_config': null}",
        .aliases = "{" KDA_ALIASES ", 'linear_attn_config.safe_gate': 'safe_gate'}",
        .only = "{'scoring_func': 'sigmoid', 'qk_rope_head_dim': 0, 'mla_use_nope': true,"
                " 'index_kpool_always_select_tail': true}",
        .prepare = prepare_glm5_next,
        .wrapped_root = "model.language_model.",
        INDEXED_TRAITS,
        .linear_attention = kda_block,
        .streams = STREAMS_MHC,
        .mean_of_streams = true,
        .no_rope = true,
    },
    {
        .type = "deepseek_v4",
        .keys = "{" V4_KEYS "'q_lora_rank': 1024, 'layer_types': null, 'compress_rates': null,"
                " 'index_n_heads': 64, 'num_experts': 256, 'moe_intermediate_size': 2048,"
                " 'num_hash_layers': 3, 'mlp_layer_types': null}",
        .only = "{" V4_ONLY "}",
        .prepare = prepare_v4,
        .chat_format = "deepseek-v4",
        V4_TRAITS,
    },
    /* transformers has neither of these two, so their defaults are the releases' values. */
    {
        .type = "deepseek_v41_text",
        .other_type = "deepseek_v41",
        .keys = "{" V4_KEYS "'q_lora_rank': 1280, 'rms_norm_eps': 1e-20, 'index_n_heads': 32,"
                " 'num_experts': 384, 'moe_intermediate_size': 2304, 'norm_topk_prob': true,"
                " 'kv_source_layer_ids': null, 'index_source_layer_ids': null,"
                " 'candidate_source_layer_id': null, 'candidate_topk_blocks': null,"
                " 'candidate_block_size': null, 'engram_layer_ids': null,"
                " 'engram_num_embeddings': null, 'engram_max_ngram_size': null,"
                " 'engram_vocab_size': null, 'engram_n_heads': null, 'engram_head_dim': null,"
                " 'engram_pad_token_id': 2, 'engram_compressed_vocab_size': null}",
        .only = "{" V4_ONLY ", 'gate_temp': 1, 'num_hash_layers': 0}",
        .prepare = prepare_v41,
        .chat_format = "deepseek-v4.1",
        .wrapped_root = "",
        V4_TRAITS,
        .lagged_streams = true,
    },
    {
        .type = "kimi_k3",
        .listed_only = true,
        .keys = "{'vocab_size': 163840, 'num_attention_heads': 96, 'rms_norm_eps': 1e-5,"
                " 'max_position_embeddings': 1048576, 'hidden_act': 'situ', 'q_lora_rank': null,"
                " 'kv_lora_rank': 512, 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64,"
                " 'v_head_dim': 128, 'num_experts': 896, 'num_experts_per_tok': 16,"
                " 'n_shared_experts': 2, 'moe_intermediate_size': 3072, 'moe_latent_size': null,"
                " 'first_k_dense_replace': 1, 'norm_topk_prob': true, 'n_group': 1,"
                " 'topk_group': 1, 'routed_scaling_factor': 1, 'activation_situ_beta': 4,"
                " 'attn_res_block_size': null, 'linear_head_dim': 128, 'linear_num_heads': 96,"
                " 'linear_conv_kernel_dim': 4, 'linear_lower_bound': null}",
        .aliases = "{" KDA_ALIASES ", 'linear_attn_config.full_attn_layers': 'full_attn_layers',"
                   " 'linear_attn_config.use_full_rank_gate': 'use_full_rank_gate',"
                   " 'num_experts_per_token': 'num_experts_per_tok', 'num_expert_group': 'n_group',"
                   " 'num_shared_experts': 'n_shared_experts', 'moe_renormalize': 'norm_topk_prob',"
                   " 'routed_expert_hidden_size': 'moe_latent_size'}",
        .only = "{'activation_situ_beta': 4, 'activation_situ_linear_beta': 25,"
                " 'mla_use_nope': true, 'mla_use_output_gate': true, 'latent_moe_use_norm': true,"
                " 'moe_router_activation_func': 'sigmoid', 'moe_layer_freq': 1,"
                " 'dsa_config': null}",
        .prepare = prepare_k3,
        .chat_format = "kimi-k3",
        .names = {.attention_gate = "g_proj"},
        .norms = PLAIN_NORMS,
        .attention = latent_attention_block,
        .linear_attention = kda_block,
        .experts = &K3_EXPERTS,
        .output_gate = GATE_PROJECTION,
        .no_rope = true,
        .routing = ROUTING_SIGMOID,
    },
    {0},
};
