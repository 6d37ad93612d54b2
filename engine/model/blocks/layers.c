/* Layers, as lists of sublayers. */
#include <string.h>

#include "engine/model/blocks/builder.h"

int residual_block(struct sublayer_builder *b, block_builder *block, const struct norm_names *norms)
{
    struct residual residual;
    int x = block(b, residual_read(b, &residual, norms->input, ELEMENT_BF16));
    return residual_add(b, &residual, x, norms->output);
}

static void end_with_residual(struct sublayer_builder *b, int x)
{
    op_store(b, STATE_RESIDUAL, x);
    builder_end(b);
}

static void attention_sublayer(struct architecture *architecture, int layer)
{
    const struct family *family = architecture->family;
    block_builder *block =
        attention_is_linear(architecture, layer) ? family->linear_attention : family->attention;
    struct sublayer_builder b;
    builder_begin(&b, architecture, layer, QUENCH_BLOCK_ATTENTION);
    end_with_residual(&b, residual_block(&b, block ? block : attention_block, &family->norms[0]));
}

static void feed_forward_sublayer(struct architecture *architecture, int layer, bool sparse)
{
    const struct norm_names *norms = &architecture->family->norms[1];
    struct sublayer_builder b;
    builder_begin(&b, architecture, layer, QUENCH_BLOCK_MLP);
    if (sparse)
        experts_sublayer(&b, norms->input);
    else
        end_with_residual(&b, residual_block(&b, mlp_block, norms));
}

void usual_layer(struct architecture *architecture, int layer)
{
    ngram_sublayer(architecture, layer);
    attention_sublayer(architecture, layer);
    feed_forward_sublayer(architecture, layer, experts_in_layer(architecture, layer));
}

void single_block_layer(struct architecture *architecture, int layer)
{
    const char *type = json_string_value(json_array_get(
        json_object_get(architecture->settings.values, "mlp_layer_types"), (size_t)layer));
    if (type)
        feed_forward_sublayer(architecture, layer, strcmp(type, "sparse") == 0);
    else
        attention_sublayer(architecture, layer);
}

/* ---- Gemma 4 ---- */

/* The router, the experts and the MLP each norm the residual in their own way. */
static int experts_beside_mlp(struct sublayer_builder *b, const struct norm_names *norms)
{
    int64_t hidden = b->decoder->hidden_size;
    int residual = op_load(b, STATE_RESIDUAL);
    int routed = op_norm(b, residual, "router.scale", ROLE_ROUTER_NORM, ELEMENT_F32);
    int input =
        op_norm(b, residual, "pre_feedforward_layernorm_2", ROLE_EXPERTS_INPUT_NORM, ELEMENT_BF16);
    int sums = builder_state(b, &b->architecture->expert_sums_state, ELEMENT_F32, hidden);
    struct op *experts = &b->ops[experts_block(b, input, routed, sums)];
    b->ops[routed].weights[0].bare = true;
    b->ops[experts->in[1]].scale = 1 / sqrtf((float)hidden);
    experts->weights[0] =
        (struct weight){"router.per_expert_scale", ROLE_EXPERT_SCALES,
                        b->decoder->routing.expert_count, .bare = true, .block = b->block};

    int dense = mlp_block(b, op_norm(b, residual, norms->input, ROLE_INPUT_NORM, ELEMENT_BF16));
    b->parent = NULL;
    dense = op_norm(b, dense, "post_feedforward_layernorm_1", ROLE_DENSE_OUTPUT_NORM, ELEMENT_F32);
    int both = op_norm(b, op_load(b, sums), "post_feedforward_layernorm_2",
                       ROLE_EXPERTS_OUTPUT_NORM, ELEMENT_F32);
    b->ops[both].into = dense;
    return op_add_residual(b, residual, both, norms->output);
}

/* The layer's slice of a table by token and of a projection of the embedding gates the residual. */
static int per_layer_input(struct sublayer_builder *b, int64_t width)
{
    int64_t hidden = b->decoder->hidden_size, all = width * b->decoder->layer_count,
            first = width * b->sublayer.layer;
    int64_t words = settings_size(b->settings, "vocab_size_per_layer_input", 0);
    if (words < b->decoder->vocabulary_size)
        settings_lack(b->settings, "a vocab_size_per_layer_input below vocab_size");
    struct weight table = {"embed_tokens_per_layer", QUENCH_ROLE_LAYER_EMBEDDING, words, all,
                           .common = true};
    struct weight projection = {"per_layer_model_projection", QUENCH_ROLE_LAYER_PROJECTION, all,
                                hidden, .common = true};
    int embedding = op_convert(b, op_load(b, b->architecture->embedding_state), ELEMENT_F32);
    int x = op_append(b, (struct op){OP_LINEAR,
                                     {embedding},
                                     width,
                                     ELEMENT_F32,
                                     .scale = 1 / sqrtf((float)hidden),
                                     first,
                                     .weights = {projection}});
    x = op_norm_heads(b, x, "per_layer_projection_norm", ROLE_LAYER_PROJECTION_NORM, width);
    b->ops[x].weights[0].common = true;
    int row = op_append(b, (struct op){OP_EMBED, .width = width, ELEMENT_F32,
                                       .scale = architecture_root_of(b->architecture, width), first,
                                       .weights = {table}});
    x = op_append(b, (struct op){OP_ADD, {row}, .into = x});
    x = op_append(b, (struct op){OP_CONVERT, {x}, .into = x, .scale = (float)M_SQRT1_2});

    int residual = op_load(b, STATE_RESIDUAL);
    int gate = op_linear(b, op_convert(b, residual, ELEMENT_BF16), "per_layer_input_gate",
                         QUENCH_ROLE_GATE, width);
    x = op_linear(b, op_gate(b, gate, x, b->decoder->activation), "per_layer_projection",
                  QUENCH_ROLE_DOWN, hidden);
    return op_add_residual(b, residual, x, "post_per_layer_input_norm");
}

void gemma4_layer(struct architecture *architecture, int layer)
{
    const struct norm_names *norms = &architecture->family->norms[1];
    struct settings *settings = &architecture->settings;
    int64_t width = settings_count(settings, "hidden_size_per_layer_input", 0);
    if (strcmp(settings_text(settings, settings->values, "use_bidirectional_attention", ""),
               "all") == 0)
        settings_lack(settings, "bidirectional attention");
    struct sublayer_builder b;
    attention_sublayer(architecture, layer);
    builder_begin(&b, architecture, layer, QUENCH_BLOCK_MLP);
    int x = experts_in_layer(architecture, layer) ? experts_beside_mlp(&b, norms)
                                                  : residual_block(&b, mlp_block, norms);
    if (width) {
        end_with_residual(&b, x);
        builder_begin(&b, architecture, layer, QUENCH_BLOCK_LAYER_INPUT);
        x = per_layer_input(&b, width);
    }
    struct weight scale = {"layer_scalar", ROLE_LAYER_SCALE, 1, .bare = true};
    end_with_residual(&b,
                      op_append(&b, (struct op){OP_CONVERT, {x}, .into = x, .weights = {scale}}));
}
