#include "src/run_report.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/eval_report.h"
#include "src/json.h"
#include "src/profile_report.h"
#include "src/table.h"

enum { WORST_SHOWN = 5, FALLBACKS_SHOWN = 10, BAR_WIDTH = 24 };

static void print_progress(const struct quench_run *run)
{
    struct line layers = {0};
    line_add(&layers, "%d of %d", run->layers_done, run->layer_count);
    if (run->layers_reused)
        line_add(&layers, ", %d reused from earlier runs", run->layers_reused);
    text_field("layers", "%s", layers.text);
    if (run->status == QUENCH_RUN_RUNNING)
        text_field("progress", "%s, %s, %s left", FIXED(100 * run->fraction, 0, "%"), run->phase,
                   DURATION(run->seconds_left));
    else if (run->status != QUENCH_RUN_DONE && *run->message)
        text_field("cause", "%s", run->message);
    if (run->status == QUENCH_RUN_QUEUED || run->status == QUENCH_RUN_INTERRUPTED)
        text_field("to go on", "quench resume %" PRId64, run->id);
}

static bool wrote_imatrix(const struct quench_run *run)
{
    return strcmp(run->format, "imatrix") == 0;
}

static void print_summary(const struct quench_run *run)
{
    text_title("Run %" PRId64 "%s%s: %s", run->id, *run->name ? ", " : "", run->name,
               words_run_status(run));
    if (*run->note)
        text_field("note", "%s", run->note);
    text_field("model", "%s", run->model);
    text_recipe(run->method, run->scheme_label, run->format);
    if (run->calibration_tokens)
        text_field("calibration", "%s tokens", COUNT(run->calibration_tokens));
    text_field("output", "%s", run->output);
    if (wrote_imatrix(run))
        text_field("size", "%s", SIZE(run->output_bytes));
    else
        text_field("size", "%s, %s bits per weight", SIZE(run->output_bytes),
                   FIXED(run->bits_per_weight, 2, ""));
    print_progress(run);
    if (run->status == QUENCH_RUN_QUEUED)
        return;
    if (run->ram_peak_bytes) { /* nothing was measured of another tool's run */
        text_field("time", "%s (predicted %s)%s%s", DURATION(run->seconds),
                   DURATION(run->predicted_seconds), *run->kernels ? " on " : "", run->kernels);
        text_field("peak RAM", "%s (predicted %s)", SIZE(run->ram_peak_bytes),
                   SIZE(run->predicted_ram_bytes));
    }
    for (int i = 0; i < run->evaluation_count; i++)
        evaluation_print(&run->evaluations[i]);
}

/* Largest error first, of the run's own kind; NULL where there are too few modules. */
static void find_worst(const struct quench_run_detail *detail,
                       const struct quench_module_result *worst[WORST_SHOWN])
{
    for (int i = 0; i < detail->module_count; i++) {
        const struct quench_module_result *module = &detail->modules[i];
        if (!detail->error_kind || strcmp(module->error_kind, detail->error_kind) != 0)
            continue;
        for (int at = 0; module && at < WORST_SHOWN; at++) {
            const struct quench_module_result *held = worst[at];
            if (!held || module->error > held->error) {
                worst[at] = module;
                module = held;
            }
        }
    }
}

/* Over the modules that have one; 0 if none does. */
static double mean_lp_error(const struct quench_run_detail *detail)
{
    double sum = 0;
    int count = 0;
    for (int i = 0; i < detail->module_count; i++) {
        sum += detail->modules[i].lp_error;
        count += detail->modules[i].lp_error > 0;
    }
    return count ? sum / count : 0;
}

static int count_fallbacks(const struct quench_run_detail *detail)
{
    int count = 0;
    for (int i = 0; i < detail->module_count; i++)
        count += detail->modules[i].fallback != NULL;
    return count;
}

static enum quench_status print_modules(struct call *call, const struct quench_run_detail *detail,
                                        bool all)
{
    const struct quench_module_result *worst[WORST_SHOWN] = {0};
    find_worst(detail, worst);
    text_field("modules", "%s quantized, %s with a fallback; mean %s error %s",
               COUNT(detail->module_count), COUNT(count_fallbacks(detail)),
               detail->error_kind ? detail->error_kind : "module", FIGURE(detail->mean_error));
    double lp_error = mean_lp_error(detail);
    if (lp_error > 0)
        text_field("L0.7 error", "%s in the mean", FIGURE(lp_error));
    text_heading(all ? "Modules" : "Largest errors");
    struct text_table table = {.alignment = lp_error > 0 ? "llrrlrl" : "llrlrl"};
    table_add(&table, "module\tscheme\t%serror\tof\ttokens\t%s\n", lp_error > 0 ? "L0.7\t" : "",
              all ? "fallback" : "");
    for (int i = 0; i < detail->module_count && (all || (i < WORST_SHOWN && worst[i])); i++) {
        const struct quench_module_result *module = all ? &detail->modules[i] : worst[i];
        table_add(&table, "%s\t%s\t", SAFE(module->name), SAFE(module->scheme));
        if (lp_error > 0)
            table_add(&table, "%s\t", module->lp_error > 0 ? FIGURE(module->lp_error) : "");
        table_add(&table, "%s\t", FIGURE(module->error));
        table_add(&table, "%s\t%s\t%s\n", SAFE(module->error_kind), COUNT(module->tokens),
                  SAFE(all && module->fallback ? module->fallback : ""));
    }
    return table_print(call, &table);
}

