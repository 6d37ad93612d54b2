#include "engine/convert/solve.h"

#include <assert.h>
#include <math.h>

#include "engine/convert/correction.h"
#include "engine/convert/half_quadratic.h"
#include "engine/convert/tensor_scale.h"
#include "engine/convert/writer.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/quant/rounder.h"
#include "kernels/row_gain.h"

/* Data-free tiles, and the pieces in which codes go to the container, hold about this many. */
enum { SMALL_TILE_WEIGHTS = 1 << 20 };
/* A sweep's tile takes 9 bytes a weight, and the widest inputs' Hessians leave little room. */
enum { LARGE_TILE_WEIGHTS = 1 << 27 };
/* HQQ's time for a weight, and a codebook's, in flops of an f32 product. */
static const double HQQ_FLOPS_PER_WEIGHT = 1400, CODEBOOK_FLOPS_PER_WEIGHT = 4000;

struct solving {
    struct pipeline *pipeline;
    struct conversion *conversion;
    int module;
    const struct quench_module *about;
    const struct scheme *scheme;
    struct factoring *factoring;         /* NULL without data */
    const struct importance *importance; /* optional, and only without a factoring */
    bool by_group;                       /* each group is taken as a row: see half_quadratic.h */
    int64_t rows, columns, tile_rows, groups;
    struct rounder rounder;
    struct half_quadratic hqq;
    struct matrix cross_term; /* the cross term of a tile, if there is one */
    float tensor_scale;
    struct loss loss;
    struct held_weights *originals; /* optional: what the tiles may be taken from */
    struct held_matrix *decoded;    /* optional: where the quantized weights go */

    /* On the host, for piece_rows rows: scales, zeros, units and codes, end to end. */
    int64_t piece_rows;
    float *piece;               /* unless there is a writer, which has the room */
    bool shares_pieces;         /* some peer decodes them, so each goes to all */
    struct buffer device_piece; /* for a peer's */
};

static int64_t small_tile_rows(int64_t columns)
{
    return max64(SMALL_TILE_WEIGHTS / columns / ROW_ALIGNMENT, 1) * ROW_ALIGNMENT;
}

/*
 * A sweep reads the whole factor for each tile, so its tiles are tall. Peers, whose devices may
 * differ, get equally many tiles, as nearly equal in size as the container allows.
 */
static int64_t choose_tile_rows(const struct solving *solving)
{
    int64_t rows = solving->rows, columns = solving->columns;
    if (solving->by_group)
        return min64(rows, half_quadratic_tile_groups(solving->scheme, solving->about->columns,
                                                      SMALL_TILE_WEIGHTS));
    int64_t unit = solving->scheme->grid.scaling == SCALING_BLOCK ? SCALE_ROWS : ROW_ALIGNMENT;
    int64_t peers = pipeline_peers(solving->pipeline).count;
    int64_t least = peers > 1 ? WEIGHT_TILE_ROWS : setup_tile_rows(&solving->pipeline->setup);
    int64_t tall = max64(least, min64(columns / 4, LARGE_TILE_WEIGHTS / columns));
    int64_t wanted = round_up(solving->factoring ? tall : small_tile_rows(columns), unit);
    if (peers > 1)
        wanted = round_up(divide_up(rows, round_up(divide_up(rows, wanted), peers)), unit);
    return min64(rows, wanted);
}

static int64_t units_in_row(const struct solving *solving)
{
    return grid_unit_count(&solving->scheme->grid, solving->columns);
}

static int64_t piece_bytes(const struct solving *solving, int64_t rows)
{
    return rows * (4 * (2 * solving->groups + units_in_row(solving)) + solving->columns);
}

/* Each piece costs a card a wait, so with a writer they are large. */
static void open_piece(struct solving *solving, struct arenas *arenas)
{
    int64_t most = small_tile_rows(solving->columns);
    if (solving->conversion->writer)
        most = WRITER_PIECE_BYTES / piece_bytes(solving, ROW_ALIGNMENT) * ROW_ALIGNMENT;
    solving->piece_rows = solving->by_group ? solving->tile_rows : min64(solving->tile_rows, most);
    int64_t bytes = piece_bytes(solving, solving->piece_rows);
    if (!solving->conversion->writer)
        solving->piece = arenas_host(arenas, bytes);
    if (solving->decoded && pipeline_peers(solving->pipeline).count > 1)
        solving->device_piece = arenas_buffer(arenas, QUENCH_USE_WEIGHTS, bytes);
}

