#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/progress.h"
#include "src/run_report.h"
#include "src/table.h"

enum { CHANGES_SHOWN = 8 };

enum figure {
    FIGURE_SIZE,
    FIGURE_BITS,
    FIGURE_TIME,
    FIGURE_RAM,
    FIGURE_CALIBRATION,
    FIGURE_OUTPUT_ERROR,
    FIGURE_WEIGHT_ERROR,
    FIGURE_PERPLEXITY, /* from here on, only for runs that were evaluated */
    FIGURE_PERPLEXITY_ERROR,
    FIGURE_KL,
    FIGURE_KL_ERROR,
    FIGURE_KL_PAIRED,
    FIGURE_KL_MEDIAN,
    FIGURE_KL_P99,
    FIGURE_KL_P999,
    FIGURE_KL_MAX,
    FIGURE_KL_KINDS, /* one for each kind of text */
    FIGURE_TOP_TOKEN = FIGURE_KL_KINDS + QUENCH_TEXT_KINDS,
    FIGURE_FRONT,
    FIGURE_COUNT
};

static const char *const figure_names[FIGURE_COUNT] = {
    "size",
    "bits per weight",
    "time",
    "peak RAM",
    "calibration tokens",
    "mean output error",
    "mean weight error",
    "perplexity",
    "perplexity's error",
    "KL mean",
    "KL mean's error",
    "KL against the first",
    "KL median",
    "KL 99th percentile",
    "KL 99.9th percentile",
    "KL maximum",
    "KL on prose",
    "KL on chat",
    "KL on code",
    "KL on other languages",
    "same top token",
    "on the Pareto front",
};

/* "-" where the run has no such figure. */
static struct words figure_of(const struct quench_comparison *comparison, int index,
                              enum figure figure, int text)
{
    const struct quench_run_detail *detail = comparison->runs[index];
    const struct quench_run *run = &detail->run;
    const struct quench_evaluation *scores =
        figure < FIGURE_PERPLEXITY
            ? NULL
            : quench_run_evaluation(run, comparison->texts[text].fingerprint);
    const char *kind = figure == FIGURE_OUTPUT_ERROR ? "output" : "weight";
    if ((figure >= FIGURE_PERPLEXITY && !scores) || (figure == FIGURE_FRONT && text > 0) ||
        ((figure == FIGURE_TIME || figure == FIGURE_RAM) && !run->ram_peak_bytes))
        return words_of("-");
    switch (figure) {
    case FIGURE_SIZE:
        return words_of("%s", SIZE(run->output_bytes));
    case FIGURE_BITS:
        return text_fixed(strcmp(run->format, "imatrix") ? run->bits_per_weight : NAN, 2, "");
    case FIGURE_TIME:
        return run->layers_reused ? words_of("%s, %d of %d layers reused", DURATION(run->seconds),
                                             run->layers_reused, run->layer_count)
                                  : words_duration(run->seconds);
    case FIGURE_RAM:
        return words_of("%s", SIZE(run->ram_peak_bytes));
    case FIGURE_CALIBRATION:
        return run->calibration_tokens ? words_exact(run->calibration_tokens) : words_of("-");
    case FIGURE_OUTPUT_ERROR:
    case FIGURE_WEIGHT_ERROR:
        return text_figure(
            detail->error_kind && strcmp(detail->error_kind, kind) == 0 ? detail->mean_error : NAN);
    case FIGURE_PERPLEXITY:
        return text_fixed(scores->perplexity, 4, "");
    case FIGURE_KL:
        return words_of("%s%s", scores->overlaps ? "(calibrated on it) " : "",
                        FIGURE(scores->kl_mean));
    case FIGURE_KL_ERROR:
        return text_figure(scores->kl_error);
    case FIGURE_KL_MEDIAN:
        return text_figure(scores->kl_median);
    case FIGURE_KL_P99:
        return text_figure(scores->kl_p99);
    case FIGURE_KL_P999:
        return text_figure(scores->kl_p999);
    case FIGURE_KL_MAX:
        return text_figure(scores->kl_max);
    case FIGURE_PERPLEXITY_ERROR:
        return text_fixed(scores->perplexity_error, 4, "");
    case FIGURE_KL_PAIRED:
        return words_pairing(
            index && comparison->one_source
                ? quench_run_evaluation(&comparison->runs[0]->run, scores->fingerprint)
                : NULL,
            scores);
    case FIGURE_TOP_TOKEN:
        return text_fixed(100 * scores->top1_agreement, 2, "%");
    case FIGURE_FRONT:
        return words_of("%s", comparison->on_front[index] ? "yes" : "no");
    default:
        return scores->kinds[figure - FIGURE_KL_KINDS].tokens
                   ? text_figure(scores->kinds[figure - FIGURE_KL_KINDS].kl_mean)
                   : words_of("-");
    }
}

