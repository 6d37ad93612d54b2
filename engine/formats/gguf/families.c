#include "engine/formats/gguf/families.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/family.h"

#define FACTORS (1U << ROPE_LLAMA3 | 1U << ROPE_LONG)
#define ALWAYS .renormalising = RENORMALISE_ALWAYS
#define NEVER .renormalising = RENORMALISE_NEVER
#define POST_NORM .mlp_norm = "post_attention_norm.weight"
#define LLAMA_LIKE ALWAYS, .interleaves = true, .scalings = FACTORS, .biases = true
#define QWEN_NEXT ALWAYS, POST_NORM, .predicts = true
#define QWEN_3_5 QWEN_NEXT, .tiles_values = true, .mrope = {11, 11, 10}
#define QWEN_VL ALWAYS, .deepstack = true, .mrope = {24, 20, 20}
#define GEMMA .activation = ACTIVATION_GELU_TANH, .trims_vocabulary = true
#define GEMMA_4                                                                                    \
    GEMMA, ALWAYS, .windows = WINDOWS_LISTED, .scalings = 1U << ROPE_PROPORTIONAL,                 \
                   .shared_layers = true, .plain_rope = true, .joins = "ffn_gate_up_exps",         \
                   .tokenizer = "gemma4"

#define INDEXED .predicts = true, .f32 = "indexer.proj"
#define NEMOTRON                                                                                   \
    .activation = ACTIVATION_RELU_SQUARED, .interleaves = true, .mlp_norm = "attn_norm.weight",    \
    .shared_width = true, .single_blocks = true, .biases = true
#define LFM2 ALWAYS, .leading_dense = true, .square_heads = true, .plain_rope = true

/* The first row that fits is taken. */
static const struct gguf_family FAMILIES[] = {
    {"llama", "llama", LLAMA_LIKE},
    {"mistral", "mistral3", "mistral3", LLAMA_LIKE},
    {"mistral", "llama", LLAMA_LIKE},
    {"mixtral", "llama", LLAMA_LIKE},
    {"ministral3", "mistral3", LLAMA_LIKE, .yarn_weights = true},
    {"mistral4", "mistral4", .joins = "ffn_gate_up_exps"},
    {"smollm3", "smollm3", .interleaves = true, .rope_interval = 4},
    {"granite", "granite", LLAMA_LIKE, .multipliers = true, .logit_scale = true},
    {"granitemoe", "granitemoe", LLAMA_LIKE, .multipliers = true, .logit_scale = true},
    {"qwen2", "qwen2", .square_heads = true},
    {"qwen3", "qwen3", ALWAYS},
    {"qwen2_moe", "qwen2moe", NEVER, .square_heads = true, .needs_head = true},
    {"qwen3_moe", "qwen3moe", ALWAYS},
    {"qwen3_vl_text", "qwen3vl", QWEN_VL},
    {"qwen3_vl_moe_text", "qwen3vlmoe", QWEN_VL},
    {"qwen3_next", "qwen3next", QWEN_NEXT},
    {"qwen3_5_text", "qwen35", QWEN_3_5, .joins = "attn_qkv_gate ssm_beta_alpha"},
    {"qwen3_5_moe_text", "qwen35moe", QWEN_3_5},
    {"qwen4_exp_text", "qwen4exp", QWEN_3_5, .sigmoid_gate = true, .unquantized = "indexer.?_proj",
     .joins = "attn_qkv_gate ssm_beta_alpha hc_attn_down_inject hc_ffn_down_inject"},
    {"olmoe", "olmoe", NEVER, .square_heads = true, .needs_head = true, .no_shared_keys = true},
    {"glm4", "glm4", ALWAYS},
    {"glm4_moe", "glm4moe", POST_NORM, .predicts = true},
    {"glm4_moe_lite", "deepseek2", .predicts = true},
    {"deepseek_v3", "deepseek2", .renormalising = RENORMALISE_BY_KEY},
    {"deepseek_v32", "deepseek32", INDEXED},
    {"glm_moe_dsa", "glm-dsa", INDEXED, .plain_rope = true},
    {"glm5_next_text", "glm5-next", INDEXED, .needs_head = true,
     .unquantized = "indexer.* ssm_[fg]_[ab] ssm_beta attn_kv_a_mqa",
     .eight_bits = "attn_q_[ab] nextn.eh_proj"},
    {"deepseek_v4", "deepseek4", .windows = WINDOWS_COMPRESSED, .needs_head = true},
    {"deepseek_v41_text", "deepseek41", .windows = WINDOWS_COMPRESSED, .needs_head = true},
    {"kimi_k3", "kimi-k3", .activation = ACTIVATION_SITU, .needs_head = true},
    {"nemotron_h", "nemotron_h", NEMOTRON, .dense_only = true},
    {"nemotron_h", "nemotron_h_moe", NEMOTRON, .predicts = true},
    {"lfm2", "lfm2", LFM2},
    {"lfm2_moe", "lfm2moe", LFM2},
    {"minimax_m2", "minimax-m2", ALWAYS, .needs_head = true},
    {"minimax_m3_vl_text", "minimax-m3", .activation = ACTIVATION_SWIGLU_OAI, .needs_head = true,
     .f32 = "indexer.*", .unquantized = "indexer.*"},
    {"mimo_v2_flash", "mimo2", ALWAYS, WINDOWS_LISTED, .leading_dense = true, .needs_head = true},
    {"laguna", "laguna", .windows = WINDOWS_LISTED, .shared_width = true, .yarn_weights = true},
    {"gemma3_text", "gemma3", GEMMA, .windows = WINDOWS_PERIODIC, .fixed_scale = true},
    {"gemma4_text", "gemma4", GEMMA_4},
    {"gemma4_unified_text", "gemma4", GEMMA_4},
    {"muse_glimmer_text", "muse-glimmer", .windows = WINDOWS_LISTED, .interleaves = true,
     .logit_scale = true, .needs_head = true, .windowed_rope = true, .post_epsilon = 1e-8F},
    {"gpt_oss", "gpt-oss", ALWAYS, WINDOWS_LISTED, ACTIVATION_SWIGLU_OAI, POST_NORM, .biases = true,
     .needs_head = true, .rounds_ramp = true},
    {"phi3", "phi3", .scalings = FACTORS, .square_heads = true},
};

