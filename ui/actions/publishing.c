/* Ladders, and the card of a repository. */
#include <ctype.h>
#include <inttypes.h>

#include "ui/actions/actions.h"

/* ---- Cards ---- */

static void write_card(struct app *app, const char *name)
{
    int64_t *runs;
    char *folder = text_expand_home(name), *word = shell_word(folder);
    char *const *settings = draft_setup(&app->draft)->settings;
    struct quench_model_card_request request = {.folder = folder,
                                                .whole_folder = true,
                                                .base_model = settings[SETTING_BASE_MODEL],
                                                .license = settings[SETTING_LICENSE]};
    request.run_count = running_subjects(app, &runs);
    request.runs = runs;
    if (*folder && runner_write_card(app, &request)) {
        const char *base = request.base_model,
                   *license = request.license; /* both are plain words */
        char *command =
            must_format("quench card%s%s%s%s %s", base ? " --base-model " : "", base ? base : "",
                        license ? " --license " : "", license ? license : "", word);
        for (int i = 0; i < request.run_count; i++) {
            char *shorter = command;
            command = must_format("%s %" PRId64, shorter, runs[i]);
            free(shorter);
        }
        app_log_command(app, command);
    }
    free(runs);
    free(word);
    free(folder);
}

void act_card(struct app *app, const char *folder)
{
    if (folder) {
        write_card(app, folder);
        return;
    }
    int64_t *runs;
    int count = running_subjects(app, &runs);
    const struct quench_run *run = history_find(&app->history, runs[0]);
    char *path = must(strdup(run ? run->output : ""));
    if (run && (count > 1 || strcmp(run->format, "gguf") == 0))
        *strrchr(path, '/') = '\0';
    dialog_prompt(app, act_card, "Write README.md in", path);
    free(path);
    free(runs);
}

/* ---- Ladders ---- */

/* "3.5 4.5 2G Q8_0". The rungs point into `list`; *options is the same for the command line. */
static bool read_rungs(struct app *app, char *list, struct quench_ladder_request *request,
                       char **options)
{
    struct quench_error error;
    *options = must(strdup(""));
    request->rungs = ALLOCATE(struct quench_rung, (int64_t)strlen(list));
    for (char *word, *end; (word = strtok_r(list, ", ", &list));) {
        struct quench_rung *rung = &request->rungs[request->rung_count++];
        double number = strtod(word, &end);
        if (!isdigit((unsigned char)*word))
            rung->scheme = word;
        else if (number > 0 && (!*end || strcasecmp(end, "bpw") == 0))
            rung->target.bits_per_weight = number;
        else if (!app_check(app, quench_parse_size(word, &rung->target.bytes, &error), &error))
            return false;
        char *shorter = *options, *quoted = shell_word(word);
        *options =
            rung->target.bits_per_weight
                ? must_format("%s --bpw %g", shorter, number)
                : must_format("%s --%s %s", shorter, rung->scheme ? "scheme" : "size", quoted);
        free(shorter);
        free(quoted);
    }
    return request->rung_count > 0;
}

static void queue_rungs(struct app *app, const struct quench_ladder_request *request,
                        const char *options)
{
    struct history *history = &app->history;
    struct setup setup = setup_copy(draft_setup(&app->draft));
    quench_recipe_unfit(setup.recipe);
    app_log_command(app, setup_ladder_command(&setup, app->loader.name, request->folder, options));
    setup_free(&setup);
    history->mark_count = 0;
    int64_t first = 0;
    for (const struct quench_rung *rung = request->rungs;
         rung < request->rungs + request->rung_count; rung++) {
        if (rung->run)
            history_toggle_mark(history, rung->run);
        first = first ? first : rung->run;
    }
    app_show(app, VIEW_RUN);
    runner_go_on_with_ladder(app, first);
    for (int i = 0; i < request->rung_count; i++)
        if (!request->rungs[i].run)
            app_say(app, STYLE_WARNING, "! Rung %d is left out: %s", i + 1,
                    request->rungs[i].error.message);
}

/* With `may_prepare`, it starts the probe or the download that it lacks, and is called again. */
static void make_ladder(struct app *app, bool may_prepare)
{
    const struct setup *setup = draft_setup(&app->draft);
    struct quench_eval_request eval = setup_eval_request(setup);
    struct quench_ladder_request request = {.folder = app->ladder.folder,
                                            .resources = setup_resources(setup),
                                            .text = eval.text,
                                            .samples = eval.samples,
                                            .seq_len = eval.seq_len,
                                            .base_model = setup->settings[SETTING_BASE_MODEL],
                                            .license = setup->settings[SETTING_LICENSE]};
    struct quench_error error;
    char *list = must(strdup(app->ladder.rungs)), *options;
    bool good = read_rungs(app, list, &request, &options), needs_probe = false;
    prober_recall(app, !app->draft.probe);
    for (int i = 0; i < request.rung_count; i++)
        needs_probe |=
            !request.rungs[i].scheme && !quench_probe_suffices(app->draft.probe, setup->recipe);
    bool ready = !needs_probe && quench_model_info(app->loader.model)->has_weights;
    good = good && (ready || may_prepare) &&
           app_check(app,
                     quench_ladder_make(app->store, app->loader.model, setup->recipe,
                                        app->draft.probe, &request, ready, &error),
                     &error);
    app->ladder.awaited = good && !ready;
    if (good && ready)
        queue_rungs(app, &request, options);
    else if (good && needs_probe)
        app->ladder.awaited = prober_start(app);
    else if (good)
        loader_open(app, app->loader.name, OPEN_TO_RUN);
    free(request.rungs);
    free(options);
    free(list);
}

static void accept_folder(struct app *app, const char *name)
{
    free(app->ladder.folder);
    app->ladder.folder = text_expand_home(name);
    if (app->prober.job || app->loader.opening.task.active)
        app_say(app, STYLE_WARNING, "Wait until the probe or the download is done.");
    else if (*name)
        make_ladder(app, true);
}

void act_ladder(struct app *app, const char *rungs)
{
    if (!rungs) {
        dialog_prompt(app, act_ladder, "Ladder of", app->ladder.rungs ? app->ladder.rungs : "");
        SET_TEXT(app->dialog.text, "bits per weight, sizes or schemes: 3.5 4.5 2G Q8_0");
    } else if (*rungs) {
        text_replace(&app->ladder.rungs, rungs);
        const char *model = text_after_last(quench_model_info(app->loader.model)->source, '/');
        char *folder = must_format("%s-ladder", model);
        dialog_prompt(app, accept_folder, "Ladder, writing into",
                      app->ladder.folder ? app->ladder.folder : folder);
        free(folder);
    }
}

void publishing_go_on(struct app *app)
{
    if (app->ladder.awaited && !app->prober.job && !app->loader.opening.task.active &&
        app->dialog.kind == DIALOG_NONE)
        make_ladder(app, false);
}
