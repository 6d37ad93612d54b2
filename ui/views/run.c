/* One run as it goes, or as it went. */
#include <inttypes.h>
#include <math.h>

#include "ui/app.h"
#include "ui/screen/plot.h"

enum { VALUE_X = 12 };

struct quench_run run_view_live(const struct app *app, const struct quench_run *run)
{
    struct quench_run live = *run;
    const struct quench_event *progress = &app->runner.progress;
    if (!runner_holds(app, run->id))
        return live;
    live.status = QUENCH_RUN_RUNNING;
    live.phase = app->runner.stopping ? "pausing" : progress->text;
    live.fraction = progress->fraction;
    live.seconds = app->runner.earlier_seconds + clock_seconds() - app->runner.started;
    live.seconds_left = progress->seconds_left;
    live.layers_done = progress->layers_done;
    if (progress->ram_peak_bytes > live.ram_peak_bytes)
        live.ram_peak_bytes = progress->ram_peak_bytes;
    return live;
}

enum style run_view_style(enum quench_run_status status)
{
    static const enum style STYLES[] = {
        [QUENCH_RUN_QUEUED] = STYLE_PLAIN,        [QUENCH_RUN_RUNNING] = STYLE_ACCENT,
        [QUENCH_RUN_INTERRUPTED] = STYLE_WARNING, [QUENCH_RUN_FAILED] = STYLE_BAD,
        [QUENCH_RUN_CANCELLED] = STYLE_FAINT,     [QUENCH_RUN_DONE] = STYLE_GOOD,
    };
    return STYLES[status];
}

struct words run_view_short_name(const struct quench_run *run)
{
    const char *name = run->name[0] ? run->name : text_after_last(run->output, '/');
    const char *model = text_after_last(run->model, '/'), *extension = strstr(name, ".gguf");
    size_t length = strlen(model);
    if (strncasecmp(name, model, length) == 0 && name[length] && strchr("-_.", name[length]) &&
        name + length != extension)
        name += length + 1;
    return words_of("%.*s", extension ? (int)(extension - name) : 90, name);
}

struct words run_view_name(const struct quench_run *run)
{
    return words_of("%" PRId64 " (%.36s)", run->id, run_view_short_name(run).text);
}

int run_view_evaluations(struct canvas page, int y, const struct quench_run *run)
{
    for (int i = 0; i < run->evaluation_count; i++) {
        const struct quench_evaluation *score = &run->evaluations[i];
        y = canvas_fact(page, y, i ? "" : "Quality",
                        "KL %s ±%s, perplexity %.2f ±%s from %.2f, top token %.1f%%, on %s%s",
                        words_figure(score->kl_mean).text, words_figure(score->kl_error).text,
                        score->perplexity, words_figure(score->perplexity_error).text,
                        score->reference_perplexity, 100 * score->top1_agreement, score->text,
                        score->overlaps ? ", which overlaps the calibration text" : "");
        char kinds[160] = "";
        for (enum quench_text_kind kind = 0; kind < QUENCH_TEXT_KINDS; kind++)
            if (score->kinds[kind].tokens)
                snprintf(strchr(kinds, 0), sizeof kinds / QUENCH_TEXT_KINDS, "%s %s %.12s",
                         *kinds ? "," : "KL on", quench_text_kind_name(kind),
                         words_figure(score->kinds[kind].kl_mean).text);
        if (*kinds)
            y = canvas_fact(page, y, "", "%s", kinds);
    }
    return y;
}

int run_view_worst(struct canvas page, int y, const struct quench_evaluation *score)
{
    for (int i = 0; i < QUENCH_WORST_TOKENS && score->worst[i].position; i++, y += 2) {
        const struct quench_divergence *worst = &score->worst[i];
        struct words token = words_of("[%.60s]", words_escaped(worst->token).text);
        int room = page.area.width - canvas_text_width(token.text);
        canvas_print(page, 0, y, STYLE_FAINT, "KL %s", words_figure(worst->kl).text);
        int x = canvas_put_end(canvas_part(page, 0, y, room, 1), VALUE_X, 0, STYLE_PLAIN,
                               words_escaped(worst->context).text);
        canvas_put(page, x, y, STYLE_ACCENT, token.text);
        canvas_print(page, VALUE_X, y + 1, STYLE_FAINT, "the original expects \"%s\", this \"%s\"",
                     words_escaped(worst->reference_top).text, words_escaped(worst->top).text);
    }
    return y;
}

