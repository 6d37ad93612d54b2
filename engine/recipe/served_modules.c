/*
 * Modules that one family's class in a loader cannot take in some storage, though its kernels
 * could. tests/interop/test_servers.py judges the table.
 */
#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/formats/compressed_tensors/schemes.h"
#include "engine/formats/hf/inventory.h"
#include "engine/recipe/checks.h"

#define SERVERS (LOADER_VLLM | LOADER_SGLANG)
#define LATENTS "*.q_a_proj *.kv_a_proj_with_mqa"
#define JOINED_GATES "*.mlp.gate_proj *.shared_experts.gate_proj"
#define IGNORE_LATENTS "ignore '*.q_a_proj' and '*.kv_a_proj_with_mqa'"

/* A module has those that apply to it. */
enum storage {
    IN_INTEGERS = 1 << 0, /* compressed-tensors' weight_packed */
    IN_NVFP4 = 1 << 1,    /* these two as well */
    IN_MXFP4 = 1 << 2,
    IN_BYTES = 1 << 3, /* FP8 or int8, under the name "weight" */
    IN_GPTQ = 1 << 4,
    IN_AWQ = 1 << 5,
    AS_FLOATS = 1 << 6,
    AS_FLOATS_IN_AWQ = 1 << 7,
    UNLIKE_QUERIES = 1 << 8, /* it and its layer's q_proj have two schemes */
    IN_STATIC_FP8 = 1 << 9,
    IN_BLOCKS = 1 << 10,
    BESIDE_PACKED = 1 << 11, /* it is not packed, and transformers expects packed experts */
    PACKED_TOO = 1 << 12,    /* it is packed, and so are the routed experts */
    PACKED_ALONE = 1 << 13,  /* it is packed, and the routed experts are not */

    PACKED = IN_INTEGERS | IN_NVFP4 | IN_MXFP4,
    WITHOUT_WEIGHT = PACKED | IN_GPTQ | IN_AWQ,
    QUANTIZED = WITHOUT_WEIGHT | IN_BYTES,
};

