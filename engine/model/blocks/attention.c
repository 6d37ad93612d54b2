/* Softmax attention: with grouped queries, and DeepSeek's latent form. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

enum { LARGEST_HEAD = 1 << 14, MOST_HEADS = 1 << 14 };

const char *attention_layer_type(struct settings *settings, int layer)
{
    const json_t *types = config_first(settings->values, "layer_types");
    const char *type = json_string_value(json_array_get(types, (size_t)layer));
    settings_require(settings, !types || type, "layer_types must name a type for every layer");
    return type;
}

bool attention_is_linear(struct architecture *architecture, int layer)
{
    struct settings *settings = &architecture->settings;
    const char *type = attention_layer_type(settings, layer);
    return architecture->family->linear_attention &&
           (type ? strcmp(type, "linear_attention") == 0 || strcmp(type, "conv") == 0
                 : (layer + 1) % settings_size(settings, "full_attention_interval", 0) != 0);
}

static bool is_windowed(struct architecture *architecture, int layer)
{
    struct settings *settings = &architecture->settings;
    const char *type = attention_layer_type(settings, layer);
    int from_last = architecture->decoder->layer_count - 1 - layer;
    if (attention_is_linear(architecture, layer) ||
        (architecture->family->last_layer_full && !from_last))
        return false;
    if (type && strcmp(type, "sliding_attention") != 0 && strcmp(type, "full_attention") != 0 &&
        !(architecture->family->indexer &&
          (strcmp(type, "indexed_attention") == 0 || strstr(type, "_sparse"))))
        settings_lack(settings, "layers of type %s", type);
    if (type)
        return strcmp(type, "sliding_attention") == 0;
    switch (architecture->family->windows) {
    case WINDOW_EVEN:
        return layer % 2 == 0;
    case WINDOW_LATE:
        return layer >= settings_count(settings, "max_window_layers", 0);
    case WINDOW_EARLY_EVEN:
        return layer % 2 == 0 && layer < settings_count(settings, "max_window_layers", 0);
    case WINDOW_PATTERN:
        return (layer + 1) % settings_size(settings, "sliding_window_pattern", 6) != 0;
    case WINDOW_THREE_IN_FOUR:
        return from_last % 4 != 0;
    default:
        return true;
    }
}

/* Gemma 4's full layers have heads of their own. transformers saves them again by layer. */
static void read_layer_heads(struct architecture *architecture, int layer, struct attention *shape)
{
    struct settings *settings = &architecture->settings;
    json_t *by_layer = config_first(settings->values, "per_layer_config"), *own;
    const char *number;
    json_object_foreach(by_layer, number, own)
    {
        if (strtol(number, NULL, 10) != layer)
            continue;
        shape->head_size = max64(json_whole(own, "head_dim", shape->head_size), 1);
        shape->kv_heads = max64(json_whole(own, "num_key_value_heads", shape->kv_heads), 1);
    }
    const json_t *heads = json_array_get(
        config_first(settings->values, "num_attention_heads_per_layer"), (size_t)layer);
    shape->heads = heads ? max64(json_integer_value(heads), 1) : shape->heads;
    if (architecture->family->windowed_sinks && is_windowed(architecture, layer))
        shape->kv_heads *= 2;
    if (by_layer || !settings_has(settings, "global_head_dim") || is_windowed(architecture, layer))
        return;
    shape->head_size = settings_size(settings, "global_head_dim", shape->head_size);
    if (settings_flag(settings, "attention_k_eq_v", false))
        shape->kv_heads = settings_size(settings, "num_global_key_value_heads", shape->kv_heads);
}

/* `layer` is NONE for the heads that config.json gives all layers. */
static struct attention read_heads(struct architecture *architecture, int layer)
{
    struct settings *settings = &architecture->settings;
    struct attention shape = {.heads = settings_size(settings, "num_attention_heads", 0)};
    shape.kv_heads = settings_size(settings, "num_key_value_heads", shape.heads);
    bool latent = settings_has(settings, "kv_lora_rank");
    shape.head_size = latent ? settings_size(settings, "qk_nope_head_dim", 0) +
                                   settings_count(settings, "qk_rope_head_dim", 0)
                             : settings_size(settings, "head_dim",
                                             architecture->decoder->hidden_size / shape.heads);
    if (layer != NONE)
        read_layer_heads(architecture, layer, &shape);
    shape.value_size = settings_size(settings, "v_head_dim", latent ? 0 : shape.head_size);
    if (latent && shape.kv_heads != shape.heads)
        settings_lack(settings, "latent attention with shared key and value heads");
    bool sound = max64(shape.heads, shape.kv_heads) <= MOST_HEADS &&
                 max64(shape.head_size, shape.value_size) <= LARGEST_HEAD;
    settings_require(settings, latent || shape.heads % shape.kv_heads == 0,
                     "num_key_value_heads must divide num_attention_heads");
    settings_require(settings, sound, "there can be at most %d heads, of %d channels", MOST_HEADS,
                     LARGEST_HEAD);
    return sound ? shape : (struct attention){1, 1, 1, .value_size = 1};
}

