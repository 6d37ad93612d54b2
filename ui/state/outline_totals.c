/* The outline's figures: what the plan, the probe and a run say of each node. */
#include <math.h>

#include "ui/state/outline.h"
#include "ui/state/rewrite.h"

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
    const struct quench_module *module =
        quench_model_module(outline->model, outline_first_module(outline, node));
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
    const struct quench_module *module = quench_model_module(outline->model, index);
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
        const struct quench_module *module = quench_model_module(outline->model, i);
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
