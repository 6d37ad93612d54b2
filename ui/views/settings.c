/* The form: every recipe option and resource, under its command-line name. */
#include "ui/views/table.h"

enum { KEY, VALUE, MEANING };

static const struct column COLUMNS[] = {
    [KEY] = {"Setting", 15, 1, 0, false},
    [VALUE] = {"Value", 20, 16, 0, false},
    [MEANING] = {"Meaning", 38, 90, 1, false},
};

/* What a setting that is left open comes to in this plan. */
static struct words resolved(const struct app *app, const char *key)
{
    if (!app->draft.plan)
        return words_of("%s", "");
    const struct quench_plan_summary *plan = quench_plan_summary(app->draft.plan);
    if (!plan->calibrated &&
        text_has_word("calib text-column chat-format samples seq-len seed damp", key))
        return words_of("unused");
    if (strcmp(key, "max-ram") == 0)
        return words_size(plan->ram_budget);
    if (strcmp(key, "max-vram") == 0 && plan->card_count)
        return words_size(plan->vram_budget);
    if (strcmp(key, "threads") == 0)
        return words_of("%d", plan->threads);
    return words_of("%s", strcmp(key, "method") == 0   ? plan->method
                          : strcmp(key, "scheme") == 0 ? plan->scheme
                          : strcmp(key, "device") == 0 ? plan->device
                                                       : "");
}

static void fill_value(const struct app *app, const struct quench_option *option,
                       struct table_cell *cell)
{
    const char *value = setup_get(draft_setup(&app->draft), option->key);
    const char *usual = setup_get(&app->defaults, option->key);
    struct words outcome = resolved(app, option->key);
    bool changed = value && (!usual || strcmp(value, usual) != 0);
    cell->style = changed ? STYLE_CHANGED : value ? STYLE_PLAIN : STYLE_FAINT;
    cell->is_path = true;
    if (!option->value_name)
        value = value && strcmp(value, "true") == 0 ? "[x]" : "[ ]";
    bool explain =
        outcome.text[0] &&
        (!value || (strcasecmp(value, outcome.text) != 0 && strncmp(option->key, "max-", 4) != 0));
    SET_TEXT(cell->text, "%s%s%s", value ? value : "default", explain ? " → " : "",
             explain ? outcome.text : "");
    for (char *end; (end = strchr(cell->text, '\n'));) /* between the items of a list */
        *end = ',';
}

static void fill(const struct app *app, int index, int column, struct table_cell *cell)
{
    const struct quench_option *option = setup_option_at(index);
    if (column == VALUE) {
        fill_value(app, option, cell);
        return;
    }
    SET_TEXT(cell->text, "%s", column == KEY ? option->key : option->help);
    cell->style = column == KEY ? STYLE_PLAIN : STYLE_FAINT;
}

static const struct table TABLE = {COLUMNS, LENGTH(COLUMNS), LENGTH(COLUMNS), true, fill};

static void draw(struct app *app, struct canvas canvas)
{
    int count = 0, width = canvas.area.width, height = canvas.area.height;
    while (setup_option_at(count))
        count++;
    int rows = height >= 12 && width < 150 ? height - 2 : height;
    table_arrange(app, &TABLE, count);
    table_draw(app, canvas_part(canvas, 0, 0, width, rows));
    if (view_item(app) < 0)
        return;
    const struct quench_option *option = setup_option_at(view_item(app));
    struct canvas note = canvas_part(canvas, 1, rows, width - 2, height - rows);
    int x = canvas_print(note, 0, 0, STYLE_ACCENT, "%s: ", option->key);
    canvas_wrap(note, x, 0, STYLE_PLAIN, option->help);
}

const struct view SETTINGS_VIEW = {
    .title = "Settings",
    .footer = "change reset run tokens undo save load editor",
    .draw = draw,
    .gauge_rows = 2,
};
