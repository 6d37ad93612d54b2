#include <math.h>
#include <unistd.h>

#include "src/json.h"
#include "src/progress.h"
#include "src/sensitivity.h"
#include "src/settings.h"
#include "src/table.h"
#include "ui/state/map.h"

/* A run is shown with its own recipe, since errors belong to the schemes that gave them. */
static enum quench_status read_runs(struct call *call, enum map_metric metric, int64_t runs[2])
{
    int wanted = metric == MAP_CHANGE ? 2 : metric == MAP_ERROR, count = call->operand_count - 1;
    if (count < wanted || (count == 2 && wanted < 2))
        return FAIL_USAGE(call, "--by %s takes %s after the model; `quench runs` lists them",
                          MAP_METRICS[metric],
                          wanted == 2 ? "two runs"
                          : wanted    ? "one run"
                                      : "at most one run");
    for (int i = 0; i < count; i++) {
        const struct quench_run *run;
        TRY(call_find_run(call, call->operands[i + 1], &run));
        if (strcmp(run->model, quench_model_info(call->model)->source) != 0)
            return FAIL_USAGE(call, "run %s is of %s: give that as the model",
                              call->operands[i + 1], run->model);
        runs[i] = run->id;
        if (i == count - 1)
            return quench_recipe_parse(run->recipe, &call->recipe, &call->error);
    }
    return settings_recipe(call);
}

static enum quench_status read_errors(struct call *call, struct outline *outline, struct map *map,
                                      const int64_t runs[2])
{
    if (map->metric == MAP_CHANGE) {
        struct quench_comparison *comparison;
        TRY(quench_compare(call->store, runs, 2, &comparison, &call->error));
        map_compare(map, comparison);
        quench_comparison_free(comparison);
    } else if (map->metric == MAP_ERROR) {
        struct quench_run_detail *detail;
        TRY(quench_store_run(call->store, runs[0], &detail, &call->error));
        outline->errors = module_errors_of(call->model, detail);
        quench_run_detail_free(detail);
    }
    return QUENCH_OK;
}

static enum quench_status report_json(struct call *call, const struct map *map)
{
    json_t *object = json_object(), *rows = json_array(), *parts = json_object();
    for (int row = 0; row < map->row_count; row++) {
        json_t *entry = json_object(), *values = json_array();
        for (int layer = 0; layer < map->layers; layer++)
            json_append(&values, json_figure(map_value(map, row * map->layers + layer)));
        json_add(&entry, "name", json_text(map_label(map, row).text));
        json_add(&entry, "values", values);
        json_append(&rows, entry);
    }
    for (int part = 0; part < map->part_count; part++)
        json_add(&parts, map->parts[part],
                 json_figure(map_value(map, map->row_count * map->layers + part)));
    struct type_shares shares = outline_types(map->outline, map->outline->module_count);
    json_t *types = json_object();
    for (int i = 0; i < shares.count; i++)
        json_add(&types, shares.items[i].name, json_integer(shares.items[i].bytes));
    json_add(&object, "by", json_text(MAP_METRICS[map->metric]));
    json_add(&object, "rows", rows);
    json_add(&object, "parts", parts);
    json_add(&object, "bytes_by_type", types);
    return json_report(call, object);
}

/* In ASCII, a level is a digit from 1. */
static const char *glyph(const struct map *map, double value)
{
    int level = isnan(value) ? -1 : map_level(map, value);
    if (level < 0 || map->metric == MAP_CHANGE)
        return (const char *const[]){".", "v", "v", "-", "-", "=", "+", "+", "^"}[level + 1];
    return map_glyph(text_style.block[1] ? map->metric : MAP_BITS, level);
}

static void print_rows(const struct map *map)
{
    int left = (int)strlen("layer");
    for (int row = 0; row < map->row_count; row++)
        left = larger(left, (int)strlen(SAFE(map_label(map, row).text)));
    int room = text_columns(STDOUT_FILENO) - left - 1;
    int band =
        isatty(STDOUT_FILENO) && room < map->layers ? larger(10, room / 10 * 10) : map->layers;
    for (int first = 0; first < map->layers; first += band) {
        int end = smaller(first + band, map->layers);
        printf("\n%s%-*s ", text_style.dim, left, "layer");
        for (int layer = first; layer < end; layer += 10)
            printf("%-*d", layer + 10 < end ? 10 : 0, layer);
        printf("%s\n", text_style.plain);
        for (int row = 0; row < map->row_count; row++) {
            printf("%-*s ", left, SAFE(map_label(map, row).text));
            for (int layer = first; layer < end; layer++)
                fputs(glyph(map, map_value(map, row * map->layers + layer)), stdout);
            putchar('\n');
        }
    }
    putchar('\n');
}

