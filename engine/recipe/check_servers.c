/* What vLLM 0.36 and SGLang 1.0 load on NVIDIA cards. ktransformers serves through SGLang. */
#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/compressed_tensors/schemes.h"
#include "engine/recipe/checks.h"

#define UNFUSING_FLAG "--disable-shared-experts-fusion"

enum { VOCABULARY_UNIT = 64 };

/* ---- Both ---- */

/* Whether the tensors of one scheme may fit the parameters of the other, so that nothing stops. */
static bool shapes_may_agree(const struct scheme *a, const struct scheme *b, int64_t columns)
{
    bool bytes = compressed_form(a) == CODES_I8 || compressed_form(a) == CODES_E4M3;
    bool codes = bytes ? compressed_form(b) == CODES_I8 || compressed_form(b) == CODES_E4M3
                       : compressed_form(a) == compressed_form(b) && a->grid.bits == b->grid.bits;
    return codes && grid_group_count(&a->grid, columns) == grid_group_count(&b->grid, columns);
}

/* AWQ stores zero points whether or not they vary. */
static bool served_alike(const struct serving *serving, int a, int b)
{
    const struct qconfig *qconfig = serving->qconfig;
    return stored_alike(qconfig, a, b) ||
           (format_is(serving, "awq") && qconfig_scheme(qconfig, a) && qconfig_scheme(qconfig, b));
}

/* A fused module is built for the scheme of its first part. */
static bool is_built(const struct serving *serving, int index)
{
    return served_alike(serving, index, served_module(serving, index)->fused);
}

/* The loaders of experts compare no shapes, and some skip a tensor that has no parameter. */
static void check_fused(struct serving *serving, int leader, int index)
{
    const struct quench_module *module = served_module(serving, index);
    const struct scheme *odd = qconfig_scheme(serving->qconfig, index);
    const struct scheme *first = qconfig_scheme(serving->qconfig, leader);
    bool silent =
        module->expert >= 0 || (odd && first && shapes_may_agree(odd, first, module->columns));
    if (!served_alike(serving, index, leader))
        serving_object(serving, silent ? LOAD_WRONG : LOAD_STOPS, module->block,
                       "%s is %s but %s is %s, and %s loads them as one fused module: give %s one "
                       "scheme, or ignore them all",
                       served_module(serving, leader)->name, storage_name(serving, leader),
                       module->name, storage_name(serving, index), serving->server,
                       module->expert >= 0 ? "all the experts of a layer" : "these modules");
}

void fused_check_odd(struct serving *serving, int index)
{
    check_fused(serving, served_module(serving, index)->fused, index);
}

/* A tower's modules have no roles and are in the order of their names, so q and v follow k. */
static void check_tower(struct serving *serving, int index)
{
    const struct quench_module *key = served_module(serving, index);
    if (!key->extra || !string_ends_with(key->name, ".k_proj"))
        return;
    size_t stem = strlen(key->name) - strlen("k_proj");
    int end = (int)min64(index + FUSED_REACH, serving->qconfig->model->info.module_count);
    for (int i = index + 1; i < end; i++) {
        const char *name = served_module(serving, i)->name;
        if (strncmp(name, key->name, stem) == 0 &&
            (strcmp(name + stem, "q_proj") == 0 || strcmp(name + stem, "v_proj") == 0))
            check_fused(serving, i, index);
    }
}

/* NULL if Marlin has a kernel for a weight-only integer grid; else the way out. */
static const char *marlin_objection(const struct serving *serving, const struct grid *grid)
{
    if (format_is_gptq(serving) && !grid->symmetric)
        return "the gptq format must be symmetric, so remove asym or use --format awq";
    if (grid->bits != 4 && grid->bits != 8)
        return "use 4 or 8 bits";
    if (grid->bits == 8 && !grid->symmetric)
        return "8 bits must be symmetric, so remove asym";
    if (grid->group != 0 && grid->group != 32 && grid->group != 64 && grid->group != 128)
        return "use a group size of 32, 64 or 128, or -1 for one scale a row";
    return NULL;
}

static void object_to_scheme(struct serving *serving, enum load_outcome outcome, int index,
                             const char *way_out)
{
    const char *name = storage_name(serving, index);
    bool expert = served_module(serving, index)->expert >= 0;
    if (way_out)
        serving_object(serving, outcome, hash_string(expert, name),
                       "%s has no kernel for %s in %s: %s", serving->server, name,
                       expert ? "routed experts" : "linear layers", way_out);
}

