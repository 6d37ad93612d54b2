/* The devices on which some work is done soonest, of those that --device allows. */
#ifndef QUENCH_PLAN_CHOICE_H
#define QUENCH_PLAN_CHOICE_H

#include "engine/plan/resources.h"

struct choice {
    struct memory_plan fit;
    bool by_size; /* a card was left out that less work might have kept */
};

/*
 * Has the allotment take them, and fits the work there. Each card that auto leaves out gets a
 * warning. `layers` is as in pipeline_count.
 */
struct choice choose_devices(struct allotment *allotment, const struct allotted_work *work,
                             struct quench_memory *layers, struct notes *notes);

#endif