static const char *figure(const struct map *map, double value, struct words *buffer)
{
    *buffer = map->metric == MAP_BITS || map->metric == MAP_BYTES || map->metric == MAP_KL
                  ? map_figure(map->metric, value)
                  : text_figure(value);
    return isnan(value) ? "-" : buffer->text;
}

static enum quench_status report_text(struct call *call, const struct map *map)
{
    struct words low, high;
    text_title("%s, by %s", quench_model_info(call->model)->source, MAP_METRICS[map->metric]);
    print_rows(map);
    if (map->metric == MAP_CHANGE)
        text_field("scale", "the second run's error: v half, - less, = same, + more, ^ double");
    else if (map->metric != MAP_BITS)
        text_field("scale", "%s is %s and %s is %s, logarithmic", glyph(map, map->low),
                   figure(map, map->low, &low), glyph(map, map->high),
                   figure(map, map->high, &high));
    for (int part = 0; part < map->part_count; part++) {
        int cell = map->row_count * map->layers + part;
        const char *type = map->metric == MAP_BITS ? map->totals[cell].scheme : NULL;
        text_field(map->parts[part], "%s", type ? type : figure(map, map_value(map, cell), &low));
    }
    text_heading("Bytes by type");
    struct type_shares types = outline_types(map->outline, map->outline->module_count);
    struct text_table table = {.alignment = "lrrl"};
    table_add(&table, "type\tsize\tbits\t\n");
    for (const struct type_share *type = types.items; type < types.items + types.count; type++)
        table_add(&table, "%s\t%s\t%.2f\t%s\n", type->name, SIZE(type->bytes),
                  8.0 * (double)type->bytes / (double)type->parameters,
                  BAR((double)type->bytes / (double)types.bytes, 24));
    return table_print(call, &table);
}

static enum quench_status report(struct call *call, enum map_metric metric, const int64_t runs[2])
{
    struct outline outline;
    struct map map;
    outline_open(&outline, call->model);
    map_open(&map, &outline);
    map.metric = metric;
    enum quench_status status = read_errors(call, &outline, &map, runs);
    outline_sum(&outline, call->plan, call->probe);
    map_sum(&map);
    if (status == QUENCH_OK && metric >= MAP_ERROR && isnan(map.high))
        status = FAIL_USAGE(call, "%s: choose %s", "there are no errors of one kind to show",
                            "runs that have finished a layer, and all calibrated or none");
    if (status == QUENCH_OK)
        status = (call->json ? report_json : report_text)(call, &map);
    map_close(&map);
    outline_close(&outline);
    return status;
}

static enum quench_status map(struct call *call)
{
    const char *by = call_value(call, "by");
    int metric = by ? map_metric_named(by) : call->operand_count == 3 ? MAP_CHANGE : MAP_BITS;
    int64_t runs[2] = {0};
    if (metric < 0)
        return FAIL_USAGE(
            call, "--by takes bits, bytes, sensitivity, kl, error or change, not '%.200s'", by);
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_CONFIG));
    TRY(read_runs(call, metric, runs));
    if (metric == MAP_SENSITIVITY || metric == MAP_KL) {
        TRY(sensitivity_recall(call));
        if (!call->probe)
            return FAIL_USAGE(call, "--by %s needs a probe: run `quench probe` on the model first",
                              MAP_METRICS[metric]);
    }
    TRY(quench_plan_make_for(call->model, call->recipe, (struct quench_token_count){0},
                             &(struct quench_resources){.device = "cpu"}, NULL, &call->plan,
                             &call->error));
    if (!runs[0] && quench_plan_check(call->plan, &call->error) == QUENCH_BAD_INPUT)
        return QUENCH_BAD_INPUT;
    return report(call, metric, runs);
}

const struct command map_command = {
    .name = "map",
    .operands = "MODEL [RUN [RUN]]",
    .summary = "draw the model: layers across, roles down",
    .details = "Shows a recipe, or that of the last RUN, cell by cell. Sensitivity and kl need a "
               "probe, error takes a run, and change is the second run's error over the first's.",
    .least_operands = 1,
    .most_operands = 3,
    .groups = TAKES_RECIPE | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"by", "FIGURE", "what each cell shows [bits, bytes, sensitivity, kl, error, change]",
             NULL},
            {0},
        },
    .run = map,
};
