/* The gated MLP, and a mixture of such experts. */

#include <string.h>

#include "engine/model/blocks/builder.h"
#include "engine/model/tensor_list.h"

static int gated_mlp(struct sublayer_builder *b, int x, int64_t width,
                     const struct mlp_names *names)
{
    int64_t inputs = b->ops[x].width;
    struct op op = {OP_GATED,
                    {x},
                    width,
                    ELEMENT_BF16,
                    .weights = {{names->gate, QUENCH_ROLE_GATE, width, inputs},
                                {names->up, QUENCH_ROLE_UP, width, inputs}},
                    .activation = b->decoder->activation,
                    .limit = settings_scalar(b->settings, "swiglu_limit", 0),
                    .interleaved =
                        b->block == QUENCH_BLOCK_EXPERTS && b->family->experts->interleaved};
    if (b->family->fused_gate_up || op.interleaved) {
        op.weights[0] =
            (struct weight){"gate_up_proj", QUENCH_ROLE_GATE_UP, 2 * width, .columns = inputs};
        op.weights[1] = (struct weight){0};
    }
    return op_linear(b, op_append(b, op), names->down, QUENCH_ROLE_DOWN, inputs);
}

int mlp_block(struct sublayer_builder *b, int x)
{
    b->parent = "mlp";
    b->bias = settings_flag(b->settings, "mlp_bias", false);
    bool wide = settings_flag(b->settings, "use_double_wide_mlp", false) &&
                b->sublayer.layer >= attention_first_sharing_layer(b->architecture);
    return gated_mlp(b, x, settings_size(b->settings, "intermediate_size", 0) * (wide ? 2 : 1),
                     &PROJECTION_NAMES);
}

/* `outer` is building the sublayer that holds it, in which x is the experts' input. */
static struct sublayer *build_expert(const struct sublayer_builder *outer, int x,
                                     enum quench_block block, int64_t width)
{
    const struct expert_names *names = outer->family->experts;
    bool routed = block == QUENCH_BLOCK_EXPERTS;
    struct sublayer_builder b;
    builder_begin(&b, outer->architecture, outer->sublayer.layer, block);
    b.parent = routed ? names->experts : names->shared;
    b.bias = names->biases;
    x = op_append(&b, (struct op){OP_LOAD, .width = outer->ops[x].width, ELEMENT_BF16});
    x = gated_mlp(&b, x, width, routed && names->mlp ? names->mlp : &PROJECTION_NAMES);
    b.ops[x].scale = b.decoder->residual_scale;
    op_store(&b, 0, x);
    return builder_end_expert(&b);
}

int experts_block(struct sublayer_builder *b, int x, int router_input, int state)
{
    const struct expert_names *names = b->family->experts;
    struct settings *settings = b->settings;
    int count = b->decoder->routing.expert_count;
    int64_t width = settings_size(settings, "moe_intermediate_size",
                                  settings_count(settings, "intermediate_size", 0));
    int64_t shared_width = settings_count(settings, "shared_expert_intermediate_size",
                                          width * settings_count(settings, "n_shared_experts", 0));
    struct op op = {OP_EXPERTS, {x}, .state = state};
    b->bias = names->biases;
    op.in[1] = op_linear(b, router_input, names->router, QUENCH_ROLE_ROUTER, count);
    if (b->family->sigmoid_routing)
        op.weights[0] = (struct weight){
            "e_score_correction_bias", ROLE_ROUTER_BIAS, count, .bare = true, .f32 = true,
            .parent = names->router};
    if (shared_width && names->shared_gate) {
        op.in[2] = op_linear(b, router_input, names->shared_gate, QUENCH_ROLE_SHARED_GATE, 1);
        b->ops[op.in[2]].weights[0].block = QUENCH_BLOCK_SHARED_EXPERT;
    }
    b->sublayer.routed = build_expert(b, op.in[0], QUENCH_BLOCK_EXPERTS, width);
    if (shared_width)
        b->sublayer.shared = build_expert(b, op.in[0], QUENCH_BLOCK_SHARED_EXPERT, shared_width);
    return op_append(b, op);
}

struct routing experts_routing(struct architecture *architecture)
{
    const struct family *family = architecture->family;
    struct settings *settings = &architecture->settings;
    struct routing routing = {
        .kind = family->sigmoid_routing ? ROUTING_SIGMOID : ROUTING_SOFTMAX,
        .expert_count = (int)settings_size(settings, "num_experts", 0),
        .active_count = (int)settings_size(
            settings,
            settings_has(settings, "top_k_experts") ? "top_k_experts" : "num_experts_per_tok", 0),
        .group_count = (int)settings_size(settings, "n_group", 1),
        .kept_groups = (int)settings_size(settings, "topk_group", 1),
        .renormalise = settings_flag(settings, "norm_topk_prob", family->always_renormalise),
        .scale = settings_scalar(settings, "routed_scaling_factor", 1),
    };
    int64_t layers = architecture->decoder->layer_count + architecture->prediction_layers;
    settings_require(settings,
                     routing.expert_count <= MOST_EXPERTS &&
                         layers * routing.expert_count <= MOST_TENSORS / 8,
                     "%d experts in each layer are more than quench takes", routing.expert_count);
    settings_require(settings,
                     routing.expert_count % routing.group_count == 0 &&
                         routing.kept_groups <= routing.group_count,
                     "n_group must divide the number of experts, and be at least topk_group");
    settings_require(settings,
                     routing.active_count <=
                         (int64_t)routing.expert_count / routing.group_count * routing.kept_groups,
                     "num_experts_per_tok is more than there are experts to choose from");
    return routing;
}

bool experts_in_layer(struct architecture *architecture, int layer)
{
    struct settings *settings = &architecture->settings;
    size_t i;
    json_t *listed;
    json_array_foreach(json_object_get(settings->values, "mlp_only_layers"), i, listed)
    {
        if (json_is_integer(listed) && json_integer_value(listed) == layer)
            return false;
    }
    const char *type = json_string_value(
        json_array_get(json_object_get(settings->values, "mlp_layer_types"), (size_t)layer));
    if (type)
        return strcmp(type, "sparse") == 0;
    return architecture->decoder->routing.expert_count &&
           layer >= settings_count(settings, "first_k_dense_replace", 0) &&
           (layer + 1) % settings_size(settings, "decoder_sparse_step", 1) == 0;
}
