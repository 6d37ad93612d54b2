#include "engine/pipeline/balancer.h"

#include <stdlib.h>

/* A flop of the solver against one of a bf16 product. A measured ratio would differ by machine. */
static const double SOLVER_COST = 2;

int balancer_give(struct balancer *balancer, double cost)
{
    int least = 0;
    for (int i = 1; i < balancer->workers; i++)
        least = balancer->loads[i] < balancer->loads[least] ? i : least;
    balancer->loads[least] += cost;
    return least;
}

static double stage_cost(const struct conversion *conversion, const struct stage *stage,
                         double tokens)
{
    const struct blueprint *blueprint = conversion->blueprint;
    const struct method *method = conversion->method;
    double width = (double)stage->width, weights = 0, solved = 0;
    for (int i = 0; i < stage->module_count; i++) {
        double own = (double)blueprint->model->modules[stage->modules[i]].about.rows * width;
        weights += own;
        solved += blueprint_scheme(blueprint, stage->modules[i]) ? own : 0;
    }
    double forward = 2 * tokens * weights * method->streams;
    if (solved == 0 || method->statistic != STATISTIC_HESSIAN)
        return forward + solved;
    double statistics = tokens * width * width * (2 * method->streams - 1);
    return forward + statistics + SOLVER_COST * width * (3 * solved + width * width / 3);
}

static int by_expert(const void *left, const void *right)
{
    return ((const struct lot *)left)->expert - ((const struct lot *)right)->expert;
}

static int costliest_first(const void *left, const void *right)
{
    const struct lot *a = left, *b = right;
    return a->cost != b->cost ? (a->cost < b->cost ? 1 : -1) : by_expert(a, b);
}

void deal_experts(const struct conversion *conversion, const struct decoder_layer *layer,
                  struct lot *lots, int workers)
{
    const struct quench_model *model = conversion->blueprint->model;
    int count = model->decoder->routing.expert_count;
    for (int i = 0; i < count; i++) {
        struct branch branch = branch_of_mlp(model, layer, &layer->experts[i]);
        lots[i].cost = 0;
        for (int stage = 0; stage < branch.stage_count; stage++)
            lots[i].cost += stage_cost(conversion, &branch.stages[stage], (double)lots[i].tokens);
    }
    struct balancer balancer = {.workers = workers};
    qsort(lots, (size_t)count, sizeof *lots, costliest_first);
    for (int i = 0; i < count; i++)
        lots[i].worker = balancer_give(&balancer, lots[i].cost);
    qsort(lots, (size_t)count, sizeof *lots, by_expert);
}
