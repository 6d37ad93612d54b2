#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/progress.h"
#include "src/run_report.h"
#include "src/text.h"

enum { CHANGES_SHOWN = 8 };

enum figure {
    FIGURE_SIZE,
    FIGURE_BITS,
    FIGURE_TIME,
    FIGURE_RAM,
    FIGURE_ERROR,
    FIGURE_PERPLEXITY, /* from here on, only for runs that were evaluated */
    FIGURE_KL,
    FIGURE_KL_ERROR,
    FIGURE_KL_MEDIAN,
    FIGURE_KL_P99,
    FIGURE_TOP_TOKEN,
    FIGURE_FRONT,
    FIGURE_COUNT
};

static const char *const figure_names[FIGURE_COUNT] = {
    "size",
    "bits per weight",
    "time",
    "peak RAM",
    "mean module error",
    "perplexity",
    "KL mean",
    "KL mean's error",
    "KL median",
    "KL 99th percentile",
    "same top token",
    "on the Pareto front",
};

static void add_figure(struct table *table, const struct quench_comparison *comparison, int index,
                       enum figure figure)
{
    const struct quench_run *run = &comparison->runs[index]->run;
    const struct quench_evaluation *scores = &run->evaluation;
    switch (figure >= FIGURE_PERPLEXITY && !scores->tokens ? FIGURE_COUNT : figure) {
    case FIGURE_SIZE:
        table_add(table, "\t%s", SIZE(run->output_bytes));
        break;
    case FIGURE_BITS:
        table_add(table, "\t%s", FIXED(run->bits_per_weight, 2, ""));
        break;
    case FIGURE_TIME:
        table_add(table, "\t%s", DURATION(run->seconds));
        break;
    case FIGURE_RAM:
        table_add(table, "\t%s", SIZE(run->ram_peak_bytes));
        break;
    case FIGURE_ERROR:
        table_add(table, "\t%s", FIGURE(run_mean_error(comparison->runs[index])));
        break;
    case FIGURE_PERPLEXITY:
        table_add(table, "\t%s", FIXED(scores->perplexity, 4, ""));
        break;
    case FIGURE_KL:
        table_add(table, "\t%s", FIGURE(scores->kl_mean));
        break;
    case FIGURE_KL_ERROR:
        table_add(table, "\t%s", FIGURE(scores->kl_error));
        break;
    case FIGURE_KL_MEDIAN:
        table_add(table, "\t%s", FIGURE(scores->kl_median));
        break;
    case FIGURE_KL_P99:
        table_add(table, "\t%s", FIGURE(scores->kl_p99));
        break;
    case FIGURE_TOP_TOKEN:
        table_add(table, "\t%s", FIXED(100 * scores->top1_agreement, 2, "%"));
        break;
    case FIGURE_FRONT:
        table_add(table, "\t%s", comparison->on_front[index] ? "yes" : "no");
        break;
    case FIGURE_COUNT:
        table_add(table, "\t-");
        break;
    }
}

/* Starts a table that has a column for each run. */
static void add_header(struct table *table, const struct quench_comparison *comparison,
                       const char *corner)
{
    table->alignment = "lr";
    table_add(table, "%s", corner);
    for (int i = 0; i < comparison->run_count; i++)
        table_add(table, "\trun %" PRId64, comparison->runs[i]->run.id);
}

static enum quench_status print_figures(struct call *call,
                                        const struct quench_comparison *comparison)
{
    bool evaluated = false, named = false;
    for (int i = 0; i < comparison->run_count; i++) {
        evaluated |= comparison->runs[i]->run.evaluation.tokens > 0;
        named |= *comparison->runs[i]->run.name != '\0';
    }
    text_title("Results");
    struct table table = {0};
    add_header(&table, comparison, "");
    for (int i = 0; named && i < comparison->run_count; i++)
        table_add(&table, "%s\t%s", i ? "" : "\nname", SAFE(comparison->runs[i]->run.name));
    for (int figure = 0; figure < (evaluated ? FIGURE_COUNT : FIGURE_PERPLEXITY); figure++) {
        table_add(&table, "\n%s", figure_names[figure]);
        for (int i = 0; i < comparison->run_count; i++)
            add_figure(&table, comparison, i, (enum figure)figure);
    }
    TRY(table_print(call, &table));
    if (!evaluated)
        puts("  `quench eval RUN` adds perplexity and KL divergence.");
    return QUENCH_OK;
}

static enum quench_status print_differences(struct call *call,
                                            const struct quench_comparison *comparison)
{
    text_heading(comparison->difference_count ? "Where the recipes differ"
                                              : "The recipes are the same");
    if (!comparison->difference_count)
        return QUENCH_OK;
    struct table table = {0};
    add_header(&table, comparison, "");
    for (int i = 0; i < comparison->difference_count; i++) {
        table_add(&table, "\n%s", SAFE(comparison->differences[i].key));
        for (int run = 0; run < comparison->run_count; run++)
            table_add(&table, "\t%s", SAFE(comparison->differences[i].values[run]));
    }
    return table_print(call, &table);
}

