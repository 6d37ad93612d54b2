/* Moving and selecting in the Map view. */
#include "ui/actions/actions.h"

static void move(struct map *map, int direction)
{
    if (map->row == map->row_count)
        map->part = clamp(map->part + direction, 0, map->part_count - 1);
    else
        map->layer = clamp(map->layer + direction * map->step, 0, map->layers - 1);
}

void act_next_layer(struct app *app, IGNORED)
{
    move(&app->map, 1);
}

void act_previous_layer(struct app *app, IGNORED)
{
    move(&app->map, -1);
}

void act_layers_on(struct app *app, IGNORED)
{
    move(&app->map, 10 / app->map.step + (app->map.step > 10));
}

void act_layers_back(struct app *app, IGNORED)
{
    move(&app->map, -(10 / app->map.step + (app->map.step > 10)));
}

/* "4" or "4-7" selects those layers of the present rows, and so needs a column for each layer. */
static void select_layers(struct app *app, const char *text)
{
    struct map *map = &app->map;
    char *end;
    long first = strtol(text, &end, 10), last = first;
    if (end > text && *end == '-')
        last = strtol(end + 1, &end, 10);
    if (*end || first < 0 || last < first || last >= map->layers) {
        app_say(app, STYLE_BAD, "✗ Give layers from 0 to %d, such as 0-%d.", map->layers - 1,
                map->layers / 2);
        return;
    }
    map->anchor_layer = (int)first;
    map->layer = (int)last;
    map->zoomed |= first % map->step || ((last + 1) % map->step && last + 1 < map->layers);
    map->anchored = true;
}

void act_select(struct app *app, const char *layers)
{
    struct map *map = &app->map;
    if (map->row == map->row_count) {
        app_say(app, STYLE_PLAIN, "A rectangle lies within the layers: move up first.");
        return;
    }
    if (!map->anchored)
        map->anchor_row = map->row;
    if (layers) {
        select_layers(app, layers);
        return;
    }
    map->anchor_layer = map->layer;
    map->anchored = !map->anchored;
    if (map->anchored)
        app_say(app, STYLE_PLAIN, "Move to the other corner; then +, -, s or i edit it all.");
}

void act_select_rows(struct app *app, IGNORED)
{
    act_select(app, words_of("0-%d", app->map.layers - 1).text);
}

void act_zoom(struct app *app, IGNORED)
{
    struct map *map = &app->map;
    struct map_range range = map_selection(map);
    if (map->anchored) {
        map->anchor_layer = range.first_layer;
        map->layer = range.last_layer;
    }
    map->zoomed = !map->zoomed;
}

void act_colour_by(struct app *app, const char *name)
{
    int metric = name ? map_metric_named(name) : (int)(app->map.metric + 1) % MAP_METRIC_COUNT;
    if (metric < 0) {
        app_say(app, STYLE_BAD, "✗ The map shows bits, bytes, sensitivity, kl, error or change.");
        return;
    }
    app->map.metric = metric;
    app_show(app, VIEW_MAP);
}

void act_reveal(struct app *app, IGNORED)
{
    struct outline *outline = &app->outline;
    for (int i = 0; i < outline->module_count; i++) {
        if (map_selects(&app->map, app->map.cells[i])) {
            outline_reveal(outline, outline_is_tensor(outline, i) ? i : outline->nodes[i].parent);
            app_show(app, VIEW_LAYERS);
            return;
        }
    }
}
