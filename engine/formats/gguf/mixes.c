#include "engine/formats/gguf/mixes.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/blocks.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/ik_types.h"
#include "engine/formats/gguf/matrix.h"
#include "engine/model/modules.h"

/* The file types that the choices below tell apart. */
enum {
    MIX_Q4_0 = 2,
    MIX_Q5_0 = 8,
    MIX_Q2_K = 10,
    MIX_Q3_K_S = 11,
    MIX_Q3_K_M = 12,
    MIX_Q3_K_L = 13,
    MIX_Q4_K_S = 14,
    MIX_Q4_K_M = 15,
    MIX_Q5_K_M = 17,
    MIX_Q2_K_S = 21,
    MIX_IQ3_XS = 22,
    MIX_IQ3_XXS = 23,
    MIX_IQ4_NL = 25,
    MIX_IQ3_S = 26,
    MIX_IQ3_M = 27,
    MIX_IQ2_S = 28,
    MIX_IQ2_M = 29,
    MIX_IQ4_XS = 30,
};

static const struct mix MIXES[] = {
    {"IQ1_S", GGUF_IQ1_S, 24},
    {"IQ1_M", GGUF_IQ1_M, 31},
    {"IQ2_XXS", GGUF_IQ2_XXS, 19},
    {"IQ2_XS", GGUF_IQ2_XS, 20},
    {"IQ2_S", GGUF_IQ2_XS, MIX_IQ2_S},
    {"IQ2_M", GGUF_IQ2_S, MIX_IQ2_M},
    {"IQ3_XXS", GGUF_IQ3_XXS, MIX_IQ3_XXS},
    {"IQ3_XS", GGUF_IQ3_S, MIX_IQ3_XS},
    {"IQ3_S", GGUF_IQ3_S, MIX_IQ3_S},
    {"IQ3_M", GGUF_IQ3_S, MIX_IQ3_M},
    {"Q2_K", GGUF_Q2_K, MIX_Q2_K},
    {"Q2_K_S", GGUF_Q2_K, MIX_Q2_K_S},
    {"Q3_K_M", GGUF_Q3_K, MIX_Q3_K_M},
    {"Q3_K_S", GGUF_Q3_K, MIX_Q3_K_S},
    {"Q3_K_L", GGUF_Q3_K, MIX_Q3_K_L},
    {"Q4_K_M", GGUF_Q4_K, MIX_Q4_K_M},
    {"Q4_K_S", GGUF_Q4_K, MIX_Q4_K_S},
    {"IQ4_XS", GGUF_IQ4_XS, MIX_IQ4_XS},
    {"IQ4_NL", GGUF_IQ4_NL, MIX_IQ4_NL},
    {"Q4_0", GGUF_Q4_0, MIX_Q4_0},
    {"Q4_1", GGUF_Q4_1, 3},
    {"Q5_K_M", GGUF_Q5_K, MIX_Q5_K_M},
    {"Q5_K_S", GGUF_Q5_K, 16},
    {"Q5_0", GGUF_Q5_0, MIX_Q5_0},
    {"Q5_1", GGUF_Q5_1, 9},
    {"Q6_K", GGUF_Q6_K, 18},
    {"Q8_0", GGUF_Q8_0, 7},
    {"MXFP4_MOE", GGUF_MXFP4, 38},
    {"MXFP4", GGUF_MXFP4, 38},
    {"NVFP4", GGUF_NVFP4, 39},
    {"Q1_0", GGUF_Q1_0, 40},
    {"Q2_0", GGUF_Q2_0, 41},
    {"TQ1_0", GGUF_TQ1_0, 36},
    {"TQ2_0", GGUF_TQ2_0, 37},
    {"IQ2_KS", GGUF_IQ2_KS, 147},
    {"IQ2_K", GGUF_IQ2_K, 138},
    {"IQ2_KL", GGUF_IQ2_KL, 155},
    {"IQ3_KS", GGUF_IQ3_KS, 154},
    {"IQ3_K", GGUF_IQ3_K, 139},
    {"IQ4_KSS", GGUF_IQ4_KSS, 148},
    {"IQ4_KS", GGUF_IQ4_KS, 145},
    {"IQ4_K", GGUF_IQ4_K, 140},
    {"IQ5_KS", GGUF_IQ5_KS, 150},
    {"IQ5_K", GGUF_IQ5_K, 141},
    {"Q6_0", GGUF_Q6_0, 135},
    {"IQ6_K", GGUF_IQ6_K, 142},
    {"BF16", GGUF_BF16, 32},
    {"F16", GGUF_F16, 1},
    {"F32", GGUF_F32, 0},
};

