#include "engine/pipeline/model_state.h"

struct model_state model_state_open(struct pipeline *pipeline, struct arenas *arenas,
                                    struct weight_source source)
{
    const struct pipeline_setup *setup = &pipeline->setup;
    const struct decoder *decoder = setup->model->decoder;
    struct model_state model = {pipeline, decoder,
                                .forward = {&pipeline->worker, source,
                                            setup->strategy.stream_weights, pipeline->capacity,
                                            setup->longest, setup_tile_rows(setup)}};
    for (int i = 0; i < decoder->state_count; i++)
        model.states[i] = activations_open(
            pipeline, arenas, decoder->states[i].type,
            masked_width(decoder->states[i].width, decoder->states[i].by_position, setup->longest),
            false, strategy_share(&setup->strategy, setup->strategy.spill_states));
    return model;
}

struct model_state model_state_part(const struct model_state *model, int64_t first, int64_t count)
{
    struct model_state part = *model;
    for (int i = 0; i < model->decoder->state_count; i++)
        part.states[i] = activations_part(&model->states[i], first, count);
    return part;
}

void model_state_add_to_snapshot(const struct model_state *model, struct snapshot *snapshot)
{
    for (int i = 0; i < model->decoder->state_count; i++)
        snapshot_add_activations(snapshot, &model->states[i]);
}
