/* Nemotron and LFM2, in which few layers have attention. */
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/families/tables.h"

#define LFM2_KEYS                                                                                  \
    "'vocab_size': 65536, 'num_key_value_heads': 8, 'max_position_embeddings': 128000,"            \
    " 'rms_norm_eps': 1e-5, 'rope_theta': 1e6, 'tie_word_embeddings': true, 'conv_bias': false,"   \
    " 'conv_L_cache': 3, 'layer_types': null, 'full_attn_idxs': null,"
#define LFM2_ALIASES "'norm_eps': 'rms_norm_eps', 'tie_embedding': 'tie_word_embeddings'"
#define LFM2_TRAITS                                                                                \
    .listed_only = true, .prepare = prepare_lfm2, .wrapped_root = "model.language_model.",         \
    .names = {.final_norm = "embedding_norm",                                                      \
              .q_norm = "q_layernorm",                                                             \
              .k_norm = "k_layernorm",                                                             \
              .o_proj = "out_proj",                                                                \
              .mlp = "feed_forward",                                                               \
              .dense = &NUMBERED_NAMES},                                                           \
    .norms = LFM2_NORMS, .linear_attention = short_convolution_block, .qk_norm = QK_NORM_HEAD

static const struct norm_names NEMOTRON_NORMS[] = {{.input = "norm"}, {.input = "norm"}};
static const struct norm_names LFM2_NORMS[] = {{.input = "operator_norm"}, {.input = "ffn_norm"}};
static const struct mlp_names UNGATED_NAMES = {NULL, "up_proj", "down_proj"};
static const struct expert_names NEMOTRON_EXPERTS = {
    .router = "mixer.gate",
    .experts = "mixer.experts",
    .mlp = &UNGATED_NAMES,
    .shared = "mixer.shared_experts",
    .shared_mlp = &UNGATED_NAMES,
    .latent_down = "mixer.fc1_latent_proj",
    .latent_up = "mixer.fc2_latent_proj",
};
static const struct expert_names LFM2_EXPERTS = {
    .router = "feed_forward.gate",
    .router_bias = "feed_forward.expert_bias",
    .experts = "feed_forward.experts",
    .mlp = &NUMBERED_NAMES,
};

/* A layer has either a type or an MLP type. */
static void prepare_nemotron(struct settings *settings)
{
    static const struct {
        char letter;
        const char *name, *type, *mlp_type;
    } kinds[] = {{'M', "mamba", "linear_attention", NULL},
                 {'*', "attention", "full_attention", NULL},
                 {'E', "moe", "moe", "sparse"},
                 {'-', "mlp", "mlp", "dense"}};
    const json_t *given =
        config_first(settings->values, "layers_block_type hybrid_override_pattern");
    const char *pattern = json_string_value(given);
    size_t count = pattern ? strlen(pattern) : json_array_size(given);
    json_t *types = json_array(), *mlp_types = json_array();
    for (size_t layer = 0; layer < count && layer <= MOST_LAYERS; layer++) {
        const char *name = name_or(json_string_value(json_array_get(given, layer)), "");
        int i = 0;
        while (i < COUNT_OF(kinds) - 1 &&
               (pattern ? pattern[layer] != kinds[i].letter
                        : strcmp(name, kinds[i].name) != 0 && strcmp(name, kinds[i].type) != 0))
            i++;
        settings_require(settings,
                         pattern ? pattern[layer] == kinds[i].letter
                                 : i < COUNT_OF(kinds) - 1 || strcmp(name, "mlp") == 0,
                         "layer %zu is of no known kind", layer);
        bool failed =
            json_array_append_new(
                types, json_string(kinds[i].mlp_type ? "full_attention" : kinds[i].type)) ||
            json_array_append_new(mlp_types,
                                  kinds[i].mlp_type ? json_string(kinds[i].mlp_type) : json_null());
        settings_require_memory(settings, failed ? NULL : types);
    }
    const json_t *limits = json_object_get(settings->values, "time_step_limit");
    const json_t *highest = json_array_get(limits, 1);
    if (json_number_value(json_array_get(limits, 0)) > 0 ||
        (json_is_number(highest) && json_number_value(highest) < 1e30))
        settings_lack(settings, "this config's time_step_limit");
    settings_put(settings, "layer_types", types);
    settings_put(settings, "mlp_layer_types", mlp_types);
    settings_put(settings, "num_hidden_layers", json_integer((json_int_t)count));
}

