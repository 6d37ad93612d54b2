/*
 * Which card each MPI rank takes. Launchers hide and renumber cards in many ways, so the ranks
 * compare their UUIDs.
 */
#ifndef QUENCH_PLAN_SEATS_H
#define QUENCH_PLAN_SEATS_H

#include "engine/plan/devices.h"

struct seat {
    int card;           /* negative for the CPU */
    int sharers;        /* the ranks on that card */
    struct notes notes; /* warnings, of every rank */
};

/* Every rank calls it. Under auto, a card with less than `needed` free for each is left out. */
void seats_take(const struct device_list *named, int64_t needed);
/* NULL until then. */
const struct seat *seat_here(void);

#endif
