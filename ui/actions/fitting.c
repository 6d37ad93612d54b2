/* Probing the model's sensitivity, and fitting the recipe to a size. */
#include <math.h>

#include "ui/actions/actions.h"

/* A bare number below this is bits per weight, since no model is so few bytes. */
static const double MOST_BITS = 64;

/* Without the rules of an earlier fit, which the command line would pin. */
static void log_command(struct app *app, const char *verb, const char *ending)
{
    struct setup setup = setup_copy(draft_setup(&app->draft));
    quench_recipe_unfit(setup.recipe);
    char *command = setup_command(&setup, verb, app->loader.name, NULL);
    app_log_command(app, must_format("%s%s", command, ending));
    free(command);
    setup_free(&setup);
}

static void start_probe(struct app *app, IGNORED)
{
    if (prober_start(app))
        log_command(app, "probe", app->draft.probe ? " --no-reuse" : "");
}

void act_probe(struct app *app, IGNORED)
{
    if (app->prober.job) {
        quench_job_stop(app->prober.job);
        return;
    }
    prober_recall(app, true);
    if (!quench_probe_suffices(app->draft.probe, draft_setup(&app->draft)->recipe)) {
        start_probe(app, NULL);
        return;
    }
    dialog_ask(app, start_probe, "Probe", "The model has been probed on this text, which took %s.",
               words_duration(quench_probe_info(app->draft.probe)->seconds).text);
    dialog_add_answer(app, 'n', NULL, "Keep that probe");
    dialog_add_answer(app, 'y', "again", "Probe again");
}

/* "4.5G", "4.25", "4.25 bpw" or "card 24G ram 96G". *option is that as options. */
static bool read_target(struct app *app, const char *text, struct quench_target *target,
                        struct words *option)
{
    struct quench_error error;
    char *end;
    double number = strtod(text, &end);
    end += strspn(end, " ");
    *target = (struct quench_target){0};
    if (number > 0 && isfinite(number) &&
        (*end ? strcasecmp(end, "bpw") == 0 : number < MOST_BITS)) {
        target->bits_per_weight = number;
        *option = words_of(" --bpw %g", number);
        return true;
    }
    *option = (struct words){""};
    for (const char *at = text; *at; at += strspn(at, " ,")) {
        const char *key = !strncasecmp(at, "card", 4)  ? "card"
                          : !strncasecmp(at, "ram", 3) ? "ram"
                                                       : "";
        at += strlen(key) + strspn(at + strlen(key), " ");
        const char *next = *key ? strcasestr(at, *key == 'c' ? " ram" : " card") : NULL;
        int length = next ? (int)(next - at) : (int)strlen(at);
        struct words size = words_of("%.*s", length - (length && at[length - 1] == ','), at);
        int64_t *bytes = !*key         ? &target->bytes
                         : *key == 'c' ? &target->card_bytes
                                       : &target->ram_bytes;
        if (!app_check(app, quench_parse_size(size.text, bytes, &error), &error))
            return false;
        char *word = shell_word(size.text);
        *option = words_of("%s --%s %s", option->text, *key ? key : "size", word);
        free(word);
        at += length;
    }
    return true;
}

static void tell_sides(struct app *app)
{
    struct quench_serving serving = quench_plan_serving(app->draft.plan);
    if (serving.cpu_moe)
        app_say(app, STYLE_PLAIN, "%s on %s card and %s in RAM; Plan (4) has the command.",
                quench_format_size(serving.card_weight_bytes + serving.card_cache_bytes).text,
                serving.cards > 1 ? "each" : "the", quench_format_size(serving.ram_bytes).text);
}

static void adopt_fit(struct app *app, const struct quench_fit *fit, const char *text,
                      struct words option)
{
    struct setup setup = setup_copy(draft_setup(&app->draft));
    quench_recipe_free(setup.recipe);
    setup.recipe = fit->recipe;
    app_edit(app, setup, "fitted to %s", text);
    log_command(app, "fit", words_of("%.60s -o recipe.yaml", option.text).text);
    if (!fit->is_full)
        app_say(app, STYLE_WARNING,
                "! No recipe comes within 1%% of %s; this is the best below it.",
                words_size(fit->target_bytes).text);
    else if (app->draft.plan && !strstr(option.text, "--size") && !strstr(option.text, "--bpw"))
        tell_sides(app);
}

static void fit_to(struct app *app, const char *text, bool may_probe)
{
    const struct quench_recipe *recipe = draft_setup(&app->draft)->recipe;
    struct quench_target target;
    struct quench_fit fit;
    struct quench_error error;
    struct words option;
    if (!read_target(app, text, &target, &option) ||
        !app_check(app,
                   quench_fit(app->loader.model, recipe, app->draft.probe, target, &fit, &error),
                   &error))
        return;
    if (may_probe ? quench_probe_suffices(app->draft.probe, recipe) : app->draft.probe != NULL) {
        adopt_fit(app, &fit, text, option);
        return;
    }
    quench_recipe_free(fit.recipe);
    if (!may_probe)
        app_say(app, STYLE_WARNING, "The model or the text changed meanwhile; F fits again.");
    else if (app->read_only)
        app_say(app, STYLE_PLAIN, "A fit needs a probe, and the workbench is read-only.");
    else if (!app->prober.job)
        start_probe(app, NULL);
    text_replace(&app->prober.awaited_target, app->prober.job ? text : NULL);
}

void act_fit(struct app *app, const char *text)
{
    if (!text) {
        dialog_prompt(app, act_fit, "Fit to", "");
        SET_TEXT(app->dialog.text, "4.5G, 4.25 bpw, card 24G, or card 24G ram 96G");
    } else if (*text) {
        prober_recall(app, !app->draft.probe);
        fit_to(app, text, true);
    }
}

void fitting_go_on(struct app *app)
{
    char *text = app->prober.awaited_target;
    if (!text || app->prober.job || app->loader.opening.task.active ||
        app->dialog.kind != DIALOG_NONE)
        return;
    app->prober.awaited_target = NULL;
    app->message[0] = '\0';
    fit_to(app, text, false);
    free(text);
}