static bool has_attention(struct settings *settings, int layer)
{
    const json_t *listed = config_first(settings->values, "full_attn_idxs"), *number;
    size_t i;
    json_array_foreach(listed, i, number)
    {
        if (json_integer_value(number) == layer)
            return true;
    }
    return !listed;
}

static void prepare_lfm2(struct settings *settings)
{
    settings_list_layers(settings, "layer_types", has_attention, "full_attention", "conv");
    if (!settings_flag(settings, "block_auto_adjust_ff_dim", false))
        return;
    int64_t width = 2 * settings_size(settings, "intermediate_size", 0) / 3;
    double factor = settings_positive(settings, settings->values, "block_ffn_dim_multiplier", 0);
    if (factor > 0)
        width = round_up((int64_t)fmin(factor * (double)width, LARGEST_SETTING),
                         settings_size(settings, "block_multiple_of", 0));
    settings_put(settings, "intermediate_size", json_integer(width));
}

const struct family HYBRID_FAMILIES[] = {
    {
        .type = "nemotron_h",
        .listed_only = true,
        .keys = "{'vocab_size': 131072, 'num_key_value_heads': 8, 'head_dim': 128,"
                " 'max_position_embeddings': 4096, 'rms_norm_eps': 1e-5, 'attention_bias': false,"
                " 'hidden_activation': 'relu2', 'layers_block_type': null,"
                " 'hybrid_override_pattern': null, 'ssm_state_size': 128, 'mamba_num_heads': 128,"
                " 'mamba_head_dim': 64, 'n_groups': 8, 'conv_kernel': 4, 'use_conv_bias': true,"
                " 'use_bias': false, 'num_experts': 8, 'num_experts_per_tok': 2, 'n_group': 1,"
                " 'topk_group': 1, 'norm_topk_prob': true, 'routed_scaling_factor': 1,"
                " 'moe_intermediate_size': 7688, 'shared_expert_intermediate_size': 7688,"
                " 'moe_latent_size': null, 'time_step_limit': null}",
        .aliases = "{'layer_norm_epsilon': 'rms_norm_eps', 'mlp_hidden_act': 'hidden_activation',"
                   " 'mamba_n_groups': 'n_groups', 'mamba_d_conv': 'conv_kernel',"
                   " 'mamba_conv_bias': 'use_conv_bias', 'mamba_dt_limit': 'time_step_limit',"
                   " 'moe_shared_expert_intermediate_size': 'shared_expert_intermediate_size'}",
        .only = "{'mamba_hidden_act': 'silu', 'mlp_bias': false}",
        .prepare = prepare_nemotron,
        .names = {"backbone.", "embeddings", "norm_f", .attention = "mixer", .mlp = "mixer",
                  .dense = &UNGATED_NAMES},
        .norms = NEMOTRON_NORMS,
        .layer = single_block_layer,
        .linear_attention = mamba_block,
        .experts = &NEMOTRON_EXPERTS,
        .no_rope = true,
        .routing = ROUTING_SIGMOID,
    },
    {
        .type = "lfm2",
        .keys = "{" LFM2_KEYS "'intermediate_size': 12288, 'block_auto_adjust_ff_dim': true,"
                " 'block_ffn_dim_multiplier': 1, 'block_multiple_of': 256}",
        .aliases = "{" LFM2_ALIASES ", 'block_ff_dim': 'intermediate_size'}",
        LFM2_TRAITS,
    },
    {
        .type = "lfm2_moe",
        .keys = "{" LFM2_KEYS "'moe_intermediate_size': 1792, 'first_k_dense_replace': 2,"
                " 'num_experts': 32, 'num_experts_per_tok': 4, 'use_expert_bias': true,"
                " 'routed_scaling_factor': 1, 'norm_topk_prob': true}",
        .aliases = "{" LFM2_ALIASES ", 'num_dense_layers': 'first_k_dense_replace'}",
        LFM2_TRAITS,
        .experts = &LFM2_EXPERTS,
        .routing = ROUTING_SIGMOID,
    },
    {0},
};
