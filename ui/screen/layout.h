/* Where things go. Pure arithmetic: nothing here touches the terminal. */
#ifndef QUENCH_UI_LAYOUT_H
#define QUENCH_UI_LAYOUT_H

#include <stdbool.h>

enum { LEAST_WIDTH = 40, LEAST_HEIGHT = 10, MOST_COLUMNS = 12 };

struct rect {
    int x, y, width, height; /* a part that is left out has no height */
};

struct screen_layout {
    bool too_small;
    struct rect title, tabs, body, gauges, message, footer;
};

/* Gauges and message get the rows that they ask for, as far as the body can spare them. */
struct screen_layout layout_screen(int width, int height, int gauge_rows, int message_rows);

struct split_layout {
    struct rect list, detail;
    bool beside; /* one free column lies between them */
};

/* Side by side when wide, stacked when tall or when it is `forced`, else the list alone. */
struct split_layout layout_split(struct rect area, bool forced);

/* Centred, and no larger than `area`. */
struct rect layout_popup(struct rect area, int width, int height);

struct column {
    const char *title;
    int width;
    int growth;   /* how much spare width it can use */
    int priority; /* the highest is dropped first; 0 is never dropped, and shrinks instead */
    bool right;
};

/* A dropped column gets 0. The others fit `width`, each with a space before it. */
void layout_columns(const struct column *columns, int count, int width, int *widths);

/* The first row to show, as near to `top` as keeps the cursor in view and the window full. */
int layout_scroll(int top, int cursor, int count, int height);

#endif
