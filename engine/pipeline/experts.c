#include "engine/pipeline/experts.h"

#include <stdlib.h>

#include "engine/pipeline/balancer.h"
#include "engine/pipeline/collective.h"

struct expert_job {
    int expert, worker;
    int64_t tokens;
    double cost;
};

struct expert_loop {
    struct moe moe;
    struct pipeline *pipeline;
    const struct layer_hooks *hooks;

    struct expert_job *jobs; /* by expert */
    /* An entry for each token, which the experts that go together share: */
    int32_t *rows;
    float *gates;
};

/* The shared expert, NONE, is run by the whole team, each worker with its own tokens. */
static void run_together(const struct expert_loop *loop, struct arenas arenas, const int *experts,
                         int count)
{
    const struct moe *moe = &loop->moe;
    struct expert_tokens tokens[MOST_BATCHED];
    struct pass passes[MOST_BATCHED];
    if (loop->pipeline->worker.status != QUENCH_OK)
        return;
    for (int64_t i = 0, taken = 0; i < count; taken += tokens[i++].count) {
        tokens[i] =
            (struct expert_tokens){experts[i] == NONE ? &moe->own : &moe->all, loop->rows + taken,
                                   .gates = loop->gates + taken, .place = taken};
        moe_select(moe, experts[i], 0, moe_live_rows(moe, tokens[i].all), &tokens[i]);
        passes[i] = (struct pass){moe->pass.model, sublayer_expert(&moe->pass.sublayer, experts[i]),
                                  &tokens[i]};
    }
    loop->pipeline->position.expert = experts[0];
    stages_run(passes, count, arenas, loop->hooks, 0, passes->sublayer.op_count);
    loop->pipeline->position.expert = NONE;
}

static bool need_the_same(const struct expert_loop *loop, int one, int other)
{
    const struct layer_hooks *hooks = loop->hooks;
    int first = loop->moe.pass.sublayer.first_expert_module,
        each = loop->moe.pass.sublayer.modules_in_expert;
    for (int i = 0; hooks && i < each; i++)
        if (hooks->pending(hooks->context, first + one * each + i) !=
            hooks->pending(hooks->context, first + other * each + i))
            return false;
    return true;
}

static int most_together(const struct expert_loop *loop)
{
    return (int)min64(max64(loop->pipeline->setup.strategy.batch, 1),
                      loop->moe.routing->expert_count);
}

static void between_experts(const struct expert_loop *loop, int done)
{
    if (loop->hooks)
        loop->hooks->between_experts(loop->hooks->context, &loop->moe, done);
}

/* One full set stands for each run of like experts. This keeps a plan to milliseconds. */
static void count_routed(const struct expert_loop *loop, struct arenas arenas, int first)
{
    int workers = loop->moe.pooled ? loop->pipeline->team->size : 1, size = most_together(loop);
    for (int end = first; first < loop->moe.routing->expert_count; first = end) {
        int experts[MOST_BATCHED];
        for (int i = 0; i < MOST_BATCHED; i++)
            experts[i] = first;
        while (end < loop->moe.routing->expert_count && need_the_same(loop, first, end))
            end++;
        loop->pipeline->repeats = (double)(end - first) / (workers * size);
        run_together(loop, arenas, experts, size);
    }
    loop->pipeline->repeats = 1;
    between_experts(loop, first);
}

static int by_expert(const void *left, const void *right)
{
    return ((const struct expert_job *)left)->expert - ((const struct expert_job *)right)->expert;
}

static int costliest_first(const void *left, const void *right)
{
    const struct expert_job *a = left, *b = right;
    return a->cost != b->cost ? (a->cost < b->cost ? 1 : -1) : by_expert(a, b);
}

/* Finished experts count too, so that a resumed run sums outputs in an unbroken one's order. */
static void assign_jobs(const struct expert_loop *loop)
{
    const struct moe *moe = &loop->moe;
    struct expert_job *jobs = loop->jobs;
    int count = moe->routing->expert_count;
    for (int i = 0; i < count; i++)
        jobs[i] = (struct expert_job){i, loop->pipeline->team->rank,
                                      .tokens = moe->starts[i + 1] - moe->starts[i]};
    if (!moe->pooled)
        return;
    for (int i = 0; i < count; i++) {
        struct sublayer expert = sublayer_expert(&moe->pass.sublayer, i);
        for (struct stage stage = {0}; sublayer_next_stage(&expert, &stage);)
            jobs[i].cost += loop->hooks->cost(loop->hooks->context, &stage, (double)jobs[i].tokens);
    }
    struct balancer balancer = {.workers = loop->pipeline->team->size};
    qsort(jobs, (size_t)count, sizeof *jobs, costliest_first);
    for (int i = 0; i < count; i++)
        jobs[i].worker = balancer_give(&balancer, jobs[i].cost);
    qsort(jobs, (size_t)count, sizeof *jobs, by_expert);
}

/* This worker's next experts, from *next on, as many as can go together. 0 after the last. */
static int take_experts(const struct expert_loop *loop, int *next, int *experts)
{
    int count = 0;
    int64_t tokens = 0;
    for (; *next < loop->moe.routing->expert_count && count < most_together(loop); ++*next) {
        const struct expert_job *job = &loop->jobs[*next];
        if (job->worker != loop->pipeline->team->rank)
            continue;
        tokens += job->tokens;
        if (count && (tokens > loop->moe.all.input.rows || !need_the_same(loop, experts[0], *next)))
            break;
        experts[count++] = *next;
    }
    return count;
}

static void run_routed(const struct expert_loop *loop, struct arenas arenas, int first)
{
    const struct moe *moe = &loop->moe;
    struct pipeline *pipeline = loop->pipeline;
    if (moe->pooled)
        activations_clear(&moe->all.sums);
    pipeline->independent = moe->pooled;
    if (pipeline_counting(pipeline)) {
        count_routed(loop, arenas, first);
    } else if (worker_ready(&pipeline->worker)) {
        int experts[MOST_BATCHED];
        assign_jobs(loop);
        for (int next = first, count; (count = take_experts(loop, &next, experts));) {
            run_together(loop, arenas, experts, count);
            between_experts(loop, next);
        }
    }
    pipeline->independent = false;
    if (moe->pooled)
        collective_add_rows(pipeline, moe->all.sums.location, moe->own.sums.location,
                            activations_row_bytes(&moe->own.sums));
}

void experts_run(const struct pass *pass, struct arenas arenas, const struct layer_hooks *hooks,
                 const struct activations *room)
{
    struct pipeline *pipeline = pass->model->pipeline;
    /* Once for each of an expert's two stages, and for its output unless a stage gives that. */
    struct moe_use use = {hooks && pipeline->team->size > 1, hooks ? 3 - hooks->finishes : 1, room};
    struct expert_loop loop = {moe_open(pass, &arenas, use), pipeline, .hooks = hooks};
    const struct moe *moe = &loop.moe;

    loop.jobs = ARENAS_HOST(&arenas, struct expert_job, moe->routing->expert_count);
    loop.rows = ARENAS_HOST(&arenas, int32_t, moe->all.input.rows);
    loop.gates = ARENAS_HOST(&arenas, float, moe->all.input.rows);
    if (moe->op->state != STATE_RESIDUAL)
        activations_clear(&moe->own.sums);
    if (!hooks)
        moe_route(moe, arenas, (struct input_observer){0});
    int first = hooks ? hooks->route(hooks->context, moe, &arenas) : 0;
    run_routed(&loop, arenas, first);
    if (pass->sublayer.shared)
        run_together(&loop, arenas, &(int){NONE}, 1);
}
