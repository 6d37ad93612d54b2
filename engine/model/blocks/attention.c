/* Softmax attention: with grouped queries, and DeepSeek's latent form. */
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

enum { LARGEST_HEAD = 1 << 14, MOST_HEADS = 1 << 14 };

static struct attention read_heads(struct settings *settings, int64_t hidden_size)
{
    struct attention shape = {.heads = settings_size(settings, "num_attention_heads", 0)};
    shape.kv_heads = settings_size(settings, "num_key_value_heads", shape.heads);
    bool latent = settings_has(settings, "kv_lora_rank");
    shape.head_size = latent ? settings_size(settings, "qk_nope_head_dim", 0) +
                                   settings_size(settings, "qk_rope_head_dim", 0)
                             : settings_size(settings, "head_dim", hidden_size / shape.heads);
    shape.value_size = latent ? settings_size(settings, "v_head_dim", 0) : shape.head_size;
    if (latent && shape.kv_heads != shape.heads)
        settings_lack(settings, "latent attention with shared key and value heads");
    settings_require(settings, latent || shape.heads % shape.kv_heads == 0,
                     "num_key_value_heads must divide num_attention_heads");
    settings_require(settings,
                     shape.heads <= MOST_HEADS &&
                         max64(shape.head_size, shape.value_size) <= LARGEST_HEAD,
                     "there can be at most %d heads, of %d channels", MOST_HEADS, LARGEST_HEAD);
    return shape;
}

int64_t attention_head_size(struct settings *settings, int64_t hidden_size)
{
    int64_t size = read_heads(settings, hidden_size).head_size;
    return settings_count(settings, "qk_rope_head_dim", size);
}

static bool is_windowed(const struct sublayer_builder *b)
{
    struct settings *settings = b->settings;
    int layer = b->sublayer.layer;
    const json_t *types = config_first(settings->values, "layer_types");
    if (types) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        settings_require(settings, type, "layer_types must name a type for every layer");
        bool windowed = type && strcmp(type, "sliding_attention") == 0;
        if (type && !windowed && strcmp(type, "full_attention") != 0)
            settings_lack(settings, "layers of type %s", type);
        return windowed;
    }
    switch (b->family->windows) {
    case WINDOW_LATE:
        return layer >= settings_count(settings, "max_window_layers", 0);
    case WINDOW_EARLY_EVEN:
        return layer % 2 == 0 && layer < settings_count(settings, "max_window_layers", 0);
    case WINDOW_PATTERN:
        return (layer + 1) % settings_size(settings, "sliding_window_pattern", 0) != 0;
    default:
        return true;
    }
}

/* Also names the weights that follow. */
static struct attention begin_attention(struct sublayer_builder *b)
{
    struct settings *settings = b->settings;
    struct attention shape = read_heads(settings, b->decoder->hidden_size);
    if (is_windowed(b) && settings_flag(settings, "use_sliding_window", true))
        shape.window = settings_count(settings, "sliding_window", 0);
    float divisor = settings_scalar(settings, "query_pre_attn_scalar", (double)shape.head_size);
    shape.scale = settings_scalar(settings, "attention_multiplier", 1 / sqrt((double)divisor));
    shape.cached = shape.kv_heads * (shape.head_size + shape.value_size);
    b->parent = "self_attn";
    b->bias = b->family->qkv_bias ||
              settings_flag(settings, "qkv_bias", settings_flag(settings, "attention_bias", false));
    return shape;
}

static int rotate(struct sublayer_builder *b, int x, int64_t first, int64_t head_size)
{
    const struct rope *table = &b->decoder->ropes[b->family->local_rope && is_windowed(b)];
    bool adjacent = settings_flag(b->settings, "rope_interleave", b->family->adjacent_rope);
    return op_add(
        b, (struct op){OP_ROPE, {x}, .into = x, .rope = {table, first, head_size, adjacent}});
}

static int attend(struct sublayer_builder *b, struct attention shape, int q, int k, int v)
{
    return op_add(b, (struct op){OP_ATTENTION,
                                 {q, k, v},
                                 shape.heads * shape.value_size,
                                 ELEMENT_BF16,
                                 .attention = shape});
}

