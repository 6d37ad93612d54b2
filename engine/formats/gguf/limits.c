/* What a config.json can ask for and a GGUF file cannot say. */
#include <inttypes.h>
#include <math.h>

#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/names.h"
#include "engine/formats/gguf/usage.h"
#include "engine/model/files.h"

/* Each of these gives what llama.cpp lacks, or NULL. */

static const char *rope_objection(const struct decoder *decoder, const struct gguf_family *family)
{
    const struct rope *rope = &decoder->ropes[0];
    bool latent = decoder_find(decoder, 0, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_KV_B) != NONE;
    if ((rope->scaling == ROPE_LLAMA3 || rope->scaling == ROPE_LONG) && !family->rope_factors)
        return "RoPE scaling of this type";
    if (rope->scaling == ROPE_YARN &&
        (rope->unusual_ramp || (latent && fabsf(rope->magnitude - 1) > 1e-6F)))
        return "these YaRN parameters";
    if (decoder->rope_count > 1 && decoder->ropes[1].scaling != ROPE_PLAIN)
        return "RoPE scaling in windowed layers";
    return latent && !decoder_op(decoder, 0, OP_ROPE)->rope.adjacent
               ? "RoPE without rope_interleave"
               : NULL;
}

static const char *attention_objection(const struct quench_model *model,
                                       const struct gguf_family *family)
{
    const struct decoder *decoder = model->decoder;
    const struct attention *shape = decoder_attention(decoder, 0);
    int output = decoder_find(decoder, 0, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_O);
    if (decoder_op(decoder, 0, OP_CONVERT)->limit > 0)
        return "clip_qkv";
    if (family->square_heads && shape->heads * shape->head_size != decoder->hidden_size)
        return "a head_dim other than hidden_size / num_attention_heads";
    if (family->no_shared_keys && shape->kv_heads != shape->heads)
        return "fewer key and value heads than query heads";
    if (!family->biases && model->modules[output].bias != NONE)
        return "attention_bias";
    return family->gemma && !gguf_window_period(decoder) ? "irregular layer_types" : NULL;
}

static const char *expert_objection(const struct decoder *decoder, const struct gguf_family *family)
{
    if (!decoder->routing.expert_count)
        return NULL;
    int dense = decoder->routing.kind == ROUTING_SIGMOID ? gguf_leading_dense_layers(decoder) : 0;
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
    if ((decoder->activation == ACTIVATION_GELU_TANH) != family->gemma)
        return "this activation function";
    if (family->needs_head && model->modules[decoder->head].about.tied)
        return "tie_word_embeddings";
    const char *lack = rope_objection(decoder, family);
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
