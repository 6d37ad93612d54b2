/* config.json from a GGUF file's keys and tensors: the inverse of gguf/metadata.c. */
#include "engine/base/floats.h"
#include "engine/base/folder.h"
#include "engine/formats/gguf_source/reading.h"
#include "engine/model/architecture.h"

#define EPSILON "attention.layer_norm_rms_epsilon"

enum { SAMPLED_GAINS = 256 };

/* The first row that fits is taken. */
static const struct model_kind {
    const char *architecture, *type, *class; /* the class has "ForCausalLM" after it */
    const char *experts;                     /* its key for their number, if not num_experts */
    const char *sign;                        /* optional: a key that the file must have */
    const char *splitter;                    /* optional: its tokenizer.ggml.pre */
} KINDS[] = {
    {"llama", "mixtral", "Mixtral", "num_local_experts", .sign = "expert_count"},
    {"llama", "llama", .class = "Llama"},
    {"mistral3", "ministral3", .class = "Ministral3"},
    {"mistral4", "mistral4", "Mistral4", .experts = "n_routed_experts"},
    {"smollm3", "smollm3", .class = "SmolLM3"},
    {"granite", "granite", .class = "Granite"},
    {"granitemoe", "granitemoe", "GraniteMoe", .experts = "num_local_experts"},
    {"qwen2", "qwen2", .class = "Qwen2"},
    {"qwen3", "qwen3", .class = "Qwen3"},
    {"qwen2moe", "qwen2_moe", .class = "Qwen2Moe"},
    {"qwen3moe", "qwen3_moe", .class = "Qwen3Moe"},
    {"qwen3vl", "qwen3_vl_text", .class = "Qwen3VL"},
    {"qwen3vlmoe", "qwen3_vl_moe_text", .class = "Qwen3VLMoe"},
    {"qwen3next", "qwen3_next", .class = "Qwen3Next"},
    {"qwen35", "qwen3_5_text", .class = "Qwen3_5"},
    {"qwen35moe", "qwen3_5_moe_text", .class = "Qwen3_5Moe"},
    {"qwen4exp", "qwen4_exp_text", .class = "Qwen4Exp"},
    {"olmoe", "olmoe", .class = "Olmoe"},
    {"glm4", "glm4", .class = "Glm4"},
    {"glm4moe", "glm4_moe", "Glm4Moe", .experts = "n_routed_experts"},
    {"deepseek2", "glm4_moe_lite", "Glm4MoeLite", "n_routed_experts", .splitter = "glm4"},
    {"deepseek2", "glm4_moe_lite", "Glm4MoeLite", "n_routed_experts",
     .sign = "nextn_predict_layers"},
    {"deepseek2", "deepseek_v3", "DeepseekV3", .experts = "n_routed_experts"},
    {"deepseek32", "deepseek_v32", "DeepseekV32", .experts = "n_routed_experts"},
    {"glm-dsa", "glm_moe_dsa", "GlmMoeDsa", .experts = "n_routed_experts"},
    {"glm5-next", "glm5_next_text", "Glm5Next", .experts = "n_routed_experts"},
    {"deepseek4", "deepseek_v4", "DeepseekV4", .experts = "n_routed_experts"},
    {"deepseek41", "deepseek_v41_text", "DeepseekV41", .experts = "n_routed_experts"},
    {"kimi-k3", "kimi_k3", .class = "KimiLinear"},
    {"nemotron_h", "nemotron_h", .class = "NemotronH"},
    {"nemotron_h_moe", "nemotron_h", "NemotronH", .experts = "n_routed_experts"},
    {"minimax-m3", "minimax_m3_vl_text", "MiniMaxM3Sparse", .experts = "num_local_experts"},
    {"mimo2", "mimo_v2_flash", "MiMoV2Flash", .experts = "n_routed_experts"},
    {"laguna", "laguna", .class = "Laguna"},
    {"minimax-m2", "minimax_m2", "MiniMaxM2", .experts = "num_local_experts"},
    {"lfm2", "lfm2", .class = "Lfm2"},
    {"lfm2moe", "lfm2_moe", .class = "Lfm2Moe"},
    {"gemma3", "gemma3_text", .class = "Gemma3"},
    {"gemma4", "gemma4_text", .class = "Gemma4"},
    {"muse-glimmer", "muse_glimmer_text", .class = "MuseGlimmer"},
    {"gpt-oss", "gpt_oss", "GptOss", .experts = "num_local_experts"},
    {"phi3", "phi3", .class = "Phi3"},
};

