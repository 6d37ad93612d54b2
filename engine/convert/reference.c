#include "engine/convert/reference.h"

#include <stddef.h>

#include "engine/convert/residual_error.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/experts.h"
#include "engine/pipeline/phase.h"

/* Of activations with the rows of moe->all, those that an expert's `tokens` have. */
static struct activations rows_like(const struct activations *all,
                                    const struct routed_tokens *tokens)
{
    return activations_part(all, tokens->input.first_token - all->first_token, tokens->input.rows);
}

/* A token's experts share its residual's error in proportion to their gates squared. */
static void load_expert_share(const struct reference_pass *self, const struct batch *batch,
                              struct matrix out)
{
    const struct moe *moe = self->reference->moe;
    const struct routed_tokens *tokens = &self->routed;
    struct worker *worker = self->pass.model->forward.worker;
    int64_t active = moe->routing->active_count;
    float *shares = worker->host_staging;
    for (int64_t i = 0; i < batch->count; i++) {
        int64_t token = batch->list.tokens[i];
        float own = self->expert.gates[batch->first + i];
        float shared = moe->pass.sublayer.shared ? tokens->shared_gates[token] : 0,
              sum = shared * shared;
        for (int64_t at = token * active; at < (token + 1) * active; at++)
            sum += tokens->choices[at].gate * tokens->choices[at].gate;
        shares[i] = sum > 0 ? own * own / sum : 0;
    }
    worker->device->upload(worker->device, self->shares, shares, 4 * batch->count);
    struct activations errors = rows_like(&self->reference->residual_error, tokens);
    activations_gather(&errors, batch->list, self->shares, out);
}

/* Only then can a projection cancel the residual's error: a norm behind it would undo that. */
static bool adds_to_residual(const struct reference_pass *self, const struct op *projection)
{
    const struct op *target =
        self->pass.expert ? self->reference->moe->op : &self->pass.sublayer.ops[projection->into];
    return (target->kind == OP_LOAD || target->kind == OP_EXPERTS) &&
           target->state == STATE_RESIDUAL;
}

/* E = (X - Z) W' + the residual's error / the projection's scale */
static struct matrix output_error(struct reference_pass *self, const struct batch *batch,
                                  struct matrix input_error)
{
    struct worker *worker = self->pass.model->forward.worker;
    const struct op *op = &self->pass.sublayer.ops[self->stage->stage.first_op];
    const struct activations *found = &self->stage->pass->model->states[STATE_RESIDUAL];
    struct matrix error = matrix_rows(self->error, 0, batch->count);
    struct matrix rounded = matrix_rows(self->rounded_error, 0, batch->count);
    bool adds = adds_to_residual(self, op);
    if (adds && self->pass.expert)
        load_expert_share(self, batch, error);
    else if (adds)
        residual_error_measure(worker, error, runner_value(&self->runner, op->into),
                               activations_load(found, batch->first, batch->count));
    linear_apply(&self->projection, 0,
                 (struct matmul_op){error, input_error, .scale = op->scale, .accumulate = adds});
    DEVICE_RUN(worker->device, convert, .out = rounded, .in = error, .scale = 1 / op->scale);
    return rounded;
}

static void add_cross_term(void *context, const struct batch *batch, struct matrix in)
{
    struct reference_pass *self = context;
    struct device *device = self->pass.model->forward.worker->device;
    struct matrix input_error = matrix_rows(self->input_error, 0, in.rows),
                  sums = self->cross_term->sums;
    runner_begin(&self->runner, batch, (struct matrix){0});
    DEVICE_RUN(device, difference, .out = input_error,
               .a = runner_value(&self->runner, self->stage->stage.input), .b = in);
    in = rotator_apply(&self->rotator, in);
    if (!self->cross_term->of_output)
        rotator_overwrite(&self->rotator, input_error);
    if (self->cross_term->of_output)
        DEVICE_RUN(device, cross, .out = sums, .a = output_error(self, batch, input_error),
                   .b = in);
    else
        DEVICE_RUN(device, cross, .out = sums, .a = in, .b = input_error);
    if (self->runner.goal.finishes)
        runner_finish(&self->runner);
}

