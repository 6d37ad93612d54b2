/* A comparison as one picture: error by layer, size against KL divergence, and a legend. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/store/compare.h"
#include "engine/store/export.h"

enum {
    WIDTH = 1080,
    PLOT_TOP = 72,
    PLOT_BOTTOM = 372,
    PLOT_WIDTH = 430,
    LAYERS_LEFT = 76,
    SIZES_LEFT = 616,
    LEGEND_TOP = 448,
    LINE_HEIGHT = 22,
    MOST_TICKS = 8,
};

/* Okabe and Ito's colours, which stay apart for colour-blind readers. Later runs are dashed. */
static const char *const colours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                      "#e69f00", "#56b4e9", "#333333"};

static const char *colour_of(int run)
{
    return colours[run % COUNT_OF(colours)];
}

static const char *dashes_of(int run)
{
    return run < COUNT_OF(colours) ? "none" : "6 3";
}

struct axis {
    double low, high; /* of the data, then of the axis */
    double step;      /* between ticks; 0 on a logarithmic axis */
    double from, to;  /* pixels */
};

static struct axis axis_between(double from, double to)
{
    return (struct axis){.low = INFINITY, .high = -INFINITY, .from = from, .to = to};
}

static void axis_include(struct axis *axis, double value)
{
    if (isfinite(value)) {
        axis->low = fmin(axis->low, value);
        axis->high = fmax(axis->high, value);
    }
}

static bool axis_is_empty(const struct axis *axis)
{
    return axis->low > axis->high;
}

/* 1, 2 or 5 times a power of ten. */
static double round_step(double span)
{
    double power = pow(10, floor(log10(span / 6))), ratio = span / 6 / power;
    return power * (ratio > 5 ? 10 : ratio > 2 ? 5 : ratio > 1 ? 2 : 1);
}

static void axis_round(struct axis *axis, double margin)
{
    double span = axis->high - axis->low;
    if (span <= 1e-9 * axis->high)
        span = axis->high > 0 ? axis->high : 1;
    axis->step = round_step(span * (1 + 2 * margin));
    axis->low = fmax(0, floor((axis->low - margin * span) / axis->step) * axis->step);
    axis->high = ceil((axis->high + margin * span) / axis->step) * axis->step;
}

/* From zero, unless the values span so much that only a logarithmic axis shows them all. */
static void axis_round_errors(struct axis *axis)
{
    if (axis->low > 0 && axis->high > 10 * axis->low) {
        axis->low = pow(10, floor(log10(axis->low)));
        axis->high = pow(10, ceil(log10(axis->high)));
    } else {
        axis->low = 0;
        axis_round(axis, 0.04);
    }
}

static double axis_pixel(const struct axis *axis, double value)
{
    double part = axis->step > 0 ? (value - axis->low) / (axis->high - axis->low)
                                 : log(value / axis->low) / log(axis->high / axis->low);
    return axis->from + fmin(fmax(part, 0), 1) * (axis->to - axis->from);
}

/* NaN past the last. */
static double axis_tick(const struct axis *axis, int index)
{
    double value = axis->low + index * axis->step;
    if (axis->step <= 0)
        value = axis->low * pow(10, index * ceil(log10(axis->high / axis->low) / MOST_TICKS));
    return index <= 2 * MOST_TICKS && value <= axis->high * (1 + 1e-9) ? value : NAN;
}

static void write_escaped(FILE *stream, const char *text)
{
    struct quench_printable_text printable = quench_printable(text);
    for (const char *at = printable.text; *at; at++) {
        if (*at == '<' || *at == '>' || *at == '&')
            fprintf(stream, "&#%d;", *at);
        else
            fputc(*at, stream);
    }
}

static void write_text(FILE *stream, const char *style, double x, double y, const char *text)
{
    fprintf(stream, "<text x='%.1f' y='%.1f' %s>", x, y, style);
    write_escaped(stream, text);
    fputs("</text>\n", stream);
}

#define MUTED "fill='#667085' "
#define CENTRED "text-anchor='middle' "

static void write_line(FILE *stream, const char *colour, double x1, double y1, double x2, double y2)
{
    fprintf(stream, "<path d='M%.1f %.1fL%.1f %.1f' stroke='%s'/>\n", x1, y1, x2, y2, colour);
}

static void write_heading(FILE *stream, int left, const char *title, const char *subtitle)
{
    write_text(stream, "font-size='16' font-weight='600'", left, 32, title);
    write_text(stream, MUTED, left, 52, subtitle);
}

static void write_empty(FILE *stream, int left, const char *why)
{
    fprintf(stream, "<rect x='%d' y='%d' width='%d' height='%d' rx='6' fill='#f5f6f8'/>\n", left,
            PLOT_TOP, PLOT_WIDTH, PLOT_BOTTOM - PLOT_TOP);
    write_text(stream, MUTED CENTRED, left + PLOT_WIDTH / 2.0, (PLOT_TOP + PLOT_BOTTOM) / 2.0, why);
}

