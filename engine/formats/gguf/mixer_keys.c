/* The keys of recurrent layers, indexers, residual streams and n-gram tables. */
#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/keys.h"
#include "engine/model/family.h"

static int64_t is_recurrent(const struct keys *keys, int layer)
{
    return decoder_op(keys->decoder, layer, OP_DELTA_RULE)->kind == OP_DELTA_RULE;
}

static void put_recurrent(const struct keys *keys, enum mixer mixer)
{
    struct gguf_writer *writer = keys->writer;
    const struct sublayer *last =
        decoder_last_with(keys->decoder, mixer == MIXER_CONVOLUTION ? OP_CONVOLVE : OP_DELTA_RULE);
    const struct op *rule = sublayer_op(last, OP_DELTA_RULE);
    gguf_put_u32(writer, mixer == MIXER_CONVOLUTION ? "shortconv.l_cache" : "ssm.conv_kernel",
                 sublayer_op(last, OP_CONVOLVE)->weights[0].taps);
    if (mixer == MIXER_KDA) {
        gguf_put_u32(writer, "kda.head_dim", rule->heads.size);
        if (rule->heads.lower_bound < 0)
            gguf_put_f32(writer, "kda.gate_lower_bound", rule->heads.lower_bound);
    } else if (mixer != MIXER_CONVOLUTION) {
        gguf_put_u32(writer, "ssm.state_size", rule->heads.size);
        gguf_put_u32(writer, "ssm.group_count", rule->heads.count);
        gguf_put_u32(writer, "ssm.time_step_rank", rule->weights[0].rows);
        gguf_put_u32(writer, "ssm.inner_size", rule->width);
    }
    if (mixer == MIXER_MAMBA)
        gguf_put_f32(writer, "attention.layer_norm_epsilon",
                     sublayer_op(last, OP_NORM)->norm.epsilon);
    if (mixer != MIXER_DELTA_NET)
        return;
    keys_put_list(keys, "attention.recurrent_layers", KIND_BOOL, is_recurrent);
    gguf_put_u32(writer, "full_attention_interval",
                 json_whole(keys->model->text_config, "full_attention_interval", 4));
}

static int64_t pooled_tokens(const struct keys *keys, int layer)
{
    return decoder_op(keys->decoder, layer, OP_SELECT)->select.ratio;
}

static void put_indexer(const struct keys *keys, const struct sublayer *last)
{
    struct gguf_writer *writer = keys->writer;
    const struct decoder *decoder = keys->decoder;
    const struct op *op = sublayer_op(last, OP_SELECT), *norm = sublayer_op(last, OP_LAYER_NORM);
    const struct key_selection *select = &op->select;
    gguf_put_u32(writer, "attention.indexer.head_count",
                 last->ops[op->in[0]].width / gguf_index_size(decoder));
    gguf_put_u32(writer, "attention.indexer.key_length", gguf_index_size(decoder));
    gguf_put_u32(writer, "attention.indexer.top_k",
                 select->budget * (select->tail ? select->ratio : 1));
    if (decoder->family->streams == STREAMS_GATED) {
        keys_put_list(keys, "attention.compress_ratios", KIND_I32, pooled_tokens);
        return;
    }
    if (keys->family->windows == WINDOWS_COMPRESSED)
        return;
    if (select->by_block) {
        gguf_put_u32(writer, "attention.indexer.block_size", select->ratio);
        gguf_put_u32(writer, "attention.indexer.local_blocks", select->local);
    } else if (select->ratio > 1) {
        gguf_put_u32(writer, "attention.indexer.kpool", select->ratio);
        gguf_put_integer(writer, "attention.indexer.kpool_select_tail", KIND_BOOL, select->tail);
        gguf_put_f32(writer, "attention.layer_norm_epsilon", norm->norm.epsilon);
    }
    /* False where attention has no indexer of its own. Prediction layers are not listed. */
    gguf_put_array(writer, "attention.indexer.types", KIND_BOOL, decoder->layer_count);
    for (int i = 0; i < decoder->layer_count; i++)
        gguf_put_bytes(writer, &(bool){pooled_tokens(keys, i) || is_recurrent(keys, i)}, 1);
}

