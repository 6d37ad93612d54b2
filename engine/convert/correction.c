/*
 * A low-rank correction of the quantization error, as in LoftQ and EoRA. It approximates V - Q in
 * the norm that the quantizer minimised. V is the quantizer's target: the weights W, moved by the
 * cross term if there is one. To correct toward W instead would undo what the cross term makes up
 * for.
 */
#include "engine/convert/correction.h"

#include <math.h>

#include "engine/pipeline/phase.h"
#include "engine/quant/subspace.h"

enum { TILE_WEIGHTS = 1 << 19, ROUNDS = 8, TRANSPOSED_ROWS = 16 };

struct correction {
    struct pipeline *pipeline;
    const struct conversion *conversion;
    int module;
    const struct factoring *factoring;
    int64_t rows, columns, rank;
    struct subspace subspace;
    struct matrix tile, transposed;

    /* On the host: */
    float *errors;     /* V - Q: a tile, or all rows where they are kept */
    bool keeps_errors; /* so that the cross term is solved for once, and not in every round */
    float *spare;      /* a tile */
    float *a, *b;      /* A' and B: [columns, rank] and [rows, rank] */
};

static void correction_open(struct correction *self, struct arenas *arenas)
{
    int64_t rows = self->rows, columns = self->columns;
    int64_t tile_rows = min64(rows, max64(TILE_WEIGHTS / columns, ROW_ALIGNMENT));
    const struct factoring *factoring = self->factoring;
    self->keeps_errors = tile_rows == rows || (factoring && factoring->stats.cross_term.sums.rows);
    self->subspace = subspace_open(arenas, self->rank, rows, columns);
    self->tile = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, tile_rows, columns);
    self->transposed = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, columns, tile_rows);
    self->errors = ARENAS_HOST(arenas, float, (self->keeps_errors ? rows : tile_rows) * columns);
    self->spare = ARENAS_HOST(arenas, float, tile_rows *columns);
    self->a = ARENAS_HOST(arenas, float, columns * self->rank);
    self->b = ARENAS_HOST(arenas, float, rows * self->rank);
    raise_to(&arenas->worker->workload.quantized_rows, tile_rows);
}

static void transpose(float *restrict out, const float *restrict in, int64_t rows, int64_t columns)
{
    for (int64_t top = 0; top < rows; top += TRANSPOSED_ROWS)
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = top; row < min64(top + TRANSPOSED_ROWS, rows); row++)
                out[column * rows + row] = in[row * columns + column];
}

/* Fills a buffer of at least that size with f32 [rows, columns]. */
static struct matrix upload_into(const struct correction *self, struct matrix buffer,
                                 const float *values, int64_t rows, int64_t columns)
{
    struct device *device = self->pipeline->worker.device;
    device->upload(device, buffer.data, values, rows * columns * (int64_t)sizeof *values);
    return (struct matrix){buffer.data, ELEMENT_F32, rows, columns, columns};
}

static void read_decoded(const struct correction *self, int64_t first_row, int64_t rows)
{
    struct worker *worker = &self->pipeline->worker;
    const struct output *output = self->conversion->output;
    WORKER_DO(worker, output->container->read_rows(output, self->module, first_row, rows,
                                                   self->spare, worker->error));
}

/* weights += the cross term on them, times the inverse of the factored matrix */
static void add_cross_term(const struct correction *self, int64_t first_row, struct matrix weights)
{
    struct device *device = self->pipeline->worker.device;
    const struct factoring *factoring = self->factoring;
    struct matrix cross_term = weights;
    cross_term.data = self->transposed.data;
    cross_term_of_rows(&factoring->stats.cross_term, device, weights, first_row,
                       (float)(self->conversion->method->cross_term * factoring->data_scale),
                       cross_term);
    DEVICE_RUN(device, apply_factor, .out = cross_term, .in = cross_term,
               .factored = factoring->stats.hessian->sums, .order = factoring->order,
               .inverse = true);
    DEVICE_RUN(device, combine, .out = weights, .in = cross_term);
}

static void find_errors(const struct correction *self, int64_t first_row, int64_t rows,
                        float *errors)
{
    struct worker *worker = &self->pipeline->worker;
    struct weight_source source = conversion_targets(self->conversion);
    struct matrix weights = matrix_rows(self->tile, 0, rows);
    int64_t count = rows * self->columns;
    worker_load_rows(worker, &source, self->module, first_row, weights);
    read_decoded(self, first_row, rows);
    if (!worker_ready(worker))
        return;
    if (self->factoring && self->factoring->stats.cross_term.sums.rows)
        add_cross_term(self, first_row, weights);
    worker->device->download(worker->device, errors, weights.data, count * (int64_t)sizeof *errors);
    for (int64_t i = 0; i < count; i++)
        errors[i] -= self->spare[i];
}

static void pass_errors(const struct correction *self, int round)
{
    struct pipeline *pipeline = self->pipeline;
    int64_t all = self->rows, columns = self->columns;
    for (int64_t row = 0; row < all && phase_step(pipeline, round * all + row, ROUNDS * all);
         row += self->tile.rows) {
        int64_t rows = min64(self->tile.rows, all - row);
        float *errors = self->errors + (self->keeps_errors ? row * columns : 0);
        if (round == 0 || !self->keeps_errors)
            find_errors(self, row, rows, errors);
        if (!worker_ready(&pipeline->worker))
            return;
        transpose(self->spare, errors, rows, columns);
        /* NOLINTNEXTLINE(readability-suspicious-call-argument) */
        struct matrix transposed = upload_into(self, self->transposed, self->spare, columns, rows);
        subspace_add(&self->subspace, upload_into(self, self->tile, errors, rows, columns),
                     transposed, row);
    }
}

