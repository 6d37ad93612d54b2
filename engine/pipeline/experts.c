#include "engine/pipeline/experts.h"

#include <stddef.h>

#include "engine/pipeline/balancer.h"
#include "engine/pipeline/dispatch.h"
#include "engine/pipeline/passes.h"

struct block_of_experts {
    struct dispatch dispatch;
    struct pipeline *pipeline;
    struct lot *lots; /* by expert */
    /* Room for as many entries as there are tokens, which a squad's selections share: */
    int32_t *tokens;
    float *gates, *shares;
};

/* A token's experts share its drift in proportion to their gates squared. */
static void share_drift(const struct dispatch *dispatch, const struct routed *routed,
                        const struct selection *selection)
{
    int active = dispatch->routing->active_count;
    for (int64_t i = 0; i < selection->count; i++) {
        int64_t token = selection->tokens[i];
        float shared = dispatch->layer->dense.down == NONE ? 0 : routed->shared_gates[token];
        float sum = shared * shared;
        for (int64_t at = token * active; at < (token + 1) * active; at++)
            sum += routed->choices[at].gate * routed->choices[at].gate;
        selection->shares[i] = sum > 0 ? selection->gates[i] * selection->gates[i] / sum : 0;
    }
}

static void select_token(struct selection *selection, int64_t token, float gate)
{
    selection->tokens[selection->count] = (int32_t)token;
    selection->gates[selection->count++] = gate;
}

static double effective_tokens(const float *gates, int64_t count)
{
    double squares = 0, fourths = 0;
    for (int64_t i = 0; i < count; i++) {
        double square = (double)gates[i] * gates[i];
        squares += square;
        fourths += square * square;
    }
    return fourths > 0 ? squares * squares / fourths : 0;
}

/* The shared expert, NONE, is crossed by the whole team, each worker with its own tokens. */
static const struct routed *input_of(const struct dispatch *dispatch, int expert)
{
    return expert == NONE ? &dispatch->own : &dispatch->all;
}

/* How many of the run's tokens, from its first on, are still in the walk. */
static int64_t live_rows(const struct block_of_experts *block, const struct routed *routed)
{
    if (!block->pipeline->openers_retired)
        return routed->normed.rows;
    int64_t live = pipeline_text_tokens(block->pipeline) - routed->normed.first_token;
    return max64(min64(live, routed->normed.rows), 0);
}

static int64_t count_openers(const struct pipeline *pipeline, const struct selection *selection)
{
    if (!selection->routed)
        return pipeline_live_openers(pipeline);
    int64_t count = 0;
    for (int64_t i = 0; i < selection->count; i++)
        count +=
            selection->normed->first_token + selection->tokens[i] >= pipeline_text_tokens(pipeline);
    return count;
}

/* `taken` entries of the block's room belong to other selections. */
static struct selection select_tokens(const struct block_of_experts *block, int expert,
                                      int64_t taken)
{
    const struct dispatch *dispatch = &block->dispatch;
    const struct routed *routed = input_of(dispatch, expert);
    int64_t tokens = live_rows(block, routed), active = dispatch->routing->active_count;
    struct selection selection = {.normed = &routed->normed,
                                  .sums = &routed->sums,
                                  .routed = expert != NONE,
                                  .drift = &routed->drift};
    selection.prior = selection.routed && dispatch->has_prior ? &dispatch->prior : NULL;
    if (pipeline_counting(block->pipeline)) {
        selection.count =
            selection.routed ? tokens * active / dispatch->routing->expert_count : tokens;
        return selection;
    }
    selection.tokens = block->tokens + taken;
    selection.gates = block->gates + taken;
    for (int64_t token = 0; !selection.routed && token < tokens; token++)
        select_token(&selection, token, routed->shared_gates[token]);
    for (int64_t i = 0; selection.routed && i < tokens * active; i++)
        if (routed->choices[i].expert == expert)
            select_token(&selection, i / active, routed->choices[i].gate);
    selection.effective_tokens =
        selection.routed
            ? effective_tokens(selection.gates, selection.count)
            : effective_tokens(dispatch->all.shared_gates, live_rows(block, &dispatch->all));
    selection.openers = count_openers(block->pipeline, &selection);
    if (dispatch->model_state->reference) {
        selection.shares = block->shares + taken;
        share_drift(dispatch, routed, &selection);
    }
    return selection;
}

