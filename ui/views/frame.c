/* The whole screen: title, tabs, the view, gauges, the message line and the footer. */
#include <math.h>

#include "ui/actions/actions.h"
#include "ui/app.h"
#include "ui/screen/terminal.h"

static void draw_title(const struct app *app, struct canvas line)
{
    const struct draft *draft = &app->draft;
    const struct quench_plan *plan = draft_shown_plan(draft);
    struct words file = words_of("%.40s%s%s ", draft->path ? text_after_last(draft->path, '/') : "",
                                 !draft->modified ? ""
                                 : draft->path    ? " (edited)"
                                                  : "edited",
                                 app->read_only ? " read-only" : "");
    line.area.width = canvas_put_right(line, 0, STYLE_WARNING, file.text) - 1;
    int x = canvas_put(line, 0, 0, STYLE_BADGE, " quench ") + 1;
    if (!app->loader.model)
        return;
    const struct quench_model_info *info = quench_model_info(app->loader.model);
    x = canvas_put(line, x, 0, STYLE_STRONG, text_after_last(info->source, '/'));
    x = canvas_print(line, x, 0, STYLE_FAINT, " %s ", words_count(info->parameters).text);
    if (!plan)
        return;
    const struct quench_plan_summary *summary = quench_plan_summary(plan);
    x = canvas_print(line, x, 0, STYLE_PLAIN, "→ %s",
                     words_recipe(summary->method, summary->scheme_label, summary->format).text);
    if (x + 1 + canvas_text_width(summary->format) <= line.area.width &&
        strcmp(summary->format, "imatrix") != 0)
        canvas_put(line, x + 1, 0, STYLE_FAINT, summary->format);
}

static struct words activity(const struct app *app)
{
    const struct runner *runner = &app->runner;
    const struct quench_run *run = history_newest(&app->history, QUENCH_RUN_RUNNING);
    if (app->prober.job)
        return words_of("probe %.0f%% ", floor(100 * app->prober.progress.fraction));
    if (runner->job)
        return words_of("▶ %.0f%%%s ", floor(100 * runner->progress.fraction),
                        runner->queued ? words_of(" +%d", runner->queued).text : "");
    return run ? words_of("▶ %.0f%% ", floor(100 * run->fraction)) : words_of("%s", "");
}

static void draw_tabs(struct app *app, struct canvas line)
{
    int right = canvas_put_right(line, 0, STYLE_GOOD, activity(app).text);
    bool wide = line.area.width >= 78, spaced = line.area.width >= 90;
    int x = 0;
    for (int view = 0; view < VIEW_COUNT; view++) {
        bool current = view == (int)app->view;
        if (view >= TAB_COUNT && !current)
            continue;
        struct canvas tab = canvas_part(line, x, 0, (current ? line.area.width : right) - x, 1);
        tab.selected = current;
        struct words number = view < TAB_COUNT ? words_of(" %d", view + 1) : words_of("%s", "");
        int width = canvas_put(tab, 0, 0, STYLE_KEY, number.text);
        if (wide || current)
            width = canvas_print(tab, width, 0, STYLE_PLAIN, " %s", VIEWS[view]->title);
        width = canvas_fill(tab, width, 0, spaced || !wide || current, STYLE_PLAIN, " ");
        app_add_hotspot(app, canvas_part(tab, 0, 0, width, 1), act_view, view + 1);
        x += width;
    }
}

static void draw_fetching(const struct opening *opening, struct canvas line)
{
    struct task_progress progress = task_read_progress(&opening->task);
    if (progress.total <= 0) {
        canvas_print(line, 0, 0, STYLE_ACCENT, "Opening %s…", opening->name);
        return;
    }
    int x = canvas_bar(line, 0, 0, 12, STYLE_ACCENT, (double)progress.done / progress.total);
    canvas_print(line, x, 0, STYLE_PLAIN, " %s of %s · %s · Esc stops",
                 words_size(progress.done).text, words_size(progress.total).text, progress.what);
}

static void draw_probing(const struct quench_event *progress, struct canvas line)
{
    int x = canvas_bar(line, 0, 0, 12, STYLE_ACCENT, progress->fraction);
    if (progress->seconds_left >= 0)
        x = canvas_print(line, x, 0, STYLE_PLAIN, " %s left ·",
                         words_duration(progress->seconds_left).text);
    canvas_print(line, x, 0, STYLE_PLAIN, " P stops the probe · %s", progress->text);
}

static void draw_command(struct canvas line, const char *command)
{
    if (canvas_text_width(command) > line.area.width)
        line.area.width = canvas_put_right(line, 0, STYLE_FAINT, " (L: all)");
    canvas_put(line, 0, 0, STYLE_FAINT, command);
}

