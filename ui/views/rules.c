/* The recipe's rules in the order they are tried, and what the selected one matches. */
#include "ui/views/table.h"

enum { NUMBER, PATTERN, SCHEME, MATCHES, WINS, REMARK };

static const struct column COLUMNS[] = {
    [NUMBER] = {"#", 4, 0, 0, true},        [PATTERN] = {"Pattern", 22, 70, 0, false},
    [SCHEME] = {"Scheme", 11, 5, 1, false}, [MATCHES] = {"Matches", 8, 0, 2, true},
    [WINS] = {"Wins", 7, 0, 3, true},       [REMARK] = {"", 10, 0, 4, false},
};

static void fill_default(const struct app *app, int column, struct table_cell *cell)
{
    const struct quench_plan *plan = draft_shown_plan(&app->draft);
    cell->style = STYLE_FAINT;
    if (column == PATTERN)
        SET_TEXT(cell->text, "everything else");
    else if (column == SCHEME && plan)
        SET_TEXT(cell->text, "%s", quench_plan_summary(plan)->scheme);
}

static void fill(const struct app *app, int index, int column, struct table_cell *cell)
{
    const struct quench_recipe *recipe = draft_shown_recipe(&app->draft);
    const struct quench_plan *plan = draft_shown_plan(&app->draft);
    if (index == quench_recipe_rule_count(recipe)) {
        fill_default(app, column, cell);
        return;
    }
    struct quench_rule rule = quench_recipe_rule(recipe, index);
    struct quench_rule_plan counts = {0};
    if (plan)
        counts = quench_plan_rule(plan, index);
    if (column == NUMBER) {
        SET_TEXT(cell->text, "%d", index + 1);
        cell->style = STYLE_FAINT;
    } else if (column == PATTERN) {
        SET_TEXT(cell->text, "%s", rule.pattern);
        if (app->typed_pattern && strcmp(app->typed_pattern, rule.pattern) == 0)
            cell->style = STYLE_LIT;
    } else if (column == SCHEME) {
        SET_TEXT(cell->text, "%s", rule.scheme ? rule.scheme : "ignore");
        cell->style = STYLE_CHANGED;
    } else if (plan && column != REMARK) {
        SET_TEXT(cell->text, "%d", column == MATCHES ? counts.matches : counts.wins);
    } else if (plan && !counts.wins) {
        SET_TEXT(cell->text, counts.overruled ? "! overruled"
                             : counts.matches ? "! shadowed"
                             : rule.optional  ? "unused"
                                              : "✗ no match");
        cell->style = counts.matches ? STYLE_WARNING : rule.optional ? STYLE_FAINT : STYLE_BAD;
    }
}

static const struct table TABLE = {COLUMNS, LENGTH(COLUMNS), SCHEME + 1, true, fill};

/* Lists the largest parts of the tree that match whole, and returns the row after them. */
static int list_matches(const struct outline *outline, struct canvas canvas, int parent, int y)
{
    int node = outline_group(outline, parent)->first_child;
    for (; node >= 0 && y <= canvas.area.height; node = outline->nodes[node].next) {
        struct totals totals = outline_totals(outline, node);
        if (totals.lit && totals.lit < totals.modules) {
            y = list_matches(outline, canvas, node, y);
        } else if (totals.lit) {
            char *path = outline_path(outline, node);
            struct canvas line = canvas_part(canvas, 0, y++, canvas.area.width, 1);
            struct words count = words_plural(totals.lit, "module");
            line.area.width = canvas_put_right(line, 0, STYLE_FAINT, count.text) - 1;
            canvas_put(line, 0, 0, STYLE_PLAIN, path);
            free(path);
        }
    }
    return y;
}

static void draw_matches(struct app *app, const struct split_layout *split, const char *pattern)
{
    struct outline *outline = &app->outline;
    outline_light(outline, pattern, true);
    outline_sum(outline, draft_shown_plan(&app->draft), app->draft.probe);
    int lit = outline_totals(outline, outline->module_count).lit;
    struct words title = words_of("Matches %s%s", words_plural(lit, "module").text,
                                  outline->filtered ? " that pass the filter in Layers" : "");
    struct canvas canvas = view_begin_detail(split, title.text);
    int height = canvas.area.height;
    struct canvas list = canvas_part(canvas, 0, 0, smaller(canvas.area.width, 78), height - 1);
    if (list_matches(outline, list, outline->module_count, 0) >= height)
        canvas_put(canvas, 0, height - 1, STYLE_FAINT, "and more…");
}

static void draw_primer(const struct split_layout *split, bool gguf)
{
    struct canvas canvas = view_begin_detail(split, "Press a to add a rule");
    int y = canvas_wrap(canvas, 0, 0, STYLE_PLAIN,
                        "Ignores come first, then the first match wins. A pattern is a module's "
                        "name, a glob, or re: and a regular expression.");
    y = canvas_wrap(canvas, 2, y + 1, STYLE_ACCENT,
                    gguf ? "gguf:ffn_down=Q6_K\nblk.{0-2}.*=Q8_0\n*.self_attn.*=Q5_K"
                         : "*.down_proj=W8A16\nmodel.layers.{0-2}.*=W8A16\n*.self_attn.*");
    canvas_wrap(canvas, 0, y + 1, STYLE_FAINT, "A pattern without a scheme is an ignore.");
}

static void draw(struct app *app, struct canvas canvas)
{
    const struct quench_recipe *recipe = draft_shown_recipe(&app->draft);
    int count = quench_recipe_rule_count(recipe);
    struct split_layout split = layout_split(canvas.area, canvas.area.height >= 12);
    if (!split.beside && split.detail.height) { /* the rules come first */
        int rows = clamp(count + 3, 4, canvas.area.height - 5);
        split.detail.y += rows - split.list.height;
        split.detail.height -= rows - split.list.height;
        split.list.height = rows;
    }
    table_arrange(app, &TABLE, count + 1);
    table_draw(app, canvas_of(split.list));
    int index = view_item(app);
    if (app->typed_pattern && *app->typed_pattern)
        draw_matches(app, &split, app->typed_pattern);
    else if (index >= 0 && index < count && !app->typed_pattern)
        draw_matches(app, &split, quench_recipe_rule(recipe, index).pattern);
    else
        draw_primer(&split, strcmp(quench_recipe_get(recipe, "format"), "gguf") == 0);
}

const struct view RULES_VIEW = {
    .title = "Rules",
    .footer = "add-rule edit-rule delete-rule raise-rule lower-rule save undo run editor load",
    .draw = draw,
    .needs_model = true,
    .gauge_rows = 2,
};
