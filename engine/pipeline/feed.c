#include "engine/pipeline/feed.h"

#include "engine/convert/similarity.h"
#include "engine/pipeline/peak.h"
#include "engine/pipeline/phase.h"

int64_t crossing_tokens(const struct crossing *crossing)
{
    return crossing->selection ? crossing->selection->count : crossing->model_state->states.rows;
}

struct batch batch_open(const struct crossing *crossing, struct arenas *arenas)
{
    struct batch batch = {.crossing = crossing};
    if (crossing->selection) {
        batch.list.on_device = arenas_words(arenas, crossing->model_state->forward.capacity);
        batch.gates = arenas_words(arenas, crossing->model_state->forward.capacity);
    }
    return batch;
}

static bool next_chunk(struct batch *batch)
{
    const struct selection *selection = batch->crossing->selection;
    struct pipeline *pipeline = batch->crossing->model_state->pipeline;
    struct device *device = pipeline->worker.device;
    batch->first += batch->count;
    batch->count = min64(pipeline->capacity, selection->count - batch->first);
    if (batch->count == 0 || !phase_step(pipeline, batch->first, selection->count))
        return false;
    batch->list.tokens = selection->tokens + batch->first;
    batch->list.count = batch->count;
    device->upload(device, batch->list.on_device, batch->list.tokens, 4 * batch->count);
    device->upload(device, batch->gates, selection->gates + batch->first, 4 * batch->count);
    return true;
}

bool batch_next(struct batch *batch)
{
    if (batch->crossing->selection)
        return next_chunk(batch);
    if (!pipeline_next_block(batch->crossing->model_state->pipeline, &batch->block))
        return false;
    batch->first = batch->block.starts[0];
    batch->count = block_tokens(batch->block);
    return true;
}

int64_t batch_token(const struct batch *batch, int64_t row)
{
    const struct crossing *crossing = batch->crossing;
    if (!crossing->selection)
        return batch->first + row;
    return batch->list.tokens[row] + crossing->selection->normed->first_token -
           crossing->model_state->states.first_token;
}

/* Has the disk fetch the next chunk's rows while this one is being computed. */
static void expect_next_chunk(const struct batch *batch, const struct activations *activations)
{
    const struct selection *selection = batch->crossing->selection;
    int64_t next = batch->first + batch->count;
    activations_prefetch(activations, selection->tokens + next,
                         min64(batch->count, selection->count - next));
}

struct supply supply_open(const struct crossing *crossing, struct arenas *arenas,
                          const struct stage *stage)
{
    struct model_state *model_state = crossing->model_state;
    struct forward *forward = &model_state->forward;
    const struct selection *selection = crossing->selection;
    activations_count_transfers(selection ? selection->normed : &model_state->states, forward, 1);
    struct supply supply = {.crossing = crossing, .stage = stage};
    supply.norm = norm_open(forward, arenas, selection ? NONE : crossing->branch->input_norm);
    supply.normed = forward_buffer(forward, arenas, ELEMENT_BF16, forward->decoder->hidden_size);
    if (stage->input != INPUT_NORMED)
        supply.approach = approach_open(forward, arenas, crossing->branch, stage);
    return supply;
}

struct matrix supply_read(const struct supply *supply, const struct batch *batch, struct matrix out)
{
    const struct crossing *crossing = supply->crossing;
    bool is_normed = supply->stage->input == INPUT_NORMED;
    struct matrix normed = matrix_rows(supply->normed, 0, batch->count);
    if (crossing->selection) {
        struct buffer scales = is_normed ? batch->gates : (struct buffer){0};
        activations_gather(crossing->selection->normed, batch->list, scales, normed);
        expect_next_chunk(batch, crossing->selection->normed);
    } else {
        norm_apply(&supply->norm,
                   activations_load(&crossing->model_state->states, batch->first, batch->count),
                   normed);
    }
    if (is_normed)
        return normed;
    approach_apply(&supply->approach, normed, batch->block, batch->gates, out);
    return out;
}

static const struct activations *sums_of(const struct crossing *crossing)
{
    const struct selection *selection = crossing->selection;
    return selection && selection->sums ? selection->sums : &crossing->model_state->states;
}

struct outlet outlet_open(const struct crossing *crossing, struct arenas *arenas)
{
    struct forward *forward = &crossing->model_state->forward;
    const struct branch *branch = crossing->branch;
    activations_count_transfers(sums_of(crossing), forward, 2);
    struct outlet outlet = {
        .crossing = crossing,
        .projection = linear_open(forward, arenas, branch_last_stage(branch)->modules[0])};
    outlet.norm = norm_open(forward, arenas, branch->output_norm);
    if (crossing->selection || outlet.norm.width)
        outlet.projected = forward_buffer(forward, arenas, ELEMENT_F32, outlet.projection.rows);
    return outlet;
}

static void watch(const struct model_state *model_state, struct matrix rows)
{
    if (model_state->similarity)
        peak_watch(&model_state->pipeline->worker, rows, model_state->similarity->peak);
}

void outlet_write(const struct outlet *outlet, const struct batch *batch, struct matrix inner)
{
    const struct model_state *model_state = outlet->crossing->model_state;
    float scale = model_state->forward.decoder->residual_scale;
    struct matrix projected = matrix_rows(outlet->projected, 0, batch->count);
    watch(model_state, inner);
    if (batch->crossing->selection) {
        const struct activations *sums = sums_of(outlet->crossing);
        linear_scale(&outlet->projection, inner, scale, projected);
        watch(model_state, projected);
        activations_combine(sums, batch->list, projected);
        expect_next_chunk(batch, sums);
        return;
    }
    struct matrix states = activations_load(&model_state->states, batch->first, batch->count);
    if (outlet->norm.width) {
        linear_apply(&outlet->projection, inner, 0, projected);
        norm_accumulate(&outlet->norm, projected, states);
    } else {
        linear_accumulate(&outlet->projection, inner, scale, states);
    }
    watch(model_state, states);
    activations_store(&model_state->states, batch->first, batch->count);
}
