#include "engine/model/family.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

const char COMMON_KEYS[] =
    "{'vocab_size': 32000, 'hidden_size': null, 'intermediate_size': null,"
    " 'num_hidden_layers': null, 'num_attention_heads': 32, 'num_key_value_heads': null,"
    " 'head_dim': null, 'hidden_act': 'silu', 'max_position_embeddings': 32768,"
    " 'rms_norm_eps': 1e-6, 'tie_word_embeddings': false, 'rope_theta': 1e4,"
    " 'rope_scaling': null, 'rope_parameters': null, 'original_max_position_embeddings': null}";

#define QWEN_KEYS "'vocab_size': 151936, 'use_sliding_window': false, 'sliding_window': 4096,"
#define QWEN_LAYER_KEYS "'max_window_layers': 28, 'layer_types': null,"
#define QWEN_EXPERT_KEYS                                                                           \
    "'decoder_sparse_step': 1, 'mlp_only_layers': null, 'norm_topk_prob': false,"
#define GRANITE_KEYS                                                                               \
    "'max_position_embeddings': 2048, 'attention_bias': false, 'embedding_multiplier': 1,"         \
    " 'residual_multiplier': 1, 'attention_multiplier': 1, 'logits_scaling': 1,"
#define GLM_KEYS                                                                                   \
    "'vocab_size': 151552, 'max_position_embeddings': 131072, 'partial_rotary_factor': 0.5,"
#define GROUPED_EXPERT_KEYS                                                                        \
    "'attention_bias': false, 'num_experts_per_tok': 8, 'n_shared_experts': 1,"                    \
    " 'norm_topk_prob': true, 'num_nextn_predict_layers': 0,"
#define DELTA_NET_KEYS                                                                             \
    "'vocab_size': 248320, 'num_attention_heads': 16, 'num_key_value_heads': 2, 'head_dim': 256,"  \
    " 'attention_bias': false, 'partial_rotary_factor': 0.25, 'layer_types': null,"                \
    " 'full_attention_interval': 4, 'linear_conv_kernel_dim': 4, 'linear_key_head_dim': 128,"      \
    " 'linear_value_head_dim': 128, 'linear_num_key_heads': 16, 'linear_num_value_heads': 32,"     \
    " 'output_gate_type': null,"
#define DELTA_NET_TRAITS                                                                           \
    .wrapped_root = "model.language_model.", .norms = PLAIN_NORMS,                                 \
    .linear_attention = delta_net_block, .qk_norm = QK_NORM_HEAD, .output_gate = GATE_IN_QUERY,    \
    .gain_offset = true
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
#define MISTRAL_YARN                                                                               \
    "'vocab_size': 131072, 'rope_parameters': {'type': 'yarn', 'mscale': 1, 'mscale_all_dim': 1,"  \
    " 'llama_4_scaling_beta': 0.1,"
#define GROUPED_ONLY "{'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc', 'moe_layer_freq': 1}"

static const struct norm_names PLAIN_NORMS[] = {{.input = "input_layernorm"},
                                                {.input = "post_attention_layernorm"}};
static const struct norm_names GLM_NORMS[] = {{"input_layernorm", "post_self_attn_layernorm"},
                                              {"post_attention_layernorm", "post_mlp_layernorm"}};
static const struct norm_names GEMMA_NORMS[] = {
    {"input_layernorm", "post_attention_layernorm"},
    {"pre_feedforward_layernorm", "post_feedforward_layernorm"}};

const struct mlp_names PROJECTION_NAMES = {"gate_proj", "up_proj", "down_proj"};

#define MLP_EXPERTS .router = "mlp.gate", .experts = "mlp.experts"

static const struct expert_names PLAIN_EXPERTS = {MLP_EXPERTS};
static const struct expert_names GATED_SHARED_EXPERTS = {MLP_EXPERTS, .shared = "mlp.shared_expert",
                                                         .shared_gate = "mlp.shared_expert_gate"};
static const struct expert_names SHARED_EXPERTS = {MLP_EXPERTS, .shared = "mlp.shared_experts"};
static const struct expert_names MIXTRAL_EXPERTS = {
    .router = "block_sparse_moe.gate",
    .experts = "block_sparse_moe.experts",
    .mlp = &(const struct mlp_names){"w1", "w3", "w2"},
};
static const struct expert_names GRANITE_EXPERTS = {
    .router = "block_sparse_moe.router.layer",
    .experts = "block_sparse_moe.experts",
    .stacked_gate_up = "block_sparse_moe.input_linear",
    .stacked_down = "block_sparse_moe.output_linear",
};

#define STACKED(parent)                                                                            \
    .stacked_gate_up = parent ".gate_up_proj", .stacked_down = parent ".down_proj",                \
    .stacked_bare = true
static const struct expert_names STACKED_EXPERTS = {MLP_EXPERTS, STACKED("mlp.experts"),
                                                    .shared = "mlp.shared_experts"};
static const struct expert_names QWEN_STACKED_EXPERTS = {MLP_EXPERTS, STACKED("mlp.experts"),
                                                         .shared = "mlp.shared_expert",
                                                         .shared_gate = "mlp.shared_expert_gate"};
static const struct expert_names GEMMA_EXPERTS = {
    .router = "router.proj", .experts = "experts", STACKED("experts")};

static const struct expert_names GPT_OSS_EXPERTS = {.router = "mlp.router",
                                                    .experts = "mlp.experts",
                                                    STACKED("mlp.experts"),
                                                    .interleaved = true,
                                                    .biases = true};

static const struct family FAMILIES[] = {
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
        .only = GROUPED_ONLY,
        .norms = PLAIN_NORMS,
        .experts = &SHARED_EXPERTS,
        .never_o_bias = true,
        .sigmoid_routing = true,
    },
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
        .only = GROUPED_ONLY,
        .norms = PLAIN_NORMS,
        .experts = &SHARED_EXPERTS,
        .attention = latent_attention_block,
        .sigmoid_routing = true,
        .prediction_has_head = true,
    },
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
        .only = GROUPED_ONLY,
        .norms = PLAIN_NORMS,
        .attention = latent_attention_block,
        .experts = &SHARED_EXPERTS,
        .sigmoid_routing = true,
        .prediction_has_head = true,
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
};

const struct family *family_find(const char *model_type)
{
    for (int i = 0; i < COUNT_OF(FAMILIES); i++) {
        const struct family *family = &FAMILIES[i];
        if (strcmp(model_type, family->type) == 0 ||
            (family->other_type && strcmp(model_type, family->other_type) == 0))
            return family;
    }
    return NULL;
}
