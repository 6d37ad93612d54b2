#include "engine/convert/half_quadratic.h"

#include "engine/quant/byte_parameters.h"

static int64_t common_divisor(int64_t a, int64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

/* A tile holds whole runs of byte parameters and, unless it is strided, whole rows of the module.
 */
int64_t half_quadratic_tile_groups(const struct scheme *scheme, int64_t width, int64_t most_weights)
{
    int64_t group = grid_group_size(&scheme->grid, width), wanted = most_weights / group;
    int64_t unit = scheme->byte_scales || scheme->byte_zeros ? BYTE_PARAMETER_RUN : 1;
    if (scheme->strided) /* each member of a group costs the reading of at least a row */
        wanted = max64(wanted, min64(width, 4 * wanted));
    else
        unit *= width / common_divisor(width, unit * group);
    return max64(wanted / unit, 1) * unit;
}

struct half_quadratic half_quadratic_open(struct arenas *arenas, const struct scheme *scheme,
                                          const struct rounder *rounder)
{
    int64_t rows = rounder->weights.rows, columns = rounder->weights.columns;
    struct half_quadratic self = {.scheme = scheme};
    self.norms =
        arenas_buffer(arenas, QUENCH_USE_WORKSPACE, rows * (int64_t)sizeof(struct row_norms));
    self.host_norms = ARENAS_HOST(arenas, struct row_norms, rows);
    self.parameters =
        ARENAS_HOST(arenas, float, scheme->byte_scales || scheme->byte_zeros ? 2 * rows : 0);
    self.gathered = ARENAS_HOST(arenas, float, scheme->strided ? rows *columns : 0);
    return self;
}

/* With M groups in a module, its weight i is member i / M of group i mod M. */
void half_quadratic_gather(const struct half_quadratic *self, struct worker *worker,
                           const struct weight_source *source, int module, int64_t first,
                           struct matrix tile)
{
    const struct quench_module *about = &source->model->modules[module].about;
    int64_t width = about->columns, groups = about->rows * width / tile.columns;
    int64_t most_rows = worker->staging_bytes / (width * (int64_t)sizeof(float));
    float *values = worker->host_staging;
    for (int64_t member = 0; member < tile.columns; member++) {
        float *to = self->gathered + member;
        for (int64_t at = member * groups + first, end = at + tile.rows;
             at < end && worker_ready(worker);) {
            int64_t row = at / width, rows = min64(most_rows, divide_up(end, width) - row);
            worker->status =
                weights_read_f32_rows(source, module, row, rows, values, worker->error);
            for (int64_t stop = min64(end, (row + rows) * width); at < stop;
                 at++, to += tile.columns)
                *to = values[at - row * width];
        }
    }
    worker->device->upload(worker->device, tile.data, self->gathered,
                           tile.rows * tile.columns * (int64_t)sizeof(float));
}

static void round_parameters(const struct half_quadratic *self, struct device *device,
                             const struct half_quadratic_op *op)
{
    int64_t count = op->weights.rows, bytes = count * (int64_t)sizeof(float);
    float *scales = self->parameters, *zeros = scales + count;
    device->download(device, scales, op->scales, bytes);
    device->download(device, zeros, op->zeros, bytes);
    if (self->scheme->byte_scales)
        byte_parameters_round_scales(&op->grid, scales, zeros, count);
    if (self->scheme->byte_zeros)
        byte_parameters_round_zeros(&op->grid, zeros, count);
    device->upload(device, op->scales, scales, bytes);
    device->upload(device, op->zeros, zeros, bytes);
}

void half_quadratic_round(const struct half_quadratic *self, const struct rounder *rounder,
                          struct matrix tile, bool solves, struct loss *loss)
{
    struct device *device = rounder->worker->device;
    struct half_quadratic_op op = {
        tile,           rounder->grid,   solves ? FITTING_SOLVED : FITTING_RANGE,
        rounder->codes, rounder->scales, rounder->zeros,
        self->norms};
    device->half_quadratic(device, &op);
    if (self->scheme->byte_scales || self->scheme->byte_zeros) {
        round_parameters(self, device, &op);
        op.fitting = FITTING_GIVEN;
        device->half_quadratic(device, &op);
    }
    device->download(device, self->host_norms, op.norms,
                     tile.rows * (int64_t)sizeof *self->host_norms);
    for (const struct row_norms *row = self->host_norms; row < self->host_norms + tile.rows;
         row++) {
        loss->squared_error += row->squared_error;
        loss->squared_weight += row->squared_weight;
        loss->lp_error += row->lp_error;
        loss->lp_weight += row->lp_weight;
    }
}