static int draw_progress(struct canvas page, int y, const char *label, enum style style,
                         double fraction, double seconds_left)
{
    struct words figures = words_of(" %3.0f%%", floor(100 * fraction));
    if (seconds_left >= 0)
        figures = words_of("%s, %s left", figures.text, words_duration(seconds_left).text);
    canvas_put(page, 0, y, style, label);
    int width = smaller(page.area.width - VALUE_X - 20, 100);
    canvas_put(page, canvas_bar(page, VALUE_X, y, width, style, fraction), y, STYLE_STRONG,
               figures.text);
    return y + 1;
}

static int draw_status(const struct app *app, struct canvas page, const struct quench_run *run)
{
    bool running = run->status == QUENCH_RUN_RUNNING;
    char *title =
        must_format("Run %s · %s%s", run_view_name(run).text,
                    words_recipe(run->method, run->scheme_label, run->format).text,
                    running && !runner_holds(app, run->id) ? " · in another process" : "");
    int y = canvas_heading(page, 0, title);
    free(title);
    y = draw_progress(page, y, words_run_status(run), run_view_style(run->status),
                      run->status == QUENCH_RUN_DONE ? 1 : run->fraction,
                      running ? run->seconds_left : -1);
    if (!running && run->message[0])
        y = canvas_fact(page, y, "Why", "%s", run->message);
    canvas_put(page, 0, y, STYLE_FAINT, "Layers");
    int x =
        canvas_print(page, VALUE_X, y, STYLE_PLAIN, "%d of %d", run->layers_done, run->layer_count);
    if (run->layers_reused)
        x = canvas_print(page, x, y, STYLE_GOOD, ", %d reused", run->layers_reused);
    if (running)
        canvas_print(page, x, y, STYLE_FAINT, " · %s", run->phase);
    if (!run->ram_peak_bytes) /* not yet begun, or another tool's */
        return run->predicted_seconds > 0 ? canvas_fact(page, y + 1, "Time", "up to %s",
                                                        words_duration(run->predicted_seconds).text)
                                          : y + 1;
    int converted = run->layers_done - run->layers_reused;
    struct words rate = {""};
    if (converted > 0)
        rate = words_of(", %s a layer", words_duration(run->seconds / converted).text);
    return canvas_fact(page, y + 1, "Time", "%s%s; predicted %s", words_duration(run->seconds).text,
                       rate.text, words_duration(run->predicted_seconds).text);
}

static int draw_memory(const struct app *app, struct canvas page, int y,
                       const struct quench_run *run)
{
    struct words now = {""};
    if (runner_holds(app, run->id) && app->runner.progress.ram_bytes)
        now = words_of(", now %s", words_size(app->runner.progress.ram_bytes).text);
    if (!run->ram_peak_bytes)
        return run->predicted_ram_bytes ? canvas_fact(page, y, "RAM", "up to %s",
                                                      words_size(run->predicted_ram_bytes).text)
                                        : y;
    return canvas_fact(page, y, "RAM", "peak %s%s; predicted %s",
                       words_size(run->ram_peak_bytes).text, now.text,
                       words_size(run->predicted_ram_bytes).text);
}

