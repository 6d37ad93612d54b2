#include "engine/formats/gguf/names.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/architecture.h"
#include "engine/model/prediction.h"

#define OUTSIDE(role) QUENCH_BLOCK_NONE, role
#define ATTENTION(role) QUENCH_BLOCK_ATTENTION, role
#define MLP(role) QUENCH_BLOCK_MLP, role
#define ROUTED(role) QUENCH_BLOCK_EXPERTS, role
#define SHARED(role) QUENCH_BLOCK_SHARED_EXPERT, role
#define LAYER_INPUT(role) QUENCH_BLOCK_LAYER_INPUT, role

/* The first row that fits is taken. Small tensors have their whole names. */
static const struct stem {
    enum quench_block block;
    int role;
    const char *stem, *second;

    bool prediction; /* in a prediction layer, but in none of its blocks */
    bool roleless;   /* for NAMED: only if it has no role that STEMS could tell */
} STEMS[] = {
    {ROUTED(QUENCH_ROLE_GATE), .stem = "ffn_gate_exps"},
    {ROUTED(QUENCH_ROLE_UP), .stem = "ffn_up_exps"},
    {ROUTED(QUENCH_ROLE_DOWN), .stem = "ffn_down_exps"},
    {ROUTED(QUENCH_ROLE_GATE_UP), .stem = "ffn_gate_exps", "ffn_up_exps"},
    {SHARED(QUENCH_ROLE_GATE), .stem = "ffn_gate_shexp"},
    {SHARED(QUENCH_ROLE_UP), .stem = "ffn_up_shexp"},
    {SHARED(QUENCH_ROLE_DOWN), .stem = "ffn_down_shexp"},
    {SHARED(QUENCH_ROLE_SHARED_GATE), .stem = "ffn_gate_inp_shexp"},

    {OUTSIDE(QUENCH_ROLE_EMBEDDING), .stem = "token_embd"},
    {OUTSIDE(QUENCH_ROLE_HEAD), .stem = "output"},
    {OUTSIDE(QUENCH_ROLE_LAYER_EMBEDDING), .stem = "per_layer_token_embd"},
    {OUTSIDE(QUENCH_ROLE_LAYER_PROJECTION), .stem = "per_layer_model_proj"},
    {OUTSIDE(ROLE_LAYER_PROJECTION_NORM), .stem = "per_layer_proj_norm.weight"},
    {OUTSIDE(ROLE_INPUT_NORM), .stem = "output_norm.weight"},
    {OUTSIDE(QUENCH_ROLE_OTHER), "nextn.eh_proj", .prediction = true},
    {OUTSIDE(QUENCH_ROLE_EMBEDDING), "nextn.embed_tokens", .prediction = true},
    {OUTSIDE(QUENCH_ROLE_HEAD), "nextn.shared_head_head", .prediction = true},
    {OUTSIDE(ROLE_EMBEDDING_NORM), "nextn.enorm.weight", .prediction = true},
    {OUTSIDE(ROLE_HIDDEN_NORM), "nextn.hnorm.weight", .prediction = true},
    {OUTSIDE(ROLE_OUTPUT_NORM), "nextn.shared_head_norm.weight", .prediction = true},

    {ATTENTION(QUENCH_ROLE_BETA), .stem = "ssm_beta"},
    {ATTENTION(QUENCH_ROLE_ALPHA), .stem = "ssm_alpha"},
    {ATTENTION(ROLE_CONVOLUTION), .stem = "ssm_conv1d.weight"},
    {ATTENTION(ROLE_LOG_RATES), .stem = "ssm_a"},
    {ATTENTION(ROLE_STEP_BIASES), .stem = "ssm_dt.bias"},
    {ATTENTION(ROLE_STATE_NORM), .stem = "ssm_norm.weight"},

    {ATTENTION(QUENCH_ROLE_Q), .stem = "attn_q"},
    {ATTENTION(QUENCH_ROLE_K), .stem = "attn_k"},
    {ATTENTION(QUENCH_ROLE_V), .stem = "attn_v"},
    {ATTENTION(QUENCH_ROLE_QKV), .stem = "attn_qkv"},
    {ATTENTION(QUENCH_ROLE_Q_A), .stem = "attn_q_a"},
    {ATTENTION(QUENCH_ROLE_Q_B), .stem = "attn_q_b"},
    {ATTENTION(QUENCH_ROLE_KV_A), .stem = "attn_kv_a_mqa"},
    {ATTENTION(QUENCH_ROLE_KV_B), .stem = "attn_kv_b"},
    {ATTENTION(QUENCH_ROLE_ATTENTION_GATE), .stem = "attn_gate"},
    {ATTENTION(QUENCH_ROLE_O), .stem = "attn_output"},
    {ATTENTION(ROLE_INPUT_NORM), .stem = "attn_norm.weight"},
    {ATTENTION(ROLE_Q_NORM), .stem = "attn_q_norm.weight"},
    {ATTENTION(ROLE_K_NORM), .stem = "attn_k_norm.weight"},
    {ATTENTION(ROLE_Q_A_NORM), .stem = "attn_q_a_norm.weight"},
    {ATTENTION(ROLE_KV_A_NORM), .stem = "attn_kv_a_norm.weight"},
    {ATTENTION(ROLE_SINKS), .stem = "attn_sinks.weight"},
    {ATTENTION(ROLE_OUTPUT_NORM), .stem = "post_attention_norm.weight"},

    {MLP(QUENCH_ROLE_GATE), .stem = "ffn_gate"},
    {MLP(QUENCH_ROLE_UP), .stem = "ffn_up"},
    {MLP(QUENCH_ROLE_GATE_UP), .stem = "ffn_up"},
    {MLP(QUENCH_ROLE_DOWN), .stem = "ffn_down"},
    {MLP(QUENCH_ROLE_ROUTER), .stem = "ffn_gate_inp"},
    {MLP(ROLE_ROUTER_BIAS), .stem = "exp_probs_b.bias"},
    {MLP(ROLE_HASH_ROUTES), .stem = "ffn_gate_tid2eid.weight"},
    {MLP(ROLE_ROUTER_NORM), .stem = "ffn_gate_inp.scale"},
    {MLP(ROLE_EXPERT_SCALES), .stem = "ffn_down_exps.scale"},
    {MLP(ROLE_INPUT_NORM), .stem = "ffn_norm.weight"},
    {MLP(ROLE_OUTPUT_NORM), .stem = "post_ffw_norm.weight"},
    {MLP(ROLE_DENSE_OUTPUT_NORM), .stem = "post_ffw_norm_1.weight"},
    {MLP(ROLE_EXPERTS_INPUT_NORM), .stem = "pre_ffw_norm_2.weight"},
    {MLP(ROLE_EXPERTS_OUTPUT_NORM), .stem = "post_ffw_norm_2.weight"},
    {MLP(ROLE_LAYER_SCALE), .stem = "layer_output_scale.weight"},

    {LAYER_INPUT(QUENCH_ROLE_LAYER_EMBEDDING), .stem = "per_layer_token_embd"},
    {LAYER_INPUT(QUENCH_ROLE_GATE), .stem = "inp_gate"},
    {LAYER_INPUT(QUENCH_ROLE_DOWN), .stem = "proj"},
    {LAYER_INPUT(ROLE_OUTPUT_NORM), .stem = "post_norm.weight"},
    {LAYER_INPUT(ROLE_LAYER_SCALE), .stem = "layer_output_scale.weight"},
};

