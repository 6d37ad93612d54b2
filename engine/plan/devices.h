/* From --device to the devices that could take this process's work, and what their cards offer. */
#ifndef QUENCH_PLAN_DEVICES_H
#define QUENCH_PLAN_DEVICES_H

#include "engine/base/notes.h"
#include "engine/team/team.h"
#include "kernels/kernels.h"

struct device_list {
    const struct backend *backend;
    bool automatic; /* cards may be left out, and the CPU may take their place */
    int count, cards[TEAM_MOST_WORKERS];
};

/* Those that `device` names. For auto, every card that is visible, which may be none. */
enum quench_status devices_named(const char *device, struct device_list *list,
                                 struct quench_error *error);
struct device_list devices_cpu(void);
/* Under auto, less the cards that cannot serve, with a warning for each. For a rank, its own. */
struct device_list devices_usable(const struct device_list *named, struct notes *notes);
/* Checks and times those of them that are there: see cards_try. */
void devices_try(const struct device_list *list);

struct devices {
    struct device_list list;
    int64_t budgets[TEAM_MOST_WORKERS];
    int64_t vram_budget;       /* the least of those, since every card gets the same layout */
    bool unified;              /* the cards' memory is the machine's RAM */
    struct device_speed speed; /* of the slowest card, since all get equal shares */
    bool speed_measured;
    char speed_of[128];              /* the name of that card */
    char name[256];                  /* "cuda:0,cuda:1" */
    struct quench_error unavailable; /* why they can only be planned for, unless its status is OK */
};

/* `max_vram` is 0 for what is free. */
struct devices devices_describe(const struct device_list *list, int64_t max_vram);
/* Warns of what may go wrong on them. */
void devices_review(const struct devices *devices, struct notes *notes);
enum quench_status devices_check(const struct devices *devices, struct quench_error *error);
/* The CPU's kernel variant, or the first card's name. */
void devices_variant(const struct devices *devices, char *text, size_t size);
/* Gives up the contexts of the cards that are not among them. */
void devices_let_others_go(const struct devices *devices);

#endif
