/* DeepSeek V4's attention: a window of tokens, and pooled entries for all that came before. */
#include "engine/model/blocks/builder.h"

enum { INDEXED_RATIO = 4 }; /* at which groups overlap, and an indexer chooses among them */

static int64_t compress_ratio(struct sublayer_builder *b)
{
    const json_t *ratio = json_array_get(json_object_get(b->settings->values, "compress_ratios"),
                                         (size_t)b->sublayer.layer);
    bool sound = json_is_integer(ratio) && json_integer_value(ratio) >= 0 &&
                 json_integer_value(ratio) <= LARGEST_SETTING;
    settings_require(b->settings, sound,
                     "compress_ratios must hold a whole number for every layer");
    return sound ? json_integer_value(ratio) : 0;
}

/* The last channels of each head turn. */
static int rotate_end(struct sublayer_builder *b, int x, struct rotation rotation)
{
    return op_rope(b, x, rotation.head_size - rotation.table->width, rotation);
}

static int compress(struct sublayer_builder *b, int x, const char *parent, int64_t ratio,
                    struct rotation rotation)
{
    int64_t size = rotation.head_size, width = ratio == INDEXED_RATIO ? 2 * size : size;
    b->parent = parent;
    int values = op_kept_linear(b, x, "wkv", width), gates = op_kept_linear(b, x, "wgate", width);
    x = op_norm_heads(b, op_pool(b, values, gates, "ape", ratio, size), "norm", QUENCH_ROLE_OTHER,
                      size);
    rotation.lag = ratio - 1;
    return rotate_end(b, x, rotation);
}

static int choose_entries(struct sublayer_builder *b, int x, int latent, struct rotation rotation)
{
    struct index_shape shape = index_shape(b);
    rotation.head_size = shape.size;
    int k = compress(b, x, "attn.indexer.compressor", INDEXED_RATIO, rotation);
    b->parent = "attn.indexer";
    int q = rotate_end(b, op_kept_linear(b, latent, "wq_b", shape.heads * shape.size), rotation);
    int weights = op_kept_linear(b, x, "weights_proj", shape.heads);
    return op_select(b, q, k, weights,
                     (struct key_selection){INDEXED_RATIO,
                                            .budget = settings_size(b->settings, "index_topk", 0)});
}

/* One vector is both key and value, so the result is turned back by the query's position. */
int compressed_attention_block(struct sublayer_builder *b, int x)
{
    struct settings *settings = b->settings;
    struct attention shape = attention_begin(b);
    int64_t ratio = compress_ratio(b), size = shape.cached = shape.head_size,
            queries = shape.heads * size;
    int64_t groups = settings_size(settings, "o_groups", 0),
            rank = settings_size(settings, "o_lora_rank", 0);
    struct rotation rotation = {&b->decoder->ropes[ratio == 0], size, .adjacent = true};
    settings_require(settings, queries % groups == 0 && rank <= LARGEST_SETTING / groups,
                     "o_groups must divide the heads' channels");
    settings_require(settings, shape.kv_heads == 1, "num_key_value_heads must be 1");
    shape.ratio = ratio;
    int latent =
        op_linear(b, x, "wq_a", QUENCH_ROLE_Q_A, settings_size(settings, "q_lora_rank", 0));
    int kv = op_linear(b, x, "wkv", QUENCH_ROLE_KV_A, size);
    latent = op_norm(b, latent, "q_norm", ROLE_Q_A_NORM, ELEMENT_BF16);
    int q = op_linear(b, latent, "wq_b", QUENCH_ROLE_Q_B, queries);
    q = rotate_end(b, op_norm_plain(b, q, size, 1), rotation);
    kv = op_norm_heads(b, kv, "kv_norm", ROLE_KV_A_NORM, size);
    b->ops[kv].weights[0].other_name = "norm";
    kv = rotate_end(b, kv, rotation);
    int entries = ratio ? compress(b, x, "attn.compressor", ratio, rotation) : 0;
    int mask = ratio == INDEXED_RATIO ? choose_entries(b, x, latent, rotation) : 0;
    b->parent = "attn";
    int out = op_attention(b, shape, (const int[OP_MAX_INPUTS]){q, kv, kv, mask, entries});
    rotation.inverse = true;
    out = op_convert(b, rotate_end(b, op_convert(b, out, ELEMENT_F32), rotation), ELEMENT_BF16);
    out = op_linear(b, out, "wo_a", QUENCH_ROLE_OTHER, groups * rank);
    b->ops[out].weights[0].columns = queries / groups;
    return op_linear(b, op_convert(b, out, ELEMENT_BF16), "wo_b", QUENCH_ROLE_O,
                     b->decoder->hidden_size);
}
