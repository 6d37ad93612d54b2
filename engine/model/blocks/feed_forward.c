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
    if (!names->gate) {
        op.weights[0] = op.weights[1];
        op.weights[1] = (struct weight){0};
    } else if (b->family->fused_gate_up || op.interleaved) {
        op.weights[0] =
            (struct weight){"gate_up_proj", QUENCH_ROLE_GATE_UP, 2 * width, .columns = inputs};
        op.weights[1] = (struct weight){0};
    }
    return op_linear(b, op_append(b, op), names->down, QUENCH_ROLE_DOWN, inputs);
}

int mlp_block(struct sublayer_builder *b, int x)
{
    const struct mlp_names *names = b->family->names.dense;
    b->parent = name_or(b->family->names.mlp, "mlp");
    b->bias = settings_flag(b->settings, "mlp_bias", false);
    bool wide = settings_flag(b->settings, "use_double_wide_mlp", false) &&
                b->sublayer.layer >= attention_first_sharing_layer(b->architecture);
    const char *key = settings_has(b->settings, "dense_intermediate_size")
                          ? "dense_intermediate_size"
                          : "intermediate_size";
    return gated_mlp(b, x, settings_size(b->settings, key, 0) * (wide ? 2 : 1),
                     names ? names : &PROJECTION_NAMES);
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
    const struct mlp_names *own = routed ? names->mlp : names->shared_mlp;
    x = gated_mlp(&b, x, width, own ? own : &PROJECTION_NAMES);
    b.ops[x].scale = b.decoder->residual_scale;
    op_store(&b, 0, x);
    return builder_end_expert(&b);
}

static int64_t expert_width(struct settings *settings)
{
    return settings_size(settings, "moe_intermediate_size",
                         settings_count(settings, "intermediate_size", 0));
}

static int64_t shared_expert_width(struct settings *settings)
{
    return settings_count(settings, "shared_expert_intermediate_size",
                          expert_width(settings) * settings_count(settings, "n_shared_experts", 0));
}

/* The tensor by which the router's scores are corrected, or replaced; it may be none. */
static struct weight choosing_tensor(struct sublayer_builder *b)
{
    const struct expert_names *names = b->family->experts;
    const struct routing *routing = &b->decoder->routing;
    struct weight weight = {name_or(names->router_bias, "e_score_correction_bias"),
                            ROLE_ROUTER_BIAS,
                            routing->expert_count,
                            .bare = true,
                            .f32 = true,
                            .parent = names->router_bias ? NULL : names->router};
    if (b->sublayer.layer < settings_count(b->settings, "num_hash_layers", 0)) {
        weight =
            integer_tensor("tid2eid", b->decoder->vocabulary_size, routing->active_count, NULL);
        weight.role = ROLE_HASH_ROUTES;
        weight.parent = names->router;
    }
    return routing->kind != ROUTING_SOFTMAX && settings_flag(b->settings, "use_expert_bias", true)
               ? weight
               : (struct weight){0};
}

int experts_block(struct sublayer_builder *b, int x, int router_input, int state)
{
    const struct expert_names *names = b->family->experts;
    struct settings *settings = b->settings;
    int count = b->decoder->routing.expert_count;
    int64_t width = expert_width(settings);
    /* Beside latent experts it reads another input, and is a plain MLP. */
    int64_t shared_width =
        settings_count(settings, "moe_latent_size", 0) ? 0 : shared_expert_width(settings);
    struct op op = {OP_EXPERTS, {x}, .state = state};
    b->bias = names->biases;
    op.in[1] = op_linear(b, router_input, names->router, QUENCH_ROLE_ROUTER, count);
    op.weights[0] = choosing_tensor(b);
    if (shared_width && names->shared_gate) {
        op.in[2] = op_linear(b, router_input, names->shared_gate, QUENCH_ROLE_SHARED_GATE, 1);
        b->ops[op.in[2]].weights[0].block = QUENCH_BLOCK_SHARED_EXPERT;
    }
    b->sublayer.routed = build_expert(b, op.in[0], QUENCH_BLOCK_EXPERTS, width);
    if (shared_width)
        b->sublayer.shared = build_expert(b, op.in[0], QUENCH_BLOCK_SHARED_EXPERT, shared_width);
    return op_append(b, op);
}

/* Nemotron's and Kimi K3's routed experts work between two projections. */
static int latent_experts(struct sublayer_builder *b, int input, int router_input, int64_t width)
{
    const struct expert_names *names = b->family->experts;
    int sums = builder_state(b, &b->architecture->expert_sums_state, ELEMENT_F32, width);
    int latent = op_kept_linear(b, input, names->latent_down, width);
    experts_block(b, op_convert(b, latent, ELEMENT_BF16), router_input, sums);
    int routed = op_load(b, sums);
    routed = names->latent_norm
                 ? op_norm(b, routed, names->latent_norm, QUENCH_ROLE_OTHER, ELEMENT_BF16)
                 : op_convert(b, routed, ELEMENT_BF16);
    routed = op_kept_linear(b, routed, names->latent_up, b->decoder->hidden_size);
    b->parent = names->shared;
    b->block = QUENCH_BLOCK_SHARED_EXPERT;
    int x =
        gated_mlp(b, op_convert(b, router_input, ELEMENT_BF16), shared_expert_width(b->settings),
                  names->shared_mlp ? names->shared_mlp : &PROJECTION_NAMES);
    return op_append(b, (struct op){OP_ADD, {x}, .into = routed});
}

void experts_sublayer(struct sublayer_builder *b, const char *norm)
{
    struct residual residual;
    int64_t latent = settings_count(b->settings, "moe_latent_size", 0);
    int x = residual_read(b, &residual, norm, ELEMENT_F32), input = op_convert(b, x, ELEMENT_BF16);
    if (latent) {
        x = latent_experts(b, input, x, latent);
        op_store(b, STATE_RESIDUAL,
                 op_append(b, (struct op){OP_ADD, {x}, .into = residual.streams}));
    } else if (b->family->streams == STREAMS_ONE) {
        experts_block(b, input, x, STATE_RESIDUAL);
    } else {
        int sums = builder_state(b, &b->architecture->expert_sums_state, ELEMENT_F32,
                                 b->decoder->hidden_size);
        experts_block(b, input, x, sums);
        op_store(b, STATE_RESIDUAL, residual_add(b, &residual, op_load(b, sums), NULL));
    }
    builder_end(b);
}

struct routing experts_routing(struct architecture *architecture)
{
    const struct family *family = architecture->family;
    struct settings *settings = &architecture->settings;
    struct routing routing = {
        .kind = family->routing,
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
    if (settings_lists(settings, "mlp_only_layers", layer))
        return false;
    const char *type = json_string_value(
        json_array_get(json_object_get(settings->values, "mlp_layer_types"), (size_t)layer));
    if (type)
        return strcmp(type, "sparse") == 0;
    return architecture->decoder->routing.expert_count &&
           layer >= settings_count(settings, "first_k_dense_replace", 0) &&
           (layer + 1) % settings_size(settings, "decoder_sparse_step", 1) == 0;
}