static void object_to_end(struct serving *serving, enum load_outcome outcome, int index)
{
    const struct quench_module *module = served_module(serving, index);
    serving_object(serving, outcome, module->role, "%s %s the quantized %s of %s: ignore %s",
                   serving->server, outcome == LOAD_WRONG ? "skips" : "cannot load",
                   quench_role_name(module->role), serving->qconfig->model->info.architecture,
                   module->name);
}

static void check_names(struct serving *serving, int index)
{
    const struct quench_module *module = served_module(serving, index);
    check_tower(serving, index);
    if (module->role == QUENCH_ROLE_ROUTER && (serving->quirks & SERVERS_NEED_OLD_NAMES) &&
        !string_ends_with(module->name, "block_sparse_moe.gate"))
        serving_object(serving, LOAD_AS_SOURCE, 0,
                       "%s knows no module %s: save the source again with save_pretrained's "
                       "defaults, which give the published names",
                       serving->server, module->name);
}

static void check_in_both(struct serving *serving, int index, const struct scheme *scheme)
{
    const struct quench_module *module = served_module(serving, index);
    if (module->expert >= 0 && (serving->quirks & SERVERS_NEED_STACKED))
        serving_object(serving, LOAD_WRONG, 0,
                       "%s leaves the quantized experts of %s unloaded: ignore '*.experts.*'",
                       serving->server, serving->qconfig->model->info.architecture);
    if (module->expert >= 0 && format_is(serving, "awq") && !scheme->grid.group)
        object_to_scheme(serving, LOAD_STOPS, index, "use a group size of 32, 64 or 128");
    if (module->role == QUENCH_ROLE_HEAD && format_is_gptq(serving) &&
        module->rows % VOCABULARY_UNIT)
        serving_object(
            serving, LOAD_STOPS, 0,
            "%s pads a head to a multiple of %d rows, which it cannot in the gptq format: "
            "ignore %s",
            serving->server, VOCABULARY_UNIT, module->name);
    if (scheme->grid.scaling == SCALING_BLOCK && module->role == QUENCH_ROLE_HEAD)
        serving_object(serving, LOAD_STOPS, 0, "%s cannot load a head in %s: give %s FP8_DYNAMIC",
                       serving->server, scheme->name, module->name);
    else if (scheme->grid.scaling == SCALING_BLOCK)
        check_blocks(serving, index);
}

static bool is_w8a8(const struct scheme *scheme)
{
    return compressed_form(scheme) == CODES_I8 && scheme->grid.bits == 8 && !scheme->grid.group;
}

/* Adds a remark once, however many modules give rise to it. */
static void remark(struct serving *serving, const char *text)
{
    for (int64_t i = 0; i < serving->remarks.count; i++)
        if (strcmp(serving->remarks.items[i].text, text) == 0)
            return;
    notes_add(&serving->remarks, QUENCH_NOTE, "%s", text);
}

void check_class(struct serving *serving, enum quirk lacks_class)
{
    if (serving->quirks & lacks_class)
        serving_object(serving, LOAD_STOPS, 0,
                       "%s has no class for the decoder of this %s: use another server",
                       serving->server, serving->qconfig->model->info.architecture);
}

/* ---- vLLM ---- */

void vllm_check_model(struct serving *serving)
{
    check_class(serving, VLLM_NO_CLASS);
    check_family_limits(serving, LOADER_VLLM);
    if (serving->qconfig->fp8_cache && (serving->quirks & VLLM_NO_KV_SCALES))
        serving_object(serving, LOAD_STOPS, 0,
                       "vLLM cannot load the KV cache's scales of %s: leave out --kv-cache",
                       serving->qconfig->model->info.architecture);
}

/* Outside the gptq format Humming takes what Marlin does not. Both pad any shape. */
static const char *vllm_objection(const struct serving *serving, const struct scheme *scheme,
                                  bool expert)
{
    const struct grid *grid = &scheme->grid;
    bool rounds_inputs = scheme->inputs.kind != INPUTS_KEPT;
    if (grid->kind != GRID_INTEGER)
        return NULL;
    bool marlin = grid->bits >= 4 && serving->qconfig->model->info.hidden_size % 128 == 0;
    if (expert && !rounds_inputs && !grid->group && !marlin)
        return "use a group size of 32, 64 or 128";
    if (format_is_gptq(serving))
        return marlin_objection(serving, grid);
    if (rounds_inputs && !is_w8a8(scheme) && (expert || (grid->bits == 8 && !scheme->packed)))
        return "use W8A8, with one scale a row, or a weight-only scheme";
    if (expert && grid->bits == 8 && !grid->symmetric)
        return "8 bits must be symmetric, so remove asym";
    if (grid->group &&
        (grid->group < (rounds_inputs ? 32 : 16) || (grid->group & (grid->group - 1))))
        return "use a group size of 32, 64 or 128, or -1 for one scale a row";
    return NULL;
}

