/* What each family's classes in the loaders can take. tests/interop/test_servers.py judges it. */
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/verified.h"
#include "engine/recipe/checks.h"

#define INNER "model.language_model.layers."
#define OUTER "language_model.model.layers."
#define QWEN_3_5_MOE (VLLM_NO_EMBEDDING | SERVERS_READ_STACKED | SGLANG_READS_MXFP4_EXPERTS)
#define QWEN_4 (VLLM_NO_EMBEDDING | SERVERS_READ_STACKED | SGLANG_STRICT)
#define DEEPSEEK_V3 (SGLANG_FUSES_SHARED_WITH_256 | SGLANG_READS_MXFP4_EXPERTS)
#define DEEPSEEK_V4 (VLLM_NO_EMBEDDING | VLLM_NO_HEAD | SGLANG_READS_MXFP4_EXPERTS)

static const struct served_family {
    const char *architecture;
    unsigned quirks;
    const char *stack; /* if it was tried only with this prefix of its layers */
} FAMILIES[] = {
    {"deepseek_v3", DEEPSEEK_V3, NULL},
    {"deepseek_v32", DEEPSEEK_V3, NULL},
    {"deepseek_v4", DEEPSEEK_V4, "layers."},
    {"deepseek_v41", DEEPSEEK_V4 | TRANSFORMERS_NO_CLASS, "layers."},
    {"gemma3", SGLANG_STRICT | SGLANG_SKIPS_HEAD | SGLANG_NO_HEAD | TRANSFORMERS_NO_TOWER, NULL},
    {"gemma3_text", SGLANG_READS_KV_SCALES | SGLANG_STRICT | SGLANG_SKIPS_HEAD, NULL},
    {"gemma4", SGLANG_READS_KV_SCALES | PUBLISHED_STACKED | TRANSFORMERS_AWQ_TOWER, INNER},
    {"gemma4_unified", 0, INNER},
    {"glm4", VLLM_NO_EMBEDDING, NULL},
    {"glm4_moe",
     VLLM_NO_EMBEDDING | SGLANG_FUSES_SHARED | SGLANG_UNFUSED_NEEDS_WEIGHT | GPTQMODEL_OLD_ROUTER,
     NULL},
    {"glm4_moe_lite", SGLANG_FUSES_SHARED_OF_ONE_WIDTH, NULL},
    {"glm5_next", VLLM_NO_EMBEDDING | SGLANG_FUSES_SHARED, INNER},
    {"glm_moe_dsa", DEEPSEEK_V3, NULL},
    {"gpt_oss",
     VLLM_NO_EMBEDDING | VLLM_NO_HEAD | PUBLISHED_STACKED | SERVERS_NEED_STACKED |
         SGLANG_NO_LINEARS,
     NULL},
    {"granite", VLLM_NO_EMBEDDING | SGLANG_STRICT, NULL},
    {"granitemoe", SGLANG_READS_MXFP4_EXPERTS | VLLM_NO_EMBEDDING | PUBLISHED_STACKED, NULL},
    {"granitemoehybrid", FAMILY_UNTRIED | PUBLISHED_STACKED, NULL},
    {"granitemoeshared", FAMILY_UNTRIED | PUBLISHED_STACKED, NULL},
    {"kimi_k2", SGLANG_READS_MXFP4_EXPERTS, NULL},
    {"kimi_k25", 0, OUTER},
    {"kimi_k3", VLLM_NO_EMBEDDING | SGLANG_READS_MXFP4_EXPERTS | TRANSFORMERS_NO_CLASS, OUTER},
    {"kimi_linear", 0, OUTER},
    {"laguna", 0, NULL},
    {"lfm2", VLLM_NO_EMBEDDING | VLLM_NO_KV_SCALES, NULL},
    {"lfm2_moe", VLLM_NO_EMBEDDING | VLLM_NO_KV_SCALES, NULL},
    {"llama", SGLANG_READS_KV_SCALES, NULL},
    {"llava", VLLM_NO_EMBEDDING, OUTER},
    {"mimo_v2_flash", TRANSFORMERS_NO_KV_SCALES, NULL},
    {"minimax_m2", SGLANG_READS_KV_SCALES | SGLANG_NO_HEAD, NULL},
    {"minimax_m3_vl", SGLANG_FUSES_SHARED_OF_ONE_WIDTH, OUTER},
    {"ministral3", SGLANG_READS_KV_SCALES | VLLM_NO_EMBEDDING, OUTER},
    {"mistral", SGLANG_READS_KV_SCALES | VLLM_NO_EMBEDDING, NULL},
    {"mistral3", TRANSFORMERS_AWQ_TOWER, OUTER},
    {"mistral4", PUBLISHED_STACKED | SGLANG_NO_CLASS | VLLM_NO_GPTQ, OUTER},
    {"mixtral", VLLM_NO_EMBEDDING | SGLANG_NO_HEAD | SERVERS_NEED_OLD_NAMES | GPTQMODEL_RENAMES,
     NULL},
    {"muse_glimmer", SGLANG_READS_KV_SCALES | VLLM_NO_EMBEDDING | TRANSFORMERS_AWQ_TOWER, INNER},
    {"nemotron_h", SGLANG_READS_KV_SCALES, "backbone.layers."},
    {"olmoe", SGLANG_STRICT, NULL},
    {"phi3", SGLANG_READS_KV_SCALES | GPTQMODEL_RENAMES, NULL},
    {"qwen2", 0, NULL},
    {"qwen2_moe", 0, NULL},
    {"qwen3", 0, NULL},
    {"qwen3_5", SGLANG_READS_KV_SCALES | VLLM_NO_EMBEDDING, INNER},
    {"qwen3_5_moe", SGLANG_READS_KV_SCALES | QWEN_3_5_MOE, INNER},
    {"qwen3_5_moe_text", QWEN_3_5_MOE | SGLANG_NO_HEAD, NULL},
    {"qwen3_5_text", VLLM_NO_EMBEDDING | SGLANG_NO_HEAD, NULL},
    {"qwen3_moe", 0, NULL},
    {"qwen3_next",
     VLLM_NO_EMBEDDING | VLLM_NO_HEAD | SGLANG_STRICT | SGLANG_FUSES_SHARED_OF_ONE_WIDTH, NULL},
    {"qwen3_vl", 0, INNER},
    {"qwen3_vl_moe", PUBLISHED_STACKED, INNER},
    {"qwen4", QWEN_4 | VLLM_NO_CLASS, INNER},
    {"qwen4_exp", QWEN_4, INNER},
    {"qwen4_moe", QWEN_4, INNER},
    {"smollm3", SGLANG_BY_TRANSFORMERS, NULL},
    {"smolvlm", TRANSFORMERS_NO_GPTQ | VLLM_NO_EMBEDDING | SGLANG_BY_TRANSFORMERS,
     "model.text_model.layers."},
};

static unsigned quirks_of(const struct quench_model *model, const char *architecture)
{
    for (const struct served_family *row = FAMILIES; row < FAMILIES + COUNT_OF(FAMILIES); row++)
        if (strcmp(row->architecture, architecture) == 0)
            return row->quirks |
                   (row->stack && strcmp(row->stack, model_stack(model).text) != 0 ? FAMILY_UNTRIED
                                                                                   : 0);
    return FAMILY_UNTRIED;
}

/* The row of a wrapper X that is made for the decoder X_text stands for both. */
unsigned family_quirks(const struct quench_model *model)
{
    const char *own = model->info.architecture;
    const char *decoder = json_string_value(json_object_get(model->text_config, "model_type"));
    bool covered = !decoder || (string_starts_with(decoder, own) &&
                                strcmp(decoder + strlen(own), "_text") == 0);
    return quirks_of(model, own) | (covered ? 0 : quirks_of(model, decoder));
}
