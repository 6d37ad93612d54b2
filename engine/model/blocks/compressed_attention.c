/*
 * DeepSeek V4's attention: a window of tokens, and pooled entries for all that came before. In V4.1
 * a few layers make the entries and choose among them for all.
 */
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

static bool shares_entries(const struct sublayer_builder *b)
{
    return settings_has(b->settings, "kv_source_layer_ids");
}

/* Normed, and not yet rotated. */
static int compress(struct sublayer_builder *b, int x, const char *parent, int64_t ratio,
                    int64_t size)
{
    int64_t width = ratio == INDEXED_RATIO ? 2 * size : size;
    bool shared = shares_entries(b);
    b->parent = parent;
    int values = op_kept_linear(b, x, "wkv", width);
    if (ratio > 1 || !shared)
        values = op_pool(b, values, op_kept_linear(b, x, "wgate", width), shared ? NULL : "ape",
                         ratio, size);
    return op_norm_heads(b, values, "norm", QUENCH_ROLE_OTHER, size);
}

/* An entry turns as its group's first token would. */
static int rotate_entries(struct sublayer_builder *b, int x, int64_t ratio,
                          struct rotation rotation)
{
    rotation.head_size = b->ops[x].width;
    rotation.lag = ratio - 1;
    return rotate_end(b, x, rotation);
}

/* What attention sees besides its window. Either may be 0. */
struct entries {
    int values, mask;
};

static bool picks_candidates(const struct sublayer_builder *b)
{
    const json_t *source = json_object_get(b->settings->values, "candidate_source_layer_id");
    return json_is_integer(source) && json_integer_value(source) == b->sublayer.layer;
}

/* Later indexers choose only within the best blocks of this one. */
static void store_candidates(struct sublayer_builder *b, int q, int keys, int weights,
                             struct key_selection own)
{
    struct key_selection blocks = {own.ratio,
                                   settings_size(b->settings, "candidate_topk_blocks", 0),
                                   .span = settings_size(b->settings, "candidate_block_size", 0)};
    if ((blocks.budget - 1) * blocks.span + 1 < own.budget)
        settings_lack(b->settings, "candidate blocks that may hold fewer entries than index_topk");
    b->architecture->candidate_ratio = own.ratio;
    op_store_mask(b, &b->architecture->candidate_state, op_select(b, q, keys, weights, 0, blocks));
}

static int choose_entries(struct sublayer_builder *b, int x, int latent, int keys, int64_t ratio,
                          struct rotation rotation)
{
    struct index_shape shape = index_shape(b);
    rotation.head_size = shape.size;
    b->parent = "attn.indexer";
    int q = rotate_end(b, op_kept_linear(b, latent, "wq_b", shape.heads * shape.size), rotation);
    int weights = op_kept_linear(b, x, "weights_proj", shape.heads);
    struct key_selection own = {ratio, .budget = settings_size(b->settings, "index_topk", 0)};
    int state = b->architecture->candidate_state;
    settings_require(b->settings, !state || ratio == b->architecture->candidate_ratio,
                     "indexers behind candidate_source_layer_id need that layer's compress ratio");
    int mask = op_select(b, q, keys, weights, state ? op_load(b, state) : 0, own);
    if (picks_candidates(b))
        store_candidates(b, q, keys, weights, own);
    return mask;
}

static struct entries own_entries(struct sublayer_builder *b, int x, int latent, int64_t ratio,
                                  struct rotation rotation)
{
    if (!ratio)
        return (struct entries){0};
    int values = compress(b, x, "attn.compressor", ratio, rotation.head_size);
    values = rotate_entries(b, values, ratio, rotation);
    if (ratio != INDEXED_RATIO)
        return (struct entries){.values = values};
    int keys = compress(b, x, "attn.indexer.compressor", ratio, index_shape(b).size);
    keys = rotate_entries(b, keys, ratio, rotation);
    return (struct entries){values, choose_entries(b, x, latent, keys, ratio, rotation)};
}

/* Stores the entries and their index keys, and returns the entries. */
static int make_shared_entries(struct sublayer_builder *b, int x, int64_t ratio,
                               struct rotation rotation, int *keys)
{
    struct architecture *architecture = b->architecture;
    int64_t size = index_shape(b).size;
    int values = compress(b, x, "attn.compressor", ratio, rotation.head_size);
    b->parent = "attn.indexer";
    *keys = op_kept_linear(b, op_convert(b, values, ELEMENT_BF16), "wk", size);
    *keys = op_norm_heads(b, *keys, "k_norm", QUENCH_ROLE_OTHER, size);
    *keys = rotate_entries(b, *keys, ratio, rotation);
    values = rotate_entries(b, values, ratio, rotation);
    op_store(b, builder_state(b, &architecture->index_key_state, ELEMENT_F32, size), *keys);
    op_store(b, builder_state(b, &architecture->entry_state, ELEMENT_F32, rotation.head_size),
             values);
    architecture->entry_ratio = ratio;
    return values;
}

static struct entries shared_entries(struct sublayer_builder *b, int x, int latent, int64_t ratio,
                                     struct rotation rotation)
{
    struct architecture *architecture = b->architecture;
    bool makes = settings_lists(b->settings, "kv_source_layer_ids", b->sublayer.layer);
    bool chooses = settings_lists(b->settings, "index_source_layer_ids", b->sublayer.layer);
    bool sound = ratio ? ratio <= 2 && (makes ? chooses : ratio == architecture->entry_ratio)
                       : !makes && !chooses;
    settings_require(b->settings, sound,
                     "layer %d does not fit compress_ratios, kv_source_layer_ids and "
                     "index_source_layer_ids",
                     b->sublayer.layer);
    settings_require(b->settings, chooses || !picks_candidates(b),
                     "candidate_source_layer_id has no indexer");
    if (!ratio || !sound)
        return (struct entries){0};
    int keys = chooses && !makes ? op_load(b, architecture->index_key_state) : 0;
    int values = makes ? make_shared_entries(b, x, ratio, rotation, &keys)
                       : op_load(b, architecture->entry_state);
    if (!chooses)
        return (struct entries){values, op_load(b, architecture->mask_state)};
    int mask = choose_entries(b, x, latent, keys, ratio, rotation);
    op_store_mask(b, &architecture->mask_state, mask);
    return (struct entries){values, mask};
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
    q = rotate_end(b, shares_entries(b) ? q : op_norm_heads(b, q, NULL, 0, size), rotation);
    kv = op_norm_heads(b, kv, "kv_norm", ROLE_KV_A_NORM, size);
    b->ops[kv].weights[0].other_name = "norm";
    kv = rotate_end(b, kv, rotation);
    struct entries entries =
        (shares_entries(b) ? shared_entries : own_entries)(b, x, latent, ratio, rotation);
    b->parent = "attn";
    int out =
        op_attention(b, shape, (const int[OP_MAX_INPUTS]){q, kv, kv, entries.mask, entries.values});
    rotation.inverse = true;
    out = op_linear(b, rotate_end(b, out, rotation), "wo_a", QUENCH_ROLE_OTHER, groups * rank);
    b->ops[out].weights[0].columns = queries / groups;
    return op_linear(b, op_convert(b, out, ELEMENT_BF16), "wo_b", QUENCH_ROLE_O,
                     b->decoder->hidden_size);
}
