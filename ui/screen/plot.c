#include "ui/screen/plot.h"

#include <math.h>

enum { AXIS_WIDTH = 11, WIDEST_BAR = 12 };

/* A logarithmic axis draws anything less, such as 0, at this. */
static const double LEAST_PLOTTED = 1e-7;

struct range {
    double low, high;
};

static struct range range_with(struct range range, double value)
{
    if (!isfinite(value))
        return range;
    return (struct range){fmin(range.low, value), fmax(range.high, value)};
}

/* Which of `cells` cells holds the value. */
static int cell_of(struct range range, double value, int cells)
{
    if (!(range.high > range.low))
        return cells / 2;
    return (int)lround((value - range.low) / (range.high - range.low) * (cells - 1));
}

/* Draws the vertical axis, and returns the area right of it and above the last row. */
static struct canvas draw_axis(struct canvas canvas, struct range range, plot_label *label)
{
    int height = canvas.area.height - 1, margin = label ? AXIS_WIDTH : 0;
    struct canvas labels = canvas_part(canvas, 0, 0, margin - 1, height);
    for (int y = 0; label && y < height; y++) {
        bool tick = y == 0 || y == height - 1 || (height > 6 && y == (height - 1) / 2);
        double value = range.low + (range.high - range.low) * (1 - y / fmax(1, height - 1));
        if (tick)
            canvas_put_right(labels, y, STYLE_FAINT, label(value).text);
        canvas_put(canvas, margin - 1, y, STYLE_FAINT, tick ? "┤" : "│");
    }
    return canvas_part(canvas, margin, 0, canvas.area.width - margin, height);
}

static void label_ends(struct canvas canvas, struct canvas inside, int width, const char *first,
                       const char *last)
{
    width = larger(width, canvas_text_width(first) + canvas_text_width(last) + 2);
    struct canvas row =
        canvas_part(canvas, inside.area.x - canvas.area.x, inside.area.height, width, 1);
    canvas_put(row, 0, 0, STYLE_FAINT, first);
    canvas_put_right(row, 0, STYLE_FAINT, last);
}