/* Those that their role does not tell apart, by how the source's name ends. These go first. */
static const struct {
    const char *ending;
    struct stem row;
} NAMED[] = {
    /* Recurrent mixers */
    {".in_proj_qkvz", {.stem = "attn_qkv", "attn_gate"}},
    {".in_proj_ba", {.stem = "ssm_ba"}},
    {".linear_attn.out_proj", {.stem = "ssm_out"}},
    {".q_conv1d", {.stem = "ssm_conv1d_q.weight"}},
    {".k_conv1d", {.stem = "ssm_conv1d_k.weight"}},
    {".v_conv1d", {.stem = "ssm_conv1d_v.weight"}},
    {".f_a_proj", {.stem = "ssm_f_a"}},
    {".f_b_proj", {.stem = "ssm_f_b"}},
    {".g_a_proj", {.stem = "ssm_g_a"}},
    {".g_b_proj", {.stem = "ssm_g_b"}},
    {".self_attn.g_proj", {.stem = "ssm_g", .roleless = true}},
    {".mixer.in_proj", {.stem = "ssm_in"}},
    {".mixer.conv1d.bias", {.stem = "ssm_conv1d.bias"}},
    {".mixer.D", {.stem = "ssm_d"}},
    {".mixer.out_proj", {.stem = "ssm_out"}},
    {".conv.in_proj", {.stem = "shortconv.in_proj"}},
    {".conv.conv", {.stem = "shortconv.conv.weight"}},
    {".conv.conv.bias", {.stem = "shortconv.conv.bias"}},
    {".conv.out_proj", {.stem = "shortconv.out_proj"}},
    /* DeepSeek V4's attention */
    {".attn.wkv", {.stem = "attn_kv"}},
    {".wo_a", {.stem = "attn_output_a"}},
    {".wo_b", {.stem = "attn_output_b"}},
    {".attn.compressor.wkv", {.stem = "attn_compressor_kv"}},
    {".attn.compressor.wgate", {.stem = "attn_compressor_gate"}},
    {".attn.compressor.ape", {.stem = "attn_compressor_ape.weight"}},
    {".attn.compressor.norm", {.stem = "attn_compressor_norm.weight"}},
    {".indexer.compressor.wkv", {.stem = "indexer_compressor_kv"}},
    {".indexer.compressor.wgate", {.stem = "indexer_compressor_gate"}},
    {".indexer.compressor.ape", {.stem = "indexer_compressor_ape.weight"}},
    {".indexer.compressor.norm", {.stem = "indexer_compressor_norm.weight"}},
    {".bias_vl", {.stem = "exp_probs_b_vl.bias"}},
    /* Indexers */
    {".indexer.wq_b", {.stem = "indexer.attn_q_b"}},
    {".indexer.wk", {.stem = "indexer.attn_k"}},
    {".indexer.weights_proj", {.stem = "indexer.proj"}},
    {".indexer.k_norm", {.stem = "indexer.k_norm.weight"}},
    {".indexer.k_norm.bias", {.stem = "indexer.k_norm.bias"}},
    {".index_kpool_compress_gate", {.stem = "indexer_compressor_gate.weight"}},
    {".index_kpool_compress_ape", {.stem = "indexer_compressor_ape.weight"}},
    {".index_qk_proj", {.stem = "indexer.q_proj", "indexer.k_proj"}},
    {".indexer.q_layernorm", {.stem = "indexer.q_norm.weight"}},
    {".indexer.k_layernorm", {.stem = "indexer.k_norm.weight"}},
    {".index_q_proj", {.stem = "indexer.q_proj"}},
    {".index_k_proj", {.stem = "indexer.k_proj"}},
    {".index_q_norm", {.stem = "indexer.q_norm.weight"}},
    {".index_k_norm", {.stem = "indexer.k_norm.weight"}},
    /* Streams */
    {".attn_hyper_connection.hc_norm", {.stem = "hc_attn_norm.weight"}},
    {".attn_hyper_connection.input_mix_weight_down", {.stem = "hc_attn_down"}},
    {".attn_hyper_connection.input_mix_weight_up", {.stem = "hc_attn_up"}},
    {".attn_hyper_connection.block_inject_weight", {.stem = "hc_attn_inject"}},
    {".mlp_hyper_connection.hc_norm", {.stem = "hc_ffn_norm.weight"}},
    {".mlp_hyper_connection.input_mix_weight_down", {.stem = "hc_ffn_down"}},
    {".mlp_hyper_connection.input_mix_weight_up", {.stem = "hc_ffn_up"}},
    {".mlp_hyper_connection.block_inject_weight", {.stem = "hc_ffn_inject"}},
    {".hyper_connection_mixer.hc_norm", {.stem = "nextn.hc_head_norm.weight", .prediction = true}},
    {".hyper_connection_mixer.input_mix_weight_down",
     {.stem = "nextn.hc_head_down", .prediction = true}},
    {".hyper_connection_mixer.input_mix_weight_up",
     {.stem = "nextn.hc_head_up", .prediction = true}},
    {".hyper_connection_mixer.hc_norm", {.stem = "output_hc_norm.weight"}},
    {".hyper_connection_mixer.input_mix_weight_down", {.stem = "output_hc_down"}},
    {".hyper_connection_mixer.input_mix_weight_up", {.stem = "output_hc_up"}},
    {".hc_attn_fn", {.stem = "hc_attn_fn.weight"}},
    {".hc_attn_base", {.stem = "hc_attn_base.weight"}},
    {".hc_attn_scale", {.stem = "hc_attn_scale.weight"}},
    {".hc_ffn_fn", {.stem = "hc_ffn_fn.weight"}},
    {".hc_ffn_base", {.stem = "hc_ffn_base.weight"}},
    {".hc_ffn_scale", {.stem = "hc_ffn_scale.weight"}},
    {".hc_head_fn", {.stem = "output_hc_fn.weight"}},
    {".hc_head_base", {.stem = "output_hc_base.weight"}},
    {".hc_head_scale", {.stem = "output_hc_scale.weight"}},
    {".self_attention_res_proj", {.stem = "attn_res_score.weight"}},
    {".mlp_res_proj", {.stem = "ffn_res_score.weight"}},
    {".output_attn_res_proj", {.stem = "output_res_score.weight"}},
    /* The n-gram layer */
    {".engram.wkv", {.stem = "engram_kv"}},
    {".engram.k_weight", {.stem = "engram_gate.weight"}},
    {".ple.key_proj", {.stem = "ple_key"}},
    {".ple.value_proj", {.stem = "ple_value"}},
    {".ple.norm_key", {.stem = "ple_norm_key.weight"}},
    {".ple.norm_query", {.stem = "ple_norm_query.weight"}},
    {".ple.norm_conv", {.stem = "ple_norm_conv.weight"}},
    {".ple.conv1d", {.stem = "ple_conv1d.weight"}},
    /* Latent experts, and LFM2's last norm */
    {".routed_expert_down_proj", {.stem = "ffn_routed_down"}},
    {".routed_expert_norm", {.stem = "ffn_routed_norm.weight"}},
    {".routed_expert_up_proj", {.stem = "ffn_routed_up"}},
    {".fc1_latent_proj", {.stem = "ffn_latent_down"}},
    {".fc2_latent_proj", {.stem = "ffn_latent_up"}},
    {".embedding_norm", {.stem = "token_embd_norm.weight"}},
};

