/* The form: the recipe's options and the resources that apply, under their command-line names. */
#include "ui/views/table.h"

enum { GROUP, KEY, VALUE, MEANING };

static const struct column COLUMNS[] = {
    [GROUP] = {"", 11, 1, 2, false},
    [KEY] = {"Setting", 20, 1, 0, false},
    [VALUE] = {"Value", 20, 20, 0, false},
    [MEANING] = {"Meaning", 23, 90, 1, false},
};

#define GROUPED "compressed-tensors gptq gptq_v2 awq qqq hqq dense"
#define SERVED "compressed-tensors gptq gptq_v2 awq dense"

/* A key that no row names comes last. */
static const struct {
    const char *title, *keys;
    const char *formats; /* to which they apply; NULL for all */
    bool calibrating;    /* they apply only then */
} GROUPS[] = {
    {"Weights", "method format scheme", NULL, false},
    {"Weights", "bits group-size", GROUPED " mlx", false},
    {"Weights", "asym positive-scales", GROUPED, false},
    {"Weights", "pure rotate token-embedding-type output-tensor-type", "gguf", false},
    {"Weights", "axis quant-scale quant-zero", "hqq", false},
    {"Calibration", "calib imatrix", NULL, false},
    {"Calibration", "samples seq-len text-column chat-format encoding seed damp", NULL, true},
    {"Serving", "serve", SERVED " gguf", false},
    {"Serving", "context tensor-parallel cpu-moe unverified", NULL, false},
    {"Serving", "kv-cache", "compressed-tensors", false},
    {"Serving", "conv-template", "mlc", false},
    {"Adapters", "adapter emit-adapter dora", NULL, false},
    {"Machine", "device max-ram max-vram threads scratch no-reuse", NULL, false},
    {"Output", "output", NULL, false},
    {"Output", "split-max-size", "gguf", false},
    {"Output", "add-file", GROUPED " mlc mlx", false},
    {"Evaluation", "eval-text eval-samples eval-seq-len", NULL, false},
    {"Model card", "base-model license", NULL, false},
    {"Other", "", NULL, false},
};

static int group_of(const char *key)
{
    int group = 0;
    while (group < LENGTH(GROUPS) - 1 && !text_has_word(GROUPS[group].keys, key))
        group++;
    return group;
}

static bool is_changed(const struct app *app, const char *key)
{
    const char *value = setup_get(draft_setup(&app->draft), key);
    const char *usual = setup_get(&app->defaults, key);
    return value && (!usual || strcmp(value, usual) != 0);
}

/* One that is set shows in any case, since it may be why the recipe is refused. */
static bool shows(const struct app *app, int group, const char *key)
{
    const struct quench_plan *plan = app->draft.plan;
    const char *format = setup_get(draft_setup(&app->draft), "format");
    bool applies = (!GROUPS[group].formats || text_has_word(GROUPS[group].formats, format)) &&
                   (!GROUPS[group].calibrating || !plan || quench_plan_summary(plan)->calibrated);
    if (plan && strcmp(key, "max-vram") == 0)
        applies = quench_plan_summary(plan)->card_count > 0;
    if (plan && strcmp(key, "cpu-moe") == 0)
        applies = quench_model_info(app->loader.model)->expert_count > 0;
    return applies || is_changed(app, key);
}

enum { MOST_SETTINGS = 128 };

/* Indices for setup_option_at, as the view was last drawn. */
static struct {
    int options[MOST_SETTINGS], count;
} shown;

static void list_options(const struct app *app)
{
    const struct quench_option *option;
    shown.count = 0;
    for (int group = 0; group < LENGTH(GROUPS); group++)
        for (int i = 0; i < MOST_SETTINGS && (option = setup_option_at(i)); i++)
            if (group_of(option->key) == group && shows(app, group, option->key))
                shown.options[shown.count++] = i;
}

const struct quench_option *settings_view_option(int item)
{
    return setup_option_at(shown.options[item]);
}

