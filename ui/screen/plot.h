/* Charts made of characters. Each fills its canvas, axes included, and skips NaN. */
#ifndef QUENCH_UI_PLOT_H
#define QUENCH_UI_PLOT_H

#include "ui/screen/canvas.h"

typedef struct words plot_label(double value);

struct bar_plot {
    const double *values;
    int count;
    plot_label *label;        /* NULL for no vertical axis */
    const char *first, *last; /* under the two ends */
    int highlight;            /* an index, or -1 */
    double limit;             /* drawn as a line when near the values; 0 for none */
};

/* Bars from zero. Where several values share a column, it shows the largest. */
void plot_bars(struct canvas canvas, const struct bar_plot *plot);

/* values[series, count] against their index, each series with its own marker. */
void plot_lines(struct canvas canvas, const double *values, int series, int count,
                const char *index_name);

struct plot_point {
    double x, y;
    int series;
    bool joined; /* a dotted line runs through these, from left to right */
    struct words name;
};

/* x is in bytes, and y on a logarithmic axis. */
void plot_scatter(struct canvas canvas, const struct plot_point *points, int count);

#endif