/* The first, the second, and the two together. */
static const char *const JOINS[][3] = {{"attn_qkv", "attn_gate", "attn_qkv_gate"},
                                       {"ssm_beta", "ssm_alpha", "ssm_beta_alpha"},
                                       {"hc_attn_down", "hc_attn_inject", "hc_attn_down_inject"},
                                       {"hc_ffn_down", "hc_ffn_inject", "hc_ffn_down_inject"},
                                       {"ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"}};

static const struct stem *find_stem(enum quench_block block, int role, int layer, const char *name)
{
    static const struct stem none = {0};
    bool prediction = block == QUENCH_BLOCK_NONE && layer != NONE;
    for (int i = 0; block != QUENCH_BLOCK_EXPERTS && i < COUNT_OF(NAMED); i++)
        if (string_ends_with(name, NAMED[i].ending) && (prediction || !NAMED[i].row.prediction) &&
            (role == QUENCH_ROLE_OTHER || !NAMED[i].row.roleless))
            return &NAMED[i].row;
    for (const struct stem *row = STEMS; row < STEMS + COUNT_OF(STEMS); row++)
        if (row->role == role && row->block == block && row->prediction == prediction)
            return row;
    return &none;
}

struct gguf_name gguf_name(int layer, const char *stem, const char *suffix)
{
    struct gguf_name name;
    if (layer == NONE)
        snprintf(name.text, sizeof name.text, "%s%s", stem, suffix);
    else
        snprintf(name.text, sizeof name.text, "blk.%d.%s%s", layer, stem, suffix);
    return name;
}

