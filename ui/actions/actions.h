/* Everything that the user can do. One table feeds the keys, the footer, the help and ":". */
#ifndef QUENCH_UI_ACTIONS_H
#define QUENCH_UI_ACTIONS_H

#include "ui/app.h"

/* The second parameter of an action that takes no argument. */
#define IGNORED const char *ignored __attribute__((unused))

enum { ANYWHERE = -1, MODULE_VIEWS = -2 }; /* the second is Layers and Map */

enum need {
    NEEDS_MODEL = 1 << 0,
    NEEDS_PLAN = 1 << 1,
    NEEDS_WRITING = 1 << 2, /* it changes files or the database */
    NEEDS_TABLE = 1 << 3,
    NEEDS_ROW = 1 << 4,
    NEEDS_RULE = 1 << 5,
    NEEDS_UNDO = 1 << 6,
    NEEDS_REDO = 1 << 7,
    NEEDS_RUN = 1 << 8,
    NEEDS_LIVE_RUN = 1 << 9,
    NEEDS_STOPPED_RUN = 1 << 10,
    NEEDS_UNFINISHED_RUN = 1 << 11,
    NEEDS_DONE_RUN = 1 << 12,
    NEEDS_COMPARISON = 1 << 13,
};

struct action {
    const char *name;
    const char *argument; /* what may follow the name after ":", or NULL */
    const char *keys;     /* names from keys.h, between spaces */
    int view;             /* an enum view_id, or one of those two */
    const char *label;    /* in the footer */
    const char *help;
    action_function *perform;
    unsigned needs;
};

extern const struct action ACTIONS[];
extern const int ACTION_COUNT;

/* needs.c */
const struct action *action_named(const char *name);
/* Whether the action is that view's own. */
bool action_is_of(const struct action *action, enum view_id view);
const char *action_view_title(const struct action *action);
/* Why it cannot be done now; NULL if it can. */
const char *action_obstacle(const struct app *app, const struct action *action);

/* dispatch.c */
void action_handle_key(struct app *app, const struct key *key);
action_function act_command, act_click_action, act_click_row;

/* moving.c */
action_function act_up, act_down, act_page_up, act_page_down, act_first, act_last, act_view,
    act_next_view, act_previous_view, act_help, act_log, act_next_page, act_previous_page,
    act_click_page;

/* searching.c */
action_function act_search, act_next_match, act_previous_match, act_filter, act_back;

/* sorting.c */
action_function act_sort_by, act_sort_next, act_sort_previous, act_reverse;

/* tree.c */
action_function act_toggle, act_unfold, act_fold, act_fold_all, act_regroup, act_detail, act_mark,
    act_mark_matches, act_more_bits, act_fewer_bits, act_scheme, act_ignore;

/* map.c */
action_function act_next_layer, act_previous_layer, act_layers_on, act_layers_back, act_select,
    act_select_rows, act_zoom, act_colour_by, act_reveal;

/* rules.c */
action_function act_add_rule, act_edit_rule, act_delete_rule, act_raise_rule, act_lower_rule;

/* settings.c */
action_function act_set, act_change, act_reset;

/* recipe.c */
action_function act_undo, act_redo, act_save, act_load, act_editor;

/* fitting.c */
action_function act_probe, act_fit;
/* Makes the fit that was waiting for a probe, once it can. */
void fitting_go_on(struct app *app);

/* running.c */
action_function act_run, act_pause, act_resume, act_cancel, act_evaluate, act_evaluate_on,
    act_add_rival;
/* The run that a key means: the selected one in History, else the watched one. May be NULL. */
const struct quench_run *running_subject(const struct app *app);
/* The same if it is live, else any that is. */
const struct quench_run *running_live_subject(const struct app *app);
/* The runs that a key for several means: the compared ones, the marked ones, or that. Free *ids. */
int running_subjects(const struct app *app, int64_t **ids);
void running_offer_resume(struct app *app);

/* publishing.c */
action_function act_ladder, act_card;
/* Makes the ladder that was waiting for a probe or the weights, once it can. */
void publishing_go_on(struct app *app);

/* records.c */
action_function act_watch, act_mark_run, act_rename, act_note, act_delete, act_fork, act_compare,
    act_export;

/* tokens.c */
action_function act_tokens, act_next_sample, act_previous_sample, act_ids, act_add_text;

/* session.c */
action_function act_open, act_quit, act_quit_now, act_repaint, act_mouse, act_colour, act_read_only;

#endif
