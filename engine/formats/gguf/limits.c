/* What a config.json can ask for and a GGUF file cannot say. */
#include <inttypes.h>
#include <math.h>

#include "engine/formats/gguf/families.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/usage.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/family.h"
#include "engine/model/files.h"
#include "engine/model/source.h"
#include "engine/text/chat/formats.h"
#include "engine/text/tokenizer/settings.h"

/* Each of these gives what llama.cpp lacks, or NULL. */

static bool has_own_ramp(const struct quench_model *model, const struct gguf_family *family)
{
    double fast = json_number_value(gguf_rope_parameter(model, "beta_fast"));
    double slow = json_number_value(gguf_rope_parameter(model, "beta_slow"));
    if ((fast != 0 && fast != 32) || (slow != 0 && slow != 1))
        return !family->yarn_weights || json_is_false(gguf_rope_parameter(model, "truncate"));
    return model->decoder->ropes[0].unusual_ramp && !family->rounds_ramp;
}

static const char *rope_objection(const struct quench_model *model,
                                  const struct gguf_family *family)
{
    const struct decoder *decoder = model->decoder;
    const struct rope *rope = &decoder->ropes[0];
    bool latent = gguf_is_latent(decoder);
    bool as_factors = rope->scaling == ROPE_LLAMA3 || rope->scaling == ROPE_LONG ||
                      rope->scaling == ROPE_PROPORTIONAL;
    if (as_factors ? !(family->scalings >> rope->scaling & 1)
                   : rope->scaling != ROPE_PLAIN && family->plain_rope)
        return "RoPE scaling of this type";
    if (rope->scaling == ROPE_YARN &&
        (has_own_ramp(model, family) ||
         ((latent || family->windows == WINDOWS_COMPRESSED) && fabsf(rope->magnitude - 1) > 1e-6F)))
        return "these YaRN parameters";
    if (decoder->rope_count > 1 && decoder->ropes[1].scaling != ROPE_PLAIN)
        return "RoPE scaling in windowed layers";
    return latent && decoder->rope_count && !decoder_op(decoder, 0, OP_ROPE)->rope.adjacent
               ? "RoPE without rope_interleave"
               : NULL;
}

static const char *layer_objection(const struct decoder *decoder, const struct gguf_family *family,
                                   int layer)
{
    const struct sublayer *mixer = &decoder->sublayers[decoder->layer_starts[layer]];
    const struct op *rule = decoder_op(decoder, layer, OP_DELTA_RULE);
    bool windowed = decoder_attention(decoder, layer)->window > 0;
    int lender = decoder->layer_count - gguf_sharing_layers(decoder) - 1 - windowed;
    bool rotates = decoder_op(decoder, layer, OP_ROPE)->kind == OP_ROPE;
    int64_t ratio = decoder_attention(decoder, layer)->ratio;
    if (family->windows == WINDOWS_COMPRESSED &&
        ((ratio && ratio != 4 && ratio != 128 && !decoder->family->lagged_streams) ||
         !decoder_last_with(decoder, OP_SELECT)))
        return "these compress_ratios";
    if (ratio == 4 && (gguf_index_size(decoder) % 64 ||
                       gguf_index_size(decoder) == decoder_attention(decoder, layer)->head_size))
        return "this index_head_dim";
    if (family->rope_interval && rotates != ((layer + 1) % family->rope_interval != 0))
        return "these no_rope_layers";
    if (mixer->hash && !decoder->table_count &&
        (mixer != decoder_last_with(decoder, OP_NGRAMS) || !rule->kind))
        return "these ple_layer_ids";
    if (family->windowed_rope && windowed != rotates)
        return "this layer_rope_theta";
    if (family->post_epsilon > 0 &&
        mixer->ops[mixer->op_count - 2].norm.epsilon != family->post_epsilon)
        return "this post_norm_eps";
    if (family->shared_layers &&
        (lender + windowed < 1 || (!decoder_attention(decoder, layer)->cached &&
                                   windowed != (decoder_attention(decoder, lender)->window > 0))))
        return "these layer_types with this num_kv_shared_layers";
    return NULL;
}

