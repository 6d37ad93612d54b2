#include "engine/formats/gguf/contents.h"

#include <math.h>
#include <string.h>

#include "engine/base/numbers.h"

/* The first failure sticks. */
struct walk {
    const struct quench_model *model;
    const struct gguf_family *family;
    content_visitor *visit;
    void *context;
    int layer;
    enum quench_status status;
    struct quench_error *error;
};

int content_module_count(const struct content *content)
{
    if (content->kind == CONTENT_EXPERTS)
        return (int)content->tensor.shape[2];
    return content->kind != CONTENT_VECTOR && content->kind != CONTENT_ROPE_FACTORS;
}

int64_t interleaved_head(const struct quench_model *model, int module)
{
    if (module == NONE)
        return 0;
    enum quench_role role = model->modules[module].about.role;
    bool rotated = role == QUENCH_ROLE_Q || role == QUENCH_ROLE_K;
    return rotated && gguf_family_of(model)->interleaves
               ? decoder_attention(model->decoder, model->modules[module].about.layer)->head_size
               : 0;
}

static void emit(struct walk *walk, struct content content, const char *stem, const char *suffix)
{
    memcpy(content.tensor.name, gguf_name(walk->layer, stem, suffix).text, GGUF_NAME_ROOM);
    for (int i = content.tensor.rank; i < GGUF_MAX_RANK; i++)
        content.tensor.shape[i] = 1;
    if (walk->status == QUENCH_OK)
        walk->status = walk->visit(walk->context, &content, walk->error);
}

static struct content vector_of(const struct walk *walk, int tensor, int module)
{
    return (struct content){
        CONTENT_VECTOR,
        {.rank = 1, .shape = {walk->model->checkpoint.tensors[tensor].shape[0]}},
        module,
        .vector = tensor,
        .gain = 1};
}

static void matrix(struct walk *walk, int index)
{
    if (walk->model->modules[index].about.tied)
        return;
    const struct module *module = &walk->model->modules[index];
    const struct quench_module *about = &module->about;
    struct gguf_tensor tensor = {.rank = about->role == QUENCH_ROLE_SHARED_GATE ? 1 : 2,
                                 .shape = {about->columns, about->rows}};
    emit(walk, (struct content){CONTENT_MATRIX, tensor, .module = index}, gguf_module_stem(about),
         "weight");
    if (module->bias != NONE)
        emit(walk, vector_of(walk, module->bias, index), gguf_module_stem(about), "bias");
}

static void experts(struct walk *walk, int first)
{
    const struct quench_model *model = walk->model;
    const struct quench_module *about = &model->modules[first].about;
    struct content content = {
        CONTENT_EXPERTS,
        {.rank = 3, .shape = {about->columns, about->rows, model->decoder->routing.expert_count}},
        first,
        .stride = decoder_expert_stride(model->decoder, walk->layer)};
    emit(walk, content, gguf_module_stem(about), "weight");
}

/* llama.cpp applies kv_b's halves to the query and to the output, and so caches only latents. */
static void latent_halves(struct walk *walk, int module)
{
    const struct decoder *decoder = walk->model->decoder;
    const struct attention *shape = decoder_attention(decoder, walk->layer);
    int64_t rank = walk->model->modules[module].about.columns;
    int64_t unrotated = shape->head_size - decoder->ropes[0].width;
    struct gguf_tensor keys = {.rank = 3, .shape = {unrotated, rank, shape->heads}};
    struct gguf_tensor values = {.rank = 3, .shape = {rank, shape->value_size, shape->heads}};
    emit(walk, (struct content){CONTENT_KEY_HALF, keys, .module = module}, GGUF_KEY_HALF, "weight");
    emit(walk, (struct content){CONTENT_VALUE_HALF, values, .module = module}, GGUF_VALUE_HALF,
         "weight");
}

/* llama.cpp fixes Gemma's attention scale by the model's size. Any other goes into q's norm. */
static float query_gain(const struct walk *walk)
{
    enum { LAYERS_OF_27B = 62 };
    const struct decoder *decoder = walk->model->decoder;
    const struct attention *shape = decoder_attention(decoder, walk->layer);
    int64_t size = decoder->layer_count == LAYERS_OF_27B ? decoder->hidden_size / shape->heads
                                                         : shape->head_size;
    float gain = shape->scale * sqrtf((float)size);
    return walk->family->gemma && fabsf(gain - 1) > 1e-6F ? gain : 1;
}

static void norm(struct walk *walk, int tensor, const char *stem, float gain)
{
    struct content content = vector_of(walk, tensor, NONE);
    content.offset = decoder_op(walk->model->decoder, walk->layer, OP_NORM)->norm.offset;
    content.gain = gain;
    emit(walk, content, stem, "weight");
}

#define ATTENTION(role) QUENCH_BLOCK_ATTENTION, role
#define MLP(role) QUENCH_BLOCK_MLP, role

