#include "engine/pipeline/stages.h"

#include <assert.h>
#include <stddef.h>

static bool is_pending(const struct layer_hooks *hooks, const struct stage *stage)
{
    for (int i = 0; i < stage->module_count; i++)
        if (hooks->pending(hooks->context, stage->modules[i]))
            return true;
    return false;
}

/* Keeps each output projection's input while the hook quantizes it, and then applies it. */
static void keep_and_finish(struct stage_pass *stages, int count, struct arenas arenas,
                            const struct layer_hooks *hooks)
{
    struct pipeline *pipeline = stages->pass->model->pipeline;
    const struct strategy *strategy = &pipeline->setup.strategy;
    struct activations all =
        activations_open(pipeline, &arenas, ELEMENT_BF16, stages->stage.width,
                         pipeline->independent, strategy_share(strategy, strategy->spill_inner));
    struct activations kept[MOST_BATCHED];
    for (int64_t i = 0, first = 0; i < count; first += kept[i++].rows) {
        kept[i] = activations_part(&all, first, pass_tokens(stages[i].pass));
        stages[i].kept = &kept[i];
    }
    hooks->stage(hooks->context, stages, count, arenas);
    for (int i = 0; i < count; i++)
        pass_forward(stages[i].pass, arenas, &stages[i].stage, &kept[i]);
}

static bool is_recomputed(const struct stage_pass *stage)
{
    const struct model_state *model = stage->pass->model;
    const struct strategy *strategy = &model->pipeline->setup.strategy;
    bool narrow = stage->stage.width <= model->decoder->states[STATE_RESIDUAL].width;
    return strategy->recompute_inner && !(strategy->keep_narrow && narrow);
}

static bool next_stages(struct stage_pass *stages, int count)
{
    bool found = false;
    for (int i = 0; i < count; i++)
        found = sublayer_next_stage(&stages[i].pass->sublayer, &stages[i].stage);
    return found;
}

static void run_stages(const struct pass *passes, int count, struct arenas arenas,
                       const struct layer_hooks *hooks, int first, int end)
{
    struct pipeline *pipeline = passes->model->pipeline;
    struct stage_pass stages[MOST_BATCHED];
    for (int i = 0; i < count; i++)
        stages[i] = (struct stage_pass){.pass = &passes[i]};
    while (hooks && next_stages(stages, count) && stages->stage.first_op < end) {
        bool finishes = stages->stage.is_output && hooks->finishes;
        if (stages->stage.first_op < first || !(finishes || is_pending(hooks, &stages->stage)))
            continue;
        for (int i = 0; i < count; i++)
            stages[i].finishes = finishes;
        if (finishes || !stages->stage.is_output || is_recomputed(stages))
            hooks->stage(hooks->context, stages, count, arenas);
        else
            keep_and_finish(stages, count, arenas, hooks);
        if (!stages->stage.is_output)
            continue;
        if (!finishes && is_recomputed(stages)) {
            for (int i = 0; i < count; i++)
                pass_forward(&passes[i], arenas, NULL, NULL);
            return;
        }
        /* A resumed run may find the projection finished, and must fit the same budget. */
        double repeats = pipeline->repeats;
        pipeline->repeats = 0;
        if (!finishes && pipeline_counting(pipeline))
            pass_forward(passes, arenas, NULL, NULL);
        pipeline->repeats = repeats;
        return;
    }
    for (int i = 0; end == passes->sublayer.op_count && i < count; i++)
        pass_forward(&passes[i], arenas, NULL, NULL);
}

static void hold_module(const struct model_state *model, struct arenas *arenas, int module,
                        bool pending)
{
    const struct quench_module *about = &model->forward.source.model->modules[module].about;
    struct held_weights *stored = model->forward.held, *originals = model->originals;
    if (about->role == QUENCH_ROLE_HEAD || stored->count == MOST_HELD)
        return;
    struct held_matrix matrix = {module,
                                 .weights = arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_BF16,
                                                          about->rows, about->columns)};
    stored->matrices[stored->count++] = matrix;
    if (model->originals_stay)
        matrix.weights =
            arenas_matrix(arenas, QUENCH_USE_WEIGHTS, ELEMENT_BF16, about->rows, about->columns);
    /* Peers round only some of the rows each. */
    if (model->originals_stay || (pending && pipeline_peers(model->pipeline).count == 1))
        originals->matrices[originals->count++] = matrix;
}

/* Finished modules too, so that a resumed run lays its buffers out as it was counted to. */
static void hold_weights(const struct pass *pass, struct arenas *arenas,
                         const struct layer_hooks *hooks, int first, int end)
{
    for (struct stage stage = {0}; sublayer_next_stage(&pass->sublayer, &stage);)
        for (int i = 0; stage.first_op >= first && stage.first_op < end && i < stage.module_count;
             i++)
            hold_module(pass->model, arenas, stage.modules[i],
                        hooks->pending(hooks->context, stage.modules[i]));
}

void stages_run(const struct pass *passes, int count, struct arenas arenas,
                const struct layer_hooks *hooks, int first, int end)
{
    assert(count >= 1 && count <= MOST_BATCHED && first <= end && end <= passes->sublayer.op_count);
    const struct model_state *model = passes->model;
    bool holds = hooks && model->originals;
    for (int i = 0; holds && i < count; i++)
        hold_weights(&passes[i], &arenas, hooks, first, end);
    run_stages(passes, count, arenas, hooks, first, end);
    if (holds)
        model->forward.held->count = model->originals->count = 0;
}
