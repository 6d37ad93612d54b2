#include "engine/convert/ranges.h"

#include <stddef.h>

#include "engine/pipeline/phase.h"

static float team_peak(struct pipeline *pipeline, const struct peak *peak)
{
    peak_share(pipeline, peak);
    worker_finish(&pipeline->worker);
    return worker_ready(&pipeline->worker) ? *peak->largest : 0;
}

float ranges_of_stage(const struct stage_pass *stage, struct arenas arenas)
{
    const struct pass *pass = stage->pass;
    const struct activations *kept = stage->kept;
    struct pipeline *pipeline = pass->model->pipeline;
    int input = stage->stage.input;
    struct peak peak = peak_open(pipeline, &arenas);
    struct batch batch = batch_open(pass, &arenas);
    struct op_runner runner;
    runner_open(&runner, pass, &arenas,
                (struct runner_goal){OP_BIT(input), .external = kept ? input : 0});
    if (kept)
        activations_count_transfers(kept, 1);
    phase_begin(pipeline, &arenas, "statistics", phase_forward_cost(pipeline, pass_tokens(pass)));
    while (batch_next(pass, &batch)) {
        runner_begin(&runner, &batch,
                     kept ? activations_window(kept, batch.first, batch.count)
                          : (struct matrix){0});
        DEVICE_RUN(pipeline->worker.device, row_peaks, peak.rows, runner_value(&runner, input),
                   batch.gates);
        if (kept)
            activations_store(kept, batch.first, batch.count);
    }
    return team_peak(pipeline, &peak);
}

static void watch_expert(const struct pass *pass, struct arenas arenas, const struct peak maxima[2])
{
    struct pipeline *pipeline = pass->model->pipeline;
    int inputs[2] = {0};
    for (struct stage stage = {0}; sublayer_next_stage(&pass->sublayer, &stage);)
        inputs[stage.is_output] = stage.input;
    struct batch batch = batch_open(pass, &arenas);
    struct op_runner runner;
    runner_open(&runner, pass, &arenas, (struct runner_goal){.values = OP_BIT(inputs[1])});
    phase_begin(pipeline, &arenas, "statistics", phase_forward_cost(pipeline, pass_tokens(pass)));
    while (batch_next(pass, &batch)) {
        struct batch ungated = batch;
        ungated.gates = (struct buffer){0};
        runner_begin(&runner, &ungated, (struct matrix){0});
        for (int i = 0; i < COUNT_OF(inputs); i++)
            DEVICE_RUN(pipeline->worker.device, row_peaks, maxima[i].rows,
                       .in = runner_value(&runner, inputs[i]));
    }
}

void ranges_of_experts(const struct moe *moe, struct weight_source source, struct arenas arenas,
                       float peaks[2])
{
    struct model_state model = *moe->pass.model;
    struct pipeline *pipeline = model.pipeline;
    struct peers peers = pipeline_peers(pipeline);
    int count = moe->routing->expert_count, rank = pipeline_counting(pipeline) ? 0 : peers.rank;
    struct peak maxima[2];
    for (int i = 0; i < COUNT_OF(maxima); i++)
        maxima[i] = peak_open(pipeline, &arenas);
    struct expert_tokens tokens = {.all = &moe->all};
    tokens.rows = ARENAS_HOST(&arenas, int32_t, moe->all.input.rows);
    tokens.gates = ARENAS_HOST(&arenas, float, moe->all.input.rows);
    model.forward.source = source;
    model.forward.held = NULL;

    /* Each worker takes whole experts. While counting, one stands for them all. */
    pipeline->independent = true;
    pipeline->repeats = (double)count / peers.count;
    for (int i = rank;
         i < (pipeline_counting(pipeline) ? 1 : count) && pipeline->worker.status == QUENCH_OK;
         i += peers.count) {
        moe_select(moe, i, 0, moe_live_rows(moe, &moe->all), &tokens);
        if (tokens.count || pipeline_counting(pipeline))
            watch_expert(&(struct pass){&model, sublayer_expert(&moe->pass.sublayer, i), &tokens},
                         arenas, maxima);
    }
    pipeline->repeats = 1;
    pipeline->independent = false;
    for (int i = 0; i < COUNT_OF(maxima); i++)
        peaks[i] = team_peak(pipeline, &maxima[i]);
}
