#include "engine/convert/repacking.h"

#include <math.h>

#include "engine/convert/correction.h"
#include "engine/convert/tensor_scale.h"
#include "engine/model/modules.h"
#include "engine/pipeline/phase.h"

enum { TILE_WEIGHTS = 1 << 18 };

struct repacking {
    struct worker *worker;
    const struct conversion *conversion;
    int module;
    const struct quench_module *about;
    const struct grid *from, *to;
    struct code_rows source, result; /* a tile of each */
    float tensor_scale;
    enum repack_loss loss;
};

static struct code_rows take_tile(struct arenas *arenas, const struct grid *grid, int64_t rows,
                                  int64_t columns)
{
    int64_t bytes = 4 * rows * grid_group_count(grid, columns);
    struct code_rows tile = {.codes = arenas_host(arenas, rows * columns)};
    tile.scales = arenas_host(arenas, bytes);
    tile.zeros = arenas_host(arenas, bytes);
    tile.units = arenas_host(arenas, 4 * (rows * grid_unit_count(grid, columns) + 1));
    return tile;
}

static struct code_rows row_of(struct code_rows tile, const struct grid *grid, int64_t row,
                               int64_t columns)
{
    int64_t groups = grid_group_count(grid, columns);
    return (struct code_rows){tile.codes + row * columns, tile.scales + row * groups,
                              tile.zeros + row * groups,
                              tile.units + row * grid_unit_count(grid, columns)};
}

static float choose_tensor_scale(const struct repacking *self)
{
    struct worker *worker = self->worker;
    const struct quench_model *model = self->conversion->qconfig->model;
    /* A power of two, and low enough for a block whose largest code is half of the grid's. */
    if (self->from->scaling != SCALING_E4M3)
        return ldexpf(
            1, ilogbf(tensor_scale_find(worker, &model->weights, self->module, self->to)) - 1);
    if (!self->conversion->container->joins_tensor_scales)
        return 0;
    /* Joined modules may differ in the source. Under the least of theirs no block is clipped. */
    float least = INFINITY;
    for (int other = NONE; (other = modules_next_joined(model, self->module, other)) != NONE;) {
        WORKER_DO(worker,
                  weights_read_codes(&model->weights, other, 0, 1, self->source, worker->error));
        least = fminf(least, self->source.units[0]);
    }
    return least;
}

static void move_tile(struct repacking *self, int64_t first_row, int64_t rows)
{
    struct worker *worker = self->worker;
    const struct output *output = self->conversion->output;
    int64_t columns = self->about->columns;
    WORKER_DO(worker, weights_read_codes(&output->qconfig->model->weights, self->module, first_row,
                                         rows, self->source, worker->error));
    for (int64_t row = 0; row < rows && worker_ready(worker); row++) {
        enum repack_loss loss =
            repack_row(self->from, row_of(self->source, self->from, row, columns), self->to,
                       row_of(self->result, self->to, row, columns), columns, self->tensor_scale);
        self->loss = loss > self->loss ? loss : self->loss;
    }
    if (self->loss == LOSS_INVALID)
        WORKER_FAIL(worker, QUENCH_BAD_INPUT,
                    "%s holds NaN, scales too large for the output's, or zero points that its "
                    "quantization_config denies: if the checkpoint is damaged, fetch it again; or "
                    "keep the module with --ignore",
                    self->about->name);
    struct code_rows tile = self->result;
    struct quantized_rows piece = {first_row,   rows,       tile.codes,
                                   tile.scales, tile.zeros, tile.units};
    conversion_reach(self->conversion, worker, self->module);
    WORKER_DO(worker, output->container->write_rows(output, self->module, &piece, worker->error));
}

/* The squared error of what was written, relative to the source. `values` holds two tiles. */
static double measure_error(const struct repacking *self, float *values, int64_t tile_rows)
{
    struct worker *worker = self->worker;
    const struct conversion *conversion = self->conversion;
    const struct output *output = conversion->output;
    struct weight_source source = conversion_source(conversion);
    float *stored = values + tile_rows * self->about->columns;
    double error = 0, whole = 0;
    for (int64_t row = 0; row < self->about->rows && worker_ready(worker); row += tile_rows) {
        int64_t rows = min64(tile_rows, self->about->rows - row);
        conversion_reach(conversion, worker, self->module);
        WORKER_DO(worker,
                  weights_read_f32_rows(&source, self->module, row, rows, values, worker->error));
        WORKER_DO(worker, output->container->read_rows(output, self->module, row, rows, stored,
                                                       worker->error));
        for (int64_t i = 0; i < rows * self->about->columns; i++) {
            error += (double)(values[i] - stored[i]) * (values[i] - stored[i]);
            whole += (double)values[i] * values[i];
        }
    }
    return whole > 0 ? error / whole : 0;
}

void repack_module(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                   int module)
{
    const struct quench_model *model = conversion->qconfig->model;
    const struct quench_module *about = &model->modules[module].about;
    const struct scheme *scheme =
        &conversion->qconfig->schemes[conversion->qconfig->modules[module].scheme];
    struct worker *worker = &pipeline->worker;
    struct arenas afterwards = arenas;
    struct repacking self = {worker,
                             conversion,
                             module,
                             about,
                             &model->modules[module].source->grid,
                             .to = &scheme->grid};
    int64_t columns = about->columns;
    int64_t tile_rows =
        min64(about->rows, round_up(divide_up(TILE_WEIGHTS, columns), ROW_ALIGNMENT));
    self.source = take_tile(&arenas, self.from, tile_rows, columns);
    self.result = take_tile(&arenas, self.to, tile_rows, columns);
    float *values = arenas_host(&arenas, 2 * tile_rows * columns * (int64_t)sizeof(float));
    phase_begin(pipeline, &arenas, "repacking",
                (struct phase_cost){.weights = 2.0 * (double)(about->rows * columns)});
    if (worker_ready(worker) && self.to->scaling == SCALING_E4M3)
        self.tensor_scale = choose_tensor_scale(&self);
    for (int64_t row = 0; row < about->rows && phase_step(pipeline, row, about->rows);
         row += tile_rows)
        move_tile(&self, row, min64(tile_rows, about->rows - row));
    bool lossy = self.loss || conversion->container->decoded;
    struct quench_module_result result = {.name = about->name,
                                          .scheme = scheme->name,
                                          .layer = about->layer,
                                          .expert = about->expert,
                                          .error =
                                              lossy ? measure_error(&self, values, tile_rows) : 0,
                                          .error_kind = "weight"};
    if (self.loss && repack_fate(conversion->container, model, module, scheme) == REPACK_LOSSLESS &&
        result.error > 0)
        result.fallback =
            self.from->scaling == SCALING_E4M3
                ? "repacked with loss: joined modules have different global scales, and servers "
                  "take one"
                : "repacked with loss: some scales are beyond the output's range or sign";
    conversion_write_inputs(conversion, worker, module);
    correction_emit(pipeline, afterwards, conversion, module, NULL);
    if (worker_ready(worker))
        WORKER_DO(worker, conversion->recorder.record(conversion->recorder.context, module, &result,
                                                      worker->error));
}