void vllm_check_module(struct serving *serving, int index)
{
    const struct quench_module *module = served_module(serving, index);
    const struct scheme *scheme = qconfig_scheme(serving->qconfig, index);
    check_names(serving, index);
    if (index == 0 && serving->qconfig->fp8_cache)
        remark(serving,
               "vLLM's Triton attention needs compute capability 8.9 or more for an FP8 cache");
    if (!scheme || !is_built(serving, index))
        return;
    if ((quench_role_is_table(module->role) && (serving->quirks & VLLM_NO_EMBEDDING)) ||
        (module->role == QUENCH_ROLE_HEAD && (serving->quirks & VLLM_NO_HEAD)))
        object_to_end(serving, LOAD_STOPS, index);
    if (quench_role_is_table(module->role))
        return;
    check_in_both(serving, index, scheme);
    object_to_scheme(serving, LOAD_STOPS, index,
                     vllm_objection(serving, scheme, module->expert >= 0));
    if ((serving->quirks & VLLM_NO_GPTQ) && format_is_gptq(serving))
        serving_object(
            serving, LOAD_STOPS, 0,
            "vLLM cannot load this %s in the gptq format: use --format compressed-tensors or awq",
            serving->qconfig->model->info.architecture);
    if (scheme->packed)
        remark(serving, "vLLM may run -packed schemes with 16-bit inputs");
    if (scheme->grid.scaling == SCALING_POWER && scheme->inputs.kind == INPUTS_KEPT)
        remark(serving, "vLLM may round the inputs of MXFP4A16 too, on cards with FP4 kernels");
}

/* ---- SGLang ---- */

/* An untried family is taken to do so wherever it could. */
static bool sglang_fuses_shared(const struct serving *serving, int expert, int shared)
{
    const struct qconfig *qconfig = serving->qconfig;
    if (serving->quirks & SGLANG_FUSES_SHARED)
        return true;
    const struct quench_module *a = served_module(serving, expert),
                               *b = served_module(serving, shared);
    if (a->rows * a->columns != b->rows * b->columns)
        return false;
    return (serving->quirks & (SGLANG_FUSES_SHARED_OF_ONE_WIDTH | FAMILY_UNTRIED)) ||
           ((serving->quirks & SGLANG_FUSES_SHARED_WITH_256) &&
            qconfig->model->info.expert_count == 256);
}

/* Modules of shared experts, or NONE. */
struct shared_experts {
    int unlike, routed; /* one that is fused with routed experts of another scheme, and those */
    int packed;         /* one that has no ".weight" */
    bool half_ignored; /* in some layer, an MTP layer too, only one of the two kinds is quantized */
};

static struct shared_experts survey_shared_experts(const struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    struct shared_experts found = {NONE, NONE, NONE, false};
    for (int i = 0, routed = NONE; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = served_module(serving, i);
        routed = module->expert >= 0 ? module->fused : routed;
        if (module->block != QUENCH_BLOCK_SHARED_EXPERT || module_is_router(module) ||
            routed == NONE)
            continue;
        const struct scheme *scheme = qconfig_scheme(qconfig, i);
        enum code_form form = scheme ? compressed_form(scheme) : CODES_I8;
        if (!module->extra && module->role == QUENCH_ROLE_GATE && form != CODES_I8 &&
            form != CODES_E4M3)
            found.packed = i;
        if (served_alike(serving, i, routed) || !sglang_fuses_shared(serving, routed, i))
            continue;
        found.half_ignored |= !scheme != !qconfig_scheme(qconfig, routed);
        if (module->extra)
            continue;
        if (found.unlike == NONE || (!scheme && qconfig_scheme(qconfig, found.unlike))) {
            found.unlike = i;
            found.routed = routed;
        }
    }
    return found;
}

