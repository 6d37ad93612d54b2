/* Indexers, which choose the keys that each query of sparse attention sees. */
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

enum { LARGEST_HEAD = 1 << 12, MOST_HEADS = 1 << 12, LARGEST_RATIO = 1 << 12 };

struct index_shape index_shape(struct sublayer_builder *b)
{
    struct index_shape shape = {settings_size(b->settings, "index_n_heads", 0),
                                settings_size(b->settings, "index_head_dim", 0)};
    bool sound = shape.heads <= MOST_HEADS && shape.size <= LARGEST_HEAD;
    settings_require(b->settings, sound, "an indexer can have at most %d heads, of %d channels",
                     MOST_HEADS, LARGEST_HEAD);
    if (shape.size < b->decoder->ropes[0].width)
        settings_lack(b->settings, "an indexer whose heads are narrower than RoPE");
    return sound ? shape : (struct index_shape){1, 1};
}

int op_pool(struct sublayer_builder *b, int x, int gates, const char *biases, int64_t ratio,
            int64_t width)
{
    settings_require(b->settings, ratio <= LARGEST_RATIO, "at most %d tokens can be pooled",
                     LARGEST_RATIO);
    return op_append(b, (struct op){OP_POOL,
                                    {x, gates},
                                    width,
                                    ELEMENT_F32,
                                    .weights = {bare_tensor(biases, ratio, b->ops[x].width)},
                                    .select = {.ratio = ratio}});
}

int op_select(struct sublayer_builder *b, int q, int k, int weights, int candidates,
              struct key_selection selection)
{
    int64_t masks = selection.by_block ? b->ops[q].width / b->ops[k].width : 1;
    settings_require(b->settings, selection.budget > 0, "the indexer's budget is under one group");
    int64_t *dense = &b->decoder->dense_positions,
            own = selection.budget * selection.ratio * max64(selection.span, 1);
    *dense = *dense ? min64(*dense, own) : own;
    return op_append(b, (struct op){OP_SELECT,
                                    {q, k, weights, candidates},
                                    masks,
                                    ELEMENT_F32,
                                    .by_position = true,
                                    .select = selection});
}

void op_store_mask(struct sublayer_builder *b, int *number, int mask)
{
    int state = builder_state(b, number, ELEMENT_F32, 1);
    b->decoder->states[state].by_position = true;
    op_store(b, state, mask);
}

/* Whether the layer takes the last indexer's choice. */
static bool shares_choice(struct sublayer_builder *b, int layer)
{
    struct settings *settings = b->settings;
    const json_t *types = config_first(settings->values, "indexer_types index_topk_pattern");
    const char *type = json_string_value(json_array_get(types, (size_t)layer));
    if (json_is_string(types))
        return (size_t)layer < json_string_length(types) && json_string_value(types)[layer] == 'S';
    if (types)
        return type && (strcmp(type, "shared") == 0 || strcmp(type, "S") == 0);
    int64_t since = layer + 1 - settings_count(settings, "index_skip_topk_offset", 2);
    return max64(since, 0) % max64(settings_count(settings, "index_topk_freq", 1), 1) != 0;
}

static int choose_latent(struct sublayer_builder *b, int x, int latent)
{
    struct settings *settings = b->settings;
    struct index_shape shape = index_shape(b);
    int64_t ratio = settings_size(settings, "index_kpool", 1);
    b->parent = "self_attn.indexer";
    int q = op_kept_linear(b, latent, "wq_b", shape.heads * shape.size);
    int k = op_kept_linear(b, x, "wk", shape.size);
    int weights = op_kept_linear(b, x, "weights_proj", shape.heads);
    k = op_append(b, (struct op){OP_LAYER_NORM,
                                 {k},
                                 .into = k,
                                 .weights = {{"k_norm", QUENCH_ROLE_OTHER, .rows = shape.size},
                                             bare_tensor("k_norm.bias", shape.size, 0)},
                                 .norm = {.epsilon = 1e-6F}});
    if (settings_has(settings, "index_kpool")) {
        int gates =
            op_project(b, op_convert(b, x, ELEMENT_F32), "index_kpool_compress_gate", shape.size);
        k = op_pool(b, k, gates, "index_kpool_compress_ape", ratio, shape.size);
    }
    struct rotation rotation = {b->decoder->ropes, shape.size,
                                .adjacent = b->family->adjacent_index_rope};
    if (b->decoder->rope_count) {
        q = op_rope(b, q, 0, rotation);
        k = op_rope(b, k, 0, rotation);
    }
    return op_select(b, q, k, weights, 0,
                     (struct key_selection){ratio, settings_size(settings, "index_topk", 0) / ratio,
                                            .tail = true});
}

