/* This process's place among those that mpirun or srun started. Each of them is one worker. */
#ifndef QUENCH_TEAM_RANKS_H
#define QUENCH_TEAM_RANKS_H

#include "engine/team/team.h"

/* Each count includes this rank. A process on its own is rank 0 of 1. */
struct ranks {
    int rank, size;
    int on_machine; /* the ranks that share its RAM */
    int on_cores;   /* those of them that may run on one of its cores */
    char host[64];
    char label[96]; /* "rank 1 on HOST" */
};

enum quench_status ranks_join(struct quench_error *error);
void ranks_leave(void);
/* For a rank that cannot do its part: it will exit without waiting, and so end the others. */
void ranks_abandon(void);
const struct ranks *ranks_here(void);
/* Every rank calls it, and gets each one's `bytes` in `all`. */
void ranks_gather(const void *own, void *all, int64_t bytes);
/* Returns once every rank has called it. */
void ranks_barrier(void);
/* For one task. Every rank must come to at least one agreement in it. */
struct team ranks_team(void);

#endif
