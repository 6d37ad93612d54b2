#include "engine/formats/gguf/towers.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"

enum change {
    AS_IT_IS,
    ADD_ONE,
    SOFTPLUS,
    SQUEEZE,           /* [channels, 1, taps] to [channels, taps] */
    SWAP_AXES,         /* the first two */
    SPLIT_FRAMES,      /* a kernel [out, in, 2, height, width] becomes one for each frame */
    COLOURS_FIRST,     /* each row [height, width, 3] to [3, height, width] */
    COLOURS_TO_KERNEL, /* the same, as axes of their own */
    KERNEL,            /* each row [3, height, width] as axes of their own */
    GATE_ABOVE_UP,     /* its halves become ffn_gate and ffn_up */
    INTERLEAVE,        /* rows, as for the decoder's q and k; the tower has RoPE */
    DEEPSTACK,         /* its number counts within deepstack_visual_indexes */
};

/* The start of a name, and what takes its place. # is a number. What follows "#." is in LEAVES. */
struct rename {
    const char *from, *to;
    enum change change;
    bool f32, f16;
    bool bare; /* its name gets no ".weight" */
};

static const struct rename ROOTS[] = {
    /* SigLIP, in SmolVLM and Gemma 3; and Gemma 4's */
    {"encoder.layers.#.", .to = "v.blk.#."},
    {"embeddings.patch_embedding", "v.patch_embd", .f32 = true},
    {"embeddings.position_embedding", "v.position_embd", .f32 = true},
    {"post_layernorm", .to = "v.post_ln"},
    {"connector.modality_projection.proj", .to = "mm.model.fc"},
    {"multi_modal_projector.mm_input_projection", "mm.input_projection", .f16 = true},
    {"multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm", .change = ADD_ONE},
    /* Pixtral */
    {"transformer.layers.#.", .to = "v.blk.#."},
    {"patch_conv", "v.patch_embd", .f32 = true},
    {"ln_pre", .to = "v.pre_ln"},
    {"multi_modal_projector.linear_#", .to = "mm.#"},
    {"multi_modal_projector.norm", .to = "mm.input_norm"},
    {"multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger", .f32 = true},
    /* Qwen3-VL and Qwen3.5 */
    {"visual.blocks.#.", .to = "v.blk.#."},
    {"visual.patch_embed.proj", "v.patch_embd", SPLIT_FRAMES, .f32 = true},
    {"visual.pos_embed", "v.position_embd", .f32 = true},
    {"visual.merger.norm", .to = "v.post_ln"},
    {"visual.merger.linear_fc1", .to = "mm.0"},
    {"visual.merger.linear_fc2", .to = "mm.2"},
    {"visual.deepstack_merger_list.#.norm", "v.deepstack.#.norm", .change = DEEPSTACK},
    {"visual.deepstack_merger_list.#.linear_fc1", "v.deepstack.#.fc1", .change = DEEPSTACK},
    {"visual.deepstack_merger_list.#.linear_fc2", "v.deepstack.#.fc2", .change = DEEPSTACK},
    /* Gemma 4 */
    {"patch_embedder.input_proj", "v.patch_embd", COLOURS_TO_KERNEL, .f32 = true},
    {"patch_embedder.position_embedding_table", "v.position_embd", .f32 = true},
    {"std_bias", "v.std_bias", .bare = true},
    {"std_scale", "v.std_scale", .bare = true},
    {"vision_embedder.patch_dense", "v.patch_embd", COLOURS_FIRST, .f32 = true},
    {"vision_embedder.patch_ln1", "v.patch_norm.1", .change = COLOURS_FIRST},
    {"vision_embedder.patch_ln2", .to = "v.patch_norm.2"},
    {"vision_embedder.pos_norm", .to = "v.patch_norm.3"},
    {"vision_embedder.pos_embedding", "v.position_embd", SWAP_AXES, .f32 = true},
    {"embed_vision.embedding_projection", .to = "mm.input_projection"},
    {"embed_audio.embedding_projection", .to = "mm.a.input_projection"},
    {"audio_tower.layers.#.", .to = "a.blk.#."},
    {"audio_tower.subsample_conv_projection.layer#.conv", "a.conv1d.#", .f32 = true},
    {"audio_tower.subsample_conv_projection.layer#.norm", .to = "a.conv1d.#.norm"},
    {"audio_tower.subsample_conv_projection.input_proj_linear", "a.input_projection", .f32 = true},
    {"audio_tower.output_proj", .to = "a.pre_encode.out"},
    /* DeepSeek V4.1 */
    {"vision.blocks.#.", .to = "v.blk.#."},
    {"vision.patch_embed.proj", "v.patch_embd", KERNEL, .f32 = true},
    {"vision.norm", .to = "v.post_ln"},
    {"aligner.w#", .to = "mm.#"},
    {"image_start", "v.token_embd.img_start", .bare = true},
    {"image_end", "v.token_embd.img_end", .bare = true},
    {"image_newline", "v.image_newline", .bare = true},
    {0},
};

