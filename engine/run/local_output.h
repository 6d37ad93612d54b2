/*
 * A rank's stand-in for the output, which only rank 0 has. It has the same layout, but holds only
 * the last few modules that were used, each in a sparse scratch file of its own.
 */
#ifndef QUENCH_RUN_LOCAL_OUTPUT_H
#define QUENCH_RUN_LOCAL_OUTPUT_H

#include "engine/plan/plan.h"

/* {0} is a closed one. */
struct local_output {
    struct output output;
    struct output_adapter adapter;
    const char *folder;
    struct local_output_slot {
        struct file file;
        int module;
        int64_t used_at; /* 0 if empty */
    } slots[LOCAL_OUTPUT_SLOTS];
    int64_t clock;
};

/* Close it whatever the outcome. */
enum quench_status local_output_open(struct local_output *local, const struct container *container,
                                     const struct qconfig *qconfig, const char *folder,
                                     struct quench_error *error);
void local_output_close(struct local_output *local);
/* Maps this module into the output, until the next call. If *blank, its bytes are all zeros. */
enum quench_status local_output_access(struct local_output *local, int module, bool *blank,
                                       struct quench_error *error);

#endif
