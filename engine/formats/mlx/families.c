#include "engine/formats/mlx/families.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/family.h"

#define USUAL_SCALINGS (1U << ROPE_LINEAR | 1U << ROPE_LLAMA3 | 1U << ROPE_YARN | 1U << ROPE_LONG)
#define NO_BIASES "attention_bias:false "
#define QWEN_EXPERTS "num_experts mlp_only_layers decoder_sparse_step:1 "
#define DEEPSEEK_EXPERTS "n_routed_experts=num_experts first_k_dense_replace n_shared_experts "
#define LATENT DEEPSEEK_EXPERTS "q_lora_rank "
#define GROUPED_ROUTING "topk_method:\"noaux_tc\" scoring_func:\"sigmoid\" "
#define LOCAL_EXPERTS "num_local_experts=num_experts "
#define DELTA_NET (MLX_TIES | MLX_NEEDS_BOTH | MLX_SHIFTED_NORMS)
#define GEMMA4                                                                                     \
    MLX_TIES | MLX_WINDOWS | MLX_ROPE_PARAMETERS | MLX_SOFT_CAP | MLX_GELU,                        \
        USUAL_SCALINGS | 1U << ROPE_PROPORTIONAL, .only = NO_BIASES
#define GEMMA4_KEYS                                                                                \
    "layer_types global_head_dim num_global_key_value_heads final_logit_softcapping "
#define LFM2 (MLX_TIES | MLX_ONLY_TIED | MLX_NEEDS_BOTH | MLX_PLAIN_HEADS)
#define LFM2_KEYS "layer_types full_attn_idxs norm_eps=rms_norm_eps "