static void cross_squad(const struct block_of_experts *block, struct arenas arenas,
                        const int *experts, int count)
{
    struct model_state *model_state = block->dispatch.model_state;
    const struct decoder_layer *layer = block->dispatch.layer;
    if (block->pipeline->worker.status != QUENCH_OK)
        return;
    struct branch branches[MOST_BATCHED];
    struct selection selections[MOST_BATCHED], mirrored[MOST_BATCHED];
    struct crossing squad[MOST_BATCHED], mirrors[MOST_BATCHED];
    for (int64_t i = 0, taken = 0; i < count; taken += selections[i++].count) {
        branches[i] =
            branch_of_mlp(model_state->forward.model, layer,
                          experts[i] == NONE ? &layer->dense : &layer->experts[experts[i]]);
        mirrored[i] = selections[i] = select_tokens(block, experts[i], taken);
        mirrored[i].normed = &input_of(&block->dispatch, experts[i])->reference_normed;
        mirrors[i] = (struct crossing){model_state->reference, &branches[i], &mirrored[i], NULL};
        squad[i] = (struct crossing){model_state, &branches[i], &selections[i],
                                     model_state->reference ? &mirrors[i] : NULL};
    }
    block->pipeline->position.expert = experts[0];
    passes_cross_squad(squad, count, arenas);
    block->pipeline->position.expert = NONE;
}

static bool need_the_same(const struct dispatch *dispatch, int one, int other)
{
    const struct conversion *conversion = dispatch->model_state->conversion;
    const struct feed_forward *experts = dispatch->layer->experts, *a = &experts[one],
                              *b = &experts[other];
    return conversion_pending(conversion, a->gate) == conversion_pending(conversion, b->gate) &&
           conversion_pending(conversion, a->up) == conversion_pending(conversion, b->up) &&
           conversion_pending(conversion, a->down) == conversion_pending(conversion, b->down) &&
           conversion_pending(conversion, a->gate_up) == conversion_pending(conversion, b->gate_up);
}

static int largest_squad(const struct block_of_experts *block)
{
    return (int)min64(max64(block->pipeline->setup.strategy.batch, 1),
                      block->dispatch.routing->expert_count);
}

/* A full squad stands for each run of like experts. This keeps a plan to milliseconds. */
static void count_routed(const struct block_of_experts *block, struct arenas arenas, int first)
{
    const struct dispatch *dispatch = &block->dispatch;
    int workers = dispatch->pooled ? block->pipeline->team->size : 1, size = largest_squad(block);
    for (int end = first; first < dispatch->routing->expert_count; first = end) {
        int experts[MOST_BATCHED];
        for (int i = 0; i < MOST_BATCHED; i++)
            experts[i] = first;
        while (end < dispatch->routing->expert_count && need_the_same(dispatch, first, end))
            end++;
        block->pipeline->repeats = (double)(end - first) / (workers * size);
        cross_squad(block, arenas, experts, size);
    }
    block->pipeline->repeats = 1;
}

static void deal(const struct block_of_experts *block)
{
    const struct dispatch *dispatch = &block->dispatch;
    const struct team *team = block->pipeline->team;
    for (int i = 0; i < dispatch->routing->expert_count; i++)
        block->lots[i] = (struct lot){.expert = i, .worker = team->rank};
    for (int64_t i = 0; i < live_rows(block, &dispatch->all) * dispatch->routing->active_count; i++)
        block->lots[dispatch->all.choices[i].expert].tokens++;
    if (dispatch->pooled)
        deal_experts(dispatch->model_state->conversion, dispatch->layer, block->lots, team->size);
}