static void write_axes(FILE *stream, const struct axis *x, const struct axis *y, const char *label)
{
    char number[32];
    for (int i = 0; !isnan(axis_tick(y, i)); i++) {
        double at = axis_pixel(y, axis_tick(y, i));
        snprintf(number, sizeof number, "%g", axis_tick(y, i));
        write_line(stream, "#e4e7ec", x->from, at, x->to, at);
        write_text(stream, MUTED "text-anchor='end'", x->from - 8, at + 4, number);
    }
    for (int i = 0; !isnan(axis_tick(x, i)); i++) {
        double at = axis_pixel(x, axis_tick(x, i));
        snprintf(number, sizeof number, "%g", axis_tick(x, i));
        write_line(stream, "#98a2b3", at, PLOT_BOTTOM, at, PLOT_BOTTOM + 5);
        write_text(stream, MUTED CENTRED, at, PLOT_BOTTOM + 20, number);
    }
    write_line(stream, "#98a2b3", x->from, PLOT_BOTTOM, x->to, PLOT_BOTTOM);
    write_text(stream, MUTED CENTRED, (x->from + x->to) / 2, PLOT_BOTTOM + 42, label);
}

static void write_dot(FILE *stream, int run, double x, double y, double radius, bool filled)
{
    fprintf(stream, "<circle cx='%.1f' cy='%.1f' r='%g' fill='%s' stroke='%s' stroke-width='2'/>\n",
            x, y, radius, filled ? colour_of(run) : "#fff", colour_of(run));
}

/* Follow with the path's points and "'/>". */
static void begin_curve(FILE *stream, int run)
{
    fprintf(stream,
            "<path fill='none' stroke='%s' stroke-dasharray='%s' stroke-width='2'"
            " stroke-linejoin='round' d='",
            colour_of(run), dashes_of(run));
}

static void write_curve(FILE *stream, int run, const double *errors, int count,
                        const struct axis *x, const struct axis *y)
{
    begin_curve(stream, run);
    for (int i = 0; i < count; i++)
        if (isfinite(errors[i]))
            fprintf(stream, "%c%.1f %.1f", i && isfinite(errors[i - 1]) ? 'L' : 'M',
                    axis_pixel(x, i), axis_pixel(y, errors[i]));
    fputs("'/>\n", stream);
    for (int i = 0; i < count; i++)
        if (isfinite(errors[i]))
            write_dot(stream, run, axis_pixel(x, i), axis_pixel(y, errors[i]),
                      count > 40 ? 0.5 : 1.5, true);
}

static void plot_layers(const struct quench_comparison *comparison, FILE *stream)
{
    int layers = comparison->layer_count;
    struct axis x = axis_between(LAYERS_LEFT, LAYERS_LEFT + PLOT_WIDTH);
    struct axis y = axis_between(PLOT_BOTTOM, PLOT_TOP);
    for (int i = 0; i < comparison->run_count * layers; i++)
        axis_include(&y, comparison->layer_errors[i]);
    write_heading(stream, LAYERS_LEFT, "Error by layer",
                  "mean relative squared error of the quantized modules");
    if (axis_is_empty(&y)) {
        write_empty(stream, LAYERS_LEFT, "No layer is finished yet");
        return;
    }
    x.low = 0;
    x.high = fmax(layers - 1, 1);
    x.step = fmax(round_step(x.high), 1);
    axis_round_errors(&y);
    write_axes(stream, &x, &y, "layer");
    for (int run = 0; run < comparison->run_count; run++)
        write_curve(stream, run, comparison->layer_errors + (int64_t)run * layers, layers, &x, &y);
}

/* The smallest run of the front that is larger than run `after`, or -1. */
static int next_on_front(const struct quench_comparison *comparison, int after)
{
    int next = -1;
    for (int i = 0; comparison->one_source && i < comparison->run_count; i++) {
        int64_t bytes = comparison->runs[i]->run.output_bytes;
        if (comparison->on_front[i] &&
            (after < 0 || bytes > comparison->runs[after]->run.output_bytes) &&
            (next < 0 || bytes < comparison->runs[next]->run.output_bytes))
            next = i;
    }
    return next;
}

static void write_points(const struct quench_comparison *comparison, FILE *stream,
                         const struct axis *x, const struct axis *y, double unit)
{
    fputs("<polyline fill='none' stroke='#98a2b3' stroke-dasharray='4 4' points='", stream);
    for (int i = next_on_front(comparison, -1); i >= 0; i = next_on_front(comparison, i))
        fprintf(stream, "%.1f,%.1f ", axis_pixel(x, comparison->runs[i]->run.output_bytes / unit),
                axis_pixel(y, comparison_kl(comparison, i)));
    fputs("'/>\n", stream);
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run *run = &comparison->runs[i]->run;
        double kl = comparison_kl(comparison, i), spread = run->evaluation.kl_error;
        if (!isfinite(kl))
            continue;
        double across = axis_pixel(x, run->output_bytes / unit), down = axis_pixel(y, kl);
        if (isfinite(spread))
            write_line(stream, colour_of(i), across, axis_pixel(y, kl - spread), across,
                       axis_pixel(y, kl + spread));
        write_dot(stream, i, across, down, 4.5, comparison->on_front[i]);
        char label[96];
        bool foreign = strcmp(run->method, "external") == 0;
        snprintf(label, sizeof label, "%s%s", quench_run_tag(run).text, foreign ? " (other)" : "");
        write_text(stream, "font-weight='600'", across + 9, down + (foreign ? 14 : -6), label);
    }
}

