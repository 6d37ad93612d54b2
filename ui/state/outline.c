#include "ui/state/outline.h"

#include <math.h>

#include "ui/state/rewrite.h"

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

/* ---- Totals ---- */

static int compare_results(const void *left, const void *right)
{
    return strcmp(((const struct quench_module_result *)left)->name,
                  ((const struct quench_module_result *)right)->name);
}

static const char *intern(struct text_list *list, const char *text)
{
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->items[i], text) == 0)
            return list->items[i];
    text_list_add(list, must(strdup(text)));
    return list->items[list->count - 1];
}

struct module_errors module_errors_of(const struct quench_model *model,
                                      const struct quench_run_detail *detail)
{
    int modules = quench_model_info(model)->module_count, count = detail->module_count;
    struct quench_module_result *sorted = ALLOCATE(struct quench_module_result, count);
    for (int i = 0; i < count; i++)
        sorted[i] = detail->modules[i];
    qsort(sorted, count, sizeof *sorted, compare_results);
    struct module_errors errors = {.modules = ALLOCATE(struct module_error, modules)};
    for (int i = 0; detail->error_kind && i < modules; i++) {
        struct quench_module_result key = {.name = quench_model_module(model, i)->name};
        const struct quench_module_result *found =
            bsearch(&key, sorted, count, sizeof *sorted, compare_results);
        if (found && strcmp(found->error_kind, detail->error_kind) == 0)
            errors.modules[i] =
                (struct module_error){found->error, intern(&errors.schemes, found->scheme)};
    }
    free(sorted);
    return errors;
}

void module_errors_free(struct module_errors *errors)
{
    free(errors->modules);
    text_list_free(&errors->schemes);
    errors->modules = NULL;
}

void outline_swap_errors(struct outline *outline, struct module_errors *errors)
{
    struct module_errors old = outline->errors;
    outline->errors = *errors;
    *errors = old;
}

void outline_set_similarities(struct outline *outline, const struct quench_run_detail *detail)
{
    free(outline->similarities);
    outline->similarity_count = detail ? detail->similarity_count : 0;
    outline->similarities = ALLOCATE(struct quench_similarity, outline->similarity_count);
    for (int i = 0; i < outline->similarity_count; i++)
        outline->similarities[i] = detail->similarities[i];
}

double outline_similarity(const struct outline *outline, int node)
{
    const struct quench_module *module = module_at(outline, outline_first_module(outline, node));
    bool is_top = outline_group(outline, node) && outline->nodes[node].depth == 0;
    int layer = module->layer;
    if (layer < 0 || layer >= outline->similarity_count || module->extra ||
        outline->similarities[layer].layer != layer || (is_top && outline->by_role))
        return NAN;
    const struct quench_similarity *found = &outline->similarities[layer];
    return is_top                                    ? found->whole
           : module->block == QUENCH_BLOCK_ATTENTION ? found->attention
                                                     : found->feed_forward;
}

const char *module_type(const struct quench_model *model, const struct quench_module_plan *plan)
{
    if (plan->scheme || plan->tied_scheme)
        return plan->scheme ? plan->scheme : plan->tied_scheme;
    if (plan->action == QUENCH_DROP)
        return "dropped";
    return plan->bits >= 32                                ? "F32"
           : strcmp(quench_model_info(model)->type, "F16") ? "BF16"
                                                           : "F16";
}

static struct totals module_totals(const struct outline *outline, int index)
{
    if (!outline->passes[index])
        return (struct totals){0};
    const struct quench_module *module = module_at(outline, index);
    struct quench_module_plan plan = {.scheme = "", .rule = -1};
    if (outline->plan)
        plan = quench_plan_module(outline->plan, index);
    struct module_error error = {0};
    if (outline->errors.modules)
        error = outline->errors.modules[index];
    bool measured = error.scheme && plan.scheme && strcmp(error.scheme, plan.scheme) == 0;
    double sensitivity =
        outline->probe ? quench_plan_sensitivity(outline->plan, outline->probe, index) : 0;
    return (struct totals){
        .modules = 1,
        .marked = outline->marked[index],
        .lit = outline->lit[index],
        .parameters = module->rows * module->columns,
        .bytes = plan.bytes,
        .hessian_bytes = plan.hessian_bytes,
        .error_sum = measured ? error.error : 0,
        .error_count = measured,
        .kl = outline->probe ? outline->kl_parts[index] : 0,
        .sensitivity = sensitivity,
        .probed_parameters = sensitivity > 0 ? module->rows * module->columns : 0,
        .changeable = rewrite_can_change(module),
        .scheme = module_type(outline->model, &plan),
        .low_bits = plan.bits,
        .high_bits = plan.bits,
        .rule = plan.rule,
    };
}