/* This worker's next experts, from *next on, as many as can go together. 0 after the last. */
static int form_squad(const struct block_of_experts *block, int *next, int *experts)
{
    const struct dispatch *dispatch = &block->dispatch;
    int count = 0;
    int64_t tokens = 0;
    for (; *next < dispatch->routing->expert_count && count < largest_squad(block); ++*next) {
        const struct lot *lot = &block->lots[*next];
        if (lot->worker != block->pipeline->team->rank)
            continue;
        tokens += lot->tokens;
        if (count &&
            (tokens > dispatch->all.normed.rows || !need_the_same(dispatch, experts[0], *next)))
            break;
        experts[count++] = *next;
    }
    return count;
}

/* A team's workers are never all between the same two experts, so only one alone offers these. */
static void offer(const struct dispatch *dispatch, struct snapshot *snapshot, int experts_done)
{
    snapshot->waypoint.expert = experts_done;
    if (dispatch->has_prior && !dispatch->pooled)
        conversion_offer(dispatch->model_state->conversion, snapshot);
}

static void cross_routed(const struct block_of_experts *block, struct arenas arenas, int first,
                         struct snapshot *snapshot)
{
    const struct dispatch *dispatch = &block->dispatch;
    struct pipeline *pipeline = block->pipeline;
    dispatch_clear_sums(dispatch);
    pipeline->independent = dispatch->pooled;
    if (pipeline_counting(pipeline)) {
        count_routed(block, arenas, first);
        offer(dispatch, snapshot, first);
    } else if (worker_ready(&pipeline->worker)) {
        int experts[MOST_BATCHED];
        deal(block);
        for (int next = first, count; (count = form_squad(block, &next, experts));) {
            cross_squad(block, arenas, experts, count);
            offer(dispatch, snapshot, next);
        }
    }
    pipeline->independent = false;
    dispatch_collect_sums(dispatch);
}

static bool needs_prior(const struct model_state *model_state, const struct decoder_layer *layer)
{
    const struct conversion *conversion = model_state->conversion;
    for (int i = 0; conversion && i < model_state->forward.decoder->routing.expert_count; i++) {
        const struct feed_forward *expert = &layer->experts[i];
        if (conversion_pending(conversion, expert->gate) ||
            conversion_pending(conversion, expert->up) ||
            conversion_pending(conversion, expert->gate_up))
            return true;
    }
    return false;
}

void experts_cross(struct model_state *model_state, struct arenas arenas, int half)
{
    struct conversion *conversion = model_state->conversion;
    const struct decoder *decoder = model_state->forward.decoder;
    const struct decoder_layer *layer = &decoder->layers[half / 2];
    int first = conversion && conversion->start.half == half ? conversion->start.expert : 0;
    struct block_of_experts block = {
        dispatch_open(model_state, &arenas, half / 2, first > 0 || needs_prior(model_state, layer)),
        .pipeline = model_state->pipeline};
    int64_t tokens = block.dispatch.all.normed.rows;
    block.lots = ARENAS_HOST(&arenas, struct lot, decoder->routing.expert_count);
    block.tokens = ARENAS_HOST(&arenas, int32_t, tokens);
    block.gates = ARENAS_HOST(&arenas, float, tokens);
    block.shares = ARENAS_HOST(&arenas, float, model_state->reference ? tokens : 0);

    struct snapshot snapshot = dispatch_snapshot(&block.dispatch, half);
    if (first > 0)
        conversion_restore(conversion, &snapshot);
    else
        dispatch_route(&block.dispatch, arenas);
    if (first == 0 && model_state->reference)
        experts_cross(model_state->reference, arenas, half);
    cross_routed(&block, arenas, first, &snapshot);
    if (layer->dense.down != NONE)
        cross_squad(&block, arenas, &(int){NONE}, 1);
}
