#include "engine/pipeline/dispatch.h"

#include <stddef.h>

#include "engine/pipeline/blame.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/conversion.h"
#include "engine/pipeline/drift.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/similarity.h"
#include "engine/pipeline/sinks.h"

static struct stream open_stream(const struct dispatch *dispatch, struct room *room,
                                 enum element type)
{
    struct pipeline *pipeline = dispatch->track->pipeline;
    const struct strategy *strategy = &pipeline->setup.strategy;
    int64_t width = dispatch->track->states.held.columns;
    return dispatch->pooled
               ? stream_open_pooled(pipeline, room, type, width, strategy->spill_pooled)
               : stream_open(pipeline, room, type, width, strategy->spill_states);
}

static struct routed own_part(const struct dispatch *dispatch)
{
    const struct stream *states = &dispatch->track->states;
    const struct routed *all = &dispatch->all;
    int64_t first = states->first_token - all->normed.first_token;
    return (struct routed){
        .normed = stream_part(&all->normed, first, states->rows),
        .sums = *states,
        .choices = all->choices + first * dispatch->routing->active_count,
        .shared_gates = all->shared_gates + first,
        .reference_normed = stream_part(&all->reference_normed, first, states->rows),
        .drift = stream_part(&all->drift, first, states->rows),
    };
}

struct dispatch dispatch_open(struct track *track, struct room *room, int layer, bool has_prior)
{
    struct pipeline *pipeline = track->pipeline;
    const struct decoder *decoder = track->forward.decoder;
    struct dispatch dispatch = {track, &decoder->layers[layer], &decoder->routing,
                                .pooled = track->conversion && pipeline->team->size > 1,
                                .has_prior = has_prior};
    struct routed *all = &dispatch.all;
    all->normed = open_stream(&dispatch, room, ELEMENT_BF16);
    all->sums = dispatch.pooled ? open_stream(&dispatch, room, ELEMENT_F32) : track->states;
    all->choices = ROOM_HOST(room, struct choice, decoder->routing.active_count * all->normed.rows);
    all->shared_gates = ROOM_HOST(room, float, all->normed.rows);
    if (has_prior && conversion_weighs(track->conversion))
        dispatch.prior = hessian_open_diagonal(room, decoder->hidden_size, pipeline->capacity);
    else if (has_prior)
        dispatch.prior = hessian_open(room, decoder->hidden_size, pipeline->capacity);
    if (track->reference) {
        all->reference_normed = open_stream(&dispatch, room, ELEMENT_BF16);
        all->drift = open_stream(&dispatch, room, ELEMENT_BF16);
    }
    dispatch.own = own_part(&dispatch);
    return dispatch;
}

static void route(struct dispatch *dispatch, struct room room)
{
    struct track *track = dispatch->track;
    struct pipeline *pipeline = track->pipeline;
    struct forward *forward = &track->forward;
    const struct routed *own = &dispatch->own;
    int64_t width = forward->decoder->hidden_size;
    struct norm norm = norm_open(forward, &room, dispatch->layer->mlp_norm);
    struct matrix exact = forward_activations(forward, &room, ELEMENT_F32, width);
    struct router router = router_open(forward, &room, dispatch->layer);
    stream_tally(&track->states, forward, 1);
    stream_tally(&own->normed, forward, 1);
    forward->tally.flops_per_token += (double)(dispatch->prior.sums.rows * width);
    phase_begin(pipeline, &room, "routing", phase_forward_cost(forward, track->states.rows));
    for (struct block block = {0}; pipeline_next_block(pipeline, &block);) {
        int64_t first = block.starts[0], count = block_tokens(block);
        struct matrix in = matrix_rows(exact, 0, count);
        struct matrix normed = stream_place(&own->normed, first, count);
        norm_apply(&norm, stream_load(&track->states, first, count), in);
        DEVICE_RUN(pipeline->worker.device, convert, .out = normed, .in = in, .scale = 1);
        int64_t bad_row =
            router_apply(&router, in, own->choices + first * dispatch->routing->active_count,
                         own->shared_gates + first);
        if (bad_row < 0 && dispatch->has_prior)
            bad_row = hessian_add(&dispatch->prior, normed);
        if (bad_row >= 0)
            blame_non_finite(pipeline, dispatch->layer->router, first + bad_row);
        stream_store(&own->normed, first, count);
    }
}

