#include "engine/convert/solve.h"

#include <math.h>

#include "engine/convert/correction.h"
#include "engine/convert/tensor_scale.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/quant/rounder.h"

/* Data-free tiles, and the pieces in which codes go to the container, hold about this many. */
enum { SMALL_TILE_WEIGHTS = 1 << 20 };
/* A sweep reads the whole factor for each tile, so its tiles are tall. */
enum { LEAST_SWEPT_ROWS = 1024 };

struct solving {
    struct pipeline *pipeline;
    struct conversion *conversion;
    int module;
    const struct quench_module *about;
    const struct scheme *scheme;
    struct factoring *factoring;         /* NULL without data */
    const struct importance *importance; /* optional, and only without a factoring */
    int64_t tile_rows, groups;
    struct rounder rounder;
    struct matrix pull; /* for a tile; absent without a reference track */
    float tensor_scale;
    struct loss loss;

    /* On the host, for piece_rows rows: scales, zeros, units and codes, end to end. */
    int64_t piece_rows;
    float *piece;
};

static int64_t small_tile_rows(int64_t columns)
{
    return max64(SMALL_TILE_WEIGHTS / columns / ROW_ALIGNMENT, 1) * ROW_ALIGNMENT;
}

/* Partners get equally many tiles, as nearly equal in size as the container allows. */
static int64_t choose_tile_rows(const struct solving *solving)
{
    int64_t rows = solving->about->rows, columns = solving->about->columns;
    int64_t unit = solving->scheme->grid.scaling == SCALING_BLOCK ? SCALE_ROWS : ROW_ALIGNMENT;
    int64_t peers = pipeline_peers(solving->pipeline).count;
    int64_t wanted = round_up(
        solving->factoring ? max64(LEAST_SWEPT_ROWS, columns / 4) : small_tile_rows(columns), unit);
    if (peers > 1)
        wanted = round_up(divide_up(rows, round_up(divide_up(rows, wanted), peers)), unit);
    return min64(rows, wanted);
}

static int64_t units_in_row(const struct solving *solving)
{
    return grid_unit_count(&solving->scheme->grid, solving->about->columns);
}

static int64_t piece_bytes(const struct solving *solving, int64_t rows)
{
    return rows * (4 * (2 * solving->groups + units_in_row(solving)) + solving->about->columns);
}

static void solving_open(struct solving *solving, struct arenas *arenas)
{
    const struct grid *grid = &solving->scheme->grid;
    int64_t columns = solving->about->columns;
    solving->tile_rows = choose_tile_rows(solving);
    solving->groups = grid_group_count(grid, columns);
    solving->rounder = rounder_open(arenas, solving->tile_rows, columns, grid);
    if (solving->factoring && solving->factoring->stage_stats.cross_term.sums.rows)
        solving->pull =
            arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, solving->tile_rows, columns);
    solving->piece_rows = min64(solving->tile_rows, small_tile_rows(columns));
    solving->piece = arenas_host(arenas, piece_bytes(solving, solving->piece_rows));
}

/*
 * With data, these cost rows x columns^2 each: the sweep, the pull, twice the polish, and in bf16
 * the energies before and after. Reordering each weight and each element of a Hessian adds half
 * as much in matrices as narrow as experts'.
 */
static struct cost solving_cost(const struct solving *solving, int modules, int factors)
{
    enum effort effort = solving->conversion->method->effort;
    bool searches = effort != EFFORT_PLAIN || solving->scheme->grid.habit == HABIT_SEARCH;
    double columns = (double)solving->about->columns;
    double weights =
        (double)solving->about->rows * columns * modules / pipeline_peers(solving->pipeline).count;
    struct cost cost = {.values = (searches ? 18 : 2) * weights, .weights = 2 * weights};
    if (!solving->factoring)
        return cost;
    int products = 1 + (effort == EFFORT_POLISHED ? 2 : 0);
    if (solving->pull.rows)
        products += solving->factoring->stage_stats.cross_term.of_output ? 1 : 3;
    cost.values += (searches ? 62 : 22) * weights + 11 * factors * columns * columns;
    int energies = rounder_derives_loss(&solving->factoring->stage_stats, effort) ? 1 : 2;
    cost.product_flops = energies * weights * columns;
    cost.solver_flops = (products * weights + factors * columns * columns / 3) * columns;
    return cost;
}

