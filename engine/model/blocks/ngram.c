/* Qwen's n-gram layer and DeepSeek's Engram: rows of a hashed table, gated into each stream of the
 * residual. */
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/pcg64.h"
#include "engine/model/blocks/builder.h"

enum { MOST_PARTS = 4096, SEED_STEP = 10007 };

static uint64_t splitmix64(uint64_t value)
{
    value = (value ^ value >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    value = (value ^ value >> 27) * UINT64_C(0x94D049BB133111EB);
    return value ^ value >> 31;
}

static int64_t next_prime(int64_t after)
{
    for (int64_t number = max64(after + 1, 2);; number++) {
        int64_t divisor = 2;
        while (divisor * divisor <= number && number % divisor)
            divisor++;
        if (divisor * divisor > number)
            return number;
    }
}

/*
 * Gives the sublayer the hash of the model's table number `index`, but for its multipliers and end
 * token. The heads of all tables take the primes from `least` on in turn. NULL on failure.
 */
static struct ngram_hash *new_hash(struct sublayer_builder *b, int index, int64_t orders,
                                   int64_t heads_per_order, int64_t least)
{
    int64_t heads = (orders - 1) * heads_per_order;
    bool sound = orders > 1 && orders <= NGRAM_MOST_ORDERS && heads <= NGRAM_MOST_HEADS &&
                 index < NGRAM_MOST_TABLES;
    settings_require(b->settings, sound, "its n-gram table has sizes that quench does not take");
    struct ngram_hash *hash = b->sublayer.hash = sound ? NEW(struct ngram_hash, 1) : NULL;
    settings_require_memory(b->settings, hash);
    if (!hash)
        return NULL;
    *hash = (struct ngram_hash){(int)orders, .heads = (int)heads};
    for (int64_t head = -index * heads, prime = least - 1; head < heads; head++) {
        prime = next_prime(prime);
        if (head >= 0) {
            hash->sizes[head] = prime;
            hash->offsets[head] = head ? hash->offsets[head - 1] + hash->sizes[head - 1] : 0;
        }
    }
    return hash;
}

static int64_t hashed_rows(const struct ngram_hash *hash)
{
    return hash->offsets[hash->heads - 1] + hash->sizes[hash->heads - 1];
}

/* Multipliers are odd, and 2 * this bound * any of so many ids does not overflow. */
static uint64_t multiplier_bound(int64_t ids)
{
    return (uint64_t)max64(INT64_MAX / ids / 2, 1);
}

/* Each stream gains the value, as far as its own normed vector agrees with its key. */
static int gate_value(struct sublayer_builder *b, int value, int keys, int queries)
{
    int64_t streams = residual_streams(b->architecture);
    int gates =
        op_append(b, (struct op){OP_AGREEMENT, {keys, queries}, streams, .type = ELEMENT_F32});
    return op_mix(b, value, gates, streams, 1);
}

/* ---- Qwen, with the constants that transformers makes ---- */

static int look_up(struct sublayer_builder *b, int index)
{
    const uint64_t gamma = UINT64_C(0x9E3779B97F4A7C15);
    struct settings *settings = b->settings;
    int64_t orders = settings_size(settings, "ngram_size", 0);
    int64_t width = settings_size(settings, "ple_embed_dim", b->decoder->hidden_size),
            parts = settings_size(settings, "split_ngram_parts", 0);
    struct ngram_hash *hash =
        new_hash(b, index, orders, settings_size(settings, "heads_per_ngram", 0),
                 settings_size(settings, "ngram_vocab_size_base", 0));
    bool sound = hash && width % hash->heads == 0 && parts <= MOST_PARTS;
    settings_require(settings, sound, "its n-gram table has sizes that quench does not take");
    if (!sound)
        return op_load(b, STATE_RESIDUAL);
    uint64_t seed = (uint64_t)(settings_count(settings, "seed", 0) + SEED_STEP * (int64_t)index);
    uint64_t bound = multiplier_bound(b->decoder->vocabulary_size);
    for (int i = 0; i < orders; i++)
        hash->multipliers[i] =
            (int64_t)(2 * (splitmix64(seed + gamma * (uint64_t)(i + 2)) % bound) + 1);
    const json_t *ends = json_object_get(settings->values, "eos_token_id");
    hash->end_token = json_integer_value(json_is_array(ends) ? json_array_get(ends, 0) : ends);
    int64_t heads = hash->heads,
            multiple = settings_size(settings, "make_ngram_vocab_size_divisible_by", 0);
    struct weight table = {"ngram_embedding.shard_",
                           QUENCH_ROLE_LAYER_EMBEDDING,
                           round_up(hashed_rows(hash), multiple),
                           width / heads,
                           .kept = true,
                           .parts = (int)parts};
    hash->modules = NEW(int, parts);
    settings_require_memory(settings, hash->modules);
    b->parent = "ple.ple_embedding";
    return op_append(
        b, (struct op){
               OP_NGRAMS, .width = width, ELEMENT_BF16,
               .weights = {table, integer_tensor("layer_multipliers", orders, 0, hash->multipliers),
                           integer_tensor("ngram_heads_vocab_sizes", heads, 0, hash->sizes),
                           integer_tensor("ngram_heads_offsets", heads, 0, hash->offsets)}});
}

static int ple_block(struct sublayer_builder *b, int index)
{
    int rows = look_up(b, index), residual = op_load(b, STATE_RESIDUAL);
    b->parent = "ple";
    int keys = op_kept_linear(b, rows, "key_proj", b->ops[residual].width);
    int value = op_kept_linear(b, rows, "value_proj", b->decoder->hidden_size);
    keys = op_norm_streams(b, keys, "norm_key");
    int gated = gate_value(b, value, keys, op_norm_streams(b, residual, "norm_query"));
    int x = op_convolve(b, op_norm_streams(b, gated, "norm_conv"), "conv1d", NULL,
                        "ple_conv_kernel_size");
    b->ops[x].convolution.dilation = settings_size(b->settings, "ngram_size", 0);
    x = op_append(b, (struct op){OP_ADD, {gated}, .into = x});
    return op_append(b, (struct op){OP_ADD, {x}, .into = residual});
}

/* ---- DeepSeek, whose checkpoints do not hold the constants ---- */

static int look_up_engram(struct sublayer_builder *b, int index)
{
    struct settings *settings = b->settings;
    struct ngram_hash *hash =
        new_hash(b, index, settings_size(settings, "engram_max_ngram_size", 0),
                 settings_size(settings, "engram_n_heads", 0),
                 settings_size(settings, "engram_vocab_size", 0));
    if (!hash)
        return op_load(b, STATE_RESIDUAL);
    b->decoder->merged_count = settings_size(settings, "engram_compressed_vocab_size", 0);
    struct pcg64 generator = pcg64_seeded((uint32_t)(SEED_STEP * b->sublayer.layer));
    for (int i = 0; i < hash->orders; i++)
        hash->multipliers[i] =
            (int64_t)(2 * pcg64_below(&generator, multiplier_bound(b->decoder->merged_count)) + 1);
    hash->end_token = settings_count(settings, "engram_pad_token_id", 0);
    const json_t *rows =
        json_array_get(json_object_get(settings->values, "engram_num_embeddings"), (size_t)index);
    const json_t *layer =
        json_array_get(json_object_get(settings->values, "engram_layer_ids"), (size_t)index);
    settings_require(settings, json_integer_value(layer) == b->sublayer.layer,
                     "engram_layer_ids must ascend");
    settings_require(settings, json_integer_value(rows) == hashed_rows(hash),
                     "engram_num_embeddings is not the sum of the heads' primes");
    settings_require(settings, hash->end_token < b->decoder->vocabulary_size,
                     "engram_pad_token_id is no token");
    struct weight table = {"embed", QUENCH_ROLE_LAYER_EMBEDDING, hashed_rows(hash),
                           settings_size(settings, "engram_head_dim", 0), .kept = true};
    return op_append(b, (struct op){OP_NGRAMS, .width = hash->heads * table.columns, ELEMENT_BF16,
                                    .weights = {table}});
}

/* Its gain is stored as [streams, H]. */
static int norm_by_factor(struct sublayer_builder *b, int x, const char *name, int role)
{
    x = op_norm_streams(b, x, name);
    struct weight *gain = b->ops[x].weights;
    gain->role = role;
    gain->rows = residual_streams(b->architecture);
    gain->taps = b->decoder->hidden_size;
    gain->bare = true;
    return x;
}

/* wkv gives a key for each stream, and then the value. */
static int engram_block(struct sublayer_builder *b, int index)
{
    b->parent = "engram";
    int rows = look_up_engram(b, index), residual = op_load(b, STATE_RESIDUAL);
    int64_t all = b->ops[residual].width, hidden = b->decoder->hidden_size;
    int both = op_kept_linear(b, rows, "wkv", all + hidden);
    int queries = norm_by_factor(b, residual, "q_weight", ROLE_FIRST_FACTOR);
    int keys = norm_by_factor(b, op_slice(b, both, 0, all), "k_weight", ROLE_SECOND_FACTOR);
    int x = gate_value(b, op_slice(b, both, all, hidden), keys, queries);
    b->ops[x].into = residual;
    return x;
}

void ngram_sublayer(struct architecture *architecture, int layer)
{
    const struct settings *settings = &architecture->settings;
    bool engram = settings_has(settings, "engram_layer_ids");
    const char *key = engram ? "engram_layer_ids" : "ple_layer_ids";
    int first = engram ? 0 : 1, index = 0; /* the number that the list has for layer 0 */
    if (!settings_lists(settings, key, first + layer))
        return;
    for (int i = 0; i < layer; i++)
        index += settings_lists(settings, key, first + i);
    struct sublayer_builder b;
    builder_begin(&b, architecture, layer, QUENCH_BLOCK_LAYER_INPUT);
    op_store(&b, STATE_RESIDUAL, engram ? engram_block(&b, index) : ple_block(&b, index));
    builder_end(&b);
}
