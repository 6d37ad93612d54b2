/* Counts the draft's calibration tokens on a thread of its own, once for each text. */
#ifndef QUENCH_UI_COUNTER_H
#define QUENCH_UI_COUNTER_H

#include "ui/state/draft.h"
#include "ui/state/task.h"

/* {0} has counted nothing. */
struct counter {
    struct task task;
    const struct quench_model *model;
    struct quench_recipe *recipe;
    char *subject; /* the settings that the task was started for */
    struct quench_token_count count;
};

/* Gives the draft a finished count, and says whether it did. Starts one if need be and `may_start`.
 */
bool counter_collect(struct counter *counter, struct draft *draft, bool may_start);
/* Frees the counter's memory. It must come before the draft's model is closed. */
void counter_stop(struct counter *counter);

#endif