static void solving_open(struct solving *solving, struct arenas *arenas)
{
    const struct grid *grid = &solving->scheme->grid;
    int64_t columns = solving->columns;
    solving->tile_rows = choose_tile_rows(solving);
    solving->groups = grid_group_count(grid, columns);
    solving->rounder = rounder_open(arenas, solving->tile_rows, columns, grid);
    if (solving->factoring && solving->factoring->stats.cross_term.sums.rows)
        solving->cross_term =
            arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, solving->tile_rows, columns);
    if (solving->by_group || solving->conversion->method->half_quadratic)
        solving->hqq = half_quadratic_open(arenas, solving->scheme, &solving->rounder);
    open_piece(solving, arenas);
}

/*
 * With data, these cost rows x columns^2 each: the sweep, the cross term, twice the polish, and the
 * row gain. The error takes such products for some of a tile's rows. Reordering each weight and
 * each element of a Hessian adds half as much in matrices as narrow as experts'.
 */
static struct phase_cost solving_cost(const struct solving *solving, int modules, int factors)
{
    enum search_level search_level = solving->conversion->method->search_level;
    bool searches =
        search_level != SEARCH_DEFAULT || solving->scheme->grid.default_fit == DEFAULT_FIT_SEARCH;
    double columns = (double)solving->columns;
    double weights =
        (double)solving->rows * columns * modules / pipeline_peers(solving->pipeline).count;
    struct phase_cost cost = {.values = (searches ? 18 : 2) * weights,
                              .weights = (solving->scheme->strided ? 4 : 2) * weights};
    if (solving->conversion->writer)
        cost.weights -= weights;
    if (solving->conversion->method->half_quadratic)
        cost.solver_flops = HQQ_FLOPS_PER_WEIGHT * weights;
    if (grid_has_codebook(&solving->scheme->grid))
        cost.solver_flops = CODEBOOK_FLOPS_PER_WEIGHT * weights;
    if (!solving->factoring)
        return cost;
    int products = search_level == SEARCH_POLISH ? 2 : 0;
    if (solving->cross_term.rows)
        products += solving->factoring->stats.cross_term.of_output ? 1 : 3;
    cost.values += (searches ? 62 : 22) * weights + 7 * factors * columns * columns;
    const struct grid *grid = &solving->scheme->grid;
    struct quantize_op op = {.grid = *grid,
                             .search_level = search_level,
                             .gain = method_gains_rows(solving->conversion->method, grid)};
    products += op_has_gain(&op);
    double measured =
        (rounder_derives_loss(&solving->factoring->stats, &op) ? 1 : 1.25) * ENERGY_ROWS;
    cost.product_flops =
        measured / fmax((double)solving->tile_rows, ENERGY_ROWS) * weights * columns;
    cost.carry_flops = weights * columns;
    cost.solver_flops += (products * weights + factors * columns * columns / 3) * columns;
    return cost;
}

enum { SCALES, ZEROS, UNITS, CODES, PARTS };

/* Where each part of a piece of so many rows begins, and then their end. */
static void lay_out_piece(const struct solving *solving, int64_t rows, int64_t starts[PARTS + 1])
{
    const int64_t row_bytes[PARTS] = {4 * solving->groups, 4 * solving->groups,
                                      4 * units_in_row(solving), solving->columns};
    starts[0] = 0;
    for (int i = 0; i < PARTS; i++)
        starts[i + 1] = starts[i] + rows * row_bytes[i];
}

/* The rounder's rows from `row` on. */
static void fetch_piece(const struct solving *solving, char *piece, int64_t row, int64_t count)
{
    const struct rounder *rounder = &solving->rounder;
    const struct buffer buffers[PARTS] = {rounder->scales, rounder->zeros, rounder->units,
                                          rounder->codes};
    int64_t starts[PARTS + 1];
    lay_out_piece(solving, 1, starts);
    for (int i = 0; i < PARTS; i++) {
        int64_t row_bytes = starts[i + 1] - starts[i];
        worker_fetch(rounder->worker, piece + count * starts[i],
                     buffer_at(buffers[i], row * row_bytes), count * row_bytes);
    }
    worker_finish(rounder->worker);
}