const struct mix *mix_find(const char *name)
{
    name = ik_plain_type(name) ? ik_plain_type(name) : name;
    for (int i = 0; i < COUNT_OF(MIXES); i++)
        if (strcasecmp(MIXES[i].name, name) == 0)
            return &MIXES[i];
    for (int i = 0; i < COUNT_OF(MIXES); i++)
        if (strcasecmp(gguf_traits(MIXES[i].type)->name, name) == 0)
            return &MIXES[i];
    return NULL;
}

const struct mix *mix_of_file_type(int64_t file_type)
{
    for (int i = 0; i < COUNT_OF(MIXES); i++)
        if (MIXES[i].file_type == file_type)
            return &MIXES[i];
    return NULL;
}

/* The first and last eighth of the layers, and every third between. */
static bool is_boosted(int layer, int layers)
{
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

static bool has_eight_experts(const struct decoder *decoder)
{
    return decoder->routing.expert_count == 8;
}

static bool is_70b(const struct quench_model *model)
{
    const struct decoder *decoder = model->decoder;
    const char *architecture = gguf_family_of(model)->architecture;
    return decoder->layer_count == 80 && !decoder->routing.expert_count &&
           (strcmp(architecture, "qwen2") == 0 ||
            (strcmp(architecture, "llama") == 0 &&
             decoder_attention(decoder, 0)->heads != decoder_attention(decoder, 0)->kv_heads));
}

/* llama.cpp counts the tensors that hold values, and not the layers. */
static int values_before(const struct qconfig *qconfig, int end)
{
    const struct quench_model *model = qconfig->model;
    struct quench_module place = {.block = QUENCH_BLOCK_ATTENTION, .expert = NONE};
    int count = 0;
    for (; place.layer < end; place.layer++) {
        int module = NONE;
        for (int i = 0; i < 3 && module == NONE; i++) {
            place.role = i == 1 ? QUENCH_ROLE_QKV : QUENCH_ROLE_V;
            place.extra = i == 2;
            module = modules_find(model, &place);
        }
        const char *stem = module == NONE ? NULL : gguf_module_stem(&model->modules[module].about);
        count += stem && string_starts_with(stem, "attn_") &&
                 (!place.extra || contents_hold_extra(qconfig, model->modules[module].tensor));
    }
    return count;
}

static int64_t queries_per_key(const struct decoder *decoder)
{
    const struct attention *shape = decoder_attention(
        decoder, decoder_attention(decoder, 0)->heads ? 0 : gguf_full_layer(decoder));
    return shape->kv_heads ? shape->heads / shape->kv_heads : INT64_MAX;
}

static bool has_few_keys(const struct decoder *decoder)
{
    return queries_per_key(decoder) >= 4;
}

static enum gguf_type plain_value_type(const struct mix *mix, const struct decoder *decoder,
                                       int index, int count)
{
    bool few_keys = has_few_keys(decoder);
    switch (mix->file_type) {
    case MIX_Q2_K:
        return few_keys ? GGUF_Q4_K : GGUF_Q3_K;
    case MIX_Q2_K_S:
    case MIX_IQ3_XXS:
    case MIX_IQ3_XS:
    case MIX_IQ3_S:
        return few_keys ? GGUF_Q4_K : mix->type;
    case MIX_IQ3_M:
        return GGUF_Q4_K;
    case MIX_Q3_K_M:
        return index < 2 ? GGUF_Q5_K : GGUF_Q4_K;
    case MIX_Q3_K_L:
        return GGUF_Q5_K;
    case MIX_IQ4_NL:
    case MIX_IQ4_XS:
        return few_keys ? GGUF_Q5_K : mix->type;
    case MIX_Q4_K_S:
        return index < 4 ? GGUF_Q5_K : mix->type;
    case MIX_Q4_K_M:
    case MIX_Q5_K_M:
        return is_boosted(index, count) ? GGUF_Q6_K : mix->type;
    default:
        return mix->type;
    }
}

static enum gguf_type value_type(const struct mix *mix, const struct qconfig *qconfig, int layer,
                                 int layers)
{
    const struct quench_model *model = qconfig->model;
    if (has_eight_experts(model->decoder))
        return GGUF_Q8_0;
    enum gguf_type type = plain_value_type(mix, model->decoder, values_before(qconfig, layer),
                                           values_before(qconfig, layers));
    return (type == GGUF_Q3_K || type == GGUF_Q4_K) && is_70b(model) ? GGUF_Q5_K : type;
}

static enum gguf_type output_type(const struct mix *mix, const struct decoder *decoder)
{
    bool eight = has_eight_experts(decoder);
    switch (mix->file_type) {
    case MIX_Q2_K:
        return eight ? GGUF_Q5_K : GGUF_Q3_K;
    case MIX_IQ3_XXS:
    case MIX_IQ3_XS:
    case MIX_IQ3_S:
        return eight ? GGUF_Q5_K : GGUF_IQ3_S;
    case MIX_IQ3_M:
    case MIX_Q3_K_M:
        return eight ? GGUF_Q5_K : GGUF_Q4_K;
    case MIX_Q3_K_L:
        return eight ? mix->type : GGUF_Q5_K;
    case MIX_Q3_K_S:
    case MIX_Q4_K_S:
    case MIX_Q4_K_M:
    case MIX_IQ4_NL:
    case MIX_IQ4_XS:
        return eight ? GGUF_Q5_K : mix->type;
    default:
        return mix->type;
    }
}

static enum gguf_type down_type(const struct mix *mix, const struct decoder *decoder, int layer,
                                int layers, bool informed)
{
    bool early = layer < layers / 8;
    switch (mix->file_type) {
    case MIX_Q2_K:
        return GGUF_Q3_K;
    case MIX_Q2_K_S:
        return early ? GGUF_Q4_K : mix->type;
    case MIX_IQ3_M:
        return early || (has_eight_experts(decoder) && is_boosted(layer, layers)) ? GGUF_Q4_K
                                                                                  : mix->type;
    case MIX_Q3_K_M:
        return layer < layers / 16 ? GGUF_Q5_K : GGUF_Q4_K;
    case MIX_Q3_K_L:
        return GGUF_Q5_K;
    case MIX_Q4_K_S:
        return early ? GGUF_Q5_K : mix->type;
    case MIX_Q4_K_M:
    case MIX_Q5_K_M:
        return is_boosted(layer, layers) ? GGUF_Q6_K : mix->type;
    case MIX_IQ4_NL:
    case MIX_IQ4_XS:
        return early && !informed ? GGUF_Q5_K : mix->type;
    case MIX_Q4_0:
        return early && informed ? GGUF_Q4_1 : mix->type;
    case MIX_Q5_0:
        return early && informed ? GGUF_Q5_1 : mix->type;
    default:
        return mix->type;
    }
}

static bool is_listed(const char *stem, const char *globs)
{
    return stem && globs && name_matches(stem, globs);
}

static bool is_below_3_bits(const struct mix *mix)
{
    return grid_has_codebook(gguf_grid(mix->type)) && gguf_grid(mix->type)->bits < 3;
}

/* Whether it is among the first `count` ffn_down tensors, by layer and then by name. */
static bool is_early_down(const struct quench_model *model, const struct quench_module *about,
                          int count)
{
    for (int i = 0; count > 0 && i < model->info.module_count; i++) {
        const struct quench_module *other = &model->modules[i].about;
        if (other->role != QUENCH_ROLE_DOWN || other->expert > 0 || other->extra)
            continue;
        if (other->layer > about->layer)
            break;
        count -= other->layer < about->layer ||
                 strcmp(gguf_module_stem(other), gguf_module_stem(about)) < 0;
    }
    return count > 0;
}

/* In the IQ1 and IQ2 mixes. */
static enum gguf_type low_bit_type(const struct mix *mix, const struct quench_model *model,
                                   const struct quench_module *about, int layers)
{
    const struct decoder *decoder = model->decoder;
    const char *stem = gguf_module_stem(about);
    bool larger = mix->file_type == MIX_IQ2_S || mix->file_type == MIX_IQ2_M;
    enum gguf_type raised = larger ? GGUF_IQ3_S : GGUF_Q2_K;
    if (strcmp(stem, "attn_v") == 0 || strcmp(stem, "attn_qkv") == 0)
        return has_few_keys(decoder) || decoder->routing.expert_count >= 4 ? GGUF_Q4_K : raised;
    if (string_ends_with(stem, "attn_k") && has_eight_experts(decoder))
        return GGUF_Q4_K;
    if (strcmp(stem, "attn_output") == 0)
        return has_eight_experts(decoder)        ? GGUF_Q5_K
               : larger                          ? raised
               : gguf_grid(mix->type)->bits == 1 ? GGUF_IQ2_XXS
                                                 : mix->type;
    return string_ends_with(stem, "token_embd") ||
                   (strstr(stem, "ffn_down") && about->layer < layers / 8 &&
                    is_early_down(model, about, layers / 8))
               ? raised
               : mix->type;
}

static enum gguf_type head_type(const struct mix *mix, int64_t columns)
{
    if (mix->type == GGUF_Q8_0 || columns % SUPER_BLOCK)
        return GGUF_Q8_0;
    return is_below_3_bits(mix) || mix->type == GGUF_IQ3_XXS ? GGUF_Q5_K : GGUF_Q6_K;
}

static enum gguf_type embedding_type(const struct mix *mix)
{
    if (mix->type == GGUF_TQ1_0 || mix->type == GGUF_TQ2_0 || mix->type == GGUF_Q2_0)
        return GGUF_Q4_K;
    if (mix->type == GGUF_NVFP4)
        return GGUF_IQ4_NL;
    return mix->type == GGUF_IQ3_XXS ? GGUF_IQ3_S : mix->type;
}

/* By the tensor's name, as llama-quantize goes. Of two joined modules, the first decides. */
enum gguf_type mix_type(const struct mix *mix, const struct qconfig *qconfig, int module,
                        bool informed)
{
    const struct quench_model *model = qconfig->model;
    const struct decoder *decoder = model->decoder;
    struct gguf_join join = gguf_join_of(model, module);
    const struct quench_module *about = &model->modules[join.usual ? join.first : module].about;
    const char *stem = gguf_module_stem(about);
    int layers = decoder->layer_count + contents_prediction_layers(qconfig);
    const struct gguf_family *family = gguf_family_of(model);
    bool floats = gguf_traits(mix->type)->block == 1;
    bool passed_over = is_listed(stem, family->unquantized);
    if ((floats || passed_over) && is_listed(stem, family->f32))
        return GGUF_F32;
    if (floats || !stem)
        return mix->type;
    if (passed_over || gguf_is_column_half(about))
        return gguf_sixteen_bits(model);
    if (is_listed(stem, family->eight_bits))
        return GGUF_Q8_0;
    if (strcmp(mix->name, "MXFP4_MOE") == 0)
        return string_ends_with(stem, "_exps") ? GGUF_MXFP4 : GGUF_Q8_0;
    if (gguf_is_ik(mix->type))
        return ik_mix_type(mix->type,
                           &(struct ik_place){stem, about->columns, decoder->routing.expert_count,
                                              queries_per_key(decoder),
                                              .tied = model->modules[decoder->head].about.tied,
                                              .early = about->layer < layers / 8,
                                              .informed = informed});
    if (strcmp(stem, "output") == 0 ||
        (string_ends_with(stem, "token_embd") && model->modules[decoder->head].about.tied))
        return head_type(mix, about->columns);
    if (is_below_3_bits(mix))
        return low_bit_type(mix, model, about, layers);
    if (string_ends_with(stem, "token_embd"))
        return embedding_type(mix);
    if (strcmp(stem, "attn_v") == 0 || strcmp(stem, "attn_qkv") == 0)
        return value_type(mix, qconfig, about->layer, layers);
    if (string_ends_with(stem, "attn_k") && has_eight_experts(decoder))
        return GGUF_Q8_0;
    if (strcmp(stem, "attn_output") == 0)
        return output_type(mix, decoder);
    bool scores = string_ends_with(stem, "attn_q") || string_ends_with(stem, "attn_k");
    bool inner = (strstr(stem, "ffn_gate") || strstr(stem, "ffn_up")) &&
                 about->layer >= layers / 8 && about->layer < 7 * layers / 8;
    if (mix->file_type == MIX_IQ3_XS && (scores || inner))
        return GGUF_IQ3_XXS;
    if (mix->file_type == MIX_IQ3_XXS && scores)
        return GGUF_IQ2_S;
    return strstr(stem, "ffn_down") ? down_type(mix, decoder, about->layer, layers, informed)
                                    : mix->type;
}

enum gguf_type gguf_sixteen_bits(const struct quench_model *model)
{
    return model->float_type == ELEMENT_BF16 ? GGUF_BF16 : GGUF_F16;
}

/* Where llama.cpp loads a tensor scale and applies it. With latent attention it skips most. */
static bool takes_tensor_scale(const struct quench_model *model, const struct quench_module *about)
{
    const struct gguf_family *family = gguf_family_of(model);
    const char *stem = gguf_module_stem(about);
    if (!stem || !family || about->tied || gguf_second_stem(about) ||
        gguf_scales_are_gains(family->architecture, stem))
        return false;
    return is_listed(stem, "ffn_gate* ffn_up* ffn_down*") ||
           (!is_listed(family->architecture, "deepseek* glm-dsa glm5-next mistral4") &&
            is_listed(stem, "attn_? attn_qkv attn_gate attn_output ssm_in ssm_out ssm_alpha "
                            "ssm_beta output"));
}

enum gguf_type gguf_fallback(enum gguf_type type, const struct quench_model *model, int module)
{
    const struct quench_module *about = &model->modules[module].about;
    int block = gguf_traits(type)->block;
    if (block > 1 && (gguf_stays_float(about) || about->columns % 32))
        return gguf_sixteen_bits(model);
    if (about->columns % block == 0 && (type != GGUF_NVFP4 || takes_tensor_scale(model, about)))
        return type;
    switch (type) {
    case GGUF_Q4_K:
    case GGUF_IQ4_K:
    case GGUF_IQ5_KS:
        return GGUF_Q5_0;
    case GGUF_IQ5_K:
        return GGUF_Q6_0;
    case GGUF_Q5_K:
        return GGUF_Q5_1;
    case GGUF_Q6_K:
    case GGUF_IQ6_K:
        return GGUF_Q8_0;
    case GGUF_IQ4_XS:
    case GGUF_NVFP4:
        return GGUF_IQ4_NL;
    default:
        return grid_has_codebook(gguf_grid(type)) || gguf_is_ik(type) ? GGUF_IQ4_NL : GGUF_Q4_0;
    }
}

struct scheme gguf_scheme(enum gguf_type type)
{
    struct scheme scheme = {0};
    snprintf(scheme.name, sizeof scheme.name, "%s", gguf_traits(type)->name);
    scheme.floats = gguf_type_element(type, &scheme.grid.scale_type);
    if (scheme.floats)
        scheme.grid.bits = 8 * gguf_traits(type)->bytes;
    else
        scheme.grid = *gguf_grid(type);
    scheme.code = type;
    scheme.ik_only = gguf_is_ik(type);
    return scheme;
}

enum gguf_type gguf_module_type(const struct quench_model *model, int module,
                                const struct scheme *scheme)
{
    enum quench_role role = model->modules[module].about.role;
    if (role == QUENCH_ROLE_ROUTER || role == QUENCH_ROLE_SHARED_GATE)
        return GGUF_F32;
    return scheme ? (enum gguf_type)scheme->code : gguf_element_type(model->float_type);
}
