/* The map of the model, and the bar of bytes by type. */
#include <inttypes.h>
#include <math.h>

#include "ui/actions/actions.h"

enum { WIDEST_LABEL = 26, WIDEST_CELL = 6, SUMMARY_WIDTH = 17, TYPES_HEIGHT = 10 };

struct grid {
    struct map *map;
    const bool *selected; /* for each cell */
    int left;             /* where the cells begin */
    int step, pitch;      /* a column is so many layers, and so many characters */
    int first, columns;   /* the leftmost layer, and the columns that show */
    int height;           /* of a row */
};

static enum style bits_style(int bits)
{
    return STYLE_BITS + clamp(bits - 1, 0, MAP_LEVELS);
}

static enum style level_style(const struct map *map, int level)
{
    return (map->metric == MAP_BITS ? STYLE_BITS : STYLE_HEAT) + level;
}

/* ---- Types ---- */

static void draw_type_bar(struct canvas line, const struct type_shares *types)
{
    int64_t before = 0;
    for (int i = 0, x = 0; i < types->count; i++) {
        const struct type_share *type = &types->items[i];
        before += type->bytes;
        int end = (int)lround((double)before / (double)types->bytes * line.area.width);
        struct canvas part = canvas_part(line, x, 0, end - x, 1);
        canvas_fill(part, 0, 0, end - x, bits_style(type->bits), i % 2 ? "▒" : "░");
        if (end - x >= canvas_text_width(type->name) + 3)
            canvas_print(part, 1, 0, bits_style(type->bits), " %s ", type->name);
        x = end;
    }
}

int types_draw(struct canvas canvas, int y, const char *title, const struct type_shares *types)
{
    if (!types->bytes)
        return y;
    y = canvas_heading(canvas, y, title);
    draw_type_bar(canvas_part(canvas, 0, y++, canvas.area.width, 1), types);
    for (int i = 0; i < types->count; i++, y++) {
        const struct type_share *type = &types->items[i];
        canvas_print(canvas, 0, y, bits_style(type->bits), " %s ",
                     map_glyph(MAP_BITS, clamp(type->bits - 1, 0, MAP_LEVELS)));
        canvas_print(canvas, 4, y, STYLE_PLAIN, "%-15s %10s %5.1f%% %5.2f bits", type->name,
                     words_size((double)type->bytes).text,
                     100.0 * (double)type->bytes / (double)types->bytes,
                     8.0 * (double)type->bytes / (double)type->parameters);
    }
    return y;
}

/* ---- The legend ---- */

/* Why the metric has no figures; NULL if it has. */
static const char *lack(const struct map *map)
{
    if (!isnan(map->high) || !map->outline->plan || map->metric <= MAP_BYTES)
        return NULL;
    if (map->metric == MAP_ERROR)
        return "none yet: r runs the recipe, and measures it";
    if (map->metric != MAP_CHANGE)
        return "none yet: P probes the model";
    return map->runs[0] ? "none: one run calibrated and the other did not"
                        : "none yet: mark two runs of this model in History (6)";
}

static int draw_scale(struct canvas line, int x, const struct map *map)
{
    static const char *const CHANGES[MAP_LEVELS] = {
        [0] = "half", [2] = "less", [4] = "same", [5] = "more", [7] = "double"};
    if (map->metric == MAP_BITS) {
        struct type_shares types = outline_types(map->outline, map->outline->module_count);
        for (int i = 0; i < types.count && x + 16 < line.area.width; i++) {
            int level = map_level(map, types.items[i].bits);
            if (!types.items[i].changeable)
                continue;
            x = canvas_put(line, x, 0, level_style(map, level), map_glyph(MAP_BITS, level));
            x = canvas_print(line, x, 0, STYLE_PLAIN, " %s  ", types.items[i].name);
        }
        return x;
    }
    bool ratio = map->metric == MAP_CHANGE;
    if (!ratio)
        x = canvas_print(line, x, 0, STYLE_PLAIN, "%s ", map_figure(map->metric, map->low).text);
    for (int level = 0; level < MAP_LEVELS; level++) {
        if (!ratio || CHANGES[level])
            x = canvas_put(line, x, 0, level_style(map, level), map_glyph(map->metric, level));
        if (ratio && CHANGES[level])
            x = canvas_print(line, x, 0, STYLE_PLAIN, " %s  ", CHANGES[level]);
    }
    return ratio ? x
                 : canvas_print(line, x, 0, STYLE_PLAIN, " %s",
                                map_figure(map->metric, map->high).text);
}

