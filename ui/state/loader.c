#include "ui/state/loader.h"

#include "ui/app.h"

enum { MOST_RECENT = 12 };
static const char RECENT_KEY[] = "recent models";

struct text_list loader_recent(struct app *app)
{
    struct text_list names = {0};
    struct quench_error error;
    char *lines = NULL;
    if (quench_store_recall(app->store, RECENT_KEY, &lines, &error) != QUENCH_OK)
        return names;
    for (char *rest = lines, *name; (name = strsep(&rest, "\n"));)
        if (*name)
            text_list_add(&names, must(strdup(name)));
    free(lines);
    return names;
}

static void note_recent(struct app *app, const char *name)
{
    struct text_list names = loader_recent(app);
    struct quench_error error;
    char *lines = must(strdup(name));
    for (int i = 0; i < smaller(names.count, MOST_RECENT - 1); i++) {
        char *shorter = lines;
        if (strcmp(names.items[i], name) != 0) {
            lines = must_format("%s\n%s", shorter, names.items[i]);
            free(shorter);
        }
    }
    if (!app->read_only && (!names.count || strcmp(names.items[0], name) != 0))
        app_check(app, quench_store_remember(app->store, RECENT_KEY, lines, &error), &error);
    free(lines);
    text_list_free(&names);
}

static enum quench_status read_model(void *data, const struct quench_observer *observer,
                                     struct quench_error *error)
{
    struct opening *opening = data;
    enum quench_fetch fetch =
        opening->purpose == OPEN_TO_RUN ? QUENCH_FETCH_WEIGHTS : QUENCH_FETCH_CONFIG;
    struct quench_model *model;
    enum quench_status status = quench_model_open(opening->name, fetch, observer, &model, error);
    if (status != QUENCH_OK)
        return status;
    int count = quench_model_info(model)->module_count;
    const char **names = ALLOCATE(const char *, count);
    for (int i = 0; i < count; i++)
        names[i] = quench_model_module(model, i)->name;
    opening->model = model;
    opening->naming = naming_new(names, count);
    return QUENCH_OK;
}

void loader_open(struct app *app, const char *name, enum open_purpose purpose)
{
    struct opening *opening = &app->loader.opening;
    if (opening->task.active) {
        app_say(app, STYLE_WARNING, "Still fetching %s; Esc stops that.", opening->name);
        return;
    }
    text_replace(&opening->name, name);
    opening->purpose = purpose;
    task_start(&opening->task, read_model, opening);
}

static void drop_model(struct loader *loader)
{
    task_cancel(&loader->statistics.task);
    task_wait(&loader->statistics.task);
    loader->statistics.module = -1;
    naming_free(loader->naming);
    quench_model_close(loader->model);
}

/* Measured: curses, threads and databases; then the model's tables, plans, the tree and results. */
static void reserve_ram(const struct quench_model_info *info)
{
    enum { OWN_BYTES = 8 << 20, BYTES_PER_TENSOR = 256, BYTES_PER_MODULE = 768 };
    quench_reserve_ram(OWN_BYTES + (int64_t)BYTES_PER_TENSOR * info->tensor_count +
                       (int64_t)BYTES_PER_MODULE * info->module_count);
}

/* A fit's rules are for one model. Says whether there were any. */
static bool drop_fitted_rules(struct app *app)
{
    const struct setup *present = draft_setup(&app->draft);
    struct setup setup = setup_copy(present);
    quench_recipe_unfit(setup.recipe);
    bool fitted =
        quench_recipe_rule_count(setup.recipe) < quench_recipe_rule_count(present->recipe);
    if (fitted)
        draft_commit(&app->draft, setup, "dropped the fitted rules");
    else
        setup_free(&setup);
    return fitted;
}

static void adopt(struct app *app)
{
    struct loader *loader = &app->loader;
    struct opening *opening = &loader->opening;
    app_record_edits(app);
    history_forget_errors(app);
    counter_stop(&app->counter);
    reserve_ram(quench_model_info(opening->model));
    bool is_other = loader->model && opening->purpose == OPEN_TO_BROWSE &&
                    strcmp(quench_model_info(loader->model)->source,
                           quench_model_info(opening->model)->source) != 0;
    if (is_other && drop_fitted_rules(app))
        app_say(app, STYLE_WARNING, "Dropped the rules that were fitted to the last model.");
    draft_set_model(&app->draft, opening->model);
    outline_close(&app->outline);
    drop_model(loader);
    loader->model = opening->model;
    loader->naming = opening->naming;
    opening->model = NULL;
    opening->naming = NULL;
    text_replace(&loader->name, opening->name);
    outline_open(&app->outline, loader->model);
    map_close(&app->map);
    map_open(&app->map, &app->outline);
    outline_filter(&app->outline, app->views[VIEW_LAYERS].filter);
    prober_recall(app, true);
    history_refresh(app);
    if (opening->purpose == OPEN_TO_RUN)
        return;
    note_recent(app, quench_model_info(loader->model)->source);
    if (!app->draft.modified)
        app_recover_edits(app);
    struct quench_error error;
    if (app->view == VIEW_LAYERS && !app->message[0] && !app->read_only && app->draft.plan &&
        quench_plan_check(app->draft.plan, &error) == QUENCH_OK)
        app_say(app, STYLE_PLAIN, "Press r to run this recipe, or change it first.");
}

bool loader_collect(struct app *app)
{
    struct statistics *statistics = &app->loader.statistics;
    if (task_collect(&statistics->task) && statistics->task.cancelled)
        statistics->module = -1;
    struct opening *opening = &app->loader.opening;
    /* A dialog may be about the rows of the model that is open. */
    bool must_wait = app->loader.model && app->dialog.kind != DIALOG_NONE;
    if (must_wait || !task_collect(&opening->task))
        return false;
    if (opening->task.status == QUENCH_OK) {
        adopt(app);
    } else if (opening->task.cancelled) {
        app_say(app, STYLE_WARNING, "Stopped fetching %s; what has come is kept.", opening->name);
    } else if (opening->purpose == OPEN_AT_START) {
        app->outcome = opening->task.error;
        app->quitting = true;
    } else {
        app_check(app, opening->task.status, &opening->task.error);
    }
    return opening->purpose == OPEN_TO_RUN;
}

void loader_close(struct loader *loader)
{
    task_cancel(&loader->opening.task);
    task_wait(&loader->opening.task);
    naming_free(loader->opening.naming);
    quench_model_close(loader->opening.model);
    free(loader->opening.name);
    drop_model(loader);
    free(loader->name);
}

static enum quench_status read_statistics(void *data, const struct quench_observer *observer,
                                          struct quench_error *error)
{
    struct statistics *statistics = data;
    return quench_model_stats(statistics->model, statistics->module, observer, &statistics->stats,
                              error);
}

const struct statistics *loader_statistics(struct loader *loader, int module)
{
    struct statistics *statistics = &loader->statistics;
    if (statistics->task.active) {
        if (statistics->module != module)
            task_cancel(&statistics->task);
        return NULL;
    }
    if (statistics->module == module)
        return statistics;
    statistics->model = loader->model;
    statistics->module = module;
    task_start(&statistics->task, read_statistics, statistics);
    return NULL;
}