static void print_fallbacks(const struct quench_run_detail *detail)
{
    int count = count_fallbacks(detail);
    if (count > FALLBACKS_SHOWN)
        text_heading("The first fallbacks; --modules lists all %s", COUNT(count));
    else if (count)
        text_heading("Fallbacks");
    for (int i = 0, shown = 0; i < detail->module_count && shown < FALLBACKS_SHOWN; i++) {
        const struct quench_module_result *module = &detail->modules[i];
        if (module->fallback) {
            printf("  %s: %s\n", SAFE(module->name), SAFE(module->fallback));
            shown++;
        }
    }
}

static enum quench_status print_timings(struct call *call, const struct quench_run_detail *detail)
{
    double total = 0;
    for (int i = 0; i < detail->timing_count; i++)
        total += detail->timings[i].seconds;
    text_heading("Time");
    struct text_table table = {.alignment = "lrl"};
    table_add(&table, "phase\ttime\t\n");
    for (int i = 0; i < detail->timing_count; i++)
        table_add(&table, "%s\t%s\t%s\n", SAFE(detail->timings[i].phase),
                  DURATION(detail->timings[i].seconds),
                  BAR(detail->timings[i].seconds / total, BAR_WIDTH));
    return table_print(call, &table);
}

static enum quench_status print_similarities(struct call *call,
                                             const struct quench_run_detail *detail)
{
    double most_turned = 0;
    for (int i = 0; i < detail->similarity_count; i++)
        most_turned = fmax(most_turned, 1 - detail->similarities[i].whole);
    text_heading("Layer similarity: the cosine of input and output; low ones matter most");
    struct text_table table = {.alignment = "rrrrl"};
    table_add(&table, "layer\twhole\tattention\tfeed-forward\t1 - whole\n");
    for (int i = 0; i < detail->similarity_count; i++) {
        const struct quench_similarity *layer = &detail->similarities[i];
        table_add(&table, "%d\t%s\t%s\t%s\t%s\n", layer->layer, FIXED(layer->whole, 4, ""),
                  FIXED(layer->attention, 4, ""), FIXED(layer->feed_forward, 4, ""),
                  BAR((1 - layer->whole) / most_turned, BAR_WIDTH));
    }
    return table_print(call, &table);
}

static enum quench_status print_detail(struct call *call, const struct quench_run_detail *detail,
                                       enum report_depth depth)
{
    print_summary(&detail->run);
    if (wrote_imatrix(&detail->run) && depth != REPORT_EVERY_MODULE)
        text_field("modules", "%s measured, %s reached by no token", COUNT(detail->module_count),
                   COUNT(count_fallbacks(detail)));
    else if (detail->module_count)
        TRY(print_modules(call, detail, depth == REPORT_EVERY_MODULE));
    if (detail->similarity_count &&
        (depth != REPORT_BRIEF || call_switch(call, "layer-similarity")))
        TRY(print_similarities(call, detail));
    if (depth == REPORT_BRIEF)
        return QUENCH_OK;
    for (int i = 0; i < detail->run.evaluation_count; i++)
        evaluation_print_worst(&detail->run.evaluations[i]);
    if (depth == REPORT_FULL)
        print_fallbacks(detail);
    if (detail->timing_count)
        TRY(print_timings(call, detail));
    if (detail->warning_count)
        putchar('\n');
    for (int i = 0; i < detail->warning_count; i++)
        text_field("warning", "%s", detail->warnings[i]);
    return QUENCH_OK;
}

static enum quench_status write_detail(struct call *call, const void *detail, FILE *stream)
{
    return quench_run_detail_json(detail, stream, &call->error);
}

enum quench_status run_report(struct call *call, int64_t run, enum report_depth depth)
{
    struct quench_run_detail *detail;
    TRY(quench_store_run(call->store, run, &detail, &call->error));
    call->reported = true;
    enum quench_status status = call->json ? profile_report_json(call, write_detail, detail)
                                           : print_detail(call, detail, depth);
    quench_run_detail_free(detail);
    return status;
}