static void check_shared_experts(struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    struct shared_experts shared = survey_shared_experts(serving);
    bool must_fuse = (serving->quirks & SGLANG_UNFUSED_NEEDS_WEIGHT) && shared.packed != NONE &&
                     !format_is(serving, "awq");
    if (serving->ktransformers) {
        remark(serving, must_fuse ? "start ktransformers' own SGLang with " UNFUSING_FLAG
                                    ", with which SGLang 1.0 fails on these shared experts"
                                  : "start SGLang with " UNFUSING_FLAG);
        return;
    }
    if (shared.unlike == NONE || (shared.half_ignored && format_is(serving, "compressed-tensors") &&
                                  !(serving->quirks & (SGLANG_FUSES_SHARED | FAMILY_UNTRIED))))
        return;
    const struct scheme *own = qconfig_scheme(qconfig, shared.unlike);
    const struct scheme *routed = qconfig_scheme(qconfig, shared.routed);
    bool stops = own && routed && compressed_form(own) == compressed_form(routed) &&
                 compressed_form(own) == CODES_PACKED && own->grid.bits != routed->grid.bits;
    serving_object(serving, stops ? LOAD_STOPS : LOAD_WRONG, 0,
                   "%s is %s but the routed experts are %s, and SGLang %s: give them one scheme",
                   served_module(serving, shared.unlike)->name,
                   storage_name(serving, shared.unlike), storage_name(serving, shared.routed),
                   must_fuse ? "loads it only as one of them"
                             : "loads it as one of them unless started with " UNFUSING_FLAG);
}

void sglang_check_model(struct serving *serving)
{
    const char *type = serving->qconfig->model->info.architecture;
    check_class(serving, SGLANG_NO_CLASS);
    check_family_limits(serving, LOADER_SGLANG);
    if ((serving->quirks & SGLANG_BY_TRANSFORMERS) && format_is(serving, "compressed-tensors"))
        serving_object(
            serving, LOAD_STOPS, 0,
            "SGLang cannot load %s in the compressed-tensors format: use --format gptq or awq",
            type);
    if (serving->qconfig->fp8_cache &&
        (!(serving->quirks & SGLANG_READS_KV_SCALES) || (serving->quirks & FAMILY_UNTRIED)))
        serving_object(serving, serving->quirks & SGLANG_STRICT ? LOAD_STOPS : LOAD_WRONG, 0,
                       "SGLang %s load the KV cache's scales of %s: leave out --kv-cache",
                       serving->quirks & FAMILY_UNTRIED ? "is not known to" : "does not", type);
    if (serving->qconfig->model->info.expert_count)
        check_shared_experts(serving);
}

static const char *sglang_objection(const struct serving *serving, const struct scheme *scheme,
                                    bool expert)
{
    if (scheme->grid.kind != GRID_INTEGER)
        return expert && scheme->inputs.kind == INPUTS_MXFP8 ? "use FP8_DYNAMIC" : NULL;
    if (scheme->inputs.kind != INPUTS_KEPT)
        return expert            ? "use a weight-only scheme, or FP8_DYNAMIC"
               : is_w8a8(scheme) ? NULL
                                 : "use W8A8, with one scale a row, or a weight-only scheme";
    if (expert && !scheme->grid.symmetric && format_is(serving, "compressed-tensors"))
        return "remove asym, or use --format awq";
    return marlin_objection(serving, &scheme->grid);
}

static void check_sglang_experts(struct serving *serving, int index, const struct scheme *scheme)
{
    const struct qconfig *qconfig = serving->qconfig;
    const char *name = served_module(serving, index)->name;
    if (serving->ktransformers && scheme && scheme->grid.bits == 4 &&
        format_is(serving, "compressed-tensors") &&
        (scheme->grid.scale_type != ELEMENT_BF16 || !strstr(name, ".mlp.experts.")))
        remark(serving, "the CPU method RAWINT4 reads only bf16 scales under mlp.experts, so it "
                        "cannot use these experts");
    if (!scheme && stays_stacked(serving, index) &&
        !(serving->quirks & (PUBLISHED_STACKED | SERVERS_READ_STACKED | FAMILY_UNTRIED)))
        serving_object(serving, LOAD_AS_SOURCE, 0,
                       "%s stays in a 3-D tensor, which SGLang leaves unloaded: quantize every "
                       "routed expert",
                       name);
    else if (format_is_gptq(serving) && qconfig->scheme_count &&
             scheme != &qconfig->schemes[leading_scheme(qconfig)])
        serving_object(serving, LOAD_WRONG, 0,
                       "%s is %s, and in the gptq format SGLang takes every routed expert to have "
                       "the base scheme: give them all one scheme, or use --format "
                       "compressed-tensors",
                       name, storage_name(serving, index));
}

