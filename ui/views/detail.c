/* The pane beside or below the tree: the selected row in full, and its weights. */
#include <inttypes.h>
#include <math.h>

#include "ui/app.h"
#include "ui/screen/plot.h"

enum { TWO_COLUMNS = 70, TALLEST_HISTOGRAM = 14 };

static int draw_rule(const struct app *app, struct canvas canvas, int y, int rule)
{
    if (rule >= 0)
        return canvas_fact(canvas, y, "Rule", "#%d %s", rule + 1,
                           quench_recipe_rule(draft_shown_recipe(&app->draft), rule).pattern);
    return canvas_fact(canvas, y, "Rule", rule == SEVERAL_RULES ? "several" : "none: the default");
}

static int count_fused(const struct outline *outline, const struct quench_module *module)
{
    int count = 0;
    for (int i = module->fused; i < outline->module_count; i++) {
        const struct quench_module *other = quench_model_module(outline->model, i);
        if (other->layer != module->layer)
            break;
        count += other->fused == module->fused;
    }
    return count;
}

static int draw_facts(const struct app *app, struct canvas canvas, int node)
{
    const struct outline *outline = &app->outline;
    struct totals totals = outline_totals(outline, node);
    struct quench_gguf_name tensor = quench_module_gguf_name(
        quench_model_module(outline->model, outline_first_module(outline, node)));
    const struct group *group = outline_group(outline, node);
    int y = 0;
    if (outline->gguf && tensor.text[0] && (!group || group->uniform))
        y = canvas_fact(canvas, y, "Tensor", "%s.weight", tensor.text);
    if (outline_group(outline, node)) {
        y = canvas_fact(canvas, y, "Holds", "%s, %s params",
                        words_plural(totals.modules, "module").text,
                        words_count(totals.parameters).text);
    } else {
        const struct quench_module *module = quench_model_module(outline->model, node);
        int fused = count_fused(outline, module);
        y = canvas_fact(canvas, y, "Shape", "%" PRId64 "×%" PRId64 ", %s params", module->rows,
                        module->columns, words_count(totals.parameters).text);
        if (module->source_scheme)
            y = canvas_fact(canvas, y, "Source", "%s", module->source_scheme);
        if (fused > 1 && !outline->gguf)
            y = canvas_fact(canvas, y, "Fused", "moves with %s",
                            words_plural(fused - 1, "other").text);
    }
    if (outline->plan) {
        struct type_shares types = outline_types(outline, node);
        y = canvas_fact(canvas, y, "Scheme", "%s",
                        totals.scheme ? totals.scheme : types_in_words(&types, 80).text);
        if (!totals.bytes && !outline_group(outline, node) &&
            quench_model_module(outline->model, node)->tied)
            y = canvas_fact(canvas, y, "Size", "none: tied to the embedding");
        else
            y = canvas_fact(canvas, y, "Size", "%s, %.2f bits/weight",
                            words_size(totals.bytes).text, totals_bits(&totals));
        y = draw_rule(app, canvas, y, totals.rule);
    }
    if (totals.probed_parameters)
        y = canvas_fact(canvas, y, "KL", "%s; %.2f× as sensitive", words_figure(totals.kl).text,
                        outline_sensitivity(outline, &totals));
    if (totals.hessian_bytes)
        y = canvas_fact(canvas, y, "Hessian", "%s%s", totals.modules > 1 ? "up to " : "",
                        words_size(totals.hessian_bytes).text);
    if (totals.error_count)
        y = canvas_fact(
            canvas, y, totals.modules > 1 ? "Mean error" : "Error", "%s in run %" PRId64,
            words_figure(totals.error_sum / totals.error_count).text, app->history.measured);
    if (!isnan(outline_similarity(outline, node)))
        y = canvas_fact(canvas, y, "Cosine", "%.4f, input to output",
                        outline_similarity(outline, node));
    return y;
}

static void draw_statistics(struct canvas canvas, const struct quench_weight_stats *stats)
{
    int y = canvas_wrap(canvas, 0, 0, STYLE_PLAIN,
                        words_of("mean %s  sd %s  kurtosis %s", words_figure(stats->mean).text,
                                 words_figure(stats->deviation).text,
                                 words_figure(stats->kurtosis).text)
                            .text);
    if (stats->non_finite)
        canvas_print(canvas, 0, y++, STYLE_BAD, "✗ %" PRId64 " are NaN or infinite",
                     stats->non_finite);
    int merged = 1;
    while (merged < QUENCH_HISTOGRAM_BINS && QUENCH_HISTOGRAM_BINS / merged > canvas.area.width)
        merged *= 2;
    double counts[QUENCH_HISTOGRAM_BINS] = {0};
    for (int bin = 0; bin < QUENCH_HISTOGRAM_BINS; bin++)
        counts[bin / merged] += (double)stats->histogram[bin];
    struct words low = words_figure(stats->min), high = words_figure(stats->max);
    struct bar_plot plot = {counts, QUENCH_HISTOGRAM_BINS / merged, NULL, low.text, high.text, -1,
                            0};
    plot_bars(canvas_part(canvas, 0, y, canvas.area.width,
                          smaller(canvas.area.height - y, TALLEST_HISTOGRAM)),
              &plot);
}

static void draw_weights(struct app *app, struct canvas canvas, int node)
{
    if (outline_group(&app->outline, node)) {
        struct type_shares types = outline_types(&app->outline, node);
        types_draw(canvas, 0, "Its bytes by type", &types);
        return;
    }
    if (!quench_model_info(app->loader.model)->has_weights) {
        canvas_wrap(canvas, 0, 0, STYLE_FAINT,
                    "The weights are not on this machine; the plan is made from config.json.");
        return;
    }
    const struct statistics *statistics = loader_statistics(&app->loader, node);
    if (!statistics)
        canvas_put(canvas, 0, 0, STYLE_FAINT, "Reading the weights…");
    else if (statistics->task.status != QUENCH_OK)
        canvas_wrap(canvas, 0, 0, STYLE_BAD, statistics->task.error.message);
    else
        draw_statistics(canvas, &statistics->stats);
}

void detail_draw(struct app *app, const struct split_layout *split)
{
    const struct outline *outline = &app->outline;
    int node = outline->selected;
    char *path = outline_path(outline, node);
    struct canvas canvas = view_begin_detail(
        split,
        outline_group(outline, node) ? path : quench_model_module(outline->model, node)->name);
    int width = canvas.area.width, height = canvas.area.height;
    free(path);
    if (split->beside || width < TWO_COLUMNS) {
        int y = draw_facts(app, canvas, node) + 1;
        struct type_shares all = outline_types(outline, outline->module_count);
        if (split->beside && height - y >= 2 * all.count + 14) {
            height -= all.count + 3;
            types_draw(canvas, height + 1, "Bytes by type, in all", &all);
        }
        y = split->beside && !outline_group(outline, node) ? canvas_heading(canvas, y, "Weights")
                                                           : y;
        draw_weights(app, canvas_part(canvas, 0, y, width, height - y), node);
    } else {
        draw_facts(app, canvas_part(canvas, 0, 0, width / 2 - 1, height), node);
        draw_weights(app, canvas_part(canvas, width / 2, 0, width, height), node);
    }
}
