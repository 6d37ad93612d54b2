/* A view is a table of functions. Its keys are in the table of actions. */
#ifndef QUENCH_UI_VIEW_H
#define QUENCH_UI_VIEW_H

#include "engine/quench.h"
#include "ui/screen/canvas.h"

struct app;
struct map;
struct table;
struct type_shares;

enum view_id {
    VIEW_LAYERS,
    VIEW_RULES,
    VIEW_SETTINGS,
    VIEW_MEMORY,
    VIEW_RUN,
    VIEW_HISTORY,
    VIEW_COMPARE,
    VIEW_MAP,
    TAB_COUNT,
    VIEW_HELP = TAB_COUNT,
    VIEW_LOG,
    VIEW_TOKENS,
    VIEW_COUNT
};

/* Drawing sets `count`, `page` and `items`, and a frame is drawn after every key. */
struct view_state {
    int cursor, top; /* on a page without rows, `cursor` is how far it has scrolled */
    int count, page, page_width;
    const struct table *table; /* NULL on a page */
    int *items;                /* what each row of the table stands for */
    int sort;                  /* a column; the first means the natural order */
    bool reversed;
    char filter[256], search[256];
    int search_origin; /* where the cursor was when the search began */
};

/* All but the first three may be NULL. */
struct view {
    const char *title;
    const char *footer; /* the names of its actions, most useful first */
    void (*draw)(struct app *app, struct canvas canvas);
    bool needs_model;
    int gauge_rows; /* below the totals, on a small screen: 1 for the last edit, 2 for gauges too */
    void (*enter)(struct app *app);
    /* The cursor has moved to a row that stands for `item`. */
    void (*select)(struct app *app, int item);
    void (*refilter)(struct app *app);
    /* In place of a search through the rows that show. Direction 0 may stay on the cursor. */
    bool (*find)(struct app *app, int direction);
    /* Esc, with no filter or search to clear. */
    void (*back)(struct app *app);
};

extern const struct view *const VIEWS[VIEW_COUNT];
extern const struct view LAYERS_VIEW, RULES_VIEW, SETTINGS_VIEW, MEMORY_VIEW, RUN_VIEW,
    HISTORY_VIEW, COMPARE_VIEW, MAP_VIEW, HELP_VIEW, LOG_VIEW, TOKENS_VIEW;

/* These are of the view that shows. */
struct view_state *view_state(struct app *app);
int view_item(const struct app *app); /* under the cursor, or -1 */
void view_move_to(struct app *app, int row);
void view_draw(struct app *app, struct canvas canvas);
/* Draws it unseen, so that an action finds its rows before the next frame. */
void view_arrange(struct app *app);
/* The usual `enter` and `back` of a view that is no tab. */
void view_start_at_top(struct app *app);
void view_leave(struct app *app);

/* A page is drawn whole on the canvas that page_begin returns, and scrolled to fit. */
struct canvas page_begin(struct app *app, struct canvas canvas);
void page_end(struct app *app, struct canvas canvas, int height);
void view_draw_scrollbar(struct canvas canvas, int top, int count);
/* The detail pane of a split, with its heading drawn; returns what is left below. */
struct canvas view_begin_detail(const struct split_layout *split, const char *title);

/* The parts of the screen around the view. */
void frame_draw(struct app *app);
/* Sizes the parts for what they have to say now. */
struct screen_layout frame_layout(struct app *app, struct rect screen);
int gauges_height(const struct app *app, struct rect screen);
void gauges_draw(struct app *app, struct canvas canvas);
void dialog_draw(struct app *app, const struct screen_layout *layout);

void detail_draw(struct app *app, const struct split_layout *split);
/* What a row of Settings stands for. */
const struct quench_option *settings_view_option(int item);

/* Returns the row after them. */
int types_draw(struct canvas canvas, int y, const char *title, const struct type_shares *types);
/* The map with the tree's selection, and the rows that this takes. */
void map_draw_beside_tree(struct app *app, struct canvas canvas);
int map_height(const struct map *map);

/* A run as it is now: this process knows more of its own than the database does. */
struct quench_run run_view_live(const struct app *app, const struct quench_run *run);
/* Returns the row after them. */
int run_view_evaluations(struct canvas page, int y, const struct quench_run *run);
int run_view_worst(struct canvas page, int y, const struct quench_evaluation *score);
enum style run_view_style(enum quench_run_status status);
/* Its name, or its file's without the model's: "Q4_K_M" for Llama-3-8B-Q4_K_M.gguf. */
struct words run_view_short_name(const struct quench_run *run);
struct words run_view_name(const struct quench_run *run);

enum compare_page {
    COMPARE_SUMMARY,
    COMPARE_LAYERS,
    COMPARE_MODULES,
    COMPARE_EXPERTS,
    COMPARE_FRONT,
    COMPARE_TOKENS,
    COMPARE_PAGE_COUNT
};

void compare_plot_layers(struct canvas canvas, const struct quench_comparison *comparison);
void compare_plot_front(struct canvas canvas, const struct quench_comparison *comparison);
/* Returns the rows it took. */
int compare_plot_experts(struct canvas canvas, const struct quench_comparison *comparison);

#endif