struct input_observer reference_pass_open(struct reference_pass *self, struct reference *reference,
                                          const struct stage_pass *stage,
                                          const struct cross_term *cross_term,
                                          struct arenas *arenas)
{
    const struct forward *forward = &reference->model.forward;
    const struct expert_tokens *expert = stage->pass->expert;
    self->reference = reference;
    self->stage = stage;
    self->cross_term = cross_term;
    self->pass =
        (struct pass){&reference->model, stage->pass->sublayer, expert ? &self->expert : NULL};
    if (expert) { /* the same tokens, with the original's inputs */
        self->routed = *expert->all;
        self->routed.input = rows_like(&reference->expert_input, expert->all);
        self->expert = *expert;
        self->expert.all = &self->routed;
    }
    bool finishes = cross_term->of_output && !expert;
    reference->finished |= finishes;
    runner_open(&self->runner, &self->pass, arenas,
                (struct runner_goal){OP_BIT(stage->stage.input), .finishes = finishes});
    self->input_error = forward_buffer(forward, arenas, ELEMENT_BF16, stage->stage.width);
    self->rotator = rotator_open(stage->pass->model, arenas, stage->stage.width);
    arenas->worker->cost.flops_per_token +=
        (finishes ? 4 : 2) * (double)(cross_term->sums.rows * cross_term->sums.columns);
    if (cross_term->of_output) {
        self->projection = expert
                               ? linear_open(forward, arenas, stage->stage.modules[0], ELEMENT_BF16)
                               : self->runner.ops[stage->stage.first_op].linears[0];
        self->projection.bias = (struct buffer){0};
        if (expert && reference->residual_error.rows)
            activations_count_gather(&reference->residual_error);
        self->shares = arenas_words(arenas, expert ? forward->capacity : 0);
        self->error = forward_buffer(forward, arenas, ELEMENT_F32, cross_term->sums.rows);
        self->rounded_error = forward_buffer(forward, arenas, ELEMENT_BF16, cross_term->sums.rows);
    }
    return (struct input_observer){add_cross_term, self};
}

void reference_open_experts(struct reference *reference, const struct moe *moe,
                            struct arenas *arenas)
{
    reference->moe = moe;
    reference->expert_input = moe_open_inputs(moe, arenas, ORIGINAL_INPUT, 2);
    reference->residual_error = moe->op->state == STATE_RESIDUAL
                                    ? moe_open_inputs(moe, arenas, RESIDUAL_ERROR, 1)
                                    : (struct activations){0};
}

static void keep_expert_inputs(const struct reference *reference, const struct pass *pass,
                               struct arenas arenas)
{
    const struct moe *moe = reference->moe;
    struct pipeline *pipeline = pass->model->pipeline;
    struct activations inputs = rows_like(&reference->expert_input, &moe->own);
    struct activations errors = rows_like(&reference->residual_error, &moe->own);
    struct op_runner runner;
    runner_open(&runner, pass, &arenas,
                (struct runner_goal){OP_BIT(moe->op->in[0]), .external = moe->op->in[0]});
    activations_count_transfers(&moe->own.sums, 1);
    activations_count_transfers(&inputs, reference->residual_error.rows ? 2 : 1);
    phase_begin(pipeline, &arenas, "routing", phase_forward_cost(pipeline, pass_tokens(pass)));
    for (struct batch batch = {0}; batch_next(pass, &batch);) {
        int64_t first = batch.first, count = batch.count;
        runner_begin(&runner, &batch, activations_window(&inputs, first, count));
        runner_value(&runner, moe->op->in[0]);
        activations_store(&inputs, first, count);
        if (!reference->residual_error.rows)
            continue;
        residual_error_measure(
            &pipeline->worker, activations_window(&errors, first, count),
            activations_load(&reference->model.states[STATE_RESIDUAL], first, count),
            activations_load(&moe->own.sums, first, count));
        activations_store(&errors, first, count);
    }
}

void reference_run_experts(struct reference *reference, struct arenas arenas)
{
    struct pass pass = {&reference->model, .sublayer = reference->moe->pass.sublayer};
    const struct activations *pooled[] = {&reference->expert_input, &reference->residual_error};
    keep_expert_inputs(reference, &pass, arenas);
    for (int i = 0; reference->moe->pooled && i < COUNT_OF(pooled); i++)
        collective_pool_rows(pass.model->pipeline, pooled[i]->location,
                             activations_row_bytes(pooled[i]));
    /* Routing writes the same inputs once more, and each expert gathers them only once. */
    struct activations inputs = rows_like(&reference->expert_input, &reference->moe->own);
    inputs.recent.rows = 0;
    experts_run(&pass, arenas, NULL, &inputs);
}

void reference_finish(struct reference *reference, struct arenas arenas, int sublayer)
{
    struct pass pass = {&reference->model,
                        .sublayer = reference->model.decoder->sublayers[sublayer]};
    if (!reference->finished)
        pass_forward(&pass, arenas, NULL, NULL);
    reference->finished = false;
}
