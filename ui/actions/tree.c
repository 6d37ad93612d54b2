/* Folding and marking in the Layers view, and edits of what is selected there or in Map. */
#include "ui/actions/actions.h"
#include "ui/state/rewrite.h"

static bool *selected_openness(const struct app *app)
{
    return outline_openness(&app->outline, app->outline.selected);
}

void act_detail(struct app *app, IGNORED)
{
    app->wants_detail = !app->wants_detail;
}

void act_toggle(struct app *app, IGNORED)
{
    bool *open = selected_openness(app);
    if (open)
        *open = !*open;
    else
        act_detail(app, NULL);
}

void act_unfold(struct app *app, IGNORED)
{
    bool *open = selected_openness(app);
    if (open && *open)
        act_down(app, NULL);
    else if (open)
        *open = true;
}

void act_fold(struct app *app, IGNORED)
{
    struct outline *outline = &app->outline;
    bool *open = selected_openness(app);
    if (open && *open)
        *open = false;
    else if (outline->nodes[outline->selected].depth > 0)
        outline->selected = outline->nodes[outline->selected].parent;
}

void act_fold_all(struct app *app, IGNORED)
{
    outline_fold_all(&app->outline);
}

void act_regroup(struct app *app, IGNORED)
{
    outline_regroup(&app->outline, !app->outline.by_role);
    app_say(app, STYLE_PLAIN, "Grouped by %s.", app->outline.by_role ? "role" : "layer");
}

static bool is_selected(const struct outline *outline, int module)
{
    return outline->passes[module] && outline_contains(outline, outline->selected, module);
}

static int count_marks(const struct outline *outline)
{
    int count = 0;
    for (int i = 0; i < outline->module_count; i++)
        count += outline->marked[i];
    return count;
}

static void report_marks(struct app *app)
{
    int count = count_marks(&app->outline);
    if (count)
        app_say(app, STYLE_PLAIN, "%s marked: edits go to them until Esc clears the marks.",
                words_plural(count, "module").text);
}

void act_mark(struct app *app, IGNORED)
{
    struct outline *outline = &app->outline;
    struct totals totals = outline_totals(outline, outline->selected);
    const bool *open = selected_openness(app);
    for (int i = 0; i < outline->module_count; i++)
        if (is_selected(outline, i))
            outline->marked[i] = totals.marked < totals.modules;
    if (!open || !*open)
        act_down(app, NULL);
    report_marks(app);
}

void act_mark_matches(struct app *app, const char *text)
{
    struct outline *outline = &app->outline;
    const struct view_state *state = &app->views[VIEW_LAYERS];
    struct quench_error error;
    if (!text && !state->search[0] && !state->filter[0]) {
        dialog_prompt(app, act_mark_matches, "Mark all that match", "");
        return;
    }
    bool *matches = ALLOCATE(bool, outline->module_count);
    if (outline_match(outline, text ? text : state->search, matches, &error)) {
        for (int i = 0; i < outline->module_count; i++)
            outline->marked[i] |= matches[i] && outline->passes[i];
        app_say(app, STYLE_PLAIN, "Nothing matches.");
        report_marks(app);
    } else {
        app_check(app, error.status, &error);
    }
    free(matches);
}

/* ---- Edits ---- */

/* The marked modules, or else those of the selected row, as one batch. */
struct target {
    struct rewrite rewrite;
    char *name;
    int64_t parameters;
};

static void release(struct target *target)
{
    free(target->rewrite.batches);
    free(target->name);
}

static bool select_target(struct app *app, struct target *target)
{
    const struct outline *outline = &app->outline;
    bool on_map = app->view == VIEW_MAP;
    int marks = on_map ? 0 : count_marks(outline), asked = 0;
    uint8_t *chosen = ALLOCATE(uint8_t, outline->module_count);
    bool *selected_cells = ALLOCATE(bool, app->map.cell_count + 1); /* after one for routers */
    for (int cell = 0; on_map && cell < app->map.cell_count; cell++)
        selected_cells[cell + 1] = map_selects(&app->map, cell);
    for (int i = 0; i < outline->module_count; i++) {
        chosen[i] = on_map  ? selected_cells[app->map.cells[i] + 1] && outline->passes[i]
                    : marks ? outline->marked[i]
                            : is_selected(outline, i);
        asked += chosen[i] && rewrite_can_change(quench_model_module(outline->model, i));
    }
    free(selected_cells);
    bool by_tensor = text_has_word("gguf mlx", setup_get(draft_setup(&app->draft), "format"));
    int count = rewrite_close_set(outline->model, by_tensor, chosen);
    char *name = on_map  ? map_selection_name(&app->map)
                 : marks ? must_format("%d marked", marks)
                         : outline_path(outline, outline->selected);
    *target = (struct target){
        .rewrite = {outline->model, app->loader.naming, app->draft.plan, chosen, 1,
                    .generated = &app->generated_patterns},
        .name =
            count > asked ? must_format("%s + %d fused", name, count - asked) : must(strdup(name)),
    };
    free(name);
    for (int i = 0; i < outline->module_count; i++) {
        const struct quench_module *module = quench_model_module(outline->model, i);
        target->parameters += chosen[i] ? module->rows * module->columns : 0;
    }
    if (count)
        return true;
    app_say(app, STYLE_PLAIN,
            on_map ? "Those layers have no such module." : "Routers are never quantized.");
    release(target);
    return false;
}