/* SGLang decodes latent attention's kv_b_proj itself, and knows few layouts. */
static bool decodes_kv_b(const struct serving *serving, const struct scheme *scheme)
{
    return format_is(serving, "awq") ||
           (!format_is_gptq(serving) && scheme->grid.symmetric && scheme->grid.kind != GRID_E2M1);
}

void sglang_check_module(struct serving *serving, int index)
{
    const struct quench_module *module = served_module(serving, index);
    const struct scheme *scheme = qconfig_scheme(serving->qconfig, index);
    check_names(serving, index);
    if (module->expert >= 0 && module->fused == index)
        check_sglang_experts(serving, index, scheme);
    bool skips = module->role == QUENCH_ROLE_HEAD && (serving->quirks & SGLANG_SKIPS_HEAD);
    if (skips && !scheme && !module->tied)
        serving_object(serving, LOAD_AS_SOURCE, 0,
                       "SGLang leaves an untied head of this family unloaded: quantize lm_head in "
                       "the gptq format");
    if (!scheme || !is_built(serving, index))
        return;
    enum load_outcome misplaced = serving->quirks & SGLANG_STRICT ? LOAD_STOPS : LOAD_WRONG;
    if (quench_role_is_table(module->role)) {
        object_to_end(serving, misplaced, index);
        return;
    }
    if (module->role == QUENCH_ROLE_HEAD && (serving->quirks & SGLANG_NO_HEAD))
        object_to_end(serving, misplaced, index);
    if (module->layer >= 0 && module->expert < 0 && (serving->quirks & SGLANG_NO_LINEARS))
        serving_object(serving, LOAD_WRONG, 0,
                       "SGLang leaves the quantized linears of %s unloaded: use --format dense",
                       serving->qconfig->model->info.architecture);
    if (module->expert >= 0 && scheme->grid.scaling == SCALING_POWER && scheme->grid.bits == 4 &&
        !(serving->quirks & SGLANG_READS_MXFP4_EXPERTS))
        serving_object(serving, misplaced, 0,
                       "SGLang leaves routed experts in %s unloaded: use NVFP4A16 or NVFP4",
                       scheme->name);
    if (skips && !format_is_gptq(serving))
        object_to_end(serving, LOAD_WRONG, index);
    if (module->role == QUENCH_ROLE_KV_B && !decodes_kv_b(serving, scheme))
        serving_object(serving, LOAD_STOPS, 0,
                       "SGLang cannot decode %s from %s in the %s format: ignore '*.kv_b_proj'",
                       module->name, scheme->name, serving->format);
    check_in_both(serving, index, scheme);
    /* It takes packed codes for 8-bit inputs to be a byte each. */
    bool unpacks = scheme->packed && scheme->grid.bits == 8 && !scheme->grid.group;
    object_to_scheme(serving, unpacks && module->expert < 0 ? misplaced : LOAD_STOPS, index,
                     sglang_objection(serving, scheme, module->expert >= 0));
    if (scheme->grid.scaling == SCALING_BLOCK && module->expert < 0 &&
        (module->role == QUENCH_ROLE_Q || module->role == QUENCH_ROLE_QKV ||
         module->role == QUENCH_ROLE_GATE || module->role == QUENCH_ROLE_GATE_UP) &&
        !serving->targets_class)
        serving_object(
            serving, LOAD_STOPS, 0,
            "SGLang loads fused modules in FP8_BLOCK, such as %s, only where that is the "
            "one scheme and the head is kept: use FP8_DYNAMIC",
            module->name);
    if (scheme->grid.scaling == SCALING_BLOCK)
        remark(serving, "SGLang needs compute capability 8.9 or more for FP8_BLOCK");
    if (scheme->inputs.kind == INPUTS_MXFP8)
        remark(serving, "SGLang needs compute capability 10.0 or more for MXFP8");
    if (scheme->inputs.kind == INPUTS_MXFP4)
        remark(serving, "SGLang runs MXFP4 with 16-bit inputs");
    /* AWQ has slower kernels for the shapes that Marlin lacks. FP4 inputs fall back on it. */
    if (input_kind_bits(scheme->inputs.kind) != 8 && !format_is(serving, "awq"))
        check_tiles(serving, index, !format_is_gptq(serving));
}