static int64_t compress_ratio(const struct keys *keys, int layer)
{
    return decoder_attention(keys->decoder, layer)->ratio;
}

static void put_layers(const struct keys *keys, const char *key, layer_value *is_listed)
{
    int count = 0;
    for (int i = 0; i < keys->decoder->layer_count; i++)
        count += is_listed(keys, i) != 0;
    gguf_put_array(keys->writer, key, KIND_I32, count);
    for (int32_t i = 0; i < keys->decoder->layer_count; i++)
        if (is_listed(keys, i))
            gguf_put_bytes(keys->writer, &i, sizeof i);
}

/* Only such a layer has an indexer whose keys are not loaded. */
static int64_t makes_entries(const struct keys *keys, int layer)
{
    const struct op *select = decoder_op(keys->decoder, layer, OP_SELECT);
    const struct sublayer *at = &keys->decoder->sublayers[keys->decoder->layer_starts[layer]];
    at += at->hash != NULL;
    return select->kind && at->ops[select->in[1]].kind != OP_LOAD;
}

static void put_entry_sources(const struct keys *keys)
{
    const json_t *config = keys->model->text_config;
    put_layers(keys, "attention.kv_source_layers", makes_entries);
    put_layers(keys, "attention.indexer.source_layers", pooled_tokens);
    if (json_whole(config, "candidate_source_layer_id", NONE) < 0)
        return;
    gguf_put_integer(keys->writer, "attention.indexer.candidate_source_layer", KIND_I32,
                     json_whole(config, "candidate_source_layer_id", 0));
    gguf_put_u32(keys->writer, "attention.indexer.candidate_top_k_blocks",
                 json_whole(config, "candidate_topk_blocks", 0));
    gguf_put_u32(keys->writer, "attention.indexer.candidate_block_size",
                 json_whole(config, "candidate_block_size", 0));
}

static void put_compressed(const struct keys *keys)
{
    struct gguf_writer *writer = keys->writer;
    const struct decoder *decoder = keys->decoder;
    const struct op *attention = decoder_op(decoder, 0, OP_ATTENTION), *wo_a = attention;
    while (wo_a->kind != OP_LINEAR)
        wo_a++;
    int64_t groups = attention->width / wo_a->weights[0].columns;
    int hashed = 0;
    while (hashed < decoder->layer_count &&
           decoder_op(decoder, hashed, OP_EXPERTS)->weights[0].integers)
        hashed++;
    keys_put_list(keys, "attention.compress_ratios", KIND_I32, compress_ratio);
    gguf_put_u32(writer, "attention.output_group_count", groups);
    gguf_put_u32(writer, "attention.output_lora_rank", wo_a->width / groups);
    gguf_put_u32(writer, "hash_layer_count", hashed);
    if (decoder->family->lagged_streams)
        put_entry_sources(keys);
    else
        gguf_put_u32(writer, "embedding_length_out", decoder->states[STATE_RESIDUAL].width);
}

static void put_streams(const struct keys *keys)
{
    struct gguf_writer *writer = keys->writer;
    const struct decoder *decoder = keys->decoder;
    const struct op *mhc = decoder_op(decoder, 0, OP_HYPER_WEIGHTS);
    gguf_put_u32(writer, "hyper_connection.count",
                 decoder->states[STATE_RESIDUAL].width / decoder->hidden_size);
    if (mhc->kind) {
        gguf_put_u32(writer, "hyper_connection.sinkhorn_iterations", mhc->hyper.iterations);
        gguf_put_f32(writer, "hyper_connection.epsilon", mhc->hyper.epsilon);
    } else {
        gguf_put_u32(writer, "hyper_connection.low_rank",
                     decoder_op(decoder, NONE, OP_LINEAR)->weights[0].rows);
    }
}

