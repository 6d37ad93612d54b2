/*
 * A module goes by its exact name where every loader uses that name. The others become patterns,
 * merged over experts and then over layers: routed experts, which would make the list megabytes
 * long, modules that servers fuse, and models that a loader nests otherwise than their files do.
 */
#include "engine/formats/hf/targets.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"

/* In a pattern being built, these stand for its numbers. Names have them escaped. */
#define LAYER_MARK "\1"
#define EXPERT_MARK "\2"

#define NESTED_HEAD "(model\\.)?(language_model\\.)?lm_head$"

/* The last part of a name, and what vLLM and SGLang look up for the module that it leads. */
static const struct {
    const char *stored, *served;
} FUSED_NAMES[] = {
    {"q_proj", "qkv_proj"},
    {"q_a_proj", "fused_qkv_a_proj|fused_qkv_a_proj_with_mqa"},
    {"gate_proj", "gate_up_proj"},
    {"w1", "gate_up_proj|w13"},
    {"wq_a", "fused_wqa_wkv|wqkv_a"},
    {"in_proj_qkv", "in_proj_qkvz"},
    {"in_proj_b", "in_proj_ba"},
    {"key_proj", "kv_proj"},
    {"gate_up_proj", "gate_proj|up_proj"}, /* vLLM's GLM-4 asks for the halves */
    {"out_proj", "proj"},                  /* SGLang's vision towers */
};

/* Parts of names that a loader changes, in the families whose type starts so. */
static const struct {
    const char *family, *stored, *served;
} RENAMED_PARTS[] = {
    {"deepseek_v4", "attn", "self_attn"},
    {"deepseek_v4", "ffn", "mlp"},
    {"kimi_k3", "block_sparse_moe", "mlp"},
    {"lfm2", "conv", "short_conv"},
    {"minimax_m", "block_sparse_moe", "mlp"},
    {"minimax_m3", "index_q_proj", "indexer.q_proj|index_qkv_proj"},
    {"minimax_m3", "index_k_proj", "indexer.k_proj"},
    {"nemotron_h", "backbone", "model"},
    {"nemotron_h", "up_proj", "gate_proj"}, /* SGLang asks for a gate that the experts lack */
};

/* The families whose layers SGLang names without "model.". */
static const char *const ROOTLESS[] = {"mixtral"};

struct collector {
    const struct quench_model *model;
    json_t *list;
    bool bare;         /* as for targets_patterns */
    long layer;        /* the number behind LAYER_MARK in all of `by_expert` */
    json_t *by_expert; /* pattern with both marks -> its experts */
    json_t *by_layer;  /* pattern with LAYER_MARK -> its layers */
    bool failed;
};

const char *expert_part_alias(const char *part)
{
    static const char *const aliases[][2] = {
        {"w1", "gate_proj"}, {"w3", "up_proj"}, {"w2", "down_proj"}};
    for (int i = 0; i < COUNT_OF(aliases); i++)
        if (strcmp(part, aliases[i][0]) == 0)
            return aliases[i][1];
    return NULL;
}

static bool is_multimodal(const struct quench_model *model)
{
    return model->config != model->text_config;
}

static bool is_rootless(const struct quench_model *model)
{
    for (int i = 0; i < COUNT_OF(ROOTLESS); i++)
        if (strcmp(model->info.architecture, ROOTLESS[i]) == 0)
            return true;
    return is_multimodal(model);
}

/* Servers look these up beside the module, whether or not the checkpoint has them. */
static const char *other_names(const struct quench_model *model, const struct quench_module *module)
{
    if (module->role == QUENCH_ROLE_Q && !module->extra &&
        string_starts_with(model->info.architecture, "gemma4"))
        return "k_proj|v_proj|qkv_proj";
    bool gate =
        module->role == QUENCH_ROLE_ATTENTION_GATE && string_ends_with(module->name, ".gate_proj");
    return gate ? "output_gate_proj" : NULL;
}

bool targets_is_unused(const struct quench_model *model, const struct quench_module *module)
{
    return module->extra && module->layer >= 0 && module->layer < model->info.layer_count &&
           (module->role == QUENCH_ROLE_K || module->role == QUENCH_ROLE_V);
}

