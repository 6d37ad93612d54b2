#include "engine/probe/trial.h"

#include <math.h>

#include "engine/pipeline/phase.h"

#include "engine/quant/importance.h"
#include "engine/quant/rounder.h"
#include "kernels/grid_codes.h"

/* Of the sampled rows, so many go through every probe grid. */
enum { COMPARED_ROWS = 32 };
/* A token's squared norm is clipped to this multiple of the geometric mean. */
static const double CLIP_SQUARE = 8;
/* A probe has fewer tokens than a run, so it adds relative damping, as `best` does. */
static const double DAMP = 0.01, RELATIVE_DAMP = 0.1;

/* ---- Inputs ---- */

static void clip_tokens(struct worker *worker, struct matrix in, struct matrix out)
{
    struct device *device = worker->device;
    float *values = worker_row_squares(worker, in);
    double logs = 0;
    for (int64_t t = 0; t < in.rows; t++)
        logs += log(values[t] + 1e-30);
    double most = CLIP_SQUARE * exp(logs / (double)in.rows);
    for (int64_t t = 0; t < in.rows; t++)
        values[t] = values[t] > most ? (float)sqrt(most / values[t]) : 1;
    device->upload(device, worker->staging, values, 4 * in.rows);
    DEVICE_RUN(device, gather, .out = out, .in = in, .row_scales = worker->staging);
}

static void add_input_errors(struct hessian *sums, enum input_kind kind, struct matrix in,
                             struct matrix errors)
{
    struct device *device = sums->worker->device;
    DEVICE_RUN(device, round_inputs, .out = errors, .in = in, .grid.kind = kind);
    DEVICE_RUN(device, difference, .out = errors, .a = errors, .b = in);
    hessian_add(sums, errors);
}

struct input_pass {
    struct input_stats *inputs;
    struct matrix clipped, errors;
};

static void observe(void *context, const struct batch *batch, struct matrix in)
{
    const struct input_pass *self = context;
    struct input_stats *inputs = self->inputs;
    struct matrix clipped = matrix_rows(self->clipped, 0, batch->count);
    struct matrix errors = matrix_rows(self->errors, 0, batch->count);
    clip_tokens(inputs->squares.worker, in, clipped);
    hessian_add(&inputs->squares, clipped);
    add_input_errors(&inputs->integer_errors, INPUTS_INT8, clipped, errors);
    add_input_errors(&inputs->float_errors, INPUTS_E4M3, clipped, errors);
}

void input_stats_collect(struct input_stats *stats, const struct stage_pass *stage,
                         const struct hessian *prior, struct arenas *arenas)
{
    const struct forward *forward = &stage->pass->model->forward;
    int64_t width = stage->stage.width;
    stats->hessian = hessian_open(arenas, width);
    stats->squares = hessian_open_diagonal(arenas, width);
    stats->integer_errors = hessian_open_diagonal(arenas, width);
    stats->float_errors = hessian_open_diagonal(arenas, width);
    struct arenas during = *arenas;
    struct input_pass pass = {.inputs = stats};
    pass.clipped = forward_buffer(forward, &during, ELEMENT_BF16, width);
    pass.errors = forward_buffer(forward, &during, ELEMENT_BF16, width);
    statistics_collect(stage, during, &stats->hessian, false,
                       (struct input_observer){observe, &pass});
    hessian_read(&stats->squares);
    hessian_read(&stats->integer_errors);
    hessian_read(&stats->float_errors);
    stats->factoring = factoring_open(arenas, statistics_describe(stage, &stats->hessian, prior),
                                      DAMP, RELATIVE_DAMP);
}

/* ---- Weights ---- */

struct trial_work {
    struct pipeline *pipeline;
    struct trial *trial;
    struct matrix sample;
    float tensor_scale;
    struct importance importance;
    struct buffer column_sums;
    float *host_sums;
};

/* Squared errors, summed with all columns alike and weighted by their squared inputs. */
struct errors {
    double unweighted, weighted;
};

