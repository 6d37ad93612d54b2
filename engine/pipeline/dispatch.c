#include "engine/pipeline/dispatch.h"

#include <stddef.h>

#include "engine/convert/conversion.h"
#include "engine/convert/residual_error.h"
#include "engine/convert/similarity.h"
#include "engine/convert/sinks.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

static struct activations open_activations(const struct dispatch *dispatch, struct arenas *arenas,
                                           enum element type)
{
    struct pipeline *pipeline = dispatch->model_state->pipeline;
    const struct strategy *strategy = &pipeline->setup.strategy;
    int64_t width = dispatch->model_state->states.held.columns;
    return dispatch->pooled
               ? activations_open_pooled(pipeline, arenas, type, width, strategy->spill_pooled)
               : activations_open(pipeline, arenas, type, width, strategy->spill_states);
}

static struct routed own_part(const struct dispatch *dispatch)
{
    const struct activations *states = &dispatch->model_state->states;
    const struct routed *all = &dispatch->all;
    int64_t first = states->first_token - all->normed.first_token;
    return (struct routed){
        .normed = activations_part(&all->normed, first, states->rows),
        .sums = *states,
        .choices = all->choices + first * dispatch->routing->active_count,
        .shared_gates = all->shared_gates + first,
        .reference_normed = activations_part(&all->reference_normed, first, states->rows),
        .drift = activations_part(&all->drift, first, states->rows),
    };
}

struct dispatch dispatch_open(struct model_state *model_state, struct arenas *arenas, int layer,
                              bool has_prior)
{
    struct pipeline *pipeline = model_state->pipeline;
    const struct decoder *decoder = model_state->forward.decoder;
    struct dispatch dispatch = {model_state, &decoder->layers[layer], &decoder->routing,
                                .pooled = model_state->conversion && pipeline->team->size > 1,
                                .has_prior = has_prior};
    struct routed *all = &dispatch.all;
    all->normed = open_activations(&dispatch, arenas, ELEMENT_BF16);
    all->sums =
        dispatch.pooled ? open_activations(&dispatch, arenas, ELEMENT_F32) : model_state->states;
    all->choices =
        ARENAS_HOST(arenas, struct choice, decoder->routing.active_count * all->normed.rows);
    all->shared_gates = ARENAS_HOST(arenas, float, all->normed.rows);
    if (has_prior && conversion_weighs(model_state->conversion))
        dispatch.prior = hessian_open_diagonal(arenas, decoder->hidden_size, pipeline->capacity);
    else if (has_prior)
        dispatch.prior = hessian_open(arenas, decoder->hidden_size, pipeline->capacity);
    if (model_state->reference) {
        all->reference_normed = open_activations(&dispatch, arenas, ELEMENT_BF16);
        all->drift = open_activations(&dispatch, arenas, ELEMENT_BF16);
    }
    dispatch.own = own_part(&dispatch);
    return dispatch;
}

static void route(struct dispatch *dispatch, struct arenas arenas)
{
    struct model_state *model_state = dispatch->model_state;
    struct pipeline *pipeline = model_state->pipeline;
    struct forward *forward = &model_state->forward;
    const struct routed *own = &dispatch->own;
    int64_t width = forward->decoder->hidden_size;
    struct norm norm = norm_open(forward, &arenas, dispatch->layer->mlp_norm);
    struct matrix exact = forward_buffer(forward, &arenas, ELEMENT_F32, width);
    struct router router = router_open(forward, &arenas, dispatch->layer);
    activations_count_transfers(&model_state->states, forward, 1);
    activations_count_transfers(&own->normed, forward, 1);
    forward->token_cost.flops_per_token += (double)(dispatch->prior.sums.rows * width);
    phase_begin(pipeline, &arenas, "routing",
                phase_forward_cost(forward, model_state->states.rows));
    for (struct block block = {0}; pipeline_next_block(pipeline, &block);) {
        int64_t first = block.starts[0], count = block_tokens(block);
        struct matrix in = matrix_rows(exact, 0, count);
        struct matrix normed = activations_window(&own->normed, first, count);
        norm_apply(&norm, activations_load(&model_state->states, first, count), in);
        DEVICE_RUN(pipeline->worker.device, convert, .out = normed, .in = in, .scale = 1);
        int64_t bad_row =
            router_apply(&router, in, own->choices + first * dispatch->routing->active_count,
                         own->shared_gates + first);
        if (bad_row < 0 && dispatch->has_prior)
            bad_row = hessian_add(&dispatch->prior, normed);
        if (bad_row >= 0)
            trace_nan(pipeline, dispatch->layer->router, first + bad_row);
        activations_store(&own->normed, first, count);
    }
}

