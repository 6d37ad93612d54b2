/* The tables of families, and the names and keys that several of them share. */
#ifndef QUENCH_MODEL_FAMILIES_TABLES_H
#define QUENCH_MODEL_FAMILIES_TABLES_H

#include "engine/model/blocks/builder.h"

#define GROUPED_EXPERT_KEYS                                                                        \
    "'attention_bias': false, 'num_experts_per_tok': 8, 'n_shared_experts': 1,"                    \
    " 'norm_topk_prob': true, 'num_nextn_predict_layers': 0,"
#define GROUPED_ONLY "'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc', 'moe_layer_freq': 1"
#define MLP_EXPERTS .router = "mlp.gate", .experts = "mlp.experts"
#define STACKED(parent)                                                                            \
    .stacked_gate_up = parent ".gate_up_proj", .stacked_down = parent ".down_proj",                \
    .stacked_bare = true

extern const struct norm_names PLAIN_NORMS[2], GEMMA_NORMS[2];
extern const struct mlp_names NUMBERED_NAMES; /* w1, w3 and w2 */
extern const struct expert_names PLAIN_EXPERTS, SHARED_EXPERTS, STACKED_EXPERTS;

/* Each ends with a row that has no type. */
extern const struct family LLAMA_FAMILIES[], QWEN_FAMILIES[], GEMMA_FAMILIES[], DEEPSEEK_FAMILIES[],
    HYBRID_FAMILIES[], OTHER_FAMILIES[];

/* For `prepare`: makes `key` a list of `yes` or `no` for each layer, unless config.json has it. */
void settings_list_layers(struct settings *settings, const char *key,
                          bool (*holds)(struct settings *settings, int layer), const char *yes,
                          const char *no);

#endif