static void decode_piece(const struct solving *solving, int64_t first_row, int64_t count)
{
    struct device *device = solving->pipeline->worker.device;
    struct buffer piece = solving->device_piece;
    int64_t starts[PARTS + 1];
    lay_out_piece(solving, count, starts);
    device->upload(device, piece, solving->piece, starts[PARTS]);
    DEVICE_RUN(device, decode, matrix_rows(solving->decoded->weights, first_row, count),
               solving->scheme->grid, buffer_at(piece, starts[CODES]),
               buffer_at(piece, starts[SCALES]), buffer_at(piece, starts[ZEROS]),
               buffer_at(piece, starts[UNITS]));
}

static void write_rows(const struct solving *solving, const struct quantized_rows *rows)
{
    struct worker *worker = &solving->pipeline->worker;
    const struct output *output = solving->conversion->output;
    if (solving->conversion->writer) {
        writer_write(solving->conversion->writer, solving->module, rows);
        return;
    }
    conversion_reach(solving->conversion, worker, solving->module);
    WORKER_DO(worker,
              (solving->by_group ? output->container->write_groups : output->container->write_rows)(
                  output, solving->module, rows, worker->error));
}

/* Rows from `row` on of the tile that peer `from` has rounded, whose first is `first_row`. */
static void write_piece(const struct solving *solving, int from, int64_t first_row, int64_t row,
                        int64_t count)
{
    struct pipeline *pipeline = solving->pipeline;
    struct writer *writer = solving->conversion->writer;
    int rank = pipeline_peers(pipeline).rank;
    int64_t starts[PARTS + 1];
    lay_out_piece(solving, count, starts);
    char *piece = writer ? writer_reserve(writer, starts[PARTS]) : (char *)solving->piece;
    if (!piece)
        return;
    if (rank == from)
        fetch_piece(solving, piece, row, count);
    collective_pass(pipeline, from, solving->shares_pieces ? ALL_PEERS : 0, piece, starts[PARTS]);
    if (rank != from && solving->decoded && worker_ready(&pipeline->worker))
        decode_piece(solving, first_row + row, count);
    if (rank == 0)
        write_rows(solving, &(struct quantized_rows){
                                first_row + row, count, (void *)(piece + starts[CODES]),
                                (void *)(piece + starts[SCALES]), (void *)(piece + starts[ZEROS]),
                                (void *)(piece + starts[UNITS])});
}

static int64_t rows_of_tile(const struct solving *solving, int64_t first_row)
{
    return min64(solving->tile_rows, solving->rows - first_row);
}

/* The peers' tiles, which lie one after another from `first_row` on. */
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

static double ratio(double part, double whole)
{
    return whole > 0 ? fmax(part, 0) / whole : part > 0;
}

static void record(const struct solving *solving)
{
    struct worker *worker = &solving->pipeline->worker;
    const struct factoring *factoring = solving->factoring;
    const struct recorder *recorder = &solving->conversion->recorder;
    struct quench_module_result result = {
        .name = solving->about->name,
        .scheme = solving->scheme->name,
        .layer = solving->about->layer,
        .expert = solving->about->expert,
        .error = ratio(solving->loss.squared_error, solving->loss.squared_weight),
        .lp_error = ratio(solving->loss.lp_error, solving->loss.lp_weight),
        .error_kind = rounder_measures_output(factoring) ? "output" : "weight",
        .tokens = factoring ? factoring->stats.hessian->tokens - factoring->stats.sink_samples : 0,
        .fallback = factoring && factoring->fallback[0] ? factoring->fallback : NULL,
    };
    if (solving->importance) {
        result.tokens = solving->importance->tokens;
        result.fallback = solving->importance->fallback[0] ? solving->importance->fallback : NULL;
    }
    if (solving->conversion->writer)
        writer_record(solving->conversion->writer, solving->module, &result);
    else
        WORKER_DO(worker,
                  recorder->record(recorder->context, solving->module, &result, worker->error));
}

static struct quantize_op operation_for(const struct solving *solving, struct matrix tile,
                                        int64_t first_row)
{
    const struct method *method = solving->conversion->method;
    const struct factoring *factoring = solving->factoring;
    struct quantize_op op = {tile, .search_level = method->search_level,
                             .tensor_scale = solving->tensor_scale,
                             .gain = method_gains_rows(method, &solving->scheme->grid)};
    rounder_prepare(&solving->rounder, factoring, &op);
    if (solving->importance)
        op.importance = solving->importance->columns;
    if (solving->cross_term.rows && factoring->usable) {
        op.cross_term = matrix_rows(solving->cross_term, 0, tile.rows);
        cross_term_of_rows(&factoring->stats.cross_term, solving->pipeline->worker.device, tile,
                           first_row, (float)(method->cross_term * factoring->data_scale),
                           op.cross_term);
    }
    return op;
}

