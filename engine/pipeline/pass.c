#include "engine/pipeline/pass.h"

#include <assert.h>
#include <stddef.h>

#include "engine/pipeline/phase.h"

int64_t pass_tokens(const struct pass *pass)
{
    return pass->expert ? pass->expert->count : pass->model->states[STATE_RESIDUAL].rows;
}

struct batch batch_open(const struct pass *pass, struct arenas *arenas)
{
    struct batch batch = {0};
    if (pass->expert) {
        batch.list.on_device = arenas_words(arenas, pass->model->forward.capacity);
        batch.gates = arenas_words(arenas, pass->model->forward.capacity);
    }
    return batch;
}

bool batch_next(const struct pass *pass, struct batch *batch)
{
    const struct expert_tokens *expert = pass->expert;
    struct pipeline *pipeline = pass->model->pipeline;
    struct device *device = pipeline->worker.device;
    if (!expert) {
        if (!pipeline_next_batch(pipeline, batch))
            return false;
        batch->ids +=
            pass->model->states[STATE_RESIDUAL].first_token - pipeline->partition.first_token;
        return true;
    }
    batch->first += batch->count;
    batch->count = min64(pipeline->capacity, expert->count - batch->first);
    if (batch->count == 0 || !phase_step(pipeline, batch->first, expert->count))
        return false;
    batch->list.tokens = expert->rows + batch->first;
    batch->list.count = batch->count;
    batch->list.place = expert->place + batch->first;
    device->upload(device, batch->list.on_device, batch->list.tokens, 4 * batch->count);
    device->upload(device, batch->gates, expert->gates + batch->first, 4 * batch->count);
    return true;
}

int64_t pass_token(const struct pass *pass, int64_t index)
{
    if (!pass->expert)
        return index;
    return pass->expert->rows[index] + pass->expert->all->input.first_token -
           pass->model->pipeline->partition.first_token;
}

/* The wanted operations and all that they depend on, but for the known ones. */
static op_set dependencies(const struct sublayer *sublayer, op_set wanted, op_set known)
{
    for (int i = sublayer->op_count - 1; i > 0; i--) {
        const struct op *op = &sublayer->ops[i];
        for (int k = 0; wanted & ~known & OP_BIT(i) && k < OP_MAX_INPUTS; k++)
            wanted |= OP_BIT(op->in[k]) | OP_BIT(op->into);
    }
    return wanted & ~known & ~OP_BIT(0);
}

static op_set given_values(struct runner_goal goal)
{
    return goal.given ? OP_BIT(goal.external) : 0;
}

/* What a load reads, or a store writes. */
static const struct activations *activations_of(const struct pass *pass, const struct op *op)
{
    if (!pass->expert)
        return &pass->model->states[op->state];
    return op->kind == OP_LOAD ? &pass->expert->all->input : &pass->expert->all->sums;
}

void runner_open(struct op_runner *runner, const struct pass *pass, struct arenas *arenas,
                 struct runner_goal goal)
{
    const struct sublayer *sublayer = &pass->sublayer;
    const struct forward *forward = &pass->model->forward;
    op_set stores = goal.finishes ? sublayer_ops(sublayer, OP_STORE) : 0;
    runner->pass = pass;
    runner->goal = goal;
    runner->opened = dependencies(sublayer, goal.values | stores, given_values(goal));
    runner->values[0] = (struct matrix){0};
    for (int i = 1; i < sublayer->op_count; i++) {
        const struct op *op = &sublayer->ops[i];
        bool has_memory = op->into || op->kind == OP_SLICE || op->kind == OP_STORE ||
                          (op->kind == OP_LOAD && !pass->expert);
        assert(i != goal.external || !has_memory);
        if (!(runner->opened & OP_BIT(i)))
            continue;
        if (!has_memory && i != goal.external)
            runner->values[i] =
                forward_buffer(forward, arenas, op->type, forward_width(forward, op));
        if (op->kind == OP_LOAD && pass->expert)
            activations_count_gather(activations_of(pass, op));
        else if (op->kind == OP_LOAD || op->kind == OP_STORE)
            activations_count_transfers(activations_of(pass, op), pass->expert ? 2 : 1);
        else if (op->kind != OP_SLICE)
            op_open(&runner->ops[i], forward, sublayer, i, arenas);
    }
}

void runner_begin(struct op_runner *runner, const struct batch *batch, struct matrix external)
{
    runner->batch = batch;
    runner->done = given_values(runner->goal);
    if (runner->goal.external)
        runner->values[runner->goal.external] = external;
}

