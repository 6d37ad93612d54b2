#include "engine/formats/mlc/parameters.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/formats/mlc/matrix.h"
#include "engine/model/settings.h"

static const struct mlc_family families[] = {
    {"llama", "self_attn.qkv_proj", NULL, .can_tie = true, .scales_rope = true,
     .longest_prefill = 8192},
    {"mistral", "self_attn.qkv_proj", "mistral_default", .slides = true, .longest_prefill = 8192},
    {"mixtral", "self_attn.qkv_proj", "mistral_default", .can_tie = true, .scales_rope = true,
     .longest_prefill = 8192},
    {"qwen2", "self_attn.c_attn", "qwen2", .can_tie = true, .qwen_settings = true,
     .longest_prefill = 8192},
    {"qwen3", "self_attn.c_attn", "qwen3", .can_tie = true, .qwen_settings = true,
     .longest_prefill = 2048},
};

const struct mlc_family *mlc_family_of(const struct quench_model *model)
{
    for (int i = 0; model->decoder && i < COUNT_OF(families); i++)
        if (strcmp(families[i].type, model->info.architecture) == 0)
            return &families[i];
    return NULL;
}

bool mlc_ties_head(const struct quench_model *model)
{
    const struct mlc_family *family = mlc_family_of(model);
    return family && family->can_tie && model->modules[model->decoder->head].about.tied;
}

/* A parameter that a model may have: these of its weights, joined. */
static const struct slot {
    enum mlc_kind kind;
    const char *name; /* NULL for the family's name of q, k and v together */
    enum quench_block block;
    int count, roles[MLC_MOST_JOINED];
} SLOTS[] = {
    {MLC_QUANTIZED, NULL, QUENCH_BLOCK_ATTENTION, 3, {QUENCH_ROLE_Q, QUENCH_ROLE_K, QUENCH_ROLE_V}},
    {MLC_BIAS, NULL, QUENCH_BLOCK_ATTENTION, 3, {QUENCH_ROLE_Q, QUENCH_ROLE_K, QUENCH_ROLE_V}},
    {MLC_QUANTIZED, "self_attn.o_proj", QUENCH_BLOCK_ATTENTION, 1, {QUENCH_ROLE_O}},
    {MLC_BIAS, "self_attn.o_proj", QUENCH_BLOCK_ATTENTION, 1, {QUENCH_ROLE_O}},
    {MLC_NORM, "self_attn.q_norm", QUENCH_BLOCK_ATTENTION, 1, {ROLE_Q_NORM}},
    {MLC_NORM, "self_attn.k_norm", QUENCH_BLOCK_ATTENTION, 1, {ROLE_K_NORM}},
    {MLC_QUANTIZED, "mlp.gate_up_proj", QUENCH_BLOCK_MLP, 2, {QUENCH_ROLE_GATE, QUENCH_ROLE_UP}},
    {MLC_QUANTIZED, "mlp.down_proj", QUENCH_BLOCK_MLP, 1, {QUENCH_ROLE_DOWN}},
    {MLC_ROUTER, "moe.gate", QUENCH_BLOCK_MLP, 1, {QUENCH_ROLE_ROUTER}},
    {MLC_QUANTIZED, "moe.e1_e3", QUENCH_BLOCK_EXPERTS, 2, {QUENCH_ROLE_GATE, QUENCH_ROLE_UP}},
    {MLC_QUANTIZED, "moe.e2", QUENCH_BLOCK_EXPERTS, 1, {QUENCH_ROLE_DOWN}},
    {MLC_NORM, "input_layernorm", QUENCH_BLOCK_ATTENTION, 1, {ROLE_INPUT_NORM}},
    {MLC_NORM, "post_attention_layernorm", QUENCH_BLOCK_MLP, 1, {ROLE_INPUT_NORM}},
    /* Outside the layers: */
    {MLC_QUANTIZED, "model.embed_tokens", QUENCH_BLOCK_NONE, 1, {QUENCH_ROLE_EMBEDDING}},
    {MLC_NORM, "model.norm", QUENCH_BLOCK_NONE, 1, {ROLE_INPUT_NORM}},
    {MLC_QUANTIZED, "lm_head", QUENCH_BLOCK_NONE, 1, {QUENCH_ROLE_HEAD}},
};

enum { OUTER_SLOTS = 3, LAYER_SLOTS = COUNT_OF(SLOTS) - OUTER_SLOTS };

