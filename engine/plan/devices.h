/* From --device to the devices that this process's workers get, and the memory of their cards. */
#ifndef QUENCH_PLAN_DEVICES_H
#define QUENCH_PLAN_DEVICES_H

#include "engine/base/notes.h"
#include "engine/team/team.h"
#include "kernels/kernels.h"

struct devices {
    const struct backend *backend;
    int count;
    int cards[TEAM_MOST_WORKERS];
    int64_t budgets[TEAM_MOST_WORKERS];
    int64_t vram_budget;             /* the least of those, since every card gets the same layout */
    char name[256];                  /* "cuda:0,cuda:1" */
    struct quench_error unavailable; /* why they can only be planned for, unless its status is OK */
};

enum quench_status devices_choose(const struct quench_resources *resources, struct devices *devices,
                                  struct notes *notes, struct quench_error *error);
enum quench_status devices_check(const struct devices *devices, struct quench_error *error);
/* The CPU's kernel variant, or the first card's name. For the thread that chose them. */
const char *devices_variant(const struct devices *devices);
/* Asking a card is slow, so a thread remembers its free memory until this call. */
void devices_forget(void);

#endif
