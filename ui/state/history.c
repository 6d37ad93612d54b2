#include "ui/state/history.h"

#include <math.h>

#include "ui/app.h"

static const double POLL_SECONDS = 0.5;
enum { SPARE_POLLS = 4 }; /* to see past the gap between two queued runs of another process */

const struct quench_run *history_find(const struct history *history, int64_t run)
{
    for (int i = 0; i < history->list->count; i++)
        if (history->list->runs[i].id == run)
            return &history->list->runs[i];
    return NULL;
}

const struct quench_run *history_newest(const struct history *history,
                                        enum quench_run_status status)
{
    for (int i = 0; i < history->list->count; i++)
        if (history->list->runs[i].status == status)
            return &history->list->runs[i];
    return NULL;
}

/* ---- Results ---- */

/* The latest of each that has finished a layer. For errors, one of the same base scheme is best. */
static void choose_sources(struct results *results, const struct quench_run_list *list)
{
    bool same_scheme = false;
    for (int i = 0; i < list->count && !(same_scheme && results->calibrated); i++) {
        const struct quench_run *run = &list->runs[i];
        enum quench_likeness likeness =
            run->layers_done
                ? quench_run_likeness(run, results->model, results->recipe, results->method.text)
                : QUENCH_OTHER_WEIGHTS;
        if (likeness != QUENCH_OTHER_WEIGHTS && !results->calibrated && run->calibration_tokens > 0)
            results->calibrated = run->id;
        bool alike = strcmp(run->scheme, results->scheme.text) == 0;
        if (likeness == QUENCH_SAME_ROUNDING && (!results->measured || (alike && !same_scheme))) {
            results->measured = run->id;
            same_scheme = alike;
        }
    }
}

static enum quench_status load_results(void *data, const struct quench_observer *observer,
                                       struct quench_error *error)
{
    (void)observer;
    struct results *results = data;
    struct quench_store *store = NULL;
    struct quench_run_detail *other = NULL;
    struct quench_run_list *list = NULL;
    enum quench_status status = quench_store_open(results->database, &store, error);
    if (status == QUENCH_OK && results->recipe)
        status = quench_store_runs(store, &list, error);
    if (list)
        choose_sources(results, list);
    quench_run_list_free(list);
    if (status == QUENCH_OK && results->watched)
        status = quench_store_run(store, results->watched, &results->detail, error);
    if (status == QUENCH_OK && results->measured && results->measured != results->watched)
        status = quench_store_run(store, results->measured, &other, error);
    if (status == QUENCH_OK && results->measured)
        results->errors = module_errors_of(results->model, other ? other : results->detail);
    if (status == QUENCH_OK && results->calibrated && results->calibrated != results->watched)
        status = quench_store_run(store, results->calibrated, &results->similar, error);
    quench_run_detail_free(other);
    quench_store_close(store);
    return status;
}

static void drop_results(struct results *results)
{
    task_wait(&results->task);
    quench_run_detail_free(results->detail);
    quench_run_detail_free(results->similar);
    quench_recipe_free(results->recipe);
    module_errors_free(&results->errors);
    *results = (struct results){0};
}

static void take_results(struct app *app)
{
    struct history *history = &app->history;
    struct results *results = &history->results;
    /* A run that was deleted meanwhile is no fault: a newer loading is already due. */
    if (results->task.status == QUENCH_OK) {
        struct quench_run_detail *old = history->detail;
        history->detail = results->detail;
        results->detail = old;
        if (results->model && !results->task.cancelled) {
            bool is_watched = results->calibrated && !results->similar;
            history->measured = results->measured;
            outline_swap_errors(&app->outline, &results->errors);
            outline_set_similarities(&app->outline,
                                     is_watched ? history->detail : results->similar);
        }
    } else if (!history->results_stale) {
        app_check(app, results->task.status, &results->task.error);
    }
    drop_results(results);
}

void history_follow_draft(struct app *app)
{
    struct history *history = &app->history;
    if (!app->draft.plan)
        return;
    const struct setup *setup = draft_setup(&app->draft);
    const struct quench_plan_summary *plan = quench_plan_summary(app->draft.plan);
    const char *imatrix = setup_get(setup, "imatrix");
    char *rounding =
        must_format("%s %s %s %s %s %s %s%s", setup_get(setup, "positive-scales"),
                    setup_get(setup, "rotate"), plan->method, plan->format, plan->scheme,
                    setup_get(setup, "damp"), imatrix ? imatrix : "", app->draft.text_settings);
    if (!history->rounding || strcmp(rounding, history->rounding) != 0) {
        module_errors_free(&app->outline.errors);
        task_cancel(&history->results.task);
        history->results_stale = true;
    }
    free(history->rounding);
    history->rounding = rounding;
}

void history_forget_errors(struct app *app)
{
    drop_results(&app->history.results);
    app->history.measured = 0;
    app->history.results_stale = true;
}

/* ---- The list ---- */

