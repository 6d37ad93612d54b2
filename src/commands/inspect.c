#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "src/inspect_gguf.h"
#include "src/json.h"
#include "src/progress.h"
#include "src/table.h"
#include "src/tensor_report.h"

enum { HISTOGRAM_ROWS = 16, BAR_WIDTH = 24 };

/* The modules of one block and role, over all layers. */
struct group {
    const struct quench_module *first;
    int count;
    int64_t parameters;
    bool mixed_shapes;
};

/* One for each block and role, and one for all that lies outside the decoder. */
enum { GROUP_COUNT = QUENCH_BLOCK_COUNT * QUENCH_ROLE_COUNT + 1 };

/* Groups in the order of their first modules. Returns how many there are. */
static int find_groups(const struct quench_model *model, struct group groups[GROUP_COUNT])
{
    int numbers[GROUP_COUNT] = {0}, count = 0; /* from 1 */
    for (int i = 0; i < quench_model_info(model)->module_count; i++) {
        const struct quench_module *module = quench_model_module(model, i);
        int kind = module->extra ? GROUP_COUNT - 1
                                 : (int)module->block * QUENCH_ROLE_COUNT + (int)module->role;
        if (!numbers[kind]) {
            groups[count] = (struct group){.first = module};
            numbers[kind] = ++count;
        }
        struct group *group = &groups[numbers[kind] - 1];
        group->count++;
        group->parameters += module->tied ? 0 : module->rows * module->columns;
        group->mixed_shapes |=
            module->rows != group->first->rows || module->columns != group->first->columns;
    }
    return count;
}

static enum quench_status print_groups(struct call *call)
{
    struct group groups[GROUP_COUNT];
    int count = find_groups(call->model, groups);
    double total = (double)quench_model_info(call->model)->parameters;
    struct text_table table = {.alignment = "llrrrrl"};
    putchar('\n');
    table_add(&table, "block\trole\tmodules\tshape\tparameters\tshare\t\n");
    for (const struct group *group = groups; group < groups + count; group++) {
        const struct quench_module *first = group->first;
        table_add(&table, "%s\t%s\t%s\t",
                  first->extra                        ? "outside the decoder"
                  : first->block == QUENCH_BLOCK_NONE ? ""
                                                      : quench_block_name(first->block),
                  first->extra ? "" : quench_role_name(first->role), COUNT(group->count));
        if (group->mixed_shapes)
            table_add(&table, "various\t");
        else
            table_add(&table, "%" PRId64 " x %" PRId64 "\t", first->rows, first->columns);
        double share = first->extra || first->tied ? NAN : group->parameters / total;
        table_add(&table, "%s\t%s\t%s\n", first->tied ? "tied" : AMOUNT(group->parameters),
                  FIXED(100 * share, 1, "%"), BAR(share, 10));
    }
    return table_print(call, &table);
}

static struct quench_tensor tensor_at(const void *model, int index)
{
    return quench_model_tensor(model, index);
}

static enum quench_status print_model(struct call *call)
{
    const struct quench_model_info *info = quench_model_info(call->model);
    text_title("%s", info->source);
    text_field("architecture", "%s, %d layers, hidden size %" PRId64 ", vocabulary %s",
               info->architecture, info->layer_count, info->hidden_size,
               COUNT(info->vocabulary_size));
    if (info->expert_count)
        text_field("experts", "%d in each MoE layer", info->expert_count);
    text_field("parameters", "%s", COUNT(info->parameters));
    text_field("tensors", "%s, %s, mostly %s", COUNT(info->tensor_count), SIZE(info->bytes),
               info->type);
    if (!info->has_weights)
        text_field("weights", "not here; these figures come from config.json");
    if (info->no_forward)
        text_field("calibration", "not possible: %s", info->no_forward);
    TRY(print_groups(call));
    return call_switch(call, "tensors")
               ? tensors_print(call, tensor_at, call->model, info->tensor_count)
               : QUENCH_OK;
}

static json_t *model_value(const struct call *call)
{
    const struct quench_model_info *info = quench_model_info(call->model);
    json_t *object = json_object();
    JSON_ADD(object, info, source, json_text);
    JSON_ADD(object, info, architecture, json_text);
    JSON_ADD(object, info, parameters, json_integer);
    JSON_ADD(object, info, tensor_count, json_integer);
    JSON_ADD(object, info, bytes, json_integer);
    JSON_ADD(object, info, type, json_text);
    JSON_ADD(object, info, layer_count, json_integer);
    JSON_ADD(object, info, expert_count, json_integer);
    JSON_ADD(object, info, module_count, json_integer);
    JSON_ADD(object, info, hidden_size, json_integer);
    JSON_ADD(object, info, vocabulary_size, json_integer);
    JSON_ADD(object, info, has_weights, json_boolean);
    JSON_ADD(object, info, no_forward, json_text);
    if (call_switch(call, "tensors"))
        json_add(&object, "tensors", tensors_value(tensor_at, call->model, info->tensor_count));
    return object;
}

