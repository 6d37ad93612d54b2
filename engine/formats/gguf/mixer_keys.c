/* The keys of recurrent layers, indexers, residual streams and the n-gram table. */
#include "engine/base/json.h"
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

static void put_integers(const struct keys *keys, const char *key, const int64_t *values, int count)
{
    gguf_put_array(keys->writer, key, KIND_U64, count);
    gguf_put_bytes(keys->writer, values, count * (int64_t)sizeof *values);
}

static void put_ngrams(const struct keys *keys, const struct sublayer *sublayer)
{
    struct gguf_writer *writer = keys->writer;
    const struct ngram_hash *hash = sublayer->hash;
    int64_t image = json_whole(keys->model->config, "image_token_id", 0);
    gguf_put_array(writer, "ple.layers", KIND_I32, 1);
    gguf_put_bytes(writer, &sublayer->layer, 4);
    gguf_put_u32(writer, "ple.ngram_size", hash->orders);
    gguf_put_u32(writer, "ple.heads_per_ngram", hash->heads / (hash->orders - 1));
    gguf_put_u32(writer, "ple.conv_kernel", sublayer_op(sublayer, OP_CONVOLVE)->weights[0].taps);
    gguf_put_u32(writer, "ple.eos_token_id", hash->end_token);
    if (image > 0)
        gguf_put_u32(writer, "ple.image_token_id", image);
    gguf_put_u32(writer, "embedding_length_per_layer_input",
                 sublayer_op(sublayer, OP_NGRAMS)->weights[0].columns);
    put_integers(keys, "ple.layer_multipliers", hash->multipliers, hash->orders);
    put_integers(keys, "ple.head_offsets", hash->offsets, hash->heads);
    put_integers(keys, "ple.head_vocab_sizes", hash->sizes, hash->heads);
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
    if (keys->family->windows == WINDOWS_COMPRESSED)
        put_compressed(keys);
    if (ngrams)
        put_ngrams(keys, ngrams);
}