/* Rows from `row` on of the tile that partner `from` has rounded, whose first is `first_row`. */
static void write_piece(const struct solving *solving, int from, int64_t first_row, int64_t row,
                        int64_t count)
{
    struct pipeline *pipeline = solving->pipeline;
    struct worker *worker = &pipeline->worker;
    const struct output *output = solving->conversion->output;
    const struct rounder *rounder = &solving->rounder;
    int rank = pipeline_peers(pipeline).rank;
    const struct buffer buffers[] = {rounder->scales, rounder->zeros, rounder->units,
                                     rounder->codes};
    const int64_t row_bytes[] = {4 * solving->groups, 4 * solving->groups,
                                 4 * units_in_row(solving), solving->about->columns};
    void *parts[COUNT_OF(buffers)];
    char *next = (char *)solving->piece;
    for (int i = 0; i < COUNT_OF(buffers); next += count * row_bytes[i++]) {
        parts[i] = next;
        if (rank == from)
            location_read(worker, (struct location){.device = buffers[i]}, row * row_bytes[i], next,
                          count * row_bytes[i]);
    }
    worker_finish(worker);
    collective_pass(pipeline, from, 0, solving->piece, piece_bytes(solving, count));
    if (rank != 0)
        return;
    struct quantized_rows piece = {first_row + row, count, parts[3], parts[0], parts[1], parts[2]};
    conversion_reach(solving->conversion, worker, solving->module);
    WORKER_DO(worker,
              output->container->write_rows(output, solving->module, &piece, worker->error));
}

static int64_t rows_of_tile(const struct solving *solving, int64_t first_row)
{
    return min64(solving->tile_rows, solving->about->rows - first_row);
}

/* The partners' tiles, which lie one after another from `first_row` on. */
static void write_tiles(const struct solving *solving, int64_t first_row)
{
    struct pipeline *pipeline = solving->pipeline;
    for (int from = 0; from < pipeline_peers(pipeline).count; from++) {
        int64_t first = first_row + from * solving->tile_rows, rows = rows_of_tile(solving, first);
        for (int64_t row = 0; row < rows && worker_ready(&pipeline->worker);
             row += solving->piece_rows)
            write_piece(solving, from, first, row, min64(solving->piece_rows, rows - row));
    }
}

static void record(const struct solving *solving)
{
    struct loss loss = solving->loss;
    struct worker *worker = &solving->pipeline->worker;
    const struct factoring *factoring = solving->factoring;
    const struct journal *journal = &solving->conversion->journal;
    struct quench_module_result result = {
        .name = solving->about->name,
        .scheme = solving->scheme->name,
        .layer = solving->about->layer,
        .expert = solving->about->expert,
        .error = loss.whole > 0 ? fmax(loss.lost, 0) / loss.whole : loss.lost > 0,
        .error_kind = rounder_measures_output(factoring) ? "output" : "weight",
        .tokens =
            factoring ? factoring->stage_stats.hessian->tokens - factoring->stage_stats.openers : 0,
        .fallback = factoring && factoring->fallback[0] ? factoring->fallback : NULL,
    };
    if (solving->importance) {
        result.tokens = solving->importance->tokens;
        result.fallback = solving->importance->fallback[0] ? solving->importance->fallback : NULL;
    }
    WORKER_DO(worker, journal->record(journal->context, solving->module, &result, worker->error));
}

static struct rounding rounding_of(const struct solving *solving, struct matrix tile,
                                   int64_t first_row)
{
    const struct method *method = solving->conversion->method;
    const struct factoring *factoring = solving->factoring;
    struct rounding rounding = {factoring, method->effort, .tensor_scale = solving->tensor_scale};
    if (solving->importance)
        rounding.importance = solving->importance->columns;
    if (solving->pull.rows && factoring->usable) {
        rounding.pull = matrix_rows(solving->pull, 0, tile.rows);
        cross_term_of_rows(&factoring->stage_stats.cross_term, solving->pipeline->worker.device,
                           tile, first_row, (float)(method->cross_term * factoring->data_scale),
                           rounding.pull);
    }
    return rounding;
}

/* The tile from `row` on of each module. */
static void round_tiles(struct solving *batch, int count, int64_t row)
{
    struct worker *worker = &batch->pipeline->worker;
    struct weight_source source = batch->pipeline->setup.model->weights;
    struct quantize_op ops[MOST_BATCHED] = {0};
    for (int i = 0; i < count; i++) {
        struct solving *solving = &batch[i];
        struct matrix tile = matrix_rows(solving->rounder.weights, 0, rows_of_tile(solving, row));
        worker_load_rows(worker, &source, solving->module, row, tile);
        if (!worker_ready(worker))
            return;
        struct rounding rounding = rounding_of(solving, tile, row);
        ops[i] = rounder_operation(&solving->rounder, tile, &rounding);
        solving->loss.whole += rounder_energy(&solving->rounder, tile, solving->factoring);
    }
    device_quantize_batch(worker->device, ops, count);
    for (int i = 0; i < count; i++) {
        struct solving *solving = &batch[i];
        solving->loss.lost += rounder_lost(&solving->rounder, &ops[i], solving->factoring);
        worker_finish(worker);
        if (!isfinite(solving->loss.whole + solving->loss.lost))
            WORKER_FAIL(
                worker, QUENCH_BAD_INPUT,
                "%s holds NaN, infinity or weights too large for its scales: if the checkpoint is "
                "damaged, fetch it again; or keep the module as it is with --ignore",
                solving->about->name);
    }
}