/* config.json's key, the file's, and where llama.cpp has one the value of an absent key. */
static const struct {
    const char *own, *key;
    int absent;
} RENAMED[] = {
    {"hidden_size", "embedding_length", NONE},
    {"max_position_embeddings", "context_length", NONE},
    {"final_logit_softcapping", "final_logit_softcapping", NONE},
    {"attention_multiplier", "attention.scale", NONE},
    {"embedding_multiplier", "embedding_scale", NONE},
    {"residual_multiplier", "residual_scale", NONE},
    {"logits_scaling", "logit_scale", NONE},
    {"output_multiplier", "logit_scale", NONE},
    {"clip_qkv", "attention.clamp_kqv", NONE},
    {"kv_lora_rank", "attention.kv_lora_rank", NONE},
    {"qk_rope_head_dim", "rope.dimension_count", NONE},
    {"num_experts_per_tok", "expert_used_count", NONE},
    {"top_k_experts", "expert_used_count", NONE},
    {"first_k_dense_replace", "leading_dense_block_count", 0},
    {"n_group", "expert_group_count", 1},
    {"topk_group", "expert_group_used_count", 1},
    {"num_kv_shared_layers", "attention.shared_kv_layers", 0},
    {"hidden_size_per_layer_input", "embedding_length_per_layer_input", 0},
    {"rotary_dim", "rope.dimension_count", NONE},
};

/* No key says it. But norms are stored in F32, and so keep the digits of the original's type. */
static const char *float_type(struct reading *self, const struct gguf_tensor *embedding)
{
    if (embedding->type == GGUF_F32 || embedding->type == GGUF_BF16)
        return embedding->type == GGUF_F32 ? "float32" : "bfloat16";
    float gains[SAMPLED_GAINS];
    bool brain = true, half = true;
    for (int64_t i = read_vector(self, NONE, "output_norm.weight", gains, SAMPLED_GAINS); i--;) {
        brain &= bf16_to_float(float_to_bf16(gains[i])) == gains[i];
        half &= f16_to_float(float_to_f16(gains[i])) == gains[i];
    }
    bool overflows = self->family->scaled_embedding; /* Gemma's activations do, in F16 */
    return !brain && !overflows && (half || embedding->type == GGUF_F16) ? "float16" : "bfloat16";
}

static bool is_windowed(const struct reading *self, int layer)
{
    const char *key = "attention.sliding_window_pattern";
    if (!self->traits->windows || !of_layer(self, "attention.sliding_window", 0, 0))
        return false;
    if (json_is_array(json_object_get(self->keys, key)))
        return of_layer(self, key, layer, 0);
    if (self->traits->windows == WINDOWS_COMPRESSED)
        return true;
    int usual = self->family->windows == WINDOW_EVEN      ? 2
                : self->family->windows == WINDOW_PATTERN ? 6
                                                          : 4;
    int64_t period = of_layer(self, key, 0, usual);
    bool full_first = self->family->windows == WINDOW_LATE; /* Laguna's periods start so */
    return !period || (layer + !full_first) % period;
}

static const char *layer_type(const struct reading *self, int layer)
{
    return tensor_of(self, layer, "shortconv.conv.weight") ? "conv"
           : tensor_of(self, layer, "ssm_a")               ? "linear_attention"
           : is_windowed(self, layer)                      ? "sliding_attention"
           : tensor_of(self, layer, "indexer.q_proj.weight") &&
                   family_reads(self, "index_block_size")
               ? "indexed_attention"
           : tensor_of(self, layer, "attn_output.weight")  ? "full_attention"
           : tensor_of(self, layer, "ffn_gate_inp.weight") ? "moe"
                                                           : "mlp";
}

/* Gives the last layer with full attention. */
static int put_layer_types(struct reading *self)
{
    json_t *types = json_array(), *thetas = json_array(), *heads = json_array();
    int full = 0;
    for (int i = 0; i < self->layers; i++) {
        const char *type = layer_type(self, i);
        full = name_matches(type, "full_attention indexed_attention") ? i : full;
        append(self, types, json_string(type));
        append(self, thetas,
               json_real(is_windowed(self, i) ? real(self, "rope.freq_base", 1e4) : 0));
        append(self, heads, json_integer(of_layer(self, "attention.head_count", i, 0)));
    }
    /* Where all layers are alike, their type has had several names. */
    if (self->traits->windows == WINDOWS_COMPRESSED ||
        (family_reads(self, "kv_lora_rank") && !self->family->linear_attention))
        json_decref(types);
    else
        put(self, self->traits->single_blocks ? "layers_block_type" : "layer_types", types);
    put(self, "layer_rope_theta", thetas);
    put(self, "num_attention_heads_per_layer", heads);
    int64_t window = self->traits->windows ? of_layer(self, "attention.sliding_window", 0, 0) : 0;
    if (window || !self->traits->windows)
        put(self, "sliding_window", window ? json_integer(window) : json_null());
    return full;
}

