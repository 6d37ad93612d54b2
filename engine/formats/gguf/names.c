#include "engine/formats/gguf/names.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/family.h"

#define LLAMA_LIKE                                                                                 \
    .renormalising = RENORMALISE_ALWAYS, .interleaves = true, .rope_factors = true, .biases = true

static const struct gguf_family FAMILIES[] = {
    {"llama", "llama", LLAMA_LIKE},
    {"mistral", "llama", LLAMA_LIKE},
    {"mixtral", "llama", LLAMA_LIKE},
    {"granite", "granite", LLAMA_LIKE, .multipliers = true},
    {"granitemoe", "granitemoe", LLAMA_LIKE, .multipliers = true},
    {"qwen2", "qwen2", .square_heads = true},
    {"qwen3", "qwen3", .renormalising = RENORMALISE_BY_KEY},
    {"qwen2_moe", "qwen2moe", RENORMALISE_NEVER, .square_heads = true, .needs_head = true},
    {"qwen3_moe", "qwen3moe", .renormalising = RENORMALISE_ALWAYS},
    {"olmoe", "olmoe", RENORMALISE_NEVER, .square_heads = true, .needs_head = true,
     .no_shared_keys = true},
    {"glm4", "glm4", .renormalising = RENORMALISE_BY_KEY},
    {"glm4_moe", "glm4moe", .post_norm_name = true},
    {"deepseek_v3", "deepseek2", .renormalising = RENORMALISE_BY_KEY},
    {"gemma3_text", "gemma3", .gemma = true},
    {"phi3", "phi3", .rope_factors = true, .square_heads = true},
};

const struct gguf_family *gguf_family_of(const struct quench_model *model)
{
    const struct family *family = model->decoder ? model->decoder->family : NULL;
    for (int i = 0; family && i < COUNT_OF(FAMILIES); i++)
        if (strcmp(FAMILIES[i].type, family->type) == 0)
            return &FAMILIES[i];
    return NULL;
}

struct gguf_name gguf_name(int layer, const char *stem, const char *suffix)
{
    struct gguf_name name;
    if (layer == NONE)
        snprintf(name.text, sizeof name.text, "%s.%s", stem, suffix);
    else
        snprintf(name.text, sizeof name.text, "blk.%d.%s.%s", layer, stem, suffix);
    return name;
}

const char *gguf_module_stem(const struct quench_module *module)
{
    /* For a module by itself, a routed expert and a shared expert. */
    static const char *const stems[QUENCH_ROLE_COUNT][3] = {
        [QUENCH_ROLE_EMBEDDING] = {"token_embd"},
        [QUENCH_ROLE_Q] = {"attn_q"},
        [QUENCH_ROLE_K] = {"attn_k"},
        [QUENCH_ROLE_V] = {"attn_v"},
        [QUENCH_ROLE_QKV] = {"attn_qkv"},
        [QUENCH_ROLE_Q_A] = {"attn_q_a"},
        [QUENCH_ROLE_Q_B] = {"attn_q_b"},
        [QUENCH_ROLE_KV_A] = {"attn_kv_a_mqa"},
        [QUENCH_ROLE_KV_B] = {"attn_kv_b"},
        [QUENCH_ROLE_O] = {"attn_output"},
        [QUENCH_ROLE_GATE] = {"ffn_gate", "ffn_gate_exps", "ffn_gate_shexp"},
        [QUENCH_ROLE_UP] = {"ffn_up", "ffn_up_exps", "ffn_up_shexp"},
        [QUENCH_ROLE_GATE_UP] = {"ffn_up"},
        [QUENCH_ROLE_DOWN] = {"ffn_down", "ffn_down_exps", "ffn_down_shexp"},
        [QUENCH_ROLE_ROUTER] = {"ffn_gate_inp"},
        [QUENCH_ROLE_SHARED_GATE] = {[2] = "ffn_gate_inp_shexp"},
        [QUENCH_ROLE_HEAD] = {"output"},
    };
    int form = module->block == QUENCH_BLOCK_EXPERTS         ? 1
               : module->block == QUENCH_BLOCK_SHARED_EXPERT ? 2
                                                             : 0;
    return module->extra ? NULL : stems[module->role][form];
}

struct gguf_name gguf_module_name(const struct quench_module *module)
{
    const char *stem = gguf_module_stem(module);
    return stem ? gguf_name(module->layer, stem, "weight") : (struct gguf_name){""};
}
