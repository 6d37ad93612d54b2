#include "engine/eval/evaluation.h"

#include "engine/base/hash.h"
#include "engine/eval/scoreboard.h"
#include "engine/pipeline/layers.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

struct scoring {
    struct pipeline *pipeline;
    struct head heads[2];
    struct matrix inputs[2]; /* of the heads */
    struct buffer scores, targets;
    struct score *host_scores;
    int64_t samples_done;
    struct scoreboard kinds[QUENCH_TEXT_KINDS];
};

/* Row t predicts token t + 1. A sample's last row predicts nothing, and is never read. */
static void score_batch(struct scoring *scoring, const struct batch *batch)
{
    struct pipeline *pipeline = scoring->pipeline;
    struct device *device = pipeline->worker.device;
    const struct decoder *decoder = pipeline->setup.model->decoder;
    int64_t count = batch->count, bytes = count * (int64_t)sizeof(struct score);
    device->clear(device, scoring->scores, bytes);
    device->clear(device, scoring->targets, 4 * count);
    device->upload(device, scoring->targets, batch->ids + 1, 4 * (count - 1));
    for (int i = 0; i < 2; i++) {
        scoring->inputs[i].rows = count;
        head_load_input(&scoring->heads[i], batch, scoring->inputs[i]);
    }
    for (int64_t id = 0; id < scoring->heads[0].projection.rows &&
                         phase_step(pipeline, batch->first, pipeline->setup.tokens);
         id += WEIGHT_TILE_ROWS) {
        struct matrix reference = head_logits(&scoring->heads[0], scoring->inputs[0], id);
        struct matrix quantized = head_logits(&scoring->heads[1], scoring->inputs[1], id);
        DEVICE_RUN(device, score, .scores = scoring->scores, .logits = {reference, quantized},
                   .targets = scoring->targets, .first_id = id, .scale = decoder->logit_scale,
                   .soft_cap = decoder->logit_soft_cap);
    }
    device->download(device, scoring->host_scores, scoring->scores, bytes);
}

static void record_batch(struct scoring *scoring, const struct batch *batch, int64_t score_from,
                         struct scoreboard *board)
{
    struct pipeline *pipeline = scoring->pipeline;
    const uint8_t *kinds = pipeline->samples->kinds;
    for (int64_t sample = 0; sample < batch->samples; sample++, scoring->samples_done++) {
        for (int64_t row = batch->starts[sample] + score_from - 1;
             row + 1 < batch->starts[sample + 1]; row++) {
            const struct score *score = &scoring->host_scores[row - batch->first];
            if (!scoreboard_add(board, score))
                trace_nan(pipeline, pipeline->setup.model->decoder->head, row);
            if (kinds)
                scoreboard_add(&scoring->kinds[kinds[scoring->samples_done]], score);
        }
    }
}

static void score(struct evaluation *evaluation, struct model_state models[2], struct arenas arenas)
{
    struct pipeline *pipeline = models[0].pipeline;
    int64_t tokens = pipeline->setup.tokens;
    struct scoring scoring = {.pipeline = pipeline};
    for (int i = 0; i < 2; i++) {
        head_open(&scoring.heads[i], &models[i], &arenas);
        scoring.inputs[i] =
            forward_buffer(&models[i].forward, &arenas, ELEMENT_BF16, scoring.heads[i].stage.width);
    }
    scoring.scores = arenas_buffer(&arenas, QUENCH_USE_WORKSPACE,
                                   pipeline->capacity * (int64_t)sizeof(struct score));
    scoring.targets = arenas_words(&arenas, pipeline->capacity);
    scoring.host_scores = ARENAS_HOST(&arenas, struct score, pipeline->capacity);
    struct scoreboard board = {.divergences = ARENAS_HOST(&arenas, float, tokens)};
    phase_begin(pipeline, &arenas, "scoring", phase_forward_cost(pipeline, tokens));
    for (struct batch batch = {0}; batch_next(&scoring.heads[0].pass, &batch);) {
        score_batch(&scoring, &batch);
        if (worker_ready(&pipeline->worker))
            record_batch(&scoring, &batch, evaluation->score_from, &board);
    }
    if (!worker_ready(&pipeline->worker))
        return;
    evaluation->result = scoreboard_result(&board);
    for (int i = 0; i < QUENCH_TEXT_KINDS; i++)
        evaluation->result.kinds[i] = scoreboard_means(&scoring.kinds[i]);
    evaluation->result.fingerprint =
        hash_number(pipeline->samples->fingerprint, (uint64_t)evaluation->score_from);
}

static void run_task(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    struct evaluation *evaluation = context;
    struct model_state models[2];
    models[0] = model_state_open(pipeline, &arenas, pipeline->setup.model->weights);
    models[1] = model_state_open(pipeline, &arenas, *reader_weights(evaluation->quantized));
    for (int i = 0; i < 2; i++)
        layers_run(&models[i], arenas);
    score(evaluation, models, arenas);
}

struct pipeline_task evaluation_task(struct evaluation *evaluation)
{
    return (struct pipeline_task){run_task, evaluation};
}