int latent_indexer(struct sublayer_builder *b, int x, int latent)
{
    int *state = &b->architecture->mask_state, layer = b->sublayer.layer;
    if (shares_choice(b, layer)) {
        settings_require(b->settings, *state,
                         "a layer shares an indexer that no earlier layer has");
        return *state ? op_load(b, *state) : 0;
    }
    int mask = choose_latent(b, x, latent);
    int next = layer + 1;
    while (next < b->decoder->layer_count && attention_is_linear(b->architecture, next))
        next++;
    if (next < b->decoder->layer_count && shares_choice(b, next))
        op_store_mask(b, state, mask);
    return mask;
}

/* A group's key is the mean of its tokens', turned as its first token's would be. */
int mean_pooled_indexer(struct sublayer_builder *b, int x, int latent)
{
    (void)latent;
    struct index_shape shape = index_shape(b);
    int64_t ratio = settings_size(b->settings, "indexer_compress_ratio", 0),
            queries = shape.heads * shape.size;
    struct rotation rotation = {b->decoder->ropes, .head_size = shape.size};
    b->parent = "self_attn.indexer";
    int both = op_kept_linear(b, x, "index_qk_proj", queries + shape.size);
    int q = op_norm_heads(b, op_slice(b, both, 0, queries), "q_layernorm", QUENCH_ROLE_OTHER,
                          shape.size);
    q = op_rope(b, q, 0, rotation);
    int k = op_pool(b, op_slice(b, both, queries, shape.size), 0, NULL, ratio, shape.size);
    rotation.lag = ratio - 1;
    k = op_rope(b, op_norm_heads(b, k, "k_layernorm", QUENCH_ROLE_OTHER, shape.size), 0, rotation);
    return op_select(b, q, k, 0, 0,
                     (struct key_selection){ratio,
                                            settings_size(b->settings, "indexer_budget", 0) / ratio,
                                            .tail = true});
}

int block_indexer(struct sublayer_builder *b, int x, int latent)
{
    (void)latent;
    struct settings *settings = b->settings;
    const char *type = attention_layer_type(settings, b->sublayer.layer);
    if (!type || strcmp(type, "full_attention") == 0)
        return 0;
    struct index_shape shape = index_shape(b);
    struct rotation rotation = {b->decoder->ropes, .head_size = shape.size};
    settings_require(settings, shape.heads == settings_size(settings, "num_key_value_heads", 0),
                     "the indexer needs a head for each key head");
    int q = op_kept_linear(b, x, "index_q_proj", shape.heads * shape.size),
        k = op_kept_linear(b, x, "index_k_proj", shape.size);
    q = op_rope(b, op_norm_heads(b, q, "index_q_norm", QUENCH_ROLE_OTHER, shape.size), 0, rotation);
    k = op_rope(b, op_norm_heads(b, k, "index_k_norm", QUENCH_ROLE_OTHER, shape.size), 0, rotation);
    return op_select(b, q, k, 0, 0,
                     (struct key_selection){settings_size(settings, "index_block_size", 0),
                                            settings_size(settings, "index_topk_blocks", 0),
                                            settings_count(settings, "index_local_blocks", 0),
                                            .by_block = true});
}