static void draw_legend(const struct app *app, struct canvas line, const struct grid *grid)
{
    static const char *const TITLES[] = {"Bits", "Bytes", "Sensitivity", "Share of KL", "Error"};
    const struct map *map = grid->map;
    struct words title = words_of("%s", map->metric == MAP_CHANGE ? "Change" : TITLES[map->metric]);
    if (map->metric == MAP_CHANGE && !lack(map))
        title = words_of("Error in run %" PRId64 " against %" PRId64, map->runs[1], map->runs[0]);
    else if (map->metric == MAP_ERROR && !lack(map))
        title = words_of("Error in run %" PRId64, app->history.measured);
    int x = canvas_put(line, 0, 0, STYLE_HEADING, title.text) + 2;
    x = lack(map) ? canvas_put(line, x, 0, STYLE_WARNING, lack(map)) : draw_scale(line, x, map);
    struct words note = map->outline->filtered ? words_of("filtered in Layers")
                        : grid->step > 1       ? words_of("%d layers a column", grid->step)
                                               : words_of("%s", "");
    if (x + 1 + canvas_text_width(note.text) <= line.area.width)
        canvas_put_right(line, 0, STYLE_FAINT, note.text);
}

/* ---- Cells ---- */

static struct grid lay_out(struct map *map, int width, bool zoomed)
{
    struct grid grid = {map, .left = (int)strlen("layer"), .step = 1, .height = 1};
    for (int row = 0; row < map->row_count; row++)
        grid.left = larger(grid.left, canvas_text_width(map_label(map, row).text));
    grid.left = smaller(grid.left, smaller(WIDEST_LABEL, width / 3)) + 1;
    int room = width - grid.left;
    grid.step = zoomed ? 1 : (map->layers + room - 1) / room;
    grid.columns = smaller((map->layers + grid.step - 1) / grid.step, room);
    grid.pitch =
        clamp((room - SUMMARY_WIDTH) / grid.columns, smaller(room / grid.columns, 2), WIDEST_CELL);
    return grid;
}

/* The worst figure in the layers of a column. */
static double column_value(const struct grid *grid, int row, int column, bool *selected,
                           bool *mixed)
{
    const struct map *map = grid->map;
    int first = grid->first + column * grid->step;
    double worst = NAN;
    for (int layer = first; layer < smaller(first + grid->step, map->layers); layer++) {
        int cell = row * map->layers + layer;
        double value = map_value(map, cell);
        *selected |= grid->selected[cell];
        *mixed |= map->metric == MAP_BITS &&
                  (value > worst || value < worst || value < map->totals[cell].high_bits);
        worst = map->metric == MAP_BITS ? fmin(worst, value) : fmax(worst, value);
    }
    return worst;
}

/* With colour, two layers that differ in bits have half a character each. */
static enum style halves_style(const struct grid *grid, int row, int column)
{
    const struct map *map = grid->map;
    int layer = grid->first + column * grid->step, cell = row * map->layers + layer;
    if (grid->step != 2 || grid->pitch != 1 || layer + 1 == map->layers)
        return STYLE_PLAIN;
    double left = map_value(map, cell), right = map_value(map, cell + 1);
    return left < right || left > right ? theme_halves(map_level(map, left), map_level(map, right))
                                        : STYLE_PLAIN;
}