/* Gemma 4's windowed layers have the usual heads, and the full ones their own. */
static void put_shared_layers(struct reading *self, int full, int64_t size)
{
    int first_full = 0, windowed = 0;
    while (first_full < full && is_windowed(self, first_full))
        first_full++;
    while (windowed + 1 < self->layers && !is_windowed(self, windowed))
        windowed++;
    put_integer(self, "global_head_dim", size);
    put_integer(self, "head_dim", of_layer(self, "attention.key_length_swa", 0, size));
    put_integer(self, "num_key_value_heads",
                of_layer(self, "attention.head_count_kv", windowed, 0));
    put_integer(self, "num_global_key_value_heads",
                of_layer(self, "attention.head_count_kv", full, 0));
    put(self, "attention_k_eq_v", json_boolean(!tensor_of(self, first_full, "attn_v.weight")));
    put(self, "use_double_wide_mlp",
        json_boolean(of_layer(self, "feed_forward_length", self->layers - 1, 0) >
                     of_layer(self, "feed_forward_length", 0, 0)));
}

/* Gives the size of a head. */
static int64_t put_attention(struct reading *self, int full)
{
    enum { LAYERS_OF_27B = 62 }; /* see query_gain in contents.c */
    int64_t heads = of_layer(self, "attention.head_count", full, 0);
    int64_t share = of_layer(self, "embedding_length", 0, 0) / max64(heads, 1);
    int64_t size = of_layer(self, "attention.key_length", 0, share);
    bool latent = family_reads(self, "kv_lora_rank");
    put_integer(self, "num_attention_heads", heads);
    put_integer(self, "num_key_value_heads",
                latent ? heads : of_layer(self, "attention.head_count_kv", full, heads));
    int64_t rank = of_layer(self, "attention.q_lora_rank", 0, 0);
    put(self, "q_lora_rank", rank ? json_integer(rank) : json_null());
    put_integer(self, "v_head_dim",
                of_layer(self, "attention.value_length_mla", 0,
                         of_layer(self, "attention.value_length", 0, size)));
    put(self, "attention_value_scale", json_real(real(self, "attention.value_scale", 1)));
    put(self, "gating",
        json_string(size_of(self, full, "attn_gate.weight", 1) == heads ? "per-head"
                                                                        : "per-element"));
    if (latent) {
        put_integer(self, "qk_nope_head_dim",
                    of_layer(self, "attention.key_length_mla", 0, size) -
                        of_layer(self, "rope.dimension_count", 0, 0));
    } else {
        put_integer(self, "head_dim", size);
    }
    if (self->traits->shared_layers)
        put_shared_layers(self, full, size);
    put_integer(self, "query_pre_attn_scalar", self->layers == LAYERS_OF_27B ? share : size);
    bool biased = tensor_of(self, full, "attn_q.bias");
    put(self, "attention_bias", json_boolean(biased));
    put(self, "qkv_bias", json_boolean(biased));
    put(self, "use_qk_norm", json_boolean(tensor_of(self, full, "attn_q_norm.weight")));
    float gain;
    if (read_vector(self, 0, "attn_q_norm.weight", &gain, 1))
        put(self, "qk_scale_factor", json_of_float(gain));
    return size;
}

/* llama.cpp has one for each layer, and a config one for all. */
static void put_clamp(struct reading *self)
{
    json_t *all = json_object_get(self->keys, "swiglu_clamp_exp"), *first = json_array_get(all, 0);
    const json_t *shared = json_object_get(self->keys, "swiglu_clamp_shexp");
    for (size_t i = 0; first && i < (size_t)self->layers; i++)
        require(self,
                json_equal(json_array_get(all, i), first) &&
                    (!shared || json_equal(json_array_get(shared, i), first)),
                "has a swiglu_clamp that differs by layer");
    first = first ? first : all;
    if (self->traits->activation == ACTIVATION_SILU)
        put(self, "swiglu_limit", json_number_value(first) > 0 ? json_incref(first) : json_null());
}