static const struct mlx_family FAMILIES[] = {
    {"llama", .traits = MLX_TIES, USUAL_SCALINGS},
    {"mistral", .traits = MLX_TIES | MLX_WINDOWS, USUAL_SCALINGS, "layer_types"},
    {"mixtral", .traits = MLX_TIES | MLX_PLAIN_HEADS, .keys = LOCAL_EXPERTS},
    {"ministral3", .traits = MLX_TIES | MLX_ROPE_PARAMETERS, USUAL_SCALINGS},
    {"mistral4", .traits = MLX_TIES | MLX_ROPE_PARAMETERS, USUAL_SCALINGS, .keys = LATENT},
    {"olmoe", .traits = MLX_TIES, USUAL_SCALINGS, "num_experts", "clip_qkv:null"},
    {"granite", .traits = MLX_TIES | MLX_PLAIN_HEADS, USUAL_SCALINGS},
    {"granitemoe", .traits = MLX_TIES | MLX_PLAIN_HEADS, USUAL_SCALINGS, LOCAL_EXPERTS},
    {"phi3", .traits = MLX_TIES | MLX_PLAIN_HEADS, 1U << ROPE_LINEAR | 1U << ROPE_LONG},
    {"smollm3", .traits = MLX_TIES | MLX_WINDOWS, USUAL_SCALINGS, "layer_types"},

    {"qwen2", .traits = MLX_TIES | MLX_PLAIN_HEADS, USUAL_SCALINGS},
    {"qwen3", .traits = MLX_TIES, USUAL_SCALINGS, .only = NO_BIASES},
    {"qwen3_vl_text", "qwen3", MLX_TIES, USUAL_SCALINGS, .only = NO_BIASES},
    {"qwen2_moe", .traits = MLX_PLAIN_HEADS, .keys = "num_experts",
     .only = "qkv_bias:true norm_topk_prob:false decoder_sparse_step:1 mlp_only_layers:[]"},
    {"qwen3_moe", .traits = MLX_TIES, .keys = QWEN_EXPERTS, .only = NO_BIASES},
    {"qwen3_vl_moe_text", "qwen3_moe", MLX_TIES, .keys = QWEN_EXPERTS "norm_topk_prob:true",
     .only = NO_BIASES},
    {"qwen3_next", .traits = DELTA_NET, USUAL_SCALINGS, QWEN_EXPERTS "full_attention_interval"},
    {"qwen3_5_text", "qwen3_5", DELTA_NET | MLX_NESTED | MLX_ROPE_PARAMETERS, USUAL_SCALINGS,
     .keys = "full_attention_interval"},
    {"qwen3_5_moe_text", "qwen3_5_moe", DELTA_NET | MLX_NESTED | MLX_ROPE_PARAMETERS,
     USUAL_SCALINGS, .keys = "num_experts norm_topk_prob:true full_attention_interval"},

    {"gemma3_text", .traits = MLX_TIES | MLX_WINDOWS | MLX_GELU, USUAL_SCALINGS,
     "sliding_window_pattern rope_local_base_freq", NO_BIASES},
    {"gemma4_text", .traits = GEMMA4, .keys = GEMMA4_KEYS "num_experts",
     .stack = "experts.switch_glu"},
    {"gemma4_unified_text", "gemma4_text", GEMMA4,
     .keys = GEMMA4_KEYS "hidden_size_per_layer_input:0"},
    {"muse_glimmer_text", "muse_glimmer",
     MLX_TIES | MLX_WINDOWS | MLX_ROPE_PARAMETERS | MLX_SOFT_CAP,
     .keys = "layer_types layer_rope_theta", .only = NO_BIASES},

    {"deepseek_v3", .scalings = USUAL_SCALINGS, LATENT, "rope_interleave:true", .most_layers = 61},
    {"deepseek_v32", .scalings = USUAL_SCALINGS, LATENT "indexer_rope_interleave:false"},
    {"glm4", .scalings = 0},
    {"glm4_moe", .keys = DEEPSEEK_EXPERTS},
    {"glm4_moe_lite", .scalings = USUAL_SCALINGS, LATENT, "rope_interleave:true"},
    {"glm_moe_dsa", .traits = MLX_ROPE_PARAMETERS, USUAL_SCALINGS,
     LATENT GROUPED_ROUTING "moe_layer_freq:1 indexer_rope_interleave:true"},

    {"gpt_oss", .traits = MLX_WINDOWS | MLX_NEEDS_BOTH, USUAL_SCALINGS, LOCAL_EXPERTS "layer_types",
     "attention_bias:true swiglu_limit:7", "experts"},
    {"minimax_m2", .traits = MLX_TIES,
     .keys = LOCAL_EXPERTS "rotary_dim shared_intermediate_size:0 use_qk_norm:true"},
    {"minimax_m3_vl_text", "minimax_m3_vl", MLX_TIES | MLX_NESTED | MLX_ROPE_PARAMETERS,
     .keys = LOCAL_EXPERTS "rotary_dim mlp_layer_types sparse_attention_freq "
                           "shared_intermediate_size=shared_expert_intermediate_size"},
    {"mimo_v2_flash", .traits = MLX_WINDOWS | MLX_NEEDS_BOTH,
     .keys = GROUPED_ROUTING
     "n_routed_experts=num_experts n_shared_experts:null hybrid_layer_pattern moe_layer_freq "
     "add_swa_attention_sink_bias:true add_full_attention_sink_bias:false "
     "sliding_window_size=sliding_window layernorm_epsilon=rms_norm_eps swa_rope_theta "
     "swa_num_attention_heads=num_attention_heads swa_num_key_value_heads swa_head_dim=head_dim "
     "swa_v_head_dim=v_head_dim",
     .only = NO_BIASES},
    {"laguna", .traits = MLX_TIES | MLX_WINDOWS | MLX_ROPE_PARAMETERS, USUAL_SCALINGS,
     "num_experts layer_types mlp_layer_types qkv_bias=attention_bias "
     "moe_routed_scaling_factor=routed_scaling_factor",
     .renames = {{"mlp.gate", "mlp.gate.proj"},
                 {"experts.e_score_correction_bias", "gate.e_score_correction_bias"}}},

    {"nemotron_h",
     .keys = "n_routed_experts=num_experts n_shared_experts:1 mlp_bias:false "
             "mamba_proj_bias=use_bias layer_norm_epsilon=rms_norm_eps "
             "moe_shared_expert_intermediate_size=shared_expert_intermediate_size",
     .renames = {{"switch_mlp.up_proj", "switch_mlp.fc1"},
                 {"switch_mlp.down_proj", "switch_mlp.fc2"}}},
    {"lfm2", .traits = LFM2,
     .keys = LFM2_KEYS "block_dim=hidden_size block_ff_dim=intermediate_size intermediate_size "
                       "block_auto_adjust_ff_dim:false"},
    {"lfm2_moe", .traits = LFM2,
     .keys = LFM2_KEYS "num_experts num_dense_layers=first_k_dense_replace",
     .renames = {{"w1", "gate_proj"}, {"w3", "up_proj"}, {"w2", "down_proj"}}},
};

const struct mlx_family *mlx_family_of(const struct quench_model *model)
{
    for (int i = 0; model->decoder && i < COUNT_OF(FAMILIES); i++)
        if (strcmp(FAMILIES[i].family, model->decoder->family->type) == 0)
            return &FAMILIES[i];
    return NULL;
}

bool mlx_ties_head(const struct quench_model *model)
{
    const struct mlx_family *family = mlx_family_of(model);
    return family && (family->traits & MLX_TIES) && model->modules[model->decoder->head].about.tied;
}
