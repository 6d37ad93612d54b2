/* Where llama.cpp and its fork ik_llama.cpp differ. What neither can run, the format refuses. */
#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/families.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/recipe/checks.h"

void llama_cpp_check_model(struct serving *serving)
{
    const struct scheme *scheme = qconfig_ik_scheme(serving->qconfig);
    if (scheme)
        serving_object(serving, LOAD_STOPS, 0,
                       "llama.cpp cannot load %s, a type of ik_llama.cpp's own: choose another",
                       scheme->name);
}

/* ---- The fork, as of its commit 8337e4c ---- */

/* It has Granite, Phi-3, Gemma 4, Mistral 4 and MiniMax-M3 too, but runs them unlike llama.cpp. */
#define IK_ARCHITECTURES                                                                           \
    "llama mistral3 smollm3 qwen2 qwen2moe qwen3 qwen3moe qwen3vl qwen3vlmoe qwen3next "           \
    "qwen35 qwen35moe glm4 glm4moe deepseek2 glm-dsa deepseek4 minimax-m2 mimo2 laguna gemma3 "    \
    "muse-glimmer gpt-oss"

static bool has_usual_latents(const struct quench_model *model)
{
    const struct decoder *decoder = model->decoder;
    return json_whole(model->text_config, "kv_lora_rank", 512) == 512 &&
           decoder->ropes[0].width == 64 && decoder_attention(decoder, 0)->heads % 4 == 0;
}

static bool attends_every(const struct decoder *decoder, int64_t interval)
{
    for (int i = 0; i < decoder->layer_count; i++)
        if (interval < 1 || (decoder_op(decoder, i, OP_DELTA_RULE)->kind == OP_DELTA_RULE) ==
                                ((i + 1) % interval == 0))
            return false;
    return true;
}

/* What the fork would stop at, or compute wrongly, in a model that llama.cpp runs. */
static const char *ik_lack(const struct quench_model *model, const char *architecture)
{
    const struct decoder *decoder = model->decoder;
    int64_t interval = json_whole(model->text_config, "full_attention_interval", 4);
    if (!name_matches(architecture, IK_ARCHITECTURES))
        return "this architecture";
    if (name_matches(architecture, "llama") && decoder->routing.expert_count)
        return "Mixtral's experts";
    if (name_matches(architecture, "mistral3") && decoder->ropes[0].scaling == ROPE_YARN)
        return "Mistral's YaRN";
    if (name_matches(architecture, "gemma3") && gguf_window_period(decoder) != 6)
        return "this pattern of sliding windows";
    if (name_matches(architecture, "deepseek2 glm-dsa") && !has_usual_latents(model))
        return "latent attention of these sizes";
    if (name_matches(architecture, "qwen35* qwen3next") &&
        !attends_every(decoder, name_matches(architecture, "qwen3next") ? 4 : interval))
        return "this pattern of linear attention";
    if (json_whole(model->text_config, "linear_key_head_dim", 128) != 128 ||
        json_whole(model->text_config, "linear_value_head_dim", 128) != 128)
        return "linear attention of this size";
    return NULL;
}

static void ik_check_family(struct serving *serving, const char *architecture)
{
    const struct quench_model *model = serving->qconfig->model;
    const struct routing *routing = &model->decoder->routing;
    const char *lack = ik_lack(model, architecture);
    if (lack)
        serving_object(
            serving, LOAD_STOPS, 0,
            "ik_llama.cpp is not known to run %s (%s) rightly: use llama.cpp and its types", lack,
            architecture);
    if (name_matches(architecture, "deepseek2 qwen3next") &&
        contents_prediction_layers(serving->qconfig))
        serving_object(
            serving, LOAD_STOPS, 0,
            "ik_llama.cpp stops at this model's prediction layers: drop them with a rule");
    if (name_matches(architecture, "glm-dsa"))
        notes_add(&serving->remarks, QUENCH_NOTE, "give ik_llama.cpp --dsa for sparse attention");
    if (routing->kept_groups < routing->group_count)
        notes_add(&serving->remarks, QUENCH_WARNING,
                  "ik_llama.cpp chooses among all experts, ignoring this model's groups of them, "
                  "as it does with any file");
}

void ik_check_model(struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    if (gguf_family_of(qconfig->model))
        ik_check_family(serving, gguf_family_of(qconfig->model)->architecture);
    if (qconfig->rotation_block)
        serving_object(serving, LOAD_WRONG, 0,
                       "ik_llama.cpp would load rotated weights and give nonsense: leave out "
                       "--rotate");
    for (int i = 0; i < qconfig->scheme_count; i++)
        if (name_matches(qconfig->schemes[i].name, "NVFP4 Q2_0 TQ?_0"))
            serving_object(
                serving, LOAD_STOPS, i,
                "ik_llama.cpp cannot load %s, a type that only llama.cpp has: choose another",
                qconfig->schemes[i].name);
    if (qconfig_ik_scheme(qconfig))
        notes_add(&serving->remarks, qconfig->serves_ik ? QUENCH_NOTE : QUENCH_WARNING,
                  "mainline llama.cpp cannot load this file, since only ik_llama.cpp has %s",
                  qconfig_ik_scheme(qconfig)->name);
}
