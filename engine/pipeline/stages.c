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
    struct activations all =
        activations_open(pipeline, &arenas, ELEMENT_BF16, stages->stage.width,
                         pipeline->independent, pipeline->setup.strategy.spill_inner);
    struct activations kept[MOST_BATCHED];
    for (int64_t i = 0, first = 0; i < count; first += kept[i++].rows) {
        kept[i] = activations_part(&all, first, pass_tokens(stages[i].pass));
        stages[i].kept = &kept[i];
    }
    hooks->stage(hooks->context, stages, count, arenas);
    for (int i = 0; i < count; i++)
        pass_forward(stages[i].pass, arenas, &stages[i].stage, &kept[i]);
}

static bool next_stages(struct stage_pass *stages, int count)
{
    bool found = false;
    for (int i = 0; i < count; i++)
        found = sublayer_next_stage(&stages[i].pass->sublayer, &stages[i].stage);
    return found;
}

void stages_run(const struct pass *passes, int count, struct arenas arenas,
                const struct layer_hooks *hooks, int first, int end)
{
    assert(count >= 1 && count <= MOST_BATCHED && first <= end && end <= passes->sublayer.op_count);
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
        if (finishes || !stages->stage.is_output || pipeline->setup.strategy.recompute_inner)
            hooks->stage(hooks->context, stages, count, arenas);
        else
            keep_and_finish(stages, count, arenas, hooks);
        if (!stages->stage.is_output)
            continue;
        if (!finishes && pipeline->setup.strategy.recompute_inner) {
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