void attention_prepare(struct architecture *architecture)
{
    int64_t usual = read_heads(architecture, NONE).head_size;
    int64_t last = read_heads(architecture, architecture->decoder->layer_count - 1).head_size;
    if (architecture->settings.status == QUENCH_OK && !architecture->family->no_rope)
        ropes_make(architecture, settings_count(&architecture->settings, "qk_rope_head_dim", last),
                   settings_count(&architecture->settings, "qk_rope_head_dim", usual));
}

int attention_first_sharing_layer(struct architecture *architecture)
{
    int64_t sharing = settings_count(&architecture->settings, "num_kv_shared_layers", 0);
    return (int)max64(architecture->decoder->layer_count - sharing, 0);
}

struct attention attention_begin(struct sublayer_builder *b)
{
    struct settings *settings = b->settings;
    struct attention shape = read_heads(b->architecture, b->sublayer.layer);
    if (is_windowed(b->architecture, b->sublayer.layer) &&
        settings_flag(settings, "use_sliding_window", true))
        shape.window = settings_count(settings, "sliding_window", 0);
    float divisor = settings_scalar(settings, "query_pre_attn_scalar",
                                    b->family->unscaled_scores ? 1 : (double)shape.head_size);
    shape.scale = settings_scalar(settings, "attention_multiplier", 1 / sqrt((double)divisor));
    shape.cached = shape.kv_heads * (shape.head_size + shape.value_size);
    b->parent = name_or(b->family->names.attention, "self_attn");
    b->bias = b->family->qkv_bias ||
              settings_flag(settings, "qkv_bias", settings_flag(settings, "attention_bias", false));
    return shape;
}

bool attention_skips_rope(struct settings *settings, int layer)
{
    if (!settings_has(settings, "no_rope_layers"))
        return false;
    const json_t *list = config_first(settings->values, "no_rope_layers");
    if (!list)
        return (layer + 1) % settings_size(settings, "no_rope_layer_interval", 0) == 0;
    /* Despite the list's name, 1 means that the layer has RoPE. */
    const json_t *rotates = json_array_get(list, (size_t)layer);
    settings_require(settings, json_is_integer(rotates),
                     "no_rope_layers must have a 0 or a 1 for every layer");
    return json_integer_value(rotates) == 0;
}

static bool has_rope(const struct sublayer_builder *b)
{
    const json_t *thetas = config_first(b->settings->values, "layer_rope_theta");
    if (b->family->no_rope || attention_skips_rope(b->settings, b->sublayer.layer))
        return false;
    if (thetas)
        return json_number_value(json_array_get(thetas, (size_t)b->sublayer.layer)) != 0;
    return !settings_has(b->settings, "layer_rope_theta") ||
           (b->decoder->layer_count - 1 - b->sublayer.layer) % 4 != 0;
}

static int rotate(struct sublayer_builder *b, int x, int64_t first, int64_t head_size, bool query)
{
    const struct rope *table =
        &b->decoder
             ->ropes[b->family->local_rope && is_windowed(b->architecture, b->sublayer.layer)];
    bool adjacent = settings_flag(b->settings, "rope_interleave", b->family->adjacent_rope);
    if (b->family->local_rope && table->head_size != head_size)
        settings_lack(b->settings, "layers of one type with heads of two sizes");
    return has_rope(b) ? op_rope(b, x, first,
                                 (struct rotation){table, head_size, query, .adjacent = adjacent})
                       : x;
}

int op_attention(struct sublayer_builder *b, struct attention shape, const int in[OP_MAX_INPUTS])
{
    const char *sinks = b->family->windowed_sinks && !shape.window ? NULL : b->family->sinks;
    struct op op = {OP_ATTENTION, .width = shape.heads * shape.value_size, ELEMENT_BF16,
                    .weights = {{sinks, ROLE_SINKS, shape.heads, .bare = true}},
                    .attention = shape};
    memcpy(op.in, in, sizeof op.in);
    return op_append(b, op);
}

/* The mask of the family's indexer, if it has one. */
static int choose_keys(struct sublayer_builder *b, int x, int latent)
{
    const char *parent = b->parent;
    int mask = b->family->indexer ? b->family->indexer(b, x, latent) : 0;
    b->parent = parent;
    return mask;
}

