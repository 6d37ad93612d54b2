/* The plan in full: its refusals, warnings and memory, and what to change when it does not fit. */
#include <inttypes.h>
#include <math.h>

#include "ui/app.h"
#include "ui/screen/plot.h"
#include "ui/state/serving.h"

static const char *const USES[QUENCH_USE_COUNT] = {"Weights", "Hessians", "Activations",
                                                   "Workspace", "Overhead"};

static int draw_remedy(struct canvas page, int y, const char *text)
{
    canvas_put(page, 2, y, STYLE_ACCENT, "→");
    return canvas_wrap(page, 4, y, STYLE_PLAIN, text);
}

static int draw_remedies(struct canvas page, int y, const struct quench_plan_summary *plan)
{
    const int64_t *use = plan->worst.by_use, mib = 1 << 20;
    if (plan->min_ram_bytes > plan->ram_budget)
        y = draw_remedy(page, y,
                        words_of("In Settings (3), raise max-ram to %" PRId64 "M or more.",
                                 (plan->min_ram_bytes + mib - 1) / mib)
                            .text);
    if (plan->card_count && plan->vram_peak_bytes > plan->vram_budget)
        y = draw_remedy(page, y, "In Settings (3), raise max-vram, or set device to cpu.");
    if (use[QUENCH_USE_ACTIVATIONS] * 5 > plan->worst.total)
        y = draw_remedy(page, y, "Lower seq-len: activations grow with it.");
    if (plan->hessian_peak_bytes)
        y = draw_remedy(page, y,
                        "Ignore the modules with the largest Hessians, or use method rtn.");
    if (plan->threads > 1 && use[QUENCH_USE_WORKSPACE] * 5 > plan->worst.total)
        y = draw_remedy(page, y, "Use fewer threads: each has a workspace.");
    return y;
}

static int draw_notes(struct canvas page, int y, const struct quench_plan *plan,
                      enum quench_severity severity)
{
    static const char *const SIGNS[] = {"·", "!", "✗"};
    static const enum style STYLES[] = {STYLE_PLAIN, STYLE_WARNING, STYLE_BAD};
    const struct quench_note *note;
    for (int i = 0; (note = quench_plan_note(plan, i)); i++) {
        if (note->severity == severity) {
            canvas_put(page, 0, y, STYLES[severity], SIGNS[severity]);
            y = canvas_wrap(page, 2, y, STYLES[severity], note->text);
        }
    }
    return y;
}

static int draw_problems(struct canvas page, const struct quench_plan *plan)
{
    const struct quench_plan_summary *summary = quench_plan_summary(plan);
    int y = draw_notes(page, 0, plan, QUENCH_REFUSAL);
    if (!summary->fits) {
        canvas_put(page, 0, y, STYLE_BAD, "✗ This does not fit. To make it fit:");
        y = draw_remedies(page, y + 1, summary);
    }
    return draw_notes(page, y, plan, QUENCH_WARNING);
}

static int draw_plot(const struct app *app, struct canvas page, int y, int height)
{
    const struct quench_plan *plan = draft_shown_plan(&app->draft);
    const struct quench_plan_summary *summary = quench_plan_summary(plan);
    int layers = quench_model_info(app->loader.model)->layer_count;
    double *totals = ALLOCATE(double, layers);
    double least = INFINITY, most = 0;
    for (int layer = 0; layer < layers; layer++) {
        totals[layer] = (double)quench_plan_layer(plan, layer)->total;
        least = fmin(least, totals[layer]);
        most = fmax(most, totals[layer]);
    }
    const char *title = summary->card_count ? "VRAM by layer" : "RAM by layer";
    if (least > 0.9 * most) { /* bars would be one solid block */
        free(totals);
        return canvas_wrap(page, 0, y, STYLE_FAINT,
                           words_of("%s is level: %s at most", title, words_size(most).text).text);
    }
    struct words last = words_of("%d", layers - 1);
    struct bar_plot plot = {
        .values = totals,
        .count = layers,
        .label = words_size,
        .first = "layer 0",
        .last = last.text,
        .highlight = summary->worst_layer,
        .limit = (double)(summary->card_count ? summary->vram_budget : summary->ram_budget),
    };
    y = canvas_heading(page, y, title);
    plot_bars(canvas_part(page, 0, y, page.area.width, height), &plot);
    free(totals);
    return y + height;
}

static int draw_cards(struct canvas page, int y, const struct quench_plan *plan)
{
    y = canvas_heading(page, y, "Cards");
    for (int i = 0; i < quench_plan_summary(plan)->card_count; i++, y++) {
        struct quench_card_plan card = quench_plan_card(plan, i);
        bool over = card.vram_peak_bytes > card.vram_budget;
        canvas_put(page, 0, y, STYLE_FAINT, card.device);
        int x = canvas_print(page, 12, y, over ? STYLE_BAD : STYLE_PLAIN, "%10s %s %-10s ",
                             words_size(card.vram_peak_bytes).text, over ? ">" : "/",
                             words_size(card.vram_budget).text);
        canvas_bar(page, x, y, smaller(page.area.width - x, 62), over ? STYLE_BAD : STYLE_GOOD,
                   over ? 1 : (double)card.vram_peak_bytes / (double)card.vram_budget);
    }
    return y;
}

