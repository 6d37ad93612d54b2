/* Runs side by side, on several pages. The oldest is the one the others are judged against. */
#include <inttypes.h>
#include <math.h>

#include "ui/actions/actions.h"
#include "ui/views/table.h"

enum { LABEL_WIDTH = 18, MODULE_RUNS = 6 };

static const char *const PAGES[COMPARE_PAGE_COUNT] = {"Summary", "By layer",   "Modules",
                                                      "Experts", "Size vs KL", "Tokens"};

/* ---- Summary ---- */

enum measure {
    SIZE,
    TIME,
    RAM,
    PERPLEXITY,
    KL_MEAN,
    KL_MEDIAN,
    KL_P99,
    KL_P999,
    KL_MAX,
    AGREEMENT,
    KL_KINDS
};

static const char *const MEASURE_NAMES[KL_KINDS + QUENCH_TEXT_KINDS] = {
    "Size",        "Time",       "Peak RAM",   "Perplexity",    "KL mean",
    "KL median",   "KL 99%",     "KL 99.9%",   "KL maximum",    "Same top token",
    "KL on prose", "KL on chat", "KL on code", "KL, languages",
};

/* One figure of one run. `score` is NULL if it was not evaluated on the text in hand. */
struct figure {
    const struct quench_run *run;
    const struct quench_evaluation *score;
    double value; /* lower is better, so of a perplexity its gap to the reference's; or NaN */
    bool contends;
};

static struct figure figure_of(const struct quench_comparison *comparison, int index,
                               enum measure measure, int text)
{
    const struct quench_run *run = &comparison->runs[index]->run;
    const struct quench_evaluation *score =
        text < comparison->text_count
            ? quench_run_evaluation(run, comparison->texts[text].fingerprint)
            : NULL;
    struct figure figure = {run, score, NAN, false};
    if (measure == SIZE) {
        figure.value = (double)run->output_bytes;
        figure.contends = comparison->one_source;
    } else if (measure < PERPLEXITY && run->ram_peak_bytes) {
        figure.value = measure == TIME ? run->seconds : (double)run->ram_peak_bytes;
        figure.contends = run->status == QUENCH_RUN_DONE && !run->layers_reused;
    } else if (measure >= PERPLEXITY && score) {
        figure.value = measure >= KL_KINDS
                           ? score->kinds[measure - KL_KINDS].kl_mean
                           : (double[]){fabs(log(score->perplexity / score->reference_perplexity)),
                                        score->kl_mean,
                                        score->kl_median,
                                        score->kl_p99,
                                        score->kl_p999,
                                        score->kl_max,
                                        -score->top1_agreement}[measure - PERPLEXITY];
        figure.contends = comparison->one_source && !score->overlaps;
    }
    return figure;
}

static struct words measure_words(struct figure figure, enum measure measure)
{
    const struct quench_run *run = figure.run;
    double value = figure.value;
    if (isnan(value) || (measure >= PERPLEXITY && !figure.score))
        return words_of(measure == PERPLEXITY ? "e evaluates" : "–");
    switch (measure) {
    case SIZE:
        return words_of("%s, %.2f bits", words_size(value).text, run->bits_per_weight);
    case TIME:
        return run->layers_reused
                   ? words_of("%s, %d reused", words_duration(value).text, run->layers_reused)
                   : words_duration(value);
    case RAM:
        return words_size(value);
    case PERPLEXITY:
        return words_of("%.3f (%+.1f%%)", figure.score->perplexity,
                        100 * (figure.score->perplexity / figure.score->reference_perplexity - 1));
    case KL_MEAN:
        return words_of("%s ±%s%s", words_figure(value).text,
                        words_figure(figure.score->kl_error).text,
                        figure.score->overlaps ? ", calibrated on it" : "");
    case AGREEMENT:
        return words_of("%.1f%%", -100 * value);
    default:
        return words_figure(value);
    }
}

static struct canvas run_column(struct canvas page, int run, int runs, int y)
{
    int pitch = clamp((page.area.width - LABEL_WIDTH) / runs, 10, 36);
    return canvas_part(page, LABEL_WIDTH + 1 + run * pitch, y, pitch - 1, 1);
}

static void draw_measure(struct canvas page, int y, const struct quench_comparison *comparison,
                         enum measure measure, int text)
{
    int runs = comparison->run_count;
    double best = NAN, worst = NAN;
    for (int i = 0; i < runs; i++) {
        struct figure figure = figure_of(comparison, i, measure, text);
        best = figure.contends ? fmin(best, figure.value) : best;
        worst = figure.contends ? fmax(worst, figure.value) : worst;
    }
    canvas_put(page, 0, y, STYLE_FAINT, MEASURE_NAMES[measure]);
    for (int i = 0; i < runs; i++) {
        struct figure figure = figure_of(comparison, i, measure, text);
        bool wins = figure.contends && figure.value == best && best < worst;
        struct canvas column = run_column(page, i, runs, y);
        struct words words = measure_words(figure, measure);
        const char *aside = strpbrk(words.text, ",(±"); /* which goes before the figure is cut */
        if (aside && !(figure.score && figure.score->overlaps) &&
            canvas_text_width(words.text) + 2 > column.area.width)
            words.text[aside - words.text] = '\0';
        canvas_print(column, 0, 0,
                     wins                  ? STYLE_GOOD
                     : isnan(figure.value) ? STYLE_FAINT
                                           : STYLE_PLAIN,
                     "%s %s", wins ? "✓" : " ", words.text);
    }
}

