/* The workbench's copy of the run database. A run can hold 45,000 results, so those load aside. */
#ifndef QUENCH_UI_HISTORY_H
#define QUENCH_UI_HISTORY_H

#include "ui/state/outline.h"
#include "ui/state/task.h"

struct app;

/* One loading of results: the watched run's, and the open model's errors and cosines. */
struct results {
    struct task task;
    const char *database;
    const struct quench_model *model;
    struct quench_recipe *recipe;          /* the draft's; NULL without a plan */
    struct words method, scheme;           /* of its plan */
    int64_t watched, measured, calibrated; /* runs; 0 for none */
    struct quench_run_detail *detail;
    struct quench_run_detail *similar; /* the calibrated run's, unless that is the watched one */
    struct module_errors errors;
};

struct history {
    struct quench_run_list *list;
    int64_t selected; /* in the History view */
    int64_t *marks;
    int mark_count;
    int64_t watched;                  /* in the Run view */
    struct quench_run_detail *detail; /* may still be of the run watched before */
    int64_t measured;                 /* the run that the outline's errors come from */
    char *rounding;                   /* the settings for which that run was chosen */
    struct results results;
    bool results_stale;
    double next_poll; /* 0 while no other process has a live run */
    int spare_polls;
    struct quench_comparison *comparison; /* NULL with too few runs */
};

/* Reads the run list now, and the results soon. */
void history_refresh(struct app *app);
/* Takes in loaded results, and polls if that is due. */
void history_collect(struct app *app);
/* Drops the errors in the tree, if the draft now rounds otherwise than their run. */
void history_follow_draft(struct app *app);
/* Must come before the open model is closed. */
void history_forget_errors(struct app *app);
void history_free(struct history *history);
/* Milliseconds until history_collect has work, or -1. */
int history_timeout(const struct history *history);

const struct quench_run *history_find(const struct history *history, int64_t run);
/* The newest with that status, or NULL. */
const struct quench_run *history_newest(const struct history *history,
                                        enum quench_run_status status);
void history_watch(struct app *app, int64_t run);
bool history_is_marked(const struct history *history, int64_t run);
void history_toggle_mark(struct history *history, int64_t run);

/* Compares the marked runs or, with fewer than two marks, the latest finished ones. */
void history_compare(struct app *app);

#endif
