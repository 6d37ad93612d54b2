/* Where a server holds the output: on which cards, and what in RAM. */
#ifndef QUENCH_PLAN_SERVING_PLAN_H
#define QUENCH_PLAN_SERVING_PLAN_H

#include "engine/plan/plan.h"

bool served_from_ram(const struct quench_plan *plan, int module);
/* How many times all the cards together hold a module that is on them: 1 if they divide it. */
double served_copies(const struct quench_plan *plan, int module);
/* Whether the recipe's server can keep experts of that scheme in RAM. NULL is 16 bits. */
bool served_ram_takes(const struct quench_plan *plan, const struct scheme *scheme);
/* Adds what is wrong with cpu-moe to the plan's notes. */
void served_review(struct quench_plan *plan);

#endif
