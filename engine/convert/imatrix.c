#include "engine/convert/imatrix.h"

#include <stdio.h>

#include "engine/convert/solve.h"
#include "engine/convert/statistics.h"
#include "engine/formats/imatrix/container.h"
#include "engine/pipeline/phase.h"

/* For an output that holds the sums themselves. */
static void write_sums(const struct conversion *conversion, int module,
                       const struct hessian *squares)
{
    struct worker *worker = squares->worker;
    if (!worker_ready(worker))
        return;
    const struct output *output = conversion->output;
    struct quench_module_result result = {
        .error_kind = "weight",
        .tokens = squares->tokens,
        .fallback = squares->tokens ? NULL : "no tokens: all of its columns will count alike"};
    worker_finish(worker);
    conversion_reach(conversion, worker, module);
    WORKER_DO(worker, output->container->write_squares(output, module, squares->diagonal,
                                                       squares->tokens, worker->error));
    WORKER_DO(worker, conversion->recorder.record(conversion->recorder.context, module, &result,
                                                  worker->error));
}

/* An expert's inputs are summed without their gates, as llama.cpp does. */
void imatrix_stage(const struct stage_pass *stage, struct arenas arenas,
                   struct conversion *conversion, const struct hessian *prior)
{
    struct pipeline *pipeline = stage->pass->model->pipeline;
    struct hessian squares = hessian_open_diagonal(&arenas, stage->stage.width);
    statistics_collect(stage, arenas, &squares, true, (struct input_observer){0});
    statistics_sum(pipeline, &squares);

    prior = statistics_describe(stage, &squares, prior).prior;
    struct importance importance = importance_open(&arenas, stage->stage.width);
    importance_set(&importance, (struct squares){squares.diagonal, prior ? prior->diagonal : NULL,
                                                 squares.tokens});
    phase_begin(pipeline, &arenas, "statistics", (struct phase_cost){0});
    for (int i = 0; i < stage->stage.module_count; i++) {
        int module = conversion_stored_module(conversion, stage->stage.modules[i]);
        if (!conversion_unsolved(conversion, module))
            continue;
        if (!conversion->writes_squares)
            solve_module(pipeline, arenas, conversion, module, &importance);
        else if (pipeline_peers(pipeline).rank == 0)
            write_sums(conversion, module, &squares);
    }
}

/* The sum over a layer's experts stands for all of its tokens. `row` holds one expert's. */
static void sum_experts(struct worker *worker, const struct imatrix *imatrix,
                        const struct imatrix_entry *entry, int64_t width, float *row, float *prior)
{
    for (int64_t i = 0; i < width; i++)
        prior[i] = 0;
    int64_t experts = entry->count / width;
    for (int expert = 0; expert < experts && worker_ready(worker); expert++) {
        int64_t tokens = 0;
        worker->status = imatrix_read(imatrix, entry, expert, row, width, &tokens, worker->error);
        for (int64_t i = 0; tokens && i < width; i++)
            prior[i] += row[i] / (float)experts;
    }
}

/* A file has only the diagonal, so inputs count as uncorrelated: rotated, a block's are alike. */
static void average_blocks(float *sums, int64_t width, int64_t block)
{
    for (int64_t first = 0; block && first < width; first += block) {
        double sum = 0;
        for (int64_t i = first; i < first + block; i++)
            sum += sums[i];
        for (int64_t i = first; i < first + block; i++)
            sums[i] = (float)(sum / (double)block);
    }
}

static void read_importance(const struct conversion *conversion, int module, float *sums,
                            float *prior, struct importance *importance)
{
    struct worker *worker = importance->worker;
    const struct imatrix *imatrix = conversion->imatrix;
    const struct quench_model *model = conversion->qconfig->model;
    const struct quench_module *about = &model->modules[module].about;
    const struct imatrix_entry *entry = imatrix_find(imatrix, about);
    if (!entry) {
        importance->columns = (struct buffer){0};
        if (imatrix_usually_has(about))
            snprintf(importance->fallback, FALLBACK_LENGTH,
                     "not in the imatrix: used equal importance");
        return;
    }
    struct squares squares = {.sums = sums};
    WORKER_DO(worker, imatrix_read(imatrix, entry, about->expert == NONE ? 0 : about->expert, sums,
                                   about->columns, &squares.tokens, worker->error));
    if (about->expert == NONE &&
        entry->count > about->columns) /* one row for each group of heads */
        sum_experts(worker, imatrix, entry, about->columns, prior, sums);
    if (!conversion_column_order(conversion, module).groups) /* the file is in llama.cpp's order */
        WORKER_DO(worker, permute_columns(
                              permutation_inverse(imatrix_container.column_order(model, module)),
                              sums, 1, about->columns, sizeof *sums, worker->error));
    bool starved = squares.tokens >= 0 && squares.tokens < IMPORTANCE_ENOUGH_TOKENS;
    if (starved && about->expert != NONE && about->role != QUENCH_ROLE_DOWN) {
        sum_experts(worker, imatrix, entry, about->columns, worker->host_staging, prior);
        squares.prior = prior;
    }
    int64_t block = qconfig_rotation(conversion->qconfig, module).block;
    average_blocks(sums, about->columns, block);
    average_blocks(prior, about->columns, squares.prior ? block : 0);
    importance_set(importance, squares);
}

void imatrix_from_file(struct pipeline *pipeline, struct arenas arenas,
                       struct conversion *conversion, int module)
{
    const struct quench_module *about = &pipeline->setup.model->modules[module].about;
    struct importance importance = importance_open(&arenas, about->columns);
    float *sums = ARENAS_HOST(&arenas, float, about->columns);
    float *prior = ARENAS_HOST(&arenas, float, about->columns);
    if (worker_ready(&pipeline->worker))
        read_importance(conversion, module, sums, prior, &importance);
    solve_module(pipeline, arenas, conversion, module, &importance);
}