static void round_modules(struct solving *batch, int count)
{
    struct pipeline *pipeline = batch->pipeline;
    struct peers peers = pipeline_peers(pipeline);
    int64_t rows = batch->about->rows;
    for (int i = 0; i < count; i++)
        batch[i].tensor_scale = tensor_scale_find(&pipeline->worker, pipeline->setup.model,
                                                  batch[i].module, &batch->scheme->grid);
    for (int64_t row = 0; row < rows && phase_step(pipeline, row, rows);
         row += peers.count * batch->tile_rows) {
        int64_t own = row + peers.rank * batch->tile_rows;
        if (own < rows)
            round_tiles(batch, count, own);
        for (int i = 0; i < count; i++)
            write_tiles(&batch[i], row);
    }
}

/* The partners go on only once the module is recorded, since they will read it. */
static void conclude(struct solving *solving, struct arenas arenas)
{
    struct pipeline *pipeline = solving->pipeline;
    double sums[] = {solving->loss.lost, solving->loss.whole};
    collective_sum_numbers(pipeline, sums, COUNT_OF(sums));
    solving->loss = (struct loss){sums[0], sums[1]};
    if (pipeline_peers(pipeline).rank == 0) {
        correction_emit(pipeline, arenas, solving->conversion, solving->module, solving->factoring);
        if (worker_ready(&pipeline->worker))
            record(solving);
    }
    collective_wait(pipeline);
}

/* Modules of one shape and scheme, all with a factoring or all without. */
static void solve_batch(struct solving *batch, int count, struct arenas arenas)
{
    struct pipeline *pipeline = batch->pipeline;
    struct arenas afterwards = arenas;
    int64_t group = grid_group_size(&batch->scheme->grid, batch->about->columns);
    int factors = 0;
    for (int i = 0; i < count; i++) {
        solving_open(&batch[i], &arenas);
        factors += batch->factoring && batch[i].factoring->group != group &&
                   (i == 0 || batch[i].factoring != batch[i - 1].factoring);
    }
    if (count > 1)
        raise_to(&pipeline->worker.workload.batch, count);
    phase_begin(pipeline, &arenas, batch->factoring ? "solving" : "rounding",
                solving_cost(batch, count, factors));
    for (int i = 0; batch->factoring && i < count; i++) {
        if (phase_step(pipeline, 0, 1))
            factoring_prepare(batch[i].factoring, group);
        else
            batch[i].factoring->group = group;
    }
    if (worker_ready(&pipeline->worker))
        round_modules(batch, count);
    for (int i = 0; i < count; i++)
        conclude(&batch[i], afterwards);
}

/* Without a scheme if the module is not pending. */
static struct solving solving_of(struct pipeline *pipeline, struct conversion *conversion,
                                 int module)
{
    return (struct solving){.pipeline = pipeline,
                            .conversion = conversion,
                            .module = module,
                            .about = &pipeline->setup.model->modules[module].about,
                            .scheme = conversion_pending(conversion, module)};
}

/* Moves the first of `waiting`, and others like it, into the batch. Returns how many. */
static int take_batch(struct solving *waiting, int count, int most, struct solving *batch)
{
    int taken = 0;
    for (int i = 0; i < count && taken < most; i++) {
        if (taken &&
            (waiting[i].scheme != batch->scheme || waiting[i].about->rows != batch->about->rows))
            continue;
        batch[taken++] = waiting[i];
        waiting[i].scheme = NULL;
    }
    return taken;
}

void solve_stages(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                  const struct measured_stage *stages, int count)
{
    struct factoring factorings[MOST_BATCHED];
    struct solving waiting[MOST_BATCHED * STAGE_MAX_MODULES], batch[MOST_BATCHED];
    int modules = 0;
    for (int i = 0; i < count; i++) {
        factorings[i] = factoring_open(&arenas, stages[i].stage_stats, conversion->damp,
                                       conversion->method->relative_damp);
        for (int k = 0; k < stages[i].stage->module_count; k++) {
            waiting[modules] = solving_of(pipeline, conversion, stages[i].stage->modules[k]);
            waiting[modules++].factoring = &factorings[i];
        }
    }
    /* Partners must keep in step, though their budgets may allow for different batches. */
    bool in_step = pipeline_peers(pipeline).count > 1;
    int most = in_step ? 1 : (int)max64(pipeline->setup.strategy.batch, 1);
    for (int i = 0; i < modules; i++)
        if (waiting[i].scheme)
            solve_batch(batch, take_batch(&waiting[i], modules - i, most, batch), arenas);
}

void solve_by_importance(struct pipeline *pipeline, struct arenas arenas,
                         struct conversion *conversion, int module,
                         const struct importance *importance)
{
    struct solving solving = solving_of(pipeline, conversion, module);
    solving.importance = importance;
    if (solving.scheme)
        solve_batch(&solving, 1, arenas);
}

void solve_without_data(struct pipeline *pipeline, struct arenas arenas,
                        struct conversion *conversion, int module)
{
    solve_by_importance(pipeline, arenas, conversion, module, NULL);
}