/* In order of urgency: news, a download, a probe, what is wrong with the plan, the last command. */
static void draw_message(const struct app *app, struct canvas line, bool gauges_tell_why)
{
    const struct view_state *state = &app->views[app->view];
    const struct quench_plan *plan = app->draft.plan;
    struct quench_error problem;
    enum quench_status status = plan ? quench_plan_check(plan, &problem) : QUENCH_OK;
    const char *last = app->log.count ? app->log.items[app->log.count - 1] : "";
    line = canvas_inset(line, 1);
    if (state->filter[0]) {
        struct words filter = words_of(" filter: %.30s ", state->filter);
        line.area.width = canvas_put_right(line, 0, STYLE_LIT, filter.text) - 1;
    }
    if (app->message[0])
        canvas_wrap(line, 0, 0, app->message_style, app->message);
    else if (app->loader.opening.task.active)
        draw_fetching(&app->loader.opening, line);
    else if (app->prober.job)
        draw_probing(&app->prober.progress, line);
    else if ((app->view <= VIEW_SETTINGS || app->view == VIEW_MAP) &&
             (gauges_tell_why ? status == QUENCH_NO_FIT : status != QUENCH_OK))
        canvas_print(line, 0, 0, STYLE_BAD, "✗ %s", problem.message);
    else if (last[0] == '$')
        draw_command(line, last);
}

static int draw_hint(struct canvas line, int x, const char *key, const char *label)
{
    x = canvas_put(line, x + 1, 0, STYLE_KEY, key);
    return canvas_print(line, x, 0, STYLE_PLAIN, " %s ", label);
}

static struct words first_key(const struct action *action)
{
    struct words key = words_of("%.*s", (int)strcspn(action->keys, " "), action->keys);
    if (text_has_word("Left Right", key.text))
        return words_of("%s", key.text[0] == 'L' ? "←" : "→");
    return key;
}

/* As many of the actions as are possible now and fit. Returns the column after them. */
static int draw_actions(struct app *app, struct canvas line, const char *names)
{
    int x = 0;
    for (const char *at = names; *at; at += strcspn(at, " "), at += *at == ' ') {
        const struct action *action =
            action_named(words_of("%.*s", (int)strcspn(at, " "), at).text);
        if (action_obstacle(app, action))
            continue;
        struct words key = first_key(action);
        int width = canvas_text_width(key.text) + canvas_text_width(action->label) + 3;
        if (x + width > line.area.width + 1)
            break;
        app_add_hotspot(app, canvas_part(line, x, 0, width, 1), act_click_action,
                        (int)(action - ACTIONS));
        x = draw_hint(canvas_part(line, 0, 0, line.area.width + 1, 1), x, key.text, action->label);
    }
    return x;
}

/* A prompt's message stands `beside` its keys. */
static void draw_footer(struct app *app, struct canvas line, bool beside)
{
    enum { STANDING_WIDTH = 16 };
    if (app->dialog.kind == DIALOG_NONE) {
        int rest = line.area.width - STANDING_WIDTH;
        draw_actions(app, canvas_part(line, 0, 0, rest, 1),
                     app->loader.model || !VIEWS[app->view]->needs_model ? VIEWS[app->view]->footer
                                                                         : "open");
        draw_actions(app, canvas_part(line, rest, 0, STANDING_WIDTH, 1),
                     app->view < TAB_COUNT ? "help quit" : "back");
        return;
    }
    int x = draw_hint(line, 0, "Enter", app->dialog.kind == DIALOG_PROMPT ? "Accept" : "Choose");
    x = draw_hint(line, x, "Esc", "Cancel");
    if (app->dialog.kind == DIALOG_PROMPT)
        canvas_put(line, x + 1, 0, beside ? app->message_style : STYLE_FAINT,
                   beside ? app->message : app->dialog.text);
    else
        draw_hint(line, x, "↑↓", "Move");
}

/* A message takes the rows that it needs. That of a prompt takes none while the footer has room. */
struct screen_layout frame_layout(struct app *app, struct rect screen)
{
    enum { PROMPT_KEYS_WIDTH = 28, FILTER_WIDTH = 11 };
    const char *filter = view_state(app)->filter;
    int width = screen.width - 2 - (*filter ? FILTER_WIDTH + smaller((int)strlen(filter), 30) : 0);
    int rows =
        canvas_wrap(canvas_of((struct rect){.width = width}), 0, 0, STYLE_PLAIN, app->message);
    if (app->dialog.kind == DIALOG_PROMPT)
        rows = canvas_text_width(app->message) + PROMPT_KEYS_WIDTH <= screen.width ? 1 : rows + 1;
    return layout_screen(screen.width, screen.height, gauges_height(app, screen), rows);
}

void frame_draw(struct app *app)
{
    struct rect screen = terminal_begin_frame();
    struct screen_layout layout = frame_layout(app, screen);
    app->hotspot_count = 0;
    app->too_small = layout.too_small;
    if (layout.too_small) {
        canvas_wrap(canvas_of(screen), 0, 0, STYLE_WARNING,
                    words_of("%d×%d is too small: quench needs %d×%d. q quits.", screen.width,
                             screen.height, LEAST_WIDTH, LEAST_HEIGHT)
                        .text);
        return;
    }
    draw_title(app, canvas_of(layout.title));
    draw_tabs(app, canvas_of(layout.tabs));
    view_draw(app, canvas_of(layout.body));
    gauges_draw(app, canvas_of(layout.gauges));
    layout.message.height -= app->dialog.kind == DIALOG_PROMPT;
    draw_message(app, canvas_of(layout.message), layout.gauges.height > 1);
    draw_footer(app, canvas_of(layout.footer), app->message[0] && !layout.message.height);
    layout.message.height += app->dialog.kind == DIALOG_PROMPT;
    dialog_draw(app, &layout);
}