/* Says whether it is selected. */
static bool draw_cell(struct canvas canvas, const struct grid *grid, int row, int column)
{
    const struct map *map = grid->map;
    bool selected = false, mixed = false;
    double value = column_value(grid, row, column, &selected, &mixed);
    int level = isnan(value) ? 0 : map_level(map, value), height = grid->height;
    int width = grid->pitch - (grid->pitch > 2), x = grid->left + column * grid->pitch;
    bool is_bar = !isnan(value) && map->metric != MAP_BITS && map->metric != MAP_CHANGE;
    enum style style = selected       ? STYLE_BADGE
                       : isnan(value) ? STYLE_FAINT
                                      : level_style(map, level);
    for (int y = 0; y < height; y++) {
        int eighths = (level + 1) * height - MAP_LEVELS * (height - 1 - y);
        canvas_fill(canvas, x, y, width, selected && is_bar ? STYLE_PICKED : style,
                    is_bar && eighths > 0 ? map_glyph(map->metric, smaller(eighths, 8) - 1) : " ");
    }
    enum style halves = mixed && !selected ? halves_style(grid, row, column) : STYLE_PLAIN;
    if (halves)
        canvas_put(canvas, x, (height - 1) / 2, halves, "▌");
    else if (!is_bar)
        canvas_put(canvas, x + (width - 1) / 2, (height - 1) / 2,
                   mixed && !selected ? STYLE_COLUMNS : style,
                   isnan(value) ? "·" : map_glyph(map->metric, level));
    return selected;
}

static void draw_row(struct canvas canvas, const struct grid *grid, int row, bool *columns)
{
    const struct map *map = grid->map;
    bool any = false;
    for (int column = 0; column < grid->columns; column++) {
        bool selected = draw_cell(canvas, grid, row, column);
        columns[column] |= selected;
        any |= selected;
    }
    int y = (grid->height - 1) / 2, x = grid->left + grid->columns * grid->pitch;
    canvas_put_end(canvas_part(canvas, 0, y, grid->left - 1, 1), 0, 0,
                   any ? STYLE_SELECTED : STYLE_PLAIN, map_label(map, row).text);
    struct totals sum = {0};
    for (int layer = 0; layer < map->layers; layer++)
        totals_add(&sum, &map->totals[row * map->layers + layer]);
    if (sum.bytes && x + SUMMARY_WIDTH <= canvas.area.width)
        canvas_print(canvas, x, y, STYLE_FAINT, "%11s %5.2f", words_size((double)sum.bytes).text,
                     totals_bits(&sum));
}

static void draw_parts(struct canvas line, const struct grid *grid)
{
    const struct map *map = grid->map;
    for (int part = 0, x = 0; part < map->part_count; part++) {
        int cell = map->row_count * map->layers + part;
        const struct totals *totals = &map->totals[cell];
        double value = map_value(map, cell);
        const char *type = totals->scheme ? totals->scheme : "mixed";
        enum style style = grid->selected[cell] ? STYLE_SELECTED : STYLE_PLAIN;
        x = canvas_put(line, x, 0, style, map->parts[part]) + 1;
        style = isnan(value) ? STYLE_FAINT : level_style(map, map_level(map, value));
        x = canvas_put(line, x, 0, style,
                       map->metric == MAP_BITS ? type : map_figure(map->metric, value).text) +
            3;
    }
}

static void draw_ruler(struct canvas line, const struct grid *grid, const bool *selected)
{
    int end = grid->left + grid->columns * grid->pitch;
    int every = grid->step * (grid->pitch < 3 ? 5 : grid->pitch < 5 ? 2 : 1);
    canvas_put(line, 0, 0, STYLE_FAINT, "layer");
    struct words number;
    const char *rest = "";
    for (int x = grid->left; x < end || *rest; x++) {
        int column = (x - grid->left) / grid->pitch, layer = grid->first + column * grid->step;
        int middle = grid->pitch > 2 ? (grid->pitch - 2) / 2 : 0;
        if (x < end && (x - grid->left) % grid->pitch == middle && layer % every == 0 &&
            x + 3 <= line.area.width) {
            number = words_of("%d", layer);
            rest = number.text;
        }
        canvas_fill(line, x, 0, 1, x < end && selected[column] ? STYLE_SELECTED : STYLE_FAINT,
                    *rest ? words_of("%c", *rest++).text : " ");
    }
    if (end + SUMMARY_WIDTH <= line.area.width)
        canvas_print(line, end + 3, 0, STYLE_FAINT, "%8s %5s", "size", "bits");
}