/* By pairing the same tokens. */
static void draw_pairing(struct canvas page, int y, const struct quench_comparison *comparison,
                         int text)
{
    uint64_t on = comparison->texts[text].fingerprint;
    const struct quench_evaluation *first = quench_run_evaluation(&comparison->runs[0]->run, on);
    canvas_print(page, 0, y, STYLE_FAINT, "KL against run %" PRId64, comparison->runs[0]->run.id);
    for (int i = 1; i < comparison->run_count; i++) {
        const struct quench_evaluation *own = quench_run_evaluation(&comparison->runs[i]->run, on);
        struct quench_pairing pairing = quench_evaluation_pair(first, own);
        canvas_put(run_column(page, i, comparison->run_count, y), 2, 0,
                   !pairing.beyond_noise    ? STYLE_FAINT
                   : pairing.difference > 0 ? STYLE_WARNING
                                            : STYLE_GOOD,
                   words_pairing(first, own).text);
    }
}

static int draw_differences(struct canvas page, int y, const struct quench_comparison *comparison)
{
    y = canvas_heading(page, y,
                       comparison->difference_count ? "The recipes differ in"
                                                    : "The recipes are the same");
    for (int i = 0; i < comparison->difference_count; i++, y++) {
        const struct quench_difference *difference = &comparison->differences[i];
        y += canvas_put(page, 0, y, STYLE_FAINT, difference->key) > LABEL_WIDTH;
        for (int run = 0; run < comparison->run_count; run++) {
            const char *value = difference->values[run];
            canvas_put(run_column(page, run, comparison->run_count, y), 2, 0, STYLE_PLAIN,
                       value && *value ? value : "–");
        }
    }
    return y;
}

/* Outputs' names begin alike, so one that is too long loses its start. */
static void draw_name(struct canvas column, int index, const struct quench_run *run)
{
    enum style style = theme_series_style(index);
    struct words name = words_of("%s", *run->name ? run->name : text_after_last(run->output, '/'));
    char *extension = strstr(name.text, ".gguf");
    if (extension && !extension[strlen(".gguf")])
        *extension = '\0';
    int x =
        canvas_print(column, 0, 0, style, "%s %" PRId64 " ", theme_series_marker(index), run->id);
    canvas_put_end(column, x, 0, style, name.text);
}

static int draw_summary(struct canvas page, int room, const struct quench_comparison *comparison)
{
    int y = 0, runs = comparison->run_count, width = page.area.width;
    for (int i = 0; i < comparison->warning_count; i++) {
        canvas_put(page, 0, y, STYLE_WARNING, "!");
        y = canvas_wrap(page, 2, y, STYLE_WARNING, comparison->warnings[i]);
    }
    for (int i = 0; i < runs; i++)
        draw_name(run_column(page, i, runs, y), i, &comparison->runs[i]->run);
    for (int measure = 0; measure < PERPLEXITY; measure++)
        draw_measure(page, ++y, comparison, measure, 0);
    for (int text = 0; text < larger(1, comparison->text_count); text++) {
        if (comparison->text_count)
            canvas_print(page, 0, ++y, STYLE_STRONG, "On %s", comparison->texts[text].text);
        for (int measure = PERPLEXITY; measure < KL_KINDS; measure++) {
            draw_measure(page, ++y, comparison, measure, text);
            if (measure == KL_MEAN && comparison->text_count && comparison->one_source)
                draw_pairing(page, ++y, comparison, text);
        }
        for (int kind = 0; comparison->text_count && kind < QUENCH_TEXT_KINDS; kind++)
            if (comparison->texts[text].kinds[kind].tokens)
                draw_measure(page, ++y, comparison, KL_KINDS + kind, text);
    }
    y = draw_differences(page, y + 1 + (room >= 30), comparison);
    if (room - y < 16 || width < 120)
        return y;
    int height = smaller(room - y - 1, 28), half = width / 2;
    compare_plot_layers(canvas_part(page, 0, y + 1, half - 2, height), comparison);
    compare_plot_front(canvas_part(page, half + 1, y + 1, width, height), comparison);
    return y + 1 + height;
}

/* ---- Modules ---- */