static void keep_reference(const struct dispatch *dispatch, struct room room)
{
    struct track *track = dispatch->track, *reference = track->reference;
    struct pipeline *pipeline = track->pipeline;
    struct forward *forward = &reference->forward;
    const struct routed *own = &dispatch->own;
    struct norm norm = norm_open(forward, &room, dispatch->layer->mlp_norm);
    stream_tally(&track->states, forward, 3);
    phase_begin(pipeline, &room, "routing", phase_forward_cost(forward, track->states.rows));
    for (struct block block = {0}; pipeline_next_block(pipeline, &block);) {
        int64_t first = block.starts[0], count = block_tokens(block);
        struct matrix wanted = stream_load(&reference->states, first, count);
        norm_apply(&norm, wanted, stream_place(&own->reference_normed, first, count));
        drift_measure(&pipeline->worker, stream_place(&own->drift, first, count), wanted,
                      stream_load(&track->states, first, count));
        stream_store(&own->reference_normed, first, count);
        stream_store(&own->drift, first, count);
    }
}

/* Anything with a row for each token. */
struct table {
    struct place place;
    int64_t row_bytes;
};

static struct table table_of(const struct stream *stream)
{
    return (struct table){stream_bytes(stream), stream_row_bytes(stream)};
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

void dispatch_route(struct dispatch *dispatch, struct room room)
{
    struct pipeline *pipeline = dispatch->track->pipeline;
    const struct routed *all = &dispatch->all;
    route(dispatch, room);
    if (dispatch->track->reference)
        keep_reference(dispatch, room);
    if (!dispatch->pooled)
        return;
    if (dispatch->has_prior)
        collective_sum_hessian(pipeline, &dispatch->prior);
    const struct table tables[] = {table_of(&all->normed), choices_of(dispatch),
                                   shared_gates_of(dispatch), table_of(&all->reference_normed),
                                   table_of(&all->drift)};
    for (int i = 0; i < COUNT_OF(tables); i++)
        collective_pool_rows(pipeline, tables[i].place, tables[i].row_bytes);
}

void dispatch_clear_sums(const struct dispatch *dispatch)
{
    const struct stream *sums = &dispatch->all.sums;
    struct worker *worker = sums->worker;
    if (!dispatch->pooled || !worker_ready(worker))
        return;
    worker->device->clear(worker->device, sums->held.data,
                          sums->held.rows * stream_row_bytes(sums));
    for (int64_t first = 0; first < sums->rows; first += sums->held.rows)
        stream_store(sums, first, min64(sums->held.rows, sums->rows - first));
}

void dispatch_collect_sums(const struct dispatch *dispatch)
{
    const struct stream *states = &dispatch->track->states;
    if (dispatch->pooled)
        collective_add_rows(dispatch->track->pipeline, stream_bytes(&dispatch->all.sums),
                            stream_bytes(states), stream_row_bytes(states));
}

struct snapshot dispatch_snapshot(const struct dispatch *dispatch, int half)
{
    const struct track *track = dispatch->track;
    const struct routed *all = &dispatch->all;
    int64_t width = all->normed.held.columns;
    struct snapshot snapshot = {.pipeline = track->pipeline, .waypoint.half = half};
    snapshot_add_stream(&snapshot, &track->states);
    const struct table tables[] = {table_of(&all->normed), choices_of(dispatch),
                                   shared_gates_of(dispatch)};
    for (int i = 0; i < COUNT_OF(tables); i++)
        snapshot_add_whole(&snapshot, tables[i].place, all->normed.rows * tables[i].row_bytes);
    if (dispatch->prior.sums.rows)
        snapshot_add_whole(&snapshot, (struct place){.device = dispatch->prior.sums.data},
                           hessian_bytes(width));
    snapshot_add_whole(&snapshot, (struct place){.host = (char *)dispatch->prior.diagonal},
                       width * (int64_t)sizeof(float));
    if (track->reference) {
        snapshot_add_stream(&snapshot, &track->reference->states);
        snapshot_add_stream(&snapshot, &all->reference_normed);
        snapshot_add_stream(&snapshot, &all->drift);
    }
    if (track->similarity)
        similarity_add_to_snapshot(track->similarity, &snapshot);
    sinks_add_to_snapshot(&snapshot);
    return snapshot;
}