static const char *mixer_objection(const struct decoder *decoder, const struct gguf_family *family)
{
    enum mixer mixer = gguf_mixer(decoder);
    if (!mixer)
        return decoder->family->linear_attention ? "a model without recurrent layers" : NULL;
    const struct sublayer *last =
        decoder_last_with(decoder, mixer == MIXER_CONVOLUTION ? OP_CONVOLVE : OP_DELTA_RULE);
    const struct op *rule = sublayer_op(last, OP_DELTA_RULE), *gate = rule;
    if (sublayer_op(last, OP_LINEAR)->weights[0].bias)
        return "biases in the layers without attention";
    if (mixer == MIXER_KDA &&
        rule->heads.count != decoder_attention(decoder, gguf_full_layer(decoder))->heads)
        return "another number of heads in linear attention than in full attention";
    if (mixer != MIXER_DELTA_NET)
        return NULL;
    if (rule->width != rule->weights[0].rows * rule->heads.size)
        return "a linear_value_head_dim other than linear_key_head_dim";
    while (gate->kind != OP_GATE)
        gate++;
    return (gate->activation == ACTIVATION_SIGMOID) != family->sigmoid_gate
               ? "this output_gate_type"
               : NULL;
}

/* Its limits are for all tables together. The last has the largest primes. */
static bool holds_tables(const struct decoder *decoder, const struct ngram_hash *last)
{
    enum { MOST_ORDERS = 8, MOST_HEADS = 64 };
    int heads = decoder->table_count * last->heads;
    return decoder->table_count * last->orders <= MOST_ORDERS && heads <= MOST_HEADS &&
           heads * last->sizes[last->heads - 1] <= INT32_MAX;
}

static const char *stream_objection(const struct decoder *decoder)
{
    const struct sublayer *indexed = decoder_last_with(decoder, OP_SELECT),
                          *ngrams = decoder_last_with(decoder, OP_NGRAMS);
    int64_t streams = decoder->states[STATE_RESIDUAL].width / decoder->hidden_size;
    if (decoder->family->streams ==
        STREAMS_ONE) /* it turns DeepSeek's index keys by Hadamard matrices */
        return indexed && gguf_is_latent(decoder) && gguf_index_size(decoder) % 64
                   ? "an index_head_dim that 64 does not divide"
                   : NULL;
    if (decoder->family->streams == STREAMS_MHC ? streams != 4 : streams == 1)
        return "this number of residual streams";
    if (decoder->family->lagged_streams)
        return ngrams && !holds_tables(decoder, ngrams->hash) ? "n-gram tables of these sizes"
                                                              : NULL;
    if (ngrams && sublayer_op(ngrams, OP_NGRAMS)->width != decoder->hidden_size)
        return "a ple_embed_dim other than hidden_size";
    return indexed && sublayer_op(indexed, OP_SELECT)->select.ratio == 1
               ? "an indexer that pools no tokens"
               : NULL;
}

static const char *attention_objection(const struct quench_model *model,
                                       const struct gguf_family *family)
{
    const struct decoder *decoder = model->decoder;
    int full = gguf_full_layer(decoder);
    const struct attention *shape = decoder_attention(decoder, full);
    int output = decoder_find(decoder, full, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_O);
    if (!shape->heads)
        return "a model with only linear attention";
    if (decoder_op(decoder, 0, OP_CONVERT)->limit > 0)
        return "clip_qkv";
    if (family->square_heads && shape->heads * shape->head_size != decoder->hidden_size)
        return "a head_dim other than hidden_size / num_attention_heads";
    if (family->no_shared_keys && shape->kv_heads != shape->heads)
        return "fewer key and value heads than query heads";
    if (!family->biases && model->modules[output].bias != NONE)
        return "attention_bias";
    if (family->windows == WINDOWS_PERIODIC && !gguf_window_period(decoder))
        return "irregular layer_types";
    const char *lack = mixer_objection(decoder, family);
    lack = lack ? lack : stream_objection(decoder);
    for (int i = 0; !lack && i < decoder->layer_count; i++)
        lack = layer_objection(decoder, family, i);
    return lack;
}

