#include "engine/model/architecture.h"

#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"
#include "engine/model/names.h"
#include "engine/model/prediction.h"

enum { MOST_SUBLAYERS_IN_LAYER = 3 };

float architecture_root_of(const struct architecture *architecture, int64_t size)
{
    float root = sqrtf((float)size);
    if (architecture->float_type == ELEMENT_BF16)
        return bf16_to_float(float_to_bf16(root));
    return architecture->float_type == ELEMENT_F16 ? f16_to_float(float_to_f16(root)) : root;
}

static void build_embedding(struct architecture *architecture)
{
    struct sublayer_builder b;
    builder_begin(&b, architecture, NONE, QUENCH_BLOCK_NONE);
    int64_t hidden = b.decoder->hidden_size;
    struct weight table = {name_or(b.family->names.embedding, "embed_tokens"),
                           QUENCH_ROLE_EMBEDDING, b.decoder->vocabulary_size, .columns = hidden};
    int x = op_append(&b, (struct op){OP_EMBED, .width = hidden, ELEMENT_F32,
                                      .scale = b.decoder->embedding_scale, .weights = {table}});
    x = b.family->normed_embedding ? op_norm_plain(&b, x, hidden, 1) : x;
    op_store(&b, STATE_RESIDUAL,
             b.family->streams ? op_mix(&b, x, 0, residual_streams(architecture), 1) : x);
    if (settings_count(b.settings, "hidden_size_per_layer_input", 0))
        op_store(&b, builder_state(&b, &architecture->embedding_state, ELEMENT_BF16, hidden), x);
    builder_end(&b);
}

static void build_head(struct architecture *architecture)
{
    struct sublayer_builder b;
    builder_begin(&b, architecture, NONE, QUENCH_BLOCK_NONE);
    struct residual residual;
    int x = residual_read(&b, &residual, name_or(b.family->names.final_norm, "norm"), ELEMENT_BF16);
    if (b.family->plain_final_norm)
        b.ops[x].norm.offset = 0;
    op_linear(&b, x, name_or(b.family->names.head, "lm_head"), QUENCH_ROLE_HEAD,
              b.decoder->vocabulary_size);
    builder_end(&b);
}

static enum activation read_activation(struct settings *settings)
{
    const char *name =
        settings_text(settings, settings->values, "hidden_activation hidden_act", "silu");
    if (strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0)
        return ACTIVATION_GELU_TANH;
    if (strcmp(name, "relu2") == 0 && settings_has(settings, "mamba_num_heads"))
        return ACTIVATION_RELU_SQUARED;
    if (strcmp(name, "situ") == 0 && settings_has(settings, "activation_situ_beta"))
        return ACTIVATION_SITU;
    if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
        settings_lack(settings, "the activation %s", name);
    return ACTIVATION_SILU;
}

static void read_sizes(struct architecture *architecture, const struct quench_model *model)
{
    struct settings *settings = &architecture->settings;
    struct decoder *decoder = architecture->decoder;
    int64_t layers = settings_size(settings, "num_hidden_layers", 0);
    int64_t apart =
        min64(json_integer_value(config_first(model->text_config, PREDICTION_KEYS)), MOST_LAYERS);
    int64_t extra = prediction_has_root(architecture->family)
                        ? max64(apart, 0)
                        : settings_count(settings, "num_nextn_predict_layers", 0);
    settings_require(settings, layers + extra <= MOST_LAYERS,
                     "num_hidden_layers is over the %d that quench takes", MOST_LAYERS);
    decoder->layer_count = (int)min64(layers, MOST_LAYERS);
    architecture->prediction_layers = (int)min64(extra, MOST_LAYERS);
    decoder->hidden_size = settings_size(settings, "hidden_size", 0);
    decoder->vocabulary_size = settings_size(settings, "vocab_size", 0);
    decoder->max_positions = settings_size(settings, "max_position_embeddings", 0);
    decoder->states[decoder->state_count++] = (struct state_shape){
        ELEMENT_F32, .width = residual_streams(architecture) * decoder->hidden_size};
    decoder->activation =
        architecture->family->swiglu_oai ? ACTIVATION_SWIGLU_OAI : read_activation(settings);
    decoder->embedding_scale = architecture->family->scaled_embedding
                                   ? architecture_root_of(architecture, decoder->hidden_size)
                                   : settings_scalar(settings, "embedding_multiplier", 1);
    decoder->residual_scale = settings_scalar(settings, "residual_multiplier", 1);
    decoder->logit_scale = settings_scalar(settings, "output_multiplier", 1) /
                           settings_scalar(settings, "logits_scaling", 1);
    if (model->text_config == model->config || !architecture->family->uncapped_in_wrapper)
        decoder->logit_soft_cap = settings_scalar(settings, "final_logit_softcapping", 0);
    const json_t *outer = json_object_get(model->config, "tie_word_embeddings");
    architecture->tied = json_is_boolean(outer)
                             ? json_is_true(outer)
                             : settings_flag(settings, "tie_word_embeddings", false);
}