/* Laguna's, for each head or for each channel. */
static int gate_by_softplus(struct sublayer_builder *b, int x, int out, struct attention shape)
{
    const json_t *gating = json_object_get(b->settings->values, "gating");
    bool by_head = json_is_true(gating) ||
                   (json_is_string(gating) && strcmp(json_string_value(gating), "per-head") == 0);
    int gate = op_linear(b, x, "g_proj", QUENCH_ROLE_ATTENTION_GATE,
                         by_head ? shape.heads : b->ops[out].width);
    if (!by_head)
        return op_gate(b, gate, out, ACTIVATION_SOFTPLUS);
    b->ops[gate].weights[0].kept = true;
    gate = op_activate(b, gate, 0, ACTIVATION_SOFTPLUS);
    out = op_append(b, (struct op){OP_MIX,
                                   {op_convert(b, out, ELEMENT_F32), gate},
                                   .type = ELEMENT_F32,
                                   .mix = {shape.value_size, true}});
    return op_convert(b, out, ELEMENT_BF16);
}

static int project_out(struct sublayer_builder *b, int x)
{
    b->bias = settings_flag(b->settings, "attention_bias", false) && !b->family->never_o_bias;
    return op_linear(b, x, name_or(b->family->names.o_proj, "o_proj"), QUENCH_ROLE_O,
                     b->decoder->hidden_size);
}

/* The logits of a gate for each channel of attention's result, if a matrix gives them; or 0. */
static int project_gate(struct sublayer_builder *b, int x, struct attention shape)
{
    if (b->family->output_gate != GATE_PROJECTION)
        return 0;
    return op_linear(b, x, name_or(b->family->names.attention_gate, "gate_proj"),
                     QUENCH_ROLE_ATTENTION_GATE, shape.heads * shape.value_size);
}

static int clamp(struct sublayer_builder *b, int x)
{
    float limit = settings_scalar(b->settings, "clip_qkv", 0);
    return limit > 0 ? op_append(b, (struct op){OP_CONVERT, {x}, .into = x, .limit = limit}) : x;
}

/* From a projection to what attention reads: the queries, or else the keys. */
static int norm_and_rotate(struct sublayer_builder *b, int x, int64_t size, bool query)
{
    enum qk_norm norm =
        settings_flag(b->settings, "use_qk_norm", false) ? QK_NORM_HEAD : b->family->qk_norm;
    if (norm == QK_NORM_PLAIN)
        x = op_norm_plain(b, x, size,
                          query ? settings_scalar(b->settings, "qk_scale_factor", 1) : 1);
    else if (norm != QK_NORM_NONE)
        x = op_norm_heads(b, x,
                          query ? name_or(b->family->names.q_norm, "q_norm")
                                : name_or(b->family->names.k_norm, "k_norm"),
                          query ? ROLE_Q_NORM : ROLE_K_NORM,
                          norm == QK_NORM_WHOLE ? b->ops[x].width : size);
    return rotate(b, clamp(b, x), 0, size, query);
}

/* Whether layers that share keys and values will read this one's: it is the last of its type. */
static bool lends_keys(const struct sublayer_builder *b)
{
    int layer = b->sublayer.layer, first = attention_first_sharing_layer(b->architecture),
        next = layer + 1;
    bool windowed = is_windowed(b->architecture, layer);
    while (next < b->decoder->layer_count && is_windowed(b->architecture, next) != windowed)
        next++;
    return next >= first && next < b->decoder->layer_count;
}

/* Fills in kv[0] and kv[1]. `qkv` is the fused projection, or 0. */
static void keys_and_values(struct sublayer_builder *b, int x, int qkv, struct attention *shape,
                            int kv[2])
{
    bool windowed = is_windowed(b->architecture, b->sublayer.layer);
    int *states = b->architecture->shared_states[windowed];
    int64_t size = shape->head_size, width = shape->kv_heads * size, queries = shape->heads * size;
    if (b->sublayer.layer >= attention_first_sharing_layer(b->architecture)) {
        if (!states[0] || b->decoder->states[states[0]].width != width)
            settings_lack(b->settings, "layers that share keys which no earlier layer has");
        for (int i = 0; i < 2; i++)
            kv[i] = op_load(b, states[i]);
        shape->cached = 0;
        return;
    }
    int k =
        qkv ? op_slice(b, qkv, queries, width) : op_linear(b, x, "k_proj", QUENCH_ROLE_K, width);
    int v = qkv ? op_slice(b, qkv, queries + width, width)
            : !windowed && settings_flag(b->settings, "attention_k_eq_v", false)
                ? k
                : op_linear(b, x, "v_proj", QUENCH_ROLE_V, shape->kv_heads * shape->value_size);
    b->ops[v].scale = settings_scalar(b->settings, "attention_value_scale", 1);
    kv[1] = clamp(b, b->family->normed_values ? op_norm_plain(b, v, size, 1) : v);
    kv[0] = norm_and_rotate(b, k, size, false);
    for (int i = 0; i < 2 && lends_keys(b); i++)
        op_store(b, builder_state(b, &states[i], ELEMENT_F32, width), kv[i]);
}