static double weighted_sum(const float *values, const struct hessian *weights, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)values[i] * (weights ? weights->diagonal[i] : 1);
    return sum;
}

/* Leaves each column's sum of squares in host_sums. */
static struct errors measure(const struct trial_work *work, struct matrix rows)
{
    struct device *device = work->pipeline->worker.device;
    const struct input_stats *inputs = work->trial->inputs;
    DEVICE_RUN(device, column_squares, .out = work->column_sums, .in = rows);
    device->download(device, work->host_sums, work->column_sums, 4 * rows.columns);
    bool informed = inputs && hessian_mean_diagonal(&inputs->squares) > 0;
    return (struct errors){
        weighted_sum(work->host_sums, NULL, rows.columns),
        weighted_sum(work->host_sums, informed ? &inputs->squares : NULL, rows.columns)};
}

/* Returns W - Q for as many of the sampled rows as the rounder holds. */
static struct matrix round_sample(const struct trial_work *work, const struct rounder *rounder,
                                  const struct factoring *factoring, struct quantize_op op)
{
    struct device *device = rounder->worker->device;
    op.weights = rounder->weights;
    op.tensor_scale = work->tensor_scale;
    DEVICE_RUN(device, convert, .out = rounder->weights, .scale = 1,
               .in = matrix_rows(work->sample, 0, rounder->weights.rows));
    rounder_prepare(rounder, factoring, &op);
    device->quantize(device, &op);
    return rounder->weights;
}

static void add_ratio(float *ratio, double share, double error, double reference)
{
    *ratio += (float)(reference > 0 ? share * error / reference : 0);
}

/* GPTQ's loss weights the columns far more evenly than that of rounding to nearest does. */
static void compare_probe_grid(const struct trial_work *work, struct arenas arenas, int index,
                               struct errors *reference)
{
    const struct trial *trial = work->trial;
    const struct grid *grid = &probe_grids[index];
    int64_t rows = min64(work->sample.rows, COMPARED_ROWS);
    int64_t columns = work->sample.columns;
    if (grid->scaling == SCALING_MULTIPLE && columns % SUPER_BLOCK)
        return;
    struct rounder rounder = rounder_open(&arenas, rows, columns, grid);
    phase_begin(work->pipeline, &arenas, "comparing grids",
                (struct phase_cost){.values = (grid_has_codebook(grid) ? 400 : 40) *
                                              (double)(rows * columns)});
    if (!phase_step(work->pipeline, 0, 1))
        return;
    struct quantize_op op = {0};
    struct errors plain = measure(work, round_sample(work, &rounder, NULL, op));
    op.search_level = SEARCH_SCALES;
    struct errors searched =
        grid_has_codebook(grid) ? plain : measure(work, round_sample(work, &rounder, NULL, op));
    op.importance = work->importance.columns;
    bool calibrated = trial->factoring;
    struct errors weighted =
        calibrated ? measure(work, round_sample(work, &rounder, NULL, op)) : searched;
    if (index == REFERENCE_GRID)
        *reference = plain;
    if (!calibrated) {
        plain.unweighted = plain.weighted;
        searched.unweighted = searched.weighted;
        reference->unweighted = reference->weighted;
    }
    float *ratios = trial->ratios->weights[index];
    add_ratio(&ratios[KIND_RTN], trial->share, plain.weighted, reference->weighted);
    add_ratio(&ratios[KIND_IMATRIX], trial->share, weighted.weighted, reference->weighted);
    add_ratio(&ratios[KIND_GPTQ], trial->share, plain.unweighted, reference->unweighted);
    add_ratio(&ratios[KIND_GPTQ_SEARCH], trial->share, searched.unweighted, reference->unweighted);
}

static void compare_inputs(const struct trial_work *work, double reference)
{
    const struct trial *trial = work->trial;
    struct matrix sample = work->sample;
    measure(work, matrix_rows(sample, 0, min64(sample.rows, COMPARED_ROWS)));
    add_ratio(&trial->ratios->integer_inputs, trial->share,
              weighted_sum(work->host_sums, &trial->inputs->integer_errors, sample.columns),
              reference);
    add_ratio(&trial->ratios->float_inputs, trial->share,
              weighted_sum(work->host_sums, &trial->inputs->float_errors, sample.columns),
              reference);
}