static void put_mlps(struct reading *self, const struct model_kind *kind)
{
    json_t *types = json_array();
    int sparse = 0, first_dense = NONE;
    for (int i = self->layers - 1; i >= 0; i--)
        first_dense = tensor_of(self, i, "ffn_down.weight") ? i : first_dense;
    for (int i = 0; i < self->layers; i++) {
        bool routes = tensor_of(self, i, "ffn_down_exps.weight");
        append(self, types, json_string(routes ? "sparse" : "dense"));
        sparse = routes ? i : sparse;
    }
    if (self->traits->windows == WINDOWS_COMPRESSED) /* where they would tell hashed routes */
        json_decref(types);
    else
        put(self, "mlp_layer_types", types);
    int64_t width = size_of(self, sparse, "ffn_down_exps.weight", 0),
            shared = size_of(self, sparse, "ffn_down_shexp.weight", 0);
    int64_t dense = of_layer(self, "feed_forward_length", (int)max64(first_dense, 0), 0);
    bool alike = width && !family_reads(self, "moe_intermediate_size");
    put_integer(self, "intermediate_size", alike || !dense ? width : dense);
    if (first_dense != NONE)
        put_integer(self, "dense_intermediate_size",
                    size_of(self, first_dense, "ffn_down.weight", 0));
    put(self, "mlp_bias", json_boolean(tensor_of(self, 0, "ffn_up.bias")));
    put(self, "block_auto_adjust_ff_dim", json_false());
    put(self, "enable_moe_block", json_boolean(width));
    if (!width)
        return;
    copy(self, self->config, name_or(kind->experts, "num_experts"), "expert_count");
    int64_t latent = size_of(self, sparse, "ffn_down_exps.weight", 1);
    if (tensor_of(self, sparse, "ffn_latent_down.weight") ||
        tensor_of(self, sparse, "ffn_routed_down.weight"))
        put_integer(self, "moe_latent_size", latent);
    put_clamp(self);
    require(self,
            real(self, "activation.situ_beta", SITU_BETA) == SITU_BETA &&
                real(self, "activation.situ_linear_beta", SITU_UP_BETA) == SITU_UP_BETA,
            "has an activation that quench does not compute");
    put(self, "routed_scaling_factor", json_real(real(self, "expert_weights_scale", 1)));
    put_integer(self, "moe_intermediate_size", width);
    put_integer(self, "shared_expert_intermediate_size", shared);
    put_integer(self, "n_shared_experts", shared / width);
    put(self, "norm_topk_prob",
        json_boolean(self->traits->renormalising == RENORMALISE_BY_KEY
                         ? of_layer(self, "expert_weights_norm", 0, 0)
                         : self->traits->renormalising == RENORMALISE_ALWAYS));
}

/* ---- The whole ---- */

/* `path` is "key" or "object.key". */
static void set_path(struct reading *self, const char *path, json_t *value)
{
    const char *dot = strchr(path, '.');
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(path, "."), path);
    if (dot && !json_object_get(self->config, name))
        set(self, self->config, name, json_object());
    set(self, dot ? json_object_get(self->config, name) : self->config, dot ? dot + 1 : path,
        json_incref(value));
}

/* Other tools know some keys only by the family's own names, and read those that quench assumes. */
static void put_other_names(struct reading *self)
{
    json_t *aliases = settings_parse(self->family->aliases),
           *only = settings_parse(self->family->only), *value;
    const char *path;
    if ((!aliases || !only) && self->status == QUENCH_OK)
        self->status = FAIL_MEMORY(self->error);
    json_object_foreach(aliases, path, value)
    {
        json_t *usual = json_object_get(self->config, json_string_value(value));
        if (usual)
            set_path(self, path, usual);
    }
    json_object_foreach(only, path, value)
    {
        if (!json_is_null(value) && !json_object_get(self->config, path))
            set_path(self, path, value);
    }
    json_decref(aliases);
    json_decref(only);
}