/* Starts a table that has a column for each run. */
static void add_header(struct text_table *table, const struct quench_comparison *comparison,
                       const char *corner)
{
    table->alignment = "lr";
    table_add(table, "%s", corner);
    for (int i = 0; i < comparison->run_count; i++)
        table_add(table, "\trun %" PRId64, comparison->runs[i]->run.id);
}

/* Those that any run has. */
static void add_figures(struct text_table *table, const struct quench_comparison *comparison,
                        enum figure first, enum figure end, int text)
{
    for (enum figure figure = first; figure < end && figure < FIGURE_COUNT; figure++) {
        bool any = false;
        for (int i = 0; i < comparison->run_count; i++)
            any |= strcmp(figure_of(comparison, i, figure, text).text, "-") != 0;
        if (any)
            table_add(table, "\n%s", figure_names[figure]);
        for (int i = 0; any && i < comparison->run_count; i++)
            table_add(table, "\t%s", figure_of(comparison, i, figure, text).text);
    }
}

static enum quench_status print_figures(struct call *call,
                                        const struct quench_comparison *comparison)
{
    bool named = false;
    for (int i = 0; i < comparison->run_count; i++)
        named |= *comparison->runs[i]->run.name != '\0';
    text_title("Results");
    struct text_table table = {0};
    add_header(&table, comparison, "");
    for (int i = 0; named && i < comparison->run_count; i++)
        table_add(&table, "%s\t%s", i ? "" : "\nname", SAFE(comparison->runs[i]->run.name));
    add_figures(&table, comparison, 0, FIGURE_PERPLEXITY, 0);
    for (int text = 0; text < comparison->text_count; text++) {
        table_add(&table, "\n\non %s:", SAFE(comparison->texts[text].text));
        add_figures(&table, comparison, FIGURE_PERPLEXITY, FIGURE_COUNT, text);
    }
    TRY(table_print(call, &table));
    if (!comparison->text_count)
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
    struct text_table table = {0};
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
    struct text_table table = {0};
    add_header(&table, comparison, "layer");
    for (int run = 0; run < comparison->run_count; run++)
        table_add(&table, "%s\t%s", run ? "" : "\nerror of",
                  comparison->runs[run]->error_kind ? SAFE(comparison->runs[run]->error_kind)
                                                    : "-");
    for (int layer = 0; layer < comparison->layer_count; layer++) {
        table_add(&table, "\n%d", layer);
        for (int run = 0; run < comparison->run_count; run++)
            table_add(&table, "\t%s",
                      FIGURE(comparison->layer_errors[run * comparison->layer_count + layer]));
    }
    return table_print(call, &table);
}

static enum quench_status print_changes(struct call *call,
                                        const struct quench_comparison *comparison)
{
    bool all = call_switch(call, "modules");
    bool ranked = !isnan(comparison->modules[comparison->by_change[0]].change);
    if (!ranked && !all)
        return QUENCH_OK;
    text_heading(ranked ? "Module errors, from the most worsened since run %" PRId64
                        : "Module errors, none of which compares with run %" PRId64 "'s",
                 comparison->runs[0]->run.id);
    struct text_table table = {0};
    add_header(&table, comparison, "module");
    for (int i = 0; i < comparison->module_count; i++) {
        const struct quench_compared_module *module =
            &comparison->modules[comparison->by_change[i]];
        if (!all && (i == CHANGES_SHOWN || isnan(module->change)))
            break;
        table_add(&table, "\n%s", SAFE(module->name));
        for (int run = 0; run < comparison->run_count; run++)
            table_add(&table, "\t%s %-6s", FIGURE(module->errors[run]),
                      module->error_kinds[run] ? SAFE(module->error_kinds[run]) : "");
    }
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
