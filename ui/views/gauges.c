/* The prediction, always in view: totals, gauges against budgets, and what the last edit did. */
#include <math.h>

#include "ui/app.h"

enum { LABEL_WIDTH = 9, FIGURES_WIDTH = 21, WIDE = 150, TALL = 30 };

struct gauge {
    struct words label;
    int64_t used, budget;
    const char *idle; /* shown in place of figures when it does not apply */
};

static void draw_gauge(struct canvas line, const struct gauge *gauge)
{
    bool over = gauge->budget > 0 && gauge->used > gauge->budget;
    double fraction = gauge->budget > 0 ? (double)gauge->used / (double)gauge->budget : 0;
    int bar = line.area.width - LABEL_WIDTH - FIGURES_WIDTH, x = LABEL_WIDTH;
    canvas_put(line, 0, 0, over ? STYLE_BAD : STYLE_STRONG, gauge->label.text);
    if (gauge->idle) {
        canvas_put(line, x, 0, STYLE_FAINT, gauge->idle);
        return;
    }
    enum style style = over ? STYLE_BAD : fraction > 0.9 ? STYLE_WARNING : STYLE_GOOD;
    if (bar >= 4)
        x = canvas_bar(line, x, 0, bar - 1, style, fraction) + 1;
    x = canvas_put(line, x, 0, over ? STYLE_BAD : STYLE_PLAIN, words_size(gauge->used).text);
    if (gauge->budget > 0)
        canvas_print(line, x, 0, over ? STYLE_BAD : STYLE_FAINT, " %s %s", over ? ">" : "/",
                     words_size(gauge->budget).text);
}

static void draw_gauges(struct canvas canvas, const struct quench_plan_summary *plan)
{
    int cards = plan->card_count;
    struct gauge gauges[] = {
        {words_of("RAM"), plan->ram_peak_bytes, plan->ram_budget, NULL},
        {cards > 1 ? words_of("VRAM ×%d", cards) : words_of("VRAM"), plan->vram_peak_bytes,
         plan->vram_budget, cards ? NULL : "none: runs on the CPU"},
        {words_of("Hessians"), plan->hessian_peak_bytes,
         cards ? plan->vram_budget : plan->ram_budget,
         plan->hessian_peak_bytes ? NULL : "none are needed"},
        {words_of("Disk"), plan->output_disk_bytes, plan->disk_free_bytes, NULL},
    };
    int across = canvas.area.width + 2 >= WIDE ? 4 : 2, pitch = (canvas.area.width + 1) / across;
    int count = smaller(LENGTH(gauges), across * canvas.area.height);
    if (count < LENGTH(gauges))
        gauges[1] = gauges[3];
    for (int i = 0; i < count; i++)
        draw_gauge(canvas_part(canvas, i % across * pitch, i / across, pitch - 1, 1), &gauges[i]);
}

static void draw_totals(struct canvas line, const struct quench_plan *plan, double kl, bool alone)
{
    const struct quench_plan_summary *summary = quench_plan_summary(plan);
    const struct quench_note *note;
    int warnings = 0;
    for (int i = 0; (note = quench_plan_note(plan, i)); i++)
        warnings += note->severity == QUENCH_WARNING;
    if (warnings && line.area.width >= 70)
        line.area.width = canvas_put_right(
            line, 0, STYLE_WARNING,
            words_of(" ! %s in Plan ", words_plural(warnings, "warning").text).text);
    bool brief = line.area.width < (isnan(kl) ? 72 : 86);
    int x = canvas_put(line, 1, 0, summary->fits && summary->disk_fits ? STYLE_GOOD : STYLE_BAD,
                       !summary->fits       ? " ✗ does not fit "
                       : summary->disk_fits ? " ✓ fits "
                                            : " ✗ disk too small ");
    if (alone)
        x = canvas_print(line, x, 0, STYLE_PLAIN, "RAM %s ",
                         words_size(summary->ram_peak_bytes).text);
    x = canvas_put(line, x, 0, STYLE_PLAIN, alone ? "· out " : "· output ");
    x = canvas_put(line, x, 0, STYLE_STRONG, words_size(summary->output_bytes).text);
    if (!isnan(kl))
        x = canvas_put(line, canvas_put(line, x, 0, STYLE_PLAIN, " · KL "), 0, STYLE_STRONG,
                       words_figure(kl).text);
    struct words figures[] = {
        words_of(" · %.2f bits%s", summary->bits_per_weight, brief ? "" : "/weight"),
        words_of(" · %s%s",
                 summary->token_basis == QUENCH_AT_MOST ? "up to "
                 : brief                                ? ""
                                                        : "about ",
                 words_duration(fmax(summary->seconds, 1)).text)};
    for (int i = 0; i < LENGTH(figures); i++)
        if (x + canvas_text_width(figures[i].text) <= line.area.width)
            x = canvas_put(line, x, 0, STYLE_PLAIN, figures[i].text);
    canvas_fill(line, x, 0, 1, STYLE_PLAIN, " ");
}

static int draw_size_change(struct canvas line, int x, const char *label, int64_t bytes)
{
    if (!bytes)
        return x;
    return canvas_print(line, x, 0, bytes > 0 ? STYLE_WARNING : STYLE_GOOD, "%s %s  ", label,
                        words_size_change(bytes).text);
}