static const struct rename LEAVES[] = {
    {"self_attn.q_proj", .to = "attn_q"},
    {"self_attn.k_proj", .to = "attn_k"},
    {"self_attn.v_proj", .to = "attn_v"},
    {"self_attn.out_proj", .to = "attn_out"},
    {"mlp.fc1", .to = "ffn_up"},
    {"mlp.fc2", .to = "ffn_down"},
    {"layer_norm1", .to = "ln1"},
    {"layer_norm2", .to = "ln2"},
    /* Pixtral */
    {"attention.q_proj", "attn_q", .change = INTERLEAVE},
    {"attention.k_proj", "attn_k", .change = INTERLEAVE},
    {"attention.v_proj", .to = "attn_v"},
    {"attention.o_proj", .to = "attn_out"},
    {"feed_forward.gate_proj", .to = "ffn_gate"},
    {"feed_forward.up_proj", .to = "ffn_up"},
    {"feed_forward.down_proj", .to = "ffn_down"},
    {"attention_norm", .to = "ln1"},
    {"ffn_norm", .to = "ln2"},
    /* Qwen3-VL and Qwen3.5 */
    {"attn.qkv", .to = "attn_qkv"},
    {"attn.proj", .to = "attn_out"},
    {"mlp.linear_fc1", .to = "ffn_up"},
    {"mlp.linear_fc2", .to = "ffn_down"},
    {"norm1", .to = "ln1"},
    {"norm2", .to = "ln2"},
    /* Gemma 4's vision */
    {"self_attn.o_proj", .to = "attn_out"},
    {"self_attn.q_norm", .to = "attn_q_norm"},
    {"self_attn.k_norm", .to = "attn_k_norm"},
    {"mlp.gate_proj", .to = "ffn_gate"},
    {"mlp.up_proj", .to = "ffn_up"},
    {"mlp.down_proj", .to = "ffn_down"},
    {"input_layernorm", .to = "ln1"},
    {"post_attention_layernorm", .to = "attn_post_norm"},
    {"pre_feedforward_layernorm", .to = "ln2"},
    {"post_feedforward_layernorm", .to = "ffn_post_norm"},
    {"layer_scalar", .to = "out_scale"},
    /* and its audio */
    {"self_attn.post", .to = "attn_out"},
    {"self_attn.relative_k_proj", .to = "attn_k_rel"},
    {"self_attn.per_dim_scale", "per_dim_scale", .change = SOFTPLUS},
    {"norm_pre_attn", .to = "attn_pre_norm"},
    {"norm_post_attn", .to = "attn_post_norm"},
    {"norm_out", .to = "ln2"},
    {"feed_forward1.pre_layer_norm", .to = "ffn_norm"},
    {"feed_forward1.ffw_layer_1", .to = "ffn_up"},
    {"feed_forward1.ffw_layer_2", .to = "ffn_down"},
    {"feed_forward1.post_layer_norm", .to = "ffn_post_norm"},
    {"feed_forward2.pre_layer_norm", .to = "ffn_norm_1"},
    {"feed_forward2.ffw_layer_1", .to = "ffn_up_1"},
    {"feed_forward2.ffw_layer_2", .to = "ffn_down_1"},
    {"feed_forward2.post_layer_norm", .to = "ffn_post_norm_1"},
    {"lconv1d.pre_layer_norm", .to = "conv_norm"},
    {"lconv1d.linear_start", .to = "conv_pw1"},
    {"lconv1d.depthwise_conv1d", "conv_dw", SQUEEZE, .f32 = true},
    {"lconv1d.conv_norm", .to = "norm_conv"},
    {"lconv1d.linear_end", .to = "conv_pw2"},
    /* DeepSeek V4.1 */
    {"attn.wqkv", .to = "attn_qkv"},
    {"attn.wo", .to = "attn_out"},
    {"mlp.w1", "ffn_gate", .change = GATE_ABOVE_UP},
    {"mlp.w2", .to = "ffn_down"},
    {0},
};

