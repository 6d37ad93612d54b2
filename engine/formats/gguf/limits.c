/* What a config.json can ask for and a GGUF file cannot say. */
#include <inttypes.h>
#include <math.h>

#include "engine/formats/gguf/families.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/usage.h"
#include "engine/model/files.h"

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
                   : rope->scaling != ROPE_PLAIN && family->shared_layers)
        return "RoPE scaling of this type";
    if (rope->scaling == ROPE_YARN &&
        (has_own_ramp(model, family) || (latent && fabsf(rope->magnitude - 1) > 1e-6F)))
        return "these YaRN parameters";
    if (decoder->rope_count > 1 && decoder->ropes[1].scaling != ROPE_PLAIN)
        return "RoPE scaling in windowed layers";
    return latent && !decoder_op(decoder, 0, OP_ROPE)->rope.adjacent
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
    if (rule->kind && rule->width != rule->weights[0].rows * rule->heads.size)
        return "a linear_value_head_dim other than linear_key_head_dim";
    if (rule->kind && decoder_op(decoder, layer, OP_GATE)->activation != ACTIVATION_SILU)
        return "this output_gate_type";
    if (family->windowed_rope && windowed != (decoder_op(decoder, layer, OP_ROPE)->kind == OP_ROPE))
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
    const char *lack = NULL;
    for (int i = 0; !lack && i < decoder->layer_count; i++)
        lack = layer_objection(decoder, family, i);
    return lack;
}

static const char *expert_objection(const struct decoder *decoder, const struct gguf_family *family)
{
    if (!decoder->routing.expert_count)
        return NULL;
    int dense =
        family->renormalising == RENORMALISE_BY_KEY ? gguf_leading_dense_layers(decoder) : 0;
    if (dense == decoder->layer_count)
        return "a model whose layers are all dense";
    for (int i = dense; i < decoder->layer_count; i++)
        if (!decoder_is_sparse(decoder, i))
            return "dense layers among those with experts";
    if (family->renormalising ==
        (decoder->routing.renormalise ? RENORMALISE_NEVER : RENORMALISE_ALWAYS))
        return "this value of norm_topk_prob";
    return NULL;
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
    if (model->info.has_weights && !model_file_folder(model, "tokenizer.json"))
        notes_add(notes, QUENCH_WARNING,
                  "a GGUF file holds the tokenizer, and a run will need %s/tokenizer.json: add it "
                  "(transformers' tokenizer.save_pretrained writes it)",
                  model->folder);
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
    gguf_check_usage(model, notes);
}