const char *gguf_module_stem(const struct quench_module *module)
{
    if (module->extra && module->layer == NONE)
        return NULL;
    return find_stem(module->block, module->role, module->layer, module->name)->stem;
}

const char *gguf_second_stem(const struct quench_module *module)
{
    return find_stem(module->block, module->role, module->layer, module->name)->second;
}

struct gguf_name gguf_module_name(const struct quench_module *module)
{
    const char *stem = gguf_module_stem(module);
    int layer = module->role == QUENCH_ROLE_LAYER_EMBEDDING ? NONE : module->layer;
    return stem ? gguf_name(layer, stem, ".weight") : (struct gguf_name){""};
}

struct gguf_name gguf_vector_name(const struct gguf_family *family, const struct weight *weight,
                                  int layer)
{
    char name[WEIGHT_NAME_SIZE] = "";
    if (weight->name)
        weight_name(weight, ".", NONE, NONE, name);
    const char *stem = find_stem(weight->block, weight->role, layer, name)->stem;
    assert(stem);
    bool renamed = family->mlp_norm && strcmp(stem, "ffn_norm.weight") == 0;
    return gguf_name(layer, renamed ? family->mlp_norm : stem, "");
}

static bool has_stem(const struct quench_model *model, int module, const char *stem)
{
    const char *own = module >= 0 && module < model->info.module_count
                          ? gguf_module_stem(&model->modules[module].about)
                          : NULL;
    return own && strcmp(own, stem) == 0;
}

