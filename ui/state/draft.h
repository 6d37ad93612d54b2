/* The setup being edited: its revisions, and its plan for the open model. */
#ifndef QUENCH_UI_DRAFT_H
#define QUENCH_UI_DRAFT_H

#include "ui/state/setup.h"

struct revision {
    struct setup setup;
    char *what; /* the edit that made it */
};

/* The figures by which an edit is judged. */
struct cost {
    bool known; /* not without a plan, nor of a refused one */
    enum quench_basis token_basis;
    int64_t output_bytes, ram_bytes, vram_bytes;
    double bits_per_weight, seconds;
    double kl; /* NaN without a probe */
};

struct draft {
    const struct quench_model *model; /* NULL until one is open */
    struct revision *revisions;
    int count, current;
    struct quench_plan *plan; /* NULL without a model, or because of `problem` */
    struct quench_error problem;
    char *text_settings; /* of the current revision */
    bool counted;        /* for those */
    struct quench_token_count tokens;
    char *text_fault;           /* why counting failed, or NULL */
    struct quench_probe *probe; /* of the model, on the calibration set; NULL if none is stored */
    struct setup trial;         /* shown in place of the current revision while a rule is typed */
    struct quench_plan *trial_plan;
    char *change; /* the last edit, undo or redo */
    struct cost before;
    const char *new_warning; /* one that the last change brought, or NULL */
    char *path;              /* the recipe's file, or NULL */
    char *saved_yaml;        /* the recipe as it was last loaded or saved */
    bool modified;
};

/* These take the setup over. */
void draft_start(struct draft *draft, struct setup setup, const char *path);
void draft_commit(struct draft *draft, struct setup setup, const char *what);
void draft_try(struct draft *draft, struct setup setup);

void draft_end_trial(struct draft *draft);
void draft_free(struct draft *draft);
/* The old model must still be open. */
void draft_set_model(struct draft *draft, const struct quench_model *model);
/* Plans again, for the tokens that the text gives. `fault` may be NULL. */
void draft_set_count(struct draft *draft, struct quench_token_count count, const char *fault);
/* Takes the probe over. It may be NULL. */
void draft_set_probe(struct draft *draft, struct quench_probe *probe);
/* -1 undoes and 1 redoes. False if there is nothing that way. */
bool draft_travel(struct draft *draft, int direction);
/* A NULL path leaves the recipe without a file. */
void draft_mark_saved(struct draft *draft, const char *path);

const struct setup *draft_setup(const struct draft *draft);
/* What the screen shows: the trial if there is one. */
const struct quench_plan *draft_shown_plan(const struct draft *draft);
const struct quench_recipe *draft_shown_recipe(const struct draft *draft);
struct cost draft_cost(const struct draft *draft, const struct quench_plan *plan);

#endif