/* The embedding comes at 0, and the other outer slots follow the layers'. */
static bool fill(const struct quench_model *model, int at, struct mlc_parameter *parameter)
{
    const struct decoder *decoder = model->decoder;
    int layer = (at - 1) / LAYER_SLOTS, index = (at - 1) % LAYER_SLOTS;
    layer = at > 0 && layer < decoder->layer_count ? layer : NONE;
    const struct slot *slot = &SLOTS[layer == NONE ? LAYER_SLOTS + index + 1 : index];
    *parameter = (struct mlc_parameter){
        .kind = slot->kind, .joined_count = slot->count, .part_count = slot->count, .columns = 1};
    for (int i = 0; i < slot->count; i++) {
        int *part = &parameter->joined[i];
        *part = decoder_find(decoder, layer, slot->block, slot->roles[i]);
        *part = slot->kind == MLC_BIAS ? model->modules[*part].bias : *part;
        if (*part == NONE || (slot->roles[i] == QUENCH_ROLE_HEAD && mlc_ties_head(model)))
            return false;
    }
    if (layer != NONE)
        snprintf(parameter->name, MLC_NAME_LENGTH, "model.layers.%d.%s", layer,
                 slot->name ? slot->name : mlc_family_of(model)->qkv);
    else
        snprintf(parameter->name, MLC_NAME_LENGTH, "%s", slot->name);
    if (slot->block == QUENCH_BLOCK_EXPERTS) {
        parameter->expert_stride = decoder_expert_stride(decoder, layer);
        parameter->part_count *= decoder->routing.expert_count;
    }
    if (!mlc_is_vector(parameter))
        parameter->columns = model->modules[parameter->joined[0]].about.columns;
    for (int i = 0; i < parameter->part_count; i++)
        parameter->rows += mlc_part_rows(model, parameter, i);
    return true;
}

bool mlc_next_parameter(const struct quench_model *model, int *at, struct mlc_parameter *parameter)
{
    int end = mlc_family_of(model) ? model->decoder->layer_count * LAYER_SLOTS + OUTER_SLOTS : 0;
    while (*at < end)
        if (fill(model, (*at)++, parameter))
            return true;
    return false;
}

int mlc_part(const struct mlc_parameter *parameter, int index)
{
    return parameter->joined[index % parameter->joined_count] +
           index / parameter->joined_count * parameter->expert_stride;
}

int64_t mlc_part_rows(const struct quench_model *model, const struct mlc_parameter *parameter,
                      int index)
{
    int part = mlc_part(parameter, index);
    return mlc_is_vector(parameter) ? tensor_elements(&model->checkpoint.tensors[part])
                                    : model->modules[part].about.rows;
}

static struct stored_tensor stacked(const struct mlc_parameter *parameter, const char *suffix,
                                    enum tensor_type type, int64_t columns)
{
    struct stored_tensor tensor = stored_matrix(suffix, type, parameter->rows, columns);
    if (parameter->expert_stride) {
        tensor.rank = 3;
        tensor.shape[0] = parameter->part_count / parameter->joined_count;
        tensor.shape[1] = parameter->rows / tensor.shape[0];
        tensor.shape[2] = columns;
    }
    return tensor;
}

int mlc_tensors(const struct mlc_parameter *parameter, const struct grid *grid,
                struct stored_tensor tensors[MLC_MOST_TENSORS])
{
    enum tensor_type type = element_tensor_type(grid->scale_type);
    if (parameter->kind != MLC_QUANTIZED) {
        const char *suffix = parameter->kind == MLC_BIAS ? ".bias" : ".weight";
        tensors[0] = mlc_is_vector(parameter)
                         ? stored_matrix(suffix, type, 0, parameter->rows)
                         : stacked(parameter, suffix, type, parameter->columns);
        return 1;
    }
    int64_t groups = grid_group_count(grid, parameter->columns);
    tensors[MLC_CODES] = stacked(parameter, ".q_weight", TENSOR_U32, groups * MLC_GROUP_WORDS);
    tensors[MLC_SCALES] = stacked(parameter, ".q_scale", type, groups);
    return MLC_MOST_TENSORS;
}

const char *mlc_type_name(enum tensor_type type)
{
    return type == TENSOR_U32 ? "uint32" : type == TENSOR_F16 ? "float16" : "float32";
}

json_t *mlc_rope_settings(const struct quench_model *model)
{
    json_t *old = config_first(model->text_config, "rope_scaling");
    return json_object_size(old) ? old : config_first(model->text_config, "rope_parameters");
}

const char *mlc_rope_type(const struct quench_model *model)
{
    const char *type = json_string_value(config_first(mlc_rope_settings(model), "rope_type type"));
    return type && strcmp(type, "default") != 0 ? type : NULL;
}