/* Rows at even steps, in an order in which the compared ones are evenly spread too. */
static void load_sample(struct trial_work *work)
{
    struct worker *worker = &work->pipeline->worker;
    const struct quench_model *model = work->pipeline->setup.model;
    struct trial *trial = work->trial;
    const struct quench_module *about = &model->modules[trial->module].about;
    struct matrix sample = work->sample;
    int64_t half = divide_up(sample.rows, 2), step = about->rows / sample.rows;
    uint64_t random = (uint64_t)trial->module;
    for (int64_t i = 0; i < sample.rows; i++) {
        int64_t index = i < half ? 2 * i : 2 * (i - half) + 1;
        int64_t row = index * about->rows / sample.rows + (int64_t)(random_next(&random) % step);
        worker_load_rows(worker, &model->weights, trial->module, row, matrix_rows(sample, i, 1));
    }
    if (!worker_ready(worker))
        return;
    double square = measure(work, sample).unweighted;
    if (!isfinite(square))
        WORKER_FAIL(worker, QUENCH_BAD_INPUT,
                    "%s holds NaN, infinity or weights too large to square: the checkpoint is "
                    "damaged, so fetch it again",
                    about->name);
    work->tensor_scale = grid_tensor_scale((float)sqrt(square)); /* none is larger */
}

static void record_injected_errors(const struct trial_work *work, struct arenas arenas)
{
    struct trial *trial = work->trial;
    struct factoring *factoring = trial->factoring;
    struct matrix sample = work->sample;
    const struct grid *grid = &probe_grids[REFERENCE_GRID];
    struct rounder rounder = rounder_open(&arenas, sample.rows, sample.columns, grid);
    double width = (double)sample.columns;
    double depth = 3 * (double)sample.rows + (factoring && !factoring->group ? width / 3 : 0);
    phase_begin(work->pipeline, &arenas, "solving",
                (struct phase_cost){.solver_flops = factoring ? depth * width * width : 0});
    if (!phase_step(work->pipeline, 0, 1))
        return;
    if (factoring)
        factoring_prepare(factoring, grid->group);
    for (int noise = 0; noise < NOISE_COUNT; noise++)
        injected_error_record(&trial->injected_errors[noise], rounder.worker, sample,
                              round_sample(work, &rounder, noise == NOISE_GPTQ ? factoring : NULL,
                                           (struct quantize_op){0}));
}

static void try_sample(struct trial_work *work, struct arenas arenas)
{
    const struct trial *trial = work->trial;
    int64_t columns = trial->injected_errors[0].columns;
    work->sample = arenas_matrix(&arenas, QUENCH_USE_WEIGHTS, ELEMENT_F32,
                                 trial->injected_errors[0].rows, columns);
    work->importance = importance_open(&arenas, columns);
    work->column_sums = arenas_words(&arenas, columns);
    work->host_sums = ARENAS_HOST(&arenas, float, columns);
    load_sample(work);
    if (trial->factoring)
        importance_set(&work->importance, (struct squares){trial->inputs->hessian.diagonal, NULL,
                                                           trial->inputs->hessian.tokens});
    record_injected_errors(work, arenas);
    struct errors reference = {0};
    for (int i = 0; i < PROBE_GRID_COUNT; i++)
        compare_probe_grid(work, arenas, i, &reference);
    if (trial->inputs && worker_ready(arenas.worker))
        compare_inputs(work, reference.weighted);
}

void trial_run(struct pipeline *pipeline, struct arenas *arenas, struct trial *trial)
{
    for (int noise = 0; noise < NOISE_COUNT; noise++)
        trial->injected_errors[noise] =
            injected_error_open(arenas, pipeline->setup.model, trial->module);
    try_sample(&(struct trial_work){.pipeline = pipeline, .trial = trial}, *arenas);
}
