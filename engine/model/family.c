#include "engine/model/family.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/families/tables.h"

const char COMMON_KEYS[] =
    "{'vocab_size': 32000, 'hidden_size': null, 'intermediate_size': null,"
    " 'num_hidden_layers': null, 'num_attention_heads': 32, 'num_key_value_heads': null,"
    " 'head_dim': null, 'hidden_act': 'silu', 'max_position_embeddings': 32768,"
    " 'rms_norm_eps': 1e-6, 'tie_word_embeddings': false, 'rope_theta': 1e4,"
    " 'rope_scaling': null, 'rope_parameters': null, 'original_max_position_embeddings': null}";

const struct norm_names PLAIN_NORMS[] = {{.input = "input_layernorm"},
                                         {.input = "post_attention_layernorm"}};
const struct norm_names GEMMA_NORMS[] = {
    {"input_layernorm", "post_attention_layernorm"},
    {"pre_feedforward_layernorm", "post_feedforward_layernorm"}};

const struct mlp_names PROJECTION_NAMES = {"gate_proj", "up_proj", "down_proj"};
const struct mlp_names NUMBERED_NAMES = {"w1", "w3", "w2"};

const struct expert_names PLAIN_EXPERTS = {MLP_EXPERTS};
const struct expert_names SHARED_EXPERTS = {MLP_EXPERTS, .shared = "mlp.shared_experts"};
const struct expert_names STACKED_EXPERTS = {MLP_EXPERTS, STACKED("mlp.experts"),
                                             .shared = "mlp.shared_experts"};

void settings_list_layers(struct settings *settings, const char *key,
                          bool (*holds)(struct settings *settings, int layer), const char *yes,
                          const char *no)
{
    if (config_first(settings->values, key))
        return;
    json_t *list = json_array();
    for (int i = 0; i < min64(settings_count(settings, "num_hidden_layers", 0), MOST_LAYERS); i++)
        settings_require_memory(
            settings,
            json_array_append_new(list, json_string(holds(settings, i) ? yes : no)) ? NULL : list);
    settings_put(settings, key, list);
}

const struct family *family_find(const char *model_type)
{
    static const struct family *const tables[] = {LLAMA_FAMILIES,  QWEN_FAMILIES,
                                                  GEMMA_FAMILIES,  DEEPSEEK_FAMILIES,
                                                  HYBRID_FAMILIES, OTHER_FAMILIES};
    for (int i = 0; i < COUNT_OF(tables); i++)
        for (const struct family *family = tables[i]; family->type; family++)
            if (strcmp(model_type, family->type) == 0 ||
                (family->other_type && strcmp(model_type, family->other_type) == 0))
                return family;
    return NULL;
}