void totals_add(struct totals *sum, const struct totals *part)
{
    if (!part->modules)
        return;
    if (!sum->changeable) {
        sum->scheme = part->scheme;
        sum->low_bits = part->low_bits;
        sum->high_bits = part->high_bits;
        sum->rule = part->rule;
    } else if (part->changeable) {
        if (sum->scheme != part->scheme &&
            (!sum->scheme || !part->scheme || strcmp(sum->scheme, part->scheme) != 0))
            sum->scheme = NULL;
        sum->low_bits = smaller(sum->low_bits, part->low_bits);
        sum->high_bits = larger(sum->high_bits, part->high_bits);
        sum->rule = sum->rule == part->rule ? sum->rule : SEVERAL_RULES;
    }
    sum->modules += part->modules;
    sum->marked += part->marked;
    sum->lit += part->lit;
    sum->changeable += part->changeable;
    sum->parameters += part->parameters;
    sum->bytes += part->bytes;
    if (part->hessian_bytes > sum->hessian_bytes)
        sum->hessian_bytes = part->hessian_bytes;
    sum->error_sum += part->error_sum;
    sum->error_count += part->error_count;
    sum->kl += part->kl;
    sum->sensitivity += part->sensitivity;
    sum->probed_parameters += part->probed_parameters;
}

struct totals outline_totals(const struct outline *outline, int node)
{
    const struct group *group = outline_group(outline, node);
    return group ? group->totals : module_totals(outline, node);
}

double totals_bits(const struct totals *totals)
{
    return totals->parameters ? 8.0 * (double)totals->bytes / (double)totals->parameters : 0;
}

void outline_add_types(const struct outline *outline, int node, struct type_shares *types)
{
    struct totals totals = outline_totals(outline, node);
    const struct group *group = outline_group(outline, node);
    if (group && !(group->uniform && totals.scheme)) {
        for (int child = group->first_child; child >= 0; child = outline->nodes[child].next)
            outline_add_types(outline, child, types);
        return;
    }
    int at = 0;
    while (totals.bytes && at < types->count && strcmp(types->items[at].name, totals.scheme) != 0)
        at++;
    if (!totals.bytes || at == MOST_TYPES)
        return;
    struct type_share share = {
        totals.scheme, totals.low_bits, types->items[at].changeable || totals.changeable,
        types->items[at].bytes + totals.bytes, types->items[at].parameters + totals.parameters};
    types->count = larger(types->count, at + 1);
    types->bytes += totals.bytes;
    for (; at && types->items[at - 1].bytes < share.bytes; at--)
        types->items[at] = types->items[at - 1];
    types->items[at] = share;
}

struct type_shares outline_types(const struct outline *outline, int node)
{
    struct type_shares types = {0};
    outline_add_types(outline, node, &types);
    return types;
}

/* Names end at any of `stops`. Says whether they all fit, and differ. */
static bool list_types(const struct type_shares *types, int width, const char *stops,
                       struct words *words)
{
    int left = 0;
    *words = (struct words){""};
    for (int i = 0; i < types->count; i++)
        left += types->items[i].changeable;
    for (const struct type_share *type = types->items; left; left -= type++->changeable) {
        struct words name = words_of("%.*s", (int)strcspn(type->name, stops), type->name);
        int length = (int)(strlen(words->text) + 1 + strlen(name.text)) + (left > 1 ? 3 : 0);
        if (!type->changeable)
            continue;
        if (words->text[0] && (length > width || text_has_word(words->text, name.text))) {
            *words = words_of("%s +%d", words->text, left);
            return false;
        }
        *words = words_of("%s%s%s", words->text, words->text[0] ? " " : "", name.text);
    }
    return true;
}

struct words types_in_words(const struct type_shares *types, int width)
{
    struct words full, brief;
    width = smaller(width, (int)sizeof full.text - 1);
    return !list_types(types, width, "", &full) && list_types(types, width, "-", &brief) ? brief
                                                                                         : full;
}

double outline_sensitivity(const struct outline *outline, const struct totals *totals)
{
    return totals->probed_parameters
               ? totals->sensitivity / (double)totals->probed_parameters / outline->mean_sensitivity
               : NAN;
}

