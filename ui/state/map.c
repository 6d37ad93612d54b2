#include "ui/state/map.h"

#include <ctype.h>
#include <math.h>

#include "ui/state/rewrite.h"

enum { MOST_ROWS = 256 }; /* the last takes all further names */

/* The scale reaches this far below the largest figure. */
static const double SCALE_DEPTH = 1e-3;

const char *const MAP_METRICS[] = {"bits", "bytes", "sensitivity", "kl", "error", "change"};

int map_metric_named(const char *name)
{
    for (int i = 0; i < MAP_METRIC_COUNT; i++)
        if (strcasecmp(name, MAP_METRICS[i]) == 0)
            return i;
    return -1;
}

static const struct quench_module *module_at(const struct map *map, int index)
{
    return quench_model_module(map->outline->model, index);
}

/* ---- Rows ---- */

static bool is_in_row(const struct map *map, const struct quench_module *module)
{
    return !module->extra && module->layer >= 0 && module->layer < map->layers;
}

static struct words stem_of(const struct quench_module *module)
{
    struct words stem = words_of("%s", outline_name_in_layer(module));
    char *to = stem.text;
    for (const char *at = stem.text; *at; at++) {
        size_t digits = strchr("._", *at) ? strspn(at + 1, "0123456789") : 0;
        if (digits && !isalnum((unsigned char)at[1 + digits]))
            at += digits;
        else
            *to++ = *at;
    }
    *to = '\0';
    return stem;
}

static int find_row(const struct map *map, const char *stem)
{
    int row = 0;
    while (row < map->row_count && strcmp(map->rows[row].stem.text, stem) != 0)
        row++;
    return smaller(row, MOST_ROWS - 1);
}

/* Blocks stay together, though a later layer may bring another kind of attention. */
static void add_row(struct map *map, int index)
{
    struct words stem = stem_of(module_at(map, index));
    int row = find_row(map, stem.text);
    if (row < map->row_count)
        return;
    unsigned order = module_at(map, index)->block - 1U;
    for (; row && module_at(map, map->rows[row - 1].module)->block - 1U > order; row--)
        map->rows[row] = map->rows[row - 1];
    map->rows[row] = (struct map_row){stem, index};
    map->row_count++;
}

static int find_part(struct map *map, const struct quench_module *module)
{
    const char *name = module->extra                                  ? outline_extra_kind(module)
                       : module->role <= QUENCH_ROLE_LAYER_PROJECTION ? "embedding"
                                                                      : "head";
    int part = 0;
    while (part < map->part_count && strcmp(map->parts[part], name) != 0)
        part++;
    map->parts[part] = name;
    map->part_count = larger(map->part_count, part + 1);
    return part;
}

void map_open(struct map *map, const struct outline *outline)
{
    *map = (struct map){.outline = outline,
                        .layers = larger(1, quench_model_info(outline->model)->layer_count),
                        .rows = ALLOCATE(struct map_row, MOST_ROWS),
                        .cells = ALLOCATE(int, outline->module_count),
                        .step = 1};
    for (int i = 0; i < outline->module_count; i++) {
        const struct quench_module *module = module_at(map, i);
        if (is_in_row(map, module) && module->expert <= 0 && rewrite_can_change(module))
            add_row(map, i);
    }
    int rows[QUENCH_ROLE_COUNT] = {0}; /* later experts have the first one's */
    for (int i = 0; i < outline->module_count; i++) {
        const struct quench_module *module = module_at(map, i);
        if (is_in_row(map, module) && module->expert <= 0)
            rows[module->role] = find_row(map, stem_of(module).text);
        map->cells[i] = !rewrite_can_change(module) ? -1
                        : is_in_row(map, module)
                            ? rows[module->role] * map->layers + module->layer
                            : map->row_count * map->layers + find_part(map, module);
    }
    map->cell_count = map->row_count * map->layers + MOST_MAP_PARTS;
    map->totals = ALLOCATE(struct totals, map->cell_count);
    map->errors = must_allocate(map->cell_count, sizeof *map->errors);
}

void map_close(struct map *map)
{
    free(map->rows);
    free(map->cells);
    free(map->totals);
    free(map->errors);
    *map = (struct map){0};
}

static void replace(struct words *words, const char *old, const char *new)
{
    const char *at = strstr(words->text, old);
    if (at)
        *words = words_of("%.*s%s%s", (int)(at - words->text), words->text, new, at + strlen(old));
}

struct words map_label(const struct map *map, int row)
{
    struct words label = outline_tensor_stem(map->outline, map->rows[row].module);
    if (label.text[0])
        return label;
    const struct quench_module *module = module_at(map, map->rows[row].module);
    if (module->role != QUENCH_ROLE_OTHER &&
        (module->expert >= 0 || module->block == QUENCH_BLOCK_SHARED_EXPERT))
        return words_of("%s.%s", module->expert >= 0 ? "experts" : "shared",
                        quench_role_name(module->role));
    label = map->rows[row].stem;
    replace(&label, "self_attn", "attn");
    replace(&label, "_with_mqa", "");
    replace(&label, "in_proj_", "");
    replace(&label, "_proj", "");
    replace(&label, "_hyper_connection", "_hc");
    replace(&label, "_weight", "");
    return label;
}

/* ---- Figures ---- */

double map_value(const struct map *map, int cell)
{
    const struct totals *totals = &map->totals[cell];
    const struct outline *outline = map->outline;
    if (!totals->modules || !outline->plan)
        return NAN;
    switch (map->metric) {
    case MAP_BITS:
        return totals->high_bits ? totals->low_bits : (double)NAN;
    case MAP_BYTES:
        return (double)totals->bytes;
    case MAP_SENSITIVITY:
        return outline_sensitivity(outline, totals);
    case MAP_KL:
        return outline->probe ? totals->kl / outline->kl : NAN;
    case MAP_ERROR:
        return totals->error_count ? totals->error_sum / totals->error_count : NAN;
    default:
        return map->errors[cell][1] / map->errors[cell][0];
    }
}

