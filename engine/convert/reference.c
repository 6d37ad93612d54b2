#include "engine/convert/reference.h"

#include "engine/convert/residual_error.h"

struct aim aim_open(const struct crossing *crossing, struct arenas *arenas,
                    const struct stage *stage, const struct cross_term *cross_term)
{
    struct forward *forward = &crossing->mirror->model_state->forward;
    struct aim aim = {crossing, cross_term, .supply = supply_open(crossing->mirror, arenas, stage)};
    if (stage->input != INPUT_NORMED)
        aim.original = forward_buffer(forward, arenas, ELEMENT_BF16, stage->width);
    aim.gap = forward_buffer(forward, arenas, ELEMENT_BF16, stage->width);
    double crossed_flops = 2 * (double)(cross_term->sums.rows * cross_term->sums.columns);
    forward->token_cost.flops_per_token += crossed_flops;
    if (!cross_term->of_output)
        return aim;
    if (crossing->selection) {
        aim.outlet.projection = linear_open(forward, arenas, stage->modules[0]);
        aim.shares = arenas_words(arenas, forward->capacity);
    } else {
        aim.outlet = outlet_open(crossing->mirror, arenas);
        forward->token_cost.flops_per_token += crossed_flops;
    }
    aim.miss = forward_buffer(forward, arenas, ELEMENT_F32, cross_term->sums.rows);
    aim.rounded_miss = forward_buffer(forward, arenas, ELEMENT_BF16, cross_term->sums.rows);
    return aim;
}

/* miss = the batch's part of what the states lacked of the original's before the block */
static void load_drift(const struct aim *aim, const struct batch *batch, struct matrix miss)
{
    const struct crossing *crossing = aim->crossing;
    const struct selection *selection = crossing->selection;
    struct device *device = crossing->model_state->forward.worker->device;
    if (selection) {
        device->upload(device, aim->shares, selection->shares + batch->first, 4 * batch->count);
        activations_gather(selection->drift, batch->list, aim->shares, miss);
        return;
    }
    struct matrix wanted =
        activations_load(&crossing->mirror->model_state->states, batch->first, batch->count);
    struct matrix found =
        activations_load(&crossing->model_state->states, batch->first, batch->count);
    residual_error_measure(crossing->model_state->forward.worker, miss, wanted, found);
}

/* E = (X - Z) W' + drift / the branch's multiplier. A norm after W would undo the second term. */
static struct matrix find_miss(const struct aim *aim, const struct batch *batch, struct matrix gap)
{
    const struct forward *forward = &aim->crossing->model_state->forward;
    float multiplier = forward->decoder->residual_scale;
    struct matrix miss = matrix_rows(aim->miss, 0, batch->count);
    struct matrix rounded = matrix_rows(aim->rounded_miss, 0, batch->count);
    struct linear projection = aim->outlet.projection;
    projection.bias = (struct buffer){0};
    if (aim->outlet.norm.width) {
        linear_scale(&projection, gap, multiplier, miss);
    } else {
        load_drift(aim, batch, miss);
        linear_accumulate(&projection, gap, multiplier, miss);
    }
    DEVICE_RUN(forward->worker->device, convert, .out = rounded, .in = miss,
               .scale = 1 / multiplier);
    return rounded;
}

void aim_add(const struct aim *aim, const struct batch *batch, struct matrix in)
{
    struct device *device = aim->crossing->model_state->forward.worker->device;
    struct matrix original =
        supply_read(&aim->supply, batch, matrix_rows(aim->original, 0, in.rows));
    struct matrix gap = matrix_rows(aim->gap, 0, in.rows);
    DEVICE_RUN(device, difference, .out = gap, .a = original, .b = in);
    if (!aim->cross_term->of_output) {
        DEVICE_RUN(device, cross, .out = aim->cross_term->sums, .a = in, .b = gap);
        return;
    }
    DEVICE_RUN(device, cross, .out = aim->cross_term->sums, .a = find_miss(aim, batch, gap),
               .b = in);
    if (!aim->crossing->selection)
        outlet_write(&aim->outlet, batch, original);
}
