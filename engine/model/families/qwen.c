/* Qwen's families. */
#include "engine/model/families/tables.h"

#define QWEN_KEYS "'vocab_size': 151936, 'use_sliding_window': false, 'sliding_window': 4096,"
#define QWEN_LAYER_KEYS "'max_window_layers': 28, 'layer_types': null,"
#define QWEN_EXPERT_KEYS                                                                           \
    "'decoder_sparse_step': 1, 'mlp_only_layers': null, 'norm_topk_prob': false,"
#define DELTA_NET_KEYS                                                                             \
    "'vocab_size': 248320, 'num_attention_heads': 16, 'num_key_value_heads': 2, 'head_dim': 256,"  \
    " 'attention_bias': false, 'partial_rotary_factor': 0.25, 'layer_types': null,"                \
    " 'full_attention_interval': 4, 'linear_conv_kernel_dim': 4, 'linear_key_head_dim': 128,"      \
    " 'linear_value_head_dim': 128, 'linear_num_key_heads': 16, 'linear_num_value_heads': 32,"     \
    " 'output_gate_type': null,"
#define DELTA_NET_TRAITS                                                                           \
    .wrapped_root = "model.language_model.", .norms = PLAIN_NORMS,                                 \
    .linear_attention = delta_net_block, .qk_norm = QK_NORM_HEAD, .output_gate = GATE_IN_QUERY,    \
    .gain_offset = true, .prediction_apart = true
#define QWEN4_KEYS                                                                                 \
    DELTA_NET_KEYS                                                                                 \
    "'hc_count': 4, 'hc_lowrank': 320, 'index_n_heads': 16, 'index_head_dim': 256,"                \
    " 'indexer_budget': 2048, 'indexer_compress_ratio': 4, 'partial_rotary_factor': 1,"
#define QWEN4_EXPERT_KEYS                                                                          \
    "'index_n_heads': 4, 'num_experts': 512, 'num_experts_per_tok': 10, 'norm_topk_prob': true,"   \
    " 'moe_intermediate_size': 512, 'shared_expert_intermediate_size': 512"
#define QWEN4_TRAITS                                                                               \
    DELTA_NET_TRAITS,                                                                              \
        .listed_only = true, .only = "{'indexer_kv_heads': 1}",                                    \
        .aliases = "{'indexer_n_heads': 'index_n_heads', 'indexer_head_dim': 'index_head_dim'}",   \
        .indexer = mean_pooled_indexer, .streams = STREAMS_GATED

static const struct expert_names GATED_SHARED_EXPERTS = {MLP_EXPERTS, .shared = "mlp.shared_expert",
                                                         .shared_gate = "mlp.shared_expert_gate"};
static const struct expert_names QWEN_STACKED_EXPERTS = {MLP_EXPERTS, STACKED("mlp.experts"),
                                                         .shared = "mlp.shared_expert",
                                                         .shared_gate = "mlp.shared_expert_gate"};

