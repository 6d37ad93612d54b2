/* Deals out work that one worker does wholly. Every worker computes the same deal for itself. */
#ifndef QUENCH_PIPELINE_BALANCER_H
#define QUENCH_PIPELINE_BALANCER_H

#include "engine/convert/conversion.h"

/* Start with the number of workers alone. */
struct balancer {
    int workers;
    double loads[TEAM_MOST_WORKERS];
};

/* The worker with the least so far, who is given this too. */
int balancer_give(struct balancer *balancer, double cost);

/* One of a layer's routed experts. */
struct lot {
    int expert, worker;
    int64_t tokens;
    double cost;
};

/*
 * Fills in the cost and the worker of each lot, the costliest first. What is finished counts too,
 * so that a resumed run sums the experts' outputs in the same order as an unbroken one.
 */
void deal_experts(const struct conversion *conversion, const struct decoder_layer *layer,
                  struct lot *lots, int workers);

#endif
