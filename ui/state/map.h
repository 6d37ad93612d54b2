/*
 * The model as a grid: layers across, and down the modules of one name in every layer. What lies in
 * no layer is a last row of parts. Routers, which are never quantized, are left out.
 */
#ifndef QUENCH_UI_MAP_H
#define QUENCH_UI_MAP_H

#include "ui/state/outline.h"

enum map_metric {
    MAP_BITS,
    MAP_BYTES,
    MAP_SENSITIVITY,
    MAP_KL,
    MAP_ERROR,
    MAP_CHANGE,
    MAP_METRIC_COUNT
};

extern const char *const MAP_METRICS[MAP_METRIC_COUNT];

enum { MAP_LEVELS = 8, MOST_MAP_PARTS = 5 };

struct map_row {
    struct words stem; /* the names' end, without numbers: "mlp.experts.down_proj" */
    int module;        /* the first */
};

/* {0} is closed. Cell row * layers + layer is of a row, and row_count * layers + i of part i. */
struct map {
    const struct outline *outline;
    int layers, row_count, part_count, cell_count;
    struct map_row *rows;
    const char *parts[MOST_MAP_PARTS];
    int *cells;            /* for each module; -1 for a router */
    struct totals *totals; /* for each cell */
    double (*errors)[2];   /* for each cell, summed in the two compared runs */
    int64_t runs[2];       /* those; 0 for none */
    enum map_metric metric;
    double low, high; /* the ends of its scale */

    int row, layer, part; /* the cursor, which is on a part if row == row_count */
    bool anchored;        /* a rectangle runs from the anchor to the cursor */
    int anchor_row, anchor_layer;
    bool zoomed;
    int step, first_layer; /* as last drawn: layers in a column, and the leftmost */
};

void map_open(struct map *map, const struct outline *outline);
void map_close(struct map *map);
/* Of a node for which outline_is_tensor holds; else -1. */
int map_cell_of(const struct map *map, int node);
/* Follows outline_sum. */
void map_sum(struct map *map);
/* Of the comparison's last run against its first. NULL for none. */
void map_compare(struct map *map, const struct quench_comparison *comparison);

/* -1 if there is no such metric. */
int map_metric_named(const char *name);
/* "experts.down", or for GGUF "ffn_down_exps". */
struct words map_label(const struct map *map, int row);
/* NaN if the cell has none. */
double map_value(const struct map *map, int cell);
struct words map_figure(enum map_metric metric, double value);
/* Below MAP_LEVELS, on a logarithmic scale; for bits, their number less 1, or MAP_LEVELS over 8. */
int map_level(const struct map *map, double value);
const char *map_glyph(enum map_metric metric, int level);

/* The ends are included, and are those of whole columns. */
struct map_range {
    int first_row, last_row, first_layer, last_layer;
};

struct map_range map_selection(const struct map *map);
bool map_selects(const struct map *map, int cell);
/* "layers 4–7 › attn.q … attn.o". The caller frees. */
char *map_selection_name(const struct map *map);

#endif