int map_cell_of(const struct map *map, int node)
{
    return outline_is_tensor(map->outline, node)
               ? map->cells[outline_first_module(map->outline, node)]
               : -1;
}

void map_sum(struct map *map)
{
    const struct outline *outline = map->outline;
    memset(map->totals, 0, map->cell_count * sizeof *map->totals);
    for (int node = 0; node < outline->module_count + outline->group_count; node++) {
        int cell = map_cell_of(map, node);
        if (cell >= 0) {
            struct totals totals = outline_totals(outline, node);
            totals_add(&map->totals[cell], &totals);
        }
    }
    map->low = map->high = NAN;
    for (int cell = 0; cell < map->row_count * map->layers; cell++) {
        double value = map_value(map, cell);
        map->low = value > 0 ? fmin(map->low, value) : map->low;
        map->high = fmax(map->high, value);
    }
    map->low = fmax(map->low, SCALE_DEPTH * map->high);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const struct quench_compared_module *)left)->name,
                  ((const struct quench_compared_module *)right)->name);
}

void map_compare(struct map *map, const struct quench_comparison *comparison)
{
    memset(map->errors, 0, map->cell_count * sizeof *map->errors);
    map->runs[0] = map->runs[1] = 0;
    if (!comparison)
        return;
    int count = comparison->module_count, runs[2] = {0, comparison->run_count - 1};
    struct quench_compared_module *sorted = ALLOCATE(struct quench_compared_module, count);
    for (int i = 0; i < count; i++)
        sorted[i] = comparison->modules[i];
    qsort(sorted, count, sizeof *sorted, compare_names);
    for (int i = 0; i < map->outline->module_count; i++) {
        struct quench_compared_module key = {.name = module_at(map, i)->name};
        const struct quench_compared_module *found =
            bsearch(&key, sorted, count, sizeof *sorted, compare_names);
        if (!found || map->cells[i] < 0 || isnan(found->change))
            continue;
        const char *first = found->error_kinds[0], *last = found->error_kinds[runs[1]];
        for (int side = 0; side < 2 && !(first && last && strcmp(first, last) != 0); side++)
            map->errors[map->cells[i]][side] += fmax(found->errors[runs[side]], 0);
    }
    for (int side = 0; side < 2; side++)
        map->runs[side] = comparison->runs[runs[side]]->run.id;
    free(sorted);
}

struct words map_figure(enum map_metric metric, double value)
{
    if (isnan(value))
        return words_figure(value);
    if (metric == MAP_BITS)
        return words_of("%g bits", value);
    if (metric == MAP_BYTES)
        return words_size(value);
    if (metric == MAP_KL)
        return words_of("%s%%", words_figure(100 * value).text);
    return words_of("%s%s", words_figure(value).text, metric == MAP_ERROR ? "" : "×");
}

int map_level(const struct map *map, double value)
{
    if (map->metric == MAP_BITS)
        return clamp((int)value - 1, 0, MAP_LEVELS);
    if (map->metric == MAP_CHANGE)
        return value <= 0.5 ? 0 : value < 1 / 1.1 ? 2 : value <= 1.1 ? 4 : value < 2 ? 5 : 7;
    if (!(value > 0 && map->high > map->low))
        return value > 0 ? MAP_LEVELS / 2 : 0;
    double along = log(value / map->low) / log(map->high / map->low);
    return (int)fmax(0, fmin(along * MAP_LEVELS, MAP_LEVELS - 1));
}

const char *map_glyph(enum map_metric metric, int level)
{
    static const char *const GLYPHS[][MAP_LEVELS + 1] = {
        {"1", "2", "3", "4", "5", "6", "7", "8", "F"},
        {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█", "█"},
        {"▼", "▼", "-", "-", "=", "+", "+", "▲", "▲"},
    };
    return GLYPHS[(metric != MAP_BITS) + (metric == MAP_CHANGE)][level];
}

/* ---- The selection ---- */

struct map_range map_selection(const struct map *map)
{
    int row = map->anchored ? map->anchor_row : map->row, step = map->step;
    int layer = map->anchored ? map->anchor_layer : map->layer;
    return (struct map_range){
        smaller(row, map->row), larger(row, map->row), smaller(layer, map->layer) / step * step,
        smaller((larger(layer, map->layer) / step + 1) * step, map->layers) - 1};
}

bool map_selects(const struct map *map, int cell)
{
    if (map->row == map->row_count)
        return cell == map->row_count * map->layers + map->part;
    struct map_range range = map_selection(map);
    int row = cell / map->layers, layer = cell % map->layers;
    return cell >= 0 && row >= range.first_row && row <= range.last_row &&
           layer >= range.first_layer && layer <= range.last_layer;
}

char *map_selection_name(const struct map *map)
{
    if (map->row == map->row_count)
        return must(strdup(map->part_count ? map->parts[map->part] : ""));
    struct map_range range = map_selection(map);
    struct words layers = range.first_layer == range.last_layer
                              ? words_of("layer %d", range.first_layer)
                              : words_of("layers %d–%d", range.first_layer, range.last_layer);
    bool several = range.first_row < range.last_row;
    return must_format("%s › %s%s%s", layers.text, map_label(map, range.first_row).text,
                       several ? " … " : "", several ? map_label(map, range.last_row).text : "");
}
