#include "engine/convert/half_quadratic.h"

#include <math.h>

#include "engine/base/floats.h"
#include "engine/convert/correction.h"
#include "engine/pipeline/phase.h"
#include "engine/quant/byte_parameters.h"

enum { TILE_WEIGHTS = 1 << 20 };
/* The solver's time for a weight, in flops of an f32 product. */
static const double SOLVER_FLOPS_PER_WEIGHT = 1400;

/*
 * A module as the solver sees it. On a grid with free zeros a row here is one group,
 * wherever its weights lie in the module.
 */
struct view {
    struct pipeline *pipeline;
    const struct conversion *conversion;
    int module;
    const struct quench_module *about;
    const struct scheme *scheme;
    bool by_group;
    int64_t rows, columns, groups; /* groups in a row */
    int64_t tile_rows;

    struct half_quadratic_op op;
    /* On the host, for a tile: */
    uint8_t *codes;
    float *scales, *zeros;
    struct row_norms *norms;
    float *gathered; /* strided groups, one to a row */
};

struct totals {
    double lost, whole, lp_lost, lp_whole;
};

static const struct scheme *scheme_of(const struct conversion *conversion, int module)
{
    return &conversion->blueprint->schemes[conversion->blueprint->modules[module].scheme];
}

bool half_quadratic_takes(const struct conversion *conversion, int module)
{
    return conversion->method->half_quadratic ||
           grid_has_free_zero(&scheme_of(conversion, module)->grid);
}

static int64_t common_divisor(int64_t a, int64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

/* A tile holds whole runs of byte parameters and, unless it is strided, whole rows of the module.
 */
static int64_t choose_tile_rows(const struct view *view)
{
    const struct scheme *scheme = view->scheme;
    int64_t width = view->about->columns, wanted = TILE_WEIGHTS / view->columns;
    int64_t unit = scheme->byte_scales || scheme->byte_zeros ? BYTE_PARAMETER_RUN : 1;
    if (!view->by_group)
        unit = ROW_ALIGNMENT;
    else if (scheme->strided) /* each member of a group costs the reading of at least a row */
        wanted = max64(wanted, min64(width, 4 * wanted));
    else
        unit *= width / common_divisor(width, unit * view->columns);
    return min64(view->rows, max64(wanted / unit, 1) * unit);
}

static void view_open(struct view *view, struct arenas *arenas)
{
    const struct grid *grid = &view->scheme->grid;
    int64_t width = view->about->columns;
    view->columns = view->by_group ? grid_group_size(grid, width) : width;
    view->rows = view->about->rows * width / view->columns;
    view->groups = grid_group_count(grid, view->columns);
    int64_t rows = view->tile_rows = choose_tile_rows(view);
    view->op.grid = *grid;
    view->op.weights = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32, rows, view->columns);
    view->op.codes = arenas_buffer(arenas, QUENCH_USE_WEIGHTS, rows * view->columns);
    view->op.scales = arenas_words(arenas, rows * view->groups);
    view->op.zeros = arenas_words(arenas, rows * view->groups);
    view->op.norms =
        arenas_buffer(arenas, QUENCH_USE_WORKSPACE, rows * (int64_t)sizeof *view->norms);
    view->codes = ARENAS_HOST(arenas, uint8_t, rows * view->columns);
    view->scales = ARENAS_HOST(arenas, float, rows * view->groups);
    view->zeros = ARENAS_HOST(arenas, float, rows * view->groups);
    view->norms = ARENAS_HOST(arenas, struct row_norms, rows);
    if (view->scheme->strided)
        view->gathered = ARENAS_HOST(arenas, float, rows * view->columns);
}

/* ---- Reading ---- */