/* The row that `*name` starts with, which is then passed over; or NULL. */
static const struct rename *match(const struct rename *row, const char **name, int *number)
{
    for (; row->from; row++) {
        const char *from = row->from, *at = *name;
        for (; *from && (*from == '#' ? isdigit((unsigned char)*at) : *from == *at); from++) {
            if (*from == '#')
                *number = (int)min64(strtol(at, NULL, 10), INT16_MAX);
            at += *from == '#' ? strspn(at, "0123456789") : 1;
        }
        if (!*from && (from[-1] == '.' || !*at || *at == '.' || strcmp(at, "_weight") == 0)) {
            *name = at;
            return row;
        }
    }
    return NULL;
}

static const char *after(const char *name, const char *prefix)
{
    return string_starts_with(name, prefix) ? name + strlen(prefix) : name;
}

/* NULL if llama.cpp has no name for it. */
static const struct rename *translate(const struct quench_model *model, int tensor,
                                      char name[GGUF_NAME_ROOM])
{
    const struct tensor *about = &model->checkpoint.tensors[tensor];
    if (!model->uses[tensor].extra || model->uses[tensor].layer != NONE ||
        !tensor_type_is_float(about->type) || !about->bytes)
        return NULL;
    const char *rest = after(after(after(about->name, "model."), "vision_tower."), "vision_model.");
    int number = 0;
    const struct rename *root = match(ROOTS, &rest, &number), *leaf = root;
    if (root && string_ends_with(root->to, "."))
        leaf = match(LEAVES, &rest, &number);
    if (!leaf || about->rank > GGUF_MAX_RANK + (leaf->change == SPLIT_FRAMES))
        return NULL;
    if (leaf->change == DEEPSTACK)
        number = (int)json_integer_value(
            json_array_get(json_object_get(json_object_get(model->config, "vision_config"),
                                           "deepstack_visual_indexes"),
                           (size_t)number));
    rest = after(rest, ".linear");
    if (*rest != '.' && !root->bare)
        rest = ".weight";
    int plain = (int)strcspn(root->to, "#");
    snprintf(name, GGUF_NAME_ROOM, "%s%s", root->to, rest);
    if (root->to[plain])
        snprintf(name, GGUF_NAME_ROOM, "%.*s%d%s%s%s", plain, root->to, number,
                 root->to + plain + 1, leaf == root ? "" : leaf->to, rest);
    return leaf;
}

bool tower_has(const struct quench_model *model, int tensor)
{
    char name[GGUF_NAME_ROOM];
    return translate(model, tensor, name) != NULL;
}

