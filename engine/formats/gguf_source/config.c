/* config.json from a GGUF file's keys and tensors: the inverse of gguf/metadata.c. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/matrix.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/architecture.h"
#include "engine/model/settings.h"

enum { MOST_PAIRS = 8192, SAMPLED_GAINS = 256 };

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
    {"olmoe", "olmoe", .class = "Olmoe"},
    {"glm4", "glm4", .class = "Glm4"},
    {"glm4moe", "glm4_moe", "Glm4Moe", .experts = "n_routed_experts"},
    {"deepseek2", "glm4_moe_lite", "Glm4MoeLite", "n_routed_experts", .splitter = "glm4"},
    {"deepseek2", "glm4_moe_lite", "Glm4MoeLite", "n_routed_experts",
     .sign = "nextn_predict_layers"},
    {"deepseek2", "deepseek_v3", "DeepseekV3", .experts = "n_routed_experts"},
    {"deepseek32", "deepseek_v32", "DeepseekV32", .experts = "n_routed_experts"},
    {"glm-dsa", "glm_moe_dsa", "GlmMoeDsa", .experts = "n_routed_experts"},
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
    {"rms_norm_eps", "attention.layer_norm_rms_epsilon", NONE},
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
    {"linear_conv_kernel_dim", "ssm.conv_kernel", NONE},
    {"linear_key_head_dim", "ssm.state_size", NONE},
    {"linear_value_head_dim", "ssm.state_size", NONE},
    {"linear_num_key_heads", "ssm.group_count", NONE},
    {"linear_num_value_heads", "ssm.time_step_rank", NONE},
    {"full_attention_interval", "full_attention_interval", NONE},
    {"rotary_dim", "rope.dimension_count", NONE},
    {"conv_L_cache", "shortconv.l_cache", NONE},
    {"index_n_heads", "attention.indexer.head_count", NONE},
    {"index_head_dim", "attention.indexer.key_length", NONE},
    {"index_topk", "attention.indexer.top_k", NONE},
};

/* ---- Keys as JSON ---- */

/* The shortest decimal that is this f32, so that 1e-5 stays 1e-5. */
static json_t *json_of_float(double value)
{
    char text[32];
    for (int digits = 6; digits <= 9; digits++)
        if (snprintf(text, sizeof text, "%.*g", digits, value) &&
            strtof(text, NULL) == (float)value)
            break;
    return isfinite(value) ? json_real(strtod(text, NULL)) : json_string(text);
}

static json_t *json_of_number(enum gguf_kind kind, int64_t integer, double real)
{
    return kind == KIND_F32 || kind == KIND_F64 ? json_of_float(real)
           : kind == KIND_BOOL                  ? json_boolean(integer)
                                                : json_integer(integer);
}

static enum quench_status list_as_json(const struct gguf *gguf, const struct gguf_key *key,
                                       json_t *list, struct quench_error *error)
{
    int bytes = gguf_kind_bytes(key->kind);
    for (int64_t i = 0; i < key->count; i++) {
        struct gguf_key item = {.kind = key->kind};
        uint64_t bits = 0;
        TRY(file_read(gguf->parts, key->items + i * bytes, &bits, bytes, error));
        gguf_key_set_number(&item, bits);
        if (json_array_append_new(list, json_of_number(item.kind, item.integer, item.real)))
            return FAIL_MEMORY(error);
    }
    return QUENCH_OK;
}

enum quench_status gguf_keys_as_json(const struct gguf *gguf, const char *prefix, json_t *object,
                                     struct quench_error *error)
{
    int64_t items = 16 * (int64_t)MOST_LAYERS;
    for (const struct gguf_key *key = gguf->keys; key < gguf->keys + gguf->key_count; key++) {
        if (!string_starts_with(key->name, prefix) ||
            (key->is_array && (key->kind == KIND_STRING || key->count > min64(items, MOST_LAYERS))))
            continue;
        json_t *value = key->is_array ? json_array()
                        : key->text   ? json_string_nocheck(key->text)
                                      : json_of_number(key->kind, key->integer, key->real);
        if (json_object_set_new_nocheck(object, key->name + strlen(prefix), value))
            return FAIL_MEMORY(error);
        if (key->is_array)
            TRY(list_as_json(gguf, key, value, error));
        items -= key->is_array ? key->count : 0;
    }
    return QUENCH_OK;
}

