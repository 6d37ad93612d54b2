/* The tree of layers, blocks and modules. */
#include <inttypes.h>
#include <math.h>

#include "ui/views/table.h"

enum { NAME, SHAPE, PARAMETERS, SCHEME, SIZE, BITS, HESSIAN, SENSITIVITY, KL, ERROR, COSINE, RULE };

enum { LEAST_ROWS_ABOVE_MAP = 20 };

static const struct column COLUMNS[] = {
    [NAME] = {"Name", 21, 17, 0, false},
    [SHAPE] = {"Shape", 12, 1, 4, true},
    [PARAMETERS] = {"Params", 8, 0, 7, true},
    [SCHEME] = {"Scheme", 14, 16, 1, false},
    [SIZE] = {"Size", 11, 0, 2, true},
    [BITS] = {"Bits", 6, 0, 3, true},
    [HESSIAN] = {"Hessian", 11, 0, 8, true},
    [ERROR] = {"Error", 12, 12, 3, false},
    [COSINE] = {"Cosine", 8, 0, 6, true},
    [SENSITIVITY] = {"Sensitivity", 13, 0, 3, true},
    [KL] = {"KL", 6, 8, 3, false},
    [RULE] = {"Rule", 5, 50, 5, false},
};

static double mean_error(const struct totals *totals)
{
    return totals->error_count ? totals->error_sum / totals->error_count : NAN;
}

static void fill_name(const struct outline *outline, int node, const struct totals *totals,
                      struct table_cell *cell)
{
    const struct group *group = outline_group(outline, node);
    const bool *open = outline_openness(outline, node);
    int depth = outline->nodes[node].depth;
    bool all_lit = totals->lit == totals->modules;
    struct words buffer, count = {""};
    if (totals->lit && !all_lit)
        count = words_of(" (%d)", totals->lit);
    else if (group && group->uniform)
        count = words_of(" ×%d", totals->modules);
    SET_TEXT(cell->text, "%s%*s%s %s%s",
             !totals->marked                     ? " "
             : totals->marked == totals->modules ? "●"
                                                 : "○",
             depth, "",
             !open   ? " "
             : *open ? "▾"
                     : "▸",
             outline_label(outline, node, &buffer), count.text);
    cell->style = totals->lit && (all_lit || !*open) ? STYLE_LIT
                  : totals->marked                   ? STYLE_MARKED
                  : group && !depth                  ? STYLE_STRONG
                                                     : STYLE_PLAIN;
}

static void fill_scheme(const struct outline *outline, int node, const struct totals *totals,
                        struct table_cell *cell)
{
    struct type_shares types = {0};
    if (!totals->scheme)
        outline_add_types(outline, node, &types);
    SET_TEXT(cell->text, "%s",
             totals->scheme ? totals->scheme : types_in_words(&types, cell->width).text);
    cell->style = totals->rule != -1 && totals->changeable ? STYLE_CHANGED
                  : totals->low_bits >= 16                 ? STYLE_FAINT
                                                           : STYLE_PLAIN;
}

static void fill_rule(const struct app *app, int rule, struct table_cell *cell)
{
    const struct quench_recipe *recipe = draft_shown_recipe(&app->draft);
    if (rule >= 0)
        SET_TEXT(cell->text, "#%d %s", rule + 1, quench_recipe_rule(recipe, rule).pattern);
    else if (rule == SEVERAL_RULES)
        SET_TEXT(cell->text, "mixed");
    cell->style = STYLE_FAINT;
    cell->first_word_will_do = true;
}

static void fill(const struct app *app, int node, int column, struct table_cell *cell)
{
    const struct outline *outline = &app->outline;
    const struct group *group = outline_group(outline, node);
    const struct quench_module *module =
        quench_model_module(outline->model, outline_first_module(outline, node));
    struct totals totals = outline_totals(outline, node);
    if (column == NAME) {
        fill_name(outline, node, &totals, cell);
    } else if (column == SHAPE && (!group || group->uniform)) {
        SET_TEXT(cell->text, "%" PRId64 "×%" PRId64, module->rows, module->columns);
        cell->style = STYLE_FAINT;
    } else if (column == PARAMETERS) {
        SET_TEXT(cell->text, "%s", words_count(totals.parameters).text);
    } else if (column == SCHEME && outline->plan) {
        fill_scheme(outline, node, &totals, cell);
    } else if (column == SIZE && outline->plan) {
        bool tied = !group && module->tied && !totals.bytes;
        SET_TEXT(cell->text, "%s", tied ? "tied" : words_size(totals.bytes).text);
    } else if (column == BITS && totals.bytes) {
        SET_TEXT(cell->text, "%.2f", totals_bits(&totals));
    } else if (column == HESSIAN && totals.hessian_bytes) {
        SET_TEXT(cell->text, "%s", words_size(totals.hessian_bytes).text);
    } else if (column == SENSITIVITY && totals.probed_parameters) {
        SET_TEXT(cell->text, "%.2f×", outline_sensitivity(outline, &totals));
    } else if (column == KL && totals.kl > 0) {
        SET_TEXT(cell->text, "%5.1f%%", 100 * totals.kl / outline->kl);
        cell->bar = totals.kl / outline->kl;
    } else if (column == ERROR && totals.error_count) {
        SET_TEXT(cell->text, "%.1e", mean_error(&totals));
        cell->bar = mean_error(&totals) / outline->largest_error;
    } else if (column == COSINE && !isnan(outline_similarity(outline, node))) {
        SET_TEXT(cell->text, "%.4f", outline_similarity(outline, node));
        cell->style = group ? STYLE_PLAIN : STYLE_FAINT;
    } else if (column == RULE && totals.changeable) {
        fill_rule(app, totals.rule, cell);
    }
}