static struct matrix load_tile(const struct solving *solving, int64_t row)
{
    struct worker *worker = &solving->pipeline->worker;
    struct weight_source source = conversion_targets(solving->conversion);
    struct matrix tile = matrix_rows(solving->rounder.weights, 0, rows_of_tile(solving, row));
    int64_t width = solving->about->columns;
    const struct held_matrix *held =
        held_load_exactly(worker, solving->originals, solving->module, row + tile.rows);
    if (held)
        DEVICE_RUN(worker->device, convert, tile, matrix_rows(held->weights, row, tile.rows),
                   .scale = 1);
    else if (solving->by_group && solving->scheme->strided)
        half_quadratic_gather(&solving->hqq, worker, &source, solving->module, row, tile);
    else
        worker_load_rows(
            worker, &source, solving->module, row * tile.columns / width,
            (struct matrix){tile.data, tile.type, tile.rows * tile.columns / width, width, width});
    return tile;
}

static void sweep_tiles(struct solving *batch, int count, const struct matrix *tiles, int64_t row)
{
    struct worker *worker = &batch->pipeline->worker;
    struct quantize_op ops[MOST_BATCHED] = {0};
    for (int i = 0; i < count; i++) {
        ops[i] = operation_for(&batch[i], tiles[i], row);
        rounder_measure_weights(&batch[i].rounder, tiles[i], batch[i].factoring);
    }
    device_quantize_batch(worker->device, ops, count);
    for (int i = 0; i < count; i++) {
        const struct quantize_op *op = &ops[i];
        if (batch[i].decoded)
            DEVICE_RUN(worker->device, decode,
                       matrix_rows(batch[i].decoded->weights, row, tiles[i].rows), op->grid,
                       op->codes, op->scales, op->zeros, op->units);
        rounder_measure_errors(&batch[i].rounder, op, batch[i].factoring);
    }
    worker_finish(worker);
    for (int i = 0; i < count; i++)
        rounder_add_loss(&batch[i].rounder, &ops[i], batch[i].factoring, &batch[i].loss);
}

/* The tile from `row` on of each module. */
static void round_tiles(struct solving *batch, int count, int64_t row)
{
    struct worker *worker = &batch->pipeline->worker;
    struct matrix tiles[MOST_BATCHED] = {0};
    for (int i = 0; i < count; i++)
        tiles[i] = load_tile(&batch[i], row);
    if (!worker_ready(worker))
        return;
    if (batch->hqq.scheme)
        half_quadratic_round(&batch->hqq, &batch->rounder, tiles[0],
                             batch->conversion->method->half_quadratic, &batch->loss);
    else
        sweep_tiles(batch, count, tiles, row);
    worker_poll(worker);
    for (int i = 0; i < count; i++)
        if (!isfinite(batch[i].loss.squared_weight + batch[i].loss.squared_error))
            WORKER_FAIL(
                worker, QUENCH_BAD_INPUT,
                "%s holds NaN, infinity or weights too large for its scales: if the checkpoint is "
                "damaged, fetch it again; or keep the module as it is with --ignore",
                batch[i].about->name);
}

static void round_modules(struct solving *batch, int count)
{
    struct pipeline *pipeline = batch->pipeline;
    struct peers peers = pipeline_peers(pipeline);
    struct weight_source targets = conversion_targets(batch->conversion);
    int64_t rows = batch->rows;
    double decoders = batch->decoded != NULL; /* peers take one module at a time */
    collective_sum_numbers(pipeline, &decoders, 1);
    batch->shares_pieces = peers.count > 1 && decoders > 0;
    for (int i = 0; i < count; i++)
        batch[i].tensor_scale =
            tensor_scale_find(&pipeline->worker, &targets, batch[i].module, &batch->scheme->grid);
    for (int64_t row = 0; row < rows && phase_step(pipeline, row, rows);
         row += peers.count * batch->tile_rows) {
        int64_t own = row + peers.rank * batch->tile_rows;
        if (own < rows)
            round_tiles(batch, count, own);
        for (int i = 0; i < count; i++)
            write_tiles(&batch[i], row);
    }
}