/* ---- The config ---- */

/* The first failure sticks. */
struct reading {
    const struct gguf *gguf;
    const struct model_kind *kind;
    const struct family *family;
    const struct gguf_family *traits;
    json_t *keys, *config;
    int layers;
    enum quench_status status;
    struct quench_error *error;
};

static bool require(struct reading *self, bool holds, const char *fault)
{
    if (!holds && self->status == QUENCH_OK)
        self->status =
            FAIL_INPUT(self->error, "%s %s: " GGUF_USE_ORIGINAL, self->gguf->parts[0].path, fault);
    return self->status == QUENCH_OK;
}

/* Takes the value. */
static void set(struct reading *self, json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) && self->status == QUENCH_OK)
        self->status = FAIL_MEMORY(self->error);
}

static void append(struct reading *self, json_t *list, json_t *value)
{
    if (json_array_append_new(list, value) && self->status == QUENCH_OK)
        self->status = FAIL_MEMORY(self->error);
}

static bool family_reads(const struct reading *self, const char *key)
{
    char quoted[64];
    snprintf(quoted, sizeof quoted, "'%s':", key);
    return strstr(self->family->keys, quoted) != NULL;
}

/* Only if the family has that key. */
static void put(struct reading *self, const char *key, json_t *value)
{
    if (family_reads(self, key) || strstr(COMMON_KEYS, key))
        set(self, self->config, key, value);
    else
        json_decref(value);
}

static void put_integer(struct reading *self, const char *key, int64_t value)
{
    put(self, key, json_integer(value));
}

/* If the file has that key. */
static void copy(struct reading *self, json_t *object, const char *own, const char *key)
{
    json_t *value = json_object_get(self->keys, key);
    if (value)
        set(self, object, own, json_incref(value));
}

static double real(const struct reading *self, const char *key, double absent)
{
    const json_t *value = json_object_get(self->keys, key);
    return json_is_number(value) ? json_number_value(value) : absent;
}

/* A key may hold one number for all layers, or one for each. */
static int64_t of_layer(const struct reading *self, const char *key, int layer, int64_t absent)
{
    const json_t *value = json_object_get(self->keys, key);
    value = json_is_array(value) ? json_array_get(value, (size_t)layer) : value;
    return json_is_integer(value)   ? min64(max64(json_integer_value(value), 0), LARGEST_SETTING)
           : json_is_boolean(value) ? json_is_true(value)
                                    : absent;
}

static const struct gguf_tensor *tensor_of(const struct reading *self, int layer, const char *name)
{
    return gguf_tensor(self->gguf, gguf_name(layer, name, "").text);
}

/* The first values of a tensor of floats, at most `room`. Gives their number. */
static int64_t read_vector(struct reading *self, int layer, const char *name, float *values,
                           int64_t room)
{
    const struct gguf_tensor *tensor = tensor_of(self, layer, name);
    enum element type;
    if (!tensor || !gguf_type_element(tensor->type, &type) || self->status != QUENCH_OK)
        return 0;
    int64_t count = min64(gguf_tensor_elements(tensor), room);
    self->status = floats_read((struct position){&self->gguf->parts[tensor->part], tensor->offset},
                               type, values, count, self->error);
    return self->status == QUENCH_OK ? count : 0;
}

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
    int usual = self->family->windows == WINDOW_EVEN      ? 2
                : self->family->windows == WINDOW_PATTERN ? 6
                                                          : 4;
    int64_t period = of_layer(self, key, 0, usual);
    return !period || (layer + 1) % period;
}