static int draw_worst(struct canvas page, int y, const struct quench_plan_summary *plan)
{
    const struct quench_memory *worst = &plan->worst;
    struct words where = plan->worst_layer < 0 ? words_of("outside the layers")
                                               : words_of("in layer %d", plan->worst_layer);
    char *title = must_format("The peak: %s %s, %s", words_size(worst->total).text, where.text,
                              worst->phase ? worst->phase : "");
    y = canvas_heading(page, y, title);
    free(title);
    for (int use = 0; use < QUENCH_USE_COUNT; use++, y++) {
        double share = worst->total ? (double)worst->by_use[use] / (double)worst->total : 0;
        canvas_put(page, 0, y, STYLE_FAINT, USES[use]);
        int x = canvas_print(page, 12, y, STYLE_PLAIN, "%10s %3.0f%% ",
                             words_size(worst->by_use[use]).text, 100 * share);
        canvas_bar(page, x, y, smaller(page.area.width - x, 70), theme_series_style(use), share);
    }
    return y;
}

static int draw_facts(struct canvas page, int y, const struct quench_plan_summary *plan)
{
    y = canvas_heading(page, y, "The plan");
    if (plan->calibrated)
        y = canvas_fact(page, y, "Tokens", "%s%" PRId64 " of the %" PRId64 " asked for",
                        plan->token_basis == QUENCH_COUNTED   ? ""
                        : plan->token_basis == QUENCH_AT_MOST ? "at most "
                                                              : "about ",
                        plan->calibration_tokens, plan->tokens_asked);
    y = canvas_fact(page, y, "Strategy", "%s", plan->strategy);
    y = canvas_fact(page, y, "Least RAM", "%s; a smaller budget is slower, with the same result",
                    words_size(plan->min_ram_bytes).text);
    if (plan->hessian_peak_bytes)
        y = canvas_fact(page, y, "Hessians", "%s at most; one for each module would need %s",
                        words_size(plan->hessian_peak_bytes).text,
                        words_size(plan->hessian_per_module_bytes).text);
    return canvas_fact(page, y, "Disk", "%s, of which output %s and scratch %s",
                       words_size(plan->disk_bytes).text, words_size(plan->output_bytes).text,
                       words_size(plan->scratch_bytes).text);
}

static int draw_serving(const struct app *app, struct canvas page, int y)
{
    const struct quench_plan *plan = draft_shown_plan(&app->draft);
    if (strcmp(quench_plan_summary(plan)->format, "imatrix") == 0)
        return y;
    struct text_list lines = serving_lines(plan);
    char *command = serving_command(app->loader.model, plan,
                                    draft_setup(&app->draft)->settings[SETTING_OUTPUT]);
    y = canvas_heading(page, y, "To serve");
    for (int i = 0; i < lines.count; i += 2)
        y = canvas_fact(page, y, lines.items[i], "%s", lines.items[i + 1]);
    if (*command)
        y = canvas_wrap(page, canvas_put(page, 0, y, STYLE_KEY, "$ "), y, STYLE_PLAIN, command);
    text_list_free(&lines);
    free(command);
    return y;
}

static void draw(struct app *app, struct canvas canvas)
{
    const struct quench_plan *plan = draft_shown_plan(&app->draft);
    if (!plan) {
        canvas_notice(canvas, "There is no plan", app->draft.problem.message);
        return;
    }
    struct canvas page = page_begin(app, canvas);
    int tall = canvas.area.height >= 30;
    int y = draw_problems(page, plan);
    if (app->draft.text_fault) {
        canvas_put(page, 0, y, STYLE_WARNING, "!");
        y = canvas_wrap(page, 2, y, STYLE_WARNING, app->draft.text_fault);
    }
    if (!draft_cost(&app->draft, plan).known) {
        page_end(app, canvas, y);
        return;
    }
    int height = clamp(canvas.area.height - y - (tall ? 18 : 10), 5, 12);
    y = draw_serving(app, page, y);
    y = draw_worst(page, y + tall, quench_plan_summary(plan));
    y = draw_plot(app, page, y + tall, height);
    if (quench_plan_summary(plan)->card_count > 1)
        y = draw_cards(page, y + tall, plan);
    y = draw_facts(page, y + tall, quench_plan_summary(plan));
    page_end(app, canvas, draw_notes(page, y, plan, QUENCH_NOTE));
}

const struct view MEMORY_VIEW = {
    .title = "Plan",
    .footer = "run set undo redo save command",
    .draw = draw,
    .needs_model = true,
    .gauge_rows = 2,
};
