/* The History view: every run in the database. */
#include <inttypes.h>
#include <math.h>
#include <time.h>

#include "ui/views/table.h"

enum { ID, NAME, STATUS, RECIPE, MODEL, NOTE, SIZE, BITS, TIME, KL, STARTED };

static const struct column COLUMNS[] = {
    [ID] = {"Run", 6, 0, 0, true},
    [NAME] = {"Name", 14, 20, 0, false},
    [STATUS] = {"Status", 11, 1, 1, false},
    [RECIPE] = {"Recipe", 15, 5, 4, false},
    [MODEL] = {"Model", 14, 14, 7, false},
    [NOTE] = {"Note", 10, 30, 9, false},
    [SIZE] = {"Size", 11, 0, 3, true},
    [BITS] = {"Bits", 6, 0, 6, true},
    [TIME] = {"Time", 8, 0, 5, true},
    [KL] = {"KL", 8, 0, 2, true},
    [STARTED] = {"Started", 12, 0, 8, false},
};

static struct words date_of(int64_t seconds)
{
    struct words words = {""};
    struct tm local;
    time_t when = seconds;
    if (localtime_r(&when, &local))
        strftime(words.text, sizeof words.text, "%b %d %H:%M", &local);
    return words;
}

static void fill_figure(const struct quench_run *run, int column, struct table_cell *cell)
{
    struct words words;
    if (column == SIZE)
        words = words_size(cell->key = (double)run->output_bytes);
    else if (column == BITS)
        words = strcmp(run->format, "imatrix") ? words_of("%.2f", cell->key = run->bits_per_weight)
                                               : words_figure(NAN);
    else if (column == TIME)
        words = words_duration(cell->key = run->ram_peak_bytes ? run->seconds : NAN);
    else
        words = date_of((int64_t)(cell->key = (double)run->created));
    SET_TEXT(cell->text, "%s", words.text);
}

/* The column is of one text: the last that the newest evaluated run was measured on. */
static void fill_kl(const struct quench_run_list *list, const struct quench_run *run,
                    struct table_cell *cell)
{
    const struct quench_evaluation *score = NULL;
    for (int i = 0; i < list->count; i++) {
        if (list->runs[i].evaluation_count) {
            score = quench_run_evaluation(run, list->runs[i].evaluation.fingerprint);
            break;
        }
    }
    cell->key = score ? score->kl_mean : NAN;
    SET_TEXT(cell->text, "%s",
             score || !run->evaluation_count ? words_figure(cell->key).text : "other");
}

static void fill(const struct app *app, int index, int column, struct table_cell *cell)
{
    struct quench_run run = run_view_live(app, &app->history.list->runs[index]);
    bool marked = history_is_marked(&app->history, run.id);
    cell->style = marked && column <= NAME ? STYLE_MARKED : STYLE_PLAIN;
    if (column == ID) {
        SET_TEXT(cell->text, "%s%" PRId64, marked ? "● " : "", run.id);
    } else if (column == NAME) {
        SET_TEXT(cell->text, "%s", run.name[0] ? run.name : text_after_last(run.output, '/'));
        cell->is_path = !run.name[0];
    } else if (column == STATUS) {
        SET_TEXT(cell->text, "%s", words_run_status(&run));
        if (run.status == QUENCH_RUN_RUNNING)
            SET_TEXT(cell->text, "running %.0f%%", fmin(99, floor(100 * run.fraction)));
        cell->style = run_view_style(run.status);
    } else if (column == RECIPE) {
        SET_TEXT(cell->text, "%s", words_recipe(run.method, run.scheme_label, run.format).text);
    } else if (column == MODEL || column == NOTE) {
        SET_TEXT(cell->text, "%s", column == NOTE ? run.note : text_after_last(run.model, '/'));
    } else if (column == KL) {
        fill_kl(app->history.list, &run, cell);
    } else {
        fill_figure(&run, column, cell);
    }
}

static const struct table TABLE = {COLUMNS, LENGTH(COLUMNS), NOTE + 1, false, fill};

static void draw_detail(struct canvas canvas, const struct quench_run *run)
{
    int y = 0;
    if (run->note[0])
        y = canvas_fact(canvas, y, "Note", "%s", run->note);
    if (run->message[0] && run->status != QUENCH_RUN_DONE)
        y = canvas_fact(canvas, y, "Why", "%s", run->message);
    y = run_view_evaluations(canvas, y, run);
    const char *const paths[][2] = {{"Model", run->model}, {"Output", run->output}};
    for (int i = 0; i < LENGTH(paths); i++, y++) {
        canvas_put(canvas, 0, y, STYLE_FAINT, paths[i][0]);
        canvas_put_end(canvas, 12, y, STYLE_PLAIN, paths[i][1]);
    }
    y = canvas_fact(canvas, y, "Started", "%s%s%s", date_of(run->created).text,
                    run->kernels[0] ? " on " : "", run->kernels);
    canvas_fact(canvas, y, "Recipe", "%s", run->recipe);
}

static void select_run(struct app *app, int index)
{
    app->history.selected = app->history.list->runs[index].id;
}

static void draw(struct app *app, struct canvas canvas)
{
    const struct quench_run_list *list = app->history.list;
    struct view_state *state = &app->views[VIEW_HISTORY];
    if (!list->count) {
        canvas_notice(canvas, "No runs yet", "Press r to run the recipe; every run is kept here.");
        return;
    }
    table_arrange(app, &TABLE, list->count);
    for (int row = 0; row < state->count; row++)
        if (list->runs[state->items[row]].id == app->history.selected)
            state->cursor = row;
    struct split_layout split = layout_split(canvas.area, false);
    if (!split.detail.height && canvas.area.height >= 14) {
        split.list.height = clamp(state->count + 2, 5, canvas.area.height - 4);
        split.detail = canvas_part(canvas, 0, split.list.height, canvas.area.width,
                                   canvas.area.height - split.list.height)
                           .area;
    }
    table_draw(app, canvas_of(split.list));
    if (view_item(app) < 0)
        return;
    const struct quench_run *run = &list->runs[view_item(app)];
    select_run(app, view_item(app));
    draw_detail(view_begin_detail(&split, words_of("Run %s", run_view_name(run).text).text), run);
}

static void back(struct app *app)
{
    app->history.mark_count = 0;
}

const struct view HISTORY_VIEW = {
    .title = "History",
    .footer = "mark-run compare pause resume evaluate card add-rival fork rename delete watch note "
              "cancel",
    .draw = draw,
    .enter = history_refresh,
    .select = select_run,
    .back = back,
};