/* What a layer may have, in the file's order. Matrices are named in names.c. */
static const struct slot {
    enum quench_block block;
    int role;
    const char *stem;
} SLOTS[] = {
    {ATTENTION(ROLE_INPUT_NORM), "attn_norm"},
    {ATTENTION(QUENCH_ROLE_Q), NULL},
    {ATTENTION(QUENCH_ROLE_K), NULL},
    {ATTENTION(QUENCH_ROLE_V), NULL},
    {ATTENTION(QUENCH_ROLE_QKV), NULL},
    {ATTENTION(QUENCH_ROLE_Q_A), NULL},
    {ATTENTION(QUENCH_ROLE_Q_B), NULL},
    {ATTENTION(QUENCH_ROLE_KV_A), NULL},
    {ATTENTION(QUENCH_ROLE_KV_B), NULL},
    {ATTENTION(ROLE_Q_NORM), "attn_q_norm"},
    {ATTENTION(ROLE_K_NORM), "attn_k_norm"},
    {ATTENTION(ROLE_Q_A_NORM), "attn_q_a_norm"},
    {ATTENTION(ROLE_KV_A_NORM), "attn_kv_a_norm"},
    {ATTENTION(QUENCH_ROLE_O), NULL},
    {ATTENTION(ROLE_OUTPUT_NORM), "post_attention_norm"},
    {MLP(ROLE_INPUT_NORM), "ffn_norm"},
    {MLP(QUENCH_ROLE_ROUTER), NULL},
    {MLP(ROLE_ROUTER_BIAS), "exp_probs_b"},
    {QUENCH_BLOCK_EXPERTS, QUENCH_ROLE_GATE, NULL},
    {QUENCH_BLOCK_EXPERTS, QUENCH_ROLE_UP, NULL},
    {QUENCH_BLOCK_EXPERTS, QUENCH_ROLE_DOWN, NULL},
    {MLP(QUENCH_ROLE_GATE), NULL},
    {MLP(QUENCH_ROLE_UP), NULL},
    {MLP(QUENCH_ROLE_GATE_UP), NULL},
    {MLP(QUENCH_ROLE_DOWN), NULL},
    {QUENCH_BLOCK_SHARED_EXPERT, QUENCH_ROLE_GATE, NULL},
    {QUENCH_BLOCK_SHARED_EXPERT, QUENCH_ROLE_UP, NULL},
    {QUENCH_BLOCK_SHARED_EXPERT, QUENCH_ROLE_DOWN, NULL},
    {QUENCH_BLOCK_SHARED_EXPERT, QUENCH_ROLE_SHARED_GATE, NULL},
    {MLP(ROLE_OUTPUT_NORM), "post_ffw_norm"},
};

static void fill_slot(struct walk *walk, const struct slot *slot)
{
    int index = decoder_find(walk->model->decoder, walk->layer, slot->block, slot->role);
    if (index == NONE)
        return;
    if (slot->block == QUENCH_BLOCK_EXPERTS)
        experts(walk, index);
    else if (slot->role == QUENCH_ROLE_KV_B)
        latent_halves(walk, index);
    else if (!slot->stem)
        matrix(walk, index);
    else if (slot->role == ROLE_ROUTER_BIAS)
        emit(walk, vector_of(walk, index, NONE), slot->stem, "bias");
    else if (walk->family->post_norm_name && strcmp(slot->stem, "ffn_norm") == 0)
        norm(walk, index, "post_attention_norm", 1);
    else
        norm(walk, index, slot->stem, slot->role == ROLE_Q_NORM ? query_gain(walk) : 1);
}

static void rope_factors(struct walk *walk, const float *frequencies, const char *stem)
{
    struct gguf_tensor tensor = {.rank = 1, .shape = {walk->model->decoder->ropes[0].width / 2}};
    emit(walk, (struct content){CONTENT_ROPE_FACTORS, tensor, NONE, .frequencies = frequencies},
         stem, "weight");
}

enum quench_status contents_visit(const struct quench_model *model, content_visitor *visit,
                                  void *context, struct quench_error *error)
{
    const struct decoder *decoder = model->decoder;
    struct walk walk = {model, gguf_family_of(model), visit, context, NONE, QUENCH_OK, error};
    if (!walk.family)
        return QUENCH_OK;
    const struct rope *rope = &decoder->ropes[0];
    if (rope->scaling == ROPE_LONG) {
        rope_factors(&walk, rope->long_frequencies, "rope_factors_long");
        rope_factors(&walk, rope->frequencies, "rope_factors_short");
    } else if (rope->scaling == ROPE_LLAMA3) {
        rope_factors(&walk, rope->frequencies, "rope_freqs");
    }
    matrix(&walk, decoder->embedding);
    for (walk.layer = 0; walk.layer < decoder->layer_count; walk.layer++)
        for (int i = 0; i < COUNT_OF(SLOTS); i++)
            fill_slot(&walk, &SLOTS[i]);
    walk.layer = NONE;
    fill_slot(&walk, &(struct slot){QUENCH_BLOCK_NONE, ROLE_INPUT_NORM, "output_norm"});
    matrix(&walk, decoder->head);
    return walk.status;
}