struct gguf_join gguf_join_of(const struct quench_model *model, int module)
{
    const struct gguf_family *family = gguf_family_of(model);
    const char *own = family ? gguf_module_stem(&model->modules[module].about) : NULL;
    for (int i = 0; own && i < COUNT_OF(JOINS); i++) {
        bool first = strcmp(own, JOINS[i][0]) == 0;
        if (!first && strcmp(own, JOINS[i][1]) != 0)
            continue;
        for (int other = module - 1; other <= module + 1; other += 2)
            if (has_stem(model, other, JOINS[i][first]))
                return (struct gguf_join){JOINS[i][2], first ? module : other,
                                          first ? other : module,
                                          family->joins && strstr(family->joins, JOINS[i][2])};
    }
    return (struct gguf_join){0};
}

bool gguf_is_column_half(const struct quench_module *module)
{
    return module->extra && module->block == QUENCH_BLOCK_NONE &&
           (string_ends_with(module->name, ".fc_embedding") ||
            string_ends_with(module->name, ".fc_hidden"));
}

/* Each of K key heads has R value heads of D channels. */
static struct permutation delta_net_order(const struct quench_model *model, const struct op *rule,
                                          int role)
{
    int64_t heads = rule->weights[0].rows, keys = rule->heads.count, each = heads / keys;
    int64_t size = rule->width / heads;
    if (role == QUENCH_ROLE_QKV && model->decoder->family->fused_qkvz)
        return (struct permutation){keys, 4, size, .sizes = {1, 1, each, each}};
    if (!gguf_family_of(model)->tiles_values || keys == 1 || each == 1)
        return (struct permutation){0};
    switch (role) {
    case QUENCH_ROLE_QKV:
    case ROLE_CONVOLUTION:
        return (struct permutation){keys, each, size, .first = 2 * keys * rule->heads.size};
    case QUENCH_ROLE_ATTENTION_GATE:
        return (struct permutation){keys, each, .unit = size};
    case QUENCH_ROLE_BETA:
    case QUENCH_ROLE_ALPHA:
    case ROLE_LOG_RATES:
    case ROLE_STEP_BIASES:
        return (struct permutation){keys, each, .unit = 1};
    default:
        return (struct permutation){0};
    }
}

struct permutation gguf_row_order(const struct quench_model *model, int layer, int role)
{
    const struct decoder *decoder = model->decoder;
    if (layer == NONE || role == QUENCH_ROLE_OTHER || role == QUENCH_ROLE_GATE ||
        role == QUENCH_ROLE_UP || role == QUENCH_ROLE_DOWN || !gguf_family_of(model))
        return (struct permutation){0};
    if (layer >= decoder->layer_count)
        layer = prediction_sublayer(decoder, 0)->layer;
    const struct op *rule = decoder_op(decoder, layer, OP_DELTA_RULE);
    if (rule->kind)
        return delta_net_order(model, rule, role);
    if ((role == QUENCH_ROLE_Q || role == QUENCH_ROLE_K) && gguf_family_of(model)->interleaves)
        return (struct permutation){2, decoder_attention(decoder, layer)->head_size / 2, .unit = 1};
    int experts = role == QUENCH_ROLE_GATE_UP
                      ? decoder_find(decoder, layer, QUENCH_BLOCK_EXPERTS, role)
                      : NONE;
    if (experts != NONE) /* rows of gate and up in turn */
        return (struct permutation){model->modules[experts].about.rows / 2, 2, .unit = 1};
    return (struct permutation){0};
}

/* The columns of linear attention's output projection follow the rows of its gate. */
struct permutation gguf_column_order(const struct quench_model *model, int module)
{
    const struct quench_module *about = &model->modules[module].about;
    return about->role == QUENCH_ROLE_O
               ? gguf_row_order(model, about->layer, QUENCH_ROLE_ATTENTION_GATE)
               : (struct permutation){0};
}