static void fill_module(const struct app *app, int item, int column, struct table_cell *cell)
{
    const struct quench_comparison *comparison = app->history.comparison;
    int index = comparison->by_change[item];
    if (column == 0) {
        SET_TEXT(cell->text, "%s", comparison->modules[index].name);
        cell->is_path = true;
    } else if (column == 1) {
        double ratio = cell->key = comparison->modules[index].change;
        SET_TEXT(cell->text, "%s",
                 isnan(ratio)    ? "not comparable"
                 : isinf(ratio)  ? "from none"
                 : ratio > 1.005 ? words_of("%s× worse", words_figure(ratio).text).text
                 : ratio == 0    ? "to none"
                 : ratio < 0.995 ? words_of("%s× better", words_figure(1 / ratio).text).text
                                 : "same");
        cell->style = ratio > 1.005 ? STYLE_WARNING : ratio < 0.995 ? STYLE_GOOD : STYLE_FAINT;
    } else {
        cell->key = comparison->modules[index].errors[column - 2];
        const char *kind = comparison->modules[index].error_kinds[column - 2];
        bool marked = kind && isnan(comparison->modules[index].change);
        SET_TEXT(cell->text, "%s%s%s", marked ? kind : "", marked ? " " : "",
                 words_figure(cell->key).text);
    }
}

static void draw_modules(struct app *app, struct canvas canvas)
{
    static struct words titles[MODULE_RUNS];
    static struct column columns[MODULE_RUNS + 2] = {{"Module", 24, 30, 0, false},
                                                     {"Error", 15, 0, 0, true}};
    static struct table table = {columns, 0, 1, false, fill_module};
    const struct quench_comparison *comparison = app->history.comparison;
    int runs = smaller(comparison->run_count, MODULE_RUNS), count = comparison->module_count;
    bool any_unlike = count && isnan(comparison->modules[comparison->by_change[count - 1]].change);
    for (int i = 0; i < runs; i++) {
        titles[i] = words_of("Run %" PRId64, comparison->runs[i]->run.id);
        columns[i + 2] = (struct column){titles[i].text, 9, any_unlike ? 7 : 2, i + 1, true};
    }
    table.column_count = runs + 2;
    table_arrange(app, &table, count);
    table_draw(app, canvas);
}

/* ---- Tokens ---- */

static int draw_worst(struct canvas page, const struct quench_comparison *comparison)
{
    int y = 0;
    for (int i = 0; i < comparison->text_count * comparison->run_count; i++) {
        const struct quench_run *run = &comparison->runs[i % comparison->run_count]->run;
        const struct quench_evaluation *score =
            quench_run_evaluation(run, comparison->texts[i / comparison->run_count].fingerprint);
        if (!score || !score->worst->position)
            continue;
        char *title =
            must_format("Where run %s diverges most, on %s", run_view_name(run).text, score->text);
        y = run_view_worst(page, canvas_heading(page, y + (y > 0), title), score);
        free(title);
    }
    return y ? y
             : canvas_wrap(page, 0, 1, STYLE_FAINT,
                           "e evaluates the runs, and finds the tokens where they diverge most.");
}

/* ---- The view ---- */

static void draw_pages(struct app *app, struct canvas line)
{
    int x = canvas_put(line, 1, 0, STYLE_KEY, "‹ ");
    for (int page = 0; page < COMPARE_PAGE_COUNT; page++) {
        bool current = page == app->compare_page;
        if (!current && line.area.width < 60)
            continue;
        int end =
            canvas_print(line, x, 0, current ? STYLE_BADGE : STYLE_PLAIN, " %s ", PAGES[page]);
        app_add_hotspot(app, canvas_part(line, x, 0, end - x, 1), act_click_page, page);
        x = end;
    }
    canvas_put(line, x, 0, STYLE_KEY, " ›");
}

static void draw(struct app *app, struct canvas canvas)
{
    const struct quench_comparison *comparison = app->history.comparison;
    if (!comparison) {
        canvas_notice(canvas, "Comparing takes two runs",
                      "Change the recipe and press r, or mark runs in History (6) with Space.");
        return;
    }
    draw_pages(app, canvas);
    canvas = canvas_part(canvas, 0, 1, canvas.area.width, canvas.area.height - 1);
    if (app->compare_page == COMPARE_SUMMARY)
        page_end(app, canvas,
                 draw_summary(page_begin(app, canvas), canvas.area.height, comparison));
    else if (app->compare_page == COMPARE_EXPERTS)
        page_end(app, canvas, compare_plot_experts(page_begin(app, canvas), comparison));
    else if (app->compare_page == COMPARE_TOKENS)
        page_end(app, canvas, draw_worst(page_begin(app, canvas), comparison));
    else if (app->compare_page == COMPARE_MODULES)
        draw_modules(app, canvas);
    else if (app->compare_page == COMPARE_LAYERS)
        compare_plot_layers(canvas_inset(canvas, 1), comparison);
    else
        compare_plot_front(canvas_inset(canvas, 1), comparison);
}

static void enter(struct app *app)
{
    history_refresh(app);
    history_compare(app);
    app->views[VIEW_COMPARE].cursor = 0;
}

const struct view COMPARE_VIEW = {
    .title = "Compare",
    .footer = "next-page previous-page evaluate add-rival card export evaluate-on search sort-next",
    .draw = draw,
    .enter = enter,
};