/* 0 if there is none. */
static int64_t live_elsewhere(const struct app *app)
{
    const struct quench_run_list *list = app->history.list;
    for (int i = 0; i < list->count; i++)
        if (list->runs[i].status == QUENCH_RUN_RUNNING && !runner_holds(app, list->runs[i].id))
            return list->runs[i].id;
    return 0;
}

static void drop_deleted_marks(struct history *history)
{
    int kept = 0;
    for (int i = 0; i < history->mark_count; i++)
        if (history_find(history, history->marks[i]))
            history->marks[kept++] = history->marks[i];
    history->mark_count = kept;
}

/* Says whether a run has come, gone, changed state or finished a layer. */
static bool read_list(struct app *app)
{
    struct history *history = &app->history;
    struct quench_run_list *old = history->list, *list;
    struct quench_error error;
    if (!app_check(app, quench_store_runs(app->store, &list, &error), &error))
        return false;
    bool changed = old->count != list->count;
    for (int i = 0; !changed && i < list->count; i++)
        changed = old->runs[i].status != list->runs[i].status ||
                  old->runs[i].layers_done != list->runs[i].layers_done;
    history->list = list;
    quench_run_list_free(old);
    drop_deleted_marks(history);
    int64_t live = live_elsewhere(app);
    if (!history_find(history, history->watched))
        history->watched = live ? live : list->count ? list->runs[0].id : 0;
    history->spare_polls = live ? SPARE_POLLS : larger(0, history->spare_polls - 1);
    history->next_poll = history->spare_polls ? clock_seconds() + POLL_SECONDS : 0;
    return changed;
}

void history_refresh(struct app *app)
{
    read_list(app);
    app->history.results_stale = true;
}

void history_collect(struct app *app)
{
    struct history *history = &app->history;
    if (history->next_poll && clock_seconds() >= history->next_poll) {
        history->next_poll = 0;
        history->results_stale |= read_list(app);
    }
    history_follow_draft(app);
    if (task_collect(&history->results.task))
        take_results(app);
    if (!history->results_stale || history->results.task.active)
        return;
    history->results_stale = false;
    history->results = (struct results){
        .database = quench_store_path(app->store),
        .model = app->loader.model,
        .watched = history->watched,
    };
    if (app->draft.plan) {
        const struct quench_plan_summary *plan = quench_plan_summary(app->draft.plan);
        history->results.recipe = must(quench_recipe_copy(draft_setup(&app->draft)->recipe));
        history->results.method = words_of("%s", plan->method);
        history->results.scheme = words_of("%s", plan->scheme);
    }
    task_start(&history->results.task, load_results, &history->results);
}

int history_timeout(const struct history *history)
{
    if (history->results_stale && !history->results.task.active)
        return 0;
    if (!history->next_poll)
        return -1;
    return larger(0, (int)ceil((history->next_poll - clock_seconds()) * 1000));
}

void history_watch(struct app *app, int64_t run)
{
    app->history.watched = run;
    history_refresh(app);
}

bool history_is_marked(const struct history *history, int64_t run)
{
    for (int i = 0; i < history->mark_count; i++)
        if (history->marks[i] == run)
            return true;
    return false;
}

void history_toggle_mark(struct history *history, int64_t run)
{
    int kept = 0;
    for (int i = 0; i < history->mark_count; i++)
        if (history->marks[i] != run)
            history->marks[kept++] = history->marks[i];
    if (kept == history->mark_count) {
        history->marks = must(reallocarray(history->marks, kept + 1, sizeof *history->marks));
        history->marks[kept++] = run;
    }
    history->mark_count = kept;
}

/* ---- Comparing ---- */

static void drop_comparison(struct history *history)
{
    quench_comparison_free(history->comparison);
    history->comparison = NULL;
}

/* Oldest first, so that the first is the one the others are judged against. */
static int choose_runs(const struct history *history, int64_t *runs)
{
    const struct quench_run_list *list = history->list;
    int count = 0, wanted = larger(2, history->mark_count), unmarked = wanted - history->mark_count;
    for (int i = 0; i < list->count; i++) {
        if (history_is_marked(history, list->runs[i].id) ||
            (list->runs[i].status == QUENCH_RUN_DONE &&
             strcmp(list->runs[i].format, "imatrix") != 0 && unmarked-- > 0))
            runs[wanted - ++count] = list->runs[i].id;
    }
    return count;
}

void history_compare(struct app *app)
{
    struct history *history = &app->history;
    struct quench_error error;
    drop_comparison(history);
    int64_t *runs = ALLOCATE(int64_t, history->mark_count + 2);
    int count = choose_runs(history, runs);
    if (count >= 2)
        app_check(app, quench_compare(app->store, runs, count, &history->comparison, &error),
                  &error);
    free(runs);
}

void history_free(struct history *history)
{
    drop_results(&history->results);
    drop_comparison(history);
    quench_run_detail_free(history->detail);
    quench_run_list_free(history->list);
    free(history->marks);
    free(history->rounding);
}