const struct family QWEN_FAMILIES[] = {
    {
        .type = "qwen2",
        .keys = "{" QWEN_KEYS QWEN_LAYER_KEYS "'num_key_value_heads': 32}",
        .norms = PLAIN_NORMS,
        .windows = WINDOW_LATE,
        .qkv_bias = true,
    },
    {
        .type = "qwen3",
        .keys = "{" QWEN_KEYS QWEN_LAYER_KEYS
                "'num_key_value_heads': 32, 'head_dim': 128, 'attention_bias': false}",
        .norms = PLAIN_NORMS,
        .windows = WINDOW_LATE,
        .qk_norm = QK_NORM_HEAD,
    },
    {
        .type = "qwen2_moe",
        .keys = "{" QWEN_KEYS QWEN_LAYER_KEYS QWEN_EXPERT_KEYS
                "'num_attention_heads': 16, 'num_key_value_heads': 16, 'qkv_bias': true,"
                " 'num_experts': 60, 'num_experts_per_tok': 4, 'moe_intermediate_size': 1408,"
                " 'shared_expert_intermediate_size': 5632}",
        .norms = PLAIN_NORMS,
        .experts = &GATED_SHARED_EXPERTS,
        .windows = WINDOW_EARLY_EVEN,
    },
    {
        .type = "qwen3_moe",
        .keys = "{" QWEN_KEYS QWEN_EXPERT_KEYS
                "'num_key_value_heads': 4, 'attention_bias': false, 'num_experts': 128,"
                " 'num_experts_per_tok': 8, 'moe_intermediate_size': 768}",
        .norms = PLAIN_NORMS,
        .experts = &PLAIN_EXPERTS,
        .qk_norm = QK_NORM_HEAD,
    },
    {
        .type = "qwen3_vl_text",
        .listed_only = true,
        .keys = "{'vocab_size': 151936, 'num_key_value_heads': 32, 'head_dim': 128,"
                " 'max_position_embeddings': 128000, 'rope_theta': 5e5, 'attention_bias': false}",
        .wrapped_root = "model.language_model.",
        .norms = PLAIN_NORMS,
        .qk_norm = QK_NORM_HEAD,
    },
    {
        .type = "qwen3_vl_moe_text",
        .listed_only = true,
        .keys = "{'vocab_size': 151936, 'num_attention_heads': 16, 'num_key_value_heads': 16,"
                " 'max_position_embeddings': 128000, 'rope_theta': 5e5, 'attention_bias': false,"
                " 'decoder_sparse_step': 1, 'mlp_only_layers': null, 'num_experts': 60,"
                " 'num_experts_per_tok': 4, 'moe_intermediate_size': 1408}",
        .wrapped_root = "model.language_model.",
        .norms = PLAIN_NORMS,
        .experts = &STACKED_EXPERTS,
        .qk_norm = QK_NORM_HEAD,
        .always_renormalise = true,
    },
    {
        .type = "qwen3_next",
        .listed_only = true,
        .keys = "{" DELTA_NET_KEYS QWEN_EXPERT_KEYS
                "'vocab_size': 151936, 'norm_topk_prob': true, 'num_experts': 512,"
                " 'num_experts_per_tok': 10, 'moe_intermediate_size': 512,"
                " 'shared_expert_intermediate_size': 512}",
        DELTA_NET_TRAITS,
        .experts = &GATED_SHARED_EXPERTS,
        .fused_qkvz = true,
    },
    {
        .type = "qwen3_5_text",
        .listed_only = true,
        .other_type = "qwen3_5",
        .keys = "{" DELTA_NET_KEYS "'num_key_value_heads': 4}",
        DELTA_NET_TRAITS,
    },
    {
        .type = "qwen3_5_moe_text",
        .listed_only = true,
        .other_type = "qwen3_5_moe",
        .keys = "{" DELTA_NET_KEYS "'num_experts': 256, 'num_experts_per_tok': 8,"
                " 'moe_intermediate_size': 512, 'shared_expert_intermediate_size': 512}",
        DELTA_NET_TRAITS,
        .experts = &QWEN_STACKED_EXPERTS,
        .always_renormalise = true,
    },
    {
        .type = "qwen4_exp_text",
        .keys = "{" QWEN4_KEYS QWEN4_EXPERT_KEYS ", 'ple_layer_ids': null, 'ple_embed_dim': null,"
                " 'ple_conv_kernel_size': 4, 'ngram_size': 3, 'heads_per_ngram': 8, 'seed': 1234,"
                " 'ngram_vocab_size_base': 20000000, 'make_ngram_vocab_size_divisible_by': 128,"
                " 'split_ngram_parts': 512, 'eos_token_id': null}",
        QWEN4_TRAITS,
        .experts = &QWEN_STACKED_EXPERTS,
    },
    {
        .type = "qwen4_text",
        .keys = "{" QWEN4_KEYS "'intermediate_size': 12288}",
        QWEN4_TRAITS,
    },
    {
        .type = "qwen4_moe_text",
        .keys = "{" QWEN4_KEYS QWEN4_EXPERT_KEYS "}",
        QWEN4_TRAITS,
        .experts = &QWEN_STACKED_EXPERTS,
    },
    {0},
};