static void apply(struct app *app, const struct target *target)
{
    const struct rewrite *rewrite = &target->rewrite;
    struct setup setup = setup_copy(draft_setup(&app->draft));
    struct quench_error error;
    const char *scheme = rewrite->schemes[0].text;
    if (app_check(app, rewrite_apply(rewrite, setup.recipe, &error), &error))
        app_edit(app, setup, "%s → %s%s", target->name, *scheme ? scheme : "ignored",
                 rewrite->batch_count > 1 ? " and others" : "");
    else
        setup_free(&setup);
}

static void step_bits(struct app *app, int direction)
{
    struct target target;
    struct quench_error error;
    if (!select_target(app, &target))
        return;
    if (rewrite_step_bits(&target.rewrite, direction, &error))
        apply(app, &target);
    else
        app_say(app, STYLE_PLAIN, "%s", error.message);
    release(&target);
}

void act_more_bits(struct app *app, IGNORED)
{
    step_bits(app, 1);
}

void act_fewer_bits(struct app *app, IGNORED)
{
    step_bits(app, -1);
}

static void offer_scheme(struct app *app, struct target *target, const char *scheme,
                         const char *note)
{
    struct quench_error error;
    struct quench_trial trial;
    for (int i = 0; i < app->dialog.count; i++)
        if (strcasecmp(app->dialog.choices[i].value, scheme) == 0)
            return;
    if (rewrite_try(&target->rewrite, 0, strcmp(scheme, "ignore") ? scheme : NULL, false,
                    app->draft.probe, &trial, &error) != QUENCH_OK) {
        dialog_add_choice(app, scheme, error.message)->refused = true;
        return;
    }
    struct words kl = {""};
    if (app->draft.probe)
        kl = words_of(" %8s", words_figure(trial.kl).text);
    if (trial.parameters < target->parameters)
        note = "not for all";
    char *figures = must_format(
        "%5.2f %10s %11s%s  %s", 8.0 * (double)trial.bytes / (double)trial.parameters,
        quench_format_size(trial.bytes).text,
        trial.bytes_change ? words_size_change(trial.bytes_change).text : "now", kl.text, note);
    dialog_add_choice(app, scheme, figures);
    free(figures);
}

static void offer_schemes(struct app *app, struct target *target)
{
    static const char *const GROUPS[] = {"g128", "g64", "g32"};
    const struct quench_plan_summary *plan = quench_plan_summary(app->draft.plan);
    const char *scheme;
    /* What can take no scheme, such as GGUF's kv_b_proj, is told once and not in every row. */
    struct quench_trial widest;
    struct quench_error error;
    bool partial =
        app->outline.gguf &&
        rewrite_try(&target->rewrite, 0, "Q8_0", false, NULL, &widest, &error) == QUENCH_OK &&
        widest.parameters < target->parameters;
    char *title = must_format("Scheme for %s%s", target->name,
                              partial ? ", but for what GGUF keeps in floats" : "");
    target->parameters = partial ? widest.parameters : target->parameters;
    dialog_menu(app, act_scheme, title, setup_scheme_hint(draft_setup(&app->draft)));
    free(title);
    SET_TEXT(app->dialog.columns, "%5s %10s %11s%s", "bits", "size", "change",
             app->draft.probe ? "  KL then" : "");
    offer_scheme(app, target, plan->scheme, "the base");
    for (int i = 0; (scheme = quench_scheme_at(plan->format, i)); i++) {
        const char *server = quench_scheme_server(plan->format, scheme);
        offer_scheme(app, target, scheme, server ? server : "");
    }
    const char *suffix = strstr(plan->scheme, "-g");
    for (int i = 0; suffix && i < LENGTH(GROUPS); i++)
        offer_scheme(
            app, target,
            words_of("%.*s-%s", (int)(suffix - plan->scheme), plan->scheme, GROUPS[i]).text, "");
    if (suffix && !strstr(suffix, "-asym"))
        offer_scheme(app, target, words_of("%s-asym", plan->scheme).text, "zero points");
    if (rewrite_try(&target->rewrite, 0, "drop", false, NULL, NULL, &error) == QUENCH_OK)
        dialog_add_choice(app, "drop", "leave them out of the output");
    offer_scheme(app, target, "ignore", "as they are");
}

void act_scheme(struct app *app, const char *scheme)
{
    struct target target;
    struct quench_error error;
    if (!app->draft.plan || !select_target(app, &target))
        return;
    if (!scheme) {
        offer_schemes(app, &target);
    } else if (strcmp(scheme, "ignore") == 0) {
        apply(app, &target);
    } else if (app_check(app, rewrite_try(&target.rewrite, 0, scheme, true, NULL, NULL, &error),
                         &error)) {
        target.rewrite.schemes[0] = words_of("%s", scheme);
        apply(app, &target);
    }
    release(&target);
}

void act_ignore(struct app *app, IGNORED)
{
    struct target target;
    bool any_quantized = false;
    if (!select_target(app, &target))
        return;
    for (int i = 0; i < app->outline.module_count && !any_quantized; i++)
        any_quantized = target.rewrite.batches[i] && rewrite_scheme_of(app->draft.plan, i);
    release(&target);
    act_scheme(app, any_quantized
                        ? "ignore"
                        : words_of("%s", quench_plan_summary(app->draft.plan)->scheme).text);
}
