/*
 * One worker's end of a team: threads of one process, or MPI ranks.
 *
 * Workers swap data only right after they have agreed that none has failed. One that fails skips
 * ahead to its next agreement, which pairs with the others' next one, whichever that is. All learn
 * of the failure there and communicate no more, so nobody is left waiting.
 */
#ifndef QUENCH_TEAM_TEAM_H
#define QUENCH_TEAM_TEAM_H

#include "engine/base/error.h"

enum { TEAM_MOST_WORKERS = 128 };

/* What goes to one worker, and what comes from it. Both ends know both sizes. */
struct parcel {
    const void *out;
    void *in;
    int64_t out_bytes, in_bytes;
};

/* A team of one needs only its size. */
struct team {
    int rank, size;
    bool broken;       /* all know of a failure */
    const char *label; /* optional: put before this worker's failure, to tell where it arose */

    /* All-to-all: every worker calls it, with a parcel for each, itself included. */
    void (*swap)(struct team *team, const struct parcel *parcels);
    /* An alarm calls busy workers to an agreement. */
    void (*raise_alarm)(struct team *team);
    bool (*hears_alarm)(struct team *team);
    /* Optional. Each worker whose status is not OK has raised one. */
    void (*clear_alarms)(struct team *team, const enum quench_status *statuses);
};

/* Waits for all. Returns `own` if that is a failure, else the first failure among the others. */
enum quench_status team_agree(struct team *team, enum quench_status own,
                              struct quench_error *error);
/* Whether another worker has failed, so that this one should come to an agreement at once. */
bool team_is_alarmed(struct team *team);

/* Runs `work` on `size` threads, the caller's as rank 0, or on none. */
enum quench_status team_of_threads(int size, void (*work)(void *context, struct team *team),
                                   void *context, struct quench_error *error);

#endif
