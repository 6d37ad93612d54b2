#include "engine/convert/statistics.h"

#include <math.h>
#include <stddef.h>

#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

struct summing summing_open(const struct pass *pass, struct arenas *arenas, struct hessian *hessian)
{
    int64_t most = pass->expert ? pass->expert->all->input.rows : pass_tokens(pass);
    struct summing summing = {pass, hessian, .norms = arenas_words(arenas, most)};
    summing.rotator = rotator_open(pass->model, arenas, hessian->sums.columns);
    return summing;
}

void summing_add(struct summing *summing, const struct batch *batch, struct matrix in)
{
    struct hessian *hessian = summing->hessian;
    for (int64_t first = 0; first < in.columns; first += hessian->sums.columns)
        hessian_add(hessian, rotator_apply(&summing->rotator,
                                           matrix_columns(in, first, hessian->sums.columns)));
    DEVICE_RUN(hessian->worker->device, row_dot, .a = in, .b = in,
               .out = buffer_at(summing->norms, batch->first * (int64_t)sizeof(float)));
    summing->tokens = batch->first + batch->count;
}

/* The first token with a norm that is not finite; the last, if only their sum overflowed. */
static int64_t find_bad_token(const struct summing *summing)
{
    struct worker *worker = summing->hessian->worker;
    float *norms = worker->host_staging;
    int64_t word = sizeof *norms, step = worker->staging_bytes / word;
    for (int64_t first = 0; first < summing->tokens; first += step) {
        int64_t count = min64(step, summing->tokens - first);
        worker->device->download(worker->device, norms, buffer_at(summing->norms, first * word),
                                 count * word);
        for (int64_t i = 0; i < count; i++)
            if (!isfinite(norms[i]))
                return first + i;
    }
    return summing->tokens - 1;
}

void summing_end(const struct summing *summing, int module)
{
    const struct pass *pass = summing->pass;
    hessian_read(summing->hessian);
    if (worker_ready(summing->hessian->worker) &&
        !isfinite(hessian_mean_diagonal(summing->hessian)))
        trace_nan(pass->model->pipeline, module, pass_token(pass, find_bad_token(summing)));
}

/* The host brings the stage's weights, a share after each batch, while the card sums. */
static void load_ahead(const struct stage_pass *stage, int64_t tokens_done)
{
    const struct model_state *model = stage->pass->model;
    for (int i = 0; i < stage->stage.module_count; i++) {
        int module = stage->stage.modules[i];
        int64_t rows = model->forward.source.model->modules[module].about.rows;
        held_load_exactly(model->forward.worker, model->originals, module,
                          rows * tokens_done / pass_tokens(stage->pass));
    }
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
                (struct runner_goal){OP_BIT(input), stage->finishes, .external = kept ? input : 0,
                                     stage->given});
    struct summing summing = summing_open(pass, &arenas, hessian);
    struct matrix rounded = {0};
    if (stage->inputs.kind != INPUTS_KEPT)
        rounded = forward_buffer(&pass->model->forward, &arenas, ELEMENT_BF16,
                                 pass->sublayer.ops[input].width);
    if (kept)
        activations_count_transfers(kept, 1);
    pipeline->worker.cost.flops_per_token += (double)(hessian->sums.rows * hessian->sums.columns);
    phase_begin(pipeline, &arenas, stage->finishes ? "forward" : "statistics",
                phase_forward_cost(pipeline, pass_tokens(pass)));
    while (batch_next(pass, &batch)) {
        struct batch seen = batch;
        seen.gates = ungated ? (struct buffer){0} : batch.gates;
        runner_begin(&runner, &seen,
                     kept ? (stage->given ? activations_load
                                          : activations_window)(kept, batch.first, batch.count)
                          : (struct matrix){0});
        struct matrix in = runner_value(&runner, input);
        if (rounded.rows) {
            DEVICE_RUN(pipeline->worker.device, round_inputs, matrix_rows(rounded, 0, in.rows), in,
                       stage->inputs, seen.gates);
            in = matrix_rows(rounded, 0, in.rows);
        }
        summing_add(&summing, &batch, in);
        if (observer.add)
            observer.add(observer.context, &batch, in);
        if (kept && !stage->given)
            activations_store(kept, batch.first, batch.count);
        if (stage->finishes && ungated && pass->expert)
            DEVICE_RUN(pipeline->worker.device, gather, .out = in, .in = in,
                       .row_scales = batch.gates);
        seen.gates = batch.gates;
        if (stage->finishes)
            runner_finish(&runner);
        load_ahead(stage, summing.tokens);
    }
    summing_end(&summing, stage->stage.modules[0]);
}

/* The host's diagonal is summed as the device's is, so the two stay equal. */
void statistics_sum(struct pipeline *pipeline, struct hessian *hessian)
{
    double tokens = (double)hessian->tokens;
    collective_sum_numbers(pipeline, &tokens, 1);
    hessian->tokens = (int64_t)tokens;
    collective_sum_triangle(pipeline, hessian->sums);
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
