#include "engine/pipeline/model_state.h"

#include "engine/pipeline/experts.h"
#include "engine/pipeline/passes.h"
#include "engine/pipeline/phase.h"

struct model_state model_state_open(struct pipeline *pipeline, struct arenas *arenas,
                                    struct weight_source source)
{
    const struct setup *setup = &pipeline->setup;
    const struct decoder *decoder = setup->model->decoder;
    return (struct model_state){
        .pipeline = pipeline,
        .forward = {.model = setup->model,
                    .decoder = decoder,
                    .worker = &pipeline->worker,
                    .source = source,
                    .stream_weights = setup->strategy.stream_weights,
                    .capacity = pipeline->capacity,
                    .longest = setup->longest},
        .states = activations_open(pipeline, arenas, ELEMENT_F32, decoder->hidden_size,
                                   setup->strategy.spill_states),
    };
}

void model_state_embed(struct model_state *model_state, struct arenas arenas)
{
    struct pipeline *pipeline = model_state->pipeline;
    struct cost cost = {.weights =
                            (double)(model_state->states.rows * model_state->states.held.columns)};
    pipeline->position.layer = NONE;
    phase_begin(pipeline, &arenas, "embedding", cost);
    for (struct block block = {0}; pipeline_next_block(pipeline, &block);) {
        int64_t first = block.starts[0], count = block_tokens(block);
        forward_embed(&model_state->forward, pipeline->samples->ids + first,
                      activations_window(&model_state->states, first, count));
        activations_store(&model_state->states, first, count);
    }
}

void model_state_advance(struct model_state *model_state, struct arenas arenas, int half)
{
    const struct quench_model *model = model_state->forward.model;
    const struct decoder_layer *layer = &model->decoder->layers[half / 2];
    model_state->pipeline->position.layer = half / 2;
    if (half % 2 && layer->router != NONE) {
        experts_cross(model_state, arenas, half);
        return;
    }
    struct branch branch =
        half % 2 ? branch_of_mlp(model, layer, &layer->dense) : branch_of_attention(model, layer);
    struct crossing mirror = {.model_state = model_state->reference, .branch = &branch};
    passes_cross(
        &(struct crossing){model_state, &branch, .mirror = mirror.model_state ? &mirror : NULL},
        arenas);
}

void model_state_run(struct model_state *model_state, struct arenas arenas)
{
    const struct worker *worker = &model_state->pipeline->worker;
    int halves = 2 * model_state->forward.decoder->layer_count;
    model_state_embed(model_state, arenas);
    for (int half = 0; half < halves && worker->status == QUENCH_OK; half++)
        model_state_advance(model_state, arenas, half);
    model_state->pipeline->position.layer = NONE;
}