enum quench_status architecture_open(struct architecture *architecture, const struct family *family,
                                     const struct quench_model *model, struct quench_error *error)
{
    *architecture = (struct architecture){family, .decoder = NEW(struct decoder, 1),
                                          .float_type = model->float_type};
    struct decoder *decoder = architecture->decoder;
    struct settings *settings = &architecture->settings;
    if (!decoder)
        return FAIL_MEMORY(error);
    TRY(settings_open(settings, family, model->text_config, model->text_config != model->config,
                      error));
    read_sizes(architecture, model);
    decoder->family = family;
    if (family->experts && settings_flag(settings, "enable_moe_block", true))
        decoder->routing = experts_routing(architecture);
    attention_prepare(architecture);
    TRY(settings->status);

    architecture->sublayer_capacity = MOST_SUBLAYERS_IN_LAYER * decoder->layer_count + 2;
    decoder->sublayers = NEW(struct sublayer, architecture->sublayer_capacity);
    decoder->layer_starts = NEW(int, decoder->layer_count + 1);
    if (!decoder->sublayers || !decoder->layer_starts)
        return FAIL_MEMORY(error);
    architecture->decoder_bytes = (int64_t)sizeof *decoder + 8 * decoder->ropes[0].width + KIB;
    build_embedding(architecture);
    for (int layer = 0; layer < decoder->layer_count; layer++) {
        decoder->layer_starts[layer] = decoder->sublayer_count;
        (family->layer ? family->layer : usual_layer)(architecture, layer);
    }
    decoder->layer_starts[decoder->layer_count] = decoder->sublayer_count;
    build_head(architecture);
    return settings->status;
}

void architecture_close(struct architecture *architecture)
{
    settings_close(&architecture->settings);
    decoder_free(architecture->decoder);
    architecture->decoder = NULL;
}

char *weight_name(const struct weight *weight, const char *root, int layer, int expert,
                  char name[WEIGHT_NAME_SIZE])
{
    char *end = stpcpy(name, weight->role == QUENCH_ROLE_HEAD ? "" : root);
    if (layer != NONE && !weight->common)
        end = name_add_number(stpcpy(end, "layers."), layer);
    if (weight->parent && !weight->common)
        end = stpcpy(stpcpy(end, weight->parent), ".");
    if (expert != NONE)
        end = name_add_number(end, expert);
    return stpcpy(end, weight->name);
}

int weight_find(const struct weight *weight, const struct checkpoint *checkpoint, const char *root,
                int layer)
{
    char name[WEIGHT_NAME_SIZE];
    stpcpy(weight_name(weight, root, layer, NONE, name), weight->bare ? "" : ".weight");
    int found = checkpoint_find(checkpoint, name);
    struct weight other = *weight;
    other.name = weight->other_name;
    other.other_name = NULL;
    return found == NONE && other.name ? weight_find(&other, checkpoint, root, layer) : found;
}