static bool is_for(const struct gguf_family *row, const struct quench_model *model)
{
    return model->decoder && strcmp(row->type, model->decoder->family->type) == 0;
}

const struct gguf_family *gguf_family_of(const struct quench_model *model)
{
    for (const struct gguf_family *row = FAMILIES; row < FAMILIES + COUNT_OF(FAMILIES); row++)
        if (is_for(row, model) &&
            !(row->dense_only && decoder_last_with(model->decoder, OP_EXPERTS)) &&
            (!row->wrapper || strcmp(row->wrapper, model->info.architecture) == 0))
            return row;
    return NULL;
}

const struct gguf_family *gguf_family_named(const char *type, const char *architecture)
{
    for (const struct gguf_family *row = FAMILIES; row < FAMILIES + COUNT_OF(FAMILIES); row++)
        if (strcmp(row->type, type) == 0 && strcmp(row->architecture, architecture) == 0)
            return row;
    return NULL;
}

bool gguf_family_matches(const struct quench_model *model, const char *architecture)
{
    return model->decoder && gguf_family_named(model->decoder->family->type, architecture);
}

int gguf_full_layer(const struct decoder *decoder)
{
    int found = 0;
    for (int i = 0; i < decoder->layer_count; i++) {
        const struct attention *shape = decoder_attention(decoder, i),
                               *best = decoder_attention(decoder, found);
        if (shape->heads && (!shape->window || best->window || !best->heads))
            found = i;
    }
    return found;
}

enum mixer gguf_mixer(const struct decoder *decoder)
{
    const struct sublayer *last = decoder_last_with(decoder, OP_DELTA_RULE);
    if (!last)
        return decoder_last_with(decoder, OP_CONVOLVE) ? MIXER_CONVOLUTION : MIXER_NONE;
    const struct op *rule = sublayer_op(last, OP_DELTA_RULE);
    bool decays_by_channel = rule->weights[1].rows != rule->weights[0].rows;
    return !rule->in[2] ? MIXER_MAMBA : decays_by_channel ? MIXER_KDA : MIXER_DELTA_NET;
}

int64_t gguf_rotary_size(const struct quench_model *model)
{
    const struct decoder *decoder = model->decoder;
    int full = gguf_full_layer(decoder);
    int latent = decoder_find(decoder, full, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_KV_B);
    return latent == NONE
               ? decoder->ropes[0].width
               : decoder_attention(decoder, full)->cached - model->modules[latent].about.columns;
}

int64_t gguf_index_size(const struct decoder *decoder)
{
    const struct sublayer *last = decoder_last_with(decoder, OP_SELECT);
    return last->ops[sublayer_op(last, OP_SELECT)->in[1]].width;
}
