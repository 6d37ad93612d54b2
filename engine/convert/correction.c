/*
 * The correction approximates V - Q, in the norm that the rounding minimised. V is what the
 * rounding aimed at: the weights W, moved by the cross term if there is one. To correct toward W
 * instead would undo what the cross term makes up for.
 */
#include "engine/convert/correction.h"

#include <math.h>

#include "engine/pipeline/phase.h"
#include "engine/quant/subspace.h"

enum { TILE_WEIGHTS = 1 << 19, ROUNDS = 8, TURNED_AT_ONCE = 16 };

struct correcting {
    struct pipeline *pipeline;
    const struct conversion *conversion;
    int module;
    const struct factoring *factoring;
    int64_t rows, columns, rank;
    struct subspace subspace;
    struct matrix tile, transposed;
    struct buffer squares; /* [tile rows] */

    /* On the host: */
    float *errors; /* V - Q: a tile, or all rows where they are kept */
    bool keeps;    /* so that the cross term is solved for once, and not in every round */
    float *spare;  /* a tile */
    float *a, *b;  /* A' and B: [columns, rank] and [rows, rank] */
};

static void correcting_open(struct correcting *correcting, struct arenas *arenas)
{
    int64_t rows = correcting->rows, columns = correcting->columns;
    int64_t tile_rows = min64(rows, max64(TILE_WEIGHTS / columns, ROW_ALIGNMENT));
    const struct factoring *factoring = correcting->factoring;
    correcting->keeps =
        tile_rows == rows || (factoring && factoring->stage_stats.cross_term.sums.rows);
    correcting->subspace = subspace_open(arenas, correcting->rank, rows, columns);
    correcting->tile = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, tile_rows, columns);
    correcting->transposed =
        arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, columns, tile_rows);
    correcting->squares = arenas_words(arenas, tile_rows);
    correcting->errors =
        ARENAS_HOST(arenas, float, (correcting->keeps ? rows : tile_rows) * columns);
    correcting->spare = ARENAS_HOST(arenas, float, tile_rows *columns);
    correcting->a = ARENAS_HOST(arenas, float, columns * correcting->rank);
    correcting->b = ARENAS_HOST(arenas, float, rows * correcting->rank);
    raise_to(&arenas->worker->workload.quantized_rows, tile_rows);
}

static void transpose(float *restrict out, const float *restrict in, int64_t rows, int64_t columns)
{
    for (int64_t top = 0; top < rows; top += TURNED_AT_ONCE)
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = top; row < min64(top + TURNED_AT_ONCE, rows); row++)
                out[column * rows + row] = in[row * columns + column];
}

/* Fills a buffer of at least that size with f32 [rows, columns]. */
static struct matrix put(const struct correcting *correcting, struct matrix arenas,
                         const float *values, int64_t rows, int64_t columns)
{
    struct device *device = correcting->pipeline->worker.device;
    device->upload(device, arenas.data, values, rows * columns * (int64_t)sizeof *values);
    return (struct matrix){arenas.data, ELEMENT_F32, rows, columns, columns};
}

static void read_decoded(const struct correcting *correcting, int64_t first_row, int64_t rows)
{
    struct worker *worker = &correcting->pipeline->worker;
    const struct output *output = correcting->conversion->output;
    WORKER_DO(worker, output->container->read_rows(output, correcting->module, first_row, rows,
                                                   correcting->spare, worker->error));
}

/* weights += the cross term on them, times the inverse of the factored matrix */
static void add_cross_term(const struct correcting *correcting, int64_t first_row,
                           struct matrix weights)
{
    struct device *device = correcting->pipeline->worker.device;
    const struct factoring *factoring = correcting->factoring;
    struct matrix cross_term = weights;
    cross_term.data = correcting->transposed.data;
    cross_term_of_rows(&factoring->stage_stats.cross_term, device, weights, first_row,
                       (float)(correcting->conversion->method->cross_term * factoring->data_scale),
                       cross_term);
    DEVICE_RUN(device, weigh, .out = cross_term, .in = cross_term,
               .factored = factoring->stage_stats.hessian->sums, .order = factoring->order,
               .inverse = true);
    DEVICE_RUN(device, combine, .out = weights, .in = cross_term);
}

static void find_errors(const struct correcting *correcting, int64_t first_row, int64_t rows,
                        float *errors)
{
    struct worker *worker = &correcting->pipeline->worker;
    struct weight_source source = correcting->pipeline->setup.model->weights;
    struct matrix weights = matrix_rows(correcting->tile, 0, rows);
    int64_t count = rows * correcting->columns;
    worker_load_rows(worker, &source, correcting->module, first_row, weights);
    read_decoded(correcting, first_row, rows);
    if (!worker_ready(worker))
        return;
    if (correcting->factoring && correcting->factoring->stage_stats.cross_term.sums.rows)
        add_cross_term(correcting, first_row, weights);
    worker->device->download(worker->device, errors, weights.data, count * (int64_t)sizeof *errors);
    for (int64_t i = 0; i < count; i++)
        errors[i] -= correcting->spare[i];
}

static void pass_errors(const struct correcting *correcting, int round)
{
    struct pipeline *pipeline = correcting->pipeline;
    int64_t all = correcting->rows, columns = correcting->columns;
    for (int64_t row = 0; row < all && phase_step(pipeline, round * all + row, ROUNDS * all);
         row += correcting->tile.rows) {
        int64_t rows = min64(correcting->tile.rows, all - row);
        float *errors = correcting->errors + (correcting->keeps ? row * columns : 0);
        if (round == 0 || !correcting->keeps)
            find_errors(correcting, row, rows, errors);
        if (!worker_ready(&pipeline->worker))
            return;
        transpose(correcting->spare, errors, rows, columns);
        /* NOLINTNEXTLINE(readability-suspicious-call-argument) */
        struct matrix transposed =
            put(correcting, correcting->transposed, correcting->spare, columns, rows);
        subspace_add(&correcting->subspace,
                     put(correcting, correcting->tile, errors, rows, columns), transposed, row);
    }
}

