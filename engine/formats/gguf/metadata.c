#include "engine/formats/gguf/metadata.h"

#include <math.h>

#include "engine/formats/gguf/mixes.h"
#include "engine/formats/gguf/names.h"

enum { QUANTIZATION_VERSION = 2, GATING_SIGMOID = 2 };

int64_t gguf_context_length(const struct quench_model *model)
{
    int64_t length = model->decoder->max_positions;
    for (int i = 0; !gguf_family_of(model)->gemma && i < model->decoder->layer_count; i++) {
        int64_t window = decoder_attention(model->decoder, i)->window;
        length = window && window < length ? window : length;
    }
    return length;
}

int gguf_window_period(const struct decoder *decoder)
{
    int period = 1;
    while (period <= decoder->layer_count && decoder_attention(decoder, period - 1)->window)
        period++;
    for (int i = 0; i < decoder->layer_count; i++)
        if (!decoder_attention(decoder, i)->window != ((i + 1) % period == 0))
            return 0;
    return period;
}

int gguf_leading_dense_layers(const struct decoder *decoder)
{
    int count = 0;
    while (count < decoder->layer_count && !decoder_is_sparse(decoder, count))
        count++;
    return count;
}

/* The width of that matrix's input, or 0. */
static int64_t inputs_of(const struct quench_model *model, int layer, enum quench_block block,
                         enum quench_role role)
{
    int module = decoder_find(model->decoder, layer, block, role);
    return module == NONE ? 0 : model->modules[module].about.columns;
}

static void put_attention(struct gguf_writer *writer, const struct quench_model *model)
{
    const struct decoder *decoder = model->decoder;
    const struct attention *shape = decoder_attention(decoder, 0);
    int64_t rank = inputs_of(model, 0, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_KV_B);
    gguf_put_u32(writer, "attention.head_count", shape->heads);
    gguf_put_u32(writer, "attention.head_count_kv", rank ? 1 : shape->kv_heads);
    gguf_put_u32(writer, "attention.key_length",
                 rank ? rank + decoder->ropes[0].width : shape->head_size);
    gguf_put_u32(writer, "attention.value_length", rank ? rank : shape->value_size);
    gguf_put_f32(writer, "attention.layer_norm_rms_epsilon",
                 decoder_op(decoder, 0, OP_NORM)->norm.epsilon);
    if (!rank)
        return;
    gguf_put_u32(writer, "attention.q_lora_rank",
                 inputs_of(model, 0, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_Q_B));
    gguf_put_u32(writer, "attention.kv_lora_rank", rank);
    gguf_put_u32(writer, "attention.key_length_mla", shape->head_size);
    gguf_put_u32(writer, "attention.value_length_mla", shape->value_size);
}

/* llama.cpp multiplies in YaRN's usual magnitude by itself, or DeepSeek's if given its weight. */
static void put_yarn_magnitude(struct gguf_writer *writer, const struct decoder *decoder)
{
    const struct rope *rope = &decoder->ropes[0];
    double logarithm = log(fmax(rope->factor, 1)), extra = rope->magnitude / (1 + 0.1 * logarithm);
    if (decoder_find(decoder, 0, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_KV_B) != NONE) {
        double weighted = sqrt(decoder_attention(decoder, 0)->scale *
                               sqrt((double)decoder_attention(decoder, 0)->head_size));
        if (logarithm > 0)
            gguf_put_f32(writer, "rope.scaling.yarn_log_multiplier", (weighted - 1) / logarithm);
    } else if (fabs(extra - 1) > 1e-6) {
        gguf_put_f32(writer, "rope.scaling.attn_factor", extra);
    }
}

static void put_rope(struct gguf_writer *writer, const struct decoder *decoder)
{
    const struct rope *rope = &decoder->ropes[0];
    gguf_put_u32(writer, "rope.dimension_count", rope->width);
    gguf_put_f32(writer, "rope.freq_base", rope->theta);
    if (rope->scaling == ROPE_PLAIN || rope->scaling == ROPE_LLAMA3)
        return;
    gguf_put_text(writer, "rope.scaling.type",
                  rope->scaling == ROPE_LINEAR ? "linear"
                  : rope->scaling == ROPE_YARN ? "yarn"
                                               : "longrope");
    if (rope->scaling == ROPE_LONG)
        gguf_put_f32(writer, "rope.scaling.attn_factor", rope->magnitude);
    else
        gguf_put_f32(writer, "rope.scaling.factor", rope->factor);
    if (rope->scaling != ROPE_LINEAR)
        gguf_put_u32(writer, "rope.scaling.original_context_length", rope->trained_positions);
    if (rope->scaling == ROPE_YARN)
        put_yarn_magnitude(writer, decoder);
}