static void plot_sizes(const struct quench_comparison *comparison, FILE *stream, int left)
{
    struct axis x = axis_between(left, left + PLOT_WIDTH);
    struct axis y = axis_between(PLOT_BOTTOM, PLOT_TOP);
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run *run = &comparison->runs[i]->run;
        if (isfinite(comparison_kl(comparison, i))) {
            axis_include(&x, (double)run->output_bytes);
            axis_include(&y, comparison_kl(comparison, i));
            axis_include(&y, comparison_kl(comparison, i) + run->evaluation.kl_error);
        }
    }
    write_heading(stream, left, "Size against KL divergence",
                  "mean in nats, with its error; filled runs are on the Pareto front");
    if (axis_is_empty(&y)) {
        write_empty(stream, left, "No run is evaluated yet: use quench eval");
        return;
    }
    bool large = x.high >= (double)GIB;
    double unit = (double)(large ? GIB : MIB);
    x.low /= unit;
    x.high /= unit;
    axis_round(&x, 0.08);
    axis_round_errors(&y);
    char label[128];
    snprintf(label, sizeof label, "output size (%s); KL on %.60s", large ? "GiB" : "MiB",
             comparison->texts->text);
    write_axes(stream, &x, &y, label);
    write_points(comparison, stream, &x, &y, unit);
}

static void write_legend_line(FILE *stream, const struct quench_comparison *comparison, int i)
{
    const struct quench_run_detail *detail = comparison->runs[i];
    const struct quench_run *run = &detail->run;
    int y = LEGEND_TOP + i * LINE_HEIGHT;
    char text[256];
    begin_curve(stream, i);
    fprintf(stream, "M%d %dh24'/>\n", LAYERS_LEFT, y - 4);
    snprintf(text, sizeof text, "run %" PRId64 ", %.40s%s%s %s", run->id, run->name,
             *run->name ? ": " : "", run->method, run->scheme_label);
    write_text(stream, "", LAYERS_LEFT + 34, y, text);
    if (detail->error_kind) {
        snprintf(text, sizeof text, "%.8s error", detail->error_kind);
        write_text(stream, MUTED "text-anchor='end'", SIZES_LEFT - 30, y, text);
    }
    write_text(stream, MUTED, SIZES_LEFT, y, quench_format_size(run->output_bytes).text);
    if (isfinite(run->bits_per_weight)) {
        snprintf(text, sizeof text, "%.2f bits per weight", run->bits_per_weight);
        write_text(stream, MUTED, SIZES_LEFT + 100, y, text);
    }
    if (isfinite(comparison_kl(comparison, i))) {
        snprintf(text, sizeof text, "KL %.4g", comparison_kl(comparison, i));
        write_text(stream, MUTED, SIZES_LEFT + 260, y, text);
    }
}

static void begin_picture(FILE *stream, int width, int height)
{
    fprintf(stream,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d'"
            " font-family='Inter, Helvetica, Arial, sans-serif' font-size='12' fill='#101828'>\n"
            "<title>quench: runs compared</title>\n"
            "<rect width='100%%' height='100%%' fill='#fff'/>\n",
            width, height, width, height);
}

bool export_sizes_svg(const struct quench_comparison *comparison, FILE *stream)
{
    begin_picture(stream, PLOT_WIDTH + 2 * LAYERS_LEFT, LEGEND_TOP - LINE_HEIGHT);
    plot_sizes(comparison, stream, LAYERS_LEFT);
    fputs("</svg>\n", stream);
    return !ferror(stream);
}

bool export_svg(const struct quench_comparison *comparison, FILE *stream)
{
    int height = LEGEND_TOP + (comparison->run_count + comparison->warning_count) * LINE_HEIGHT + 8;
    begin_picture(stream, WIDTH, height);
    plot_layers(comparison, stream);
    plot_sizes(comparison, stream, SIZES_LEFT);
    for (int i = 0; i < comparison->run_count; i++)
        write_legend_line(stream, comparison, i);
    for (int i = 0; i < comparison->warning_count; i++)
        write_text(stream, "fill='#b54708'", LAYERS_LEFT,
                   LEGEND_TOP + (comparison->run_count + i) * LINE_HEIGHT + 4,
                   comparison->warnings[i]);
    fputs("</svg>\n", stream);
    return !ferror(stream);
}
