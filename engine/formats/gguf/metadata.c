#include "engine/formats/gguf/metadata.h"

#include <math.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/keys.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/model/prediction.h"
#include "engine/model/settings.h"

enum { GATING_SOFTMAX = 1, GATING_SIGMOID = 2, GATING_SQRT_SOFTPLUS = 4, MROPE_SECTIONS = 4 };

int64_t gguf_context_length(const struct quench_model *model)
{
    int64_t length = model->decoder->max_positions;
    for (int i = 0; !gguf_family_of(model)->windows && i < model->decoder->layer_count; i++) {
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

int gguf_sharing_layers(const struct decoder *decoder)
{
    int count = 0;
    while (count < decoder->layer_count &&
           !decoder_attention(decoder, decoder->layer_count - 1 - count)->cached)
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

bool gguf_is_latent(const struct decoder *decoder)
{
    return decoder_find(decoder, gguf_full_layer(decoder), QUENCH_BLOCK_ATTENTION,
                        QUENCH_ROLE_KV_B) != NONE;
}

const json_t *gguf_rope_parameter(const struct quench_model *model, const char *key)
{
    const json_t *old = config_first(config_first(model->text_config, "rope_scaling"), key);
    const json_t *new = config_first(model->text_config, "rope_parameters");
    const json_t *by_type = config_first(new, "full_attention compress");
    return old ? old : config_first(by_type ? by_type : new, key);
}

/* ---- Keys with a value for each layer ---- */

static int64_t mlp_width(const struct keys *keys, int layer)
{
    return inputs_of(keys->model, layer, QUENCH_BLOCK_MLP, QUENCH_ROLE_DOWN);
}

/* 0 for a layer that has a mixer instead. */
static void put_block_widths(const struct keys *keys)
{
    gguf_put_array(keys->writer, "feed_forward_length", KIND_I32, keys->blocks);
    for (int i = 0; i < keys->blocks; i++) {
        int layer =
            i < keys->decoder->layer_count ? i : prediction_sublayer(keys->decoder, 1)->layer;
        int64_t width = mlp_width(keys, layer) +
                        inputs_of(keys->model, layer, QUENCH_BLOCK_EXPERTS, QUENCH_ROLE_DOWN);
        gguf_put_bytes(keys->writer, &width, 4);
    }
}

static int64_t heads(const struct keys *keys, int layer)
{
    return decoder_attention(keys->decoder, layer)->heads;
}

static int64_t kv_heads(const struct keys *keys, int layer)
{
    int64_t count = decoder_attention(keys->decoder, layer)->kv_heads;
    return count && gguf_is_latent(keys->decoder) ? 1 : count;
}

static int64_t has_rope(const struct keys *keys, int layer)
{
    return decoder_op(keys->decoder, layer, OP_ROPE)->kind == OP_ROPE;
}

static int64_t is_windowed(const struct keys *keys, int layer)
{
    return decoder_attention(keys->decoder, layer)->window > 0;
}

void keys_put_list(const struct keys *keys, const char *key, enum gguf_kind kind, layer_value *of)
{
    gguf_put_array(keys->writer, key, kind, keys->blocks);
    for (int i = 0; i < keys->blocks; i++) {
        int64_t value = of(keys, i < keys->decoder->layer_count ? i : keys->full);
        gguf_put_bytes(keys->writer, &value, gguf_kind_bytes(kind));
    }
}

/* One number if the layers that have any agree, and else a list. */
static void put_by_layer(const struct keys *keys, const char *key, layer_value *of, int64_t absent)
{
    int64_t common = 0;
    for (int i = 0; i < keys->decoder->layer_count; i++) {
        int64_t value = of(keys, i);
        if (value && common && value != common) {
            keys_put_list(keys, key, KIND_I32, of);
            return;
        }
        common = value ? value : common;
    }
    gguf_put_u32(keys->writer, key, common ? common : absent);
}

/* ---- The blocks ---- */

static void put_attention(const struct keys *keys)
{
    struct gguf_writer *writer = keys->writer;
    const struct attention *shape = decoder_attention(keys->decoder, keys->full);
    int64_t rank = inputs_of(keys->model, keys->full, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_KV_B);
    put_by_layer(keys, "attention.head_count", heads, 0);
    if (gguf_mixer(keys->decoder) > MIXER_DELTA_NET) /* zeros tell the layers without attention */
        keys_put_list(keys, "attention.head_count_kv", KIND_I32, kv_heads);
    else
        put_by_layer(keys, "attention.head_count_kv", kv_heads, 0);
    gguf_put_u32(writer, "attention.key_length",
                 rank ? rank + gguf_rotary_size(keys->model) : shape->head_size);
    gguf_put_u32(writer, "attention.value_length", rank ? rank : shape->value_size);
    gguf_put_f32(writer, "attention.layer_norm_rms_epsilon",
                 decoder_op(keys->decoder, 0, OP_NORM)->norm.epsilon);
    const struct sublayer *last = decoder_last_with(keys->decoder, OP_ATTENTION);
    for (const struct op *op = last->ops; op < last->ops + last->op_count; op++)
        if (op->weights[0].role == QUENCH_ROLE_V && op->scale != 1)
            gguf_put_f32(writer, "attention.value_scale", op->scale);
    int64_t q_rank = inputs_of(keys->model, keys->full, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_Q_B);
    if (rank || q_rank)
        gguf_put_u32(writer, "attention.q_lora_rank", q_rank);
    if (!rank)
        return;
    gguf_put_u32(writer, "attention.kv_lora_rank", rank);
    gguf_put_u32(writer, "attention.key_length_mla", shape->head_size);
    gguf_put_u32(writer, "attention.value_length_mla", shape->value_size);
}

static void put_windows(const struct keys *keys)
{
    struct gguf_writer *writer = keys->writer;
    const struct decoder *decoder = keys->decoder;
    int first = 0;
    while (first + 1 < decoder->layer_count && !is_windowed(keys, first))
        first++;
    const struct attention *shape = decoder_attention(decoder, first);
    if (keys->family->windows == WINDOWS_PERIODIC && !shape->window)
        return;
    gguf_put_u32(writer, "attention.sliding_window",
                 shape->window ? shape->window : decoder->max_positions);
    if (keys->family->windows == WINDOWS_COMPRESSED)
        return;
    if (keys->family->windows == WINDOWS_PERIODIC)
        gguf_put_u32(writer, "attention.sliding_window_pattern", gguf_window_period(decoder));
    else
        keys_put_list(keys, "attention.sliding_window_pattern", KIND_BOOL, is_windowed);
    if (decoder->rope_count > 1)
        gguf_put_f32(writer, "rope.freq_base_swa", decoder->ropes[1].theta);
    if (keys->family->shared_layers ||
        (decoder->rope_count > 1 && decoder->ropes[1].width != decoder->ropes[0].width))
        gguf_put_u32(writer, "rope.dimension_count_swa", decoder->ropes[1].width);
    if (!keys->family->shared_layers)
        return;
    gguf_put_u32(writer, "attention.key_length_swa", shape->head_size);
    gguf_put_u32(writer, "attention.value_length_swa", shape->value_size);
    gguf_put_u32(writer, "attention.shared_kv_layers", gguf_sharing_layers(decoder));
    gguf_put_u32(writer, "embedding_length_per_layer_input",
                 inputs_of(keys->model, 0, QUENCH_BLOCK_LAYER_INPUT, QUENCH_ROLE_DOWN));
}

/*
 * With m(w) = 1 + 0.1 w ln(factor), llama.cpp multiplies cosine and sine by m(1); or if it is given
 * a weight w, by m(1) / m(w), and for DeepSeek by 1. What is left goes into attn_factor.
 */
static void put_yarn(const struct keys *keys)
{
    const struct rope *rope = &keys->decoder->ropes[0];
    double logarithm = log(fmax(rope->factor, 1)), implied = 1 + 0.1 * logarithm;
    double weighted = sqrt((double)rope->score_scale);
    bool latent = gguf_is_latent(keys->decoder);
    if ((latent || keys->family->yarn_weights) && weighted > 1) {
        gguf_put_f32(keys->writer, "rope.scaling.yarn_log_multiplier",
                     round((weighted - 1) / logarithm * 1e6) / (latent ? 1e6 : 1e5));
        implied = strcmp(keys->family->architecture, "deepseek2") == 0 ? 1 : implied / weighted;
    }
    implied = keys->family->windows == WINDOWS_COMPRESSED ? 1 : implied;
    if (fabs(rope->magnitude / implied - 1) > 1e-6)
        gguf_put_f32(keys->writer, "rope.scaling.attn_factor", rope->magnitude / implied);
    const json_t *fast = gguf_rope_parameter(keys->model, "beta_fast"),
                 *slow = gguf_rope_parameter(keys->model, "beta_slow"),
                 *truncate = gguf_rope_parameter(keys->model, "truncate");
    if (json_number_value(fast) > 0)
        gguf_put_f32(keys->writer, "rope.scaling.yarn_beta_fast", json_number_value(fast));
    if (json_number_value(slow) > 0)
        gguf_put_f32(keys->writer, "rope.scaling.yarn_beta_slow", json_number_value(slow));
    if (truncate)
        gguf_put_integer(keys->writer, "rope.scaling.yarn_truncate", KIND_BOOL,
                         !json_is_false(truncate));
}

/* How many pairs of channels follow an image's time, height and width. */
static void put_mrope(const struct keys *keys)
{
    const json_t *given = gguf_rope_parameter(keys->model, "mrope_section");
    gguf_put_array(keys->writer, "rope.dimension_sections", KIND_I32, MROPE_SECTIONS);
    for (size_t i = 0; i < MROPE_SECTIONS; i++) {
        int64_t pairs =
            given ? json_integer_value(json_array_get(given, i)) : keys->family->mrope[i];
        gguf_put_bytes(keys->writer, &pairs, 4);
    }
}

static void put_rope(const struct keys *keys)
{
    struct gguf_writer *writer = keys->writer;
    const struct rope *rope = &keys->decoder->ropes[0];
    bool unused =
        keys->family->single_blocks; /* Nemotron has no RoPE, but its files have these keys */
    double theta = unused ? json_number_value(config_first(keys->model->text_config, "rope_theta"))
                          : rope->theta;
    gguf_put_u32(writer, "rope.dimension_count",
                 unused ? decoder_attention(keys->decoder, keys->full)->head_size
                        : gguf_rotary_size(keys->model));
    if (keys->family->windows == WINDOWS_COMPRESSED) {
        gguf_put_f32(writer, "attention.compress_rope_freq_base", theta);
        theta = keys->decoder->ropes[1].theta;
    }
    if (theta > 0)
        gguf_put_f32(writer, "rope.freq_base", theta);
    if (unused)
        gguf_put_integer(writer, "rope.scaling.finetuned", KIND_BOOL, false);
    if (keys->family->rope_interval)
        keys_put_list(keys, "attention.rope_pattern", KIND_BOOL, has_rope);
    if (keys->family->mrope[0])
        put_mrope(keys);
    if (rope->query_growth > 0) {
        gguf_put_f32(writer, "attention.temperature_scale", rope->query_growth);
        gguf_put_u32(writer, "attention.temperature_length", rope->trained_positions);
    }
    if (rope->scaling != ROPE_LINEAR && rope->scaling != ROPE_YARN && rope->scaling != ROPE_LONG)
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
        put_yarn(keys);
}

static void put_limits(const struct keys *keys, const char *key, float limit)
{
    gguf_put_array(keys->writer, key, KIND_F32, keys->blocks);
    for (int i = 0; i < keys->blocks; i++)
        gguf_put_bytes(keys->writer, &limit, 4);
}

static void put_experts(const struct keys *keys, const struct sublayer *last)
{
    struct gguf_writer *writer = keys->writer;
    const struct gguf_family *family = keys->family;
    const struct routing *routing = &keys->decoder->routing;
    const struct op *gated = sublayer_op(last->routed, OP_GATED);
    int64_t shared =
        inputs_of(keys->model, last->layer, QUENCH_BLOCK_SHARED_EXPERT, QUENCH_ROLE_DOWN);
    bool by_key = family->renormalising == RENORMALISE_BY_KEY;
    gguf_put_u32(writer, "expert_count", routing->expert_count);
    gguf_put_u32(writer, "expert_used_count", routing->active_count);
    gguf_put_u32(writer, "expert_feed_forward_length", gated->width);
    if (shared && (!by_key || family->shared_width))
        gguf_put_u32(writer, "expert_shared_feed_forward_length", shared);
    if ((by_key && !family->single_blocks && family->windows != WINDOWS_COMPRESSED) ||
        family->leading_dense)
        gguf_put_u32(writer, "leading_dense_block_count", gguf_leading_dense_layers(keys->decoder));
    if (by_key || routing->kind == ROUTING_SIGMOID)
        gguf_put_u32(writer, "expert_gating_func",
                     routing->kind == ROUTING_SIGMOID   ? GATING_SIGMOID
                     : routing->kind == ROUTING_SOFTMAX ? GATING_SOFTMAX
                                                        : GATING_SQRT_SOFTPLUS);
    if (!by_key)
        return;
    gguf_put_u32(writer, "expert_shared_count", family->shared_width ? 1 : shared / gated->width);
    gguf_put_u32(writer, "expert_group_count", routing->group_count);
    gguf_put_u32(writer, "expert_group_used_count", routing->kept_groups);
    gguf_put_f32(writer, "expert_weights_scale", routing->scale);
    gguf_put_integer(writer, "expert_weights_norm", KIND_BOOL, routing->renormalise);
    if (last->routed->ops[1].width != keys->decoder->hidden_size)
        gguf_put_u32(writer, family->single_blocks ? "moe_latent_size" : "expert_latent_length",
                     last->routed->ops[1].width);
    if (gated->activation == ACTIVATION_SITU) {
        gguf_put_f32(writer, "activation.situ_beta", SITU_BETA);
        gguf_put_f32(writer, "activation.situ_linear_beta", SITU_UP_BETA);
    }
    if (gated->limit > 0 && gated->activation == ACTIVATION_SILU) {
        put_limits(keys, "swiglu_clamp_exp", gated->limit);
        put_limits(keys, "swiglu_clamp_shexp", gated->limit);
    }
}

static void put_scalars(const struct keys *keys)
{
    struct gguf_writer *writer = keys->writer;
    const struct decoder *decoder = keys->decoder;
    if (keys->family->multipliers) {
        gguf_put_f32(writer, "attention.scale", decoder_attention(decoder, 0)->scale);
        gguf_put_f32(writer, "embedding_scale", decoder->embedding_scale);
        gguf_put_f32(writer, "residual_scale", decoder->residual_scale);
    }
    if (keys->family->logit_scale) /* Granite's divides */
        gguf_put_f32(writer, "logit_scale",
                     keys->family->multipliers ? 1 / decoder->logit_scale : decoder->logit_scale);
    if (decoder->logit_soft_cap > 0)
        gguf_put_f32(writer, "final_logit_softcapping", decoder->logit_soft_cap);
    if (keys->family->deepstack)
        gguf_put_u32(writer, "n_deepstack_layers",
                     (int64_t)json_array_size(
                         json_object_get(json_object_get(keys->model->config, "vision_config"),
                                         "deepstack_visual_indexes")));
}

void gguf_put_metadata(struct gguf_writer *writer, const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    const struct decoder *decoder = model->decoder;
    int layers = decoder->layer_count, predictions = contents_prediction_layers(qconfig);
    struct keys keys = {writer,
                        model,
                        decoder,
                        gguf_family_of(model),
                        layers + predictions,
                        gguf_full_layer(decoder)};
    writer->prefix = "general";
    gguf_put_text(writer, "architecture", keys.family->architecture);
    gguf_put_text(writer, "type", "model");
    gguf_put_u32(writer, "file_type", mix_find(qconfig->base_name)->file_type);
    gguf_put_u32(writer, "quantization_version", GGUF_QUANTIZATION_VERSION);

    writer->prefix = keys.family->architecture;
    int64_t expert_width = inputs_of(model, layers - 1, QUENCH_BLOCK_EXPERTS, QUENCH_ROLE_DOWN);
    gguf_put_u32(writer, "block_count", keys.blocks);
    if (predictions)
        gguf_put_u32(writer, "nextn_predict_layers", predictions);
    gguf_put_u32(writer, "context_length", gguf_context_length(model));
    gguf_put_u32(writer, "embedding_length", decoder->hidden_size);
    gguf_put_u32(writer, "vocab_size", decoder->vocabulary_size);
    if (keys.family->single_blocks)
        put_block_widths(&keys);
    else
        put_by_layer(&keys, "feed_forward_length", mlp_width,
                     json_whole(model->text_config, "intermediate_size", expert_width));
    put_attention(&keys);
    put_rope(&keys);
    if (keys.family->windows)
        put_windows(&keys);
    keys_put_mixers(&keys);
    if (decoder_last_with(decoder, OP_EXPERTS))
        put_experts(&keys, decoder_last_with(decoder, OP_EXPERTS));
    put_scalars(&keys);
    writer->prefix = NULL;
}