/* Draws rows from `top` on, as many as fit, and returns the line after them. */
static int draw_grid(const struct app *app, struct canvas canvas, const struct grid *grid, int top)
{
    const struct map *map = grid->map;
    bool *columns = ALLOCATE(bool, grid->columns);
    int width = canvas.area.width, y = 2, row = top;
    draw_legend(app, canvas, grid);
    for (; row < map->row_count && y < canvas.area.height; row++, y += grid->height)
        draw_row(canvas_part(canvas, 0, y, width, grid->height), grid, row, columns);
    draw_parts(canvas_part(canvas, 0, y, width, 1), grid);
    draw_ruler(canvas_part(canvas, 0, 1, width, 1), grid, columns);
    free(columns);
    return smaller(y + 1, canvas.area.height);
}

int map_height(const struct map *map)
{
    return map->row_count + 3;
}

void map_draw_beside_tree(struct app *app, struct canvas canvas)
{
    const struct outline *outline = &app->outline;
    struct map *map = &app->map;
    bool *selected = ALLOCATE(bool, map->cell_count);
    map_sum(map);
    for (int node = 0; node < outline->module_count + outline->group_count; node++) {
        int cell = map_cell_of(map, node);
        if (cell >= 0)
            selected[cell] |= outline_contains(outline, outline->selected, node) ||
                              outline_contains(outline, node, outline->selected);
    }
    struct grid grid = lay_out(map, canvas.area.width, false);
    grid.selected = selected;
    draw_grid(app, canvas, &grid, 0);
    free(selected);
}

/* ---- The view ---- */

static struct totals selection_totals(const struct map *map, const bool *selected)
{
    struct totals sum = {0};
    for (int cell = 0; cell < map->cell_count; cell++)
        if (selected[cell])
            totals_add(&sum, &map->totals[cell]);
    return sum;
}

static struct type_shares selection_types(const struct map *map, const bool *selected)
{
    const struct outline *outline = map->outline;
    struct type_shares types = {0};
    for (int node = 0; node < outline->module_count + outline->group_count; node++) {
        int cell = map_cell_of(map, node);
        if (cell >= 0 && selected[cell])
            outline_add_types(outline, node, &types);
    }
    return types;
}

/* The metric over all that is selected, where the line does not have it anyway. */
static struct words selection_figure(const struct map *map, const bool *selected,
                                     const struct totals *sum)
{
    double errors[2] = {0};
    for (int cell = 0; cell < map->cell_count; cell++)
        for (int side = 0; selected[cell] && side < 2; side++)
            errors[side] += map->errors[cell][side];
    struct map whole = *map;
    whole.totals = (struct totals[]){*sum};
    whole.errors = &errors;
    whole.metric = map->metric > MAP_BYTES ? map->metric : MAP_KL;
    double value = map_value(&whole, 0);
    return isnan(value)
               ? words_of("%s", "")
               : words_of("%s %s", whole.metric == MAP_KL ? "KL" : MAP_METRICS[map->metric],
                          map_figure(whole.metric, value).text);
}

static void draw_selection(struct canvas line, const struct map *map, const bool *selected)
{
    struct totals sum = selection_totals(map, selected);
    struct type_shares types = selection_types(map, selected);
    char *name = map_selection_name(map);
    int x = canvas_put(line, 0, 0, map->anchored ? STYLE_MARKED : STYLE_STRONG, name) + 2;
    free(name);
    if (!sum.modules) {
        canvas_put(line, x, 0, STYLE_FAINT, "none there");
        return;
    }
    struct words figure = selection_figure(map, selected, &sum);
    if (figure.text[0])
        x = canvas_put(line, x, 0, STYLE_ACCENT, figure.text) + 2;
    canvas_print(line, x, 0, STYLE_PLAIN, "%s  %s  %.2f bits  %s",
                 sum.scheme ? sum.scheme : types_in_words(&types, line.area.width - x - 23).text,
                 words_size((double)sum.bytes).text, totals_bits(&sum),
                 x + 48 < line.area.width ? words_plural(sum.modules, "module").text : "");
}

