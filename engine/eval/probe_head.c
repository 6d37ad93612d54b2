/* The end of a probe: each lane's logits against the clean lane's, and the head's own errors. */
#include <stddef.h>

#include "engine/eval/probing.h"
#include "engine/eval/scoreboard.h"
#include "engine/pipeline/head.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

/* The clean logits are computed once for so many lanes. */
enum { REPLICAS_AT_ONCE = 9 };

static double mean_divergence(struct pipeline *pipeline, struct scoreboard board,
                              const struct score *scores, int64_t tokens)
{
    for (int64_t t = 0; t < tokens; t++)
        if (!scoreboard_add(&board, &scores[t]))
            trace_nan(pipeline, pipeline->setup.model->decoder->head, t);
    return board.sum / (double)tokens;
}

/* The tracks share one source of weights, and so one head. */
static void score_models(struct probing *probing, struct arenas arenas, struct model_state *models,
                         int count, double *divergences)
{
    struct pipeline *pipeline = probing->pipeline;
    struct device *device = pipeline->worker.device;
    const struct decoder *decoder = pipeline->setup.model->decoder;
    int64_t tokens = probing->replicas->tokens, bytes = tokens * (int64_t)sizeof(struct score);
    struct model_state clean = replicas_focus(probing->replicas, &probing->all, 0, tokens);
    struct head reference = head_open(&clean, &arenas), heads[REPLICAS_AT_ONCE];
    heads[0] = head_open(&models[0], &arenas);
    for (int i = 1; i < count; i++) {
        heads[i] = heads[0];
        heads[i].model_state = &models[i];
        heads[i].normed = arenas_matrix(&arenas, QUENCH_USE_ACTIVATIONS, ELEMENT_BF16, tokens,
                                        decoder->hidden_size);
    }
    struct buffer scores = arenas_buffer(&arenas, QUENCH_USE_WORKSPACE, count * bytes);
    struct score *host_scores = ARENAS_HOST(&arenas, struct score, tokens);
    struct scoreboard board = {.divergences = ARENAS_HOST(&arenas, float, tokens)};
    phase_begin(pipeline, &arenas, "scoring",
                phase_forward_cost(&clean.forward, (1 + count) * tokens));
    if (!worker_ready(&pipeline->worker))
        return;

    struct block block = {(const int64_t[]){0, tokens}, 1};
    device->clear(device, scores, count * bytes);
    device->clear(device, probing->row_words, 4 * tokens);
    head_load_block(&reference, block);
    for (int i = 0; i < count; i++)
        head_load_block(&heads[i], block);
    int64_t ids = reference.projection.rows;
    for (int64_t id = 0; id < ids && phase_step(pipeline, id, ids); id += WEIGHT_TILE_ROWS) {
        struct matrix logits = head_logits(&reference, id);
        for (int i = 0; i < count; i++)
            DEVICE_RUN(device, score, .scores = buffer_at(scores, i * bytes),
                       .logits = {logits, head_logits(&heads[i], id)},
                       .targets = probing->row_words, .first_id = id, .scale = decoder->logit_scale,
                       .soft_cap = decoder->logit_soft_cap);
    }
    for (int i = 0; i < count && worker_ready(&pipeline->worker); i++) {
        device->download(device, host_scores, buffer_at(scores, i * bytes), bytes);
        divergences[i] = mean_divergence(pipeline, board, host_scores, tokens);
    }
}

/* A tied head is stored as the embedding, which no method calibrates. */
static void examine_head(struct probing *probing, struct arenas arenas)
{
    const struct quench_model *model = probing->pipeline->setup.model;
    struct replicas *replicas = probing->replicas;
    int head = model->decoder->head;
    bool tied = model->modules[head].about.tied;
    struct branch branch = branch_of_head(model);
    struct model_state model_state =
        replicas_focus(replicas, &probing->all, replicas->tokens, replicas->other_tokens);
    struct observation seen;
    observation_make(&seen, &(struct crossing){.model_state = &model_state, .branch = &branch},
                     &arenas, &branch.stages[0]);
    struct trial trial = probing_trial(
        probing, &arenas,
        (struct trial){
            .module = head, .seen = &seen, .factoring = tied ? NULL : &seen.factoring, .share = 1});
    double divergence = 0;
    for (int noise = 0; noise < NOISE_COUNT; noise++) {
        model_state = replicas_focus(replicas, &probing->all, 0, replicas->tokens);
        model_state.forward.source = weights_with_injected_error(&trial.injected_errors[noise]);
        if (noise == NOISE_ROUNDED || !tied)
            score_models(probing, arenas, &model_state, 1, &divergence);
        probing->probe->divergences[head][noise] = (float)divergence;
    }
}

void probing_score(struct probing *probing, struct arenas arenas, double divergences[MOST_REPLICAS])
{
    struct replicas *replicas = probing->replicas;
    probing->pipeline->position.layer = NONE;
    examine_head(probing, arenas);
    for (int first = 0; first < replicas_count(replicas); first += REPLICAS_AT_ONCE) {
        struct model_state models[REPLICAS_AT_ONCE];
        int count = (int)min64(REPLICAS_AT_ONCE, replicas_count(replicas) - first);
        for (int i = 0; i < count; i++)
            models[i] = replicas_focus(replicas, &probing->all,
                                       replicas_first_token(replicas, first + i), replicas->tokens);
        score_models(probing, arenas, models, count, divergences + first);
    }
}