static const struct limit {
    const char *families; /* globs for the model's type or its decoder's */
    unsigned loaders;
    const char *modules; /* globs */
    unsigned storages;
    enum load_outcome outcome;
    const char *way_out;
    const char *cause; /* after the server's name; NULL if it fails on the module itself */
} LIMITS[] = {
    /* ---- Built without a quantization ---- */
    {"deepseek_v32 deepseek_v4* glm_moe_dsa glm5_next*", LOADER_VLLM,
     "*.indexer.wk *.indexer.weights_proj", QUANTIZED, LOAD_STOPS, "ignore '*.indexer.*'", NULL},
    {"deepseek_v32 deepseek_v4* glm_moe_dsa glm5_next*", LOADER_SGLANG, "*.indexer.weights_proj",
     QUANTIZED, LOAD_WRONG, "ignore '*.indexer.*'", NULL},
    {"deepseek_v41", LOADER_SGLANG, "*.indexer.wk", QUANTIZED, LOAD_WRONG, "ignore '*.indexer.*'",
     NULL},
    {"deepseek_v4*", LOADER_VLLM, "*.compressor.*", QUANTIZED, LOAD_STOPS,
     "ignore '*.compressor.*'", NULL},
    {"deepseek_v4*", LOADER_SGLANG, "*.compressor.*", QUANTIZED, LOAD_WRONG,
     "ignore '*.compressor.*'", NULL},
    {"kimi_k3", LOADER_SGLANG, "*.routed_expert_*", QUANTIZED, LOAD_WRONG,
     "ignore '*.routed_expert_*'", NULL},
    {"deepseek_v4*", SERVERS, "*.wo_a", QUANTIZED, LOAD_WRONG, "ignore '*.wo_a'", NULL},
    {"qwen4*", SERVERS, "*hyper_connection*", QUANTIZED, LOAD_STOPS, "ignore '*hyper_connection*'",
     NULL},
    {"qwen4*", SERVERS, "*.ngram_embedding*", QUANTIZED, LOAD_STOPS, "ignore '*.ngram_embedding*'",
     NULL},
    {"deepseek_v41", SERVERS, "*.engram.embed", QUANTIZED | AS_FLOATS, LOAD_WRONG,
     "start from DeepSeek's own files, and let no rule name '*.engram.embed'",
     "reads the n-gram tables only in FP8, as they are released"},
    {"minimax_m3*", LOADER_SGLANG | LOADER_TRANSFORMERS, "vision_tower.*", QUANTIZED, LOAD_WRONG,
     "ignore 'vision_tower.*'", NULL},

    /* ---- Joined by code that knows few layouts ---- */
    {"deepseek_v4*", LOADER_SGLANG, "*.attn.wq_a", PACKED, LOAD_WRONG,
     "ignore '*.attn.wq_a' and '*.attn.wkv', or give them FP8_DYNAMIC", NULL},
    {"deepseek_v4*", LOADER_SGLANG, "*.attn.wq_a", IN_GPTQ | IN_AWQ, LOAD_STOPS,
     "ignore '*.attn.wq_a' and '*.attn.wkv'", NULL},
    {"deepseek_v4*", LOADER_SGLANG, "*.attn.wq_a", IN_STATIC_FP8, LOAD_STOPS,
     "give '*.attn.wq_a' and '*.attn.wkv' FP8_DYNAMIC", NULL},
    {"deepseek_v3* glm_moe_dsa glm4_moe_lite kimi_k2* glm5_next*", LOADER_SGLANG, "*.q_a_proj",
     IN_STATIC_FP8 | IN_NVFP4, LOAD_STOPS, IGNORE_LATENTS ", or give them FP8_DYNAMIC", NULL},
    {"kimi_k3", SERVERS, LATENTS, IN_BLOCKS, LOAD_STOPS, "give '*.self_attn.*' FP8_DYNAMIC", NULL},
    {"glm5_next*", LOADER_SGLANG, LATENTS, IN_INTEGERS | IN_GPTQ, LOAD_STOPS,
     IGNORE_LATENTS ", or give them FP8_DYNAMIC", NULL},
    {"glm5_next*", LOADER_SGLANG, LATENTS, AS_FLOATS_IN_AWQ, LOAD_STOPS,
     "quantize it, or use --format compressed-tensors", NULL},
    {"kimi_k3", LOADER_SGLANG, LATENTS, IN_INTEGERS | IN_GPTQ | IN_AWQ, LOAD_STOPS,
     "ignore '*.self_attn.*'", NULL},
    {"kimi_k3", LOADER_VLLM, "*.self_attn.[qkv]_proj", QUANTIZED, LOAD_WRONG,
     "let no rule name the modules of delta attention", NULL},
    {"qwen4*", LOADER_VLLM, "*.index_qk_proj", UNLIKE_QUERIES, LOAD_WRONG,
     "ignore it, or give it the scheme of q_proj", NULL},

    /* ---- Others ---- */
    {"kimi_k3", LOADER_SGLANG, "*.experts.*", IN_INTEGERS | IN_NVFP4, LOAD_WRONG,
     "give the routed experts MXFP4A16", NULL},
    {"kimi_k3", LOADER_SGLANG, "*_proj* *lm_head", PACKED, LOAD_WRONG,
     "use --recipe experts-only, or FP8_DYNAMIC", NULL},
    {"kimi_k3", LOADER_VLLM, "*_proj* *lm_head", IN_MXFP4 | PACKED_ALONE, LOAD_STOPS,
     "use --recipe experts-only, or W4A16 for every module", NULL},
    {"minimax_m3*", LOADER_TRANSFORMERS, JOINED_GATES, IN_STATIC_FP8, LOAD_WRONG, "use FP8_DYNAMIC",
     NULL},
    {"mimo_v2_flash", LOADER_SGLANG, "*.o_proj", WITHOUT_WEIGHT, LOAD_STOPS,
     "ignore '*.o_proj', or give it FP8_DYNAMIC", NULL},
    {"deepseek_v4", LOADER_TRANSFORMERS, "head", QUANTIZED, LOAD_WRONG, "ignore it", NULL},
    {"deepseek_v4", LOADER_TRANSFORMERS, "*", IN_GPTQ | IN_AWQ, LOAD_WRONG,
     "use --format compressed-tensors",
     "renames the modules of deepseek_v4, and in this format takes kept ones for quantized"},
    {"laguna", LOADER_VLLM, "*.mlp.gate", AS_FLOATS, LOAD_AS_SOURCE, "use another server",
     "0.36 leaves the bias of Laguna's routers unloaded"},

    /* ---- Beside packed experts, transformers no longer joins tensors that hold floats ---- */
    {"glm5_next*", LOADER_TRANSFORMERS, "*.self_attn.f_a_proj", BESIDE_PACKED | PACKED_TOO,
     LOAD_WRONG, "use FP8_DYNAMIC, or --format dense",
     "fills the convolutions of glm5_next with random numbers beside packed experts"},
    {"qwen4_exp*", LOADER_TRANSFORMERS, "*.ngram_embedding.shard_*", BESIDE_PACKED, LOAD_WRONG,
     "use FP8_DYNAMIC, or --format dense",
     "fills the n-gram table with random numbers beside packed experts"},
    {"minimax_m3*", LOADER_TRANSFORMERS, JOINED_GATES, BESIDE_PACKED, LOAD_WRONG,
     "give the shared experts and the dense layers a packed scheme too", NULL},
};