static void put_all(struct reading *self, const struct model_kind *kind)
{
    const struct gguf_tensor *embedding = tensor_of(self, NONE, "token_embd.weight");
    int64_t ahead = of_layer(self, "nextn_predict_layers", 0, 0);
    int64_t layers = of_layer(self, "block_count", 0, 0) - ahead;
    require(self, layers > 0 && layers + ahead <= MOST_LAYERS, "has no usable block_count");
    require(self, of_layer(self, "attention.causal", 0, 1), "has attention in both directions");
    json_t *epsilon = config_first(self->keys, self->traits->single_blocks ? EPSILON
                                                   " attention.layer_norm_epsilon"
                                                                           : EPSILON);
    require(self, epsilon, "has no " EPSILON);
    if (!require(self, embedding, "has no token_embd.weight") || !embedding)
        return;
    self->layers = (int)layers;
    set(self, self->config, "architectures", json_pack("[s+]", kind->class, "ForCausalLM"));
    set(self, self->config, "model_type", json_string(kind->type));
    set(self, self->config, "dtype", json_string(float_type(self, embedding)));
    set(self, self->config, "torch_dtype", json_incref(json_object_get(self->config, "dtype")));
    put_integer(self, "num_hidden_layers", layers);
    put(self, "rms_norm_eps", json_incref(epsilon));
    put_integer(self, "vocab_size", embedding->shape[1]);
    put_integer(self, "vocab_size_per_layer_input", embedding->shape[1]);
    put(self, "tie_word_embeddings", json_boolean(!tensor_of(self, NONE, "output.weight")));
    if (self->traits->predicts)
        set(self, self->config,
            self->family->prediction_apart ? "mtp_num_hidden_layers" : "num_nextn_predict_layers",
            json_integer(tensor_of(self, self->layers, "nextn.eh_proj.weight") ? ahead : 0));
    else
        put_integer(self, "num_nextn_predict_layers", 0);
    put(self, "final_logit_softcapping", json_null());
    for (int i = 0; i < COUNT_OF(RENAMED); i++) {
        json_t *value = json_object_get(self->keys, RENAMED[i].key);
        if (value || RENAMED[i].absent != NONE)
            put(self, RENAMED[i].own, value ? json_incref(value) : json_integer(RENAMED[i].absent));
    }
    put_mlps(self, kind);
    gguf_config_put_rope(self, put_attention(self, put_layer_types(self)));
    static const char *const ids[][2] = {{"bos_token_id", "tokenizer.ggml.bos_token_id"},
                                         {"eos_token_id", "tokenizer.ggml.eos_token_id"},
                                         {"pad_token_id", "tokenizer.ggml.padding_token_id"}};
    for (int i = 0; i < COUNT_OF(ids); i++) {
        int64_t id = gguf_integer(self->gguf, ids[i][1], NONE);
        set(self, self->config, ids[i][0],
            id >= 0 && id < embedding->shape[1] ? json_integer(id) : json_null());
    }
    gguf_config_put_mixers(self);
    put_other_names(self);
}

static enum quench_status read_config(struct reading *self)
{
    const char *architecture = gguf_text(self->gguf, "general.architecture", "");
    const char *path = self->gguf->parts[0].path;
    const char *type = gguf_text(self->gguf, "general.type", "model");
    if (!*architecture || strcmp(type, "model") != 0 || strcmp(architecture, "clip") == 0)
        return FAIL_INPUT(self->error,
                          "%s holds no language model (its general.type is \"%.40s\", and its "
                          "general.architecture \"%.40s\"): give the model's own file",
                          path, type, architecture);
    char prefix[64];
    snprintf(prefix, sizeof prefix, "%.60s.", architecture);
    TRY(gguf_keys_as_json(self->gguf, prefix, self->keys, self->error));
    for (const struct model_kind *kind = KINDS; kind < KINDS + COUNT_OF(KINDS); kind++) {
        if (strcmp(kind->architecture, architecture) != 0 ||
            (kind->sign && !of_layer(self, kind->sign, 0, 0)) ||
            (kind->splitter &&
             strcmp(kind->splitter, gguf_text(self->gguf, "tokenizer.ggml.pre", "")) != 0))
            continue;
        self->family = family_find(kind->type);
        self->traits = gguf_family_named(kind->type, architecture);
        put_all(self, kind);
        return self->status;
    }
    return FAIL_INPUT(
        self->error,
        "%s holds a %.60s model, which quench cannot read from GGUF: " GGUF_USE_ORIGINAL, path,
        architecture);
}

enum quench_status gguf_read_config(const struct gguf *gguf, json_t **config,
                                    struct quench_error *error)
{
    struct reading self = {gguf, .keys = json_object(), *config = json_object(), .error = error};
    enum quench_status status = self.keys && self.config ? read_config(&self) : FAIL_MEMORY(error);
    json_decref(self.keys);
    return status;
}