static void draw_types(struct canvas canvas, const struct map *map, const bool *selected)
{
    struct type_shares all = outline_types(map->outline, map->outline->module_count);
    struct type_shares some = selection_types(map, selected);
    bool halves = canvas.area.width >= 110;
    int width = halves ? canvas.area.width / 2 - 1 : canvas.area.width;
    types_draw(canvas_part(canvas, 0, 0, width, canvas.area.height), 0, "Bytes by type", &all);
    if (halves)
        types_draw(canvas_part(canvas, width + 2, 0, width, canvas.area.height), 0,
                   "In the selection", &some);
}

/* A click has a number for the row, and the column is that of the pointer. */
static void click_row(struct app *app, const char *number)
{
    struct map *map = &app->map;
    struct grid grid = lay_out(map, app->views[VIEW_MAP].page_width, map->zoomed);
    int column = clamp((app->click_x - 1 - grid.left) / grid.pitch, 0, grid.columns - 1);
    map->layer = smaller(map->first_layer + column * grid.step, map->layers - 1);
    view_move_to(app, (int)strtol(number, NULL, 10));
}

static void draw(struct app *app, struct canvas whole)
{
    struct view_state *state = &app->views[VIEW_MAP];
    struct map *map = &app->map;
    struct canvas canvas = canvas_part(whole, 1, 0, whole.area.width - 1, whole.area.height);
    int width = state->page_width = canvas.area.width, height = canvas.area.height;
    outline_sum(&app->outline, draft_shown_plan(&app->draft), app->draft.probe);
    map_sum(map);
    state->count = larger(1, map->row_count + (map->part_count && !map->anchored));
    map->row = state->cursor = clamp(state->cursor, 0, state->count - 1);

    struct grid grid = lay_out(map, width, map->zoomed);
    map->step = grid.step;
    map->first_layer = grid.first =
        layout_scroll(map->first_layer, map->layer, map->layers, grid.columns * grid.step);
    grid.height = clamp((height - 5 - TYPES_HEIGHT) / larger(1, map->row_count), 1, 3);
    state->page = larger(1, (height - 3) / grid.height);
    state->top = layout_scroll(state->top, map->row, map->row_count + 1, state->page);
    bool *selected = ALLOCATE(bool, map->cell_count);
    for (int cell = 0; cell < map->cell_count; cell++)
        selected[cell] = map_selects(map, cell);
    grid.selected = selected;

    int y = draw_grid(app, canvas_part(canvas, 0, 0, width, height - 1), &grid, state->top);
    for (int row = state->top; row < smaller(map->row_count, state->top + state->page); row++)
        app_add_hotspot(
            app, canvas_part(canvas, 0, 2 + (row - state->top) * grid.height, width, grid.height),
            click_row, row);
    view_draw_scrollbar(canvas_part(whole, 0, 2, whole.area.width, state->page), state->top,
                        map->row_count + 1);
    y += height - y > 6;
    draw_selection(canvas_part(canvas, 0, y, width - 1, 1), map, selected);
    if (height - y > 3)
        draw_types(canvas_part(canvas, 0, y + 2, width - 1, height - y - 2), map, selected);
    free(selected);
}

/* Runs of another model have nothing to say about this one. */
static void enter(struct app *app)
{
    if (!app->loader.model || app->map.metric != MAP_CHANGE)
        return;
    history_refresh(app);
    history_compare(app);
    const struct quench_comparison *comparison = app->history.comparison;
    for (int i = 0; comparison && i < comparison->run_count; i++)
        if (strcmp(comparison->runs[i]->run.model, quench_model_info(app->loader.model)->source) !=
            0)
            comparison = NULL;
    map_compare(&app->map, comparison);
}

static void back(struct app *app)
{
    app->map.anchored = false;
}

const struct view MAP_VIEW = {
    .title = "Map",
    .footer = "select more-bits fewer-bits scheme colour-by zoom select-rows ignore undo reveal "
              "fit probe run save",
    .draw = draw,
    .needs_model = true,
    .gauge_rows = 1,
    .enter = enter,
    .back = back,
};