/* The peers go on only once the module is recorded, since they will read it. */
static void finish_module(struct solving *solving, struct arenas arenas)
{
    struct pipeline *pipeline = solving->pipeline;
    double sums[] = {solving->loss.squared_error, solving->loss.squared_weight};
    collective_sum_numbers(pipeline, sums, COUNT_OF(sums));
    solving->loss.squared_error = sums[0];
    solving->loss.squared_weight = sums[1];
    if (solving->decoded)
        solving->decoded->loaded = solving->rows;
    if (pipeline_peers(pipeline).rank == 0) {
        conversion_write_inputs(solving->conversion, &pipeline->worker, solving->module);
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
    int64_t group = grid_order_group(&batch->scheme->grid, batch->columns);
    struct factoring *unfactored[MOST_BATCHED];
    int factors = 0;
    for (int i = 0; i < count; i++) {
        solving_open(&batch[i], &arenas);
        bool wanted = batch->factoring && batch[i].factoring->group != group;
        for (int k = 0; k < factors; k++)
            wanted &= unfactored[k] != batch[i].factoring;
        if (wanted)
            unfactored[factors++] = batch[i].factoring;
    }
    if (count > 1)
        raise_to(&pipeline->worker.workload.batch, count);
    phase_begin(pipeline, &arenas, batch->factoring ? "solving" : "rounding",
                solving_cost(batch, count, factors));
    if (batch->factoring && phase_step(pipeline, 0, 1))
        factoring_prepare_all(unfactored, factors, group);
    for (int i = 0; i < factors; i++)
        unfactored[i]->group = group; /* while counting too */
    if (worker_ready(&pipeline->worker))
        round_modules(batch, count);
    for (int i = 0; i < count; i++)
        finish_module(&batch[i], afterwards);
}

/* Without a scheme if the module is not pending. */
static struct solving solving_of(struct pipeline *pipeline, struct conversion *conversion,
                                 int module)
{
    module = conversion_stored_module(conversion, module);
    const struct quench_module *about = &pipeline->setup.model->modules[module].about;
    return (struct solving){pipeline,
                            conversion,
                            module,
                            about,
                            conversion_unsolved(conversion, module),
                            .rows = about->rows,
                            about->columns};
}

/*
 * Modules of one shape and scheme are swept together, as many as the strategy allows. Each stage's
 * first comes before any second, so that all the Hessians are factored in one batch.
 */
void solve_stages(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                  const struct stage_pass *stages, const struct stage_stats *stats, int count)
{
    struct factoring factorings[MOST_BATCHED];
    struct solving batch[MOST_BATCHED];
    bool taken[MOST_BATCHED * SUBLAYER_MAX_OPS] = {0};
    int each = stages->stage.module_count;
    for (int i = 0; i < count; i++) {
        factorings[i] =
            factoring_open(&arenas, stats[i], conversion->damp, conversion->method->relative_damp);
        factorings[i].of_expert = stats[i].routed;
        pipeline->worker.workload.of_experts |= stats[i].routed;
    }
    /* Peers must keep in step, though their budgets may allow for different batches. */
    int most =
        pipeline_peers(pipeline).count > 1 ? 1 : (int)max64(pipeline->setup.strategy.batch, 1);
    for (int size = 1; size;) {
        size = 0;
        for (int i = 0; i < count * each && size < most; i++) {
            if (taken[i]) /* and perhaps being marked as finished, by the writer */
                continue;
            struct solving next =
                solving_of(pipeline, conversion, stages[i % count].stage.modules[i / count]);
            if (!next.scheme ||
                (size && (next.scheme != batch->scheme || next.rows != batch->rows)))
                continue;
            taken[i] = true;
            next.factoring = &factorings[i % count];
            next.originals = stages->pass->model->originals;
            if (conversion->container->reads_as_grid)
                next.decoded = held_find(stages->pass->model->forward.held, next.module);
            batch[size++] = next;
        }
        if (size)
            solve_batch(batch, size, arenas);
    }
}

void solve_module(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                  int module, const struct importance *importance)
{
    struct solving solving = solving_of(pipeline, conversion, module);
    assert(solving.scheme);
    solving.importance = importance;
    solving.by_group = !importance && grid_has_free_zero(&solving.scheme->grid);
    if (solving.by_group) {
        solving.columns = grid_group_size(&solving.scheme->grid, solving.columns);
        solving.rows = solving.rows * solving.about->columns / solving.columns;
    }
    solve_batch(&solving, 1, arenas);
}
