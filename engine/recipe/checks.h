/* The parts of the serving check. Each objection reads "the cause: the way out". */
#ifndef QUENCH_RECIPE_CHECKS_H
#define QUENCH_RECIPE_CHECKS_H

#include <string.h>

#include "engine/formats/hf/targets.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/serving.h"

/* What the loaders do with one family, where that is not what they do with most. */
enum quirk {
    FAMILY_UNTRIED = 1 << 0,    /* by vLLM and SGLang */
    VLLM_NO_EMBEDDING = 1 << 1, /* vLLM stops at a quantized one */
    VLLM_NO_HEAD = 1 << 2,
    SGLANG_STRICT =
        1 << 3, /* stops at a tensor that it has no parameter for; most classes skip it */
    SGLANG_NO_HEAD = 1 << 4,
    SGLANG_SKIPS_HEAD = 1 << 5, /* any tensor whose name holds "lm_head.weight" */
    /* SGLang makes the shared expert one more routed one: whatever the config says; if it is of
     * their width; if there are 256 of them. In the last two it heeds compressed-tensors' ignores.
     */
    SGLANG_FUSES_SHARED = 1 << 6,
    SGLANG_FUSES_SHARED_OF_ONE_WIDTH = 1 << 7,
    SGLANG_FUSES_SHARED_WITH_256 = 1 << 8,
    SGLANG_UNFUSED_NEEDS_WEIGHT = 1 << 9, /* it reads an unfused shared expert's ".weight" */
    PUBLISHED_STACKED = 1 << 10, /* experts in 3-D, and transformers reads them in no other form */
    SERVERS_NEED_STACKED = 1 << 11,   /* nor do vLLM and SGLang */
    SERVERS_NEED_OLD_NAMES = 1 << 12, /* not those under which transformers 5 holds its experts */
    SGLANG_NO_LINEARS = 1 << 13,
    TRANSFORMERS_NO_TOWER = 1 << 14, /* it sets up a vision tower through each ".weight" */
    GPTQMODEL_RENAMES = 1 << 15,
    GPTQMODEL_OLD_ROUTER = 1 << 16,
    SGLANG_NO_CLASS = 1 << 17,
    SGLANG_BY_TRANSFORMERS = 1 << 18, /* whose renaming spoils compressed-tensors' targets */
    VLLM_NO_GPTQ = 1 << 19,
    SERVERS_READ_STACKED = 1 << 20,   /* experts that are kept in 3-D, as with PUBLISHED_STACKED */
    TRANSFORMERS_NO_GPTQ = 1 << 21,   /* optimum does not know the prefix of its layers */
    TRANSFORMERS_AWQ_TOWER = 1 << 22, /* it does unpack this vision tower */
    SGLANG_READS_KV_SCALES = 1 << 23, /* its other classes pass over them, and take 1 */
    SGLANG_READS_MXFP4_EXPERTS = 1 << 24, /* the others expect gpt-oss's names for them */
    VLLM_NO_CLASS = 1 << 25,
    TRANSFORMERS_NO_CLASS = 1 << 26,
    TRANSFORMERS_NO_KV_SCALES = 1 << 27, /* its attention goes wrong under their hooks */
    VLLM_NO_KV_SCALES = 1 << 28,
};

/* Those of the model's type, and of its decoder's if it is multimodal. */
unsigned family_quirks(const struct quench_model *model);

/* One server's view of one qconfig. */
struct serving {
    const struct qconfig *qconfig;
    const char *format, *server; /* the latter as its makers spell it */
    unsigned quirks;
    int64_t cards;
    bool ktransformers; /* its fork of SGLang, told to keep shared experts apart */
    bool targets_class; /* as compressed_targets_class; known only if a scheme has blocks */
    struct faults faults;
    struct quench_error first[LOAD_STOPS + 1]; /* objection of each kind; empty if there is none */
    struct notes remarks;                      /* on an output that loads */
};

/* Objections that have one `format` and one `key` are counted as one. */
void serving_object(struct serving *serving, enum load_outcome outcome, uint64_t key,
                    const char *format, ...) PRINTF_LIKE(4, 5);

/*
 * A server's checks. Those of a module see the decoder's, with one expert standing for its layer's.
 * Those of an odd module see each that is not stored as the first of its fused group is.
 */
void vllm_check_model(struct serving *serving);
void vllm_check_module(struct serving *serving, int index);
void sglang_check_model(struct serving *serving);
void sglang_check_module(struct serving *serving, int index);
void fused_check_odd(struct serving *serving, int index);
void transformers_check_model(struct serving *serving);
void transformers_check_module(struct serving *serving, int index);
void transformers_check_odd(struct serving *serving, int index);
/* Whether it looks for packed codes in every tensor that it joins from several. */
bool transformers_expects_packed(const struct serving *serving);
void gptqmodel_check_model(struct serving *serving);
void llama_cpp_check_model(struct serving *serving);
void ik_check_model(struct serving *serving);
void hqq_check_module(struct serving *serving, int index);

enum loader { LOADER_VLLM = 1 << 0, LOADER_SGLANG = 1 << 1, LOADER_TRANSFORMERS = 1 << 2 };

/* Objects to the modules that the family's class in this loader cannot take as they are stored. */
void check_family_limits(struct serving *serving, enum loader loader);
/* If the family has that quirk. */
void check_class(struct serving *serving, enum quirk lacks_class);

/* Heads, widths and groups must divide among the cards. */
bool check_heads(struct serving *serving);
void check_split(struct serving *serving, int index);
/* FP8_BLOCK's blocks must not be cut by fusing or by the cards. */
void check_blocks(struct serving *serving, int index);
/* Marlin's tiles, in a server that pads no columns. With `any_tile` it pads rows to either tile. */
void check_tiles(struct serving *serving, int index, bool any_tile);

static inline bool format_is(const struct serving *serving, const char *format)
{
    return strcmp(serving->format, format) == 0;
}

static inline bool format_is_gptq(const struct serving *serving)
{
    return format_is(serving, "gptq") || format_is(serving, "gptq_v2");
}

static inline const struct quench_module *served_module(const struct serving *serving, int index)
{
    return &serving->qconfig->model->modules[index].about;
}

/* Whether a routed expert that is kept lies in a 3-D tensor of the output. */
static inline bool stays_stacked(const struct serving *serving, int expert)
{
    const struct quench_model *model = serving->qconfig->model;
    return model->checkpoint.tensors[model->modules[expert].tensor].rank > 2;
}

/* A scheme's name, or what becomes of a module that has none. */
static inline const char *storage_name(const struct serving *serving, int module)
{
    const struct scheme *scheme = qconfig_scheme(serving->qconfig, module);
    if (scheme)
        return scheme->name;
    return serving->qconfig->modules[module].action == QUENCH_DROP ? "dropped" : "not quantized";
}

#endif