/* Of the table in the layer's first sublayer, or NULL. */
static const struct ngram_hash *hash_of(const struct keys *keys, int layer)
{
    return keys->decoder->sublayers[keys->decoder->layer_starts[layer]].hash;
}

static int64_t has_table(const struct keys *keys, int layer)
{
    return hash_of(keys, layer) != NULL;
}

/* The constants of all tables in turn, whose rows follow each other. */
static void put_hashes(const struct keys *keys, const struct ngram_hash *last)
{
    static const char *const names[] = {"ple.layer_multipliers", "ple.head_offsets",
                                        "ple.head_vocab_sizes"};
    for (int key = 0; key < COUNT_OF(names); key++) {
        int64_t each = key ? last->heads : last->orders, rows = 0;
        gguf_put_array(keys->writer, names[key], KIND_U64,
                       each * max64(keys->decoder->table_count, 1));
        for (int layer = 0; layer < keys->decoder->layer_count; layer++) {
            const struct ngram_hash *hash = hash_of(keys, layer);
            for (int i = 0; hash && i < each; rows += hash->sizes[i++]) {
                int64_t value = key == 0 ? hash->multipliers[i] : key == 1 ? rows : hash->sizes[i];
                gguf_put_bytes(keys->writer, &value, sizeof value);
            }
        }
    }
}

static void put_ngrams(const struct keys *keys, const struct sublayer *sublayer)
{
    struct gguf_writer *writer = keys->writer;
    const struct decoder *decoder = keys->decoder;
    const struct ngram_hash *hash = sublayer->hash;
    int64_t image = json_whole(keys->model->config, "image_token_id", 0);
    put_layers(keys, "ple.layers", has_table);
    gguf_put_u32(writer, "ple.ngram_size", hash->orders);
    gguf_put_u32(writer, "ple.heads_per_ngram", hash->heads / (hash->orders - 1));
    if (decoder->merged_ids) {
        gguf_put_u32(writer, "engram.pad_token_id", hash->end_token);
        gguf_put_array(writer, "engram.token_map", KIND_I32, decoder->vocabulary_size);
        gguf_put_bytes(writer, decoder->merged_ids,
                       decoder->vocabulary_size * (int64_t)sizeof *decoder->merged_ids);
    } else {
        gguf_put_u32(writer, "ple.conv_kernel",
                     sublayer_op(sublayer, OP_CONVOLVE)->weights[0].taps);
        gguf_put_u32(writer, "ple.eos_token_id", hash->end_token);
        if (image > 0)
            gguf_put_u32(writer, "ple.image_token_id", image);
    }
    gguf_put_u32(writer, "embedding_length_per_layer_input",
                 sublayer_op(sublayer, OP_NGRAMS)->weights[0].columns);
    put_hashes(keys, hash);
}

void keys_put_mixers(const struct keys *keys)
{
    const struct decoder *decoder = keys->decoder;
    const struct sublayer *indexed = decoder_last_with(decoder, OP_SELECT),
                          *ngrams = decoder_last_with(decoder, OP_NGRAMS);
    if (gguf_mixer(decoder))
        put_recurrent(keys, gguf_mixer(decoder));
    if (indexed)
        put_indexer(keys, indexed);
    if (decoder->family->streams != STREAMS_ONE)
        put_streams(keys);
    if (decoder_last_with(decoder, OP_DEPTH_ATTENTION))
        gguf_put_u32(keys->writer, "attn_res.block_size",
                     json_whole(keys->model->text_config, "attn_res_block_size", 0));
    if (keys->family->windows == WINDOWS_COMPRESSED)
        put_compressed(keys);
    if (ngrams)
        put_ngrams(keys, ngrams);
}