/* NULL if the modules are not stored alike: a server that finds no scheme for them stops. */
static const char *fused_names(const struct qconfig *qconfig, int index)
{
    const struct quench_model *model = qconfig->model;
    const struct quench_module *module = &model->modules[index].about;
    const char *dot = strrchr(module->name, '.');
    if (!dot || module->fused != index || module->expert >= 0)
        return NULL;
    for (int i = index; i < min64(index + FUSED_REACH, model->info.module_count); i++)
        if (model->modules[i].about.fused == index && !stored_alike(qconfig, i, index))
            return NULL;
    if (other_names(model, module))
        return other_names(model, module);
    for (int i = 0; i < COUNT_OF(FUSED_NAMES); i++)
        if (strcmp(dot + 1, FUSED_NAMES[i].stored) == 0)
            return FUSED_NAMES[i].served;
    return NULL;
}

/* The number that a part of a name spells, or NONE. */
static long part_number(const char *part, size_t length)
{
    bool plain = length > 0 && length < 9 && (part[0] != '0' || length == 1);
    return plain && strspn(part, "0123456789") == length ? strtol(part, NULL, 10) : NONE;
}

static void append_escaped(struct builder *pattern, const char *part, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if ((unsigned char)part[i] < ' ')
            builder_format(pattern, "\\x%02x", (unsigned)part[i]);
        else if (strchr("\\^$*+?()[]{}|", part[i]))
            builder_format(pattern, "\\%c", part[i]);
        else
            builder_append(pattern, &part[i], 1);
    }
}

static bool part_is(const char *part, size_t length, const char *word)
{
    return strlen(word) == length && strncmp(part, word, length) == 0;
}

/* The loaders' name for a part, or NULL. With no `part`, for any that they rename in the family. */
static const char *renamed_part(const struct quench_model *model, const char *part, size_t length)
{
    for (int i = 0; i < COUNT_OF(RENAMED_PARTS); i++)
        if (string_starts_with(model->info.architecture, RENAMED_PARTS[i].family) &&
            (!part || part_is(part, length, RENAMED_PARTS[i].stored)))
            return RENAMED_PARTS[i].served;
    return NULL;
}

/* Another name for the last part of a module's in a layer, or NULL. */
static const char *usual_leaf(const struct quench_model *model, const char *leaf)
{
    const char *renamed = renamed_part(model, leaf, strlen(leaf));
    return renamed ? renamed : expert_part_alias(leaf);
}

/* Gemma 4's experts lie directly in a layer, where SGLang has "moe.experts". */
static bool follows_number(const char *name, const char *part)
{
    return part - name > 1 && isdigit((unsigned char)part[-2]);
}

/* The last part before the final one that spells the expert's number, or NULL. */
static const char *expert_part(const struct quench_module *module)
{
    const char *found = NULL;
    for (const char *part = module->name, *dot; (dot = strchr(part, '.')); part = dot + 1)
        if (module->expert >= 0 && part_number(part, (size_t)(dot - part)) == module->expert)
            found = part;
    return found;
}

/* The module's pattern with marks, and in *layer the number behind LAYER_MARK. */
static char *marked_pattern(const struct collector *collector, const struct quench_module *module,
                            const char *alias, long *layer)
{
    const char *expert = expert_part(module), *part = module->name;
    bool nested = is_rootless(collector->model);
    struct builder pattern = {0};
    builder_format(&pattern, "%s%s", collector->bare ? "" : "re:", nested ? "(model\\.)?" : "");
    if (string_starts_with(part, "layers.") && renamed_part(collector->model, NULL, 0))
        builder_format(&pattern, "(language_model\\.)?(model\\.)?"); /* DeepSeek V4 has no root */
    *layer = NONE;
    for (const char *dot; (dot = strchr(part, '.')); part = dot + 1) {
        size_t length = (size_t)(dot - part);
        if (nested && part_is(part, length, "model"))
            continue;
        if (part == expert) {
            builder_format(&pattern, EXPERT_MARK "\\.");
        } else if (*layer == NONE && (*layer = part_number(part, length)) != NONE) {
            builder_format(&pattern, LAYER_MARK "\\.");
        } else if (module->layer >= 0 && renamed_part(collector->model, part, length)) {
            builder_format(&pattern, "(%.*s|%s)\\.", (int)length, part,
                           renamed_part(collector->model, part, length));
        } else if (part_is(part, length, "experts") && follows_number(module->name, part)) {
            builder_format(&pattern, "(moe\\.)?experts\\.");
        } else if (nested && part_is(part, length, "language_model")) {
            builder_format(&pattern, "(language_model\\.(model\\.)?)?");
        } else if (nested && part != module->name && part_is(part, length, "vision_model")) {
            builder_format(&pattern, "(vision_model\\.)?");
        } else {
            append_escaped(&pattern, part, length);
            builder_format(&pattern, "\\.");
        }
    }
    const char *usual = module->layer >= 0 ? usual_leaf(collector->model, part) : NULL;
    if (usual && alias)
        builder_format(&pattern, "(%s|%s|%s)", part, usual, alias);
    else if (usual || alias)
        builder_format(&pattern, "(%s|%s)", part, usual ? usual : alias);
    else
        append_escaped(&pattern, part, strlen(part));
    builder_format(&pattern, "$");
    return builder_finish(&pattern);
}