static json_t *stats_value(const char *name, const struct quench_weight_stats *stats)
{
    json_t *object = json_object(), *histogram = json_array();
    for (int i = 0; i < QUENCH_HISTOGRAM_BINS; i++)
        json_append(&histogram, json_integer(stats->histogram[i]));
    json_add(&object, "name", json_text(name));
    JSON_ADD(object, stats, count, json_integer);
    JSON_ADD(object, stats, non_finite, json_integer);
    JSON_ADD(object, stats, min, json_figure);
    JSON_ADD(object, stats, max, json_figure);
    JSON_ADD(object, stats, mean, json_figure);
    JSON_ADD(object, stats, deviation, json_figure);
    JSON_ADD(object, stats, kurtosis, json_figure);
    json_add(&object, "histogram", histogram);
    return object;
}

static enum quench_status print_stats(struct call *call, const char *name,
                                      const struct quench_weight_stats *stats)
{
    int64_t counts[HISTOGRAM_ROWS] = {0};
    double most = 0;
    for (int i = 0; i < QUENCH_HISTOGRAM_BINS; i++) {
        int row = i * HISTOGRAM_ROWS / QUENCH_HISTOGRAM_BINS;
        counts[row] += stats->histogram[i];
        most = fmax(most, (double)counts[row]);
    }
    text_heading("%s", name);
    text_field("weights", "%s, %s of them not finite", COUNT(stats->count),
               COUNT(stats->non_finite));
    text_field("values", "%s to %s, mean %s, deviation %s, kurtosis %s", FIGURE(stats->min),
               FIGURE(stats->max), FIGURE(stats->mean), FIGURE(stats->deviation),
               FIGURE(stats->kurtosis));
    struct text_table table = {.alignment = "rrl"};
    table_add(&table, "from\tweights\t\n");
    for (int row = 0; row < HISTOGRAM_ROWS; row++)
        table_add(&table, "%s\t%s\t%s\n",
                  FIGURE(stats->min + (stats->max - stats->min) * row / HISTOGRAM_ROWS),
                  COUNT(counts[row]), BAR(counts[row] / most, BAR_WIDTH));
    return table_print(call, &table);
}

/* Prints the statistics of the chosen modules, or with --json adds them to `all`. */
static enum quench_status measure(struct call *call, const bool *chosen, json_t **all)
{
    for (int i = 0; i < quench_model_info(call->model)->module_count; i++) {
        struct quench_weight_stats stats;
        if (!chosen[i])
            continue;
        TRY(quench_model_stats(call->model, i, &progress_observer, &stats, &call->error));
        progress_clear();
        const char *name = quench_model_module(call->model, i)->name;
        if (call->json)
            json_append(all, stats_value(name, &stats));
        else
            TRY(print_stats(call, name, &stats));
    }
    return QUENCH_OK;
}

static enum quench_status choose_modules(struct call *call, const char *pattern, bool *chosen)
{
    TRY(quench_pattern_match(call->model, pattern, chosen, &call->error));
    for (int i = 0; i < quench_model_info(call->model)->module_count; i++)
        if (chosen[i])
            return QUENCH_OK;
    return FAIL_USAGE(call, "'%s' matches no module: `quench plan MODEL --modules` lists them",
                      pattern);
}

static enum quench_status report_with_stats(struct call *call, const char *pattern)
{
    bool *chosen = calloc((size_t)quench_model_info(call->model)->module_count + 1, sizeof *chosen);
    json_t *all = json_array();
    enum quench_status status = chosen ? choose_modules(call, pattern, chosen) : FAIL_MEMORY(call);
    if (status == QUENCH_OK && !call->json)
        status = print_model(call);
    if (status == QUENCH_OK)
        status = measure(call, chosen, &all);
    if (status == QUENCH_OK && call->json) {
        json_t *object = model_value(call);
        json_add(&object, "stats", json_incref(all));
        status = json_report(call, object);
    }
    json_decref(all);
    free(chosen);
    return status;
}

static enum quench_status inspect(struct call *call)
{
    const char *pattern = call_value(call, "stats");
    if (!pattern && quench_is_gguf(call->operands[0]))
        return inspect_gguf(call, call->operands[0]);
    TRY(call_open_model(call, call->operands[0],
                        pattern ? QUENCH_FETCH_WEIGHTS : QUENCH_FETCH_CONFIG));
    if (pattern)
        return report_with_stats(call, pattern);
    return call->json ? json_report(call, model_value(call)) : print_model(call);
}

const struct command inspect_command = {
    .name = "inspect",
    .operands = "MODEL",
    .summary = "architecture, layers, tensors and sizes",
    .details =
        "Shows a model's architecture, layers, tensors and sizes. config.json is enough, "
        "and no weights are fetched unless --stats needs them. MODEL may also be a GGUF file.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"tensors", NULL, "list every tensor", NULL},
            {"stats", "PATTERN", "weight statistics and a histogram of these modules", NULL},
            {0},
        },
    .run = inspect,
};