/* Gives the last layer with full attention. */
static int put_layer_types(struct reading *self)
{
    json_t *types = json_array(), *thetas = json_array(), *indexers = json_array();
    int full = 0;
    for (int i = 0; i < self->layers; i++) {
        bool linear = tensor_of(self, i, "ssm_a"), windowed = is_windowed(self, i);
        bool convolves = tensor_of(self, i, "shortconv.conv.weight");
        bool indexes = of_layer(self, "attention.indexer.types", i,
                                tensor_of(self, i, "indexer.proj.weight") != NULL);
        append(self, indexers, json_string(indexes ? "full" : "shared"));
        full = linear || windowed || convolves ? full : i;
        append(self, types,
               json_string(convolves  ? "conv"
                           : linear   ? "linear_attention"
                           : windowed ? "sliding_attention"
                                      : "full_attention"));
        append(self, thetas, json_real(windowed ? real(self, "rope.freq_base", 1e4) : 0));
    }
    if (self->family->indexer) /* whose layers' type has had several names */
        json_decref(types);
    else
        put(self, "layer_types", types);
    put(self, "indexer_types", indexers);
    put(self, "layer_rope_theta", thetas);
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
    if (latent) {
        int64_t rank = of_layer(self, "attention.q_lora_rank", 0, 0);
        put(self, "q_lora_rank", rank ? json_integer(rank) : json_null());
        put_integer(self, "qk_nope_head_dim",
                    of_layer(self, "attention.key_length_mla", 0, size) -
                        of_layer(self, "rope.dimension_count", 0, 0));
        put_integer(self, "v_head_dim",
                    of_layer(self, "attention.value_length_mla", 0,
                             of_layer(self, "attention.value_length", 0, 0)));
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

static void put_mlps(struct reading *self)
{
    const struct gguf_tensor *routed = tensor_of(self, self->layers - 1, "ffn_down_exps.weight"),
                             *shared = tensor_of(self, self->layers - 1, "ffn_down_shexp.weight");
    int64_t width = routed ? routed->shape[0] : 0;
    int64_t dense = of_layer(self, "feed_forward_length", 0, 0);
    bool alike = routed && !family_reads(self, "moe_intermediate_size");
    put_integer(self, "intermediate_size", alike || !dense ? width : dense);
    put(self, "mlp_bias", json_boolean(tensor_of(self, 0, "ffn_up.bias")));
    put(self, "block_auto_adjust_ff_dim", json_false());
    put(self, "enable_moe_block", json_boolean(routed));
    if (!routed)
        return;
    copy(self, self->config, name_or(self->kind->experts, "num_experts"), "expert_count");
    put(self, "routed_scaling_factor", json_real(real(self, "expert_weights_scale", 1)));
    put_integer(self, "moe_intermediate_size", width);
    put_integer(self, "shared_expert_intermediate_size", shared ? shared->shape[0] : 0);
    put_integer(self, "n_shared_experts", shared ? shared->shape[0] / max64(width, 1) : 0);
    put(self, "norm_topk_prob",
        json_boolean(self->traits->renormalising == RENORMALISE_BY_KEY
                         ? of_layer(self, "expert_weights_norm", 0, 0)
                         : self->traits->renormalising == RENORMALISE_ALWAYS));
}

/* ---- RoPE ---- */

/*
 * Llama 3 divides the frequency f by 1 / (s + (1 - s) / factor), where s = slope f - offset, held
 * to [0, 1]. The line is laid through the outermost pairs between those ends, or with fewer than
 * two such, through their neighbours.
 */
static void put_llama3(struct reading *self, json_t *rope, const float *divisors, int64_t count,
                       double theta)
{
    enum { TRAINED = 8192 };
    double factor = divisors[count - 1], f[2], s[2];
    int64_t first = 0, last = count - 1;
    while (first < last && divisors[first + 1] <= 1)
        first++;
    while (last > first && divisors[last - 1] >= factor)
        last--;
    if (factor <= 1 || !require(self, first < last, "has rope_freqs that no config can say"))
        return;
    int64_t ends[2] = {first + (last - first > 1), last - (last - first > 2)};
    double step = pow(theta, -1 / (double)count);
    for (int i = 0; i < 2; i++) {
        f[i] = TRAINED * pow(step, (double)ends[i]) / (2 * M_PI);
        s[i] = (factor / divisors[ends[i]] - 1) / (factor - 1);
    }
    double slope = (s[0] - s[1]) / (f[0] - f[1]);
    if (last - first == 2)
        slope = fmax(slope, (1 - s[0]) / (f[0] / step - f[0]));
    double low = f[0] - s[0] / slope, high = low + 1 / slope;
    for (int64_t i = 0; i < count; i++) {
        double turns = TRAINED * pow(step, (double)i) / (2 * M_PI);
        double share = fmin(fmax((turns - low) * slope, 0), 1);
        require(self, low > 0 && fabs(divisors[i] * (share + (1 - share) / factor) - 1) < 1e-4,
                "has rope_freqs that no config can say");
    }
    set(self, rope, "rope_type", json_string("llama3"));
    set(self, rope, "factor", json_of_float(factor));
    set(self, rope, "low_freq_factor", json_of_float(fabs(low - 1) < 1e-4 ? 1 : low));
    set(self, rope, "high_freq_factor", json_of_float(fabs(high - 4) < 1e-4 ? 4 : high));
    set(self, rope, "original_max_position_embeddings", json_integer(TRAINED));
}

static void put_factors(struct reading *self, json_t *rope, double theta)
{
    static const char *const lists[][2] = {{"long_factor", "rope_factors_long.weight"},
                                           {"short_factor", "rope_factors_short.weight"}};
    float values[MOST_PAIRS];
    int64_t count = read_vector(self, NONE, "rope_freqs.weight", values, MOST_PAIRS), turning = 0;
    while (turning < count && values[turning] < 1e20F)
        turning++;
    if (count && self->traits->shared_layers) {
        set(self, rope, "rope_type", json_string("proportional"));
        set(self, rope, "partial_rotary_factor", json_real((double)turning / (double)count));
        if (turning && values[0] != 1)
            set(self, rope, "factor", json_of_float(values[0]));
    } else if (count) {
        put_llama3(self, rope, values, count, theta);
    }
    for (int i = 0; i < COUNT_OF(lists); i++) {
        if (!(count = read_vector(self, NONE, lists[i][1], values, MOST_PAIRS)))
            return;
        json_t *list = json_array();
        for (int64_t k = 0; k < count; k++)
            append(self, list, json_of_float(values[k]));
        set(self, rope, lists[i][0], list);
    }
    set(self, rope, "rope_type", json_string("longrope"));
    set(self, rope, "attention_factor", json_real(real(self, "rope.scaling.attn_factor", 1)));
    copy(self, self->config, "original_max_position_embeddings",
         "rope.scaling.original_context_length");
}

/* See put_yarn in metadata.c. */
static void put_yarn(struct reading *self, json_t *rope)
{
    bool latent = family_reads(self, "kv_lora_rank");
    double weight = real(self, "rope.scaling.yarn_log_multiplier", 0) * (latent ? 10 : 1);
    double logarithm = log(fmax(real(self, "rope.scaling.factor", 1), 1));
    double implied =
        latent && weight > 0 ? 1 : (10 + logarithm) / (10 + fmax(weight, 0) * logarithm);
    if (weight > 0) {
        set(self, rope, "mscale", json_of_float(latent ? weight : 1));
        set(self, rope, "mscale_all_dim", json_of_float(weight));
    }
    if (json_object_get(self->keys, "rope.scaling.attn_factor"))
        set(self, rope, "attention_factor",
            json_of_float(implied * real(self, "rope.scaling.attn_factor", 1)));
    if (self->traits->rounds_ramp)
        set(self, rope, "truncate", json_false());
    copy(self, rope, "truncate", "rope.scaling.yarn_truncate");
    copy(self, rope, "beta_fast", "rope.scaling.yarn_beta_fast");
    copy(self, rope, "beta_slow", "rope.scaling.yarn_beta_slow");
    copy(self, rope, "original_max_position_embeddings", "rope.scaling.original_context_length");
    copy(self, rope, "llama_4_scaling_beta", "attention.temperature_scale");
}

static void put_rope(struct reading *self, int64_t head_size)
{
    double theta = real(self, "rope.freq_base", 1e4), local = real(self, "rope.freq_base_swa", 1e4);
    double factor = real(self, "rope.scaling.factor", real(self, "rope.scale_linear", 0));
    const char *type = name_or(json_string_value(json_object_get(self->keys, "rope.scaling.type")),
                               factor > 0 && factor != 1 ? "linear" : "none");
    json_t *rope = json_pack("{ss}", "rope_type", "default");
    if (strcmp(type, "linear") == 0 || strcmp(type, "yarn") == 0) {
        set(self, rope, "rope_type", json_string(type));
        set(self, rope, "factor", json_real(factor > 0 ? factor : 1));
    } else {
        require(self, !strcmp(type, "none") || !strcmp(type, "longrope"),
                "has a rope.scaling.type that quench does not know");
    }
    if (strcmp(type, "yarn") == 0)
        put_yarn(self, rope);
    put_factors(self, rope, theta);
    json_t *sections = json_object_get(self->keys, "rope.dimension_sections");
    require(self, !sections || self->traits->mrope[0], "has M-RoPE, which this family lacks");
    if (json_array_size(sections) >= 3) {
        set(self, rope, "mrope_section",
            json_pack("[OOO]", json_array_get(sections, 0), json_array_get(sections, 1),
                      json_array_get(sections, 2)));
        set(self, rope, "mrope_interleaved", json_true());
    }
    int64_t width = of_layer(self, "rope.dimension_count", 0, 0);
    if (!family_reads(self, "kv_lora_rank") && !self->traits->shared_layers) {
        double share = width && head_size ? (double)width / (double)head_size : 1;
        share = share * (double)head_size < (double)width ? nextafter(share, 1) : share;
        require(self, share == 1 || family_reads(self, "partial_rotary_factor"),
                "has RoPE on a part of each head, which this family lacks");
        if (width || !family_reads(self, "partial_rotary_factor") || !self->family->adjacent_rope)
            put(self, "partial_rotary_factor", json_real(share));
    }
    put(self, "rope_local_base_freq", json_real(local));
    put(self, "rope_theta", json_real(theta));
    if (!family_reads(self, "rope_parameters")) {
        bool plain = json_object_size(rope) == 1;
        put(self, "rope_scaling", plain ? json_null() : json_incref(rope));
    } else {
        set(self, rope, "rope_theta", json_real(theta));
        put(self, "rope_parameters",
            self->family->local_rope
                ? json_pack("{sO s{ss sf}}", "full_attention", rope, "sliding_attention",
                            "rope_type", "default", "rope_theta", local)
                : json_incref(rope));
    }
    json_decref(rope);
}

/* ---- The whole ---- */

static void put_all(struct reading *self)
{
    const struct gguf_tensor *embedding = tensor_of(self, NONE, "token_embd.weight");
    int64_t ahead = of_layer(self, "nextn_predict_layers", 0, 0);
    int64_t layers = of_layer(self, "block_count", 0, 0) - ahead;
    require(self, layers > 0 && layers + ahead <= MOST_LAYERS, "has no usable block_count");
    require(self, of_layer(self, "attention.causal", 0, 1), "has attention in both directions");
    require(self, json_object_get(self->keys, "attention.layer_norm_rms_epsilon"),
            "has no attention.layer_norm_rms_epsilon");
    if (!require(self, embedding, "has no token_embd.weight") || !embedding)
        return;
    self->layers = (int)layers;
    set(self, self->config, "architectures", json_pack("[s+]", self->kind->class, "ForCausalLM"));
    set(self, self->config, "model_type", json_string(self->kind->type));
    set(self, self->config, "dtype", json_string(float_type(self, embedding)));
    set(self, self->config, "torch_dtype", json_incref(json_object_get(self->config, "dtype")));
    put_integer(self, "num_hidden_layers", layers);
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
    put_mlps(self);
    put_rope(self, put_attention(self, put_layer_types(self)));
    /* transformers knows some keys only by the family's own names. */
    char own[64], usual[64];
    int length;
    for (const char *at = self->family->aliases;
         at && sscanf(at, "%*[{, ]'%63[^']': '%63[^']'%n", own, usual, &length) == 2; at += length)
        if (json_object_get(self->config, usual))
            set(self, self->config, own, json_incref(json_object_get(self->config, usual)));
    static const char *const ids[][2] = {{"bos_token_id", "tokenizer.ggml.bos_token_id"},
                                         {"eos_token_id", "tokenizer.ggml.eos_token_id"},
                                         {"pad_token_id", "tokenizer.ggml.padding_token_id"}};
    for (int i = 0; i < COUNT_OF(ids); i++) {
        int64_t id = gguf_integer(self->gguf, ids[i][1], NONE);
        set(self, self->config, ids[i][0],
            id >= 0 && id < embedding->shape[1] ? json_integer(id) : json_null());
    }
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
        self->kind = kind;
        self->family = family_find(kind->type);
        self->traits = gguf_family_of(&(struct quench_model){
            .info.architecture = kind->type, .decoder = &(struct decoder){.family = self->family}});
        put_all(self);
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
