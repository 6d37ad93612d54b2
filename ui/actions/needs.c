/* Finding an action, and whether it can be done now. */
#include "ui/actions/actions.h"

const struct action *action_named(const char *name)
{
    for (int i = 0; i < ACTION_COUNT; i++)
        if (strcmp(ACTIONS[i].name, name) == 0)
            return &ACTIONS[i];
    return NULL;
}

bool action_is_of(const struct action *action, enum view_id view)
{
    return action->view == MODULE_VIEWS ? view == VIEW_LAYERS || view == VIEW_MAP
                                        : action->view == (int)view;
}

const char *action_view_title(const struct action *action)
{
    return action->view == ANYWHERE       ? ""
           : action->view == MODULE_VIEWS ? "Layers, Map"
                                          : VIEWS[action->view]->title;
}

const char *action_obstacle(const struct app *app, const struct action *action)
{
    const struct draft *draft = &app->draft;
    const struct runner *runner = &app->runner;
    const struct quench_run *run = running_subject(app);
    enum quench_run_status status = run ? run_view_live(app, run).status : QUENCH_RUN_CANCELLED;
    bool unfinished = status != QUENCH_RUN_DONE && status != QUENCH_RUN_CANCELLED;
    bool evaluating = runner->job && runner->current.evaluation;
    bool comparing = app->view == VIEW_COMPARE && app->history.comparison;
    int item = view_item(app);
    const struct {
        unsigned need;
        bool met;
        const char *obstacle;
    } checks[] = {
        {NEEDS_WRITING, !app->read_only, "The workbench is read-only; :read-only ends that."},
        {NEEDS_MODEL | NEEDS_PLAN, app->loader.model, "No model is open; o opens one."},
        {NEEDS_PLAN, draft->plan, "The recipe has no plan; u undoes the last edit."},
        {NEEDS_TABLE, app->views[app->view].table, "There is no list on this screen."},
        {NEEDS_ROW, item >= 0 || (app->view == VIEW_MAP && action->view != ANYWHERE),
         "No row is selected."},
        {NEEDS_RULE, item >= 0 && item < quench_recipe_rule_count(draft_setup(draft)->recipe),
         "No rule is selected; a adds one."},
        {NEEDS_UNDO, draft->current > 0, "There is nothing to undo."},
        {NEEDS_REDO, draft->current < draft->count - 1, "There is nothing to redo."},
        {NEEDS_RUN, run, "There is no run yet; r starts one."},
        {NEEDS_LIVE_RUN, running_live_subject(app), "No run is going."},
        {NEEDS_STOPPED_RUN,
         unfinished && status != QUENCH_RUN_RUNNING &&
             !(runner->job && runner_has_errand(runner, run->id)),
         "This run is not paused; choose one in History (6)."},
        {NEEDS_UNFINISHED_RUN, unfinished || evaluating, "There is nothing to cancel."},
        {NEEDS_DONE_RUN,
         comparing || (app->view == VIEW_HISTORY && app->history.mark_count) ||
             (status == QUENCH_RUN_DONE && !runner_has_errand(runner, run->id)),
         "Choose a finished run that is not being evaluated, in History (6)."},
        {NEEDS_COMPARISON, comparing, "Comparing takes two runs."},
    };
    for (int i = 0; i < LENGTH(checks); i++)
        if (action->needs & checks[i].need && !checks[i].met)
            return checks[i].obstacle;
    return NULL;
}
