/* The open model, and the slow reading of it: opening, downloading and weight statistics. */
#ifndef QUENCH_UI_LOADER_H
#define QUENCH_UI_LOADER_H

#include "ui/state/naming.h"
#include "ui/state/task.h"

struct app;

enum open_purpose {
    OPEN_AT_START, /* a failure ends the program */
    OPEN_TO_BROWSE,
    OPEN_TO_FORK, /* the recipe is already this model's */
    OPEN_TO_RUN,  /* with its weights */
};

struct opening {
    struct task task;
    char *name;
    enum open_purpose purpose;
    struct quench_model *model;
    struct naming *naming;
};

struct statistics {
    struct task task;
    const struct quench_model *model;
    int module; /* -1 for none */
    struct quench_weight_stats stats;
};

struct loader {
    struct quench_model *model; /* NULL until one is open */
    struct naming *naming;
    char *name; /* as the user gave it */
    struct opening opening;
    struct statistics statistics;
};

void loader_open(struct app *app, const char *name, enum open_purpose purpose);
/* Takes in whatever has finished. True if that was an opening that a run waits for. */
bool loader_collect(struct app *app);
void loader_close(struct loader *loader);

/* Newest first. */
struct text_list loader_recent(struct app *app);
/* NULL until they are read, which this starts. Look at task.status before the figures. */
const struct statistics *loader_statistics(struct loader *loader, int module);

#endif
