/*
 * A rank's stand-in for the output, which only rank 0 has. It has the same layout, but holds only
 * the last few modules that were reached, each in a sparse scratch file of its own.
 */
#ifndef QUENCH_RUN_LOCAL_OUTPUT_H
#define QUENCH_RUN_LOCAL_OUTPUT_H

#include "engine/plan/plan.h"

/* {0} is a closed one. */
struct mirror {
    struct output output;
    struct emitted emitted;
    const char *folder;
    struct mirror_slot {
        struct file file;
        int module;
        int64_t used_at; /* 0 if empty */
    } slots[MIRROR_SLOTS];
    int64_t clock;
};

/* Close it whatever the outcome. */
enum quench_status mirror_open(struct mirror *mirror, const struct container *container,
                               const struct blueprint *blueprint, const char *folder,
                               struct quench_error *error);
void mirror_close(struct mirror *mirror);
/* Lets the output reach this module, until the next call. If *blank, its bytes are all zeros. */
enum quench_status mirror_reach(struct mirror *mirror, int module, bool *blank,
                                struct quench_error *error);

#endif
