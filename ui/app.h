/* The workbench's state. One thread owns it: actions change it, and views draw it. */
#ifndef QUENCH_UI_APP_H
#define QUENCH_UI_APP_H

#include "ui/dialog.h"
#include "ui/state/counter.h"
#include "ui/state/draft.h"
#include "ui/state/history.h"
#include "ui/state/loader.h"
#include "ui/state/map.h"
#include "ui/state/preview.h"
#include "ui/state/prober.h"
#include "ui/state/runner.h"
#include "ui/views/view.h"

/* A part of the screen that a click acts on. */
struct hotspot {
    struct rect area;
    action_function *act;
    int number; /* passed as the argument */
};

enum { MOST_HOTSPOTS = 512 };

struct app {
    struct quench_store *store;
    struct loader loader;
    struct draft draft;
    struct setup defaults; /* what the settings would be if nobody had chosen */
    struct counter counter;
    struct outline outline;
    struct map map;
    struct history history;
    struct runner runner;
    struct prober prober;
    struct preview preview;
    struct {
        char *rungs, *folder; /* as last typed */
        bool awaited;         /* once the probe or the weights are there */
    } ladder;

    enum view_id view;
    enum view_id tab; /* the last view that has a tab, which help and the log return to */
    struct view_state views[VIEW_COUNT];
    struct dialog dialog;
    struct hotspot hotspots[MOST_HOTSPOTS];
    int hotspot_count, click_x;
    bool mouse, read_only, wants_detail, too_small;
    int compare_page;

    char message[1200];
    enum style message_style;
    struct text_list log; /* messages, and equivalent commands after "$ " */

    char *typed_pattern; /* of the rule being typed */
    struct text_list generated_patterns;
    char *rejected_yaml; /* what the editor left that did not parse */
    char *offered_yaml;  /* unsaved edits from an earlier start, until the user decides */
    bool edits_unrecorded;

    bool quitting;
    bool leaving_runs; /* on quitting, a job goes on in a process of its own instead of pausing */
    struct quench_error outcome;
    char exit_message[256]; /* printed once the terminal is given back */
};

/* A line that shows until the next key. */
void app_say(struct app *app, enum style style, const char *format, ...) FORMATS(3);
/* Shows the error unless `status` is QUENCH_OK, and says whether it is. */
bool app_check(struct app *app, enum quench_status status, const struct quench_error *error);
/* Logs the command line that does what the user just did, and frees it. */
void app_log_command(struct app *app, char *command);

/* Whether this process is converting that run. */
bool runner_holds(const struct app *app, int64_t run);
void app_show(struct app *app, enum view_id view);
void app_add_hotspot(struct app *app, struct canvas canvas, action_function *act, int number);

/* ---- state/edits.c ---- */

/* Looks for a stored probe if the calibration set has changed, or in any case if `afresh`. */
void prober_recall(struct app *app, bool afresh);

/* Makes `setup` the next revision, and takes it over. */
void app_edit(struct app *app, struct setup setup, const char *format, ...) FORMATS(3);
/* The same for a new recipe with the present settings. */
void app_edit_recipe(struct app *app, struct quench_recipe *recipe, const char *what);
void app_after_edit(struct app *app);

/* Unsaved edits are kept in the database, under the model's name. */
void app_record_edits(struct app *app);
void app_recover_edits(struct app *app);
/* Asks about recovered edits, if that is due. */
void app_offer_edits(struct app *app);

#endif