/* A change that the shape does not allow is left out, and llama.cpp then refuses the shape. */
static void reorder(const struct quench_model *model, const struct tensor *source,
                    enum change change, struct content *content)
{
    int64_t *shape = content->tensor.shape, last = shape[0], count = tensor_elements(source);
    int64_t side = (int64_t)sqrt((double)last / 3);
    int64_t heads =
        json_whole(json_object_get(model->config, "vision_config"), "num_attention_heads", 16);
    bool weight = string_ends_with(content->tensor.name, ".weight");
    if ((change == COLOURS_FIRST || change == COLOURS_TO_KERNEL) && 3 * side * side == last &&
        (weight || !strstr(content->tensor.name, "_embd")))
        content->order = (struct permutation){side * side, 3, .unit = 1};
    if ((change == COLOURS_TO_KERNEL && content->order.groups) ||
        (change == KERNEL && weight && 3 * side * side == last)) {
        content->tensor.rank = 4;
        memcpy(shape, (int64_t[]){side, side, 3, count / last}, sizeof content->tensor.shape);
    } else if (change == SPLIT_FRAMES && source->rank == 5) {
        content->order = (struct permutation){source->shape[0] * source->shape[1], source->shape[2],
                                              .unit = shape[0] * shape[1]};
        memcpy(shape + 2, (int64_t[]){source->shape[1], source->shape[0]}, 2 * sizeof *shape);
    } else if (change == SWAP_AXES && source->rank == 3) {
        content->order = (struct permutation){shape[2], shape[1], .unit = last};
        memcpy(shape + 1, source->shape, 2 * sizeof *shape);
    } else if (change == GATE_ABOVE_UP && source->rank) {
        shape[source->rank - 1] /= 2;
    } else if (change == SQUEEZE && source->rank == 3 && shape[1] == 1) {
        content->tensor.rank = 2;
        memcpy(shape + 1, (int64_t[]){shape[2], 1}, 2 * sizeof *shape);
    } else if (change == INTERLEAVE && source->rank && heads > 0 &&
               source->shape[0] / 2 % heads == 0 && source->shape[0] % 2 == 0) {
        content->order =
            (struct permutation){2, source->shape[0] / heads / 2, .unit = count / source->shape[0]};
    }
}

static enum quench_status emit(struct content *content, enum gguf_type type, content_visitor *visit,
                               void *context, struct quench_error *error)
{
    content->tensor.type = content->tensor.rank == 1 ? GGUF_F32 : type;
    content->tensor.bytes = gguf_tensor_bytes(&content->tensor);
    return visit(context, content, error);
}

enum quench_status tower_visit(const struct quench_model *model, enum gguf_type type,
                               content_visitor *visit, void *context, struct quench_error *error)
{
    bool pixtral = false;
    for (int i = 0; i < model->checkpoint.tensor_count; i++) {
        const struct tensor *source = &model->checkpoint.tensors[i];
        struct content content = {CONTENT_ELEMENTS, .module = NONE, .source = i, .gain = 1};
        const struct rename *row = translate(model, i, content.tensor.name);
        if (!row)
            continue;
        content.tensor.rank = (int)max64(min64(source->rank, GGUF_MAX_RANK), 1);
        for (int axis = 0; axis < GGUF_MAX_RANK; axis++)
            content.tensor.shape[axis] =
                axis < source->rank ? source->shape[source->rank - 1 - axis] : 1;
        content.offset = row->change == ADD_ONE;
        content.function = row->change == SOFTPLUS ? FUNCTION_SOFTPLUS : FUNCTION_NONE;
        reorder(model, source, row->change, &content);
        pixtral |= row->change == INTERLEAVE;
        TRY(emit(&content,
                 row->f32   ? GGUF_F32
                 : row->f16 ? GGUF_F16
                            : type,
                 visit, context, error));
        if (row->change == GATE_ABOVE_UP) {
            char *gate = strstr(content.tensor.name, "ffn_gate");
            content.first = gguf_tensor_elements(&content.tensor);
            if (gate)
                stpcpy(gate, string_ends_with(gate, ".bias") ? "ffn_up.bias" : "ffn_up.weight");
            TRY(emit(&content, type, visit, context, error));
        }
        if (source->rank == 5 && source->shape[2] > 1) {
            content.first = gguf_tensor_elements(&content.tensor);
            stpcpy(content.tensor.name, "v.patch_embd.weight.1");
            TRY(emit(&content, GGUF_F32, visit, context, error));
        }
    }
    struct content line_break = {
        CONTENT_ELEMENTS,
        {IMAGE_BREAK_TENSOR, .rank = 1, .shape = {model->decoder->hidden_size, 1, 1, 1}},
        NONE,
        .source = model->modules[model->decoder->embedding].tensor,
        .gain = 1};
    return pixtral ? emit(&line_break, type, visit, context, error) : QUENCH_OK;
}