static const char *expert_objection(const struct decoder *decoder, const struct gguf_family *family)
{
    const struct sublayer *last = decoder_last_with(decoder, OP_EXPERTS);
    bool by_key = family->renormalising == RENORMALISE_BY_KEY;
    if (!last)
        return decoder->routing.expert_count && !family->dense_only
                   ? "a model whose layers are all dense"
                   : NULL;
    bool leading = (by_key && !family->single_blocks) || family->leading_dense;
    for (int i = leading ? gguf_leading_dense_layers(decoder) : 0; i < decoder->layer_count; i++)
        if (!decoder_is_sparse(decoder, i) && decoder_op(decoder, i, OP_GATED)->kind)
            return "dense layers among those with experts";
    if (family->renormalising ==
        (decoder->routing.renormalise ? RENORMALISE_NEVER : RENORMALISE_ALWAYS))
        return "this value of norm_topk_prob";
    if (!by_key && decoder->routing.scale != 1)
        return "routed_scaling_factor";
    if (decoder->routing.kind == ROUTING_SIGMOID && !sublayer_op(last, OP_EXPERTS)->weights[0].name)
        return "a router without a bias";
    const struct op *gated = sublayer_op(last->routed, OP_GATED);
    if (by_key && !family->shared_width && last->shared &&
        sublayer_op(last->shared, OP_GATED)->width % gated->width)
        return "a shared expert of this width";
    return gated->activation == ACTIVATION_SWIGLU_OAI && gated->limit != 7 ? "this swiglu_limit"
                                                                           : NULL;
}

static const char *objection(const struct quench_model *model, const struct gguf_family *family)
{
    const struct decoder *decoder = model->decoder;
    if (decoder->activation != family->activation)
        return "this activation function";
    if (family->needs_head && model->modules[decoder->head].about.tied)
        return "tie_word_embeddings";
    const char *lack = rope_objection(model, family);
    lack = lack ? lack : attention_objection(model, family);
    return lack ? lack : expert_objection(decoder, family);
}

static void check_tokenizer_file(const struct quench_model *model, struct notes *notes)
{
    if (model->info.has_weights && !model_vocabulary_file(model) && !gguf_inherits_keys(model))
        notes_add(notes, QUENCH_WARNING,
                  "a GGUF file holds the tokenizer, and a run will need %s/tokenizer.json: add it "
                  "(transformers' tokenizer.save_pretrained writes it)",
                  model->folder);
}

static void check_template(const struct quench_model *model, struct notes *notes)
{
    const char *format = chat_format_of_family(model);
    if (!format || !model->info.has_weights || gguf_inherits_keys(model))
        return;
    json_t *settings = json_object();
    if (settings &&
        tokenizer_settings_read(model, settings, &(struct quench_error){0}) == QUENCH_OK &&
        !json_member(settings, "chat_template"))
        notes_add(notes, QUENCH_NOTE,
                  "the model has no chat template, so the file gets quench's %s, which lists tools "
                  "without the publisher's instructions: for another, put chat_template.jinja "
                  "beside config.json",
                  format);
    json_decref(settings);
}

void gguf_check_model(const struct quench_model *model, struct notes *notes)
{
    const struct gguf_family *family = gguf_family_of(model);
    if (!family) {
        notes_add(notes, QUENCH_REFUSAL,
                  "GGUF is written only for models that quench can run (%s): choose another "
                  "format, or use llama.cpp's convert_hf_to_gguf.py",
                  model->info.no_forward ? model->info.no_forward : model->info.architecture);
        return;
    }
    if (source_task_head(model))
        notes_add(notes, QUENCH_REFUSAL,
                  "a GGUF file would lack the head of %.100s: choose another format",
                  source_task_head(model));
    const char *lack = objection(model, family);
    if (lack)
        notes_add(notes, QUENCH_REFUSAL,
                  "llama.cpp's %s architecture does not support %s, so it would not run this "
                  "model as it is: choose another format",
                  family->architecture, lack);
    if (gguf_context_length(model) < model->decoder->max_positions)
        notes_add(notes, QUENCH_WARNING,
                  "llama.cpp ignores this model's sliding window, so the file's context ends at "
                  "%" PRId64
                  " tokens, beyond which results would differ; llama.cpp's --override-kv "
                  "%s.context_length=int:N lifts that",
                  gguf_context_length(model), family->architecture);
    check_tokenizer_file(model, notes);
    check_template(model, notes);
    gguf_check_usage(model, notes);
}