/* The pattern with `mark`, if it has it, replaced by a choice of `numbers`, or of any if NULL. */
static char *fill_mark(const char *marked, const char *mark, const json_t *numbers)
{
    const char *at = strstr(marked, mark);
    if (!at)
        return string_copy(marked);
    struct builder pattern = {0};
    builder_append(&pattern, marked, at - marked);
    for (size_t i = 0; i < json_array_size(numbers); i++)
        builder_format(&pattern, "%c%ld", i ? '|' : '(',
                       (long)json_integer_value(json_array_get(numbers, i)));
    builder_format(&pattern, "%s%s", numbers ? ")" : "\\d+", at + 1);
    return builder_finish(&pattern);
}

/* Files `number` under `pattern`, which is freed. */
static void note(struct collector *collector, json_t *table, char *pattern, long number)
{
    if (pattern && !json_object_get(table, pattern))
        json_object_set_new(table, pattern, json_array());
    json_t *numbers = pattern ? json_object_get(table, pattern) : NULL;
    collector->failed |= !numbers || json_array_append_new(numbers, json_integer(number));
    free(pattern);
}

static void merge_experts(struct collector *collector)
{
    const char *marked;
    json_t *experts;
    json_object_foreach(collector->by_expert, marked, experts)
    {
        bool all = (int)json_array_size(experts) == collector->model->info.expert_count;
        note(collector, collector->by_layer, fill_mark(marked, EXPERT_MARK, all ? NULL : experts),
             collector->layer);
    }
    json_object_clear(collector->by_expert);
}

static void add_target(struct collector *collector, const char *target)
{
    collector->failed |= !target || json_array_append_new(collector->list, json_string(target));
}

static void merge_layers(struct collector *collector)
{
    const char *marked;
    json_t *layers;
    json_object_foreach(collector->by_layer, marked, layers)
    {
        char *pattern = fill_mark(marked, LAYER_MARK, layers);
        add_target(collector, pattern);
        free(pattern);
    }
}

/* `alias` is as from fused_names. */
static void collect(struct collector *collector, const struct quench_module *module,
                    const char *alias)
{
    if (is_multimodal(collector->model) && module->role == QUENCH_ROLE_HEAD && !module->extra) {
        add_target(collector, collector->bare ? NESTED_HEAD : "re:" NESTED_HEAD);
        if (string_ends_with(module->name, "lm_head"))
            return;
    }
    const struct quench_model *model = collector->model;
    bool renamed = module->layer < 0 ? is_multimodal(model)
                                     : is_rootless(model) || renamed_part(model, NULL, 0);
    if (module->expert < 0 && !alias && !renamed && !collector->bare) {
        add_target(collector, module->name);
        return;
    }
    long layer;
    char *pattern = marked_pattern(collector, module, alias, &layer);
    if (layer != collector->layer)
        merge_experts(collector);
    collector->layer = layer;
    note(collector, collector->by_expert, pattern, module->expert);
}

/* How much of a routed expert's name is that of its layer's experts together, or 0. */
static int block_name_length(const struct quench_module *module)
{
    const char *expert = expert_part(module);
    return expert && expert > module->name ? (int)(expert - module->name) - 1 : 0;
}

/* GPTQ's rules are matched against the name of a layer's experts together. */
static void collect_block(struct collector *collector, const struct quench_module *first)
{
    char name[2 * LONGEST_TENSOR_NAME];
    snprintf(name, sizeof name, "%.*s", block_name_length(first), first->name);
    collect(collector, &(struct quench_module){.name = name, .layer = first->layer, .expert = NONE},
            NULL);
}

/* A part of a multimodal model outside its decoder: "vision_tower", and modules up to `end`. */
struct tower {
    const char *name;
    int length, end;
};

