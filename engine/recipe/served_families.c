/* What each family's classes in the loaders can take. tests/interop/test_servers.py judges it. */
#include "engine/base/numbers.h"
#include "engine/recipe/checks.h"

static const struct {
    const char *architecture;
    unsigned quirks;
} FAMILIES[] = {
    {"deepseek_v3", SGLANG_FUSES_SHARED_WITH_256},
    {"gemma3", SGLANG_STRICT | SGLANG_NO_HEAD | TRANSFORMERS_NO_TOWER},
    {"gemma3_text", SGLANG_STRICT | SGLANG_SKIPS_HEAD},
    {"glm4", VLLM_NO_EMBEDDING},
    {"glm4_moe",
     VLLM_NO_EMBEDDING | SGLANG_FUSES_SHARED | SGLANG_UNFUSED_NEEDS_WEIGHT | GPTQMODEL_OLD_ROUTER},
    {"gpt_oss", VLLM_NO_EMBEDDING | VLLM_NO_HEAD | PUBLISHED_STACKED | SERVERS_NEED_STACKED |
                    SGLANG_NO_LINEARS},
    {"granite", VLLM_NO_EMBEDDING | SGLANG_STRICT},
    {"granitemoe", VLLM_NO_EMBEDDING | PUBLISHED_STACKED},
    {"granitemoehybrid", FAMILY_UNTRIED | PUBLISHED_STACKED},
    {"granitemoeshared", FAMILY_UNTRIED | PUBLISHED_STACKED},
    {"llama", 0},
    {"mistral", VLLM_NO_EMBEDDING},
    {"mixtral", VLLM_NO_EMBEDDING | SGLANG_NO_HEAD | SERVERS_NEED_OLD_NAMES | GPTQMODEL_RENAMES},
    {"olmoe", SGLANG_STRICT},
    {"phi3", GPTQMODEL_RENAMES},
    {"qwen2", 0},
    {"qwen2_moe", 0},
    {"qwen3", 0},
    {"qwen3_moe", 0},
    {"qwen3_next",
     VLLM_NO_EMBEDDING | VLLM_NO_HEAD | SGLANG_STRICT | SGLANG_FUSES_SHARED_OF_ONE_WIDTH},
};

static unsigned quirks_of(const char *architecture)
{
    for (int i = 0; i < COUNT_OF(FAMILIES); i++)
        if (strcmp(FAMILIES[i].architecture, architecture) == 0)
            return FAMILIES[i].quirks;
    return FAMILY_UNTRIED;
}

unsigned family_quirks(const struct quench_model *model)
{
    const char *decoder = json_string_value(json_object_get(model->text_config, "model_type"));
    return quirks_of(model->info.architecture) | (decoder ? quirks_of(decoder) : 0);
}
