/* Picks one option for each item, so that the losses' sum is least and the bytes fit a budget. */
#ifndef QUENCH_PLAN_KNAPSACK_H
#define QUENCH_PLAN_KNAPSACK_H

#include "engine/quench.h"

enum { MOST_OPTIONS = 48, MOST_KINDS = (int)QUENCH_BLOCK_COUNT * QUENCH_ROLE_COUNT };

struct option {
    int64_t bytes;
    double loss;
    int label; /* below MOST_OPTIONS, and the same for the like option of another item */
};

struct knapsack_item {
    int kind; /* below MOST_KINDS: a short answer uses few labels within each kind */
    int count;
    struct option options[MOST_OPTIONS];
    int chosen;
};

/* Sorts the options by bytes, and removes each that is no better than a smaller one. */
void item_prune(struct knapsack_item *item);

/*
 * The items must be pruned. Sums of at least `enough` bytes are preferred to any below. If nothing
 * fits, the smallest options are chosen. False when memory runs out.
 */
bool knapsack_solve(struct knapsack_item *items, int count, int64_t budget, int64_t enough);
int64_t knapsack_bytes(const struct knapsack_item *items, int count);

#endif