static const struct table TABLE = {COLUMNS, LENGTH(COLUMNS), 0, false, fill};

/* Until a run or a probe has measured them, columns give way to the others. */
static const struct table *shown_table(const struct outline *outline, int sorted)
{
    static struct column columns[LENGTH(COLUMNS)];
    static struct table table;
    memcpy(columns, COLUMNS, sizeof columns);
    if (!(outline->largest_error > 0))
        columns[ERROR] = (struct column){"Error", 5, 0, 9, false};
    if (!outline->similarity_count)
        columns[COSINE] = (struct column){"Cosine", 0, 0, 10, true};
    else if (sorted == COSINE)
        columns[COSINE] = (struct column){"Cosine", 8, 0, 1, true};
    for (int column = SENSITIVITY; column <= KL; column++)
        if (!outline->probe)
            columns[column] = (struct column){COLUMNS[column].title, 0, 0, 10, true};
        else if (sorted == column)
            columns[column].priority = 1;
    table = TABLE;
    table.columns = columns;
    return &table;
}

static double sort_key(const struct outline *outline, int node, const void *context)
{
    const struct view_state *state = context;
    struct totals totals = outline_totals(outline, node);
    const struct quench_module *module =
        quench_model_module(outline->model, outline_first_module(outline, node));
    double keys[] = {
        [NAME] = -outline_first_module(outline, node),
        [SHAPE] = (double)module->rows * (double)module->columns,
        [PARAMETERS] = (double)totals.parameters,
        [SCHEME] = totals.low_bits + totals.high_bits,
        [SIZE] = (double)totals.bytes,
        [BITS] = totals_bits(&totals),
        [HESSIAN] = (double)totals.hessian_bytes,
        [SENSITIVITY] = fmax(outline_sensitivity(outline, &totals), -1),
        [KL] = totals.kl,
        [ERROR] = fmax(mean_error(&totals), -1),
        [COSINE] = fmax(-outline_similarity(outline, node), -2), /* the lowest matter most */
        [RULE] = totals.rule == -1 ? -1e9 : -totals.rule,
    };
    return state->reversed ? keys[state->sort] : -keys[state->sort];
}

static void draw(struct app *app, struct canvas canvas)
{
    struct outline *outline = &app->outline;
    struct view_state *state = &app->views[VIEW_LAYERS];
    outline_light(outline, app->typed_pattern ? app->typed_pattern : state->search,
                  app->typed_pattern != NULL);
    outline_sum(outline, draft_shown_plan(&app->draft), app->draft.probe);
    state->cursor = outline_list(outline, state->sort || state->reversed ? sort_key : NULL, state);
    table_set_rows(app, shown_table(outline, state->sort), outline->rows, outline->row_count);
    int below = map_height(&app->map) + 1, rest = canvas.area.height - below;
    if (canvas.area.width >= 110 && rest >= LEAST_ROWS_ABOVE_MAP) {
        struct canvas map = canvas_part(canvas, 1, rest, canvas.area.width - 1, below);
        canvas_heading(canvas_part(map, 0, 0, map.area.width - 1, 1), 0, "Map (8)");
        map_draw_beside_tree(app, canvas_part(map, 0, 1, map.area.width, below - 1));
        canvas.area.height = rest;
    }
    struct split_layout split = layout_split(canvas.area, app->wants_detail);
    table_draw(app, canvas_of(split.list));
    if (split.detail.height && outline->row_count)
        detail_draw(app, &split);
}

static void select_node(struct app *app, int node)
{
    app->outline.selected = node;
}

static void refilter(struct app *app)
{
    outline_filter(&app->outline, app->views[VIEW_LAYERS].filter);
}

/* Through every module in running order, folded or not. A row of experts counts as one. */
static bool find(struct app *app, int direction)
{
    struct outline *outline = &app->outline;
    int count = outline->module_count, from = outline_first_module(outline, outline->selected);
    outline_light(outline, app->views[VIEW_LAYERS].search, false);
    outline_sum(outline, draft_shown_plan(&app->draft), app->draft.probe);
    bool on_match = outline_totals(outline, outline->selected).lit > 0;
    for (int step = 0; step <= count; step++) {
        int module = (from + (direction < 0 ? count - step : step)) % count;
        if (!outline->lit[module] || !outline->passes[module])
            continue;
        int parent = outline->nodes[module].parent;
        const struct group *group = outline_group(outline, parent);
        bool whole_row = group->uniform && group->totals.lit == group->totals.modules;
        int node = whole_row ? parent : module;
        if (direction && node == outline->selected)
            continue;
        outline_reveal(outline, node);
        return true;
    }
    return on_match;
}

static void back(struct app *app)
{
    if (app->wants_detail)
        app->wants_detail = false;
    else if (app->loader.model)
        memset(app->outline.marked, false, app->outline.module_count);
}

const struct view LAYERS_VIEW = {
    .title = "Layers",
    .footer = "run more-bits fewer-bits scheme ignore toggle mark undo search filter add-rule "
              "fit probe regroup sort-next save command",
    .draw = draw,
    .needs_model = true,
    .gauge_rows = 2,
    .select = select_node,
    .refilter = refilter,
    .find = find,
    .back = back,
};