static const char *type_of_role(const struct app *app, enum quench_role role)
{
    for (int i = 0; i < app->outline.module_count; i++) {
        if (quench_model_module(app->loader.model, i)->role == role) {
            struct quench_module_plan plan = quench_plan_module(app->draft.plan, i);
            return module_type(app->loader.model, &plan);
        }
    }
    return "";
}

/* What a setting that is left open comes to. */
static struct words resolved(const struct app *app, const char *key, bool is_open)
{
    static const char *const OPEN[][2] = {
        {"bits group-size axis", "the scheme's"},
        {"calib eval-text", "bundled text"},
        {"base-model license", "the source's"},
        {"text-column conv-template", "detected"},
        {"encoding", "UTF-8"},
        {"serve", "any"},
        {"scratch", "beside the output"},
        {"output", "asked for by r"},
        {"split-max-size", "one file"},
        {"eval-samples", "up to 128"},
        {"eval-seq-len", "2048; bundled, 512"},
        {"imatrix adapter emit-adapter add-file", "none"},
    };
    for (int i = 0; i < LENGTH(OPEN); i++)
        if (text_has_word(OPEN[i][0], key))
            return words_of("%s", is_open ? OPEN[i][1] : "");
    if (!app->draft.plan)
        return words_of("%s", "");
    const struct quench_plan_summary *plan = quench_plan_summary(app->draft.plan);
    if (is_open && text_has_word("max-ram max-vram", key))
        return words_size((double)(strcmp(key, "max-ram") ? plan->vram_budget : plan->ram_budget));
    if (strcmp(key, "threads") == 0)
        return words_of("%d", plan->threads);
    if (text_has_word("token-embedding-type output-tensor-type", key))
        return words_of("%s",
                        type_of_role(app, *key == 't' ? QUENCH_ROLE_EMBEDDING : QUENCH_ROLE_HEAD));
    return words_of("%s", strcmp(key, "method") == 0   ? plan->method
                          : strcmp(key, "scheme") == 0 ? plan->scheme
                          : strcmp(key, "device") == 0 ? plan->device
                                                       : "");
}

static void fill_value(const struct app *app, const struct quench_option *option,
                       struct table_cell *cell)
{
    const char *value = setup_get(draft_setup(&app->draft), option->key);
    struct words outcome = resolved(app, option->key, !value);
    cell->style = is_changed(app, option->key) ? STYLE_CHANGED : value ? STYLE_PLAIN : STYLE_FAINT;
    cell->is_path = true;
    if (!option->value_name)
        value = value && strcmp(value, "true") == 0 ? "[x]" : "[ ]";
    if (value && outcome.text[0] && strcasecmp(value, outcome.text) != 0)
        SET_TEXT(cell->text, "%s → %s", value, outcome.text);
    else
        SET_TEXT(cell->text, "%s", value ? value : outcome.text[0] ? outcome.text : "automatic");
    for (char *end; (end = strchr(cell->text, '\n'));) /* between the items of a list */
        *end = ',';
}

static void fill(const struct app *app, int index, int column, struct table_cell *cell)
{
    const struct quench_option *option = settings_view_option(index);
    if (column == GROUP) {
        const struct view_state *state = &app->views[VIEW_SETTINGS];
        const char *title = GROUPS[group_of(option->key)].title;
        bool begins =
            !index || state->filter[0] || index == state->top ||
            strcmp(GROUPS[group_of(settings_view_option(index - 1)->key)].title, title) != 0;
        SET_TEXT(cell->text, "%s", begins ? title : "");
        cell->style = STYLE_HEADING;
        return;
    }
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
    int width = canvas.area.width, height = canvas.area.height;
    list_options(app);
    int rows = height >= 12 && width < 150 ? height - 2 : height;
    table_arrange(app, &TABLE, shown.count);
    table_draw(app, canvas_part(canvas, 0, 0, width, rows));
    if (view_item(app) < 0)
        return;
    const struct quench_option *option = settings_view_option(view_item(app));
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