static void write_floats(const struct correcting *correcting, enum output_adapter_part part,
                         int64_t first, const float *values, int64_t count)
{
    struct worker *worker = &correcting->pipeline->worker;
    const struct conversion *conversion = correcting->conversion;
    const int64_t size = sizeof *values;
    int64_t offset =
        output_adapter_piece(conversion->adapter, correcting->module).offset + first * size;
    for (enum output_adapter_part before = 0; before < part; before++)
        offset += output_adapter_part_bytes(conversion->qconfig, correcting->module, before);
    WORKER_DO(worker,
              file_write(&conversion->adapter->file, offset, values, count * size, worker->error));
}

/* A's rows and B's columns get equal lengths, as in LoftQ, so that both train at one rate. */
static void write_factors(const struct correcting *correcting)
{
    const struct subspace *subspace = &correcting->subspace;
    int64_t rank = correcting->rank, columns = correcting->columns;
    transpose(correcting->b, subspace_turn(subspace, subspace->left), rank, correcting->rows);
    float *a = subspace_turn(subspace, subspace->right);
    for (int64_t k = 0; k < rank; k++) {
        double square = 0;
        for (int64_t i = k * columns; i < (k + 1) * columns; i++)
            square += (double)a[i] * a[i];
        float share = square > 0 ? (float)sqrt(sqrt(square)) : 1;
        for (int64_t i = k * columns; i < (k + 1) * columns; i++)
            a[i] /= share;
        for (int64_t row = 0; row < correcting->rows; row++)
            correcting->b[row * rank + k] *= share;
    }
    write_floats(correcting, OUTPUT_ADAPTER_A, 0, a, rank * columns);
    write_floats(correcting, OUTPUT_ADAPTER_B, 0, correcting->b, correcting->rows * rank);
    transpose(correcting->a, a, rank, columns);
}

/* The lengths of the rows of Q + B A, with which the DoRA starts as the same correction. */
static void write_magnitudes(const struct correcting *correcting)
{
    struct worker *worker = &correcting->pipeline->worker;
    struct device *device = worker->device;
    int64_t rank = correcting->rank, width = correcting->columns;
    struct matrix a = put(correcting, correcting->subspace.right, correcting->a, width, rank);
    struct matrix b =
        put(correcting, correcting->subspace.left, correcting->b, correcting->rows, rank);
    for (int64_t row = 0; row < b.rows && worker_ready(worker); row += correcting->tile.rows) {
        int64_t rows = min64(correcting->tile.rows, b.rows - row);
        float *lengths = correcting->errors;
        read_decoded(correcting, row, rows);
        struct matrix tile = put(correcting, correcting->tile, correcting->spare, rows, width);
        DEVICE_RUN(device, matmul, .out = tile, .in = matrix_rows(b, row, rows), .weights = a,
                   .scale = 1, .accumulate = true);
        DEVICE_RUN(device, row_dot, .out = correcting->squares, .a = tile, .b = tile);
        device->download(device, lengths, correcting->squares, rows * (int64_t)sizeof *lengths);
        for (int64_t i = 0; i < rows; i++)
            lengths[i] = sqrtf(lengths[i]);
        write_floats(correcting, OUTPUT_ADAPTER_MAGNITUDE, row, lengths, rows);
    }
}

static struct phase_cost correcting_cost(const struct correcting *correcting)
{
    double columns = (double)correcting->columns, weights = (double)correcting->rows * columns;
    double probes = (double)correcting->subspace.probes.rows;
    struct phase_cost cost = {.solver_flops = ROUNDS * 4 * probes * weights,
                              .weights = (ROUNDS + (correcting->keeps ? 2 : 2 * ROUNDS)) * weights};
    if (correcting->factoring)
        cost.solver_flops +=
            ROUNDS * 2 * probes * columns * columns +
            (correcting->factoring->stage_stats.cross_term.sums.rows ? 4 * weights * columns : 0);
    return cost;
}

void correction_emit(struct pipeline *pipeline, struct arenas arenas,
                     const struct conversion *conversion, int module,
                     const struct factoring *factoring)
{
    struct worker *worker = &pipeline->worker;
    if (!output_adapter_covers(conversion->qconfig, module))
        return;
    const struct quench_module *about = &pipeline->setup.model->modules[module].about;
    struct correcting correcting = {pipeline,
                                    conversion,
                                    module,
                                    factoring,
                                    about->rows,
                                    about->columns,
                                    .rank = conversion->qconfig->adapter_rank};
    correcting_open(&correcting, &arenas);
    phase_begin(pipeline, &arenas, "correcting", correcting_cost(&correcting));
    if (!worker_ready(worker))
        return;
    conversion_reach(conversion, worker, module);
    correcting.factoring = factoring && factoring->usable ? factoring : NULL;
    subspace_start(&correcting.subspace, correcting.factoring);
    for (int round = 0; round < ROUNDS && worker_ready(worker); round++) {
        if (round > 0)
            subspace_next_round(&correcting.subspace);
        pass_errors(&correcting, round);
        if (worker_ready(worker))
            subspace_end_round(&correcting.subspace);
    }
    if (worker_ready(worker))
        write_factors(&correcting);
    if (worker_ready(worker) && conversion->qconfig->adapter_dora)
        write_magnitudes(&correcting);
    worker_finish(worker);
}