static int project_out(struct sublayer_builder *b, int x)
{
    b->bias = settings_flag(b->settings, "attention_bias", false) && !b->family->never_o_bias;
    return op_linear(b, x, "o_proj", QUENCH_ROLE_O, b->decoder->hidden_size);
}

static int clamp(struct sublayer_builder *b, int x)
{
    float limit = settings_scalar(b->settings, "clip_qkv", 0);
    return limit > 0 ? op_add(b, (struct op){OP_CONVERT, {x}, .into = x, .limit = limit}) : x;
}

int attention_block(struct sublayer_builder *b, int x)
{
    struct attention shape = begin_attention(b);
    int64_t size = shape.head_size, queries = shape.heads * size, keys = shape.kv_heads * size;
    int qkv =
        b->family->fused_qkv ? op_linear(b, x, "qkv_proj", QUENCH_ROLE_QKV, queries + 2 * keys) : 0;
    int q = qkv ? op_slice(b, qkv, 0, queries) : op_linear(b, x, "q_proj", QUENCH_ROLE_Q, queries);
    int k = qkv ? op_slice(b, qkv, queries, keys) : op_linear(b, x, "k_proj", QUENCH_ROLE_K, keys);
    int v = qkv ? op_slice(b, qkv, queries + keys, keys)
                : op_linear(b, x, "v_proj", QUENCH_ROLE_V, keys);
    enum qk_norm norm =
        settings_flag(b->settings, "use_qk_norm", false) ? QK_NORM_HEAD : b->family->qk_norm;
    if (norm != QK_NORM_NONE) {
        q = op_norm_heads(b, q, "q_norm", ROLE_Q_NORM, norm == QK_NORM_WHOLE ? queries : size);
        k = op_norm_heads(b, k, "k_norm", ROLE_K_NORM, norm == QK_NORM_WHOLE ? keys : size);
    }
    q = rotate(b, clamp(b, q), 0, size);
    k = rotate(b, clamp(b, k), 0, size);
    return project_out(b, attend(b, shape, q, k, clamp(b, v)));
}

/* transformers gives these norms its default epsilon, not the config's. */
static int latent_norm(struct sublayer_builder *b, int x, const char *name, int role)
{
    int normed = op_norm(b, x, name, role, ELEMENT_BF16);
    b->ops[normed].norm.epsilon = 1e-6F;
    return normed;
}

/* A head's key is its own unrotated part, then the rotated part that all heads share. */
int latent_attention_block(struct sublayer_builder *b, int x)
{
    struct attention shape = begin_attention(b);
    int64_t q_rank = settings_count(b->settings, "q_lora_rank", 0);
    int64_t kv_rank = settings_size(b->settings, "kv_lora_rank", 0);
    int64_t rotated = settings_size(b->settings, "qk_rope_head_dim", 0),
            plain = shape.head_size - rotated;
    shape.scale *= b->decoder->ropes[0].score_scale;
    shape.cached = kv_rank + rotated;
    int q = q_rank ? op_linear(b, x, "q_a_proj", QUENCH_ROLE_Q_A, q_rank) : 0;
    int latent = op_linear(b, x, "kv_a_proj_with_mqa", QUENCH_ROLE_KV_A, kv_rank + rotated);
    b->bias = false;
    q = q ? op_linear(b, latent_norm(b, q, "q_a_layernorm", ROLE_Q_A_NORM), "q_b_proj",
                      QUENCH_ROLE_Q_B, shape.heads * shape.head_size)
          : op_linear(b, x, "q_proj", QUENCH_ROLE_Q, shape.heads * shape.head_size);
    int normed = latent_norm(b, op_slice(b, latent, 0, kv_rank), "kv_a_layernorm", ROLE_KV_A_NORM);
    int kv = op_linear(b, normed, "kv_b_proj", QUENCH_ROLE_KV_B,
                       shape.heads * (plain + shape.value_size));
    int k = op_heads(b, kv, shape.heads, 0, plain, op_slice(b, latent, kv_rank, rotated));
    int v = op_heads(b, kv, shape.heads, plain, shape.value_size, 0);
    q = rotate(b, q, plain, shape.head_size);
    k = rotate(b, k, plain, shape.head_size);
    return project_out(b, attend(b, shape, q, k, v));
}