static void draw_change(struct canvas line, const struct draft *draft)
{
    bool trial = draft->trial_plan;
    struct cost before = trial ? draft_cost(draft, draft->plan) : draft->before;
    struct cost now = draft_cost(draft, draft_shown_plan(draft));
    canvas_put(line, 0, 0, STYLE_STRONG, trial ? "If added" : "Edit");
    if (!trial && !draft->change) {
        canvas_put(line, LABEL_WIDTH, 0, STYLE_FAINT, "none yet; what each one costs shows here");
        return;
    }
    struct quench_error refusal;
    if (trial && quench_plan_check(draft->trial_plan, &refusal) == QUENCH_BAD_INPUT)
        canvas_wrap(line, LABEL_WIDTH, 0, STYLE_FAINT, refusal.message);
    int x = LABEL_WIDTH;
    if (before.known && now.known) {
        /* A count of the tokens that came meanwhile is no cost of the edit. */
        bool alike = before.token_basis == now.token_basis;
        double slower = alike ? now.seconds - before.seconds : 0;
        x = draw_size_change(line, x, "output", now.output_bytes - before.output_bytes);
        if (before.kl > 0 && fabs(now.kl / before.kl - 1) >= 0.0005)
            x = canvas_print(line, x, 0, now.kl > before.kl ? STYLE_WARNING : STYLE_GOOD,
                             "KL %+.1f%%  ", 100 * (now.kl / before.kl - 1));
        x = draw_size_change(line, x, "RAM", alike ? now.ram_bytes - before.ram_bytes : 0);
        x = draw_size_change(line, x, "VRAM", alike ? now.vram_bytes - before.vram_bytes : 0);
        if (fabs(slower) >= fmax(1, before.seconds / 100))
            x = canvas_print(line, x, 0, slower > 0 ? STYLE_WARNING : STYLE_GOOD, "time %c%s  ",
                             slower > 0 ? '+' : '-', words_duration(fabs(slower)).text);
        if (x == LABEL_WIDTH && alike)
            x = canvas_put(line, x, 0, STYLE_PLAIN, "costs the same  ");
    }
    if (!trial)
        canvas_put(line, x, 0, STYLE_FAINT, draft->change);
}

/* A rule that is half typed is mostly refused, and then the recipe's own figures stay. */
static const struct quench_plan *gauged_plan(const struct draft *draft)
{
    struct quench_error refusal;
    return draft->trial_plan && quench_plan_check(draft->trial_plan, &refusal) != QUENCH_BAD_INPUT
               ? draft->trial_plan
               : draft->plan;
}

static int wrapped_rows(const char *text, int width)
{
    return canvas_wrap(canvas_of((struct rect){.width = width}), 0, 0, STYLE_PLAIN, text);
}

static int change_rows(const struct draft *draft, int width)
{
    struct quench_error refusal;
    return draft->trial_plan && quench_plan_check(draft->trial_plan, &refusal) == QUENCH_BAD_INPUT
               ? smaller(wrapped_rows(refusal.message, width - 2 - LABEL_WIDTH), 3)
               : 1;
}

int gauges_height(const struct app *app, struct rect screen)
{
    const struct quench_plan *plan = gauged_plan(&app->draft);
    struct quench_error fault = app->draft.problem;
    int rows = VIEWS[app->view]->gauge_rows;
    if (!app->loader.model || !rows)
        return 1;
    if (!plan || quench_plan_check(plan, &fault) == QUENCH_BAD_INPUT)
        rows = 1 + wrapped_rows(fault.message, screen.width - 2);
    else if (screen.height >= TALL || (rows > 1 && quench_plan_summary(plan)->card_count))
        rows = screen.width >= WIDE ? 2 : 3;
    return rows + change_rows(&app->draft, screen.width);
}

void gauges_draw(struct app *app, struct canvas canvas)
{
    const struct quench_plan *plan = gauged_plan(&app->draft);
    int height = canvas.area.height;
    canvas_fill(canvas, 0, 0, canvas.area.width, STYLE_FAINT, "─");
    struct canvas below = canvas_part(canvas, 1, 1, canvas.area.width - 2, height - 1);
    if (!plan) {
        if (app->loader.model) {
            canvas_put(canvas, 1, 0, STYLE_BAD, " ✗ no plan; u undoes the last edit ");
            canvas_wrap(below, 0, 0, STYLE_PLAIN, app->draft.problem.message);
        }
        return;
    }
    /* The figures of a refused recipe would be those of some other one. */
    struct quench_error refusal;
    int last = smaller(change_rows(&app->draft, canvas.area.width), height - 1);
    struct canvas middle = canvas_part(below, 0, 0, below.area.width, height - 1 - last);
    bool refused = quench_plan_check(plan, &refusal) == QUENCH_BAD_INPUT;
    if (refused)
        canvas_put(canvas, 1, 0, STYLE_BAD, " ✗ cannot run; Plan (4) has all causes ");
    else
        draw_totals(canvas, plan, draft_cost(&app->draft, plan).kl,
                    height == 1 && VIEWS[app->view]->gauge_rows);
    if (height == 1)
        return;
    if (refused)
        canvas_wrap(middle, 0, 0, STYLE_BAD, refusal.message);
    else
        draw_gauges(middle, quench_plan_summary(plan));
    draw_change(canvas_part(below, 0, height - 1 - last, below.area.width, last), &app->draft);
}