static enum quench_status print_layers(struct call *call,
                                       const struct quench_comparison *comparison)
{
    text_heading("Mean error by layer");
    struct table table = {0};
    add_header(&table, comparison, "layer");
    for (int layer = 0; layer < comparison->layer_count; layer++) {
        table_add(&table, "\n%d", layer);
        for (int run = 0; run < comparison->run_count; run++)
            table_add(&table, "\t%s",
                      FIGURE(comparison->layer_errors[run * comparison->layer_count + layer]));
    }
    return table_print(call, &table);
}

struct change {
    const struct quench_compared_module *module;
    double growth; /* the largest rise over the first run; an unquantized module has no error */
};

static int by_growth(const void *left, const void *right)
{
    const struct change *a = left, *b = right;
    if (a->growth != b->growth)
        return a->growth > b->growth ? -1 : 1;
    return (a->module > b->module) - (a->module < b->module);
}

static enum quench_status print_changes(struct call *call,
                                        const struct quench_comparison *comparison)
{
    int count = comparison->module_count;
    struct change *changes = calloc((size_t)count, sizeof *changes);
    if (!changes)
        return FAIL_MEMORY(call);
    for (int i = 0; i < count; i++) {
        const double *errors = comparison->modules[i].errors;
        changes[i] = (struct change){&comparison->modules[i], -INFINITY};
        for (int run = 1; run < comparison->run_count; run++)
            changes[i].growth = fmax(changes[i].growth, fmax(errors[run], 0) - fmax(errors[0], 0));
    }
    qsort(changes, (size_t)count, sizeof *changes, by_growth);
    text_heading("Module errors, from the most worsened since run %" PRId64,
                 comparison->runs[0]->run.id);
    struct table table = {0};
    add_header(&table, comparison, "module");
    for (int i = 0; i < count && (i < CHANGES_SHOWN || call_switch(call, "modules")); i++) {
        table_add(&table, "\n%s", SAFE(changes[i].module->name));
        for (int run = 0; run < comparison->run_count; run++)
            table_add(&table, "\t%s", FIGURE(changes[i].module->errors[run]));
    }
    free(changes);
    return table_print(call, &table);
}

static enum quench_status print_comparison(struct call *call,
                                           const struct quench_comparison *comparison)
{
    TRY(print_figures(call, comparison));
    TRY(print_differences(call, comparison));
    if (call_switch(call, "layers"))
        TRY(print_layers(call, comparison));
    if (comparison->module_count)
        TRY(print_changes(call, comparison));
    if (comparison->warning_count)
        putchar('\n');
    for (int i = 0; i < comparison->warning_count; i++)
        text_field("warning", "%s", comparison->warnings[i]);
    return QUENCH_OK;
}

static const char *export_at(const struct call *call, int index)
{
    return strcmp(call->settings[index].key, "export") == 0 ? call->settings[index].value : NULL;
}

static enum quench_status report(struct call *call, const struct quench_comparison *comparison)
{
    for (int i = 0; i < call->setting_count; i++) {
        if (export_at(call, i)) {
            TRY(quench_comparison_save(comparison, export_at(call, i), &call->error));
            progress_say("wrote %s", export_at(call, i));
        }
    }
    call->reported = call->json;
    return call->json ? quench_comparison_json(comparison, stdout, &call->error)
                      : print_comparison(call, comparison);
}

static enum quench_status compare_runs(struct call *call, int64_t *ids)
{
    for (int i = 0; i < call->operand_count; i++) {
        const struct quench_run *run;
        TRY(call_find_run(call, call->operands[i], &run));
        ids[i] = run->id;
    }
    struct quench_comparison *comparison;
    TRY(quench_compare(call->store, ids, call->operand_count, &comparison, &call->error));
    enum quench_status status = report(call, comparison);
    quench_comparison_free(comparison);
    return status;
}

static enum quench_status compare(struct call *call)
{
    for (int i = 0; i < call->setting_count; i++)
        if (export_at(call, i))
            TRY(quench_comparison_check_path(export_at(call, i), &call->error));
    int64_t *ids = calloc((size_t)call->operand_count, sizeof *ids);
    enum quench_status status = ids ? compare_runs(call, ids) : FAIL_MEMORY(call);
    free(ids);
    return status;
}

const struct command compare_command = {
    .name = "compare",
    .operands = "RUN RUN...",
    .summary = "set runs side by side, and export tables and plots",
    .details = "Sets runs side by side: size, time, memory, quality, where their recipes differ, "
               "and the modules that got worse since the first.",
    .least_operands = 2,
    .most_operands = INT_MAX,
    .groups = TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"export", "FILE", "also write a .csv, .json or .svg file; repeatable", NULL},
            {"layers", NULL, "list the mean error of every layer", NULL},
            {"modules", NULL, "list every module", NULL},
            {0},
        },
    .run = compare,
};