/* The tower that starts at `first`, if nothing in it is quantized. Else `end` is `first`. */
static struct tower kept_tower(const struct qconfig *qconfig, int first)
{
    const struct quench_model *model = qconfig->model;
    const struct quench_module *module = &model->modules[first].about;
    const char *name = module->name + (string_starts_with(module->name, "model.") ? 6 : 0);
    struct tower tower = {name, (int)strcspn(name, "."), first}, none = tower;
    size_t prefix = (size_t)(name - module->name + tower.length + 1);
    if (!is_multimodal(model) || !module->extra || module->layer >= 0 || !name[tower.length] ||
        (first && strncmp(model->modules[first - 1].about.name, module->name, prefix) == 0))
        return none;
    for (int i = 0; i < model->info.module_count; i++) {
        if (strncmp(model->modules[i].about.name, module->name, prefix) != 0)
            continue;
        if (qconfig_scheme(qconfig, i))
            return none;
        tower.end += i == tower.end;
    }
    return tower;
}

/* Servers rename the modules inside a tower, so it goes by its prefix. */
static void collect_tower(struct collector *collector, struct tower tower)
{
    struct builder pattern = {0};
    builder_format(&pattern, "%s(model\\.)?", collector->bare ? "" : "re:");
    append_escaped(&pattern, tower.name, (size_t)tower.length);
    builder_format(&pattern, "\\.");
    char *text = builder_finish(&pattern);
    add_target(collector, text);
    free(text);
}

static bool is_listed(const struct qconfig *qconfig, int module, int scheme)
{
    const struct quench_module *about = &qconfig->model->modules[module].about;
    if (qconfig->modules[module].action == QUENCH_QUANTIZE)
        return qconfig->modules[module].scheme == scheme;
    return scheme == NONE && !quench_role_is_table(about->role) &&
           !targets_is_unused(qconfig->model, about);
}

static json_t *make_list(const struct qconfig *qconfig, int scheme, bool bare)
{
    const struct quench_model *model = qconfig->model;
    struct collector collector = {.model = model,
                                  .list = json_array(),
                                  .bare = bare,
                                  .by_expert = json_object(),
                                  .by_layer = json_object()};
    collector.failed = !collector.list || !collector.by_expert || !collector.by_layer;
    for (int i = 0; i < model->info.module_count && !collector.failed; i++) {
        const struct quench_module *module = &model->modules[i].about;
        if (!is_listed(qconfig, i, scheme))
            continue;
        struct tower tower = kept_tower(qconfig, i);
        if (tower.end > i) {
            collect_tower(&collector, tower);
            i = tower.end - 1;
            continue;
        }
        if (bare && module->fused == i && block_name_length(module))
            collect_block(&collector, module);
        /* In an ignore list, the servers find the parts of a fused module by themselves. */
        bool found = !bare && scheme == NONE && !is_multimodal(model) &&
                     !other_names(model, module) && !renamed_part(model, NULL, 0);
        collect(&collector, module, found ? NULL : fused_names(qconfig, i));
    }
    merge_experts(&collector);
    merge_layers(&collector);
    json_decref(collector.by_expert);
    json_decref(collector.by_layer);
    if (!collector.failed)
        return collector.list;
    json_decref(collector.list);
    return NULL;
}

json_t *targets_list(const struct qconfig *qconfig, int scheme)
{
    return make_list(qconfig, scheme, false);
}

json_t *targets_patterns(const struct qconfig *qconfig, int scheme)
{
    return make_list(qconfig, scheme, true);
}

/* The module after a layer's experts if `first` leads them and all are unquantized, else `first`.
 */
static int skip_kept_experts(const struct qconfig *qconfig, int first)
{
    const struct quench_model *model = qconfig->model;
    int end = first;
    for (; end < model->info.module_count && model->modules[end].about.fused == first; end++)
        if (qconfig_scheme(qconfig, end))
            return first;
    return end;
}

const char *targets_name_ending(const struct quench_model *model, const char *name)
{
    static const char *const roots[] = {"model.", "language_model.", "text_model.", "model."};
    for (int i = 0; i < COUNT_OF(roots) && is_rootless(model); i++)
        name += string_starts_with(name, roots[i]) ? strlen(roots[i]) : 0;
    return name;
}