/* Over all modules, so that a filter changes no row's figures. */
static void predict(struct outline *outline)
{
    double sum = 0, weights = 0;
    for (int i = 0; i < outline->module_count; i++) {
        const struct quench_module *module = module_at(outline, i);
        double sensitivity = quench_plan_sensitivity(outline->plan, outline->probe, i);
        sum += sensitivity;
        weights += sensitivity > 0 ? (double)(module->rows * module->columns) : 0;
    }
    outline->mean_sensitivity = sum / weights;
    outline->kl = quench_plan_kl(outline->plan, outline->probe, outline->kl_parts);
}

void outline_sum(struct outline *outline, const struct quench_plan *plan,
                 const struct quench_probe *probe)
{
    outline->plan = plan;
    outline->gguf = plan && strcmp(quench_plan_summary(plan)->format, "gguf") == 0;
    outline->probe = plan ? probe : NULL;
    if (outline->probe)
        predict(outline);
    for (int i = 0; i < outline->group_count; i++)
        outline->groups[i].totals = (struct totals){0};
    outline->largest_error = 0;
    for (int i = 0; i < outline->module_count; i++) {
        struct totals own = module_totals(outline, i);
        if (own.error_sum > outline->largest_error)
            outline->largest_error = own.error_sum;
        totals_add(&outline_group(outline, outline->nodes[i].parent)->totals, &own);
    }
    for (int i = outline->group_count - 1; i > 0; i--)
        totals_add(
            &outline_group(outline, outline->nodes[outline->module_count + i].parent)->totals,
            &outline->groups[i].totals);
}

/* ---- Rows ---- */

struct sibling {
    double key;
    int order, node;
};

static int compare_siblings(const void *left, const void *right)
{
    const struct sibling *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->order - b->order;
}

static bool has_modules(const struct outline *outline, int node)
{
    const struct group *group = outline_group(outline, node);
    return group ? group->totals.modules > 0 : outline->passes[node];
}

static void list_children(struct outline *outline, int parent, outline_sort_key *key,
                          const void *context)
{
    const struct group *group = outline_group(outline, parent);
    struct sibling *siblings =
        must(reallocarray(NULL, group->totals.modules + 1, sizeof *siblings));
    int count = 0;
    for (int node = group->first_child; node >= 0; node = outline->nodes[node].next) {
        if (has_modules(outline, node)) {
            siblings[count] = (struct sibling){key ? key(outline, node, context) : 0, count, node};
            count++;
        }
    }
    if (key)
        qsort(siblings, count, sizeof *siblings, compare_siblings);
    for (int i = 0; i < count; i++) {
        const bool *open = outline_openness(outline, siblings[i].node);
        outline->rows[outline->row_count++] = siblings[i].node;
        if (open && *open)
            list_children(outline, siblings[i].node, key, context);
    }
    free(siblings);
}

int outline_list(struct outline *outline, outline_sort_key *key, const void *context)
{
    outline->row_count = 0;
    list_children(outline, outline->module_count, key, context);
    for (int node = outline->selected; node >= 0; node = outline->nodes[node].parent) {
        for (int row = 0; row < outline->row_count; row++) {
            if (outline->rows[row] == node) {
                outline->selected = node;
                return row;
            }
        }
    }
    if (outline->row_count)
        outline->selected = outline->rows[0];
    return 0;
}

void outline_reveal(struct outline *outline, int node)
{
    outline->selected = node;
    while ((node = outline->nodes[node].parent) > outline->module_count)
        *outline_openness(outline, node) = true;
}

void outline_save_folds(struct outline *outline)
{
    outline->was_selected = outline->selected;
    for (int i = 0; i < outline->group_count; i++)
        outline->groups[i].was_open = outline->groups[i].open[outline->filtered];
}

void outline_restore_folds(struct outline *outline)
{
    outline->selected = outline->was_selected;
    for (int i = 0; i < outline->group_count; i++)
        outline->groups[i].open[outline->filtered] = outline->groups[i].was_open;
}

void outline_fold_all(struct outline *outline)
{
    bool any_open = false;
    for (int i = 1; i < outline->group_count; i++)
        any_open |= outline->groups[i].open[outline->filtered];
    for (int i = 1; i < outline->group_count; i++)
        outline->groups[i].open[outline->filtered] = !any_open && !outline->groups[i].uniform;
}
