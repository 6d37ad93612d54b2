#include "ui/state/outline.h"

static const struct quench_module *module_at(const struct outline *outline, int index)
{
    return quench_model_module(outline->model, index);
}

struct group *outline_group(const struct outline *outline, int node)
{
    return node < outline->module_count ? NULL : &outline->groups[node - outline->module_count];
}

bool *outline_openness(const struct outline *outline, int node)
{
    struct group *group = outline_group(outline, node);
    return group ? &group->open[outline->filtered] : NULL;
}

int outline_first_module(const struct outline *outline, int node)
{
    return node < outline->module_count ? node : outline_group(outline, node)->module;
}

bool outline_contains(const struct outline *outline, int node, int module)
{
    while (module >= 0 && module != node)
        module = outline->nodes[module].parent;
    return module >= 0;
}

bool outline_is_tensor(const struct outline *outline, int node)
{
    return node < outline->module_count
               ? !outline_group(outline, outline->nodes[node].parent)->uniform
               : outline_group(outline, node)->uniform;
}

const char *outline_extra_kind(const struct quench_module *module)
{
    if (strstr(module->name, "vis") || strstr(module->name, "image"))
        return "vision";
    if (strstr(module->name, "audio") || strstr(module->name, "speech"))
        return "audio";
    return module->layer >= 0 || strstr(module->name, "mtp") ? "MTP" : "unused";
}

const char *outline_name_in_layer(const struct quench_module *module)
{
    struct words number = words_of(".%d.", module->layer);
    const char *at = strstr(module->name, number.text);
    return at ? at + strlen(number.text) : module->name;
}

/* ---- Building ---- */

static void attach(struct outline *outline, int parent, int node)
{
    outline->nodes[node] = (struct node){parent, -1, -1};
    if (parent < 0)
        return;
    struct group *group = outline_group(outline, parent);
    outline->nodes[node].depth = outline->nodes[parent].depth + 1;
    *(group->last_child < 0 ? &group->first_child : &outline->nodes[group->last_child].next) = node;
    group->last_child = node;
}

static int add_group(struct outline *outline, int parent, int key, int module)
{
    int node = outline->module_count + outline->group_count++;
    outline->groups[outline->group_count - 1] = (struct group){
        .key = key, .first_child = -1, .last_child = -1, .module = module, .open[1] = true};
    attach(outline, parent, node);
    return node;
}

/* Moves *node to its child group of that key, and returns the group if it is new. */
static struct group *descend(struct outline *outline, int *node, int key, int module)
{
    const struct group *parent = outline_group(outline, *node);
    int last = parent->last_child;
    bool is_last = last >= outline->module_count && outline_group(outline, last)->key == key;
    for (int at = is_last ? last : parent->first_child; at >= 0; at = outline->nodes[at].next) {
        if (at >= outline->module_count && outline_group(outline, at)->key == key) {
            *node = at;
            return NULL;
        }
    }
    *node = add_group(outline, *node, key, module);
    return outline_group(outline, *node);
}

static struct words layer_label(const struct quench_module *module)
{
    return words_of("layer %d%s", module->layer, module->extra ? " (MTP)" : "");
}

static void name_experts(struct group *group, struct words label)
{
    if (group) {
        group->label = label;
        group->uniform = true;
        group->open[1] = false;
    }
}

static int parent_by_layer(struct outline *outline, int node, int index)
{
    const struct quench_module *module = module_at(outline, index);
    struct group *group;
    if ((group = descend(outline, &node, module->layer, index)))
        group->label = layer_label(module);
    if (module->block != QUENCH_BLOCK_NONE &&
        (group = descend(outline, &node, (int)module->block, index)))
        group->label = words_of("%s", quench_block_name(module->block));
    if (module->expert >= 0 && (group = descend(outline, &node, (int)module->role, index)))
        name_experts(group, words_of("%s", text_after_last(module->name, '.')));
    return node;
}

static int parent_by_role(struct outline *outline, int node, int index)
{
    const struct quench_module *module = module_at(outline, index);
    int key = (int)module->block * QUENCH_ROLE_COUNT + (int)module->role;
    bool blockless = module->block == QUENCH_BLOCK_NONE;
    struct group *group;
    if ((group = descend(outline, &node, key, index)))
        group->label = words_of("%s%s%s", blockless ? "" : quench_block_name(module->block),
                                blockless ? "" : " ", quench_role_name(module->role));
    if (module->expert >= 0 && (group = descend(outline, &node, module->layer, index)))
        name_experts(group, layer_label(module));
    return node;
}

static void insert_module(struct outline *outline, int index)
{
    const struct quench_module *module = module_at(outline, index);
    int node = outline->module_count;
    struct group *group;
    if (module->extra && (module->layer < 0 || outline->by_role) &&
        (group = descend(outline, &node, -*outline_extra_kind(module), index)))
        group->label = words_of("%s", outline_extra_kind(module));
    if (module->layer >= 0)
        node = (outline->by_role ? parent_by_role : parent_by_layer)(outline, node, index);
    attach(outline, node, index);
}

void outline_regroup(struct outline *outline, bool by_role)
{
    int module = outline->group_count ? outline_first_module(outline, outline->selected) : 0;
    outline->by_role = by_role;
    outline->group_count = 0;
    int root = add_group(outline, -1, 0, 0);
    for (int i = 0; i < outline->module_count; i++)
        insert_module(outline, i);
    outline->selected = outline->module_count ? module : root;
}

