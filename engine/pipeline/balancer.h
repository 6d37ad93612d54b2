/* Divides work that one worker does wholly. Every worker computes the same division for itself. */
#ifndef QUENCH_PIPELINE_BALANCER_H
#define QUENCH_PIPELINE_BALANCER_H

#include "engine/team/team.h"

/* Start with the number of workers alone. */
struct balancer {
    int workers;
    double loads[TEAM_MOST_WORKERS];
};

/* The worker with the least so far, who is given this too. */
static inline int balancer_give(struct balancer *balancer, double cost)
{
    int least = 0;
    for (int i = 1; i < balancer->workers; i++)
        least = balancer->loads[i] < balancer->loads[least] ? i : least;
    balancer->loads[least] += cost;
    return least;
}

#endif