/* Has the disk fetch an expert's next rows while these are being computed. */
static void prefetch(const struct op_runner *runner, const struct activations *activations)
{
    const struct expert_tokens *expert = runner->pass->expert;
    int64_t next = runner->batch->first + runner->batch->count;
    activations_prefetch(activations, expert->rows + next,
                         min64(runner->batch->count, expert->count - next));
}

static void load(struct op_runner *runner, int value)
{
    const struct batch *batch = runner->batch;
    const struct activations *from =
        activations_of(runner->pass, &runner->pass->sublayer.ops[value]);
    if (!runner->pass->expert) {
        runner->values[value] = activations_load(from, batch->first, batch->count);
        return;
    }
    /* Otherwise the gates come in behind the activation function. */
    struct buffer gates = runner->opened == OP_BIT(value) ? batch->gates : (struct buffer){0};
    activations_gather(from, batch->list, gates, runner->values[value]);
    prefetch(runner, from);
}

static void store(const struct op_runner *runner, const struct op *op)
{
    const struct pass *pass = runner->pass;
    const struct batch *batch = runner->batch;
    const struct activations *to = activations_of(pass, op);
    struct matrix rows = runner->values[op->in[0]];
    if (pass->model->peak && !pass->sublayer.ops[op->in[0]].by_position)
        peak_watch(to->worker, pass->model->peak, rows);
    if (pass->expert) {
        activations_combine(to, batch->list, rows);
        prefetch(runner, to);
        return;
    }
    struct matrix window = activations_window(to, batch->first, batch->count);
    if (window.data.address != rows.data.address)
        DEVICE_RUN(to->worker->device, convert, .out = window, .in = rows, .scale = 1);
    activations_store(to, batch->first, batch->count);
}

static void run_op(struct op_runner *runner, int value)
{
    const struct op *op = &runner->pass->sublayer.ops[value];
    struct matrix *out = &runner->values[value];
    if (op->into)
        *out = runner->values[op->into];
    out->rows = runner->batch->count;
    if (op->kind == OP_LOAD) {
        load(runner, value);
    } else if (op->kind == OP_STORE) {
        store(runner, op);
    } else if (op->kind == OP_SLICE) {
        *out = matrix_columns(runner->values[op->in[0]], op->first, op->width);
    } else {
        struct operands operands = {runner->batch, .out = *out};
        for (int i = 0; i < OP_MAX_INPUTS; i++)
            operands.in[i] = runner->values[op->in[i]];
        op_apply(&runner->ops[value], &operands);
    }
}

static void run(struct op_runner *runner, op_set wanted)
{
    op_set pending = dependencies(&runner->pass->sublayer, wanted, runner->done);
    assert(!(pending & ~runner->opened));
    runner->done |= pending;
    for (; pending; pending &= pending - 1)
        run_op(runner, __builtin_ctzll(pending));
}

struct matrix runner_value(struct op_runner *runner, int value)
{
    run(runner, OP_BIT(value));
    return runner->values[value];
}

void runner_finish(struct op_runner *runner)
{
    const struct model_state *model = runner->pass->model;
    for (struct stage stage = {0};
         model->peak && sublayer_next_stage(&runner->pass->sublayer, &stage);)
        if (stage.is_output)
            peak_watch(model->forward.worker, model->peak, runner_value(runner, stage.input));
    run(runner, sublayer_ops(&runner->pass->sublayer, OP_STORE));
}

void pass_forward(const struct pass *pass, struct arenas arenas, const struct stage *stage,
                  const struct activations *input)
{
    struct pipeline *pipeline = pass->model->pipeline;
    if (!sublayer_find(&pass->sublayer, OP_STORE))
        return;
    struct batch batch = batch_open(pass, &arenas);
    struct op_runner runner;
    runner_open(&runner, pass, &arenas,
                (struct runner_goal){.finishes = true, input ? stage->input : 0, input != NULL});
    if (input)
        activations_count_transfers(input, 1);
    phase_begin(pipeline, &arenas, pass->sublayer.layer == NONE ? "embedding" : "forward",
                phase_forward_cost(pipeline, pass_tokens(pass)));
    while (batch_next(pass, &batch)) {
        runner_begin(&runner, &batch,
                     input ? activations_load(input, batch.first, batch.count)
                           : (struct matrix){0});
        runner_finish(&runner);
    }
}
