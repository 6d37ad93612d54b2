#include "engine/eval/evaluation.h"

#include <string.h>

#include "engine/base/hash.h"
#include "engine/eval/scoreboard.h"
#include "engine/pipeline/layers.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

enum { MOST_TOGETHER = 8 };

struct contender {
    struct candidate *candidate; /* NULL for the reference, which has no scores either */
    struct model_state model;
    struct head head;
    struct matrix input; /* of the head */
    struct buffer scores;
    struct scoreboard board, kinds[QUENCH_TEXT_KINDS];
    bool failed;
};

struct scoring {
    struct pipeline *pipeline;
    const struct evaluation *evaluation;
    struct contender *all; /* the reference first */
    int count;
    struct buffer targets;
    struct score *host_scores;
    int64_t samples_done;
};

/* Row t predicts token t + 1. A sample's last row predicts nothing, and is never read. */
static void score_batch(struct scoring *scoring, const struct batch *batch)
{
    struct pipeline *pipeline = scoring->pipeline;
    struct device *device = pipeline->worker.device;
    const struct decoder *decoder = pipeline->setup.model->decoder;
    struct contender *all = scoring->all;
    int64_t count = batch->count;
    device->clear(device, scoring->targets, 4 * count);
    device->upload(device, scoring->targets, batch->ids + 1, 4 * (count - 1));
    for (int i = 0; i < scoring->count; i++) {
        if (i)
            device->clear(device, all[i].scores, count * (int64_t)sizeof(struct score));
        all[i].input.rows = count;
        head_load_input(&all[i].head, batch, all[i].input);
    }
    for (int64_t id = 0; id < all->head.projection.rows &&
                         phase_step(pipeline, batch->first, pipeline->setup.tokens);
         id += WEIGHT_TILE_ROWS) {
        struct matrix reference = head_logits(&all->head, all->input, id);
        for (int i = 1; i < scoring->count; i++) {
            struct matrix quantized = head_logits(&all[i].head, all[i].input, id);
            DEVICE_RUN(device, score, .scores = all[i].scores, .logits = {reference, quantized},
                       .targets = scoring->targets, .first_id = id, .scale = decoder->logit_scale,
                       .soft_cap = decoder->logit_soft_cap);
        }
    }
}

static void keep_if_worst(struct contender *self, const struct score *score, int64_t sample,
                          int64_t position)
{
    struct quench_divergence *worst = self->candidate->result->worst;
    float kl = self->board.divergences[self->board.tokens - 1];
    int at = QUENCH_WORST_TOKENS - 1;
    if (kl <= worst[at].kl)
        return;
    for (; at > 0 && worst[at - 1].kl < kl; at--) {
        worst[at] = worst[at - 1];
        memcpy(self->candidate->best[at], self->candidate->best[at - 1], sizeof score->best);
    }
    worst[at] = (struct quench_divergence){
        .kl = kl, .sample = (int32_t)sample, .position = (int32_t)position};
    memcpy(self->candidate->best[at], score->best, sizeof score->best);
}

/* Among several, one that is not finite leaves the others to go on. */
static void record_batch(struct scoring *scoring, struct contender *self, const struct batch *batch)
{
    struct pipeline *pipeline = scoring->pipeline;
    struct device *device = pipeline->worker.device;
    const uint8_t *kinds = pipeline->samples->kinds;
    device->download(device, scoring->host_scores, self->scores,
                     batch->count * (int64_t)sizeof(struct score));
    for (int64_t i = 0; i < batch->samples && worker_ready(&pipeline->worker); i++) {
        int64_t sample = scoring->samples_done + i;
        for (int64_t row = batch->starts[i] + scoring->evaluation->score_from - 1;
             row + 1 < batch->starts[i + 1] && !self->failed; row++) {
            const struct score *score = &scoring->host_scores[row - batch->first];
            self->failed = !scoreboard_add(&self->board, score);
            if (!self->failed)
                keep_if_worst(self, score, sample, row + 1 - batch->starts[i]);
            else if (scoring->evaluation->count == 1)
                trace_nan(pipeline, pipeline->setup.model->decoder->head, row);
            if (kinds)
                scoreboard_add(&self->kinds[kinds[sample]], score);
        }
    }
}

static void score(struct scoring *scoring, struct arenas arenas)
{
    struct pipeline *pipeline = scoring->pipeline;
    int64_t tokens = pipeline->setup.tokens;
    for (int i = 0; i < scoring->count; i++) {
        struct contender *self = &scoring->all[i];
        head_open(&self->head, &self->model, &arenas);
        self->input =
            forward_buffer(&self->model.forward, &arenas, ELEMENT_BF16, self->head.stage.width);
        if (i == 0)
            continue;
        self->scores = arenas_buffer(&arenas, QUENCH_USE_WORKSPACE,
                                     pipeline->capacity * (int64_t)sizeof(struct score));
        self->board.divergences = ARENAS_HOST(&arenas, float, tokens);
    }
    scoring->targets = arenas_words(&arenas, pipeline->capacity);
    scoring->host_scores = ARENAS_HOST(&arenas, struct score, pipeline->capacity);
    phase_begin(pipeline, &arenas, "scoring", phase_forward_cost(pipeline, tokens));
    for (struct batch batch = {0}; batch_next(&scoring->all->head.pass, &batch);
         scoring->samples_done += batch.samples) {
        score_batch(scoring, &batch);
        for (int i = 1; i < scoring->count; i++)
            record_batch(scoring, &scoring->all[i], &batch);
    }
    for (int i = 1; i < scoring->count && worker_ready(&pipeline->worker); i++) {
        struct contender *self = &scoring->all[i];
        if (self->failed)
            continue;
        scoreboard_sum_up(&self->board, self->candidate->result);
        for (int kind = 0; kind < QUENCH_TEXT_KINDS; kind++)
            self->candidate->result->kinds[kind] = scoreboard_means(&self->kinds[kind]);
    }
}

/* Those scored together share the reference's logits too, but each needs states of its own. */
static void run_task(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    const struct evaluation *evaluation = context;
    const struct strategy *strategy = &pipeline->setup.strategy;
    bool memory_is_short = strategy->spill_inner || strategy->recompute_inner;
    int together = memory_is_short ? 1 : MOST_TOGETHER;
    struct contender all[1 + MOST_TOGETHER];
    all[0] = (struct contender){
        .model = model_state_open(pipeline, &arenas, pipeline->setup.model->weights)};
    layers_run(&all[0].model, arenas);
    for (int first = 0; first < evaluation->count; first += together) {
        struct arenas rest = arenas;
        struct scoring scoring = {pipeline, evaluation, all,
                                  .count = 1 + (int)min64(together, evaluation->count - first)};
        for (int i = 1; i < scoring.count; i++) {
            struct candidate *candidate = &evaluation->candidates[first + i - 1];
            all[i] = (struct contender){
                candidate,
                .model = model_state_open(pipeline, &rest, *reader_weights(candidate->reader))};
            layers_run(&all[i].model, rest);
        }
        score(&scoring, rest);
    }
}

struct pipeline_task evaluation_task(struct evaluation *evaluation)
{
    return (struct pipeline_task){run_task, evaluation};
}

uint64_t evaluation_fingerprint(const struct samples *samples, int64_t score_from)
{
    return hash_number(samples->fingerprint, (uint64_t)score_from);
}