static void keep_reference(const struct dispatch *dispatch, struct arenas arenas)
{
    struct model_state *model_state = dispatch->model_state, *reference = model_state->reference;
    struct pipeline *pipeline = model_state->pipeline;
    struct forward *forward = &reference->forward;
    const struct routed *own = &dispatch->own;
    struct norm norm = norm_open(forward, &arenas, dispatch->layer->mlp_norm);
    activations_count_transfers(&model_state->states, forward, 3);
    phase_begin(pipeline, &arenas, "routing",
                phase_forward_cost(forward, model_state->states.rows));
    for (struct block block = {0}; pipeline_next_block(pipeline, &block);) {
        int64_t first = block.starts[0], count = block_tokens(block);
        struct matrix wanted = activations_load(&reference->states, first, count);
        norm_apply(&norm, wanted, activations_window(&own->reference_normed, first, count));
        residual_error_measure(&pipeline->worker, activations_window(&own->drift, first, count),
                               wanted, activations_load(&model_state->states, first, count));
        activations_store(&own->reference_normed, first, count);
        activations_store(&own->drift, first, count);
    }
}

/* Anything with a row for each token. */
struct table {
    struct location location;
    int64_t row_bytes;
};

static struct table table_of(const struct activations *activations)
{
    return (struct table){activations_location(activations), activations_row_bytes(activations)};
}

static struct table choices_of(const struct dispatch *dispatch)
{
    return (struct table){{.host = (char *)dispatch->all.choices},
                          dispatch->routing->active_count * (int64_t)sizeof(struct choice)};
}

static struct table shared_gates_of(const struct dispatch *dispatch)
{
    return (struct table){{.host = (char *)dispatch->all.shared_gates}, sizeof(float)};
}

void dispatch_route(struct dispatch *dispatch, struct arenas arenas)
{
    struct pipeline *pipeline = dispatch->model_state->pipeline;
    const struct routed *all = &dispatch->all;
    route(dispatch, arenas);
    if (dispatch->model_state->reference)
        keep_reference(dispatch, arenas);
    if (!dispatch->pooled)
        return;
    if (dispatch->has_prior)
        collective_sum_hessian(pipeline, &dispatch->prior);
    const struct table tables[] = {table_of(&all->normed), choices_of(dispatch),
                                   shared_gates_of(dispatch), table_of(&all->reference_normed),
                                   table_of(&all->drift)};
    for (int i = 0; i < COUNT_OF(tables); i++)
        collective_pool_rows(pipeline, tables[i].location, tables[i].row_bytes);
}

void dispatch_clear_sums(const struct dispatch *dispatch)
{
    const struct activations *sums = &dispatch->all.sums;
    struct worker *worker = sums->worker;
    if (!dispatch->pooled || !worker_ready(worker))
        return;
    worker->device->clear(worker->device, sums->held.data,
                          sums->held.rows * activations_row_bytes(sums));
    for (int64_t first = 0; first < sums->rows; first += sums->held.rows)
        activations_store(sums, first, min64(sums->held.rows, sums->rows - first));
}

void dispatch_collect_sums(const struct dispatch *dispatch)
{
    const struct activations *states = &dispatch->model_state->states;
    if (dispatch->pooled)
        collective_add_rows(dispatch->model_state->pipeline,
                            activations_location(&dispatch->all.sums), activations_location(states),
                            activations_row_bytes(states));
}

struct snapshot dispatch_snapshot(const struct dispatch *dispatch, int half)
{
    const struct model_state *model_state = dispatch->model_state;
    const struct routed *all = &dispatch->all;
    int64_t width = all->normed.held.columns;
    struct snapshot snapshot = {.pipeline = model_state->pipeline, .waypoint.half = half};
    snapshot_add_activations(&snapshot, &model_state->states);
    const struct table tables[] = {table_of(&all->normed), choices_of(dispatch),
                                   shared_gates_of(dispatch)};
    for (int i = 0; i < COUNT_OF(tables); i++)
        snapshot_add_whole(&snapshot, tables[i].location, all->normed.rows * tables[i].row_bytes);
    if (dispatch->prior.sums.rows)
        snapshot_add_whole(&snapshot, (struct location){.device = dispatch->prior.sums.data},
                           hessian_bytes(width));
    snapshot_add_whole(&snapshot, (struct location){.host = (char *)dispatch->prior.diagonal},
                       width * (int64_t)sizeof(float));
    if (model_state->reference) {
        snapshot_add_activations(&snapshot, &model_state->reference->states);
        snapshot_add_activations(&snapshot, &all->reference_normed);
        snapshot_add_activations(&snapshot, &all->drift);
    }
    if (model_state->similarity)
        similarity_add_to_snapshot(model_state->similarity, &snapshot);
    sinks_add_to_snapshot(&snapshot);
    return snapshot;
}