static void draw_bar(struct canvas canvas, int x, int width, enum style style, double fraction)
{
    static const char *const EIGHTHS[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    int height = canvas.area.height;
    int eighths = fraction > 0 ? larger(1, (int)lround(fmin(fraction, 1) * height * 8)) : 0;
    for (int y = height - 1; eighths > 0; y--, eighths -= 8)
        canvas_fill(canvas, x, y, width, style, EIGHTHS[smaller(eighths, 8) - 1]);
}

void plot_bars(struct canvas canvas, const struct bar_plot *plot)
{
    struct range range = {0, 0};
    for (int i = 0; i < plot->count; i++)
        range = range_with(range, plot->values[i]);
    bool limited = plot->limit > 0 && plot->limit < 2 * range.high;
    if (limited)
        range = range_with(range, plot->limit);
    struct canvas inside = draw_axis(canvas, range, plot->label);
    int width = inside.area.width, height = inside.area.height;
    int bars = smaller(plot->count, width);
    if (bars < 1 || height < 1)
        return;
    int pitch = smaller(width / bars, WIDEST_BAR), gap = plot->label && pitch > 1;
    for (int bar = 0; bar < bars; bar++) {
        int from = bar * plot->count / bars, to = (bar + 1) * plot->count / bars;
        struct range shared = {0, 0};
        for (int i = from; i < to; i++)
            shared = range_with(shared, plot->values[i]);
        enum style style = limited && shared.high > plot->limit              ? STYLE_BAD
                           : plot->highlight >= from && plot->highlight < to ? STYLE_WARNING
                                                                             : STYLE_ACCENT;
        draw_bar(inside, bar * pitch, pitch - gap, style, shared.high / range.high);
    }
    if (limited) {
        int y = height - 1 - cell_of(range, plot->limit, height);
        canvas_fill(inside, 0, y, width, STYLE_WARNING, "╌");
        canvas_put_right(inside, y, STYLE_WARNING, " budget");
    }
    label_ends(canvas, inside, bars * pitch - gap, plot->first, plot->last);
}

struct cell {
    int x, y;
};

static struct cell locate(struct canvas inside, struct range xs, struct range ys, double x,
                          double y)
{
    int height = inside.area.height;
    return (struct cell){cell_of(xs, x, inside.area.width), height - 1 - cell_of(ys, y, height)};
}

static void join(struct canvas inside, struct cell from, struct cell to, enum style style)
{
    int steps = larger(abs(to.x - from.x), abs(to.y - from.y));
    for (int step = 1; step < steps; step++) {
        double along = (double)step / steps;
        canvas_put(inside, from.x + (int)lround(along * (to.x - from.x)),
                   from.y + (int)lround(along * (to.y - from.y)), style, "·");
    }
}

void plot_lines(struct canvas canvas, const double *values, int series, int count,
                const char *index_name)
{
    struct range xs = {0, count - 1}, ys = {0, 0};
    for (int i = 0; i < series * count; i++)
        ys = range_with(ys, values[i]);
    struct canvas inside = draw_axis(canvas, ys, words_figure);
    /* The dots first, so that they never cover a marker. */
    for (int markers = 0; markers < 2; markers++) {
        for (int i = 0; i < series * count; i++) {
            int line = i / count, index = i % count;
            if (!isfinite(values[i]))
                continue;
            struct cell here = locate(inside, xs, ys, index, values[i]);
            enum style style = theme_series_style(line);
            if (markers)
                canvas_put(inside, here.x, here.y, style, theme_series_marker(line));
            else if (index > 0 && isfinite(values[i - 1]))
                join(inside, locate(inside, xs, ys, index - 1, values[i - 1]), here, style);
        }
    }
    label_ends(canvas, inside, inside.area.width, words_of("%s 0", index_name).text,
               words_of("%d", count - 1).text);
}

/* The nearest joined point to the right of `from`, or NULL. */
static const struct plot_point *next_joined(const struct plot_point *points, int count,
                                            const struct plot_point *from)
{
    const struct plot_point *next = NULL;
    for (int i = 0; i < count; i++)
        if (points[i].joined && points[i].x > from->x && (!next || points[i].x < next->x))
            next = &points[i];
    return next;
}

/* The step of 1, 2 or 5 times a power of ten that gives at most `most` ticks over `span`. */
static double round_step(double span, int most)
{
    double step = pow(10, floor(log10(span / most)));
    for (int i = 0; span / step > most; i++)
        step *= i == 1 ? 2.5 : 2;
    return step;
}

/* `ys` holds logarithms. Ticks are round values, as many as leave a row between them. */
static struct canvas draw_log_axis(struct canvas canvas, struct range ys)
{
    static const double MANTISSAS[] = {1, 5, 2, 3, 7, 1.5, 4, 6, 8, 9, 2.5, 1.2};
    int height = canvas.area.height - 2;
    bool *taken = ALLOCATE(bool, height + 2);
    struct canvas labels = canvas_part(canvas, 0, 0, AXIS_WIDTH - 2, height);
    for (int y = 0; y < height; y++)
        canvas_put(canvas, AXIS_WIDTH - 1, y, STYLE_FAINT, "│");
    for (int i = 0; height > 0 && i < LENGTH(MANTISSAS) && (i < 3 || ys.high - ys.low < 1); i++) {
        for (int power = (int)floor(ys.low); power <= ys.high; power++) {
            double at = power + log10(MANTISSAS[i]);
            int y = height - 1 - cell_of(ys, at, height);
            if (at < ys.low || at > ys.high || taken[y] || taken[y + 1] || taken[y + 2])
                continue;
            taken[y + 1] = true;
            canvas_put_right(labels, y, STYLE_FAINT, words_of("%.2g", pow(10, at)).text);
            canvas_put(canvas, AXIS_WIDTH - 1, y, STYLE_FAINT, "┤");
        }
    }
    free(taken);
    return canvas_part(canvas, AXIS_WIDTH, 0, canvas.area.width - AXIS_WIDTH, height);
}

static void draw_size_axis(struct canvas canvas, struct range xs)
{
    static const char *const UNITS[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int power = clamp((int)(log2(xs.high) / 10), 0, LENGTH(UNITS) - 1), width = canvas.area.width;
    double unit = pow(1024, power);
    double step = unit * round_step((xs.high - xs.low) / unit, larger(2, width / 11));
    canvas_fill(canvas, 0, 0, width, STYLE_FAINT, "─");
    for (int tick = 0; (ceil(xs.low / step) + tick) * step <= xs.high; tick++) {
        double at = (ceil(xs.low / step) + tick) * step;
        struct words label = words_of("%g %s", at / unit, UNITS[power]);
        int x = cell_of(xs, at, width), length = canvas_text_width(label.text);
        canvas_put(canvas, x, 0, STYLE_FAINT, "┬");
        canvas_put(canvas, clamp(x - length / 2, 0, width - length), 1, STYLE_FAINT, label.text);
    }
}

/* Beside its point, or failing that a row away, where it covers no other name or point. */
static void place_name(struct canvas inside, bool *taken, struct cell here,
                       const struct plot_point *point)
{
    int width = inside.area.width, length = canvas_text_width(point->name.text) + 2;
    for (int attempt = 0; attempt < 6; attempt++) {
        int x = attempt % 2 ? here.x - length : here.x + 1;
        int y = here.y + (attempt < 2 ? 0 : attempt < 4 ? -1 : 1);
        if (x < 0 || x + length > width || y < 0 || y >= inside.area.height ||
            memchr(taken + y * width + x, true, length))
            continue;
        memset(taken + y * width + x, true, length);
        canvas_print(inside, x, y, theme_series_style(point->series), " %s ", point->name.text);
        return;
    }
}

static struct range widened(struct range range, double least)
{
    double margin = fmax(least, 0.05 * (range.high - range.low));
    return (struct range){range.low - margin, range.high + margin};
}

static double height_of(const struct plot_point *point)
{
    return log10(fmax(point->y, LEAST_PLOTTED));
}

void plot_scatter(struct canvas canvas, const struct plot_point *points, int count)
{
    struct range xs = {INFINITY, -INFINITY}, ys = xs;
    for (int i = 0; i < count; i++) {
        xs = range_with(xs, points[i].x);
        ys = range_with(ys, height_of(&points[i]));
    }
    xs = widened(xs, 1 + 0.01 * xs.high);
    ys = widened(ys, 0.1);
    struct canvas inside = draw_log_axis(canvas, ys);
    int width = inside.area.width, height = inside.area.height;
    if (width < 1 || height < 1)
        return;
    draw_size_axis(canvas_part(canvas, AXIS_WIDTH, height, width, 2), xs);
    canvas_put(canvas, AXIS_WIDTH - 1, height, STYLE_FAINT, "└");
    struct cell *cells = ALLOCATE(struct cell, count);
    bool *taken = ALLOCATE(bool, width *height);
    for (int i = 0; i < count; i++) {
        cells[i] = locate(inside, xs, ys, points[i].x, height_of(&points[i]));
        taken[cells[i].y * width + cells[i].x] = true;
    }
    for (int i = 0; i < count; i++) {
        const struct plot_point *next = next_joined(points, count, &points[i]);
        if (points[i].joined && next)
            join(inside, cells[i], cells[next - points], STYLE_GOOD);
    }
    for (int i = 0; i < count; i++) {
        place_name(inside, taken, cells[i], &points[i]);
        canvas_put(inside, cells[i].x, cells[i].y, theme_series_style(points[i].series),
                   theme_series_marker(points[i].series));
    }
    free(taken);
    free(cells);
}