static bool is_unlike_queries(const struct serving *serving, int index)
{
    const struct qconfig *qconfig = serving->qconfig;
    int layer = served_module(serving, index)->layer;
    for (int i = index; i >= 0 && served_module(serving, i)->layer == layer; i--)
        if (served_module(serving, i)->role == QUENCH_ROLE_Q)
            return qconfig_scheme(qconfig, i) && !stored_alike(qconfig, i, index);
    return false;
}

static unsigned storage_of_scheme(const struct serving *serving, const struct scheme *scheme)
{
    if (!format_is(serving, "compressed-tensors"))
        return format_is(serving, "awq") ? IN_AWQ : IN_GPTQ;
    enum grid_scaling scaling = scheme->grid.scaling;
    unsigned storage = compressed_form(scheme) == CODES_PACKED ? IN_INTEGERS
                       : compressed_form(scheme) != CODES_E2M1 ? IN_BYTES
                       : scaling == SCALING_POWER              ? IN_MXFP4
                                                               : IN_NVFP4;
    return storage | (scaling == SCALING_BLOCK ? IN_BLOCKS : 0) |
           (scaling == SCALING_TENSOR ? IN_STATIC_FP8 : 0);
}

static bool has_packed_experts(const struct serving *serving)
{
    for (int i = 0; i < serving->qconfig->model->info.module_count; i++) {
        const struct scheme *scheme = qconfig_scheme(serving->qconfig, i);
        if (scheme && served_module(serving, i)->expert >= 0)
            return storage_of_scheme(serving, scheme) & PACKED;
    }
    return false;
}

static unsigned storage_of(const struct serving *serving, int index)
{
    const struct qconfig *qconfig = serving->qconfig;
    const struct scheme *scheme = qconfig_scheme(qconfig, index);
    unsigned storage = AS_FLOATS | (format_is(serving, "awq") ? AS_FLOATS_IN_AWQ : 0);
    int stored[2];
    if (scheme)
        storage = storage_of_scheme(serving, scheme) |
                  (is_unlike_queries(serving, index) ? UNLIKE_QUERIES : 0);
    else if (table_as_released(qconfig->model, index, stored))
        storage = 0;
    if (!(storage & PACKED))
        return storage | (transformers_expects_packed(serving) ? BESIDE_PACKED : 0);
    return storage | (has_packed_experts(serving) ? PACKED_TOO : PACKED_ALONE);
}

static void check_limit(struct serving *serving, const struct limit *limit)
{
    const struct quench_model *model = serving->qconfig->model;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *module = served_module(serving, i);
        if (module->expert > 0 || (module->extra && module->layer >= 0) ||
            !name_matches(module->name, limit->modules) ||
            !(storage_of(serving, i) & limit->storages))
            continue;
        uint64_t key = (uint64_t)(limit - LIMITS);
        if (limit->cause)
            serving_object(serving, limit->outcome, key, "%s %s: %s", serving->server, limit->cause,
                           limit->way_out);
        else
            serving_object(serving, limit->outcome, key, "%s is %s, which %s %s in %s: %s",
                           module->name, storage_name(serving, i), serving->server,
                           limit->outcome == LOAD_WRONG ? "misreads" : "cannot load",
                           model->info.architecture, limit->way_out);
        return;
    }
}

void check_family_limits(struct serving *serving, enum loader loader)
{
    const struct quench_model *model = serving->qconfig->model;
    const char *decoder = json_string_value(json_object_get(model->text_config, "model_type"));
    for (const struct limit *limit = LIMITS; limit < LIMITS + COUNT_OF(LIMITS); limit++)
        if ((limit->loaders & loader) && (name_matches(model->info.architecture, limit->families) ||
                                          (decoder && name_matches(decoder, limit->families))))
            check_limit(serving, limit);
}