/* Takes `name`, and adds it unless the list ends with it. */
static bool add_once(json_t *list, json_t *name)
{
    if (!json_equal(name, json_array_get(list, json_array_size(list) - 1)))
        return json_array_append_new(list, name) == 0;
    json_decref(name);
    return true;
}

/* Adds `stem` before each of `leaves`, which '|' separates and which may be NULL. */
static bool add_leaves(json_t *list, const char *stem, int stem_length, const char *leaves)
{
    for (int length; leaves && *leaves; leaves += length + (leaves[length] == '|')) {
        length = (int)strcspn(leaves, "|");
        if (!add_once(list, json_sprintf("%.*s%.*s", stem_length, stem, length, leaves)))
            return false;
    }
    return true;
}

/* Adds the name with each of `leaves` as its last part, and again with its inner parts renamed. */
static bool add_renamed(json_t *list, const struct quench_model *model, const char *name,
                        const char *leaves)
{
    struct builder stem = {0};
    const char *part = name;
    bool differs = false;
    for (const char *dot; (dot = strchr(part, '.')); part = dot + 1) {
        const char *renamed = renamed_part(model, part, (size_t)(dot - part));
        builder_format(&stem, "%.*s.", (int)(renamed ? strlen(renamed) : (size_t)(dot - part)),
                       renamed ? renamed : part);
        differs |= renamed != NULL;
    }
    bool made = !stem.failed && add_leaves(list, name, (int)(part - name), leaves) &&
                (!differs || add_leaves(list, stem.text, (int)stem.length, leaves));
    free(stem.text);
    return made;
}

bool targets_add_other_names(json_t *list, const struct qconfig *qconfig, int index)
{
    const struct quench_model *model = qconfig->model;
    const struct quench_module *module = &model->modules[index].about;
    const char *name = targets_name_ending(model, module->name);
    if (other_names(model, module))
        return add_renamed(list, model, name, fused_names(qconfig, index));
    if (module->layer < 0 || !renamed_part(model, NULL, 0))
        return true;
    if (module->expert >= 0) {
        char block[2 * LONGEST_TENSOR_NAME];
        snprintf(block, sizeof block, "%.*s",
                 (int)(module->name + block_name_length(module) - name), name);
        bool whole = qconfig_scheme(qconfig, index) || skip_kept_experts(qconfig, index) > index;
        return module->fused != index || !whole || add_renamed(list, model, block, "experts");
    }
    const char *leaf = strrchr(name, '.') + 1;
    return add_renamed(list, model, name, leaf) &&
           add_renamed(list, model, name, usual_leaf(model, leaf)) &&
           add_renamed(list, model, name, fused_names(qconfig, index));
}

json_t *targets_kept_names(const struct qconfig *qconfig)
{
    json_t *list = json_array();
    bool made = list != NULL;
    for (int i = 0, next; made && i < qconfig->model->info.module_count; i = next) {
        const struct quench_module *module = &qconfig->model->modules[i].about;
        int block = block_name_length(module), end = block ? skip_kept_experts(qconfig, i) : i;
        struct tower tower = kept_tower(qconfig, i);
        const char *name = targets_name_ending(qconfig->model, module->name);
        size_t length = end > i ? (size_t)max64(module->name + block - name, 0) : strlen(name);
        next = (int)max64(max64(end, tower.end), i + 1);
        if (tower.end > i) /* transformers matches the start of a name, or its end */
            made =
                !json_array_append_new(list, json_stringn(tower.name, (size_t)tower.length)) &&
                !json_array_append_new(list, json_sprintf("model.%.*s", tower.length, tower.name));
        else if (is_listed(qconfig, i, NONE))
            made = !json_array_append_new(list, json_stringn(name, length));
        int outer = (int)(length - strlen("experts"));
        if (made && end > i && outer > 0 && follows_number(name, name + outer))
            made = !json_array_append_new(list, json_sprintf("%.*smoe.experts", outer, name));
        if (made && is_listed(qconfig, i, NONE))
            made = targets_add_other_names(list, qconfig, i);
    }
    if (made)
        return list;
    json_decref(list);
    return NULL;
}

int leading_scheme(const struct qconfig *qconfig)
{
    int leading = NONE;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        if (!qconfig_scheme(qconfig, i))
            continue;
        if (qconfig->model->modules[i].about.expert >= 0)
            return qconfig->modules[i].scheme;
        if (leading == NONE)
            leading = qconfig->modules[i].scheme;
    }
    return leading;
}