static void write_floats(const struct correction *self, enum output_adapter_part part,
                         int64_t first, const float *values, int64_t count)
{
    struct worker *worker = &self->pipeline->worker;
    const struct conversion *conversion = self->conversion;
    const int64_t size = sizeof *values;
    int64_t offset = output_adapter_piece(conversion->adapter, self->module).offset + first * size;
    for (enum output_adapter_part before = 0; before < part; before++)
        offset += output_adapter_part_bytes(conversion->qconfig, self->module, before);
    WORKER_DO(worker,
              file_write(&conversion->adapter->file, offset, values, count * size, worker->error));
}

/* A's rows and B's columns get equal norms, as in LoftQ, so that both train at one rate. */
static void write_factors(const struct correction *self)
{
    const struct subspace *subspace = &self->subspace;
    int64_t rank = self->rank, columns = self->columns;
    transpose(self->b, subspace_rotate(subspace, subspace->left), rank, self->rows);
    float *a = subspace_rotate(subspace, subspace->right);
    for (int64_t k = 0; k < rank; k++) {
        double square = 0;
        for (int64_t i = k * columns; i < (k + 1) * columns; i++)
            square += (double)a[i] * a[i];
        float share = square > 0 ? (float)sqrt(sqrt(square)) : 1;
        for (int64_t i = k * columns; i < (k + 1) * columns; i++)
            a[i] /= share;
        for (int64_t row = 0; row < self->rows; row++)
            self->b[row * rank + k] *= share;
    }
    transpose(self->a, a, rank, columns);
    struct worker *worker = &self->pipeline->worker;
    /* llama.cpp gives an adapter the input that is not rotated. */
    hadamard_undo(qconfig_rotation(self->conversion->qconfig, self->module), 0, a, rank * columns);
    struct permutation order = conversion_column_order(self->conversion, self->module);
    WORKER_DO(worker, permute_columns(permutation_inverse(order), a, rank, columns, sizeof *a,
                                      worker->error));
    write_floats(self, OUTPUT_ADAPTER_A, 0, a, rank * columns);
    write_floats(self, OUTPUT_ADAPTER_B, 0, self->b, self->rows * rank);
}

/* The norms of the rows of Q + B A, with which the DoRA starts as the same correction. */
static void write_magnitudes(const struct correction *self)
{
    struct worker *worker = &self->pipeline->worker;
    struct device *device = worker->device;
    int64_t rank = self->rank, width = self->columns;
    struct matrix a = upload_into(self, self->subspace.right, self->a, width, rank);
    struct matrix b = upload_into(self, self->subspace.left, self->b, self->rows, rank);
    for (int64_t row = 0; row < b.rows && worker_ready(worker); row += self->tile.rows) {
        int64_t rows = min64(self->tile.rows, b.rows - row);
        read_decoded(self, row, rows);
        struct matrix tile = upload_into(self, self->tile, self->spare, rows, width);
        DEVICE_RUN(device, matmul, .out = tile, .in = matrix_rows(b, row, rows), .weights = a,
                   .scale = 1, .accumulate = true);
        float *norms = worker_row_squares(worker, tile);
        for (int64_t i = 0; i < rows; i++)
            norms[i] = sqrtf(norms[i]);
        write_floats(self, OUTPUT_ADAPTER_MAGNITUDE, row, norms, rows);
    }
}

static struct phase_cost correction_cost(const struct correction *self)
{
    double columns = (double)self->columns, weights = (double)self->rows * columns;
    double probes = (double)self->subspace.probes.rows;
    struct phase_cost cost = {.solver_flops = ROUNDS * 4 * probes * weights,
                              .weights =
                                  (ROUNDS + (self->keeps_errors ? 2 : 2 * ROUNDS)) * weights};
    if (self->factoring)
        cost.solver_flops +=
            ROUNDS * 2 * probes * columns * columns +
            (self->factoring->stats.cross_term.sums.rows ? 4 * weights * columns : 0);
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
    struct correction self = {pipeline,
                              conversion,
                              module,
                              factoring,
                              about->rows,
                              about->columns,
                              .rank = conversion->qconfig->adapter_rank};
    correction_open(&self, &arenas);
    phase_begin(pipeline, &arenas, "correcting", correction_cost(&self));
    if (!worker_ready(worker))
        return;
    conversion_reach(conversion, worker, module);
    self.factoring = factoring && factoring->usable ? factoring : NULL;
    subspace_start(&self.subspace, self.factoring);
    for (int round = 0; round < ROUNDS && worker_ready(worker); round++) {
        if (round > 0)
            subspace_next_round(&self.subspace);
        pass_errors(&self, round);
        if (worker_ready(worker))
            subspace_end_round(&self.subspace);
    }
    if (worker_ready(worker))
        write_factors(&self);
    if (worker_ready(worker) && conversion->qconfig->adapter_dora)
        write_magnitudes(&self);
    worker_finish(worker);
}
