#include "engine/pipeline/routing.h"

#include <string.h>

#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

static bool is_spilled(const struct moe *moe)
{
    const struct strategy *strategy = &moe->pass.model->pipeline->setup.strategy;
    return moe->pooled ? strategy->spill_pooled : strategy->spill_states;
}

/*
 * A card keeps recent rows for half as many tokens again as its experts have on average, if that is
 * a small share of all.
 */
struct activations moe_open_inputs(const struct moe *moe, struct arenas *arenas,
                                   enum expert_input which, int gathers)
{
    struct pipeline *pipeline = moe->pass.model->pipeline;
    const struct strategy *strategy = &pipeline->setup.strategy;
    int64_t share = strategy->inputs_on_device - (int)which * SHARES;
    struct activations inputs =
        activations_open(pipeline, arenas, ELEMENT_BF16, moe->op->width, moe->pooled,
                         is_spilled(moe) ? (int)min64(max64(share, 0), SHARES) : SHARES);
    int64_t each =
        3 * inputs.rows * moe->routing->active_count / (2 * (int64_t)moe->routing->expert_count);
    int64_t recent = each * max64(strategy->batch, 1);
    bool pays = gathers > 1 && 4 * each <= inputs.rows && recent <= inputs.rows - inputs.held.rows;
    if (pays && strategy->hold_weights)
        activations_keep_recent(&inputs, arenas, recent, gathers);
    return inputs;
}

struct moe moe_open(const struct pass *pass, struct arenas *arenas, struct moe_use use)
{
    struct moe moe = {*pass, &pass->sublayer.ops[sublayer_find(&pass->sublayer, OP_EXPERTS)],
                      &pass->model->decoder->routing, .pooled = use.pooled};
    struct pipeline *pipeline = pass->model->pipeline;
    const struct activations *state = &pass->model->states[moe.op->state];
    struct routed_tokens *all = &moe.all;
    int64_t active = moe.routing->active_count;
    all->input = use.room ? *use.room : moe_open_inputs(&moe, arenas, OWN_INPUT, use.gathers);
    all->sums = use.pooled
                    ? activations_open(pipeline, arenas, ELEMENT_F32, moe.op->width, true,
                                       strategy_share(&pipeline->setup.strategy, is_spilled(&moe)))
                    : *state;
    all->choices = ARENAS_HOST(arenas, struct expert_choice, active * all->input.rows);
    all->shared_gates = ARENAS_HOST(arenas, float, all->input.rows);
    moe.sorted = ARENAS_HOST(arenas, uint32_t, active * all->input.rows);
    moe.starts = ARENAS_HOST(arenas, int64_t, moe.routing->expert_count + 1);
    int64_t first = use.pooled ? state->first_token : 0;
    moe.own = (struct routed_tokens){activations_part(&all->input, first, state->rows), *state,
                                     all->choices + first * active, all->shared_gates + first};
    return moe;
}

enum { TABLE_COUNT = 3 };

/* Anything with a row for each of moe->all's tokens. */
struct token_table {
    struct location location;
    int64_t row_bytes;
};

static struct token_table table_at(const struct moe *moe, int index)
{
    const struct routed_tokens *all = &moe->all;
    return (const struct token_table[TABLE_COUNT]){
        {all->input.location, activations_row_bytes(&all->input)},
        {{.host = (char *)all->choices},
         moe->routing->active_count * (int64_t)sizeof(struct expert_choice)},
        {{.host = (char *)all->shared_gates}, sizeof(float)}}[index];
}