static float element_at(const void *values, enum element type, int64_t index)
{
    if (type == ELEMENT_F32)
        return ((const float *)values)[index];
    uint16_t half = ((const uint16_t *)values)[index];
    return type == ELEMENT_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

/* Weights `first` to `end` of the module, counted along its rows, into a column of `gathered`. */
static void gather_member(const struct view *view, int64_t first, int64_t end, float *to)
{
    struct worker *worker = &view->pipeline->worker;
    int64_t width = view->about->columns;
    int64_t most_rows = worker->staging_bytes / (width * (int64_t)sizeof(float));
    while (first < end && worker_ready(worker)) {
        int64_t row = first / width, rows = min64(most_rows, divide_up(end, width) - row);
        enum element type = ELEMENT_F32;
        worker->status = weights_read_rows(&view->pipeline->setup.model->weights, view->module, row,
                                           rows, worker->host_staging, &type, worker->error);
        for (int64_t stop = min64(end, (row + rows) * width); first < stop; first++) {
            *to = element_at(worker->host_staging, type, first - row * width);
            to += view->columns;
        }
    }
}

static void load_tile(const struct view *view, int64_t first, struct matrix tile)
{
    struct worker *worker = &view->pipeline->worker;
    if (!view->scheme->strided) {
        struct weight_source source = view->pipeline->setup.model->weights;
        int64_t width = view->about->columns;
        struct matrix rows = {tile.data, tile.type, tile.rows * tile.columns / width, width, width};
        worker_load_rows(worker, &source, view->module, first * tile.columns / width, rows);
        return;
    }
    for (int64_t member = 0; member < tile.columns; member++) {
        int64_t start = member * view->rows + first;
        gather_member(view, start, start + tile.rows, view->gathered + member);
    }
    worker->device->upload(worker->device, tile.data, view->gathered,
                           tile.rows * tile.columns * (int64_t)sizeof(float));
}

/* ---- Solving ---- */

/* Leaves the tile's codes, parameters and norms on the host. */
static void solve_tile(const struct view *view, struct matrix tile)
{
    struct device *device = view->pipeline->worker.device;
    struct half_quadratic_op op = view->op;
    int64_t count = tile.rows * view->groups, bytes = count * (int64_t)sizeof(float);
    op.weights = tile;
    op.fitting = view->conversion->method->half_quadratic ? FITTING_SOLVED : FITTING_RANGE;
    device->half_quadratic(device, &op);
    device->download(device, view->scales, op.scales, bytes);
    device->download(device, view->zeros, op.zeros, bytes);
    if (view->scheme->byte_scales || view->scheme->byte_zeros) {
        if (view->scheme->byte_scales)
            byte_parameters_round_scales(&op.grid, view->scales, view->zeros, count);
        if (view->scheme->byte_zeros)
            byte_parameters_round_zeros(&op.grid, view->zeros, count);
        device->upload(device, op.scales, view->scales, bytes);
        device->upload(device, op.zeros, view->zeros, bytes);
        op.fitting = FITTING_GIVEN;
        device->half_quadratic(device, &op);
    }
    device->download(device, view->codes, op.codes, tile.rows * tile.columns);
    device->download(device, view->norms, op.norms, tile.rows * (int64_t)sizeof *view->norms);
}

static void add_norms(struct totals *totals, const struct row_norms *norms, int64_t rows)
{
    for (int64_t row = 0; row < rows; row++) {
        totals->lost += norms[row].lost;
        totals->whole += norms[row].whole;
        totals->lp_lost += norms[row].lp_lost;
        totals->lp_whole += norms[row].lp_whole;
    }
}

static void convert_tile(const struct view *view, int64_t first, struct totals *totals)
{
    struct worker *worker = &view->pipeline->worker;
    const struct output *output = view->conversion->output;
    struct matrix tile =
        matrix_rows(view->op.weights, 0, min64(view->tile_rows, view->rows - first));
    load_tile(view, first, tile);
    if (!worker_ready(worker))
        return;
    solve_tile(view, tile);
    worker_finish(worker);
    add_norms(totals, view->norms, tile.rows);
    if (!isfinite(totals->whole + totals->lost))
        WORKER_FAIL(worker, QUENCH_BAD_INPUT,
                    "%s holds NaN, infinity or weights too large for its scales: if the checkpoint "
                    "is damaged fetch it again, or leave the module as it is with --ignore",
                    view->about->name);
    struct quantized_rows rows = {.first_row = first,
                                  .rows = tile.rows,
                                  .codes = view->codes,
                                  .scales = view->scales,
                                  .zeros = view->zeros};
    const struct container *container = output->container;
    conversion_reach(view->conversion, worker, view->module);
    WORKER_DO(worker, (view->by_group ? container->write_groups : container->write_rows)(
                          output, view->module, &rows, worker->error));
}

static double share(double part, double whole)
{
    return whole > 0 ? part / whole : part > 0;
}

void half_quadratic_solve(struct pipeline *pipeline, struct arenas arenas,
                          const struct conversion *conversion, int module)
{
    const struct quench_module *about = &pipeline->setup.model->modules[module].about;
    struct view view = {.pipeline = pipeline,
                        .conversion = conversion,
                        .module = module,
                        .about = about,
                        .scheme = scheme_of(conversion, module)};
    view.by_group = grid_has_free_zero(&view.scheme->grid);
    struct arenas afterwards = arenas;
    view_open(&view, &arenas);
    double weights = (double)about->rows * (double)about->columns;
    struct cost cost = {.values = 2 * weights, .weights = (view.scheme->strided ? 4 : 2) * weights};
    if (conversion->method->half_quadratic)
        cost.solver_flops = SOLVER_FLOPS_PER_WEIGHT * weights;
    phase_begin(pipeline, &arenas, "rounding", cost);

    struct totals totals = {0};
    for (int64_t row = 0; row < view.rows && phase_step(pipeline, row, view.rows);
         row += view.tile_rows)
        convert_tile(&view, row, &totals);
    correction_emit(pipeline, afterwards, conversion, module, NULL);
    if (!worker_ready(&pipeline->worker))
        return;
    struct quench_module_result result = {.name = about->name,
                                          .scheme = view.scheme->name,
                                          .layer = about->layer,
                                          .expert = about->expert,
                                          .error = share(totals.lost, totals.whole),
                                          .error_kind = "weight",
                                          .lp_error = share(totals.lp_lost, totals.lp_whole)};
    const struct journal *journal = &conversion->journal;
    pipeline->worker.status =
        journal->record(journal->context, module, &result, pipeline->worker.error);
}
