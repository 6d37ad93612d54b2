#include "engine/convert/imatrix.h"

#include <stdio.h>

#include "engine/convert/solve.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

/*
 * An expert's inputs are summed as they are, the way llama.cpp does, so its gates come in only
 * after that. With `joins`, the stage is the output projection, and the track crosses it.
 */
static void measure(const struct crossing *crossing, struct arenas arenas,
                    const struct stage *stage, struct hessian *squares, bool joins)
{
    struct pipeline *pipeline = crossing->model_state->pipeline;
    struct forward *forward = &crossing->model_state->forward;
    struct batch batch = batch_open(crossing, &arenas);
    struct supply supply = supply_open(crossing, &arenas, stage);
    struct matrix passing = {0};
    if (stage->input != INPUT_NORMED)
        passing = forward_buffer(forward, &arenas, ELEMENT_BF16, stage->width);
    struct outlet outlet = joins ? outlet_open(crossing, &arenas) : (struct outlet){0};
    phase_begin(pipeline, &arenas, joins ? "forward" : "statistics",
                phase_forward_cost(forward, crossing_tokens(crossing)));
    while (batch_next(&batch)) {
        struct batch ungated = batch;
        ungated.gates = (struct buffer){0};
        struct matrix in = supply_read(&supply, &ungated, matrix_rows(passing, 0, batch.count));
        int64_t bad_row = hessian_add(squares, in);
        if (bad_row >= 0)
            trace_nan(pipeline, stage->modules[0], batch_token(&batch, bad_row));
        if (joins && crossing->selection)
            DEVICE_RUN(pipeline->worker.device, gather, .out = in, .in = in,
                       .row_scales = batch.gates);
        if (joins)
            outlet_write(&outlet, &batch, in);
    }
}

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
    WORKER_DO(worker, conversion->journal.record(conversion->journal.context, module, &result,
                                                 worker->error));
}

static void weigh_stage(const struct crossing *crossing, struct arenas arenas,
                        const struct stage *stage, bool joins)
{
    struct model_state *model_state = crossing->model_state;
    struct conversion *conversion = model_state->conversion;
    struct hessian squares =
        hessian_open_diagonal(&arenas, stage->width, model_state->forward.capacity);
    measure(crossing, arenas, stage, &squares, joins);
    collective_sum_hessian(model_state->pipeline, &squares);

    const struct selection *selection = crossing->selection;
    bool has_prior = selection && selection->prior && stage->input == INPUT_NORMED;
    struct importance importance = importance_open(&arenas, stage->width);
    importance_set(&importance,
                   (struct squares){squares.diagonal, has_prior ? selection->prior->diagonal : NULL,
                                    squares.tokens});
    phase_begin(model_state->pipeline, &arenas, "statistics", (struct cost){0});
    for (int i = 0; i < stage->module_count; i++) {
        if (!conversion_pending(conversion, stage->modules[i]))
            continue;
        if (!conversion->writes_squares)
            solve_by_importance(model_state->pipeline, arenas, conversion, stage->modules[i],
                                &importance);
        else if (pipeline_peers(model_state->pipeline).rank == 0)
            write_sums(conversion, stage->modules[i], &squares);
    }
}

void weighing_quantize_stage(const struct crossing *crossing, struct arenas arenas,
                             const struct stage *stage)
{
    if (conversion_stage_pending(crossing->model_state->conversion, stage))
        weigh_stage(crossing, arenas, stage, false);
}

/* A finished branch is crossed in the same way, so that a resumed run rounds as an unbroken one. */
void weighing_cross(const struct crossing *crossing, struct arenas arenas)
{
    const struct branch *branch = crossing->branch;
    for (int i = 0; i < branch->stage_count - 1; i++)
        weighing_quantize_stage(crossing, arenas, &branch->stages[i]);
    weigh_stage(crossing, arenas, branch_last_stage(branch), true);
}

/* The sum over a layer's experts stands for all of its tokens. `row` is room for one expert's. */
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

static void read_importance(const struct imatrix *imatrix, const struct quench_module *about,
                            float *sums, float *prior, struct importance *importance)
{
    struct worker *worker = importance->worker;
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
    bool starved = squares.tokens >= 0 && squares.tokens < IMPORTANCE_ENOUGH_TOKENS;
    if (starved && about->expert != NONE && about->role != QUENCH_ROLE_DOWN) {
        sum_experts(worker, imatrix, entry, about->columns, worker->host_staging, prior);
        squares.prior = prior;
    }
    importance_set(importance, squares);
}

void weighing_from_file(struct pipeline *pipeline, struct arenas arenas,
                        struct conversion *conversion, int module)
{
    const struct quench_module *about = &pipeline->setup.model->modules[module].about;
    struct importance importance = importance_open(&arenas, about->columns);
    float *sums = ARENAS_HOST(&arenas, float, about->columns);
    float *prior = ARENAS_HOST(&arenas, float, about->columns);
    if (worker_ready(&pipeline->worker))
        read_importance(conversion->imatrix, about, sums, prior, &importance);
    solve_by_importance(pipeline, arenas, conversion, module, &importance);
}
