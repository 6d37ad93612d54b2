/* Qwen's n-gram layer: rows of a hashed table, gated into each stream of the residual. */
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

enum { MOST_PARTS = 4096, MOST_LAYERS_WITH_TABLES = 8 };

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

/* As transformers makes the constants of the model's table number `index`. Returns its rows. */
static int64_t make_hash(struct sublayer_builder *b, struct ngram_hash *hash, int index)
{
    const uint64_t gamma = UINT64_C(0x9E3779B97F4A7C15);
    struct settings *settings = b->settings;
    uint64_t seed =
        (uint64_t)settings_count(settings, "seed", 0) + UINT64_C(10007) * (uint64_t)index;
    uint64_t bound = (uint64_t)max64(INT64_MAX / b->decoder->vocabulary_size / 2, 1);
    for (int i = 0; i < hash->orders; i++)
        hash->multipliers[i] =
            (int64_t)(2 * (splitmix64(seed + gamma * (uint64_t)(i + 2)) % bound) + 1);
    int64_t prime = settings_size(settings, "ngram_vocab_size_base", 0) - 1, rows = 0;
    for (int head = -index * hash->heads; head < hash->heads; head++) {
        prime = next_prime(prime);
        if (head >= 0) {
            hash->sizes[head] = prime;
            hash->offsets[head] = rows;
            rows += prime;
        }
    }
    const json_t *ends = json_object_get(settings->values, "eos_token_id");
    hash->end_token = json_integer_value(json_is_array(ends) ? json_array_get(ends, 0) : ends);
    return round_up(rows, settings_size(settings, "make_ngram_vocab_size_divisible_by", 0));
}

static int look_up(struct sublayer_builder *b, int index)
{
    struct settings *settings = b->settings;
    int64_t orders = settings_size(settings, "ngram_size", 0),
            heads = (orders - 1) * settings_size(settings, "heads_per_ngram", 0);
    int64_t width = settings_size(settings, "ple_embed_dim", b->decoder->hidden_size),
            parts = settings_size(settings, "split_ngram_parts", 0);
    bool sound = orders > 1 && orders <= NGRAM_MOST_ORDERS && heads <= NGRAM_MOST_HEADS &&
                 width % heads == 0 && parts <= MOST_PARTS && index < MOST_LAYERS_WITH_TABLES;
    settings_require(settings, sound, "its n-gram table has sizes that quench does not take");
    struct ngram_hash *hash = b->sublayer.hash = sound ? NEW(struct ngram_hash, 1) : NULL;
    settings_require_memory(settings, hash);
    if (!hash)
        return op_load(b, STATE_RESIDUAL);
    *hash = (struct ngram_hash){(int)orders, .heads = (int)heads};
    struct weight table = {"ngram_embedding.shard_",
                           QUENCH_ROLE_LAYER_EMBEDDING,
                           make_hash(b, hash, index),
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

void ngram_sublayer(struct architecture *architecture, int layer)
{
    int index = 0;
    bool listed = false;
    size_t i;
    const json_t *number;
    json_array_foreach(json_object_get(architecture->settings.values, "ple_layer_ids"), i, number)
    {
        index += json_integer_value(number) <= layer; /* they count from 1 */
        listed |= json_integer_value(number) == layer + 1;
    }
    if (!listed)
        return;
    struct sublayer_builder b;
    builder_begin(&b, architecture, layer, QUENCH_BLOCK_LAYER_INPUT);
    int rows = look_up(&b, index), residual = op_load(&b, STATE_RESIDUAL);
    int64_t streams = residual_streams(architecture);
    b.parent = "ple";
    int keys = op_kept_linear(&b, rows, "key_proj", b.ops[residual].width);
    int value = op_kept_linear(&b, rows, "value_proj", b.decoder->hidden_size);
    keys = op_norm_streams(&b, keys, "norm_key");
    int gates = op_append(&b, (struct op){OP_AGREEMENT,
                                          {keys, op_norm_streams(&b, residual, "norm_query")},
                                          streams,
                                          .type = ELEMENT_F32});
    int gated = op_mix(&b, value, gates, streams, 1);
    int x = op_convolve(&b, op_norm_streams(&b, gated, "norm_conv"), "conv1d", NULL,
                        "ple_conv_kernel_size");
    b.ops[x].convolution.dilation = settings_size(b.settings, "ngram_size", 0);
    x = op_append(&b, (struct op){OP_ADD, {gated}, .into = x});
    op_store(&b, STATE_RESIDUAL, op_append(&b, (struct op){OP_ADD, {x}, .into = residual}));
    builder_end(&b);
}
