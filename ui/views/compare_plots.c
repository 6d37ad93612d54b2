/* The pictures of the Compare view. */
#include <inttypes.h>
#include <math.h>

#include "ui/screen/plot.h"
#include "ui/views/view.h"

/* Draws the title and a key to the runs, and returns the canvas below them. */
static struct canvas begin_plot(struct canvas canvas, const char *title,
                                const struct quench_comparison *comparison)
{
    int y = canvas_heading(canvas, 0, title), x = 0;
    for (int i = 0; i < comparison->run_count; i++)
        x = canvas_print(canvas, x, y, theme_series_style(i), "%s %" PRId64 " %s   ",
                         theme_series_marker(i), comparison->runs[i]->run.id,
                         run_view_short_name(&comparison->runs[i]->run).text);
    return canvas_part(canvas, 0, y + 1, canvas.area.width, canvas.area.height - y - 1);
}

void compare_plot_layers(struct canvas canvas, const struct quench_comparison *comparison)
{
    const char *kind = NULL;
    int layers = comparison->layer_count, left_out = 0;
    double *errors = ALLOCATE(double, (int64_t)comparison->run_count *layers);
    for (int run = 0; run < comparison->run_count; run++) {
        const char *own = comparison->runs[run]->error_kind;
        kind = kind ? kind : own;
        bool alike = !own || strcmp(own, kind) == 0;
        left_out += !alike;
        for (int i = run * layers; i < (run + 1) * layers; i++)
            errors[i] = alike ? comparison->layer_errors[i] : NAN;
    }
    char *title = must_format(
        "Mean %s error by layer%s", kind ? kind : "module",
        left_out
            ? words_of(" · %s of another kind left out", words_plural(left_out, "run").text).text
            : "");
    plot_lines(begin_plot(canvas, title, comparison), errors, comparison->run_count, layers,
               "layer");
    free(title);
    free(errors);
}

void compare_plot_front(struct canvas canvas, const struct quench_comparison *comparison)
{
    struct plot_point *points = ALLOCATE(struct plot_point, comparison->run_count);
    int count = 0;
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run *run = &comparison->runs[i]->run;
        if (run->evaluation.tokens &&
            run->evaluation.fingerprint == comparison->texts->fingerprint &&
            isfinite(run->evaluation.kl_mean))
            points[count++] =
                (struct plot_point){(double)run->output_bytes, run->evaluation.kl_mean, i,
                                    comparison->on_front[i] && comparison->one_source,
                                    words_of("%.30s%s", run_view_short_name(run).text,
                                             comparison->on_front[i] ? " ✓" : "")};
    }
    char *title = must_format("KL against size · ✓ is on the Pareto front%s%s", count ? " · " : "",
                              count ? comparison->texts->text : "");
    canvas = begin_plot(canvas, title, comparison);
    free(title);
    if (count)
        plot_scatter(canvas, points, count);
    else
        canvas_notice(canvas, "No run here is evaluated",
                      "Press e to measure their KL divergence.");
    free(points);
}

/* tokens[layers, experts], with -1 where there is no such expert. */
struct token_map {
    int layers, experts;
    int64_t *tokens;
};

static struct token_map map_tokens(const struct quench_run_detail *run)
{
    struct token_map map = {0};
    for (int i = 0; i < run->module_count; i++) {
        map.layers = larger(map.layers, run->modules[i].layer + 1);
        map.experts = larger(map.experts, run->modules[i].expert + 1);
    }
    int64_t cells = (int64_t)map.layers * map.experts;
    map.tokens = memset(ALLOCATE(int64_t, cells), -1, cells * sizeof(int64_t));
    for (int i = 0; i < run->module_count; i++) {
        const struct quench_module_result *module = &run->modules[i];
        if (module->layer >= 0 && module->expert >= 0)
            map.tokens[(int64_t)module->layer * map.experts + module->expert] = module->tokens;
    }
    return map;
}

static const struct {
    double below; /* times the layer's mean */
    const char *glyph, *meaning;
    enum style style;
} SHADES[] = {
    {1e-9, "✗", "none", STYLE_BAD},
    {0.25, "░", "<1/4", STYLE_WARNING},
    {1, "▒", "below", STYLE_ACCENT},
    {2, "▓", "above", STYLE_ACCENT},
    {INFINITY, "█", ">2× the mean", STYLE_ACCENT},
};

/* Where experts share a cell it shows the one with fewest tokens. False if there is no data. */
static bool draw_layer(struct canvas line, const int64_t *tokens, int experts)
{
    enum { MARGIN = 10, RANGE_WIDTH = 16 };
    int64_t sum = 0, least = INT64_MAX, most = 0;
    for (int i = 0; i < experts; i++) {
        sum += tokens[i] > 0 ? tokens[i] : 0;
        least = tokens[i] >= 0 && tokens[i] < least ? tokens[i] : least;
        most = tokens[i] > most ? tokens[i] : most;
    }
    int width = larger(1, line.area.width - MARGIN - RANGE_WIDTH), cells = clamp(experts, 1, width);
    int x = MARGIN;
    for (int cell = 0; sum && cell < cells; cell++) {
        double fewest = INFINITY;
        for (int i = cell * experts / cells; i < (cell + 1) * experts / cells; i++)
            fewest = tokens[i] < 0 ? fewest : fmin(fewest, (double)tokens[i]);
        int shade = 0;
        while (shade < LENGTH(SHADES) - 1 && fewest * experts / (double)sum >= SHADES[shade].below)
            shade++;
        x = canvas_fill(line, x, 0, smaller(width / cells, 3), SHADES[shade].style,
                        isinf(fewest) ? " " : SHADES[shade].glyph);
    }
    if (sum)
        canvas_print(line, x + 1, 0, STYLE_FAINT, "%s–%s", words_count(least).text,
                     words_count(most).text);
    return sum > 0;
}

static int draw_map(struct canvas canvas, int top, const struct quench_run_detail *run)
{
    struct token_map map = map_tokens(run);
    int y = top + 2;
    for (int layer = 0; layer < map.layers; layer++)
        if (draw_layer(canvas_part(canvas, 0, y, canvas.area.width, 1),
                       map.tokens + (int64_t)layer * map.experts, map.experts))
            canvas_print(canvas, 0, y++, STYLE_FAINT, "layer %d", layer);
    free(map.tokens);
    if (y == top + 2)
        return top;
    canvas_heading(canvas, top,
                   words_of("Tokens per expert in run %s", run_view_name(&run->run).text).text);
    for (int i = 0, x = 0; i < LENGTH(SHADES); i++) {
        x = canvas_put(canvas, x, top + 1, SHADES[i].style, SHADES[i].glyph);
        x = canvas_print(canvas, x, top + 1, STYLE_FAINT, " %s  ", SHADES[i].meaning);
    }
    return y + 1;
}

int compare_plot_experts(struct canvas canvas, const struct quench_comparison *comparison)
{
    int y = 0;
    for (int i = 0; i < comparison->run_count; i++)
        y = draw_map(canvas, y, comparison->runs[i]);
    if (!y)
        canvas_notice(canvas, "No tokens were routed",
                      "This map needs a model with experts and a method that calibrates.");
    return y;
}
