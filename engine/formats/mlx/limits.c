#include "engine/formats/mlx/limits.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/formats/mlx/config.h"
#include "engine/formats/mlx/parameters.h"
#include "engine/model/files.h"
#include "engine/model/source.h"

/* Each of these gives what mlx-lm's class lacks, or NULL. */

static bool writes_key(const struct mlx_family *family, const char *key)
{
    const char *words = family->keys;
    for (struct mlx_word word; mlx_next_word(&words, &word);)
        if (strcmp(word.key, key) == 0)
            return true;
    return false;
}

static const char *rope_objection(const struct decoder *decoder, const struct mlx_family *family)
{
    for (int i = 0; i < decoder->rope_count; i++) {
        const struct rope *rope = &decoder->ropes[i];
        bool own_parameters = i == 0 || (family->traits & MLX_ROPE_PARAMETERS);
        if (rope->scaling != ROPE_PLAIN &&
            !(own_parameters && family->scalings >> rope->scaling & 1))
            return "RoPE scaling of this type";
        if (!own_parameters &&
            rope->width * decoder->ropes->head_size != decoder->ropes->width * rope->head_size)
            return "a partial_rotary_factor for each type of layer";
        double trained = (double)rope->trained_positions,
               stretch = fmax((double)decoder->max_positions / trained, 1);
        if (rope->scaling == ROPE_LONG &&
            fabs(sqrt(1 + log(stretch) / log(trained)) - rope->magnitude) > 1e-4)
            return "this attention_factor";
    }
    return NULL;
}

static const char *attention_objection(const struct decoder *decoder,
                                       const struct mlx_family *family, int layer)
{
    const struct attention *attention = decoder_attention(decoder, layer);
    const struct op *rule = decoder_op(decoder, layer, OP_DELTA_RULE),
                    *gate = decoder_op(decoder, layer, OP_GATE);
    if ((family->traits & MLX_PLAIN_HEADS) && attention->heads &&
        attention->head_size != decoder->hidden_size / attention->heads)
        return "a head_dim other than hidden_size over the heads";
    if (decoder->family->indexer &&
        decoder_find(decoder, layer, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_KV_B) != NONE &&
        !decoder_op(decoder, layer, OP_SELECT)->kind)
        return "layers that share an indexer";
    if (rule->kind && gate->activation == ACTIVATION_SIGMOID)
        return "this output_gate_type";
    if (decoder->family->output_gate == GATE_SOFTPLUS && !decoder_op(decoder, layer, OP_MIX)->kind)
        return "a gate for each channel of attention";
    if (decoder->family->last_layer_full && attention->cached &&
        decoder_find(decoder, layer, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_V) != NONE &&
        attention->kv_heads != decoder_attention(decoder, 0)->kv_heads &&
        decoder_attention(decoder, 0)->window)
        return "a number of key heads for each layer";
    return NULL;
}

static const char *layer_objection(const struct decoder *decoder, const struct mlx_family *family)
{
    int period = mlx_layer_period(decoder), dense = mlx_dense_layers(decoder), full = 0;
    bool periodic = writes_key(family, "full_attention_interval") ||
                    writes_key(family, "sliding_window_pattern");
    for (int layer = 0; layer < decoder->layer_count; layer++) {
        full += mlx_layer_is_full(decoder, layer);
        if (periodic && (!period || mlx_layer_is_full(decoder, layer) != !((layer + 1) % period)))
            return "these layer_types";
        if (writes_key(family, "first_k_dense_replace") && layer >= dense &&
            !decoder_is_sparse(decoder, layer))
            return "these mlp_layer_types";
        const char *lack = attention_objection(decoder, family, layer);
        if (lack)
            return lack;
    }
    if ((family->traits & MLX_NEEDS_BOTH) && (!full || full == decoder->layer_count))
        return "layers of only one type";
    return family->most_layers && decoder->layer_count > family->most_layers ? "so many layers"
                                                                             : NULL;
}

static const char *model_objection(const struct quench_model *model,
                                   const struct mlx_family *family)
{
    const struct decoder *decoder = model->decoder;
    if (model_file_folder(model, "modules.json"))
        return "pooling, which modules.json asks for";
    if (model->headless || source_task_head(model))
        return name_or(source_task_head(model), "a decoder without a head");
    if ((family->traits & MLX_ONLY_TIED) && !mlx_ties_head(model))
        return "a head that is not tied to the embedding";
    if ((decoder->activation == ACTIVATION_GELU_TANH) != ((family->traits & MLX_GELU) != 0) ||
        (decoder_last_with(decoder, OP_DELTA_RULE) && !(family->traits & MLX_SHIFTED_NORMS) &&
         decoder->activation != ACTIVATION_RELU_SQUARED))
        return "this activation";
    if (decoder->logit_soft_cap > 0 ? !(family->traits & MLX_SOFT_CAP)
                                    : decoder->family->normed_embedding)
        return "this final_logit_softcapping";
    const char *lack = rope_objection(decoder, family);
    return lack ? lack : layer_objection(decoder, family);
}

