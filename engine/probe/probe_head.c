/* The end of a probe: each replica's logits against the clean one's, and the head's own errors. */
#include <stddef.h>

#include "engine/eval/scoreboard.h"
#include "engine/pipeline/layers.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"
#include "engine/probe/probing.h"

/* The clean logits are computed once for so many replicas. */
enum { REPLICAS_AT_ONCE = 9 };

static double mean_divergence(struct pipeline *pipeline, struct scoreboard board,
                              const struct score *scores, int64_t tokens)
{
    for (int64_t t = 0; t < tokens; t++)
        if (!scoreboard_add(&board, &scores[t]))
            trace_nan(pipeline, pipeline->setup.model->decoder->head, t);
    return board.sum / (double)tokens;
}

/* Of `count` replicas, from the token `first` on, under a head with these weights. */
static void score_replicas(struct probing *probing, struct arenas arenas,
                           struct weight_source source, int64_t first, int count,
                           double *divergences)
{
    struct pipeline *pipeline = probing->pipeline;
    struct device *device = pipeline->worker.device;
    const struct decoder *decoder = pipeline->setup.model->decoder;
    int64_t tokens = probing->replicas->tokens, bytes = tokens * (int64_t)sizeof(struct score);
    struct model_state scored = probing->all;
    scored.forward.source = source;
    struct head reference, head;
    head_open(&reference, &probing->all, &arenas);
    head_open(&head, &scored, &arenas);
    struct matrix inputs[REPLICAS_AT_ONCE + 1]; /* the last is the clean replica's */
    for (int i = 0; i <= count; i++)
        inputs[i] =
            arenas_matrix(&arenas, QUENCH_USE_ACTIVATIONS, ELEMENT_BF16, tokens, head.stage.width);
    struct buffer scores = arenas_buffer(&arenas, QUENCH_USE_WORKSPACE, count * bytes);
    struct buffer targets = arenas_words(&arenas, tokens);
    struct score *host_scores = ARENAS_HOST(&arenas, struct score, tokens);
    struct scoreboard board = {.divergences = ARENAS_HOST(&arenas, float, tokens)};
    phase_begin(pipeline, &arenas, "scoring",
                phase_forward_cost(pipeline, (1 + count) * tokens / 2));
    if (!worker_ready(&pipeline->worker))
        return;

    device->clear(device, scores, count * bytes);
    device->clear(device, targets, 4 * tokens);
    head_load_input(&reference, &(struct batch){.count = tokens}, inputs[count]);
    for (int i = 0; i < count; i++)
        head_load_input(&head, &(struct batch){first + i * tokens, .count = tokens}, inputs[i]);
    int64_t ids = reference.projection.rows;
    for (int64_t id = 0; id < ids && phase_step(pipeline, id, ids); id += WEIGHT_TILE_ROWS) {
        struct matrix logits = head_logits(&reference, inputs[count], id);
        for (int i = 0; i < count; i++)
            DEVICE_RUN(device, score, .scores = buffer_at(scores, i * bytes),
                       .logits = {logits, head_logits(&head, inputs[i], id)}, .targets = targets,
                       .first_id = id, .scale = decoder->logit_scale,
                       .soft_cap = decoder->logit_soft_cap);
    }
    for (int i = 0; i < count && worker_ready(&pipeline->worker); i++) {
        device->download(device, host_scores, buffer_at(scores, i * bytes), bytes);
        divergences[i] = mean_divergence(pipeline, board, host_scores, tokens);
    }
}

static void measure_head(struct probing *probing, struct arenas arenas)
{
    const struct quench_model *model = probing->pipeline->setup.model;
    struct replicas *replicas = probing->replicas;
    int head = model->decoder->head;
    struct model_state others =
        replicas_select(replicas, &probing->all, replicas->tokens, replicas->other_tokens);
    struct pass pass = {&others, .sublayer = model->decoder->sublayers[probing->sublayer]};
    struct input_stats inputs;
    input_stats_collect(&inputs,
                        &(struct stage_pass){&pass, .stage = decoder_head_stage(model->decoder)},
                        NULL, &arenas);
    struct trial trial = probing_trial(
        probing, &arenas,
        (struct trial){
            .module = head, .inputs = &inputs, .factoring = &inputs.factoring, .share = 1});
    const struct injected_error *errors = trial.injected_errors;
    for (int noise = 0; noise < NOISE_COUNT; noise++) {
        double divergence = 0;
        score_replicas(probing, arenas, weights_with_injected_error(&errors[noise]), 0, 1,
                       &divergence);
        probing->probe->divergences[head][noise] = (float)divergence;
    }
    /* GPTQ moves error to where the head's inputs are small, but a tied embedding passes on all. */
    if (model->modules[head].about.tied && worker_ready(arenas.worker) &&
        injected_error_square(&errors[NOISE_RTN]) > 0)
        probing->probe->divergences[model->decoder->embedding][NOISE_GPTQ] *=
            injected_error_square(&errors[NOISE_GPTQ]) / injected_error_square(&errors[NOISE_RTN]);
}

void probing_score(struct probing *probing, struct arenas arenas, double divergences[MOST_REPLICAS])
{
    struct replicas *replicas = probing->replicas;
    probing->pipeline->position.layer = NONE;
    measure_head(probing, arenas);
    for (int first = 0; first < replicas_count(replicas); first += REPLICAS_AT_ONCE)
        score_replicas(
            probing, arenas, probing->all.forward.source, replicas_first_token(replicas, first),
            (int)min64(REPLICAS_AT_ONCE, replicas_count(replicas) - first), divergences + first);
}