int attention_block(struct sublayer_builder *b, int x)
{
    struct attention shape = attention_begin(b);
    enum output_gate gating = b->family->output_gate;
    int64_t size = shape.head_size, queries = shape.heads * size;
    int qkv = b->family->fused_qkv ? op_linear(b, x, "qkv_proj", QUENCH_ROLE_QKV,
                                               queries + 2 * shape.kv_heads * size)
                                   : 0;
    int q =
        qkv ? op_slice(b, qkv, 0, queries)
            : op_linear(b, x, "q_proj", QUENCH_ROLE_Q, queries * (gating == GATE_IN_QUERY ? 2 : 1));
    int gate = 0, kv[2];
    if (gating == GATE_IN_QUERY) {
        gate = op_heads(b, q, shape.heads, size, size, 0);
        q = op_heads(b, q, shape.heads, 0, size, 0);
    }
    q = norm_and_rotate(b, q, size, true);
    keys_and_values(b, x, qkv, &shape, kv);
    b->bias = false;
    gate = gate ? gate : project_gate(b, x, shape);
    int mask = choose_keys(b, x, 0);
    int out = op_attention(b, shape, (const int[OP_MAX_INPUTS]){q, kv[0], kv[1], mask});
    if (gating == GATE_SOFTPLUS)
        out = gate_by_softplus(b, x, out, shape);
    return project_out(b, gate ? op_gate(b, gate, out, ACTIVATION_SIGMOID) : out);
}

/* transformers gives these norms its default epsilon, not the config's, except in GLM-5.3-Flash. */
static int latent_norm(struct sublayer_builder *b, int x, const char *name, int role)
{
    int normed = op_norm(b, x, name, role, ELEMENT_BF16);
    if (b->family->streams == STREAMS_ONE)
        b->ops[normed].norm.epsilon = 1e-6F;
    return normed;
}

/* A head's key is its own unrotated part, then the rotated part that all heads share. */
int latent_attention_block(struct sublayer_builder *b, int x)
{
    struct attention shape = attention_begin(b);
    int64_t q_rank = settings_count(b->settings, "q_lora_rank", 0);
    int64_t kv_rank = settings_size(b->settings, "kv_lora_rank", 0);
    int64_t rotated = settings_count(b->settings, "qk_rope_head_dim", 0),
            plain = shape.head_size - rotated;
    shape.scale *= b->decoder->rope_count ? b->decoder->ropes[0].score_scale : 1;
    settings_require(b->settings, q_rank || !b->family->indexer, "an indexer needs q_lora_rank");
    shape.cached = kv_rank + rotated;
    int q = q_rank ? op_linear(b, x, "q_a_proj", QUENCH_ROLE_Q_A, q_rank) : 0;
    int latent = op_linear(b, x, "kv_a_proj_with_mqa", QUENCH_ROLE_KV_A, kv_rank + rotated);
    b->bias = false;
    int q_latent = q ? latent_norm(b, q, "q_a_layernorm", ROLE_Q_A_NORM) : 0;
    q = q ? op_linear(b, q_latent, "q_b_proj", QUENCH_ROLE_Q_B, shape.heads * shape.head_size)
          : op_linear(b, x, "q_proj", QUENCH_ROLE_Q, shape.heads * shape.head_size);
    int normed = latent_norm(b, op_slice(b, latent, 0, kv_rank), "kv_a_layernorm", ROLE_KV_A_NORM);
    int kv = op_linear(b, normed, "kv_b_proj", QUENCH_ROLE_KV_B,
                       shape.heads * (plain + shape.value_size));
    int k =
        op_heads(b, kv, shape.heads, 0, plain, rotated ? op_slice(b, latent, kv_rank, rotated) : 0);
    int v = op_heads(b, kv, shape.heads, plain, shape.value_size, 0);
    q = rotate(b, q, plain, shape.head_size, true);
    k = rotate(b, k, plain, shape.head_size, false);
    int gate = project_gate(b, x, shape), mask = choose_keys(b, x, q_latent);
    int out = op_attention(b, shape, (const int[OP_MAX_INPUTS]){q, k, v, mask});
    return project_out(b, gate ? op_gate(b, gate, out, ACTIVATION_SIGMOID) : out);
}