void outline_open(struct outline *outline, const struct quench_model *model)
{
    int count = quench_model_info(model)->module_count;
    int64_t most_groups = 3 * (int64_t)count + 2; /* pages that stay unused cost nothing */
    *outline = (struct outline){
        .model = model,
        .module_count = count,
        .nodes = ALLOCATE(struct node, count + most_groups),
        .groups = ALLOCATE(struct group, most_groups),
        .rows = ALLOCATE(int, count + most_groups),
        .passes = memset(ALLOCATE(bool, count), true, count),
        .marked = ALLOCATE(bool, count),
        .lit = ALLOCATE(bool, count),
        .kl_parts = ALLOCATE(double, count),
    };
    outline_regroup(outline, false);
    /* The first layer starts open, to show how the tree is built. */
    for (int i = 1; i < outline->group_count; i++) {
        struct group *group = &outline->groups[i];
        group->open[0] = !group->uniform && module_at(outline, group->module)->layer == 0;
    }
    if (outline->group_count > 1)
        outline->selected = count + 1;
}

void outline_close(struct outline *outline)
{
    free(outline->nodes);
    free(outline->groups);
    free(outline->rows);
    free(outline->passes);
    free(outline->marked);
    free(outline->lit);
    free(outline->light);
    module_errors_free(&outline->errors);
    free(outline->kl_parts);
    free(outline->similarities);
    *outline = (struct outline){0};
}

/* ---- Names ---- */

struct words outline_tensor_stem(const struct outline *outline, int module)
{
    if (!outline->gguf)
        return (struct words){""};
    struct quench_gguf_name name = quench_module_gguf_name(module_at(outline, module));
    const char *stem = name.text;
    if (strncmp(stem, "blk.", strlen("blk.")) == 0)
        stem = strchr(stem + strlen("blk."), '.') + 1;
    return words_of("%s", stem);
}

const char *outline_label(const struct outline *outline, int node, struct words *buffer)
{
    const struct quench_module *module = module_at(outline, outline_first_module(outline, node));
    const struct group *group = outline_group(outline, node);
    bool is_role = group && outline->by_role && outline->nodes[node].depth == 0 && !module->extra;
    if (is_role || (outline_is_tensor(outline, node) && (!outline->by_role || module->layer < 0))) {
        *buffer = outline_tensor_stem(outline, outline_first_module(outline, node));
        if (buffer->text[0])
            return buffer->text;
    }
    if (group)
        return group->label.text;
    if (module->layer < 0 || (outline->by_role && module->role == QUENCH_ROLE_OTHER))
        return module->name;
    if (module->expert >= 0 || outline->by_role) {
        *buffer = module->expert >= 0 ? words_of("expert %d", module->expert) : layer_label(module);
        return buffer->text;
    }
    return module->role != QUENCH_ROLE_OTHER ? text_after_last(module->name, '.')
                                             : outline_name_in_layer(module);
}

char *outline_path(const struct outline *outline, int node)
{
    struct words buffer;
    char *path = must(strdup(outline_label(outline, node, &buffer)));
    while (outline->nodes[node].depth > 0) {
        node = outline->nodes[node].parent;
        char *longer = must_format("%s › %s", outline_label(outline, node, &buffer), path);
        free(path);
        path = longer;
    }
    return path;
}

bool outline_match(const struct outline *outline, const char *text, bool *matches,
                   struct quench_error *error)
{
    bool invert = text[0] == '!' && text[1];
    text += text[0] == '!';
    if (!strncmp(text, "re:", 3) || !strncmp(text, "gguf:", 5) || strpbrk(text, "*?[{")) {
        if (quench_pattern_match(outline->model, text, matches, error) != QUENCH_OK)
            return false;
    } else {
        bool by_tensor[QUENCH_ROLE_COUNT] = {0}; /* a layer's experts share one */
        for (int i = 0; i < outline->module_count; i++) {
            const struct quench_module *module = module_at(outline, i);
            if (outline->gguf && *text && module->expert <= 0) {
                struct words name = words_of("%s.weight", quench_module_gguf_name(module).text);
                by_tensor[module->role] = name.text[0] != '.' && strcasestr(name.text, text);
            }
            matches[i] = !*text || by_tensor[module->role] || strcasestr(module->name, text);
        }
    }
    for (int i = 0; invert && i < outline->module_count; i++)
        matches[i] = !matches[i];
    return true;
}

void outline_filter(struct outline *outline, const char *text)
{
    struct quench_error error;
    outline->filtered = *text;
    if (!outline_match(outline, text, outline->passes, &error))
        memset(outline->passes, false, outline->module_count);
}

void outline_light(struct outline *outline, const char *text, bool is_rule)
{
    if (outline->light && strcmp(outline->light, text) == 0 && outline->light_is_rule == is_rule)
        return;
    struct quench_error error;
    text_replace(&outline->light, text);
    outline->light_is_rule = is_rule;
    if (!*text ||
        !(is_rule ? quench_pattern_match(outline->model, text, outline->lit, &error) == QUENCH_OK
                  : outline_match(outline, text, outline->lit, &error)))
        memset(outline->lit, false, outline->module_count);
}