static void put_experts(struct gguf_writer *writer, const struct quench_model *model, int layer)
{
    const struct routing *routing = &model->decoder->routing;
    int64_t width = inputs_of(model, layer, QUENCH_BLOCK_EXPERTS, QUENCH_ROLE_DOWN);
    int64_t shared = inputs_of(model, layer, QUENCH_BLOCK_SHARED_EXPERT, QUENCH_ROLE_DOWN);
    gguf_put_u32(writer, "expert_count", routing->expert_count);
    gguf_put_u32(writer, "expert_used_count", routing->active_count);
    gguf_put_u32(writer, "expert_feed_forward_length", width);
    if (routing->kind == ROUTING_SOFTMAX) {
        if (shared)
            gguf_put_u32(writer, "expert_shared_feed_forward_length", shared);
        return;
    }
    gguf_put_u32(writer, "expert_shared_count", width ? shared / width : 0);
    gguf_put_u32(writer, "leading_dense_block_count", gguf_leading_dense_layers(model->decoder));
    gguf_put_u32(writer, "expert_group_count", routing->group_count);
    gguf_put_u32(writer, "expert_group_used_count", routing->kept_groups);
    gguf_put_u32(writer, "expert_gating_func", GATING_SIGMOID);
    gguf_put_f32(writer, "expert_weights_scale", routing->scale);
    gguf_put_integer(writer, "expert_weights_norm", KIND_BOOL, routing->renormalise);
}

static void put_peculiarities(struct gguf_writer *writer, const struct gguf_family *family,
                              const struct decoder *decoder)
{
    if (family->multipliers) {
        gguf_put_f32(writer, "attention.scale", decoder_attention(decoder, 0)->scale);
        gguf_put_f32(writer, "embedding_scale", decoder->embedding_scale);
        gguf_put_f32(writer, "residual_scale", decoder->residual_scale);
        gguf_put_f32(writer, "logit_scale", 1 / decoder->logit_scale);
    }
    if (family->gemma && decoder_attention(decoder, 0)->window) {
        gguf_put_u32(writer, "attention.sliding_window", decoder_attention(decoder, 0)->window);
        gguf_put_u32(writer, "attention.sliding_window_pattern", gguf_window_period(decoder));
        gguf_put_f32(writer, "rope.freq_base_swa", decoder->ropes[1].theta);
    }
    if (decoder->logit_soft_cap > 0)
        gguf_put_f32(writer, "final_logit_softcapping", decoder->logit_soft_cap);
}

void gguf_put_metadata(struct gguf_writer *writer, const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    const struct decoder *decoder = model->decoder;
    const struct gguf_family *family = gguf_family_of(model);
    enum quench_block first_mlp =
        decoder_is_sparse(decoder, 0) ? QUENCH_BLOCK_EXPERTS : QUENCH_BLOCK_MLP;
    writer->prefix = "general";
    gguf_put_text(writer, "architecture", family->architecture);
    gguf_put_text(writer, "type", "model");
    gguf_put_u32(writer, "file_type", mix_find(qconfig->base_name)->file_type);
    gguf_put_u32(writer, "quantization_version", QUANTIZATION_VERSION);

    writer->prefix = family->architecture;
    gguf_put_u32(writer, "block_count", decoder->layer_count);
    gguf_put_u32(writer, "context_length", gguf_context_length(model));
    gguf_put_u32(writer, "embedding_length", decoder->hidden_size);
    gguf_put_u32(writer, "vocab_size", decoder->vocabulary_size);
    gguf_put_u32(writer, "feed_forward_length", inputs_of(model, 0, first_mlp, QUENCH_ROLE_DOWN));
    put_attention(writer, model);
    put_rope(writer, decoder);
    if (decoder_is_sparse(decoder, decoder->layer_count - 1))
        put_experts(writer, model, decoder->layer_count - 1);
    put_peculiarities(writer, family, decoder);
    writer->prefix = NULL;
}
