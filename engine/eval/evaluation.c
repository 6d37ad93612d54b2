#include "engine/eval/evaluation.h"

#include "engine/base/hash.h"
#include "engine/eval/scoreboard.h"
#include "engine/pipeline/head.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

struct scoring {
    struct pipeline *pipeline;
    struct head heads[2];
    struct buffer scores, targets;
    struct score *host_scores;
};

/* Row t predicts token t + 1. A sample's last row predicts nothing, and is never read. */
static void score_block(struct scoring *scoring, struct block block)
{
    struct pipeline *pipeline = scoring->pipeline;
    struct device *device = pipeline->worker.device;
    const struct decoder *decoder = pipeline->setup.model->decoder;
    int64_t count = block_tokens(block), bytes = count * (int64_t)sizeof(struct score);
    device->clear(device, scoring->scores, bytes);
    device->clear(device, scoring->targets, 4 * count);
    device->upload(device, scoring->targets, pipeline->samples->ids + block.starts[0] + 1,
                   4 * (count - 1));
    for (int i = 0; i < 2; i++)
        head_load_block(&scoring->heads[i], block);
    for (int64_t id = 0; id < scoring->heads[0].projection.rows &&
                         phase_step(pipeline, block.starts[0], pipeline->setup.tokens);
         id += WEIGHT_TILE_ROWS) {
        struct matrix reference = head_logits(&scoring->heads[0], id);
        struct matrix quantized = head_logits(&scoring->heads[1], id);
        DEVICE_RUN(device, score, .scores = scoring->scores, .logits = {reference, quantized},
                   .targets = scoring->targets, .first_id = id, .scale = decoder->logit_scale,
                   .soft_cap = decoder->logit_soft_cap);
    }
    device->download(device, scoring->host_scores, scoring->scores, bytes);
}

static void record_block(const struct scoring *scoring, struct block block, int64_t score_from,
                         struct scoreboard *board)
{
    struct pipeline *pipeline = scoring->pipeline;
    for (int64_t sample = 0; sample < block.samples; sample++)
        for (int64_t row = block.starts[sample] + score_from - 1;
             row + 1 < block.starts[sample + 1]; row++)
            if (!scoreboard_add(board, &scoring->host_scores[row - block.starts[0]]))
                trace_nan(pipeline, pipeline->setup.model->decoder->head, row);
}

static void score(struct evaluation *evaluation, struct model_state models[2], struct arenas arenas)
{
    struct pipeline *pipeline = models[0].pipeline;
    int64_t tokens = pipeline->setup.tokens;
    struct scoring scoring = {.pipeline = pipeline};
    for (int i = 0; i < 2; i++)
        scoring.heads[i] = head_open(&models[i], &arenas);
    scoring.scores = arenas_buffer(&arenas, QUENCH_USE_WORKSPACE,
                                   pipeline->capacity * (int64_t)sizeof(struct score));
    scoring.targets = arenas_words(&arenas, pipeline->capacity);
    scoring.host_scores = ARENAS_HOST(&arenas, struct score, pipeline->capacity);
    struct scoreboard board = {.divergences = ARENAS_HOST(&arenas, float, tokens)};
    phase_begin(pipeline, &arenas, "scoring", phase_forward_cost(&models[0].forward, 2 * tokens));
    for (struct block block = {0}; pipeline_next_block(pipeline, &block);) {
        score_block(&scoring, block);
        if (worker_ready(&pipeline->worker))
            record_block(&scoring, block, evaluation->score_from, &board);
    }
    if (!worker_ready(&pipeline->worker))
        return;
    evaluation->result = scoreboard_result(&board);
    evaluation->result.fingerprint =
        hash_number(pipeline->samples->fingerprint, (uint64_t)evaluation->score_from);
}

static void walk(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    struct evaluation *evaluation = context;
    struct model_state models[2];
    models[0] = model_state_open(pipeline, &arenas, pipeline->setup.model->weights);
    models[1] = model_state_open(pipeline, &arenas, *reader_weights(evaluation->quantized));
    for (int i = 0; i < 2; i++)
        model_state_run(&models[i], arenas);
    score(evaluation, models, arenas);
}

struct task evaluation_task(struct evaluation *evaluation)
{
    return (struct task){walk, evaluation};
}
