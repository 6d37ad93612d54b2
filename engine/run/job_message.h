/* What rank 0 tells the other ranks before a walk, since only it has the database and the text. */
#ifndef QUENCH_RUN_JOB_MESSAGE_H
#define QUENCH_RUN_JOB_MESSAGE_H

#include "engine/run/run_context.h"

enum { BRIEFING_ITEMS = 11 };

/* All that is pointed to lies in `items`. */
struct briefing {
    struct quench_run run; /* its id, model, output, recipe, method and inputs' fingerprints */
    uint64_t source_stamp; /* without the devices */
    struct quench_resources resources;
    const char *partial_folder;
    struct samples samples;
    bool *finished, *compared;
    struct waypoint start;
    bool whole; /* unless memory ran out */
    void *items[BRIEFING_ITEMS];
};

void briefing_give(const struct sitting *sitting);
/* Tells the other ranks that no more work will come. */
void briefing_dismiss(void);

/* Waits for rank 0. False if it dismisses this rank. */
bool briefing_take(struct briefing *briefing);
void briefing_free(struct briefing *briefing);

#endif
