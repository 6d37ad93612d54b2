/* Finds the fastest way to run a task inside a memory budget. */
#ifndef QUENCH_PIPELINE_BUDGET_H
#define QUENCH_PIPELINE_BUDGET_H

#include "engine/pipeline/pipeline.h"

struct budget {
    int64_t ram, vram;  /* of this process, and of each of its cards */
    bool threads_fixed; /* else fewer are used if their workspaces do not fit */

    /* RAM that the process takes besides the pipeline: */
    int64_t held_bytes;      /* all the time */
    int64_t preparing_bytes; /* on top of that, before the pipeline starts */
    int64_t working_bytes;   /* on top of that, while it runs */
};

/* If nothing fits, this is the way that takes the least memory. */
struct memory_plan {
    struct pipeline_setup setup;
    struct demand demand;
    bool fits;
    int64_t ram_bytes, vram_bytes;
    int64_t min_ram_bytes, min_vram_bytes;
    int64_t workspace_bytes; /* of each worker */
};

/* `setup` has the threads that are wanted, and any strategy. `layers` is as in pipeline_count. */
struct memory_plan budget_fit(const struct budget *budget, struct pipeline_setup setup,
                              struct pipeline_task task, struct quench_memory *layers);
/* QUENCH_NO_FIT, naming the least budget that would do, unless it fits. */
enum quench_status budget_check(const struct budget *budget, const struct memory_plan *fit,
                                struct quench_error *error);
/* Completes a phase's buffers to all that is then on a card, or in RAM if there is no card. */
void budget_complete(const struct budget *budget, const struct memory_plan *fit,
                     struct quench_memory *memory);
const char *strategy_in_words(const struct pipeline_setup *setup);

#endif