static void refuse(const struct mlx_family *family, const char *article, const char *lack,
                   struct notes *notes)
{
    notes_add(notes, QUENCH_REFUSAL,
              "mlx-lm's %s does not compute %s%s, and would refuse this model or run it wrongly: "
              "use another --format",
              name_or(family->type, family->family), article, lack);
}

static void check_settings(const struct quench_model *model, const struct mlx_family *family,
                           struct notes *notes)
{
    struct settings settings;
    struct quench_error error;
    const char *words = family->only;
    notes->failed |= mlx_settings_open(model, &settings, &error) != QUENCH_OK;
    for (struct mlx_word word; mlx_next_word(&words, &word) && !notes->failed;) {
        json_t *only = json_loads(word.value, JSON_DECODE_ANY, NULL);
        const json_t *given = config_first(settings.values, word.key);
        notes->failed |= !only;
        bool same = json_is_boolean(only)
                        ? settings_flag(&settings, word.key, false) == json_is_true(only)
                    : json_is_number(only) ? json_number_value(given) == json_number_value(only)
                                           : !given || json_equal(given, only);
        if (!same)
            refuse(family, "this config's ", word.key, notes);
        json_decref(only);
    }
    settings_close(&settings);
}

/* mlx-lm does these with any file of the model, its own conversions too. */
static void warn_of_differences(const struct decoder *decoder, const struct mlx_family *family,
                                struct notes *notes)
{
    int64_t window = 0;
    for (int layer = 0; layer < decoder->layer_count; layer++)
        window = max64(window, decoder_attention(decoder, layer)->window);
    if (window && window < decoder->max_positions &&
        !((family->traits & MLX_WINDOWS) && mlx_layer_period(decoder)))
        notes_add(notes, QUENCH_WARNING,
                  "mlx-lm ignores this model's sliding window: keep its context within %" PRId64
                  " tokens",
                  window);
    if (decoder->ropes[0].scaling == ROPE_LONG)
        notes_add(notes, QUENCH_WARNING,
                  "mlx-lm uses LongRoPE's long factors at every length, so within %" PRId64
                  " tokens it differs from transformers and from quench eval",
                  decoder->ropes[0].long_after);
}

static void check_stacks(const struct qconfig *qconfig, struct notes *notes)
{
    const struct module *modules = qconfig->model->modules;
    struct mlx_parameter parameter;
    for (int at = 0; mlx_next_parameter(qconfig->model, &at, &parameter);) {
        for (int part = 1; parameter.kind == MLX_MATRIX && part < parameter.parts; part++) {
            int first = mlx_module(&parameter, 0), own = mlx_module(&parameter, part);
            if (qconfig_scheme(qconfig, own) == qconfig_scheme(qconfig, first))
                continue;
            notes_add(notes, QUENCH_REFUSAL,
                      "%s is not stored as %s is, but MLX stacks a layer's experts in one tensor: "
                      "give them one scheme",
                      modules[own].about.name, modules[first].about.name);
            return;
        }
    }
}

static void warn_of_widths(const struct qconfig *qconfig, struct notes *notes)
{
    int count = 0, first = NONE;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *about = &qconfig->model->modules[i].about;
        if (about->columns % 32 && !about->extra && !module_is_router(about) && !count++)
            first = i;
    }
    if (count)
        notes_add(notes, QUENCH_WARNING,
                  "%d modules stay unquantized, such as %s: MLX needs a width that 32 divides",
                  count, qconfig->model->modules[first].about.name);
}

void mlx_review(const struct qconfig *qconfig, struct notes *notes)
{
    const struct quench_model *model = qconfig->model;
    const struct mlx_family *family = mlx_family_of(model);
    if (!family) {
        notes_add(notes, QUENCH_REFUSAL,
                  "the mlx format has not been checked against mlx-lm for this model (%s): use "
                  "another --format",
                  model->decoder ? model->info.architecture : model->info.no_forward);
        return;
    }
    const char *lack = model_objection(model, family);
    if (lack)
        refuse(family, "", lack, notes);
    check_settings(model, family, notes);
    check_stacks(qconfig, notes);
    warn_of_differences(model->decoder, family, notes);
    warn_of_widths(qconfig, notes);
    if (qconfig->adapter_rank)
        notes_add(notes, QUENCH_REFUSAL,
                  "--emit-adapter writes PEFT's format, which mlx-lm does not read: leave it out");
}