void moe_route(const struct moe *moe, struct arenas arenas, struct input_observer observer)
{
    const struct pass *pass = &moe->pass;
    struct pipeline *pipeline = pass->model->pipeline;
    const struct routed_tokens *own = &moe->own;
    const int *in = moe->op->in;
    struct op_runner runner;
    runner_open(
        &runner, pass, &arenas,
        (struct runner_goal){OP_BIT(in[0]) | OP_BIT(in[1]) | OP_BIT(in[2]), .external = in[0]});
    struct router router = router_open(&pass->model->forward, &arenas, moe->op);
    activations_count_transfers(&own->input, 1);
    phase_begin(pipeline, &arenas, "routing", phase_forward_cost(pipeline, pass_tokens(pass)));
    for (struct batch batch = {0}; batch_next(pass, &batch);) {
        runner_begin(&runner, &batch, activations_window(&own->input, batch.first, batch.count));
        struct matrix input = runner_value(&runner, in[0]), logits = runner_value(&runner, in[1]);
        router_apply(&router, batch.ids, logits, runner_value(&runner, in[2]),
                     own->choices + batch.first * moe->routing->active_count,
                     own->shared_gates + batch.first);
        if (observer.add)
            observer.add(observer.context, &batch, input);
        activations_store(&own->input, batch.first, batch.count);
    }
    worker_finish(&pipeline->worker);
    for (int64_t i = 0, live = moe_live_rows(moe, own); i < live && worker_ready(&pipeline->worker);
         i++)
        if (own->choices[i * moe->routing->active_count].expert < 0)
            trace_nan(pipeline, pass->sublayer.ops[in[1]].weights[0].index, i);
    for (int i = 0; moe->pooled && i < TABLE_COUNT; i++)
        collective_pool_rows(pipeline, table_at(moe, i).location, table_at(moe, i).row_bytes);
    moe_sort(moe);
}

/* A counting sort, from the back, which leaves each expert's tokens ascending. */
void moe_sort(const struct moe *moe)
{
    const struct expert_choice *choices = moe->all.choices;
    int64_t count = moe_live_rows(moe, &moe->all) * moe->routing->active_count;
    int experts = moe->routing->expert_count;
    if (!worker_ready(moe->all.input.worker))
        return;
    memset(moe->starts, 0, (size_t)(experts + 1) * sizeof *moe->starts);
    for (int64_t i = 0; i < count; i++)
        moe->starts[choices[i].expert]++;
    for (int i = 0; i < experts; i++)
        moe->starts[i + 1] += moe->starts[i];
    for (int64_t i = count - 1; i >= 0; i--)
        moe->sorted[--moe->starts[choices[i].expert]] = (uint32_t)i;
}

void moe_add_to_snapshot(const struct moe *moe, struct snapshot *snapshot)
{
    for (int i = 0; i < TABLE_COUNT; i++)
        snapshot_add_whole(snapshot, table_at(moe, i).location,
                           moe->all.input.rows * table_at(moe, i).row_bytes);
}

int64_t moe_live_rows(const struct moe *moe, const struct routed_tokens *tokens)
{
    const struct pipeline *pipeline = moe->pass.model->pipeline;
    int64_t live = pipeline_text_tokens(pipeline) - tokens->input.first_token;
    return pipeline->sink_samples_dropped ? max64(min64(live, tokens->input.rows), 0)
                                          : tokens->input.rows;
}

static double effective_count(const float *gates, int64_t count)
{
    double squares = 0, fourths = 0;
    for (int64_t i = 0; i < count; i++) {
        double square = (double)gates[i] * gates[i];
        squares += square;
        fourths += square * square;
    }
    return fourths > 0 ? squares * squares / fourths : 0;
}

void moe_select(const struct moe *moe, int expert, int64_t first, int64_t end,
                struct expert_tokens *chosen)
{
    const struct pipeline *pipeline = moe->pass.model->pipeline;
    const struct routed_tokens *all = chosen->all;
    int64_t each = expert == NONE ? 1 : moe->routing->active_count;
    if (!worker_ready(&pipeline->worker)) {
        chosen->count =
            expert == NONE ? end - first : (end - first) * each / moe->routing->expert_count;
        return;
    }
    chosen->count = chosen->sinks = 0;
    int64_t last = expert == NONE ? end : moe->starts[expert + 1];
    for (int64_t at = expert == NONE ? first : moe->starts[expert]; at < last; at++) {
        int64_t i = expert == NONE ? at : moe->sorted[at];
        if (i < first * each || i >= end * each)
            continue;
        chosen->rows[chosen->count] = (int32_t)(i / each);
        chosen->gates[chosen->count++] =
            expert == NONE ? all->shared_gates[i] : all->choices[i].gate;
        chosen->sinks += all->input.first_token + i / each >= pipeline_text_tokens(pipeline);
    }
    chosen->effective_count = effective_count(chosen->gates, chosen->count);
    if (expert == NONE && moe->pooled) { /* the whole team calibrates it together */
        chosen->effective_count =
            effective_count(moe->all.shared_gates, moe_live_rows(moe, &moe->all));
        chosen->sinks = pipeline_live_sink_samples(pipeline);
    }
}