static int draw_outcome(const struct app *app, struct canvas page, int y,
                        const struct quench_run *run)
{
    const struct runner *runner = &app->runner;
    canvas_put(page, 0, y, STYLE_FAINT, "Output");
    int x = canvas_print(
        page, VALUE_X, y, STYLE_PLAIN, "%s%s · ", words_size(run->output_bytes).text,
        strcmp(run->format, "imatrix") ? words_of(", %.2f bits/weight", run->bits_per_weight).text
                                       : "");
    canvas_put_end(page, x, y++, STYLE_PLAIN, run->output);
    if (runner_evaluates(runner, run->id))
        y = draw_progress(page, y, "evaluating", STYLE_ACCENT, runner->progress.fraction,
                          runner->progress.seconds_left);
    y = run_view_evaluations(page, y, run);
    if (run->note[0])
        y = canvas_fact(page, y, "Note", "%s", run->note);
    if (!runner->queued)
        return y;
    canvas_put(page, 0, y, STYLE_FAINT, runner->job ? "Queue" : "Queue, held");
    x = VALUE_X;
    for (int i = 0; i < runner->queued; i++)
        x = canvas_print(page, x, y, STYLE_PLAIN, "%s%s %s", i ? ", " : "",
                         runner->queue[i].evaluation ? "evaluation of" : "run",
                         runner->queue[i].run ? words_of("%" PRId64, runner->queue[i].run).text
                                              : text_after_last(runner->queue[i].rival, '/'));
    return y + 1;
}

static int draw_errors(struct canvas page, int y, int height,
                       const struct quench_run_detail *detail)
{
    int layers = detail->run.layer_count, worst = -1;
    const double *means = detail->layer_errors;
    for (int layer = 0; layer < layers; layer++)
        if (means[layer] > (worst < 0 ? 0 : means[worst]))
            worst = layer;
    struct words last = words_of("%d", layers - 1);
    struct bar_plot plot = {means, layers, words_figure, "layer 0", last.text, worst, 0};
    if (worst >= 0) {
        y = canvas_heading(
            page, y,
            words_of("Mean %s error by layer · worst in layer %d", detail->error_kind, worst).text);
        plot_bars(canvas_part(page, 0, y, page.area.width, height), &plot);
        y += height;
    }
    return y;
}

static int draw_results(struct canvas page, int y, int room, const struct quench_run_detail *detail)
{
    int warnings = detail->warning_count, roomy = room >= 30;
    if (warnings) {
        canvas_put(page, 0, y, STYLE_WARNING, words_plural(warnings, "warning").text);
        canvas_put(page, VALUE_X, y++, STYLE_WARNING, detail->warnings[warnings - 1]);
    }
    y = draw_errors(page, y + roomy, clamp(room - y - 1 - 10 * roomy, 5, 24), detail);
    if (warnings)
        y = canvas_heading(page, y + roomy, "Warnings");
    for (int i = 0; i < warnings; i++) {
        canvas_put(page, 0, y, STYLE_WARNING, "!");
        y = canvas_wrap(page, 2, y, STYLE_PLAIN, detail->warnings[i]);
    }
    if (detail->run.evaluation.worst->position)
        y = run_view_worst(page, canvas_heading(page, y + roomy, "Where it diverges most"),
                           &detail->run.evaluation);
    if (detail->timing_count && detail->run.status == QUENCH_RUN_DONE) {
        y = canvas_heading(page, y + roomy, "Where the time went");
        for (int i = 0; i < detail->timing_count; i++)
            canvas_print(page, 0, y++, STYLE_PLAIN, "%8s  %s",
                         words_duration(detail->timings[i].seconds).text, detail->timings[i].phase);
    }
    return y;
}

static void draw(struct app *app, struct canvas canvas)
{
    const struct history *history = &app->history;
    const struct quench_run *stored = history_find(history, history->watched);
    if (!stored) {
        canvas_notice(canvas, "Nothing has run yet",
                      app->loader.model
                          ? "Press r to run the recipe. You can browse and edit while it goes."
                          : "Press o to open a model.");
        return;
    }
    struct quench_run run = run_view_live(app, stored);
    struct canvas page = page_begin(app, canvas);
    int y =
        draw_outcome(app, page, draw_memory(app, page, draw_status(app, page, &run), &run), &run);
    if (history->detail && history->detail->run.id == run.id)
        y = draw_results(page, y, canvas.area.height, history->detail);
    page_end(app, canvas, y);
}

const struct view RUN_VIEW = {
    .title = "Run",
    .footer = "pause resume cancel evaluate run compare fork rename",
    .draw = draw,
    .enter = history_refresh,
};
