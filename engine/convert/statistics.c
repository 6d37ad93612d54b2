#include "engine/convert/statistics.h"

#include <stddef.h>

#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

void statistics_add(const struct pass *pass, const struct batch *batch, struct matrix in,
                    int module, struct hessian *hessian)
{
    int64_t width = hessian->sums.columns, bad_row = -1;
    for (int64_t first = 0; first < in.columns && bad_row < 0; first += width)
        bad_row = hessian_add(hessian, matrix_columns(in, first, width));
    if (bad_row >= 0)
        trace_nan(pass->model->pipeline, module, batch_token(pass, batch, bad_row));
}

void statistics_collect(const struct stage_pass *stage, struct arenas arenas,
                        struct hessian *hessian, bool ungated, struct input_observer observer)
{
    const struct pass *pass = stage->pass;
    const struct activations *kept = stage->kept;
    struct pipeline *pipeline = pass->model->pipeline;
    int input = stage->stage.input;
    struct batch batch = batch_open(pass, &arenas);
    struct op_runner runner;
    runner_open(&runner, pass, &arenas,
                (struct runner_goal){OP_BIT(input), stage->finishes, .external = kept ? input : 0});
    if (kept)
        activations_count_transfers(kept, 1);
    pipeline->worker.cost.flops_per_token += (double)(hessian->sums.rows * hessian->sums.columns);
    phase_begin(pipeline, &arenas, stage->finishes ? "forward" : "statistics",
                phase_forward_cost(pipeline, pass_tokens(pass)));
    while (batch_next(pass, &batch)) {
        struct batch seen = batch;
        seen.gates = ungated ? (struct buffer){0} : batch.gates;
        runner_begin(&runner, &seen,
                     kept ? activations_window(kept, batch.first, batch.count)
                          : (struct matrix){0});
        struct matrix in = runner_value(&runner, input);
        statistics_add(pass, &batch, in, stage->stage.modules[0], hessian);
        if (observer.add)
            observer.add(observer.context, &batch, in);
        if (kept)
            activations_store(kept, batch.first, batch.count);
        if (stage->finishes && ungated && pass->expert)
            DEVICE_RUN(pipeline->worker.device, gather, .out = in, .in = in,
                       .row_scales = batch.gates);
        seen.gates = batch.gates;
        if (stage->finishes)
            runner_finish(&runner);
    }
}

/* The host's diagonal is summed as the device's is, so the two stay equal. */
void statistics_sum(struct pipeline *pipeline, struct hessian *hessian)
{
    double tokens = (double)hessian->tokens;
    collective_sum_numbers(pipeline, &tokens, 1);
    hessian->tokens = (int64_t)tokens;
    collective_sum_floats(pipeline, (struct location){.device = hessian->sums.data},
                          hessian->sums.rows * hessian->sums.stride);
    collective_sum_floats(pipeline, (struct location){.host = (char *)hessian->diagonal},
                          hessian->sums.columns);
}

struct stage_stats statistics_describe(const struct stage_pass *stage,
                                       const struct hessian *hessian, const struct hessian *prior)
{
    const struct pass *pass = stage->pass;
    bool routed = pass->sublayer.block == QUENCH_BLOCK_EXPERTS;
    bool reads_block_input = pass->sublayer.ops[stage->stage.input].kind == OP_LOAD;
    return (struct stage_stats){
        .hessian = hessian,
        .prior = routed && reads_block_input ? prior : NULL,
        .effective_tokens = pass->expert ? pass->expert->effective_count : (double)hessian->tokens,
        .sink_samples =
            pass->expert ? pass->expert->sinks : pipeline_live_sink_samples(pass->model->pipeline),
        .routed = routed};
}
